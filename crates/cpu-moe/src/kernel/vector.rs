//! The micro-kernel of every vector path.
//!
//! It keeps the sums of `ROWS` tokens by two vectors of columns in registers. Each step loads four depths of those
//! columns once, and multiplies them by four activations of each token: 24 multiplies for 14 loads with AVX-512.
//!
//! Four-bit weights are expanded in registers by the first tile of tokens. If more tiles follow, it also stores what
//! it expanded, and they run on that. The sums of kept weights are scaled and added to floats after every group.

#![expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use super::prefetch::Fetcher;
use super::{Coding, Pass, RowScale};
use crate::weights::{BEND, DEPTH_STEP, GROUP, HALF_PANEL, PANEL, Steps};

/// Bytes of int8 weights in four depths of a panel.
const QUAD_BYTES: usize = 4 * PANEL;

/// What the micro-kernel needs from an instruction set. A lane is 32 bits: one sum, one float, or four bytes.
///
/// Every method needs the instructions to be present, and its pointers to be valid for what it reads or writes. All
/// but `enter` must be inlined into `enter`.
pub(super) trait Simd: Sized {
    /// Lanes in a vector: 16, or a divisor of it.
    const LANES: usize;
    /// The most tokens whose sums fit in the registers.
    const MAX_ROWS: usize;
    type Vector: Copy;
    /// Weights, as `dot` likes them.
    type Weights: Copy;

    /// Runs `work` in a function of its own that may use the instructions.
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R;
    unsafe fn load(from: *const u8) -> Self::Vector;
    unsafe fn store(to: *mut u8, vector: Self::Vector);
    unsafe fn splat(lane: i32) -> Self::Vector;
    unsafe fn prepare(weights: Self::Vector) -> Self::Weights;
    /// Adds to each lane of `sums` the four products of its weights and activations.
    unsafe fn dot(sums: Self::Vector, weights: Self::Weights, activations: Self::Vector) -> Self::Vector;
    /// The low and the high nibble of each byte.
    unsafe fn nibbles(levels: Self::Vector) -> [Self::Vector; 2];
    /// Sixteen bytes, as `look_up` likes them.
    unsafe fn table(bytes: [u8; 16]) -> Self::Vector;
    unsafe fn look_up(table: Self::Vector, levels: Self::Vector) -> Self::Vector;
    /// Reads `2 * LANES` codes, and gives the grids of the low and of the high nibbles.
    unsafe fn grids(codes: *const u8) -> [Grid<Self::Vector>; 2];
    /// `levels * step + offset + bends`, in each byte.
    unsafe fn on_grid(levels: Self::Vector, grid: Grid<Self::Vector>, bends: Self::Vector) -> Self::Vector;
    /// `totals + (sums * steps * row.scale - drops * row.total)`, in that order and unfused. Only `sums` is integers.
    unsafe fn scale(totals: Self::Vector, sums: Self::Vector, steps: [Self::Vector; 2], row: RowScale) -> Self::Vector;

    /// Adds the products of one group. `next` gives its biased weights, four depths at a time.
    #[inline(always)]
    unsafe fn group<const ROWS: usize>(
        sums: &mut [[Self::Vector; 2]; ROWS],
        activations: *const i8,
        next: impl FnMut() -> [Self::Vector; 2],
    ) {
        // SAFETY: the same contract.
        unsafe { by_quads::<Self, ROWS>(sums, activations, next) }
    }
}

/// [`Simd::group`], with one [`Simd::dot`] for each token and four depths.
#[inline(always)]
pub(super) unsafe fn by_quads<S: Simd, const ROWS: usize>(
    sums: &mut [[S::Vector; 2]; ROWS],
    activations: *const i8,
    mut next: impl FnMut() -> [S::Vector; 2],
) {
    for quad in 0..GROUP / 4 {
        let [low, high] = next();
        // SAFETY: the caller vouches for the instructions, and for a line of activations for each token.
        unsafe {
            let (low, high) = (S::prepare(low), S::prepare(high));
            for row in 0..ROWS {
                let four = S::splat(activations.add(row * DEPTH_STEP + 4 * quad).cast::<i32>().read_unaligned());
                sums[row] = [S::dot(sums[row][0], low, four), S::dot(sums[row][1], high, four)];
            }
        }
    }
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
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) const SPREADS: [[u8; 16]; 4] = [
    [0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13],
    [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12],
    [2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15],
    [2, 2, 2, 2, 6, 6, 6, 6, 10, 10, 10, 10, 14, 14, 14, 14],
];

/// What a micro-kernel reads: bytes, nibbles, or nibbles whose bytes it stores for the next tiles.
const BYTES: u8 = 0;
const NIBBLES: u8 = 1;
const NIBBLES_STORED: u8 = 2;

/// The operands of one micro-kernel call, each advanced to its first lane.
struct Operands {
    activations: *const i8,
    weights: *const u8,
    table: [u8; 16],
    /// The codes of the whole panel, or the steps of the pass.
    groups: *const u8,
    shift: u32,
    /// The scales of the tile's first token, and the distance to the next one's.
    scales: *const RowScale,
    scales_stride: usize,
    expanded: *mut u8,
    sums: *mut u8,
    k_start: usize,
    k_end: usize,
}

/// # Safety
/// The machine must have the instructions of `S`, and the pass must be in bounds.
pub(super) unsafe fn run<S: Simd>(pass: Pass<'_>) {
    let mut fetcher = Fetcher::new(&pass, pass.tiles.count() * (HALF_PANEL / S::LANES));
    let Pass { tiles, activations, depths, weights, coding, expanded, sums, .. } = pass;
    let (table, groups, lane_bytes, shift, scales) = match coding {
        Coding::Int8 => ([0; 16], weights.as_ptr(), 0, 0, &[][..]),
        Coding::Coded { codes, shift } => (bytemuck::cast(BEND), codes.as_ptr(), 2, shift, &[][..]),
        Coding::Kept { table, steps, scales } => (table, steps.as_ptr().cast(), 4, 0, scales),
    };
    let (expanded, scales_stride) = (expanded.as_mut_ptr(), tiles.depth / GROUP);
    for tile in tiles.each() {
        let (reuse, alone) = (!matches!(coding, Coding::Int8) && tile.start > 0, tile.len() == tiles.rows);
        let kernel = match coding {
            Coding::Coded { .. } if alone => select::<S, NIBBLES, false>(tile.len()),
            Coding::Coded { .. } if !reuse => select::<S, NIBBLES_STORED, false>(tile.len()),
            Coding::Int8 | Coding::Coded { .. } => select::<S, BYTES, false>(tile.len()),
            Coding::Kept { .. } if alone => select::<S, NIBBLES, true>(tile.len()),
            Coding::Kept { .. } if !reuse => select::<S, NIBBLES_STORED, true>(tile.len()),
            Coding::Kept { .. } => select::<S, BYTES, true>(tile.len()),
        };
        for lane in (0..HALF_PANEL).step_by(S::LANES) {
            let operands = Operands {
                activations: activations.as_ptr().wrapping_add(tiles.offset(&tile, depths.start)),
                weights: if reuse { expanded.cast_const() } else { weights.as_ptr() }.wrapping_add(4 * lane),
                table,
                groups: groups.wrapping_add(lane_bytes * lane),
                shift,
                scales: scales.as_ptr().wrapping_add(tile.start * scales_stride),
                scales_stride,
                expanded: expanded.wrapping_add(4 * lane),
                sums: sums[tile.clone()].as_mut_ptr().cast::<u8>().wrapping_add(4 * lane),
                k_start: depths.start,
                k_end: depths.end,
            };
            // SAFETY: the kernel is the one for this tile's height and the form of these weights.
            unsafe { kernel(&operands, &mut fetcher) };
        }
    }
}

#[inline(always)]
fn select<S: Simd, const READS: u8, const KEPT: bool>(rows: usize) -> unsafe fn(&Operands, &mut Fetcher) {
    macro_rules! among {
        ($($rows:literal)*) => {
            match rows {
                $($rows if const { $rows <= S::MAX_ROWS } => micro_kernel::<S, READS, KEPT, $rows>,)*
                _ => unreachable!("a validated config has no micro-tile of {rows} tokens"),
            }
        };
    }
    among!(1 2 3 4 5 6 7 8 9 10 11 12)
}

/// The biased int8 weights that the low and the high nibbles of coded weights stand for.
#[inline(always)]
unsafe fn expand<S: Simd>(levels: S::Vector, grids: &[Grid<S::Vector>; 2], bend: S::Vector) -> [S::Vector; 2] {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let [low, high] = S::nibbles(levels);
        [S::on_grid(low, grids[0], S::look_up(bend, low)), S::on_grid(high, grids[1], S::look_up(bend, high))]
    }
}

/// # Safety
/// As for [`run`], and the operands must be those of a tile of `ROWS` tokens.
unsafe fn micro_kernel<S: Simd, const READS: u8, const KEPT: bool, const ROWS: usize>(
    operands: &Operands,
    fetcher: &mut Fetcher,
) {
    // SAFETY: the pointers move through exactly the depths of the pass, whose bounds the caller vouches for.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let Operands { mut activations, mut weights, mut expanded, groups, shift, k_start, k_end, .. } =
                    *operands;
                let Operands { sums: homes, scales, scales_stride, .. } = *operands;
                let home = |row: usize, half: usize| homes.add((2 * row + half) * 4 * HALF_PANEL);
                let (zero, table) = (S::splat(0), S::table(operands.table));
                let mut sums = [[zero; 2]; ROWS];
                for row in 0..ROWS {
                    if KEPT && k_start == 0 {
                        S::store(home(row, 0), zero);
                        S::store(home(row, 1), zero);
                    } else if !KEPT && k_start > 0 {
                        sums[row] = [S::load(home(row, 0)), S::load(home(row, 1))];
                    }
                }
                let (mut ahead, mut k) = (*fetcher, k_start);
                while k < k_end {
                    ahead.step();
                    let row_scale = |row: usize| scales.add(row * scales_stride + k / GROUP);
                    let mut grids = [Grid { step: zero, offset: zero }; 2];
                    if KEPT {
                        for row in 0..ROWS {
                            sums[row] = [S::splat((*row_scale(row)).excess.wrapping_neg()); 2];
                        }
                    } else if READS != BYTES {
                        grids = S::grids(groups.add((k >> shift) * PANEL));
                    }
                    S::group(
                        &mut sums,
                        activations,
                        #[inline(always)]
                        || {
                            let [low, high] = match READS {
                                BYTES => [S::load(weights), S::load(weights.add(QUAD_BYTES / 2))],
                                _ if KEPT => {
                                    let [low, high] = S::nibbles(S::load(weights));
                                    [S::look_up(table, low), S::look_up(table, high)]
                                }
                                _ => expand::<S>(S::load(weights), &grids, table),
                            };
                            weights = weights.wrapping_add(if READS == BYTES { QUAD_BYTES } else { QUAD_BYTES / 2 });
                            if READS == NIBBLES_STORED {
                                S::store(expanded, low);
                                S::store(expanded.add(QUAD_BYTES / 2), high);
                                expanded = expanded.wrapping_add(QUAD_BYTES);
                            }
                            [low, high]
                        },
                    );
                    if KEPT {
                        for half in 0..2 {
                            let steps = groups.add((k - k_start) / GROUP * size_of::<Steps>() + half * 4 * HALF_PANEL);
                            let steps = [S::load(steps), S::load(steps.add(4 * PANEL))];
                            for row in 0..ROWS {
                                let totals = S::load(home(row, half));
                                S::store(home(row, half), S::scale(totals, sums[row][half], steps, *row_scale(row)));
                            }
                        }
                    }
                    k += GROUP;
                    // After the second half of a line, skip the other tokens' lines.
                    let skipped = if k.is_multiple_of(DEPTH_STEP) { (ROWS - 1) * DEPTH_STEP } else { 0 };
                    activations = activations.add(GROUP + skipped);
                }
                *fetcher = ahead;
                if !KEPT {
                    for row in 0..ROWS {
                        S::store(home(row, 0), sums[row][0]);
                        S::store(home(row, 1), sums[row][1]);
                    }
                }
            },
        );
    }
}

/// Expands one group of coded weights, with one step of `fetcher` spread over the work.
///
/// # Safety
/// The machine must have the instructions of `S`, and each pointer must be valid for a group of a panel.
#[cfg(any(test, target_arch = "x86_64"))]
#[inline(always)]
pub(super) unsafe fn expand_group<S: Simd>(
    levels: *const u8,
    codes: *const u8,
    expanded: *mut u8,
    fetcher: &mut Fetcher,
) {
    let stop = fetcher.begin_step();
    // SAFETY: the caller's promises.
    unsafe {
        let bend = S::table(bytemuck::cast(BEND));
        for lane in (0..HALF_PANEL).step_by(S::LANES) {
            let grids = S::grids(codes.add(2 * lane));
            for quad in 0..GROUP / 4 {
                fetcher.fetch_one(stop);
                let [low, high] = expand::<S>(S::load(levels.add(quad * QUAD_BYTES / 2 + 4 * lane)), &grids, bend);
                S::store(expanded.add(quad * QUAD_BYTES + 4 * lane), low);
                S::store(expanded.add(quad * QUAD_BYTES + QUAD_BYTES / 2 + 4 * lane), high);
            }
        }
    }
    fetcher.fetch_to(stop);
}
