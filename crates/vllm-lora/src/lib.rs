//! vLLM's LoRA kernels, for linear layers and for experts.
//!
//! *Shrink* multiplies each token by its adapter's A matrix, once for each slice of the layer. *Expand* multiplies that
//! by each slice's B matrix, into the layer's output. Every adapter is padded to the pool's rank.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod batch;
mod config;
mod experts;
mod family;
mod kernel;
mod launch;
mod layer;

pub use config::Config;
pub use experts::{ExpertConfig, Experts, PARTS};
pub use family::VllmLoraFamily;
pub use layer::Layer;
