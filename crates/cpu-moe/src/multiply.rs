//! Some tokens times some panels of one matrix: the loops over `k_block` and panels around a kernel.

use std::ops::Range;

use crate::finish::{Columns, Overlapped, Results};
use crate::kernel::{Coding, Kernel, Pass, RowScale, TILE_ROWS, Tiles};
use crate::memory::{Buffer, pieces};
use crate::rotate::one_at_a_time;
use crate::weights::{DEPTH_STEP, Form, Format, GROUP, Matrix, PANEL, Steps};
use crate::{Config, Path};

/// The deepest pass over kept weights, whose scales take half as much of the first cache as their levels.
const KEPT_DEPTH: usize = 1024;

/// The depth of one pass of some tokens over a matrix.
#[inline(always)]
pub(crate) fn k_block(config: &Config, format: &Format, tiles: &Tiles) -> usize {
    let most = config.k_block as usize;
    match format.form {
        // One tile reads each weight once, so no cache has to hold it.
        Form::Int8 | Form::Coded { .. } if config.path == Path::Amx && tiles.count() == 1 => format.depth,
        // The spare line gets no pass of its own.
        Form::Int8 => format.depth.div_ceil((format.depth - DEPTH_STEP).div_ceil(most)).next_multiple_of(DEPTH_STEP),
        Form::Coded { .. } => most,
        Form::Kept(_) => most.min(KEPT_DEPTH),
    }
}

/// What one thread's multiplies write.
#[derive(Default)]
pub(crate) struct Workings {
    /// For each panel, a row for each token and then some padding. The sums of kept weights are the bits of floats.
    pub(crate) sums: Buffer<[i32; PANEL]>,
    /// Those of the last tile that a tile unit has ended.
    pub(crate) last_sums: Buffer<[i32; PANEL]>,
    pub(crate) expanded: Buffer<u8>,
    pub(crate) steps: Buffer<Steps>,
}

impl Workings {
    pub(crate) const STEPS: usize = KEPT_DEPTH / GROUP;
}

/// One expert's matrix, and the tokens that go through it.
pub(crate) struct Product<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) config: &'a Config,
    pub(crate) matrix: Matrix<'a>,
    pub(crate) tiles: Tiles,
    pub(crate) activations: &'a [i8],
    /// [`Format::row_scales`] for each token.
    pub(crate) scales: &'a [RowScale],
}

impl Product<'_> {
    /// Gives `results` the values of `panels`. `afterwards` is the weights that the caller expects to need next.
    pub(crate) fn multiply(
        &self,
        panels: Range<usize>,
        workings: &mut Workings,
        afterwards: &[u8],
        results: impl Results,
    ) {
        let Self { kernel, config, matrix, tiles, activations, scales } = *self;
        let (k_block, rows) = (k_block(config, matrix.format, &tiles), tiles.rows.next_multiple_of(TILE_ROWS));
        let sums = &mut workings.sums[..panels.len() * rows];
        let mut session = kernel.begin(&tiles, matrix.format);
        let columns = |panel| Columns::new(matrix, panel, scales);
        let mut follower = Overlapped::new(results, columns(panels.start), &mut workings.last_sums);
        for depths in pieces(0..tiles.depth, k_block) {
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(rows)) {
                let upcoming = if panel + 1 < panels.end {
                    matrix.footprint(panel + 1, depths.start, k_block)
                } else if depths.end < tiles.depth {
                    matrix.footprint(panels.start, depths.end, k_block)
                } else {
                    afterwards
                };
                let groups = matrix.groups(panel);
                let coding = match matrix.format.form {
                    Form::Int8 => Coding::Int8,
                    Form::Coded { shift } => Coding::Coded { codes: groups, shift },
                    Form::Kept(kept) => {
                        let steps = &mut workings.steps[..depths.len() / GROUP];
                        kernel.vectorise(
                            #[inline(always)]
                            || {
                                for (at, steps) in steps.iter_mut().enumerate() {
                                    *steps = kept.load(groups, depths.start + at * GROUP);
                                    one_at_a_time();
                                }
                            },
                        );
                        Coding::Kept { table: kept.biased_table(), steps, scales }
                    }
                };
                follower.columns = columns(panel);
                let pass = Pass {
                    tiles,
                    activations,
                    depths: depths.clone(),
                    weights: matrix.weights(panel, depths.clone()),
                    coding,
                    expanded: &mut workings.expanded,
                    sums,
                    upcoming,
                    upcoming_header: matrix.format.header_bytes,
                    prefetch: config.prefetch,
                };
                session.run(pass, &mut follower);
            }
        }
        kernel.vectorise(
            #[inline(always)]
            || {
                follower.finish(usize::MAX);
                for (panel, sums) in panels.zip(sums.chunks_exact(rows)).filter(|_| !session.is_followed()) {
                    match matrix.format.is_kept() {
                        true => columns(panel).finish_all::<true>(&sums[..tiles.rows], &mut follower.results),
                        false => columns(panel).finish_all::<false>(&sums[..tiles.rows], &mut follower.results),
                    }
                }
            },
        );
    }
}
