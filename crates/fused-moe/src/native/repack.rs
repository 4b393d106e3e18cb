//! The host's side of `kernels/moe/repack.cu`: a checkpoint's 4-bit weights into the order that the products read.

use tiletune_launch::Source;
use tiletune_launch::native::{Build, Gemm, PACKED, TYPES, Value};
use tiletune_space::Packing;

pub const SOURCE: Source = Source::cuda(&[TYPES, PACKED, include_str!("../../kernels/moe/repack.cu")]);

/// One product's 4-bit weights on the device, as a checkpoint has them. Every array has the experts as its first axis.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stored<P = u64> {
    /// How the three arrays are laid out.
    pub order: Order,
    /// Eight in each 32-bit word, from its low end.
    pub values: P,
    /// One for each row and group: E8M0 for MXFP4, e4m3 for NVFP4, and the layer's type for int4.
    pub scales: P,
    /// Only for int4 with zero points: one for each scale, packed as the values are.
    pub zero_points: Option<P>,
    /// Only for NVFP4: the fp32 factor of each expert or, if it has gate and up rows, of the two halves.
    pub factors: Option<P>,
    /// Whether gate and up rows alternate, as gpt-oss's do. Otherwise the gate's come first.
    pub interleaved: bool,
}

/// How a checkpoint lays out a matrix of N rows and K columns in G groups, in 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Values `[N, K / 8]`, scales `[N, G]` and zero points `[N / 8, G]`: MXFP4, NVFP4 and compressed-tensors.
    Rows,
    /// Values `[K / 8, N]`, scales `[G, N]`, and `[G, N / 8]` zero points less one.
    Gptq,
    /// Values `[K, N / 8]`, scales `[G, N]` and zero points `[G, N / 8]`. A word has rows 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
}

impl<P> Stored<P> {
    /// With no zero points or factors, and the gate's rows first.
    pub fn new(order: Order, values: P, scales: P) -> Self {
        Self { order, values, scales, zero_points: None, factors: None, interleaved: false }
    }
}

/// The repacking of one product's weights.
#[derive(Clone, Debug)]
pub struct Repack {
    pub build: Build,
    pub grid: [u32; 3],
    pub packed_bytes: u64,
}

impl Repack {
    /// `None` unless the weights have 4 bits.
    pub fn new(gemm: &Gemm, experts: u32) -> Option<Self> {
        let (packing, halves) = (gemm.shape.packing?, 1 + u32::from(gemm.shape.gated));
        let build = gemm.shaped(Build::new("repack", 128)).define("STORED_GROUP", packing.stored_group());
        let strips = (experts * halves).saturating_mul(Packing::strips(gemm.shape.n));
        let packed_bytes = u64::from(strips) * packing.strip_bytes(gemm.shape.k);
        Some(Self { build: build.define("HALVES", halves), grid: [strips, 1, 1], packed_bytes })
    }
}

/// The kernel's arguments.
pub fn values<P>(stored: Stored<P>, packed: P) -> [Value<P>; 7] {
    [
        Value::Pointer(stored.values),
        Value::Pointer(stored.scales),
        Value::optional(stored.zero_points),
        Value::optional(stored.factors),
        Value::Int(stored.order as u32),
        Value::Int(stored.interleaved.into()),
        Value::Pointer(packed),
    ]
}
