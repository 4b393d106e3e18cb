use std::error::Error as Cause;
use std::io;
use std::path::Path;

/// What went wrong and what to do about it, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    cause: Box<dyn Cause + Send + Sync>,
    usage: bool,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { cause: message.into().into(), usage: false }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self { usage: true, ..Self::new(message) }
    }

    /// For `map_err`: what could not be done to which file.
    pub(crate) fn io(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(format!("cannot {action} {}: {cause}", path.display()))
    }

    /// Whether the request itself is at fault, and not a model, a file or the machine.
    pub fn is_usage(&self) -> bool {
        self.usage
    }
}

/// A usage error for a word that is none of `known`, with the nearest.
pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> Error {
    let likeness = |name: &&&str| (1e6 * strsim::jaro_winkler(&word.to_lowercase(), name)) as u32;
    let nearest = known.iter().max_by_key(likeness).unwrap_or(&"");
    Error::usage(format!("unknown {what} {word:?}; did you mean {nearest}? The choices are {}", known.join(", ")))
}

macro_rules! causes {
    ($($cause:ty: $usage:expr),* $(,)?) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                let usage: fn(&$cause) -> bool = $usage;
                Self { usage: usage(&cause), cause: Box::new(cause) }
            }
        }
    )*};
}

causes! {
    tiletune_shapes::Error: |cause| matches!(cause, tiletune_shapes::Error::Usage(_)),
    tiletune_cpu_moe::Error: |cause| matches!(cause, tiletune_cpu_moe::Error::Parameter { .. }),
    tiletune_gpu_bench::Error: |_| false,
    tiletune_tune::Error: |_| false,
    tiletune_tunecfg::Error: |_| false,
}
