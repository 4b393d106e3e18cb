//! The block-FP8 linear layers of a model.

use tiletune_family::engines::Server;
use tiletune_family::shapes::{LayerKind, Linear, Model, Parallel, QuantFormat, Quantization, Scales};
use tiletune_family::{Draft, Error, GpuTask, MOST_OUTPUTS, Precision, Scope, json};
use tiletune_launch::Dtype;
use tiletune_tunecfg::Engine;

use crate::{Native, W8a8};

const BUDGET: usize = 96;

pub fn fp8_block(quantization: Option<&Quantization>) -> Option<[u32; 2]> {
    quantization.filter(|stored| stored.format == QuantFormat::Fp8W8a8)?.block_shape()
}

/// Whether the model is in block FP8 as a whole, or in any of its linear layers.
pub fn has_fp8_blocks(model: &Model) -> Result<bool, Error> {
    let layers = || model.linear_layers(Parallel::SINGLE).unwrap_or_default();
    Ok(fp8_block(model.quantization()?.as_ref()).is_some()
        || layers().iter().any(|layer| fp8_block(layer.quantization.as_ref()).is_some()))
}

pub fn drafts(scope: &mut Scope) -> Result<Vec<Draft>, Error> {
    let job = scope.job;
    if matches!(job.dtype, Precision::Int8W8a8 | Precision::Int8W8a16 | Precision::Int4W4a16) {
        return Err(Error::usage("w8a8-block is tuned for FP8 inputs only"));
    }
    let own = scope.model.map(|model| model.quantization()).transpose()?.flatten();
    let mut shapes = scope.given_shapes();
    if job.script_shapes {
        shapes.extend(script_shapes(scope.parallel.tp())?.map(|shape| (shape, None)));
    }
    if let Some(model) = scope.model.filter(|_| shapes.is_empty()) {
        let layers_of = |model: &Model| match scope.host {
            Engine::Native => model.linear_layers(scope.parallel),
            _ => model.served_layers(scope.parallel, scope.conventions()),
        };
        let mut layers;
        if has_fp8_blocks(model)? {
            layers = layers_of(model)?;
            layers.retain(|layer| fp8_block(layer.quantization.as_ref()).is_some());
        } else {
            // The engines keep some layers in 16 bits whatever the checkpoint holds.
            let fp8 = Quantization::new(QuantFormat::Fp8W8a8, Scales::Tensor);
            layers = layers_of(&model.clone().with_quantization(Some(fp8)))?;
            layers.retain(|layer| layer.quantization.is_some());
            scope.notes.push("the model is not in block FP8, so these files are for a copy that is".into());
        }
        shapes = layers.into_iter().map(|layer| ([layer.n, layer.k], Some(layer))).collect();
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

    let mut drafts = Vec::new();
    for ([n, k], layer) in shapes {
        let stored = layer.as_ref().map_or(own.as_ref(), |layer| layer.quantization.as_ref());
        let block = job.block_shape.or(fp8_block(stored)).unwrap_or([128, 128]);
        let (mut kernel, title) = (W8a8::new(scope.engine, n, k), format!("{n}x{k}"));
        (kernel.block, kernel.output) = (block, output);
        let mut shape = json!({"N": n, "K": k, "dtype": "fp8_w8a8", "block_shape": block, "out_dtype": output.name()});
        let native = || Native::new(kernel.clone(), &scope.gpu(), job.gpu_path);
        let backend = match scope.engine {
            Engine::Native => scope.native(native(), &title, "")?,
            _ => Box::new(GpuTask::new(kernel.clone(), BUDGET)),
        };
        drafts.push(scope.draft(title.clone(), shape.clone(), backend).of_layer(layer.as_ref()));
        if layer.as_ref().is_some_and(|layer| is_fused(scope, layer))
            && let Ok(gated) = native().and_then(Native::gated)
        {
            shape["gated"] = true.into();
            let backend = scope.native(Ok(gated), &title, "with SiLU and the next product's quantising")?;
            // It stands in for the plain product, which is counted.
            drafts.push(Draft {
                count: Some(0),
                ..scope.draft(title + ", gated", shape, backend).of_layer(layer.as_ref())
            });
        }
    }
    Ok(drafts)
}

/// Whether the plugins fuse this server's norms and SiLU. Adapters need the 16-bit values in between, and between ranks
/// the engines fuse a norm with their all-reduce.
pub fn fuses(server: &Server) -> bool {
    server.lora().is_ok_and(|lora| lora.is_none()) && server.layout().is_ok_and(|layout| layout.tp_size == 1)
}

fn is_fused(scope: &Scope, layer: &Linear) -> bool {
    let is_served = scope.engine == Engine::Native && scope.job.server.as_ref().is_some_and(|own| fuses(&own.command));
    is_served && layer.kind == LayerKind::GateUp && scope.model.is_some_and(Model::uses_plain_silu)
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
