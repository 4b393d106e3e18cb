//! The native LoRA kernels at ragged shapes and odd ranks, each batch size with a tile drawn at random.

use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};
use tiletune_gpu_bench::{Kernel, Target};
use tiletune_lora_csgmv::{Lora, LoraKernel, NativeExpand, NativeShrink};
use tiletune_space::{GpuLimits, NativePath};

use crate::cases::{command, json, variable};

/// Calls `$define!(name, "arguments")` for each case. A shard is one layer's shrink and expand, and the timed
/// batches also have an adapter of half the rank.
macro_rules! for_each_lora_case {
    ($define:ident) => {
        $define!(native_lora, "--rank 64 --shard 0/4");
        $define!(native_lora_low_odd_rank, "--rank 7 --shard 1/4 --dtype fp16");
        $define!(native_lora_unaligned_half_rank, "--rank 24 --shard 0/4 --chunk-sizes 32");
        $define!(native_lora_rank_beyond_registers, "--rank 144 --shard 2/4 --dtype fp16 --chunk-sizes 128");
    };
}
pub(crate) use for_each_lora_case;

/// QKV has slices of 1168, 584 and 584, and no width is a multiple of 64.
const LAYERS: &str = "lora-csgmv --engine native --hidden-size 1000 --qkv-output-dim 2336 --intermediate-size 328";

fn random_table(kernel: &impl Kernel, task: &Value, gpu: &GpuLimits, random: &mut fastrand::Rng) -> Value {
    let space = kernel.space(&Target::new(gpu.clone()));
    let tiles: Vec<_> = space.points().filter(|point| space.admit(point, 1).is_ok()).collect();
    let entry = |size: &Value| (size.to_string(), json!(space.config(random.choice(&tiles).unwrap())));
    let entries = task["batch_sizes"].as_array().unwrap().iter().map(entry);
    [("format_version".to_owned(), json!(1))].into_iter().chain(entries).collect::<Map<_, _>>().into()
}

/// Saves a random table for each task of a case, and gives `tiletune VERB` on them.
pub fn with_random_tables(
    verb: &str,
    arguments: &str,
    gpu: &GpuLimits,
    path: Option<NativePath>,
    folder: &Path,
) -> Command {
    let mut random = fastrand::Rng::with_seed(arguments.bytes().map(u64::from).sum());
    let tiletune = |verb| {
        let mut command = command(verb, &format!("{LAYERS} {arguments}"), folder);
        command.args(["--device-name", &gpu.name]).arg("--python").arg(variable("TILETUNE_TEST_PYTHON"));
        command.args(path.iter().flat_map(|path| ["--gpu-path".to_owned(), path.to_string()]));
        command
    };
    for task in json(&tiletune("plan").output().unwrap())["tasks"].as_array().unwrap() {
        let size = |value: &Value| value.as_u64().unwrap() as u32;
        let [k, rank, count] = ["K", "R", "S"].map(|name| size(&task["shape"][name]));
        let table = match task["shape"]["slices"].as_array() {
            None => {
                let layer = Lora::new(LoraKernel::Shrink, k, vec![8; count as usize], rank);
                random_table(&NativeShrink::new(layer, 16, gpu, path).unwrap(), task, gpu, &mut random)
            }
            Some(slices) => {
                let layer = Lora::new(LoraKernel::Expand, k, slices.iter().map(size).collect(), rank);
                random_table(&NativeExpand::new(layer, 16, gpu).unwrap(), task, gpu, &mut random)
            }
        };
        std::fs::write(folder.join(task["file"].as_str().unwrap()), table.to_string()).unwrap();
    }
    tiletune(verb)
}
