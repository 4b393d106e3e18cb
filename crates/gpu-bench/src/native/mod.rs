//! tiletune's own kernels: CUDA C++ that NVRTC compiles for a shape.
//!
//! A family states a launch once, over any type of pointer. The tuner fills it with tensors that the worker makes, and
//! the library with a caller's addresses, so what is launched is what was timed.

mod gemm;
mod quantise;

use std::fmt::{Display, Write};

pub use gemm::{GEMM_CORE, Gemm};
pub use quantise::Quantise;
#[cfg(feature = "cuda")]
pub use quantise::Quantiser;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
pub use crate::device::runtime::{Loaded, Runtime, Stream, require_aligned};
use crate::{Arg, Call, Dtype, Tensor};

/// The number types and helpers that every native source starts with.
pub const TYPES: &str = include_str!("../../kernels/types.cuh");

/// One compile of a native source: the kernel in it, and the macros that shape it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Build {
    /// The kernel's name.
    pub symbol: &'static str,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    pub(crate) defines: String,
}

impl Build {
    /// A kernel with no macros and no dynamic shared memory.
    pub fn new(symbol: &'static str, threads: u32) -> Self {
        Self { symbol, threads, shared_bytes: 0, defines: String::new() }
    }

    /// Defines a macro.
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        writeln!(self.defines, "#define {name} {value}").expect("a string takes any text");
        self
    }

    /// Defines a macro as a `Dtype` of `kernels/types.cuh`.
    pub fn define_type(self, name: &str, dtype: Dtype) -> Self {
        self.define(name, format!("{dtype:?}").to_uppercase())
    }
}

/// An argument of a native kernel, in which `P` stands for device memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value<P> {
    /// A 32-bit integer. 0 also serves as a null pointer, or a tensor map that is not used.
    Int(u32),
    /// An address.
    Pointer(P),
    /// A TMA tensor map over a contiguous stack of matrices. A box is `box_rows` rows of 128 swizzled bytes.
    Map {
        /// The stack.
        data: P,
        /// The size of an element.
        element_bytes: u32,
        /// Matrices, rows and columns.
        shape: [u32; 3],
        /// The rows that one load copies.
        box_rows: u32,
    },
}

impl<P> Value<P> {
    /// An address, or null.
    pub fn optional(pointer: Option<P>) -> Self {
        pointer.map_or(Self::Int(0), Self::Pointer)
    }

    pub(crate) fn data(&self) -> Option<&P> {
        match self {
            Self::Int(_) => None,
            Self::Pointer(data) | Self::Map { data, .. } => Some(data),
        }
    }

    pub(crate) fn map<Q>(&self, convert: impl FnOnce(&P) -> Q) -> Value<Q> {
        match self {
            &Self::Int(number) => Value::Int(number),
            Self::Pointer(data) => Value::Pointer(convert(data)),
            &Self::Map { ref data, element_bytes, shape, box_rows } => {
                Value::Map { data: convert(data), element_bytes, shape, box_rows }
            }
        }
    }
}

impl Call {
    /// A launch of a native kernel, with its arguments in order. Every native kernel begins by waiting for those
    /// ahead of it, so on SM 9.0 and later it is launched as a dependent one.
    pub fn native<'a>(build: Build, grid: [u32; 3], values: impl IntoIterator<Item = Value<&'a Tensor>>) -> Self {
        let call = Self { dependent: true, ..Self::new(build.symbol, grid) };
        let call =
            values.into_iter().fold(call, |call, value| call.arg("", Arg::Native(value.map(|&tensor| tensor.clone()))));
        Self { build: Some(build), ..call }
    }
}
