//! Whatever is in a folder: its files, and what cannot be read as one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Serialize, Serializer};
use tiletune_job::Error;
use walkdir::WalkDir;

/// What lies below a folder, by relative path and in order.
#[derive(Default)]
pub struct Listing {
    pub files: Vec<PathBuf>,
    /// Each with the reason.
    pub passed_over: Vec<(PathBuf, String)>,
}

impl Listing {
    /// Goes `deepest` folders down, and not into `except`. Only `root` itself must be readable.
    pub fn new(root: &Path, deepest: usize, except: Option<&str>) -> Result<Self, Error> {
        fs::read_dir(root).map_err(Error::io("read", root))?;
        let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
        let walk = WalkDir::new(root).follow_links(true).min_depth(1).max_depth(deepest + 1).sort_by_file_name();
        let (mut walk, mut listing) = (walk.into_iter(), Self::default());
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(fault) => {
                    let why = fault.io_error().map_or("it links to a folder above it".into(), io::Error::to_string);
                    listing.passed_over.push((relative(fault.path().unwrap_or(root)), why));
                    continue;
                }
            };
            let (path, kind, is_text) =
                (relative(entry.path()), entry.file_type(), entry.file_name().to_str().is_some());
            if kind.is_dir() && (!is_text || except.is_some_and(|except| path == Path::new(except))) {
                walk.skip_current_dir();
            }
            match (is_text, kind.is_file()) {
                (false, _) => listing.passed_over.push((path, "its name is not UTF-8".into())),
                (true, true) => listing.files.push(path),
                (true, false) if kind.is_dir() => {}
                (true, false) => listing.passed_over.push((path, NO_FILE.into())),
            }
        }
        Ok(listing)
    }

    pub fn warnings(&self, root: &Path) -> Vec<String> {
        self.passed_over
            .iter()
            .map(|(path, why)| format!("{} was passed over: {why}", root.join(path).display()))
            .collect()
    }
}

pub const NO_FILE: &str = "it is not a regular file";

/// Refuses what opening might wait on for ever, such as a pipe. It passes a path with nothing at it.
pub fn expect_file(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other(NO_FILE)),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(()),
    }
}

/// Paths as JSON, which has no way to hold bytes that are not UTF-8.
pub trait Shown {
    fn shown(&self) -> impl Serialize;
}

impl Shown for PathBuf {
    fn shown(&self) -> impl Serialize {
        self.to_string_lossy()
    }
}

impl Shown for Option<PathBuf> {
    fn shown(&self) -> impl Serialize {
        self.as_ref().map(Shown::shown)
    }
}

impl Shown for Vec<PathBuf> {
    fn shown(&self) -> impl Serialize {
        self.iter().map(Shown::shown).collect::<Vec<_>>()
    }
}

impl<K: Ord + Serialize> Shown for BTreeMap<K, PathBuf> {
    fn shown(&self) -> impl Serialize {
        self.iter().map(|(key, path)| (key, path.shown())).collect::<BTreeMap<_, _>>()
    }
}

/// For `serialize_with`.
pub fn shown<S: Serializer>(paths: &impl Shown, serializer: S) -> Result<S::Ok, S::Error> {
    paths.shown().serialize(serializer)
}
