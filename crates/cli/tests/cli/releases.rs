//! `tune`, `check` and `install` against old, middling and current releases of each engine, by their real source.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::engines::package;
use crate::mock::H100;
use crate::rig::{Ran, Rig, column, items, variable, workspace};
use crate::serving::write_models;

/// Each release, whether it takes `USE_TMA` in the main file, and whether it reads a `_down` file.
const RELEASES: [(&str, bool, bool); 6] = [
    ("vllm-0.26.0", false, false),
    ("vllm-0.30.0", false, false),
    ("vllm-0.35.0", true, true),
    ("sglang-0.5.17", false, true),
    ("sglang-0.5.20", true, true),
    ("sglang-1.0.1", true, true),
];

/// A command for a release, with the mock GPU and compiler, and the real Python to read its source.
fn command(rig: &Rig, release: &str, arguments: &str, server: &str) -> Command {
    let mut command = rig.command(arguments);
    command
        .arg("--json")
        .arg("--engine-path")
        .arg(package(release))
        .env("MOCK_REAL_PYTHON", variable("TILETUNE_TEST_PYTHON"));
    command.args(["--", release.split('-').next().unwrap(), "serve"]).args(server.split(' '));
    command
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn only_keys_that_the_release_takes_are_written_checked_and_installed() {
    for (release, takes_tma, reads_down) in RELEASES {
        let rig = Rig::new();
        write_models(&rig);
        let graphs = if release.starts_with("vllm") {
            "--max-num-seqs 1 --max-num-batched-tokens"
        } else {
            "--cuda-graph-max-bs 1 --chunked-prefill-size"
        };
        let run = |arguments: &str| Ran::of(&mut command(&rig, release, arguments, &format!("moe-fp8 {graphs} 4")));
        let tune = || run("tune fused-moe --budget 16 --hidden-size 4096").succeeded().json();
        let tasks = tune()["tasks"].clone();
        assert_eq!(items(&tasks).len(), 1 + usize::from(reads_down), "{release}");
        let file = format!("tuned/{}", tasks[0]["file"].as_str().unwrap());
        let has_tma = || fs::read_to_string(rig.path(&file)).unwrap().contains("USE_TMA");
        assert!(takes_tma || !has_tma(), "{release}");
        run("check").succeeded();

        // As a file for another release has it.
        let mut table = rig.read(&file);
        table["4096"]["USE_TMA"] = false.into();
        rig.write(&file, table.to_string());
        let engine = release.split('-').next().unwrap();
        let install = || {
            let mut install = rig.command(&format!("install --engine {engine} --to site --dry-run --engine-path"));
            Ran::of(install.arg(package(release)).env("MOCK_REAL_PYTHON", variable("TILETUNE_TEST_PYTHON")))
        };
        if !takes_tma {
            let words = format!("\"USE_TMA\", which {} does not take", release.replace('-', " "));
            let problems = column(&run("check").failed(1, "had errors").json()["files"], "problems");
            assert!(problems.to_string().contains("USE_TMA"), "{release}: {problems}");
            install().failed(1, &words);
            tune();
            assert!(!has_tma(), "{release}: tuning again mends the file");
        }
        run("check").succeeded();
        install().succeeded();
    }
}

#[test]
#[ignore = "needs the engines' wheels, Triton and NVRTC"]
fn the_expert_kernel_of_every_release_compiles() {
    let rig = Rig::new();
    for (release, ..) in RELEASES {
        let mut compile = rig.command("compile fused-moe --model Mixtral-8x7B --batch-size 4096 --budget 1 --json");
        compile.args(["--device-name", H100, "--engine", release.split('-').next().unwrap(), "--engine-path"]);
        compile.arg(package(release)).arg("--python").arg(variable("TILETUNE_TEST_PYTHON"));
        let compiled = Ran::of(compile.env("PATH", std::env::var_os("PATH").unwrap())).succeeded().json();
        assert!(items(&column(&compiled["tasks"], "rejections")).iter().all(|each| *each == json!({})), "{release}");
    }
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn every_name_that_the_rival_worker_and_the_plugins_import_is_in_every_release() {
    for (release, ..) in RELEASES {
        let engine = release.split('-').next().unwrap();
        let mut scripts = vec![(format!("engines/src/rival/{engine}_side.py"), 15)];
        scripts.extend((engine == "sglang").then(|| ("python/tiletune/_plugins/in_sglang.py".into(), 2)));
        scripts.push((format!("python/tiletune/_plugins/{engine}_experts.py"), 2));
        scripts.extend((engine == "sglang").then(|| ("python/tiletune/_plugins/lora.py".into(), 0)));
        scripts.push((format!("python/tiletune/_plugins/{engine}_routing.py"), 0));
        for (script, least) in scripts {
            let mut python = Command::new(variable("TILETUNE_TEST_PYTHON"));
            python.arg(workspace().join("crates/cli/tests/cli/names.py")).arg(package(release));
            let found: Value = Ran::of(python.arg(workspace().join("crates").join(&script))).succeeded().json();
            let is_whole = found["missing"] == json!([]) && found["checked"].as_u64() > Some(least);
            assert!(is_whole, "{script} in {release}: {found}");
        }
    }
}
