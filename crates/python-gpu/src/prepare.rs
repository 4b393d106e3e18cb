//! From Python's description of a layer to its loaded kernels.

use std::path::PathBuf;

use serde::Deserialize;
use tiletune::Engine;
use tiletune::native::{Dtype, Quantiser, Runtime, fused_moe, lora_csgmv, mot, w8a8};

use crate::Outcome;

#[derive(Deserialize)]
struct Request {
    layer: Layer,
    fp16: bool,
    /// A save folder, whose tables go before the project's own.
    tables: Option<PathBuf>,
    cache_dir: PathBuf,
    /// Where the interpreter finds its packages, and so NVRTC.
    python_path: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Layer {
    Linear { n: u32, k: u32 },
    Experts { experts: u32, all_experts: u32, top_k: u32, hidden: u32, width: u32, scaling: Option<Scaling> },
    Shrink { input: u32, slices: usize, rank: u32, slots: u32 },
    Expand { slices: Vec<u32>, rank: u32, slots: u32 },
    Mot { n: u32, k: u32, bias: bool, weights: MotWeights },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Scaling {
    Tensor,
    Channel,
    Block,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum MotWeights {
    Plain,
    Fp8,
    Int8,
}

/// What quantises a product's input of `columns` into a workspace, with `scales` for each row.
pub struct Input {
    pub quantiser: Quantiser,
    pub columns: u32,
    pub scales: u32,
}

pub enum Kernel {
    Linear(w8a8::Prepared, Input),
    Experts(Box<fused_moe::Prepared>),
    Lora(lora_csgmv::Prepared),
    Mot(mot::Prepared, Option<Input>),
}

const BLOCK: u32 = 128;
/// A width for the side of a LoRA layer that a kernel does not see.
const ANY_WIDTH: u32 = 64;

pub fn kernel(request: &str) -> Outcome<Kernel> {
    let Request { layer, fp16, tables, cache_dir, python_path } = serde_json::from_str(request)?;
    let runtime = Runtime::current(cache_dir)?.with_python_path(python_path);
    let tables = tables.into_iter().try_fold(tiletune::embedded().clone(), tiletune::Catalog::with_folder)?;
    let dtype = if fp16 { Dtype::F16 } else { Dtype::Bf16 };
    let lora = |kernel, input, slices, rank, slots| {
        let mut layer = lora_csgmv::Lora::new(kernel, input, slices, rank);
        layer.dtype = dtype;
        lora_csgmv::Prepared::new(&runtime, layer, slots, &tables).map(Kernel::Lora)
    };
    Ok(match layer {
        Layer::Linear { n, k } => {
            let mut shape = w8a8::W8a8::new(Engine::Native, n, k);
            shape.output = dtype;
            let product = w8a8::Prepared::new(&runtime, shape, &tables)?;
            let quantiser = product.quantiser(&runtime, dtype)?;
            Kernel::Linear(product, Input { quantiser, columns: k, scales: k.div_ceil(BLOCK) })
        }
        Layer::Experts { experts, all_experts, top_k, hidden, width, scaling } => {
            let mut layer = fused_moe::Layer::new(experts, top_k, hidden, width);
            (layer.global_experts, layer.dtype) = (all_experts, dtype);
            layer.weights = scaling.map_or(fused_moe::Weights::Plain, |scaling| {
                fused_moe::Weights::Fp8(match scaling {
                    Scaling::Tensor => fused_moe::Scaling::Tensor,
                    Scaling::Channel => fused_moe::Scaling::Channel,
                    Scaling::Block => fused_moe::Scaling::Block([BLOCK; 2]),
                })
            });
            Kernel::Experts(Box::new(fused_moe::Prepared::new(&runtime, layer, &tables)?))
        }
        Layer::Shrink { input, slices, rank, slots } => {
            lora(lora_csgmv::LoraKernel::Shrink, input, vec![ANY_WIDTH; slices], rank, slots)?
        }
        Layer::Expand { slices, rank, slots } => lora(lora_csgmv::LoraKernel::Expand, ANY_WIDTH, slices, rank, slots)?,
        Layer::Mot { n, k, bias, weights } => {
            let mut shape = mot::Mot::new(n, k);
            (shape.bias, shape.dtype) = (bias, dtype);
            shape.weights = match weights {
                MotWeights::Plain => mot::Weights::Plain,
                MotWeights::Fp8 => mot::Weights::Fp8,
                MotWeights::Int8 => mot::Weights::Int8,
            };
            let product = mot::Prepared::new(&runtime, shape, &tables)?;
            let quantiser = matches!(weights, MotWeights::Fp8).then(|| product.quantiser(&runtime)).transpose()?;
            Kernel::Mot(product, quantiser.map(|quantiser| Input { quantiser, columns: k, scales: 1 }))
        }
    })
}
