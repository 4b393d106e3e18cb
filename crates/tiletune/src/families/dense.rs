//! The families of plain linear layers: W8A8 and MoT.

use serde_json::json;
use tiletune_gpu_bench::Dtype;
use tiletune_mot::{Mot, Weights};
use tiletune_shapes::{LayerKind, Linear, QuantFormat, Quantization};
use tiletune_w8a8_block::W8a8;

use super::{Draft, Scope};
use crate::job::{MOST_OUTPUTS, MOST_TOKENS};
use crate::run::{Backend, Engined};
use crate::{Engine, Error, Precision};

const W8A8_BUDGET: usize = 96;
const MOT_BUDGET: usize = 64;

/// `[N, K]`, and the model's layer if it is one.
type Shape = ([u32; 2], Option<Linear>);

fn given(scope: &Scope) -> Vec<Shape> {
    scope.job.shapes.iter().map(|&shape| (shape, None)).collect()
}

fn of_model(layers: Vec<Linear>) -> Vec<Shape> {
    layers.into_iter().map(|layer| ([layer.n, layer.k], Some(layer))).collect()
}

pub fn fp8_block(quantization: &Quantization) -> Option<[u32; 2]> {
    quantization.block_shape().filter(|_| quantization.format == QuantFormat::Fp8W8a8)
}

pub fn w8a8(scope: &mut Scope) -> Result<Vec<Draft>, Error> {
    let job = scope.job;
    if matches!(job.dtype, Precision::Int8W8a8 | Precision::Int8W8a16 | Precision::Int4W4a16) {
        return Err(Error::usage("w8a8-block is tuned for FP8 inputs only"));
    }
    let own_block = scope.model.map(|model| model.quantization()).transpose()?.flatten().as_ref().and_then(fp8_block);
    let mut shapes = given(scope);
    if job.script_shapes {
        shapes.extend(script_shapes(scope.parallel.tp())?.map(|shape| (shape, None)));
    }
    if let Some(model) = scope.model.filter(|_| shapes.is_empty()) {
        let mut layers = model.linear_layers(scope.parallel)?;
        match own_block {
            Some(_) => layers.retain(|layer| layer.quantization.is_some()),
            None => scope.notes.push("the model is not in block FP8, so these files are for a copy that is".into()),
        }
        shapes = of_model(layers);
    }
    let output = match job.out_dtype {
        Precision::Auto | Precision::W16a16 => scope.activations()?,
        Precision::Bf16 => Dtype::Bf16,
        Precision::Fp16 => Dtype::F16,
        Precision::Fp32 => Dtype::F32,
        _ => return Err(Error::usage("--out-dtype is bfloat16, float16 or float32")),
    };
    if let Some(([n, _], _)) =
        shapes.iter().find(|([n, _], _)| u64::from(*n) * u64::from(job.most_tokens()) > MOST_OUTPUTS)
    {
        return Err(Error::usage(format!("{} tokens by {n} outputs are too many for one launch", job.most_tokens())));
    }
    let block = job.block_shape.or(own_block).unwrap_or([128, 128]);

    let draft = |([n, k], layer): Shape| {
        let (mut kernel, title) = (W8a8::new(scope.engine, n, k), format!("{n}x{k}"));
        (kernel.block, kernel.output) = (block, output);
        let shape = json!({"N": n, "K": k, "dtype": "fp8_w8a8", "block_shape": block, "out_dtype": output.name()});
        let backend = match scope.engine {
            Engine::Native => {
                scope.native(tiletune_w8a8_block::Native::new(kernel, &scope.gpu(), job.gpu_path), &title, "")?
            }
            _ => Backend::gpu(Engined::new(kernel, W8A8_BUDGET)),
        };
        Ok(scope.draft(title, shape, backend).of_layer(layer.as_ref()))
    };
    shapes.into_iter().map(draft).collect()
}

/// The DeepSeek-V3 shapes in the engines' own W8A8 tuner: whole, split along N, and split along K.
fn script_shapes(tp: u32) -> Result<impl Iterator<Item = [u32; 2]>, Error> {
    const WHOLE: [[u32; 2]; 5] = [[576, 7168], [24576, 7168], [32768, 512], [7168, 16384], [7168, 18432]];
    const BY_N: [[u32; 2]; 6] =
        [[36864, 7168], [24576, 7168], [32768, 512], [24576, 1536], [12288, 7168], [4096, 7168]];
    const BY_K: [[u32; 2]; 3] = [[7168, 18432], [7168, 16384], [7168, 2048]];
    let mut split = BY_N.map(|[n, _]| n).into_iter().chain(BY_K.map(|[_, k]| k));
    if let Some(size) = split.find(|size| !size.is_multiple_of(tp)) {
        return Err(Error::usage(format!("the DeepSeek-V3 size {size} does not divide by --tp-size {tp}")));
    }
    Ok(WHOLE.into_iter().chain(BY_N.map(|[n, k]| [n / tp, k])).chain(BY_K.map(|[n, k]| [n, k / tp])))
}

pub fn mot_int8_refusal() -> Error {
    Error::new(
        "vllm-omni's int8_w8a16 MoT kernel does not compile (a static assertion in it gets a run-time value), \
         so there is nothing to tune; --engine native has that dtype",
    )
}

pub fn mot(scope: &mut Scope) -> Result<Vec<Draft>, Error> {
    let (job, dtype) = (scope.job, scope.activations()?);
    let format = scope.model.map(|model| model.quantization()).transpose()?.flatten().map(|own| own.format);
    let weights = match (job.dtype, format) {
        (Precision::Int8W8a16, _) | (_, Some(QuantFormat::Int8W8a16)) => match scope.engine {
            Engine::Native => Weights::Int8,
            _ => return Err(mot_int8_refusal()),
        },
        (Precision::Fp8W8a8, _) | (_, Some(QuantFormat::Fp8W8a8)) => Weights::Fp8,
        (Precision::Auto | Precision::Bf16 | Precision::Fp16 | Precision::W16a16, None) => Weights::Plain,
        _ => return Err(Error::usage("mot is tuned with --dtype w16a16, fp8_w8a8 or int8_w8a16")),
    };
    let shapes = match scope.model {
        Some(model) if job.shapes.is_empty() => of_model(model.mot_layers(scope.parallel)?),
        _ => given(scope),
    };
    let draft = |([n, k], layer): Shape| {
        let mut kernel = Mot::new(n, k);
        (kernel.weights, kernel.dtype, kernel.vae_tokens) = (weights, dtype, job.vae_tokens);
        kernel.bias = layer.as_ref().is_some_and(|layer| layer.kind == LayerKind::Qkv);
        kernel.comment = layer
            .as_ref()
            .zip(scope.model)
            .map(|(layer, model)| format!("model={}|tp={}|op={}", model.name(), scope.parallel.tp(), layer.kind));
        let tokens: Vec<u32> = job.batch_sizes.iter().map(|&images| kernel.tokens(images)).collect();
        if let Some(most) = tokens.iter().find(|&&tokens| tokens > MOST_TOKENS) {
            return Err(Error::usage(format!(
                "for mot, --batch-size counts images; {most} tokens is over {MOST_TOKENS}"
            )));
        }
        let shape = json!({"N": n, "K": k, "dtype": weights.tag().as_str(), "out_dtype": dtype.name()});
        let workload =
            format!("{} VAE tokens an image, {}", job.vae_tokens, if kernel.bias { "bias" } else { "no bias" });
        let title = format!("{n}x{k}");
        let backend = match scope.engine {
            Engine::Native => {
                scope.native(tiletune_mot::Native::new(kernel, &scope.gpu(), job.gpu_path), &title, &workload)?
            }
            _ => Backend::gpu(Engined { workload, ..Engined::new(kernel, MOT_BUDGET) }),
        };
        Ok(Draft { batch_sizes: tokens, ..scope.draft(title, shape, backend).of_layer(layer.as_ref()) })
    };
    shapes.into_iter().map(draft).collect()
}
