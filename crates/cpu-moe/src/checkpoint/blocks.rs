//! ggml's quantised types, each a run of blocks of 32 or 256 weights.

use gguf_rs_lib::prelude::GGUFTensorType;

use crate::math::widen_half;
use crate::weights::{GROUP, Kept, KeptGroup};

/// The 5-bit ones are here because the mixes named Q4_K_M and Q4_K_S hold some.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blocks {
    Q4,
    Q5,
    Q8,
    Mxfp4,
    Q4K,
    Q5K,
    Q6K,
}

/// The power of two with this biased exponent.
pub(super) fn power(exponent: u8) -> f32 {
    f32::from_bits(if exponent == 0 { 1 << 22 } else { u32::from(exponent) << 23 })
}

fn half(block: &[u8], at: usize) -> f32 {
    widen_half(u16::from_le_bytes([block[at], block[at + 1]]))
}

/// Nibble `k` of a run whose low nibbles come first, and then its high ones.
fn nibble(run: &[u8], k: usize) -> u8 {
    run[k % run.len()] >> (k / run.len() * 4) & 15
}

/// The scales of one of the eight groups in a block of Q4_K or Q5_K, whose factors have six bits each.
fn nested(block: &[u8], group: usize) -> KeptGroup {
    let bytes = &block[4..16];
    let factor = |start: usize, shift: usize| match group {
        0..4 => bytes[start + group] & 63,
        _ => bytes[group + 4] >> shift & 15 | bytes[start + group - 4] >> 6 << 4,
    };
    KeptGroup { step: half(block, 0), drop: half(block, 2), step_factor: factor(0, 0), zero: factor(4, 4) }
}

impl Blocks {
    pub(super) fn of(kind: GGUFTensorType) -> Option<Self> {
        Some(match kind {
            GGUFTensorType::Q4_0 => Self::Q4,
            GGUFTensorType::Q5_0 => Self::Q5,
            GGUFTensorType::Q8_0 => Self::Q8,
            GGUFTensorType::MXFP4 => Self::Mxfp4,
            GGUFTensorType::Q4_K => Self::Q4K,
            GGUFTensorType::Q5_K => Self::Q5K,
            GGUFTensorType::Q6_K => Self::Q6K,
            _ => return None,
        })
    }

    /// The weights and the bytes in a block.
    fn sizes(self) -> (usize, usize) {
        match self {
            Self::Q4 => (32, 18),
            Self::Q5 => (32, 22),
            Self::Q8 => (32, 34),
            Self::Mxfp4 => (32, 17),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
        }
    }

    pub(super) fn fits(self, [rows, len]: [usize; 2], bytes: &[u8]) -> bool {
        let (weights, size) = self.sizes();
        len.is_multiple_of(weights) && bytes.len() == rows * len / weights * size
    }

    pub(super) fn kept(self) -> Option<Kept> {
        match self {
            Self::Q4 => Some(Kept::Centred { shift: GROUP.ilog2() }),
            Self::Mxfp4 => Some(Kept::Fp4),
            Self::Q4K => Some(Kept::Nested),
            _ => None,
        }
    }

    /// A row of a type that can be kept.
    pub(super) fn levels(self, row: &[u8], levels: &mut [u8], groups: &mut [KeptGroup]) {
        let (weights, size) = self.sizes();
        for (at, (levels, scales)) in levels.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups).enumerate() {
            let (block, group) = (&row[at * GROUP / weights * size..][..size], at % 8);
            let plain = |step: f32, run: &[u8]| {
                (KeptGroup { step, ..KeptGroup::default() }, std::array::from_fn(|k| nibble(&run[..16], k)))
            };
            (*scales, *levels) = match self {
                Self::Q4 => plain(half(block, 0), &block[2..]),
                Self::Mxfp4 => plain(0.5 * power(block[0]), &block[1..]),
                _ => {
                    let run = &block[16 + group / 2 * GROUP..][..GROUP];
                    (nested(block, group), std::array::from_fn(|k| run[k] >> (group % 2 * 4) & 15))
                }
            };
        }
    }

    /// A row of any other type.
    pub(super) fn values(self, row: &[u8], values: &mut [f32]) {
        let (weights, size) = self.sizes();
        for (at, values) in values.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let (block, group) = (&row[at * GROUP / weights * size..][..size], at % 8);
            *values = match self {
                Self::Q8 => std::array::from_fn(|k| half(block, 0) * f32::from(block[2 + k] as i8)),
                Self::Q5 => std::array::from_fn(|k| {
                    let level = nibble(&block[6..22], k) | (block[2 + k / 8] >> (k % 8) & 1) << 4;
                    half(block, 0) * (f32::from(level) - 16.0)
                }),
                Self::Q5K => {
                    let KeptGroup { step, drop, step_factor, zero } = nested(block, group);
                    std::array::from_fn(|k| {
                        let low = block[48 + group / 2 * GROUP + k] >> (group % 2 * 4) & 15;
                        let level = low | (block[16 + k] >> group & 1) << 4;
                        step * f32::from(step_factor) * f32::from(level) - drop * f32::from(zero)
                    })
                }
                _ => std::array::from_fn(|k| {
                    let low = nibble(&block[group / 4 * 64..][..64], group % 4 * GROUP + k);
                    let level = low | (block[128 + group / 4 * GROUP + k] >> (group % 4 * 2) & 3) << 4;
                    half(block, 208) * f32::from(block[192 + 2 * group + k / 16] as i8) * (f32::from(level) - 32.0)
                }),
            };
        }
    }
}
