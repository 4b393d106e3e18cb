//! The compile pool: Triton on all cores, ahead of the GPU, behind the binary cache.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tiletune_space::GpuLimits;
use tiletune_tune::Outcome;

use crate::blame::{passing, straggled};
use crate::cache::{self, Binary};
use crate::protocol::Launch;
use crate::triton::{Answer, Job, Lifted, Process, bind};
use crate::{Call, Error, Plan, Python, Source, Target, nvrtc};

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

/// An engine's kernel, ready to be compiled for one kind of GPU.
#[derive(Clone, Debug)]
pub struct Program {
    target: Target,
    lifted: Arc<Lifted>,
    digest: String,
    folder: PathBuf,
}

struct Shared {
    python: Python,
    cache_dir: PathBuf,
    triton_version: String,
    cache_only: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    builds: HashMap<PathBuf, Build>,
    queue: VecDeque<(PathBuf, Arc<Lifted>, Job)>,
    recent_s: VecDeque<f64>,
    totals: CompileTotals,
    failure: Option<String>,
    closed: bool,
}

struct Build {
    /// Whether it must be finished even if it straggles.
    needed: bool,
    result: Option<Result<Binary, Outcome>>,
}

impl Compiler {
    /// Compiles with the Triton of `python`, on `jobs` cores or else all of them.
    pub fn new(python: Python, cache_dir: &Path, jobs: Option<usize>) -> Result<Self, Error> {
        let version = python.triton_version().map(str::to_owned).ok_or_else(|| {
            Error::Toolchain(format!(
                "{} has no Triton; run `pip install triton`, or name the engine's Python with --python",
                python.executable().display()
            ))
        })?;
        let cores = || thread::available_parallelism().map_or(1, usize::from).min(MOST_PROCESSES);
        Ok(Self::start(python, cache_dir, version, jobs.unwrap_or_else(cores).max(1), false))
    }

    /// Compiles nothing, and uses what this version of Triton left in the cache, perhaps on another machine.
    pub fn cache_only(python: Python, cache_dir: &Path, triton_version: &str) -> Self {
        Self::start(python, cache_dir, triton_version.to_owned(), 1, true)
    }

    fn start(python: Python, cache_dir: &Path, triton_version: String, jobs: usize, cache_only: bool) -> Self {
        let (cache_dir, state, changed) = (cache_dir.to_owned(), Mutex::default(), Condvar::new());
        let shared = Arc::new(Shared { python, cache_dir, triton_version, cache_only, state, changed });
        let spawn = |shared: Arc<Shared>| thread::spawn(move || shared.work());
        let threads = (0..jobs).map(|_| spawn(shared.clone())).collect();
        Self { shared, lifted: Mutex::default(), threads }
    }

    /// The version of Triton that the binaries come from.
    pub fn triton_version(&self) -> &str {
        &self.shared.triton_version
    }

    /// How many compiles run at once.
    pub fn jobs(&self) -> usize {
        self.threads.len()
    }

    /// What has been compiled so far.
    pub fn totals(&self) -> CompileTotals {
        self.shared.lock().totals
    }

    /// Lifts a kernel from the engine's package in the folder `package`.
    pub fn program(&self, package: &Path, source: Source, gpu: &GpuLimits) -> Result<Program, Error> {
        let mut known = self.lifted.lock().unwrap_or_else(PoisonError::into_inner);
        let lifted = match known.get(&(package.to_owned(), source)) {
            Some(lifted) => lifted.clone(),
            None => Arc::new(self.shared.python.lift(package, &source)?),
        };
        known.insert((package.to_owned(), source), lifted.clone());
        let version = self.triton_version().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        Ok(Program {
            target: Target { functions: lifted.functions.clone(), ..Target::new(gpu.clone()) },
            digest: cache::digest(lifted.source.as_bytes()),
            folder: self.shared.cache_dir.join(format!("triton_{version}")),
            lifted,
        })
    }

    /// Fills the cache with every binary that these plans can need, and the harness. Gives the reason for each plan
    /// that does not build. It needs no GPU.
    pub fn fill(&self, program: &Program, plans: &[Plan]) -> Result<Vec<Option<String>>, Error> {
        let submit = |plan: &Plan| -> Result<Vec<Launch>, Error> {
            let calls = plan.calls.iter().flat_map(|call| [(call, false), (call, true)]);
            calls.map(|(call, exact)| self.submit(program, call, exact, true)).collect()
        };
        let launches = plans.iter().map(submit).collect::<Result<Vec<_>, _>>()?;
        self.harness(&program.target)?;
        let reason = |failure: Outcome| failure.reason().unwrap_or_default().to_owned();
        launches.iter().map(|launches| Ok(self.wait_all(launches)?.err().map(reason))).collect()
    }

    pub(crate) fn harness(&self, target: &Target) -> Result<PathBuf, Error> {
        nvrtc::harness(&self.shared.cache_dir, target.arch(), self.shared.python.search_path())
    }

    /// Starts on the binary for a call, and returns at once.
    pub(crate) fn submit(&self, program: &Program, call: &Call, exact: bool, needed: bool) -> Result<Launch, Error> {
        let (job, values) = bind(&program.target, call, exact)?;
        let key = cache::digest(format!("{}{}", program.digest, serde_json::json!(job)).as_bytes());
        let binary = program.folder.join(key + ".bin");

        let mut state = self.shared.lock();
        let given_up =
            |build: &Build| needed && !build.needed && matches!(build.result, Some(Err(Outcome::TimedOut(_))));
        match state.builds.get_mut(&binary).filter(|build| !given_up(build)) {
            Some(build) => build.needed |= needed,
            None => {
                state.builds.insert(binary.clone(), Build { needed, result: None });
                state.queue.push_back((binary.clone(), program.lifted.clone(), job));
                self.shared.changed.notify_all();
            }
        }
        Ok(Launch { binary, grid: call.grid, dependent: call.dependent, values })
    }

    /// The binaries of submitted launches, or the outcome of the first that has none.
    pub(crate) fn wait_all(&self, launches: &[Launch]) -> Result<Result<Vec<Binary>, Outcome>, Error> {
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

impl Program {
    /// The device and the kernel's signature.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// A hash of the kernel's source.
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

/// A thread's Python process, and the compiles it has done.
type Slot = Option<(Process, u32)>;

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut slot = None;
        loop {
            let idle = self.changed.wait_while(self.lock(), |state| state.queue.is_empty() && !state.closed);
            let mut state = idle.unwrap_or_else(PoisonError::into_inner);
            let Some((path, lifted, job)) = state.queue.pop_front().filter(|_| !state.closed) else { return };
            drop(state);

            let built = self.build(&mut slot, &path, &lifted, &job);
            let mut state = self.lock();
            match (built, state.builds.get_mut(&path)) {
                (Ok(result), Some(build)) => build.result = Some(result),
                (Ok(_), None) => {}
                (Err(error), _) => state.failure = Some(error.to_string()),
            }
            self.changed.notify_all();
        }
    }

    fn build(
        &self,
        slot: &mut Slot,
        path: &Path,
        lifted: &Lifted,
        job: &Job,
    ) -> Result<Result<Binary, Outcome>, Error> {
        if let Some((compiled, _)) = cache::read(path) {
            self.lock().totals.cached += 1;
            return Ok(compiled.map_err(Outcome::BuildFailed));
        }
        if self.cache_only {
            return Ok(Err(Outcome::Rejected(passing(format!("not in the cache of Triton {}", self.triton_version)))));
        }
        // A process may die of something other than this job, such as the kernel's memory killer.
        let mut answer = self.compile(slot, path, lifted, job)?;
        if matches!(answer, Answer::Died(_)) {
            answer = self.compile(slot, path, lifted, job)?;
        }
        Ok(match answer {
            Answer::Lasting(compiled, cubin) => {
                cache::write(path, &compiled, &cubin)?;
                compiled.map_err(Outcome::BuildFailed)
            }
            Answer::Died(reason) => Err(Outcome::BuildFailed(passing(reason))),
            Answer::Late => Err(straggled()),
        })
    }

    fn compile(&self, slot: &mut Slot, path: &Path, lifted: &Lifted, job: &Job) -> Result<Answer, Error> {
        let (mut process, done) = match slot.take() {
            Some(running) => running,
            None => (Process::start(&self.python)?, 0),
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
        state.totals.compiled += 1;
        state.totals.core_s += start.elapsed().as_secs_f64();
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
