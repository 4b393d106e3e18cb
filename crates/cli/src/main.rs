//! The `tiletune` command: parse, call the library, print.

mod args;
mod job;
mod json;
mod progress;
mod ray;
mod report;
mod server;
mod text;
mod typed;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::CommandFactory;
use tiletune::{ConfigFile, Engine, Event, FileName, Job, Report, Section, replace_file};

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
    let report = |run: Run, job: Job, advises: bool| -> anyhow::Result<Output> {
        let progress = Progress::default();
        let report = run(&job, &|event| progress.show(event))?;
        progress.finish(&report);
        let advice = advises.then(|| tiletune::advise(&job)).transpose()?;
        let text = match json {
            true => json::report(&report, advice.as_ref()),
            false => {
                text::run::report(&report, &job)
                    + &advice.map_or(String::new(), |advice| text::server::conclusion(&report, &advice))
            }
        };
        Ok(Output { text, failures: report.failures().collect() })
    };
    match command {
        Command::Plan { flags, server } => {
            let plan = tiletune::plan(&server.apply(flags.job()?)?)?;
            say(&text::run::remarks(&plan));
            Ok(plain(if json { json::render(&plan) } else { text::run::plan(&plan) }))
        }
        Command::Tune { flags, search, ray, server } => {
            let job = server.apply(search.apply(flags.job()?))?;
            let advises = server.is_given() && job.shard.is_none() && job.engine != Some(Engine::Native);
            match ray.cluster()? {
                Some((ray, arguments)) => report(&|job, events| ray.tune(job, &arguments, events), job, false),
                None => report(&tiletune::tune, job, advises),
            }
        }
        Command::Run { dry_run, served } => server::run(served, dry_run, json),
        Command::Prove { flags, served } => server::prove(flags, served, json),
        Command::RayJob => Ok(ray_job().map(|()| plain(String::new()))?),
        Command::Bench { flags, against, server } => {
            let mut job = server.apply(flags.job()?)?;
            job.against = against;
            report(&tiletune::bench, job, false)
        }
        Command::Compile { flags, budget } => {
            let mut job = flags.job()?;
            job.search.budget = budget;
            report(&tiletune::compile, job, false)
        }
        Command::Lookup(lookup) => look_up(&lookup).map(plain),
        Command::Check(flags) => check(flags, json),
        Command::Install(flags) => install(flags, json),
        Command::Report { folder, output } => {
            let folder = folder.path();
            let (results, is_named) = (tiletune::results(&folder)?, output.is_some());
            let output = output.unwrap_or_else(|| folder.join("report.html"));
            write_page(&output, is_named, &report::page(&results))?;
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
            for folder in &folders {
                tiletune::passed_over(folder)?.iter().for_each(|warning| say(&format!("warning: {warning}\n")));
            }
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

/// Replaces the file at `path`, or the one that it links to, in one step. A device or a pipe is written to only if the
/// user named it.
fn write_page(path: &Path, is_named: bool, page: &str) -> anyhow::Result<()> {
    let unwritable = || format!("cannot write {}", path.display());
    match fs::metadata(path) {
        Ok(found) if !found.is_file() && is_named => fs::write(path, page).with_context(unwritable),
        Ok(found) if !found.is_file() => {
            bail!("{}: it is not a regular file; name another with --output", unwritable())
        }
        Ok(_) => Ok(replace_file(&path.canonicalize().with_context(unwritable)?, page.as_bytes())?),
        Err(_) => {
            // A folder that is missing is more likely misspelt than wanted.
            fs::metadata(path.with_file_name(".")).with_context(unwritable)?;
            Ok(replace_file(path, page.as_bytes())?)
        }
    }
}

fn check(flags: Check, json: bool) -> anyhow::Result<Output> {
    let (paths, mut job) = flags.read()?;
    let (files, mut lookups) = (tiletune::check_for(&job, &paths)?, Vec::new());
    if job.model.is_some() || !job.shapes.is_empty() || !job.overrides.is_empty() {
        let folder = |path: &PathBuf| if path.is_dir() { path.clone() } else { path.with_file_name("") };
        let folders: Vec<_> = paths.iter().map(folder).collect();
        lookups = tiletune::lookups(&job, &folders).or_else(|cause| {
            // With no GPU to ask, the device is the one that the files are all named for.
            let device = |path: &Path| Some(FileName::parse(job.engine?, path.file_name()?.to_str()?).ok()?.1);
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
    let (job, options) = flags.read()?;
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
    let (mut shapes, mut found) = (Vec::new(), Vec::new());
    for (section, table) in config.tables() {
        shapes.extend(section.map(|at| format!("{}x{}", at.n, at.k)).filter(|shape| !shapes.contains(shape)));
        if section.is_none_or(|at| *shape == Some([at.n, at.k])) {
            let nearest = table.nearest(*batch_size).with_context(|| format!("{} has no entries", file.display()))?;
            found.push((section.map(Section::to_string).unwrap_or_default(), nearest));
        }
    }
    match found[..] {
        [] => {
            bail!("{} holds one table for each shape; choose with --shape from {}", file.display(), shapes.join(", "))
        }
        [(_, (key, entry))] => {
            if key != *batch_size {
                say(&format!("the nearest key is {key}\n"));
            }
            Ok(json::render(entry))
        }
        // Layers of one shape may differ in their slices.
        _ => Ok(json::render(&found.into_iter().map(|(name, (_, entry))| (name, entry)).collect::<BTreeMap<_, _>>())),
    }
}

/// A job on a Ray node.
fn ray_job() -> Result<(), tiletune::Error> {
    let parse = |arguments: &[String]| match Cli::read(arguments.iter().map(Into::into)).command {
        Command::Tune { flags, search, server, .. } => server.set(search.apply(flags.job()?)),
        _ => unreachable!("only `tune` takes --ray"),
    };
    tiletune::Ray::serve(parse, &mut std::io::stdout())
}
