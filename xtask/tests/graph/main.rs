//! The crates know only what docs/contributing.md lets them know.

mod modules;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const GPU_FAMILY: &str = "family launch space tunecfg";
/// Each crate, and the others that it depends on, which stand above it.
const GRAPH: [(&str, &str); 23] = [
    ("tunecfg", ""),
    ("space", ""),
    ("shapes", "tunecfg"),
    ("tune", "space"),
    ("launch", "space tunecfg"),
    ("gpu-bench", "launch space tune"),
    ("cpu-moe", "shapes space tune tunecfg"),
    ("engines", "tunecfg"),
    ("prove", "engines tune tunecfg"),
    ("job", "cpu-moe engines gpu-bench prove shapes space tune tunecfg"),
    ("runner", "gpu-bench job space tune tunecfg"),
    ("family", "engines job launch runner shapes space tune tunecfg"),
    ("mot", GPU_FAMILY),
    ("lora-csgmv", GPU_FAMILY),
    ("w8a8-block", GPU_FAMILY),
    ("fused-moe", GPU_FAMILY),
    ("vllm-lora", GPU_FAMILY),
    ("cpu-family", "cpu-moe family job runner tune tunecfg"),
    ("planner", "engines family gpu-bench job launch runner shapes space tune tunecfg"),
    ("deploy", "engines family gpu-bench job planner prove runner space tune tunecfg"),
    ("ray", "family gpu-bench job planner runner"),
    (
        "tiletune",
        "cpu-family cpu-moe deploy family fused-moe gpu-bench job launch lora-csgmv mot planner prove ray runner shapes \
         space tune tunecfg vllm-lora w8a8-block",
    ),
    ("cli", "tiletune"),
];
/// Outside crates, and the only one of ours that may name each.
const CONFINED: [(&str, &str); 5] =
    [("cust", "launch"), ("libloading", "launch"), ("clap", "cli"), ("indicatif", "cli"), ("anyhow", "cli")];
/// The crates that serve every family alike.
const IMPARTIAL: [&str; 6] = ["runner", "family", "planner", "deploy", "ray", "cli"];

fn short(package: &Value) -> &str {
    package["name"].as_str().unwrap().trim_start_matches("tiletune-")
}

fn sources(package: &Value) -> PathBuf {
    Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("src")
}

fn published() -> Vec<Value> {
    let output = Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version", "1"]).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    metadata["packages"].as_array().unwrap().iter().filter(|package| package["publish"].is_null()).cloned().collect()
}

#[test]
fn the_graph_is_the_designed_one() {
    let packages = published();
    assert_eq!(packages.iter().map(short).collect::<BTreeSet<_>>(), GRAPH.iter().map(|(name, _)| *name).collect());
    for (name, allowed) in GRAPH {
        let package = packages.iter().find(|package| short(package) == name).unwrap();
        let needed = package["dependencies"].as_array().unwrap().iter().filter(|each| each["kind"] != "dev");
        let (ours, others): (Vec<_>, Vec<_>) = needed.partition(|each| each["path"].is_string());
        assert_eq!(
            ours.into_iter().map(short).collect::<BTreeSet<_>>(),
            allowed.split_whitespace().collect(),
            "{name}"
        );
        for (outside, owner) in CONFINED {
            assert_eq!(others.iter().any(|each| short(each) == outside), name == owner, "{name} and {outside}");
        }
    }
}

#[test]
fn no_crate_depends_on_a_later_one() {
    for (place, (name, needed)) in GRAPH.iter().enumerate() {
        let is_earlier = |needed: &&str| GRAPH[..place].iter().any(|(earlier, _)| earlier == needed);
        assert_eq!(needed.split_whitespace().find(|needed| !is_earlier(needed)), None, "{name}");
    }
}

#[test]
fn no_modules_of_a_crate_import_each_other() {
    let circles = published().into_iter().filter_map(|package| {
        Some(format!("{}: {}", short(&package), modules::circle(&modules::read(&sources(&package)))?.join(" -> ")))
    });
    assert_eq!(circles.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_shared_crates_name_no_family() {
    let kinds = ["Mot", "Lora", "W8a8", "FusedMoe", "CpuMoe"];
    let names: Vec<_> =
        kinds.iter().flat_map(|kind| [format!("Family::{kind}"), format!("FileName::{kind}")]).collect();
    for package in published().iter().filter(|package| IMPARTIAL.contains(&short(package))) {
        for (module, code) in modules::read(&sources(package)) {
            assert_eq!(
                names.iter().find(|name| code.contains(*name)),
                None,
                "{}::{}",
                short(package),
                module.join("::")
            );
        }
    }
}

#[test]
fn an_engine_that_only_launches_builds_no_tuner() {
    let arguments = "tree --package tiletune --no-default-features --features launch --edges normal --prefix none";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    let ours: BTreeSet<_> = tree.lines().filter_map(|line| line.split(' ').next()?.strip_prefix("tiletune-")).collect();
    let wanted = ["fused-moe", "launch", "lora-csgmv", "mot", "space", "tunecfg", "w8a8-block"];
    assert_eq!(ours, wanted.into(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_package_describes_itself() {
    for package in published() {
        for field in ["description", "license", "readme", "rust_version"] {
            assert!(package[field].is_string(), "{} has no {field}", short(&package));
        }
        assert!(Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("LICENSE").is_file());
    }
}
