//! One layer to tune, and what follows from it without measuring.

use tiletune_tunecfg::{Entry, FileName, Layout, STANDARD_BATCH_SIZES};

use super::host;
use crate::weights::Formats;
use crate::{Config, Options, Path, Pool, Quant, Shape};

/// Timed weights are at least this many times the last cache, so that a call finds few of its experts there.
const CACHE_MULTIPLE: u64 = 8;
/// Keeps the set-up of a toy layer short. Any real layer needs far fewer copies.
const MAX_AUTO_LAYERS: u64 = 256;

/// A layer to tune or time. Start from [`Task::new`] and set fields.
///
/// As a [`Layout`], it names a native file by shape, thread limit and quantisation. The file's device is
/// [`processor_name`](crate::processor_name), and [`Layer::load_tuned`](crate::Layer::load_tuned) finds it again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// The layer's sizes.
    pub shape: Shape,
    /// The form of its weights.
    pub quant: Quant,
    /// The size of the pool. The search may find that fewer threads are faster.
    pub threads: usize,
    /// Keeps the search and the default to one path.
    pub path: Option<Path>,
    /// As [`Options::max_len`].
    pub max_len: usize,
    /// Copies of the layer that calls take turns on. By default, enough to fill the last cache eight times.
    pub layer_num: Option<usize>,
    /// Untimed calls of each config before a final reading. By default, one.
    pub warm_up_iter: Option<usize>,
    /// Timed calls of each config in a final reading. By default, what fits in about half a second, and at least three.
    pub test_iter: Option<usize>,
    /// Decides the weights, the inputs and the routing.
    pub seed: u64,
}

/// What a time amounts to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// Tokens through the layer in a second.
    pub tokens_per_s: f64,
    /// Gigabytes of packed weights in a second, counting each expert that a call is expected to use once.
    pub gb_per_s: f64,
    /// Billions of operations in a second, counting a multiply and an add as two.
    pub gop_per_s: f64,
}

impl Task {
    /// Tells builds of the layer apart, by their source and compiler.
    pub const BUILD: &str = env!("BUILD_DIGEST");

    /// A task on all the threads that this process may use, and on any path.
    pub fn new(shape: Shape, quant: Quant) -> Self {
        Self {
            shape,
            quant,
            threads: Pool::available_threads(),
            path: None,
            max_len: Options::default().max_len,
            layer_num: None,
            warm_up_iter: None,
            test_iter: None,
            seed: 0,
        }
    }

    /// What a layer uses at every token count when it has no table.
    pub fn default_config(&self) -> Config {
        Config::new(self.shape, self.path.unwrap_or_else(Path::best), self.threads.min(Pool::available_threads()))
    }

    /// The rates of a uniformly routed call of `tokens` that takes `time_us`.
    pub fn rates(&self, tokens: u32, time_us: f64) -> Rates {
        let Shape { experts, hidden, intermediate, top_k } = self.shape;
        let tokens = f64::from(tokens);
        let share_used = 1.0 - (1.0 - top_k as f64 / experts as f64).powf(tokens);
        Rates {
            tokens_per_s: tokens * 1e6 / time_us,
            gb_per_s: self.layer_bytes() as f64 * share_used / 1e3 / time_us,
            gop_per_s: 6.0 * (hidden * intermediate * top_k) as f64 * tokens / 1e3 / time_us,
        }
    }

    pub(super) fn layers(&self) -> usize {
        let enough = || (CACHE_MULTIPLE * host::last_cache_bytes()).div_ceil(self.layer_bytes()).min(MAX_AUTO_LAYERS);
        self.layer_num.unwrap_or_else(|| enough() as usize)
    }

    pub(super) fn formats(&self) -> Formats {
        Formats::new(self.shape, [self.quant.into(); 2], true, false)
    }

    pub(super) fn layer_bytes(&self) -> u64 {
        self.shape.experts as u64 * self.formats().expert_bytes() as u64
    }
}

impl Layout for Task {
    fn file_name(&self) -> FileName {
        crate::file::file_name(self.shape, self.quant, self.threads)
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.to_vec()
    }

    fn default_entry(&self, _batch_size: u32) -> Entry {
        Entry::from_typed(&self.default_config()).expect("a config is a struct of numbers and names")
    }
}
