//! The save folder: config files, and beside them the journals that know which entries were measured.
//!
//! A decision goes into the journal before it goes into the file. So a run that dies between the two loses nothing,
//! and an entry counts as measured only while it equals the journal's latest decision.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tiletune_tune::{Fingerprint, Journal};
use tiletune_tunecfg::{ConfigFile, Engine, Entry, FileName, Layout, Section, Table};

use crate::planner::Planned;
use crate::{Error, Job, Measurement, Task};

/// The save folder's subfolder for journals, which mirrors the rest.
pub const JOURNALS: &str = "journal";
/// Config files lie at most this far below a save folder.
const DEEPEST: usize = 2;

pub fn journal_path(save_dir: &Path, file: &Path) -> PathBuf {
    save_dir.join(JOURNALS).join(file).with_extension("jsonl")
}

pub fn create(save_dir: &Path) -> Result<(), Error> {
    fs::create_dir_all(save_dir).map_err(|cause| {
        Error::new(format!("cannot create {}: {cause}; choose another --save-dir", save_dir.display()))
    })
}

/// The config files of a save folder, by relative path.
pub fn files(save_dir: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    let mut files = BTreeSet::new();
    list(save_dir, Path::new(""), &mut files).map_err(Error::io("read", save_dir))?;
    Ok(files)
}

/// Adds the files below `root/folder` that have some engine's name for a config file.
fn list(root: &Path, folder: &Path, files: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let name = entry?.file_name();
        let path = folder.join(&name);
        if root.join(&path).is_dir() {
            if path != Path::new(JOURNALS) && path.components().count() <= DEEPEST {
                list(root, &path, files)?;
            }
        } else if could_be_saved(&path) {
            files.insert(path);
        }
    }
    Ok(())
}

/// Whether a relative path stays in its folder, and ends in some engine's name for a config file.
pub fn could_be_saved(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.components().all(|part| matches!(part, Component::Normal(_)))
        && Engine::ALL.iter().any(|&engine| FileName::parse(engine, &name).is_ok())
}

/// A journal's note of what one search chose.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    /// A MoT file's `K_N`.
    pub section: Option<String>,
    /// How hard the search tried.
    pub effort: String,
    pub measurements: Vec<Measurement>,
    /// What the table was tuned for. A model that finds it settled already notes only this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The engine's version. It is no part of the fingerprint, as a release that keeps the kernel keeps its times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// See [`TaskReport::ruled_out`](crate::TaskReport::ruled_out).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ruled_out: Option<BTreeMap<String, usize>>,
}

impl Decision {
    pub fn new(section: Option<String>, effort: &str, measurements: Vec<Measurement>) -> Self {
        Self { section, effort: effort.into(), measurements, task: None, release: None, ruled_out: None }
    }
}

/// The latest decision at one key of a table.
pub struct Decided {
    pub fingerprint: Fingerprint,
    pub effort: String,
    pub measurement: Measurement,
}

/// The latest decision at each batch size of a table.
pub fn decided(journal: &Journal, section: Option<&Section>) -> Result<BTreeMap<u32, Decided>, Error> {
    let (section, mut latest) = (section.map(Section::to_string), BTreeMap::new());
    for (fingerprint, decision) in journal.notes::<Decision>()?.into_iter().filter(|note| note.1.section == section) {
        for measurement in decision.measurements {
            let (fingerprint, effort) = (fingerprint.clone(), decision.effort.clone());
            latest.insert(measurement.batch_size, Decided { fingerprint, effort, measurement });
        }
    }
    Ok(latest)
}

/// Those of a table's entries that are measured ones.
pub fn measured(
    journal: &Journal,
    section: Option<&Section>,
    table: Option<&Table>,
) -> Result<BTreeMap<u32, Decided>, Error> {
    let mut latest = decided(journal, section)?;
    latest.retain(|&size, decided| table.and_then(|table| table.get(size)) == Some(&decided.measurement.config));
    Ok(latest)
}

/// A file that may not exist.
pub fn read(path: &Path) -> Result<Option<ConfigFile>, Error> {
    match ConfigFile::read(path) {
        Err(error) if error.is_not_found() => Ok(None),
        file => Ok(Some(file?)),
    }
}

/// A table as the save folder has it, and as the engine ships it.
pub struct Tables {
    pub saved: Option<Table>,
    pub shipped: Option<Table>,
}

impl Tables {
    /// `package` is the engine's folder.
    pub fn find(
        job: &Job,
        planned: &Planned,
        package: Option<&Path>,
        name: &FileName,
        section: Option<&Section>,
    ) -> Result<Self, Error> {
        let (engine, device, triton) = (planned.task.engine, &planned.device, planned.triton_version.as_deref());
        let table = |path: PathBuf| -> Result<Option<Table>, Error> {
            Ok(read(&path)?.and_then(|file| file.table(section).filter(|table| !table.is_empty()).cloned()))
        };
        let shipped = package.map(|package| name.find_shipped(engine, device, triton, package)).transpose()?.flatten();
        let saved = table(job.save_dir.join(name.path(engine, device, triton)?))?;
        Ok(Self { saved, shipped: shipped.map(table).transpose()?.flatten() })
    }

    /// The table that the engine would read.
    pub fn in_force(&self) -> Option<&Table> {
        self.saved.as_ref().or(self.shipped.as_ref())
    }
}

/// One task's table in the save folder.
pub struct Sheet<'a> {
    pub job: &'a Job,
    pub planned: &'a Planned,
    pub layout: &'a dyn Layout,
    pub tables: Tables,
}

impl<'a> Sheet<'a> {
    pub fn open(
        job: &'a Job,
        planned: &'a Planned,
        layout: &'a dyn Layout,
        package: Option<&Path>,
    ) -> Result<Self, Error> {
        let tables = Tables::find(job, planned, package, &layout.file_name(), layout.section().as_ref())?;
        Ok(Self { job, planned, layout, tables })
    }

    pub fn journal_path(&self) -> PathBuf {
        journal_path(&self.job.save_dir, &self.planned.task.file)
    }

    /// What the engine would use with no save folder: its shipped entry, else its default.
    fn filler(&self, batch_size: u32) -> Entry {
        let shipped = self.tables.shipped.as_ref().and_then(|table| table.lookup(batch_size));
        shipped.cloned().unwrap_or_else(|| self.layout.default_entry(batch_size))
    }

    /// The entry to beat. A standard batch size that the saved table lacks is about to get a filler.
    pub fn incumbent(&self, batch_size: u32) -> Entry {
        let standard = self.layout.standard_batch_sizes().contains(&batch_size);
        let saved = self.tables.saved.as_ref();
        let saved = saved.and_then(|table| if standard { table.get(batch_size) } else { table.lookup(batch_size) });
        saved.cloned().unwrap_or_else(|| self.filler(batch_size))
    }

    /// Refuses to replace what was measured for another shape or dtype that has the same file name.
    pub fn check_owner(
        &self,
        journal: &Journal,
        table: Option<&Table>,
        fingerprint: &Fingerprint,
    ) -> Result<(), Error> {
        let task = &self.planned.task;
        let measured = measured(journal, self.layout.section().as_ref(), table)?;
        let owners = task.batch_sizes.iter().filter_map(|size| measured.get(size)?.fingerprint.get("shape"));
        match owners.into_iter().find(|&owner| Some(owner) != fingerprint.get("shape")) {
            Some(owner) if !self.job.force => Err(Error::new(format!(
                "{} holds entries measured for another model or dtype with the same file name, {owner}; \
                 use another --save-dir, or --force to replace them",
                self.job.save_dir.join(&task.file).display()
            ))),
            _ => Ok(()),
        }
    }

    /// Merges measured entries into the file, with fillers at the standard and the shipped batch sizes.
    pub fn save(
        &self,
        journal: &Journal,
        fingerprint: &Fingerprint,
        decision: Decision,
        old: &[Measurement],
    ) -> Result<(), Error> {
        let (task, name, section) = (&self.planned.task, self.layout.file_name(), self.layout.section());
        let decision =
            Decision { section: section.as_ref().map(Section::to_string), task: Some(task.clone()), ..decision };
        let new = &decision.measurements;
        let mut sizes = self.layout.standard_batch_sizes();
        sizes.extend(self.tables.shipped.iter().flat_map(Table::batch_sizes));
        ConfigFile::update(self.job.save_dir.join(&task.file), name.format(), |file| {
            // Under the file's lock, so that journal and file agree on who came last.
            self.check_owner(journal, file.table(section.as_ref()), fingerprint)?;
            let names_model = |(at, known): &(Fingerprint, Decision)| {
                at == fingerprint
                    && known
                        .task
                        .as_ref()
                        .is_some_and(|known| (&known.model, &known.whole) == (&task.model, &task.whole))
            };
            if !new.is_empty() || !journal.notes()?.iter().any(names_model) {
                journal.note(fingerprint, &decision)?;
            }
            if name.takes_triton_version(task.engine) {
                file.set_triton_version(fingerprint.get("triton"));
            }
            // Another process may have decided again since `old` was read.
            let latest = decided(journal, section.as_ref())?;
            let old = old.iter().filter_map(|each| Some(&latest.get(&each.batch_size)?.measurement));
            let entries = new.iter().chain(old).map(|each| (each.batch_size, each.config.clone()));
            file.table_mut(section.as_ref())?.merge(entries, sizes.into_iter().map(|size| (size, self.filler(size))));
            Ok(())
        })
    }
}
