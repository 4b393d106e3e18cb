//! One GPU as the host sees it: a worker that is replaced when it fails, and a record of what that worker holds.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use tiletune_launch::Activation;
use tiletune_launch::tensor::{Contents, Spec};
use tiletune_space::GpuLimits;
use tiletune_tune::Outcome;

use crate::blame::Blamed;
use crate::child::{Link, NoAnswer};
use crate::protocol::{Ask, Launch, Measure, Reading, Reference, Reply, VERSION};
use crate::{Check, Compiler, Error, Matrix, Plan, Worker};

/// Starting the driver on a machine with many GPUs, or computing the largest reference, takes a part of this.
const SETUP_LIMIT: Duration = Duration::from_secs(120);

/// The driver's context and the buffer that evicts L2 take under a gigabyte. More than this in use is someone else's.
const OWN_BYTES: u64 = 2 << 30;

/// A device that kernels can be timed on.
pub struct Gpu {
    worker: Worker,
    ordinal: u32,
    limits: GpuLimits,
    seed: u64,
    trial_limit: Duration,
    link: Option<Box<dyn Link>>,
    held: Option<Held>,
    /// Whether the last candidate to run alone came back. If not, the next failure may be the device's and not its own.
    sound: bool,
    /// The free memory when the device was first opened. Later the driver keeps some for kernels that spilled.
    first_free_bytes: Option<u64>,
}

/// What the worker holds, once it has opened the device.
#[derive(Default)]
struct Held {
    tensors: HashMap<String, Spec>,
    references: HashSet<String>,
}

impl Gpu {
    /// The visible devices, at least one. `seed` draws the data, and a candidate gets `trial_limit` for each batch size.
    pub fn all(worker: &Worker, seed: u64, trial_limit: Duration) -> Result<Vec<Gpu>, Error> {
        let mut link = worker.start()?;
        let devices = match link.ask(&Ask::Devices, SETUP_LIMIT) {
            Ok(Reply::Devices { version, devices }) if version == VERSION && !devices.is_empty() => Ok(devices),
            Ok(Reply::Devices { version, .. }) if version == VERSION => Err("no GPU is visible".into()),
            Ok(Reply::Failed(reason)) => Err(reason),
            Ok(_) => Err(format!("the GPU worker is not that of tiletune {VERSION}; install both together")),
            Err(NoAnswer::Ended(words)) if words.contains("libcuda") && words.contains("cannot open") => {
                Err("this machine has no NVIDIA driver (libcuda.so.1)".into())
            }
            Err(NoAnswer::Ended(words)) if words.contains("undefined symbol") => {
                Err(format!("the NVIDIA driver is too old; install one for CUDA 12 or later ({words})"))
            }
            Err(failure) => Err(format!("the GPU worker did not start: {failure}")),
        };
        let mut link = Some(link);
        let gpu = |(limits, ordinal)| Gpu {
            worker: worker.clone(),
            ordinal,
            limits,
            seed,
            trial_limit,
            link: link.take(),
            held: None,
            sound: false,
            first_free_bytes: None,
        };
        Ok(devices.map_err(Error::NoGpu)?.into_iter().zip(0..).map(gpu).collect())
    }

    /// The device's number among the visible ones.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The device's name and limits.
    pub fn limits(&self) -> &GpuLimits {
        &self.limits
    }

    /// The memory that another process seemed to hold when the device was opened.
    pub(crate) fn others_bytes(&self) -> u64 {
        let used_bytes = self.first_free_bytes.map_or(0, |free| self.limits.memory_bytes.saturating_sub(free));
        if used_bytes > OWN_BYTES { used_bytes } else { 0 }
    }

    /// Frees all that earlier tasks left, and gives the free memory in bytes.
    pub(crate) fn clear(&mut self, harness: &Path) -> Result<u64, Error> {
        if self.held.is_none() {
            self.set_up(&Ask::Open { ordinal: self.ordinal, harness: harness.to_owned(), seed: self.seed })?;
        }
        self.held = Some(Held::default());
        match self.set_up(&Ask::Clear)? {
            Reply::Cleared { free_bytes } => {
                self.first_free_bytes.get_or_insert(free_bytes);
                Ok(free_bytes)
            }
            other => Err(Error::Worker(format!("it answered {other:?}"))),
        }
    }

    /// Makes whatever tensors and references of a plan the worker lacks.
    pub(crate) fn provide(&mut self, harness: &Path, plan: &Plan, compiler: &Compiler) -> Result<(), Error> {
        if self.held.is_none() {
            self.clear(harness)?;
        }
        let mut made = HashSet::new();
        for tensor in plan.tensors() {
            let (spec, held) = (&tensor.spec, &mut self.held.get_or_insert_default().tensors);
            if !held.get(&spec.name).is_some_and(|held| held.covers(spec)) {
                // A tensor that is made again may move.
                held.retain(
                    |_, other| !matches!(&other.contents, Contents::Addresses { tensor, .. } if *tensor == spec.name),
                );
                held.insert(spec.name.clone(), spec.clone());
                let lists = tensor.values.as_ref().map(|lists| lists()).unwrap_or_default();
                self.set_up(&Ask::Tensor { spec: spec.clone(), lists })?;
                made.insert(&spec.name);
            }
        }
        for formula in &plan.preparations {
            let written = formula.values.last().and_then(|value| value.data());
            if let Some(tensor) = written.filter(|tensor| made.contains(&tensor.spec.name)) {
                let launch = compiler.formula(formula, &self.limits)?;
                self.set_up(&Ask::Prepare { tensor: tensor.spec.name.clone(), launch })?;
            }
        }
        for check in &plan.checks {
            if self.held.get_or_insert_default().references.insert(check.name.clone()) {
                let formula = check.formula.as_ref().map(|own| compiler.formula(own, &self.limits)).transpose()?;
                self.set_up(&Ask::Reference(Box::new(reference(check, formula))))?;
            }
        }
        Ok(())
    }

    /// One reading for each candidate, or what became of the worker.
    pub(crate) fn measure(&mut self, measure: Measure) -> Result<Result<Vec<Reading>, Blamed>, Error> {
        let candidates = measure.candidates.len() as u32;
        let failure = match self.ask(&Ask::Measure(measure), self.trial_limit.saturating_mul(candidates))? {
            Ok(Reply::Measured(readings)) => {
                self.sound = true;
                return Ok(Ok(readings));
            }
            Ok(other) => return Err(Error::Worker(format!("it answered {other:?}"))),
            Err(failure) => failure,
        };
        let was_sound = self.sound;
        self.sound &= candidates > 1;
        let blamed = |kind: fn(String) -> Outcome, reason| {
            if was_sound { Blamed::config(kind(reason)) } else { Blamed::machine(kind, reason) }
        };
        Ok(Err(match failure {
            NoAnswer::Late => blamed(Outcome::TimedOut, format!("it ran for over {:?}", self.trial_limit)),
            NoAnswer::Ended(reason) if !reason.contains("out of memory") => blamed(Outcome::Crashed, reason),
            failure => Blamed::machine(Outcome::Crashed, failure.to_string()),
        }))
    }

    fn set_up(&mut self, ask: &Ask) -> Result<Reply, Error> {
        self.ask(ask, SETUP_LIMIT)?.map_err(|failure| Error::Worker(failure.to_string()))
    }

    /// A worker that fails is dropped, and the next question starts another.
    fn ask(&mut self, ask: &Ask, limit: Duration) -> Result<Result<Reply, NoAnswer>, Error> {
        let mut link = self.link.take().map_or_else(|| self.worker.start(), Ok)?;
        let reply = link.ask(ask, limit).and_then(|reply| match reply {
            Reply::Failed(reason) => Err(NoAnswer::Ended(reason)),
            reply => Ok(reply),
        });
        match reply {
            Ok(_) => self.link = Some(link),
            Err(_) => self.held = None,
        }
        Ok(reply)
    }
}

fn reference(check: &Check, formula: Option<Launch>) -> Reference {
    Reference {
        name: check.name.clone(),
        output: check.output.spec.name.clone(),
        rows: check.rows,
        width: check.width,
        input: check.input.by_name(),
        weights: check.weights.iter().map(Matrix::by_name).collect(),
        gated: check.gated,
        activation: check.activation.or(check.gated.then_some(Activation::Silu)),
        row_factors: check.row_factors.as_ref().map(|tensor| tensor.spec.name.clone()),
        pieces: (check.pieces)(),
        formula,
    }
}
