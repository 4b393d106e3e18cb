//! Every engine kernel compiles from its wheel, with no GPU.

mod cases;

use cases::{OLD_SGLANG, OMNI, SGLANG, VLLM, altered_w8a8, for_each_case, json, on_engine, release};

const H100: [&str; 2] = ["--device-name", "NVIDIA H100 80GB HBM3"];

fn compiles(name: &str, arguments: &str) {
    let folder = tempfile::tempdir().unwrap();
    let output = on_engine("compile", name, &release(name), arguments, folder.path())
        .args(H100)
        .args(["--budget", "2", "--batch-size", "16", "--jobs", "1"])
        .output()
        .unwrap();
    let report = json(&output);
    assert!(output.status.success(), "{report:#}");
    for task in report["tasks"].as_array().unwrap() {
        assert_eq!(task["rejections"], serde_json::json!({}), "{task:#}");
    }
    let binaries = |kind: &str| report["timeline"][kind].as_u64().unwrap();
    assert!(binaries("compiled") + binaries("cached") >= 2);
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
