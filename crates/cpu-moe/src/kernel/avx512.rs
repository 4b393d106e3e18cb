//! AVX-512 VNNI.

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is a few intrinsics under the trait's one contract")]

use std::arch::x86_64::*;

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
    unsafe fn zero() -> __m512i {
        _mm512_setzero_si512()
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
    unsafe fn splat(from: *const i8) -> __m512i {
        _mm512_set1_epi32(from.cast::<i32>().read_unaligned())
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
    unsafe fn expand(levels: __m512i, grids: &[Grid<__m512i>; 2]) -> [__m512i; 2] {
        let nibble = _mm512_set1_epi8(15);
        let (low, high) = (_mm512_and_si512(levels, nibble), _mm512_and_si512(_mm512_srli_epi16::<4>(levels), nibble));
        [
            _mm512_add_epi8(_mm512_mullo_epi16(low, grids[0].step), grids[0].offset),
            _mm512_add_epi8(_mm512_mullo_epi16(high, grids[1].step), grids[1].offset),
        ]
    }
}
