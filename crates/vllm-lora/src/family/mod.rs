//! The family as the tuner sees it.

mod experts;
mod tasks;

use std::collections::BTreeSet;

use tiletune_family::engines::Server;
use tiletune_family::shapes::Model;
use tiletune_family::{
    ConfigUse, Definition, Error, Family, Fault, Job, Miss, Recording, Replay, Scope, Task, Units, size, tags, typed,
    word,
};
use tiletune_launch::Dtype;
use tiletune_tunecfg::{ConfigFile, Entry, FileName, LoraKernel, Section};

use crate::layer::MOST_SLICES;
use crate::{Config, Layer};

const KEYS: [&str; 6] = ["block_m", "block_n", "block_k", "num_warps", "num_ctas", "num_stages"];
/// The slices of a plain layer, of gate and up, and of Q, K and V.
const USUAL_SLICES: [u32; 3] = [1, 2, 3];

/// The definition of `vllm-lora`.
pub struct VllmLoraFamily;

fn is_for_experts(name: &FileName) -> bool {
    matches!(name, FileName::VllmLora { experts: Some(_), .. })
}

impl Definition for VllmLoraFamily {
    fn name(&self) -> Family {
        Family::VllmLora
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        tasks::units(scope)
    }

    fn not_called_for(&self, job: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
        let served = job.server.as_ref().map(|server| server.command.lora()).transpose()?.flatten();
        Ok(match (job.lora.rank.is_some() || served.is_some(), model) {
            (false, _) => Some("no LoRA --rank was given"),
            (true, None) => Some("no --model was given"),
            (true, Some(_)) => None,
        })
    }

    fn usual_model(&self, _: bool) -> Option<(&'static str, u32)> {
        None
    }

    fn complete_example(&self, job: &mut Job) {
        job.model = Some("Qwen3-0.6B".into());
    }

    fn example_file(&self) -> Option<FileName> {
        Some(FileName::VllmLora { kernel: LoraKernel::Shrink, adds: true, experts: None })
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &[]
    }

    fn judge(&self, file: &ConfigUse, section: Option<&Section>, _: u32, entry: &Entry) -> Result<(), Fault> {
        if is_for_experts(file.name) != section.is_some_and(|section| section.width.is_some()) {
            return Err(Fault::error("is under more or fewer sizes than vLLM looks it up by".into()));
        }
        if is_for_experts(file.name) {
            return experts::judge_entry(file, entry);
        }
        file.needs_keys(entry, &KEYS)?;
        if let FileName::VllmLora { kernel: LoraKernel::Shrink, .. } = file.name {
            file.needs_keys(entry, &["split_k"])?;
            for key in ["split_k", "group_size_m"] {
                if size(entry, key)? == Some(0) {
                    return Err(Fault::error(format!("has 0 for {key}, which the kernel divides by")));
                }
            }
        }
        file.fits(&typed::<Config>(entry)?.tile(), section.map_or(1, |section| section.k), [16, 16])
    }

    fn judge_file(
        &self,
        name: &FileName,
        contents: &ConfigFile,
        beside: &dyn Fn(&FileName) -> Option<ConfigFile>,
    ) -> Result<(), Fault> {
        if is_for_experts(name) {
            return experts::judge(contents, beside);
        }
        let keys: BTreeSet<_> = contents.tables().filter_map(|(section, _)| section?.lora).collect();
        let mut wanted = keys.iter().flat_map(|&[slots, _]| USUAL_SLICES.map(|slices| [slots, slices]));
        wanted.find(|wanted| !keys.contains(wanted)).map_or(Ok(()), |[slots, slices]| {
            Err(Fault::warning(format!(
                "under {slots} it has no key {slices}, so vLLM would stop at a layer of that many slices"
            )))
        })
    }

    fn owns_miss(&self, miss: &Miss) -> bool {
        *miss == Miss::VllmLora
    }

    fn missed_units(&self, scope: &mut Scope, _: &[&Miss]) -> Result<Units, Error> {
        if scope.model.is_none() || scope.job.lora.rank.is_none() && scope.job.server.is_none() {
            scope.notes.push("vLLM logs no sizes of its LoRA kernels; give its command, or --model and --rank".into());
            return Ok(Units::new());
        }
        Ok(self.units(scope)?.unwrap_or_else(|reason| {
            scope.notes.push(reason.to_string());
            Units::new()
        }))
    }

    fn side_effect(&self, server: &Server) -> Result<Option<&'static str>, Error> {
        let is_ordered = server.flag("lora-split-k-reduction").is_some_and(|how| how == "kernel");
        Ok(is_ordered.then_some("a file for shrink would turn --lora-split-k-reduction off"))
    }

    fn landscape_name(&self, task: &Task) -> String {
        let sizes = match task.shape.contains_key("E") {
            true => tags(
                task,
                &[
                    ("E", "E"),
                    ("of", "global_experts"),
                    ("N", "width"),
                    ("hidden", "hidden"),
                    ("topk", "top_k"),
                    ("R", "R"),
                    ("L", "max_loras"),
                ],
            ),
            false => tags(task, &[("K", "K"), ("N", "N"), ("S", "S"), ("L", "max_loras")]),
        };
        format!("vllm-lora-{}{sizes}", word(task, "kernel"))
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &[
            "vllm-lora-shrink_K4096_N16_S3_L4",
            "vllm-lora-expand_K16_N4096_S3_L4",
            "vllm-lora-w13-shrink_E128_of128_N768_hidden2048_topk8_R16_L4",
            "vllm-lora-w13-expand_E128_of128_N768_hidden2048_topk8_R16_L4",
            "vllm-lora-w2-shrink_E128_of128_N768_hidden2048_topk8_R16_L4",
            "vllm-lora-w2-expand_E128_of128_N768_hidden2048_topk8_R16_L4",
        ]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        if let Some(layer) = experts::recorded(recording)? {
            return recording.search_kernel(&layer, false);
        }
        let (k, n, shrinks) = (recording.size("k")?, recording.size("n")?, recording.words[0].ends_with("shrink"));
        let layer = Layer {
            kernel: if shrinks { LoraKernel::Shrink } else { LoraKernel::Expand },
            input: k,
            // The name has only the widest.
            slices: vec![n; recording.size("s")?.min(MOST_SLICES) as usize],
            rank: if shrinks { n } else { k },
            adapters: recording.size("l")?,
            dtype: Dtype::Bf16,
            adds: true,
            caps_split: true,
            caps_stages: true,
        };
        recording.search_kernel(&layer, false)
    }

    fn lists_gains_by_layer(&self) -> bool {
        true
    }
}
