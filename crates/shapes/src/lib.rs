//! Turns a model's config into the layer shapes of one rank.
//!
//! Fields are found by what they mean, across the spellings that published models use, and only when a question needs
//! them. What cannot be worked out is an error that names the field and the flag that supplies it. Where a checkpoint's
//! index or headers lie beside the config, they decide. The crate knows no kernel and no file name.
//!
//! ```
//! use tiletune_shapes::{Conventions, LayerKind, Model, Overrides, Parallel};
//!
//! let model = Model::load("DeepSeek-V3", &Overrides::default())?;
//! let parallel = Parallel::new(8, 1)?;
//!
//! let layers = model.linear_layers(parallel)?;
//! let gate_up = layers.iter().find(|layer| layer.kind == LayerKind::GateUp).unwrap();
//! assert_eq!((gate_up.n, gate_up.k, gate_up.count), (4608, 7168, Some(3)));
//!
//! let moe = &model.moe_layers(parallel, Conventions::Sglang)?[0];
//! assert_eq!((moe.local_experts, moe.width, moe.top_k), (257, 256, 9));
//! # Ok::<_, tiletune_shapes::Error>(())
//! ```

#![forbid(unsafe_code)]

mod checkpoint;
mod config;
mod dtype;
mod error;
mod kind;
mod layers;
mod model;
mod module_name;
mod overrides;
mod parallel;
mod quant;
mod quantization;
mod source;

pub use dtype::ActivationDtype;
pub use error::Error;
pub use kind::LayerKind;
pub use layers::{Linear, MoeLayer};
pub use model::Model;
pub use overrides::Overrides;
pub use parallel::{Conventions, Parallel};
pub use quantization::{QuantFormat, Quantization, Scales};

/// The largest size accepted, for a config field or for a layer's width. Real widths stay below a million.
pub const MAX_SIZE: u32 = 1 << 24;
/// The most layers accepted. Real models have a little over a hundred at most.
const MAX_LAYERS: u32 = 2048;
