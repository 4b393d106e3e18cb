use std::io;
use std::path::PathBuf;

/// Why a run cannot go on. A candidate that fails is an outcome, not an error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable GPU, driver or worker.
    #[error("{0}")]
    NoGpu(String),
    /// Python, Triton or NVRTC is missing or does not start.
    #[error("{0}")]
    Toolchain(String),
    /// The engine has no such kernel, or one with a signature that is not known.
    #[error("{0}")]
    Kernel(String),
    /// The job does not fit in the GPU's memory.
    #[error(
        "the job needs {:.1} GiB of GPU memory and {:.1} GiB are free; \
         raise --tp-size, or leave out the largest batch sizes with --batch-size",
        gib(*.needed_bytes), gib(*.free_bytes)
    )]
    #[non_exhaustive]
    TooLarge {
        /// Inputs, outputs and references together.
        needed_bytes: u64,
        /// What the device has free.
        free_bytes: u64,
    },
    /// The worker fails at work that involves no candidate.
    #[error("the GPU worker failed: {0}")]
    Worker(String),
    /// A native kernel cannot run this shape or tile.
    #[error("the native kernel cannot run this: {0}")]
    Unsupported(#[from] tiletune_space::Rejection),
    /// A launch was given an argument that the kernel cannot take.
    #[error("{0}")]
    Argument(String),
    /// The driver refused a call in the caller's own context.
    #[error("{0}")]
    Driver(String),
    /// A tuned table does not hold this kernel's configs.
    #[error(transparent)]
    Table(#[from] tiletune_tunecfg::Error),
    /// The binary cache cannot be written.
    #[error("cannot write {}: {cause}; free some space or choose another --cache-dir", path.display())]
    #[non_exhaustive]
    Cache {
        /// The file in the cache.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    #[doc(hidden)]
    pub fn too_large(needed_bytes: u64, free_bytes: u64) -> Self {
        Self::TooLarge { needed_bytes, free_bytes }
    }
}

fn gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
