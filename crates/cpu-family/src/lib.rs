//! The CPU expert layer as the tuner sees it.
//!
//! It cannot be a part of the layer's crate, since a job's options name that crate's types.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod backend;
mod tasks;

use tiletune_cpu_moe::{Config, FAMILY, Quant, Shape};
use tiletune_family::shapes::Model;
use tiletune_family::{
    ConfigUse, Definition, Draft, Error, Family, Fault, Job, Recording, Replay, Scope, Task, Units, tags, typed,
    unless_model, word,
};
use tiletune_tunecfg::{Entry, FileName, Section};

/// No landscape has more.
const MOST_THREADS: usize = 1024;

/// The definition of `cpu-moe`.
pub struct CpuFamily;

impl Definition for CpuFamily {
    fn name(&self) -> Family {
        Family::CpuMoe
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        Ok(tasks::drafts(scope)?.map(Draft::apart))
    }

    fn not_called_for(&self, _: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
        unless_model(model, |model| Ok(model.is_moe()?), "the model has no experts")
    }

    fn usual_model(&self, _: bool) -> Option<(&'static str, u32)> {
        Some(("Qwen3-30B-A3B", 1))
    }

    fn on_processor(&self) -> bool {
        true
    }

    fn has_experts(&self) -> bool {
        true
    }

    /// One layer may be tuned in several formats, and ranks may hold different numbers of experts.
    fn alternatives(&self, job: &Job) -> &'static [&'static str] {
        if job.ep_size > 1 || job.expert_parallel { &["quant", "E"] } else { &["quant"] }
    }

    fn example_file(&self) -> Option<FileName> {
        None
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &[FAMILY]
    }

    fn judge(&self, _: &ConfigUse, _: Option<&Section>, _: u32, entry: &Entry) -> Result<(), Fault> {
        typed::<Config>(entry)?.validate().map_err(|cause| Fault::error(format!("would not run: {cause}")))
    }

    /// The back end adds the token count, as each has a landscape of its own.
    fn landscape_name(&self, task: &Task) -> String {
        let sizes = tags(task, &[("E", "E"), ("N", "N"), ("hidden", "hidden"), ("topk", "top_k")]);
        format!("cpu-moe{sizes}_{}", word(task, "quant"))
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &["cpu-moe_E8_N1024_hidden2048_topk2_int8"]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        let size = |tag| recording.size(tag).map(|size| size as usize);
        let shape = Shape::new(size("e")?, size("hidden")?, size("n")?, size("topk")?)?;
        let quant: Option<Quant> = recording.words.iter().find_map(|word| word.parse().ok());
        let mut task = tiletune_cpu_moe::Task::new(shape, quant.ok_or_else(|| recording.unnamed())?);
        task.threads = MOST_THREADS;
        recording.search(&task.space(recording.tag("qlen").unwrap_or(1)))
    }
}
