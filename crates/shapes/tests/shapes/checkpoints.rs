//! What a checkpoint's index and headers decide.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tiletune_shapes::Conventions::Vllm;
use tiletune_shapes::{Model, Overrides, Parallel, Scales};

use crate::{block_fp8, config, expert_formats, in_blocks, parallel, summary};

/// A tensor's name within a layer, its type and its shape.
type Tensor = (&'static str, &'static str, &'static [u32]);

/// A model of two layers, each with these tensors. They are in a shard that ends after its header, or in an index.
fn folder(mut fields: Value, tensors: &[Tensor], has_headers: bool) -> TempDir {
    (fields["num_hidden_layers"], fields["num_experts_per_tok"]) = (2.into(), 2.into());
    let (folder, mut header, mut index) = (tempfile::tempdir().unwrap(), Map::new(), Map::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for (root, layer) in [("model", 0), ("model", 1), ("model", 2), ("visual", 0)] {
        for (name, dtype, shape) in tensors {
            let dtype = if root == "model" && layer < 2 { dtype } else { "BF16" };
            header.insert(format!("{root}.layers.{layer}.{name}"), json!({"dtype": dtype, "shape": shape}));
            index.insert(format!("{root}.layers.{layer}.{name}"), "model-1.safetensors".into());
        }
    }
    let header = Value::from(header).to_string();
    let (name, bytes) = match has_headers {
        true => ("model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()),
        false => ("model.safetensors.index.json", json!({"weight_map": index}).to_string().into_bytes()),
    };
    fs::write(folder.path().join(name), bytes).unwrap();
    fs::write(folder.path().join("config.json"), config(fields).to_string()).unwrap();
    folder
}

fn load(folder: &TempDir) -> Model {
    Model::load(folder.path().to_str().unwrap(), &Overrides::default()).unwrap()
}

fn fp8_model() -> Value {
    json!({"num_experts": 4, "moe_intermediate_size": 256, "quantization_config": block_fp8()})
}

#[test]
fn an_index_tells_which_layers_are_quantised() {
    let tensors: [Tensor; 4] = [
        ("self_attn.q_proj.weight", "", &[]),
        ("self_attn.o_proj.weight", "", &[]),
        ("self_attn.o_proj.weight_scale_inv", "", &[]),
        ("mlp.experts.0.down_proj.weight", "", &[]),
    ];
    let model = load(&folder(fp8_model(), &tensors, false));
    assert_eq!(in_blocks(&model.linear_layers(Parallel::SINGLE).unwrap()), "o 1024x1024");
    assert_eq!(expert_formats(&model), "plain*2");
    // With no scale anywhere, it may be that scales are named in another way.
    assert_eq!(expert_formats(&load(&folder(fp8_model(), &tensors[3..], false))), "fp8_w8a8*2");
}

#[test]
fn headers_tell_the_format_whatever_the_config_says() {
    const DOWN: &str = "mlp.experts.0.down_proj.weight";
    const SCALE: &str = "mlp.experts.0.down_proj.weight_scale";
    let cases: [([Tensor; 2], &str, Option<Scales>); 7] = [
        ([(DOWN, "BF16", &[1024, 256]), ("norm.weight", "BF16", &[1024])], "plain*2", None),
        ([(DOWN, "F8_E4M3", &[1024, 256]), (SCALE, "F32", &[8, 2])], "fp8_w8a8*2", Some(Scales::Block([128, 128]))),
        ([(DOWN, "F8_E4M3", &[1024, 256]), (SCALE, "F32", &[16, 4])], "fp8_w8a8*2", Some(Scales::Block([64, 64]))),
        ([(DOWN, "F8_E4M3", &[1024, 256]), (SCALE, "F32", &[1024, 1])], "fp8_w8a8*2", Some(Scales::Channel)),
        ([(DOWN, "F8_E4M3", &[1024, 256]), (SCALE, "U8", &[1024, 8])], "mxfp8*2", Some(Scales::Group(32))),
        ([(DOWN, "I8", &[1024, 128]), (SCALE, "F8_E8M0", &[1024, 8])], "mxfp4*2", Some(Scales::Group(32))),
        ([(DOWN, "U8", &[1024, 128]), (SCALE, "F8_E4M3", &[1024, 16])], "nvfp4*2", Some(Scales::Group(16))),
    ];
    for (tensors, formats, scales) in cases {
        let model = load(&folder(fp8_model(), &tensors, true));
        let moe = model.moe_layers(Parallel::SINGLE, Vllm).unwrap().remove(0);
        assert_eq!(
            (&*expert_formats(&model), moe.quantization.map(|stored| stored.scales), moe.width),
            (formats, scales, 256)
        );
    }
}

#[test]
fn headers_give_the_sizes_that_a_config_spells_in_a_new_way() {
    let unknown = json!({"intermediate_size": 4096, "expert_count": 3, "expert_span": 384, "head_dim": 64});
    let attention: [Tensor; 4] = [
        ("attn.q_proj.weight", "BF16", &[1024, 1024]),
        ("attn.k_proj.weight", "BF16", &[128, 1024]),
        ("attn.o_proj.weight", "BF16", &[1024, 512]),
        ("ffn.shared.w2.weight", "BF16", &[1024, 640]),
    ];
    let experts: [&[Tensor]; 3] = [
        &[("ffn.experts.0.w2.weight", "BF16", &[512, 384]), ("ffn.experts.2.w2.weight", "BF16", &[512, 384])],
        &[("ffn.experts.down_proj", "BF16", &[3, 512, 384]), ("ffn.experts.gate_up_proj", "BF16", &[3, 768, 512])],
        &[("ffn.experts.down_proj", "BF16", &[3, 384, 512]), ("ffn.experts.gate_up_proj", "BF16", &[3, 512, 768])],
    ];
    for experts in experts {
        let model = load(&folder(unknown.clone(), &[&attention, experts].concat(), true));
        assert_eq!(
            summary(&model, parallel(2, 1), Vllm),
            "qkv 640x1024*2, o 1024x256*2, latent_in 512x1024*2, latent_out 1024x512*2, shared_gate_up 640x1024*2, \
             shared_down 1024x320*2, moe 3/2 192x512*2"
        );
    }

    let (folder, mut overrides) = (folder(unknown, experts[0], true), Overrides::default());
    overrides.moe_intermediate_size = Some(64);
    let model = Model::load(folder.path().to_str().unwrap(), &overrides).unwrap();
    assert_eq!(model.moe_layers(Parallel::SINGLE, Vllm).unwrap()[0].width, 64);
}

#[test]
fn a_weight_that_no_rule_describes_is_planned_whole_and_named() {
    let tensors: [Tensor; 2] =
        [("self_attn.g_proj.weight", "F8_E4M3", &[384, 1024]), ("self_attn.g_proj.weight_scale_inv", "F32", &[3, 8])];
    let model = load(&folder(fp8_model(), &tensors, true));
    let lists = |layout| in_blocks(&model.linear_layers(layout).unwrap()).contains("other 384x1024");
    assert_eq!([lists(Parallel::SINGLE), lists(parallel(2, 1))], [true, false]);
    assert!(model.notes()[0].contains("self_attn.g_proj (384x1024)"), "{:?}", model.notes());
}

#[test]
fn a_shard_that_cannot_be_read_leaves_the_config_to_decide() {
    let folder = folder(fp8_model(), &[], true);
    for contents in [&b"version https://git-lfs.example/spec/v1"[..], b"", b"\x09\0\0\0\0\0\0\0{\"cut\": {"] {
        fs::write(folder.path().join("model.safetensors"), contents).unwrap();
        let model = load(&folder);
        assert!(model.notes()[0].starts_with("cannot read model.safetensors"));
        assert_eq!(expert_formats(&model), "fp8_w8a8*2");
    }
}
