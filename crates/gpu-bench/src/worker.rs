//! Where GPU work runs.

use std::path::PathBuf;
use std::process::Command;

use crate::Error;
use crate::child::{Child, Link};

/// Where GPU work runs.
#[derive(Clone, Debug)]
pub struct Worker(Place);

#[derive(Clone, Debug)]
enum Place {
    Executable(PathBuf),
    /// A function pointer, so that a program which never asks for this does not link the driver.
    #[cfg(feature = "cuda")]
    InProcess(fn() -> Box<dyn Link>),
}

impl Worker {
    /// In a child process that calls `serve`, which is replaced when a candidate crashes or hangs it.
    pub fn executable(path: impl Into<PathBuf>) -> Self {
        Self(Place::Executable(path.into()))
    }

    /// In this process. A candidate that leaves a sticky CUDA error then ends the run, and a hang is not caught.
    #[cfg(feature = "cuda")]
    pub fn in_process() -> Self {
        Self(Place::InProcess(|| Box::new(crate::device::Server::default())))
    }

    /// False for an executable that is missing, as in a build without the `cuda` feature.
    pub fn is_installed(&self) -> bool {
        match &self.0 {
            Place::Executable(path) => path.exists(),
            #[cfg(feature = "cuda")]
            Place::InProcess(_) => true,
        }
    }

    pub(crate) fn start(&self) -> Result<Box<dyn Link>, Error> {
        match &self.0 {
            Place::Executable(path) => match Child::spawn(&mut Command::new(path)) {
                Ok(child) => Ok(Box::new(child)),
                Err(cause) => Err(Error::NoGpu(format!(
                    "cannot start the GPU worker {}: {cause}; it is installed with the `cuda` feature",
                    path.display()
                ))),
            },
            #[cfg(feature = "cuda")]
            Place::InProcess(start) => Ok(start()),
        }
    }
}
