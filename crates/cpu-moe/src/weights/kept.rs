//! The values of a 4-bit checkpoint, as they are.
//!
//! In every such format, a weight is `step * table[level] - drop`, with a step and a drop for each group of 32 or more.
//! They are floats, so these weights cannot sum in integers across groups, and each group is scaled on its own.
//!
//! A panel has one record for each run of weights that share a step:
//!
//! ```text
//! steps    [32] f16             over the column's scale, a power of two, which lets f16 hold bf16's steps too
//! zeros    [32] u8              `Zeroed`: the drop is the step times this
//! drops    [32] f16             `Nested`: the drop, over the column's scale
//! factors  [8][2][32] u8        `Nested`: what each group multiplies the step and the drop by
//! ```

use std::array::from_fn;

use half::f16;
use serde::{Deserialize, Serialize};

use super::{BIAS, GROUP, PANEL};
use crate::math::widen_half;

const HALVES_BYTES: usize = PANEL * size_of::<f16>();
const NESTED_SHIFT: u32 = 8;

/// The kinds of 4-bit checkpoint. A step serves `1 << shift` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kept {
    /// Levels from -8 to 7: Q4_0, and symmetric compressed-tensors.
    Centred { shift: u32 },
    /// Levels from 0 to 15, less a whole zero point: AWQ, GPTQ, and asymmetric compressed-tensors.
    Zeroed { shift: u32 },
    /// Levels from 0 to 15, under two tiers of scales: Q4_K.
    Nested,
    /// Four-bit floats, doubled to make them whole, under a power of two: MXFP4.
    Fp4,
}

/// The scales of 32 weights, as a checkpoint gives them.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeptGroup {
    pub(crate) step: f32,
    /// The zero point, or if nested the factor of `drop`.
    pub(crate) zero: u8,
    /// Only if nested.
    pub(crate) drop: f32,
    pub(crate) step_factor: u8,
}

/// The steps and the drops of one group of each column.
pub(crate) type Steps = [[f32; PANEL]; 2];

impl Kept {
    #[inline(always)]
    pub(crate) fn shift(self) -> u32 {
        match self {
            Self::Centred { shift } | Self::Zeroed { shift } => shift,
            Self::Nested => NESTED_SHIFT,
            Self::Fp4 => GROUP.ilog2(),
        }
    }

    #[inline(always)]
    pub(crate) fn table(self) -> [i8; 16] {
        match self {
            Self::Centred { .. } => from_fn(|level| level as i8 - 8),
            Self::Zeroed { .. } | Self::Nested => from_fn(|level| level as i8),
            Self::Fp4 => [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
        }
    }

    /// The table as the kernels' unsigned operand.
    #[inline(always)]
    pub(crate) fn biased_table(self) -> [u8; 16] {
        self.table().map(|value| (i32::from(value) + BIAS) as u8)
    }

    #[inline(always)]
    fn record_bytes(self) -> usize {
        match self {
            Self::Centred { .. } | Self::Fp4 => HALVES_BYTES,
            Self::Zeroed { .. } => HALVES_BYTES + PANEL,
            Self::Nested => 2 * HALVES_BYTES + (1 << NESTED_SHIFT) / GROUP * 2 * PANEL,
        }
    }

    /// The records of one panel.
    pub(super) fn bytes(self, depth: usize) -> usize {
        depth.div_ceil(1 << self.shift()) * self.record_bytes()
    }

    /// Writes a column's scales, and gives the column's own scale: not finite if one of them is not.
    pub(crate) fn store(self, column: usize, groups: &[KeptGroup], records: &mut [u8]) -> f32 {
        let magnitudes = groups.iter().flat_map(|group| [group.step, group.drop]).map(|value| value.abs().to_bits());
        // The largest lands on f16's top exponent, so f16 keeps all that it had and bf16 keeps 28 halvings.
        let exponent = magnitudes.max().unwrap_or(0) >> 23;
        let scale = f32::from_bits(exponent.saturating_sub(15).max(1) << 23);
        let runs = groups.chunks((1 << self.shift()) / GROUP);
        for (run, record) in runs.zip(records.chunks_exact_mut(self.record_bytes())) {
            let mut put = |start: usize, value: f32| {
                record[start + 2 * column..][..2].copy_from_slice(&f16::from_f32(value / scale).to_le_bytes());
            };
            put(0, run[0].step);
            match self {
                Self::Centred { .. } | Self::Fp4 => {}
                Self::Zeroed { .. } => record[HALVES_BYTES + column] = run[0].zero,
                Self::Nested => {
                    put(HALVES_BYTES, run[0].drop);
                    for (group, factors) in run.iter().zip(record[2 * HALVES_BYTES..].chunks_exact_mut(2 * PANEL)) {
                        (factors[column], factors[PANEL + column]) = (group.step_factor, group.zero);
                    }
                }
            }
        }
        if exponent == 0xff { f32::NAN } else { scale }
    }

    /// The scales of the group at depth `k`.
    #[inline(always)]
    pub(crate) fn load(self, records: &[u8], k: usize) -> Steps {
        let record = &records[(k >> self.shift()) * self.record_bytes()..][..self.record_bytes()];
        let mut steps = [halves(record), [0.0; PANEL]];
        match self {
            Self::Centred { .. } | Self::Fp4 => {}
            Self::Zeroed { .. } => {
                let zeros = &record[HALVES_BYTES..][..PANEL];
                for column in 0..PANEL {
                    steps[1][column] = steps[0][column] * f32::from(zeros[column]);
                }
            }
            Self::Nested => {
                let drops = halves(&record[HALVES_BYTES..]);
                let factors = &record[2 * HALVES_BYTES + k % (1 << NESTED_SHIFT) / GROUP * 2 * PANEL..][..2 * PANEL];
                for column in 0..PANEL {
                    steps[0][column] *= f32::from(factors[column]);
                    steps[1][column] = drops[column] * f32::from(factors[PANEL + column]);
                }
            }
        }
        steps
    }

    /// The weights that one group of levels stands for.
    #[cfg(any(test, feature = "checkpoint"))]
    pub(crate) fn values(self, group: &KeptGroup, levels: &[u8], values: &mut [f32]) {
        let (step, drop) = match self {
            Self::Centred { .. } | Self::Fp4 => (group.step, 0.0),
            Self::Zeroed { .. } => (group.step, group.step * f32::from(group.zero)),
            Self::Nested => (group.step * f32::from(group.step_factor), group.drop * f32::from(group.zero)),
        };
        let table = self.table();
        for (value, &level) in values.iter_mut().zip(levels) {
            *value = step * f32::from(table[usize::from(level & 15)]) - drop;
        }
    }
}

#[inline(always)]
fn halves(bytes: &[u8]) -> [f32; PANEL] {
    let (pairs, mut values) = (bytes[..HALVES_BYTES].as_chunks().0, [0.0; PANEL]);
    for column in 0..PANEL {
        values[column] = widen_half(u16::from_le_bytes(pairs[column]));
    }
    values
}
