//! The flags that describe a job. Each original script's flags are here, as it spells them.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tiletune::{CpuPath, CpuQuant, Engine, Error, Family, GpuPath, Job, Precision, Shard};

use crate::typed::{self, Several, seconds};

#[derive(Args)]
pub struct Flags {
    /// mot, lora-csgmv, vllm-lora, w8a8-block, fused-moe or cpu-moe [default: all that the model and machine call for]
    family: Option<Family>,
    #[command(flatten)]
    model: Model,
    /// Tokens; for mot, images; for lora-csgmv, chunk sizes [default: the standard ones]
    #[arg(long, visible_aliases = ["qlen", "chunk-sizes"], alias = "batch-sizes", num_args = 1.., value_name = "M", value_parser = typed::sizes)]
    batch_size: Vec<Several<u32>>,
    /// vllm, sglang, vllm-omni or native [default: the one installed engine that has the family]
    #[arg(long)]
    engine: Option<Engine>,
    /// Where config files and journals go
    #[arg(long, visible_alias = "save-path", default_value = "tuned", value_name = "DIR")]
    save_dir: PathBuf,
    /// Draws the data, the routing and the search's choices
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Do only part I of N, counted from 0
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    layers: Layers,
    #[command(flatten)]
    cpu: Cpu,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    compiling: Compiling,
    #[command(flatten)]
    _idle: Idle,
}

#[derive(Args)]
pub struct Model {
    /// A hub id, a folder, a config file, or a preset such as Mixtral-8x7B, DeepSeek-V3, BAGEL-7B-MoT or Qwen3-30B-A3B
    #[arg(long)]
    model: Option<String>,
    /// The number of ranks; also spelt -tp [default: 1]
    #[arg(long, alias = "tp", alias = "tensor-parallel-size", value_name = "N")]
    tp_size: Option<u32>,
    /// Groups of ranks that experts are dealt out to. Equal to --tp-size, each rank has whole experts
    #[arg(long, aliases = ["ep", "expert-parallel-size"], default_value_t = 1, value_name = "N")]
    ep_size: u32,
    /// Give each rank whole experts, as vLLM's flag does
    #[arg(long)]
    enable_expert_parallel: bool,
    /// Data-parallel replicas. vLLM splits the experts over all their ranks
    #[arg(long, aliases = ["dp", "data-parallel-size"], default_value_t = 1, value_name = "N")]
    dp_size: u32,
    /// SGLang before 1.0: split attention over --tp-size / --dp-size ranks only
    #[arg(long)]
    enable_dp_attention: bool,
    /// SGLang: split attention over --tp-size / N ranks only
    #[arg(long, alias = "attention-data-parallel-size", conflicts_with = "enable_dp_attention", value_name = "N")]
    attn_dp_size: Option<u32>,
    /// SGLang: groups of ranks that each hold all the experts
    #[arg(long, alias = "moe-data-parallel-size", default_value_t = 1, value_name = "N")]
    moe_dp_size: u32,
    /// SGLang: 1 leaves the dense MLPs of a model with experts whole on every rank
    #[arg(long, value_name = "N")]
    moe_dense_tp_size: Option<u32>,
    /// SGLang: keep the shared expert apart from the routed ones
    #[arg(long)]
    disable_shared_experts_fusion: bool,
    /// The server's --quantization, such as fp8 or fp8_per_block
    #[arg(long, value_name = "METHOD")]
    quantization: Option<String>,
    /// A server's log: tune exactly the files that it says are missing
    #[arg(long, value_name = "FILE", conflicts_with = "shape")]
    log: Option<PathBuf>,
    /// auto, bf16, fp16 (float16), w16a16, fp8_w8a8 (float8), int8_w8a8, int8_w8a16 or int4_w4a16
    #[arg(long, default_value = "auto")]
    dtype: Precision,
    /// Weight shapes for w8a8-block or mot, in place of a model's
    #[arg(long, num_args = 1.., value_name = "NxK", value_parser = typed::shapes)]
    shape: Vec<Several<[u32; 2]>>,
}

#[derive(Args)]
pub struct Layers {
    #[command(flatten)]
    sizes: Sizes,
    #[command(flatten)]
    families: GpuFamilies,
}

#[derive(Args)]
#[command(next_help_heading = "Sizes, in place of the model's")]
struct Sizes {
    /// The width of the residual stream
    #[arg(long, visible_alias = "hidden_size", value_name = "N")]
    hidden_size: Option<u32>,
    /// The width of a dense MLP; under fused-moe and cpu-moe, of an expert
    #[arg(long, visible_alias = "intermediate_size", value_name = "N")]
    intermediate_size: Option<u32>,
    /// The width of an expert
    #[arg(long, value_name = "N")]
    moe_intermediate_size: Option<u32>,
    /// Routed experts in a layer
    #[arg(long, visible_alias = "expert_num", value_name = "N")]
    num_experts: Option<u32>,
    /// Routed experts that a token takes
    #[arg(long, visible_alias = "num_experts_per_tok", value_name = "N")]
    top_k: Option<u32>,
    /// Query heads
    #[arg(long, value_name = "N")]
    num_heads: Option<u32>,
    /// Key and value heads
    #[arg(long, value_name = "N")]
    num_kv_heads: Option<u32>,
    /// The size of a head
    #[arg(long, value_name = "N")]
    head_dim: Option<u32>,
    /// Decoder layers
    #[arg(long, value_name = "N")]
    num_layers: Option<u32>,
    /// Any other field of the model's config
    #[arg(long, value_name = "FIELD=VALUE")]
    set: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "GPU families")]
struct GpuFamilies {
    /// Output channels in a scale block [default: the model's, or 128]
    #[arg(long, value_name = "N")]
    block_n: Option<u32>,
    /// Input columns in a scale block [default: the model's, or 128]
    #[arg(long, value_name = "K")]
    block_k: Option<u32>,
    /// fused-moe: one scale for each channel and token
    #[arg(long, conflicts_with_all = ["block_n", "block_k", "group_size"])]
    per_channel_quant: bool,
    /// fused-moe: integer weights that share a scale [default for int4: the model's, or 128]
    #[arg(long, value_name = "K", conflicts_with_all = ["block_n", "block_k"])]
    group_size: Option<u32>,
    /// w8a8-block: bfloat16, float16 (half) or float32 [default: the model's, or bfloat16]
    #[arg(long, value_name = "DTYPE")]
    out_dtype: Option<Precision>,
    /// w8a8-block: the fixed list of DeepSeek-V3 shapes in the engines' own tuner
    #[arg(long)]
    deepseek_shapes: bool,
    /// Keep native kernels to wgmma, mma or mma-fp8 [default: the best that the GPU has]
    #[arg(long, value_name = "PATH")]
    gpu_path: Option<GpuPath>,
    /// mot: the VAE tokens of one image
    #[arg(long, env = "VAE_CHUNK_SIZE", default_value_t = 1024, value_name = "TOKENS")]
    vae_chunk_size: u32,
    /// lora-csgmv, vllm-lora: the server's maximum LoRA rank
    #[arg(long)]
    rank: Option<u32>,
    /// vllm-lora: the most adapters in one batch [default: the server's, or 1]
    #[arg(long, value_name = "N")]
    max_loras: Option<u32>,
    /// lora-csgmv with --hidden-size: the width of Q, K and V together [default: 4 times hidden]
    #[arg(long, value_name = "N")]
    qkv_output_dim: Option<u32>,
    /// lora-csgmv: tokens in the timed batch [default: batches like those that each chunk size serves]
    #[arg(long, value_name = "TOKENS")]
    total_tokens: Option<u32>,
}

#[derive(Args)]
#[command(next_help_heading = "cpu-moe (`bench` times the tiling flags' setting, and `tune` starts from it)")]
#[command(rename_all = "snake_case")]
struct Cpu {
    /// int8, int4, int4-g64, int4-g128 or int4-row [default: int8]
    #[arg(long)]
    quant: Option<CpuQuant>,
    /// Do both int8 and int4
    #[arg(long, alias = "set-all")]
    set_all: bool,
    /// The most threads [default: all that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Keep to one instruction set: amx, avx512-vnni, avx-vnni, avx2, neon-i8mm, neon-dot or portable
    #[arg(long)]
    path: Option<CpuPath>,
    /// The most tokens that scratch memory is sized for
    #[arg(long, alias = "max-len", value_name = "TOKENS")]
    max_len: Option<usize>,
    /// Copies of the layer that calls take turns on [default: enough to exceed the last cache]
    #[arg(long, alias = "layer-num", value_name = "N")]
    layer_num: Option<usize>,
    /// Untimed calls before a final reading
    #[arg(long, alias = "warm-up-iter", value_name = "N")]
    warm_up_iter: Option<usize>,
    /// Timed calls in a final reading
    #[arg(long, alias = "test-iter", value_name = "N")]
    test_iter: Option<usize>,
    /// Gate and up columns in a decode task
    #[arg(long, value_name = "N")]
    n_block_up_gate: Option<u32>,
    /// Output columns in a decode task
    #[arg(long, value_name = "N")]
    n_block_down: Option<u32>,
    /// Columns whose sums are held at once
    #[arg(long, value_name = "N")]
    n_block: Option<u32>,
    /// Tokens of one expert in one multiply
    #[arg(long, value_name = "N")]
    m_block: Option<u32>,
    /// The depth of one pass over the held sums
    #[arg(long, value_name = "N")]
    k_block: Option<u32>,
    /// Gate and up columns in a prefill task
    #[arg(long, value_name = "N")]
    n_block_up_gate_prefi: Option<u32>,
    /// Output columns in a prefill task
    #[arg(long, value_name = "N")]
    n_block_down_prefi: Option<u32>,
}

#[derive(Args)]
#[command(next_help_heading = "Engine and machine")]
pub struct Machine {
    /// An unpacked wheel or a source tree, in place of the installed engine
    #[arg(long, value_name = "DIR")]
    engine_path: Option<PathBuf>,
    /// The interpreter that has Triton and the engine [default: that of tiletune's own environment, or python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// The GPU's name in file names. With it, only `tune` and `bench` need a GPU
    #[arg(long, value_name = "NAME")]
    device_name: Option<String>,
    /// The version in SGLang's folder names [default: that of the Triton that compiles]
    #[arg(long, value_name = "X.Y.Z")]
    triton_version: Option<String>,
    /// Where binaries are kept [default: ~/.cache/tiletune]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

#[derive(Args)]
struct Compiling {
    /// Use only what `compile` left in the cache with this version of Triton
    #[arg(long, value_name = "X.Y.Z")]
    cached_triton: Option<String>,
    /// Compiles that run at once [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<usize>,
    /// How long one candidate may keep the GPU at one batch size
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
    trial_timeout: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Accepted from the original scripts, with no effect")]
struct Idle {
    /// The command chooses: `tune` searches and `bench` times
    #[arg(long)]
    tune: bool,
    /// No model code is ever run; only its config is read
    #[arg(long)]
    trust_remote_code: bool,
    /// The inputs of w8a8-block are always FP8
    #[arg(long, value_parser = ["fp8"])]
    input_type: Option<String>,
    /// Compilers are replaced as they go, so there is no cache to clear
    #[arg(long, env = "VLLM_MOT_TUNE_CACHE_CLEAR_INTERVAL", value_name = "N")]
    cache_clear_interval: Option<String>,
}

impl Flags {
    pub fn job(self) -> Result<Job, Error> {
        let mut job = self.machine.job();
        (job.family, job.engine, job.batch_sizes) = (self.family, self.engine, typed::all(self.batch_size));
        (job.save_dir, job.seed, job.shard) = (self.save_dir, self.seed, self.shard);
        self.model.apply(self.layers, &mut job)?;
        self.cpu.apply(&mut job);
        let Compiling { cached_triton, jobs, trial_timeout } = self.compiling;
        (job.cached_triton, job.compile_jobs, job.search.trial_timeout) = (cached_triton, jobs, trial_timeout);
        Ok(job)
    }
}

impl Model {
    pub fn apply(self, layers: Layers, job: &mut Job) -> Result<(), Error> {
        (job.model, job.dtype, job.shapes) = (self.model, self.dtype, typed::all(self.shape));
        (job.tp_size, job.ep_size) = (self.tp_size, self.ep_size);
        (job.expert_parallel, job.dp_size) = (self.enable_expert_parallel, self.attn_dp_size.unwrap_or(self.dp_size));
        job.dp_attention = self.enable_dp_attention || self.attn_dp_size.is_some();
        (job.moe_dp_size, job.moe_dense_tp_size) = (self.moe_dp_size, self.moe_dense_tp_size);
        (job.shared_experts_fusion, job.quantization) = (!self.disable_shared_experts_fusion, self.quantization);
        self.log.map_or(Ok(()), |log| job.read_log(log))?;
        layers.families.apply(job);
        layers.sizes.apply(job)
    }
}

impl Sizes {
    fn apply(self, job: &mut Job) -> Result<(), Error> {
        let sizes = &mut job.overrides;
        (sizes.hidden_size, sizes.intermediate_size) = (self.hidden_size, self.intermediate_size);
        (sizes.moe_intermediate_size, sizes.num_experts, sizes.top_k) =
            (self.moe_intermediate_size, self.num_experts, self.top_k);
        (sizes.num_heads, sizes.num_kv_heads, sizes.head_dim) = (self.num_heads, self.num_kv_heads, self.head_dim);
        sizes.num_layers = self.num_layers;
        for assignment in &self.set {
            sizes.set(assignment)?;
        }
        Ok(())
    }
}

impl GpuFamilies {
    fn apply(self, job: &mut Job) {
        job.block_shape =
            self.block_n.or(self.block_k).map(|_| [self.block_n, self.block_k].map(|size| size.unwrap_or(128)));
        (job.per_channel, job.group_size) = (self.per_channel_quant, self.group_size);
        (job.out_dtype, job.script_shapes) = (self.out_dtype.unwrap_or_default(), self.deepseek_shapes);
        (job.vae_tokens, job.gpu_path) = (self.vae_chunk_size, self.gpu_path);
        (job.lora.rank, job.lora.qkv_output_dim, job.lora.total_tokens) =
            (self.rank, self.qkv_output_dim, self.total_tokens);
        job.lora.max_loras = self.max_loras;
    }
}

impl Cpu {
    fn apply(self, job: &mut Job) {
        let cpu = &mut job.cpu;
        (cpu.quant, cpu.both_quants, cpu.threads, cpu.path) = (self.quant, self.set_all, self.threads, self.path);
        (cpu.max_len, cpu.layer_num, cpu.warm_up_iter, cpu.test_iter) =
            (self.max_len, self.layer_num, self.warm_up_iter, self.test_iter);
        let tiling = [
            ("n_block_up_gate", self.n_block_up_gate),
            ("n_block_down", self.n_block_down),
            ("n_block", self.n_block),
            ("m_block", self.m_block),
            ("k_block", self.k_block),
            ("n_block_up_gate_prefi", self.n_block_up_gate_prefi),
            ("n_block_down_prefi", self.n_block_down_prefi),
        ];
        cpu.tiling = tiling.into_iter().filter_map(|(name, size)| Some((name, size?))).collect();
    }
}

impl Machine {
    pub fn job(self) -> Job {
        let mut job = Job::default();
        (job.engine_path, job.device_name, job.triton_version) =
            (self.engine_path, self.device_name, self.triton_version);
        (job.python, job.cache_dir) = (self.python.unwrap_or(job.python), self.cache_dir.unwrap_or(job.cache_dir));
        job
    }
}
