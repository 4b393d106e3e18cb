//! Turns 32 rows of bf16 into one packed panel.
//!
//! The rows are turned on their side first, so that each loop below works on 32 columns at once and vectorises.

#![expect(clippy::needless_range_loop, reason = "the lanes of several arrays go in step")]

use half::bf16;

use super::{BIAS, Code, Format, HALF_PANEL, PANEL, SCALE_BYTES};
use crate::math::{Scale, round, round_to_int, widen};

type Lanes = [f32; PANEL];

/// The source of each column of a panel. Padding columns are empty.
pub(super) type Source<'a> = [&'a [bf16]; PANEL];

/// The best step is a little under range / 15: clipping the two extremes slightly serves the other thirty weights.
const SHRINK: f32 = 0.95;

/// Packs `source` into `panel`, with `turned` as room for one element for each depth. Fails with the first column that
/// holds a weight that is not finite.
#[inline(always)]
pub(super) fn pack_panel(
    format: &Format,
    source: &Source,
    turned: &mut [Lanes],
    panel: &mut [u8],
) -> Result<(), usize> {
    let (header, weights) = panel.split_at_mut(format.header_bytes);
    let (scales, codes) = header.split_at_mut(SCALE_BYTES);
    let scales: &mut Lanes = bytemuck::from_bytes_mut(scales);
    let turned = &mut turned[..format.depth];

    let mut inverses = [0.0; PANEL];
    for (column, row) in source.iter().enumerate() {
        let scale = Scale::of(row, widen);
        if !scale.value.is_finite() {
            return Err(column);
        }
        (scales[column], inverses[column]) = (scale.value, scale.inverse);
    }
    for (block, turned) in turned.chunks_exact_mut(32).enumerate() {
        turned.fill([0.0; PANEL]);
        for (column, row) in source.iter().enumerate() {
            for (lanes, &weight) in turned.iter_mut().zip(row.get(block * 32..).unwrap_or_default()) {
                lanes[column] = widen(weight) * inverses[column];
            }
        }
    }

    match format.group_shift {
        None => pack_int8(turned, bytemuck::cast_slice_mut(weights)),
        Some(shift) => {
            let quads = bytemuck::cast_slice_mut(weights).chunks_mut((1 << shift) / 4);
            for ((group, quads), codes) in turned.chunks(1 << shift).zip(quads).zip(codes.chunks_exact_mut(PANEL)) {
                let chosen = choose_codes(group);
                for column in 0..PANEL {
                    codes[Code::position(column)] = chosen[column];
                }
                pack_int4(group, &Grid::new(&chosen), quads);
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn pack_int8(turned: &[Lanes], quads: &mut [[u32; PANEL]]) {
    for (four, quad) in turned.as_chunks::<4>().0.iter().zip(quads) {
        for column in 0..PANEL {
            let mut word = 0;
            for k in 0..4 {
                word |= ((round_to_int(four[k][column]) + BIAS) as u32) << (8 * k);
            }
            quad[column] = word.to_le();
        }
    }
}

#[inline(always)]
fn pack_int4(group: &[Lanes], grid: &Grid, quads: &mut [[u32; HALF_PANEL]]) {
    for (four, quad) in group.as_chunks::<4>().0.iter().zip(quads) {
        let mut words = [0; PANEL];
        for k in 0..4 {
            for column in 0..PANEL {
                words[column] |= (round_to_int(grid.level(column, four[k][column])) as u32) << (8 * k);
            }
        }
        for column in 0..HALF_PANEL {
            quad[column] = (words[column] | words[column + HALF_PANEL] << 4).to_le();
        }
    }
}

/// For each column, the code with the least squared error among the nine nearest to the group's range.
#[inline(always)]
fn choose_codes(group: &[Lanes]) -> [u8; PANEL] {
    let (mut low, mut high) = ([0.0; PANEL], [0.0; PANEL]);
    for lanes in group {
        for column in 0..PANEL {
            low[column] = lesser(lanes[column], low[column]);
            high[column] = greater(lanes[column], high[column]);
        }
    }
    let (mut best, mut least) = ([0; PANEL], [f32::INFINITY; PANEL]);
    for trial in 0..9_u8 {
        let (step_change, zero_change) = (f32::from(trial / 3) - 1.0, f32::from(trial % 3) - 1.0);
        let mut codes = [0; PANEL];
        for column in 0..PANEL {
            let (low, high) = (low[column], high[column]);
            // The zero point moves only so far, so a lopsided group needs a longer step than its range suggests.
            let fit = greater((high - low) * (1.0 / 15.0), greater(high, -low) * (1.0 / 9.25));
            let step = within(round(fit * SHRINK) + step_change, 1.0, 16.0);
            let zero = 4.0 * (7.5 - 0.5 * (low + high) / step) - Code::QUARTERS as f32;
            codes[column] = (round_to_int(within(zero + zero_change, 0.0, 15.0)) << 4 | round_to_int(step - 1.0)) as u8;
        }
        let (grid, mut error) = (Grid::new(&codes), [0.0; PANEL]);
        for lanes in group {
            for column in 0..PANEL {
                let miss = grid.level(column, lanes[column]) * grid.step[column] - grid.origin[column] - lanes[column];
                error[column] += miss * miss;
            }
        }
        for column in 0..PANEL {
            best[column] = if error[column] < least[column] { codes[column] } else { best[column] };
            least[column] = lesser(error[column], least[column]);
        }
    }
    best
}

/// The codes of 32 columns, as floats.
#[derive(Default)]
struct Grid {
    step: Lanes,
    inverse: Lanes,
    origin: Lanes,
    /// The range of the levels whose values fit in an int8.
    lowest: Lanes,
    highest: Lanes,
}

impl Grid {
    #[inline(always)]
    fn new(codes: &[u8; PANEL]) -> Self {
        let mut grid = Self::default();
        for column in 0..PANEL {
            let (step, origin) = (Code(codes[column]).step() as f32, Code(codes[column]).origin() as f32);
            let inverse = 1.0 / step;
            (grid.step[column], grid.inverse[column], grid.origin[column]) = (step, inverse, origin);
            // Quotients are whole or at least 1/16 from whole, so adding 0.49 and rounding is a ceiling.
            grid.lowest[column] = greater(round((origin - 128.0) * inverse + 0.49), 0.0);
            grid.highest[column] = lesser(round((origin + 127.0) * inverse - 0.49), 15.0);
        }
        grid
    }

    #[inline(always)]
    fn level(&self, column: usize, value: f32) -> f32 {
        within(round((value + self.origin[column]) * self.inverse[column]), self.lowest[column], self.highest[column])
    }
}

// `f32::min` and `max` spend instructions on NaNs, which cannot occur here.
#[inline(always)]
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn within(value: f32, low: f32, high: f32) -> f32 {
    lesser(greater(value, low), high)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_allows_exactly_the_levels_that_fit_in_an_int8() {
        for code in 0..=u8::MAX {
            let grid = Grid::new(&[code; PANEL]);
            for level in 0..16 {
                let allowed = (grid.lowest[0]..=grid.highest[0]).contains(&(level as f32));
                assert_eq!(allowed, i8::try_from(level * Code(code).step() - Code(code).origin()).is_ok());
            }
        }
    }
}
