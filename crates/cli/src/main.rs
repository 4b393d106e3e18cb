//! The `tiletune` command: parse, call the library, print.

mod args;
mod job;
mod json;
mod progress;
mod ray;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, bail};
use tiletune::{Checked, ConfigFile, Event, Job, Level, Report, Section};

use args::{Cli, Command, Lookup};
use progress::{Progress, say};

/// What a command has to say on standard output, and what it could not do.
struct Output {
    text: String,
    failures: Vec<String>,
}

fn main() -> ExitCode {
    let output = match run(Cli::read(std::env::args_os())) {
        Ok(output) => output,
        Err(error) => {
            say(&format!("error: {error:#}\n"));
            return ExitCode::from(if error.downcast_ref().is_some_and(tiletune::Error::is_usage) { 2 } else { 1 });
        }
    };
    let mut failures = output.failures;
    // A reader that has seen enough is no failure.
    if let Err(error) = io::stdout().write_all(output.text.as_bytes())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        failures.push(format!("cannot write the results: {error}"));
    }
    failures.iter().for_each(|failure| say(&format!("error: {failure}\n")));
    ExitCode::from(u8::from(!failures.is_empty()))
}

fn run(Cli { command, json }: Cli) -> anyhow::Result<Output> {
    let plain = |text| Output { text, failures: Vec::new() };
    type Run<'a> = &'a dyn Fn(&Job, &(dyn Fn(Event) + Sync)) -> Result<Report, tiletune::Error>;
    let report = |run: Run, job: Job| -> anyhow::Result<Output> {
        let progress = Progress::default();
        let report = run(&job, &|event| progress.show(event))?;
        progress.finish(&report.timeline);
        let text = if json { json::report(&report) } else { text::report(&report, &job) };
        Ok(Output { text, failures: report.failures().collect() })
    };
    match command {
        Command::Plan(flags) => {
            let plan = tiletune::plan(&flags.job()?)?;
            say(&text::remarks(&plan));
            Ok(plain(if json { json::render(&plan) } else { text::plan(&plan) }))
        }
        Command::Tune { flags, search, ray } => {
            let job = search.apply(flags.job()?);
            match ray.cluster()? {
                Some((ray, arguments)) => report(&|job, events| ray.tune(job, &arguments, events), job),
                None => report(&tiletune::tune, job),
            }
        }
        Command::RayJob => Ok(ray::serve().map(|()| plain(String::new()))?),
        Command::Bench { flags, against } => {
            let mut job = flags.job()?;
            job.against = against;
            report(&tiletune::bench, job)
        }
        Command::Compile { flags, budget } => {
            let mut job = flags.job()?;
            job.search.budget = budget;
            report(&tiletune::compile, job)
        }
        Command::Lookup(lookup) => look_up(&lookup).map(plain),
        Command::Check { paths, engine } => {
            let files = tiletune::check(&paths, engine)?;
            let is_bad = |file: &&Checked| file.problems.iter().any(|problem| problem.level == Level::Error);
            let bad = files.iter().filter(is_bad).count();
            let failures = (bad > 0).then(|| format!("{} of {} had errors", bad, text::count(files.len(), "file")));
            let text = if json { json::render(&serde_json::json!({"files": files})) } else { text::checked(&files) };
            Ok(Output { text, failures: failures.into_iter().collect() })
        }
        Command::Merge { folders, save_dir } => {
            let merged = tiletune::merge(&folders, &save_dir)?;
            let text = if json { json::render(&serde_json::json!({"files": merged})) } else { text::merged(&merged) };
            Ok(Output { text, failures: merged.into_iter().flat_map(|file| file.failures).collect() })
        }
        Command::Replay { csv, seed, budget } => {
            let replay = tiletune::replay(&csv, seed, budget)?;
            let failures = replay.failed.iter().map(|(size, reason)| format!("batch size {size}: {reason}")).collect();
            Ok(Output { text: if json { json::replay(&replay) } else { text::replay(&replay) }, failures })
        }
    }
}

/// The entry as JSON, with or without `--json`.
fn look_up(Lookup { file, batch_size, shape }: &Lookup) -> anyhow::Result<String> {
    let config = ConfigFile::read(file)?;
    let shapes: Vec<_> =
        config.tables().filter_map(|(section, _)| section).map(|at| format!("{}x{}", at.n, at.k)).collect();
    let section = shape.filter(|_| !shapes.is_empty()).map(|[n, k]| Section::new(k, n));
    let Some(table) = config.table(section.as_ref()) else {
        bail!("{} holds one table for each shape; choose with --shape from {}", file.display(), shapes.join(", "));
    };
    let (key, entry) = table.nearest(*batch_size).with_context(|| format!("{} has no entries", file.display()))?;
    if key != *batch_size {
        say(&format!("the nearest key is {key}\n"));
    }
    Ok(json::render(entry))
}
