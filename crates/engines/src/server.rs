//! A server, as its own command describes it.

use std::env;
use std::path::PathBuf;

use serde_json::{Map, Value};
use tiletune_tunecfg::Engine;

use crate::Error;
use crate::command::Command;
use crate::flags::Flags;

/// The flags that bear on which kernel a layer gets. The rest of the layout is in the layer's own shape.
const KERNEL_FLAGS: [&str; 14] = [
    "revision",
    "dtype",
    "quantization",
    "trust-remote-code",
    "config-format",
    "hf-overrides",
    "json-model-override-args",
    "enable-expert-parallel",
    "kernel-config",
    "moe-backend",
    "linear-backend",
    "moe-runner-backend",
    "fp8-gemm-backend",
    "max-num-batched-tokens",
];
/// The variables that do, by a part of their names.
const KERNEL_VARIABLES: [&str; 7] =
    ["DEEP_GEMM", "DEEPGEMM", "USE_FLASHINFER_MOE", "GEMM_FLASHINFER", "MARLIN", "BATCH_INVARIANT", "DISABLED_KERNELS"];

/// A server's command, read.
#[derive(Clone, Debug)]
pub struct Server {
    pub(crate) command: Command,
    pub(crate) flags: Flags,
    model: String,
}

/// How a server spreads its model over the GPUs, in its own terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub tp_size: u32,
    pub dp_size: u32,
    pub ep_size: u32,
    /// Whole experts on every rank.
    pub expert_parallel: bool,
    pub dp_attention: bool,
    pub moe_dp_size: u32,
    pub moe_dense_tp_size: Option<u32>,
    pub shared_experts_fusion: bool,
}

impl Server {
    /// Reads a launch line, given as its words or as one string.
    pub fn parse(words: &[String]) -> Result<Self, Error> {
        let command = Command::parse(words)?;
        let flags = Flags::read(command.engine, &command.arguments)?;
        let leading = command.arguments.first().filter(|word| !word.starts_with('-')).cloned();
        let model = match (leading.or_else(|| flags.text("model").or(flags.text("model-path"))), &flags.loose[..]) {
            (Some(model), _) => model,
            (None, [only]) => only.clone(),
            (None, _) => {
                return Err(Error("the server's command names no model; put it straight after `serve`".into()));
            }
        };
        Ok(Self { command, flags, model })
    }

    pub fn engine(&self) -> Engine {
        self.command.engine
    }

    /// A hub id or a folder.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The value of a flag that is read, by its long name without the dashes.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.flags.text(name)
    }

    /// The fields of the model's config that the command replaces.
    pub fn overrides(&self) -> Map<String, Value> {
        let given = self.flags.get("hf-overrides").or(self.flags.get("json-model-override-args"));
        given.and_then(Value::as_object).cloned().unwrap_or_default()
    }

    pub fn layout(&self) -> Result<Layout, Error> {
        let flags = &self.flags;
        let size = |name| Ok::<_, Error>(flags.size(name)?.unwrap_or(1));
        let attention_groups = size("attn-dp-size")?;
        // Prefill context parallelism splits vLLM's experts as data parallelism does.
        let replicas = size("data-parallel-size")?.saturating_mul(size("prefill-context-parallel-size")?);
        Ok(Layout {
            tp_size: size("tensor-parallel-size")?.max(size("tp-size")?),
            dp_size: if attention_groups > 1 { attention_groups } else { replicas.max(size("dp-size")?) },
            ep_size: size("ep-size")?,
            expert_parallel: flags.is_on("enable-expert-parallel")
                || flags.is_on("enable-ep-moe")
                || self.has_all_to_all(),
            dp_attention: attention_groups > 1 || flags.is_on("enable-dp-attention"),
            moe_dp_size: size("moe-dp-size")?,
            moe_dense_tp_size: flags.size("moe-dense-tp-size")?,
            shared_experts_fusion: !flags.is_on("disable-shared-experts-fusion"),
        })
    }

    /// Whether SGLang sends tokens to their experts' ranks, for which it deals whole experts out.
    pub(crate) fn has_all_to_all(&self) -> bool {
        self.flag("moe-a2a-backend").is_some_and(|backend| backend != "none")
    }

    /// Whether the experts' kernel is bound up with traffic between ranks, so that one GPU cannot show it.
    pub fn experts_span_ranks(&self) -> bool {
        let vllm = self.engine() == Engine::Vllm && self.layout().is_ok_and(|layout| layout.dp_size > 1);
        vllm || self.has_all_to_all()
    }

    /// Whether a second model drafts its tokens. A flag that changes a kernel would act on that model too.
    pub fn has_draft_model(&self) -> bool {
        ["speculative-config.model", "spec-model", "speculative-draft-model-path"]
            .iter()
            .any(|flag| self.flag(flag).is_some())
    }

    /// The assignments ahead of the program.
    pub fn variables(&self) -> &[(String, String)] {
        &self.command.variables
    }

    /// A variable as the server would have it.
    pub fn variable(&self, name: &str) -> Option<String> {
        let own = self.variables().iter().rfind(|(own, _)| own == name).map(|(_, value)| value.clone());
        own.or_else(|| env::var(name).ok())
    }

    /// The program and its arguments, and then `flags`. The engines take a flag's last
    /// value, and the command line over their file.
    pub fn words(&self, flags: &[String]) -> Vec<String> {
        [&self.command.head[..], &self.command.arguments, flags].concat()
    }

    /// The interpreter that the server would run in, if the command tells.
    pub fn python(&self) -> Option<PathBuf> {
        self.command.python()
    }

    /// The flags that bear on the choice of kernels, for the engine's own parser.
    pub fn kernel_flags(&self) -> Vec<String> {
        let lora = (self.engine() == Engine::Vllm).then_some("enable-lora");
        self.flags.words(&KERNEL_FLAGS.into_iter().chain(lora).collect::<Vec<_>>())
    }

    /// The variables that bear on it, as assignments in order of their names.
    pub fn kernel_variables(&self) -> Vec<String> {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let mut names: Vec<_> = inherited.chain(self.variables().iter().map(|(name, _)| name.clone())).collect();
        let compiles = |name: &str| ["WARMUP", "COMPILE", "CACHE"].iter().any(|part| name.contains(part));
        names.retain(|name| KERNEL_VARIABLES.iter().any(|part| name.contains(part)) && !compiles(name));
        names.sort();
        names.dedup();
        names.iter().filter_map(|name| Some(format!("{name}={}", self.variable(name)?))).collect()
    }

    /// The key that its HTTP interface asks for.
    pub fn api_key(&self) -> Option<String> {
        self.flag("api-key").or_else(|| self.variable("VLLM_API_KEY").filter(|_| self.engine() != Engine::Sglang))
    }
}
