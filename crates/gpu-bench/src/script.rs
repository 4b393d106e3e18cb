//! A Python program of the caller's that answers in JSON lines.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_launch::cache;

use crate::child::Child;
use crate::{Error, Python};

/// A running program. It must end when its standard input closes.
pub struct Script(Child);

impl Script {
    /// Keeps these files, by name and text, in `cache_dir`, and runs the first with `argument`.
    pub fn start(
        python: &Python,
        cache_dir: &Path,
        files: &[(&str, &str)],
        argument: &str,
        variables: &[(String, String)],
    ) -> Result<Self, Error> {
        let folder = cache_dir.join("helper").join(cache::digest(format!("{files:?}").as_bytes()));
        files.iter().try_for_each(|(name, text)| cache::put(&folder.join(name), text.as_bytes()))?;
        let mut command = Command::new(python.executable());
        command.arg(folder.join(files[0].0)).arg(argument).envs(variables.iter().cloned());
        Child::spawn(&mut command).map(Self).map_err(|cause| python.cannot_run(cause))
    }

    /// The answer to one request, or what became of the program.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize, limit: Duration) -> Result<T, String> {
        self.0.send(request);
        self.0.receive(limit).map_err(|failure| failure.to_string())
    }
}
