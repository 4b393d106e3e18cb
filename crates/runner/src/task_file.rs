//! One task's table: what the save folder and the engine hold for it, and saving into it.

use std::path::{Path, PathBuf};

use tiletune_gpu_bench::Target;
use tiletune_job::{Error, Job, Measurement};
use tiletune_tune::{Fingerprint, Journal, Settings};
use tiletune_tunecfg::{ConfigFile, Entry, FileName, Layout, Section, Table};

use crate::Planned;
use crate::store::{Decision, decided, journal_path, measured, read};

fn launchable(entry: &Entry, name: &FileName, target: &Target) -> Entry {
    let taken = entry.iter().filter(|(key, _)| target.takes_key(key, name.is_down()) != Some(false));
    taken.map(|(key, value)| (key, value.clone())).collect()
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

    /// Without the keys that this release would raise on.
    pub fn launchable(self, name: &FileName, target: &Target) -> Self {
        let clean = |table: Table| table.iter().map(|(size, entry)| (size, launchable(entry, name, target))).collect();
        Self { saved: self.saved.map(clean), shipped: self.shipped.map(clean) }
    }

    /// The table that the engine would read.
    pub fn in_force(&self) -> Option<&Table> {
        self.saved.as_ref().or(self.shipped.as_ref())
    }
}

/// One task's table in the save folder.
pub struct TaskFile<'a> {
    pub job: &'a Job,
    pub planned: &'a Planned,
    pub layout: &'a dyn Layout,
    pub tables: Tables,
    /// The release whose keys its entries keep to.
    target: Option<&'a Target>,
}

impl<'a> TaskFile<'a> {
    pub fn open(
        job: &'a Job,
        planned: &'a Planned,
        layout: &'a dyn Layout,
        package: Option<&Path>,
    ) -> Result<Self, Error> {
        let tables = Tables::find(job, planned, package, &layout.file_name(), layout.section().as_ref())?;
        Ok(Self { job, planned, layout, tables, target: None })
    }

    /// Leaves out the keys that this release would raise on, which a file for another release may hold.
    pub(crate) fn held_to(self, target: &'a Target) -> Self {
        Self { tables: self.tables.launchable(&self.layout.file_name(), target), target: Some(target), ..self }
    }

    pub fn launchable(&self, entry: &Entry) -> Entry {
        self.target.map_or_else(|| entry.clone(), |target| launchable(entry, &self.layout.file_name(), target))
    }

    /// The facts of a fingerprint that every task has.
    pub fn fingerprint(&self, device: &str) -> Fingerprint {
        let task = &self.planned.task;
        Fingerprint::new()
            .with("family", task.family)
            .with("engine", task.engine)
            .with("device", device)
            .with("shape", serde_json::json!(task.shape))
            .with("seed", self.job.seed)
    }

    /// The job's settings, with a family's usual `budget`.
    pub fn settings(&self, budget: usize) -> Settings {
        let (search, mut settings) = (&self.job.search, Settings::default());
        (settings.seed, settings.budget) = (self.job.seed, search.budget.unwrap_or(budget));
        settings.exhaustive = search.exhaustive || search.record.is_some();
        settings
    }

    pub fn journal_path(&self) -> PathBuf {
        journal_path(&self.job.save_dir, &self.planned.task.file)
    }

    /// What the engine would use with no save folder: its shipped entry, else its default.
    pub fn filler(&self, batch_size: u32) -> Entry {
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
            let table = file.table_mut(section.as_ref())?;
            table.merge(entries, sizes.into_iter().map(|size| (size, self.filler(size))));
            let launchable: Vec<_> = table.iter().map(|(size, entry)| (size, self.launchable(entry))).collect();
            table.merge(launchable, []);
            let table = table.clone();
            for copy in self.layout.copies() {
                file.table_mut(Some(&copy))?.clone_from(&table);
            }
            for (section, table) in self.layout.fallbacks() {
                file.table_mut(Some(&section))?.merge([], table.iter().map(|(size, entry)| (size, entry.clone())));
            }
            Ok(())
        })
    }
}
