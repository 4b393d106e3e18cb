//! What has been installed in a folder, and the way back.
//!
//! A file's backup and its line in the record are on disk before the file changes. So whenever a run dies, the file is
//! either as it was, or one that the record knows. Whoever writes holds the folder's lock from before reading the record.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tiletune_gpu_bench::digest;
use tiletune_job::Error;
use tiletune_runner::folder::expect_file;
use tiletune_tunecfg::FolderLock;

use super::{Action, Change};

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

const FOLDER: &str = ".tiletune-install";
const VERSION: u32 = 1;

pub struct Record {
    root: PathBuf,
    stored: Stored,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    files: BTreeMap<PathBuf, Written>,
    /// The subfolders that were made for them.
    #[serde(default)]
    folders: BTreeSet<PathBuf>,
    /// How many folders were made to have the folder itself, counting it.
    #[serde(default)]
    levels: usize,
}

#[derive(Serialize, Deserialize)]
struct Written {
    /// Whether a file stood there before, which the backup then holds.
    replaced: bool,
    /// The target of the symbolic link that stood there, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    link: Option<PathBuf>,
    /// Whether it is only a copy of a file that the engine ships.
    mirror: bool,
    /// Of all that was written there. Any other contents are someone else's.
    digests: Vec<String>,
}

/// The contents of a file that may not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match expect_file(path).and_then(|()| fs::read(path)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        contents => contents.map(Some).map_err(Error::io("read", path)),
    }
}

impl Record {
    pub fn open(root: &Path) -> Result<Self, Error> {
        let mut record =
            Self { root: root.to_owned(), stored: Stored { format_version: VERSION, ..Stored::default() } };
        let path = record.path();
        let Some(bytes) = read(&path)? else { return Ok(record) };
        let unreadable = |cause| Error::new(format!("cannot read {}: {cause}", path.display()));
        record.stored = serde_json::from_slice(&bytes).map_err(|cause| unreadable(cause.to_string()))?;
        let leaves = |file: &&PathBuf| !file.components().all(|part| matches!(part, Component::Normal(_)));
        match (record.stored.format_version, record.stored.files.keys().chain(&record.stored.folders).find(leaves)) {
            (VERSION, None) => Ok(record),
            (VERSION, Some(file)) => Err(unreadable(format!("{} is not inside the folder", file.display()))),
            (version, _) => {
                Err(unreadable(format!("its format is version {version}, and this release reads {VERSION}")))
            }
        }
    }

    fn path(&self) -> PathBuf {
        self.root.join(FOLDER).join("record")
    }

    fn save(&self, lock: &FolderLock) -> Result<(), Error> {
        let text = serde_json::to_string_pretty(&self.stored).map_err(io::Error::other);
        Ok(lock.replace(&self.path(), (text.map_err(Error::io("write", &self.path()))? + "\n").as_bytes())?)
    }

    /// Its name is none that an engine would load.
    pub fn backup(&self, file: &Path) -> PathBuf {
        self.root.join(FOLDER).join("backup").join(file).with_added_extension("orig")
    }

    /// The line of a file that still holds what was installed.
    fn own(&self, file: &Path, contents: &[u8]) -> Option<&Written> {
        self.stored.files.get(file).filter(|written| written.digests.contains(&digest(contents)))
    }

    pub fn is_mirror(&self, file: &Path, contents: &[u8]) -> bool {
        self.own(file, contents).is_some_and(|written| written.mirror)
    }

    pub fn mirrors(&self) -> impl Iterator<Item = &PathBuf> {
        self.stored.files.iter().filter(|(_, written)| written.mirror).map(|(file, _)| file)
    }

    /// Gives files new contents, or removes them. Each comes with whether it is a mirror. `levels` folders were made to
    /// take the lock. A symbolic link is replaced, and its target left alone.
    pub fn write(
        &mut self,
        lock: &FolderLock,
        levels: usize,
        files: &[(&Path, Option<&[u8]>, bool)],
    ) -> Result<(), Error> {
        let folders = files.iter().flat_map(|(file, ..)| file.ancestors().skip(1));
        self.stored.folders.extend(folders.filter(|folder| !self.root.join(folder).exists()).map(PathBuf::from));
        self.stored.levels = self.stored.levels.max(levels);
        // Backups with no record would never be removed.
        self.save(lock)?;
        for &(file, contents, mirror) in files {
            let (present, link) = (read(&self.root.join(file))?, fs::read_link(self.root.join(file)).ok());
            // An upgrade of the engine may have put a new original there since.
            if link.is_some() || present.as_ref().is_none_or(|present| self.own(file, present).is_none()) {
                present.iter().try_for_each(|present| lock.replace(&self.backup(file), present))?;
                let written = Written { replaced: present.is_some(), link, mirror, digests: Vec::new() };
                self.stored.files.insert(file.into(), written);
            }
            if let Some(written) = self.stored.files.get_mut(file) {
                written.mirror = mirror;
                written.digests.extend(contents.map(digest));
            }
        }
        self.save(lock)?;
        files.iter().try_for_each(|&(file, contents, _)| put(lock, &self.root.join(file), contents))
    }

    /// Puts back what stood at one file's place, or with no lock only says what that takes.
    fn restore(&self, lock: Option<&FolderLock>, file: &Path, written: &Written) -> Result<Option<Change>, Error> {
        let (path, backup) = (self.root.join(file), self.backup(file));
        if written.link.is_some() && fs::read_link(&path).ok() == written.link {
            return Ok(None);
        }
        let Some(present) = read(&path)? else { return Ok(None) };
        let original = written.replaced.then(|| fs::read(&backup).map_err(Error::io("read", &backup))).transpose()?;
        let action = match (self.own(file, &present), &original, &written.link) {
            (_, Some(original), None) if *original == present => return Ok(None),
            (None, ..) => Action::Leave,
            (Some(_), None, None) => Action::Remove,
            (Some(_), ..) => Action::Restore,
        };
        match (lock.filter(|_| action != Action::Leave), &written.link) {
            (Some(_), Some(target)) => {
                let new = self.root.join(FOLDER).join("link");
                let _ = fs::remove_file(&new);
                symlink(target, &new).and_then(|()| fs::rename(&new, &path)).map_err(Error::io("restore", &path))?;
            }
            (Some(lock), None) => put(lock, &path, original.as_deref())?,
            (None, _) => {}
        }
        let backup = (action == Action::Leave && written.replaced).then_some(backup);
        Ok(Some(Change { path, action, backup, made: lock.is_some() }))
    }

    /// Drops these files' lines and backups, and each folder that was made and is now empty. The record goes last.
    fn forget(mut self, lock: FolderLock, files: &[PathBuf]) -> Result<(), Error> {
        let parents = files.iter().filter_map(|file| file.parent()).filter(|folder| *folder != Path::new(""));
        for folder in parents.collect::<BTreeSet<_>>().into_iter().map(|folder| self.root.join(folder)) {
            // Taking a lock clears what a killed writer left.
            drop(folder.is_dir().then(|| FolderLock::new(&folder)));
        }
        self.stored.folders.iter().rev().for_each(|folder| drop(fs::remove_dir(self.root.join(folder))));
        let own = self.root.join(FOLDER);
        if self.path().exists() {
            files.iter().for_each(|file| drop(self.stored.files.remove(file)));
            self.save(&lock)?;
            files.iter().for_each(|file| drop(fs::remove_file(self.backup(file))));
            if !self.stored.files.is_empty() {
                return Ok(());
            }
            let _ = fs::remove_dir_all(own.join("backup"));
            fs::remove_dir_all(&own).map_err(Error::io("remove", &own))?;
        } else if own.is_dir() {
            drop(FolderLock::new(&own));
            let _ = fs::remove_dir(&own);
        }
        drop(lock);
        let _ = self.root.ancestors().take(self.stored.levels).try_for_each(fs::remove_dir);
        Ok(())
    }
}

/// Puts back what stood at the `wanted` files' places in a folder, but leaves one that someone else has changed since.
pub fn undo(root: &Path, wanted: impl Fn(&Path) -> bool, dry_run: bool) -> Result<Vec<Change>, Error> {
    let lock = (!dry_run && root.is_dir()).then(|| FolderLock::new(root)).transpose();
    let record = Record::open(root)?;
    let files: Vec<_> = record.stored.files.iter().filter(|(file, _)| wanted(file)).collect();
    // A folder with nothing to take back need not be writable.
    let lock = if files.is_empty() { lock.unwrap_or_default() } else { lock? };
    let (mut changes, mut done) = (Vec::new(), Vec::new());
    for (file, written) in files {
        let change = record.restore(lock.as_ref(), file, written)?;
        // The backup of a file that was left is still the only copy of its original.
        done.extend(change.as_ref().is_none_or(|change| change.backup.is_none()).then(|| file.clone()));
        changes.extend(change);
    }
    lock.map_or(Ok(()), |lock| record.forget(lock, &done))?;
    Ok(changes)
}

fn put(lock: &FolderLock, path: &Path, contents: Option<&[u8]>) -> Result<(), Error> {
    match contents {
        Some(contents) => Ok(lock.replace(path, contents)?),
        None => fs::remove_file(path).map_err(Error::io("remove", path)),
    }
}
