//! The GPU's expert layers, each with a second file for its down product where the engine has one.

use serde_json::json;
use tiletune_fused_moe::{FusedMoe, Layer, Native, Scaling, Weights};
use tiletune_shapes::{Conventions, MoeLayer, QuantFormat, Scales};
use tiletune_tunecfg::{FileName, Layout, Table};

use super::{Draft, NATIVE_BUDGET, Scope};
use crate::job::MOST_OUTPUTS;
use crate::run::{Backend, Companion, Engined};
use crate::{Engine, Error, Family};

const WORKLOAD: &str = "the two products together";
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
    if scope.engine == Engine::Native {
        return native_unit(scope, moe, &layer);
    }
    let main = FusedMoe::new(scope.engine, layer, scope.job.seed);
    let Some(down) = scope.gpu.and_then(|gpu| main.down_file(gpu)) else {
        return Ok(vec![draft(scope, moe, main, None)]);
    };
    let (main_name, down_name) = (main.file_name(), down.file_name());
    Ok(vec![draft(scope, moe, main, Some(down_name)), draft(scope, moe, down, Some(main_name))])
}

fn native_unit(scope: &Scope, moe: &MoeLayer, layer: &Layer) -> Result<Vec<Draft>, Error> {
    let up = Native::new(layer.clone(), &scope.gpu(), scope.job.gpu_path, scope.job.seed);
    let up = up.map_err(|reason| Error::new(format!("the native kernel cannot run these experts: {reason}")))?;
    let down = up.down_file();
    let pair = |kernel: Native, other: Option<&Table>| Ok(kernel.beside(other.map(Table::to_typed).transpose()?));
    let path = scope.job.gpu_path.map(|path| format!(", the {path} path")).unwrap_or_default();
    let draft = |(name, kernel, down)| {
        let backend = Backend::gpu(Engined {
            workload: format!("{WORKLOAD}{path}"),
            companion: Some(Companion { name, leads: down, pair }),
            ..Engined::new(kernel, NATIVE_BUDGET)
        });
        described(scope, moe, layer, down, backend)
    };
    Ok([(down.file_name(), up.clone(), false), (up.file_name(), down, true)].map(draft).into())
}

fn draft(scope: &Scope, moe: &MoeLayer, kernel: FusedMoe, companion: Option<FileName>) -> Draft {
    let (layer, down) = (kernel.layer().clone(), matches!(kernel.file_name(), FileName::FusedMoe { down: true, .. }));
    let pair = |kernel: FusedMoe, other: Option<&Table>| Ok(kernel.beside(other.map(Table::to_typed).transpose()?));
    let backend = Backend::gpu(Engined {
        workload: WORKLOAD.into(),
        binaries_per_config: 2.5,
        companion: companion.map(|name| Companion { name, leads: down, pair }),
        ..Engined::new(kernel, if down { DOWN_BUDGET } else { BUDGET })
    });
    described(scope, moe, &layer, down, backend)
}

fn described(scope: &Scope, moe: &MoeLayer, layer: &Layer, down: bool, backend: Backend) -> Draft {
    // Whatever the engine, a shape is stated in the terms of an engine's file name.
    let name = FusedMoe::new(scope.engine, layer.clone(), 0).file_name();
    let FileName::FusedMoe { dtype, block_shape, per_channel, .. } = name else {
        unreachable!("a fused MoE task has a fused MoE name")
    };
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
    let part = match (scope.engine, down) {
        (Engine::Native, false) => ", up",
        (Engine::Native, true) => ", down",
        (_, true) => ", _down file",
        (_, false) => "",
    };
    let title = format!("E={} N={} {types}{part}", layer.experts, layer.width);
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
