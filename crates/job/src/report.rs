//! What a run tells its caller, while it goes and when it ends.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tiletune_prove::Proof;
use tiletune_tune::{Fingerprint, Timing};
use tiletune_tunecfg::Entry;

use crate::{Family, Plan, Task};

/// Something that happened during a run. Events may come from several threads.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Every task has passed its checks, and the work begins. A run for a server may have several such parts.
    #[non_exhaustive]
    Started {
        /// The tasks.
        plan: &'a Plan,
        /// A rough forecast, for an empty cache and journal.
        expected_s: f64,
    },
    /// A task has taken a step.
    #[non_exhaustive]
    Progress {
        /// Which.
        task: &'a Task,
        /// What it is doing, in a word or two.
        phase: String,
        /// The part of it that is done, from 0 to 1.
        done: f64,
    },
    /// A task has ended, and its file is saved.
    Finished(&'a TaskReport),
    /// Something that may spoil the results, though the run goes on.
    Warning(String),
    /// The run turns to something that is no task, such as asking the engine.
    Step(String),
}

#[doc(hidden)]
impl<'a> Event<'a> {
    pub fn started(plan: &'a Plan, expected_s: f64) -> Self {
        Self::Started { plan, expected_s }
    }

    pub fn progress(task: &'a Task, phase: String, done: f64) -> Self {
        Self::Progress { task, phase, done }
    }
}

/// The result of `tune`, `bench` or `compile`, or what
/// `results` reads from a save folder.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What was to be done.
    pub plan: Plan,
    /// One for each task, in the plan's order.
    pub tasks: Vec<TaskReport>,
    /// Where the time went.
    pub timeline: Timeline,
    /// The server's default kernels beside the tuned ones.
    pub races: Vec<Race>,
    /// From `results`: the last proof of each server and set of files, the latest first.
    pub proofs: Vec<Proof>,
}

impl Report {
    #[doc(hidden)]
    pub fn new(plan: Plan, tasks: Vec<TaskReport>, timeline: Timeline) -> Self {
        Self { plan, tasks, timeline, ..Self::default() }
    }

    /// Everything that was asked for and not done, one line each. All else has been saved.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.tasks.iter().flat_map(|report| report.failures.iter().map(|failure| format!("{}: {failure}", report.task)))
    }
}

/// What came of one task.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskReport {
    /// The task.
    pub task: Task,
    /// The device, the kernel's source, the compiler and the workload that the times hold for.
    pub conditions: BTreeMap<String, String>,
    /// One for each batch size that has a verified config, ascending.
    pub measurements: Vec<Measurement>,
    /// The configs tried, or compiled; 0 if the journal already had the result.
    pub configs: usize,
    /// How many trials were not timed, by reason.
    pub rejections: BTreeMap<String, usize>,
    /// How many configs the space rules out untried at the largest batch size, by reason.
    #[serde(default)]
    pub ruled_out: BTreeMap<String, usize>,
    /// What could not be done.
    pub failures: Vec<String>,
}

impl TaskReport {
    #[doc(hidden)]
    pub fn new(task: &Task) -> Self {
        let (conditions, measurements, configs, rejections, ruled_out, failures) = Default::default();
        Self { task: task.clone(), conditions, measurements, configs, rejections, ruled_out, failures }
    }

    #[doc(hidden)]
    pub fn set_conditions(&mut self, fingerprint: &Fingerprint) {
        self.conditions = fingerprint.iter().map(|(name, fact)| (name.into(), fact.into())).collect();
    }

    /// A rival's time over the tuned one, by geometric mean over the batch sizes at which it ran.
    pub fn gain_over(&self, rival: impl Fn(&Measurement) -> Option<f64>) -> Option<f64> {
        geometric_mean(self.measurements.iter().filter_map(|each| Some(rival(each)? / each.time_us)))
    }
}

/// A config's time at one batch size, beside its rivals' from the same interleaved run. Journals store this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// In tokens; for SGLang's LoRA, the chunk size.
    pub batch_size: u32,
    /// The entry.
    pub config: Entry,
    /// False when `bench` found no tuned entry, and timed the default.
    pub tuned: bool,
    /// The median time in microseconds.
    pub time_us: f64,
    /// The spread of the samples.
    pub spread_us: f64,
    /// The output's error relative to the reference.
    pub error: f64,
    /// The default config's time, if it ran.
    pub default_us: Option<f64>,
    /// The time of the entry that the engine had before, or ships, if there was one and it ran.
    pub previous_us: Option<f64>,
    /// The time of the entry that the engine ships, if there is one and it took part.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shipped_us: Option<f64>,
    /// The least time that a GPU's peak rates allow. A processor states none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
    /// The time of the entry from [`Job::against`](crate::Job::against).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against_us: Option<f64>,
    /// The time of the kernel that the untouched server runs in place of this one, with its activation quantiser.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rival_us: Option<f64>,
    /// This config's time in the same race, with the same work around it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raced_us: Option<f64>,
    /// Gigabytes a second, counting each distinct byte once.
    pub gb_per_s: f64,
    /// Billions of operations a second.
    pub gop_per_s: f64,
}

/// All of a model's layers of one family, on the server's default kernel and on the tuned one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Race {
    /// The family.
    pub family: Family,
    /// The model and its layout, in a few words.
    pub model: Option<String>,
    /// The default kernel, as the engine logs it.
    pub rival: String,
    /// The server's flag that takes the tuned kernel, if that won.
    pub flag: Option<String>,
    /// The default kernel's time over the tuned one's in decode, by geometric mean, if decode was raced.
    pub decode: Option<f64>,
    /// The same in prefill.
    pub prefill: Option<f64>,
    /// The result, in one line.
    pub outcome: String,
}

impl Race {
    /// The race of all the layers that are like `task`. `gains` are those in decode and in prefill.
    #[doc(hidden)]
    pub fn new(task: &Task, flag: Option<String>, [decode, prefill]: [Option<f64>; 2], outcome: String) -> Self {
        let rival = task.default_kernel.clone().unwrap_or_default();
        Self { family: task.family, model: task.model.clone(), rival, flag, decode, prefill, outcome }
    }
}

/// What one call must do.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub bytes: f64,
    pub operations: f64,
    pub floor_us: Option<f64>,
}

impl Measurement {
    /// A tuned config's timing beside the default's, with no other rival.
    #[doc(hidden)]
    pub fn new(batch_size: u32, config: Entry, timing: Timing, default: Option<Timing>, work: Work) -> Self {
        Self {
            batch_size,
            config,
            tuned: true,
            time_us: timing.median_us,
            spread_us: timing.spread_us,
            error: timing.error,
            default_us: default.map(|timing| timing.median_us),
            previous_us: None,
            shipped_us: None,
            against_us: None,
            rival_us: None,
            raced_us: None,
            floor_us: work.floor_us,
            gb_per_s: work.bytes / timing.median_us / 1e3,
            gop_per_s: work.operations / timing.median_us / 1e3,
        }
    }
}

pub fn geometric_mean(ratios: impl Iterator<Item = f64>) -> Option<f64> {
    let logs: Vec<f64> = ratios.map(f64::ln).collect();
    (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
}

/// Where a run's time went, in seconds. With several GPUs, their parts are added up.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timeline {
    /// The whole run.
    pub elapsed_s: f64,
    /// Starting devices, and making data and references.
    pub preparing_s: f64,
    /// A GPU standing idle until a binary was ready.
    pub waiting_s: f64,
    /// Checking and timing.
    pub measuring_s: f64,
    /// Compiling, summed over the cores. It overlaps the rest.
    pub compile_core_s: f64,
    /// Binaries compiled.
    pub compiled: usize,
    /// Binaries found in the cache.
    pub cached: usize,
}

impl Timeline {
    /// Adds all but the elapsed time of a part of the run.
    #[doc(hidden)]
    pub fn include(&mut self, part: &Self) {
        self.preparing_s += part.preparing_s;
        self.waiting_s += part.waiting_s;
        self.measuring_s += part.measuring_s;
        self.compile_core_s += part.compile_core_s;
        self.compiled += part.compiled;
        self.cached += part.cached;
    }
}
