//! Landscapes: their names, and the search replayed on them.

use std::path::Path;

use serde_json::Value;
use tiletune_fused_moe::{FusedMoe, Layer, Scaling, Weights};
use tiletune_gpu_bench::{Kernel, Target};
use tiletune_lora_csgmv::Lora;
use tiletune_mot::Mot;
use tiletune_shapes::MAX_SIZE;
use tiletune_space::GpuLimits;
use tiletune_tune::{Landscape, Problem, Replay, Settings};
use tiletune_tunecfg::{Layout, LoraKernel};
use tiletune_w8a8_block::W8a8;

use crate::{ConfigFile, Engine, Error, Family, Table, Task};

/// The tokens of a recorded LoRA batch.
const LORA_TOKENS: u32 = 30720;
const NAMES: &str = "w8a8-block_N4608_K7168, fused-moe_E8_N7168_hidden4096_topk2, mot_K3584_N3584, \
                     lora-shrink_K1024_R64_S3 or lora-expand_K4096_R64_S3";

/// Runs the search that [`tune`](crate::tune) runs, on a recorded space and with no GPU.
///
/// The file's name gives the family and the shape, as in `w8a8-block_N4608_K7168.csv`, so that the cost model applies.
pub fn replay(csv: &Path, seed: u64, budget: usize) -> Result<Replay, Error> {
    let mut settings = Settings::default();
    (settings.seed, settings.budget) = (seed, budget);
    if budget == 0 {
        return Err(Error::usage("--budget has 0, but a search needs at least one config"));
    }
    replay_with(csv, &settings)
}

fn replay_with(csv: &Path, settings: &Settings) -> Result<Replay, Error> {
    let landscape = Landscape::read(csv)?;
    let name = csv.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let words: Vec<&str> = name.split(['_', ' ', '.']).collect();
    let unnamed =
        || Error::new(format!("the name of {} does not give a family and a shape, as {NAMES} do", csv.display()));
    let tag = |tag: &str| {
        words.iter().find_map(|word| word.strip_prefix(tag)?.parse().ok()).filter(|size| (1..=MAX_SIZE).contains(size))
    };
    let size = |name| tag(name).ok_or_else(unnamed);
    let has = |column: &str| landscape.columns().iter().any(|name| name.eq_ignore_ascii_case(column));
    let engine = if words.contains(&"sglang") { Engine::Sglang } else { Engine::Vllm };

    fn play(kernel: &impl Kernel, switches: bool, landscape: &Landscape, settings: &Settings) -> Result<Replay, Error> {
        let target = Target::new(GpuLimits::h100());
        let target = if switches { target.of_any_release() } else { target };
        Ok(landscape.replay(&kernel.space(&target), settings)?)
    }
    match words[0] {
        "w8a8-block" => {
            let mut kernel = W8a8::new(engine, size("n")?, size("k")?);
            kernel.block = [tag("bn").unwrap_or(128), tag("bk").unwrap_or(128)];
            play(&kernel, has("SPLIT_K") || has("SWAP_AB"), &landscape, settings)
        }
        "mot" => {
            let mut kernel = Mot::new(size("n")?, size("k")?);
            kernel.weights = if words.contains(&"w8a8") { tiletune_mot::Weights::Fp8 } else { kernel.weights };
            play(&kernel, false, &landscape, settings)
        }
        "fused-moe" => {
            let mut layer = Layer::new(size("e")?, size("topk")?, size("hidden")?, size("n")?);
            layer.global_experts = tag("of").unwrap_or(0).max(layer.experts);
            layer.weights = match (tag("bn").zip(tag("bk")), words.contains(&"w8a8")) {
                (Some((n, k)), _) => Weights::Fp8(Scaling::Block([n, k])),
                (None, true) => Weights::Fp8(Scaling::Tensor),
                (None, false) if words.contains(&"w8a16") || words.contains(&"w4a16") => Weights::Int8Only,
                (None, false) => Weights::Plain,
            };
            play(&FusedMoe::new(engine, layer, 0), true, &landscape, settings)
        }
        which @ ("lora-shrink" | "lora-expand") => {
            let (k, slices) = (size("k")?, size("s")?.min(64));
            let kernel = if which == "lora-shrink" { LoraKernel::Shrink } else { LoraKernel::Expand };
            let mut kernel = Lora::new(kernel, k, vec![k.div_ceil(slices); slices as usize], size("r")?);
            kernel.total_tokens = Some(LORA_TOKENS);
            play(&kernel, false, &landscape, settings)
        }
        _ => Err(unnamed()),
    }
}

/// The name under which a task's landscape is recorded, which [`replay`] reads back.
pub(crate) fn landscape_name(task: &Task, problems: &[Problem]) -> String {
    let tagged =
        |tags: &[(&str, &str)]| tags.iter().map(|(tag, key)| format!("_{tag}{}", task.shape[*key])).collect::<String>();
    let text = |key: &str| task.shape.get(key).and_then(Value::as_str).unwrap_or_default();
    let mut name = match task.family {
        Family::W8a8Block => format!("w8a8-block{}", tagged(&[("N", "N"), ("K", "K")])),
        Family::Mot => format!("mot{}", tagged(&[("K", "K"), ("N", "N")])),
        Family::FusedMoe => {
            format!("fused-moe{}", tagged(&[("E", "E"), ("N", "width"), ("hidden", "hidden"), ("topk", "top_k")]))
        }
        Family::LoraCsgmv => format!("lora-{}{}", text("kernel"), tagged(&[("K", "K"), ("R", "R"), ("S", "S")])),
        Family::CpuMoe => {
            let sizes = tagged(&[("E", "E"), ("N", "N"), ("hidden", "hidden"), ("topk", "top_k")]);
            format!("cpu-moe{sizes}_{}_qlen{}", text("quant"), problems[0].batch_size)
        }
    };
    if task.shape.get("global_experts").is_some_and(|all| Some(all) != task.shape.get("E")) {
        name += &tagged(&[("of", "global_experts")]);
    }
    if task.family != Family::W8a8Block && text("dtype").contains('_') {
        name += &format!("_{}", text("dtype"));
    }
    if let Some(Value::Array(block)) = task.shape.get("block_shape")
        && (task.family != Family::W8a8Block || block[..] != [128, 128])
    {
        name += &format!("_bn{}_bk{}", block[0], block[1]);
    }
    if task.engine == Engine::Sglang && task.family != Family::LoraCsgmv {
        name += "_sglang";
    }
    name + if task.shape.get("down") == Some(&Value::Bool(true)) { "_down.csv" } else { ".csv" }
}

/// A task's table in a config file, or the winners of a landscape.
pub(crate) fn rival(path: &Path, layout: &dyn Layout) -> Result<Table, Error> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")) {
        let mut settings = Settings::default();
        (settings.exhaustive, settings.budget) = (true, usize::MAX);
        let winners = replay_with(path, &settings)?.choices.into_iter();
        return Ok(winners.map(|winner| (winner.batch_size, winner.config.into_iter().collect())).collect());
    }
    let table = ConfigFile::read(path)?.table(layout.section().as_ref()).cloned();
    table.ok_or_else(|| Error::new(format!("{} has no table for this shape", path.display())))
}
