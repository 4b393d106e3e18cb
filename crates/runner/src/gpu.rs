//! Running a task on a GPU.

use std::collections::HashSet;
use std::sync::Arc;

use tiletune_gpu_bench::{Bench, Compiler, Kernel, Program, Source, Target};
use tiletune_job::cards::nominal;
use tiletune_job::{Error, Event, TaskReport, Work};
use tiletune_space::{Point, Rejection, Space};
use tiletune_tune::{Journal, Problem, Settings};
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, Table};

use crate::task_file::Tables;
use crate::{Backend, Baselines, DeviceRun, Mode, Planned, Recorder, TaskFile, Tuner};

/// The configs that `compile` builds by default. It builds the final's binaries for each, which a search does not.
const COMPILED_AHEAD: usize = 24;

/// A kernel, with what its family knows about tuning it.
pub struct GpuTask<K> {
    pub kernel: K,
    pub budget: usize,
    /// For the forecast.
    pub binaries_per_config: f64,
    /// What is timed, where the shape does not say.
    pub workload: String,
    /// Whether the launcher hands all of an entry to the kernel, which raises on a key that it does not know.
    pub forwards_keys: bool,
    pub companion: Option<Companion<K>>,
}

/// Another file whose entries take part in this task's launches.
pub struct Companion<K> {
    pub name: FileName,
    /// Whether it is tuned first, so that a change in it unsettles this task.
    pub leads: bool,
    pub pair: fn(K, Option<&Table>) -> Result<K, Error>,
}

impl<K> GpuTask<K> {
    pub fn new(kernel: K, budget: usize) -> Self {
        Self { kernel, budget, binaries_per_config: 1.0, workload: String::new(), forwards_keys: true, companion: None }
    }
}

/// A task with its files read and its kernel lifted.
struct Ready<'a, K: Kernel> {
    kernel: &'a K,
    compiler: &'a Compiler,
    program: &'a Program,
    tuner: &'a Tuner<'a, K::Config>,
    problems: &'a [Problem],
    settings: Settings,
}

impl<K: Kernel + Layout + Clone> GpuTask<K> {
    fn with_ready<T>(
        &self,
        device: &mut DeviceRun,
        planned: &Planned,
        then: impl FnOnce(&mut DeviceRun, Ready<K>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (job, machine, mode) = (device.run.job, device.run.machine, device.run.mode);
        let compiler = device.compiler.ok_or_else(|| Error::new("a GPU task needs a compiler"))?;
        let gpu = device.gpu.as_ref().map_or_else(|| nominal(&planned.device), |gpu| gpu.limits().clone());
        if gpu.compute_capability.0 < 8 {
            return Err(Error::new(format!(
                "{} is not known to have SM 8.0 or later, which these kernels need",
                gpu.name
            )));
        }
        let engine = planned.task.engine;
        let package = (engine != Engine::Native).then(|| machine.package(engine)).transpose()?;
        let program = compiler.program(package.as_deref(), self.kernel.source(), &gpu)?;

        let (mut kernel, mut beside) = (self.kernel.clone(), String::new());
        if let Some(companion) = &self.companion {
            let tables = Tables::find(job, planned, package.as_deref(), &companion.name, kernel.section().as_ref())?;
            let tables = if self.forwards_keys { tables.launchable(&companion.name, program.target()) } else { tables };
            kernel = (companion.pair)(kernel, tables.in_force())?;
            beside = digest(tables.in_force());
        }
        let task_file = TaskFile::open(job, planned, &kernel, package.as_deref())?;
        let task_file = if self.forwards_keys { task_file.held_to(program.target()) } else { task_file };
        let mut fingerprint = task_file
            .fingerprint(&gpu.name)
            .with("kernel", program.digest())
            .with(program.compiler().0, program.compiler().1)
            .with("workload", &self.workload);
        if self.companion.as_ref().is_some_and(|companion| companion.leads) {
            fingerprint = fingerprint.with("beside", &beside);
        }

        let (written, work) = (&|size, config: &K::Config| kernel.entry(size, config), &|size| {
            let work = kernel.work(size);
            Work { bytes: work.bytes, operations: work.operations, floor_us: Some(work.floor_us(&gpu)) }
        });
        let space = kernel.space(program.target());
        let whole = Tuner {
            task_file: &task_file,
            space: &space,
            fingerprint,
            beside: &beside,
            landscape: &planned.landscape,
            written,
            work,
        };
        let problems =
            planned.task.batch_sizes.iter().map(|&size| whole.problem(size)).collect::<Result<Vec<_>, _>>()?;
        let ahead = mode == Mode::Compile || job.cached_triton.is_some() && engine != Engine::Native;
        let mut settings = task_file.settings(if ahead { COMPILED_AHEAD } else { self.budget });
        let narrowed;
        let tuner = if ahead && mode != Mode::Bench {
            // Both machines must list the same configs, so both rank them for the GPU as it is known by name.
            let mut target = program.target().clone();
            target.gpu = nominal(&planned.device);
            settings.hints = promising(&kernel, &target, &problems, settings.budget);
            narrowed = only(space.clone(), &settings.hints);
            Tuner { space: &narrowed, fingerprint: whole.fingerprint.with("configs", "compiled ahead"), ..whole }
        } else {
            let shipped = task_file.tables.shipped.iter().flat_map(|table| table.iter().map(|(_, entry)| entry));
            let earlier = device.winners.get(&planned.task.family).into_iter().flatten();
            settings.hints = earlier.chain(shipped).filter_map(|entry| whole.point(entry)).collect();
            whole
        };
        settings.time_limit = device.time_limit;
        let (kernel, program, tuner, problems) = (&kernel, &program, &tuner, &problems[..]);
        then(device, Ready { kernel, compiler, program, tuner, problems, settings })
    }

    /// Compiling runs on all cores while the GPU measures, so the slower of the two sets the pace.
    fn forecast(&self, ready: &Ready<K>, mode: Mode) -> f64 {
        const COMPILE_S: f64 = 0.6;
        let gpu = &ready.program.target().gpu;
        let sizes = ready.problems.len() as f64;
        let configs = match mode {
            Mode::Bench => 0.0,
            _ if ready.settings.exhaustive => ready.tuner.space.size() as f64,
            _ => ready.settings.budget as f64,
        };
        let binaries =
            self.binaries_per_config * (configs * if mode == Mode::Compile { 3.0 } else { 1.0 } + 1.5 * sizes);
        let floors_s: f64 =
            ready.problems.iter().map(|each| 1e-6 * ready.kernel.work(each.batch_size).floor_us(gpu)).sum();
        let measuring_s = (0.5 * configs + 80.0) * (2.5 * floors_s + 0.6e-3 * sizes);
        let compiling_s = binaries * COMPILE_S / ready.compiler.jobs() as f64;
        1.5 + if mode == Mode::Compile {
            compiling_s
        } else {
            compiling_s.max(measuring_s) + 0.5 * compiling_s.min(measuring_s)
        }
    }
}

impl<K: Kernel + Layout + Clone> Backend for GpuTask<K> {
    fn layout(&self) -> &dyn Layout {
        &self.kernel
    }

    fn source(&self) -> Option<Source> {
        Some(self.kernel.source())
    }

    fn check(&self, device: &mut DeviceRun, planned: &Planned) -> Result<f64, Error> {
        self.with_ready(device, planned, |device, ready| {
            let Tuner { task_file, space, fingerprint, .. } = ready.tuner;
            if device.run.mode == Mode::Tune {
                task_file.check_owner(
                    &Journal::read(task_file.journal_path())?,
                    task_file.tables.saved.as_ref(),
                    fingerprint,
                )?;
            }
            if let Some(gpu) = &mut device.gpu {
                Bench::new(ready.kernel, space, ready.problems, ready.program, ready.compiler, gpu)?;
            }
            Ok(self.forecast(&ready, device.run.mode))
        })
    }

    fn run(&self, device: &mut DeviceRun, planned: &Planned, report: &mut TaskReport) -> Result<(), Error> {
        self.with_ready(device, planned, |device, ready| {
            let Ready { kernel, compiler, program, tuner, problems, ref settings } = ready;
            report.set_conditions(&tuner.fingerprint);
            report
                .conditions
                .extend(device.run.machine.release(planned.task.engine).map(|release| ("release".into(), release)));
            let events = device.run.events;
            let tell = |phase: String, done| events(Event::progress(&planned.task, phase, done));
            let Some(gpu) = &mut device.gpu else {
                tell("compiling".into(), 0.0);
                return fill_cache(&ready, report);
            };
            let ordinal = gpu.ordinal();
            let untuned =
                |each: &Problem| Some((each.batch_size, tuner.point(&tuner.task_file.filler(each.batch_size))?));
            let untuned = problems.iter().filter_map(untuned).filter(|_| device.run.mode == Mode::Tune);
            let bench = Bench::new(kernel, tuner.space, problems, program, compiler, gpu)?;
            let mut bench = bench.patient(settings.exhaustive).held_to(untuned);
            let done = if device.run.mode == Mode::Bench {
                tuner.bench(
                    &Baselines::read(&device.run, tuner.task_file)?,
                    &planned.task.batch_sizes,
                    &Entry::new(),
                    &mut bench,
                    &mut |done| tell("timing".into(), done),
                    report,
                )
            } else {
                let mut progress =
                    |at: tiletune_tune::Progress| tell(at.phase.to_string(), at.done as f64 / at.total.max(1) as f64);
                let mut recorder = Recorder::open(tuner.task_file, &tuner.fingerprint)?;
                tuner.tune(&mut recorder, problems, settings, &mut bench, &mut progress, report).and(recorder.save())
            };
            let spent = bench.spent();
            device.timeline.preparing_s += spent.preparing.as_secs_f64();
            device.timeline.waiting_s += spent.waiting.as_secs_f64();
            device.timeline.measuring_s += spent.measuring.as_secs_f64();
            if spent.others_bytes > 0 && !std::mem::replace(&mut device.warned_busy, true) {
                let gib = spent.others_bytes as f64 / f64::from(1 << 30);
                events(Event::Warning(format!(
                    "another process holds {gib:.1} GiB of GPU {ordinal}; if it is busy, these times are off"
                )));
            }
            done
        })
    }
}

fn digest(table: Option<&Table>) -> String {
    let entries = table.iter().flat_map(|table| table.iter()).map(|(size, entry)| format!("{size}{entry}"));
    tiletune_gpu_bench::digest(entries.collect::<String>().as_bytes())
}

/// The defaults and incumbents, then each batch size's best by the cost model in turn, up to `budget` configs.
fn promising<K: Kernel>(kernel: &K, target: &Target, problems: &[Problem], budget: usize) -> Vec<Point> {
    let space = kernel.space(target);
    let ranked = |problem: &Problem| {
        let predicted = |point: Point| {
            let estimate = space.predict(&point, problem.batch_size).ok()??;
            Some((estimate.us() * estimate.build_cost().powf(0.1), point))
        };
        let mut points: Vec<_> = space.points().filter_map(predicted).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        points.truncate(budget);
        points
    };
    let rankings: Vec<_> = problems.iter().map(ranked).collect();
    let baselines = problems.iter().flat_map(|problem| [&problem.default, &problem.incumbent]);
    let best = (0..budget).flat_map(|rank| rankings.iter().filter_map(move |points| Some(&points.get(rank)?.1)));
    let mut seen = HashSet::new();
    let mut points: Vec<Point> = baselines.filter(|&point| seen.insert(point)).cloned().collect();
    let room = budget.saturating_sub(points.len());
    points.extend(best.filter(|&point| seen.insert(point)).take(room).cloned());
    points
}

fn only<C: Clone + Send + Sync + 'static>(space: Space<C>, points: &[Point]) -> Space<C> {
    let (axes, points) = (space.clone(), Arc::new(points.iter().cloned().collect::<HashSet<_>>()));
    space.require(move |config, _| match points.contains(&axes.point(config)) {
        true => Ok(()),
        false => Err(Rejection::new("it was not compiled ahead")),
    })
}

fn fill_cache<K: Kernel>(ready: &Ready<K>, report: &mut TaskReport) -> Result<(), Error> {
    let (space, target) = (ready.tuner.space, ready.program.target());
    let cells =
        ready.problems.iter().flat_map(|problem| ready.settings.hints.iter().map(|point| (problem.batch_size, point)));
    let cells: Vec<_> = cells.filter(|&(size, point)| space.admit(point, size).is_ok()).collect();
    let plans: Vec<_> =
        cells.iter().map(|&(size, point)| ready.kernel.plan(target, size, &space.config(point))).collect();
    let failures = ready.compiler.fill(ready.program, &plans)?;
    report.configs = ready.settings.hints.len();
    for reason in failures.iter().flatten() {
        *report.rejections.entry(format!("build failed: {reason}")).or_default() += 1;
    }
    for size in ready.problems.iter().map(|problem| problem.batch_size) {
        let mut own = cells.iter().zip(&failures).filter(|((at, _), _)| *at == size).map(|(_, failure)| failure);
        if own.all(Option::is_some) {
            report.failures.push(format!("no config compiled at batch size {size}"));
        }
    }
    Ok(())
}
