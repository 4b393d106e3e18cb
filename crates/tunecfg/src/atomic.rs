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

/// The sole right to write config files in one folder. The system releases it if the process dies.
///
/// The lock is on a file and not on the folder itself, because only that reaches other hosts over NFS.
pub(crate) struct FolderLock {
    folder: PathBuf,
    _held: File,
}

impl FolderLock {
    /// Makes the folder that `file` belongs in, and waits for its lock.
    pub(crate) fn around(file: &Path) -> Result<Self, Error> {
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder).map_err(Error::io("create the folder", folder))?;
        let held = lock(&folder.join(LOCK_NAME)).map_err(Error::io("write in the folder", folder))?;
        Ok(Self { folder: folder.to_owned(), _held: held })
    }

    /// Gives `path` new contents, durably. It keeps its permissions; a new file's follow the umask.
    pub(crate) fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        let temporary = self.folder.join(TEMPORARY_NAME);
        let write = || {
            let _ = fs::remove_file(&temporary);
            let mut file = File::create_new(&temporary)?;
            if let Ok(old) = fs::metadata(path) {
                // Some mounted file systems have no permissions to set.
                let _ = file.set_permissions(old.permissions());
            }
            file.write_all(contents)?;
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

fn lock(path: &Path) -> io::Result<File> {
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
