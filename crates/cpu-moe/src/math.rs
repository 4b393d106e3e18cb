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

/// `x / (1 + e^-x)`, to five digits.
#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    // e^-x = 2^whole * e^rest, with |rest| at most ln(2) / 2, where six terms of the series are enough.
    let power = (-x * std::f32::consts::LOG2_E).clamp(-126.0, 126.0);
    let rest = (power - round(power)) * std::f32::consts::LN_2;
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0)))));
    x / (1.0 + series * f32::from_bits((round_to_int(power).wrapping_add(127) as u32) << 23))
}

/// The symmetric int8 scale of a row.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    /// Not finite if any element is not, which carries into everything computed from the row.
    pub(crate) value: f32,
    pub(crate) inverse: f32,
}

impl Scale {
    #[inline(always)]
    pub(crate) fn of<T: Copy>(row: &[T], float: impl Fn(T) -> f32) -> Self {
        // Magnitudes order as their bits do, with NaNs on top.
        let mut bits = 0;
        for &element in row {
            bits = bits.max(float(element).abs().to_bits());
        }
        let largest = f32::from_bits(bits);
        Self { value: largest / 127.0, inverse: if largest > 1e-30 { 127.0 / largest } else { 0.0 } }
    }

    #[inline(always)]
    pub(crate) fn quantise(&self, value: f32) -> i8 {
        round_to_int(value * self.inverse) as i8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silu_follows_the_library_exponential() {
        for x in (-4000..4000).map(|step| step as f32 * 0.013) {
            let want = x / (1.0 + (-x).exp());
            assert!((silu(x) - want).abs() <= 2e-5 * want.abs(), "silu({x}) = {}, not {want}", silu(x));
        }
        assert_eq!(silu(1e6), 1e6);
        assert!(silu(-1e6).abs() < 1e-30);
    }

    #[test]
    fn narrowing_agrees_with_the_half_crate() {
        for value in (0..=u32::MAX).step_by(0x4000).map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(narrow(value).to_bits(), bf16::from_f32(value).to_bits());
        }
        assert!(narrow(f32::from_bits(u32::MAX)).is_nan());
    }
}
