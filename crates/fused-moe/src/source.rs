//! The engines' kernels, and what their source says of a release.

use tiletune_launch::{Source, Target};
use tiletune_tunecfg::Engine;

use crate::Weights;

pub const MAIN: &str = "fused_moe_kernel";
pub const GROUPED: &str = "fused_moe_kernel_gptq_awq";

pub fn source(engine: Engine, weights: Weights) -> Source {
    let file = if engine == Engine::Sglang {
        "fused_moe_triton_kernels.py,fused_moe.py"
    } else {
        "fused_moe.py,triton_moe.py"
    };
    Source::triton(file, if matches!(weights, Weights::Grouped { .. }) { &[GROUPED] } else { &[MAIN] })
}

/// Whether this release reads `USE_TMA` in the `_down` file, or in the main one. Others pass it on to the kernel, which
/// raises.
pub fn reads_tma(target: &Target, down: bool) -> bool {
    target.takes_key("USE_TMA", down).unwrap_or(down)
}

/// Whether this release of vLLM may give a server's small int4 batches to a CUDA kernel. By the time that its Triton
/// kernel took `USE_TD`, servers no longer did.
pub fn may_serve_int4_by_cuda(target: &Target) -> bool {
    !target.takes(GROUPED, "USE_TD")
}
