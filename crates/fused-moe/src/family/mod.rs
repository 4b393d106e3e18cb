//! The family as the tuner sees it.

mod entry;
mod logged;
mod tasks;

use tiletune_family::engines::{self, Server, rival};
use tiletune_family::shapes::{Conventions, Model, Parallel, QuantFormat};
use tiletune_family::{
    ConfigUse, Definition, Error, Family, Fault, Job, Miss, Recording, Replay, Scope, TILE_KEYS, Task, Units, Value,
    number, tags, units_by_name, unless_model, word,
};
use tiletune_launch::{Source, Target};
use tiletune_tunecfg::{Dtype, Engine, Entry, FileName, Layout, Section};

use crate::source::source;
use crate::{FusedMoe, Layer, Native, Scaling, Weights};

/// The definition of `fused-moe`.
pub struct MoeFamily;

fn is_expert_parallel(task: &Task) -> bool {
    task.shape.get("global_experts") != task.shape.get("E")
}

impl Definition for MoeFamily {
    fn name(&self) -> Family {
        Family::FusedMoe
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        tasks::units(scope)
    }

    fn not_called_for(&self, _: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
        unless_model(model, |model| Ok(model.is_moe()?), "the model has no experts")
    }

    fn usual_model(&self, has_sizes: bool) -> Option<(&'static str, u32)> {
        (!has_sizes).then_some(("Mixtral-8x7B", 2))
    }

    fn has_experts(&self) -> bool {
        true
    }

    /// Ranks may hold different numbers of experts.
    fn alternatives(&self, job: &Job) -> &'static [&'static str] {
        if job.ep_size > 1 || job.expert_parallel { &["E"] } else { &[] }
    }

    fn example_file(&self) -> Option<FileName> {
        Some(FusedMoe::new(Engine::Vllm, Layer::new(1, 1, 1, 1), 0).file_name())
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &["fused-moe"]
    }

    fn parses_triton_folders(&self) -> bool {
        true
    }

    fn judge(&self, file: &ConfigUse, _: Option<&Section>, _: u32, entry: &Entry) -> Result<(), Fault> {
        entry::judge(file, entry)
    }

    fn sources(&self, file: &ConfigUse) -> Vec<Source> {
        let grouped = Weights::Grouped { bits: 4, group: 128, zero_points: false };
        let weights: &[Weights] = match file.name {
            FileName::FusedMoe { dtype: Dtype::Int4W4a16, .. } => &[grouped],
            FileName::FusedMoe { dtype: Dtype::Int8W8a16, .. } => &[Weights::Plain, grouped],
            _ => &[Weights::Plain],
        };
        weights.iter().map(|&weights| source(file.engine, weights)).collect()
    }

    /// A release that reads `USE_TMA` in the `_down` file alone does so only where the GPU has TMA.
    fn takes_key(&self, file: &ConfigUse, target: &Target, key: &str) -> Option<bool> {
        let has_tma = file.gpu.as_ref().is_none_or(|gpu| gpu.compute_capability.0 >= 9);
        target.takes_key(key, file.name.is_down() && (has_tma || key != "USE_TMA"))
    }

    fn knows_key(&self, key: &str) -> bool {
        TILE_KEYS.contains(&key) || ["SPLIT_K", "SWAP_AB", "USE_TMA"].contains(&key)
    }

    fn missed_units(&self, scope: &mut Scope, misses: &[&Miss]) -> Result<Units, Error> {
        let own = scope.model.map(|_| tasks::units(scope).flatten());
        units_by_name(scope, misses, own, logged::unit)
    }

    fn engine_layer<'a>(&self, file: &'a FileName, task: Option<&Task>) -> engines::Layer<'a> {
        let is_int4 = matches!(file, FileName::FusedMoe { dtype: Dtype::Int4W4a16, .. });
        engines::Layer {
            file,
            fp16: task.is_some_and(|task| word(task, "out_dtype") == "float16"),
            expert_parallel: task.is_some_and(is_expert_parallel),
            grouped: task.map_or(is_int4, |task| word(task, "weights").contains("groups")),
        }
    }

    fn rival_layer(&self, task: &Task) -> Option<rival::Layer> {
        let size = |key| number(task, key);
        Some(rival::Layer::Experts {
            experts: size("E")?,
            ranks: size("global_experts")?.div_ceil(size("E")?),
            top_k: size("top_k")?,
            hidden: size("hidden")?,
            width: size("width")?,
            gated: task.shape.get("gated")?.as_bool()?,
            quantised: !word(task, "dtype").is_empty(),
            packed: matches!(word(task, "dtype"), "int4_w4a16" | "mxfp4" | "nvfp4"),
            activation: task.shape.get("activation").and_then(Value::as_str).map(str::to_owned),
            bias: task.shape.contains_key("bias") && task.shape["bias"] == true,
        })
    }

    fn flag_suits(&self, model: &Model, parallel: Parallel) -> bool {
        model.moe_layers(parallel, Conventions::Vllm).is_ok_and(|layers| {
            let mut formats = layers.iter().filter_map(|layer| layer.quantization.as_ref());
            formats.all(|own| matches!(own.format, QuantFormat::Fp8W8a8 | QuantFormat::Int8W8a8))
        })
    }

    fn side_effect(&self, server: &Server) -> Result<Option<&'static str>, Error> {
        let moves_lora = server.engine() == Engine::Vllm
            && server.lora()?.is_some()
            && server.variable("VLLM_TUNED_CONFIG_FOLDER").is_none();
        Ok(moves_lora
            .then_some("setting VLLM_TUNED_CONFIG_FOLDER would also change the tiles of the experts' adapters"))
    }

    fn landscape_name(&self, task: &Task) -> String {
        let mut name =
            format!("fused-moe{}", tags(task, &[("E", "E"), ("N", "width"), ("hidden", "hidden"), ("topk", "top_k")]));
        if is_expert_parallel(task) {
            name += &tags(task, &[("of", "global_experts")]);
        }
        if !word(task, "dtype").is_empty() {
            name += &format!("_{}", word(task, "dtype"));
        }
        if let Some(Value::Array(block)) = task.shape.get("block_shape") {
            name += &format!("_bn{}_bk{}", block[0], block[1]);
        }
        name + if task.engine == Engine::Sglang { "_sglang" } else { "" } + if task.is_down() { "_down" } else { "" }
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &["fused-moe_E8_N7168_hidden4096_topk2"]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        let size = |tag| recording.size(tag);
        let mut layer = Layer::new(size("e")?, size("topk")?, size("hidden")?, size("n")?);
        layer.global_experts = recording.tag("of").unwrap_or(0).max(layer.experts);
        layer.weights = match recording.tag("bn").zip(recording.tag("bk")) {
            Some((n, k)) => Weights::Fp8(Scaling::Block([n, k])),
            None if recording.says("w8a8") => Weights::Fp8(Scaling::Tensor),
            None if recording.says("mxfp4") => Weights::Mxfp4,
            None if recording.says("nvfp4") => Weights::Nvfp4,
            None if recording.says("w4a16") && recording.is_native() => {
                Weights::Grouped { bits: 4, group: 32, zero_points: false }
            }
            None if recording.says("w8a16") || recording.says("w4a16") => Weights::Int8Only,
            None => Weights::Plain,
        };
        if !recording.is_native() {
            return recording.search_kernel(&FusedMoe::new(recording.engine(), layer, 0), true);
        }
        let product = |up: Native| if recording.says("down") { up.down_file() } else { up };
        recording.search_native(|gpu| Native::new(layer, gpu, None, 0).map(product))
    }
}
