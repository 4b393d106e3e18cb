//! Shrink and expand for each layer that vLLM adapts.

use tiletune_family::engines::Lora;
use tiletune_family::shapes::{LayerKind, Linear};
use tiletune_family::{Draft, Error, Family, GpuTask, Scope, Units, json};
use tiletune_tunecfg::LoraKernel;

use super::experts;
use crate::Layer;
use crate::layer::MOST_SLICES;

const BUDGET: usize = 64;
/// vLLM's own, for a job that gives none.
const USUAL_RANK: u32 = 16;
/// Its kernels count a matrix's elements in 32 bits.
const MOST_WEIGHTS: u64 = 1 << 31;
const MOVES_EXPERTS: &str = "setting VLLM_TUNED_CONFIG_FOLDER would also change the tiles of the experts' adapters";

/// The inner error is a reason to skip the family.
pub fn units(scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
    let (job, model) = (scope.job, scope.model(Family::VllmLora)?);
    let server = job.server.as_ref().map(|server| &server.command);
    let served = server.map(|server| server.lora()).transpose()?.flatten();
    let adapts = |modules: &[&str]| served.as_ref().is_none_or(|served| served.adapts(modules));
    let rank = job.lora.rank.or(served.as_ref().and_then(|served| served.rank)).unwrap_or(USUAL_RANK);
    let adapters = job.lora.max_loras.or(served.as_ref().map(|served| served.slots)).unwrap_or(1);
    job.with(|job| (job.lora.rank, job.lora.max_loras) = (Some(rank), Some(adapters))).validate()?;

    // They come first, since any file of this family needs the variable that also bears on them.
    let mut units = Units::new();
    if model.is_moe()? && adapts(&["experts"]) {
        match experts::unit(scope, served.as_ref(), rank, adapters)? {
            Ok(unit) => units.push(unit),
            Err(why) => {
                let reason = format!("{MOVES_EXPERTS}, which are not tuned, since {why}");
                if server.is_some_and(|server| server.variable("VLLM_TUNED_CONFIG_FOLDER").is_none()) {
                    return Ok(Err(Error::new(reason)));
                }
                scope.notes.push(reason);
            }
        }
    }

    let mut linears = model.served_layers(scope.parallel, scope.conventions())?;
    // Latent attention multiplies by the weights of `kv_b` itself.
    linears
        .retain(|linear| ![LayerKind::KvB, LayerKind::Other].contains(&linear.kind) && adapts(linear.kind.modules()));
    for kernel in [LoraKernel::Shrink, LoraKernel::Expand] {
        for linear in &linears {
            let mut layer = Layer {
                kernel,
                input: linear.k,
                slices: linear.slices.clone(),
                rank,
                adapters,
                dtype: scope.activations()?,
                adds: !served.as_ref().is_some_and(|served| served.own_stream),
                caps_split: scope.release.since([0, 35, 0]),
                caps_stages: scope.release.since([0, 33, 0]),
            };
            if let Some(Lora { fully_sharded: true, .. }) = served {
                shard(&mut layer, linear, scope.parallel.tp())?;
            }
            units.push(vec![draft(scope, layer)?.of_layer(Some(linear))]);
        }
    }
    Ok(if units.is_empty() { Err(Error::new("the server adapts no layer that is known here")) } else { Ok(units) })
}

/// `--fully-sharded-loras` also splits the rank of a layer whose output is split, and the output of one whose input is.
fn shard(layer: &mut Layer, linear: &Linear, ranks: u32) -> Result<(), Error> {
    use LayerKind::*;
    let size = match (linear.kind, layer.kernel) {
        (QkvA | KvA | IndexQ | IndexK | LatentIn | LatentOut | KdaGateA, _) => return Ok(()),
        (O | GdnOut | MambaOut | ConvOut | Down | SharedDown, LoraKernel::Shrink) => return Ok(()),
        (O | GdnOut | MambaOut | ConvOut | Down | SharedDown, LoraKernel::Expand) => &mut layer.slices[0],
        (_, LoraKernel::Shrink) => &mut layer.rank,
        (_, LoraKernel::Expand) => return Ok(()),
    };
    if !size.is_multiple_of(ranks) {
        return Err(Error::new(format!(
            "--fully-sharded-loras cannot split {size} of {} over {ranks} ranks",
            linear.kind
        )));
    }
    *size /= ranks;
    Ok(())
}

fn draft(scope: &Scope, layer: Layer) -> Result<Draft, Error> {
    let ([k, n], kernel, slices) = (layer.sides(), layer.kernel, layer.slices.len());
    let title = format!("{kernel} K={k} N={n} S={slices}");
    let weights = u64::from(layer.adapters) * u64::from(layer.columns()) * u64::from(k);
    if weights >= MOST_WEIGHTS || slices > MOST_SLICES as usize {
        return Err(Error::new(format!(
            "{title} is past the limits of {MOST_WEIGHTS} weights and {MOST_SLICES} slices"
        )));
    }
    let mut shape = json!({
        "kernel": kernel.to_string(), "K": k, "N": n, "S": slices, "max_loras": layer.adapters, "dtype": layer.dtype.name(),
    });
    if kernel == LoraKernel::Expand {
        shape["slices"] = json!(layer.slices);
    }
    // The launchers pick the keys that they know.
    let workload = "requests spread over all adapters, and one in eight with none".into();
    Ok(scope.draft(title, shape, Box::new(GpuTask { workload, forwards_keys: false, ..GpuTask::new(layer, BUDGET) })))
}
