//! A save folder's results, as one HTML page and as Markdown.

mod chart;
mod markdown;
mod page;

use std::collections::BTreeSet;

use tiletune::{Measurement, Report, TaskReport, Totals};

use crate::text::{self, is_level, list, ratio};
pub use markdown::markdown;
pub use page::page;

const SUMMARY_HEADER: [&str; 6] = ["Model", "Kernel", "Over default", "Over shipped", "At best", "Tuning"];

fn summary_row(report: &TaskReport) -> [String; 6] {
    let gains = report.measurements.iter().filter_map(|each| Some((each.default_us? / each.time_us, each.batch_size)));
    let best = gains.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(gain, size)| format!("{} at {size}", ratio(Some(gain))));
    [
        report.task.model.clone().unwrap_or("-".into()),
        text::heading(&report.task),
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
        None => "replaced a default that did not run",
        Some(gain) if is_gain(gain) => "made it faster",
        _ if gains_anywhere(report) => "gained at some batch sizes only",
        _ if report.measurements.iter().any(|each| each.shipped_us.is_some()) => "gained nothing over the shipped file",
        _ => "gained nothing over the default",
    }
}

/// The results in one sentence.
fn headline(report: &Report) -> String {
    match report.tasks.iter().filter(|each| each.gain_over(untuned_us).is_none_or(is_gain)).count() {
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
