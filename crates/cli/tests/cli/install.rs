//! `install`, and the way back.

use std::fs;

use serde_json::{Value, json};

use crate::mock::sha256;
use crate::rig::{CPU, DENSE, Ran, Rig, W8A8, W8A8_FILE, column, walk, workspace};

const SGLANG_MOE: &str = "sglang/srt/layers/moe/moe_runner/triton_utils/configs";
const MOE: &str = "fused-moe --model Mixtral-8x7B --batch-size 4 --budget 3";
const MOE_FILE: &str = "E=8,N=14336,device_name=NVIDIA_H100_80GB_HBM3.json";

fn table(block_m: u32) -> String {
    json!({"7": {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 2}}).to_string()
}

fn contents(rig: &Rig, folder: &str) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let mut files: Vec<_> =
        walk(&rig.path(folder)).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect();
    files.sort();
    files
}

fn actions(installed: &Value) -> Value {
    column(&installed["changes"], "action")
}

#[test]
fn a_package_changes_only_when_told_to_and_can_be_restored() {
    let (rig, shipped) = (Rig::new(), format!("{DENSE}/{W8A8_FILE}"));
    rig.write(&shipped, table(16));
    rig.json("tune w8a8-block --shape 512x1024,256x1024 --batch-size 16 --budget 4");
    let before = contents(&rig, "vllm");

    let listed = rig.run("install --dry-run").succeeded().out;
    assert!(
        listed.contains("would add") && listed.contains("would update") && listed.contains("not tuned:"),
        "{listed}"
    );
    rig.run("install").failed(1, "2 files of vllm's own package would change; --yes");
    assert_eq!(contents(&rig, "vllm"), before);

    let installed = rig.json("install --yes");
    assert_eq!((actions(&installed), &installed["flags"]), (json!(["add", "update"]), &json!([])));
    assert!(installed["notes"][0].as_str().unwrap().contains("the w8a8-block files will go unread"));
    assert_eq!(column(&installed["files"], "tuned"), json!([true, true]));
    assert_eq!(fs::read_to_string(installed["changes"][1]["backup"].as_str().unwrap()).unwrap(), table(16));
    assert_eq!(rig.read(&shipped), rig.read(&format!("tuned/{W8A8_FILE}")));
    rig.json(&format!("check {DENSE} --engine vllm"));
    assert_eq!(actions(&rig.json("install")), json!([]));

    // A second install keeps the first backup.
    rig.json(&format!("tune {W8A8}"));
    assert_eq!(actions(&rig.json("install --yes")), json!(["update"]));
    assert_eq!(column(&rig.json("install --undo --dry-run")["changes"], "made"), json!([false, false]));
    assert_eq!(actions(&rig.json("install --undo")), json!(["remove", "restore"]));
    assert_eq!(contents(&rig, "vllm"), before);
}

/// The first release wrote the sample: it added one file to a package, and updated another. Never change it.
#[test]
fn what_the_first_release_installed_can_be_added_to_and_taken_back() {
    let sample = workspace().join("crates/cli/tests/cli/samples/installed-v1");
    for installs_again in [false, true] {
        let rig = Rig::new();
        for path in walk(&sample) {
            rig.write(&format!("{DENSE}/{}", path.strip_prefix(&sample).unwrap().display()), fs::read(&path).unwrap());
        }
        if installs_again {
            rig.json(&format!("tune {W8A8} --seed 1"));
            assert_eq!(actions(&rig.json("install --yes")), json!(["update"]));
        }
        assert_eq!(actions(&rig.json("install --undo --engine vllm")), json!(["remove", "restore"]));
        assert_eq!(contents(&rig, DENSE), [(rig.path(format!("{DENSE}/{W8A8_FILE}")), table(16).into_bytes())]);
    }
}

#[test]
fn a_file_that_an_upgrade_has_replaced_is_the_new_original() {
    let (rig, shipped) = (Rig::new(), format!("{DENSE}/{W8A8_FILE}"));
    rig.write(&shipped, table(16));
    rig.json(&format!("tune {W8A8}"));
    rig.json("install --yes");
    rig.write(&shipped, table(32));
    assert_eq!(actions(&rig.json("install --undo")), json!(["leave"]));
    rig.json("install --yes");
    rig.json("install --undo");
    assert_eq!(fs::read_to_string(rig.path(shipped)).unwrap(), table(32));
}

#[test]
fn a_variable_is_printed_for_a_shell_or_else_followed() {
    let rig = Rig::new();
    rig.json(&format!("tune {MOE}"));
    let odd = "it's $(here)";
    let out = Ran::of(rig.command("install --to").arg(odd)).succeeded().out;
    let export = out.lines().find(|line| line.contains("export")).unwrap();
    let script = format!("{export}; printf %s \"$VLLM_TUNED_CONFIG_FOLDER\"");
    let folder = Ran::of(rig.program("/bin/sh").args(["-c", &script])).succeeded().out;
    assert!(folder.ends_with(odd) && rig.path(&folder).join(MOE_FILE).is_file() && !out.contains("--moe-backend"));

    Ran::of(rig.command("install").env("VLLM_TUNED_CONFIG_FOLDER", "set")).succeeded();
    rig.json("install");
    assert!(["set", ".local/share/tiletune/vllm"].iter().all(|folder| rig.path(folder).join(MOE_FILE).is_file()));

    // The variable's folder wins over the package.
    rig.write(&format!("set/{MOE_FILE}"), table(16));
    rig.write("vllm/model_executor/layers/fused_moe/configs/README", "");
    let mut packaged = rig.command("install --into-package --yes");
    Ran::of(&mut packaged).succeeded();
    Ran::of(packaged.env("VLLM_TUNED_CONFIG_FOLDER", "set")).failed(1, "would take another file");
}

#[test]
fn installs_from_several_save_folders_add_up() {
    let (rig, omni) = (Rig::new(), "--engine vllm-omni --engine-path vllm");
    let tune = |flags: &str| rig.json(&format!("tune mot {omni} --budget 4 {flags}"))["results"][0].clone();
    let results = [
        tune("--shape 256x512 --batch-size 1 --save-dir a"),
        tune("--shape 256x512 --batch-size 2 --save-dir b"),
        tune("--shape 512x256 --batch-size 1 --save-dir c"),
    ];
    for folder in ["a", "b", "c"] {
        rig.json(&format!("install {folder} --to all"));
    }
    let file = rig.read(&format!("all/{}", results[0]["file"].as_str().unwrap()));
    for (result, section) in results.iter().zip(["512_256", "512_256", "256_512"]) {
        assert_eq!(file[section][result["batch_size"].to_string()], result["config"]);
    }

    // vLLM shares the variable, and so the folder.
    rig.json(&format!("tune {MOE}"));
    rig.json("install --to all");
    rig.json(&format!("install --undo {omni} --to all"));
    assert_eq!(rig.files("all", "json").into_keys().collect::<Vec<_>>(), [MOE_FILE]);
    rig.json("install --undo --to all");
    assert_eq!(contents(&rig, "all"), []);
}

#[test]
fn sglangs_own_files_are_mirrored_and_never_hide_a_tuned_one() {
    let (rig, sglang) = (Rig::new(), "--engine sglang --engine-path sglang");
    let [other, next] =
        [1, 7168].map(|width| format!("triton_3_8_0/E=8,N={width},device_name=NVIDIA_H100_80GB_HBM3.json"));
    for file in [&other, &next, &format!("triton_3_8_0/{MOE_FILE}")] {
        rig.write(&format!("{SGLANG_MOE}/{file}"), table(16));
    }
    rig.write(&format!("{SGLANG_MOE}/triton_3_8_0/E=2,N=2,device_name=NVIDIA_L4.json"), table(17));
    rig.json(&format!("tune {MOE} {sglang}"));
    rig.write(&format!("tuned/configs/triton_3_1_0/{MOE_FILE}"), table(64));
    rig.run(&format!("install {sglang} --to tuned")).refused(2, "name another with --to");
    let install = |folder: &str| rig.json(&format!("install {folder} {sglang} --to site --triton-version 3.7.1"));
    let installed = install("tuned");
    assert_eq!(actions(&installed), json!(["add", "add", "mirror", "mirror"]));
    assert!(
        installed["files"][0]["taken"].as_str().unwrap().ends_with(&format!("site/configs/triton_3_7_1/{MOE_FILE}"))
    );
    assert!(installed["variables"]["SGLANG_MOE_CONFIG_DIR"].is_string() && installed["notes"][0].is_string());
    rig.json("check site --engine sglang");

    // A newer release changes one file, and another is tuned.
    rig.write(&format!("{SGLANG_MOE}/{other}"), table(32));
    rig.json(&format!("tune {MOE} {sglang} -tp 2 --save-dir second"));
    assert_eq!(actions(&install("second")), json!(["add", "add", "mirror", "remove"]));
    assert_eq!(rig.files("site/configs/triton_3_8_0", "json").into_values().collect::<Vec<_>>(), [table(32)]);

    rig.json(&format!("install --undo {sglang} --to site"));
    assert_eq!(contents(&rig, "site"), []);
}

#[test]
fn what_cannot_be_installed_is_refused_with_the_cause() {
    let rig = Rig::new();
    rig.run("install").refused(1, "cannot read tuned");
    rig.json(&format!("tune {MOE}"));
    rig.json(&format!("tune {CPU} --qlen 1 --budget 2"));
    rig.run("install").refused(2, "files for vllm and native; choose with --engine");
    rig.run("install --engine sglang").refused(1, "no config files that sglang reads");
    assert_eq!(column(&rig.json("install --engine native")["files"], "tuned"), json!([true]));
    rig.run("install --engine vllm --device-name NVIDIA_L4").refused(1, "will not look for");

    let record = |version: u32, file: &str| json!({"format_version": version, "files": {file: {"replaced": false, "mirror": false, "digests": []}}});
    for (record, words) in [(record(2, "a"), "version 2"), (record(1, "../a"), "not inside")] {
        rig.write("site/.tiletune-install/record", record.to_string());
        rig.run("install --undo --engine vllm --to site").refused(1, words);
    }
    rig.write(&format!("tuned/{MOE_FILE}"), table(17));
    rig.run("install --engine vllm --to new").refused(1, "powers of two");
    assert!(!rig.path("new").exists());
}

/// As the first release writes it. Later ones must still find the way back.
#[test]
fn a_version_1_record_is_undone() {
    let (rig, written) = (Rig::new(), table(16));
    let line = json!({"replaced": true, "mirror": false, "digests": [sha256(written.as_bytes())]});
    rig.write("site/.tiletune-install/record", json!({"format_version": 1, "files": {MOE_FILE: line}}).to_string());
    rig.write(&format!("site/.tiletune-install/backup/{MOE_FILE}.orig"), table(32));
    rig.write(&format!("site/{MOE_FILE}"), written);
    rig.json("install --undo --engine vllm --to site");
    assert_eq!(contents(&rig, "site"), [(rig.path("site").join(MOE_FILE), table(32).into_bytes())]);
}
