//! Release builds, with or without the CUDA driver.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::driver::driver;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

pub fn target() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| workspace().join("target"), PathBuf::from)
}

/// A folder that `cust`'s build script takes for a CUDA toolkit, holding only this driver or stub.
pub fn link_folder(library: &Path) -> anyhow::Result<PathBuf> {
    let folder = std::path::absolute(target().join("cuda-link"))?;
    let link = folder.join("lib64/stubs/libcuda.so");
    let make = || {
        fs::create_dir_all(folder.join("lib64/stubs"))?;
        fs::remove_file(&link).ok();
        #[cfg(unix)]
        std::os::unix::fs::symlink(library.canonicalize()?, &link)?;
        std::io::Result::Ok(())
    };
    make().with_context(|| format!("cannot link {} to {}", link.display(), library.display()))?;
    Ok(folder)
}

/// A program that builds, without the variables in which `cargo run` describes xtask itself. Some build scripts watch
/// them, and would have their dependents built again after every plain `cargo build`.
pub fn builder(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// Runs `cargo build`, and gives what it says of each thing that it built.
fn build(customise: impl FnOnce(&mut Command)) -> anyhow::Result<Vec<Value>> {
    let mut cargo = builder(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--message-format", "json-render-diagnostics"]);
    customise(cargo.arg("--manifest-path").arg(workspace().join("Cargo.toml")));
    let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// Builds these targets, with the `cuda` feature if there is a `cuda` folder to link against. Gives the executables.
pub fn release(targets: &[&str], cuda: Option<&Path>) -> anyhow::Result<BTreeMap<String, PathBuf>> {
    let messages = build(|cargo| {
        cargo.arg("--release").args(targets);
        if let Some(folder) = cuda {
            cargo.args(["--features", "cuda"]).env("CUDA_LIBRARY_PATH", folder);
        }
    })?;
    let executable = |message: &Value| {
        Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
    };
    Ok(messages.iter().filter_map(executable).collect())
}

/// Builds the CPU layer's shared library into the Python package, and the GPU's if there is a `cuda` folder to link
/// against. Gives the folder that holds the package.
pub fn python_libraries(profile: &OsStr, cuda: Option<&Path>) -> anyhow::Result<PathBuf> {
    let mut messages = build(|cargo| {
        cargo.args(["--package", "tiletune-python", "--profile"]).arg(profile);
    })?;
    if let Some(folder) = cuda {
        messages.extend(build(|cargo| {
            cargo.args(["--package", "tiletune-python-gpu", "--features", "cuda", "--profile"]).arg(profile);
            // An operator's call passes through several crates, and is a tenth faster if they are optimised as one.
            cargo.args(["--config", "profile.release.lto=true", "--config", "profile.release.codegen-units=1"]);
            cargo.env("CUDA_LIBRARY_PATH", folder);
        })?);
    }
    let folder = workspace().join("crates/python");
    let gpu = cuda.map(|_| ("tiletune_gpu", "_native.abi3.so"));
    for (name, file) in [("tiletune_cpu", "libtiletune_cpu.so")].into_iter().chain(gpu) {
        let library = messages.iter().find(|message| message["target"]["name"] == name);
        let library = library.and_then(|message| message["filenames"][0].as_str()).context("cargo built no library")?;
        let copy = folder.join("tiletune").join(file);
        // Writing over a library would crash a program that has it loaded.
        fs::remove_file(&copy).ok();
        fs::copy(library, &copy).with_context(|| format!("cannot write {}", copy.display()))?;
    }
    Ok(folder)
}

/// What to link against. The machine that packs seldom has a driver, and a stub does as well.
pub fn cuda_folder() -> anyhow::Result<PathBuf> {
    if let Some(folder) = env::var_os("CUDA_LIBRARY_PATH") {
        return Ok(folder.into());
    }
    let toolkits = ["CUDA_HOME", "CONDA_PREFIX"].iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
    let stubs =
        toolkits.flat_map(|root| ["lib64", "lib"].map(|lib| Path::new(&root).join(lib).join("stubs/libcuda.so")));
    let library = stubs.into_iter().find(|stub| stub.is_file()).or_else(driver).context(
        "there is no libcuda to link against; install the CUDA toolkit, \
         or conda-forge's cuda-driver-dev with CONDA_PREFIX naming its environment",
    )?;
    link_folder(&library)
}
