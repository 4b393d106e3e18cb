//! The host's side of `kernels/norm.cu`.
#![cfg_attr(feature = "cuda", allow(unsafe_code, reason = "launches on a caller's pointers"))]

use crate::build::Build;
#[cfg(feature = "cuda")]
use crate::runtime::{Loaded, Runtime, Stream, require_aligned, require_words};
use crate::source::TYPES;
#[cfg(feature = "cuda")]
use crate::value::Value;
use crate::{Dtype, Error, Source};

const SOURCE: Source = Source::cuda(&[TYPES, include_str!("../kernels/fp8.cuh"), include_str!("../kernels/norm.cu")]);
/// A block keeps its row in registers.
const MOST_COLUMNS: u32 = 16384;

/// A residual sum, an RMS norm and the block-FP8 quantiser as one kernel.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[cfg(feature = "cuda")]
pub struct Norm(Loaded);

/// The device memory of one launch: rows of the 16-bit type, unless it is said otherwise.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct NormOperands {
    pub rows: u32,
    pub x: u64,
    /// What is added to `x`, and where the sum goes. They may be one buffer.
    pub residual: Option<[u64; 2]>,
    /// One row.
    pub weight: u64,
    pub epsilon: f32,
    pub normed: u64,
    /// The same in e4m3, and its column-major fp32 scales.
    pub quantised: [u64; 2],
}

/// The compile for rows of so many columns.
#[doc(hidden)]
pub fn norm_build(dtype: Dtype, columns: u32) -> Result<(Source, Build), Error> {
    if !matches!(dtype, Dtype::Bf16 | Dtype::F16)
        || !(8..=MOST_COLUMNS).contains(&columns)
        || !columns.is_multiple_of(8)
    {
        return Err(Error::Argument(format!(
            "the norm takes 16-bit rows whose width is a multiple of 8, up to {MOST_COLUMNS}"
        )));
    }
    let threads = columns.div_ceil(16).next_multiple_of(32);
    let build = Build::new("rms_norm", threads).define("COLUMNS", columns).define("THREADS", threads);
    Ok((SOURCE, build.define_type("INPUT", dtype)))
}

#[cfg(feature = "cuda")]
impl Norm {
    pub fn new(runtime: &Runtime, dtype: Dtype, columns: u32) -> Result<Self, Error> {
        let (source, build) = norm_build(dtype, columns)?;
        Ok(Self(runtime.load(source, [build])?.remove(0)))
    }

    /// # Safety
    /// The context that prepared this is current and owns `stream`. Each address leads to device memory of the size
    /// that [`NormOperands`] states, which stays valid until the kernel has run.
    pub unsafe fn launch(&self, stream: Stream, on: NormOperands) -> Result<(), Error> {
        if on.rows == 0 {
            return Ok(());
        }
        let [q, scales] = on.quantised;
        require_aligned(&[("x", on.x), ("weight", on.weight), ("normed", on.normed), ("the quantised rows", q)])?;
        on.residual.map_or(Ok(()), |[residual, sum]| require_aligned(&[("residual", residual), ("sum", sum)]))?;
        require_words(&[("the scales", Some(scales))])?;
        let [residual, sum] = [0, 1].map(|at| Value::optional(on.residual.map(|both| both[at])));
        let [x, weight, normed, q, scales] = [on.x, on.weight, on.normed, q, scales].map(Value::Pointer);
        let values = [x, residual, weight, Value::float(on.epsilon), sum, normed, q, scales];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.0.launch(stream, [on.rows, 1, 1], values) }
    }
}
