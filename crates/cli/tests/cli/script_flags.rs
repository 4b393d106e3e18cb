//! The original scripts' flags, as they spell them.

use serde_json::json;

use crate::rig::{Ran, Rig, column, items};

#[test]
fn mot() {
    let rig = Rig::new();
    let flags = "mot --engine vllm-omni --engine-path vllm --model BAGEL-7B-MoT --tp-size 2 --dtype fp8_w8a8 \
                 --batch-size 1 2 --tune --save-dir out --seed 7 --trust-remote-code --budget 4 --json";
    let tune = || Ran::of(rig.command(&format!("tune {flags}")).env("VAE_CHUNK_SIZE", "100")).succeeded().json();
    let report = tune();
    assert_eq!(column(&report["results"], "batch_size"), json!([102, 204, 102, 204]));
    assert_eq!(report["tasks"][0]["conditions"]["seed"], "7");
    assert_eq!(rig.keys("out")["device_name=H10080GBHBM3,dtype=fp8_w8a8.json"], ["3584_2304", "1792_3584"]);
    assert_eq!(column(&tune()["tasks"], "configs"), json!([0, 0]), "tuned shapes are skipped");
    rig.run("tune mot --engine vllm-omni --dtype int8_w8a16").refused(1, "--engine native");
}

#[test]
fn lora() {
    let rig = Rig::new();
    let ran = rig.run(
        "tune lora-csgmv --engine sglang --engine-path vllm --hidden-size 256 --rank 16 --qkv-output-dim 512 \
         --chunk-sizes 16 32 --total-tokens 200 --budget 3",
    );
    let Ran { out, err, .. } = ran.succeeded();
    assert!(err.contains("assumed from --hidden-size 256: Q is 256 wide"), "{err}");
    let (tables, summary) = out.split_once("gain over the default").unwrap();
    let summary = summary.split("\n\n").next().unwrap();
    assert!(tables.contains("timed: 200 tokens"), "{out}");
    for layer in ["qkv", "o", "gate_up", "down"] {
        let rows = summary.lines().filter(|row| row.split([' ', ',']).any(|word| word == layer));
        assert_eq!(rows.count(), 2 * 2, "shrink and expand at each chunk size: {summary}");
    }
    let expand = "csgmv_configs/triton_3_6_0/lora_expand,K=512,R=16,S=3,device=NVIDIA_H100_80GB_HBM3.json";
    assert_eq!(rig.keys("tuned")[expand], ["16", "32", "64", "128"]);

    let plan = rig.json("plan lora-csgmv --engine sglang --model Qwen3-0.6B --rank 64");
    assert!(plan["tasks"][0]["file"].as_str().unwrap().contains("lora_shrink,K=1024,R=64,S=3"));
}

#[test]
fn w8a8() {
    let rig = Rig::new();
    let report = rig.json(
        "tune w8a8-block --shape 256x512 --input-type fp8 --out-dtype half --block-n 64 --block-k 32 --batch-size 7 \
         --save-path out --budget 3",
    );
    let result = &report["results"][0];
    assert_eq!((&result["shape"]["out_dtype"], &result["batch_size"]), (&json!("float16"), &json!(7)));
    assert!(
        rig.keys("out").into_keys().all(|name| name.ends_with("block_shape=[64,32].json"))
            && !rig.path("tuned").exists()
    );

    for tp in ["-tp 4", "-tp=4", "--tp-size 4"] {
        let plan = rig.json(&format!("plan w8a8-block --deepseek-shapes {tp}"));
        let shapes = column(&plan["tasks"], "shape");
        assert!(items(&shapes).iter().any(|shape| shape["N"] == 36864 / 4 && shape["K"] == 7168), "{shapes}");
        assert!(items(&shapes).iter().all(|shape| shape["out_dtype"] == "bfloat16"));
    }
}

#[test]
fn fused_moe() {
    let rig = Rig::new();
    let file = |dtype| rig.json(&format!("plan fused-moe --dtype {dtype}"))["tasks"][0]["file"].clone();
    assert_eq!(file("float16"), "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json");
    assert_eq!(file("float8"), "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8.json");
    let out = rig.run("tune fused-moe --dtype float16 --batch-size 4 --budget 3").succeeded().out;
    assert!(out.contains("the two products") && out.contains("all such layers of the model"), "{out}");
}

#[test]
fn cpu_moe() {
    let report = Rig::new().json(
        "bench cpu-moe --quant int4 --expert_num 4 --hidden_size 256 --intermediate_size 128 --num_experts_per_tok 2 \
         --max_len 64 --layer_num 2 --qlen 40 --warm_up_iter 1 --test_iter 2 --threads 1 --set_all \
         --n_block_up_gate 32 --n_block_down 64 --n_block 32 --m_block 16 --k_block 128 --n_block_up_gate_prefi 64 \
         --n_block_down_prefi 128",
    );
    let tiling = json!({
        "n_block_up_gate": 32, "n_block_down": 64, "n_block": 32, "m_block": 16, "k_block": 128,
        "n_block_up_gate_prefi": 64, "n_block_down_prefi": 128,
    });
    assert_eq!(items(&report["results"]).len(), 2);
    for (result, (quant, most_error)) in items(&report["results"]).iter().zip([("int4", 0.17), ("int8", 0.05)]) {
        assert!(result["shape"]["quant"].as_str().unwrap().starts_with(quant), "{result}");
        assert_eq!(["E", "hidden", "N", "top_k", "threads"].map(|size| &result["shape"][size]), [4, 256, 128, 2, 1]);
        assert!(tiling.as_object().unwrap().iter().all(|(name, size)| result["config"][name] == *size), "{result}");
        assert!(result["error"].as_f64().unwrap() < most_error, "{result}");
        assert!(["tokens_per_s", "gb_per_s", "gop_per_s"].iter().all(|rate| result[rate].is_number()));
    }
}

#[test]
fn the_help_says_which_flags_have_no_effect() {
    let help = Rig::new().run("tune --help").succeeded().out;
    let (_, idle) = help.split_once("with no effect").unwrap();
    for name in ["--tune", "--trust-remote-code", "--input-type", "VLLM_MOT_TUNE_CACHE_CLEAR_INTERVAL"] {
        assert!(idle.contains(name), "{name}");
    }
}
