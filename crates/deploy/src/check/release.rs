//! The keys that the installed release takes, by its own source.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use tiletune_family::{ConfigUse, Definition, Families, Fault};
use tiletune_gpu_bench::{Source, Target};
use tiletune_job::Error;
use tiletune_planner::Planner;
use tiletune_runner::Machine;
use tiletune_space::GpuLimits;
use tiletune_tunecfg::{Engine, Entry};

/// An engine as it is installed, if it is. Each kernel's source is read once.
pub struct Release<'a> {
    pub families: Families,
    machine: &'a Machine<'a>,
    engine: Engine,
    package: Option<PathBuf>,
    version: Option<String>,
    targets: RefCell<HashMap<Source, Result<Target, String>>>,
}

/// What one file's entries may hold.
pub struct Keys<'a> {
    family: &'a dyn Definition,
    file: &'a ConfigUse<'a>,
    /// The kernels that may read it. With none, any key passes.
    targets: Vec<Target>,
    release: String,
}

impl<'a> Release<'a> {
    pub fn new(Planner { families, machine }: &'a Planner, engine: Engine) -> Self {
        let (package, version) = (machine.package(engine).ok(), machine.release(engine));
        Self { families: *families, machine, engine, package, version, targets: RefCell::default() }
    }

    /// The error is a warning for the file.
    pub fn keys<'n>(&self, family: &'n dyn Definition, file: &'n ConfigUse) -> Result<Keys<'n>, String> {
        let engine = self.engine;
        let release = self.version.as_ref().map_or(format!("this {engine}"), |version| format!("{engine} {version}"));
        let known = tiletune_engines::Release::new(engine, self.version.clone());
        if file.name.is_down() && !known.reads_down_files() {
            return Err(format!("{release} reads no _down file"));
        }
        let mut targets = Vec::new();
        // Other makers' compilers have keys of their own.
        for package in self.package.iter().filter(|_| !file.other_maker) {
            for source in family.sources(file) {
                let read = || self.machine.python()?.target(package, source, &GpuLimits::h100()).map_err(Error::from);
                let mut known = self.targets.borrow_mut();
                let target = known.entry(source).or_insert_with(|| read().map_err(|cause| cause.to_string())).clone();
                targets.push(target.map_err(|cause| format!("its keys were not held to {release}: {cause}"))?);
            }
        }
        Ok(Keys { family, file, targets, release })
    }
}

impl Keys<'_> {
    fn takes(&self, key: &str) -> Option<bool> {
        let takes = |target| self.family.takes_key(self.file, target, key);
        self.targets.iter().filter_map(takes).reduce(|a, b| a || b)
    }

    /// The first thing that is wrong with an entry: a key that the release refuses, or what the `rules` find.
    pub fn judge(&self, entry: &Entry, rules: impl Fn(&Entry) -> Result<(), Fault>) -> Result<(), Fault> {
        let (release, keys) = (&self.release, || entry.iter().map(|(key, _)| key));
        if let Some(key) = keys().find(|key| self.takes(key) == Some(false)) {
            return Err(Fault::error(format!(
                "has the key {key:?}, which {release} does not take, so its launch would fail"
            )));
        }
        let is_new =
            |key: &&str| !self.family.knows_key(key) && *key == key.to_uppercase() && self.takes(key) == Some(true);
        rules(&keys().filter(is_new).fold(entry.clone(), Entry::without))?;
        let warn =
            |key| Fault::warning(format!("has the key {key:?}, which {release} takes and tiletune does not know"));
        keys().find(is_new).map(warn).map_or(Ok(()), Err)
    }
}
