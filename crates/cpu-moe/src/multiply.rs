//! Some tokens times some panels of one matrix: the loops over `k_block` and panels around a kernel.

use std::ops::Range;

use crate::Config;
use crate::kernel::{Codes, Kernel, Pass, TILE_ROWS, Tiles};
use crate::memory::pieces;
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
    /// Multiplies by `panels`, and gives the sums of each panel in turn, a row for each token and then some padding.
    ///
    /// `afterwards` is the weights that the caller expects to need next.
    pub(crate) fn multiply<'s>(
        &self,
        panels: Range<usize>,
        sums: &'s mut [[i32; PANEL]],
        expanded: &mut [u8],
        afterwards: &[u8],
    ) -> std::slice::ChunksExact<'s, [i32; PANEL]> {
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
        sums.chunks_exact(rows)
    }
}
