//! The threads and scratch memory that a model's layers share.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::crew::{Crew, MAX_THREADS};
use crate::error::{Error, check_size};
use crate::memory::lock;
use crate::scratch::Scratch;

/// Worker threads and scratch memory. Make one and give it to every layer; clones share it.
///
/// The calling thread is one of the threads. Calls that share a pool take turns.
#[derive(Clone)]
pub struct Pool {
    threads: usize,
    parts: Arc<Mutex<(Crew, Scratch)>>,
}

impl Pool {
    /// A pool of 1 to 1024 threads, counting the caller. The others stay awake for 2 ms after a call and then sleep.
    /// None is pinned: they run wherever the thread that made the pool may.
    pub fn new(threads: usize) -> Result<Self, Error> {
        Self::of(threads, || Crew::new(threads, Vec::new()))
    }

    /// As [`new`](Self::new), with the threads spread evenly over the NUMA nodes that this process may use, and kept
    /// there. Each node holds and multiplies its own share of every expert's columns. On one node, it is `new`.
    pub fn across_nodes(threads: usize) -> Result<Self, Error> {
        Self::of(threads, || Crew::new(threads, crate::nodes::find(threads)))
    }

    /// A pool with no threads of its own, which hands up to `threads - 1` jobs to `spawn` during a call.
    ///
    /// A call does not wait for a job that has not started, so it may come from one of the other pool's own threads.
    ///
    /// ```
    /// let pool = tiletune_cpu_moe::Pool::borrowing(rayon::current_num_threads(), rayon::spawn)?;
    /// # Ok::<_, tiletune_cpu_moe::Error>(())
    /// ```
    pub fn borrowing(threads: usize, spawn: impl Fn(Box<dyn FnOnce() + Send>) + Send + 'static) -> Result<Self, Error> {
        Self::of(threads, || Ok(Crew::borrowing(threads, Box::new(spawn))))
    }

    pub(crate) fn of(threads: usize, crew: impl FnOnce() -> Result<Crew, Error>) -> Result<Self, Error> {
        check_size("threads", threads, 1, MAX_THREADS)?;
        Ok(Self { threads, parts: Arc::new(Mutex::new((crew()?, Scratch::new(threads)))) })
    }

    /// The threads that this process can run at once, given its affinity and its cgroup's CPU quota.
    pub fn available_threads() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
    }

    /// The number of threads, counting the caller.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, (Crew, Scratch)> {
        lock(&self.parts)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads).finish_non_exhaustive()
    }
}
