//! What a run does to the files that are already in the save folder.

use std::fs;

use serde_json::{Value, json};

use crate::mock::{DEFAULT_TILE, Scenario};
use crate::rig::{DENSE, Ran, Rig, Running, W8A8, W8A8_FILE, column, items, measured, tile, workspace};

fn entry(block_m: u32) -> Value {
    json!({"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 2, "num_warps": 4, "num_stages": 3})
}

fn saved(rig: &Rig) -> Value {
    rig.read(&format!("tuned/{W8A8_FILE}"))
}

#[test]
fn untuned_batch_sizes_hold_the_shipped_entry_or_else_the_default() {
    let rig = Rig::new();
    rig.json(&format!("tune {W8A8}"));
    let file = saved(&rig);
    let fillers: Vec<_> =
        file.as_object().unwrap().iter().filter(|(size, _)| !["16", "512"].contains(&size.as_str())).collect();
    assert!(fillers.len() == 16 && fillers.iter().all(|(_, entry)| tile(entry) == DEFAULT_TILE), "{file}");

    let rig = Rig::new();
    rig.write(&format!("{DENSE}/{W8A8_FILE}"), json!({"1": entry(16), "100": entry(64)}).to_string());
    let report = rig.json(&format!("tune {W8A8}"));
    assert!(report["results"][0]["previous_us"].is_number());
    let file = saved(&rig);
    assert_eq!(["1", "48", "64", "100", "4096"].map(|size| file[size].clone()), [16, 16, 64, 64, 64].map(entry));
}

#[test]
fn a_measured_entry_beats_a_filler_in_either_order() {
    let rig = Rig::new();
    let tune = |size, folder| {
        let job = format!("tune w8a8-block --shape 512x1024 --budget 6 --batch-size {size} --save-dir {folder}");
        rig.json(&job)["results"][0]["config"].clone()
    };
    let winners = [tune(16, "a"), tune(512, "b")];
    for (sources, folder) in [("a b", "ab"), ("b a", "ba"), ("ab a", "ba"), ("b", "a")] {
        rig.json(&format!("merge {sources} --save-dir {folder}"));
        let file = rig.read(&format!("{folder}/{W8A8_FILE}"));
        assert_eq!([&file["16"], &file["512"]], [&winners[0], &winners[1]]);
    }
}

#[test]
fn processes_that_write_one_file_keep_each_others_entries() {
    let rig = Rig::new();
    let tune = |size| format!("tune w8a8-block --shape 512x1024 --budget 5 --jobs 1 --json --batch-size {size}");
    let runs = [1, 7, 16, 64, 300, 512].map(|size| Running::start(&mut rig.command(&tune(size))));
    let results = runs.map(|run| run.wait().succeeded().json()["results"][0].clone());
    let file = saved(&rig);
    for result in results {
        assert_eq!(file[result["batch_size"].to_string()], result["config"]);
        assert_ne!(tile(&result["config"]), DEFAULT_TILE);
    }
    assert_eq!(rig.json("merge tuned --save-dir copy")["files"][0]["measured"], 6);
}

#[test]
fn a_file_that_cannot_be_read_is_left_as_it_is() {
    let rig = Rig::new();
    rig.json(&format!("tune {W8A8} --save-dir other"));
    rig.take_deeds();
    for (name, text, words) in [
        (W8A8_FILE.to_owned(), "{\n \"1\": {},\n <<<<<<< HEAD\n}", "line 3"),
        (format!("journal/{W8A8_FILE}l"), "\nnot a record\n", "line 2"),
        (format!("journal/{W8A8_FILE}l"), "{\"journal\":2}\n", "journal format 2 is newer"),
    ] {
        let path = format!("tuned/{name}");
        rig.write(&path, text);
        rig.run(&format!("tune {W8A8}")).failed(1, &name).refused(1, words);
        rig.run("merge other").failed(1, &name).failed(1, words);
        assert_eq!(fs::read_to_string(rig.path(&path)).unwrap(), text);
        fs::remove_dir_all(rig.path("tuned")).unwrap();
    }
    assert!(measured(&rig.take_deeds()).is_empty());
}

#[test]
fn another_dtype_or_model_with_the_same_file_name_needs_force() {
    let moe = "tune fused-moe --model Mixtral-8x7B --batch-size 4 --budget 4";
    for (first, second) in [
        ("--dtype bf16", "--dtype int8_w8a8"),
        ("--dtype fp8_w8a8", "--dtype fp8_w8a8 --per-channel-quant"),
        ("", "--hidden-size 2048"),
    ] {
        let rig = Rig::new();
        rig.json(&format!("{moe} {first}"));
        let before = rig.files("tuned", "json");
        rig.run(&format!("{moe} {second}")).refused(1, "--force to replace them");
        assert_eq!(rig.files("tuned", "json"), before);

        let result = &rig.json(&format!("{moe} {second} --force"))["results"][0];
        assert!(rig.keys("tuned").keys().eq(before.keys()));
        assert_eq!(rig.read(&format!("tuned/{}", result["file"].as_str().unwrap()))["4"], result["config"]);
        rig.run(&format!("{moe} {first}")).refused(1, "--force to replace them");
    }
}

#[test]
fn results_of_another_kernel_compiler_or_device_are_not_reused() {
    // The name pins the file, so that every run meets the same journal.
    let (rig, tune) = (Rig::new(), format!("tune {W8A8} --device-name GPU"));
    let screens = |scenario, flags| {
        rig.stage(scenario);
        let configs = rig.json(&format!("{tune} {flags}"))["tasks"][0]["configs"].clone();
        let deeds = rig.take_deeds();
        let mut tiles: Vec<_> = measured(&deeds).into_iter().filter(|tiles| tiles.len() == 1).collect();
        tiles.sort();
        tiles.dedup();
        assert_eq!(configs, tiles.len(), "each config was measured in this run");
        tiles.len()
    };
    assert!(screens(Scenario::default(), "") > 0);
    assert_eq!(screens(Scenario::default(), ""), 0);
    assert!(screens(Scenario::default(), "--fresh") > 0);
    assert!(screens(Scenario { kernel: "second".into(), ..Scenario::default() }, "") > 0);
    assert!(screens(Scenario { triton: Some("3.8.0".into()), ..Scenario::default() }, "") > 0);
    assert!(screens(Scenario { gpus: vec!["NVIDIA H200".into()], ..Scenario::default() }, "") > 0);
}

/// The first release wrote the sample, its GPU part on the mock. Add newer ones beside it, and never change it.
#[test]
fn a_version_1_save_folder_still_opens() {
    let (rig, sample) = (Rig::new(), workspace().join("crates/cli/tests/cli/samples/save-folder-v1"));
    let merged = Ran::of(rig.command("merge --json").arg(&sample)).succeeded().json();
    assert_eq!(column(&merged["files"], "measured"), json!([2, 2]));
    assert_eq!(rig.files("tuned", "json"), rig.files(sample.to_str().unwrap(), "json"));
    for file in items(&merged["files"]).iter().map(|file| format!("tuned/{}", file["file"].as_str().unwrap())) {
        assert_eq!(rig.json(&format!("lookup {file} --batch-size 16")), rig.read(&file)["16"]);
    }
    // Its decisions still tell whose entries they are.
    rig.run(&format!("tune {W8A8} --out-dtype float32")).refused(1, "--force to replace them");
    rig.json(&format!("tune {W8A8}"));

    rig.write("newer.json", r#"{"format_version": 2, "1": {}}"#);
    rig.run("lookup newer.json --batch-size 1").refused(1, "version 2");
}
