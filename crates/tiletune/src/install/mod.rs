//! From a save folder to the places where an engine reads its files, and back.

mod record;
mod site;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::lookup::Reader;
use crate::machine::Machine;
use crate::{ConfigFile, Dtype, Engine, Error, Family, FileName, Job, LoraKernel, check, store};
use record::Record;
use site::Site;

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
    pub variables: BTreeMap<&'static str, PathBuf>,
    /// The server's flags that select the tuned kernels.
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
    pub path: PathBuf,
    /// What is done to it.
    pub action: Action,
    /// Where its original is kept.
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
    let (files, folder) = (store::files(&job.save_dir)?, job.save_dir.display());
    let of = |engine| (engine, files.iter().filter_map(|file| Saved::new(file, engine)).collect::<Vec<_>>());
    let engines = job.engine.as_ref().map_or(Engine::ALL, std::slice::from_ref);
    let mut found: Vec<_> = engines.iter().copied().map(of).filter(|(_, files)| !files.is_empty()).collect();
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|(engine, _)| engine.as_str()).collect();
        return Err(Error::usage(format!("{folder} has files for {}; choose with --engine", names.join(" and "))));
    }
    let whose = job.engine.map_or(String::new(), |engine| format!(" that {engine} reads"));
    found.pop().ok_or_else(|| Error::new(format!("{folder} has no config files{whose}; `tiletune tune` writes them")))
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

/// Puts the save folder's files where their engine reads them, with a backup of whatever they change, and then asks
/// which files the engine would take. Nothing is changed if one of them fails [`check`](crate::check()).
pub fn install(job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    let ((engine, mut saved), machine) = (saved_files(job)?, Machine::new(job));
    let triton_version = (engine == Engine::Sglang).then(|| machine.triton_version()).flatten();
    // Of one file in several Triton versions' folders, only the one that the engine would take.
    saved.retain(|saved| {
        let taken = saved.name.find_in(engine, &saved.device, triton_version.as_deref(), &job.save_dir);
        taken.ok().flatten().is_none_or(|taken| taken.ends_with(&saved.file))
    });
    for path in saved.iter().map(|saved| job.save_dir.join(&saved.file)) {
        if let Some(problem) = check::first_error(&path, engine) {
            return Err(Error::new(format!(
                "nothing was installed, since {} fails its check: {problem}",
                path.display()
            )));
        }
    }
    let shipped = |name: &FileName| {
        let package = machine.package(engine)?;
        let lacking = || Error::new(format!("{} has no folder for these files; is it {engine}?", package.display()));
        name.package_folder(engine, &package).ok_or_else(lacking)
    };

    let (mut installed, mut sites, mut hidden) = (Installed::new(engine), BTreeMap::new(), BTreeSet::new());
    let mut expected: Vec<(ConfigFile, Option<PathBuf>)> = Vec::new();
    for saved in &saved {
        let variable = saved.name.folder_variable(engine);
        let in_package = engine != Engine::Native && (variable.is_none() || options.into_package);
        let root = if in_package { shipped(&saved.name)? } else { options.folder(engine, variable)? };
        let file = saved.place(triton_version.as_deref())?;
        let place = (root.clone(), in_package);
        if !sites.contains_key(&place) {
            sites.insert(place.clone(), Site::open(&root)?);
        }
        if let Some(variable) = variable.filter(|_| !in_package) {
            installed.variables.insert(variable, root.clone());
            if let Some(versions) = file.iter().next().filter(|_| engine == Engine::Sglang) {
                if root.canonicalize().ok() == job.save_dir.canonicalize().ok() {
                    return Err(Error::usage(
                        "SGLang's own files would be mirrored into the save folder; name another with --to",
                    ));
                }
                hidden.insert((place.clone(), shipped(&saved.name)?, PathBuf::from(versions)));
            }
        }
        installed.flags.extend(Family::of(&saved.name).and_then(|family| family.selector(engine)));
        let merged = sites.get_mut(&place).expect("it was opened").add(&job.save_dir, saved, &file)?;
        // A variable that is set already would still win over the package.
        expected
            .push((merged, if in_package { variable.and_then(env::var_os).map(PathBuf::from) } else { Some(root) }));
    }
    for (place, shipped, versions) in hidden {
        let unsound = sites.get_mut(&place).expect("it was opened").mirror(&shipped, &versions)?;
        installed.notes.extend((unsound > 0).then(|| {
            format!("files that SGLang ships and that fail their check are not mirrored, so it uses defaults there: {unsound}")
        }));
    }
    for ((_, in_package), site) in sites {
        installed.changes.extend(site.finish(!options.dry_run && (options.change_package || !in_package))?);
    }

    let package = machine.package(engine).ok();
    for (saved, (merged, folder)) in saved.iter().zip(expected) {
        let (folder, package, triton_version) = (folder.as_deref(), package.as_deref(), triton_version.as_deref());
        let taken = Reader { engine, folder, package, triton_version }.takes(&saved.name, &saved.device)?;
        let tuned = taken.as_ref().is_some_and(|path| ConfigFile::read(path).is_ok_and(|file| file == merged));
        installed.files.push(Confirmed { file: saved.file.clone(), taken, tuned });
    }
    installed.notes.extend(other_device(&machine, &saved));
    Ok(installed)
}

/// Says so if this machine has a GPU, and the files are named for another.
fn other_device(machine: &Machine, saved: &[Saved]) -> Option<String> {
    let mut for_gpus = saved.iter().filter(|saved| saved.engine != Engine::Native).peekable();
    let engine = for_gpus.peek()?.engine;
    let gpu = machine.device(false).ok()?.name;
    let differs =
        |saved: &&Saved| saved.name.render(engine, &gpu).ok() != saved.name.render(engine, &saved.device).ok();
    Some(format!("{engine} will not look for the files of {} on this machine's {gpu}", for_gpus.find(differs)?.device))
}

/// Takes back all that [`install`] has done for the engine, from any save folder: in its package, and in the folders
/// that the same options lead to.
pub fn uninstall(job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    let engine = job.engine.map_or_else(|| saved_files(job).map(|(engine, _)| engine), Ok)?;
    let package = Machine::new(job).package(engine);
    let (mut installed, mut roots) = (Installed::new(engine), BTreeSet::new());
    let dtype = Dtype::W16a16;
    // One name of each kind.
    for name in [
        FileName::FusedMoe { experts: 1, width: 1, dtype, block_shape: None, per_channel: false, down: false },
        FileName::W8a8 { n: 1, k: 1, block_shape: [1, 1] },
        FileName::Lora { kernel: LoraKernel::Shrink, k: 1, rank: 1, slices: 1 },
        FileName::Mot { dtype },
    ] {
        roots.extend(package.iter().filter_map(|package| name.package_folder(engine, package)));
        roots.insert(options.folder(engine, name.folder_variable(engine))?);
    }
    for root in roots {
        installed
            .changes
            .extend(Record::open(&root)?.undo(|file| Saved::new(file, engine).is_some(), options.dry_run)?);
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
