//! The sizes of 4-bit weights as the core reads them. `kernels/gemm/packed.cuh` is the other half.

/// The rows of a strip, and the columns of a slab.
const SIDE: u32 = 64;
const VALUE_BYTES: u32 = SIDE * SIDE / 2;

/// A format of 4-bit weights.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Mxfp4,
    Nvfp4,
    Int4 { group: u32, zero_points: bool },
}

impl Packing {
    /// The columns that share a scale in a checkpoint.
    pub fn stored_group(self) -> u32 {
        match self {
            Self::Mxfp4 => 32,
            Self::Nvfp4 => 16,
            Self::Int4 { group, .. } => group,
        }
    }

    /// Those that share one once packed: a longer group's scale is repeated.
    pub fn group(self) -> u32 {
        1 << self.stored_group().trailing_zeros().min(7)
    }

    pub fn has_zero_points(self) -> bool {
        matches!(self, Self::Int4 { zero_points: true, .. })
    }

    fn scale_bytes(self) -> u32 {
        let each = 1 + u32::from(matches!(self, Self::Int4 { .. })) + u32::from(self.has_zero_points());
        SIDE * SIDE.div_ceil(self.group()) * each
    }

    /// What a stage holds of so many rows.
    pub(super) fn stage_bytes(self, rows: u32) -> u32 {
        rows / SIDE * (VALUE_BYTES + self.scale_bytes())
    }

    pub fn strips(rows: u32) -> u32 {
        rows.div_ceil(SIDE)
    }

    pub fn strip_bytes(self, k: u32) -> u64 {
        let floats = if matches!(self, Self::Int4 { .. }) { 0 } else { 4 * SIDE };
        let [slabs, scales] = [SIDE, self.group().max(SIDE)].map(|columns| u64::from(k.div_ceil(columns)));
        u64::from(floats) + slabs * u64::from(VALUE_BYTES) + scales * u64::from(self.scale_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_weights_are_hardly_larger_than_a_checkpoints() {
        let int4 = |group, zero_points| Packing::Int4 { group, zero_points };
        for (packing, stored_bits) in [
            (Packing::Mxfp4, 4.25),
            (Packing::Nvfp4, 4.5),
            (int4(32, false), 4.5),
            (int4(64, false), 4.25),
            (int4(128, true), 4.0 + 20.0 / 128.0),
        ] {
            let bits = 8.0 * packing.strip_bytes(2048) as f64 / (64.0 * 2048.0);
            assert!((stored_bits..1.01 * stored_bits).contains(&bits), "{packing:?} takes {bits} bits");
        }
        assert_eq!([96, 192, 256].map(|group| int4(group, false).group()), [32, 64, 128]);
    }
}
