//! Running a plan: check every task first, then deal the tasks out to the devices.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use tiletune_gpu_bench::Compiler;
use tiletune_job::{Error, Event, Plan, Report, TaskReport, Timeline};

use crate::{DeviceRun, Mode, Planned, Run, Unit};

impl DeviceRun<'_> {
    fn perform(&mut self, planned: &Planned) -> TaskReport {
        let mut report = TaskReport::new(&planned.task);
        let done = planned.backend.run(self, planned, &mut report);
        report.failures.extend(done.err().map(|error| error.to_string()));
        report.measurements.sort_by_key(|measurement| measurement.batch_size);
        let winners = report.measurements.iter().map(|measurement| measurement.config.clone());
        self.winners.entry(planned.task.family).or_default().splice(0..0, winners);
        (self.run.events)(Event::Finished(&report));
        report
    }

    /// Runs tasks in order. Each gets a share of the time that is left, in proportion to its forecast.
    fn work(&mut self, tasks: &[Scheduled], start: Instant, reports: &Mutex<Vec<(usize, TaskReport)>>) {
        for (position, task) in tasks.iter().enumerate() {
            let share = task.expected_s / tasks[position..].iter().map(|task| task.expected_s).sum::<f64>();
            // The comparisons and the final follow the screening, and take about a third of a task's time.
            let left = self.run.job.search.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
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

/// Does the `units` of a plan. The run began at `start`.
pub fn perform(run: Run, plan: Plan, units: &[Unit], start: Instant) -> Result<Report, Error> {
    let Run { job, mode, machine, events, .. } = run;
    let on_gpu = units.iter().flatten().any(|planned| planned.backend.source().is_some());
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
    let device = |gpu| DeviceRun::new(run, compiler.as_ref(), gpu);
    let mut devices: Vec<DeviceRun> = gpus.into_iter().map(device).collect();

    let queues = schedule(units, &mut devices)?;
    if mode == Mode::Tune {
        // Even a shard with no tasks leaves a folder, so that merging them all needs no exception for it.
        crate::store::create(&job.save_dir)?;
    }
    let expected_s = queues.iter().map(|queue| seconds(queue)).fold(0.0, f64::max);
    let expected_s = job.search.time_limit.map_or(expected_s, |limit| limit.as_secs_f64().min(expected_s));
    events(Event::started(&plan, expected_s));

    let reports = Mutex::new(Vec::new());
    thread::scope(|threads| {
        for (device, queue) in devices.iter_mut().zip(&queues) {
            threads.spawn(|| device.work(queue, start, &reports));
        }
    });
    let mut reports = reports.into_inner().unwrap_or_else(PoisonError::into_inner);
    reports.sort_by_key(|(index, _)| *index);

    let (mut timeline, compiles) = (Timeline::default(), compiler.as_ref().map(Compiler::totals).unwrap_or_default());
    devices.iter().for_each(|device| timeline.include(&device.timeline));
    (timeline.compile_core_s, timeline.compiled, timeline.cached) =
        (compiles.core_s, compiles.compiled, compiles.cached);
    timeline.elapsed_s = start.elapsed().as_secs_f64();
    Ok(Report::new(plan, reports.into_iter().map(|(_, report)| report).collect(), timeline))
}

fn seconds(tasks: &[Scheduled]) -> f64 {
    tasks.iter().map(|task| task.expected_s).sum()
}

/// Checks every task, and gives each unit to the device with the least work. It is settled beforehand, so that a
/// resumed run meets the same tasks in the same order.
fn schedule<'a>(units: &'a [Unit], devices: &mut [DeviceRun]) -> Result<Vec<Vec<Scheduled<'a>>>, Error> {
    let (mut checked, mut indices) = (Vec::new(), 0..);
    for unit in units {
        let tasks = unit.iter().zip(&mut indices);
        let check = |(planned, index): (&'a Planned, _)| {
            Ok(Scheduled { index, planned, expected_s: planned.backend.check(&mut devices[0], planned)?.max(0.01) })
        };
        checked.push(tasks.map(check).collect::<Result<Vec<_>, Error>>()?);
    }
    if devices.len() > 1 {
        checked.sort_by(|a, b| seconds(b).total_cmp(&seconds(a)));
    }
    let mut queues: Vec<Vec<Scheduled>> = devices.iter().map(|_| Vec::new()).collect();
    for unit in checked {
        if let Some(idlest) = queues.iter_mut().min_by(|a, b| seconds(a).total_cmp(&seconds(b))) {
            idlest.extend(unit);
        }
    }
    Ok(queues)
}
