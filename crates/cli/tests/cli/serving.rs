//! Planning, tuning and installing from a server's command, and `run`.

use std::fs;

use serde_json::{Value, json};

use crate::mock::{Deed, Rival, Scenario};
use crate::rig::{DENSE, Ran, Rig, Running, column, items, nvrtc_folder};

/// Small models, so that the mock GPU has few tables to fill.
pub fn write_models(rig: &Rig) {
    fs::create_dir(rig.path("vllm-0.26.0.dist-info")).unwrap();
    let dense = json!({
        "model_type": "qwen3", "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
    });
    let with = |base: &Value, more: Value| -> Value {
        base.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
    };
    let moe = with(
        &dense,
        json!({"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}),
    );
    let quantised = |base, config| with(base, json!({"quantization_config": config}));
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let gptq = json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true});
    for (name, config) in [
        ("dense-fp8", quantised(&dense, fp8.clone())),
        ("moe-fp8", quantised(&moe, fp8)),
        ("moe-gptq", quantised(&moe, gptq)),
        ("moe", moe),
        ("dense", dense),
    ] {
        rig.write(&format!("{name}/config.json"), config.to_string());
    }
}

pub const SMALL: &str = "--cudagraph-capture-sizes 1 64 --max-num-batched-tokens 1024";

fn rig(rival: Rival) -> Rig {
    let rig = Rig::with(Scenario { rival, ..Scenario::default() });
    write_models(&rig);
    rig
}

pub fn requests(rig: &Rig, kind: &str) -> Vec<Value> {
    let request = |deed| if let Deed::Rival(request) = deed { request.get(kind).cloned() } else { None };
    rig.take_deeds().into_iter().filter_map(request).collect()
}

/// What the mock server says that `run` started it with.
pub fn started(ran: &Ran) -> Value {
    assert_eq!(ran.code, Some(7), "{}", ran.err);
    serde_json::from_str(ran.out.lines().find_map(|line| line.strip_prefix("started ")).unwrap()).unwrap()
}

#[test]
fn a_plan_follows_the_command_and_asks_the_engine() {
    let rig = rig(Rival::default());
    let plan = rig.json("plan -- vllm serve moe-fp8 -tp=2 --port 9 --max_num_batched_tokens 16K --dtype bfloat16");
    assert_eq!(requests(&rig, "open")[0]["flags"], json!(["--dtype", "bfloat16", "--max-num-batched-tokens", "16K"]));
    let [linear, .., experts] = items(&plan["tasks"]) else { panic!("{plan}") };
    assert_eq!(
        (&linear["default_kernel"], &linear["read_by_default"]),
        (&json!("DeepGemmFp8BlockScaledMMKernel"), &json!(false))
    );
    assert_eq!(
        (&experts["default_kernel"], &experts["read_by_default"], &experts["ships"]),
        (&json!("TRITON"), &json!(true), &json!(false))
    );
    assert_eq!((&experts["shape"]["N"], items(&experts["batch_sizes"]).last()), (&json!(128), Some(&json!(16384))));

    // For a GPU that is only named there is the table, which knows where it ends.
    fs::rename(rig.path("vllm-0.26.0.dist-info"), rig.path("vllm-9.1.0.dist-info")).unwrap();
    let plan = rig.json("plan --device-name NVIDIA_L40S -- vllm serve moe-fp8");
    assert_eq!(
        (&plan["tasks"][0]["default_kernel"], requests(&rig, "open")),
        (&json!("MarlinFP8ScaledMMLinearKernel"), vec![])
    );
    assert!(plan["notes"].to_string().contains("vllm 9.1.0 is newer than"), "{plan}");
}

#[test]
fn a_file_that_cannot_win_gets_a_short_search_and_no_flag() {
    let rig = rig(Rival { times: [1.1, 0.5], ..Rival::default() });
    let tune = format!("tune --budget 4 -- vllm serve dense-fp8 {SMALL}");
    let tuned = rig.json(&tune);
    for result in items(&tuned["results"]) {
        assert_eq!(
            (&result["batch_size"], &result["rival_us"], &result["raced_us"]),
            (&json!(1024), &json!(50.0), &json!(100.0))
        );
    }
    assert_eq!((&tuned["races"][0]["prefill"], &tuned["races"][0]["flag"]), (&json!(0.5), &Value::Null));
    assert_eq!((&tuned["advice"]["flags"], &tuned["advice"]["files"]), (&json!([]), &json!([])));

    rig.take_deeds();
    assert!(rig.run(&tune).succeeded().out.contains("already at its best"));
    assert_eq!(requests(&rig, "open"), [] as [Value; 0], "the answer was known");

    let installed = rig.json(&format!("install --yes -- vllm serve dense-fp8 {SMALL}"));
    assert_eq!((&installed["changes"], &installed["flags"]), (&json!([]), &json!([])));
    assert!(installed["notes"][0].as_str().unwrap().contains("files go unread"));
    assert!(rig.run("report").succeeded().out.contains("did not beat the server's own kernel"));
}

#[test]
fn a_server_with_no_tuned_kernel_is_at_its_best() {
    let rig = rig(Rival::default());
    assert!(rig.run("tune -- vllm serve dense").succeeded().out.contains("already at its best"));
    assert_eq!(requests(&rig, "open"), [] as [Value; 0]);
}

#[test]
fn a_flag_is_advised_only_for_the_server_that_it_won_on() {
    let rig = rig(Rival { times: [1.3, 1.0], ..Rival::default() });
    rig.write(&format!("{DENSE}/README"), "");
    let server = format!("-- vllm serve dense-fp8 {SMALL}");
    let tuned = rig.json(&format!("tune --budget 4 {server}"));
    assert_eq!(
        (&tuned["races"][0]["flag"], &tuned["races"][0]["decode"]),
        (&json!("--linear-backend triton"), &json!(1.3))
    );
    let last = requests(&rig, "race").pop().unwrap();
    assert_eq!(
        items(&last["batches"]).iter().map(|batch| batch[0].clone()).collect::<Value>(),
        json!([1, 64, 256, 1024])
    );

    // Without its files the flag would lose.
    let flagged =
        |server: &str| items(&started(&rig.run(&format!("run {server}")))["arguments"]).contains(&json!("triton"));
    assert!(!flagged(&server));
    assert_eq!(rig.json(&format!("install --yes {server}"))["flags"], json!(["--linear-backend triton"]));
    assert!(flagged(&server) && flagged(&format!("{server} --served-model-name other")));
    assert!(!flagged(&format!("{server} --dtype half")) && !flagged("-- vllm serve dense-fp8"));
    assert_eq!(rig.json("install")["flags"], json!([]));

    // Nor does it hold for files that have changed since.
    let file = format!("tuned/{}", tuned["results"][0]["file"].as_str().unwrap());
    let mut table = rig.read(&file);
    table["2"]["num_stages"] = 5.into();
    rig.write(&file, table.to_string());
    assert!(!flagged(&server));
}

#[test]
fn no_flag_is_advised_that_loses_anywhere_or_that_was_not_raced() {
    let usual = || Rival { experts: "FLASHINFER_CUTLASS".into(), times: [2.0, 2.0], ..Rival::default() };
    for (rival, model, words) in [
        (Rival { times: [0.9, 2.0], ..usual() }, "moe", "0.90x its speed at 1 tokens"),
        (Rival { times: [1.01, 1.01], ..usual() }, "moe", "has only 1.01x in decode"),
        (Rival { difference: 1.2, ..usual() }, "moe", "outputs differ by 1.20"),
        (Rival { refusal: Some("ValueError: no".into()), ..usual() }, "moe", "does not take the flag"),
        (Rival { import_error: Some("ImportError: no".into()), ..usual() }, "dense-fp8", "cannot be timed here"),
        (Rival { experts: "MARLIN".into(), ..usual() }, "moe-gptq", "no flag that would change that is safe"),
        (Rival::default(), "moe-fp8 -dp 2 -ep", "no flag that would change that is safe"),
        (usual(), "moe -sc.model draft", "no flag that would change that is safe"),
    ] {
        let tuned = rig(rival).json(&format!("tune --budget 3 -- vllm serve {model} {SMALL}"));
        assert!(tuned.to_string().contains(words), "{words}: {} {}", tuned["races"], tuned["skipped"]);
        assert_eq!((&tuned["advice"]["flags"], &tuned["advice"]["variables"]), (&json!([]), &json!({})), "{words}");
    }
    let tuned = rig(usual()).json(&format!("tune --budget 3 -- vllm serve moe {SMALL}"));
    assert_eq!(tuned["advice"]["flags"], json!(["--moe-backend triton"]));
}

#[test]
fn a_named_family_is_tuned_whole_and_still_raced() {
    let tuned = rig(Rival::default()).json(&format!("tune w8a8-block --budget 3 -- vllm serve dense-fp8 {SMALL}"));
    assert_eq!(tuned["tasks"][0]["batch_sizes"], json!([1, 64, 96, 128, 256, 512, 1024]));
    assert!(tuned["races"][0]["decode"].is_number() && tuned["races"][0]["flag"].is_null());
}

#[test]
fn run_becomes_the_server_and_hides_none_of_its_files() {
    let rig = rig(Rival::default());
    let server = format!("vllm serve moe {SMALL}");
    let file = rig.json(&format!("tune --budget 3 -- {server}"))["results"][0]["file"].clone();
    rig.write("own/NVIDIA_H100_80GB_HBM3_SHRINK.json", "{}");

    let mut run = rig.command(&format!("run -- OWN=1 VLLM_TUNED_CONFIG_FOLDER=own {server} --chat-template"));
    let running = Running::start(run.arg("it's $(text)"));
    let (pid, server) = (running.pid().as_raw_nonzero().get(), started(&running.wait()));
    assert_eq!((&server["pid"], items(&server["arguments"]).last()), (&json!(pid), Some(&json!("it's $(text)"))));
    assert_eq!(server["variables"]["OWN"], "1");
    let staged = rig.files(server["variables"]["VLLM_TUNED_CONFIG_FOLDER"].as_str().unwrap(), "json");
    assert_eq!(json!(staged.keys().collect::<Vec<_>>()), json!([file, "NVIDIA_H100_80GB_HBM3_SHRINK.json"]));
}

#[test]
fn nothing_keeps_run_from_starting_the_server() {
    let rig = rig(Rival::default());
    let untouched = |command: &str, words: &str| {
        let ran = rig.run(&format!("run -- {command}"));
        assert_eq!(started(&ran)["variables"], json!({}));
        assert!(ran.err.contains(words), "{}", ran.err);
    };
    untouched("vllm serve moe", "`tiletune tune` writes them");
    untouched("vllm serve s3://bucket/model", "nothing is applied");
    untouched("vllm serve moe -tp two", "no size");
    let file = rig.json(&format!("tune --budget 3 -- vllm serve moe {SMALL}"))["results"][0]["file"].clone();
    untouched("vllm serve moe --enable-lora", "tiles of the experts' adapters");
    rig.write(&format!("tuned/{}", file.as_str().unwrap()), r#"{"1": {"BLOCK_SIZE_M": 17}}"#);
    untouched("vllm serve moe", "fails its check");
    rig.write("tuned/journal/servers.jsonl", "no journal\n");
    untouched("vllm serve moe", "nothing is applied");

    rig.run("run -- ./start.sh").refused(2, "the server's own command");
    rig.run("run -- /no/vllm serve moe").failed(1, "cannot start /no/vllm");
}

#[test]
fn sglang_gets_its_adapters_layers_and_its_own_files() {
    let rig = rig(Rival::default());
    let shipped = "sglang/kernels/ops/gemm/csgmv_configs/triton_3_5_1/lora_shrink,K=1,R=1,S=1,device=NVIDIA_H200.json";
    rig.write(shipped, "{}");
    for (name, rank) in [("a", 8), ("b", 32)] {
        rig.write(&format!("{name}/adapter_config.json"), json!({"r": rank, "target_modules": ["v_proj"]}).to_string());
    }
    let server = "--engine-path sglang -- sglang serve dense --lora-paths x=a b --chunked-prefill-size 4096";
    let tuned = rig.json(&format!("tune --budget 12 {server}"));
    assert_eq!(column(&tuned["tasks"], "title"), json!(["shrink K=512 R=32 S=3", "expand K=1024 R=32 S=3"]));
    assert_eq!(column(&tuned["tasks"], "batch_sizes"), json!([[16], [16]]));
    assert!(tuned["tasks"][0]["conditions"]["workload"].as_str().unwrap().contains("4096 tokens of prefill"));

    let variables = &started(&rig.run(&format!("run {server}")))["variables"];
    assert_eq!(rig.files(variables["SGLANG_LORA_CONFIG_DIR"].as_str().unwrap(), "json").len(), 3);
}

#[test]
fn vllm_gets_every_layer_that_it_adapts_and_a_file_that_no_other_can_crash() {
    let rig = rig(Rival::default());
    rig.write("a/adapter_config.json", json!({"r": 8, "target_modules": ["v_proj"]}).to_string());
    let server = format!("-- vllm serve dense --enable-lora --lora-modules x=a --max-loras 3 {SMALL}");
    let titles = |flags: &str| column(&rig.json(&format!("plan {server} {flags}"))["tasks"], "title");
    let shrinks = ["shrink K=512 N=16 S=3", "shrink K=512 N=16 S=1", "shrink K=512 N=16 S=2"];
    let expands = ["expand K=16 N=512 S=3", "expand K=16 N=512 S=1", "expand K=16 N=512 S=2"];
    assert_eq!(titles(""), json!([shrinks, expands].concat()));
    assert_eq!(
        titles("-tp 2 --fully-sharded-loras --max-lora-rank 32 --lora-target-modules qkv_proj o_proj"),
        json!(["shrink K=512 N=16 S=3", "shrink K=256 N=32 S=1", "expand K=32 N=256 S=3", "expand K=32 N=256 S=1"])
    );

    let tuned = rig.json(&format!("tune --budget 12 {server}"));
    let variables = &started(&rig.run(&format!("run {server}")))["variables"];
    let folder = variables["VLLM_TUNED_CONFIG_FOLDER"].as_str().unwrap();
    let text = fs::read_to_string(format!("{folder}/NVIDIA_H100_80GB_HBM3_EXPAND_TRUE.json")).unwrap();
    let file: Value = serde_json::from_str(&text).unwrap();
    let is_last = |result: &&Value| result["batch_size"] == 64 && result["file"].to_string().contains("EXPAND");
    assert_eq!(file["4"]["2"]["64"]["16"]["512"], items(&tuned["results"]).iter().rfind(is_last).unwrap()["config"]);
    assert_eq!(file["4"]["5"]["64"]["16"]["65536"]["block_n"], 64, "five slices keep vLLM's default");
    let entries = rig.json("lookup tuned/NVIDIA_H100_80GB_HBM3_EXPAND_TRUE.json --batch-size 64 --shape 512x16");
    assert_eq!(entries["slots=4,slices=2,K=16,N=512"], file["4"]["2"]["64"]["16"]["512"]);

    for (before, after) in [("env VLLM_BATCH_INVARIANT=1", ""), ("", "--lora-split-k-reduction kernel")] {
        let ran = rig.run(&format!("run {} {after}", server.replacen("--", &format!("-- {before}"), 1)));
        assert_eq!(started(&ran)["variables"], json!({}), "{}", ran.err);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_four_files_of_the_experts_adapters_agree_or_none_is_applied() {
    let rig = rig(Rival::default());
    let server = "-- vllm serve moe --enable-lora --lora-target-modules experts --cudagraph-capture-sizes 8 16 32 64 72 \
                  --max-num-batched-tokens 1024";
    let tune = || {
        let mut tune = rig.command(&format!("tune vllm-lora --json {server}"));
        Ran::of(tune.env("TILETUNE_NVRTC", nvrtc_folder())).succeeded().json()
    };
    // This release reads only `block_m`, so its four values are tried beside each of the four untouched tiles.
    assert_eq!(column(&tune()["tasks"], "configs"), json!([16, 4, 4, 4]));
    fs::rename(rig.path("vllm-0.26.0.dist-info"), rig.path("vllm-0.35.0.dist-info")).unwrap();
    let tuned = tune();
    let files: Vec<_> =
        items(&tuned["tasks"]).iter().map(|task| format!("tuned/{}", task["file"].as_str().unwrap())).collect();
    assert!(files.len() == 4 && files[3].ends_with("HBM3_FUSED_MOE_LORA_W2_EXPAND.json"), "{files:?}");
    let block_ms = |file: &String, slices: &str| -> Value {
        let rows = rig.read(file)["1"][slices].as_object().unwrap().clone();
        rows.into_iter().map(|(tokens, row)| (tokens, row["1"]["1"]["1"]["block_m"].clone())).collect()
    };
    let led = block_ms(&files[0], "2");
    assert!(led["72"].is_number() && ["8", "16", "32", "64"].map(|tokens| &led[tokens]) != [16, 16, 16, 32]);
    assert!(files.iter().all(|file| block_ms(file, "1") == led) && block_ms(&files[1], "2") == led);
    let run = || rig.run(&format!("run {server}"));
    assert!(started(&run())["variables"]["VLLM_TUNED_CONFIG_FOLDER"].is_string());

    let mut last = rig.read(&files[3]);
    last["1"]["1"]["72"]["1"]["1"]["1"]["block_m"] = 256.into();
    rig.write(&files[3], last.to_string());
    assert!(started(&run())["variables"] == json!({}) && run().err.contains("w2 expand gives 256"));
    fs::remove_file(rig.path(&files[3])).unwrap();
    assert!(started(&run())["variables"] == json!({}) && run().err.contains("which is missing"));
}

#[test]
fn a_lora_entry_that_loses_in_prefill_cannot_win_on_decode() {
    // The mock's times for the two stages are unrelated, so some of the finalists lose one.
    let tune = "tune --budget 6 --engine-path vllm -- sglang serve dense --enable-lora --max-lora-rank 16";
    let rejections = column(&rig(Rival::default()).json(tune)["tasks"], "rejections").to_string();
    assert!(rejections.contains("slower than the untuned entry in prefill"), "{rejections}");
}

#[test]
fn two_dashes_before_a_path_still_only_end_the_flags() {
    let rig = rig(Rival::default());
    rig.json(&format!("tune --budget 3 --save-dir=-odd -- vllm serve moe {SMALL}"));
    rig.run("check --engine vllm -- -odd").succeeded();
    rig.run("plan -- fused-moe").succeeded();
    rig.run("plan --engine sglang -- vllm serve moe").refused(2, "starts vllm");
    let lookups = &rig.json("check ./-odd -- vllm serve moe")["lookups"];
    assert!(lookups[0]["taken"].is_string() && lookups[0]["default_kernel"] == "TRITON");
}
