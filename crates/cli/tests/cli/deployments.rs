//! `plan` with the engines' own flags, for layouts, formats and GPUs, and with a server's log.

use serde_json::{Value, json};

use crate::mock::H100;
use crate::rig::{Ran, Rig, items};

const MOE: &str = "fused-moe --model Qwen3-30B-A3B";

fn plan(rig: &Rig, flags: &str, device: &str) -> Ran {
    let mut command = rig.command(&format!("plan {flags} --json"));
    command.args(["--device-name", device].into_iter().filter(|_| !device.is_empty()));
    Ran::of(command.env("TILETUNE_WORKER", "none"))
}

/// A plan's files, less what all of them share.
fn files(ran: &Ran) -> Vec<String> {
    let brief = |task: &Value| {
        let name = task["file"].as_str().unwrap().rsplit('/').next().unwrap().trim_end_matches(".json");
        name.replace(",device_name=NVIDIA_H100_80GB_HBM3", "").replace(",dtype=fp8_w8a8,block_shape=", " ")
    };
    items(&ran.json()["tasks"]).iter().map(brief).collect()
}

fn notes(ran: &Ran) -> String {
    ran.json()["notes"].to_string()
}

#[test]
fn the_engines_flags_lay_the_model_out() {
    let rig = Rig::new();
    for (flags, first) in [
        ("--engine vllm -tp 2 --dp-size 3", "E=128,N=128"),
        ("--engine vllm -tp 2 --data-parallel-size 2 --enable-expert-parallel", "E=32,N=768"),
        ("--engine vllm --dp-size 8 --ep-size 8", "E=16,N=768"),
        ("--engine vllm -tp 8 --quantization fp8_per_block", "E=128,N=128 [128,128]"),
        ("--engine sglang -tp 2 --dp-size 2", "E=128,N=384"),
        ("--engine sglang -tp 4 --moe-dp-size 2 --enable-expert-parallel", "E=64,N=768"),
        ("--engine sglang -tp 3 --attn-dp-size 3", "E=128,N=256"),
    ] {
        assert_eq!(files(&plan(&rig, &format!("{MOE} {flags}"), H100).succeeded())[0], first, "{flags}");
    }

    let deepseek =
        |flags: &str| files(&plan(&rig, &format!("--model DeepSeek-V3 --engine sglang -tp 4 {flags}"), H100)).join(" ");
    let (usual, apart) = (deepseek(""), deepseek("--disable-shared-experts-fusion"));
    assert!(usual.contains("E=257,") && !usual.contains("N=7168,K=512"), "{usual}");
    assert!(apart.contains("E=256,") && apart.contains("N=7168,K=512"), "{apart}");
    assert_eq!(deepseek("--attn-dp-size 2"), deepseek("--dp-size 2 --enable-dp-attention"));
    assert!(deepseek("--attn-dp-size 2 --moe-dense-tp-size 1").contains("N=7168,K=8192 [128, 128] N=36864,K=7168"));
}

#[test]
fn a_copy_in_fp8_has_no_files_for_layers_that_the_engine_keeps_in_16_bits() {
    let rig = Rig::new();
    let config = json!({
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": 512, "intermediate_size": 256,
        "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64,
        "num_local_experts": 4, "num_experts_per_tok": 2,
    });
    rig.write("model/config.json", config.to_string());
    let on = |engine: &str| plan(&rig, &format!("w8a8-block --model model -tp 1 --engine {engine}"), H100);
    assert_eq!(files(&on("vllm").succeeded()), ["N=768,K=512 [128,128]", "N=512,K=512 [128,128]"]);
    on("sglang").failed(1, "runs none of this model's linear layers in block FP8");
}

#[test]
fn a_layout_that_the_engine_refuses_is_refused() {
    let rig = Rig::new();
    for (flags, code, words) in [
        ("MOE --engine vllm -tp 6", 1, "32 attention heads"),
        ("MOE --engine vllm -tp 4 --ep-size 2", 2, "has no --ep-size 2"),
        ("MOE --engine vllm -tp 4 --attn-dp-size 2", 2, "SGLang's"),
        ("MOE --engine sglang -tp 4 --attn-dp-size 3", 2, "must divide --tp-size 4"),
        ("MOE --engine vllm --dp-size 0", 2, "--dp-size"),
        ("MOE --engine vllm -tp 16 --dtype int4", 1, "48 columns on each rank do not fit scale groups"),
        ("w8a8-block --model DeepSeek-V3 --engine vllm -tp 32", 1, "no whole scale blocks"),
        ("w8a8-block --model Llama-3.1-8B --engine vllm --enable-expert-parallel", 2, "no experts"),
    ] {
        plan(&rig, &flags.replace("MOE", MOE), H100).failed(code, words);
    }
    assert!(notes(&plan(&rig, "fused-moe --model DeepSeek-V3 --engine vllm -tp 32", H100)).contains("refuses"));
}

#[test]
fn no_file_is_planned_that_would_not_be_read() {
    let rig = Rig::new();
    let fp4 = "--model DeepSeek-V3 --engine vllm -tp 8 --set expert_dtype=fp4";
    let whole = plan(&rig, fp4, H100).succeeded();
    assert!(files(&whole).iter().all(|file| file.starts_with("N=")) && whole.out.contains("experts in mxfp4"));
    plan(&rig, &format!("fused-moe {fp4}"), H100).failed(1, "--dtype bf16");
    assert_eq!(files(&plan(&rig, &format!("fused-moe {fp4} --dtype bf16"), H100)), ["E=256,N=256"]);
    assert_eq!(files(&plan(&rig, &format!("fused-moe {fp4} --dtype fp8"), H100))[0], "E=256,N=256 [128,128]");

    let spared = format!("{MOE}-FP8 --engine vllm --set quantization_config.ignored_layers=[\"layers.0.mlp\"]");
    assert_eq!(files(&plan(&rig, &spared, H100)), ["E=128,N=768", "E=128,N=768 [128,128]"]);
    let on_ampere = plan(&rig, &spared, "NVIDIA A40");
    assert!(files(&on_ampere).len() == 1 && notes(&on_ampere).contains("47 of the expert layers are left out"));
    plan(&rig, "w8a8-block --engine sglang", "NVIDIA A40").failed(1, "no FP8 cores");
    plan(&rig, "w8a8-block --engine native", "NVIDIA A40").succeeded();

    let native =
        |family, field| plan(&rig, &format!("{family} --model Mixtral-8x7B --engine native --set {field}"), H100);
    for (field, words) in [("hidden_act=gelu_tanh", "use gelu_tanh"), ("experts_have_bias=true", "add a bias")] {
        native("cpu-moe", field).failed(1, words);
    }
    native("fused-moe", "hidden_act=xielu").failed(1, "use xielu with no gate");
    native("fused-moe", "expert_activation=situ").failed(1, "use situ");
}

#[test]
fn native_experts_are_planned_in_their_own_format_with_their_own_activation() {
    let rig = Rig::new();
    for (flags, tags, activation) in [
        ("--quantization mxfp4 --set model_type=gpt_oss", "weights=mxfp4,out", json!("swigluoai")),
        ("--quantization modelopt_fp4 --set hidden_act=relu2", "weights=nvfp4,gate=none,out", json!("relu2")),
        ("--dtype int4_w4a16 --group-size 32", "weights=int4x32,out", json!(null)),
        ("--set swiglu_limit=10", "top_k=8,out", json!("clamped silu")),
    ] {
        let planned = plan(&rig, &format!("{MOE} --engine native {flags}"), H100).succeeded().json();
        let (file, shape) = (planned["tasks"][0]["file"].as_str().unwrap(), &planned["tasks"][0]["shape"]);
        assert!(file.contains(tags) && shape["activation"] == activation, "{flags}: {file} {shape}");
        assert_eq!(shape["bias"] == true, flags.contains("gpt_oss"));
    }
}

#[test]
fn a_gpus_name_is_questioned_or_refused() {
    let (rig, flags) = (Rig::new(), format!("{MOE} --engine vllm"));
    assert!(notes(&plan(&rig, &flags, "A100")).contains("NVIDIA A100-SXM4-80GB"));
    for name in ["AMD Instinct MI300X", "MI325X"] {
        plan(&rig, &flags, name).failed(1, "AMD GPUs");
    }
}

const VLLM_LOG: &str = "\
INFO 05-04 10:00:01 Using configuration from /site/vllm/configs/E=8,N=64,device_name=NVIDIA_H200.json for MoE layer.\r
\x1b[1;36m(Worker_TP0)\x1b[0m WARNING Using default MoE config. Performance might be sub-optimal! Config file not found at \
/mine/E=128,N=384,device_name=NVIDIA_H200.json, /site/vllm/configs/E=128,N=384,device_name=NVIDIA_H200.json\r
{\"log\": \"Using default W8A8 Block FP8 kernel config. Config file not found at \
/site/configs/N=640,K=256,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[64,128].json\\n\"}
(Worker_TP1) Using default MoE config. Config file not found at /mine/E=128,N=384,device_name=NVIDIA_H200.json";

#[test]
fn a_log_is_enough_to_plan_its_files() {
    let rig = Rig::new();
    rig.write("vllm.log", VLLM_LOG);
    rig.write("utf16.log", format!("\u{feff}{VLLM_LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let expected = ["N=640,K=256,device_name=NVIDIA_H200_NVL [64,128]", "E=128,N=384,device_name=NVIDIA_H200"];
    for log in ["vllm.log", "utf16.log"] {
        let ran = plan(&rig, &format!("--log {log}"), "").succeeded();
        assert!(files(&ran) == expected && notes(&ran).contains("4096 and 8 are assumed"), "{}", ran.out);
    }

    let sizes = |flags: &str| {
        let ran = plan(&rig, &format!("fused-moe --log vllm.log {flags}"), "").succeeded();
        assert_eq!(files(&ran), expected[1..]);
        let shape = &ran.json()["tasks"][0]["shape"];
        (json!([shape["hidden"], shape["top_k"]]), notes(&ran))
    };
    assert_eq!(sizes("--hidden-size 512 --top-k 3").0, json!([512, 3]));
    let (agreed, disputed) = (sizes("--model Qwen3-30B-A3B -tp 2"), sizes("--model Qwen3-30B-A3B -tp 4"));
    assert!(agreed.0 == json!([2048, 8]) && !agreed.1.contains("disagree"), "{agreed:?}");
    assert!(disputed.0 == agreed.0 && disputed.1.contains("disagree") && disputed.1.contains("gives E=128,N=192"));
}

#[test]
fn sglangs_log_gives_its_folder_and_its_down_files() {
    let rig = Rig::new();
    let stem = "/site/configs/triton_3_7_1/E=257,N=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128]";
    rig.write(
        "log",
        format!(
            "[TP0] Config file not found at {stem}.json. Fallback to triton version 3.1.0 and use /old/E=1,N=1.json\n\
             [TP0] Down MoE config file not found at {stem}_down.json; reusing the tuned up-projection config\n\
             [TP0] LoRA expand (K=6144, R=32): no tuned config, using defaults {{}}\n\
             [TP0] Config file not found at /site/N=1,K=1,device_name=NVIDIA_H100_80GB_HBM3,dtype=int8_w8a8.json\n"
        ),
    );
    let ran = plan(&rig, "--log log", "").succeeded();
    assert_eq!(files(&ran), ["E=257,N=512 [128, 128]", "E=257,N=512 [128, 128]_down"]);
    assert!(ran.out.contains("configs/triton_3_7_1/E=257") && ran.out.contains("needs --model"));
    assert!(notes(&ran).contains("dtype=int8_w8a8.json, which is no file that is tuned here"));
    let lora = files(&plan(&rig, "lora-csgmv --log log --model Qwen3-0.6B", H100));
    assert_eq!(lora, ["lora_expand,K=6144,R=32,S=2,device=NVIDIA_H100_80GB_HBM3"]);

    rig.write("down.log", format!("Down MoE config file not found at {stem}_down.json; reusing"));
    let tuned = rig.json("tune --log down.log --engine-path vllm --batch-size 1 --budget 2");
    assert_eq!(items(&tuned["tasks"]).len(), 1);
    assert!(rig.path("tuned").join(stem.replace("/site/", "") + "_down.json").is_file());
}

#[test]
fn a_log_that_cannot_be_followed_is_refused_with_the_cause() {
    let rig = Rig::new();
    rig.write("vllm.log", VLLM_LOG);
    rig.write("quiet.log", b"\xff\xfa all is well\n");
    rig.write("two.log", VLLM_LOG.replace("H200_NVL", "L4"));
    plan(&rig, "--log none.log", "").failed(1, "cannot read none.log");
    plan(&rig, "--log quiet.log", "").failed(1, "no warning of a missing config");
    plan(&rig, "--log two.log", "").failed(1, "names both");
    plan(&rig, "--log vllm.log --engine sglang", "").failed(2, "the log is vllm's");
    rig.run("tune --log vllm.log").failed(1, "tune it on the server's GPU");
}
