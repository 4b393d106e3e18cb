//! A Python that has vLLM installed, and any kernel that it is asked for.

use std::{env, fs, process};

use serde_json::{Value, json};

use super::{Deed, Fault, Scenario, folder, log, serve, strike};

/// With the warps and stages, whichever of these a kernel is given make up a tile's name.
const TILE: [&str; 6] = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "BLOCK_N", "BLOCK_K"];

pub fn act(scenario: &Scenario, command: &str) {
    match command {
        "probe" => {
            let mut packages = json!({"vllm": folder().join("vllm")});
            if folder().join("tiletune").is_dir() {
                packages["tiletune"] = json!(folder().join("tiletune"));
            }
            println!(
                "{}",
                json!({"version": "3.12.0", "triton_version": scenario.triton, "packages": packages, "search_path": []})
            );
        }
        "lift" => {
            let parameter =
                |name| json!({"name": name, "constant": true, "plain": false, "unaligned": false, "has_default": true});
            let names = env::var("MOCK_FUNCTIONS").unwrap();
            let functions: Value = names.split_whitespace().map(|name| (name, json!(TILE.map(parameter)))).collect();
            println!("{}", json!({"source": scenario.kernel, "functions": functions}));
        }
        _ => {
            println!("{{}}");
            serve(|job| compile(scenario, job));
        }
    }
}

fn compile(scenario: &Scenario, job: &Value) -> Value {
    let constants = job["bindings"].as_array().unwrap().iter().map(|binding| &binding["value"]);
    let numbers = constants.chain([&job["options"]["num_warps"], &job["options"]["num_stages"]]);
    let tile = numbers.filter(|value| value.is_number()).map(Value::to_string).collect::<Vec<_>>().join("/");
    log(&Deed::Compiled { tile: tile.clone() });
    match strike(&scenario.compile_faults, &tile) {
        Some(Fault::OutOfMemory) => return json!({"error": "MemoryError", "passing": true}),
        Some(_) => return json!({"error": "RuntimeError: PassManager::run failed"}),
        None => {}
    }
    let cubin = folder().join(format!("{}.cubin", process::id()));
    fs::write(&cubin, tile).unwrap();
    json!({
        "cubin": cubin,
        "symbol": job["function"],
        "threads": 128,
        "shared_bytes": 1024,
        "scratch_pointers": 2,
        "descriptors": [],
        "compile_s": 0.01,
    })
}
