//! The changes to one folder that an engine reads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tiletune_family::Families;
use tiletune_job::Error;
use tiletune_runner::store;
use tiletune_tune::Journal;
use tiletune_tunecfg::{ConfigFile, Engine, FileName, FolderLock};

use super::record::{self, Record};
use super::{Action, Change, Saved};
use crate::check;

/// What is to go into a folder.
pub struct Destination<'a> {
    root: PathBuf,
    save_dir: &'a Path,
    release: &'a check::Release<'a>,
    /// Each with its path in the folder.
    pub files: Vec<(&'a Saved, PathBuf)>,
    /// The folders of SGLang's package that this one hides, each with its subfolder for the versions of Triton.
    pub hidden: BTreeSet<(PathBuf, PathBuf)>,
}

/// What that takes, with the folder as it stood when it was read.
pub struct Edits {
    root: PathBuf,
    record: Record,
    /// By path in the folder: what is done, and the new contents.
    edits: BTreeMap<PathBuf, (Action, Option<Vec<u8>>)>,
    /// The names of the tuned files.
    tuned: BTreeSet<PathBuf>,
    /// The hidden files that fail their check.
    pub unsound: usize,
}

impl<'a> Destination<'a> {
    pub fn new(root: &Path, save_dir: &'a Path, release: &'a check::Release<'a>) -> Self {
        Self { root: root.to_owned(), save_dir, release, files: Vec::new(), hidden: BTreeSet::new() }
    }

    /// It only reads, and so takes no lock.
    pub fn draft(&self) -> Result<Edits, Error> {
        let (edits, tuned) = Default::default();
        let mut draft = Edits { root: self.root.clone(), record: Record::open(&self.root)?, edits, tuned, unsound: 0 };
        self.files.iter().try_for_each(|(saved, file)| draft.add(self.save_dir, saved, file, self.release))?;
        self.hidden
            .iter()
            .try_for_each(|(shipped, versions)| draft.mirror(self.release.families, shipped, versions))?;
        Ok(draft)
    }

    /// Drafts the changes and makes them, with other writers kept out from first to last.
    pub fn make(&self) -> Result<Vec<Change>, Error> {
        let missing = self.root.ancestors().take_while(|folder| !folder.exists()).count();
        let lock = FolderLock::new(&self.root)?;
        let mut draft = self.draft()?;
        let edits = draft.edits.iter();
        let files = edits.map(|(file, (action, contents))| (&**file, contents.as_deref(), *action == Action::Mirror));
        draft.record.write(&lock, missing, &files.collect::<Vec<_>>())?;
        Ok(draft.changes(true))
    }
}

impl Edits {
    /// Merges a saved file into whatever stands at `file`.
    fn add(&mut self, save_dir: &Path, saved: &Saved, file: &Path, release: &check::Release) -> Result<(), Error> {
        let (ours, path) = (ConfigFile::read(save_dir.join(&saved.file))?, self.root.join(file));
        let journal = Journal::read(store::journal_path(save_dir, &saved.file))?;
        let present = store::read(&path)?;
        // Entries that would fail are not worth keeping, except in the backup.
        let usable = present
            .clone()
            .filter(|_| check::first_error(release.families, &path, saved.engine, Some(release)).is_none());
        let mut merged = usable.filter(|file| file.format() == ours.format()).unwrap_or_else(|| ours.clone());
        store::overlay(&mut merged, &ours, &journal)?;
        if present.as_ref() != Some(&merged) {
            let action = if present.is_some() { Action::Update } else { Action::Add };
            self.edits.insert(file.to_owned(), (action, Some(merged.to_string().into_bytes())));
        }
        self.tuned.extend(file.file_name().map(PathBuf::from));
        Ok(())
    }

    /// Keeps a copy of every sound file that SGLang ships in `shipped/versions`, since its variable hides them. One with
    /// a tuned file's name is left out, as a higher version's folder would win.
    fn mirror(&mut self, families: Families, shipped: &Path, versions: &Path) -> Result<(), Error> {
        let mut own = store::list(&self.root).unwrap_or_default().files;
        own.retain(|file| !self.holds_mirror(file));
        let names = own.iter().filter_map(|file| file.file_name().map(PathBuf::from));
        let tuned: BTreeSet<_> = names.chain(self.tuned.iter().cloned()).collect();
        let mut wanted = BTreeSet::new();
        for file in store::list(shipped)?.files.into_iter().filter(|file| file.starts_with(versions)) {
            let (source, name) = (shipped.join(&file), Path::new(file.file_name().unwrap_or_default()));
            if tuned.contains(name) || FileName::parse(Engine::Sglang, &name.to_string_lossy()).is_err() {
                continue;
            }
            if check::first_error(families, &source, Engine::Sglang, None).is_some() {
                self.unsound += 1;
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
        Ok(())
    }

    fn holds_mirror(&self, file: &Path) -> bool {
        record::read(&self.root.join(file))
            .ok()
            .flatten()
            .is_some_and(|contents| self.record.is_mirror(file, &contents))
    }

    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
    }

    pub fn changes(&self, made: bool) -> Vec<Change> {
        let change = |(file, &(action, _)): (&PathBuf, _)| {
            let backup = Some(self.record.backup(file)).filter(|backup| backup.exists() || !made);
            Change { path: self.root.join(file), action, backup: backup.filter(|_| action == Action::Update), made }
        };
        self.edits.iter().map(change).collect()
    }
}
