//! `tune --ray`, on a mock cluster and on a real one.

mod cluster;
mod real;

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::mock::{Deed, Fault, Scenario, Victims};
use crate::rig::{CPU, Ran, Rig, Running, W8A8, column, items, measured, wait_for_mocks_to_end, wait_until, walk};
use cluster::{Cluster, TOKEN};

const THREE_SHAPES: &str = "w8a8-block --shape 128x512,256x512,384x512 --batch-size 1,64 --budget 5";

/// The client has neither a GPU nor Python.
fn tune(rig: &Rig, cluster: &Cluster, job: &str) -> Command {
    let mut command = rig.command(&format!("tune {job} --json --ray {}", cluster.address));
    command.env("RAY_AUTH_TOKEN", TOKEN).env("TILETUNE_WORKER", "none").env("PATH", "none");
    command
}

#[test]
fn shards_come_back_merged_and_are_not_tuned_twice() {
    let (alone, rig, cluster) = (Rig::new(), Rig::new(), Cluster::start(Scenario::default()));
    let single = alone.json(&format!("tune {THREE_SHAPES}"));
    cluster.state().outage = 5;
    let ran = Ran::of(&mut tune(&rig, &cluster, THREE_SHAPES)).succeeded();
    assert!(ran.err.contains("3 tasks") && ran.err.contains("%, about") && ran.err.contains("[3/3]"), "{}", ran.err);
    let report = ran.json();
    assert_eq!(
        (column(&report["results"], "file"), rig.keys("tuned")),
        (column(&single["results"], "file"), alone.keys("tuned"))
    );
    for result in items(&report["results"]) {
        let file = rig.read(&format!("tuned/{}", result["file"].as_str().unwrap()));
        assert_eq!(file[result["batch_size"].to_string()], result["config"]);
    }
    let requests = json!(cluster.state().jobs.iter().map(|job| job.request.clone()).collect::<Vec<_>>());
    let reserved = ["entrypoint_num_gpus", "entrypoint_num_cpus"].map(|kind| column(&requests, kind));
    assert_eq!(reserved, [json!([1, 1]), json!([3, 3])]);

    cluster.state().node.take_deeds();
    let again = Ran::of(tune(&rig, &cluster, THREE_SHAPES).args(["--ray-shards", "4"])).succeeded().json();
    assert_eq!(again["results"], report["results"]);
    assert!(measured(&cluster.state().node.take_deeds()).is_empty());
}

#[test]
fn shards_that_share_a_file_can_tune_it_again() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    let job = format!("mot --engine vllm-omni --engine-path {} --batch-size 1 --budget 4", rig.path("vllm").display());
    for triton in ["3.6.0", "3.8.0"] {
        cluster.state().node.stage(Scenario { triton: Some(triton.into()), ..Scenario::default() });
        let report = Ran::of(tune(&rig, &cluster, &job).env("VAE_CHUNK_SIZE", "62")).succeeded().json();
        assert_eq!(column(&report["results"], "batch_size"), json!([64, 64]));
        rig.stage(Scenario { triton: Some(triton.into()), ..Scenario::default() });
        assert_eq!(column(&rig.json(&format!("tune {job} --vae-chunk-size 62"))["tasks"], "configs"), json!([0, 0]));
    }
}

#[test]
fn arguments_and_a_local_model_reach_the_job_as_data() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    let (model, device) = ("it's a \"model\"; $(: > x)", "GPU `: > x` $HOME 'é'");
    let config =
        json!({"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 4, "num_experts_per_tok": 2});
    rig.write(&format!("{model}/config.json"), config.to_string());
    rig.write(&format!("{model}/weights.bin"), "these stay here");
    let mut command = tune(&rig, &cluster, "fused-moe --batch-size 1 --budget 2 --ray-shards 1");
    Ran::of(command.args(["--model", model, "--device-name", device])).succeeded();
    assert!(rig.path("tuned/E=4,N=512,device_name=GPU_`:_>_x`_$HOME_'é'.json").is_file());

    let state = cluster.state();
    assert_eq!(state.jobs[0].request["entrypoint"], r#"exec "$TILETUNE_EXECUTABLE" ray-job"#);
    assert!(!walk(&state.node.path("")).iter().any(|path| path.ends_with("x") || path.ends_with("weights.bin")));
}

#[test]
fn the_cpu_family_reserves_no_gpu_and_keeps_to_its_cpus() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    let job = format!("{} --qlen 1 --budget 2 --ray-cpus 1", CPU.replace("--threads 1", ""));
    let report = Ran::of(&mut tune(&rig, &cluster, &job)).succeeded().json();
    assert_eq!(report["results"][0]["shape"]["threads"], 1);
    let state = cluster.state();
    assert_eq!((state.jobs.len(), &state.jobs[0].request["entrypoint_num_gpus"]), (1, &json!(0)));
}

/// A run of one shard that has saved its first task and hangs in its second, whose default tile is another.
fn hanging_run(rig: &Rig) -> (Cluster, Running) {
    let run_faults = vec![(Victims::Tile("16/64/128/1/4/4".into()), Fault::Hang)];
    let cluster = Cluster::start(Scenario { run_faults, ..Scenario::default() });
    let job = "--model Qwen3-30B-A3B -tp 2 --dtype fp8_w8a8 --block-n 128 --batch-size 1 --budget 1 --ray-shards 1";
    let run = Running::start(&mut tune(rig, &cluster, &format!("{job} --trial-timeout 600")));
    let log = cluster.state().node.path("deeds.jsonl");
    let hangs = || fs::read_to_string(&log).is_ok_and(|log| log.contains(r#"["16/64/128/1/4/4""#));
    wait_until("it hangs", || run.has_ended() || hangs() && rig.keys("tuned").len() == 2);
    (cluster, run)
}

#[test]
fn a_killed_job_is_tried_again_without_its_finished_tasks() {
    let rig = Rig::new();
    let (cluster, run) = hanging_run(&rig);
    let mut state = cluster.state();
    state.node.stage(Scenario::default());
    state.node.take_deeds();
    state.jobs[0].process.kill().unwrap();
    drop(state);

    let ran = run.wait().succeeded();
    assert!(ran.err.contains("warning: shard 0/1 failed and is tried again: FAILED"), "{}", ran.err);
    assert_eq!((items(&ran.json()["results"]).len(), rig.keys("tuned").len()), (3, 3));
    let deeds = cluster.state().node.take_deeds();
    assert!(deeds.iter().all(|deed| !matches!(deed, Deed::Measured { tiles, .. } if tiles[0].starts_with("64/"))));
}

#[test]
fn ctrl_c_stops_the_jobs_and_keeps_what_is_done() {
    let rig = Rig::new();
    let (cluster, run) = hanging_run(&rig);
    run.signal(Signal::INT).failed(1, "interrupted");
    let state = cluster.state();
    assert!(state.jobs.len() == 1 && state.jobs[0].stopped);
    wait_for_mocks_to_end(&state.node.take_deeds());
    assert_eq!(rig.keys("tuned").len(), 2);
}

#[test]
fn a_shard_that_keeps_failing_is_given_up_with_the_reason() {
    let job = format!("{W8A8} --engine vllm --ray-shards 1");
    let failing = Scenario { run_faults: vec![(Victims::All, Fault::Wrong)], ..Scenario::default() };
    for (scenario, flags, code, words, attempts) in [
        (Scenario { triton: None, ..Scenario::default() }, "", 1, "pip install triton", 3),
        (Scenario::default(), "--ray-executable no-such-program", 1, "no-such-program: not found", 3),
        (failing, "", 1, "no config was verified", 3),
        (Scenario::default(), "--dtype int4", 2, "FP8 inputs only", 1),
    ] {
        let cluster = Cluster::start(scenario);
        Ran::of(&mut tune(&Rig::new(), &cluster, &format!("{job} {flags}"))).failed(code, words);
        assert_eq!(cluster.state().jobs.len(), attempts);
    }
}

#[test]
fn a_job_cannot_write_outside_the_save_folder() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    cluster.state().tamper = |log| log.replace(r#""file":"N="#, r#""file":"../N="#);
    Ran::of(&mut tune(&rig, &cluster, W8A8)).failed(1, "is not the name of a config file");
    assert_eq!(rig.files("", "json").into_keys().collect::<Vec<_>>(), ["scenario.json"]);
}

#[test]
fn the_token_and_the_address_are_checked_first() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    Ran::of(tune(&rig, &cluster, W8A8).env_remove("RAY_AUTH_TOKEN")).refused(1, "wants a token");
    Ran::of(tune(&rig, &cluster, W8A8).env("RAY_AUTH_TOKEN", "stale")).refused(1, "refused the token");
    Ran::of(tune(&rig, &cluster, W8A8).args(["--ray-shards", "0"])).refused(2, "--ray-shards has 0");
    rig.run(&format!("tune --ray ray://{}", cluster.address)).refused(2, "the dashboard's address");
    rig.run(&format!("tune --ray {} --shard 0/2", cluster.address)).failed(2, "--shard");
    assert!(cluster.state().jobs.is_empty());

    rig.write(".ray/auth_token", format!("{TOKEN}\n"));
    for (name, value) in [("RAY_AUTH_TOKEN_PATH", ".ray/auth_token"), ("RAY_AUTH_MODE", "token")] {
        Ran::of(tune(&rig, &cluster, W8A8).env_remove("RAY_AUTH_TOKEN").env(name, value)).succeeded();
    }
}

#[test]
fn a_log_travels_to_the_nodes() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    let file = "N=128,K=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json";
    rig.write("mine.log", format!("starting\nConfig file not found at /site/{file}\n"));
    Ran::of(&mut tune(&rig, &cluster, "--log mine.log --batch-size 1 --budget 2")).succeeded();
    assert!(rig.path("tuned").join(file).is_file());
}

#[test]
fn a_job_that_only_waits_for_room_does_not_fail() {
    let (rig, cluster) = (Rig::new(), Cluster::start(Scenario::default()));
    cluster.state().crowded = 4;
    let ran = Ran::of(&mut tune(&rig, &cluster, &format!("{W8A8} --ray-shards 1"))).succeeded();
    assert_eq!((ran.err.matches("still waits for 1 GPU").count(), rig.keys("tuned").len()), (4, 1));
}
