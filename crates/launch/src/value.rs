//! A native kernel's arguments.

use serde::{Deserialize, Serialize};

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
    /// A `float`, which is passed as its bits.
    pub fn float(value: f32) -> Self {
        Self::Int(value.to_bits())
    }

    /// An address, or null.
    pub fn optional(pointer: Option<P>) -> Self {
        pointer.map_or(Self::Int(0), Self::Pointer)
    }

    #[doc(hidden)]
    pub fn data(&self) -> Option<&P> {
        match self {
            Self::Int(_) => None,
            Self::Pointer(data) | Self::Map { data, .. } => Some(data),
        }
    }

    #[doc(hidden)]
    pub fn map<Q>(&self, convert: impl FnOnce(&P) -> Q) -> Value<Q> {
        match self {
            &Self::Int(number) => Value::Int(number),
            Self::Pointer(data) => Value::Pointer(convert(data)),
            &Self::Map { ref data, element_bytes, shape, box_rows } => {
                Value::Map { data: convert(data), element_bytes, shape, box_rows }
            }
        }
    }
}
