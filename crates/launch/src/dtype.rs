//! Element types.

use serde::{Deserialize, Serialize};

/// An element type. `kernels/harness/elements.cuh` numbers them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// FP8 e4m3.
    Fp8,
    /// Signed bytes.
    I8,
    /// Unsigned bytes, or pairs of 4-bit values.
    U8,
    /// 32-bit indices.
    I32,
    /// 64-bit indices.
    I64,
    /// Addresses, and offsets that are added to them.
    #[doc(hidden)]
    U64,
}

impl Dtype {
    /// The size of one element.
    pub fn bytes(self) -> u32 {
        match self {
            Self::Fp8 | Self::I8 | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 | Self::U64 => 8,
        }
    }

    /// The size of one element in bits.
    pub fn bits(self) -> u32 {
        8 * self.bytes()
    }

    /// Its name in the signature of a Triton kernel.
    #[doc(hidden)]
    pub fn triton_name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "fp16",
            Self::F32 => "fp32",
            Self::Fp8 => "fp8e4nv",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U64 => "u64",
        }
    }

    /// PyTorch's name for the type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::Fp8 => "float8_e4m3fn",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U64 => "uint64",
        }
    }
}
