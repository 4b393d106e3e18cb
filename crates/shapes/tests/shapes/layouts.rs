//! Data parallelism, shared-expert fusion, and the splits that an engine refuses.

use serde_json::json;
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::Parallel;

use crate::{block_fp8, in_blocks, model, parallel, summary, with_experts};

#[test]
fn vllm_splits_the_experts_over_all_replicas() {
    let deepseek = model(&with_experts(json!({"model_type": "deepseek"})));
    let trunk = "qkv 1536x1024*8, o 1024x512*8, gate_up 2048x1024*1, down 1024x1024*1";
    let halves = "shared_gate_up 768x1024*7, shared_down 1024x384*7";
    let (split, whole) = (Parallel::replicated(2, 2, 1).unwrap(), Parallel::replicated(2, 2, 4).unwrap());
    assert_eq!(summary(&deepseek, split, Vllm), format!("{trunk}, {halves}, moe 8/2 192x1024*7"));
    assert_eq!(summary(&deepseek, whole, Vllm), format!("{trunk}, {halves}, moe 2/2 768x1024*7"));

    // With all three, the later families split the tokens in place of the shared expert.
    let later = model(&with_experts(json!({"model_type": "deepseek_v3"})));
    assert!(summary(&later, whole, Vllm).contains("shared_gate_up 1536x1024*7, shared_down 1024x768*7"));
    assert!(summary(&later, split, Vllm).contains(halves));

    let kimi = model(&with_experts(json!({"model_type": "kimi_linear"})));
    assert_eq!([Vllm, Sglang].map(|engine| kimi.moe_layers(parallel(4, 1), engine).unwrap()[0].width), [256, 192]);
}

#[test]
fn sglang_splits_each_part_over_its_own_ranks() {
    let at = |family, layout: Result<Parallel, _>| {
        summary(&model(&with_experts(json!({"model_type": family, "n_shared_experts": 0}))), layout.unwrap(), Sglang)
    };
    let four = parallel(4, 1);
    assert_eq!(
        at("glm4_moe", four.with_attention_dp(2)),
        "qkv 1536x1024*8, o 1024x512*8, gate_up 1024x1024*1, down 1024x512*1, moe 8/2 192x1024*7"
    );
    assert!(at("mixtral", four.with_attention_dp(2)).starts_with("qkv 768x1024*8"));
    assert!(at("glm4_moe", four.with_dense_tp(1)).contains("gate_up 4096x1024*1, down 1024x2048*1"));
    assert!(at("qwen3_moe", four.with_dense_tp(1)).contains("gate_up 1024x1024*1"));
    assert!(at("glm4_moe", four.with_moe_dp(2)).ends_with("moe 8/2 384x1024*7"));
    assert!(at("glm4_moe", parallel(4, 2).with_moe_dp(2)).ends_with("moe 4/2 768x1024*7"));

    let refused =
        [four.with_attention_dp(3), four.with_dense_tp(2), four.with_moe_dp(0), parallel(8, 2).with_moe_dp(2)];
    assert!(refused.iter().all(Result::is_err) && Parallel::replicated(2, 3, 4).is_err());
}

#[test]
fn a_fused_shared_expert_has_no_linear_layers() {
    for (class, experts, ep, is_fused) in [
        ("DeepseekV3ForCausalLM", 256, 1, true),
        ("DeepseekV3ForCausalLM", 256, 2, false),
        ("DeepseekV3ForCausalLM", 384, 1, false),
        ("DeepseekV32ForCausalLM", 256, 1, false),
        ("Dots3NoteForCausalLM", 256, 1, true),
        ("Dots3NoteForCausalLM", 128, 1, false),
        ("Glm5NextForConditionalGeneration", 32, 1, true),
        ("MiniCPM5ForCausalLM", 32, 1, true),
        ("Qwen3NextForCausalLM", 32, 2, true),
    ] {
        let fields = json!({"architectures": [class], "n_routed_experts": experts, "quantization_config": block_fp8()});
        let (model, layout) = (model(&with_experts(fields)), parallel(2, ep));
        let has_linears = |engine| in_blocks(&model.served_layers(layout, engine).unwrap()).contains("shared_down");
        let moe = model.moe_layers(layout, Sglang).unwrap().remove(0);
        assert_eq!(
            (moe.fused_shared == 1, has_linears(Sglang), has_linears(Vllm)),
            (is_fused, !is_fused, true),
            "{class}"
        );
    }
}

#[test]
fn a_linear_layer_cannot_be_split_through_a_scale_block() {
    let fields = json!({"intermediate_size": 1280, "n_shared_experts": 0, "quantization_config": block_fp8()});
    let model = model(&with_experts(fields));
    let refusal = |layout, engine| model.served_layers(layout, engine).err().map(|error| error.to_string());
    assert_eq!([refusal(parallel(2, 1), Vllm), refusal(parallel(2, 1), Sglang)], [None, None]);
    assert!(refusal(parallel(4, 1), Vllm).unwrap().contains("320 inputs of down are no whole scale blocks of 128x128"));
    assert!(refusal(parallel(4, 1), Sglang).unwrap().contains("320 outputs of gate_up"));
    assert_eq!(refusal(parallel(4, 1).with_dense_tp(1).unwrap(), Sglang), None);
}
