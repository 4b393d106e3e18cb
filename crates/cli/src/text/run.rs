//! Plans, and the results of runs.

use tiletune::{Family, Job, Measurement, Plan, Replay, Report, TaskReport, Total, Totals};

use super::{HEADING, config, count, heading, is_level, key, list, paint, ratio, table, time};

/// What was skipped and what was assumed.
pub fn remarks(plan: &Plan) -> String {
    let skipped = plan.skipped.iter().map(|skip| format!("skipped {}: {}\n", skip.family, skip.reason));
    skipped.chain(plan.notes.iter().map(|note| format!("note: {note}\n"))).collect()
}

pub fn plan(plan: &Plan) -> String {
    let task = |task: &tiletune::Task| {
        let reads = if task.read_by_default == Some(true) { "reads the file" } else { "reads no file" };
        let kernel = task.default_kernel.iter().map(|kernel| format!("  default kernel: {kernel}, which {reads}\n"));
        let ships = task.ships.map(|ships| format!("  shipped file: {}\n", if ships { "yes" } else { "none" }));
        let (file, sizes, more) =
            (task.file.display(), list(&task.batch_sizes, " "), kernel.chain(ships).collect::<String>());
        format!("{}\n  file: {file}\n  batch sizes: {sizes}\n{more}", heading(task))
    };
    plan.tasks.iter().map(task).collect()
}

/// The server's own kernel, if it was raced, and its time over the tuned one's by geometric mean.
pub fn over_rival(report: &TaskReport) -> Option<(&str, f64)> {
    let gain = report.gain_over(|each| Some(each.time_us * each.rival_us? / each.raced_us?))?;
    Some((report.task.default_kernel.as_deref().unwrap_or("the default kernel"), gain))
}

/// A task's result in one line.
pub fn outcome(report: &TaskReport) -> String {
    let mut parts = Vec::new();
    match report.gain_over(|each| each.default_us) {
        Some(_) if report.measurements.iter().all(|each| !each.tuned && each.default_us == Some(each.time_us)) => {
            parts.push("nothing is tuned yet, so the default was timed".to_owned());
        }
        Some(gain) if is_level(gain) => {
            parts.push(format!("{gain:.2}x the default's speed, which was already about as good"))
        }
        Some(gain) => parts.push(format!("{gain:.2}x the default's speed")),
        None => {}
    }
    parts.extend(report.gain_over(|each| each.previous_us).map(|gain| format!("{gain:.2}x the previous file's")));
    parts.extend(report.gain_over(|each| each.against_us).map(|gain| format!("{gain:.3}x the rival's")));
    parts
        .extend(over_rival(report).map(|(kernel, gain)| format!("{gain:.2}x that of {kernel}, which the server runs")));
    parts.extend((report.configs > 0).then(|| count(report.configs, "config")));
    parts.extend((!report.failures.is_empty()).then(|| "FAILED".to_owned()));
    parts.join(", ")
}

fn task(report: &TaskReport, job: &Job) -> String {
    let TaskReport { task, measurements, conditions, .. } = report;
    let mut text = paint(HEADING, &heading(task));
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
    fn us(us: Option<f64>) -> Option<String> {
        us.map(time)
    }
    let mut columns: Vec<Column> = vec![
        (key(task.family, task.engine), |each| Some(each.batch_size.to_string())),
        ("default us", |each| us(each.default_us)),
        ("previous us", |each| us(each.previous_us)),
        ("rival us", |each| us(each.against_us)),
        (if measurements.iter().any(|each| each.tuned) { "tuned us" } else { "us" }, |each| us(Some(each.time_us))),
        ("spread", |each| Some(format!("{:.1}%", 100.0 * each.spread_us / each.time_us))),
        ("gain", |each| Some(format!("{:.2}x", each.default_us? / each.time_us))),
        ("to beat us", |each| us(each.rival_us)),
        ("raced us", |each| us(each.raced_us)),
        ("error", |each| Some(format!("{:.4}", each.error))),
        ("GB/s", |each| Some(format!("{:.1}", each.gb_per_s))),
    ];
    if tiletune::definition(task.family).on_processor() {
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

fn whole_model(totals: &Totals) -> String {
    let shipped = usize::from(totals.has_shipped());
    let row = |(size, &Total { default_us, shipped_us, tuned_us, .. }): (&u32, &Total)| {
        let times = [default_us, shipped_us, tuned_us].map(|us| format!("{:.3}", us / 1e3));
        [&[size.to_string()], &times[..=shipped], &times[2..], &[ratio(Some(shipped_us / tuned_us))]].concat()
    };
    let rivals = &["default ms", "shipped ms"][..=shipped];
    let header = [&[key(totals.families[0], totals.engine)], rivals, &["tuned ms", "gain"]].concat();
    let title = format!("{}: all such layers of the model, on one rank", list(&totals.families, " and "));
    format!("{}\n{}", paint(HEADING, &title), table(&header, totals.times.iter().map(row).collect(), 0))
}

/// One line for each task.
fn summary(reports: &[TaskReport]) -> String {
    let row = |report: &TaskReport| {
        let [default, previous] = [report.gain_over(|each| each.default_us), report.gain_over(|each| each.previous_us)];
        let failed = if report.failures.is_empty() { "" } else { " FAILED" };
        vec![ratio(default), ratio(previous), report.configs.to_string(), heading(&report.task) + failed]
    };
    let rows = table(&["over default", "over previous", "configs", "task"], reports.iter().map(row).collect(), 1);
    format!("{}\n{rows}", paint(HEADING, "summary"))
}

/// The gain of each layer of one family at each key.
fn layer_gains(family: Family, reports: &[&TaskReport]) -> String {
    let rows = reports.iter().flat_map(|report| {
        report.measurements.iter().map(|each| {
            let gain = ratio(each.default_us.map(|default| default / each.time_us));
            vec![each.batch_size.to_string(), gain, report.task.layers.join(", "), report.task.title.clone()]
        })
    });
    format!(
        "{family}: gain over the default\n{}",
        table(&[key(family, reports[0].task.engine), "gain", "layer", "kernel"], rows.collect(), 2)
    )
}

pub fn report(report: &Report, job: &Job) -> String {
    let mut parts: Vec<String> = report.tasks.iter().map(|each| task(each, job)).collect();
    parts.extend(report.totals().iter().map(whole_model));
    for &family in Family::ALL.iter().filter(|&&family| tiletune::definition(family).lists_gains_by_layer()) {
        let own = report.tasks.iter().filter(|each| each.task.family == family && !each.measurements.is_empty());
        parts.extend(Some(own.collect::<Vec<_>>()).filter(|own| !own.is_empty()).map(|own| layer_gains(family, &own)));
    }
    parts.extend((report.tasks.len() > 1).then(|| summary(&report.tasks)));
    parts.extend(report.races.iter().map(|race| super::server::race(race) + "\n"));
    parts.join("\n")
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
