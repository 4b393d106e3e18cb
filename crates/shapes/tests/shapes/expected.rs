//! Published configs against the shapes worked out from the engines' source.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tiletune_shapes::{Conventions, Error, Linear, Model, MoeLayer, Overrides, Parallel, QuantFormat, Scales};

use crate::parallel;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/models")
}

fn expected() -> Value {
    serde_json::from_slice(&std::fs::read(folder().join("expected.json")).expect("the shared folder")).unwrap()
}

fn load(source: impl AsRef<Path>) -> Model {
    Model::load(source.as_ref().to_str().unwrap(), &Overrides::default()).unwrap()
}

/// Holds `answer` to every layout in `layouts`, and returns how many there were.
fn check(name: &str, layouts: &Value, answer: impl Fn(Parallel) -> Result<Value, Error>) -> usize {
    let layouts = layouts.as_object().into_iter().flatten();
    let one = |(layout, expected): (&String, &Value)| {
        let ranks = layout[2..].parse().unwrap();
        let mut expected = expected.as_object().unwrap().clone();
        expected.retain(|key, _| key != "file" && key != "shipped");
        match answer(parallel(ranks, if layout.starts_with("ep") { ranks } else { 1 })) {
            Err(Error::Layout(_)) if expected.contains_key("error") => {}
            answer => assert_eq!(answer.map_err(|error| error.to_string()), Ok(expected.into()), "{name} {layout}"),
        }
    };
    layouts.map(one).count()
}

fn by_kind(layers: Vec<Linear>, describe: fn(&Linear) -> Value) -> Value {
    layers.iter().map(|layer| (layer.kind.as_str(), describe(layer))).collect()
}

fn n_and_k(layer: &Linear) -> Value {
    json!([layer.n, layer.k])
}

fn moe_key(layers: &[MoeLayer], conventions: Conventions) -> Value {
    let moe = &layers[0];
    let quantization = moe.quantization.as_ref().filter(|stored| !matches!(stored.format, QuantFormat::Other(_)));
    let dtype = quantization.map(|stored| stored.format.to_string());
    let sglang = conventions == Conventions::Sglang;
    let n = if sglang && dtype.as_deref() == Some("int4_w4a16") { moe.width / 2 } else { moe.width };
    let mut key =
        json!({"E": moe.local_experts, "N": n, "top_k": moe.top_k, "dtype": dtype, "block_shape": moe.block_shape});
    if sglang && quantization.is_some_and(|stored| stored.scales == Scales::Channel) {
        key["per_channel_quant"] = true.into();
    }
    if moe.fused_shared > 0 {
        key["fused_shared"] = moe.fused_shared.into();
    }
    if let Some(other) = layers.get(1) {
        key["E_other_ranks"] = other.local_experts.into();
    }
    key
}

#[test]
#[ignore = "needs ../shared"]
fn every_model_engine_and_layout_matches() {
    let mut checked = 0;
    for (name, expected) in expected()["models"].as_object().unwrap() {
        let model = load(folder().join(name));
        assert_eq!(model.section(), expected["section"].as_str(), "{name}");
        assert_eq!((model.is_moe().unwrap(), model.is_mot()), (!expected["moe"].is_null(), false), "{name}");
        assert!(model.activation_dtype().is_ok() && model.notes().is_empty(), "{name}");
        let quant = model.quantization().unwrap().map(|stored| match (stored.format, stored.scales) {
            (QuantFormat::Fp8W8a8, Scales::Block(_)) => "fp8_block".into(),
            (QuantFormat::Fp8W8a8, Scales::Tensor) => "fp8_tensor".into(),
            (QuantFormat::Fp8W8a8, Scales::Channel) => "fp8_channel".into(),
            (QuantFormat::Int4W4a16, _) => "int4".into(),
            (other, _) => other.to_string(),
        });
        assert_eq!(quant.as_deref(), expected["quant"].as_str(), "{name}");

        checked += check(name, &expected["linear"], |parallel| Ok(by_kind(model.linear_layers(parallel)?, n_and_k)));
        checked += check(name, &expected["lora"], |parallel| {
            Ok(by_kind(
                model.lora_layers(parallel)?,
                |l| json!({"shrink_K": l.k, "expand_dim": l.n, "slices": l.slices}),
            ))
        });
        for (engine, conventions) in [("vllm", Conventions::Vllm), ("sglang", Conventions::Sglang)] {
            checked += check(name, &expected["moe"][engine], |parallel| {
                let layers = model.moe_layers(parallel, conventions)?;
                assert_eq!(
                    json!([layers[0].hidden, layers[0].gated]),
                    json!([expected["moe"]["hidden"], expected["moe"]["gated"]])
                );
                assert_eq!(layers.iter().map(|layer| layer.ranks).sum::<u32>(), parallel.tp());
                Ok(moe_key(&layers, conventions))
            });
        }
    }
    assert!(checked >= 350, "only {checked} layouts");
}

#[test]
#[ignore = "needs ../shared"]
fn presets_match_the_published_models() {
    for preset in Model::presets() {
        let published = match preset {
            "Mixtral-8x7B" => "Mixtral-8x7B-v0.1",
            "BAGEL-7B-MoT" => "InternVL3-8B",
            same => same,
        };
        let answers = |model: Model| {
            let moe = model.moe_layers(parallel(4, 1), Conventions::Sglang).unwrap();
            (model.linear_layers(parallel(4, 1)).unwrap(), moe, model.activation_dtype().unwrap())
        };
        assert_eq!(answers(load(preset)), answers(load(folder().join(published))), "{preset}");
    }
    let bagel = load("BAGEL-7B-MoT");
    let layouts = &expected()["mot"]["BAGEL-7B-MoT"]["linear"];
    assert_eq!(check("BAGEL", layouts, |parallel| Ok(by_kind(bagel.linear_layers(parallel)?, n_and_k))), 4);
}
