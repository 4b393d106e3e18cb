//! A folder that a GPU server needs neither Rust nor a network to use.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::build;

const PACKAGES: [&str; 6] =
    ["--package", "tiletune-cli", "--package", "tiletune-examples", "--package", "tiletune-cpu-moe"];
const TARGETS: [&str; 12] = [
    "--bins",
    "--examples",
    "--test",
    "gpu",
    "--bench",
    "speed",
    "--bench",
    "moe",
    "--bench",
    "native",
    "--test",
    "library",
];
/// What the benchmarks read, and its place in the bundle.
const DATA: [(&str, &str); 3] =
    [("testdata/landscapes", "landscapes"), ("testdata/sglang-lora", "sglang-lora"), ("configs", "configs")];

pub fn bundle(folder: Option<PathBuf>) -> anyhow::Result<()> {
    let folder = folder.unwrap_or_else(|| build::target().join("tiletune-bundle"));
    let executables = build::release(&[&PACKAGES[..], &TARGETS].concat(), Some(&build::cuda_folder()?))?;
    for (name, built) in &executables {
        let name = match name.as_str() {
            "tiletune" | "tiletune-worker" => name.clone(),
            "gpu" => "gpu-tests".into(),
            "speed" => "bench-speed".into(),
            "library" => "gpu-library-tests".into(),
            "native" => "bench-native".into(),
            "moe" => "bench-cpu-moe".into(),
            example => format!("example-{example}"),
        };
        let packed = folder.join(name);
        copy(built, &packed)?;
        ensure!(Command::new("strip").arg(&packed).status().context("cannot run strip")?.success(), "strip failed");
    }
    copy(&build::workspace().join("xtask/run.sh"), &folder.join("run"))?;
    for (from, to) in DATA {
        copy(&build::workspace().join(from), &folder.join(to))?;
    }
    println!("{}", folder.display());
    Ok(())
}

fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    if from.is_dir() {
        return fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            if name == "journal" { Ok(()) } else { copy(&from.join(&name), &to.join(&name)) }
        });
    }
    let copied = fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| fs::copy(from, to));
    copied.map(drop).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}
