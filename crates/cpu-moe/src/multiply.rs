//! Some tokens times some panels of one matrix: the loops over `k_block` and panels around a kernel.

use std::ops::Range;

use crate::Config;
use crate::kernel::{Codes, Kernel, Pass, TILE_ROWS, Tiles};
use crate::memory::pieces;
use crate::scratch::RowScale;
use crate::weights::{Matrix, PANEL};

/// One expert's matrix, and the tokens that go through it.
pub(crate) struct Product<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) config: &'a Config,
    pub(crate) matrix: Matrix<'a>,
    pub(crate) tiles: Tiles,
    pub(crate) activations: &'a [i8],
}

impl Product<'_> {
    /// Leaves the integer sums of `panels` in `sums`: for each panel, a row for each token and then some padding.
    ///
    /// `afterwards` is the weights that the caller expects to need next.
    pub(crate) fn multiply(
        &self,
        panels: Range<usize>,
        sums: &mut [[i32; PANEL]],
        expanded: &mut [u8],
        afterwards: &[u8],
    ) {
        let Self { kernel, config, matrix, tiles, activations } = *self;
        let k_block = config.k_block as usize;
        let rows = tiles.rows.next_multiple_of(TILE_ROWS);
        let sums = &mut sums[..panels.len() * rows];
        let mut session = kernel.begin(&tiles);
        for depths in pieces(0..tiles.depth, k_block) {
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(rows)) {
                let upcoming = if panel + 1 < panels.end {
                    matrix.footprint(panel + 1, depths.start, k_block)
                } else if depths.end < tiles.depth {
                    matrix.footprint(panels.start, depths.end, k_block)
                } else {
                    afterwards
                };
                session.run(Pass {
                    tiles,
                    activations,
                    depths: depths.clone(),
                    weights: matrix.weights(panel, depths.clone()),
                    codes: matrix
                        .format
                        .group_shift
                        .map(|group_shift| Codes { bytes: matrix.codes(panel), group_shift }),
                    expanded,
                    sums,
                    upcoming,
                    prefetch: config.prefetch,
                });
            }
        }
    }

    /// Turns what [`Self::multiply`] left into floats, and calls `take(panel, row, values)` with them.
    ///
    /// Both closures must be marked `#[inline(always)]` to be compiled for the path's vectors.
    #[inline(always)]
    pub(crate) fn rescale(
        &self,
        panels: Range<usize>,
        sums: &[[i32; PANEL]],
        row_scale: impl Fn(usize) -> RowScale,
        mut take: impl FnMut(usize, usize, [f32; PANEL]),
    ) {
        let Self { matrix, tiles: Tiles { rows, .. }, .. } = *self;
        self.kernel.vectorise(
            #[inline(always)]
            move || {
                for (panel, sums) in panels.zip(sums.chunks_exact(rows.next_multiple_of(TILE_ROWS))) {
                    let scales = *matrix.scales(panel);
                    for (row, sums) in sums[..rows].iter().enumerate() {
                        let (RowScale { scale, excess }, mut values) = (row_scale(row), [0.0; PANEL]);
                        for column in 0..PANEL {
                            values[column] = sums[column].wrapping_sub(excess) as f32 * scales[column] * scale;
                        }
                        take(panel, row, values);
                    }
                }
            },
        );
    }
}
