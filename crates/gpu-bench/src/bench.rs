//! The evaluator that the search calls for a GPU kernel.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tiletune_space::{Point, Space};
use tiletune_tune::{BuildFacts, Effort, Evaluator, Outcome, Problem, Request, Timing};

use crate::protocol::{Comparison, Entrant, Launch, Measure, Reading};
use crate::tensor::{Contents, MOST_TURNS};
use crate::{Compiler, Error, Gpu, Kernel, Plan, Program, Work};

/// Compiles, checks and times the configs of one kernel on one GPU.
pub struct Bench<'a, K: Kernel> {
    kernel: &'a K,
    space: &'a Space<K::Config>,
    program: &'a Program,
    compiler: &'a Compiler,
    gpu: &'a mut Gpu,
    /// Defaults and incumbents, whose compiles are never given up on.
    needed: HashSet<Point>,
    patient: bool,
    single_samples: bool,
    needed_bytes: u64,
    /// Set once the device has been cleared for this kernel.
    harness: Option<PathBuf>,
    facts: HashMap<Point, (BuildFacts, HashSet<PathBuf>)>,
    spent: Spent,
}

/// Where a [`Bench`]'s time went, and what it noticed.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Spent {
    /// Starting the worker, and making data and references.
    pub preparing: Duration,
    /// The GPU standing idle until a binary was ready.
    pub waiting: Duration,
    /// Checking and timing.
    pub measuring: Duration,
    /// GPU memory that another process seems to hold.
    pub others_bytes: u64,
}

impl<'a, K: Kernel> Bench<'a, K> {
    /// Fails at once if the kernel has a parameter that is not known. The GPU is not touched until it is needed.
    pub fn new(
        kernel: &'a K,
        space: &'a Space<K::Config>,
        problems: &[Problem],
        program: &'a Program,
        compiler: &'a Compiler,
        gpu: &'a mut Gpu,
    ) -> Result<Self, Error> {
        let mut sizes = HashMap::new();
        for problem in problems {
            let plan = kernel.plan(program.target(), problem.batch_size, &space.config(&problem.default));
            for call in &plan.calls {
                program.order(call, true)?;
            }
            let l2_bytes = gpu.limits().l2_bytes;
            let tensors = plan.tensors().map(|tensor| &tensor.spec);
            let tensors = tensors.map(|spec| (&spec.name, spec.bytes().saturating_mul(spec.copies(l2_bytes))));
            for (name, bytes) in tensors.chain(plan.checks.iter().map(|check| (&check.name, check.reference_bytes()))) {
                let size: &mut u64 = sizes.entry(name.clone()).or_default();
                *size = bytes.max(*size);
            }
        }
        let needed_bytes = sizes.into_values().fold(0, u64::saturating_add);
        if needed_bytes > gpu.limits().memory_bytes {
            return Err(Error::TooLarge { needed_bytes, free_bytes: gpu.limits().memory_bytes });
        }
        let needed = problems.iter().flat_map(|each| [each.default.clone(), each.incumbent.clone()]).collect();
        let (facts, spent) = Default::default();
        Ok(Self {
            kernel,
            space,
            program,
            compiler,
            gpu,
            needed,
            patient: false,
            single_samples: false,
            needed_bytes,
            harness: None,
            facts,
            spent,
        })
    }

    /// Waits for every compile, however long it straggles, as an exhaustive search must.
    pub fn patient(self, patient: bool) -> Self {
        Self { patient, ..self }
    }

    /// Where the time has gone so far.
    pub fn spent(&self) -> Spent {
        self.spent
    }

    /// Takes one sample for each request, for a caller that interleaves this kernel with others.
    pub fn single_samples(self) -> Self {
        Self { single_samples: true, ..self }
    }

    /// The launches in a sample, and the least samples in a reading. They follow from the problem alone, so that every
    /// candidate meets the same routings.
    pub fn sampling(&self, batch_size: u32, effort: Effort) -> (u32, u32) {
        let (sample_us, most_turns, rounds) = match effort {
            Effort::Screen => (60.0, 8, 1),
            Effort::Compare => (300.0, MOST_TURNS / 2, 3),
            Effort::Final => (800.0, MOST_TURNS, 7),
        };
        let floor_us = self.kernel.work(batch_size).floor_us(self.gpu.limits());
        (((sample_us / floor_us).ceil() as u32).clamp(1, most_turns), rounds)
    }

    fn submit(&self, request: &Request, point: &Point) -> Result<(Plan, Vec<Launch>), Error> {
        let plan = self.kernel.plan(self.program.target(), request.batch_size, &self.space.config(point));
        let exact = request.effort == Effort::Final;
        let needed = exact || self.patient || self.needed.contains(point);
        let launches = plan.calls.iter().map(|call| self.compiler.submit(self.program, call, exact, needed));
        let launches = launches.collect::<Result<_, _>>()?;
        Ok((plan, launches))
    }

    fn provide(&mut self, plan: &Plan) -> Result<(), Error> {
        let start = Instant::now();
        let harness = match self.harness.take() {
            Some(harness) => harness,
            None => {
                let harness = self.compiler.harness(self.program.target())?;
                let free_bytes = self.gpu.clear(&harness)?;
                if self.needed_bytes > free_bytes {
                    return Err(Error::TooLarge { needed_bytes: self.needed_bytes, free_bytes });
                }
                self.spent.others_bytes = self.gpu.others_bytes();
                harness
            }
        };
        self.gpu.provide(self.harness.insert(harness), plan)?;
        self.spent.preparing += start.elapsed();
        Ok(())
    }

    /// Waits for a point's binaries. Gives its outcome if it cannot be launched.
    fn obstacle(&mut self, point: &Point, launches: &[Launch]) -> Result<Option<Outcome>, Error> {
        let start = Instant::now();
        let binaries = self.compiler.wait_all(launches)?;
        self.spent.waiting += start.elapsed();
        let binaries = match binaries {
            Ok(binaries) => binaries,
            Err(outcome) => return Ok(Some(outcome)),
        };
        let (facts, counted) = self.facts.entry(point.clone()).or_default();
        for (binary, launch) in binaries.iter().zip(launches) {
            facts.shared_bytes = facts.shared_bytes.max(binary.shared_bytes);
            facts.compile_s += if counted.insert(launch.binary.clone()) { binary.compile_s } else { 0.0 };
        }
        let limit = self.gpu.limits().shared_bytes_per_block;
        let too_much = binaries.iter().any(|binary| binary.shared_bytes > limit);
        Ok(too_much.then(|| Outcome::Rejected("the binary needs more shared memory than the device has".into())))
    }

    fn measure(&mut self, request: &Request, runners: &[Runner]) -> Result<Vec<Outcome>, Error> {
        for runner in runners {
            self.provide(&runner.plan)?;
        }
        let (turns, rounds) = self.sampling(request.batch_size, request.effort);
        let rounds = if self.single_samples { 1 } else { rounds };
        let (work, gpu) = (self.kernel.work(request.batch_size), self.gpu.limits());
        let rests = Work { bytes: 0.0, ..work }.floor_us(gpu) > 0.5 * work.floor_us(gpu);
        // A lone cold launch reads a few microseconds slow, so the bar has that much slack.
        let drop_above_us = request.bar_us.filter(|_| request.effort == Effort::Screen).map(|bar| 1.5 * bar + 15.0);
        let entrants = runners.iter().map(Runner::entrant).collect();

        let start = Instant::now();
        let readings = self.gpu.measure(Measure { entrants, turns, rounds, rests, drop_above_us })?;
        self.spent.measuring += start.elapsed();
        match readings {
            Ok(readings) => {
                Ok(runners.iter().zip(readings).map(|(runner, reading)| self.outcome(runner, reading)).collect())
            }
            Err(outcome) if runners.len() == 1 => Ok(vec![outcome]),
            Err(_) => self.isolate(request, runners),
        }
    }

    /// Finds which of several entrants brought the worker down, and measures the rest together again.
    fn isolate(&mut self, request: &Request, runners: &[Runner]) -> Result<Vec<Outcome>, Error> {
        let mut outcomes = Vec::new();
        for runner in runners {
            outcomes.extend(self.measure(request, std::slice::from_ref(runner))?);
        }
        let sound: Vec<usize> = (0..runners.len()).filter(|&index| outcomes[index].timing().is_some()).collect();
        if sound.len() == runners.len() {
            // None fails alone, and together they might again: the separate readings will have to do.
            return Ok(outcomes);
        }
        let again: Vec<Runner> = sound.iter().map(|&index| runners[index].clone()).collect();
        if again.len() > 1 {
            for (index, outcome) in sound.into_iter().zip(self.measure(request, &again)?) {
                outcomes[index] = outcome;
            }
        }
        Ok(outcomes)
    }

    fn outcome(&mut self, runner: &Runner, reading: Reading) -> Outcome {
        match reading {
            Reading::Timed { samples_us, error, registers, local_bytes } => {
                let (facts, _) = self.facts.entry(runner.point.clone()).or_default();
                facts.registers = facts.registers.max(registers);
                facts.local_bytes = facts.local_bytes.max(local_bytes);
                Outcome::Timed(Timing::from_samples(&samples_us, error))
            }
            Reading::Wrong(reason) => Outcome::Wrong(reason),
            Reading::Refused(reason) => Outcome::Rejected(reason),
        }
    }

    fn run(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let submitted =
            request.points.iter().map(|point| self.submit(request, point)).collect::<Result<Vec<_>, _>>()?;
        if let Some((plan, _)) = submitted.first().filter(|_| self.harness.is_none()) {
            self.provide(plan)?; // The device opens while the first binaries compile.
        }
        let (mut obstacles, mut runners) = (Vec::new(), Vec::new());
        for (point, (plan, launches)) in request.points.iter().zip(submitted) {
            let obstacle = self.obstacle(point, &launches)?;
            if obstacle.is_none() {
                runners.push(Runner { point: point.clone(), plan, launches });
            }
            obstacles.push(obstacle);
        }
        let mut measured = if runners.is_empty() { Vec::new() } else { self.measure(request, &runners)? }.into_iter();
        Ok(obstacles.into_iter().filter_map(|obstacle| obstacle.or_else(|| measured.next())).collect())
    }
}

/// A point whose binaries are ready.
#[derive(Clone)]
struct Runner {
    point: Point,
    plan: Plan,
    launches: Vec<Launch>,
}

impl Runner {
    fn entrant(&self) -> Entrant {
        let checks = self.plan.checks.iter().map(|check| Comparison {
            reference: check.name.clone(),
            output: check.output.spec.name.clone(),
            places: check.places.as_ref().map(|places| places.spec.name.clone()),
        });
        let outputs = self.plan.tensors().filter(|tensor| tensor.spec.contents == Contents::Output);
        let written = outputs.chain(self.plan.checks.iter().map(|check| &check.output));
        let mut written: Vec<_> = written.map(|tensor| (tensor.spec.name.clone(), tensor.spec.len)).collect();
        written.sort();
        written.dedup();
        Entrant { launches: self.launches.clone(), checks: checks.collect(), written }
    }
}

impl<K: Kernel> Evaluator for Bench<'_, K> {
    fn evaluate(&mut self, request: &Request) -> Result<Vec<Outcome>, tiletune_tune::Error> {
        self.run(request).map_err(tiletune_tune::Error::evaluator)
    }

    fn prepare(&mut self, upcoming: &Request) {
        for point in &upcoming.points {
            self.submit(upcoming, point).ok(); // `evaluate` meets the same error, and reports it.
        }
    }

    fn build_facts(&self, point: &Point) -> Option<BuildFacts> {
        self.facts.get(point).map(|(facts, _)| *facts)
    }
}
