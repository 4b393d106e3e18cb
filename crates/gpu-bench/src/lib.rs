//! Compiles, launches, checks and times GPU kernels.
//!
//! A family describes its launches as plain data, a [`Plan`], and never touches a device. That keeps families testable
//! anywhere, and lets the device sit in another process: a [`Compiler`] builds binaries on all cores, a [`Worker`]
//! owns the GPU and may crash, and a [`Bench`] joins the two into the evaluator that the search calls.
//!
//! Only the `cuda` feature links the driver, and only `serve` and `Worker::in_process` use it.

mod bench;
mod blame;
mod child;
mod compiler;
#[cfg(feature = "cuda")]
mod device;
mod gpu;
mod harness;
mod program;
mod protocol;
mod script;
mod triton;
mod worker;

pub use bench::{Bench, Spent};
pub use blame::Blame;
pub use compiler::{CompileTotals, Compiler};
#[cfg(feature = "cuda")]
pub use device::serve;
pub use gpu::Gpu;
pub use program::Program;
#[doc(hidden)]
pub use script::Script;
pub use tiletune_launch::cache::digest;
pub use tiletune_launch::{
    Arg, Call, Check, Dtype, Error, Kernel, Matrix, Piece, Plan, Source, Target, Tensor, Work, native,
};
pub use triton::Python;
pub use worker::Worker;
