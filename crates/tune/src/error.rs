//! What can break a run. A config that fails is not an error but an [`Outcome`](crate::Outcome).

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Why a search, a journal or a landscape could not go on. The message is one line and includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The evaluator broke.
    #[error(transparent)]
    Evaluator(Box<dyn std::error::Error + Send + Sync>),
    /// The problems or settings make no sense for the space.
    #[error("cannot search: {0}")]
    Invalid(String),
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was attempted, such as "append to".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A journal or a landscape holds something that this release cannot accept.
    #[error("{file}{}: {message}", line.map(|line| format!(", line {line}")).unwrap_or_default())]
    #[non_exhaustive]
    Format {
        /// The file's path, or a description of where the text came from.
        file: String,
        /// The line at fault, counted from 1, if one is.
        line: Option<u64>,
        /// What is wrong.
        message: String,
    },
}

impl Error {
    /// Wraps the reason why an evaluator cannot go on.
    pub fn evaluator(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Evaluator(cause.into())
    }

    /// For `map_err` on an operation on `path`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn format(file: impl Display, line: Option<u64>, message: impl Into<String>) -> Self {
        Self::Format { file: file.to_string(), line, message: message.into() }
    }
}
