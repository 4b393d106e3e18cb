//! Tuning for a server: the native kernels, the files that it then reads, and those that it might if a flag wins.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use tiletune_engines::{Batches, Release};
use tiletune_family::{Definition, Families};
use tiletune_job::{Error, Event, Family, Job, Report, Skipped, Task, Timeline};
use tiletune_planner::{Deployment, Planner, run};
use tiletune_runner::{Mode, Planned, store};
use tiletune_tunecfg::Engine;

use super::choices::{self, Choice};
use super::engine_worker::EngineWorker;
use super::natives::{self, Natives};
use super::race::{self, RaceRecord};
use super::record::{self, Record};
use super::server_plan::ServerPlan;

/// The configs of the short search that shows whether a flag can win, at the largest batch size alone.
const SCOUTING_BUDGET: usize = 24;
/// Below this part of the default kernel's speed after that search, no full one would catch up.
const LEAST_HOPE: f64 = 0.85;

/// The layers of one family whose files the untouched server does not read.
struct Challenge {
    family: Family,
    files: BTreeSet<PathBuf>,
    flag: &'static str,
    batches: Batches,
}

struct Tuning<'a> {
    families: Families,
    server_plan: ServerPlan,
    rival: EngineWorker<'a>,
    events: &'a (dyn Fn(Event) + Sync),
    start: Instant,
    report: Report,
}

pub fn tune(families: Families, job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    let (start, planner) = (Instant::now(), Planner::new(families, job));
    let only_native = job.engine == Some(Engine::Native);
    if job.server.is_none() || job.shard.is_some() || only_native && natives::obstacle(job, &planner)?.is_some() {
        return run(families, job, Mode::Tune, events);
    }
    planner.lay_out(job, true)?;
    let engine = job.server()?.command.engine();
    let job = &job.with(|job| job.engine = Some(engine));
    let (mut server_plan, mut rival) =
        (ServerPlan::new(job, &planner)?, EngineWorker::new(job, &planner.machine, events));
    let (asked, note) = server_plan.ask(&mut rival, &planner)?;
    store::create(&job.save_dir)?;
    asked.iter().try_for_each(|asked| record::add(&job.save_dir, &server_plan.server, asked))?;
    let (mut plan, units) = planner.lay_out(&server_plan.job, false)?;
    plan.notes.extend(note);
    let planned: Vec<Planned> = units.into_iter().flatten().collect();

    let report = Report::new(plan, Vec::new(), Timeline::default());
    let mut tuning = Tuning { families, server_plan, rival, events, start, report };
    let choices = tuning.natives(&planner)?;
    if only_native {
        return Ok(tuning.finish());
    }

    let server = tuning.server_plan.job.server()?;
    let is_read = |task: &&Task| server.tunes(false, task) && !natives::is_replaced(task, &choices, job, &planner);
    let tasks = planned.iter().map(|each| &each.task).filter(|task| job.family.is_some() || is_read(task));
    let mut files: BTreeSet<_> = tasks.map(|task| task.file.clone()).collect();
    let mut hopeful = Vec::new();
    let by_steps = families.iter().map(Definition::name).filter(|family| family.is_keyed_by_steps());
    // A flag would take away the kernel that the native one was raced against.
    let is_taken = |family| choices.iter().any(|choice| choice.family == family && !choice.spans.is_empty());
    for family in by_steps.filter(|&family| job.family.map_or(!is_taken(family), |own| own == family)) {
        let scouted = match challenge(&tuning.server_plan, &planner, family)? {
            None => continue,
            Some(Ok(challenge)) if job.family.is_some() => Ok(challenge),
            Some(challenge) => challenge.map_or_else(|why| Ok(Err(why)), |challenge| tuning.scout(challenge))?,
        };
        match scouted {
            Ok(challenge) => {
                files.extend(
                    challenge.files.iter().filter(|file| planned.iter().any(|each| each.task.file == **file)).cloned(),
                );
                hopeful.push(challenge);
            }
            Err(reason) if job.family.is_some() => tuning.report.plan.notes.push(reason),
            Err(reason) => tuning
                .report
                .plan
                .skipped
                .push(Skipped::new(family, format!("{reason}; name the family to tune its unread files anyway"))),
        }
    }
    if hopeful.is_empty() {
        // Its memory would count as another process's.
        tuning.rival = EngineWorker::new(job, &planner.machine, events);
    }
    if !files.is_empty() {
        tuning.tune(tuning.server_plan.job.with_server(|server| server.only = Some(files)))?;
    }
    for challenge in hopeful {
        let tuned = tuning.report.tasks.iter().find(|each| challenge.files.contains(&each.task.file));
        let stages = race::sizes(&challenge.batches, tuned.map_or(&[], |each| &each.task.batch_sizes));
        let complete = stages == race::sizes(&challenge.batches, &challenge.batches.all());
        match tuning.race(&challenge, &stages, complete)? {
            Ok(raced) => raced.add_to(&mut tuning.report),
            Err(why) => tuning.report.plan.notes.push(why),
        }
    }
    Ok(tuning.finish())
}

/// `None` if the server reads all of the family's files. The inner error is why no flag can make it.
fn challenge(
    server_plan: &ServerPlan,
    planner: &Planner,
    family: Family,
) -> Result<Option<Result<Challenge, String>>, Error> {
    let (job, command) = (&server_plan.job, &server_plan.job.server()?.command);
    let is_unread = |each: &&Planned| each.task.family == family && each.task.read_by_default == Some(false);
    let unread: Vec<_> = server_plan.tasks.iter().filter(is_unread).collect();
    let Some(first) = unread.first() else { return Ok(None) };
    let kernel = first.task.default_kernel.as_deref().unwrap_or_default();
    let flag = first.selector.filter(|_| unread.iter().all(|each| each.selector.is_some()));
    let Some(flag) = flag.filter(|_| !command.has_draft_model() && is_of_one_kind(planner.families, job, family))
    else {
        return Ok(Some(Err(format!(
            "the server runs {kernel}, and no flag that would change that is safe for this model"
        ))));
    };
    let (release, gpu) =
        (Release::new(command.engine(), planner.machine.release(command.engine())), planner.machine.device(true)?);
    let batches = command.batches(&release, &gpu.name, gpu.memory_bytes, planner.families.get(family).has_experts())?;
    Ok(Some(Ok(Challenge { family, files: unread.iter().map(|each| each.task.file.clone()).collect(), flag, batches })))
}

/// Whether all the layers that a family's flag would act on have a format that its Triton kernel takes.
fn is_of_one_kind(families: Families, job: &Job, family: Family) -> bool {
    let Ok(Deployment { model: Some(model), parallel, .. }) = Deployment::new(families, job) else { return false };
    families.get(family).flag_suits(&model, parallel)
}

impl Tuning<'_> {
    fn finish(self) -> Report {
        let mut report = self.report;
        report.plan.tasks = report.tasks.iter().map(|each| each.task.clone()).collect();
        report.timeline.elapsed_s = self.start.elapsed().as_secs_f64();
        report
    }

    /// Tunes the native kernels and races them, if the server can load the plugin.
    fn natives(&mut self, planner: &Planner) -> Result<Vec<Choice>, Error> {
        let natives = match Natives::new(&self.server_plan, planner)? {
            Ok(natives) => natives,
            Err(why) => {
                let has_layers = !self.server_plan.tasks.is_empty();
                self.report.plan.notes.extend(has_layers.then(|| format!("the native kernels are not tried: {why}")));
                return Ok(Vec::new());
            }
        };
        let (named, mut choices) = (self.server_plan.job.family, Vec::new());
        self.report.plan.notes.extend(natives.notes.iter().filter(|_| named.is_none()).cloned());
        for family in natives.families.iter().filter(|family| named.is_none() || named == family.job.family) {
            self.tune(family.job.clone())?;
            for layer in &family.layers {
                let task = &layer.1[0];
                (self.events)(Event::Step(format!("timing the server's own kernel beside the native {task}")));
                match natives.race(&mut self.rival, family, layer, &self.report.tasks)? {
                    Ok(choice) => choices.push(choice),
                    Err(why) => self.report.plan.notes.push(format!("{task} is left to the engine: {why}")),
                }
            }
        }
        choices::add_to(&mut self.report, &choices);
        Ok(choices)
    }

    /// Tunes a part of the job. Its results replace any earlier ones for the same files.
    fn tune(&mut self, mut job: Job) -> Result<(), Error> {
        job.search.time_limit = job.search.time_limit.map(|limit| limit.saturating_sub(self.start.elapsed()));
        let Report { tasks, timeline: part, .. } = run(self.families, &job, Mode::Tune, self.events)?;
        self.report.tasks.retain(|old| tasks.iter().all(|new| new.task.file != old.task.file));
        self.report.tasks.extend(tasks);
        self.report.timeline.include(&part);
        Ok(())
    }

    /// The last race of a family, if its files have not changed since.
    fn earlier(&self, family: Family) -> Option<&RaceRecord> {
        self.server_plan.last_race(family).filter(|raced| raced.is_current(&self.server_plan.job.save_dir))
    }

    /// Gives the challenge back if it may win, and otherwise the reason.
    fn scout(&mut self, challenge: Challenge) -> Result<Result<Challenge, String>, Error> {
        if self.earlier(challenge.family).is_some_and(|raced| raced.complete) {
            return Ok(Ok(challenge));
        }
        if challenge
            .files
            .iter()
            .any(|file| self.server_plan.job.server().is_ok_and(|server| !server.asked.contains_key(file)))
        {
            return Ok(Err("the server's own kernel cannot be timed here, so no flag can be advised".into()));
        }
        let largest = challenge.batches.largest();
        let mut job = self.server_plan.job.with_server(|server| server.only = Some(challenge.files.clone()));
        (job.family, job.batch_sizes) = (Some(challenge.family), vec![largest]);
        job.search.budget = Some(job.search.budget.map_or(SCOUTING_BUDGET, |budget| budget.min(SCOUTING_BUDGET)));
        (job.search.exhaustive, job.search.record) = (false, None);
        self.tune(job)?;
        Ok(match self.race(&challenge, &[Vec::new(), vec![largest]], false)? {
            Ok(raced) if raced.race.prefill.is_some_and(|gain| gain >= LEAST_HOPE) => Ok(challenge),
            Ok(raced) => {
                raced.add_to(&mut self.report);
                Err(raced.race.outcome)
            }
            Err(why) => Err(why),
        })
    }

    /// The inner error is why there was no race.
    fn race(
        &mut self,
        challenge: &Challenge,
        stages: &[Vec<u32>; 2],
        complete: bool,
    ) -> Result<Result<RaceRecord, String>, Error> {
        if let Some(raced) = self.earlier(challenge.family).filter(|raced| raced.complete >= complete) {
            return Ok(Ok(raced.clone()));
        }
        let (family, save_dir) = (challenge.family, &self.server_plan.job.save_dir);
        let reports = self.report.tasks.iter().filter(|each| challenge.files.contains(&each.task.file));
        let reports: Vec<_> = reports.filter(|each| each.failures.is_empty()).collect();
        let raced = match reports.len() == challenge.files.len() && stages.iter().any(|sizes| !sizes.is_empty()) {
            true => {
                (self.events)(Event::Step(format!("timing the server's own kernel beside {family}")));
                RaceRecord::run(
                    &mut self.rival,
                    self.families.get(family),
                    save_dir,
                    &reports,
                    challenge.flag,
                    stages,
                    complete,
                )
            }
            false => Err("not all of the server's layers were tuned at its batch sizes".into()),
        };
        if let Ok(raced) = &raced {
            record::add(save_dir, &self.server_plan.server, &Record::Raced(raced.clone()))?;
        }
        Ok(raced.map_err(|why| format!("{family} was not raced, so no flag is advised: {why}")))
    }
}
