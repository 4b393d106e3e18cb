//! A save folder's results, as one HTML page and as Markdown.

mod chart;
mod markdown;
mod page;

use std::collections::BTreeSet;

use tiletune::{Report, TaskReport, Totals};

use crate::text::{self, is_level, list, ratio};
pub use markdown::markdown;
pub use page::page;

const SUMMARY_HEADER: [&str; 6] = ["Model", "Kernel", "Over default", "Over shipped", "At best", "Verdict"];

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

/// The gain over what the engine would use untuned.
fn own_gain(report: &TaskReport) -> Option<f64> {
    report.gain_over(|each| each.shipped_us.or(each.default_us))
}

fn verdict(report: &TaskReport) -> &'static str {
    let shipped = report.measurements.iter().any(|each| each.shipped_us.is_some());
    match own_gain(report) {
        None => "the default did not run",
        Some(gain) if is_level(gain) && shipped => "gained nothing over the shipped file",
        Some(gain) if is_level(gain) => "gained nothing over the default",
        Some(gain) if gain < 1.0 => "slower than the shipped file once was",
        Some(_) => "faster",
    }
}

/// The results in one sentence.
fn headline(report: &Report) -> String {
    let faster = report.tasks.iter().filter(|each| own_gain(each).is_none_or(|gain| gain > 1.0 && !is_level(gain)));
    match (faster.count(), text::count(report.tasks.len(), "table")) {
        (0, _) => {
            "Tuning gained nothing: the configs already in use were within 3% of the best that were found.".into()
        }
        (faster, all) => format!("Tuning gained 3% or more on {faster} of {all}."),
    }
}

fn totals_title(Totals { model, engine, families, .. }: &Totals) -> String {
    format!("All {} layers of {} on {engine}", list(families, " and "), model.as_deref().unwrap_or("the model"))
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
