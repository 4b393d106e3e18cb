//! What a server's log says of a config file.

use std::path::Path;

/// What stands ahead of a file's path in the line of an engine that loads it.
const LOADED: [&str; 5] = ["config from ", "configs from ", "configuration from ", "loaded from ", "Falling back to "];

/// A line of the log that names a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting<'a> {
    /// The engine loaded it.
    Loaded(&'a str),
    /// The engine looked for a file of that name, and took another or none.
    Missed(&'a str),
}

/// The line that says that the file at `path` was loaded, or else one that says that it was not.
pub fn sighting<'a>(log: &'a str, path: &Path) -> Option<Sighting<'a>> {
    let (whole, name) = (path.to_string_lossy(), path.file_name()?.to_string_lossy());
    let loads = |line: &&str| LOADED.iter().any(|words| line.contains(&format!("{words}{whole}")));
    let mut lines = log.lines().filter(|line| line.contains(&*name));
    lines.clone().find(loads).map(Sighting::Loaded).or_else(|| lines.next().map(Sighting::Missed))
}
