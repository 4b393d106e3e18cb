//! What has been installed in a folder, and the way back.
//!
//! A file's backup and its line in the record are on disk before the file changes. So whenever a run dies, the file is
//! either as it was, or one that the record knows.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tiletune_gpu_bench::digest;
use tiletune_tunecfg::replace_file;

use super::{Action, Change};
use crate::Error;

const FOLDER: &str = ".tiletune-install";
const VERSION: u32 = 1;

pub struct Record {
    root: PathBuf,
    stored: Stored,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    files: BTreeMap<PathBuf, Written>,
}

#[derive(Serialize, Deserialize)]
struct Written {
    /// Whether a file stood there before, which the backup then holds.
    replaced: bool,
    /// Whether it is only a copy of a file that the engine ships.
    mirror: bool,
    /// Of all that was written there. Any other contents are someone else's.
    digests: Vec<String>,
}

/// The contents of a file that may not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        contents => contents.map(Some).map_err(Error::io("read", path)),
    }
}

impl Record {
    pub fn open(root: &Path) -> Result<Self, Error> {
        let mut record =
            Self { root: root.to_owned(), stored: Stored { format_version: VERSION, files: BTreeMap::new() } };
        let path = record.path();
        let Some(bytes) = read(&path)? else { return Ok(record) };
        let unreadable = |cause| Error::new(format!("cannot read {}: {cause}", path.display()));
        record.stored = serde_json::from_slice(&bytes).map_err(|cause| unreadable(cause.to_string()))?;
        let leaves = |file: &&PathBuf| !file.components().all(|part| matches!(part, Component::Normal(_)));
        match (record.stored.format_version, record.stored.files.keys().find(leaves)) {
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

    fn save(&self) -> Result<(), Error> {
        Ok(replace_file(&self.path(), format!("{:#}\n", serde_json::json!(self.stored)).as_bytes())?)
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

    /// Gives files new contents, or removes them. Each comes with whether it is a mirror.
    pub fn write(&mut self, files: &[(&Path, Option<&[u8]>, bool)]) -> Result<(), Error> {
        for &(file, contents, mirror) in files {
            let present = read(&self.root.join(file))?;
            // An upgrade of the engine may have put a new original there since.
            if present.as_ref().is_none_or(|present| self.own(file, present).is_none()) {
                present.iter().try_for_each(|present| replace_file(&self.backup(file), present))?;
                self.stored
                    .files
                    .insert(file.into(), Written { replaced: present.is_some(), mirror, digests: Vec::new() });
            }
            if let Some(written) = self.stored.files.get_mut(file) {
                written.mirror = mirror;
                written.digests.extend(contents.map(digest));
            }
        }
        self.save()?;
        files.iter().try_for_each(|&(file, contents, _)| put(&self.root.join(file), contents))
    }

    /// Puts back what stood at the `wanted` files' places, but leaves one that someone else has changed since.
    pub fn undo(mut self, wanted: impl Fn(&Path) -> bool, dry_run: bool) -> Result<Vec<Change>, Error> {
        let (mut changes, recorded) = (Vec::new(), self.stored.files.len());
        for (file, written) in self.stored.files.iter().filter(|(file, _)| wanted(file)) {
            let (path, backup) = (self.root.join(file), self.backup(file));
            let Some(present) = read(&path)? else { continue };
            let original =
                written.replaced.then(|| fs::read(&backup).map_err(Error::io("read", &backup))).transpose()?;
            let action = match (self.own(file, &present), &original) {
                (_, Some(original)) if *original == present => continue,
                (None, _) => Action::Leave,
                (Some(_), Some(_)) => Action::Restore,
                (Some(_), None) => Action::Remove,
            };
            if !dry_run && action != Action::Leave {
                put(&path, original.as_deref())?;
            }
            let backup = (action == Action::Leave && written.replaced).then_some(backup);
            changes.push(Change { path, action, backup, made: !dry_run });
        }
        // The backup of a file that was left is still the only copy of its original.
        let kept: Vec<_> = changes.iter().filter(|change| change.backup.is_some()).map(|change| &change.path).collect();
        self.stored.files.retain(|file, _| !wanted(file) || kept.contains(&&self.root.join(file)));
        let folder = self.root.join(FOLDER);
        match self.stored.files.len() {
            left if dry_run || left == recorded => {}
            0 => fs::remove_dir_all(&folder).map_err(Error::io("remove", &folder))?,
            _ => self.save()?,
        }
        Ok(changes)
    }
}

fn put(path: &Path, contents: Option<&[u8]>) -> Result<(), Error> {
    match contents {
        Some(contents) => Ok(replace_file(path, contents)?),
        None => fs::remove_file(path).map_err(Error::io("remove", path)),
    }
}
