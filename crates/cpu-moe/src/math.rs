//! The floating-point steps of the layer, one element at a time.
//!
//! They have no branches, calls or fused multiply-adds. So loops over them vectorise for whichever path they are
//! inlined into, and give the same bits on all.

use half::bf16;

/// Adding 1.5 * 2^23 pushes a float's fraction off the end of its mantissa.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest whole number, for magnitudes below 2^22.
#[inline(always)]
pub(crate) fn round(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

#[inline(always)]
pub(crate) fn round_to_int(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

#[inline(always)]
pub(crate) fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds to nearest, ties to even. Every NaN becomes the same one.
#[inline(always)]
pub(crate) fn narrow(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    bf16::from_bits(if value.is_nan() { 0x7fc0 } else { rounded as u16 })
}

/// The value of an f16's bits.
#[inline(always)]
pub(crate) fn widen_half(bits: u16) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let magnitude = match rest >> 10 {
        0 => (rest as f32 * (1.0 / 16_777_216.0)).to_bits(),
        31 => rest << 13 | 0x7f80_0000,
        _ => (rest << 13) + (112 << 23),
    };
    f32::from_bits(sign | magnitude)
}

/// `e^x`, to five digits, and held within f32's range.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // e^x = 2^whole * e^rest, with |rest| at most ln(2) / 2, where six terms of the series are enough.
    let power = (x * std::f32::consts::LOG2_E).clamp(-100.0, 126.0);
    let rest = (power - round(power)) * std::f32::consts::LN_2;
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0)))));
    series * f32::from_bits((round_to_int(power).wrapping_add(127) as u32) << 23)
}

/// `x * sigmoid(z)`.
#[inline(always)]
pub(crate) fn swish(x: f32, z: f32) -> f32 {
    x / (1.0 + exp(-z))
}

/// `x` times the share of a normal distribution below `x`, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub(crate) fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.319_381_53 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5))));
    let tail = 0.398_942_3 * exp(-0.5 * x * x) * series;
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// How a row is held as int8: each value is `centre + step * level`.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    /// Not finite if any element is not, which carries into everything computed from the row.
    pub(crate) step: f32,
    pub(crate) centre: f32,
    inverse: f32,
}

impl Scale {
    /// Centred on zero.
    #[inline(always)]
    pub(crate) fn symmetric(row: &[f32]) -> Self {
        // Magnitudes order as their bits do, with NaNs on top.
        let mut bits = 0;
        for &element in row {
            bits = bits.max(element.abs().to_bits());
        }
        Self::new(0.0, f32::from_bits(bits))
    }

    /// Centred between the row's extremes, which leaves a ninth less squared error in a bell-shaped row.
    #[inline(always)]
    pub(crate) fn centred(row: &[f32]) -> Self {
        // Floats order as their bits do once the negative ones are flipped, with NaNs at the ends.
        let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let (mut low, mut high) = (i32::MAX, i32::MIN);
        for &element in row {
            let rank = flip(element.to_bits() as i32);
            (low, high) = (low.min(rank), high.max(rank));
        }
        let [low, high] = [low, high].map(|rank| f32::from_bits(flip(rank) as u32));
        let centre = 0.5 * low + 0.5 * high;
        Self::new(centre, (high - centre).max(centre - low) + 0.0 * centre)
    }

    #[inline(always)]
    fn new(centre: f32, reach: f32) -> Self {
        Self { step: reach / 127.0, centre, inverse: if reach > 1e-30 { 127.0 / reach } else { 0.0 } }
    }

    /// The best for this row of some grids that are all about as wide, and that use level -128 too. How near the values
    /// fall to the levels is chance, so the best of many has less error. The row has a multiple of 32 values.
    #[inline(always)]
    pub(crate) fn searched(self, row: &[f32]) -> Self {
        const LANES: usize = 32;
        const GRIDS: u8 = 24;
        let (mut best, mut least) = (self, f32::INFINITY);
        for grid in 0..if self.inverse > 0.0 { GRIDS } else { 0 } {
            // The row reaches this many levels from the middle of -128 and 127.
            let reach = 127.7 - f32::from(grid / 3) * 0.12;
            let step = self.step * (127.0 / reach);
            let tried =
                Self { step, centre: self.centre + step * (0.25 + 0.25 * f32::from(grid % 3)), inverse: 1.0 / step };
            let mut misses = [0.0; LANES];
            for values in row.as_chunks::<LANES>().0 {
                for lane in 0..LANES {
                    let level = (values[lane] - tried.centre) * tried.inverse;
                    misses[lane] += (level - round(level)) * (level - round(level));
                }
            }
            let miss = misses.iter().sum::<f32>() / (reach * reach);
            if miss < least {
                (best, least) = (tried, miss);
            }
        }
        best
    }

    /// Makes up for what rounding does to the row's length. Otherwise a row of a few distinct values would come out
    /// too long or too short as a whole. It has a multiple of 32 values.
    #[inline(always)]
    pub(crate) fn fitted(self, row: &[f32]) -> Self {
        const LANES: usize = 32;
        let (mut squares, mut products) = ([0.0; LANES], [0.0; LANES]);
        for values in row.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let level = (values[lane] - self.centre) * self.inverse;
                squares[lane] += level * level;
                products[lane] += level * round(level);
            }
        }
        let [square, product] = [squares, products].map(|lanes| lanes.iter().sum::<f32>());
        Self { step: if product > 0.0 { self.step * (square / product) } else { self.step }, ..self }
    }

    #[inline(always)]
    pub(crate) fn quantise(&self, value: f32) -> i8 {
        round_to_int((value - self.centre) * self.inverse).clamp(-128, 127) as i8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_agrees_with_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (got, want) = (widen_half(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn narrowing_agrees_with_the_half_crate() {
        for value in (0..=u32::MAX).step_by(0x4000).map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(narrow(value).to_bits(), bf16::from_f32(value).to_bits());
        }
        assert!(narrow(f32::from_bits(u32::MAX)).is_nan());
    }
}
