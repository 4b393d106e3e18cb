//! The worker that imports the engine: DeepGEMM for linear layers, and the scenario's kernel for experts.

use serde_json::{Value, json};

use super::{Deed, Scenario, log, serve};

pub fn act(scenario: &Scenario) {
    serve(|request| answer(scenario, request));
}

fn answer(scenario: &Scenario, request: &Value) -> Value {
    log(&Deed::Rival(request.clone()));
    let rival = &scenario.rival;
    if let Some(error) = &rival.import_error {
        return json!({"failed": error});
    }
    if let Some(layer) = request["ask"].get("layer") {
        let name = if layer["kind"] == "linear" { "DeepGemmFp8BlockScaledMMKernel" } else { &rival.experts };
        return json!({"kernel": {"name": name, "reads_file": name == "TRITON"}});
    }
    let race = request.get("race_native").unwrap_or(&request["race"]);
    let Some(batches) = race["batches"].as_array() else { return json!({"opened": {}}) };
    if let Some(refusal) = &rival.refusal {
        return json!({"refused": refusal});
    }
    let heat = |batch: &Value| {
        let rival_us = 100.0 * rival.times[usize::from(batch[0].as_u64() > Some(512))];
        json!({"batch_size": batch[0], "rival_us": rival_us, "own_us": 100.0, "spread_us": 0.5, "difference": rival.difference})
    };
    let heats: Value = batches.iter().map(heat).collect();
    match request.get("race_native") {
        Some(_) => json!({"tried": {"layer": race["layer"].to_string(), "rival": "Theirs", "heats": heats}}),
        None => json!({"raced": heats}),
    }
}
