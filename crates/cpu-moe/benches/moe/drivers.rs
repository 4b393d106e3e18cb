//! Runs the programs that time other libraries, and reads what they print.
//!
//! Each has `THREADS` set, and prints `RESULT ... qlen=N median_ms=T err=E` for each token count:
//!
//! ```text
//! PEERS/ggml_moe MODEL TYPE plain|repack QLENS SECONDS
//! PEERS/pt/bin/python DRIVERS/torch_moe.py MODEL int8 QLENS SECONDS
//! PEERS/ktv/bin/python DRIVERS/kt_moe.py MODEL CLASS QLENS SECONDS
//! ```
//!
//! `PEERS/limits` prints lines that start with `read` (GB/s) or `vpdpbusd` (GOP/s) and hold `threads=N best=RATE`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use tiletune_cpu_moe::{Path, Quant};

use crate::cells::Model;

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Ggml,
    Torch,
    Kt,
}

/// One way to run one library.
pub struct Peer {
    pub name: &'static str,
    pub library: Library,
    arguments: &'static [&'static str],
}

const INT8: &[Peer] = &[
    Peer { name: "PyTorch int8", library: Library::Torch, arguments: &["int8"] },
    Peer { name: "ggml Q8_0", library: Library::Ggml, arguments: &["q8_0", "plain"] },
    Peer { name: "kt AMXInt8", library: Library::Kt, arguments: &["AMXInt8_MOE"] },
];
const INT4: &[Peer] = &[
    Peer { name: "ggml Q4_K", library: Library::Ggml, arguments: &["q4_K", "repack"] },
    Peer { name: "ggml Q4_0", library: Library::Ggml, arguments: &["q4_0", "repack"] },
    Peer { name: "kt AMXInt4_1", library: Library::Kt, arguments: &["AMXInt4_1_MOE"] },
    Peer { name: "kt AMXInt4", library: Library::Kt, arguments: &["AMXInt4_MOE"] },
];

pub fn peers_of(quant: Quant) -> &'static [Peer] {
    if quant == Quant::Int8 { INT8 } else { INT4 }
}

#[derive(Clone, Copy)]
pub struct Reading {
    pub ms: f64,
    pub error: f64,
}

/// The best rates that plain loops reach.
pub struct Limits {
    pub gb_per_s: f64,
    pub gop_per_s: f64,
}

#[derive(Args)]
pub struct Drivers {
    /// The folder that holds kt_moe.py and torch_moe.py.
    #[arg(long)]
    drivers: PathBuf,
    /// The folder that holds the programs ggml_moe and limits, and the Python environments ktv and pt.
    #[arg(long)]
    peers: PathBuf,
}

impl Drivers {
    /// One reading for each token count.
    pub fn time(&self, peer: &Peer, model: Model, qlens: &[u32], threads: usize) -> Result<Vec<Reading>> {
        let python = |environment: &str, script: &str| {
            let mut command = Command::new(self.peers.join(environment).join("bin/python"));
            command.arg(self.drivers.join(script));
            command
        };
        let mut command = match peer.library {
            Library::Ggml => Command::new(self.peers.join("ggml_moe")),
            Library::Torch => python("pt", "torch_moe.py"),
            Library::Kt => python("ktv", "kt_moe.py"),
        };
        command.arg(model.to_possible_value().context("the model has no name")?.get_name()).args(peer.arguments);
        // Half a second a cell, as for our layer.
        command.arg(qlens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")).arg("0.5");
        if Path::Amx.check().is_ok() {
            command.env("KT_VARIANT", "amx");
        }
        let text = output(command.env("THREADS", threads.to_string()))?;
        let read = |&tokens: &u32| {
            let line =
                text.lines().find(|line| line.starts_with("RESULT") && field(line, "qlen") == Some(tokens.into()))?;
            Some(Reading { ms: field(line, "median_ms")?, error: field(line, "err")? })
        };
        qlens.iter().map(read).collect::<Option<_>>().with_context(|| format!("{} printed:\n{text}", peer.name))
    }

    pub fn limits(&self, threads: usize) -> Result<Limits> {
        let text = output(&mut Command::new(self.peers.join("limits")))?;
        let best = |what: &str| {
            let lines =
                text.lines().filter(|line| line.starts_with(what) && field(line, "threads") == Some(threads as f64));
            let best = lines.filter_map(|line| field(line, "best")).reduce(f64::max);
            best.with_context(|| format!("limits printed no `{what}` for {threads} threads"))
        };
        Ok(Limits { gb_per_s: best("read")?, gop_per_s: best("vpdpbusd")? })
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [text, complaints] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed ({}):\n{text}{complaints}", output.status);
    Ok(text)
}

/// The number in `key=number`.
fn field(line: &str, key: &str) -> Option<f64> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))?.parse().ok()
}
