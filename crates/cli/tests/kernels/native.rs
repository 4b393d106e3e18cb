//! The native kernels at ragged shapes, each batch size with a tile drawn at random from all that can run.

use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};
use tiletune_space::{GpuLimits, NativeGemm, NativePath, Segments};

use crate::cases::{command, json};

/// Calls `$define!(name, "arguments")` for each case.
macro_rules! for_each_native_case {
    ($define:ident) => {
        $define!(native_w8a8, "w8a8-block --shape 1160x1424");
        $define!(native_w8a8_odd_width, "w8a8-block --shape 333x2064 --block-n 48 --block-k 64 --out-dtype half");
        $define!(native_w8a8_small_blocks, "w8a8-block --shape 520x1072 --block-n 32 --block-k 32 --out-dtype float32");
        $define!(native_w8a8_deep_blocks, "w8a8-block --shape 3076x640 --block-n 256 --block-k 256");
        $define!(native_mot, "mot --model BAGEL-7B-MoT --tp-size 4 --vae-chunk-size 3");
        $define!(native_mot_fp16, "mot --shape 777x1000 --dtype fp16 --vae-chunk-size 1");
        $define!(native_mot_fp8, "mot --shape 1160x1424 --dtype fp8_w8a8 --vae-chunk-size 5");
        $define!(native_mot_thin_text, "mot --shape 1162x1000 --vae-chunk-size 512");
        $define!(native_mot_int8, "mot --shape 1160x1424 --dtype int8_w8a16 --vae-chunk-size 5");
    };
}
pub(crate) use for_each_native_case;

/// What the core sees of a task.
fn gemm(task: &Value) -> NativeGemm {
    let shape = &task["shape"];
    if task["family"] == "fused-moe" {
        return crate::moe::gemm(shape);
    }
    let size = |value: &Value| value.as_u64().unwrap() as u32;
    let mut gemm =
        NativeGemm::new(size(&shape["N"]), size(&shape["K"]), if shape["dtype"] == "fp8_w8a8" { 8 } else { 16 });
    gemm.weight_bits = if shape["dtype"] == "w16a16" { 16 } else { 8 };
    gemm.output_bits = if shape["out_dtype"] == "float32" { 32 } else { 16 };
    gemm.gathers = task["family"] == "mot";
    (gemm.gathers_runs, gemm.has_output_map) = (gemm.gathers, true);
    gemm.scale_block = shape["block_shape"].as_array().map(|block| [size(&block[0]), size(&block[1])]);
    gemm
}

/// Saves `count` random tiles for each task of a case, and gives `tiletune VERB` at their batch sizes.
pub fn with_random_tiles(
    verb: &str,
    arguments: &str,
    gpu: &GpuLimits,
    path: Option<NativePath>,
    count: usize,
    folder: &Path,
) -> Command {
    let mut random =
        fastrand::Rng::with_seed(arguments.bytes().map(u64::from).sum::<u64>() + u64::from(gpu.compute_capability.0));
    let mut sizes: Vec<u32> =
        (0..count).map(|_| random.u32(0..if arguments.contains("chunk-size 512") { 5 } else { 11 })).collect();
    sizes.iter_mut().for_each(|size| *size = random.u32(1 << *size..2 << *size));
    let sizes: Vec<_> = sizes.iter().map(u32::to_string).collect();
    let tiletune = |verb| {
        let mut command = command(verb, arguments, folder);
        command.args(["--engine", "native", "--device-name", &gpu.name, "--batch-size", &sizes.join(",")]);
        command.args(path.iter().flat_map(|path| ["--gpu-path".to_owned(), path.to_string()]));
        command.arg("--python").arg(crate::cases::variable("TILETUNE_TEST_PYTHON"));
        command
    };
    for task in json(&tiletune("plan").output().unwrap())["tasks"].as_array().unwrap() {
        let space = gemm(task).space(gpu, path, Segments::One);
        let tiles: Vec<_> = space.points().filter(|point| space.admit(point, 1).is_ok()).collect();
        let mut table = Map::from_iter([("format_version".to_owned(), json!(1))]);
        for size in task["batch_sizes"].as_array().unwrap() {
            table.insert(size.to_string(), json!(space.config(random.choice(&tiles).unwrap())));
        }
        std::fs::write(folder.join(task["file"].as_str().unwrap()), Value::Object(table).to_string()).unwrap();
    }
    tiletune(verb)
}
