//! NEON with the dot-product extension, and with or without the int8 matrix one.
//!
//! Stable Rust has no intrinsics for `sdot` and `smmla`, so those two are spelt out. Both take signed weights, so the
//! bias comes off first.

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is a few intrinsics under the trait's one contract")]

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::RowScale;
use super::vector::{Grid, SPREADS, Simd, by_quads};
use crate::weights::{BIAS, Code, DEPTH_STEP, GROUP};

pub(super) struct Neon<const I8MM: bool>;

#[target_feature(enable = "dotprod")]
unsafe fn enter_dot<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "dotprod,i8mm")]
unsafe fn enter_i8mm<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn sdot(mut sums: uint8x16_t, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
    asm!(
        "sdot {:v}.4s, {:v}.16b, {:v}.16b",
        inout(vreg) sums, in(vreg) a, in(vreg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

/// Adds the products of two tokens and two columns, each of eight depths, to `[token][column]` sums.
#[inline]
#[target_feature(enable = "i8mm")]
unsafe fn smmla(mut sums: uint8x16_t, tokens: uint8x16_t, columns: uint8x16_t) -> uint8x16_t {
    asm!(
        "smmla {:v}.4s, {:v}.16b, {:v}.16b",
        inout(vreg) sums, in(vreg) tokens, in(vreg) columns,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

/// Turns two tokens' sums of four columns into both tokens' sums of two columns each, or back.
#[inline(always)]
unsafe fn regroup<const ROWS: usize>(sums: &mut [[uint8x16_t; 2]; ROWS]) {
    for [first, second] in sums.as_chunks_mut::<2>().0 {
        for (first, second) in first.iter_mut().zip(second) {
            let (a, b) = (cast(*first), cast(*second));
            (*first, *second) = (cast(vzip1q_u64(a, b)), cast(vzip2q_u64(a, b)));
        }
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const LANES: usize = 4;
    const MAX_ROWS: usize = 8;
    type Vector = uint8x16_t;
    type Weights = uint8x16_t;

    #[inline(always)]
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        if I8MM { enter_i8mm(work) } else { enter_dot(work) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> uint8x16_t {
        vld1q_u8(from)
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, vector: uint8x16_t) {
        vst1q_u8(to, vector);
    }

    #[inline(always)]
    unsafe fn splat(lane: i32) -> uint8x16_t {
        cast(vdupq_n_s32(lane))
    }

    #[inline(always)]
    unsafe fn prepare(weights: uint8x16_t) -> uint8x16_t {
        veorq_u8(weights, vdupq_n_u8(BIAS as u8))
    }

    #[inline(always)]
    unsafe fn dot(sums: uint8x16_t, weights: uint8x16_t, activations: uint8x16_t) -> uint8x16_t {
        sdot(sums, weights, activations)
    }

    #[inline(always)]
    unsafe fn nibbles(levels: uint8x16_t) -> [uint8x16_t; 2] {
        [vandq_u8(levels, vdupq_n_u8(15)), vshrq_n_u8::<4>(levels)]
    }

    #[inline(always)]
    unsafe fn table(bytes: [u8; 16]) -> uint8x16_t {
        cast(bytes)
    }

    #[inline(always)]
    unsafe fn look_up(table: uint8x16_t, levels: uint8x16_t) -> uint8x16_t {
        vqtbl1q_u8(table, levels)
    }

    #[inline(always)]
    unsafe fn grids(codes: *const u8) -> [Grid<uint8x16_t>; 2] {
        let codes = vmovl_u8(vld1_u8(codes));
        let steps = vaddq_u16(vandq_u16(codes, vdupq_n_u16(15)), vdupq_n_u16(1));
        let quarters = vaddq_u16(vshrq_n_u16::<4>(codes), vdupq_n_u16(Code::QUARTERS as u16));
        let offsets = vsubq_u16(vdupq_n_u16(BIAS as u16), vshrq_n_u16::<2>(vmulq_u16(steps, quarters)));
        // NEON multiplies bytes, so a step goes in all four, as an offset does.
        let spread = |words: uint16x8_t, half: usize| vqtbl1q_u8(cast(words), cast(SPREADS[2 * half + 1]));
        [0, 1].map(|half| Grid { step: spread(steps, half), offset: spread(offsets, half) })
    }

    #[inline(always)]
    unsafe fn on_grid(levels: uint8x16_t, grid: Grid<uint8x16_t>, bends: uint8x16_t) -> uint8x16_t {
        vmlaq_u8(vaddq_u8(grid.offset, bends), levels, grid.step)
    }

    #[inline(always)]
    unsafe fn scale(
        totals: uint8x16_t,
        sums: uint8x16_t,
        [steps, drops]: [uint8x16_t; 2],
        row: RowScale,
    ) -> uint8x16_t {
        let scaled = vmulq_n_f32(vmulq_f32(vcvtq_f32_s32(cast(sums)), cast(steps)), row.scale);
        cast(vaddq_f32(cast(totals), vsubq_f32(scaled, vmulq_n_f32(cast(drops), row.total))))
    }

    /// Tokens go in pairs through `smmla`, which does twice the work of `sdot`. An odd last one takes `sdot`.
    #[inline(always)]
    unsafe fn group<const ROWS: usize>(
        sums: &mut [[uint8x16_t; 2]; ROWS],
        activations: *const i8,
        mut next: impl FnMut() -> [uint8x16_t; 2],
    ) {
        if !I8MM || ROWS == 1 {
            return by_quads::<Self, ROWS>(sums, activations, next);
        }
        regroup(sums);
        for octet in 0..GROUP / 8 {
            let eight = |row: usize| activations.add(row * DEPTH_STEP + 8 * octet);
            let quads = [next(), next()];
            for half in 0..2 {
                let (first, second) = (Self::prepare(quads[0][half]), Self::prepare(quads[1][half]));
                let columns = [vzip1q_u32(cast(first), cast(second)), vzip2q_u32(cast(first), cast(second))];
                for pair in 0..ROWS / 2 {
                    let tokens = cast(vcombine_s8(vld1_s8(eight(2 * pair)), vld1_s8(eight(2 * pair + 1))));
                    sums[2 * pair][half] = smmla(sums[2 * pair][half], tokens, cast(columns[0]));
                    sums[2 * pair + 1][half] = smmla(sums[2 * pair + 1][half], tokens, cast(columns[1]));
                }
                if ROWS % 2 == 1 {
                    let [early, late] = eight(ROWS - 1).cast::<[i32; 2]>().read_unaligned();
                    let sum = &mut sums[ROWS - 1][half];
                    *sum = sdot(sdot(*sum, first, Self::splat(early)), second, Self::splat(late));
                }
            }
        }
        regroup(sums);
    }
}
