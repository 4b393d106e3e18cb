//! The `tiletune` command: parse, call the library, print.

mod args;
mod job;
mod json;
mod progress;
mod ray;
mod report;
mod text;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::CommandFactory;
use tiletune::{ConfigFile, Event, FileName, Job, Report, Section};

use args::{Check, Cli, Command, Install, Lookup};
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
            complain(&format!("{error:#}"));
            return ExitCode::from(if error.downcast_ref().is_some_and(tiletune::Error::is_usage) { 2 } else { 1 });
        }
    };
    let mut failures = output.failures;
    // A reader that has seen enough is no failure.
    if let Err(error) = anstream::stdout().write_all(output.text.as_bytes())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        failures.push(format!("cannot write the results: {error}"));
    }
    failures.iter().for_each(|failure| complain(failure));
    ExitCode::from(u8::from(!failures.is_empty()))
}

fn complain(error: &str) {
    say(&format!("{} {error}\n", text::paint(text::BAD, "error:")));
}

fn run(Cli { command, json }: Cli) -> anyhow::Result<Output> {
    let plain = |text| Output { text, failures: Vec::new() };
    type Run<'a> = &'a dyn Fn(&Job, &(dyn Fn(Event) + Sync)) -> Result<Report, tiletune::Error>;
    let report = |run: Run, job: Job| -> anyhow::Result<Output> {
        let progress = Progress::default();
        let report = run(&job, &|event| progress.show(event))?;
        progress.finish(&report.timeline);
        let text = if json { json::report(&report) } else { text::run::report(&report, &job) };
        Ok(Output { text, failures: report.failures().collect() })
    };
    match command {
        Command::Plan(flags) => {
            let plan = tiletune::plan(&flags.job()?)?;
            say(&text::run::remarks(&plan));
            Ok(plain(if json { json::render(&plan) } else { text::run::plan(&plan) }))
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
        Command::Check(flags) => check(flags, json),
        Command::Install(flags) => install(flags, json),
        Command::Report { folder, output } => {
            let folder = folder.path();
            let (results, output) = (tiletune::results(&folder)?, output.unwrap_or_else(|| folder.join("report.html")));
            fs::write(&output, report::page(&results)).with_context(|| format!("cannot write {}", output.display()))?;
            say(&format!("{}wrote {}\n", text::run::remarks(&results.plan), output.display()));
            Ok(plain(if json { json::results(&results, &output) } else { report::markdown(&results) }))
        }
        Command::Doctor(machine) => {
            let diagnosis = tiletune::doctor(&machine.job());
            Ok(plain(if json { json::render(&diagnosis) } else { text::doctor::diagnosis(&diagnosis) }))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tiletune", &mut script);
            Ok(plain(String::from_utf8(script)?))
        }
        Command::Merge { folders, save_dir } => {
            let merged = tiletune::merge(&folders, &save_dir)?;
            let text =
                if json { json::render(&serde_json::json!({"files": merged})) } else { text::files::merged(&merged) };
            Ok(Output { text, failures: merged.into_iter().flat_map(|file| file.failures).collect() })
        }
        Command::Replay { csv, seed, budget } => {
            let replay = tiletune::replay(&csv, seed, budget)?;
            let failures = replay.failed.iter().map(|(size, reason)| format!("batch size {size}: {reason}")).collect();
            Ok(Output { text: if json { json::replay(&replay) } else { text::run::replay(&replay) }, failures })
        }
    }
}

fn check(flags: Check, json: bool) -> anyhow::Result<Output> {
    let (paths, engine, mut job) = flags.read()?;
    let (files, mut lookups) = (tiletune::check(&paths, engine, job.dtype)?, Vec::new());
    if job.model.is_some() || !job.shapes.is_empty() || !job.overrides.is_empty() {
        let folder = |path: &PathBuf| if path.is_dir() { path.clone() } else { path.with_file_name("") };
        let folders: Vec<_> = paths.iter().map(folder).collect();
        lookups = tiletune::lookups(&job, &folders).or_else(|cause| {
            // With no GPU to ask, the device is the one that the files are all named for.
            let device = |path: &Path| Some(FileName::parse(engine, path.file_name()?.to_str()?).ok()?.1);
            let mut devices: BTreeSet<_> = files.iter().filter_map(|file| device(&file.path)).collect();
            if job.device_name.is_some() || devices.len() != 1 {
                return Err(cause);
            }
            job.device_name = devices.pop_first();
            tiletune::lookups(&job, &folders)
        })?;
    }
    let bad = files.iter().filter(|file| file.has_errors()).count();
    let failure = (bad > 0).then(|| format!("{bad} of {} had errors", text::count(files.len(), "file")));
    let text = match json {
        true => json::render(&serde_json::json!({"files": files, "lookups": lookups})),
        false => text::files::lookups(&lookups) + &text::files::checked(&files),
    };
    Ok(Output { text, failures: failure.into_iter().collect() })
}

fn install(flags: Install, json: bool) -> anyhow::Result<Output> {
    let act = if flags.undo { tiletune::uninstall } else { tiletune::install };
    let (job, options) = flags.read();
    let installed = act(&job, &options)?;
    installed.notes.iter().for_each(|note| say(&format!("note: {note}\n")));
    let (engine, withheld) = (installed.engine, installed.changes.iter().filter(|change| !change.made).count());
    let failure = match installed.files.iter().filter(|file| !file.tuned).count() {
        _ if options.dry_run => None,
        0 => None,
        _ if withheld > 0 => Some(format!(
            "{} of {engine}'s own package would change; --yes makes the listed changes, and --undo takes them back",
            text::count(withheld, "file")
        )),
        missed => Some(format!("{engine} would take another file in place of {missed} of the tuned ones")),
    };
    let text = if json { json::render(&installed) } else { text::files::installed(&installed) };
    Ok(Output { text, failures: failure.into_iter().collect() })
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
