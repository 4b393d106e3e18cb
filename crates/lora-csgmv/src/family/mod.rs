//! The family as the tuner sees it.

mod tasks;

use tiletune_family::engines::{Server, rival};
use tiletune_family::shapes::Model;
use tiletune_family::{
    ConfigUse, Definition, Draft, Error, Family, Fault, Job, Miss, Recording, Replay, Scope, Task, Units, number, size,
    tags, typed, word,
};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, LoraKernel, Section};

use crate::{CHUNK_SIZES, Config, ExpandTile, Lora, NativeExpand, NativeShrink};

/// The tokens of a recorded batch.
const RECORDED_TOKENS: u32 = 30720;

/// The definition of `lora-csgmv`.
pub struct LoraFamily;

impl Definition for LoraFamily {
    fn name(&self) -> Family {
        Family::LoraCsgmv
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        Ok(Ok(Draft::apart(tasks::drafts(scope)?)))
    }

    fn not_called_for(&self, job: &Job, _: Option<&Model>) -> Result<Option<&'static str>, Error> {
        Ok(job.lora.rank.is_none().then_some("no LoRA --rank was given"))
    }

    fn usual_model(&self, _: bool) -> Option<(&'static str, u32)> {
        None
    }

    fn needs_no_model(&self) -> bool {
        true
    }

    fn complete_example(&self, job: &mut Job) {
        (job.lora.rank, job.overrides.hidden_size) = (Some(16), Some(1024));
    }

    fn example_file(&self) -> Option<FileName> {
        Some(Lora::new(LoraKernel::Shrink, 1, vec![1], 1).file_name())
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &["lora-shrink", "lora-expand"]
    }

    fn judge(&self, file: &ConfigUse, _: Option<&Section>, chunk_size: u32, entry: &Entry) -> Result<(), Fault> {
        let depth = match *file.name {
            FileName::Lora { kernel: LoraKernel::Shrink, k, .. } => k,
            FileName::Lora { rank, .. } => rank,
            FileName::Native { ref family, .. } if family == "lora-expand" => {
                return typed::<ExpandTile>(entry).map(drop);
            }
            _ => return typed::<NativeTile>(entry).map(drop),
        };
        file.needs_keys(entry, &["BLOCK_N", "BLOCK_K"])?;
        let mut config = Config::default();
        let Config { block_n, block_k, num_warps, num_stages, .. } = &mut config;
        for (key, field) in
            [("num_warps", num_warps), ("num_stages", num_stages), ("BLOCK_N", block_n), ("BLOCK_K", block_k)]
        {
            *field = size(entry, key)?.unwrap_or(*field);
        }
        file.fits(&config.tile(chunk_size), depth, [16, 16])
    }

    fn owns_miss(&self, miss: &Miss) -> bool {
        matches!(miss, Miss::Lora { .. })
    }

    fn missed_units(&self, scope: &mut Scope, misses: &[&Miss]) -> Result<Units, Error> {
        tasks::missed(scope, misses)
    }

    fn plugin_layer(&self, task: &Task, server: &Server) -> Option<rival::Layer> {
        let expands = word(task, "kernel") == "expand";
        let (input, slices) = match task.shape.get("slices").and_then(|slices| slices.as_array()) {
            Some(slices) => (0, slices.iter().map(|width| width.as_u64()?.try_into().ok()).collect::<Option<_>>()?),
            None => (number(task, "K")?, vec![0; number(task, "S")? as usize]),
        };
        let chunk_size = server.lora().ok()??.chunk_size;
        Some(rival::Layer::Lora { expands, input, slices, rank: number(task, "R")?, chunk_size })
    }

    fn landscape_name(&self, task: &Task) -> String {
        format!("lora-{}{}", word(task, "kernel"), tags(task, &[("K", "K"), ("R", "R"), ("S", "S")]))
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &["lora-shrink_K1024_R64_S3", "lora-expand_K4096_R64_S3"]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        let (k, slices) = (recording.size("k")?, recording.size("s")?.min(64));
        let kernel = if recording.words[0] == "lora-shrink" { LoraKernel::Shrink } else { LoraKernel::Expand };
        // The name leaves out the slices' widths, and a native kernel's are multiples of 8.
        let width = k.div_ceil(slices).next_multiple_of(if recording.is_native() { 8 } else { 1 });
        let mut layer = Lora::new(kernel, k, vec![width; slices as usize], recording.size("r")?);
        layer.total_tokens = Some(RECORDED_TOKENS);
        // A native kernel's batches have the smallest chunks, unless a job names others.
        match (recording.is_native(), kernel) {
            (true, LoraKernel::Shrink) => {
                recording.search_native(|gpu| NativeShrink::new(layer, CHUNK_SIZES[0], gpu, None))
            }
            (true, LoraKernel::Expand) => recording.search_native(|gpu| NativeExpand::new(layer, CHUNK_SIZES[0], gpu)),
            (false, _) => recording.search_kernel(&layer, false),
        }
    }

    fn counts_chunks(&self, engine: Engine) -> bool {
        engine != Engine::Native
    }

    fn lists_gains_by_layer(&self) -> bool {
        true
    }
}
