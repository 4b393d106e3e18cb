//! What a model's code fixes and its config leaves unsaid.
//!
//! A model needs a row here only if the general rules would get it wrong. Anything that the config does say wins.

use serde_json::{Map, Value, json};

/// The fields implied by a model type or an architecture's class name, in lower case with no punctuation.
pub(super) fn fields(family: &str) -> Option<Map<String, Value>> {
    let fields = match family {
        "gpt2" | "gptj" | "gptneo" | "gptbigcode" | "codegen" | "bloom" | "mpt" | "refinedweb" | "refinedwebmodel"
        | "falcon" | "rw" => json!({"gated_mlp": false, "mlp_ratio": 4}),
        "gptneox" | "phi" | "phimsft" | "opt" | "starcoder2" | "persimmon" => json!({"gated_mlp": false}),
        "bitnet" | "minicpm" | "smallthinker" | "jais" => json!({"gated_mlp": true}),
        "gemma" | "gemma2" => json!({"gated_mlp": true, "head_dim": 256}),
        // Gemma 3's multimodal configs leave out whatever equals the class's default.
        "gemma3" | "gemma3text" => {
            json!({"gated_mlp": true, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4})
        }
        "gemma4" | "gemma4text" => json!({"gated_mlp": true, "expert_activation": "gelu_tanh"}),
        "grok" | "grok1" => json!({"gated_mlp": true, "norm_topk_prob": false, "expert_activation": "gelu"}),
        "gptoss" => json!({"experts_have_bias": true, "expert_activation": "swigluoai"}),
        "minimaxm3" | "minimaxm3sparse" => json!({"expert_activation": "swigluoai"}),
        "minicpm5" | "minicpm5moe" => {
            json!({"attn_output_gate": true, "head_dim": 128, "n_shared_experts": 1, "first_k_dense_replace": 1})
        }
        "musespark" | "musesparktext" => json!({"attn_output_gate": true}),
        "kimilinear" | "kimik3" | "kimik31" => json!({"min_moe_intermediate_per_partition": 256}),
        "zaya" => json!({"expert_size_counts_gate": true}),
        "glm5next" | "glm5nexttext" => json!({
            "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256,
            "fused_delta_attention": true, "linear_num_heads": 64, "linear_head_dim": 128, "full_attention_interval": 4,
            "first_k_dense_replace": 3,
        }),
        "qwen" => json!({"intermediate_size_counts_gate": true}),
        // As do the language sections of DeepSeek-VL2.
        "deepseekv2" => json!({
            "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "norm_topk_prob": false,
        }),
        "llama4" | "llama4text" => json!({"n_shared_experts": 1, "norm_topk_prob": false}),
        "longcatflash" => json!({"dense_blocks_per_layer": 2, "residual_moe": true, "norm_topk_prob": false}),
        "phimoe" | "olmoe" | "jamba" | "qwen2moe" => json!({"norm_topk_prob": false}),
        "step3text" => json!({"first_k_dense_replace": 1}),
        "qwen3next" => json!({"full_attention_interval": 4}),
        "olmohybrid" => json!({"attn_output_gate": false}),
        "mamba" | "mamba2" | "falconmamba" => json!({"mamba_only": true}),
        _ => return None,
    };
    fields.as_object().cloned()
}

/// `Grok1ModelForCausalLM` and `grok-1` both become `grok1`.
pub(super) fn family(name: &str) -> String {
    let name = name.split("For").next().unwrap_or(name).trim_end_matches("Model").trim_end_matches("LMHead");
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}
