//! How many blocks a launch has, and how many bytes they draw from device memory.

use super::{Gemm, Weights};
use crate::{GemmTile, GpuLimits};

/// The bytes of an element of the output.
pub(super) const OUTPUT_BYTES: f64 = 2.0;
/// The bytes of a partial sum when K is split.
const PARTIAL_BYTES: f64 = 4.0;

/// The blocks of one launch that have work to do.
pub(super) struct Grid {
    /// Tiles down the rows, padding included. An expectation if the rows are spread at random.
    pub row_tiles: f64,
    /// Tiles across the columns.
    pub column_tiles: f64,
    /// The weight matrices that some row meets.
    matrices: f64,
}

impl Grid {
    pub fn new(gemm: &Gemm, tile: &GemmTile) -> Self {
        let tiles = |rows: u32| f64::from(rows.div_ceil(tile.block_m));
        let (row_tiles, matrices) = match gemm.weights {
            Weights::Single | Weights::Groups(1) => (tiles(gemm.rows), 1.0),
            Weights::Segments(count) => (tiles(gemm.rows), f64::from(count).min(tiles(gemm.rows))),
            Weights::Groups(count) => {
                let mean = f64::from(gemm.rows) / f64::from(count);
                let busy = -(-mean).exp_m1();
                let further = further_tiles(mean, f64::from(tile.block_m));
                (f64::from(count) * (busy + further), f64::from(count) * busy)
            }
        };
        Self {
            row_tiles: row_tiles + tiles(gemm.extra_rows),
            column_tiles: f64::from(gemm.n.div_ceil(tile.block_n)),
            matrices: matrices + f64::from(gemm.extra_rows.min(1)),
        }
    }

    /// The bytes that cross the memory bus when `running` blocks run at once.
    pub fn memory_bytes(&self, gemm: &Gemm, tile: &GemmTile, running: f64, gpu: &GpuLimits) -> f64 {
        let (rows, n, k) = (f64::from(gemm.rows) + f64::from(gemm.extra_rows), f64::from(gemm.n), f64::from(gemm.k));
        let row_bytes = k * f64::from(gemm.a_bits) / 8.0;
        let matrix_bytes = n * k * f64::from(gemm.b_bits) / 8.0;

        // A band of row tiles sweeps the columns together. Each band reads the weights again, and each wave of blocks
        // reads the band's rows again, unless L2 still has them.
        let band = f64::from(tile.group_m).max(running / self.column_tiles).min(self.row_tiles).max(1.0);
        let bands = (self.row_tiles / self.matrices / band).max(1.0);
        let waves = (band * self.column_tiles / running).max(1.0);
        let band_bytes = rows / self.row_tiles * band * row_bytes;
        let weights = self.matrices * matrix_bytes * (1.0 + (bands - 1.0) * miss_rate(matrix_bytes + band_bytes, gpu));
        let inputs = rows * row_bytes * (1.0 + (waves - 1.0) * miss_rate(band_bytes, gpu));

        let outputs = rows * n * OUTPUT_BYTES * if gemm.accumulates { 2.0 } else { 1.0 };
        weights + inputs + outputs + 2.0 * partial_bytes(gemm)
    }
}

/// The bytes of partial sums that a split along K leaves for its second pass.
pub(super) fn partial_bytes(gemm: &Gemm) -> f64 {
    let parts = if gemm.split_k > 1 { f64::from(gemm.split_k) } else { 0.0 };
    parts * f64::from(gemm.rows) * f64::from(gemm.n) * PARTIAL_BYTES
}

/// The share of a working set that has left L2 before its next use. Large GPUs keep a copy in each half of L2, so
/// misses begin at half its size.
fn miss_rate(working_bytes: f64, gpu: &GpuLimits) -> f64 {
    (2.0 * working_bytes / gpu.l2_bytes.max(1) as f64 - 1.0).clamp(0.0, 1.0)
}

/// The expected tiles after the first of a group whose size is Poisson with this mean.
fn further_tiles(mean: f64, block_m: f64) -> f64 {
    let deviation = mean.sqrt();
    if deviation > block_m / 2.0 {
        // The last tile is half full on average.
        return mean / block_m - 0.5;
    }
    // Only the boundaries on either side of the mean are in doubt. The logistic of 1.7 z is close to the normal.
    let crossed = |boundary: f64| 1.0 / (1.0 + (1.7 * (boundary * block_m + 0.5 - mean) / deviation).exp());
    let below = (mean / block_m).floor();
    crossed(below + 1.0) + if below >= 1.0 { below - 1.0 + crossed(below) } else { 0.0 }
}
