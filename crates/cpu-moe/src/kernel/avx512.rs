//! AVX-512 VNNI.

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is a few intrinsics under the trait's one contract")]

use std::arch::x86_64::*;

use super::RowScale;
use super::vector::{Grid, SPREADS, Simd};
use crate::weights::{BIAS, Code};

pub(super) struct Avx512;

#[inline(always)]
unsafe fn spread(words: __m512i, pattern: usize) -> __m512i {
    _mm512_shuffle_epi8(words, _mm512_broadcast_i32x4(_mm_loadu_si128(SPREADS[pattern].as_ptr().cast())))
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const MAX_ROWS: usize = 12;
    type Vector = __m512i;
    type Weights = __m512i;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> __m512i {
        _mm512_loadu_si512(from.cast())
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, vector: __m512i) {
        _mm512_storeu_si512(to.cast(), vector);
    }

    #[inline(always)]
    unsafe fn splat(lane: i32) -> __m512i {
        _mm512_set1_epi32(lane)
    }

    #[inline(always)]
    unsafe fn prepare(weights: __m512i) -> __m512i {
        weights
    }

    #[inline(always)]
    unsafe fn dot(sums: __m512i, weights: __m512i, activations: __m512i) -> __m512i {
        _mm512_dpbusd_epi32(sums, weights, activations)
    }

    #[inline(always)]
    unsafe fn grids(codes: *const u8) -> [Grid<__m512i>; 2] {
        let codes = _mm512_cvtepu8_epi16(_mm256_loadu_si256(codes.cast()));
        let steps = _mm512_add_epi16(_mm512_and_si512(codes, _mm512_set1_epi16(15)), _mm512_set1_epi16(1));
        let quarters = _mm512_add_epi16(_mm512_srli_epi16::<4>(codes), _mm512_set1_epi16(Code::QUARTERS as i16));
        let origins = _mm512_srli_epi16::<2>(_mm512_mullo_epi16(steps, quarters));
        let offsets = _mm512_sub_epi16(_mm512_set1_epi16(BIAS as i16), origins);
        [
            Grid { step: spread(steps, 0), offset: spread(offsets, 1) },
            Grid { step: spread(steps, 2), offset: spread(offsets, 3) },
        ]
    }

    #[inline(always)]
    unsafe fn nibbles(levels: __m512i) -> [__m512i; 2] {
        let nibble = _mm512_set1_epi8(15);
        [_mm512_and_si512(levels, nibble), _mm512_and_si512(_mm512_srli_epi16::<4>(levels), nibble)]
    }

    #[inline(always)]
    unsafe fn table(bytes: [u8; 16]) -> __m512i {
        _mm512_broadcast_i32x4(_mm_loadu_si128(bytes.as_ptr().cast()))
    }

    #[inline(always)]
    unsafe fn look_up(table: __m512i, levels: __m512i) -> __m512i {
        _mm512_shuffle_epi8(table, levels)
    }

    #[inline(always)]
    unsafe fn on_grid(levels: __m512i, grid: Grid<__m512i>, bends: __m512i) -> __m512i {
        _mm512_add_epi8(_mm512_add_epi8(_mm512_mullo_epi16(levels, grid.step), grid.offset), bends)
    }

    #[inline(always)]
    unsafe fn scale(totals: __m512i, sums: __m512i, [steps, drops]: [__m512i; 2], row: RowScale) -> __m512i {
        let stepped = _mm512_mul_ps(_mm512_cvtepi32_ps(sums), _mm512_castsi512_ps(steps));
        let dropped = _mm512_mul_ps(_mm512_castsi512_ps(drops), _mm512_set1_ps(row.total));
        let part = _mm512_sub_ps(_mm512_mul_ps(stepped, _mm512_set1_ps(row.scale)), dropped);
        _mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(totals), part))
    }
}
