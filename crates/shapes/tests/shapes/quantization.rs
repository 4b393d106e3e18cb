use serde_json::{Value, json};
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::QuantFormat::*;
use tiletune_shapes::{Model, Parallel, Quantization, Scales};

use crate::{block_fp8, expert_formats, in_blocks, model, parallel, with_experts};

fn quantised(quantization: Value) -> Model {
    model(&with_experts(json!({"quantization_config": quantization})))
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
        (json!({"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}), Fp8W8a8, Scales::Tensor, false),
        (json!({"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 64, "block_size_in": 128}), Fp8W8a8, Scales::Block([64, 128]), false),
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
        (json!(["gate", "lm_head", "re:.*mlp.gate$", "visual*"]), ""),
        (every_layer("vision_model.model.layers.#.self_attn.q_proj"), ""),
        (every_layer("language_model.model.layers.#.self_attn.o_proj"), "o"),
        (every_layer("model.layers.#.self_attn*"), "qkv o"),
        (json!(["model.layers.*.self_attn"]), "qkv o"),
        (json!(["model.layers.0."]), "qkv o gate_up down"),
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
    assert_eq!((blocks(16, Vllm), blocks(16, Sglang)), (Some([[128, 128]; 2]), None));
}

#[test]
fn lists_are_matched_against_each_familys_own_module_names() {
    let nvfp4 = |family: &str, ignored: Value| {
        let stated = json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored});
        expert_formats(&model(&with_experts(json!({"model_type": family, "quantization_config": stated}))))
    };
    for (family, ignored, expected) in [
        ("qwen3_moe", json!(["model.layers.3.mlp*"]), "nvfp4*6 plain*1"),
        ("gemma4", json!(["model.layers.3.mlp*"]), "nvfp4*7"),
        ("gemma4", json!(["*.layers.3.experts*"]), "nvfp4*6 plain*1"),
        ("mixtral", json!(["*mlp*"]), "nvfp4*7"),
        ("new", json!(["model.layers.7.block_sparse_moe.experts"]), "nvfp4*6 plain*1"),
        ("qwen3_moe", json!(["*.mlp.shared_expert*", "*.mlp.gate", "mtp.layers.1*"]), "nvfp4*7"),
        ("qwen3_moe", json!([r"re:^(?!.*mlp\.experts).*"]), "nvfp4*7"),
        ("qwen3_moe", json!([r"re:.*\.[12]\.mlp\.(?<!shared_)experts"]), "plain*2 nvfp4*5"),
    ] {
        assert_eq!(nvfp4(family, ignored.clone()), expected, "{family} {ignored}");
    }

    // compressed-tensors takes a plain name for that module alone.
    let mut stated = compressed(json!({"type": "float", "num_bits": 8, "strategy": "channel"}), json!({"num_bits": 8}));
    stated["ignore"] = json!(["model.layers.2.mlp", "model.layers.3.mlp.experts.0.down_proj"]);
    assert_eq!(expert_formats(&quantised(stated.clone())), "fp8_w8a8*6 plain*1");
    stated["ignore"] = json!(["re:(oops"]);
    assert!(quantised(stated).quantization().unwrap_err().to_string().contains("\"(oops\", which is no regular"));
}

#[test]
fn experts_may_be_in_another_format_than_the_linear_layers() {
    let mixed = |outer: Value, inner: Value| {
        let mut config = with_experts(outer);
        config["quantization_config"] = block_fp8();
        config["quantization_config"].as_object_mut().unwrap().extend(inner.as_object().unwrap().clone());
        let model = model(&config);
        assert!(
            in_blocks(&model.linear_layers(Parallel::SINGLE).unwrap()).ends_with("shared_down 1024x768"),
            "{config}"
        );
        expert_formats(&model)
    };
    let converted = json!({"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "ignore": ["*shared_experts*"]});
    for (outer, inner, expected) in [
        (json!({"expert_dtype": "fp4"}), json!({}), "mxfp4*7"),
        (json!({}), json!({"expert_dtype": "fp4"}), "mxfp4*7"),
        (json!({}), json!({"store_dtype": "mxfp4"}), "mxfp4*7"),
        (json!({}), json!({"routed_experts_quant_method": "mxfp4"}), "mxfp4*7"),
        (json!({"model_type": "deepseek_v4"}), json!({}), "mxfp4*7"),
        (json!({"model_type": "deepseek_v4", "expert_dtype": "fp8"}), json!({}), "fp8_w8a8*7"),
        (json!({}), converted, "nvfp4*7"),
        (json!({}), json!({"quant_method": "w4afp8"}), "int4_w4a8*7"),
    ] {
        assert_eq!(mixed(outer, inner), expected);
    }

    let model = quantised(json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"},
        "model.layers.2.self_attn.o_proj": {"quant_algo": "FP8_PB_WO"},
    }}));
    assert_eq!(expert_formats(&model), "nvfp4*1 plain*6");
    assert_eq!(in_blocks(&model.linear_layers(Parallel::SINGLE).unwrap()), "o 1024x1024");
    let widths = json!({"model.layers.1.mlp.experts": {"bits": 8}, ".*layers.2.mlp.*": {"bits": 16}});
    let model = quantised(json!({"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": widths}));
    assert_eq!(expert_formats(&model), "int8_w8a16*1 plain*1 int4_w4a16*5");
}

#[test]
fn a_server_may_quantise_as_it_loads() {
    let loaded = |stated: Value, method| quantised(stated).loaded_with(method).map_err(|error| error.to_string());
    for (stated, method, expected) in [
        (Value::Null, "fp8", "fp8_w8a8*7"),
        (Value::Null, "experts_int8", "int8_w8a16*7"),
        (Value::Null, "mxfp4", "mxfp4*7"),
        (block_fp8(), "fp8", "fp8_w8a8*7"),
        (block_fp8(), "nvfp4_online", "nvfp4*7"),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 64}), "moe_wna16", "int4_w4a16*7"),
    ] {
        assert_eq!(expert_formats(&loaded(stated, method).unwrap()), expected, "{method}");
    }
    let by_block = loaded(Value::Null, "fp8_per_block").unwrap();
    let moe = by_block.moe_layers(parallel(4, 1), Vllm).unwrap().remove(0);
    assert_eq!((moe.width, moe.block_shape), (256, Some([128, 128])));
    assert!(by_block.moe_layers(parallel(4, 1), Sglang).unwrap_err().to_string().contains("is vLLM's"));
    for (stated, method, message) in [
        (Value::Null, "fp8_per_blok", "did you mean fp8_per_block?"),
        (Value::Null, "awq", "states no quantisation"),
        (block_fp8(), "fp8_per_tensor", "do not convert"),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 64}), "fp8", "weights in int4_w4a16"),
    ] {
        assert!(loaded(stated, method).unwrap_err().contains(message), "{method}");
    }
}

#[test]
fn each_loader_has_its_own_way_with_a_cut_block() {
    let shard = |stated: Value, tp| {
        let moe = quantised(stated).moe_layers(parallel(tp, 1), Vllm).map_err(|error| error.to_string())?.remove(0);
        Ok::<_, String>((moe.width, moe.block_shape))
    };
    assert_eq!(shard(block_fp8(), 16), Ok((128, Some([128, 128]))));
    let blocks = json!({"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]});
    let blocks = compressed(blocks, json!({"num_bits": 8}));
    assert_eq!(shard(blocks.clone(), 2), Ok((384, Some([128, 128]))));
    assert!(shard(blocks, 4).unwrap_err().contains("192 columns on each rank do not fit scale blocks of 128x128"));
    let groups = compressed(json!({"num_bits": 4, "group_size": 128}), Value::Null);
    assert!(shard(groups, 4).unwrap_err().contains("scale groups of 128"));
}
