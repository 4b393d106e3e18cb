//! The compile pool: Triton or NVRTC on all cores, ahead of the GPU, behind the binary cache.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tiletune_launch::Formula;
use tiletune_launch::Language;
use tiletune_launch::cache::{self, Answer, Binary};
use tiletune_launch::nvrtc::Nvrtc;
use tiletune_space::GpuLimits;
use tiletune_tune::Outcome;

use crate::blame::{Blame, Blamed};
use crate::harness::harness;
use crate::program::Order;
use crate::protocol::Launch;
use crate::triton::{Job, Lifted, Process};
use crate::{Arg, Call, Error, Plan, Program, Python, Source, Target};

/// No compile is waited for longer than this.
const LONGEST_COMPILE: Duration = Duration::from_secs(180);
/// A compile straggles at this many times the median. Tiles that spill take up to 50 times, and never win.
const STRAGGLER_FACTOR: f64 = 7.0;
/// The compiles that the median is taken over.
const RECENT_COMPILES: usize = 64;
/// Triton keeps memory from every compile, so a process is replaced after this many.
const COMPILES_PER_PROCESS: u32 = 200;
/// A process takes up to half a gigabyte, and one GPU cannot use more.
const MOST_PROCESSES: usize = 24;

/// Builds binaries in the background. One serves all the GPUs of a run.
pub struct Compiler {
    shared: Arc<Shared>,
    lifted: Mutex<HashMap<(PathBuf, Source), Arc<Lifted>>>,
    threads: Vec<JoinHandle<()>>,
}

/// What a [`Compiler`] has done so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CompileTotals {
    /// Compiles started.
    pub compiled: usize,
    /// Binaries found in the cache.
    pub cached: usize,
    /// Seconds of compiling, summed over the cores.
    pub core_s: f64,
}

struct Shared {
    /// Or why there is none, which matters only to a Triton kernel.
    python: Result<Python, String>,
    nvrtc: OnceLock<Result<Arc<Nvrtc>, String>>,
    cache_dir: PathBuf,
    cached_triton: Option<String>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    builds: HashMap<PathBuf, Build>,
    queue: VecDeque<(PathBuf, Order)>,
    recent_s: VecDeque<f64>,
    totals: CompileTotals,
    failure: Option<String>,
    closed: bool,
}

struct Build {
    /// Whether it must be finished even if it straggles.
    needed: bool,
    result: Option<Result<Binary, Blamed>>,
}

impl Compiler {
    /// Compiles on `jobs` cores, or else all of them. Native kernels need no `python`, though NVRTC is sought beside it.
    ///
    /// With `cached_triton` no Triton kernel is compiled: the binaries are those that this version left in the cache,
    /// perhaps on another machine.
    pub fn new(
        python: Result<Python, String>,
        cache_dir: &Path,
        jobs: Option<usize>,
        cached_triton: Option<String>,
    ) -> Self {
        let cores = || thread::available_parallelism().map_or(1, usize::from).min(MOST_PROCESSES);
        let (cache_dir, (nvrtc, state, changed)) = (cache_dir.to_owned(), Default::default());
        let shared = Arc::new(Shared { python, nvrtc, cache_dir, cached_triton, state, changed });
        let spawn = |shared: Arc<Shared>| thread::spawn(move || shared.work());
        let threads = (0..jobs.unwrap_or_else(cores).max(1)).map(|_| spawn(shared.clone())).collect();
        Self { shared, lifted: Mutex::default(), threads }
    }

    /// How many compiles run at once.
    pub fn jobs(&self) -> usize {
        self.threads.len()
    }

    /// The version and the file of the NVRTC that compiles.
    pub fn nvrtc(&self) -> Result<(String, PathBuf), Error> {
        self.shared.nvrtc().map(|nvrtc| (nvrtc.version(), nvrtc.file.clone()))
    }

    /// What has been compiled so far.
    pub fn totals(&self) -> CompileTotals {
        self.shared.lock().totals
    }

    /// Finds a kernel's code and its compiler. A Triton kernel is lifted from the engine's folder `package`.
    pub fn program(&self, package: Option<&Path>, source: Source, gpu: &GpuLimits) -> Result<Program, Error> {
        let cache_dir = &self.shared.cache_dir;
        let (usual_file, functions) = match source.language() {
            Language::Cuda(parts) => return Ok(Program::cuda(self.shared.nvrtc()?, parts, gpu, cache_dir)),
            Language::Triton { usual_file, functions } => (usual_file, functions),
        };
        let python = self.shared.python()?;
        let version = self.shared.cached_triton.as_deref().or(python.triton_version()).ok_or_else(|| {
            Error::Toolchain(format!(
                "{} has no Triton; run `pip install triton`, or name the engine's Python with --python",
                python.executable().display()
            ))
        })?;
        let package = package.ok_or_else(|| Error::Kernel(format!("{} needs its engine's folder", functions[0])))?;
        let mut known = self.lifted.lock().unwrap_or_else(PoisonError::into_inner);
        let lifted = match known.get(&(package.to_owned(), source)) {
            Some(lifted) => lifted.clone(),
            None => Arc::new(python.lift(package, usual_file, functions)?),
        };
        known.insert((package.to_owned(), source), lifted.clone());
        Ok(Program::triton(lifted, version, gpu, cache_dir))
    }

    /// Fills the cache with every binary that these plans can need, and the harness. Gives the reason for each plan
    /// that does not build. It needs no GPU.
    pub fn fill(&self, program: &Program, plans: &[Plan]) -> Result<Vec<Option<String>>, Error> {
        let submit = |plan: &Plan| -> Result<Vec<Launch>, Error> {
            let calls = plan.calls.iter().flat_map(|call| [(call, false), (call, true)]);
            calls.map(|(call, exact)| self.submit(program, call, exact, true)).collect()
        };
        let launches = plans.iter().map(submit).collect::<Result<Vec<_>, _>>()?;
        self.harness(program.target())?;
        for plan in plans {
            for formula in plan.checks.iter().flat_map(|check| &check.formula).chain(&plan.preparations) {
                self.formula(formula, &program.target().gpu)?;
            }
        }
        let reason = |failure: Blamed| failure.outcome.reason().unwrap_or_default().to_owned();
        launches.iter().map(|launches| Ok(self.wait_all(launches)?.err().map(reason))).collect()
    }

    pub(crate) fn harness(&self, target: &Target) -> Result<PathBuf, Error> {
        harness(&self.shared.cache_dir, target.arch(), self.shared.nvrtc())
    }

    /// The launch of a check's own reference or of a preparation, compiled.
    pub(crate) fn formula(&self, formula: &Formula, gpu: &GpuLimits) -> Result<Launch, Error> {
        let mut call = Call::native(formula.build.clone(), formula.grid, []);
        call.args.extend(formula.values.iter().map(|value| ("", Arg::Native(value.clone()))));
        let launch = self.submit(&self.program(None, formula.source, gpu)?, &call, true, true)?;
        match self.wait_all(std::slice::from_ref(&launch))? {
            Ok(_) => Ok(launch),
            Err(Blamed { outcome, .. }) => Err(Error::Kernel(format!(
                "the reference {} does not compile: {}",
                call.function,
                outcome.reason().unwrap_or_default()
            ))),
        }
    }

    /// Starts on the binary for a call, and returns at once.
    pub(crate) fn submit(&self, program: &Program, call: &Call, exact: bool, needed: bool) -> Result<Launch, Error> {
        let (launch, order) = program.order(call, exact)?;
        let binary = &launch.binary;
        let mut state = self.shared.lock();
        let given_up = |build: &Build| {
            needed && !build.needed && matches!(build.result, Some(Err(Blamed { blame: Blame::Impatience, .. })))
        };
        match state.builds.get_mut(binary).filter(|build| !given_up(build)) {
            Some(build) => build.needed |= needed,
            None => {
                state.builds.insert(binary.clone(), Build { needed, result: None });
                state.queue.push_back((binary.clone(), order));
                self.shared.changed.notify_all();
            }
        }
        Ok(launch)
    }

    /// The binaries of submitted launches, or the outcome of the first that has none.
    pub(crate) fn wait_all(&self, launches: &[Launch]) -> Result<Result<Vec<Binary>, Blamed>, Error> {
        let mut state = self.shared.lock();
        for launch in launches.iter().rev() {
            let place = state.queue.iter().position(|(binary, ..)| *binary == launch.binary);
            if let Some(awaited) = place.and_then(|place| state.queue.remove(place)) {
                state.queue.push_front(awaited);
            }
        }
        loop {
            if let Some(failure) = &state.failure {
                return Err(Error::Toolchain(failure.clone()));
            }
            let results = launches.iter().map(|launch| state.builds.get(&launch.binary)?.result.clone());
            if let Some(results) = results.collect::<Option<Vec<_>>>() {
                return Ok(results.into_iter().collect());
            }
            state = self.shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Drop for Compiler {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.changed.notify_all();
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}

/// A thread's Python process, and the compiles it has done.
type Slot = Option<(Process, u32)>;

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn python(&self) -> Result<&Python, Error> {
        self.python.as_ref().map_err(|reason| Error::Toolchain(reason.clone()))
    }

    fn nvrtc(&self) -> Result<Arc<Nvrtc>, Error> {
        let find = || Nvrtc::find(self.python.as_ref().map_or(&[], Python::search_path)).map(Arc::new);
        self.nvrtc.get_or_init(|| find().map_err(|error| error.to_string())).clone().map_err(Error::Toolchain)
    }

    fn work(&self) {
        let mut slot = None;
        loop {
            let idle = self.changed.wait_while(self.lock(), |state| state.queue.is_empty() && !state.closed);
            let mut state = idle.unwrap_or_else(PoisonError::into_inner);
            let Some((path, order)) = state.queue.pop_front().filter(|_| !state.closed) else { return };
            drop(state);

            let built = self.build(&mut slot, &path, &order);
            let mut state = self.lock();
            match (built, state.builds.get_mut(&path)) {
                (Ok(result), Some(build)) => build.result = Some(result),
                (Ok(_), None) => {}
                (Err(error), _) => state.failure = Some(error.to_string()),
            }
            self.changed.notify_all();
        }
    }

    fn build(&self, slot: &mut Slot, path: &Path, order: &Order) -> Result<Result<Binary, Blamed>, Error> {
        if let Some((compiled, _)) = cache::read(path) {
            self.lock().totals.cached += 1;
            return Ok(compiled.map_err(|reason| Blamed::config(Outcome::BuildFailed(reason))));
        }
        let answer = match (order, &self.cached_triton) {
            (Order::Cuda(source, build), _) => {
                let start = Instant::now();
                let answer = source.compile(build);
                self.lock().count(start);
                answer
            }
            (_, Some(version)) => {
                return Ok(Err(Blamed::machine(Outcome::Rejected, format!("not in the cache of Triton {version}"))));
            }
            // A process may die of something other than this job, such as the kernel's memory killer.
            (Order::Triton(lifted, job), None) => match self.compile(slot, path, lifted, job)? {
                Answer::Died(_) => self.compile(slot, path, lifted, job)?,
                answer => answer,
            },
        };
        Ok(match answer {
            Answer::Lasting(compiled, cubin) => {
                cache::write(path, &compiled, &cubin)?;
                compiled.map_err(|reason| Blamed::config(Outcome::BuildFailed(reason)))
            }
            Answer::Died(reason) => Err(Blamed::machine(Outcome::BuildFailed, reason)),
            Answer::Late => Err(Blamed::straggled()),
        })
    }

    fn compile(&self, slot: &mut Slot, path: &Path, lifted: &Lifted, job: &Job) -> Result<Answer, Error> {
        let (mut process, done) = match slot.take() {
            Some(running) => running,
            None => (Process::start(self.python()?)?, 0),
        };
        let start = Instant::now();
        process.send(&lifted.source, job);
        let answer = loop {
            let answer = process.receive(Duration::from_millis(50));
            if !matches!(answer, Answer::Late) || start.elapsed() > self.lock().patience(path) {
                break answer;
            }
        };

        let mut state = self.lock();
        state.count(start);
        if let Answer::Lasting(Ok(binary), _) = &answer {
            state.recent_s.push_front(binary.compile_s);
            state.recent_s.truncate(RECENT_COMPILES);
        }
        drop(state);
        if matches!(answer, Answer::Lasting(..)) && done < COMPILES_PER_PROCESS {
            *slot = Some((process, done + 1));
        }
        Ok(answer)
    }
}

impl State {
    fn count(&mut self, start: Instant) {
        self.totals.compiled += 1;
        self.totals.core_s += start.elapsed().as_secs_f64();
    }

    /// How long the compile of `path` may take.
    fn patience(&self, path: &Path) -> Duration {
        if self.closed {
            return Duration::ZERO;
        }
        if self.recent_s.len() < 4 || self.builds.get(path).is_some_and(|build| build.needed) {
            return LONGEST_COMPILE;
        }
        let mut recent_s = Vec::from(self.recent_s.clone());
        recent_s.sort_by(f64::total_cmp);
        Duration::from_secs_f64((STRAGGLER_FACTOR * recent_s[recent_s.len() / 2]).max(3.0)).min(LONGEST_COMPILE)
    }
}
