//! Which kernel each release runs for a layer when it is left alone, as read from its source.
//!
//! The toolchain and the model have a say too, so the engine's own answer (see [`rival`](crate::rival)) goes first.

use serde::{Deserialize, Serialize};
use tiletune_tunecfg::{Dtype, Engine, FileName};

use crate::{Release, Server};

const VLLM_TRITON_LINEAR: &str = "TritonFp8BlockScaledMMKernel";

/// The kernel that a server runs for a layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// As the engine logs it.
    pub name: String,
    /// Whether it is the Triton kernel that tuned files are for.
    pub reads_file: bool,
}

/// A layer: the name of its file, and what that leaves out.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub file: &'a FileName,
    pub fp16: bool,
    pub expert_parallel: bool,
    /// Whether integer weights have a scale for each group, as GPTQ's and AWQ's do.
    pub grouped: bool,
}

/// A release on a GPU, and the server's command if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    pub release: &'a Release,
    pub compute_capability: (u32, u32),
    pub server: Option<&'a Server>,
}

impl Setting<'_> {
    /// The kernel by the table. `None` for tiletune's own files.
    pub fn default_kernel(&self, layer: Layer) -> Option<Kernel> {
        let name = match (layer.file, self.release.engine) {
            (FileName::W8a8 { .. }, Engine::Sglang) => self.sglang_linear(layer),
            (FileName::W8a8 { .. }, _) => self.vllm_linear(layer),
            (FileName::FusedMoe { .. }, Engine::Sglang) => self.sglang_experts(layer),
            (FileName::FusedMoe { .. }, _) => self.vllm_experts(layer),
            (FileName::Lora { .. }, _) => self.chosen(&["lora-backend"]).unwrap_or("csgmv".into()),
            (FileName::VllmLora { .. }, _) => "triton".into(),
            (FileName::Mot { .. }, _) => "mot_unified_gemm_kernel".into(),
            _ => return None,
        };
        let readers: &[&str] = match layer.file {
            FileName::Lora { .. } => &["csgmv"],
            _ => &[VLLM_TRITON_LINEAR, "TRITON", "triton", "mot_unified_gemm_kernel"],
        };
        Some(Kernel { reads_file: readers.contains(&name.as_str()), name })
    }

    /// The setting that makes the server ignore this file, whichever kernel it runs.
    pub fn ignores(&self, file: &FileName) -> Option<&'static str> {
        match (file, self.release.engine) {
            (FileName::W8a8 { .. } | FileName::FusedMoe { .. } | FileName::VllmLora { .. }, Engine::Vllm) => {
                (self.switch("VLLM_BATCH_INVARIANT") == Some(true)).then_some("VLLM_BATCH_INVARIANT")
            }
            (FileName::FusedMoe { .. }, Engine::Sglang) => {
                self.server?.flags.is_on("enable-deterministic-inference").then_some("--enable-deterministic-inference")
            }
            _ => None,
        }
    }

    /// The flag that would make the server read this layer's file, unless it is known to stop it or to do nothing.
    pub fn selector(&self, layer: Layer) -> Option<&'static str> {
        let has_fp8_cores = self.compute_capability >= (8, 9);
        let (vllm, usable) = (self.release.engine == Engine::Vllm, self.ignores(layer.file).is_none());
        let flag = match *layer.file {
            FileName::W8a8 { .. } if has_fp8_cores && vllm => "--linear-backend triton",
            FileName::W8a8 { .. } if has_fp8_cores => "--fp8-gemm-backend triton",
            FileName::FusedMoe { .. } if layer.grouped || self.server.is_some_and(Server::experts_span_ranks) => {
                return None;
            }
            FileName::FusedMoe { dtype: Dtype::Fp8W8a8, .. } if !has_fp8_cores => return None,
            FileName::FusedMoe { .. } if vllm => "--moe-backend triton",
            FileName::FusedMoe { .. } => "--moe-runner-backend triton",
            _ => return None,
        };
        usable.then_some(flag)
    }

    /// The back end that the command itself names.
    fn chosen(&self, flags: &[&str]) -> Option<String> {
        flags.iter().find_map(|flag| self.server?.flag(flag).filter(|backend| backend != "auto"))
    }

    fn switch(&self, variable: &str) -> Option<bool> {
        Some(!["0", "false", ""].contains(&self.server?.variable(variable)?.to_lowercase().as_str()))
    }

    fn suits_deep_gemm(layer: Layer) -> bool {
        matches!(*layer.file, FileName::W8a8 { n, k, block_shape: [128, 128] } if n % 64 == 0 && k % 128 == 0)
            && !layer.fp16
    }

    fn vllm_linear(&self, layer: Layer) -> String {
        let square = matches!(layer.file, FileName::W8a8 { block_shape: [128, 128], .. });
        let deep = Self::suits_deep_gemm(layer) && self.switch("VLLM_USE_DEEP_GEMM") != Some(false);
        let chosen = self.chosen(&["linear-backend", "kernel-config.linear_backend"]);
        match (chosen.as_deref(), self.compute_capability) {
            (Some("triton"), _) => VLLM_TRITON_LINEAR,
            (None, (9, _)) if deep => "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
            (Some("deep_gemm"), _) => "DeepGemmFp8BlockScaledMMKernel",
            (None, (10.., _)) if deep => "DeepGemmFp8BlockScaledMMKernel",
            (Some("cutlass"), _) => "CutlassFp8BlockScaledMMKernel",
            (None, (9.., _)) if square => "CutlassFp8BlockScaledMMKernel",
            (None, capability) if capability >= (8, 9) && !self.release.since([0, 29, 0]) => VLLM_TRITON_LINEAR,
            (None | Some("marlin"), _) => "MarlinFP8ScaledMMLinearKernel",
            (Some(other), _) => other,
        }
        .into()
    }

    fn vllm_experts(&self, layer: Layer) -> String {
        let &FileName::FusedMoe { dtype, block_shape, per_channel, .. } = layer.file else { return String::new() };
        if let Some(chosen) = self.chosen(&["moe-backend", "kernel-config.moe_backend"]) {
            return chosen.to_uppercase();
        }
        let lora = self.server.is_some_and(|server| server.flags.is_on("enable-lora"));
        let replicas = self.server.is_some_and(Server::experts_span_ranks);
        let quantization = self.server.and_then(|server| server.flag("quantization"));
        let (fp8, plain, blocks) = (dtype == Dtype::Fp8W8a8, dtype == Dtype::W16a16, block_shape == Some([128, 128]));
        match self.compute_capability {
            (9, _) if layer.grouped && self.release.since([0, 32, 0]) => "HUMMING",
            _ if layer.grouped && quantization.as_deref() != Some("moe_wna16") => "MARLIN",
            capability if fp8 && capability < (8, 9) => "MARLIN",
            _ if lora => "TRITON",
            (9, _) if plain && self.release.since([0, 35, 0]) => "FlashInfer CuTeDSL",
            (10, _) if plain => "FlashInfer TRTLLM",
            (12, _) if plain && !replicas => "FlashInfer CUTLASS",
            (9.., _) if fp8 && blocks && self.switch("VLLM_USE_DEEP_GEMM") == Some(true) => "DEEPGEMM",
            (9, _) if fp8 && blocks && layer.expert_parallel => "FLASHINFER_CUTLASS",
            (9 | 10, _) if fp8 && per_channel => "VLLM_CUTLASS",
            (10, _) if fp8 => "FLASHINFER_TRTLLM",
            (9 | 12, _) if fp8 && !per_channel && block_shape.is_none() => "FLASHINFER_CUTLASS",
            (12, _) if fp8 && blocks => "DEEPGEMM",
            _ => "TRITON",
        }
        .into()
    }

    fn sglang_linear(&self, layer: Layer) -> String {
        let deep = self.switch("SGLANG_ENABLE_JIT_DEEPGEMM") != Some(false);
        let small_blocks = matches!(layer.file, FileName::W8a8 { block_shape: [32, 32], .. });
        let suits = Self::suits_deep_gemm(layer) || small_blocks && self.release.since([1, 0, 0]);
        match (self.chosen(&["fp8-gemm-backend"]).as_deref(), self.compute_capability) {
            (Some("deep_gemm"), _) | (None, (9 | 10, _)) if deep && suits => "deep_gemm",
            (None, capability) if capability < (8, 9) => "marlin",
            (None, (10, _)) if !deep => "flashinfer_trtllm",
            (None, (12, _)) => "cutlass",
            (None | Some("deep_gemm"), _) => "triton",
            (Some(other), _) => other,
        }
        .into()
    }

    fn sglang_experts(&self, layer: Layer) -> String {
        let quantization = self.server.and_then(|server| server.flag("quantization"));
        let named = self.chosen(&["moe-runner-backend"]);
        match (named.as_deref(), self.compute_capability) {
            _ if layer.grouped && quantization.as_deref() != Some("moe_wna16") => "marlin",
            (Some(named), _) => named,
            _ if self.server.is_some_and(Server::has_all_to_all) => "deep_gemm",
            (None, (10, _)) if !layer.grouped => "flashinfer_trtllm",
            _ => "triton",
        }
        .into()
    }
}
