//! From a job to its tasks: which families, which engine, which files.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tiletune_shapes::{Model, Parallel};

use crate::families::{self, Draft, Scope};
use crate::machine::Machine;
use crate::run::Backend;
use crate::{Engine, Error, Family, Job, precision};

/// The version that SGLang 1.0.1 installs, for a plan made where there is no Triton.
const USUAL_TRITON: &str = "3.9.0";

/// What a job calls for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// One for each table to tune.
    pub tasks: Vec<Task>,
    /// The families that are left out, if none was named.
    pub skipped: Vec<Skipped>,
    /// What was assumed, and what the engine needs before it uses the files.
    pub notes: Vec<String>,
}

/// One table: a shape on one kernel, in one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// The kind of kernel.
    pub family: Family,
    /// Whose kernel it is.
    pub engine: Engine,
    /// The config file, relative to the save folder.
    pub file: PathBuf,
    /// The sizes and number types.
    pub shape: Map<String, Value>,
    /// In tokens; for SGLang's LoRA, chunk sizes.
    pub batch_sizes: Vec<u32>,
    /// The model's layers that have this shape.
    pub layers: Vec<String>,
    /// How many times the shape occurs in the model, if that is known.
    pub count: Option<u32>,
    /// The task in a few words.
    pub title: String,
    /// The model and its layout, in a few words.
    #[serde(default)]
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) whole: Option<Whole>,
}

/// The tasks that together are all of a model's layers of one family, on one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Whole {
    id: String,
    pub parts: usize,
}

impl Task {
    /// Whether it is the second table of an expert layer.
    pub(crate) fn is_down(&self) -> bool {
        self.shape.get("down").is_some_and(|down| down == true)
    }
}

/// A family that is not tuned.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Which.
    pub family: Family,
    /// Why.
    pub reason: String,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.family, self.title)
    }
}

/// Lists the shapes, batch sizes and files of a job. With a device name and an engine it needs neither.
///
/// ```
/// use tiletune::{Engine, Family, Job};
///
/// let mut job = Job::default();
/// (job.family, job.engine) = (Some(Family::FusedMoe), Some(Engine::Vllm));
/// (job.model, job.tp_size) = (Some("Mixtral-8x7B".into()), Some(2));
/// job.device_name = Some("NVIDIA H100 80GB HBM3".into());
///
/// let plan = tiletune::plan(&job)?;
/// assert_eq!(plan.tasks[0].file.to_str(), Some("E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"));
/// # Ok::<(), tiletune::Error>(())
/// ```
pub fn plan(job: &Job) -> Result<Plan, Error> {
    Ok(lay_out(job, &Machine::new(job), false)?.0)
}

/// A task with the means to run it.
pub(crate) struct Planned {
    pub task: Task,
    pub backend: Backend,
    /// The device as file names have it.
    pub device: String,
    pub triton_version: Option<String>,
}

/// Tasks that must run in order on one device: a file, and perhaps its `_down` file.
pub(crate) type Unit = Vec<Planned>;

/// The plan and its units. If they will be `measured`, GPU families need a real GPU.
pub(crate) fn lay_out(job: &Job, machine: &Machine, measured: bool) -> Result<(Plan, Vec<Unit>), Error> {
    job.validate()?;
    let mut planner = Planner { job, machine, measured, label: None, plan: Plan::default(), units: Vec::new() };
    let (model, parallel) = planner.model()?;
    for &family in job.family.as_ref().map_or(Family::ALL, std::slice::from_ref) {
        match planner.family(family, model.as_ref(), parallel)? {
            Err(reason) if job.family.is_some() => return Err(reason),
            Err(reason) => planner.plan.skipped.push(Skipped { family, reason: reason.to_string() }),
            Ok(()) => {}
        }
    }
    let Planner { mut plan, units, .. } = planner;
    if units.is_empty() {
        let reasons: Vec<_> = plan.skipped.iter().map(|skip| format!("{}: {}", skip.family, skip.reason)).collect();
        return Err(Error::new(format!("there is nothing to tune ({})", reasons.join(". "))));
    }
    let mine = |(index, unit)| job.shard.is_none_or(|shard| shard.holds(index)).then_some(unit);
    let units: Vec<Unit> = units.into_iter().enumerate().filter_map(mine).collect();
    plan.tasks = units.iter().flatten().map(|planned| planned.task.clone()).collect();
    Ok((plan, units))
}

struct Planner<'a> {
    job: &'a Job,
    machine: &'a Machine<'a>,
    measured: bool,
    /// See [`Task::model`].
    label: Option<String>,
    plan: Plan,
    units: Vec<Unit>,
}

impl Planner<'_> {
    fn note(&mut self, note: String) {
        if !self.plan.notes.contains(&note) {
            self.plan.notes.push(note);
        }
    }

    fn model(&mut self) -> Result<(Option<Model>, Parallel), Error> {
        let job = self.job;
        let mut overrides = job.overrides.clone();
        if matches!(job.family, Some(Family::FusedMoe | Family::CpuMoe)) && overrides.moe_intermediate_size.is_none() {
            overrides.moe_intermediate_size = overrides.intermediate_size;
        }
        let mut tp_size = job.tp_size;
        let model = match (&job.model, families::usual_model(job)) {
            (Some(name), _) => Some(Model::load(name, &overrides)?),
            (None, Some((name, usual_tp))) => {
                let tp_size = *tp_size.get_or_insert(usual_tp.max(job.ep_size));
                let sizes = if overrides.is_empty() { "" } else { ", except for the sizes given" };
                self.note(format!("no --model was given, so the shapes are those of {name} at TP {tp_size}{sizes}"));
                Some(Model::load(name, &overrides)?)
            }
            (None, None) if overrides.is_empty() || job.family == Some(Family::LoraCsgmv) => None,
            (None, None) => Some(Model::from_overrides(&overrides)?),
        };
        let model = model.map(|model| precision::requantise(model, job)).transpose()?;
        model.iter().flat_map(Model::notes).for_each(|note| self.note(note));
        let parallel = Parallel::new(tp_size.unwrap_or(job.ep_size), job.ep_size);
        let parallel = parallel.map_err(|error| Error::usage(error.to_string()))?;
        self.label = model.as_ref().map(|model| {
            let experts = if job.ep_size > 1 { format!(", EP {}", job.ep_size) } else { String::new() };
            format!("{} at TP {}{experts}", model.name(), parallel.tp())
        });
        Ok((model, parallel))
    }

    /// Adds a family's units. The inner error is a reason to skip it; the outer one ends the job.
    fn family(
        &mut self,
        family: Family,
        model: Option<&Model>,
        parallel: Parallel,
    ) -> Result<Result<(), Error>, Error> {
        let job = self.job;
        if job.family.is_none() {
            let busy = family == Family::CpuMoe && !self.units.is_empty();
            let busy = busy.then_some("the GPU serves this model; name the family to tune it too");
            if let Some(reason) = families::not_called_for(family, job, model)?.or(busy) {
                return Ok(Err(Error::new(reason)));
            }
        }
        let (engine, gpu) = if family == Family::CpuMoe {
            if let Some(engine) = job.engine.filter(|&engine| engine != Engine::Native) {
                return Ok(Err(Error::usage(format!("{engine} has no {family} kernel; use --engine native"))));
            }
            (Engine::Native, None)
        } else {
            let hint = if self.measured { "" } else { " (to plan without one, give --device-name)" };
            let device =
                || self.machine.device(self.measured).map_err(|why| Error::new(format!("no GPU{hint}: {why}")));
            let engine = || self.machine.engine(family);
            // A named engine is judged first, since that costs nothing; otherwise a missing GPU is the plainer reason.
            let found = match job.engine {
                Some(_) => engine()?
                    .and_then(|engine| families::refusal(family, job).map_or(Ok(engine), Err))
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

        let mut scope = Scope { job, model, parallel, engine, gpu: gpu.as_ref(), notes: Vec::new() };
        let drafts = families::drafts(family, &mut scope)?;
        scope.notes.into_iter().for_each(|note| self.note(note));
        let device = gpu.map_or_else(tiletune_cpu_moe::processor_name, |gpu| gpu.name);
        for unit in drafts {
            let unit = unit.into_iter().map(|draft| self.planned(family, engine, &device, draft));
            let unit = unit.collect::<Result<Unit, _>>()?;
            self.add(unit);
        }
        self.join(family);
        Ok(Ok(()))
    }

    /// Marks a family's tasks as a whole, unless they are alternatives: ranks with different numbers of experts, or one
    /// CPU layer in several formats.
    fn join(&mut self, family: Family) {
        let planned = self.units.iter_mut().flatten().map(|planned| &mut planned.task);
        let mut tasks: Vec<_> = planned.filter(|task| task.family == family).collect();
        let differ = |key| tasks.iter().any(|task| task.shape.get(key) != tasks[0].shape.get(key));
        if differ("quant") || self.job.ep_size > 1 && differ("E") {
            return;
        }
        let facts: Vec<_> = tasks.iter().map(|task| (&task.model, &task.file, &task.shape, task.count)).collect();
        let whole = Whole { id: tiletune_gpu_bench::digest(format!("{facts:?}").as_bytes()), parts: tasks.len() };
        tasks.iter_mut().for_each(|task| task.whole = Some(whole.clone()));
    }

    fn planned(&mut self, family: Family, engine: Engine, device: &str, draft: Draft) -> Result<Planned, Error> {
        let Draft { title, shape, layers, count, mut batch_sizes, backend } = draft;
        let name = backend.layout().file_name();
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
            batch_sizes = backend.layout().standard_batch_sizes();
        }
        batch_sizes.sort_unstable();
        batch_sizes.dedup();
        if let Some(flag) = family.selector(engine) {
            self.note(format!("{engine} may prefer another kernel; it uses the {family} files with {flag}"));
        }
        let file = name.path(engine, device, triton_version.as_deref())?;
        let task = Task {
            family,
            engine,
            file,
            shape,
            batch_sizes,
            layers,
            count,
            title,
            model: self.label.clone(),
            whole: None,
        };
        Ok(Planned { task, backend, device: device.to_owned(), triton_version })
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
