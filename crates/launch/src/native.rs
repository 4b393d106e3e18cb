//! tiletune's own kernels: CUDA C++ that NVRTC compiles for a shape.
//!
//! A family states a launch once, over any type of pointer. The tuner fills it with tensors that the worker makes, and
//! the library with a caller's addresses, so what is launched is what was timed.

pub use crate::build::Build;
pub use crate::destination::Destination;
pub use crate::gemm::{GEMM_CORE, Gemm, PACKED};
#[cfg(feature = "cuda")]
pub use crate::norm::Norm;
pub use crate::norm::{NormOperands, norm_build};
#[cfg(feature = "cuda")]
pub use crate::quantise::Quantiser;
pub use crate::quantise::{QUANTISER_OR_ELSE, Quantise};
#[cfg(feature = "cuda")]
pub use crate::runtime::{Loaded, Runtime, Stream, require, require_aligned, require_words};
pub use crate::source::TYPES;
#[cfg(feature = "cuda")]
pub use crate::together::Together;
pub use crate::value::Value;
