//! Tuning, running and proving a server whose Python has the plugin. The native kernels are really compiled.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::mock::{Conduct, Rival, Scenario};
use crate::rig::{Ran, Rig, column, items, nvrtc_folder};
use crate::serving::{requests, started, write_models};

const SERVER: &str = "vllm serve moe --cudagraph-capture-sizes 1 256 --max-num-batched-tokens 1024";

fn rig(rival: Rival) -> Rig {
    let rig = Rig::with(Scenario { rival, ..Scenario::default() });
    write_models(&rig);
    rig.write("tiletune/_native.abi3.so", "");
    rig
}

fn tune(rig: &Rig) -> Value {
    let mut tune = rig.command(&format!("tune --json --budget 1 -- {SERVER}"));
    Ran::of(tune.env("TILETUNE_NVRTC", nvrtc_folder())).succeeded().json()
}

fn variables(rig: &Rig, before: &str) -> Value {
    started(&rig.run(&format!("run -- {before} {SERVER}")))["variables"].clone()
}

#[test]
#[ignore = "needs NVRTC"]
fn a_kernel_that_wins_everywhere_replaces_the_file_until_something_changes() {
    let rig = rig(Rival { times: [1.2, 1.5], ..Rival::default() });
    let tuned = tune(&rig);
    assert_eq!(column(&tuned["tasks"], "engine"), json!(["native", "native"]), "{}", tuned["notes"]);
    assert_eq!((&tuned["results"][0]["rival_us"], &tuned["races"][0]["prefill"].is_number()), (&json!(120.0), &true));
    assert!(tuned["advice"]["kernels"][0].as_str().unwrap().ends_with("from Theirs, at 1-1024 tokens"));
    assert_eq!(tuned["advice"]["notes"], json!([]));
    let on = json!({"TILETUNE_DIR": rig.path("tuned").canonicalize().unwrap()});
    assert_eq!(variables(&rig, ""), on);
    assert!(rig.run("report").succeeded().out.contains("Theirs"));
    rig.run(&format!("check tuned -- {SERVER}")).succeeded();

    rig.take_deeds();
    tune(&rig);
    assert_eq!(requests(&rig, "open"), [] as [Value; 0], "the race was known");

    assert_eq!(
        (variables(&rig, "VLLM_PLUGINS=a,tiletune"), variables(&rig, "VLLM_PLUGINS=a")),
        (on.clone(), json!({}))
    );
    fs::rename(rig.path("vllm-0.26.0.dist-info"), rig.path("vllm-0.27.0.dist-info")).unwrap();
    assert_eq!(variables(&rig, ""), json!({}));
    fs::rename(rig.path("vllm-0.27.0.dist-info"), rig.path("vllm-0.26.0.dist-info")).unwrap();

    let file = format!("tuned/{}", tuned["results"][0]["file"].as_str().unwrap());
    let table = fs::read_to_string(rig.path(&file)).unwrap();
    rig.write(&file, table.clone() + "\n");
    assert_eq!(variables(&rig, ""), json!({}));
    rig.write(&file, table);

    rig.stage(Scenario { servers: [Conduct::Quick, Conduct::Wrong], ..Scenario::default() });
    let loads = "--requests 2 --new-tokens 20 --prefill-requests 0 --rounds 3";
    let proof = rig.run(&format!("prove {loads} --json -- {SERVER}")).json();
    assert_eq!((&proof["verdict"], &proof["files"][0]["loaded"]), (&json!("wrong"), &json!(true)));
    assert_eq!(variables(&rig, ""), json!({}));
}

#[test]
#[ignore = "needs NVRTC"]
fn the_engine_keeps_the_sizes_at_which_it_is_faster_and_gets_its_file() {
    let rig = rig(Rival { times: [1.2, 0.9], ..Rival::default() });
    let tuned = tune(&rig);
    assert_eq!(column(&tuned["tasks"], "engine"), json!(["native", "native", "vllm"]));
    assert_eq!(rig.read("tuned/journal/choices.json")["choices"][0]["spans"], json!([[1, 512]]));
    assert_eq!(
        (tuned["races"][0]["prefill"].as_f64().unwrap() < 1.1, items(&tuned["advice"]["files"]).len()),
        (true, 1)
    );
    assert_eq!(variables(&rig, "").as_object().unwrap().len(), 2);

    // A record from a later release is neither followed nor written over.
    rig.write("tuned/journal/choices.json", r#"{"format": 2}"#);
    assert_eq!(variables(&rig, ""), json!({}));
    rig.run("report").failed(1, "it has format 2");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_race_holds_only_for_the_number_types_that_it_was_run_in() {
    let rig = rig(Rival { times: [1.2, 1.5], ..Rival::default() });
    tune(&rig);
    let mut config = rig.read("moe/config.json");
    config["torch_dtype"] = "float16".into();
    rig.write("moe/config.json", config.to_string());
    assert_eq!(variables(&rig, ""), json!({}));
    rig.take_deeds();
    tune(&rig);
    assert_eq!(requests(&rig, "race_native").len(), 1);
}

#[test]
fn a_release_that_the_plugin_does_not_know_is_left_alone() {
    let rig = rig(Rival::default());
    fs::rename(rig.path("vllm-0.26.0.dist-info"), rig.path("vllm-9.0.0.dist-info")).unwrap();
    let tuned = rig.json(&format!("tune --budget 1 -- {SERVER}"));
    assert!(tuned["notes"].to_string().contains("the plugin does not know vllm 9.0.0"), "{}", tuned["notes"]);
    assert_eq!((requests(&rig, "race_native"), &tuned["advice"]["kernels"]), (vec![], &json!([])));
}

#[test]
#[ignore = "needs NVRTC"]
fn what_cannot_fall_back_is_taken_at_every_size_or_at_none() {
    let fp4 = "moe --quantization mxfp4";
    for (model, times, kinds) in [
        ("dense-fp8", [1.2, 1.5], "linear mlp normed"),
        ("dense-fp8", [1.2, 0.9], "linear"),
        ("dense-fp8 -tp 2", [1.2, 1.5], "linear"),
        (fp4, [1.2, 1.5], "experts"),
        (fp4, [1.2, 0.9], ""),
    ] {
        let rig = rig(Rival { times, ..Rival::default() });
        let server = SERVER.replace("moe", model);
        let mut tune = rig.command(&format!("tune --json --engine native --budget 1 --batch-size 1,1024 -- {server}"));
        let tuned = Ran::of(tune.env("TILETUNE_NVRTC", nvrtc_folder())).succeeded().json();
        // The mock names a layer by its request.
        let layer = |line: &Value| serde_json::from_str(line.as_str().unwrap().split(" from").next().unwrap()).unwrap();
        let advice = rig.run(&format!("run --dry-run --json -- {server}")).succeeded().json();
        let taken: Vec<Value> = items(&advice["kernels"]).iter().map(layer).collect();
        let taken = BTreeSet::from_iter(taken.iter().map(|layer| layer["kind"].as_str().unwrap()));
        assert_eq!(Vec::from_iter(taken).join(" "), kinds, "{model} {times:?}: {}", tuned["notes"]);
        assert!(!requests(&rig, "race_native").is_empty());
        assert_eq!(tuned["tasks"].to_string().contains("gate=silu"), model == "dense-fp8");
    }
}
