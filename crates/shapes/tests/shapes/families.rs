//! Each family's spellings, on invented sizes.

use serde_json::{Value, json};
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::{LayerKind, Model, Overrides, Parallel};

use crate::{block_fp8, config, in_blocks, model, parallel, summary, with_experts};

/// The attention of the trunk in [`config`], on one of two ranks.
const ATTENTION: &str = "qkv 1536x1024*8, o 1024x512*8";

#[track_caller]
fn check(config: Value, expected: &str) {
    assert_eq!(summary(&model(&config), parallel(2, 1), Vllm), expected.replace("ATTENTION", ATTENTION));
}

#[test]
fn older_dense_families() {
    let plain = "ATTENTION, up 2048x1024*8, down 1024x2048*8";
    check(json!({"model_type": "gpt2", "n_embd": 1024, "n_head": 8, "n_layer": 8, "n_inner": null}), plain);
    check(json!({"model_type": "mpt", "d_model": 1024, "n_heads": 8, "n_layers": 8, "expansion_ratio": 4}), plain);
    check(config(json!({"intermediate_size": 4096, "hidden_act": "gelu_new", "layer_norm_eps": 1e-5})), plain);
    check(config(json!({"ffn_dim": 4096, "activation_function": "relu"})), plain);

    let falcon = |grouped| {
        config(
            json!({"model_type": "falcon", "multi_query": true, "num_kv_heads": 4, "new_decoder_architecture": grouped}),
        )
    };
    check(falcon(false), "qkv 768x1024*8, o 1024x512*8, up 2048x1024*8, down 1024x2048*8");
    check(falcon(true), "qkv 1024x1024*8, o 1024x512*8, up 2048x1024*8, down 1024x2048*8");

    let gated = "ATTENTION, gate_up 3000x1024*8, down 1024x1500*8";
    check(config(json!({"model_type": "qwen", "intermediate_size": 6000})), gated);
    check(config(json!({"intermediate_size": 3000, "hidden_act": "gelu", "rms_norm_eps": 1e-6})), gated);
    check(config(json!({"ffn_hidden_size": 3000, "multi_query_attention": false, "multi_query_group_num": 1})), gated);
    check(
        config(
            json!({"ffn_hidden_size": 3000, "kv_channels": 64, "multi_query_attention": true, "multi_query_group_num": 2}),
        ),
        "qkv 384x1024*8, o 1024x256*8, gate_up 3000x1024*8, down 1024x1500*8",
    );
}

#[test]
fn families_with_experts_in_every_layer() {
    let plain = "ATTENTION, moe 16/4 256x1024*8";
    check(
        config(json!({"model_type": "olmoe", "num_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 512})),
        plain,
    );
    check(
        json!({"d_model": 1024, "n_heads": 8, "n_layers": 8, "attn_config": {"kv_n_heads": 8},
            "ffn_config": {"ffn_hidden_size": 512, "moe_num_experts": 16, "moe_top_k": 4}}),
        plain,
    );
    check(
        config(json!({"model_type": "grok-1", "hidden_act": "gelu", "num_local_experts": 16, "num_experts_per_tok": 4,
            "intermediate_size": 3000, "moe_intermediate_size": 512, "residual_moe": true})),
        "ATTENTION, gate_up 3000x1024*8, down 1024x1500*8, moe 16/4 256x1024*8",
    );
    check(
        config(
            json!({"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 512, "use_residual": true}),
        ),
        "ATTENTION, shared_gate_up 1024x1024*8, shared_down 1024x512*8, moe 16/4 256x1024*8",
    );
    check(
        json!({"architectures": ["LongcatFlashForCausalLM"], "hidden_size": 1024, "num_attention_heads": 8, "num_layers": 4,
            "ffn_hidden_size": 3000, "expert_ffn_hidden_size": 512, "n_routed_experts": 16, "moe_topk": 4}),
        "ATTENTION, gate_up 3000x1024*8, down 1024x1500*8, moe 16/4 256x1024*4",
    );
    check(
        config(
            json!({"num_experts": 16, "moe_topk": 4, "moe_intermediate_size": [512, 512, 512, 512, 512, 512, 64, 64]}),
        ),
        "ATTENTION, moe 16/4 32x1024*2, moe 16/4 256x1024*6",
    );
}

#[test]
fn families_with_two_dense_layers_and_shared_experts() {
    for fields in [
        json!({"n_routed_experts": 16, "num_experts_per_tok": 4, "n_shared_experts": 2, "first_k_dense_replace": 2}),
        json!({"n_routed_experts": 16, "num_experts_per_tok": 4, "n_shared_experts": 2, "moe_layer_freq": [0, 1, 1, 0, 1, 1, 1, 1]}),
        json!({"moe_num_experts": 16, "moe_k": 4, "moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_end_index": 6}),
        json!({"moe_num_experts": 16, "moe_k": 4, "moe_num_shared_experts": 2, "moe_layer_start_index": 2, "moe_layer_end_index": -1}),
        json!({"moe_num_experts": 16, "moe_top_k": 4, "share_expert_dim": 1024, "moe_layers_enum": "1,2,3,4,5,6"}),
        json!({"num_experts": 16, "num_experts_per_tok": 4, "num_shared_experts": 1, "moe_shared_expert_intermediate_size": 1024, "num_dense_layers": 2}),
        json!({"num_experts": 16, "num_experts_per_tok": 4, "shared_expert_intermediate_size": 1024, "mlp_only_layers": [0, 7]}),
        json!({"num_experts": 16, "num_experts_per_token": 4, "num_shared_experts": 2,
            "mlp_layer_types": ["dense", "dense", "sparse", "sparse", "sparse", "sparse", "sparse", "sparse"]}),
    ] {
        let mut config = config(fields);
        (config["intermediate_size"], config["moe_intermediate_size"]) = (3000.into(), 512.into());
        check(
            config,
            "ATTENTION, gate_up 3000x1024*2, down 1024x1500*2, shared_gate_up 1024x1024*6, shared_down 1024x512*6, moe 16/4 256x1024*6",
        );
    }
}

#[test]
fn hybrids() {
    check(
        config(json!({"intermediate_size": 512, "num_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2,
            "expert_layer_offset": 1, "attn_layer_period": 8, "attn_layer_offset": 4, "mamba_d_state": 16, "mamba_expand": 2})),
        "qkv 1536x1024*1, o 1024x512*1, mamba_in 2048x1024*7, mamba_out 1024x1024*7, gate_up 512x1024*4, down 1024x256*4, \
         moe 16/2 256x1024*4",
    );
    check(
        config(
            json!({"intermediate_size": 512, "mamba_d_state": 16, "mamba_d_ssm": 512, "mamba_n_heads": 4, "mamba_n_groups": 1}),
        ),
        "ATTENTION, mamba_in 546x1024*8, mamba_out 1024x256*8, gate_up 512x1024*8, down 1024x256*8",
    );
    check(
        config(
            json!({"block_ff_dim": 3000, "block_auto_adjust_ff_dim": true, "block_multiple_of": 256, "conv_L_cache": 3,
            "full_attn_idxs": [2, 5]}),
        ),
        "qkv 1536x1024*2, o 1024x512*2, conv_in 1536x1024*6, conv_out 1024x512*6, gate_up 2048x1024*8, down 1024x1024*8",
    );
    check(
        config(json!({"hybrid_override_pattern": "M-M*ME-E", "mlp_hidden_act": "relu2", "intermediate_size": 512,
            "ssm_state_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2,
            "n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "moe_latent_size": 128})),
        "qkv 1536x1024*1, o 1024x512*1, mamba_in 290x1024*3, mamba_out 1024x128*3, up 256x1024*2, down 1024x256*2, \
         latent_in 128x1024*2, latent_out 1024x128*2, moe 16/2 32x128*2",
    );
    let unknown = config(json!({"intermediate_size": 512, "linear_attn_config": {"full_attn_layers": [4, 8]}}));
    assert!(model(&unknown).notes()[0].contains("linear-attention layers"));
    check(unknown, "qkv 1536x1024*2, o 1024x512*2, gate_up 512x1024*8, down 1024x256*8");
}

#[test]
fn kinds_of_attention() {
    let check_attention = |mut fields: Value, expected: &str| {
        fields["intermediate_size"] = 512.into();
        check(config(fields), &format!("{expected}, gate_up 512x1024*8, down 1024x256*8"));
    };
    check_attention(json!({"share_q_dim": 256, "head_dim": 64}), "qkv_a 384x1024*8, q_b 256x256*8, o 1024x256*8");
    check_attention(json!({"model_type": "deepseek_v2", "use_mla": false, "v_head_dim": 0}), ATTENTION);
    check_attention(
        json!({"model_type": "deepseek_v2"}),
        "q 768x1024*8, kv_a 576x1024*8, kv_b 1024x512*8, o 1024x512*8",
    );
    check_attention(
        json!({"num_key_value_heads": 2, "swa_num_key_value_heads": 4, "v_head_dim": 64, "hybrid_layer_pattern": [0, 1, 1, 1, 0, 1, 1, 1]}),
        "qkv 704x1024*2, qkv 896x1024*6, o 1024x256*8",
    );
}

#[test]
fn the_language_model_is_found_however_it_is_nested() {
    let (text, other) = (config(json!({"intermediate_size": 512})), json!({"hidden_size": 8, "num_experts": 4}));
    for (top, section) in [
        (
            json!({"talker_config": other, "thinker_config": {"audio_config": other, "text_config": text}}),
            "thinker_config.text_config",
        ),
        (json!({"hidden_size": 8, "vision_config": other, "language_config": text}), "language_config"),
        (json!({"vision_config": other, "backbone": text}), "backbone"),
    ] {
        assert_eq!(model(&top).section(), Some(section));
        check(top, "ATTENTION, gate_up 512x1024*8, down 1024x256*8");
    }
    let ambiguous = json!({"a": other, "b": text}).to_string();
    let mut overrides = Overrides::default();
    assert!(Model::from_json("test", &ambiguous, &overrides).unwrap_err().to_string().contains("language_section"));
    overrides.set("language_section=b").unwrap();
    assert_eq!(Model::from_json("test", &ambiguous, &overrides).unwrap().hidden_size().unwrap(), 1024);
}

#[test]
fn engines_lay_out_experts_by_their_own_conventions() {
    let glm =
        model(&config(json!({"architectures": ["Glm4MoeForCausalLM"], "n_routed_experts": 10, "n_shared_experts": 1,
        "num_experts_per_tok": 2, "moe_intermediate_size": 512})));
    let shapes = |tp, ep, conventions| {
        let layers = glm.moe_layers(parallel(tp, ep), conventions).map_err(|error| error.to_string())?;
        Ok(layers.iter().map(|m| (m.local_experts, m.global_experts, m.top_k, m.width, m.ranks)).collect::<Vec<_>>())
    };
    assert_eq!(shapes(8, 1, Vllm), Ok(vec![(10, 10, 2, 64, 8)]));
    assert_eq!(shapes(8, 1, Sglang), Ok(vec![(11, 11, 3, 64, 8)]));
    assert_eq!(shapes(8, 2, Sglang), Ok(vec![(5, 10, 2, 128, 8)]));
    assert_eq!(shapes(8, 8, Vllm), Ok(vec![(2, 10, 2, 512, 2), (1, 10, 2, 512, 6)]));
    assert_eq!(shapes(8, 8, Sglang), Err("10 experts do not divide by 8; choose another --ep-size".to_owned()));
    assert!(shapes(16, 16, Vllm).is_err());
}

#[test]
fn lora_and_mot_take_their_own_layers() {
    let bagel = Model::load("BAGEL-7B-MoT", &Overrides::default()).unwrap();
    assert!(bagel.is_mot());
    let mot: Vec<_> = bagel.mot_layers(Parallel::SINGLE).unwrap().iter().map(|l| (l.kind, l.n, l.k)).collect();
    assert_eq!(mot, [(LayerKind::Qkv, 4608, 3584), (LayerKind::O, 3584, 3584)]);

    let qwen = Model::load("Qwen3-0.6B", &Overrides::default()).unwrap();
    let slices: Vec<_> = qwen.lora_layers(parallel(16, 1)).unwrap().into_iter().map(|layer| layer.slices).collect();
    assert_eq!(slices, [vec![128, 128, 128], vec![1024], vec![192, 192], vec![1024]]);
}

#[test]
fn newer_kinds_of_attention() {
    let served = |mut fields: Value, conventions| {
        (fields["intermediate_size"], fields["quantization_config"]) = (512.into(), block_fp8());
        let layers = model(&config(fields)).served_layers(parallel(2, 1), conventions).unwrap();
        in_blocks(&layers).replace("gate_up 512x1024, down 1024x256", "MLP")
    };
    let grouped = json!({"model_type": "deepseek_v4", "q_lora_rank": 256, "head_dim": 512, "o_lora_rank": 384, "o_groups": 4,
        "index_n_heads": 6, "index_head_dim": 128});
    assert_eq!(served(grouped, Sglang), "qkv_a 768x1024, q_b 2048x256, o 1024x768, index_q 768x256, MLP");

    let mut sparse =
        json!({"model_type": "deepseek_v2", "q_lora_rank": 256, "index_n_heads": 6, "index_head_dim": 128});
    let has_key = |config: &Value| [Vllm, Sglang].map(|engine| served(config.clone(), engine).contains("index_k"));
    assert_eq!(has_key(&sparse), [false, true]);
    sparse["indexer_rope_interleave"] = true.into();
    assert_eq!(has_key(&sparse), [false, false]);

    assert_eq!(served(json!({"model_type": "minicpm5"}), Vllm), "qkv 2048x1024, o 1024x512, MLP");

    // vLLM converts this family's latent attention to 16 bits, and fuses more of its delta attention.
    let delta = json!({"model_type": "glm5_next", "linear_attn_config": {"full_attn_layers": [0], "num_heads": 4}});
    assert_eq!(served(delta.clone(), Vllm), "qkv 1026x1024, o 1024x256, MLP, kda_gate_b 256x128");
    assert_eq!(
        served(delta, Sglang),
        "qkv 768x1024, qkv_a 2048x1024, q_b 1024x1536, kv_b 2048x512, o 1024x256, o 1024x1024, MLP, \
         kda_gate_a 128x1024, kda_gate_b 256x128"
    );
    assert!(model(&config(json!({"model_type": "dots3_note"}))).notes()[0].contains("the attention layers"));
}

#[test]
fn experts_have_a_width_an_activation_and_a_bias_of_their_own() {
    for (fields, expected) in [
        (json!({"hidden_act": "swish"}), (1024, "silu", false)),
        (json!({"moe_hidden_size": 512}), (512, "silu", false)),
        (json!({"swiglu_limit": 10.0}), (1024, "clamped silu", false)),
        (json!({"model_type": "gemma4_text"}), (1024, "gelu_tanh", false)),
        (json!({"model_type": "gpt_oss", "hidden_act": "silu"}), (1024, "swigluoai", true)),
    ] {
        let moe = model(&with_experts(fields)).moe_layers(Parallel::SINGLE, Vllm).unwrap().remove(0);
        assert_eq!((moe.hidden, &*moe.activation, moe.bias), expected);
    }
}

#[test]
fn lora_adapts_the_mixers_that_sglang_can_size() {
    let mixers = |fields: Value| {
        let layers = model(&config(fields)).lora_layers(parallel(2, 1)).unwrap().into_iter();
        let mixers = layers.filter(|layer| (LayerKind::GdnQkvz..=LayerKind::MambaOut).contains(&layer.kind));
        mixers.map(|layer| (layer.k, layer.slices)).collect::<Vec<_>>()
    };
    let mut delta = json!({"model_type": "qwen3_5_text", "intermediate_size": 512, "full_attention_interval": 4,
        "linear_num_key_heads": 2, "linear_key_head_dim": 64, "linear_num_value_heads": 6, "linear_value_head_dim": 64});
    assert_eq!(mixers(delta.clone()), [(1024, vec![64, 64, 192, 192]), (192, vec![1024])]);
    delta["model_type"] = "qwen3_next".into();
    assert_eq!(mixers(delta), []);
    let mamba = json!({"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "ssm_state_size": 16,
        "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2});
    assert_eq!(mixers(mamba), [(1024, vec![128, 128]), (128, vec![1024])]);
}
