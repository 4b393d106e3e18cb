//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Engine, FORMAT_VERSION};

/// What went wrong, in one line that already includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused an operation on a file or folder.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was attempted, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// The text is not JSON, is beyond a limit, or is not a config file.
    #[error("{}{reason}", place(path.as_deref(), *line))]
    #[non_exhaustive]
    Malformed {
        /// The file, if the text came from one.
        path: Option<PathBuf>,
        /// The line, counted from 1, unless the fault is in the text as a whole.
        line: Option<usize>,
        /// The fault.
        reason: String,
    },
    /// A native file was written by a later release.
    #[error(
        "{}format_version {found} is newer than version {FORMAT_VERSION}, which this release reads; upgrade tiletune",
        place(path.as_deref(), None)
    )]
    #[non_exhaustive]
    NewerVersion {
        /// The file, if the text came from one.
        path: Option<PathBuf>,
        /// The version that it states.
        found: u64,
    },
    /// A word is not one of those accepted.
    #[error("unknown {what} {given:?}{} The choices are {choices}", hint(given, nearest))]
    #[non_exhaustive]
    Unknown {
        /// What the word should have named.
        what: &'static str,
        /// The word.
        given: String,
        /// The accepted word that is most like it.
        nearest: &'static str,
        /// All accepted words.
        choices: String,
    },
    /// An engine never forms such a file name, or the name would not be safe to use.
    #[error("no {engine} file name: {reason}")]
    #[non_exhaustive]
    Name {
        /// The engine whose rules were applied.
        engine: Engine,
        /// The rule that was broken.
        reason: String,
    },
    /// An entry does not convert to or from the caller's type.
    #[error("unusable config entry: {0}")]
    Entry(String),
    /// A section was given for a file that has none, or left out for a file that has them.
    #[error("{0}")]
    Section(&'static str),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn malformed(line: Option<usize>, reason: impl Into<String>) -> Self {
        Self::Malformed { path: None, line, reason: reason.into() }
    }

    pub(crate) fn name(engine: Engine, reason: impl Into<String>) -> Self {
        Self::Name { engine, reason: reason.into() }
    }

    pub(crate) fn unknown(what: &'static str, given: &str, choices: &[&'static str]) -> Self {
        let given = excerpt(given);
        let lower = given.to_lowercase();
        let nearest = choices.iter().min_by_key(|choice| strsim::damerau_levenshtein(&lower, choice));
        Self::Unknown { what, given, nearest: nearest.copied().unwrap_or_default(), choices: choices.join(", ") }
    }

    /// Names the file that the faulty text came from.
    pub(crate) fn in_file(mut self, file: &Path) -> Self {
        if let Self::Malformed { path, .. } | Self::NewerVersion { path, .. } = &mut self {
            *path = Some(file.to_owned());
        }
        self
    }

    /// Whether the error is only that a file does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// Offers the nearest word only if the given one may be a slip for it.
fn hint(given: &str, nearest: &str) -> String {
    match 3 * strsim::damerau_levenshtein(&given.to_lowercase(), nearest) <= nearest.len() {
        true => format!("; did you mean {nearest}?"),
        false => ".".into(),
    }
}

/// As much of a user's text as fits in a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn place(path: Option<&Path>, line: Option<usize>) -> String {
    match (path, line) {
        (Some(path), Some(line)) => format!("{}, line {line}: ", path.display()),
        (Some(path), None) => format!("{}: ", path.display()),
        (None, Some(line)) => format!("line {line}: "),
        (None, None) => String::new(),
    }
}
