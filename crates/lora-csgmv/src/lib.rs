//! Chunked LoRA: SGLang's kernels, and native ones on the same inputs.
//!
//! Tokens are grouped by adapter and cut into segments of at most one chunk. *Shrink* multiplies each token by its
//! adapter's A matrix; *expand* multiplies that by the B matrix, slice by slice, and adds it to the layer's output.
//! The keys of SGLang's tables are chunk sizes, and those of the native tables are tokens.

mod batch;
mod data;
#[cfg(feature = "family")]
mod family;
mod launch;
mod native;
#[cfg(feature = "cuda")]
mod prepared;

use serde::{Deserialize, Serialize};
use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Estimate, Gemm, GemmTile, Rejection, Space};
use tiletune_tunecfg::{Entry, FileName, Layout};

#[cfg(feature = "family")]
#[doc(hidden)]
pub use family::LoraFamily;
pub use native::{ExpandTile, NativeExpand, NativeShrink, Operands, Segments};
#[cfg(feature = "cuda")]
pub use prepared::Prepared;
pub use tiletune_tunecfg::LoraKernel;

/// The chunk sizes that SGLang can use.
const CHUNK_SIZES: [u32; 4] = [16, 32, 64, 128];
/// The tokens of the decode steps that stand for a server's.
const DECODE_STEPS: [u32; 4] = [1, 16, 64, 192];

/// One of the two kernels for one layer. As a [`Kernel`], it is SGLang's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// Shrink or expand.
    pub kernel: LoraKernel,
    /// The layer's input width. Only shrink depends on it.
    pub input: u32,
    /// The widths of the projections fused in the layer's output. Shrink depends only on their count.
    pub slices: Vec<u32>,
    /// The adapter pool's maximum rank.
    pub rank: u32,
    /// The 16-bit type of the model.
    pub dtype: Dtype,
    /// The tokens of the timed batch, at every chunk size. By default each gets [what it serves](Self::batches).
    pub total_tokens: Option<u32>,
    /// The server's `--max-lora-chunk-size` and its largest prefill in tokens, if they are known.
    pub server: Option<[u32; 2]>,
}

/// An entry of SGLang's config file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Config {
    /// Output columns of a tile.
    #[serde(rename = "BLOCK_N")]
    pub block_n: u32,
    /// The depth of a tile.
    #[serde(rename = "BLOCK_K")]
    pub block_k: u32,
    /// Warps in a block.
    pub num_warps: u32,
    /// Pipeline stages.
    pub num_stages: u32,
    /// Expand only: a limit on a thread's registers, or 0.
    #[serde(skip_serializing_if = "is_zero")]
    pub maxnreg: u32,
}

fn is_zero(limit: &u32) -> bool {
    *limit == 0
}

/// The engine's default for expand.
impl Default for Config {
    fn default() -> Self {
        Self { block_n: 64, block_k: 16, num_warps: 4, num_stages: 3, maxnreg: 0 }
    }
}

impl Config {
    fn tile(&self, chunk_size: u32) -> GemmTile {
        GemmTile::new(chunk_size, self.block_n, self.block_k, 1, self.num_warps, self.num_stages)
    }
}

impl Lora {
    /// A bfloat16 layer from `input` columns to these slices.
    pub fn new(kernel: LoraKernel, input: u32, slices: Vec<u32>, rank: u32) -> Self {
        Self { kernel, input, slices, rank, dtype: Dtype::Bf16, total_tokens: None, server: None }
    }

    /// The batches, in tokens, whose summed time is tuned at a chunk size.
    ///
    /// A server uses chunks of 16 below 64 tokens and of 32 below 256, and also for every larger batch if that is its
    /// cap, as 16 is by default. So those are tuned on decode and prefill together.
    pub fn batches(&self, chunk_size: u32) -> Vec<u32> {
        match (self.total_tokens, self.server, chunk_size) {
            (Some(tokens), ..) => vec![tokens],
            (None, Some([cap, prefill]), _) => {
                let chunk_of = |tokens| cap.min(if tokens < 64 { 16 } else { 32 });
                let decode = DECODE_STEPS.into_iter().filter(|&tokens| chunk_of(tokens) == chunk_size);
                let batches: Vec<_> = decode.chain((chunk_size >= cap.min(128)).then_some(prefill)).collect();
                if batches.is_empty() { vec![prefill] } else { batches }
            }
            (None, None, ..=16) => vec![48, 2048],
            (None, None, ..=32) => vec![192, 2048],
            (None, None, _) => vec![30720],
        }
    }

    fn plan_batches(&self, target: &Target, chunk_size: u32, config: &Config, batches: Vec<u32>) -> Plan {
        let one = |tokens| launch::plan(self, target, self.batch(tokens, chunk_size), config);
        batches.into_iter().map(one).fold(Plan::default(), Plan::then)
    }

    /// The width of the layer's output.
    pub fn output(&self) -> u32 {
        self.slices.iter().sum()
    }

    /// Where each slice starts, and where the last ends.
    fn offsets(&self) -> Vec<u32> {
        (0..=self.slices.len()).map(|count| self.slices[..count].iter().sum()).collect()
    }

    /// The K of file names: the width on the model's side.
    fn wide(&self) -> u32 {
        if self.kernel == LoraKernel::Shrink { self.input } else { self.output() }
    }

    fn batch(&self, tokens: u32, chunk_size: u32) -> batch::Batch {
        batch::Batch { tokens, chunk_size, rank: self.rank }
    }

    /// The least that the timed batch needs. A token with no adapter needs nothing, and a lower rank needs less.
    fn least_work(&self, tokens: u32) -> Work {
        let (batch, wide, slices) =
            (self.batch(tokens, CHUNK_SIZES[0]), f64::from(self.wide()), self.slices.len() as f64);
        // Expand has one slice's weights for each column, and both reads and writes its wide side.
        let (depth, passes) = if self.kernel == LoraKernel::Shrink { (slices, 1.0) } else { (1.0, 2.0) };
        let mut work = Work::default();
        for (rows, rank) in batch.counts().into_iter().zip(batch.ranks()).filter(|&(rows, rank)| rows > 0 && rank > 0) {
            let (rows, rank) = (f64::from(rows), f64::from(rank));
            work.bytes += 2.0 * (rows * (passes * wide + slices * rank) + wide * depth * rank);
            work.operations += 2.0 * rows * wide * depth * rank;
        }
        work
    }

    /// The width of what passes from shrink to expand.
    fn narrow(&self) -> u32 {
        self.slices.len() as u32 * self.rank
    }

    /// N and K of the kernel's product.
    fn product(&self) -> (u32, u32) {
        match self.kernel {
            LoraKernel::Shrink => (self.narrow(), self.input),
            LoraKernel::Expand => (self.output(), self.rank),
        }
    }

    fn gemm(&self, tokens: u32) -> Gemm {
        let (n, k) = self.product();
        Gemm::new(tokens, n, k, 16, 16).segments(batch::ADAPTERS).accumulates(self.kernel == LoraKernel::Expand)
    }

    fn default_config(&self) -> Config {
        match self.kernel {
            LoraKernel::Shrink => Config { block_n: 16, block_k: 256, ..Config::default() },
            LoraKernel::Expand => Config::default(),
        }
    }
}

impl Kernel for Lora {
    type Config = Config;

    fn source(&self) -> Source {
        launch::source(self.kernel)
    }

    fn space(&self, target: &Target) -> Space<Config> {
        // Tiles up to the first that covers the whole axis.
        let sizes = |least: u32, most: u32, extent: u32| {
            let last = extent.checked_next_power_of_two().unwrap_or(most).clamp(least, most);
            (least.ilog2()..=last.ilog2()).map(|power| 1_u32 << power)
        };
        let (n, k) = self.product();
        let shrinks = self.kernel == LoraKernel::Shrink;
        let mut space = Space::new(self.default_config())
            .axis("BLOCK_N", sizes(16, if shrinks { 256 } else { 512 }, n), |config| &mut config.block_n)
            .axis("BLOCK_K", if shrinks { sizes(32, 512, k) } else { sizes(16, 64, k) }, |config| &mut config.block_k)
            .axis("num_warps", [2, 4, 8], |config| &mut config.num_warps)
            .axis("num_stages", if shrinks { 2..=6 } else { 1..=3 }, |config| &mut config.num_stages);
        if !shrinks {
            space = space.axis("maxnreg", [0, 96, 128, 168], |config| &mut config.maxnreg);
        }
        let (layer, gpu, model, model_gpu) = (self.clone(), target.gpu.clone(), self.clone(), target.gpu.clone());
        space
            .require(move |config, chunk_size| match chunk_size.is_power_of_two() && chunk_size >= 16 {
                true => layer.gemm(chunk_size).fits(&config.tile(chunk_size), &gpu),
                false => Err(Rejection::new("a chunk size is a power of two, 16 or more")),
            })
            .estimate(move |config, chunk_size| {
                let one = |tokens| model.gemm(tokens).estimate(&config.tile(chunk_size), &model_gpu);
                model.batches(chunk_size).into_iter().map(one).reduce(|a, b| a + b).unwrap_or(Estimate::new(0.0))
            })
    }

    fn plan(&self, target: &Target, chunk_size: u32, config: &Config) -> Plan {
        self.plan_batches(target, chunk_size, config, self.batches(chunk_size))
    }

    fn stages(&self, target: &Target, chunk_size: u32, config: &Config) -> Vec<(&'static str, Plan)> {
        let (decode, prefill): (Vec<_>, Vec<_>) =
            self.batches(chunk_size).into_iter().partition(|&tokens| tokens < batch::LEAST_PREFILL);
        if decode.is_empty() || prefill.is_empty() {
            return Vec::new();
        }
        let stage = |(name, batches)| (name, self.plan_batches(target, chunk_size, config, batches));
        [("decode", decode), ("prefill", prefill)].map(stage).into()
    }

    fn work(&self, chunk_size: u32) -> Work {
        self.batches(chunk_size).into_iter().fold(Work::default(), |work, tokens| work + self.least_work(tokens))
    }
}

impl Layout for Lora {
    fn file_name(&self) -> FileName {
        FileName::Lora { kernel: self.kernel, k: self.wide(), rank: self.rank, slices: self.slices.len() as u32 }
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        CHUNK_SIZES.into()
    }

    fn default_entry(&self, _: u32) -> Entry {
        Entry::from_typed(&self.default_config()).expect("a config is a JSON object")
    }
}
