//! Shrink and expand for each layer that LoRA adapts.

use tiletune_family::shapes::{MAX_SIZE, Model};
use tiletune_family::{Backend, Draft, Error, GpuTask, Miss, Scope, Units, json};
use tiletune_tunecfg::{Engine, Layout, LoraKernel};

use crate::{Lora, NativeExpand, NativeShrink};

/// Each chunk size is a binary of its own, so a config costs four compiles.
const BUDGET: usize = 40;

/// The modules that some layers fuse, as adapters name them.
const MODULES: [(&str, &[&str]); 4] = [
    ("qkv", &["q_proj", "k_proj", "v_proj", "qkv_proj"]),
    ("o", &["o_proj"]),
    ("gate_up", &["gate_proj", "up_proj", "gate_up_proj"]),
    ("down", &["down_proj"]),
];

struct Adapted {
    name: String,
    input: u32,
    slices: Vec<u32>,
    count: Option<u32>,
}

pub fn drafts(scope: &mut Scope) -> Result<Vec<Draft>, Error> {
    let job = scope.job;
    let rank = job.lora.rank.ok_or_else(|| Error::usage("lora-csgmv needs --rank, the server's --max-lora-rank"))?;
    if let Some(size) = job.batch_sizes.iter().find(|size| !size.is_power_of_two() || !(16..=256).contains(*size)) {
        return Err(Error::usage(format!("{size} is no LoRA chunk size; those are powers of two from 16 to 256")));
    }
    let served = job.server.as_ref().map(|server| server.lora(&scope.gpu())).transpose()?.flatten();
    let mut layers = match scope.model {
        Some(model) => of_model(model, scope)?,
        None if job.overrides.num_heads.is_some() => of_model(&Model::from_overrides(&job.overrides)?, scope)?,
        None => assumed(scope)?,
    };
    // The smallest chunks are the most segments to join.
    let chunk_size = job.batch_sizes.iter().copied().min().unwrap_or(16);
    scope.notes.extend(match scope.engine {
        Engine::Native => Some(format!(
            "the native LoRA tables are keyed by tokens and serve every chunk size; the timed batches have chunks of {chunk_size}"
        )),
        _ => served.is_none().then(|| "SGLang uses chunks over 16 only with --max-lora-chunk-size".into()),
    });
    if let Some((adapters, _)) = &served {
        layers.retain(|layer| MODULES.iter().all(|(name, modules)| *name != layer.name || adapters.adapts(modules)));
    }

    let mut drafts = Vec::new();
    for kernel in [LoraKernel::Shrink, LoraKernel::Expand] {
        for Adapted { name, input, slices, count } in &layers {
            let mut lora = Lora::new(kernel, *input, slices.clone(), rank);
            (lora.dtype, lora.total_tokens) = (scope.activations()?, job.lora.total_tokens);
            let k = if kernel == LoraKernel::Shrink { *input } else { lora.output() };
            let mut shape =
                json!({"kernel": kernel.to_string(), "K": k, "R": rank, "S": slices.len(), "dtype": lora.dtype.name()});
            if kernel == LoraKernel::Expand {
                shape["slices"] = json!(slices);
            }
            let title = format!("{kernel} K={k} R={rank} S={}", slices.len());
            let draft = if scope.engine == Engine::Native {
                let backend = native(scope, lora, chunk_size, &title)?;
                Draft { batch_sizes: job.lora.total_tokens.into_iter().collect(), ..scope.draft(title, shape, backend) }
            } else {
                lora.server = served.as_ref().map(|(adapters, prefill)| [adapters.chunk_size, *prefill]);
                let workload = workload(&lora);
                // The launchers pick the keys that they know.
                let task =
                    GpuTask { workload, binaries_per_config: 3.0, forwards_keys: false, ..GpuTask::new(lora, BUDGET) };
                let mut draft = scope.draft(title, shape, Box::new(task));
                if let Some((adapters, _)) = served.as_ref().filter(|_| draft.batch_sizes.is_empty()) {
                    draft.batch_sizes = adapters.chunk_sizes();
                }
                draft
            };
            drafts.push(Draft { layers: vec![name.clone()], count: *count, ..draft });
        }
    }
    Ok(drafts)
}

/// The model's tasks for the kernels that a log misses.
pub fn missed(scope: &mut Scope, misses: &[&Miss]) -> Result<Units, Error> {
    let mut units = Units::new();
    for miss in misses {
        let &&Miss::Lora { kernel, k, rank } = miss else { continue };
        let mut job = scope.job.clone();
        job.lora.rank = Some(rank);
        let mut drafts = if scope.model.is_some() { scope.with_job(&job, drafts)? } else { Vec::new() };
        drafts.retain(|draft| draft.shape["kernel"] == kernel.to_string() && draft.shape["K"] == k);
        match (drafts.is_empty(), scope.model) {
            (false, _) => units.extend(drafts.into_iter().map(|draft| vec![draft])),
            (true, Some(_)) => scope.notes.push(format!(
                "the log and the model disagree: no layer that is known here has a LoRA {kernel} with K={k}, so that is left out"
            )),
            (true, None) => {
                scope.notes.push(format!("the log's LoRA {kernel} with K={k} needs --model, which tells the layer's slices"));
            }
        }
    }
    Ok(units)
}

fn native(scope: &Scope, lora: Lora, chunk_size: u32, title: &str) -> Result<Box<dyn Backend>, Error> {
    let (gpu, workload) = (scope.gpu(), format!("chunks of {chunk_size}"));
    match lora.kernel {
        LoraKernel::Shrink => {
            scope.native(NativeShrink::new(lora, chunk_size, &gpu, scope.job.gpu_path), title, &workload)
        }
        LoraKernel::Expand => scope.native(NativeExpand::new(lora, chunk_size, &gpu), title, &workload),
    }
}

fn workload(lora: &Lora) -> String {
    let batches = |chunk_size| lora.batches(chunk_size).iter().map(u32::to_string).collect::<Vec<_>>().join(" + ");
    match (lora.total_tokens, lora.server) {
        (Some(tokens), _) => format!("{tokens} tokens"),
        (None, Some([cap, prefill])) => {
            format!("decode steps and {prefill} tokens of prefill, in chunks of up to {cap}")
        }
        (None, None) => {
            let each = lora.standard_batch_sizes().into_iter().map(|size| format!("{} at {size}", batches(size)));
            format!("tokens at each chunk size: {}", each.collect::<Vec<_>>().join(", "))
        }
    }
}

fn of_model(model: &Model, scope: &Scope) -> Result<Vec<Adapted>, Error> {
    let layers = model.lora_layers(scope.parallel)?.into_iter();
    Ok(layers
        .map(|layer| Adapted { name: layer.kind.to_string(), input: layer.k, slices: layer.slices, count: layer.count })
        .collect())
}

/// The layers that SGLang's own tuner assumes from a hidden size alone, split over the ranks.
fn assumed(scope: &mut Scope) -> Result<Vec<Adapted>, Error> {
    let (job, tp) = (scope.job, scope.parallel.tp());
    let hidden = job.overrides.hidden_size.ok_or_else(|| Error::usage("lora-csgmv needs --model or --hidden-size"))?;
    if let Some(size) = [Some(hidden), job.overrides.intermediate_size]
        .into_iter()
        .flatten()
        .find(|size| !(1..=MAX_SIZE).contains(size))
    {
        return Err(Error::usage(format!("{size} is no layer's width; sizes run from 1 to {MAX_SIZE}")));
    }
    let qkv = job.lora.qkv_output_dim.unwrap_or(4 * hidden);
    let mlp = job.overrides.intermediate_size.unwrap_or(3 * hidden);
    if !qkv.is_multiple_of(tp.saturating_mul(4)) || !mlp.is_multiple_of(tp) {
        return Err(Error::usage(format!(
            "a QKV width of {qkv} in quarters and an MLP width of {mlp} must divide by --tp-size {tp}"
        )));
    }
    scope.notes.push(format!(
        "assumed from --hidden-size {hidden}: Q is {} wide, K and V {} each, and the MLP {mlp}; \
         --qkv-output-dim, --intermediate-size or --model give the real sizes",
        qkv / 2,
        qkv / 4
    ));
    let (query, key, mlp) = (qkv / 2 / tp, qkv / 4 / tp, mlp / tp);
    let layers = [
        ("qkv", hidden, vec![query, key, key]),
        ("o", query, vec![hidden]),
        ("gate_up", hidden, vec![mlp, mlp]),
        ("down", mlp, vec![hidden]),
    ];
    Ok(layers
        .map(|(name, input, slices)| Adapted { name: name.into(), input, slices, count: job.overrides.num_layers })
        .into())
}
