//! The crates know only what docs/architecture.md lets them know.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

const GPU_FAMILY: &str = "gpu-bench space tunecfg";
/// Each crate, and the others that it depends on.
const GRAPH: [(&str, &str); 12] = [
    ("tunecfg", ""),
    ("space", ""),
    ("shapes", "tunecfg"),
    ("tune", "space"),
    ("gpu-bench", "space tune tunecfg"),
    ("mot", GPU_FAMILY),
    ("lora-csgmv", GPU_FAMILY),
    ("w8a8-block", GPU_FAMILY),
    ("fused-moe", GPU_FAMILY),
    ("cpu-moe", "space tune tunecfg"),
    ("tiletune", "cpu-moe fused-moe gpu-bench lora-csgmv mot shapes space tune tunecfg w8a8-block"),
    ("cli", "tiletune"),
];
/// Outside crates, and the only one of ours that may name each.
const CONFINED: [(&str, &str); 5] =
    [("cust", "gpu-bench"), ("libloading", "gpu-bench"), ("clap", "cli"), ("indicatif", "cli"), ("anyhow", "cli")];

fn short(package: &Value) -> &str {
    package["name"].as_str().unwrap().trim_start_matches("tiletune-")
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
fn every_package_describes_itself() {
    for package in published() {
        for field in ["description", "license", "readme", "rust_version"] {
            assert!(package[field].is_string(), "{} has no {field}", short(&package));
        }
        assert!(std::path::Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("LICENSE").is_file());
    }
}
