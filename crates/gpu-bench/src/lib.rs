//! Compiles, launches, checks and times GPU kernels.
//!
//! A family describes its launches as plain data, a [`Plan`], and never touches a device. That keeps families testable
//! anywhere, and lets the device sit in another process: a [`Compiler`] builds binaries on all cores, a [`Worker`]
//! owns the GPU and may crash, and a [`Bench`] joins the two into the evaluator that the search calls.
//!
//! Only the `cuda` feature links the driver, and only `serve` and `Worker::in_process` use it.

mod bench;
mod blame;
mod cache;
mod check;
mod compiler;
#[cfg(feature = "cuda")]
mod device;
mod error;
mod gpu;
pub mod native;
mod nvrtc;
mod plan;
mod program;
mod protocol;
mod tensor;
mod triton;
mod worker;

pub use bench::{Bench, Spent};
pub use blame::Blame;
pub use cache::digest;
pub use check::{Check, Matrix, Piece};
pub use compiler::{CompileTotals, Compiler};
#[cfg(feature = "cuda")]
pub use device::serve;
pub use error::Error;
pub use gpu::Gpu;
pub use plan::{Arg, Call, Kernel, Plan, Source, Target, Work};
pub use program::Program;
pub use tensor::{Dtype, Tensor};
pub use triton::Python;
pub use worker::Worker;
