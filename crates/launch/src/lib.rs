//! All that an engine needs to run a native kernel: its description as plain data, NVRTC, the binary cache, and modules
//! and launches in the engine's own context. It knows no search, worker or Python.
//!
//! The crate serves `tiletune` and its siblings, which pin its version. Only what they re-export is a stable interface.

#![doc(hidden)]

mod activation;
mod build;
pub mod cache;
mod check;
pub mod compile;
pub mod cubin;
mod destination;
#[cfg(feature = "cuda")]
pub mod driver;
mod dtype;
mod error;
mod gemm;
mod matrix;
pub mod native;
mod norm;
pub mod nvrtc;
mod plan;
mod quantise;
#[cfg(feature = "cuda")]
mod runtime;
mod source;
mod target;
pub mod tensor;
#[cfg(feature = "cuda")]
mod together;
mod value;

pub use activation::Activation;
pub use check::{Check, Formula, Piece};
pub use dtype::Dtype;
pub use error::Error;
pub use matrix::Matrix;
pub use plan::{Arg, Call, Kernel, Plan, SCRATCH, Work};
pub use source::{Language, Source};
pub use target::{Parameter, Popped, TRITON_OPTIONS, Target, Usual};
pub use tensor::Tensor;
