//! The formats in which weights are stored.

use std::fmt;

/// The number types of a quantised layer's weights and activations.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QuantFormat {
    /// FP8 weights and activations.
    Fp8W8a8,
    /// FP8 weights, 16-bit activations.
    Fp8W8a16,
    /// int8 weights and activations.
    Int8W8a8,
    /// int8 weights, 16-bit activations.
    Int8W8a16,
    /// int4 weights, 16-bit activations.
    Int4W4a16,
    /// Any other, by name: `mxfp4`, `nvfp4`, `bitsandbytes` and so on.
    Other(String),
}

impl fmt::Display for QuantFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fp8W8a8 => "fp8_w8a8",
            Self::Fp8W8a16 => "fp8_w8a16",
            Self::Int8W8a8 => "int8_w8a8",
            Self::Int8W8a16 => "int8_w8a16",
            Self::Int4W4a16 => "int4_w4a16",
            Self::Other(name) => name,
        })
    }
}

/// Which weights share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scales {
    /// All of a tensor's.
    Tensor,
    /// Those of one output channel.
    Channel,
    /// This many in a row along K, within one output channel.
    Group(u32),
    /// A block of `[n, k]`.
    Block([u32; 2]),
    /// The config does not say. Only for [`QuantFormat::Other`].
    Unknown,
}

/// How a quantised weight is stored.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Quantization {
    /// The number types.
    pub format: QuantFormat,
    /// Which weights share a scale.
    pub scales: Scales,
    /// Whether each scale comes with a zero point.
    pub zero_points: bool,
}

impl Quantization {
    /// A symmetric quantisation, which has no zero points.
    pub fn new(format: QuantFormat, scales: Scales) -> Self {
        Self { format, scales, zero_points: false }
    }

    /// The scale block, `[n, k]`, if scales are by block.
    pub fn block_shape(&self) -> Option<[u32; 2]> {
        match self.scales {
            Scales::Block(shape) => Some(shape),
            _ => None,
        }
    }
}
