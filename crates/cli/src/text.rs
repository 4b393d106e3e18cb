//! The output for people.

use std::collections::BTreeMap;

use tiletune::{Checked, Entry, Family, Job, Level, Measurement, Merged, Plan, Replay, Report, TaskReport};

/// Rows under a header. All columns but the last `text` are set to the right.
fn table(header: &[&str], rows: Vec<Vec<String>>, text: usize) -> String {
    let lines: Vec<Vec<String>> =
        [header.iter().map(|&name| name.to_owned()).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, cell): (usize, &String)| match column + text < header.len() {
        true => format!("  {cell:>0$}", width(column)),
        false => format!("  {cell:<0$}", width(column)),
    };
    lines
        .iter()
        .map(|line| line.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n")
        .collect()
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{:.0} s", seconds.max(1.0)),
        ..6000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>, between: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(between)
}

fn config(entry: &Entry) -> String {
    let short = |key: &str| key.replace("BLOCK_SIZE_", "").replace("GROUP_SIZE_M", "group").replace("num_", "");
    list(entry.iter().map(|(key, value)| format!("{}={}", short(key), value.to_string().trim_matches('"'))), " ")
}

/// What was skipped and what was assumed.
pub fn remarks(plan: &Plan) -> String {
    let skipped = plan.skipped.iter().map(|skip| format!("skipped {}: {}\n", skip.family, skip.reason));
    skipped.chain(plan.notes.iter().map(|note| format!("note: {note}\n"))).collect()
}

fn heading(task: &tiletune::Task) -> String {
    let layers = if task.layers.is_empty() { String::new() } else { format!(" for {}", task.layers.join(", ")) };
    format!("{task} on {}{layers}", task.engine)
}

pub fn plan(plan: &Plan) -> String {
    let task = |task: &tiletune::Task| {
        format!("{}\n  file: {}\n  batch sizes: {}\n", heading(task), task.file.display(), list(&task.batch_sizes, " "))
    };
    plan.tasks.iter().map(task).collect()
}

/// The geometric mean of a rival's time over ours, where it ran.
fn gain(measurements: &[Measurement], rival: fn(&Measurement) -> Option<f64>) -> Option<f64> {
    let logs: Vec<f64> = measurements.iter().filter_map(|each| Some((rival(each)? / each.time_us).ln())).collect();
    (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
}

/// A task's result in one line.
pub fn outcome(report: &TaskReport) -> String {
    let mut parts = Vec::new();
    match gain(&report.measurements, |each| each.default_us) {
        Some(_) if report.measurements.iter().all(|each| !each.tuned && each.default_us == Some(each.time_us)) => {
            parts.push("nothing is tuned yet, so the default was timed".to_owned());
        }
        Some(gain @ 0.97..1.03) => {
            parts.push(format!("{gain:.2}x the default's speed, which was already about as good"))
        }
        Some(gain) => parts.push(format!("{gain:.2}x the default's speed")),
        None => {}
    }
    parts.extend(
        gain(&report.measurements, |each| each.previous_us).map(|gain| format!("{gain:.2}x the previous file's")),
    );
    parts.extend(gain(&report.measurements, |each| each.against_us).map(|gain| format!("{gain:.3}x the rival's")));
    parts.extend((report.configs > 0).then(|| count(report.configs, "config")));
    parts.extend((!report.failures.is_empty()).then(|| "FAILED".to_owned()));
    parts.join(", ")
}

fn task(report: &TaskReport, job: &Job) -> String {
    let TaskReport { task, measurements, conditions, .. } = report;
    let mut text = heading(task);
    text.extend(conditions.get("triton").map(|version| format!(", Triton {version}")));
    text.extend(conditions.get("workload").filter(|what| !what.is_empty()).map(|what| format!("\n  timed: {what}")));
    text += "\n";
    if !measurements.is_empty() {
        text += &format!("  file: {}\n{}", job.save_dir.join(&task.file).display(), times(report));
    }
    for (reason, trials) in &report.rejections {
        text += &format!("  {}: {reason}\n", count(*trials, "trial"));
    }
    text + &format!("  {}\n", outcome(report))
}

fn times(TaskReport { task, measurements, .. }: &TaskReport) -> String {
    type Column = (&'static str, fn(&Measurement) -> Option<String>);
    fn us(time: Option<f64>) -> Option<String> {
        time.map(|time| {
            format!(
                "{time:.*}",
                if time < 100.0 {
                    2
                } else if time < 10000.0 {
                    1
                } else {
                    0
                }
            )
        })
    }
    let key = key(task);
    let mut columns: Vec<Column> = vec![
        (key, |each| Some(each.batch_size.to_string())),
        ("default us", |each| us(each.default_us)),
        ("previous us", |each| us(each.previous_us)),
        ("rival us", |each| us(each.against_us)),
        (if measurements.iter().any(|each| each.tuned) { "tuned us" } else { "us" }, |each| us(Some(each.time_us))),
        ("spread", |each| Some(format!("{:.1}%", 100.0 * each.spread_us / each.time_us))),
        ("gain", |each| Some(format!("{:.2}x", each.default_us? / each.time_us))),
        ("error", |each| Some(format!("{:.4}", each.error))),
        ("GB/s", |each| Some(format!("{:.1}", each.gb_per_s))),
    ];
    if task.family == Family::CpuMoe {
        columns.push(("GOP/s", |each| Some(format!("{:.0}", each.gop_per_s))));
        columns.push(("tokens/s", |each| Some(format!("{:.0}", 1e6 * f64::from(each.batch_size) / each.time_us))));
    } else {
        columns.push(("TFLOP/s", |each| Some(format!("{:.1}", each.gop_per_s / 1e3))));
    }
    columns.push(("config", |each| Some(config(&each.config) + if each.tuned { "" } else { " (not tuned)" })));
    columns.retain(|(_, cell)| measurements.iter().any(|each| cell(each).is_some()));
    let row = |each| columns.iter().map(|(_, cell)| cell(each).unwrap_or("-".into())).collect();
    table(&columns.iter().map(|(name, _)| *name).collect::<Vec<_>>(), measurements.iter().map(row).collect(), 1)
}

/// A family's time over all the model's layers, default beside tuned.
fn whole_model(reports: &[&TaskReport]) -> Option<String> {
    let mut totals: BTreeMap<u32, [f64; 2]> = BTreeMap::new();
    for (position, report) in reports.iter().enumerate() {
        // A `_down` task times the same two products as the task before it, and has the last word on them.
        let is_down = |report: &&&TaskReport| report.task.shape.get("down").is_some_and(|down| down == true);
        if is_down(&report) {
            continue;
        }
        let (layers, last) =
            (f64::from(report.task.count?), reports.get(position + 1).filter(is_down).unwrap_or(report));
        for (first, last) in report.measurements.iter().zip(&last.measurements) {
            let total = totals.entry(first.batch_size).or_default();
            *total = [total[0] + layers * first.default_us?, total[1] + layers * last.time_us];
        }
    }
    let row = |(size, [default, tuned]): (u32, [f64; 2])| {
        vec![
            size.to_string(),
            format!("{:.3}", default / 1e3),
            format!("{:.3}", tuned / 1e3),
            format!("{:.2}x", default / tuned),
        ]
    };
    let (family, key) = reports.first().map(|first| (first.task.family, key(&first.task)))?;
    let rows = table(&[key, "default ms", "tuned ms", "gain"], totals.into_iter().map(row).collect(), 0);
    Some(format!("{family}: all such layers of the model, on one rank\n{rows}"))
}

/// What the keys of a task's table count.
fn key(task: &tiletune::Task) -> &'static str {
    if task.family == Family::LoraCsgmv && task.engine != tiletune::Engine::Native { "chunk" } else { "tokens" }
}

/// The gain of each LoRA layer at each key.
fn lora_gains(reports: &[&TaskReport]) -> String {
    let rows = reports.iter().flat_map(|report| {
        report.measurements.iter().map(|each| {
            let gain = each.default_us.map_or("-".into(), |default| format!("{:.2}x", default / each.time_us));
            vec![each.batch_size.to_string(), gain, report.task.layers.join(", "), report.task.title.clone()]
        })
    });
    format!(
        "lora-csgmv: gain over the default\n{}",
        table(&[key(&reports[0].task), "gain", "layer", "kernel"], rows.collect(), 2)
    )
}

pub fn report(report: &Report, job: &Job) -> String {
    let mut parts: Vec<String> = report.tasks.iter().map(|each| task(each, job)).collect();
    for &family in Family::ALL {
        let own: Vec<_> = report.tasks.iter().filter(|each| each.task.family == family).collect();
        let complete = own.iter().all(|each| each.measurements.len() == each.task.batch_sizes.len());
        // Ranks that hold different numbers of experts are no one rank's layers.
        let uneven = job.ep_size > 1 && own.iter().any(|each| each.task.shape.get("E") != own[0].task.shape.get("E"));
        let one_copy = family != Family::CpuMoe || own.len() == 1;
        parts.extend(whole_model(&own).filter(|_| complete && one_copy && !uneven && job.shard.is_none()));
        if family == Family::LoraCsgmv && own.iter().any(|each| !each.measurements.is_empty()) {
            parts.push(lora_gains(&own));
        }
    }
    parts.join("\n")
}

pub fn checked(files: &[Checked]) -> String {
    let lines = files.iter().flat_map(|file| {
        file.problems.iter().map(|problem| {
            let level = if problem.level == Level::Error { "error" } else { "warning" };
            format!("{}: {level}: {}\n", file.path.display(), problem.message)
        })
    });
    lines.chain([format!("checked {}\n", count(files.len(), "file"))]).collect()
}

pub fn merged(files: &[Merged]) -> String {
    let row = |file: &Merged| vec![file.measured.to_string(), file.file.display().to_string()];
    table(&["measured", "file"], files.iter().map(row).collect(), 1)
}

pub fn replay(replay: &Replay) -> String {
    let row = |choice: &tiletune::ReplayChoice| {
        let entry = config(&choice.config.iter().cloned().collect());
        vec![choice.batch_size.to_string(), format!("{:.2}", choice.time_us), format!("{:.3}", choice.regret), entry]
    };
    let rows = table(&["batch size", "us", "regret", "config"], replay.choices.iter().map(row).collect(), 1);
    let (configs, mean, worst) = (count(replay.evaluated, "config"), replay.mean_regret, replay.worst_regret);
    format!("{rows}{configs}: regret {mean:.4} by geometric mean, {worst:.3} at worst\n")
}
