//! The evaluator that the search calls for a GPU kernel.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tiletune_launch::tensor::{Contents, MOST_TURNS};
use tiletune_space::{Point, Space};
use tiletune_tune::{BuildFacts, Effort, Evaluator, Outcome, Problem, Request, Timing};

use crate::blame::Blamed;
use crate::protocol::{Candidate, Comparison, Launch, Measure, Reading};
use crate::{Blame, Compiler, Error, Gpu, Kernel, Plan, Program};

/// Compiles, checks and times the configs of one kernel on one GPU.
pub struct Bench<'a, K: Kernel> {
    kernel: &'a K,
    space: &'a Space<K::Config>,
    program: &'a Program,
    compiler: &'a Compiler,
    gpu: &'a mut Gpu,
    /// Defaults and incumbents, whose compiles are never given up on.
    needed: HashSet<Point>,
    /// By batch size, the config that a finalist must not lose to in any stage.
    yardsticks: HashMap<u32, Point>,
    patient: bool,
    single_samples: bool,
    needed_bytes: u64,
    /// Set once the device has been cleared for this kernel.
    harness: Option<PathBuf>,
    facts: HashMap<Point, (BuildFacts, HashSet<PathBuf>)>,
    /// Of the points that failed in the last request.
    blames: HashMap<Point, Blame>,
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
            return Err(Error::too_large(needed_bytes, gpu.limits().memory_bytes));
        }
        let needed = problems.iter().flat_map(|each| [each.default.clone(), each.incumbent.clone()]).collect();
        let (facts, blames, spent) = Default::default();
        Ok(Self {
            kernel,
            space,
            program,
            compiler,
            gpu,
            needed,
            yardsticks: HashMap::new(),
            patient: false,
            single_samples: false,
            needed_bytes,
            harness: None,
            facts,
            blames,
            spent,
        })
    }

    /// Waits for every compile, however long it straggles, as an exhaustive search must.
    pub fn patient(self, patient: bool) -> Self {
        Self { patient, ..self }
    }

    /// Holds the finalists' [stages](Kernel::stages) to these configs, by batch size.
    pub fn held_to(mut self, configs: impl IntoIterator<Item = (u32, Point)>) -> Self {
        self.yardsticks.extend(configs);
        self
    }

    /// Where the time has gone so far.
    pub fn spent(&self) -> Spent {
        self.spent
    }

    /// What a point's outcome in the last request is down to.
    pub fn blame(&self, point: &Point) -> Blame {
        self.blames.get(point).copied().unwrap_or(Blame::Config)
    }

    fn note(&mut self, point: &Point, Blamed { outcome, blame }: Blamed) -> Outcome {
        self.blames.insert(point.clone(), blame);
        outcome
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
        self.submit_plan(request, point, plan)
    }

    fn submit_plan(&self, request: &Request, point: &Point, plan: Plan) -> Result<(Plan, Vec<Launch>), Error> {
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
                    return Err(Error::too_large(self.needed_bytes, free_bytes));
                }
                self.spent.others_bytes = self.gpu.others_bytes();
                harness
            }
        };
        self.gpu.provide(self.harness.insert(harness), plan, self.compiler)?;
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
            Err(failure) => return Ok(Some(self.note(point, failure))),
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

    fn measure(&mut self, request: &Request, builds: &[Built]) -> Result<Vec<Outcome>, Error> {
        for built in builds {
            self.provide(&built.plan)?;
        }
        let (turns, rounds) = self.sampling(request.batch_size, request.effort);
        let rounds = if self.single_samples { 1 } else { rounds };
        let (work, gpu) = (self.kernel.work(request.batch_size), self.gpu.limits());
        let mut arithmetic = work;
        arithmetic.bytes = 0.0;
        let rests = arithmetic.floor_us(gpu) > 0.5 * work.floor_us(gpu);
        // A lone cold launch reads a few microseconds slow, so the bar has that much slack.
        let drop_above_us = request.bar_us.filter(|_| request.effort == Effort::Screen).map(|bar| 1.5 * bar + 15.0);
        let candidates = builds.iter().map(Built::candidate).collect();

        let start = Instant::now();
        let readings = self.gpu.measure(Measure { candidates, turns, rounds, rests, drop_above_us })?;
        self.spent.measuring += start.elapsed();
        match readings {
            Ok(readings) => {
                Ok(builds.iter().zip(readings).map(|(built, reading)| self.outcome(built, reading)).collect())
            }
            Err(failure) if builds.len() == 1 => Ok(vec![self.note(&builds[0].point, failure)]),
            Err(_) => self.isolate(request, builds),
        }
    }

    /// Finds which of several candidates brought the worker down, and measures the rest together again.
    fn isolate(&mut self, request: &Request, builds: &[Built]) -> Result<Vec<Outcome>, Error> {
        let mut outcomes = Vec::new();
        for built in builds {
            outcomes.extend(self.measure(request, std::slice::from_ref(built))?);
        }
        let sound: Vec<usize> = (0..builds.len()).filter(|&index| outcomes[index].timing().is_some()).collect();
        if sound.len() == builds.len() {
            // None fails alone, and together they might again: the separate readings will have to do.
            return Ok(outcomes);
        }
        let again: Vec<Built> = sound.iter().map(|&index| builds[index].clone()).collect();
        if again.len() > 1 {
            for (index, outcome) in sound.into_iter().zip(self.measure(request, &again)?) {
                outcomes[index] = outcome;
            }
        }
        Ok(outcomes)
    }

    fn outcome(&mut self, built: &Built, reading: Reading) -> Outcome {
        match reading {
            Reading::Timed { samples_us, error, registers, local_bytes } => {
                let (facts, _) = self.facts.entry(built.point.clone()).or_default();
                facts.registers = facts.registers.max(registers);
                facts.local_bytes = facts.local_bytes.max(local_bytes);
                Outcome::Timed(Timing::from_samples(&samples_us, error))
            }
            Reading::Wrong(reason) => Outcome::Wrong(reason),
            Reading::Refused(reason) => Outcome::Rejected(reason),
        }
    }

    fn run(&mut self, request: &Request) -> Result<Vec<Outcome>, Error> {
        let submitted = request.points.iter().map(|point| self.submit(request, point)).collect::<Result<_, _>>()?;
        self.blames.clear();
        let mut outcomes = self.time(request, submitted)?;
        if request.effort == Effort::Final {
            // A stage that fails changes no outcome.
            let blames = self.blames.clone();
            self.reject_losers(request, &mut outcomes)?;
            self.blames = blames;
        }
        Ok(outcomes)
    }

    /// Times each stage of the finalists beside the yardstick's, and rejects those that lose one beyond the spread.
    fn reject_losers(&mut self, request: &Request, outcomes: &mut [Outcome]) -> Result<(), Error> {
        let Some(yardstick) = self.yardsticks.get(&request.batch_size) else { return Ok(()) };
        let is_held = |&index: &usize| outcomes[index].timing().is_some() && request.points[index] != *yardstick;
        let held: Vec<usize> = (0..outcomes.len()).filter(is_held).collect();
        let points = [yardstick].into_iter().chain(held.iter().map(|&index| &request.points[index]));
        let heat = Request { points: points.cloned().collect(), bar_us: None, ..*request };
        let stages = |point| self.kernel.stages(self.program.target(), heat.batch_size, &self.space.config(point));
        let mut stages: Vec<_> = heat.points.iter().map(stages).collect();
        while let Some(&(name, _)) = stages[0].last().filter(|_| !held.is_empty()) {
            let plans = heat.points.iter().zip(&mut stages).filter_map(|(point, own)| Some((point, own.pop()?.1)));
            let submitted =
                plans.map(|(point, plan)| self.submit_plan(&heat, point, plan)).collect::<Result<_, _>>()?;
            let timings: Vec<_> = self.time(&heat, submitted)?.iter().map(Outcome::timing).collect();
            for (&index, timing) in held.iter().zip(&timings[1..]) {
                let lost =
                    |(own, bar): (Timing, Timing)| own.median_us - bar.median_us > own.spread_us.max(bar.spread_us);
                if timing.zip(timings[0]).is_some_and(lost) {
                    outcomes[index] = Outcome::Rejected(format!("it is slower than the untuned entry in {name}"));
                }
            }
        }
        Ok(())
    }

    fn time(&mut self, request: &Request, submitted: Vec<(Plan, Vec<Launch>)>) -> Result<Vec<Outcome>, Error> {
        if let Some((plan, _)) = submitted.first().filter(|_| self.harness.is_none()) {
            self.provide(plan)?; // The device opens while the first binaries compile.
        }
        let (mut obstacles, mut builds) = (Vec::new(), Vec::new());
        for (point, (plan, launches)) in request.points.iter().zip(submitted) {
            let obstacle = self.obstacle(point, &launches)?;
            if obstacle.is_none() {
                builds.push(Built { point: point.clone(), plan, launches });
            }
            obstacles.push(obstacle);
        }
        let mut measured = if builds.is_empty() { Vec::new() } else { self.measure(request, &builds)? }.into_iter();
        Ok(obstacles.into_iter().filter_map(|obstacle| obstacle.or_else(|| measured.next())).collect())
    }
}

/// A point whose binaries are ready.
#[derive(Clone)]
struct Built {
    point: Point,
    plan: Plan,
    launches: Vec<Launch>,
}

impl Built {
    fn candidate(&self) -> Candidate {
        let checks = self.plan.checks.iter().map(|check| Comparison {
            reference: check.name.clone(),
            output: check.output.spec.name.clone(),
            places: check.places.as_ref().map(|places| places.spec.name.clone()),
            scales: check.output_scales.as_ref().map(|scales| scales.spec.name.clone()),
        });
        let outputs = self.plan.tensors().filter(|tensor| tensor.spec.contents == Contents::Output);
        let written = outputs.chain(self.plan.checks.iter().map(|check| &check.output));
        let mut written: Vec<_> = written.map(|tensor| (tensor.spec.name.clone(), tensor.spec.len)).collect();
        written.sort();
        written.dedup();
        Candidate { launches: self.launches.clone(), checks: checks.collect(), written }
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
