use std::str::FromStr;

use crate::Error;

/// Number types to tune for, in place of the model's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Whatever the model's config says.
    #[default]
    Auto,
    /// Unquantised bfloat16.
    Bf16,
    /// Unquantised half precision.
    Fp16,
    /// Single precision. Only a W8A8 product's output can be.
    Fp32,
    /// Unquantised, in the model's own 16-bit type.
    W16a16,
    /// FP8 weights and activations.
    Fp8W8a8,
    /// int8 weights and activations.
    Int8W8a8,
    /// int8 weights and 16-bit activations.
    Int8W8a16,
    /// int4 weights and 16-bit activations.
    Int4W4a16,
}

const NAMES: [(&str, Precision); 18] = [
    ("auto", Precision::Auto),
    ("bf16", Precision::Bf16),
    ("bfloat16", Precision::Bf16),
    ("fp16", Precision::Fp16),
    ("float16", Precision::Fp16),
    ("half", Precision::Fp16),
    ("fp32", Precision::Fp32),
    ("float32", Precision::Fp32),
    ("w16a16", Precision::W16a16),
    ("fp8_w8a8", Precision::Fp8W8a8),
    ("fp8", Precision::Fp8W8a8),
    ("float8", Precision::Fp8W8a8),
    ("float8_e4m3fn", Precision::Fp8W8a8),
    ("int8_w8a8", Precision::Int8W8a8),
    ("int8", Precision::Int8W8a8),
    ("int8_w8a16", Precision::Int8W8a16),
    ("int4_w4a16", Precision::Int4W4a16),
    ("int4", Precision::Int4W4a16),
];

impl FromStr for Precision {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        let plain = word.trim().to_lowercase().replace('-', "_");
        let plain = plain.strip_prefix("torch.").unwrap_or(&plain);
        let found = NAMES.iter().find(|(name, _)| *name == plain);
        found.map(|&(_, precision)| precision).ok_or_else(|| crate::error::unknown("dtype", word, &NAMES.map(|n| n.0)))
    }
}
