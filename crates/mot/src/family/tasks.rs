//! The Mixture-of-Transformers layers of a model.

use tiletune_family::shapes::{LayerKind, Linear, Model, QuantFormat};
use tiletune_family::{Draft, Error, GpuTask, MOST_TOKENS, Precision, Scope, json};
use tiletune_tunecfg::Engine;

use crate::{Mot, Native, Weights};

const BUDGET: usize = 64;

pub fn int8_refusal() -> Error {
    Error::new(
        "vllm-omni's int8_w8a16 MoT kernel does not compile (a static assertion in it gets a run-time value), \
         so there is nothing to tune; --engine native has that dtype",
    )
}

pub fn is_fp8(scope: &Scope) -> Result<bool, Error> {
    let own = scope.model.map(Model::quantization).transpose()?.flatten();
    Ok(scope.job.dtype == Precision::Fp8W8a8 || own.is_some_and(|own| own.format == QuantFormat::Fp8W8a8))
}

pub fn drafts(scope: &mut Scope) -> Result<Vec<Draft>, Error> {
    let (job, dtype) = (scope.job, scope.activations()?);
    let format = scope.model.map(|model| model.quantization()).transpose()?.flatten().map(|own| own.format);
    let weights = match (job.dtype, format) {
        (Precision::Int8W8a16, _) | (_, Some(QuantFormat::Int8W8a16)) => match scope.engine {
            Engine::Native => Weights::Int8,
            _ => return Err(int8_refusal()),
        },
        (Precision::Fp8W8a8, _) | (_, Some(QuantFormat::Fp8W8a8)) => Weights::Fp8,
        (Precision::Auto | Precision::Bf16 | Precision::Fp16 | Precision::W16a16, None) => Weights::Plain,
        _ => return Err(Error::usage("mot is tuned with --dtype w16a16, fp8_w8a8 or int8_w8a16")),
    };
    let shapes = match scope.model {
        Some(model) if job.shapes.is_empty() => {
            model.mot_layers(scope.parallel)?.into_iter().map(|layer| ([layer.n, layer.k], Some(layer))).collect()
        }
        _ => scope.given_shapes(),
    };
    let draft = |([n, k], layer): ([u32; 2], Option<Linear>)| {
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
            Engine::Native => scope.native(Native::new(kernel, &scope.gpu(), job.gpu_path), &title, &workload)?,
            _ => Box::new(GpuTask { workload, ..GpuTask::new(kernel, BUDGET) }),
        };
        Ok(Draft { batch_sizes: tokens, ..scope.draft(title, shape, backend).of_layer(layer.as_ref()) })
    };
    shapes.into_iter().map(draft).collect()
}
