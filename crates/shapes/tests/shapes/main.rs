//! The crate's integration tests, in one binary.

mod bad_input;
mod checkpoints;
mod expected;
mod families;
mod layouts;
mod quantization;
mod sources;

use serde_json::{Value, json};
use tiletune_shapes::{Conventions, Linear, Model, Overrides, Parallel, Quantization};

/// A small invented model: `fields` over a trunk of 8 layers, 1024 wide, with 8 heads.
fn config(fields: Value) -> Value {
    let mut config = json!({"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 8});
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

fn model(config: &Value) -> Model {
    Model::from_json("test", config.to_string(), &Overrides::default()).unwrap()
}

fn parallel(tp: u32, ep: u32) -> Parallel {
    Parallel::new(tp, ep).unwrap()
}

/// A rank's layers in brief: `KIND NxK*COUNT` for each linear one, then `moe EXPERTS/TOP_K WIDTHxHIDDEN*COUNT`.
fn summary(model: &Model, parallel: Parallel, conventions: Conventions) -> String {
    let count = |count: Option<u32>| count.map(|count| format!("*{count}")).unwrap_or_default();
    let linear = model.linear_layers(parallel).unwrap();
    let moe = model.moe_layers(parallel, conventions).unwrap();
    let linear = linear.iter().map(|l| format!("{} {}x{}{}", l.kind, l.n, l.k, count(l.count)));
    let moe =
        moe.iter().map(|m| format!("moe {}/{} {}x{}{}", m.local_experts, m.top_k, m.width, m.hidden, count(m.count)));
    linear.chain(moe).collect::<Vec<_>>().join(", ")
}

/// Eight experts and a shared one after one dense layer, with `fields` over that.
fn with_experts(fields: Value) -> Value {
    let mut all = config(json!({"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768,
        "n_shared_experts": 1, "intermediate_size": 2048, "first_k_dense_replace": 1}));
    all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    all
}

fn block_fp8() -> Value {
    json!({"quant_method": "fp8", "weight_block_size": [128, 128]})
}

/// `KIND NxK` for each of some layers that is in scale blocks.
fn in_blocks(layers: &[Linear]) -> String {
    let blocked =
        layers.iter().filter(|layer| layer.quantization.as_ref().and_then(Quantization::block_shape).is_some());
    blocked.map(|layer| format!("{} {}x{}", layer.kind, layer.n, layer.k)).collect::<Vec<_>>().join(", ")
}

/// `FORMAT*COUNT` for each format that a model's experts are in.
fn expert_formats(model: &Model) -> String {
    let layers = model.moe_layers(Parallel::SINGLE, Conventions::Vllm).unwrap().into_iter();
    let format = |stored: Option<Quantization>| stored.map_or("plain".into(), |stored| stored.format.to_string());
    layers.map(|layer| format!("{}*{}", format(layer.quantization), layer.count.unwrap())).collect::<Vec<_>>().join(" ")
}
