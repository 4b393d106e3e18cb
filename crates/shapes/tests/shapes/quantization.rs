use serde_json::{Value, json};
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::QuantFormat::*;
use tiletune_shapes::{Model, Parallel, Quantization, Scales};

use crate::{config, model, parallel};

fn quantised(quantization: Value) -> Model {
    model(&config(
        json!({"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768, "n_shared_experts": 1,
        "intermediate_size": 2048, "first_k_dense_replace": 1, "quantization_config": quantization}),
    ))
}

fn compressed(weights: Value, activations: Value) -> Value {
    json!({"quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights, "input_activations": activations}}})
}

#[test]
fn each_tools_config_is_read() {
    let eight = json!({"num_bits": 8});
    #[rustfmt::skip]
    let cases = [
        (json!({"quant_method": "fp8"}), Fp8W8a8, Scales::Tensor, false),
        (json!({"quant_method": "fp8", "weight_block_size": [64, 128.0]}), Fp8W8a8, Scales::Block([64, 128]), false),
        (json!({"quant_method": "fbgemm_fp8"}), Fp8W8a8, Scales::Channel, false),
        (json!({"quant_method": "w8a8_int8"}), Int8W8a8, Scales::Channel, false),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": true}), Int4W4a16, Scales::Group(64), false),
        (json!({"bits": 8, "group_size": -1, "sym": false}), Int8W8a16, Scales::Channel, true),
        (json!({"quant_method": "gptq", "bits": 3, "group_size": 64}), Other("int3_w3a16".into()), Scales::Group(64), false),
        (json!({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 128}), Int4W4a16, Scales::Group(128), true),
        (json!({"quantization": {"quant_algo": "NVFP4"}}), Other("nvfp4".into()), Scales::Group(16), false),
        (json!({"quant_method": "bitsandbytes"}), Other("bitsandbytes".into()), Scales::Unknown, false),
        (json!({"quant_method": "quark", "global_quant_config": {"input_tensors": {}, "weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}}), Fp8W8a8, Scales::Channel, false),
        (compressed(json!({"type": "int", "num_bits": 8, "strategy": "channel"}), eight.clone()), Int8W8a8, Scales::Channel, false),
        (compressed(json!({"type": "float", "num_bits": 8, "strategy": "block", "block_structure": "128x128"}), eight), Fp8W8a8, Scales::Block([128, 128]), false),
        (compressed(json!({"type": "float", "num_bits": 8, "strategy": "tensor"}), Value::Null), Fp8W8a16, Scales::Tensor, false),
        (compressed(json!({"type": "int", "num_bits": 4, "group_size": 32, "symmetric": false}), Value::Null), Int4W4a16, Scales::Group(32), true),
    ];
    for (stated, format, scales, zero_points) in cases {
        let read = quantised(stated).quantization().unwrap().unwrap();
        assert_eq!((read.format, read.scales, read.zero_points), (format, scales, zero_points));
    }
    assert_eq!(quantised(json!({"quant_algo": null, "kv_cache_quant_algo": "FP8"})).quantization().unwrap(), None);
}

#[test]
fn layers_that_a_config_spares_are_not_quantised() {
    let spared = |stated: Value| {
        let model = quantised(stated);
        let linear = model.linear_layers(Parallel::SINGLE).unwrap();
        let experts = model.moe_layers(Parallel::SINGLE, Vllm).unwrap()[0].quantization.is_none().then_some("experts");
        let linear = linear.iter().filter(|layer| layer.quantization.is_none()).map(|layer| layer.kind.as_str());
        linear.chain(experts).collect::<Vec<_>>().join(" ")
    };
    let every_layer = |name: &str| Value::from_iter((0..8).map(|index| name.replace('#', &index.to_string())));
    for (ignored, expected) in [
        (json!(["gate", "lm_head", "re:.*mlp.gate$", "visual*", "model.layers.4.self_attn.q_proj"]), ""),
        (every_layer("vision_model.model.layers.#.self_attn.q_proj"), ""),
        (every_layer("language_model.model.layers.#.self_attn.o_proj"), "o"),
        (every_layer("model.layers.#.self_attn*"), "qkv o"),
        (json!(["model.layers.*.self_attn"]), "qkv o"),
        (json!(["model.layers.0."]), "gate_up down"),
        (json!(["re:.*shared_experts.*"]), "shared_gate_up shared_down"),
        (json!(["mlp.experts"]), "experts"),
    ] {
        assert_eq!(spared(json!({"quant_method": "fp8", "ignored_layers": ignored})), expected);
    }
    assert_eq!(
        spared(json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"-:.*attn.*": {}}})),
        "qkv o"
    );
    let mut targeted = compressed(json!({"num_bits": 8}), Value::Null);
    targeted["config_groups"]["g"]["targets"] = json!(["re:.*mlp.*"]);
    assert_eq!(spared(targeted), "qkv o");
}

#[test]
fn scale_blocks_split_with_the_experts() {
    let block_fp8 = Quantization::new(Fp8W8a8, Scales::Block([128, 128]));
    let model = quantised(Value::Null).with_quantization(Some(block_fp8));
    let blocks = |tp, conventions| {
        let moe = model.moe_layers(parallel(tp, 1), conventions).ok()?.remove(0);
        Some([moe.block_shape?, moe.down_block_shape?])
    };
    assert_eq!(blocks(2, Sglang), Some([[128, 128]; 2]));
    assert_eq!(blocks(4, Vllm), Some([[64, 64]; 2]));
    assert_eq!(blocks(8, Sglang), Some([[32, 128], [128, 32]]));
    assert_eq!((blocks(16, Vllm), blocks(16, Sglang)), (None, None));
}
