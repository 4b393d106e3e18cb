//! The vectors that the target always has (SSE2, NEON, or plain integers), through the `wide` crate.

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is one read or write under the trait's one contract")]

use bytemuck::cast;
use wide::{f32x4, i8x16, i16x8, i32x4};

use super::RowScale;
use super::vector::{Grid, Simd};
use crate::weights::{BIAS, Code};

pub(super) struct Portable;

impl Simd for Portable {
    const LANES: usize = 4;
    const MAX_ROWS: usize = 4;
    type Vector = i16x8;
    /// The low and the high byte of each 16-bit word.
    type Weights = [i16x8; 2];

    #[inline(never)]
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> i16x8 {
        from.cast::<i16x8>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, vector: i16x8) {
        to.cast::<i16x8>().write_unaligned(vector);
    }

    #[inline(always)]
    unsafe fn splat(lane: i32) -> i16x8 {
        cast(i32x4::splat(lane))
    }

    #[inline(always)]
    unsafe fn prepare(weights: i16x8) -> [i16x8; 2] {
        [weights & i16x8::splat(0xff), (weights >> 8) & i16x8::splat(0xff)]
    }

    #[inline(always)]
    unsafe fn dot(sums: i16x8, [low, high]: [i16x8; 2], activations: i16x8) -> i16x8 {
        cast(cast::<_, i32x4>(sums) + low.dot((activations << 8) >> 8) + high.dot(activations >> 8))
    }

    #[inline(always)]
    unsafe fn grids(codes: *const u8) -> [Grid<i16x8>; 2] {
        let codes = codes.cast::<[[u8; 2]; 4]>().read();
        let grid = |half: usize| {
            let codes: i16x8 = cast(codes.map(|pair| [i16::from(pair[half]); 2]));
            let step = (codes & i16x8::splat(15)) + i16x8::ONE;
            let origin = (step * ((codes >> 4) + i16x8::splat(Code::QUARTERS as i16))) >> 2;
            let offset = (i16x8::splat(BIAS as i16) - origin) & i16x8::splat(0xff);
            Grid { step, offset: offset | offset << 8 }
        };
        [grid(0), grid(1)]
    }

    #[inline(always)]
    unsafe fn nibbles(levels: i16x8) -> [i16x8; 2] {
        [levels & i16x8::splat(0x0f0f), (levels >> 4) & i16x8::splat(0x0f0f)]
    }

    #[inline(always)]
    unsafe fn table(bytes: [u8; 16]) -> i16x8 {
        cast(bytes)
    }

    #[inline(always)]
    unsafe fn look_up(table: i16x8, levels: i16x8) -> i16x8 {
        cast(cast::<_, i8x16>(table).shuffle(cast(levels)))
    }

    #[inline(always)]
    unsafe fn on_grid(levels: i16x8, grid: Grid<i16x8>, bends: i16x8) -> i16x8 {
        cast(cast::<_, i8x16>(levels * grid.step) + cast::<_, i8x16>(grid.offset) + cast::<_, i8x16>(bends))
    }

    #[inline(always)]
    unsafe fn scale(totals: i16x8, sums: i16x8, [steps, drops]: [i16x8; 2], row: RowScale) -> i16x8 {
        let floats = cast::<i16x8, f32x4>;
        let scaled = f32x4::from_i32x4(cast(sums)) * floats(steps) * row.scale;
        cast(floats(totals) + (scaled - floats(drops) * row.total))
    }
}
