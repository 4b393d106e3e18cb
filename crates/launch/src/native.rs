//! tiletune's own kernels: CUDA C++ that NVRTC compiles for a shape.
//!
//! A family states a launch once, over any type of pointer. The tuner fills it with tensors that the worker makes, and
//! the library with a caller's addresses, so what is launched is what was timed.

pub use crate::build::Build;
pub use crate::gemm::{GEMM_CORE, Gemm};
pub use crate::quantise::Quantise;
#[cfg(feature = "cuda")]
pub use crate::quantise::Quantiser;
#[cfg(feature = "cuda")]
pub use crate::runtime::{Loaded, Runtime, Stream, require_aligned, require_words};
pub use crate::source::TYPES;
pub use crate::value::Value;
