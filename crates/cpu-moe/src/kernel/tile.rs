//! The micro-kernel of a tile unit.
//!
//! There are eight registers of 16 rows by 64 bytes. Four hold the sums of 32 tokens by a panel's 32 columns, two hold
//! 64 depths of those tokens, and two hold 64 depths of the panel's halves, so each load serves two multiplies.
//!
//! A last tile with fewer tokens is multiplied whole. Its spare rows read whatever follows and land in spare sums,
//! which costs less than changing the registers' shape.
//!
//! The vector units work meanwhile. In the first sweep of a pass they expand 4-bit weights, a few steps ahead, and in a
//! last pass they finish the sums of the sweep before.

use std::ops::Range;

use super::prefetch::Fetcher;
use super::vector::{Simd, expand_group};
use super::{Coding, Follower, Pass, TILE_ROWS};
use crate::weights::{DEPTH_STEP, GROUP, PANEL};

/// Bytes in a row of a register.
pub(super) const ROW_BYTES: usize = 64;
/// Bytes in a token's sums, and in four depths of int8 weights: two register rows each.
const STRIDE: usize = 4 * PANEL;
/// Bytes of int8 weights in one step.
const STEP_BYTES: usize = DEPTH_STEP * PANEL;
/// The steps by which expanding runs ahead. A register can only be loaded from stores that have reached the cache.
const LEAD: usize = 2;
/// The steps that are kept expanded if no other sweep will want them: a power of two above [`LEAD`].
const RING: usize = 4;

/// Eight tile registers. Pointers must be valid for 16 rows of 64 bytes, `stride` bytes apart.
pub(super) trait TileUnit {
    fn zero<const TILE: u8>(&mut self);
    unsafe fn load<const TILE: u8>(&mut self, from: *const u8, stride: usize);
    /// A load that leaves the first cache to the others.
    unsafe fn stream<const TILE: u8>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the same contract.
        unsafe { self.load::<TILE>(from, stride) }
    }
    unsafe fn store<const TILE: u8>(&mut self, to: *mut u8, stride: usize);
    /// `SUMS[m][n] += Σ SIGNED[m][4 * quad + i] * UNSIGNED[quad][4 * n + i]`, on three different registers.
    fn dot<const SUMS: u8, const SIGNED: u8, const UNSIGNED: u8>(&mut self);
}

/// # Safety
/// The machine must have the instructions of `S`, and the pass must be in bounds.
pub(super) unsafe fn run<U: TileUnit, S: Simd>(unit: &mut U, pass: Pass<'_>, follower: &mut impl Follower) {
    let (fetcher, sweeps) = (Fetcher::new(&pass, pass.tiles.count()), pass.tiles.count());
    let Pass { tiles, activations, depths, weights, coding, expanded, sums, .. } = pass;
    let coded = match coding {
        Coding::Int8 => None,
        Coding::Coded { codes, shift } => Some(Coded { levels: weights.as_ptr(), codes: codes.as_ptr(), shift }),
        Coding::Kept { .. } => unreachable!("kept weights run on vectors"),
    };
    let weights = if coded.is_some() { expanded.as_mut_ptr() } else { weights.as_ptr().cast_mut() };
    // SAFETY: the caller vouches for the instructions. The sums are sliced to whole registers, and the activations end
    // in enough slack.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let mut fetcher = fetcher;
                for tile in tiles.each() {
                    assert!(tile.start.is_multiple_of(TILE_ROWS) && tile.len() <= 2 * TILE_ROWS);
                    let sweep = Sweep {
                        activations: activations[tiles.offset(&tile, depths.start)..].as_ptr().cast(),
                        weights,
                        wrap: if coded.is_some() && sweeps == 1 { RING - 1 } else { usize::MAX },
                        coded: coded.filter(|_| tile.start == 0),
                        sums: sums[tile.start..tile.end.next_multiple_of(TILE_ROWS)].as_mut_ptr().cast(),
                        tile,
                        depths: depths.clone(),
                        is_alone: sweeps == 1,
                        is_last: depths.end == tiles.depth,
                    };
                    match sweep.tile.len() > TILE_ROWS {
                        true => sweep.run::<U, S, true>(unit, &mut fetcher, follower),
                        false => sweep.run::<U, S, false>(unit, &mut fetcher, follower),
                    }
                }
            },
        )
    }
}

/// The levels of a pass, and the codes of its whole panel.
#[derive(Clone, Copy)]
struct Coded {
    levels: *const u8,
    codes: *const u8,
    shift: u32,
}

/// One tile of tokens over the depths of a pass.
struct Sweep {
    tile: Range<usize>,
    depths: Range<usize>,
    activations: *const u8,
    /// As int8. Step `s` is at `s & wrap`.
    weights: *mut u8,
    wrap: usize,
    /// What this sweep must first expand into `weights`.
    coded: Option<Coded>,
    sums: *mut u8,
    is_last: bool,
    /// Whether it is the only sweep of its pass.
    is_alone: bool,
}

impl Sweep {
    /// # Safety
    /// The step must be one of the pass.
    #[inline(always)]
    unsafe fn expand<S: Simd>(&self, Coded { levels, codes, shift }: Coded, step: usize, fetcher: &mut Fetcher) {
        for k in [0, GROUP] {
            let depth = step * DEPTH_STEP + k;
            // SAFETY: the levels, the codes and the room for bytes all cover the pass.
            unsafe {
                expand_group::<S>(
                    levels.add(depth * PANEL / 2),
                    codes.add(((self.depths.start + depth) >> shift) * PANEL),
                    self.weights.add((step & self.wrap) * STEP_BYTES + k * PANEL),
                    fetcher,
                );
            }
        }
    }

    /// # Safety
    /// The pointers must be valid for 16 tokens, or for 32 if `TALL`.
    #[inline(always)]
    unsafe fn run<U: TileUnit, S: Simd, const TALL: bool>(
        &self,
        unit: &mut U,
        fetcher: &mut Fetcher,
        follower: &mut impl Follower,
    ) {
        let (steps, lower) = (self.depths.len() / DEPTH_STEP, TILE_ROWS * STRIDE);
        if self.is_last {
            follower.expect(self.tile.clone(), steps);
        }
        // SAFETY: the second 16 tokens and their sums are only touched if `TALL`.
        unsafe {
            if self.depths.start == 0 {
                unit.zero::<0>();
                unit.zero::<1>();
                if TALL {
                    unit.zero::<2>();
                    unit.zero::<3>();
                }
            } else {
                unit.stream::<0>(self.sums, STRIDE);
                unit.stream::<1>(self.sums.add(ROW_BYTES), STRIDE);
                if TALL {
                    unit.stream::<2>(self.sums.add(lower), STRIDE);
                    unit.stream::<3>(self.sums.add(lower + ROW_BYTES), STRIDE);
                }
            }
            if let Some(coded) = self.coded {
                for step in 0..LEAD.min(steps) {
                    self.expand::<S>(coded, step, fetcher);
                }
            }
            for step in 0..steps {
                let activations = self.activations.add(step * self.tile.len() * DEPTH_STEP);
                let weights = self.weights.add((step & self.wrap) * STEP_BYTES);
                if self.is_alone && !TALL {
                    unit.load::<4>(activations, DEPTH_STEP);
                } else {
                    unit.stream::<4>(activations, DEPTH_STEP);
                }
                unit.load::<6>(weights, STRIDE);
                unit.dot::<0, 4, 6>();
                if self.coded.is_none() {
                    fetcher.step();
                }
                unit.load::<7>(weights.add(ROW_BYTES), STRIDE);
                unit.dot::<1, 4, 7>();
                if TALL {
                    unit.stream::<5>(activations.add(TILE_ROWS * DEPTH_STEP), DEPTH_STEP);
                    unit.dot::<2, 5, 6>();
                    unit.dot::<3, 5, 7>();
                }
                match self.coded {
                    None => fetcher.step(),
                    Some(coded) if step + LEAD < steps => self.expand::<S>(coded, step + LEAD, fetcher),
                    Some(_) => {}
                }
                if self.is_last {
                    follower.step();
                }
            }
            let sums = if self.is_last { follower.room()[..2 * TILE_ROWS].as_mut_ptr().cast() } else { self.sums };
            unit.store::<0>(sums, STRIDE);
            unit.store::<1>(sums.add(ROW_BYTES), STRIDE);
            if TALL {
                unit.store::<2>(sums.add(lower), STRIDE);
                unit.store::<3>(sums.add(lower + ROW_BYTES), STRIDE);
            }
        }
    }
}

#[cfg(test)]
pub(super) mod soft {
    use super::{ROW_BYTES, TILE_ROWS, TileUnit};

    /// `tilezero`, `tileloadd`, `tilestored` and `tdpbsud` in plain Rust.
    pub(crate) struct SoftTiles([[[u8; ROW_BYTES]; TILE_ROWS]; 8]);

    impl Default for SoftTiles {
        /// Not zero, so that a register used before it is set shows.
        fn default() -> Self {
            Self([[[0x5a; ROW_BYTES]; TILE_ROWS]; 8])
        }
    }

    impl TileUnit for SoftTiles {
        fn zero<const TILE: u8>(&mut self) {
            self.0[usize::from(TILE)] = [[0; ROW_BYTES]; TILE_ROWS];
        }

        unsafe fn load<const TILE: u8>(&mut self, from: *const u8, stride: usize) {
            for (row, bytes) in self.0[usize::from(TILE)].iter_mut().enumerate() {
                // SAFETY: the trait's contract.
                *bytes = unsafe { from.add(row * stride).cast::<[u8; ROW_BYTES]>().read() };
            }
        }

        unsafe fn store<const TILE: u8>(&mut self, to: *mut u8, stride: usize) {
            for (row, bytes) in self.0[usize::from(TILE)].iter().enumerate() {
                // SAFETY: the trait's contract.
                unsafe { to.add(row * stride).cast::<[u8; ROW_BYTES]>().write(*bytes) };
            }
        }

        fn dot<const SUMS: u8, const SIGNED: u8, const UNSIGNED: u8>(&mut self) {
            let registers = [SUMS, SIGNED, UNSIGNED].map(usize::from);
            let [sums, signed, unsigned] = self.0.get_disjoint_mut(registers).expect("three different registers");
            for (sums, signed) in sums.iter_mut().zip(signed) {
                for (n, sum) in sums.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let product = |k: usize| i32::from(signed[k] as i8) * i32::from(unsigned[k / 4][4 * n + k % 4]);
                    *sum = i32::from_ne_bytes(*sum).wrapping_add((0..ROW_BYTES).map(product).sum()).to_ne_bytes();
                }
            }
        }
    }
}
