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
    #[doc(hidden)]
    pub fn new(message: impl Into<String>) -> Self {
        Self { cause: message.into().into(), usage: false }
    }

    #[doc(hidden)]
    pub fn usage(message: impl Into<String>) -> Self {
        Self { usage: true, ..Self::new(message) }
    }

    /// For `map_err`: what could not be done to which file.
    #[doc(hidden)]
    pub fn io(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(format!("cannot {action} {}: {cause}", path.display()))
    }

    /// Whether the request itself is at fault, and not a model, a file or the machine.
    pub fn is_usage(&self) -> bool {
        self.usage
    }
}

/// A usage error for a word that is none of `known`, with the nearest if the word may be a slip for it.
pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> Error {
    let lower = word.to_lowercase().replace('-', "_");
    let slips = |name: &&&str| strsim::damerau_levenshtein(&lower, &name.replace('-', "_"));
    let begun = known.iter().find(|name| lower.len() > 2 && name.replace('-', "_").starts_with(&lower));
    let nearest = known.iter().min_by_key(slips).filter(|name| 4 * slips(name) < name.len()).or(begun);
    let hint = nearest.map_or(".".into(), |nearest| format!("; did you mean {nearest}?"));
    Error::usage(format!("unknown {what} {word:?}{hint} The choices are {}", known.join(", ")))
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
    tiletune_engines::Error: |_| true,
    tiletune_gpu_bench::Error: |_| false,
    tiletune_tune::Error: |_| false,
    tiletune_tunecfg::Error: |_| false,
}
