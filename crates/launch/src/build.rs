//! One compile of a native kernel.

use std::fmt::{Display, Write};

use serde::Serialize;

use crate::Dtype;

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
