//! Replacing a file in one step, under a lock.
//!
//! A folder has one lock file and one temporary file, with fixed names that no engine looks for. Both are removed
//! after use. A killed writer can leave them behind, and the next writer takes them over, so they never pile up.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Error;

const LOCK_NAME: &str = ".tiletune.lock";
const TEMPORARY_NAME: &str = ".tiletune.tmp";

/// Gives a file new contents in one step, as a config file gets them, and makes any missing folder.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<(), Error> {
    FolderLock::around(path)?.replace(path, contents)
}

/// The sole right to write files in one folder, for a change that takes several steps. Every writer of this crate waits
/// for it, even on the holder's own thread. The system releases it if the process dies.
// The lock is on a file and not on the folder itself, because only that reaches other hosts over NFS.
#[derive(Debug)]
pub struct FolderLock {
    folder: PathBuf,
    _held: File,
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl FolderLock {
    /// Makes the folder if need be, and waits for its lock.
    pub fn new(folder: &Path) -> Result<Self, Error> {
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        loop {
            fs::create_dir_all(folder).map_err(Error::io("create the folder", folder))?;
            let held = match lock(&folder.join(LOCK_NAME)) {
                // The last holder removed the folder too.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && !folder.exists() => continue,
                held => held.map_err(Error::io("write in the folder", folder))?,
            };
            let _ = fs::remove_file(folder.join(TEMPORARY_NAME));
            return Ok(Self { folder: folder.to_owned(), _held: held });
        }
    }

    pub(crate) fn around(file: &Path) -> Result<Self, Error> {
        Self::new(folder_of(file))
    }

    /// Gives a file in the folder or below it new contents, durably and in one step. It keeps its permissions; a new
    /// file's follow the umask.
    pub fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        self.replace_with_parts(path, &[contents])
    }

    /// As [`replace`](Self::replace), for contents too large to join in memory.
    pub fn replace_with_parts(&self, path: &Path, parts: &[&[u8]]) -> Result<(), Error> {
        if folder_of(path) != self.folder {
            return Self::around(path)?.replace_with_parts(path, parts);
        }
        let temporary = self.folder.join(TEMPORARY_NAME);
        let write = || {
            let mut file = File::create_new(&temporary)?;
            if let Ok(old) = fs::metadata(path) {
                // Some mounted file systems have no permissions to set.
                let _ = file.set_permissions(old.permissions());
            }
            parts.iter().try_for_each(|part| file.write_all(part))?;
            file.sync_all()?;
            fs::rename(&temporary, path)
        };
        write().map_err(Error::io("write", path)).inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        // The file is in place and whole by now, and not every file system can sync a folder.
        let _ = File::open(&self.folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // The name goes while the lock is still held, which is what `lock` relies on.
        if cfg!(unix) {
            let _ = fs::remove_file(self.folder.join(LOCK_NAME));
        }
    }
}

/// Refuses what opening might wait on for ever, such as a pipe.
pub(crate) fn expect_file(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => Ok(()),
    }
}

fn lock(path: &Path) -> io::Result<File> {
    expect_file(path).map_err(|_| io::Error::other(format!("its {LOCK_NAME} is not a regular file")))?;
    loop {
        let file = match File::options().append(true).create(true).open(path) {
            // Another user's lock file can still be locked through a read-only handle.
            Err(denied) if denied.kind() == io::ErrorKind::PermissionDenied => File::open(path).map_err(|_| denied)?,
            opened => opened?,
        };
        file.lock()?;
        // The previous holder removed the file that we waited on, and a newcomer may have locked a new one.
        if is_still_at(&file, path)? {
            return Ok(file);
        }
    }
}

#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    match fs::metadata(path).and_then(|named| Ok(named.ino() == file.metadata()?.ino())) {
        Err(gone) if matches!(gone.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle) => {
            Ok(false)
        }
        same => same,
    }
}

#[cfg(not(unix))]
fn is_still_at(_: &File, _: &Path) -> io::Result<bool> {
    Ok(true)
}
