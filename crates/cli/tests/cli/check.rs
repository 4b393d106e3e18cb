//! `check`, on files that are spoilt in one way each, and on all that the engines ship.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::engines::{OMNI, SGLANG, VLLM, package};
use crate::mock::Scenario;
use crate::rig::{DENSE, Ran, Rig, W8A8_FILE, column, items, walk, workspace};

#[test]
fn check_reports_what_we_tolerate_and_the_engine_does_not() {
    let rig = Rig::new();
    let entry = r#"{"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}"#;
    let clean = format!(r#"{{"1": {entry}}}"#);
    let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let spoilt = [
        (format!("\u{feff}{clean}").into_bytes(), "cannot load"),
        (utf16, "cannot load"),
        (clean.replace(r#""1""#, r#""1.0""#).into_bytes(), "cannot load"),
        (clean.replace("128", "128.0").into_bytes(), "as a size"),
        (clean.replace("128", "256").into_bytes(), "wrong results"),
        (clean.replacen('{', r#"{"triton_version": "3.6.0", "#, 1).into_bytes(), "crashes"),
        (clean.replacen('{', r#"{"note": "mine", "#, 1).into_bytes(), "note"),
    ];
    let file = format!("tuned/{W8A8_FILE}");
    for (contents, words) in spoilt {
        rig.write(&file, contents);
        let ran = rig.run("check tuned --engine vllm --json").failed(1, "1 of 1 file");
        let problem = &ran.json()["files"][0]["problems"][0];
        assert!(problem["level"] == "error" && problem["message"].to_string().contains(words), "{problem}");
    }

    rig.write(&file, clean.replace(", ", ",\r\n"));
    let sparse = rig.json("check tuned --engine vllm");
    assert_eq!(column(&sparse["files"][0]["problems"], "level"), json!(["warning"]));
    rig.run("check tuned --engine sglang").failed(1, "1 of 1 file");
}

const MOE: &str = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3";
const BLOCK: &str = "dtype=fp8_w8a8,block_shape=[128, 128]";

/// The messages at a level, for a file of one entry: a sound tile with these changes.
fn found(engine: &str, file: &str, changes: Value, level: &str) -> String {
    let mut entry = json!({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1});
    entry.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    entry.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    let (rig, table) = (Rig::new(), json!({"16": entry}));
    rig.write(
        &format!("tuned/{file}.json"),
        if engine == "vllm-omni" { json!({"3584_3584": table}) } else { table }.to_string(),
    );
    let report = rig.run(&format!("check tuned --engine {engine} --json")).json();
    let problems = items(&report["files"][0]["problems"]).iter().filter(|problem| problem["level"] == level);
    problems.map(|problem| problem["message"].as_str().unwrap()).collect()
}

#[test]
fn an_entry_is_held_to_its_launcher_and_its_device() {
    let (versioned, deep) = (format!("configs/triton_3_6_0/{MOE}"), json!({"BLOCK_SIZE_N": 256, "num_stages": 5}));
    let w8a8 = |k, device| format!("N=512,K={k},device_name={device},{BLOCK}");
    let lora = "csgmv_configs/triton_3_6_0/lora_shrink,K=1024,R=64,S=1,device=NVIDIA_L4";
    let cases = [
        ("vllm", MOE.to_owned(), deep.clone(), ""),
        ("vllm", "E=8,N=7168,device_name=NVIDIA_L40S".into(), deep.clone(), "shared memory"),
        ("vllm", "E=8,N=7168,device_name=NVIDIA_GeForce_RTX_5070_Ti".into(), deep.clone(), "shared memory"),
        ("vllm", "E=8,N=7168,device_name=Tesla_T4".into(), deep.clone(), "shared memory"),
        ("vllm", "E=8,N=7168,device_name=Tesla_T4".into(), json!({"BLOCK_SIZE_N": 64, "num_stages": 8}), ""),
        ("vllm", "E=8,N=7168,device_name=NVIDIA_Z9000".into(), deep.clone(), ""),
        (
            "vllm-omni",
            "device_name=A100SXM480GB,dtype=w16a16".into(),
            json!({"BLOCK_SIZE_K": 256, "num_stages": 4}),
            "shared memory",
        ),
        ("sglang", lora.into(), json!({"BLOCK_N": 256, "BLOCK_K": 256}), "shared memory"),
        ("sglang", lora.into(), json!({"BLOCK_N": 16}), "lacks BLOCK_K"),
        ("vllm", MOE.into(), json!({"BLOCK_SIZE_M": 48}), "powers of two"),
        ("vllm", MOE.into(), json!({"BLOCK_SIZE_M": -16}), "no size"),
        ("vllm", MOE.into(), json!({"BLOCK_SIZE_N": null}), "lacks BLOCK_SIZE_N"),
        ("vllm", MOE.into(), json!({"time_us": 5}), "does not take"),
        ("vllm", MOE.into(), json!({"kpack": 2}), "does not take"),
        ("vllm", "E=8,N=7168,device_name=AMD_Instinct_MI300X".into(), json!({"kpack": 2}), ""),
        ("vllm", MOE.into(), json!({"SPLIT_K": 1}), ""),
        ("sglang", versioned.clone(), json!({"SPLIT_K": 1}), "does not take"),
        ("vllm", format!("{MOE},dtype=int4_w4a16"), json!({}), "lacks SPLIT_K"),
        ("vllm", format!("{MOE},{}", BLOCK.replace(' ', "")), json!({"BLOCK_SIZE_K": 256}), ""),
        ("sglang", format!("{versioned},{BLOCK}"), json!({"BLOCK_SIZE_K": 256}), "wrong results"),
        ("sglang", w8a8(128, "NVIDIA_H200"), json!({"BLOCK_SIZE_K": 256}), ""),
        ("sglang", w8a8(512, "NVIDIA_H200"), json!({"SPLIT_K": 2}), ""),
        ("sglang", w8a8(512, "NVIDIA_H200"), json!({"SWAP_AB": false}), "does not take"),
        ("sglang", w8a8(512, "NVIDIA_L40S"), json!({"SPLIT_K": 2}), "does not take"),
        ("sglang", format!("configs/triton_3_6_0+git1/{MOE}"), json!({}), "crashes"),
        ("vllm", format!("{MOE},dtype=float8"), json!({}), "never forms"),
        ("vllm", "E=8,N=7168,device_name=".into(), json!({}), "device name is empty"),
    ];
    for (engine, file, changes, words) in cases {
        let errors = found(engine, &file, changes.clone(), "error");
        assert!(errors.contains(words) && errors.is_empty() == words.is_empty(), "{engine} {file} {changes}: {errors}");
    }
    assert!(found("sglang", MOE, json!({}), "warning").contains("only in a folder configs/triton_X_Y_Z"));
    let doubtful = json!({"BLOCK_SIZE_N": 256, "num_stages": 6});
    assert!(found("vllm", MOE, doubtful, "warning").contains("may need more than the device's 227 KiB"));
}

#[test]
fn the_projects_own_tables_pass() {
    let (rig, files) = (Rig::new(), walk(&workspace().join("configs")));
    for path in files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
        let engine = match path.file_name().unwrap().to_str().unwrap() {
            name if name.starts_with("tiletune-") => "native",
            name if name.starts_with("lora_") => "sglang",
            name if name.starts_with("device_name") => "vllm-omni",
            _ => "vllm",
        };
        let report = Ran::of(rig.command(&format!("check --json --engine {engine}")).arg(path)).succeeded().json();
        assert_eq!(report["files"][0]["problems"], json!([]), "{}", path.display());
    }
    rig.write("tuned/tiletune-mot,N=8,K=8,device=GPU.json", r#"{"format_version": 1, "1": {"block_m": 8}}"#);
    assert!(rig.run("check tuned --engine native").failed(1, "1 of 1").out.contains("no config of this kernel"));
}

#[test]
fn a_model_lists_the_files_that_the_engine_would_take() {
    let rig = Rig::new();
    let tuned = rig.json("tune fused-moe --model Mixtral-8x7B --dtype fp8_w8a8 --batch-size 4 --budget 3");
    let moe = format!("tuned/{}", tuned["results"][0]["file"].as_str().unwrap());
    rig.json("tune w8a8-block --shape 512x1024 --batch-size 4 --budget 3");
    let shipped = format!("{DENSE}/{W8A8_FILE}");
    rig.write(&shipped, "{}");
    // With no GPU, the files' own device is taken.
    rig.stage(Scenario { gpus: Vec::new(), ..Scenario::default() });
    let lookups = |flags: &str| rig.json(&format!("check tuned --engine vllm {flags}"))["lookups"].clone();
    assert_eq!(column(&lookups("--model Mixtral-8x7B --dtype fp8_w8a8"), "taken"), json!([moe]));
    assert_eq!(column(&lookups("--model Mixtral-8x7B --dtype fp8_w8a8 -tp 2"), "taken"), json!([null]));
    let dense = &lookups("--shape 512x1024")[0];
    assert_eq!(dense["taken"], json!(rig.path(shipped).canonicalize().unwrap()));
    assert_eq!(dense["passed_over"], format!("tuned/{W8A8_FILE}"));
}

#[test]
#[ignore = "needs the engines' wheels"]
fn the_errors_in_the_wheels_are_those_that_the_docs_list() {
    let errors = |release: &str| {
        let is_table = |path: &std::path::PathBuf| {
            let name = path.file_name().unwrap().to_str().unwrap();
            name.ends_with(".json") && ["E=", "N=", "lora_", "device_name="].iter().any(|start| name.starts_with(start))
        };
        let files: Vec<_> = walk(&package(release)).into_iter().filter(is_table).collect();
        let mut counts = BTreeMap::new();
        if files.is_empty() {
            return (0, json!(counts));
        }
        let rig = Rig::new();
        let mut check = rig.command(&format!("check --json --engine {}", release.split('-').next().unwrap()));
        for file in items(&Ran::of(check.args(&files)).json()["files"]) {
            for problem in items(&file["problems"]).iter().filter(|problem| problem["level"] == "error") {
                let (message, kinds) =
                    (problem["message"].as_str().unwrap(), ["is empty", "file name", "wrong results"]);
                *counts
                    .entry(kinds.into_iter().find(|kind| message.contains(kind)).unwrap_or(message).to_owned())
                    .or_insert(0) += 1;
            }
        }
        (files.len(), json!(counts))
    };
    assert_eq!(errors(VLLM), (613, json!({"file name": 9})));
    assert_eq!(errors(SGLANG), (689, json!({"is empty": 2, "wrong results": 1})));
    assert_eq!(errors(OMNI), (0, json!({})));
}

#[test]
fn a_k_tile_must_compile_and_stay_in_one_scale_block() {
    assert!(found("vllm", MOE, json!({"BLOCK_SIZE_K": 8}), "error").contains("at least 16"));
    assert_eq!(found("vllm", MOE, json!({"BLOCK_SIZE_K": 16}), "error"), "");
    let dense = W8A8_FILE.replace(".json", "").replace("128", "96");
    assert!(found("vllm", &dense, json!({}), "error").contains("across scale blocks of 96"));
    assert_eq!(found("vllm", &dense, json!({"BLOCK_SIZE_K": 32}), "error"), "");
}

#[test]
fn a_finished_install_is_not_passed_over() {
    let rig = Rig::new();
    rig.write(&format!("{DENSE}/README"), "");
    rig.json("tune w8a8-block --shape 512x1024 --batch-size 16 --budget 2");
    let passed_over = || rig.json("check tuned --engine vllm --shape 512x1024")["lookups"][0]["passed_over"].clone();
    assert!(passed_over().is_string());
    rig.json("install --yes");
    assert!(passed_over().is_null());
    rig.json("tune w8a8-block --shape 512x1024 --batch-size 17 --budget 2");
    assert!(passed_over().is_string());
}
