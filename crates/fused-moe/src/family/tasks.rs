//! The GPU's expert layers, each with a second file for its down product where the engine has one.

use tiletune_family::shapes::{self, MoeLayer, QuantFormat, Scales};
use tiletune_family::{
    Backend, Companion, Draft, Error, Family, GpuTask, MOST_OUTPUTS, NATIVE_BUDGET, Scope, Units, json,
};
use tiletune_tunecfg::{Engine, FileName, Layout, Table};

use crate::{Activation, FusedMoe, Layer, Native, Scaling, Weights};

const WORKLOAD: &str = "the two products together";
const BUDGET: usize = 96;
/// A `_down` file has no row tile to choose, and starts from the main file's entries.
const DOWN_BUDGET: usize = 32;

/// The inner error is why none of the model's expert layers would read a file.
pub fn units(scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
    let model = scope.model(Family::FusedMoe)?;
    let (ep, ranks) = (scope.parallel.ep(), scope.parallel.tp().saturating_mul(scope.job.dp_size));
    if scope.host == Engine::Vllm && (2..ranks).contains(&ep) {
        return Err(Error::usage(format!(
            "vllm either splits every expert over all {ranks} ranks or gives each rank whole ones, so it has no \
             --ep-size {ep}; leave that out, or give --enable-expert-parallel"
        )));
    }
    let layers = model.moe_layers(scope.parallel, scope.conventions())?;
    if layers.is_empty() {
        return Err(Error::new(format!("{} has no experts; if it should, give --num-experts", model.name())));
    }
    if scope.host != Engine::Native {
        // The sizes of the other layers need not be known, but a server does not start if they do not divide.
        if let Err(error @ shapes::Error::Layout(_)) = model.linear_layers(scope.parallel) {
            return Err(error.into());
        }
        if let Err(shapes::Error::Layout(reason)) = model.served_layers(scope.parallel, scope.conventions()) {
            scope.notes.push(format!("the experts fit this layout, but {reason}"));
        }
    }
    let (mut units, mut left_out) = (Vec::new(), Vec::new());
    for moe in &layers {
        match layer(scope, moe)? {
            Ok(layer) => units.push(unit(scope, layer, moe.count, moe.activation.ends_with("silu"))?),
            Err(reason) => left_out.push((moe.count, reason)),
        }
    }
    if units.is_empty() {
        return Ok(Err(Error::new(left_out.swap_remove(0).1)));
    }
    for (count, reason) in left_out {
        let count = count.map_or("some".into(), |count| count.to_string());
        scope.notes.push(format!("{count} of the expert layers are left out: {reason}"));
    }
    Ok(Ok(units))
}

/// The inner error is why the layer is not tuned.
fn layer(scope: &Scope, moe: &MoeLayer) -> Result<Result<Layer, String>, Error> {
    let mut layer = Layer::new(moe.local_experts, moe.top_k, moe.hidden, moe.width);
    (layer.global_experts, layer.fused_shared) = (moe.global_experts, moe.fused_shared);
    (layer.gated, layer.renormalise, layer.dtype) = (moe.gated, moe.renormalize, scope.activations()?);
    let stored = moe.quantization.as_ref().map(|stored| &stored.format);
    let is_native = scope.engine == Engine::Native;
    let fp4 = match stored {
        Some(QuantFormat::Other(name)) if is_native && name == "mxfp4" => Some(Weights::Mxfp4),
        Some(QuantFormat::Other(name)) if is_native && name == "nvfp4" => Some(Weights::Nvfp4),
        _ => None,
    };
    if let Some(format @ (QuantFormat::Other(_) | QuantFormat::Fp8W8a16)) = stored.filter(|_| fp4.is_none()) {
        return Ok(Err(format!(
            "experts in {format} run on kernels that read no tuned file; --dtype bf16 plans for a 16-bit copy"
        )));
    }
    if let Some(reason) = scope.without_fp8().filter(|_| stored == Some(&QuantFormat::Fp8W8a8)) {
        return Ok(Err(reason));
    }
    if is_native {
        let Some(activation) = activation(&moe.activation, moe.gated) else {
            let gate = if moe.gated { "" } else { " with no gate" };
            return Ok(Err(format!("the native kernel cannot run these experts: they use {}{gate}", moe.activation)));
        };
        (layer.activation, layer.bias) = (activation, moe.bias);
    }
    layer.weights = fp4.map_or_else(|| weights(moe), Ok)?;
    Ok(Ok(layer))
}

/// By the configs' names. A clamp's numbers cost no time, and so are no part of a table.
fn activation(name: &str, gated: bool) -> Option<Activation> {
    Some(match (name, gated) {
        ("silu", true) => Activation::Silu,
        ("gelu", true) => Activation::Gelu,
        ("gelu_tanh" | "gelu_pytorch_tanh" | "gelu_new", true) => Activation::GeluTanh,
        ("clamped silu", true) => Activation::ClampedSwiglu { limit: 7.0, alpha: 1.0, beta: 0.0 },
        ("swigluoai", true) => Activation::ClampedSwiglu { limit: 7.0, alpha: 1.702, beta: 1.0 },
        ("relu2" | "relu_squared" | "squared_relu" | "squared-relu", false) => Activation::ReluSquared,
        _ => return None,
    })
}

/// The name that [`activation`] takes.
fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_tanh",
        Activation::ClampedSwiglu { beta: 0.0, .. } => "clamped silu",
        Activation::ClampedSwiglu { .. } => "swigluoai",
        Activation::ReluSquared => "relu2",
        _ => "silu",
    }
}

/// A layer's tasks. vLLM reads a `_down` file only for experts that use SiLU.
pub fn unit(scope: &Scope, layer: Layer, count: Option<u32>, is_silu: bool) -> Result<Vec<Draft>, Error> {
    let tokens = scope.job.most_tokens();
    let [rows, width, hidden] = [u64::from(tokens) * u64::from(layer.top_k), layer.width.into(), layer.hidden.into()];
    if rows > 1 << 24 || rows * hidden.max(2 * width) > MOST_OUTPUTS {
        return Err(Error::usage(format!(
            "{tokens} tokens with top-k {} are too many rows for one launch",
            layer.top_k
        )));
    }
    if layer.global_experts > 1 << 16 || width * hidden > 1 << 30 {
        let sizes = format!("{} experts of {width} by {hidden}", layer.global_experts);
        return Err(Error::usage(format!("{sizes} are over the limit of 65536 experts, or of 2^30 weights in one")));
    }
    if scope.engine == Engine::Native {
        return native_unit(scope, count, &layer);
    }
    let main = FusedMoe::new(scope.engine, layer, scope.job.seed).on(&scope.gpu());
    let down = scope.gpu.and_then(|gpu| main.down_file(gpu)).filter(|_| is_silu || scope.engine == Engine::Sglang);
    let Some(down) = down else { return Ok(vec![draft(scope, count, main, None)]) };
    let (main_name, down_name) = (main.file_name(), down.file_name());
    Ok(vec![draft(scope, count, main, Some(down_name)), draft(scope, count, down, Some(main_name))])
}

fn native_unit(scope: &Scope, count: Option<u32>, layer: &Layer) -> Result<Vec<Draft>, Error> {
    let up = Native::new(layer.clone(), &scope.gpu(), scope.job.gpu_path, scope.job.seed);
    let up = up.map_err(|reason| Error::new(format!("the native kernel cannot run these experts: {reason}")))?;
    let down = up.down_file();
    let pair = |kernel: Native, other: Option<&Table>| Ok(kernel.beside(other.map(Table::to_typed).transpose()?));
    let path = scope.job.gpu_path.map(|path| format!(", the {path} path")).unwrap_or_default();
    let between = if up.times_quantiser() { ", with the quantising between them" } else { "" };
    let draft = |(name, kernel, down)| {
        let backend = Box::new(GpuTask {
            workload: format!("{WORKLOAD}{between}{path}"),
            companion: Some(Companion { name, leads: down, pair }),
            ..GpuTask::new(kernel, NATIVE_BUDGET)
        });
        described(scope, count, layer, down, backend)
    };
    Ok([(down.file_name(), up.clone(), false), (up.file_name(), down, true)].map(draft).into())
}

fn draft(scope: &Scope, count: Option<u32>, kernel: FusedMoe, companion: Option<FileName>) -> Draft {
    let (layer, down) = (kernel.layer().clone(), kernel.down);
    let pair = |kernel: FusedMoe, other: Option<&Table>| Ok(kernel.beside(other.map(Table::to_typed).transpose()?));
    let backend = Box::new(GpuTask {
        workload: WORKLOAD.into(),
        binaries_per_config: 2.5,
        companion: companion.map(|name| Companion { name, leads: down, pair }),
        ..GpuTask::new(kernel, if down { DOWN_BUDGET } else { BUDGET })
    });
    described(scope, count, &layer, down, backend)
}

fn described(scope: &Scope, count: Option<u32>, layer: &Layer, down: bool, backend: Box<dyn Backend>) -> Draft {
    // Whatever the engine, a shape is stated in the terms of an engine's file name.
    let name = FusedMoe::new(scope.engine, layer.clone(), 0).file_name();
    let FileName::FusedMoe { dtype, block_shape, per_channel, .. } = name else {
        unreachable!("a fused MoE task has a fused MoE name")
    };
    let quantised = layer.weights != Weights::Plain;
    let is_fp4 = matches!(layer.weights, Weights::Mxfp4 | Weights::Nvfp4);
    // SGLang's names count an int4 layer's packed bytes.
    let packed = scope.engine == Engine::Sglang && matches!(layer.weights, Weights::Grouped { bits: 4, .. });
    let mut shape = json!({
        "E": layer.experts,
        "N": if packed { layer.width / 2 } else { layer.width },
        "width": layer.width,
        "hidden": layer.hidden,
        "top_k": layer.top_k,
        "global_experts": layer.global_experts,
        "fused_shared": layer.fused_shared,
        "gated": layer.gated,
        "dtype": quantised.then(|| if is_fp4 { layer.weights.to_string() } else { dtype.as_str().to_owned() }),
        "block_shape": block_shape,
        "per_channel_quant": per_channel,
        "weights": layer.weights.to_string(),
        "out_dtype": layer.dtype.name(),
        "down": down,
    });
    if layer.activation != Activation::Silu || layer.bias {
        (shape["activation"], shape["bias"]) = (activation_name(layer.activation).into(), layer.bias.into());
    }
    let types = if quantised { layer.weights.to_string() } else { layer.dtype.name().to_owned() };
    let part = match (scope.engine, down) {
        (Engine::Native, false) => ", up",
        (Engine::Native, true) => ", down",
        (_, true) => ", _down file",
        (_, false) => "",
    };
    let title = format!("E={} N={} {types}{part}", layer.experts, layer.width);
    Draft { layers: vec!["experts".into()], count, ..scope.draft(title, shape, backend) }
}

fn weights(moe: &MoeLayer) -> Result<Weights, Error> {
    let Some(quantization) = &moe.quantization else { return Ok(Weights::Plain) };
    let scaling = match (moe.block_shape, quantization.scales) {
        (Some(block), _) => Some(Scaling::Block(block)),
        (_, Scales::Tensor) => Some(Scaling::Tensor),
        (_, Scales::Channel) => Some(Scaling::Channel),
        _ => None,
    };
    let grouped = |bits, group| grouped(bits, group, quantization.zero_points, [moe.width, moe.hidden]);
    Ok(match (&quantization.format, scaling, quantization.scales) {
        (QuantFormat::Fp8W8a8, Some(scaling), _) => Weights::Fp8(scaling),
        (QuantFormat::Int8W8a8, Some(scaling), _) => Weights::Int8(scaling),
        (QuantFormat::Int8W8a16, _, Scales::Group(group)) => grouped(8, group)?,
        (QuantFormat::Int8W8a16, _, Scales::Tensor | Scales::Channel) => Weights::Int8Only,
        (QuantFormat::Int4W4a16, _, Scales::Group(group)) => grouped(4, group)?,
        (format, _, scales) => {
            return Err(Error::new(format!(
                "the fused MoE kernel has no {format} with {scales:?} scales; \
                 choose with --dtype and --group-size, --per-channel-quant or --block-n and --block-k"
            )));
        }
    })
}

/// The engines halve a group until it divides the `sizes` that TP leaves, and refuse to go below 32.
pub fn grouped(bits: u32, mut group: u32, zero_points: bool, sizes: [u32; 2]) -> Result<Weights, Error> {
    while let Some(size) = sizes.iter().find(|size| !size.is_multiple_of(group)) {
        if group < 64 || !group.is_multiple_of(2) {
            return Err(Error::new(format!(
                "an expert's {size} columns on each rank do not fit scale groups of {group}; \
                 use a smaller --tp-size or a larger --ep-size"
            )));
        }
        group /= 2;
    }
    Ok(Weights::Grouped { bits, group, zero_points })
}
