//! Running a task on the processor. Each token count is searched on its own.

use std::time::Instant;

use tiletune_cpu_moe::{Bench, Config, Task};
use tiletune_tune::{Evaluator, Fingerprint, Journal, Outcome, Request};

use tiletune_family::Source;
use tiletune_job::{Error, Event, TaskReport, Work};
use tiletune_runner::{Backend, Baselines, Blames, DeviceRun, Mode, Planned, Recorder, TaskFile, Tuner};
use tiletune_tunecfg::{Entry, Layout};

const BUDGET: usize = 48;

pub struct CpuTask(pub Task);

impl Backend for CpuTask {
    fn layout(&self) -> &dyn Layout {
        &self.0
    }

    fn source(&self) -> Option<Source> {
        None
    }

    fn check(&self, device: &mut DeviceRun, planned: &Planned) -> Result<f64, Error> {
        check(device, planned, &self.0)
    }

    fn run(&self, device: &mut DeviceRun, planned: &Planned, report: &mut TaskReport) -> Result<(), Error> {
        run(device, planned, &self.0, report)
    }
}

fn fingerprint(task_file: &TaskFile, task: &Task) -> Fingerprint {
    task_file
        .fingerprint(&task_file.planned.device)
        .with("kernel", Task::BUILD)
        .with("workload", format!("the whole layer; path {}", task.path.map_or("free".into(), |path| path.to_string())))
        .with("sampling", format!("{:?}", (task.max_len, task.layer_num, task.warm_up_iter, task.test_iter)))
}

fn most_tokens(planned: &Planned) -> u32 {
    planned.task.batch_sizes.iter().copied().max().unwrap_or(1)
}

fn work(task: &Task, tokens: u32) -> Work {
    let in_a_second = task.rates(tokens, 1e6);
    Work { bytes: 1e9 * in_a_second.gb_per_s, operations: 1e9 * in_a_second.gop_per_s, floor_us: None }
}

/// The default with the job's tiling flags.
fn flagged(device: &DeviceRun, task: &Task) -> Result<Config, Error> {
    let fields = device.run.job.cpu.tiling.iter();
    let entry =
        fields.fold(Entry::from_typed(&task.default_config())?, |entry, (key, value)| entry.with(key, value.clone()));
    let config: Config = entry.to_typed()?;
    config.validate()?;
    Ok(config)
}

fn check(device: &DeviceRun, planned: &Planned, task: &Task) -> Result<f64, Error> {
    if device.run.mode == Mode::Compile {
        return Err(Error::usage("cpu-moe has nothing to compile; name a GPU family, an --engine and a --device-name"));
    }
    flagged(device, task)?;
    task.check(most_tokens(planned))?;
    let task_file = TaskFile::open(device.run.job, planned, task, None)?;
    let mut calls = 10.0;
    if device.run.mode == Mode::Tune {
        task_file.check_owner(
            &Journal::read(task_file.journal_path())?,
            task_file.tables.saved.as_ref(),
            &fingerprint(&task_file, task),
        )?;
        calls += 2.0 * task_file.settings(BUDGET).budget as f64;
    }
    // A core of recent years streams about 15 GB and does about 300 billion operations a second.
    let call_s = |&tokens| {
        let Work { bytes, operations, .. } = work(task, tokens);
        f64::max(bytes / 15e9, operations / 300e9) / task.threads as f64
    };
    let setup_s = task.memory_bytes(most_tokens(planned)) as f64 / 1e9;
    Ok(setup_s + planned.task.batch_sizes.iter().map(|tokens| 3.0 + calls * call_s(tokens)).sum::<f64>())
}

fn run(device: &mut DeviceRun, planned: &Planned, task: &Task, report: &mut TaskReport) -> Result<(), Error> {
    let (job, events, sizes) = (device.run.job, device.run.events, &planned.task.batch_sizes);
    let task_file = TaskFile::open(job, planned, task, None)?;
    let fingerprint = fingerprint(&task_file, task);
    report.set_conditions(&fingerprint);
    let mut layers = Layers { task, most_tokens: most_tokens(planned), bench: None, preparing_s: 0.0 };
    let start = Instant::now();

    let baselines = (device.run.mode == Mode::Bench).then(|| Baselines::read(&device.run, &task_file)).transpose()?;
    let mut recorder = baselines.is_none().then(|| Recorder::open(&task_file, &fingerprint)).transpose()?;
    let done = sizes.iter().enumerate().try_for_each(|(position, &tokens)| {
        let (space, landscape) = (task.space(tokens), &format!("{}_qlen{tokens}", planned.landscape));
        let (written, work) = (&|_, config: &Config| *config, &|tokens| work(task, tokens));
        let tuner = Tuner {
            task_file: &task_file,
            space: &space,
            fingerprint: fingerprint.clone(),
            beside: "",
            landscape,
            written,
            work,
        };
        let tell = |phase: &str, part: f64| {
            let (phase, done) = (format!("{phase} at {tokens} tokens"), (position as f64 + part) / sizes.len() as f64);
            events(Event::progress(&planned.task, phase, done));
        };
        if let Some(baselines) = &baselines {
            return tuner.bench(
                baselines,
                &[tokens],
                &job.cpu.tiling,
                &mut layers,
                &mut |part| tell("timing", part),
                report,
            );
        }
        let mut settings = task_file.settings(BUDGET);
        settings.lookahead = 1;
        settings.time_limit = device.time_limit.map(|limit| limit / sizes.len() as u32);
        let earlier = report.measurements.last().and_then(|measurement| tuner.point(&measurement.config));
        settings.hints = [space.point(&flagged(device, task)?)].into_iter().chain(earlier).collect();
        let mut progress =
            |at: tiletune_tune::Progress| tell(&at.phase.to_string(), at.done as f64 / at.total.max(1) as f64);
        let recorder = recorder.as_mut().expect("a run that does not bench has one");
        tuner.tune(recorder, &[tuner.problem(tokens)?], &settings, &mut layers, &mut progress, report)
    });
    done.and(recorder.as_mut().map_or(Ok(()), Recorder::save))?;
    device.timeline.preparing_s += layers.preparing_s;
    device.timeline.measuring_s += start.elapsed().as_secs_f64() - layers.preparing_s;
    Ok(())
}

/// The test layers, made only if the journal leaves something to measure.
struct Layers<'a> {
    task: &'a Task,
    most_tokens: u32,
    bench: Option<Bench>,
    preparing_s: f64,
}

impl Blames for Layers<'_> {}

impl Evaluator for Layers<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, tiletune_tune::Error> {
        let start = Instant::now();
        let bench = self.bench.take().map_or_else(|| self.task.bench(self.most_tokens), Ok);
        self.preparing_s += start.elapsed().as_secs_f64();
        self.bench.insert(bench.map_err(tiletune_tune::Error::evaluator)?).evaluate(request)
    }
}
