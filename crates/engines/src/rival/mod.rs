//! The Python worker that imports an engine, to ask which kernel it runs for a layer and to time that kernel.
//!
//! It reads one request a line and writes one answer. Both ends come from one build, so this is no public format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tiletune_tunecfg::{Engine, Entry};

use crate::Kernel;

/// The worker's files. The first is the one to run.
pub const SCRIPT: &[(&str, &str)] = &[
    ("worker.py", include_str!("worker.py")),
    ("side.py", include_str!("side.py")),
    ("timer.py", include_str!("timer.py")),
    ("vllm_side.py", include_str!("vllm_side.py")),
    ("sglang_side.py", include_str!("sglang_side.py")),
];

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Imports the engine, and sets it up as a server with these flags would be.
    Open {
        engine: Engine,
        model: String,
        flags: Vec<String>,
    },
    Ask {
        layer: Layer,
    },
    /// Times the layer as it is, beside the same layer under `flag` with these tables. Each batch size comes with the
    /// launches of one sample.
    Race {
        layer: Layer,
        flag: Vec<String>,
        table: Table,
        down_table: Option<Table>,
        batches: Vec<(u32, u32)>,
    },
}

pub type Table = BTreeMap<u32, Entry>;

/// One rank's part of a layer. Its number types are the model's, as the engine reads them.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Layer {
    Linear { n: u32, k: u32 },
    Experts { experts: u32, ranks: u32, top_k: u32, hidden: u32, width: u32, gated: bool },
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Opened {},
    Kernel(Kernel),
    Raced(Vec<Heat>),
    /// The engine does not take the flag for this layer, or does not read the file under it.
    Refused(String),
    Failed(String),
}

/// Both sides' times at one batch size, each with its activation quantiser.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heat {
    pub batch_size: u32,
    pub rival_us: f64,
    pub own_us: f64,
    /// The larger of the two sides' spreads.
    pub spread_us: f64,
    /// The difference of the two outputs, relative to the rival's.
    pub difference: f64,
}
