//! PyTorch in a process of its own, which gives one sample for each line that it is sent.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Torch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Torch {
    pub fn start(python: &Path) -> Result<Self> {
        let mut command = Command::new(python);
        let mut process =
            command.args(["-c", include_str!("vendor.py")]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("PyTorch has no output")?);
        Ok(Self { process, answers })
    }

    /// Microseconds a call, over `turns` calls; `None` if PyTorch refuses it.
    pub fn sample(&mut self, mut call: Value, turns: u32) -> Result<Option<f64>> {
        call["turns"] = turns.into();
        writeln!(self.process.stdin.as_ref().context("PyTorch has no input")?, "{call}")?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        serde_json::from_str(&line).context("PyTorch ended")
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}
