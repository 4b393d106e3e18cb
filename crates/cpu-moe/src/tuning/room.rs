//! Whether a task's bench can be built here.

use super::{Bench, Task, data, host, space};
use crate::Path;
use crate::error::{Error, check_size};
use crate::scratch::Extent;

/// The most calls in a reading, or copies of the layer.
const MAX_REPEATS: usize = 1 << 20;

impl Task {
    /// The memory that [`bench`](Self::bench) needs for calls of up to `max_tokens`.
    pub fn memory_bytes(&self, max_tokens: u32) -> u64 {
        let extent = Extent::new(self.shape, self.formats(), self.max_len.min(max_tokens as usize).max(1));
        let scratch = extent.bytes(&space::largest(self, max_tokens)) as u64;
        let weights = self.layer_bytes().saturating_mul(self.layers() as u64);
        weights.saturating_add(scratch + data::bytes(self.shape, max_tokens))
    }

    /// Says why [`bench`](Self::bench) would refuse: a field out of range, a path that this machine lacks, or more
    /// memory than the machine or the process's cgroup has left.
    pub fn check(&self, max_tokens: u32) -> Result<(), Error> {
        let most = u32::MAX as usize;
        check_size("qlen", max_tokens as usize, 1, most)?;
        check_size("threads", self.threads, 1, crate::crew::MAX_THREADS)?;
        check_size("max_len", self.max_len, 1, most)?;
        check_size("layer_num", self.layer_num.unwrap_or(1), 1, MAX_REPEATS)?;
        check_size("warm_up_iter", self.warm_up_iter.unwrap_or(1).max(1), 1, MAX_REPEATS)?;
        check_size("test_iter", self.test_iter.unwrap_or(1), 1, MAX_REPEATS)?;
        self.path.map_or(Ok(()), Path::check)?;
        let needed_bytes = self.memory_bytes(max_tokens);
        match host::available_memory() {
            Some(available_bytes) if available_bytes < needed_bytes => {
                Err(Error::TooLarge { needed_bytes, available_bytes })
            }
            _ => Ok(()),
        }
    }

    /// Builds layers with random weights, to measure calls of up to `max_tokens` on. One serves all token counts.
    pub fn bench(&self, max_tokens: u32) -> Result<Bench, Error> {
        self.check(max_tokens)?;
        Bench::new(self, max_tokens)
    }
}
