//! AVX2, with or without AVX-VNNI.

#![expect(unsafe_op_in_unsafe_fn, reason = "each method is a few intrinsics under the trait's one contract")]

use std::arch::x86_64::*;

use super::RowScale;
use super::vector::{Grid, SPREADS, Simd};
use crate::weights::{BIAS, Code};

/// Without VNNI, pairs of products are summed in 16 bits, which a biased weight would saturate. So the bias comes off,
/// and each weight's sign moves to its activation: 2 * 128 * 127 fits.
pub(super) struct Ymm<const VNNI: bool>;

#[target_feature(enable = "avx2")]
unsafe fn enter_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,avxvnni")]
unsafe fn enter_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(always)]
unsafe fn spread(words: __m256i, pattern: usize) -> __m256i {
    _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(_mm_loadu_si128(SPREADS[pattern].as_ptr().cast())))
}

impl<const VNNI: bool> Simd for Ymm<VNNI> {
    const LANES: usize = 8;
    const MAX_ROWS: usize = if VNNI { 6 } else { 4 };
    type Vector = __m256i;
    /// The unsigned operand, and the signs that it lost.
    type Weights = (__m256i, __m256i);

    #[inline(always)]
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        if VNNI { enter_vnni(work) } else { enter_avx2(work) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> __m256i {
        _mm256_loadu_si256(from.cast())
    }

    #[inline(always)]
    unsafe fn store(to: *mut u8, vector: __m256i) {
        _mm256_storeu_si256(to.cast(), vector);
    }

    #[inline(always)]
    unsafe fn splat(lane: i32) -> __m256i {
        _mm256_set1_epi32(lane)
    }

    #[inline(always)]
    unsafe fn prepare(weights: __m256i) -> Self::Weights {
        let signed = _mm256_xor_si256(weights, _mm256_set1_epi8(i8::MIN));
        (if VNNI { weights } else { _mm256_abs_epi8(signed) }, signed)
    }

    #[inline(always)]
    unsafe fn dot(sums: __m256i, (unsigned, signs): Self::Weights, activations: __m256i) -> __m256i {
        if VNNI {
            return _mm256_dpbusd_avx_epi32(sums, unsigned, activations);
        }
        let pairs = _mm256_maddubs_epi16(unsigned, _mm256_sign_epi8(activations, signs));
        _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
    }

    #[inline(always)]
    unsafe fn grids(codes: *const u8) -> [Grid<__m256i>; 2] {
        let codes = _mm256_cvtepu8_epi16(_mm_loadu_si128(codes.cast()));
        let steps = _mm256_add_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(15)), _mm256_set1_epi16(1));
        let quarters = _mm256_add_epi16(_mm256_srli_epi16::<4>(codes), _mm256_set1_epi16(Code::QUARTERS as i16));
        let origins = _mm256_srli_epi16::<2>(_mm256_mullo_epi16(steps, quarters));
        let offsets = _mm256_sub_epi16(_mm256_set1_epi16(BIAS as i16), origins);
        [
            Grid { step: spread(steps, 0), offset: spread(offsets, 1) },
            Grid { step: spread(steps, 2), offset: spread(offsets, 3) },
        ]
    }

    #[inline(always)]
    unsafe fn nibbles(levels: __m256i) -> [__m256i; 2] {
        let nibble = _mm256_set1_epi8(15);
        [_mm256_and_si256(levels, nibble), _mm256_and_si256(_mm256_srli_epi16::<4>(levels), nibble)]
    }

    #[inline(always)]
    unsafe fn table(bytes: [u8; 16]) -> __m256i {
        _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast()))
    }

    #[inline(always)]
    unsafe fn look_up(table: __m256i, levels: __m256i) -> __m256i {
        _mm256_shuffle_epi8(table, levels)
    }

    #[inline(always)]
    unsafe fn on_grid(levels: __m256i, grid: Grid<__m256i>, bends: __m256i) -> __m256i {
        _mm256_add_epi8(_mm256_add_epi8(_mm256_mullo_epi16(levels, grid.step), grid.offset), bends)
    }

    #[inline(always)]
    unsafe fn scale(totals: __m256i, sums: __m256i, [steps, drops]: [__m256i; 2], row: RowScale) -> __m256i {
        let stepped = _mm256_mul_ps(_mm256_cvtepi32_ps(sums), _mm256_castsi256_ps(steps));
        let dropped = _mm256_mul_ps(_mm256_castsi256_ps(drops), _mm256_set1_ps(row.total));
        let part = _mm256_sub_ps(_mm256_mul_ps(stepped, _mm256_set1_ps(row.scale)), dropped);
        _mm256_castps_si256(_mm256_add_ps(_mm256_castsi256_ps(totals), part))
    }
}
