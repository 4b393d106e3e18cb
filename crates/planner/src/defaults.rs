//! What an untouched server does with a task: the kernel that it runs, and the batches that it meets.

use std::collections::BTreeSet;

use tiletune_engines::{Kernel, Release, Setting};
use tiletune_family::Definition;
use tiletune_job::{Error, Job, Server, Task};
use tiletune_runner::Machine;
use tiletune_space::GpuLimits;
use tiletune_tunecfg::{Engine, FileName};

/// One engine's release on one GPU, under the job's server if it has one.
pub struct Defaults<'a> {
    pub engine: Engine,
    pub release: Release,
    gpu: Option<GpuLimits>,
    server: Option<&'a Server>,
}

impl<'a> Defaults<'a> {
    pub fn new(job: &'a Job, machine: &Machine, engine: Engine, gpu: Option<&GpuLimits>) -> Self {
        // The native kernels may be tuned for a server's shapes.
        let own = job.server.as_ref().map_or(engine, |server| server.command.engine());
        Self {
            engine,
            release: Release::new(own, machine.release(own)),
            gpu: gpu.cloned(),
            server: job.server.as_ref(),
        }
    }

    /// `None` for a GPU that is not known, and for tiletune's own kernels.
    fn setting(&self) -> Option<Setting<'_>> {
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.compute_capability != (0, 0) && self.engine != Engine::Native)?;
        let server = self.server.map(|server| &server.command);
        Some(Setting { release: &self.release, compute_capability: gpu.compute_capability, server })
    }

    pub fn looks_for(&self, name: &FileName) -> bool {
        !name.is_down() || self.release.reads_down_files()
    }

    /// The server's own, for the families whose tables are keyed by its steps.
    pub fn batch_sizes(&self, family: &dyn Definition) -> Result<Option<Vec<u32>>, Error> {
        let by_steps = family.name().is_keyed_by_steps();
        let Some((server, gpu)) = self.server.zip(self.gpu.as_ref()).filter(|_| by_steps) else { return Ok(None) };
        Ok(Some(server.command.batches(&self.release, &gpu.name, gpu.memory_bytes, family.has_experts())?.all()))
    }

    /// The default kernel for a file of which only the name is known.
    pub fn of_name(&self, family: &dyn Definition, file: &FileName) -> Option<Kernel> {
        self.setting()?.default_kernel(family.engine_layer(file, None))
    }

    /// Fills in a task's default kernel. Gives the flag that would make the server read its file, and a note.
    pub fn describe(
        &self,
        family: &dyn Definition,
        file: &FileName,
        task: &mut Task,
    ) -> (Option<&'static str>, Option<String>) {
        let Some(setting) = self.setting() else { return (None, None) };
        let layer = family.engine_layer(file, Some(task));
        let asked = self.server.and_then(|server| server.asked.get(&task.file)).cloned();
        let doubt = self.release.doubt().filter(|_| asked.is_none());
        let Some(kernel) = asked.or_else(|| setting.default_kernel(layer)) else { return (None, None) };
        let ignored = setting.ignores(file);
        (task.default_kernel, task.read_by_default) = (Some(kernel.name), Some(kernel.reads_file && ignored.is_none()));
        let ignored =
            ignored.map(|setting| format!("{setting} makes {} ignore the {} files", self.engine, task.family));
        (setting.selector(layer), ignored.or(doubt))
    }
}

/// A note for each kernel that leaves files unread.
pub fn unread<'t>(tasks: impl Iterator<Item = &'t Task>) -> BTreeSet<String> {
    let note = |Task { engine, family, default_kernel, .. }: &Task| {
        Some(format!(
            "untouched, {engine} runs {} in place of {family}, and reads no file for it",
            default_kernel.as_ref()?
        ))
    };
    tasks.filter(|task| task.read_by_default == Some(false)).filter_map(note).collect()
}
