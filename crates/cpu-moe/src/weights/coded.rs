//! The layer's own int4: a compressed int8.
//!
//! A group's [`Code`] maps its 16 levels to int8 values, so expanding takes a few byte operations, a whole row still
//! sums in integers, and a group's scale costs nothing for each token. A panel's codes are `[groups][16][2]` bytes,
//! with columns c and c + 16 side by side.

use std::array::from_fn;
use std::sync::LazyLock;

use super::{GROUP, HALF_PANEL};

/// What is added to each level's value. Rotated weights are bell-shaped, so the outer levels lie further apart.
pub(crate) const BEND: [i8; 16] = [-16, -8, -3, -1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 3, 8, 16];

/// The steps that are tried for a group, around the one that its range suggests. Each comes with all 16 zero points.
const STEPS_TRIED: usize = 6;
const CODES_TRIED: usize = 16 * STEPS_TRIED;

/// The grid of one group: level `q` stands for the int8 value `q * step - origin + BEND[q]`, wrapping.
///
/// The low nibble is the step less 1. The high nibble is the zero point, from 5.75 to 9.5 levels in quarters.
#[derive(Clone, Copy)]
pub(crate) struct Code(pub(crate) u8);

impl Code {
    /// The lowest zero point, in quarters of a level.
    pub(crate) const QUARTERS: i32 = 23;

    pub(crate) fn value(self, level: u8) -> i8 {
        let step = i32::from(self.0 & 15) + 1;
        let origin = (step * (i32::from(self.0 >> 4) + Self::QUARTERS)) >> 2;
        (i32::from(level) * step - origin + i32::from(BEND[usize::from(level)])) as i8
    }

    /// Where a column's code lies among the 32 of its group.
    #[inline(always)]
    pub(crate) fn position(column: usize) -> usize {
        column % HALF_PANEL * 2 + column / HALF_PANEL
    }

    /// Codes in order of their steps.
    fn at_rank(rank: usize) -> Self {
        Self((rank as u8).rotate_left(4))
    }
}

/// What every code makes of every int8 value. Summing rows of it tries many codes at once.
pub(crate) struct Table {
    /// `[value][rank]`: the squared error, capped so that a group's sum fits.
    misses: Vec<[u16; 256]>,
    /// `[rank][value]`: the nearest level, and what it stands for.
    nearest: Vec<[(u8, i8); 256]>,
}

pub(crate) static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let miss = |value: usize, result: i8| (i32::from(value as i8) - i32::from(result)).pow(2);
    let nearest_of = |rank: usize| {
        let grid: [_; 16] = from_fn(|level| (level as u8, Code::at_rank(rank).value(level as u8)));
        from_fn(|value| grid.into_iter().min_by_key(|&(_, result)| miss(value, result)).unwrap_or_default())
    };
    let nearest: Vec<[_; 256]> = (0..256).map(nearest_of).collect();
    let most = i32::from(u16::MAX) / GROUP as i32;
    let misses = (0..256).map(|value| from_fn(|rank| miss(value, nearest[rank][value].1).min(most) as u16)).collect();
    Table { misses, nearest }
});

impl Table {
    /// Finds the code with the least squared error, and writes the levels. Also gives the product of the group with
    /// what it has become.
    #[inline(always)]
    pub(crate) fn compress(&self, group: &[i8], levels: &mut [u8]) -> (Code, i32) {
        let (mut low, mut high) = (0, 0);
        for &value in group {
            (low, high) = (value.min(low), value.max(high));
        }
        // The best step is near the range over 18 in a short group, and a long one clips more.
        let step = (usize::from(high.abs_diff(low)) + 9) / 18;
        let first = 16 * step.saturating_sub(STEPS_TRIED / 2 + 1).min(16 - STEPS_TRIED);

        let mut totals = [0_u32; CODES_TRIED];
        for run in group.as_chunks::<GROUP>().0 {
            let mut sums = [0_u16; CODES_TRIED];
            for &value in run {
                let misses = &self.misses[usize::from(value as u8)][first..][..CODES_TRIED];
                for (sum, &miss) in sums.iter_mut().zip(misses) {
                    *sum = sum.wrapping_add(miss);
                }
                crate::rotate::one_at_a_time();
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = total.wrapping_add(sum.into());
            }
        }
        let mut least = u32::MAX;
        for (at, total) in (0..).zip(totals) {
            least = least.min(total.min(u32::MAX >> 8) << 8 | at);
        }

        let (rank, mut product) = (first + (least & 0xff) as usize, 0_i32);
        let nearest = &self.nearest[rank];
        for (level, &value) in levels.iter_mut().zip(group) {
            let (chosen, result) = nearest[usize::from(value as u8)];
            *level = chosen;
            product = product.wrapping_add(i32::from(value) * i32::from(result));
        }
        (Code::at_rank(rank), product)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// ggml's Q4_K, at a quarter of a bit more, leaves 0.0051 of the variance of normal weights.
    #[test]
    fn normal_weights_lose_less_than_in_q4_k() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let (mut missed, mut whole) = (0, 0);
        for _ in 0..4000 {
            let group = [(); GROUP].map(|()| {
                let normal = (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
                (35.0 * normal).round() as i8
            });
            let mut levels = [0; GROUP];
            let (code, _) = TABLE.compress(&group, &mut levels);
            for (value, level) in group.into_iter().zip(levels) {
                missed += (i32::from(value) - i32::from(code.value(level))).pow(2);
                whole += i32::from(value).pow(2);
            }
        }
        let share = f64::from(missed) / f64::from(whole);
        assert!(share < 0.005, "{share}");
    }
}
