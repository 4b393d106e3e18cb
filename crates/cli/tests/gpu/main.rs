//! Tests that need a GPU. `cargo xtask bundle` packs them for a server without Rust.

#[path = "../kernels/cases.rs"]
mod cases;
#[path = "../kernels/moe.rs"]
mod moe;
#[path = "../kernels/native.rs"]
mod native;
#[path = "../kernels/native_lora.rs"]
mod native_lora;
#[path = "../kernels/norm.rs"]
mod norm;

use std::time::Duration;

use cases::{OLD_SGLANG, OMNI, SGLANG, VLLM, altered_w8a8, command, for_each_case, json, on_engine, release, variable};
use native::{for_each_native_case, with_random_tiles};
use native_lora::{for_each_lora_case, with_random_tables};
use norm::Norm;
use serde_json::Value;
use tiletune_gpu_bench::{Bench, Gpu, Kernel, Worker};
use tiletune_space::{Cluster, GpuLimits, NativePath, NativeTile};
use tiletune_tune::{Effort, Evaluator, Outcome, Problem, Request};

/// Tunes a little. Whatever runs must be right, since a wrong result here is a fault in how we launch it.
fn is_verified(name: &str, arguments: &str) {
    let folder = tempfile::tempdir().unwrap();
    let sizes = match arguments.split(' ').next() {
        Some("lora-csgmv") => "16,64",
        Some("mot") => "1,2",
        _ => "1,200",
    };
    let mut command = on_engine("tune", name, &release(name), arguments, folder.path());
    let output = command.args(["--budget", "6", "--jobs", "4", "--batch-size", sizes]).output().unwrap();
    let report = json(&output);
    assert!(output.status.success(), "{} {}", report["failures"], report["tasks"]);
    let (tasks, results) = (report["tasks"].as_array().unwrap(), report["results"].as_array().unwrap());
    assert_eq!(results.len(), 2 * tasks.len());
    for task in tasks {
        let reasons = task["rejections"].as_object().unwrap();
        assert!(!reasons.keys().any(|reason| reason.starts_with("wrong") || reason.starts_with("crashed")), "{task}");
    }
    for result in results {
        assert!((1e-9..0.01).contains(&result["error"].as_f64().unwrap()), "{result}");
        assert!(result["default_us"].is_number(), "{result}");
        assert!(folder.path().join(result["file"].as_str().unwrap()).is_file());
    }
}

macro_rules! define {
    ($name:ident, $release:expr, $arguments:expr) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            is_verified($release, $arguments);
        }
    };
}
for_each_case!(define);

/// On an H100, which has every path.
fn is_right_on_every_path(arguments: &str) {
    let fp8 = arguments.contains("w8a8");
    for (path, count) in [(None, 24), (Some(NativePath::Mma), 6), (Some(NativePath::MmaFp8), if fp8 { 3 } else { 0 })] {
        let folder = tempfile::tempdir().unwrap();
        if count > 0 {
            let output =
                with_random_tiles("bench", arguments, &GpuLimits::h100(), path, count, folder.path()).output().unwrap();
            let report = json(&output);
            let file = folder.path().join(report["tasks"][0]["file"].as_str().unwrap());
            assert!(output.status.success(), "{} in {}", report["failures"], std::fs::read_to_string(file).unwrap());
            let results = report["results"].as_array().unwrap();
            assert!(results.len() > count / 4 && results.iter().all(|result| result["default_us"].is_number()));
        }
    }
}

macro_rules! define_native {
    ($name:ident, $arguments:expr) => {
        #[test]
        #[ignore = "needs an H100"]
        fn $name() {
            is_right_on_every_path($arguments);
        }
    };
}
for_each_native_case!(define_native);

/// Half tiles, long products, held halves and remnants take full waves of just such tiles, which chance seldom draws.
#[test]
#[ignore = "needs an H100"]
fn the_paths_of_large_tiles_are_right_at_ragged_sizes() {
    use Cluster::{Alone, SharedInput, SharedWeights};
    let w8a8 = [(128, 256, SharedWeights), (64, 256, SharedWeights), (128, 192, SharedWeights), (128, 144, Alone)];
    let mot = [(128, 256, SharedWeights), (256, 128, SharedInput), (128, 224, Alone)];
    let remnants = [(128, 224, SharedWeights), (256, 144, SharedWeights), (128, 192, Alone), (128, 224, SharedInput)];
    for (arguments, tiles) in [
        ("w8a8-block --shape 4360x1008 --batch-size 1000,1099,2050,2301", &w8a8[..]),
        ("w8a8-block --shape 4352x512 --block-k 64 --out-dtype float32 --batch-size 1099", &w8a8[..1]),
        ("w8a8-block --shape 4352x1024 --block-k 256 --batch-size 1099,2301", &w8a8[..3]),
        ("mot --model BAGEL-7B-MoT --tp-size 2 --vae-chunk-size 700 --batch-size 1,7", &mot[..]),
        ("mot --shape 2312x1040 --dtype fp8_w8a8 --batch-size 1,3,5", &mot[..]),
        ("mot --model BAGEL-7B-MoT --batch-size 1,2", &remnants[..2]),
        ("mot --shape 3496x1088 --dtype fp16 --vae-chunk-size 1000 --batch-size 1,2", &remnants[..]),
    ] {
        for (&(block_m, block_n, cluster), async_store) in tiles.iter().flat_map(|tile| [(tile, false), (tile, true)]) {
            let (folder, mut tile) = (tempfile::tempdir().unwrap(), NativeTile::new(block_m, block_n));
            (tile.cluster, tile.group_m, tile.async_store) =
                (cluster, 2, async_store && !arguments.contains("float32"));
            let run = |verb| {
                let mut command = command(verb, arguments, folder.path());
                command.args(["--engine", "native", "--python"]).arg(variable("TILETUNE_TEST_PYTHON")).output().unwrap()
            };
            for task in json(&run("plan"))["tasks"].as_array().unwrap() {
                let table = serde_json::json!({"format_version": 1, "1": tile});
                std::fs::write(folder.path().join(task["file"].as_str().unwrap()), table.to_string()).unwrap();
            }
            let output = run("bench");
            let report = json(&output);
            assert!(output.status.success(), "{arguments} with {tile:?}: {}", report["failures"]);
            assert_eq!(report["results"][0]["config"], serde_json::json!(tile));
        }
    }
}

/// Every standard batch size on `wgmma`, and one ragged size on `mma.sync`.
fn lora_is_right(arguments: &str) {
    for (path, tokens, sizes) in [(None, "", 14), (Some(NativePath::Mma), "--total-tokens 777", 1)] {
        let (folder, arguments) = (tempfile::tempdir().unwrap(), format!("{arguments} {tokens}"));
        let output = with_random_tables("bench", &arguments, &GpuLimits::h100(), path, folder.path()).output().unwrap();
        let report = json(&output);
        assert!(output.status.success(), "{}", report["failures"]);
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), sizes * report["tasks"].as_array().unwrap().len());
        assert!(results.iter().all(|result| result["default_us"].is_number()));
    }
}

macro_rules! define_lora {
    ($name:ident, $arguments:expr) => {
        #[test]
        #[ignore = "needs an H100"]
        fn $name() {
            lora_is_right($arguments);
        }
    };
}
for_each_lora_case!(define_lora);
moe::for_each_moe_case!(define_native);

/// The report of tuning a spoilt copy of vLLM's W8A8 kernel, and whether a file was written.
fn tune_spoilt(old: &str, new: &str) -> (Value, bool) {
    let (source, folder) = (altered_w8a8(old, new), tempfile::tempdir().unwrap());
    let arguments = "w8a8-block --shape 1024x2048 --batch-size 256 --budget 8 --jobs 4";
    let output = on_engine("tune", VLLM, source.path(), arguments, folder.path()).output().unwrap();
    let report = json(&output);
    let written = folder.path().join(report["tasks"][0]["file"].as_str().unwrap()).exists();
    assert_eq!(output.status.success(), written);
    (report, written)
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_takes_the_wrong_scales_is_refused() {
    let (report, written) = tune_spoilt("offs_ks = k_start // group_k", "offs_ks = k_start // (2 * group_k)");
    assert!(!written && report["failures"].to_string().contains("differs from the reference"), "{report}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_leaves_one_element_unwritten_is_refused() {
    let mask = "c_mask & ((offs_cm[:, None] != 77) | (offs_cn[None, :] != 333))";
    let (report, written) =
        tune_spoilt("tl.store(c_ptrs, c, mask=c_mask)", &format!("tl.store(c_ptrs, c, mask={mask})"));
    assert!(!written && report["failures"].to_string().contains("unwritten"), "{report}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_config_that_is_fast_because_it_skips_work_does_not_win() {
    let steps = "range(0, tl.cdiv(K, BLOCK_SIZE_K))";
    let (report, written) = tune_spoilt(steps, "range(0, tl.cdiv(K, BLOCK_SIZE_K) // (1 + (GROUP_SIZE_M != 32)))");
    assert!(written && report["tasks"][0]["rejections"].to_string().contains("wrong"), "{report}");
    assert_eq!(report["results"][0]["config"]["GROUP_SIZE_M"], 32);
}

#[test]
#[ignore = "needs a GPU"]
fn a_norm_is_held_to_its_formula() {
    let folder = tempfile::tempdir().unwrap();
    let compiler = Norm::compiler(folder.path());
    let mut gpu = Gpu::all(&Worker::in_process(), 0, Duration::from_secs(30)).unwrap().remove(0);
    let mut outcomes = |norm: Norm| {
        let program = compiler.program(Some(folder.path()), norm.source(), gpu.limits()).unwrap();
        let space = norm.space(program.target());
        let problems = [100, 7].map(|rows| Problem::new(rows, space.point(&4)));
        let mut bench = Bench::new(&norm, &space, &problems, &program, &compiler, &mut gpu).unwrap();
        // The second reference is computed after launches have changed the residual.
        let request =
            |batch_size| Request { batch_size, points: space.points().collect(), effort: Effort::Final, bar_us: None };
        problems.iter().flat_map(|each| bench.evaluate(&request(each.batch_size)).unwrap()).collect::<Vec<_>>()
    };
    let (right, wrong) = (outcomes(Norm(norm::EPSILON)), outcomes(Norm(0.0)));
    assert!(right.len() == 4 && right.iter().all(|outcome| outcome.timing().is_some()), "{right:?}");
    assert!(wrong.iter().all(|outcome| matches!(outcome, Outcome::Wrong(_))), "{wrong:?}");
}
