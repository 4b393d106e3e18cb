//! Every family, engine and dtype, at small and ragged sizes. CI compiles these, and the GPU tests run them.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

pub const VLLM: &str = "vllm-0.35.0";
pub const SGLANG: &str = "sglang-1.0.1";
pub const OLD_SGLANG: &str = "sglang-0.5.12";
pub const OMNI: &str = "vllm_omni-0.30.0";

/// Calls `$define!(name, release, "arguments")` for each case.
macro_rules! for_each_case {
    ($define:ident) => {
        $define!(vllm_w8a8, VLLM, "w8a8-block --shape 576x1152");
        $define!(vllm_w8a8_ragged, VLLM, "w8a8-block --shape 200x336 --block-n 64 --block-k 64 --out-dtype float32");
        $define!(sglang_w8a8, SGLANG, "w8a8-block --shape 320x7168 --out-dtype half");
        $define!(sglang_w8a8_small_blocks, SGLANG, "w8a8-block --shape 576x1152 --block-n 32 --block-k 32");
        $define!(old_sglang_w8a8, OLD_SGLANG, "w8a8-block --shape 576x1152");
        $define!(omni_mot, OMNI, "mot --model BAGEL-7B-MoT --tp-size 4");
        $define!(omni_mot_fp8, OMNI, "mot --model BAGEL-7B-MoT --tp-size 4 --dtype fp8_w8a8 --vae-chunk-size 77");
        $define!(sglang_lora, SGLANG, "lora-csgmv --hidden-size 320 --rank 16 --total-tokens 1000");
        $define!(old_sglang_lora, OLD_SGLANG, "lora-csgmv --hidden-size 320 --rank 16 --dtype fp16");
        $define!(vllm_lora, VLLM, "vllm-lora --model Qwen3-0.6B --rank 16 --max-loras 3");
        $define!(
            vllm_lora_fp16,
            VLLM,
            "vllm-lora --model Qwen3-0.6B --tp-size 4 --hidden-size 1000 --rank 8 --dtype fp16"
        );
        $define!(
            vllm_expert_lora,
            VLLM,
            "vllm-lora --model Qwen3-30B-A3B --num-experts 24 --top-k 3 --rank 16 --max-loras 3"
        );
        $define!(
            vllm_expert_lora_ep,
            VLLM,
            "vllm-lora --model Qwen3-30B-A3B --tp-size 4 --ep-size 4 --rank 8 --dtype fp16"
        );
        $define!(vllm_moe_bf16, VLLM, "MOE --dtype bf16");
        $define!(vllm_moe_fp16_ep, VLLM, "MOE --dtype float16 --tp-size 4 --ep-size 4");
        $define!(vllm_moe_fp8_tensor, VLLM, "MOE --dtype float8");
        $define!(vllm_moe_fp8_channel, VLLM, "MOE --dtype fp8_w8a8 --per-channel-quant");
        $define!(vllm_moe_fp8_block, VLLM, "MOE --dtype fp8_w8a8 --block-n 128 --block-k 128");
        $define!(vllm_moe_int8_w8a8, VLLM, "MOE --dtype int8_w8a8");
        $define!(vllm_moe_int8_w8a16, VLLM, "MOE --dtype int8_w8a16");
        $define!(vllm_moe_int8_grouped, VLLM, "MOE --dtype int8_w8a16 --group-size 64");
        $define!(vllm_moe_int4, VLLM, "MOE --dtype int4_w4a16");
        $define!(vllm_moe_awq, VLLM, "MOE AWQ");
        $define!(sglang_moe_bf16, SGLANG, "MOE --dtype bf16");
        $define!(sglang_moe_fp16_ep, SGLANG, "MOE --dtype float16 --tp-size 4 --ep-size 4");
        $define!(sglang_moe_fp8_tensor, SGLANG, "MOE --dtype float8");
        $define!(sglang_moe_fp8_channel, SGLANG, "MOE --dtype fp8_w8a8 --per-channel-quant");
        $define!(sglang_moe_fp8_block, SGLANG, "fused-moe --model DeepSeek-V3 --tp-size 8 --hidden-size 1024");
        $define!(sglang_moe_fp8_split_block, SGLANG, "MOE --dtype fp8_w8a8 --block-n 128 --block-k 128 --tp-size 4");
        $define!(sglang_moe_int8_w8a8, SGLANG, "MOE --dtype int8_w8a8");
        $define!(sglang_moe_int8_w8a16, SGLANG, "MOE --dtype int8_w8a16");
        $define!(sglang_moe_int4, SGLANG, "MOE --dtype int4_w4a16 --group-size 32");
        $define!(sglang_moe_awq, SGLANG, "MOE AWQ");
        $define!(old_sglang_moe_bf16_ep, OLD_SGLANG, "MOE --dtype bf16 --tp-size 4 --ep-size 4");
        $define!(old_sglang_moe_fp8_block, OLD_SGLANG, "MOE --dtype fp8_w8a8 --block-n 128 --block-k 128");
        $define!(old_sglang_moe_int4, OLD_SGLANG, "MOE --dtype int4_w4a16");
    };
}
pub(crate) use for_each_case;

const MOE: &str = "fused-moe --model Qwen3-30B-A3B --num-experts 24 --top-k 3 --hidden-size 4096";
const SMALL: &str = "fused-moe --model Qwen3-30B-A3B --num-experts 5 --top-k 2 --hidden-size 640";
const NVFP4: &str = "--set quantization_config.quant_method=modelopt --set quantization_config.quant_algo=NVFP4";
const AWQ: &str = "--set quantization_config.quant_method=awq --set quantization_config.bits=4 \
                   --set quantization_config.group_size=64 --set quantization_config.zero_point=true";

pub fn variable(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; see docs/contributing.md")).into()
}

pub fn release(name: &str) -> PathBuf {
    variable("TILETUNE_TEST_ENGINES").join(name)
}

/// `tiletune VERB` on a case's arguments. A bundle keeps the executable beside the tests.
pub fn command(verb: &str, arguments: &str, save_dir: &Path) -> Command {
    let beside = std::env::current_exe().unwrap().with_file_name("tiletune");
    let mut command = Command::new(if beside.is_file() { beside } else { env!("CARGO_BIN_EXE_tiletune").into() });
    let arguments = arguments.replace("MOE", MOE).replace("SMALL", SMALL).replace("NVFP4", NVFP4).replace("AWQ", AWQ);
    command.args([verb, "--json"]).args(arguments.split_whitespace());
    command.arg("--save-dir").arg(save_dir);
    command
}

/// The same, on the engine whose release is in `source`.
pub fn on_engine(verb: &str, name: &str, source: &Path, arguments: &str, save_dir: &Path) -> Command {
    let mut command = command(verb, arguments, save_dir);
    command.args(["--engine", name.split('-').next().unwrap()]).arg("--engine-path").arg(source);
    command.arg("--python").arg(variable("TILETUNE_TEST_PYTHON"));
    command
}

pub fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// A copy of vLLM's W8A8 kernel with one piece of its text replaced.
pub fn altered_w8a8(old: &str, new: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let file = release(VLLM).join("vllm/model_executor/layers/quantization/utils/fp8_utils.py");
    let source = std::fs::read_to_string(file).unwrap();
    assert!(source.contains(old), "the kernel no longer has {old:?}");
    std::fs::write(folder.path().join("moved.py"), source.replace(old, new)).unwrap();
    folder
}
