//! The GPU's expert layers, each with its `_down` file where the engine has one.

use serde_json::json;
use tiletune_fused_moe::{FusedMoe, Layer, Scaling, Weights};
use tiletune_shapes::{Conventions, MoeLayer, QuantFormat, Scales};
use tiletune_tunecfg::{FileName, Layout, Table};

use super::{Draft, Scope};
use crate::job::MOST_OUTPUTS;
use crate::run::{Backend, Companion, Engined};
use crate::{Engine, Error, Family};

const BUDGET: usize = 96;
/// A `_down` file has no row tile to choose, and starts from the main file's entries.
const DOWN_BUDGET: usize = 32;

pub fn units(scope: &mut Scope) -> Result<Vec<Vec<Draft>>, Error> {
    let model = scope.model(Family::FusedMoe)?;
    let conventions = if scope.engine == Engine::Sglang { Conventions::Sglang } else { Conventions::Vllm };
    let layers = model.moe_layers(scope.parallel, conventions)?;
    if layers.is_empty() {
        return Err(Error::new(format!("{} has no experts; if it should, give --num-experts", model.name())));
    }
    scope.notes.push(
        match scope.engine {
            Engine::Sglang => {
                "SGLang uses the MoE files with --moe-runner-backend triton, where that is not its own choice"
            }
            _ => "vLLM often prefers other MoE kernels; it uses the MoE files with --moe-backend triton",
        }
        .into(),
    );
    layers.iter().map(|layer| unit(scope, layer)).collect()
}

fn unit(scope: &mut Scope, moe: &MoeLayer) -> Result<Vec<Draft>, Error> {
    let mut layer = Layer::new(moe.local_experts, moe.top_k, moe.hidden, moe.width);
    (layer.global_experts, layer.fused_shared) = (moe.global_experts, moe.fused_shared);
    (layer.gated, layer.renormalise) = (moe.gated, moe.renormalize);
    (layer.dtype, layer.weights) = (scope.activations()?, weights(scope, moe)?);
    let tokens = scope.job.most_tokens();
    let [rows, width, hidden] = [u64::from(tokens) * u64::from(moe.top_k), moe.width.into(), moe.hidden.into()];
    if rows > 1 << 24 || rows * hidden.max(2 * width) > MOST_OUTPUTS {
        return Err(Error::usage(format!("{tokens} tokens with top-k {} are too many rows for one launch", moe.top_k)));
    }
    if moe.global_experts > 1 << 16 || width * hidden > 1 << 30 {
        let sizes = format!("{} experts of {width} by {hidden}", moe.global_experts);
        return Err(Error::usage(format!("{sizes} are over the limit of 65536 experts, or of 2^30 weights in one")));
    }
    let main = FusedMoe::new(scope.engine, layer, scope.job.seed);
    let Some(down) = scope.gpu.and_then(|gpu| main.down_file(gpu)) else {
        return Ok(vec![draft(scope, moe, main, None)]);
    };
    let (main_name, down_name) = (main.file_name(), down.file_name());
    Ok(vec![draft(scope, moe, main, Some(down_name)), draft(scope, moe, down, Some(main_name))])
}

fn draft(scope: &Scope, moe: &MoeLayer, kernel: FusedMoe, companion: Option<FileName>) -> Draft {
    let FileName::FusedMoe { dtype, block_shape, per_channel, down, .. } = kernel.file_name() else {
        unreachable!("a fused MoE task has a fused MoE name")
    };
    let layer = kernel.layer();
    let quantised = layer.weights != Weights::Plain;
    // SGLang's names count an int4 layer's packed bytes.
    let packed = scope.engine == Engine::Sglang && matches!(layer.weights, Weights::Grouped { bits: 4, .. });
    let shape = json!({
        "E": layer.experts,
        "N": if packed { layer.width / 2 } else { layer.width },
        "width": layer.width,
        "hidden": layer.hidden,
        "top_k": layer.top_k,
        "global_experts": layer.global_experts,
        "fused_shared": layer.fused_shared,
        "gated": layer.gated,
        "dtype": quantised.then(|| dtype.as_str()),
        "block_shape": block_shape,
        "per_channel_quant": per_channel,
        "weights": layer.weights.to_string(),
        "out_dtype": layer.dtype.name(),
        "down": down,
    });
    let types = if quantised { layer.weights.to_string() } else { layer.dtype.name().to_owned() };
    let title = format!("E={} N={} {types}{}", layer.experts, layer.width, if down { ", _down file" } else { "" });
    let pair = |kernel: FusedMoe, other: Option<&Table>| Ok(kernel.beside(other.map(Table::to_typed).transpose()?));
    let backend = Backend::gpu(Engined {
        workload: "the two products together".into(),
        binaries_per_config: 2.5,
        companion: companion.map(|name| Companion { name, leads: down, pair }),
        ..Engined::new(kernel, if down { DOWN_BUDGET } else { BUDGET })
    });
    Draft { layers: vec!["experts".into()], count: moe.count, ..scope.draft(title, shape, backend) }
}

fn weights(scope: &mut Scope, moe: &MoeLayer) -> Result<Weights, Error> {
    let Some(quantization) = &moe.quantization else { return Ok(Weights::Plain) };
    let scaling = match (moe.block_shape, quantization.scales) {
        (Some(block), _) => Some(Scaling::Block(block)),
        (_, Scales::Tensor) => Some(Scaling::Tensor),
        (_, Scales::Channel) => Some(Scaling::Channel),
        _ => None,
    };
    // The engines halve a group until it divides the sizes that TP leaves.
    let grouped = |bits, mut group: u32| {
        while group > 32
            && group.is_multiple_of(2)
            && !(moe.width.is_multiple_of(group) && moe.hidden.is_multiple_of(group))
        {
            group /= 2;
        }
        Weights::Grouped { bits, group, zero_points: quantization.zero_points }
    };
    Ok(match (&quantization.format, scaling, quantization.scales) {
        (QuantFormat::Fp8W8a8, Some(scaling), _) => Weights::Fp8(scaling),
        (QuantFormat::Int8W8a8, Some(scaling), _) => Weights::Int8(scaling),
        (QuantFormat::Int8W8a16, _, Scales::Group(group)) => grouped(8, group),
        (QuantFormat::Int8W8a16, _, Scales::Tensor | Scales::Channel) => Weights::Int8Only,
        (QuantFormat::Int4W4a16, _, Scales::Group(group)) => grouped(4, group),
        (format @ (QuantFormat::Other(_) | QuantFormat::Fp8W8a16), ..) => {
            scope
                .notes
                .push(format!("experts in {format} run on other kernels, so the MoE files are for a 16-bit copy"));
            Weights::Plain
        }
        (format, _, scales) => {
            return Err(Error::new(format!(
                "the fused MoE kernel has no {format} with {scales:?} scales; \
                 choose with --dtype and --group-size, --per-channel-quant or --block-n and --block-k"
            )));
        }
    })
}
