//! The output of `--json`.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value, json};
use tiletune::{Advice, Entry, Measurement, Replay, Report, TaskReport};

pub fn render(value: &impl Serialize) -> String {
    format!("{:#}\n", json!(value))
}

pub fn report(report: &Report, advice: Option<&Advice>) -> String {
    let run = json!({
        "skipped": report.plan.skipped,
        "failures": report.failures().collect::<Vec<_>>(),
        "timeline": report.timeline,
    });
    let run = joined(run, advice.map_or(Value::Null, |advice| json!({"advice": advice})));
    render(&joined(joined(json!({"elapsed_s": report.timeline.elapsed_s}), measured(report)), run))
}

/// What a save folder holds, and where its page was written.
pub fn results(report: &Report, page: &Path) -> String {
    render(&joined(measured(report), json!({"proofs": report.proofs, "page": page.to_string_lossy()})))
}

fn measured(report: &Report) -> Value {
    let results = report.tasks.iter().flat_map(|task| task.measurements.iter().map(move |each| result(task, each)));
    let tasks = report.tasks.iter().map(|TaskReport { task, conditions, configs, rejections, ruled_out, .. }| {
        let search =
            json!({"conditions": conditions, "configs": configs, "rejections": rejections, "ruled_out": ruled_out});
        joined(json!(task), search)
    });
    json!({
        "results": results.collect::<Vec<_>>(),
        "tasks": tasks.collect::<Vec<_>>(),
        "totals": report.totals(),
        "races": report.races,
        "notes": report.plan.notes,
    })
}

fn result(TaskReport { task, conditions, .. }: &TaskReport, measurement: &Measurement) -> Value {
    let mut result =
        joined(json!({"family": task.family, "engine": task.engine, "file": task.file}), json!(measurement));
    if !tiletune::definition(task.family).counts_chunks(task.engine) {
        result["tokens_per_s"] = json!(1e6 * f64::from(measurement.batch_size) / measurement.time_us);
    }
    joined(result, json!({"shape": task.shape, "triton_version": conditions.get("triton")}))
}

fn joined(first: Value, second: Value) -> Value {
    let fields = |value| if let Value::Object(fields) = value { fields } else { Map::new() };
    fields(first).into_iter().chain(fields(second)).collect()
}

pub fn replay(replay: &Replay) -> String {
    let by_size = |value: fn(&tiletune::ReplayChoice) -> Value| -> Value {
        replay.choices.iter().map(|choice| (choice.batch_size.to_string(), value(choice))).collect()
    };
    render(&json!({
        "evaluated": replay.evaluated,
        "choices": by_size(|choice| json!(choice.config.iter().cloned().collect::<Entry>())),
        "regrets": by_size(|choice| json!(choice.regret)),
        "mean_regret": replay.mean_regret,
        "worst_regret": replay.worst_regret,
    }))
}
