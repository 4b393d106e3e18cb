//! Threads that stay alive between stages and share out each stage's tasks.
//!
//! A one-token call lasts a few hundred microseconds and has two stages, so threads cannot be started, or even woken,
//! for each. General pools also allocate for a job or leave the caller idle. Here the caller invites the workers and
//! starts on the tasks itself. When none are left it withdraws the invitations that were not taken up, so a worker
//! that is asleep or has no core delays nobody.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::Error;

/// Polls before a waiting thread starts to offer its core to others: some microseconds.
const SPINS: u32 = 256;
/// How long an idle worker stays awake. It outlasts the attention step between two layers of one token.
const LINGER: Duration = Duration::from_millis(2);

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
}

struct Job<'a> {
    threads: usize,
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
}

impl Crew {
    /// Starts `threads - 1` workers. They inherit the caller's affinity.
    pub(crate) fn new(threads: usize) -> Result<Self, Error> {
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let shared = Arc::new(Shared { seats, job: AtomicPtr::default(), panicked: AtomicBool::new(false) });
        let mut crew = Self { shared, workers: Vec::new() };
        for seat in 1..threads {
            let shared = Arc::clone(&crew.shared);
            let builder = thread::Builder::new().name(format!("cpu-moe-{seat}"));
            crew.workers.push(builder.spawn(move || shared.serve(seat)).map_err(Error::Thread)?);
        }
        Ok(crew)
    }

    /// Calls `work(thread, task)` once for each task, on at most `threads` threads, and waits for all of them.
    ///
    /// Each thread has a run of consecutive tasks, so it reads weights in order. Then it helps with the others' runs.
    pub(crate) fn run(&mut self, threads: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let shared = &*self.shared;
        let threads = threads.min(shared.seats.len()).min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(|task| work(0, task));
        }
        for (index, seat) in shared.seats[..threads].iter().enumerate() {
            seat.next.store(tasks * index / threads, Relaxed);
            seat.end.store(tasks * (index + 1) / threads, Relaxed);
        }
        let job = Job { threads, work };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        let invited = &shared.seats[1..threads];
        for (seat, worker) in invited.iter().zip(&self.workers) {
            seat.state.store(INVITED, Release);
            worker.thread().unpark();
        }
        shared.work(0, &job);
        for seat in invited {
            if seat.state.compare_exchange(INVITED, IDLE, Acquire, Acquire).is_err() {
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
    fn serve(&self, index: usize) {
        let state = &self.seats[index].state;
        let (mut polls, mut awake_since) = (0, Instant::now());
        loop {
            match state.load(Relaxed) {
                DISMISSED => return,
                INVITED if state.compare_exchange(INVITED, WORKING, Acquire, Relaxed).is_ok() => {
                    // SAFETY: the job was stored before the invitation, and `run` keeps it alive until this seat is
                    // idle again.
                    self.work(index, unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() });
                    state.store(IDLE, Release);
                }
                _ if polls < SPINS || awake_since.elapsed() < LINGER => {
                    pause(&mut polls);
                    continue;
                }
                _ => thread::park(),
            }
            (polls, awake_since) = (0, Instant::now());
        }
    }

    /// Never unwinds: the caller must not leave `run` while a worker still reads its job.
    fn work(&self, index: usize, job: &Job<'_>) {
        let finished = catch_unwind(AssertUnwindSafe(|| {
            for seat in self.seats[index..job.threads].iter().chain(&self.seats[..index]) {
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
        let mut crew = Crew::new(24).unwrap();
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
        let mut crew = Crew::new(3).unwrap();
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
        let mut crew = Crew::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| crew.run(3, 9, &|_, task| assert_ne!(task, 7)))).is_err());
        let total = AtomicUsize::new(0);
        crew.run(3, 9, &|_, task| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
