//! Running a plan: check every task first, then deal the tasks out to the devices.

mod contest;
mod cpu;
mod gpu;
mod resume;

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tiletune_gpu_bench::{Compiler, Gpu};
use tiletune_tunecfg::Layout;

pub(crate) use gpu::{Companion, Engined};

use crate::machine::Machine;
use crate::planner::{self, Planned, Unit};
use crate::{Entry, Error, Event, Family, Job, Report, TaskReport, Timeline};

/// Searches each task, verifies the winners, and merges them into the save folder as each task ends.
///
/// An error means that nothing was started. A task that fails later is in [`Report::failures`], and the others go on.
/// The same job resumes from the save folder's journals.
pub fn tune(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    run(job, Mode::Tune, events)
}

/// Times each task's tuned entry, or else its default, beside the default. It searches and saves nothing.
pub fn bench(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    run(job, Mode::Bench, events)
}

/// Fills the binary cache with each GPU task's most promising configs, for [`Job::cached_triton`] on another machine.
/// With a device name it needs no GPU.
pub fn compile(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    run(job, Mode::Compile, events)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Tune,
    Bench,
    Compile,
}

/// What runs a task.
pub(crate) enum Backend {
    Gpu(Box<dyn gpu::GpuTask>),
    Cpu(tiletune_cpu_moe::Task),
}

impl Backend {
    pub fn gpu(task: impl gpu::GpuTask + 'static) -> Self {
        Self::Gpu(Box::new(task))
    }

    pub fn layout(&self) -> &dyn Layout {
        match self {
            Self::Gpu(task) => task.layout(),
            Self::Cpu(task) => task,
        }
    }
}

/// One device's part of a run.
pub(crate) struct Station<'a> {
    job: &'a Job,
    mode: Mode,
    machine: &'a Machine<'a>,
    compiler: Option<&'a Compiler>,
    events: &'a (dyn Fn(Event) + Sync),
    gpu: Option<Gpu>,
    /// The winners of earlier tasks, latest first, by family.
    winners: HashMap<Family, Vec<Entry>>,
    /// The current task's share of the time limit.
    time_limit: Option<Duration>,
    warned_busy: bool,
    timeline: Timeline,
}

impl Station<'_> {
    /// Finds what would stop a task, without doing it. Gives the seconds that it should take.
    fn check(&mut self, planned: &Planned) -> Result<f64, Error> {
        match &planned.backend {
            Backend::Gpu(task) => task.check(self, planned),
            Backend::Cpu(task) => cpu::check(self, planned, task),
        }
    }

    fn perform(&mut self, planned: &Planned) -> TaskReport {
        let mut report = TaskReport::new(&planned.task);
        let done = match &planned.backend {
            Backend::Gpu(task) => task.run(self, planned, &mut report),
            Backend::Cpu(task) => cpu::run(self, planned, task, &mut report),
        };
        report.failures.extend(done.err().map(|error| error.to_string()));
        report.measurements.sort_by_key(|measurement| measurement.batch_size);
        let winners = report.measurements.iter().map(|measurement| measurement.config.clone());
        self.winners.entry(planned.task.family).or_default().splice(0..0, winners);
        (self.events)(Event::Finished(&report));
        report
    }

    /// Runs tasks in order. Each gets a share of the time that is left, in proportion to its forecast.
    fn work(&mut self, tasks: &[Scheduled], start: Instant, reports: &Mutex<Vec<(usize, TaskReport)>>) {
        for (position, task) in tasks.iter().enumerate() {
            let share = task.expected_s / tasks[position..].iter().map(|task| task.expected_s).sum::<f64>();
            // The comparisons and the final follow the screening, and take about a third of a task's time.
            let left = self.job.search.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
            self.time_limit = left.map(|left| left.mul_f64(0.65 * share));
            let report = self.perform(task.planned);
            reports.lock().unwrap_or_else(PoisonError::into_inner).push((task.index, report));
        }
    }
}

struct Scheduled<'a> {
    index: usize,
    planned: &'a Planned,
    expected_s: f64,
}

fn run(job: &Job, mode: Mode, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    let (start, machine) = (Instant::now(), Machine::new(job));
    let (plan, units) = planner::lay_out(job, &machine, mode != Mode::Compile)?;
    let on_gpu = units.iter().flatten().any(|planned| matches!(planned.backend, Backend::Gpu(_)));
    let compiler = on_gpu.then(|| machine.compiler());
    let mut gpus = vec![None];
    if on_gpu && mode != Mode::Compile {
        let (alike, others) = machine.take_gpus()?;
        if !others.is_empty() {
            events(Event::Warning(format!(
                "{} of another kind left out; choose with CUDA_VISIBLE_DEVICES",
                others.join(", ")
            )));
        }
        gpus = alike.into_iter().take(units.len()).map(Some).collect();
    }
    let station = |gpu| {
        let (winners, timeline) = Default::default();
        let compiler = compiler.as_ref();
        Station {
            job,
            mode,
            machine: &machine,
            compiler,
            events,
            gpu,
            winners,
            time_limit: None,
            warned_busy: false,
            timeline,
        }
    };
    let mut stations: Vec<Station> = gpus.into_iter().map(station).collect();

    let queues = schedule(&units, &mut stations)?;
    if mode == Mode::Tune {
        // Even a shard with no tasks leaves a folder, so that merging them all needs no exception for it.
        crate::store::create(&job.save_dir)?;
    }
    let expected_s = queues.iter().map(|queue| seconds(queue)).fold(0.0, f64::max);
    let expected_s = job.search.time_limit.map_or(expected_s, |limit| limit.as_secs_f64().min(expected_s));
    events(Event::Started { plan: &plan, expected_s });

    let reports = Mutex::new(Vec::new());
    thread::scope(|threads| {
        for (station, queue) in stations.iter_mut().zip(&queues) {
            threads.spawn(|| station.work(queue, start, &reports));
        }
    });
    let mut reports = reports.into_inner().unwrap_or_else(PoisonError::into_inner);
    reports.sort_by_key(|(index, _)| *index);

    let total = |part: fn(&Timeline) -> f64| stations.iter().map(|station| part(&station.timeline)).sum();
    let compiles = compiler.as_ref().map(Compiler::totals).unwrap_or_default();
    let timeline = Timeline {
        elapsed_s: start.elapsed().as_secs_f64(),
        preparing_s: total(|timeline| timeline.preparing_s),
        waiting_s: total(|timeline| timeline.waiting_s),
        measuring_s: total(|timeline| timeline.measuring_s),
        compile_core_s: compiles.core_s,
        compiled: compiles.compiled,
        cached: compiles.cached,
    };
    Ok(Report { plan, tasks: reports.into_iter().map(|(_, report)| report).collect(), timeline })
}

fn seconds(tasks: &[Scheduled]) -> f64 {
    tasks.iter().map(|task| task.expected_s).sum()
}

/// Checks every task, and gives each unit to the station with the least work. It is settled beforehand, so that a
/// resumed run meets the same tasks in the same order.
fn schedule<'a>(units: &'a [Unit], stations: &mut [Station]) -> Result<Vec<Vec<Scheduled<'a>>>, Error> {
    let (mut checked, mut indices) = (Vec::new(), 0..);
    for unit in units {
        let tasks = unit.iter().zip(&mut indices);
        let check =
            |(planned, index)| Ok(Scheduled { index, planned, expected_s: stations[0].check(planned)?.max(0.01) });
        checked.push(tasks.map(check).collect::<Result<Vec<_>, Error>>()?);
    }
    if stations.len() > 1 {
        checked.sort_by(|a, b| seconds(b).total_cmp(&seconds(a)));
    }
    let mut queues: Vec<Vec<Scheduled>> = stations.iter().map(|_| Vec::new()).collect();
    for unit in checked {
        if let Some(idlest) = queues.iter_mut().min_by(|a, b| seconds(a).total_cmp(&seconds(b))) {
            idlest.extend(unit);
        }
    }
    Ok(queues)
}
