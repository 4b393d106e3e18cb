//! The tasks for a file of which a log gives only the name.

use tiletune_family::shapes::{Conventions, Parallel};
use tiletune_family::{Draft, Error, Scope};
use tiletune_tunecfg::{Dtype, FileName};

use super::tasks;
use crate::{Layer, Scaling, Weights};

/// What an expert's file name leaves out, where nothing else tells.
const USUAL_HIDDEN: u32 = 4096;
const USUAL_GROUP: u32 = 128;

pub fn unit(scope: &mut Scope, name: &FileName) -> Result<Vec<Draft>, Error> {
    experts(scope, name)?.map_or(Ok(Vec::new()), |layer| tasks::unit(scope, layer, None, true))
}

/// The layer of a file's name. What that leaves out is the model's, or the job's, or else assumed.
fn experts(scope: &mut Scope, name: &FileName) -> Result<Option<Layer>, Error> {
    let &FileName::FusedMoe { experts, width, dtype, block_shape, per_channel, .. } = name else { return Ok(None) };
    let (job, whole) = (scope.job, Parallel::SINGLE);
    let own = scope.model.and_then(|model| model.moe_layers(whole, Conventions::Vllm).ok()?.pop());
    let hidden = job.overrides.hidden_size.or(own.as_ref().map(|own| own.hidden));
    let top_k = job.overrides.top_k.or(own.as_ref().map(|own| own.top_k));
    let routed = job.overrides.num_experts.or(own.as_ref().map(|own| own.global_experts)).unwrap_or(experts);
    let usual_top_k = if routed > 16 { 8 } else { 2 };
    let mut layer = Layer::new(experts, top_k.unwrap_or(usual_top_k), hidden.unwrap_or(USUAL_HIDDEN), width);
    if experts == routed + 1 {
        (layer.fused_shared, layer.top_k) = (1, layer.top_k + 1);
    }
    layer.global_experts = routed.max(experts);
    layer.top_k = layer.top_k.min(layer.global_experts);
    if hidden.is_none() || top_k.is_none() {
        scope.notes.push(format!(
            "a file's name has no hidden size or top-k, so {} and {} are assumed for E={experts}; \
             --model, or --hidden-size and --top-k, give the real ones",
            layer.hidden, layer.top_k
        ));
    }
    let scaling = match block_shape {
        Some(block) => Scaling::Block(block),
        None if per_channel || job.per_channel => Scaling::Channel,
        None => Scaling::Tensor,
    };
    layer.weights = match (dtype, job.group_size) {
        (Dtype::W16a16, _) if block_shape.is_none() => Weights::Plain,
        (Dtype::Fp8W8a8, _) => Weights::Fp8(scaling),
        (Dtype::Int8W8a8, _) => Weights::Int8(scaling),
        (Dtype::Int8W8a16, None) => Weights::Int8Only,
        (Dtype::Int8W8a16, Some(group)) => tasks::grouped(8, group, false, [width, layer.hidden])?,
        (Dtype::Int4W4a16, group) => tasks::grouped(4, group.unwrap_or(USUAL_GROUP), false, [width, layer.hidden])?,
        _ => return Ok(None),
    };
    (layer.gated, layer.dtype) = (own.is_none_or(|own| own.gated), scope.activations()?);
    Ok(Some(layer))
}
