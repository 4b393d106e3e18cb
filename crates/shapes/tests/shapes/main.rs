//! The crate's integration tests, in one binary.

mod bad_input;
mod expected;
mod families;
mod quantization;
mod sources;

use serde_json::{Value, json};
use tiletune_shapes::{Conventions, Model, Overrides, Parallel};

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
