//! From integer sums to floats, and on to whatever a stage does with them.

use std::ops::Range;

use crate::kernel::{Follower, RowScale};
use crate::rotate::one_at_a_time;
use crate::weights::{Matrix, PANEL};

/// The rows by which fetching runs ahead, where nothing else hides the wait.
const FETCHED_AHEAD: usize = 8;

/// What a stage does with a token's values of one panel. Its methods must be marked `#[inline(always)]` to be compiled
/// for the path's vectors.
pub(crate) trait Results {
    /// Starts to fetch the memory that [`take`](Self::take) will write.
    fn fetch(&self, panel: usize, row: usize);
    fn take(&mut self, panel: usize, row: usize, values: [f32; PANEL]);
}

/// What turns the sums of one panel into floats.
#[derive(Clone, Copy)]
pub(crate) struct Columns<'a> {
    panel: usize,
    scales: &'a [f32; PANEL],
    biases: &'a [f32; PANEL],
    centres: &'a [[f32; PANEL]; 2],
    /// Each token's.
    rows: &'a [RowScale],
}

impl<'a> Columns<'a> {
    #[inline(always)]
    pub(crate) fn new(matrix: Matrix<'a>, panel: usize, rows: &'a [RowScale]) -> Self {
        Self { panel, scales: matrix.scales(panel), biases: matrix.biases(panel), centres: matrix.centres(panel), rows }
    }

    /// Finishes the sums of every token. Those of `KEPT` weights are the bits of floats.
    #[inline(always)]
    pub(crate) fn finish_all<const KEPT: bool>(&self, sums: &[[i32; PANEL]], results: &mut impl Results) {
        for (row, own) in sums.iter().enumerate() {
            results.fetch(self.panel, (row + FETCHED_AHEAD).min(sums.len() - 1));
            self.finish::<KEPT>(row, own, results);
            one_at_a_time();
        }
    }

    /// It has no branch, since the compiler would hoist the first column out of it and then vectorise the other 31.
    #[inline(always)]
    fn finish<const KEPT: bool>(&self, row: usize, sums: &[i32; PANEL], results: &mut impl Results) {
        let (Self { scales, biases, centres: [centres, totals], .. }, mut values) = (*self, [0.0; PANEL]);
        let RowScale { scale, excess, total, centre } = self.rows[row];
        for column in 0..PANEL {
            values[column] = if KEPT {
                f32::from_bits(sums[column].cast_unsigned()) * scales[column] + biases[column]
            } else {
                let product = sums[column].wrapping_sub(excess) as f32 * scale;
                product * scales[column] + biases[column] + (centres[column] * total + totals[column] * centre)
            };
        }
        results.take(self.panel, row, values);
    }
}

/// Finishes each tile of sums on the vector units, while the tile unit multiplies the next.
pub(crate) struct Overlapped<'a, R> {
    pub(crate) results: R,
    /// Of the panel that is being multiplied.
    pub(crate) columns: Columns<'a>,
    /// Its tokens, and the first whose results have not been fetched.
    coming: Range<usize>,
    unfetched: usize,
    /// The sums of the tile before, its columns and its first token.
    sums: &'a mut [[i32; PANEL]],
    before: (Columns<'a>, usize),
    unfinished: Range<usize>,
    rows_per_step: usize,
}

impl<'a, R: Results> Overlapped<'a, R> {
    /// `sums` has room for one tile.
    pub(crate) fn new(results: R, columns: Columns<'a>, sums: &'a mut [[i32; PANEL]]) -> Self {
        let (coming, unfetched, unfinished, rows_per_step) = Default::default();
        Self { results, columns, coming, unfetched, sums, before: (columns, 0), unfinished, rows_per_step }
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self, most: usize) {
        let ((columns, first), start) = (self.before, self.unfinished.start);
        self.unfinished.start += most.min(self.unfinished.len());
        for row in start..self.unfinished.start {
            columns.finish::<false>(row, &self.sums[row - first], &mut self.results);
        }
    }
}

impl<R: Results> Follower for Overlapped<'_, R> {
    #[inline(always)]
    fn expect(&mut self, rows: Range<usize>, steps: usize) {
        self.rows_per_step = rows.len().max(self.unfinished.len()).div_ceil(steps);
        (self.unfetched, self.coming) = (rows.start, rows);
    }

    #[inline(always)]
    fn step(&mut self) {
        self.finish(self.rows_per_step);
        let start = self.unfetched;
        self.unfetched = self.coming.end.min(start + self.rows_per_step);
        for row in start..self.unfetched {
            self.results.fetch(self.columns.panel, row);
        }
    }

    #[inline(always)]
    fn room(&mut self) -> &mut [[i32; PANEL]] {
        debug_assert!(self.unfinished.is_empty());
        (self.before, self.unfinished) = ((self.columns, self.coming.start), self.coming.clone());
        self.sums
    }
}
