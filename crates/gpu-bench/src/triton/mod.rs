//! An engine's Triton kernels, reached through the Python helper.

mod bind;
mod process;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tiletune_launch::{Language, Parameter, Popped, cache};
use tiletune_space::GpuLimits;

use crate::{Error, Source, Target};

pub(crate) use bind::{Job, bind};
pub(crate) use process::Process;

const HELPER: &str = include_str!("helper.py");

/// A Python interpreter, and what is installed beside it.
#[derive(Clone, Debug)]
pub struct Python {
    executable: PathBuf,
    helper: PathBuf,
    installed: Installed,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Installed {
    triton_version: Option<String>,
    packages: BTreeMap<String, PathBuf>,
    search_path: Vec<PathBuf>,
    version: String,
}

/// Kernels cut out of an engine's file, with all that they use.
#[derive(Debug, Deserialize)]
pub(crate) struct Lifted {
    pub source: String,
    pub functions: BTreeMap<String, Vec<Parameter>>,
    /// `None` if no launcher was found.
    pub popped: Option<Vec<Popped>>,
}

impl Lifted {
    pub fn target(&self, gpu: &GpuLimits) -> Target {
        Target::of_release(gpu.clone(), self.functions.clone(), self.popped.clone())
    }
}

impl Python {
    /// Asks an interpreter what it has. The helper script is kept in `cache_dir`.
    pub fn probe(executable: &Path, cache_dir: &Path) -> Result<Self, Error> {
        let helper = cache_dir.join(format!("helper/{}.py", cache::digest(HELPER.as_bytes())));
        if std::fs::read(&helper).ok().as_deref() != Some(HELPER.as_bytes()) {
            cache::put(&helper, HELPER.as_bytes())?;
        }
        let mut python = Self { executable: executable.to_owned(), helper, installed: Installed::default() };
        python.installed = python.ask(&["probe".as_ref()])?;
        Ok(python)
    }

    /// The interpreter as it was named.
    pub fn executable(&self) -> &Path {
        &self.executable
    }

    /// The version of Triton, if it is installed.
    pub fn triton_version(&self) -> Option<&str> {
        self.installed.triton_version.as_deref()
    }

    /// Its own version.
    pub fn version(&self) -> &str {
        &self.installed.version
    }

    /// The folder of `vllm`, `sglang` or `vllm_omni`, if it is installed.
    pub fn package(&self, name: &str) -> Option<&Path> {
        self.installed.packages.get(name).map(PathBuf::as_path)
    }

    /// A kernel's signature and its launcher's habits, as the engine's folder `package` has them. It needs no Triton.
    pub fn target(&self, package: &Path, source: Source, gpu: &GpuLimits) -> Result<Target, Error> {
        match source.language() {
            Language::Triton { usual_file, functions } => Ok(self.lift(package, usual_file, functions)?.target(gpu)),
            Language::Cuda(_) => Ok(Target::new(gpu.clone())),
        }
    }

    pub(crate) fn search_path(&self) -> &[PathBuf] {
        &self.installed.search_path
    }

    pub(crate) fn lift(&self, package: &Path, usual_file: &str, functions: &[&str]) -> Result<Lifted, Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Found {
            Yes(Lifted),
            No { error: String },
        }
        let mut arguments = vec!["lift".as_ref(), package.as_os_str(), usual_file.as_ref()];
        arguments.extend(functions.iter().map(OsStr::new));
        match self.ask(&arguments)? {
            Found::Yes(lifted) => Ok(lifted),
            Found::No { error } => Err(Error::Kernel(format!("{error}; point --engine-path at a release that has it"))),
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.executable);
        command.arg(&self.helper);
        command
    }

    pub(crate) fn cannot_run(&self, cause: impl std::fmt::Display) -> Error {
        let python = self.executable.display();
        Error::Toolchain(format!("cannot run {python}: {cause}; name the engine's Python with --python"))
    }

    fn ask<T: DeserializeOwned>(&self, arguments: &[&OsStr]) -> Result<T, Error> {
        let output = self.command().args(arguments).stdin(Stdio::null()).output();
        let output = output.map_err(|cause| self.cannot_run(cause))?;
        // A site hook may print first, so the answer is the last line.
        let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().map(str::to_owned);
        let answer = last_line(&output.stdout).and_then(|line| serde_json::from_str(&line).ok());
        answer.ok_or_else(|| self.cannot_run(last_line(&output.stderr).unwrap_or("it gave no answer".into())))
    }
}
