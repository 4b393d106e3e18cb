//! Every kernel compiles with no GPU: the engines' from their wheels, and ours for each architecture.

mod cases;
mod floats;
mod launching;
mod machine_code;
mod moe;
mod native;
mod native_lora;
mod norm;
mod routing;

use cases::{OLD_SGLANG, OMNI, SGLANG, VLLM, altered_w8a8, for_each_case, json, on_engine, release};
use native::{for_each_native_case, with_random_tiles};
use native_lora::{for_each_lora_case, with_random_tables};
use norm::Norm;
use tiletune_gpu_bench::Kernel;
use tiletune_space::GpuLimits;

const H100: [&str; 2] = ["--device-name", "NVIDIA H100 80GB HBM3"];

fn compiles(name: &str, arguments: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = on_engine("compile", name, &release(name), arguments, folder.path());
    assert_all_compiled(command.args(H100).args(["--budget", "2", "--batch-size", "16", "--jobs", "1"]));
}

fn assert_all_compiled(command: &mut std::process::Command) {
    let output = command.output().unwrap();
    let report = json(&output);
    assert!(output.status.success(), "{report:#}");
    for task in report["tasks"].as_array().unwrap() {
        assert_eq!(task["rejections"], serde_json::json!({}), "{task:#}");
    }
    let binaries = |kind: &str| report["timeline"][kind].as_u64().unwrap();
    assert!(binaries("compiled") + binaries("cached") > 0);
}

macro_rules! define {
    ($name:ident, $release:expr, $arguments:expr) => {
        #[test]
        #[ignore = "needs the engines' wheels, Triton and NVRTC"]
        fn $name() {
            compiles($release, $arguments);
        }
    };
}
for_each_case!(define);

#[test]
#[ignore = "needs the engines' wheels, Triton and NVRTC"]
fn a_moved_kernel_with_a_new_parameter_fails_at_once_and_names_it() {
    let source = altered_w8a8("    stride_Bs_n,\n", "    stride_Bs_n,\n    stride_of_the_future,\n");
    let output = on_engine("compile", VLLM, source.path(), "w8a8-block --shape 512x512", source.path())
        .args(H100)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("has a parameter `stride_of_the_future`"));
}

#[test]
#[ignore = "needs Triton and NVRTC"]
fn a_formula_is_compiled_ahead_with_its_kernel() {
    let (folder, norm) = (tempfile::tempdir().unwrap(), Norm(norm::EPSILON));
    let compiler = Norm::compiler(folder.path());
    let program = compiler.program(Some(folder.path()), norm.source(), &GpuLimits::h100()).unwrap();
    let mut plan = norm.plan(program.target(), 7, &4);
    assert_eq!(compiler.fill(&program, &[plan.clone()]).unwrap(), [None]);
    assert_eq!(compiler.totals().compiled, 3);

    let formula = plan.checks[0].formula.as_mut().unwrap();
    formula.build = formula.build.clone().define("sqrtf", "no_such_function");
    let error = compiler.fill(&program, &[plan]).unwrap_err().to_string();
    assert!(error.contains("the reference expect does not compile"), "{error}");
}

/// Each with the name, the compute capability and a block's shared memory in KiB.
const GPUS: [(&str, (u32, u32), u32); 5] = [
    ("H100", (9, 0), 227),
    ("A100", (8, 0), 163),
    ("RTX 3090", (8, 6), 99),
    ("L40S", (8, 9), 99),
    ("RTX 5090", (12, 0), 99),
];

fn gpus() -> [GpuLimits; 5] {
    GPUS.map(|(name, capability, shared_kib)| {
        let mut gpu = GpuLimits::h100();
        (gpu.name, gpu.compute_capability) = (name.into(), capability);
        (gpu.shared_bytes_per_block, gpu.shared_bytes_per_sm) = (shared_kib << 10, (shared_kib + 1) << 10);
        gpu
    })
}

fn compiles_natively(arguments: &str) {
    for gpu in gpus() {
        let folder = tempfile::tempdir().unwrap();
        let mut command =
            with_random_tiles("compile", arguments, &gpu, None, if gpu.name == "H100" { 4 } else { 1 }, folder.path());
        assert_all_compiled(command.args(["--budget", "1", "--jobs", "1"]));
    }
}

macro_rules! define_native {
    ($name:ident, $arguments:expr) => {
        #[test]
        #[ignore = "needs NVRTC"]
        fn $name() {
            compiles_natively($arguments);
        }
    };
}
for_each_native_case!(define_native);
moe::for_each_moe_case!(define_native);

fn lora_compiles(arguments: &str) {
    for (gpu, tokens) in gpus().into_iter().zip([777, 1, 4096, 48, 300]) {
        let (folder, arguments) = (tempfile::tempdir().unwrap(), format!("{arguments} --total-tokens {tokens}"));
        assert_all_compiled(
            with_random_tables("compile", &arguments, &gpu, None, folder.path()).args(["--budget", "1", "--jobs", "1"]),
        );
    }
}

macro_rules! define_lora {
    ($name:ident, $arguments:expr) => {
        #[test]
        #[ignore = "needs NVRTC"]
        fn $name() {
            lora_compiles($arguments);
        }
    };
}
for_each_lora_case!(define_lora);
