//! One Python process that compiles kernel after kernel.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tiletune_launch::cache::{Answer, Binary};

use super::{Job, Python};
use crate::Error;
use crate::child::{Child, NoAnswer};

/// Importing Triton from a cold network disk can take this long.
const START_LIMIT: Duration = Duration::from_secs(120);

pub struct Process(Child);

#[derive(Deserialize)]
#[serde(untagged)]
enum Reply {
    Built {
        cubin: PathBuf,
        #[serde(flatten)]
        binary: Binary,
    },
    Failed {
        error: String,
        #[serde(default)]
        passing: bool,
    },
    Ready {},
}

impl Process {
    pub fn start(python: &Python) -> Result<Self, Error> {
        let mut child = Child::spawn(python.command().arg("serve")).map_err(|cause| python.cannot_run(cause))?;
        match child.receive(START_LIMIT) {
            Ok(Reply::Failed { error, .. }) => Err(Error::Toolchain(format!(
                "{} cannot import Triton ({error}); run `pip install triton`, or name the engine's Python with --python",
                python.executable.display()
            ))),
            Ok(_) => Ok(Self(child)),
            Err(failure) => Err(python.cannot_run(failure)),
        }
    }

    pub fn send(&mut self, source: &str, job: &Job) {
        let mut message = json!(job);
        message["source"] = source.into();
        self.0.send(&message);
    }

    pub fn receive(&mut self, limit: Duration) -> Answer {
        match self.0.receive(limit) {
            Ok(Reply::Built { cubin, binary }) => match std::fs::read(&cubin) {
                Ok(bytes) => Answer::Lasting(Ok(binary), bytes),
                Err(cause) => Answer::Died(format!("cannot read {}: {cause}", cubin.display())),
            },
            Ok(Reply::Failed { error, passing: false }) => Answer::Lasting(Err(error), Vec::new()),
            Ok(Reply::Failed { error, .. }) => Answer::Died(error),
            Ok(Reply::Ready {}) => Answer::Died("the compiler's answer was not understood".into()),
            Err(NoAnswer::Late) => Answer::Late,
            Err(failure) => Answer::Died(format!("the compiler crashed: {failure}")),
        }
    }
}
