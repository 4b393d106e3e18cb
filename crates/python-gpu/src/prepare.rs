//! From Python's description of a layer to its loaded kernels.

use std::error::Error;
use std::path::PathBuf;

use serde::Deserialize;
use tiletune::Engine;
use tiletune::native::{self, Dtype, Norm, Quantiser, Runtime, Stream, lora_csgmv, mot, w8a8};

use crate::experts::{Experts, Repack, Shape};

pub const BLOCK: u32 = 128;
/// A width for the side of a LoRA layer that a kernel does not see.
const ANY_WIDTH: u32 = 64;
const ALIGNMENT: u64 = 256;

#[derive(Deserialize)]
pub struct Request {
    layer: Layer,
    pub fp16: bool,
    /// A save folder, whose tables go before the project's own.
    tables: Option<PathBuf>,
    cache_dir: PathBuf,
    /// Where the interpreter finds its packages, and so NVRTC.
    python_path: Vec<PathBuf>,
}

/// Python has made sure that the shapes of scales suit their weights.
#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Layer {
    Linear {
        n: u32,
        k: u32,
    },
    /// `n` counts both gate and up rows.
    Gated {
        n: u32,
        k: u32,
    },
    Norm {
        columns: u32,
    },
    Experts(Shape),
    Repack(Shape),
    Shrink {
        input: u32,
        slices: u32,
        rank: u32,
        slots: u32,
    },
    Expand {
        slices: Vec<u32>,
        rank: u32,
        slots: u32,
    },
    Mot {
        n: u32,
        k: u32,
        bias: bool,
        weights: MotWeights,
        scale_shape: Vec<i64>,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum MotWeights {
    Plain,
    Fp8,
    Int8,
}

/// A LoRA kernel's `shape` is that of its pool's weights.
pub enum Loaded {
    Linear { product: w8a8::Prepared, input: Input, n: u32 },
    Gated { product: w8a8::Gated, shape: [i64; 2] },
    Norm { kernel: Norm, columns: i64 },
    Experts(Box<Experts>),
    Repack(Repack),
    Shrink { product: lora_csgmv::Prepared, shape: [i64; 3] },
    Expand { product: lora_csgmv::Prepared, shape: [i64; 3], slices: i64 },
    Mot { product: mot::Prepared, input: Option<Input>, layer: mot::Mot, scale_shape: Vec<i64> },
}

/// What quantises a product's input of `columns` into a workspace, with `scales` for each row.
pub struct Input {
    quantiser: Quantiser,
    pub columns: u32,
    pub scales: u32,
}

impl Input {
    fn value_bytes(&self, tokens: u32) -> u64 {
        (u64::from(tokens) * u64::from(self.columns)).next_multiple_of(ALIGNMENT)
    }

    pub fn workspace_bytes(&self, tokens: u32) -> u64 {
        self.value_bytes(tokens) + 4 * u64::from(tokens) * u64::from(self.scales)
    }

    /// Gives the addresses of the values and of their column-major scales.
    ///
    /// # Safety
    /// As for [`Quantiser::launch`], with a workspace of [`workspace_bytes`](Self::workspace_bytes).
    pub unsafe fn quantise(
        &self,
        stream: Stream,
        tokens: u32,
        x: u64,
        workspace: u64,
    ) -> Result<[u64; 2], native::Error> {
        let scales = workspace + self.value_bytes(tokens);
        // SAFETY: the caller's promise.
        unsafe { self.quantiser.launch(stream, tokens, x, workspace, scales, [1, tokens]) }
            .map(|()| [workspace, scales])
    }
}

/// Also gives the other card whose table was taken, if one was.
pub fn load(request: Request) -> Result<(Loaded, Option<&'static str>), Box<dyn Error>> {
    let Request { layer, fp16, tables, cache_dir, python_path } = request;
    let runtime = Runtime::current(cache_dir)?.with_python_path(python_path);
    let tables = tables.into_iter().try_fold(tiletune::embedded(), tiletune::Catalog::with_folder)?;
    let dtype = if fp16 { Dtype::F16 } else { Dtype::Bf16 };
    let lora = |kernel, input, slices, rank, slots| {
        let mut layer = lora_csgmv::Lora::new(kernel, input, slices, rank);
        layer.dtype = dtype;
        lora_csgmv::Prepared::new(&runtime, layer, slots, &tables)
    };
    let linear = |n, k| {
        let mut shape = w8a8::W8a8::new(Engine::Native, n, k);
        shape.output = dtype;
        shape
    };
    let loaded = match layer {
        Layer::Linear { n, k } => {
            let product = w8a8::Prepared::new(&runtime, linear(n, k), &tables)?;
            let quantiser = product.quantiser(&runtime, dtype)?;
            Loaded::Linear { product, input: Input { quantiser, columns: k, scales: k.div_ceil(BLOCK) }, n }
        }
        Layer::Gated { n, k } => {
            Loaded::Gated { product: w8a8::Gated::new(&runtime, linear(n, k), &tables)?, shape: [n.into(), k.into()] }
        }
        Layer::Norm { columns } => {
            Loaded::Norm { kernel: Norm::new(&runtime, dtype, columns)?, columns: columns.into() }
        }
        Layer::Experts(shape) => Loaded::Experts(Box::new(Experts::load(&runtime, shape, dtype, &tables)?)),
        Layer::Repack(shape) => Loaded::Repack(Repack::load(&runtime, shape, dtype)?),
        Layer::Shrink { input, slices, rank, slots } => Loaded::Shrink {
            product: lora(lora_csgmv::LoraKernel::Shrink, input, vec![ANY_WIDTH; slices as usize], rank, slots)?,
            shape: [slots, slices * rank, input].map(i64::from),
        },
        Layer::Expand { slices, rank, slots } => Loaded::Expand {
            product: lora(lora_csgmv::LoraKernel::Expand, ANY_WIDTH, slices.clone(), rank, slots)?,
            shape: [slots, slices.iter().sum(), rank].map(i64::from),
            slices: slices.len() as i64,
        },
        Layer::Mot { n, k, bias, weights, scale_shape } => {
            let mut layer = mot::Mot::new(n, k);
            (layer.bias, layer.dtype) = (bias, dtype);
            layer.weights = match weights {
                MotWeights::Plain => mot::Weights::Plain,
                MotWeights::Fp8 => mot::Weights::Fp8,
                MotWeights::Int8 => mot::Weights::Int8,
            };
            let product = mot::Prepared::new(&runtime, layer.clone(), &tables)?;
            let quantiser = matches!(weights, MotWeights::Fp8).then(|| product.quantiser(&runtime)).transpose()?;
            let input = quantiser.map(|quantiser| Input { quantiser, columns: k, scales: 1 });
            Loaded::Mot { product, input, layer, scale_shape }
        }
    };
    Ok((loaded, runtime.lender()))
}
