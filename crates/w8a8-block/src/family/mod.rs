//! The family as the tuner sees it.

mod entry;
mod tasks;

use tiletune_family::engines::{Server, rival};
use tiletune_family::shapes::{LayerKind, Model, Parallel};
use tiletune_family::{
    ConfigUse, Definition, Draft, Error, Family, Fault, Job, Miss, Recording, Replay, Scope, TILE_KEYS, Task, Units,
    Value, number, tags, units_by_name, unless_model,
};
use tiletune_launch::{Kernel, Source};
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, Section};

use crate::{Native, W8a8};

/// The definition of `w8a8-block`.
pub struct W8a8Family;

fn is_gated(task: &Task) -> bool {
    task.shape.contains_key("gated")
}

impl Definition for W8a8Family {
    fn name(&self) -> Family {
        Family::W8a8Block
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        if let Some(reason) = scope.without_fp8() {
            return Ok(Err(Error::new(reason)));
        }
        let units = Some(Draft::apart(tasks::drafts(scope)?)).filter(|units| !units.is_empty());
        Ok(units.ok_or_else(|| {
            Error::new(format!("{} runs none of this model's linear layers in block FP8", scope.engine))
        }))
    }

    fn not_called_for(&self, job: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
        match job.has_shapes() {
            true => Ok(None),
            false => unless_model(model, tasks::has_fp8_blocks, "the model has no block-FP8 layers"),
        }
    }

    fn usual_model(&self, has_sizes: bool) -> Option<(&'static str, u32)> {
        (!has_sizes).then_some(("DeepSeek-V3", 8))
    }

    fn example_file(&self) -> Option<FileName> {
        Some(W8a8::new(Engine::Vllm, 1, 1).file_name())
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &["w8a8-block"]
    }

    fn is_lookalike(&self, file_name: &str) -> bool {
        file_name.starts_with("N=") && !file_name.contains("dtype=fp8_w8a8,")
    }

    fn judge(&self, file: &ConfigUse, _: Option<&Section>, _: u32, entry: &Entry) -> Result<(), Fault> {
        entry::judge(file, entry)
    }

    fn sources(&self, file: &ConfigUse) -> Vec<Source> {
        vec![W8a8::new(file.engine, 1, 1).source()]
    }

    fn knows_key(&self, key: &str) -> bool {
        TILE_KEYS.contains(&key) || entry::SWITCHES.contains(&key)
    }

    fn missed_units(&self, scope: &mut Scope, misses: &[&Miss]) -> Result<Units, Error> {
        let own = scope.model.map(|model| match tasks::has_fp8_blocks(model).unwrap_or(true) {
            true => self.units(scope).flatten(),
            false => Err(Error::new("it has no block-FP8 layers")),
        });
        units_by_name(scope, misses, own, |scope, name| {
            let &FileName::W8a8 { n, k, block_shape } = name else { return Ok(Vec::new()) };
            let job = scope.job.with(|job| (job.shapes, job.block_shape) = (vec![[n, k]], Some(block_shape)));
            scope.with_job(&job, tasks::drafts)
        })
    }

    fn rival_layer(&self, task: &Task) -> Option<rival::Layer> {
        let size = |key| number(task, key);
        (!is_gated(task)).then_some(rival::Layer::Linear { n: size("N")?, k: size("K")? })
    }

    fn fused_layer(&self, task: &Task, server: &Server) -> Option<rival::Layer> {
        let (n, k) = (number(task, "N")?, number(task, "K")?);
        let follows_norm = task.layers.iter().any(|layer| *layer == LayerKind::Qkv.to_string());
        let fused = match is_gated(task) {
            true => Some(rival::Layer::Mlp { width: n / 2, k }),
            false => follows_norm.then_some(rival::Layer::Normed { n, k }),
        };
        fused.filter(|_| tasks::fuses(server))
    }

    fn flag_suits(&self, model: &Model, parallel: Parallel) -> bool {
        model.linear_layers(parallel).is_ok_and(|layers| {
            let mut formats = layers.iter().filter_map(|layer| layer.quantization.as_ref());
            formats.all(|own| tasks::fp8_block(Some(own)).is_some())
        })
    }

    fn landscape_name(&self, task: &Task) -> String {
        let mut name = format!("w8a8-block{}", tags(task, &[("N", "N"), ("K", "K")]));
        if let Some(Value::Array(block)) = task.shape.get("block_shape")
            && block[..] != [128, 128]
        {
            name += &format!("_bn{}_bk{}", block[0], block[1]);
        }
        name + if task.engine == Engine::Sglang { "_sglang" } else { "" } + if is_gated(task) { "_gated" } else { "" }
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &["w8a8-block_N4608_K7168"]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        let mut kernel = W8a8::new(recording.engine(), recording.size("n")?, recording.size("k")?);
        kernel.block = ["bn", "bk"].map(|tag| recording.tag(tag).unwrap_or(128));
        match recording.is_native() {
            true if recording.says("gated") => recording.search_native(|gpu| Native::new(kernel, gpu, None)?.gated()),
            true => recording.search_native(|gpu| Native::new(kernel, gpu, None)),
            false => recording.search_kernel(&kernel, entry::SWITCHES.iter().any(|key| recording.has_column(key))),
        }
    }
}
