//! What a caller asks for.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use tiletune_gpu_bench::Worker;
use tiletune_shapes::{MAX_SIZE, Overrides};
use tiletune_space::NativePath as GpuPath;
use tiletune_tunecfg::{Engine, Entry};

use crate::{CpuPath, CpuQuant, Error, Family, Log, Precision, Server};

/// The most tokens in a batch.
pub const MOST_TOKENS: u32 = 1 << 20;
/// The most elements in a launch's output. No GPU holds them, and the blocks of a larger grid might not be countable.
pub const MOST_OUTPUTS: u64 = 1 << 36;
/// The most batch sizes, or shapes, in one job.
const MOST_LISTED: usize = 1024;
/// The most calls in a reading of the CPU layer, or copies of it.
const MOST_REPEATS: u32 = 1 << 20;
/// The most data-parallel groups.
const MOST_RANKS: u32 = 1 << 16;

/// What to tune, where, and how hard. Start from [`Job::default`] and set fields; most are named as their flags.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// By default, every family that the model and the machine call for.
    pub family: Option<Family>,
    /// By default, the one installed engine that has the family.
    pub engine: Option<Engine>,
    /// A preset, a config file, a folder or, with the `hub` feature, a hub id.
    pub model: Option<String>,
    /// Sizes that replace the model's, or describe one.
    pub overrides: Overrides,
    /// The number of ranks. By default 1, or with no model that of the family's usual one.
    pub tp_size: Option<u32>,
    /// The groups of ranks that experts are dealt out to.
    pub ep_size: u32,
    /// vLLM: the data-parallel replicas, which split the experts among them. SGLang: whole replicas, unless
    /// `dp_attention` is set.
    pub dp_size: u32,
    /// Deals whole experts out to all the ranks, whatever their number.
    pub expert_parallel: bool,
    /// SGLang: attention is split over `tp_size / dp_size` ranks only.
    pub dp_attention: bool,
    /// SGLang: the groups of ranks that each hold all the experts.
    pub moe_dp_size: u32,
    /// SGLang: the ranks that a dense MLP is split over. By default, all of them.
    pub moe_dense_tp_size: Option<u32>,
    /// SGLang: whether a shared expert may join the routed ones.
    pub shared_experts_fusion: bool,
    /// The server's `--quantization`.
    pub quantization: Option<String>,
    /// The number types.
    pub dtype: Precision,
    /// Scales by blocks of `[n, k]`.
    pub block_shape: Option<[u32; 2]>,
    /// Scales by groups along K, for integer weights.
    pub group_size: Option<u32>,
    /// Scales by channel and token.
    pub per_channel: bool,
    /// In tokens; for MoT in images, and for LoRA the chunk sizes. By default, the family's standard ones.
    pub batch_sizes: Vec<u32>,
    /// `[N, K]` shapes for W8A8 or MoT, in place of a model's.
    pub shapes: Vec<[u32; 2]>,
    /// W8A8: adds the list of DeepSeek-V3 shapes that the engines' own tuner has.
    pub script_shapes: bool,
    /// W8A8: the output's type. By default, the model's 16-bit type.
    pub out_dtype: Precision,
    /// Keeps native GPU kernels to one set of instructions. By default, the best that the GPU has.
    pub gpu_path: Option<GpuPath>,
    /// MoT: the VAE tokens of one image.
    pub vae_tokens: u32,
    /// The LoRA family's options.
    pub lora: LoraOptions,
    /// The CPU family's options.
    pub cpu: CpuOptions,
    /// How hard to search.
    pub search: Search,
    /// Does only a part of the tasks.
    pub shard: Option<Shard>,
    /// Draws the data, the routing and the search's choices.
    pub seed: u64,
    /// Where config files and journals go.
    pub save_dir: PathBuf,
    /// Replaces entries that were measured for another model or dtype with the same file name.
    pub force: bool,
    /// `bench`: a config file or a landscape, whose choices are timed too.
    pub against: Option<PathBuf>,
    /// The GPU's name for file names. With it, `plan` and `compile` need no GPU.
    pub device_name: Option<String>,
    /// The version in the names of SGLang's folders. By default, that of the Triton that compiles.
    pub triton_version: Option<String>,
    /// An unpacked wheel or a source tree, in place of the installed engine.
    pub engine_path: Option<PathBuf>,
    /// The interpreter that has Triton. By default, that of the environment that holds this executable, else `python3`.
    pub python: PathBuf,
    /// Where binaries are kept.
    pub cache_dir: PathBuf,
    /// Uses only the binaries that `compile` left in the cache with this version of Triton.
    pub cached_triton: Option<String>,
    /// Compiles that run at once. By default, one for each core.
    pub compile_jobs: Option<usize>,
    /// Where GPU work runs. By default, in `tiletune-worker` beside this executable, or at `$TILETUNE_WORKER`.
    pub worker: Worker,
    /// A server's log. The files that it misses are tuned in place of a model's. See [`read_log`](Self::read_log).
    pub log: Option<PathBuf>,
    #[doc(hidden)]
    pub logged: Option<Arc<Log>>,
    #[doc(hidden)]
    pub server: Option<Server>,
}

/// Options of `lora-csgmv` and `vllm-lora`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoraOptions {
    /// The adapter pool's maximum rank. Without it, LoRA is not tuned.
    pub rank: Option<u32>,
    /// With no model: the width of the fused Q, K and V.
    pub qkv_output_dim: Option<u32>,
    /// The tokens of the timed batch. By default, each chunk size gets batches like those that it serves.
    pub total_tokens: Option<u32>,
    /// vLLM's `--max-loras`. By default the server's, or 1.
    pub max_loras: Option<u32>,
}

/// Options of `cpu-moe`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CpuOptions {
    /// How weights are stored. By default int8, or int4 if the dtype says so.
    pub quant: Option<CpuQuant>,
    /// Does int8 and int4 both.
    pub both_quants: bool,
    /// The most threads. By default, all that the process may use.
    pub threads: Option<usize>,
    /// Keeps to one instruction set.
    pub path: Option<CpuPath>,
    /// The most tokens that the layer's scratch memory is sized for.
    pub max_len: Option<usize>,
    /// Copies of the layer that calls take turns on. By default, enough to exceed the last cache.
    pub layer_num: Option<usize>,
    /// Untimed calls before a final reading.
    pub warm_up_iter: Option<usize>,
    /// Timed calls in a final reading.
    pub test_iter: Option<usize>,
    /// Fields of the config. `bench` times that setting, and `tune` starts from it.
    pub tiling: Entry,
}

/// How hard to search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Search {
    /// The most configs to try for each shape. By default, what suits the family.
    pub budget: Option<usize>,
    /// Shared among the tasks. When a task's share is spent it tries no more configs, but still holds its final.
    pub time_limit: Option<Duration>,
    /// Tries every config at every batch size.
    pub exhaustive: bool,
    /// A folder to record each task's landscape in. It makes the search exhaustive.
    pub record: Option<PathBuf>,
    /// Measures everything again, whatever the journal holds.
    pub fresh: bool,
    /// How long one candidate may keep the GPU at one batch size.
    pub trial_timeout: Duration,
}

impl Default for Search {
    fn default() -> Self {
        let trial_timeout = Duration::from_secs(30);
        Self { budget: None, time_limit: None, exhaustive: false, record: None, fresh: false, trial_timeout }
    }
}

/// One of several parts of a job, written `I/N`. Parts are cut by shape, never by batch size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// Part `index`, counted from 0, of `count`.
    pub fn new(index: u32, count: u32) -> Result<Self, Error> {
        match index < count {
            true => Ok(Self { index, count }),
            false => {
                Err(Error::usage(format!("there is no shard {index}/{count}; I counts from 0 and is less than N")))
            }
        }
    }

    #[doc(hidden)]
    pub fn holds(self, unit: usize) -> bool {
        unit % self.count as usize == self.index as usize
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let (index, count) = numbers.ok_or_else(|| Error::usage(format!("{text:?} is not a shard, such as 0/4")))?;
        Self::new(index, count)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// The interpreter of the Python environment that this executable is installed in, whether or not it is active.
fn own_python() -> Option<PathBuf> {
    let python = env::current_exe().ok()?.with_file_name("python3");
    let prefix = python.parent()?.parent()?;
    (python.exists() && ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists())).then_some(python)
}

impl Default for Job {
    fn default() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let beside = || env::current_exe().unwrap_or_default().with_file_name("tiletune-worker");
        Self {
            family: None,
            engine: None,
            model: None,
            overrides: Overrides::default(),
            tp_size: None,
            ep_size: 1,
            dp_size: 1,
            expert_parallel: false,
            dp_attention: false,
            moe_dp_size: 1,
            moe_dense_tp_size: None,
            shared_experts_fusion: true,
            quantization: None,
            dtype: Precision::Auto,
            block_shape: None,
            group_size: None,
            per_channel: false,
            batch_sizes: Vec::new(),
            shapes: Vec::new(),
            script_shapes: false,
            out_dtype: Precision::Auto,
            gpu_path: None,
            vae_tokens: 1024,
            lora: LoraOptions::default(),
            cpu: CpuOptions::default(),
            search: Search::default(),
            shard: None,
            seed: 0,
            save_dir: "tuned".into(),
            force: false,
            against: None,
            device_name: None,
            triton_version: None,
            engine_path: None,
            python: own_python().unwrap_or("python3".into()),
            cache_dir: caches.unwrap_or_else(env::temp_dir).join("tiletune"),
            cached_triton: None,
            compile_jobs: None,
            worker: Worker::executable(variable("TILETUNE_WORKER").unwrap_or_else(beside)),
            log: None,
            logged: None,
            server: None,
        }
    }
}

impl Job {
    /// Sets [`log`](Self::log), and takes from that log the engine and the version of Triton, unless they are set. A
    /// plan then needs neither a GPU nor its name.
    pub fn read_log(&mut self, path: impl Into<PathBuf>) -> Result<(), Error> {
        let log = Log::read(&path.into())?;
        self.engine = self.engine.or(log.missed.engine);
        self.triton_version = self.triton_version.take().or(log.missed.triton_version.clone());
        (self.log, self.logged) = (Some(log.path.clone()), Some(log.into()));
        Ok(())
    }

    /// What its log says, if it has one. A pipe can be read only once.
    #[doc(hidden)]
    pub fn parsed_log(&self) -> Result<Option<Arc<Log>>, Error> {
        let known = |path: &Path| self.logged.clone().filter(|log| log.path == path);
        self.log.as_deref().map(|path| known(path).map_or_else(|| Log::read(path).map(Arc::new), Ok)).transpose()
    }

    /// The same job, with a change.
    #[doc(hidden)]
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut job = self.clone();
        change(&mut job);
        job
    }

    /// Whether shapes stand in for a model's layers.
    #[doc(hidden)]
    pub fn has_shapes(&self) -> bool {
        !self.shapes.is_empty() || self.script_shapes
    }

    /// The largest batch size, as given or else of the standard ones.
    #[doc(hidden)]
    pub fn most_tokens(&self) -> u32 {
        self.batch_sizes.iter().copied().max().unwrap_or(4096)
    }

    /// Refuses sizes that no model or kernel has.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), Error> {
        let check = |flag: &str, sizes: &[u32], most: u32| match sizes.iter().find(|size| !(1..=most).contains(size)) {
            Some(size) => Err(Error::usage(format!("{flag} has {size}, but takes sizes from 1 to {most}"))),
            None if sizes.len() > MOST_LISTED => Err(Error::usage(format!("{flag} has over {MOST_LISTED} sizes"))),
            None => Ok(()),
        };
        check("--batch-size", &self.batch_sizes, MOST_TOKENS)?;
        check("--dp-size", &[self.dp_size], MOST_RANKS)?;
        check("--moe-dp-size", &[self.moe_dp_size], MOST_RANKS)?;
        check("--shape", self.shapes.as_flattened(), MAX_SIZE)?;
        check("--block-n or --block-k", self.block_shape.as_slice().as_flattened(), 4096)?;
        check("--group-size", self.group_size.as_slice(), MAX_SIZE)?;
        check("VAE_CHUNK_SIZE", &[self.vae_tokens], MOST_TOKENS)?;
        check("--rank", self.lora.rank.as_slice(), 4096)?;
        check("--max-loras", self.lora.max_loras.as_slice(), 4096)?;
        check("--qkv-output-dim", self.lora.qkv_output_dim.as_slice(), MAX_SIZE)?;
        check("--total-tokens", self.lora.total_tokens.as_slice(), MOST_TOKENS)?;
        let count = |count: Option<usize>| count.map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        check("--budget", count(self.search.budget).as_slice(), 1 << 20)?;
        check("--layer_num", count(self.cpu.layer_num).as_slice(), MOST_REPEATS)?;
        check("--test_iter", count(self.cpu.test_iter).as_slice(), MOST_REPEATS)?;
        check("--warm_up_iter", count(self.cpu.warm_up_iter.filter(|&calls| calls > 0)).as_slice(), MOST_REPEATS)?;
        check("--threads", count(self.cpu.threads).as_slice(), 1024)?;
        check("--jobs", count(self.compile_jobs).as_slice(), 1024)
    }
}
