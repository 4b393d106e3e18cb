//! From a job to its tasks: which families, which engine, which files.

use std::time::Instant;

use tiletune_family::{Definition, Draft, Families, Scope};
use tiletune_job::{Error, Event, Job, Plan, Report, Skipped, Task, Whole};
use tiletune_runner::{Machine, Mode, Planned, Run, Unit};
use tiletune_tunecfg::Engine;

use crate::defaults::{self, Defaults};
use crate::deployment::Deployment;
use crate::logged::{self, logged_units};
use crate::replay::replay_with;

/// The version that SGLang 1.0.1 installs, for a plan made where there is no Triton.
const USUAL_TRITON: &str = "3.9.0";

/// The families to plan for, and the machine to plan on.
pub struct Planner<'a> {
    pub families: Families,
    pub machine: Machine<'a>,
}

/// Plans a job and does its tasks.
pub fn run(families: Families, job: &Job, mode: Mode, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    let (start, planner) = (Instant::now(), Planner::new(families, job));
    let (plan, units) = planner.lay_out(job, mode != Mode::Compile)?;
    let replay = &|csv: &_, settings: &_| replay_with(families, csv, settings);
    tiletune_runner::perform(Run { job, mode, machine: &planner.machine, events, replay }, plan, &units, start)
}

impl<'a> Planner<'a> {
    pub fn new(families: Families, job: &'a Job) -> Self {
        Self { families, machine: Machine::new(job) }
    }

    /// The plan and its units. If they will be `measured`, GPU families need a real GPU.
    pub fn lay_out(&self, job: &Job, measured: bool) -> Result<(Plan, Vec<Unit>), Error> {
        job.validate()?;
        let (families, machine) = (self.families, &self.machine);
        let deployment = Deployment::new(families, job)?;
        let (label, mut plan) = (deployment.label.clone(), Plan::default());
        plan.notes.clone_from(&deployment.notes);
        let mut builder = PlanBuilder { job, machine, measured, label, plan, units: Vec::new() };
        for family in families.iter().filter(|family| job.family.is_none_or(|named| named == family.name())) {
            match builder.family(family, &deployment)? {
                Err(reason) if job.family.is_some() => return Err(reason),
                Err(reason) => builder.plan.skipped.push(Skipped::new(family.name(), reason.to_string())),
                Ok(()) => {}
            }
        }
        let PlanBuilder { mut plan, mut units, .. } = builder;
        // A server with nothing to tune is as good as it gets, provided that there is a GPU to say so of.
        let is_answer = job.server.is_some() && job.family.is_none() && machine.device(measured).is_ok();
        if units.is_empty() && !is_answer {
            let reasons: Vec<_> = plan.skipped.iter().map(|skip| format!("{}: {}", skip.family, skip.reason)).collect();
            return Err(Error::new(format!("there is nothing to tune ({})", reasons.join(". "))));
        }
        plan.notes.extend(defaults::unread(units.iter().flatten().map(|planned| &planned.task)));
        let server = job.server.as_ref().filter(|_| measured);
        units.retain(|unit| server.is_none_or(|server| server.tunes(job.family.is_some(), &unit[0].task)));
        let mine = |(index, unit)| job.shard.is_none_or(|shard| shard.holds(index)).then_some(unit);
        let units: Vec<Unit> = units.into_iter().enumerate().filter_map(mine).collect();
        plan.tasks = units.iter().flatten().map(|planned| planned.task.clone()).collect();
        Ok((plan, units))
    }
}

struct PlanBuilder<'a> {
    job: &'a Job,
    machine: &'a Machine<'a>,
    measured: bool,
    /// See [`Task::model`].
    label: Option<String>,
    plan: Plan,
    units: Vec<Unit>,
}

impl PlanBuilder<'_> {
    fn note(&mut self, note: String) {
        if !self.plan.notes.contains(&note) {
            self.plan.notes.push(note);
        }
    }

    /// Adds a family's units. The inner error is a reason to skip it; the outer one ends the job.
    fn family(&mut self, family: &dyn Definition, deployment: &Deployment) -> Result<Result<(), Error>, Error> {
        let (job, name) = (self.job, family.name());
        if job.family.is_none() {
            let busy = family.on_processor() && !self.units.is_empty();
            let busy = busy.then_some("the GPU serves this model; name the family to tune it too");
            if let Some(reason) = not_called_for(family, job, deployment)?.or(busy) {
                return Ok(Err(Error::new(reason)));
            }
        }
        let (engine, gpu) = if family.on_processor() {
            if let Some(engine) = job.engine.filter(|&engine| engine != Engine::Native) {
                return Ok(Err(Error::usage(format!("{engine} has no {name} kernel; use --engine native"))));
            }
            (Engine::Native, None)
        } else {
            let hint = if self.measured { "" } else { " (to plan without one, give --device-name)" };
            let device =
                || self.machine.device(self.measured).map_err(|why| Error::new(format!("no GPU{hint}: {why}")));
            let engine = || self.machine.engine(job.engine, name);
            // A named engine is judged first, since that costs nothing; otherwise a missing GPU is the plainer reason.
            let found = match job.engine {
                Some(_) => engine()?
                    .and_then(|engine| family.refusal(job).map_or(Ok(engine), Err))
                    .and_then(|engine| Ok((engine, Some(device()?)))),
                None => match device() {
                    Ok(gpu) => engine()?.map(|engine| (engine, Some(gpu))),
                    Err(reason) => Err(reason),
                },
            };
            match found {
                Ok(found) => found,
                Err(reason) => return Ok(Err(reason)),
            }
        };

        let host = job.server.as_ref().map_or(engine, |server| server.command.engine());
        let (model, parallel) = (deployment.model.as_ref(), deployment.layout(job, host)?);
        let defaults = Defaults::new(job, self.machine, engine, gpu.as_ref());
        let release = &defaults.release;
        let mut scope = Scope { job, model, parallel, engine, host, release, gpu: gpu.as_ref(), notes: Vec::new() };
        let drafts = match &deployment.log {
            Some(log) => logged_units(family, &mut scope, &log.missed)?,
            None => family.units(&mut scope)?,
        };
        let drafts = match drafts {
            Ok(drafts) => drafts,
            Err(reason) => return Ok(Err(reason)),
        };
        scope.notes.into_iter().for_each(|note| self.note(note));
        let device = gpu.map_or_else(tiletune_job::processor_name, |gpu| gpu.name);
        for mut unit in drafts {
            unit.retain(|draft| defaults.looks_for(&draft.backend.layout().file_name()));
            let unit = unit.into_iter().map(|draft| self.planned(family, &defaults, &device, draft));
            let unit = unit.collect::<Result<Unit, _>>()?;
            if !unit.is_empty() {
                self.add(unit);
            }
        }
        self.join(family);
        Ok(Ok(()))
    }

    /// Marks a family's tasks as a whole, unless they are alternatives.
    fn join(&mut self, family: &dyn Definition) {
        let planned = self.units.iter_mut().flatten().map(|planned| &mut planned.task);
        let mut tasks: Vec<_> = planned.filter(|task| task.family == family.name()).collect();
        let differ = |key: &str| tasks.iter().any(|task| task.shape.get(key) != tasks[0].shape.get(key));
        if family.alternatives(self.job).iter().copied().any(differ) {
            return;
        }
        let facts: Vec<_> = tasks.iter().map(|task| (&task.model, &task.file, &task.shape, task.count)).collect();
        let whole = Whole { id: tiletune_gpu_bench::digest(format!("{facts:?}").as_bytes()), parts: tasks.len() };
        tasks.iter_mut().for_each(|task| task.whole = Some(whole.clone()));
    }

    fn planned(
        &mut self,
        family: &dyn Definition,
        defaults: &Defaults,
        device: &str,
        draft: Draft,
    ) -> Result<Planned, Error> {
        let Draft { title, shape, layers, count, mut batch_sizes, backend } = draft;
        let (engine, name) = (defaults.engine, backend.layout().file_name());
        let versioned = engine == Engine::Sglang && name.folder_variable(engine).is_some();
        let triton_version = versioned.then(|| {
            self.machine.triton_version().unwrap_or_else(|| {
                self.note(format!(
                    "no Triton was found, so folders are named for {USUAL_TRITON}; see --triton-version"
                ));
                USUAL_TRITON.to_owned()
            })
        });
        if batch_sizes.is_empty() {
            batch_sizes = defaults.batch_sizes(family)?.unwrap_or_else(|| backend.layout().standard_batch_sizes());
        }
        batch_sizes.sort_unstable();
        batch_sizes.dedup();
        let file = name.path(engine, device, triton_version.as_deref())?;
        let package = self.machine.package(engine).ok();
        let shipped =
            package.and_then(|package| name.find_shipped(engine, device, triton_version.as_deref(), &package).ok());
        let mut task = Task::new(family.name(), engine, file, shape, title);
        (task.batch_sizes, task.layers, task.count) = (batch_sizes, layers, count);
        (task.model, task.ships) = (self.label.clone(), shipped.map(|shipped| shipped.is_some()));
        let (selector, note) = defaults.describe(family, &name, &mut task);
        note.into_iter().for_each(|note| self.note(note));
        Ok(Planned {
            landscape: family.landscape_name(&task),
            task,
            backend,
            device: device.to_owned(),
            triton_version,
            selector,
        })
    }

    /// Layers that share a table are tuned once, as the first of them.
    fn add(&mut self, unit: Unit) {
        let table = |unit: &Unit| {
            (unit[0].task.file.clone(), unit[0].backend.layout().section().map(|section| section.to_string()))
        };
        match self.units.iter_mut().find(|known| table(known) == table(&unit)) {
            None => self.units.push(unit),
            Some(known) => {
                for (Planned { task: first, .. }, Planned { task: again, .. }) in known.iter_mut().zip(unit) {
                    first.count = first.count.zip(again.count).map(|(first, again)| first + again);
                    first.layers.extend(again.layers);
                    first.layers.dedup();
                }
            }
        }
    }
}

/// Why a job that names no family does not call for this one, if it does not.
fn not_called_for(family: &dyn Definition, job: &Job, deployment: &Deployment) -> Result<Option<&'static str>, Error> {
    match (&job.log, &job.logged) {
        (None, _) => family.not_called_for(job, deployment.model.as_ref()),
        (Some(_), None) => Ok(family.on_processor().then_some("a log is of GPU kernels")),
        (Some(_), Some(log)) => Ok(logged::not_called_for(family, &log.missed)),
    }
}
