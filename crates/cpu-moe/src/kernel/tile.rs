//! The micro-kernel of a tile unit.
//!
//! There are eight registers of 16 rows by 64 bytes. Four hold the sums of 32 tokens by a panel's 32 columns, two hold
//! 64 depths of those tokens, and two hold 64 depths of the panel's halves, so each load serves two multiplies.
//!
//! A last tile with fewer tokens is multiplied whole. Its spare rows read whatever follows and land in spare sums,
//! which costs less than changing the registers' shape.

use super::prefetch::Fetcher;
use super::vector::{Simd, expand_all};
use super::{Pass, TILE_ROWS};
use crate::weights::{DEPTH_STEP, PANEL};

/// Bytes in a row of a register.
pub(super) const ROW_BYTES: usize = 64;
/// Bytes in a token's sums, and in four depths of int8 weights: two register rows each.
const STRIDE: usize = 4 * PANEL;

/// Eight tile registers. Pointers must be valid for 16 rows of 64 bytes, `stride` bytes apart.
pub(super) trait TileUnit {
    fn zero<const TILE: u8>(&mut self);
    unsafe fn load<const TILE: u8>(&mut self, from: *const u8, stride: usize);
    unsafe fn store<const TILE: u8>(&mut self, to: *mut u8, stride: usize);
    /// `SUMS[m][n] += Σ SIGNED[m][4 * quad + i] * UNSIGNED[quad][4 * n + i]`, on three different registers.
    fn dot<const SUMS: u8, const SIGNED: u8, const UNSIGNED: u8>(&mut self);
}

/// # Safety
/// The machine must have the instructions of `S`, and the pass must be in bounds.
pub(super) unsafe fn run<U: TileUnit, S: Simd>(unit: &mut U, mut pass: Pass<'_>) {
    let sweeps = pass.tiles.count() + usize::from(pass.codes.is_some());
    let mut fetcher = Fetcher::new(&pass, sweeps);
    let weights = match pass.codes {
        None => pass.weights.as_ptr(),
        Some(codes) => {
            // SAFETY: the caller's promises are the ones it needs.
            unsafe { expand_all::<S>(&mut pass, codes, &mut fetcher) };
            pass.expanded.as_ptr()
        }
    };
    for tile in pass.tiles.each() {
        assert!(tile.start.is_multiple_of(TILE_ROWS) && tile.len() <= 2 * TILE_ROWS);
        let sweep = Sweep {
            activations: pass.activations[pass.tiles.offset(&tile, pass.depths.start)..].as_ptr().cast(),
            rows: tile.len(),
            weights,
            sums: pass.sums[tile.start..tile.end.next_multiple_of(TILE_ROWS)].as_mut_ptr().cast(),
            steps: pass.depths.len() / DEPTH_STEP,
            fresh: pass.depths.start == 0,
        };
        // SAFETY: the sums were just sliced to whole registers, and the activations end in enough slack.
        unsafe {
            match tile.len() > TILE_ROWS {
                true => sweep.run::<U, true>(unit, &mut fetcher),
                false => sweep.run::<U, false>(unit, &mut fetcher),
            }
        }
    }
}

/// One tile of tokens over the depths of a pass.
struct Sweep {
    activations: *const u8,
    rows: usize,
    weights: *const u8,
    sums: *mut u8,
    steps: usize,
    fresh: bool,
}

impl Sweep {
    /// # Safety
    /// The pointers must be valid for 16 tokens, or for 32 if `TALL`.
    #[inline(always)]
    unsafe fn run<U: TileUnit, const TALL: bool>(&self, unit: &mut U, fetcher: &mut Fetcher) {
        let (upper, lower) = (self.sums, self.sums.wrapping_add(TILE_ROWS * STRIDE));
        // SAFETY: `lower` and the second 16 tokens are only touched if `TALL`.
        unsafe {
            if self.fresh {
                unit.zero::<0>();
                unit.zero::<1>();
                if TALL {
                    unit.zero::<2>();
                    unit.zero::<3>();
                }
            } else {
                unit.load::<0>(upper, STRIDE);
                unit.load::<1>(upper.add(ROW_BYTES), STRIDE);
                if TALL {
                    unit.load::<2>(lower, STRIDE);
                    unit.load::<3>(lower.add(ROW_BYTES), STRIDE);
                }
            }
            for step in 0..self.steps {
                let activations = self.activations.add(step * self.rows * DEPTH_STEP);
                let weights = self.weights.add(step * DEPTH_STEP * PANEL);
                unit.load::<4>(activations, DEPTH_STEP);
                unit.load::<6>(weights, STRIDE);
                unit.dot::<0, 4, 6>();
                fetcher.step();
                unit.load::<7>(weights.add(ROW_BYTES), STRIDE);
                unit.dot::<1, 4, 7>();
                if TALL {
                    unit.load::<5>(activations.add(TILE_ROWS * DEPTH_STEP), DEPTH_STEP);
                    unit.dot::<2, 5, 6>();
                    unit.dot::<3, 5, 7>();
                }
                fetcher.step();
            }
            unit.store::<0>(upper, STRIDE);
            unit.store::<1>(upper.add(ROW_BYTES), STRIDE);
            if TALL {
                unit.store::<2>(lower, STRIDE);
                unit.store::<3>(lower.add(ROW_BYTES), STRIDE);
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
