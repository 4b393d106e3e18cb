//! What runs a task, and what it is given to do so.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use tiletune_gpu_bench::{Compiler, Gpu, Source};
use tiletune_job::{Error, Event, Family, Job, Task, TaskReport, Timeline};
use tiletune_tune::{Replay, Settings};
use tiletune_tunecfg::{Entry, Layout};

use crate::Machine;

/// The means to run one task. [`GpuTask`](crate::GpuTask) is that for any GPU kernel.
pub trait Backend: Send + Sync {
    fn layout(&self) -> &dyn Layout;

    /// Where a GPU kernel's code is. `None` for a task that needs no GPU.
    fn source(&self) -> Option<Source>;

    /// Finds what would stop the task, without doing it. Gives the seconds that it should take.
    fn check(&self, device: &mut DeviceRun, planned: &Planned) -> Result<f64, Error>;

    fn run(&self, device: &mut DeviceRun, planned: &Planned, report: &mut TaskReport) -> Result<(), Error>;
}

/// A task with the means to run it.
pub struct Planned {
    pub task: Task,
    pub backend: Box<dyn Backend>,
    /// The device as file names have it.
    pub device: String,
    pub triton_version: Option<String>,
    /// The name under which its landscape is recorded.
    pub landscape: String,
    /// The flag that would make the server read the file, if it may take one.
    pub selector: Option<&'static str>,
}

/// Tasks that must run in order on one device: a file, and perhaps its `_down` file.
pub type Unit = Vec<Planned>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Tune,
    Bench,
    Compile,
}

/// What all the devices of a run share.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub job: &'a Job,
    pub mode: Mode,
    pub machine: &'a Machine<'a>,
    pub events: &'a (dyn Fn(Event) + Sync),
    /// Searches a recorded landscape of any family.
    pub replay: &'a (dyn Fn(&Path, &Settings) -> Result<Replay, Error> + Sync),
}

/// One device's part of a run.
pub struct DeviceRun<'a> {
    pub run: Run<'a>,
    /// The current task's share of the time limit.
    pub time_limit: Option<Duration>,
    pub timeline: Timeline,
    pub(crate) compiler: Option<&'a Compiler>,
    pub(crate) gpu: Option<Gpu>,
    /// The winners of earlier tasks, latest first, by family.
    pub(crate) winners: HashMap<Family, Vec<Entry>>,
    pub(crate) warned_busy: bool,
}

impl<'a> DeviceRun<'a> {
    pub(crate) fn new(run: Run<'a>, compiler: Option<&'a Compiler>, gpu: Option<Gpu>) -> Self {
        let (time_limit, timeline, winners, warned_busy) = Default::default();
        Self { run, time_limit, timeline, compiler, gpu, winners, warned_busy }
    }
}
