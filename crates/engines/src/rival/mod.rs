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
    ("decoder.py", include_str!("decoder.py")),
    ("native.py", include_str!("native.py")),
    ("omni_side.py", include_str!("omni_side.py")),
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
    /// Times the layer as it is, beside the same layer with the plugin's hook. `tables` is the save folder, and
    /// `release` is this build's version, which the Python package must have too.
    RaceNative {
        layer: Layer,
        batches: Vec<(u32, u32)>,
        tables: String,
        cache_dir: String,
        release: &'static str,
    },
}

pub type Table = BTreeMap<u32, Entry>;

/// One rank's part of a layer. Its number types are the model's, as the engine reads them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Layer {
    Linear {
        n: u32,
        k: u32,
    },
    /// A residual sum and an RMS norm, then a linear layer.
    Normed {
        n: u32,
        k: u32,
    },
    /// The same two, then an MLP with SiLU.
    Mlp {
        width: u32,
        k: u32,
    },
    Experts {
        experts: u32,
        ranks: u32,
        top_k: u32,
        hidden: u32,
        width: u32,
        gated: bool,
        quantised: bool,
        /// Whether the weights have 4 bits.
        #[serde(default)]
        packed: bool,
        /// By a config's name for it. With none it is SiLU, or squared ReLU if there is no gate.
        #[serde(default)]
        activation: Option<String>,
        #[serde(default)]
        bias: bool,
    },
    /// An expand has no `input`, and a shrink's slices have no width.
    Lora {
        expands: bool,
        input: u32,
        slices: Vec<u32>,
        rank: u32,
        chunk_size: u32,
    },
    Mot {
        n: u32,
        k: u32,
        fp8: bool,
        fp16: bool,
    },
}

impl Layer {
    /// Whether it is several of the engine's layers.
    pub fn is_fused(&self) -> bool {
        matches!(self, Self::Normed { .. } | Self::Mlp { .. })
    }

    /// Whether the plugin cannot fall back to the engine, and so takes it at every batch size or at none.
    pub fn is_all_or_none(&self) -> bool {
        self.is_fused() || matches!(self, Self::Experts { packed: true, .. })
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Opened {},
    Kernel(Kernel),
    Raced(Vec<Heat>),
    /// The plugin's names for the layer and for the engine's kernel, and their race.
    Tried {
        layer: String,
        rival: String,
        heats: Vec<Heat>,
    },
    /// The engine does not take the flag for this layer, or does not read the file under it. Or the plugin leaves it.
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
