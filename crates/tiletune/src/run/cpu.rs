//! Running a task on the processor. Each token count is searched, and saved, on its own.

use std::time::Instant;

use tiletune_cpu_moe::{Bench, Config, Task};
use tiletune_tune::{Evaluator, Fingerprint, Journal, Outcome, Request};

use super::contest::{self, Contest};
use super::{Mode, Station};
use crate::planner::Planned;
use crate::report::Work;
use crate::store::Sheet;
use crate::{Entry, Error, Event, TaskReport};

const BUDGET: usize = 48;

fn fingerprint(sheet: &Sheet, task: &Task) -> Fingerprint {
    contest::fingerprint(sheet, &sheet.planned.device)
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
fn flagged(station: &Station, task: &Task) -> Result<Config, Error> {
    let fields = station.job.cpu.tiling.iter();
    let entry =
        fields.fold(Entry::from_typed(&task.default_config())?, |entry, (key, value)| entry.with(key, value.clone()));
    let config: Config = entry.to_typed()?;
    config.validate()?;
    Ok(config)
}

pub fn check(station: &Station, planned: &Planned, task: &Task) -> Result<f64, Error> {
    if station.mode == Mode::Compile {
        return Err(Error::usage("cpu-moe has nothing to compile; name a GPU family, an --engine and a --device-name"));
    }
    flagged(station, task)?;
    task.check(most_tokens(planned))?;
    let sheet = Sheet::open(station.job, planned, task, None)?;
    let mut calls = 10.0;
    if station.mode == Mode::Tune {
        sheet.check_owner(
            &Journal::read(sheet.journal_path())?,
            sheet.tables.saved.as_ref(),
            &fingerprint(&sheet, task),
        )?;
        calls += 2.0 * contest::settings(&sheet, BUDGET).budget as f64;
    }
    // A core of recent years streams about 15 GB and does about 300 billion operations a second.
    let call_s = |&tokens| {
        let Work { bytes, operations, .. } = work(task, tokens);
        f64::max(bytes / 15e9, operations / 300e9) / task.threads as f64
    };
    let setup_s = task.memory_bytes(most_tokens(planned)) as f64 / 1e9;
    Ok(setup_s + planned.task.batch_sizes.iter().map(|tokens| 3.0 + calls * call_s(tokens)).sum::<f64>())
}

pub fn run(station: &mut Station, planned: &Planned, task: &Task, report: &mut TaskReport) -> Result<(), Error> {
    let (job, events, sizes) = (station.job, station.events, &planned.task.batch_sizes);
    let sheet = Sheet::open(job, planned, task, None)?;
    let fingerprint = fingerprint(&sheet, task);
    report.set_conditions(&fingerprint);
    let mut layers = Layers { task, most_tokens: most_tokens(planned), bench: None, preparing_s: 0.0 };
    let start = Instant::now();

    for (position, &tokens) in sizes.iter().enumerate() {
        let space = task.space(tokens);
        let (written, work) = (&|_, config: &Config| *config, &|tokens| work(task, tokens));
        let contest = Contest { sheet: &sheet, space: &space, fingerprint: fingerprint.clone(), written, work };
        let tell = |phase: &str, part: f64| {
            let (phase, done) = (format!("{phase} at {tokens} tokens"), (position as f64 + part) / sizes.len() as f64);
            events(Event::Progress { task: &planned.task, phase, done });
        };
        if station.mode == Mode::Bench {
            contest.bench(&[tokens], &job.cpu.tiling, &mut layers, &mut |part| tell("timing", part), report)?;
            continue;
        }
        let mut settings = contest::settings(&sheet, BUDGET);
        settings.lookahead = 1;
        settings.time_limit = station.time_limit.map(|limit| limit / sizes.len() as u32);
        let earlier = report.measurements.last().and_then(|measurement| contest.point(&measurement.config));
        settings.hints = [space.point(&flagged(station, task)?)].into_iter().chain(earlier).collect();
        let mut progress =
            |at: tiletune_tune::Progress| tell(&at.phase.to_string(), at.done as f64 / at.total.max(1) as f64);
        contest.tune(&[contest.problem(tokens)?], &settings, "", &mut layers, &mut progress, report)?;
    }
    station.timeline.preparing_s += layers.preparing_s;
    station.timeline.measuring_s += start.elapsed().as_secs_f64() - layers.preparing_s;
    Ok(())
}

/// The test layers, made only if the journal leaves something to measure.
struct Layers<'a> {
    task: &'a Task,
    most_tokens: u32,
    bench: Option<Bench>,
    preparing_s: f64,
}

impl Evaluator for Layers<'_> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, tiletune_tune::Error> {
        let start = Instant::now();
        let bench = self.bench.take().map_or_else(|| self.task.bench(self.most_tokens), Ok);
        self.preparing_s += start.elapsed().as_secs_f64();
        self.bench.insert(bench.map_err(tiletune_tune::Error::evaluator)?).evaluate(request)
    }
}
