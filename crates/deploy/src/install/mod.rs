//! From a save folder to the places where an engine reads its files, and back.

mod destination;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use destination::Destination;
use serde::Serialize;
use tiletune_family::{Definition, Families};
use tiletune_job::cards::nominal;
use tiletune_job::{Error, Job};
use tiletune_planner::{Defaults, Planner};
use tiletune_runner::folder::shown;
use tiletune_runner::store;
use tiletune_tunecfg::{Engine, FileName};

use crate::reader::Reader;
use crate::{check, server};

/// How to [`install`]. The [`Job`] gives the save folder, the engine and where it is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InstallOptions {
    /// The folder for files that a variable points the engine at. By default, the one that the variable names now, or
    /// else `tiletune/ENGINE` in the user's data folder.
    pub folder: Option<PathBuf>,
    /// Puts those files into the engine's package too, so that no variable is needed.
    pub into_package: bool,
    /// Allows changes to the engine's package. Without it they are only listed.
    pub change_package: bool,
    /// Lists every change, and makes none.
    pub dry_run: bool,
}

/// The result of [`install`] or [`uninstall`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Installed {
    /// Whose files they are.
    pub engine: Engine,
    /// Files that already were as they should be are not among them.
    pub changes: Vec<Change>,
    /// The variables that the server needs.
    #[serde(serialize_with = "shown")]
    pub variables: BTreeMap<&'static str, PathBuf>,
    /// The flags that won for the job's [server](Job::set_server). Without one there are none.
    pub flags: BTreeSet<&'static str>,
    /// For each saved file, what the engine's lookup now takes, with those variables set.
    pub files: Vec<Confirmed>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

/// A change to one file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// The file.
    #[serde(serialize_with = "shown")]
    pub path: PathBuf,
    /// What is done to it.
    pub action: Action,
    /// Where its original is kept.
    #[serde(serialize_with = "shown")]
    pub backup: Option<PathBuf>,
    /// False if it was only listed.
    pub made: bool,
}

/// What a [`Change`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Writes a new file.
    Add,
    /// Merges tuned entries into a file.
    Update,
    /// Copies a file that the engine ships, and that its variable would hide.
    Mirror,
    /// Removes a file that was installed.
    Remove,
    /// Puts the original back.
    Restore,
    /// Nothing, since someone else has changed the file after it was installed.
    Leave,
}

/// What the engine's lookup takes for one saved file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Confirmed {
    /// Relative to the save folder.
    pub file: PathBuf,
    /// With none, the engine uses its default.
    #[serde(serialize_with = "shown")]
    pub taken: Option<PathBuf>,
    /// Whether that file holds the tuned entries.
    pub tuned: bool,
}

/// A config file of the save folder.
struct Saved {
    file: PathBuf,
    engine: Engine,
    name: FileName,
    device: String,
}

impl Saved {
    /// A name can be both vLLM's and SGLang's, but only SGLang's then lies in a Triton version's folder.
    fn new(file: &Path, engine: Engine) -> Option<Self> {
        let (name, device) = FileName::parse(engine, file.file_name()?.to_str()?).ok()?;
        let saved = Self { file: file.to_owned(), engine, name, device };
        (saved.place(None).ok()? == file).then_some(saved)
    }

    /// Its path in a folder that is laid out for this version of Triton, or else for its own.
    fn place(&self, triton_version: Option<&str>) -> Result<PathBuf, Error> {
        let folder = self.file.parent().and_then(Path::file_name).and_then(|folder| folder.to_str());
        let own = folder.and_then(|folder| folder.strip_prefix("triton_")).map(|version| version.replace('_', "."));
        Ok(self.name.path(self.engine, &self.device, triton_version.or(own.as_deref()))?)
    }
}

/// The engine to install for, and its files.
fn saved_files(job: &Job) -> Result<(Engine, Vec<Saved>), Error> {
    let ((files, warnings), folder) = (store::usable(&job.save_dir)?, job.save_dir.display());
    let of = |engine| (engine, files.iter().filter_map(|file| Saved::new(file, engine)).collect::<Vec<_>>());
    let engines = job.engine.as_ref().map_or(Engine::ALL, std::slice::from_ref);
    let mut found: Vec<_> = engines.iter().copied().map(of).filter(|(_, files)| !files.is_empty()).collect();
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|(engine, _)| engine.as_str()).collect();
        return Err(Error::usage(format!("{folder} has files for {}; choose with --engine", names.join(" and "))));
    }
    let whose = job.engine.map_or(String::new(), |engine| format!(" that {engine} reads"));
    found
        .pop()
        .ok_or_else(|| Error::new(format!("{folder} has no config files{whose}; {}", store::why_empty(&warnings))))
}

impl InstallOptions {
    /// The folder that a variable is to name.
    fn folder(&self, engine: Engine, variable: Option<&str>) -> Result<PathBuf, Error> {
        let named = |variable: &str| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || named("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        let usual = || Some(data()?.join("tiletune").join(engine.as_str()));
        let folder = self.folder.clone().or_else(|| named(variable?)).or_else(usual);
        let folder = folder.ok_or_else(|| Error::usage("there is no home folder; name one for the files with --to"))?;
        std::path::absolute(&folder).map_err(Error::io("find", &folder))
    }
}

pub fn install(families: Families, job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    let planner = Planner::new(families, job);
    let won = job.server.as_ref().map(|_| server::to_install(job, &planner)).transpose()?;
    let (engine, mut saved) = match (&won, job.engine) {
        (Some(won), Some(engine)) => (engine, won.files.iter().filter_map(|file| Saved::new(file, engine)).collect()),
        _ => saved_files(job)?,
    };
    let (release, mut installed) = (check::Release::new(&planner, engine), Installed::new(engine));
    installed.notes.extend(other_device(&planner, &saved)?);
    match won {
        Some(won) => (installed.flags, installed.notes) = (won.flags.into_iter().collect(), won.notes),
        None => {
            installed.notes.extend(unread(job, &planner, &saved).into_iter().chain(store::usable(&job.save_dir)?.1))
        }
    }
    let triton_version = (engine == Engine::Sglang).then(|| planner.machine.triton_version()).flatten();
    // Of one file in several Triton versions' folders, only the one that the engine would take.
    saved.retain(|saved| {
        let taken = saved.name.find_in(engine, &saved.device, triton_version.as_deref(), &job.save_dir);
        taken.ok().flatten().is_none_or(|taken| taken.ends_with(&saved.file))
    });
    for path in saved.iter().map(|saved| job.save_dir.join(&saved.file)) {
        if let Some(problem) = check::first_error(families, &path, engine, Some(&release)) {
            return Err(Error::new(format!(
                "nothing was installed, since {} fails its check: {problem}",
                path.display()
            )));
        }
    }
    let shipped = |name: &FileName| {
        let package = planner.machine.package(engine)?;
        let lacking = || Error::new(format!("{} has no folder for these files; is it {engine}?", package.display()));
        name.package_folder(engine, &package).ok_or_else(lacking)
    };

    let (mut destinations, mut folders) = (BTreeMap::new(), Vec::new());
    for saved in &saved {
        let variable = saved.name.folder_variable(engine);
        let in_package = engine != Engine::Native && (variable.is_none() || options.into_package);
        let root = if in_package { shipped(&saved.name)? } else { options.folder(engine, variable)? };
        let file = saved.place(triton_version.as_deref())?;
        let destination = destinations
            .entry((root.clone(), in_package))
            .or_insert_with(|| Destination::new(&root, &job.save_dir, &release));
        if let Some(variable) = variable.filter(|_| !in_package) {
            installed.variables.insert(variable, root.clone());
            if let Some(versions) = file.iter().next().filter(|_| engine == Engine::Sglang) {
                if root.canonicalize().ok() == job.save_dir.canonicalize().ok() {
                    return Err(Error::usage(
                        "SGLang's own files would be mirrored into the save folder; name another with --to",
                    ));
                }
                destination.hidden.insert((shipped(&saved.name)?, PathBuf::from(versions)));
            }
        }
        destination.files.push((saved, file));
        // A variable that is set already would still win over the package.
        folders.push(if in_package { variable.and_then(env::var_os).map(PathBuf::from) } else { Some(root) });
    }
    // Whatever would stop one folder is found before any changes.
    let drafts = destinations.values().map(Destination::draft).collect::<Result<Vec<_>, _>>()?;
    for (((_, in_package), destination), draft) in destinations.iter().zip(drafts) {
        installed.notes.extend((draft.unsound > 0).then(|| {
            format!(
                "files that SGLang ships and that fail their check are not mirrored, so it uses defaults there: {}",
                draft.unsound
            )
        }));
        let makes = !options.dry_run && (options.change_package || !in_package);
        installed.changes.extend(if makes && !draft.is_empty() { destination.make()? } else { draft.changes(false) });
    }

    let package = planner.machine.package(engine).ok();
    for (saved, folder) in saved.iter().zip(folders) {
        let (folder, package, triton_version) = (folder.as_deref(), package.as_deref(), triton_version.as_deref());
        let taken = Reader { engine, folder, package, triton_version }.takes(&saved.name, &saved.device)?;
        let tuned = taken.as_ref().is_some_and(|path| {
            store::is_installed(&job.save_dir, &saved.file, path)
                && check::first_error(families, path, engine, Some(&release)).is_none()
        });
        installed.files.push(Confirmed { file: saved.file.clone(), taken, tuned });
    }
    Ok(installed)
}

/// Says so if this machine has a GPU, and files are named for another. It is an error if all are.
fn other_device(planner: &Planner, saved: &[Saved]) -> Result<Option<String>, Error> {
    let Some(engine) = saved.first().map(|saved| saved.engine).filter(|&engine| engine != Engine::Native) else {
        return Ok(None);
    };
    let Ok(gpu) = planner.machine.device(false).map(|gpu| gpu.name) else { return Ok(None) };
    let differs =
        |saved: &&Saved| saved.name.render(engine, &gpu).ok() != saved.name.render(engine, &saved.device).ok();
    let Some(Saved { device, .. }) = saved.iter().find(differs) else { return Ok(None) };
    let words = format!("{engine} will not look for the files of {device} on this machine's {gpu}");
    match saved.iter().all(|saved| differs(&saved)) {
        true => Err(Error::new(format!("{words}; tune here, or name the server's GPU with --device-name"))),
        false => Ok(Some(words)),
    }
}

/// Which files an untouched server would not read, as far as their names tell.
fn unread(job: &Job, planner: &Planner, saved: &[Saved]) -> BTreeSet<String> {
    let note = |Saved { engine, name, device, .. }: &Saved| {
        let family = planner.families.owner(name)?;
        let kernel = Defaults::new(job, &planner.machine, *engine, Some(&nominal(device))).of_name(family, name)?;
        (!kernel.reads_file).then_some(format!(
            "{engine} runs {} by default, so the {} files will go unread; give `tune` and `install` the server's \
             command after --, and a flag is printed if it wins",
            kernel.name,
            family.name()
        ))
    };
    saved.iter().filter_map(note).collect()
}

pub fn uninstall(families: Families, job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    let engine = job.engine.map_or_else(
        || {
            let unnamed = |cause: Error| match cause.is_usage() {
                true => cause,
                false => Error::new(format!(
                    "{} does not tell whose files to take back; give --engine",
                    job.save_dir.display()
                )),
            };
            saved_files(job).map(|(engine, _)| engine).map_err(unnamed)
        },
        Ok,
    )?;
    let package = Planner::new(families, job).machine.package(engine);
    let (mut installed, mut roots) = (Installed::new(engine), BTreeSet::new());
    for name in families.iter().filter_map(Definition::example_file) {
        roots.extend(package.iter().filter_map(|package| name.package_folder(engine, package)));
        roots.insert(options.folder(engine, name.folder_variable(engine))?);
    }
    for root in roots {
        installed.changes.extend(record::undo(&root, |file| Saved::new(file, engine).is_some(), options.dry_run)?);
    }
    let unseen = package.err().filter(|_| engine != Engine::Native);
    installed.notes.extend(unseen.map(|cause| format!("the engine's package was not looked at: {cause}")));
    Ok(installed)
}

impl Installed {
    fn new(engine: Engine) -> Self {
        let (changes, variables, flags, files, notes) = Default::default();
        Self { engine, changes, variables, flags, files, notes }
    }
}
