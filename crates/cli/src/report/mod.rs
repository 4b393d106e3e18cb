//! A save folder's results, as one HTML page and as Markdown.

mod chart;
mod markdown;
mod page;
mod served;
mod table;

use std::collections::BTreeSet;

use tiletune::{Measurement, Report, TaskReport, Totals};

use crate::text::{self, is_level, list, ratio};
pub use markdown::markdown;
pub use page::page;

const SUMMARY_HEADER: [&str; 6] = ["Model", "Kernel", "Over default", "Over shipped", "At best", "Tuning"];

/// A spread above this part of a time hides gains that are worth having.
const NOISY: f64 = 0.05;

/// Whether two results are one table's, listed for two models that share it.
fn is_same_table(a: &TaskReport, b: &TaskReport) -> bool {
    a.task.file == b.task.file && a.conditions == b.conditions && text::heading(&a.task) == text::heading(&b.task)
}

/// A table's heading, with whatever tells it from other tables that have the same one.
fn title(all: &Report, report: &TaskReport) -> String {
    let (task, heading) = (&report.task, text::heading(&report.task));
    let is_namesake = |other: &&TaskReport| text::heading(&other.task) == heading && !is_same_table(other, report);
    let others: Vec<_> = all.tasks.iter().filter(is_namesake).collect();
    let sizes =
        task.shape.iter().filter(|&(key, own)| others.iter().any(|other| other.task.shape.get(key) != Some(own)));
    let facts = report
        .conditions
        .iter()
        .filter(|&(key, own)| key != "shape" && others.iter().any(|other| other.conditions.get(key) != Some(own)));
    let sizes = sizes.map(|(key, own)| format!("{key} {}", own.to_string().trim_matches('"')));
    match list(sizes.chain(facts.map(|(key, own)| format!("{key} {own}"))), "; ") {
        _ if others.is_empty() => heading,
        marks if marks.is_empty() => format!("{heading} ({})", task.file.display()),
        marks => format!("{heading} ({marks})"),
    }
}

/// The spread that half of a table's times reach, as a part of the time, if that is too much to tell a gain by.
fn noise(report: &TaskReport) -> Option<f64> {
    let mut spreads: Vec<_> = report.measurements.iter().map(|each| each.spread_us / each.time_us).collect();
    spreads.sort_by(f64::total_cmp);
    spreads.get(spreads.len() / 2).copied().filter(|&spread| spread > NOISY)
}

/// Whether a table's gain is lost in its noise.
fn is_unclear(report: &TaskReport) -> bool {
    noise(report).zip(report.gain_over(untuned_us)).is_some_and(|(spread, gain)| gain < 1.0 + spread)
}

fn noise_warning(report: &Report) -> Option<String> {
    let spreads: Vec<_> = report.tasks.iter().filter_map(noise).collect();
    let worst = 100.0 * spreads.iter().copied().reduce(f64::max)?;
    Some(format!(
        "The machine was noisy for {} of {}: times varied by up to {worst:.0}%, and a smaller gain cannot be told from \
         chance. Tune again with --fresh when it is idle.",
        spreads.len(),
        text::count(report.tasks.len(), "table")
    ))
}

fn summary_row(all: &Report, report: &TaskReport) -> [String; 6] {
    let gains = report.measurements.iter().filter_map(|each| Some((each.default_us? / each.time_us, each.batch_size)));
    let best = gains.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(gain, size)| format!("{} at {size}", ratio(Some(gain))));
    [
        report.task.model.clone().unwrap_or("-".into()),
        title(all, report),
        ratio(report.gain_over(|each| each.default_us)),
        ratio(report.gain_over(|each| each.shipped_us)),
        best.unwrap_or("-".into()),
        verdict(report).into(),
    ]
}

/// What the engine would take untuned.
fn untuned_us(each: &Measurement) -> Option<f64> {
    each.shipped_us.or(each.default_us)
}

fn is_gain(gain: f64) -> bool {
    gain > 1.0 && !is_level(gain)
}

/// Whether some batch size gains, by more than twice its spread.
fn gains_anywhere(report: &TaskReport) -> bool {
    let gain =
        |each: &Measurement| untuned_us(each).is_none_or(|us| is_gain(us / (each.time_us + 2.0 * each.spread_us)));
    report.measurements.iter().any(gain)
}

/// What tuning did.
fn verdict(report: &TaskReport) -> &'static str {
    match report.gain_over(untuned_us) {
        _ if text::run::over_rival(report).is_some_and(|(_, gain)| gain < 1.0) => {
            "did not beat the server's own kernel"
        }
        None => "replaced a default that did not run",
        _ if is_unclear(report) => "was too noisy to tell",
        Some(gain) if is_gain(gain) => "made it faster",
        _ if gains_anywhere(report) => "gained at some batch sizes only",
        _ if report.measurements.iter().any(|each| each.shipped_us.is_some()) => "gained nothing over the shipped file",
        _ => "gained nothing over the default",
    }
}

/// The results in one sentence.
fn headline(report: &Report) -> String {
    let beaten = |each: &TaskReport| text::run::over_rival(each).is_some_and(|(_, gain)| gain < 1.0);
    let gained = |each: &TaskReport| !is_unclear(each) && each.gain_over(untuned_us).is_none_or(is_gain);
    match report.tasks.iter().filter(|each| !beaten(each) && gained(each)).count() {
        0 if report.tasks.is_empty() => "No table was tuned.".into(),
        0 if report.tasks.iter().all(beaten) => "The server's own kernels are faster than any tuned file.".into(),
        0 if report.tasks.iter().any(is_unclear) => "The machine was too noisy to tell whether tuning gained.".into(),
        0 if report.tasks.iter().any(gains_anywhere) => {
            "Tuning gained under 3% overall, and more at some batch sizes.".into()
        }
        0 => "Tuning gained nothing: the configs already in use were as good as any that were found.".into(),
        faster => format!("Tuning gained 3% or more on {faster} of {}.", text::count(report.tasks.len(), "table")),
    }
}

fn totals_title(Totals { model, engine, families, .. }: &Totals) -> String {
    format!("All {} layers of {} on {engine}", list(families, " and "), model.as_deref().unwrap_or("the model"))
}

fn totals_gain(totals: &Totals) -> String {
    let [default, shipped] = [totals.gain_over(|total| total.default_us), totals.gain_over(|total| total.shipped_us)];
    match totals.has_shipped() {
        true => format!("{shipped:.2}x the speed with the engine's own files, and {default:.2}x the default's"),
        false => format!("{default:.2}x the default's speed"),
    }
}

/// Each device and version that some result was measured with.
fn conditions(report: &Report) -> Vec<(&'static str, String)> {
    let facts = [
        ("Device", "device"),
        ("Engine", "engine"),
        ("Engine version", "release"),
        ("Triton", "triton"),
        ("NVRTC", "nvrtc"),
    ];
    let values = |fact: &str| report.tasks.iter().filter_map(|each| each.conditions.get(fact)).collect::<BTreeSet<_>>();
    let mut found: Vec<_> = facts.into_iter().map(|(title, fact)| (title, list(values(fact), ", "))).collect();
    found.push(("tiletune", env!("CARGO_PKG_VERSION").into()));
    found.retain(|(_, values)| !values.is_empty());
    found
}
