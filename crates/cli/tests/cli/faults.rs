//! Candidates, workers, compilers and caches that fail.

use std::fs;

use serde_json::{Value, json};

use crate::mock::{DEFAULT_TILE, Fault, Scenario, Victims};
use crate::rig::{Rig, W8A8, W8A8_FILE, column, compiled, items, measured, tile, wait_for_mocks_to_end, walk};

fn on_gpu(victims: Victims, fault: Fault) -> Scenario {
    Scenario { run_faults: vec![(victims, fault)], ..Scenario::default() }
}

fn in_compiler(victims: Victims, fault: Fault) -> Scenario {
    Scenario { compile_faults: vec![(victims, fault)], ..Scenario::default() }
}

fn winners(report: &Value) -> Vec<String> {
    items(&report["results"]).iter().map(|result| tile(&result["config"])).collect()
}

/// The winners when nothing fails.
fn true_winners() -> Vec<String> {
    winners(&Rig::new().json(&format!("tune {W8A8}")))
}

/// Makes the best config fail. The run must note that and go on; a run that resumes from its trials, once the fault is
/// gone, must try the config again only if the fault `may_pass`.
fn survives(scenario: fn(Victims, Fault) -> Scenario, fault: Fault, reason: &str, may_pass: bool) {
    let victim = true_winners().remove(0);
    let rig = Rig::with(scenario(Victims::Tile(victim.clone()), fault));
    let limit = if reason.contains("ran for over") { "--trial-timeout 3" } else { "" };
    let report = rig.json(&format!("tune {W8A8} --jobs 2 {limit}"));
    assert!(winners(&report).len() == 2 && !winners(&report).contains(&victim), "{report}");
    assert!(report["tasks"][0]["rejections"].to_string().contains(reason), "{report}");
    let journal = rig.files("tuned", "jsonl").pop_first().unwrap();
    assert!(journal.1.contains(reason.split_once(": ").unwrap().1));
    wait_for_mocks_to_end(&rig.take_deeds());

    // The save folder as a kill would have left it just before the decision.
    let trials: String = journal.1.split_inclusive('\n').filter(|line| !line.contains(r#""note""#)).collect();
    rig.write(&format!("resumed/{}", journal.0), trials);
    rig.stage(Scenario::default());
    let resumed = rig.json(&format!("tune {W8A8} --save-dir resumed"));
    assert_eq!(winners(&resumed)[0] == victim, may_pass, "{resumed}");
    assert_eq!(measured(&rig.take_deeds()).is_empty(), !may_pass);
}

#[test]
fn a_candidate_that_crashes_the_worker() {
    survives(on_gpu, Fault::Crash, "crashed: the mock gave up", false);
}

#[test]
fn a_candidate_that_leaves_a_sticky_error() {
    survives(on_gpu, Fault::Error, "crashed: cuStreamSynchronize: an illegal memory access", false);
}

#[test]
fn a_candidate_that_hangs() {
    survives(on_gpu, Fault::Hang, "timed out: it ran for over 3s", false);
}

#[test]
fn a_candidate_that_is_wrong() {
    survives(on_gpu, Fault::Wrong, "wrong: the output differs", false);
}

#[test]
fn a_candidate_that_runs_out_of_memory() {
    survives(on_gpu, Fault::OutOfMemory, "crashed: cuMemAlloc: out of memory", true);
}

#[test]
fn a_worker_that_is_killed() {
    survives(on_gpu, Fault::Killed, "crashed: it was killed", true);
}

#[test]
fn a_config_that_does_not_compile() {
    survives(in_compiler, Fault::Error, "build failed: RuntimeError", false);
}

#[test]
fn a_compiler_that_crashes() {
    survives(in_compiler, Fault::Crash, "build failed: the compiler crashed", true);
}

#[test]
fn a_compiler_that_is_killed() {
    survives(in_compiler, Fault::Killed, "build failed: the compiler crashed: it was killed", true);
}

#[test]
fn a_compiler_that_runs_out_of_memory() {
    survives(in_compiler, Fault::OutOfMemory, "build failed: MemoryError", true);
}

#[test]
fn a_compile_that_straggles() {
    survives(in_compiler, Fault::Hang, "timed out: the compile straggled", true);
}

#[test]
fn a_run_on_a_broken_machine_leaves_no_verdicts() {
    let (tune, expected) = (format!("tune {W8A8}"), true_winners());
    for scenario in [
        on_gpu(Victims::All, Fault::Error),
        on_gpu(Victims::All, Fault::OutOfMemory),
        in_compiler(Victims::All, Fault::OutOfMemory),
    ] {
        let rig = Rig::with(scenario);
        rig.run(&tune).failed(1, "no config was verified at batch size 16, 512");
        assert!(rig.files("tuned", "json").is_empty());
        rig.stage(Scenario::default());
        assert_eq!(winners(&rig.json(&tune)), expected);
    }
}

#[test]
fn a_search_that_loses_many_configs_is_saved_but_not_settled() {
    let (rig, tune) = (Rig::with(in_compiler(Victims::OneIn(1), Fault::OutOfMemory)), format!("tune {W8A8}"));
    let report = rig.run(&format!("{tune} --json")).failed(1, "the same command tries them again").json();
    assert_eq!(winners(&report), [DEFAULT_TILE; 2]);
    assert!(rig.path("tuned").join(W8A8_FILE).is_file());
    rig.stage(Scenario::default());
    assert_eq!(winners(&rig.json(&tune)), true_winners());
}

#[test]
fn an_entry_that_the_machine_kept_out_of_the_final_is_not_replaced() {
    let rig = Rig::with(in_compiler(Victims::Tile(DEFAULT_TILE.into()), Fault::Killed));
    rig.run(&format!("tune {W8A8}")).failed(1, "the entry to beat did not run");
    assert!(rig.files("tuned", "json").is_empty());
    assert_eq!(column(&rig.json(&format!("tune {W8A8} --force"))["results"], "default_us"), json!([null, null]));
}

#[test]
fn a_cache_that_is_filled_later_is_used() {
    let (rig, tune) = (Rig::new(), format!("tune {W8A8} --cached-triton 3.6.0"));
    rig.run(&tune).failed(1, "not in the cache of Triton 3.6.0");
    rig.json(&format!("compile {W8A8}"));
    rig.take_deeds();
    let report = rig.json(&tune);
    assert_eq!((winners(&report).len(), &report["tasks"][0]["rejections"]), (2, &json!({})));
    assert!(compiled(&rig.take_deeds()).is_empty());
}

#[test]
fn broken_cache_entries_are_rebuilt() {
    let rig = Rig::new();
    let expected = winners(&rig.json(&format!("tune {W8A8}")));
    let entries = walk(&rig.path("cache/tiletune/triton_3_6_0"));
    for (path, damage) in entries.iter().zip(0..3) {
        let whole = fs::read(path).unwrap();
        fs::write(path, [&[][..], &whole[..whole.len() - 1], &[0; 300]][damage]).unwrap();
    }
    rig.take_deeds();
    assert_eq!(winners(&rig.json(&format!("tune {W8A8} --save-dir again"))), expected);
    assert_eq!(compiled(&rig.take_deeds()).len(), 3);
}

#[test]
fn another_process_on_the_gpu_gets_one_warning() {
    let tune = "tune w8a8-block --shape 4096x8192,8192x4096 --batch-size 16384 --budget 2";
    let warnings = |others_gib| {
        let err = Rig::with(Scenario { others_gib, ..Scenario::default() }).run(tune).succeeded().err;
        err.matches("warning: another process holds").count()
    };
    assert_eq!((warnings(0), warnings(20)), (0, 1));

    let rig = Rig::with(Scenario { others_gib: 79, ..Scenario::default() });
    rig.run(tune).failed(1, "0.0 GiB are free");
    assert!(measured(&rig.take_deeds()).is_empty());
}
