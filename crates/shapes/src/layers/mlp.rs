//! The widths of MLPs: dense ones, shared experts and routed experts.

use serde_json::Value;

use super::{LayerKind, Shape, hidden};
use crate::config::View;
use crate::config::fields::*;
use crate::error::shorten;
use crate::{Error, Parallel};

/// Spellings used only by families whose `intermediate_size` is not the width of their experts.
const SIGNS_OF_TWO_WIDTHS: [&str; 6] = [
    "n_routed_experts",
    "first_k_dense_replace",
    "decoder_sparse_step",
    "mlp_only_layers",
    "shared_expert_intermediate_size",
    "moe_layer_start_index",
];

pub(super) fn dense(view: View, parallel: Parallel) -> Result<Vec<Shape>, Error> {
    pair(view, dense_width(view)?, parallel, [LayerKind::GateUp, LayerKind::Up, LayerKind::Down])
}

/// The ordinary linear layers of a layer with experts.
pub(super) fn beside_experts(view: View, parallel: Parallel) -> Result<Vec<Shape>, Error> {
    let mut shapes = match shared_width(view)? {
        0 => Vec::new(),
        width => pair(view, width, parallel, [LayerKind::SharedGateUp, LayerKind::SharedUp, LayerKind::SharedDown])?,
    };
    if let Some(latent) = view.nonzero(LATENT)? {
        let hidden = hidden(view)?;
        shapes.extend([(LayerKind::LatentIn, vec![latent], hidden), (LayerKind::LatentOut, vec![hidden], latent)]);
    }
    Ok(shapes)
}

fn pair(view: View, width: u64, parallel: Parallel, [gate_up, up, down]: [LayerKind; 3]) -> Result<Vec<Shape>, Error> {
    let (hidden, width) = (hidden(view)?, parallel.share(width, "columns of the MLP's intermediate size")?);
    let first = if is_gated(view)? { (gate_up, vec![width; 2], hidden) } else { (up, vec![width], hidden) };
    Ok(vec![first, (down, vec![hidden], width)])
}

/// Configs name the activation but not the gate. SiLU always comes with one and squared ReLU without; GELU and ReLU
/// have one in the models descended from Llama, which are those with RMS norms.
pub(super) fn is_gated(view: View) -> Result<bool, Error> {
    if let Some(gated) = view.switch(GATED)? {
        return Ok(gated);
    }
    Ok(match view.text(ACTIVATION)?.unwrap_or_default().to_lowercase().as_str() {
        "relu2" | "relu_squared" | "squared_relu" | "squared-relu" | "xielu" => false,
        name if name.contains("gelu") || name == "relu" => {
            view.has(RMS_NORM) || view.config.spells("hidden_activation")
        }
        _ => true,
    })
}

/// What an expert applies to its first product, such as `silu`, `clamped silu` or `relu2`.
pub(crate) fn expert_activation(view: View) -> Result<String, Error> {
    let name = view.text(EXPERT_ACTIVATION)?.or(view.text(ACTIVATION)?).unwrap_or("silu").to_lowercase();
    let name = if ["swish", "swiglu"].contains(&&*name) { "silu".into() } else { shorten(&name) };
    Ok(if name == "silu" && clamp(view, CLAMP) > 0.0 { "clamped silu".into() } else { name })
}

/// A limit on the inputs of the activation, or 0. Lists of them may be shorter than the model.
pub(super) fn clamp(view: View, field: Field) -> f64 {
    let limit = match view.list(field) {
        Some(limits) => limits.get(view.index()),
        None => view.scalar(field).ok().flatten(),
    };
    limit.and_then(Value::as_f64).unwrap_or(0.0)
}

fn dense_width(view: View) -> Result<u64, Error> {
    let is_own_field =
        view.has(DENSE_WIDTH) && (view.config.is_overridden(DENSE_WIDTH) || !view.config.is_overridden(INTERMEDIATE));
    let Some(width) = view.optional_size(if is_own_field { DENSE_WIDTH } else { INTERMEDIATE })? else {
        let ratio = view.ratio(MLP_RATIO)?.ok_or_else(|| view.missing(INTERMEDIATE))?;
        return Ok((hidden(view)? as f64 * ratio) as u64);
    };
    if view.config.is_overridden(INTERMEDIATE) {
        Ok(width)
    } else if view.is_on(WIDTH_COUNTS_GATE)? {
        Ok(width / 2)
    } else if view.is_on(ADJUST_WIDTH)? {
        // LFM2 states the width before Llama's rule: two thirds, scaled, rounded up.
        let scaled = (width * 2 / 3) as f64 * view.ratio(ADJUST_MULTIPLIER)?.unwrap_or(1.0);
        Ok((scaled as u64).next_multiple_of(view.size(ADJUST_MULTIPLE)?))
    } else {
        Ok(width)
    }
}

pub(super) fn expert_width(view: View) -> Result<u64, Error> {
    if let Some(width) = view.optional_size(EXPERT_WIDTH)? {
        return Ok(width);
    }
    if !view.has(DENSE_WIDTH) && SIGNS_OF_TWO_WIDTHS.iter().any(|name| view.config.spells(name)) {
        return Err(view.missing(EXPERT_WIDTH));
    }
    let width = view.optional_size(INTERMEDIATE)?.ok_or_else(|| view.missing(EXPERT_WIDTH))?;
    Ok(if view.is_on(EXPERT_COUNTS_GATE)? { width / 2 } else { width })
}

/// The width of all of a layer's shared experts, which run as one MLP; 0 if it has none.
pub(super) fn shared_width(view: View) -> Result<u64, Error> {
    let count = view.count(SHARED_EXPERTS)?;
    let mixed = view.switch(MIXED_MLP)?;
    if count == Some(0) || mixed == Some(false) {
        return Ok(0);
    }
    if let Some(total) = view.count(SHARED_TOTAL_WIDTH)? {
        return Ok(total);
    }
    Ok(match (count, view.count(SHARED_WIDTH)?) {
        (count, Some(width)) => count.unwrap_or(1) * width,
        // Hunyuan's are as wide as its dense MLP would be.
        (Some(count), None) if mixed.is_some() => count * view.size(INTERMEDIATE)?,
        (Some(count), None) => count * expert_width(view)?,
        // Arctic's residual MLP is square.
        (None, None) if view.is_on(RESIDUAL_MLP)? => hidden(view)?,
        (None, None) => 0,
    })
}
