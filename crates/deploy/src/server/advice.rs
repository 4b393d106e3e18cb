//! What to start a server with: the kernels, files and flags that won for it, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;
use tiletune_family::Families;
use tiletune_job::{Error, Job, Measurement};
use tiletune_planner::Planner;
use tiletune_prove::Proof;
use tiletune_runner::folder::shown;
use tiletune_runner::{Planned, store};
use tiletune_tune::Journal;
use tiletune_tunecfg::{ConfigFile, Engine};

use super::choices::{self, Choice};
use super::natives::{self, Natives};
use super::record::Record;
use super::server_plan::ServerPlan;
use super::{race, stage};
use crate::check;
use crate::reader::Reader;

/// What won for a server.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The variables that point the engine at the tuned files, and that turn the plugin on.
    #[serde(serialize_with = "shown")]
    pub variables: BTreeMap<&'static str, PathBuf>,
    /// The flags that were measured faster for this model.
    pub flags: Vec<&'static str>,
    /// The layers that the native kernels take, and at which sizes, one line each.
    pub kernels: Vec<String>,
    /// The tuned files, where the server will find them.
    #[serde(serialize_with = "shown")]
    pub files: Vec<PathBuf>,
    /// Those that won and lie only in the save folder, until `install` puts them in the package.
    pub to_install: Vec<PathBuf>,
    /// What is not applied, and why.
    pub notes: Vec<String>,
    #[serde(skip)]
    server: Option<tiletune_engines::Server>,
}

impl Advice {
    /// The server's own command, with these variables and flags.
    pub fn command(&self) -> Command {
        let (words, variables) =
            self.server.as_ref().map(|own| (own.words(&self.words()), own.variables())).unwrap_or_default();
        let mut command = Command::new(words.first().map_or("", String::as_str));
        command.args(words.iter().skip(1)).envs(variables.iter().cloned()).envs(&self.variables);
        command
    }

    pub(super) fn words(&self) -> Vec<String> {
        self.flags.iter().flat_map(|flag| flag.split(' ')).map(String::from).collect()
    }
}

/// What won, wherever its files are.
#[derive(Default)]
pub struct Winners {
    /// In the save folder.
    pub files: BTreeSet<PathBuf>,
    pub flags: Vec<&'static str>,
    /// The races in which a native kernel won somewhere.
    pub choices: Vec<Choice>,
    pub notes: Vec<String>,
}

impl Winners {
    /// What a proof is of. `forced` are flags that were added to it.
    pub(super) fn digest(&self, save_dir: &Path, forced: &[String]) -> String {
        let flags = self.flags.iter().flat_map(|flag| flag.split(' ')).chain(forced.iter().map(String::as_str));
        let files = self.files.iter().chain(self.choices.iter().flat_map(|choice| choice.tables.keys()));
        let words: Vec<_> = flags.map(String::from).chain(self.choices.iter().map(Choice::describe)).collect();
        format!("{} {}", race::digest(save_dir, files), words.join(" "))
    }

    /// Why it must not be applied, if its last proof says so.
    fn disproof(&self, server_plan: &ServerPlan) -> Option<String> {
        let own = self.digest(&server_plan.job.save_dir, &[]);
        let last = server_plan.records.iter().find_map(|record| match record {
            Record::Proved { applied, proof } if *applied == own => Some(proof),
            _ => None,
        });
        let is_bare = self.files.is_empty() && self.choices.is_empty();
        let Proof { verdict, reason, .. } = &**last.filter(|proof| !proof.verdict.passes() && !is_bare)?;
        Some(format!("the last proof of what won was {verdict} ({reason})"))
    }
}

pub fn advise(families: Families, job: &Job) -> Result<Advice, Error> {
    let server = Some(job.server()?.command.clone());
    let planner = Planner::new(families, job);
    let advise = || {
        let server_plan = ServerPlan::new(job, &planner)?;
        let (won, advice) = applicable(&server_plan, &planner)?;
        won.disproof(&server_plan).map_or(Ok(advice), |why| Err(Error::new(why)))
    };
    let advice = advise()
        .unwrap_or_else(|why: Error| Advice { notes: vec![format!("nothing is applied: {why}")], ..Advice::default() });
    Ok(Advice { server, ..advice })
}

pub fn to_install(job: &Job, planner: &Planner) -> Result<Winners, Error> {
    let server_plan = ServerPlan::new(job, planner)?;
    let won = won(&server_plan, planner, |_| Ok(true))?;
    won.disproof(&server_plan).map_or(Ok(won), |why| Err(Error::new(format!("nothing was installed, since {why}"))))
}

/// What won and can be applied with no change to the engine's package.
pub(super) fn applicable(server_plan: &ServerPlan, planner: &Planner) -> Result<(Winners, Advice), Error> {
    let (job, mut advice) = (&server_plan.job, Advice::default());
    let command = &job.server()?.command;
    let (engine, package) = (command.engine(), planner.machine.package(command.engine()).ok());
    let variable = |each: &Planned| each.backend.layout().file_name().folder_variable(engine);
    let mut won = won(server_plan, planner, |tasks| {
        let mut packaged = Vec::new();
        for each in tasks.iter().filter(|each| variable(each).is_none()) {
            let reader = Reader { engine, folder: None, package: package.as_deref(), triton_version: None };
            let saved = ConfigFile::read(job.save_dir.join(&each.task.file))?;
            let taken = reader.takes(&each.backend.layout().file_name(), &each.device)?;
            packaged
                .push(taken.filter(|path| ConfigFile::read(path).is_ok_and(|file| holds(&file, &saved, each, job))));
        }
        let is_installed = packaged.iter().all(Option::is_some);
        match is_installed {
            true => advice.files.extend(packaged.into_iter().flatten()),
            false => advice.to_install.extend(tasks.iter().map(|each| each.task.file.clone())),
        }
        Ok(is_installed)
    })?;
    if !advice.to_install.is_empty() {
        won.notes.push(format!("{engine} reads some files that won only from its own package; `tiletune install --yes` with the same command puts them there"));
    }

    let applied = || server_plan.tasks.iter().filter(|each| won.files.contains(&each.task.file));
    for name in applied().filter_map(variable).collect::<BTreeSet<_>>() {
        let own: Vec<_> = applied().filter(|each| variable(each) == Some(name)).collect();
        let files: Vec<_> = own.iter().map(|each| &each.task.file).collect::<BTreeSet<_>>().into_iter().collect();
        // SGLang's variables take the place of its package.
        let shipped = || {
            let folder = own[0].backend.layout().file_name().package_folder(engine, package.as_deref()?);
            folder.filter(|_| engine == Engine::Sglang)
        };
        let hidden = command.variable(name).filter(|folder| !folder.is_empty()).map(PathBuf::from).or_else(shipped);
        if hidden.is_none() && engine == Engine::Sglang {
            return Err(Error::new(format!(
                "{name} would hide SGLang's own files, which were not found; name its Python with --python"
            )));
        }
        let folder = stage::stage(&job.cache_dir, &job.save_dir, &files, hidden.as_deref())?;
        advice.files.extend(files.iter().map(|file| folder.join(file)));
        advice.variables.insert(name, folder);
    }
    advice.kernels = won.choices.iter().map(Choice::describe).collect();
    if !advice.kernels.is_empty() {
        let folder = std::path::absolute(&job.save_dir).map_err(Error::io("find", &job.save_dir))?;
        advice.variables.insert(natives::VARIABLE, folder);
    }
    (advice.flags, advice.notes) = (won.flags.clone(), won.notes.clone());
    Ok((won, advice))
}

/// Whether an installed file has a saved one's measured entries, or all of them if none is known to be measured.
fn holds(installed: &ConfigFile, saved: &ConfigFile, each: &Planned, job: &Job) -> bool {
    let measured = measurements(job, each).unwrap_or_default();
    let meant = |size: &u32| measured.is_empty() || measured.iter().any(|each| each.batch_size == *size);
    let mut entries = saved.table(None).into_iter().flat_map(|table| table.iter()).filter(|(size, _)| meant(size));
    entries.all(|(size, entry)| installed.table(None).and_then(|table| table.get(size)) == Some(entry))
}

fn measurements(job: &Job, each: &Planned) -> Result<Vec<Measurement>, Error> {
    let (file, section) = (&each.task.file, each.backend.layout().section());
    let (config, journal) =
        (ConfigFile::read(job.save_dir.join(file))?, Journal::read(store::journal_path(&job.save_dir, file))?);
    let measured = store::measured(&journal, section.as_ref(), config.table(section.as_ref()))?;
    Ok(measured.into_values().map(|decided| decided.measurement).collect())
}

/// A family wins or loses as a whole. `can_apply` has the last word on each that wins.
fn won(
    server_plan: &ServerPlan,
    planner: &Planner,
    mut can_apply: impl FnMut(&[&Planned]) -> Result<bool, Error>,
) -> Result<Winners, Error> {
    let (job, mut won) = (&server_plan.job, Winners::default());
    let command = &job.server()?.command;
    let (engine, release) = (command.engine(), check::Release::new(planner, command.engine()));
    match Natives::new(server_plan, planner)? {
        Ok(natives) => won.choices = natives.choices(&job.save_dir)?,
        Err(why) if choices::path(&job.save_dir).exists() => {
            won.notes.push(format!("no native kernel is applied: {why}"))
        }
        Err(_) => {}
    }
    won.choices.retain(|choice| !choice.spans.is_empty());
    let choices = won.choices.clone();
    for definition in planner.families.iter() {
        let family = definition.name();
        let raced = server_plan.last_race(family).filter(|raced| raced.is_current(&job.save_dir));
        let flagged = raced.is_some_and(|raced| raced.race.flag.is_some());
        let own = server_plan.tasks.iter().filter(|each| each.task.family == family);
        let own = own.filter(|each| !natives::is_replaced(&each.task, &choices, job, planner));
        let (read, unread): (Vec<_>, Vec<_>) =
            own.partition(|each| flagged || each.task.read_by_default != Some(false));
        let is_saved = |each: &&Planned| job.save_dir.join(&each.task.file).is_file();
        if let Some(kernel) =
            unread.iter().find(|each| is_saved(each)).and_then(|each| each.task.default_kernel.as_ref())
        {
            let why = raced.map_or(format!("{engine} runs {kernel}, and no flag was measured faster"), |raced| {
                raced.race.outcome.clone()
            });
            won.notes.push(format!("the {family} files go unread: {why}"));
        }
        let saved: Vec<&Planned> = read.iter().copied().filter(is_saved).collect();
        let fault = |each: &&Planned| {
            let path = job.save_dir.join(&each.task.file);
            Some(format!(
                "{} fails its check: {}",
                path.display(),
                check::first_error(planner.families, &path, engine, Some(&release))?
            ))
        };
        let gains = |each: &&Planned| {
            let gains = |each: &Measurement| {
                each.shipped_us.or(each.default_us).is_none_or(|us| us - each.time_us > each.spread_us)
            };
            measurements(job, each).is_ok_and(|measured| measured.is_empty() || measured.iter().any(gains))
        };
        let side_effect = definition.side_effect(command)?;
        let obstacle = match saved.iter().find_map(fault) {
            _ if read.is_empty() => continue,
            _ if saved.is_empty() => {
                Some(format!("{} has none for this server; `tiletune tune` writes them", job.save_dir.display()))
            }
            Some(fault) => Some(fault),
            None if side_effect.is_some() => side_effect.map(String::from),
            None if !flagged && !saved.iter().any(gains) => Some("they gained nothing".into()),
            None => None,
        };
        match obstacle {
            Some(why) => won.notes.push(format!("no {family} file is applied: {why}")),
            None if can_apply(&saved)? => {
                won.files.extend(saved.iter().map(|each| each.task.file.clone()));
                won.flags.extend(saved.iter().find_map(|each| each.selector).filter(|_| flagged));
            }
            None => {}
        }
    }
    Ok(won)
}
