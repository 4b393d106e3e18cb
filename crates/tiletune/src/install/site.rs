//! The changes to one folder that an engine reads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tiletune_tune::Journal;

use super::record::{self, Record};
use super::{Action, Change, Saved};
use crate::{ConfigFile, Engine, Error, FileName, check, store};

pub struct Site {
    root: PathBuf,
    record: Record,
    /// By path in the folder: what is done, and the new contents.
    edits: BTreeMap<PathBuf, (Action, Option<Vec<u8>>)>,
    /// The names of the tuned files.
    tuned: BTreeSet<PathBuf>,
}

impl Site {
    pub fn open(root: &Path) -> Result<Self, Error> {
        Ok(Self { root: root.to_owned(), record: Record::open(root)?, edits: BTreeMap::new(), tuned: BTreeSet::new() })
    }

    /// Merges a saved file into whatever stands at `file`, so that neither another model's MoT shapes nor earlier
    /// measured entries give way to fillers. Gives the file as it will be.
    pub fn add(&mut self, save_dir: &Path, saved: &Saved, file: &Path) -> Result<ConfigFile, Error> {
        let (ours, path) = (ConfigFile::read(save_dir.join(&saved.file))?, self.root.join(file));
        let journal = Journal::read(store::journal_path(save_dir, &saved.file))?;
        let present = store::read(&path)?;
        // Entries that would fail are not worth keeping, except in the backup.
        let usable = present.clone().filter(|_| check::first_error(&path, saved.engine).is_none());
        let mut merged = usable.filter(|file| file.format() == ours.format()).unwrap_or_else(|| ours.clone());
        for (section, table) in ours.tables() {
            let measured = store::measured(&journal, section, Some(table))?;
            // With no journal to tell them apart, every entry is taken as meant.
            let all = || table.iter().map(|(size, entry)| (size, entry.clone()));
            let meant = all().filter(|(size, _)| measured.is_empty() || measured.contains_key(size));
            merged.table_mut(section)?.merge(meant, all());
        }
        if let Some(version) = ours.triton_version() {
            merged.set_triton_version(Some(version));
        }
        if present.as_ref() != Some(&merged) {
            let action = if present.is_some() { Action::Update } else { Action::Add };
            self.edits.insert(file.to_owned(), (action, Some(merged.to_string().into_bytes())));
        }
        self.tuned.extend(file.file_name().map(PathBuf::from));
        Ok(merged)
    }

    /// Keeps a copy of every sound file that SGLang ships in `shipped/versions`, since its variable hides them. One with
    /// a tuned file's name is left out, as a higher version's folder would win. Gives the number of unsound ones.
    pub fn mirror(&mut self, shipped: &Path, versions: &Path) -> Result<usize, Error> {
        let mut own = store::files(&self.root).unwrap_or_default();
        own.retain(|file| !self.holds_mirror(file));
        let names = own.iter().filter_map(|file| file.file_name().map(PathBuf::from));
        let tuned: BTreeSet<_> = names.chain(self.tuned.iter().cloned()).collect();
        let (mut wanted, mut unsound) = (BTreeSet::new(), 0);
        for file in store::files(shipped)?.into_iter().filter(|file| file.starts_with(versions)) {
            let (source, name) = (shipped.join(&file), Path::new(file.file_name().unwrap_or_default()));
            if tuned.contains(name) || FileName::parse(Engine::Sglang, &name.to_string_lossy()).is_err() {
                continue;
            }
            if check::first_error(&source, Engine::Sglang).is_some() {
                unsound += 1;
                continue;
            }
            let contents = record::read(&source)?;
            if contents != record::read(&self.root.join(&file))? {
                self.edits.insert(file.clone(), (Action::Mirror, contents));
            }
            wanted.insert(file);
        }
        let stale = |file: &&PathBuf| file.starts_with(versions) && !wanted.contains(*file) && self.holds_mirror(file);
        for file in self.record.mirrors().filter(stale).cloned().collect::<Vec<_>>() {
            self.edits.entry(file).or_insert((Action::Remove, None));
        }
        Ok(unsound)
    }

    fn holds_mirror(&self, file: &Path) -> bool {
        record::read(&self.root.join(file))
            .ok()
            .flatten()
            .is_some_and(|contents| self.record.is_mirror(file, &contents))
    }

    /// Lists the changes, and with `make` makes them.
    pub fn finish(mut self, make: bool) -> Result<Vec<Change>, Error> {
        if make && !self.edits.is_empty() {
            let edits = self.edits.iter();
            let files =
                edits.map(|(file, (action, contents))| (&**file, contents.as_deref(), *action == Action::Mirror));
            self.record.write(&files.collect::<Vec<_>>())?;
        }
        let change = |(file, &(action, _)): (&PathBuf, _)| {
            let backup = Some(self.record.backup(file)).filter(|backup| backup.exists() || !make);
            Change {
                path: self.root.join(file),
                action,
                backup: backup.filter(|_| action == Action::Update),
                made: make,
            }
        };
        Ok(self.edits.iter().map(change).collect())
    }
}
