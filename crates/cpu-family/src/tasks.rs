//! The expert layers of a model, in the formats that a job asks for.

use tiletune_cpu_moe::{Quant, Shape, Task};
use tiletune_family::shapes::Conventions;
use tiletune_family::{Draft, Error, Family, Precision, Scope, beyond_native, json};

use crate::backend::CpuTask;

/// Decode, a small batch and a short prefill.
const USUAL_TOKENS: [u32; 3] = [1, 32, 256];

pub fn drafts(scope: &mut Scope) -> Result<Result<Vec<Draft>, Error>, Error> {
    let (job, options) = (scope.job, &scope.job.cpu);
    let model = scope.model(Family::CpuMoe)?;
    let layers = model.clone().with_quantization(None).moe_layers(scope.parallel, Conventions::Vllm)?;
    if layers.is_empty() {
        return Err(Error::new(format!("{} has no experts; if it should, give --num-experts", model.name())));
    }
    if let Some(reason) = layers.iter().find_map(beyond_native) {
        return Ok(Err(Error::new(format!("the CPU layer cannot run {}: {reason}", model.name()))));
    }
    let asked = match (options.quant, job.dtype) {
        (Some(quant), _) => quant,
        (None, Precision::Int4W4a16) => Quant::INT4,
        (None, Precision::Auto | Precision::Int8W8a8 | Precision::Int8W8a16) => Quant::Int8,
        _ if job.family.is_none() => Quant::Int8,
        _ => return Err(Error::usage("cpu-moe stores weights as --quant int8 or int4")),
    };
    let other = if asked == Quant::Int8 { Quant::INT4 } else { Quant::Int8 };
    let quants = [Some(asked), options.both_quants.then_some(other)];

    let mut drafts = Vec::new();
    for (layer, quant) in layers.iter().flat_map(|layer| quants.iter().flatten().map(move |&quant| (layer, quant))) {
        // Under expert parallelism a rank meets only its share of a token's choices.
        let top_k = (layer.top_k * layer.local_experts).div_ceil(layer.global_experts);
        let [experts, hidden, width, top_k] =
            [layer.local_experts, layer.hidden, layer.width, top_k].map(|size| size as usize);
        let mut task = Task::new(Shape::new(experts, hidden, width, top_k)?, quant);
        task.threads = options.threads.unwrap_or(task.threads);
        task.max_len = options.max_len.unwrap_or(task.max_len);
        (task.path, task.layer_num, task.seed) = (options.path, options.layer_num, job.seed);
        (task.warm_up_iter, task.test_iter) = (options.warm_up_iter, options.test_iter);

        let (quant, threads) = (quant.to_string(), task.threads);
        let title = format!("E={experts} H={hidden} I={width} top-k {top_k}, {quant}, {threads} threads");
        let shape =
            json!({"E": experts, "hidden": hidden, "N": width, "top_k": top_k, "quant": quant, "threads": threads});
        let mut draft = scope.draft(title, shape, Box::new(CpuTask(task)));
        if draft.batch_sizes.is_empty() {
            draft.batch_sizes = USUAL_TOKENS.into();
        }
        drafts.push(Draft { layers: vec!["experts".into()], count: layer.count, ..draft });
    }
    Ok(Ok(drafts))
}
