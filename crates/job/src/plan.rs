//! The tasks that a job calls for.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tiletune_tunecfg::Engine;

use crate::Family;

/// What a job calls for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// One for each table to tune.
    pub tasks: Vec<Task>,
    /// The families that are left out, if none was named.
    pub skipped: Vec<Skipped>,
    /// What was assumed, and what the engine needs before it uses the files.
    pub notes: Vec<String>,
}

/// One table: a shape on one kernel, in one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// The kind of kernel.
    pub family: Family,
    /// Whose kernel it is.
    pub engine: Engine,
    /// The config file, relative to the save folder.
    pub file: PathBuf,
    /// The sizes and number types.
    pub shape: Map<String, Value>,
    /// In tokens; for SGLang's LoRA, chunk sizes.
    pub batch_sizes: Vec<u32>,
    /// The model's layers that have this shape.
    pub layers: Vec<String>,
    /// How many times the shape occurs in the model, if that is known.
    pub count: Option<u32>,
    /// The task in a few words.
    pub title: String,
    /// The model and its layout, in a few words.
    #[serde(default)]
    pub model: Option<String>,
    /// The kernel that the untouched server runs for these layers, as the engine logs it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_kernel: Option<String>,
    /// Whether that kernel reads the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_by_default: Option<bool>,
    /// Whether the engine ships a file of this name, if its package was found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ships: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub whole: Option<Whole>,
}

/// The tasks that together are all of a model's layers of one family, on one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Whole {
    pub id: String,
    pub parts: usize,
}

impl Task {
    /// A table of no known model, with no batch sizes yet.
    #[doc(hidden)]
    pub fn new(family: Family, engine: Engine, file: PathBuf, shape: Map<String, Value>, title: String) -> Self {
        let (batch_sizes, layers, count, model, default_kernel, read_by_default, ships, whole) = Default::default();
        Self {
            family,
            engine,
            file,
            shape,
            batch_sizes,
            layers,
            count,
            title,
            model,
            default_kernel,
            read_by_default,
            ships,
            whole,
        }
    }

    /// Whether it is the second table of an expert layer.
    #[doc(hidden)]
    pub fn is_down(&self) -> bool {
        self.shape.get("down").is_some_and(|down| down == true)
    }

    /// Whether it is the second table of the same layer as `first`.
    #[doc(hidden)]
    pub fn is_down_of(&self, first: &Self) -> bool {
        self.is_down() && first.shape.iter().all(|(key, value)| key == "down" || self.shape.get(key) == Some(value))
    }
}

/// A family that is not tuned.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Which.
    pub family: Family,
    /// Why.
    pub reason: String,
}

impl Skipped {
    #[doc(hidden)]
    pub fn new(family: Family, reason: String) -> Self {
        Self { family, reason }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.family, self.title)
    }
}
