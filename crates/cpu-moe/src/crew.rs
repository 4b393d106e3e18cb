//! Threads that stay alive between stages and share out each stage's tasks.
//!
//! A one-token call lasts a few hundred microseconds and has two stages, so threads cannot be started, or even woken,
//! for each. General pools also allocate for a job or leave the caller idle. Here the caller invites the workers and
//! starts on the tasks itself. When none are left it withdraws the invitations that were not taken up, so a worker
//! that is asleep or has no core delays nobody.
//!
//! The workers are the crew's own threads, or visits by the threads of another pool. The caller never runs that pool's
//! other jobs while it waits, since one of them could want the same crew.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::Error;
use crate::memory::share;
use crate::nodes::Node;

pub(crate) const MAX_THREADS: usize = 1024;
/// Polls before a waiting thread starts to offer its core to others: some microseconds.
const SPINS: u32 = 256;
/// How long an idle worker stays awake. It outlasts the attention step between two layers of one token.
const LINGER: Duration = Duration::from_millis(2);
/// How long a borrowed thread waits for the next stage before it goes back to its own pool.
const VISIT_LINGER: Duration = Duration::from_micros(50);

/// Hands a job to another pool.
pub(crate) type Spawn = Box<dyn Fn(Box<dyn FnOnce() + Send>) + Send>;

const IDLE: u8 = 0;
const INVITED: u8 = 1;
const WORKING: u8 = 2;
const DISMISSED: u8 = 3;

/// One thread's state and its run of tasks, on cache lines of their own. Seat 0 is the caller's.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    state: AtomicU8,
    next: AtomicUsize,
    end: AtomicUsize,
    /// Whether a borrowed thread has been sent for, and has not left yet.
    visited: AtomicBool,
}

struct Job<'a> {
    threads: usize,
    /// Whether a thread may take tasks from the others' runs.
    helps: bool,
    work: &'a (dyn Fn(usize, usize) + Sync),
}

struct Shared {
    seats: Box<[Seat]>,
    /// The caller's [`Job`], valid while any seat is invited or working.
    job: AtomicPtr<()>,
    panicked: AtomicBool,
}

pub(crate) struct Crew {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    spawn: Option<Spawn>,
    /// The memory nodes that the seats are spread over, in even runs. The caller is on the first.
    nodes: Vec<Node>,
}

impl Crew {
    /// Starts `threads - 1` workers. With no `nodes`, they inherit the caller's affinity.
    pub(crate) fn new(threads: usize, nodes: Vec<Node>) -> Result<Self, Error> {
        let mut crew = Self::seated(threads);
        crew.nodes = nodes;
        for seat in 1..threads {
            let shared = Arc::clone(&crew.shared);
            let builder = thread::Builder::new().name(format!("cpu-moe-{seat}"));
            // A thread starts with its maker's affinity.
            let _there = crew.nodes.get(seat * crew.nodes.len() / threads).map(Node::enter);
            crew.workers.push(builder.spawn(move || shared.serve(seat, false)).map_err(Error::Thread)?);
        }
        Ok(crew)
    }

    pub(crate) fn borrowing(threads: usize, spawn: Spawn) -> Self {
        let mut crew = Self::seated(threads);
        crew.spawn = Some(spawn);
        crew
    }

    fn seated(threads: usize) -> Self {
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let shared = Arc::new(Shared { seats, job: AtomicPtr::default(), panicked: AtomicBool::new(false) });
        Self { shared, workers: Vec::new(), spawn: None, nodes: Vec::new() }
    }

    pub(crate) fn nodes(&self) -> usize {
        self.nodes.len().max(1)
    }

    /// Keeps the calling thread on its node until the result is dropped.
    pub(crate) fn settle(&self) -> Option<impl Drop + use<>> {
        self.nodes.first().map(Node::enter)
    }

    /// Calls `work(share, shares)` once for each of some number of shares. On several nodes, each thread gets the
    /// share with its own number, so that a node's threads together get the same part of the whole as in `run`.
    pub(crate) fn run_shares(&mut self, work: &(dyn Fn(usize, usize) + Sync)) {
        let (threads, helps, _there) = (self.shared.seats.len(), self.nodes.is_empty(), self.settle());
        let shares = if helps { 4 * threads } else { threads };
        self.start(shares, Job { threads, helps, work: &|_, share| work(share, shares) });
    }

    /// Calls `work(thread, task)` once for each task, on at most `threads` threads, and waits for all of them.
    ///
    /// Each thread has a run of consecutive tasks, so it reads weights in order. Then it helps with the others' runs.
    pub(crate) fn run(&mut self, threads: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        self.start(tasks, Job { threads: threads.min(self.shared.seats.len()).min(tasks), helps: true, work });
    }

    fn start(&mut self, tasks: usize, job: Job<'_>) {
        let (shared, threads) = (&*self.shared, job.threads);
        if threads <= 1 {
            return (0..tasks).for_each(|task| (job.work)(0, task));
        }
        for (index, seat) in shared.seats[..threads].iter().enumerate() {
            let run = share(index, threads, tasks);
            seat.next.store(run.start, Relaxed);
            seat.end.store(run.end, Relaxed);
        }
        let invited = &shared.seats[1..threads];
        // Before any invitation is out, since this is the user's code and may panic.
        if let Some(spawn) = &self.spawn {
            for index in (1..threads).filter(|&index| !shared.seats[index].visited.swap(true, Relaxed)) {
                let shared = Arc::clone(&self.shared);
                spawn(Box::new(move || shared.serve(index, true)));
            }
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        for (index, seat) in invited.iter().enumerate() {
            seat.state.store(INVITED, Release);
            if let Some(worker) = self.workers.get(index) {
                worker.thread().unpark();
            }
        }
        shared.work(0, &job);
        for seat in invited {
            if !job.helps || seat.state.compare_exchange(INVITED, IDLE, Acquire, Acquire).is_err() {
                let mut polls = 0;
                while seat.state.load(Acquire) != IDLE {
                    pause(&mut polls);
                }
            }
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a task of the expert layer panicked");
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for (seat, worker) in self.shared.seats[1..].iter().zip(self.workers.drain(..)) {
            seat.state.store(DISMISSED, Release);
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, index: usize, is_visit: bool) {
        let (state, linger) = (&self.seats[index].state, if is_visit { VISIT_LINGER } else { LINGER });
        let (mut polls, mut awake_since) = (0, Instant::now());
        loop {
            match state.load(Relaxed) {
                DISMISSED => return,
                INVITED if state.compare_exchange(INVITED, WORKING, Acquire, Relaxed).is_ok() => {
                    // SAFETY: the job was stored before the invitation, and `start` keeps it alive until this seat is
                    // idle again.
                    self.work(index, unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() });
                    state.store(IDLE, Release);
                }
                _ if polls < SPINS || awake_since.elapsed() < linger => {
                    pause(&mut polls);
                    continue;
                }
                _ if is_visit => return self.seats[index].visited.store(false, Relaxed),
                _ => thread::park(),
            }
            (polls, awake_since) = (0, Instant::now());
        }
    }

    /// Never unwinds: the caller must not leave `start` while a worker still reads its job.
    fn work(&self, index: usize, job: &Job<'_>) {
        let finished = catch_unwind(AssertUnwindSafe(|| {
            let seats = self.seats[index..job.threads].iter().chain(&self.seats[..index]);
            for seat in seats.take(if job.helps { job.threads } else { 1 }) {
                let end = seat.end.load(Relaxed);
                while seat.next.load(Relaxed) < end {
                    let task = seat.next.fetch_add(1, Relaxed);
                    if task < end {
                        (job.work)(index, task);
                    }
                }
            }
        }));
        if finished.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

fn pause(polls: &mut u32) {
    if *polls < SPINS {
        *polls += 1;
        std::hint::spin_loop();
    } else {
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_on_an_invited_thread() {
        let mut crew = Crew::new(24, Vec::new()).unwrap();
        for round in 0..300 {
            let (threads, tasks) = (1 + round % 29, round % 71);
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            crew.run(threads, tasks, &|thread, task| {
                assert!(thread < threads);
                runs[task].fetch_add(1, Relaxed);
            });
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_workers_wake_and_the_caller_works_beside_them() {
        let mut crew = Crew::new(3, Vec::new()).unwrap();
        thread::sleep(5 * LINGER);
        let (together, seen) = (std::sync::Barrier::new(3), AtomicU8::new(0));
        crew.run(3, 3, &|thread, _| {
            seen.fetch_or(1 << thread, Relaxed);
            together.wait();
        });
        assert_eq!(seen.into_inner(), 0b111);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_crew_lives_on() {
        let mut crew = Crew::new(3, Vec::new()).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| crew.run(3, 9, &|_, task| assert_ne!(task, 7)))).is_err());
        let total = AtomicUsize::new(0);
        crew.run(3, 9, &|_, task| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
