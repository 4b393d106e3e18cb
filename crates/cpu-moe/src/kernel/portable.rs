//! Vectors as arrays, for the compiler to map onto whatever the target always has (SSE2, NEON).

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is one read or write under the trait's one contract")]

use std::array::from_fn;

use bytemuck::cast;

use super::vector::{Grid, Simd};
use crate::weights::{BIAS, Code};

pub(super) struct Portable;

const LANES: usize = 4;
type Vector = [u8; 4 * LANES];
type Words = [u16; 2 * LANES];

impl Simd for Portable {
    const LANES: usize = LANES;
    const MAX_ROWS: usize = 4;
    type Vector = Vector;
    /// The low and the high byte of each word, widened.
    type Weights = [[i16; 2 * LANES]; 2];

    #[inline(never)]
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn zero() -> Vector {
        [0; 4 * LANES]
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Vector {
        from.cast::<Vector>().read()
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, vector: Vector) {
        to.cast::<Vector>().write(vector);
    }

    #[inline(always)]
    unsafe fn splat(from: *const i8) -> Vector {
        cast([from.cast::<u32>().read_unaligned(); LANES])
    }

    #[inline(always)]
    unsafe fn prepare(weights: Vector) -> Self::Weights {
        let words: Words = cast(weights);
        [from_fn(|at| (words[at] & 0xff) as i16), from_fn(|at| (words[at] >> 8) as i16)]
    }

    #[inline(always)]
    unsafe fn dot(sums: Vector, [low, high]: Self::Weights, activations: Vector) -> Vector {
        let (sums, words): ([i32; LANES], [i16; 2 * LANES]) = (cast(sums), cast(activations));
        // 255 * -128 fits in 16 bits.
        let low: [i32; LANES] = cast::<[i16; 2 * LANES], _>(from_fn(|at| low[at].wrapping_mul(words[at] << 8 >> 8)));
        let high: [i32; LANES] = cast::<[i16; 2 * LANES], _>(from_fn(|at| high[at].wrapping_mul(words[at] >> 8)));
        let halves = |pair: i32| (pair << 16 >> 16) + (pair >> 16);
        cast::<[i32; LANES], _>(from_fn(|lane| sums[lane].wrapping_add(halves(low[lane]) + halves(high[lane]))))
    }

    #[inline(always)]
    unsafe fn grids(codes: *const u8) -> [Grid<Vector>; 2] {
        let codes = codes.cast::<[[u8; 2]; LANES]>().read();
        from_fn(|half| Grid {
            step: cast::<Words, _>(from_fn(|at| Code(codes[at / 2][half]).step() as u16)),
            offset: from_fn(|at| (BIAS - Code(codes[at / 4][half]).origin()) as u8),
        })
    }

    #[inline(always)]
    unsafe fn expand(levels: Vector, grids: &[Grid<Vector>; 2]) -> [Vector; 2] {
        let levels: Words = cast(levels);
        from_fn(|half| {
            let steps: Words = cast(grids[half].step);
            let scaled: Vector = cast::<Words, _>(from_fn(|at| (levels[at] >> (4 * half) & 0x0f0f) * steps[at]));
            from_fn(|at| scaled[at].wrapping_add(grids[half].offset[at]))
        })
    }
}
