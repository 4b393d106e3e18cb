//! The micro-kernel of every vector path.
//!
//! It keeps the sums of `ROWS` tokens by two vectors of columns in registers. Each step loads four depths of those
//! columns once, and multiplies them by four activations of each token: 24 multiplies for 14 loads with AVX-512.
//!
//! int4 is expanded in registers by the first tile of tokens. If more tiles follow, it also stores what it expanded,
//! and they run as int8.

use super::prefetch::Fetcher;
use super::{Codes, Pass};
use crate::weights::{DEPTH_STEP, HALF_PANEL, PANEL};

/// The depth of the smallest int4 group, and of one turn of the outer loop.
pub(super) const STRETCH: usize = 32;
/// Bytes of int8 weights in four depths of a panel.
const QUAD_BYTES: usize = 4 * PANEL;

/// What the micro-kernel needs from an instruction set. A lane is 32 bits: one sum, or four bytes.
///
/// Every method needs the instructions to be present, and its pointers to be valid for what it reads or writes. All
/// but `enter` must be inlined into `enter`.
pub(super) trait Simd {
    /// Lanes in a vector: 16, or a divisor of it.
    const LANES: usize;
    /// The most tokens whose sums fit in the registers.
    const MAX_ROWS: usize;
    type Vector: Copy;
    /// Weights, as `dot` likes them.
    type Weights: Copy;

    /// Runs `work` in a function of its own that may use the instructions.
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R;
    unsafe fn zero() -> Self::Vector;
    unsafe fn load(from: *const u8) -> Self::Vector;
    unsafe fn store(to: *mut u8, vector: Self::Vector);
    /// Four bytes, in every lane.
    unsafe fn splat(from: *const i8) -> Self::Vector;
    unsafe fn prepare(weights: Self::Vector) -> Self::Weights;
    /// Adds to each lane of `sums` the four products of its weights and activations.
    unsafe fn dot(sums: Self::Vector, weights: Self::Weights, activations: Self::Vector) -> Self::Vector;
    /// Reads `2 * LANES` codes, and gives the grids of the low and of the high nibbles.
    unsafe fn grids(codes: *const u8) -> [Grid<Self::Vector>; 2];
    /// The biased int8 weights that the low and the high nibbles stand for.
    unsafe fn expand(levels: Self::Vector, grids: &[Grid<Self::Vector>; 2]) -> [Self::Vector; 2];
}

/// Each column's step in both 16-bit halves of its lane, and its `128 - origin` in all four bytes.
///
/// A level times a step is at most 240, so one 16-bit multiply scales two bytes with no carry between them.
#[derive(Clone, Copy)]
pub(super) struct Grid<V> {
    pub(super) step: V,
    pub(super) offset: V,
}

/// Byte shuffles that spread 16-bit numbers, two to a lane, into a [`Grid`]: low step, low offset, high step, high
/// offset.
#[cfg(target_arch = "x86_64")]
pub(super) const SPREADS: [[u8; 16]; 4] = [
    [0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13],
    [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12],
    [2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15],
    [2, 2, 2, 2, 6, 6, 6, 6, 10, 10, 10, 10, 14, 14, 14, 14],
];

const INT8: u8 = 0;
const INT4: u8 = 1;
const INT4_KEPT: u8 = 2;

/// The operands of one micro-kernel call, each advanced to its first lane.
struct Operands {
    activations: *const i8,
    weights: *const u8,
    codes: *const u8,
    group_shift: u32,
    expanded: *mut u8,
    sums: *mut u8,
    k_start: usize,
    k_end: usize,
}

/// # Safety
/// The machine must have the instructions of `S`, and the pass must be in bounds.
pub(super) unsafe fn run<S: Simd>(pass: Pass<'_>) {
    let mut fetcher = Fetcher::new(&pass, pass.tiles.count() * (HALF_PANEL / S::LANES));
    let Pass { tiles, activations, depths, weights, codes, expanded, sums, .. } = pass;
    let Codes { bytes: code_bytes, group_shift } = codes.unwrap_or(Codes { bytes: &[], group_shift: 0 });
    let expanded = expanded.as_mut_ptr();
    for tile in tiles.each() {
        let reuse = codes.is_some() && tile.start > 0;
        for lane in (0..HALF_PANEL).step_by(S::LANES) {
            let operands = Operands {
                activations: activations.as_ptr().wrapping_add(tiles.offset(&tile, depths.start)),
                weights: if reuse { expanded.cast_const() } else { weights.as_ptr() }.wrapping_add(4 * lane),
                codes: code_bytes.as_ptr().wrapping_add(2 * lane),
                group_shift,
                expanded: expanded.wrapping_add(4 * lane),
                sums: sums[tile.clone()].as_mut_ptr().cast::<u8>().wrapping_add(4 * lane),
                k_start: depths.start,
                k_end: depths.end,
            };
            let kernel = match codes {
                Some(_) if tile.len() == tiles.rows => select::<S, INT4>(tile.len()),
                Some(_) if !reuse => select::<S, INT4_KEPT>(tile.len()),
                _ => select::<S, INT8>(tile.len()),
            };
            // SAFETY: the kernel is the one for this tile's height and the form of these weights.
            unsafe { kernel(&operands, &mut fetcher) };
        }
    }
}

#[inline(always)]
fn select<S: Simd, const FORM: u8>(rows: usize) -> unsafe fn(&Operands, &mut Fetcher) {
    macro_rules! among {
        ($($rows:literal)*) => {
            match rows {
                $($rows if const { $rows <= S::MAX_ROWS } => micro_kernel::<S, FORM, $rows>,)*
                _ => unreachable!("a validated config has no micro-tile of {rows} tokens"),
            }
        };
    }
    among!(1 2 3 4 5 6 7 8 9 10 11 12)
}

/// # Safety
/// As for [`run`], and the operands must be those of a tile of `ROWS` tokens.
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn micro_kernel<S: Simd, const FORM: u8, const ROWS: usize>(operands: &Operands, fetcher: &mut Fetcher) {
    // SAFETY: the pointers move through exactly the depths of the pass, whose bounds the caller vouches for.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let Operands { mut activations, mut weights, codes, group_shift, mut expanded, .. } = *operands;
                let home = |row: usize, half: usize| operands.sums.add((2 * row + half) * 4 * HALF_PANEL);
                let mut sums = [[S::zero(); 2]; ROWS];
                if operands.k_start > 0 {
                    for row in 0..ROWS {
                        sums[row] = [S::load(home(row, 0)), S::load(home(row, 1))];
                    }
                }
                let mut ahead = *fetcher;
                let mut k = operands.k_start;
                while k < operands.k_end {
                    ahead.step();
                    let grids = match FORM {
                        INT8 => [Grid { step: S::zero(), offset: S::zero() }; 2],
                        _ => S::grids(codes.add((k >> group_shift) * PANEL)),
                    };
                    for quad in 0..STRETCH / 4 {
                        let [low, high] = match FORM {
                            INT8 => [S::load(weights), S::load(weights.add(QUAD_BYTES / 2))],
                            _ => S::expand(S::load(weights), &grids),
                        };
                        weights = weights.wrapping_add(if FORM == INT8 { QUAD_BYTES } else { QUAD_BYTES / 2 });
                        if FORM == INT4_KEPT {
                            S::store(expanded, low);
                            S::store(expanded.add(QUAD_BYTES / 2), high);
                            expanded = expanded.wrapping_add(QUAD_BYTES);
                        }
                        let (low, high) = (S::prepare(low), S::prepare(high));
                        for row in 0..ROWS {
                            let four = S::splat(activations.add(row * DEPTH_STEP + 4 * quad));
                            sums[row] = [S::dot(sums[row][0], low, four), S::dot(sums[row][1], high, four)];
                        }
                    }
                    k += STRETCH;
                    // After the second half of a line, skip the other tokens' lines.
                    let skipped = if k.is_multiple_of(DEPTH_STEP) { (ROWS - 1) * DEPTH_STEP } else { 0 };
                    activations = activations.add(STRETCH + skipped);
                }
                *fetcher = ahead;
                for row in 0..ROWS {
                    S::store(home(row, 0), sums[row][0]);
                    S::store(home(row, 1), sums[row][1]);
                }
            },
        );
    }
}

/// Expands the int4 weights of a pass into `pass.expanded`, with one step of `fetcher` for each [`STRETCH`].
///
/// # Safety
/// As for [`run`].
#[cfg(any(test, target_arch = "x86_64"))]
pub(super) unsafe fn expand_all<S: Simd>(pass: &mut Pass<'_>, codes: Codes<'_>, fetcher: &mut Fetcher) {
    let (levels, expanded, depths) = (pass.weights.as_ptr(), pass.expanded.as_mut_ptr(), pass.depths.clone());
    // SAFETY: `quad` stays within the depths of the pass, for which both buffers and the codes have room.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                for (stretch, k) in depths.step_by(STRETCH).enumerate() {
                    fetcher.step();
                    for lane in (0..HALF_PANEL).step_by(S::LANES) {
                        let grids = S::grids(codes.bytes.as_ptr().add((k >> codes.group_shift) * PANEL + 2 * lane));
                        for quad in stretch * STRETCH / 4..(stretch + 1) * STRETCH / 4 {
                            let [low, high] = S::expand(S::load(levels.add(quad * QUAD_BYTES / 2 + 4 * lane)), &grids);
                            S::store(expanded.add(quad * QUAD_BYTES + 4 * lane), low);
                            S::store(expanded.add(quad * QUAD_BYTES + QUAD_BYTES / 2 + 4 * lane), high);
                        }
                    }
                }
            },
        );
    }
}
