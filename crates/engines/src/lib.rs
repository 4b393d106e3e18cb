//! What each release of vLLM and SGLang does: its command line, its default kernels and its log.
//!
//! The crate serves `tiletune`, which pins its version. Its items follow the engines, and are no stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod command;
mod flags;
mod kernels;
mod log;
mod lora;
mod missed;
mod release;
pub mod rival;
mod server;
mod sizes;

pub use kernels::{Kernel, Layer, Setting};
pub use log::{Sighting, sighting};
pub use lora::Lora;
pub use missed::{Miss, Missed};
pub use release::Release;
pub use server::{Layout, Server};
pub use sizes::Batches;

/// A server's command that cannot be read, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
