//! What a [`Gpu`](crate::Gpu) and its worker say to each other: one JSON line each way.
//!
//! Both ends come from one build, so this is no public format; [`VERSION`] catches a stale worker.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tiletune_launch::Activation;
use tiletune_launch::tensor::Spec;
use tiletune_space::GpuLimits;

use crate::{Matrix, Piece};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    Devices,
    /// Takes a device, loads the harness from the cache and seeds the data.
    Open {
        ordinal: u32,
        harness: PathBuf,
        seed: u64,
    },
    /// Frees the tensors, references and kernels of the last task.
    Clear,
    Tensor {
        spec: Spec,
        lists: Vec<Vec<i32>>,
    },
    /// Runs a launch once for each copy of the tensor that it writes.
    Prepare {
        tensor: String,
        launch: Launch,
    },
    Reference(Box<Reference>),
    Measure(Measure),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Devices {
        version: String,
        devices: Vec<GpuLimits>,
    },
    Cleared {
        free_bytes: u64,
    },
    Done,
    Measured(Vec<Reading>),
    /// The worker ends after this, since a CUDA error may be sticky.
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub output: String,
    pub rows: u32,
    pub width: u32,
    pub input: Matrix<String>,
    pub weights: Vec<Matrix<String>>,
    pub gated: bool,
    pub activation: Option<Activation>,
    pub row_factors: Option<String>,
    pub pieces: Vec<Piece>,
    /// If there is one, it fills `input` with the expected values.
    pub formula: Option<Launch>,
}

/// Checks each candidate, then takes `rounds` samples of `turns` launches from each, interleaved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measure {
    #[serde(rename = "entrants")]
    pub candidates: Vec<Candidate>,
    pub turns: u32,
    pub rounds: u32,
    /// Whether the work is heavy enough on the tensor cores to need rests.
    pub rests: bool,
    /// A candidate whose checked launch takes longer than this gets no more.
    pub drop_above_us: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub launches: Vec<Launch>,
    pub checks: Vec<Comparison>,
    /// Tensors to poison or restore before the checked launch, and how many of their elements.
    pub written: Vec<(String, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// A file of the binary cache.
    pub binary: PathBuf,
    pub grid: [u32; 3],
    pub dependent: bool,
    pub values: Vec<Value>,
}

/// A run-time argument.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Int(i64),
    Pointer(String),
    Descriptor { tensor: String, shape: Vec<u32> },
    Native(crate::native::Value<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub reference: String,
    pub output: String,
    pub places: Option<String>,
    pub scales: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reading {
    Timed {
        samples_us: Vec<f64>,
        error: f64,
        registers: u32,
        local_bytes: u32,
    },
    Wrong(String),
    /// The driver would not launch it.
    Refused(String),
}
