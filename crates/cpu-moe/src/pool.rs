//! The threads and scratch memory that a model's layers share.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::crew::Crew;
use crate::error::{Error, check_size};
use crate::scratch::Scratch;

pub(crate) const MAX_THREADS: usize = 1024;

/// Worker threads and scratch memory. Make one and give it to every layer; clones share it.
///
/// The calling thread is one of the threads. The others stay awake for 2 ms after a call and then sleep. None is
/// pinned: they run wherever the thread that made the pool may. Calls that share a pool take turns.
#[derive(Clone)]
pub struct Pool {
    threads: usize,
    parts: Arc<Mutex<(Crew, Scratch)>>,
}

impl Pool {
    /// A pool of 1 to 1024 threads, counting the caller.
    pub fn new(threads: usize) -> Result<Self, Error> {
        check_size("threads", threads, 1, MAX_THREADS)?;
        Ok(Self { threads, parts: Arc::new(Mutex::new((Crew::new(threads)?, Scratch::new(threads)))) })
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

/// Scratch memory carries nothing from one call to the next, so a panic cannot have spoilt it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
