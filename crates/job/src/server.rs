//! What a job knows of the server that it is for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use tiletune_engines::{Kernel, Lora, Release};
use tiletune_space::GpuLimits;

use crate::{Error, Task};

/// A server's command, and what has been learnt of it.
#[derive(Clone, Debug)]
pub struct Server {
    pub command: tiletune_engines::Server,
    /// The engine's own word on its kernels, by file.
    pub asked: BTreeMap<PathBuf, Kernel>,
    /// The files to tune. By default, those that the server reads, or all of a family that is named.
    pub only: Option<BTreeSet<PathBuf>>,
}

impl Server {
    /// Whether a task is to be tuned, in a job that `names_family` or not.
    pub fn tunes(&self, names_family: bool, task: &Task) -> bool {
        match &self.only {
            Some(files) => files.contains(&task.file),
            None => names_family || task.read_by_default != Some(false),
        }
    }

    /// Its adapters, and the tokens of its largest prefill.
    pub fn lora(&self, gpu: &GpuLimits) -> Result<Option<(Lora, u32)>, Error> {
        let release = Release::new(self.command.engine(), None);
        let prefill = self.command.batches(&release, &gpu.name, gpu.memory_bytes, false)?.largest();
        Ok(self.command.lora()?.map(|lora| (lora, prefill)))
    }
}
