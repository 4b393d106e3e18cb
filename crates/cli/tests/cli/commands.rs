//! Each command, from its arguments to its output.

use serde_json::json;

use crate::mock::{DEFAULT_TILE, Scenario};
use crate::rig::{CPU, Ran, Rig, W8A8, W8A8_FILE, column, items, measured, tile, workspace};

#[test]
fn the_cpu_layer_is_tuned_looked_up_and_timed() {
    let rig = Rig::new();
    let untuned = rig.run(&format!("bench {CPU} --qlen 8")).succeeded();
    assert!(untuned.out.contains("nothing is tuned yet") && !rig.path("tuned").exists(), "{untuned:?}");

    let tune = format!("tune {CPU} --qlen 1 8 --budget 4");
    let report = rig.json(&tune);
    assert!(report["elapsed_s"].is_number());
    assert_eq!(column(&report["results"], "batch_size"), json!([1, 8]));
    for result in items(&report["results"]) {
        assert_eq!(result["family"], "cpu-moe");
        assert!((1e-9..0.05).contains(&result["error"].as_f64().unwrap()), "{result}");
        assert!(result["time_us"].as_f64().unwrap() <= result["default_us"].as_f64().unwrap(), "{result}");
        let file = format!("tuned/{}", result["file"].as_str().unwrap());
        assert_eq!(rig.read(&file)["format_version"], 1);
        assert_eq!(rig.json(&format!("lookup {file} --batch-size {}", result["batch_size"])), result["config"]);
    }

    let again = rig.json(&tune);
    assert_eq!((&again["results"], &again["tasks"][0]["configs"]), (&report["results"], &json!(0)));
    let timed = rig.json(&format!("bench {CPU} --qlen 1 8"));
    assert_eq!(column(&timed["results"], "config"), column(&report["results"], "config"));
    assert_eq!(column(&timed["results"], "tuned"), json!([true, true]));
}

#[test]
fn a_gpu_family_is_tuned_looked_up_and_timed() {
    let rig = Rig::new();
    let report = rig.json(&format!("tune {W8A8}"));
    assert_eq!(column(&report["results"], "file"), json!([W8A8_FILE, W8A8_FILE]));
    assert_eq!(column(&report["results"], "default_us"), json!([40.0, 40.0]));
    let winner = &report["results"][1]["config"];
    assert_ne!(tile(winner), DEFAULT_TILE);
    let nearby = rig.run(&format!("lookup tuned/{W8A8_FILE} --batch-size 600")).succeeded();
    assert_eq!((&nearby.json(), nearby.err.as_str()), (winner, "the nearest key is 512\n"));

    let (before, _) = (rig.files("tuned", "jsonl"), rig.take_deeds());
    let timed = rig.json("bench w8a8-block --shape 512x1024 --batch-size 16,512");
    for field in ["config", "time_us", "default_us"] {
        assert_eq!(column(&timed["results"], field), column(&report["results"], field));
    }
    assert_eq!((measured(&rig.take_deeds()).len(), rig.files("tuned", "jsonl")), (2, before));
}

#[test]
fn a_mot_file_is_looked_up_by_shape() {
    let rig = Rig::new();
    let report =
        rig.json("tune mot --engine vllm-omni --engine-path vllm --shape 256x512,512x256 --batch-size 1 --budget 4");
    let result = &report["results"][1];
    let lookup = format!("lookup tuned/{} --batch-size 1026", result["file"].as_str().unwrap());
    assert_eq!(rig.json(&format!("{lookup} --shape 512x256")), result["config"]);
    rig.run(&lookup).refused(1, "choose with --shape from 256x512, 512x256");
}

#[test]
fn with_no_gpu_the_gpu_families_are_skipped_with_the_reason() {
    let plan = Rig::with(Scenario { gpus: Vec::new(), ..Scenario::default() }).json("plan --model Mixtral-8x7B");
    assert_eq!(column(&plan["tasks"], "family"), json!(["cpu-moe"]));
    let skipped = items(&plan["skipped"]).iter().find(|skip| skip["family"] == "fused-moe").unwrap();
    assert!(skipped["reason"].as_str().unwrap().contains("no GPU is visible"), "{skipped}");
}

#[test]
fn a_replay_keeps_to_its_budget_and_its_seed() {
    let rig = Rig::new();
    let landscape = workspace().join("testdata/landscapes/lora-shrink_K1024_R64_S3.csv");
    let replay = || Ran::of(rig.command("replay --json --seed 3 --budget 16").arg(&landscape)).succeeded().json();
    let report = replay();
    assert!((1..=16).contains(&report["evaluated"].as_u64().unwrap()), "{report}");
    assert!(report["choices"]["16"]["BLOCK_N"].is_number(), "{report}");
    assert_eq!(replay(), report);
}

#[test]
fn a_recorded_landscape_has_the_same_winner() {
    let rig = Rig::new();
    let job = "w8a8-block --shape 512x1024 --block-k 32 --batch-size 16";
    let report = rig.json(&format!("tune {job} --record recorded"));
    let name = rig.files("recorded", "csv").into_keys().next().unwrap();
    let timed = rig.json(&format!("bench {job} --against recorded/{name}"));
    assert_eq!(timed["results"][0]["against_us"], report["results"][0]["time_us"]);
}

#[test]
fn a_reader_that_has_gone_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let rig = Rig::new();
    let status = rig.command(&format!("tune {W8A8}")).stdout(writer.try_clone().unwrap()).stderr(writer).status();
    assert!(status.unwrap().success() && rig.path("tuned").join(W8A8_FILE).is_file());
}

#[test]
fn every_landscape_is_kept_and_can_be_replayed() {
    let rig = Rig::new();
    for threads in [1, 2] {
        let layer = CPU.replace("--threads 1", &format!("--threads {threads}"));
        rig.json(&format!("tune {layer} --qlen 1 --record recorded --time-limit 0.01"));
    }
    // The native GPU kernels have columns of their own.
    let tile = "block_m,block_n,swap,blocks_per_sm,status,quick_128\n128,128,0,1,ok,9\n";
    for name in
        ["w8a8-block_N512_K512", "mot_K512_N512", "fused-moe_E8_N512_hidden512_topk2_down", "lora-shrink_K512_R128_S1"]
    {
        rig.write(&format!("recorded/{name}.csv"), format!("{tile}64,128,0,1,ok,8\n"));
    }
    rig.write("recorded/lora-expand_K2048_R16_S3.csv", "warps_per_sm,status,quick_128\n8,ok,9\n16,ok,8\n");
    let landscapes = rig.files("recorded", "csv");
    assert_eq!(landscapes.len(), 7, "{:?}", landscapes.keys());
    for name in landscapes.keys() {
        assert_eq!(rig.json(&format!("replay recorded/{name}"))["choices"].as_object().unwrap().len(), 1);
    }
}

/// A save rewrites the file and reads the journal's notes, so one for each batch size would take quadratic time.
#[test]
fn many_batch_sizes_take_few_saves() {
    let (rig, sizes) = (Rig::new(), (1..=64).map(|size| size.to_string()).collect::<Vec<_>>().join(","));
    let tune = format!("tune {CPU} --budget 1 --qlen {sizes}");
    let first = rig.json(&tune);
    let journals = rig.files("tuned", "jsonl");
    assert!(journals.values().all(|journal| journal.matches(r#"{"journal":1,"note""#).count() < 32));
    assert_eq!(rig.json("report")["results"].as_array().unwrap().len(), 64);
    assert_eq!((&rig.json(&tune)["results"], rig.files("tuned", "jsonl")), (&first["results"], journals));
}
