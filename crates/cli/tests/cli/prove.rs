//! `prove`, against mock servers.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mock::Conduct::{self, *};
use crate::mock::{Deed, Scenario};
use crate::rig::{Ran, Rig, Running, column, is_alive, items, wait_for_mocks_to_end, wait_until};
use crate::serving::{SMALL, started, write_models};

const LOADS: &str = "--requests 2 --new-tokens 20 --prefill-requests 0 --rounds 5";

fn tuned() -> Rig {
    let rig = Rig::new();
    write_models(&rig);
    rig.json(&format!("tune --budget 3 -- vllm serve moe {SMALL}"));
    rig
}

/// A proof's output, once it is sure that it left no process behind.
fn prove(rig: &Rig, servers: [Conduct; 2], flags: &str) -> (Ran, Value) {
    rig.stage(Scenario { servers, stray: true, ..Scenario::default() });
    rig.take_deeds();
    let ran = rig.run(&format!("prove {LOADS} {flags} --json -- vllm serve moe {SMALL} --api-key secret --port 1"));
    wait_for_mocks_to_end(&rig.take_deeds());
    let proof = ran.json();
    assert_eq!(
        ran.code,
        Some(if proof["verdict"] == "faster" || proof["verdict"] == "same" { 0 } else { 1 }),
        "{}",
        ran.err
    );
    (ran, proof)
}

fn is_applied(rig: &Rig) -> bool {
    started(&rig.run(&format!("run -- vllm serve moe {SMALL}")))["variables"] != json!({})
}

#[test]
fn run_and_install_follow_the_last_verdict() {
    let rig = tuned();
    assert!(is_applied(&rig));
    let (_, proof) = prove(&rig, [Quick, Slow], "");
    assert_eq!((&proof["verdict"], is_applied(&rig)), (&json!("slower"), false));
    assert_eq!(started(&rig.run("run -- vllm serve moe --max-num-seqs 8"))["variables"], json!({}));
    rig.run(&format!("install -- vllm serve moe {SMALL}")).refused(1, "last proof of what won was slower");

    let (_, proof) = prove(&rig, [Slow, Quick], "--side-by-side");
    assert_eq!((&proof["verdict"], is_applied(&rig)), (&json!("faster"), true));
    let load = &proof["loads"][0];
    let figure = |name: &str| load[name].as_f64().unwrap();
    assert!(
        load["name"] == "decode 2"
            && figure("before") <= 40.0 / 0.25
            && figure("ratio") == figure("after") / figure("before")
    );
    assert!(
        load["first_token_ms"]["before"].as_f64() >= Some(250.0) && load["between_tokens_ms"]["spread"].is_number()
    );
    assert_eq!(column(&proof["files"], "loaded"), json!([true]));
    assert_eq!(proof["gpu_time"][0]["before"], json!({"experts in Triton": 4.0, "other matrix products": 6.0}));

    // A flag that is forced has a verdict of its own.
    let (_, proof) = prove(&rig, [Quick, Slow], "--with=--linear-backend --with=triton");
    assert_eq!((&proof["verdict"], items(&proof["applied"]).len(), is_applied(&rig)), (&json!("slower"), 3, true));

    assert_eq!(column(&rig.json("report")["proofs"], "verdict"), json!(["slower", "faster"]));
    let page = fs::read_to_string(rig.path("tuned/report.html")).unwrap();
    let at = |words: &str| page.find(words).unwrap_or_else(|| panic!("{words}"));
    assert!(at("Verdict: slower") < at("Where the GPU's time goes") && at("experts in Triton") < at("Each shape"));
}

#[test]
fn a_wrong_or_failing_server_is_never_applied() {
    let rig = tuned();
    for (conduct, flags, verdict, reason, logged) in [
        (Wrong, "", "wrong", "log-probabilities differ", ""),
        (MissesItsFiles, "", "failed", "did not load", ""),
        (DiesAtOnce, "--side-by-side", "failed", "the tuned server failed: it did not start", "KeyError: 'USE_TMA'"),
        (DiesUnderLoad, "", "failed", "exit status: 1", "illegal memory access"),
    ] {
        let (ran, proof) = prove(&rig, [Quick, conduct], flags);
        assert!(proof["verdict"] == verdict && proof["reason"].as_str().unwrap().contains(reason), "{proof}");
        assert!(ran.err.contains(logged) && !is_applied(&rig), "{}", ran.err);
        assert!(!ran.out.contains("secret") && !ran.err.contains("secret"));
    }
}

#[test]
fn a_server_that_hangs_gives_its_last_lines() {
    let rig = tuned();
    for (conduct, flags, reason) in
        [(NeverUp, "--start-timeout 2", "not up after 2s"), (Hangs, "--request-timeout 2", "within 2s")]
    {
        let (_, proof) = prove(&rig, [conduct, Quick], flags);
        assert!(
            proof["reason"].as_str().unwrap().contains(reason) && proof["log"].to_string().contains("INFO"),
            "{proof}"
        );
    }
}

#[test]
fn no_process_outlives_an_interrupted_proof() {
    let rig = tuned();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        rig.stage(Scenario { servers: [Hangs; 2], stray: signal != Signal::KILL, ..Scenario::default() });
        let (running, mut deeds) =
            (Running::start(&mut rig.command(&format!("prove -- vllm serve moe {SMALL}"))), Vec::new());
        wait_until("the server has a request", || {
            fs::read_to_string(rig.path("deeds.jsonl")).unwrap_or_default().contains("Requested")
        });
        deeds.extend(rig.take_deeds());
        assert!(deeds.iter().filter(|deed| matches!(deed, Deed::Started { pid } if is_alive(*pid))).count() >= 2);
        let ran = running.signal(signal);
        assert!(signal == Signal::KILL || ran.err.contains("the proof was stopped"), "{}", ran.err);
        wait_for_mocks_to_end(&deeds);
    }
    assert!(is_applied(&rig), "there was no verdict");
}

#[test]
fn an_untouched_server_is_the_same_and_its_adapters_are_used() {
    let rig = Rig::new();
    write_models(&rig);
    let proof = rig.json("prove --requests 1,20 --rounds 3 -- sglang serve dense --lora-paths a=one b=two");
    assert_eq!(
        (&proof["verdict"], column(&proof["loads"], "name")),
        (&json!("same"), json!(["decode 1", "decode 20", "prefill"]))
    );
    let model = |deed| if let Deed::Requested { model } = deed { Some(model) } else { None };
    let models: std::collections::BTreeSet<_> = rig.take_deeds().into_iter().filter_map(model).collect();
    assert_eq!(json!(models), json!(["base:a", "base:b"]));
    assert!(rig.run("report").succeeded().out.starts_with("**same**"));

    rig.run("prove --requests 5000 -- vllm serve dense").refused(2, "from 1 to 960");
    rig.run("prove -- vllm serve dense --ssl-certfile a.pem").refused(2, "leave --ssl-certfile out");
}
