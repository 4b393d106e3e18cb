//! What the tensors do not say: how many experts a token visits, their activation, and how int4 is written.

use std::path::Path;

use gguf_rs_lib::prelude::Metadata;
use tiletune_shapes::{Conventions, Model, Overrides, Parallel};

use super::files::read_json;
use crate::Activation;

pub(super) struct Settings {
    pub(super) top_k: usize,
    pub(super) activation: Activation,
    /// What GPTQ's zero points are stored less.
    pub(super) gptq_offset: u8,
}

impl Settings {
    /// GGUF names no activation, so it follows from the architecture.
    pub(super) fn of_gguf(metadata: &Metadata) -> Result<Self, String> {
        let family = metadata.get_string("general.architecture").ok_or("it names no architecture")?;
        let key = format!("{family}.expert_used_count");
        let top_k = metadata.get_u64(&key).ok_or(format!("it has no {key}"))? as usize;
        let activation = match family {
            "gpt-oss" => Activation::GPT_OSS,
            "gemma4" | "grok" => Activation::GeluTanh,
            "nemotron_h_moe" => Activation::ReluSquared,
            _ if family == "smallthinker" || metadata.keys().any(|key| key.contains(".swiglu_")) => {
                return Err(format!("the layer does not know the activation of {family}'s experts"));
            }
            _ => Activation::Silu,
        };
        Ok(Self { top_k, activation, gptq_offset: 0 })
    }

    pub(super) fn of_folder(folder: &Path) -> Result<Self, String> {
        let config = read_json(&folder.join("config.json"))?;
        let layers = Model::from_json("config.json", config.to_string(), &Overrides::default())
            .and_then(|model| model.moe_layers(Parallel::new(1, 1)?, Conventions::Vllm))
            .map_err(|cause| cause.to_string())?;
        let first = layers.first().ok_or("config.json describes no experts")?;
        if layers.iter().any(|layer| (layer.top_k, &layer.activation) != (first.top_k, &first.activation)) {
            return Err("its layers differ in their activation or in the experts that a token visits".into());
        }
        let number = |key: &str| config[key].as_f64().or(config["text_config"][key].as_f64()).map(|value| value as f32);
        let activation = match (first.activation.as_str(), number("swiglu_limit")) {
            ("swigluoai", limit) => Activation::ClampedSwiglu {
                alpha: number("swiglu_alpha").unwrap_or(1.702),
                limit: limit.unwrap_or(7.0),
                offset: 1.0,
            },
            ("clamped silu", Some(limit)) => Activation::ClampedSwiglu { alpha: 1.0, limit, offset: 0.0 },
            ("silu", _) => Activation::Silu,
            ("gelu", _) => Activation::Gelu,
            ("gelu_tanh" | "gelu_pytorch_tanh" | "gelu_new", _) => Activation::GeluTanh,
            (name, _) if name.contains("relu") && !first.gated && name != "relu" => Activation::ReluSquared,
            (name, _) => return Err(format!("the layer does not compute its experts' activation, {name}")),
        };
        let method = config.get("quantization_config").unwrap_or(&config["text_config"]["quantization_config"]);
        // These have the sizes of a layout that is read, and would pass for it.
        if method["is_marlin_format"] == true
            || method["version"].as_str().is_some_and(|name| name.to_lowercase().starts_with("gemv"))
        {
            return Err("its int4 weights are in the order of one GPU kernel, which the layer does not read".into());
        }
        let gptq_offset = u8::from(method["checkpoint_format"] != "gptq_v2");
        Ok(Self { top_k: (first.top_k - first.fused_shared) as usize, activation, gptq_offset })
    }
}
