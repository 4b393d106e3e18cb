//! What can go wrong.

use crate::Path;

/// Why a layer could not be built, loaded, configured or run. The message is one line and includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size or tiling parameter is outside what the layer supports.
    #[error("{name} is {value}, but must be {rule}")]
    Parameter {
        /// The parameter, as spelt in its struct.
        name: &'static str,
        /// What it was.
        value: usize,
        /// What it has to be.
        rule: String,
    },
    /// A slice does not have the length that the layer's shape calls for.
    #[error("{name} has {found} elements, but the layer's shape calls for {expected}")]
    Length {
        /// The argument.
        name: &'static str,
        /// The length it has to have.
        expected: usize,
        /// The length it has.
        found: usize,
    },
    /// A name is not that of any quantisation or path.
    #[error("unknown {kind} `{name}`; expected {expected}")]
    Name {
        /// What was being named.
        kind: &'static str,
        /// The name given.
        name: String,
        /// The names that exist.
        expected: &'static str,
    },
    /// This machine cannot run an instruction-set path.
    #[error("the {path} path cannot run here: {reason}")]
    Unsupported {
        /// The path asked for.
        path: Path,
        /// What is missing.
        reason: &'static str,
    },
    /// A weight is infinite or not a number.
    #[error("the {matrix} matrix of expert {expert} has a weight that is not finite")]
    NotFinite {
        /// The stored expert.
        expert: usize,
        /// `gate`, `up` or `down`.
        matrix: &'static str,
    },
    /// The layer was run before all its experts were loaded.
    #[error("expert {expert} has not been loaded")]
    NotLoaded {
        /// The first stored expert that is missing.
        expert: usize,
    },
    /// The weights and scratch memory would not fit.
    #[error(
        "the layer needs {:.2} GB of memory, but only {:.2} GB are available",
        *needed_bytes as f64 / 1e9,
        *available_bytes as f64 / 1e9
    )]
    TooLarge {
        /// Weights, scratch memory and test data.
        needed_bytes: u64,
        /// The lesser of what the machine and the process's cgroup have left.
        available_bytes: u64,
    },
    /// The operating system refused memory.
    #[error("could not map {bytes} bytes of memory: {cause}")]
    Memory {
        /// The size asked for.
        bytes: usize,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The operating system refused a thread.
    #[error("could not start a worker thread: {0}")]
    Thread(std::io::Error),
    /// A tuned file could not be named or read.
    #[error(transparent)]
    File(#[from] tiletune_tunecfg::Error),
    /// An expert or an option does not fit the layer.
    #[error("{0}")]
    Mismatch(String),
    /// A checkpoint or a saved layer cannot be used.
    #[error("cannot load {}: {reason}", path.display())]
    Weights {
        /// The file or folder.
        path: std::path::PathBuf,
        /// What is wrong with it.
        reason: String,
    },
}

/// Checks that `value` is a positive multiple of `step`, and at most `most`.
pub(crate) fn check_size(name: &'static str, value: usize, step: usize, most: usize) -> Result<(), Error> {
    if (1..=most).contains(&value) && value.is_multiple_of(step) {
        return Ok(());
    }
    let rule = match step {
        1 => format!("from 1 to {most}"),
        _ => format!("a multiple of {step} from {step} to {most}"),
    };
    Err(Error::Parameter { name, value, rule })
}

pub(crate) fn check_length(name: &'static str, found: usize, expected: usize) -> Result<(), Error> {
    if found == expected { Ok(()) } else { Err(Error::Length { name, expected, found }) }
}
