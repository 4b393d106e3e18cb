//! One chunk of tokens through the layer, in three stages.
//!
//! 1. Each token is quantised to int8.
//! 2. A task takes one block of an expert's tokens through some columns of gate and up, and applies the activation.
//!    The task that finishes a block quantises it while it is still in the cache.
//! 3. A task takes some output columns through the down matrix of every block in turn, and adds up each token's
//!    weighted results. So no result of a single expert is ever stored, and the order of the additions is fixed.
//!
//! In both products, the tasks of one memory node's threads cover the same share of every expert's columns.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;

use crate::crew::Crew;
use crate::element::Float;
use crate::finish::Results;
use crate::kernel::{Kernel, RowScale, Tiles, fetch};
use crate::memory::{Disjoint, lock, piece, pieces, share};
use crate::multiply::{Product, k_block};
use crate::quantise::{Target, quantise};
use crate::route::{Block, Pair, Routes};
use crate::scratch::{Extent, Local, Scratch};
use crate::weights::{DEPTH_STEP, Format, LINE, Matrix, PANEL};
use crate::{Activation, Batch, Config};

/// Inputs in one quantising task: some microseconds of work, which is what it costs to hand a task over.
const INPUTS_PER_TASK: usize = 16 << 10;

/// Everything about a call that stays the same from chunk to chunk.
pub(crate) struct Forward<'a> {
    pub(crate) extent: &'a Extent,
    pub(crate) activation: Activation,
    pub(crate) packed: &'a [u8],
    pub(crate) homes: &'a [Option<usize>],
    pub(crate) config: &'a Config,
    pub(crate) kernel: Kernel,
    pub(crate) decode: bool,
}

/// Quantised rows, and their scales.
#[derive(Clone, Copy)]
struct Rows<'a> {
    values: &'a [i8],
    scales: &'a [RowScale],
}

impl Forward<'_> {
    /// `output` is a slice of `float`s.
    pub(crate) fn run(
        &self,
        crew: &mut Crew,
        scratch: &mut Scratch,
        batch: &Batch<'_>,
        float: Float,
        output: &mut [u8],
    ) {
        let Extent { shape, formats, .. } = self.extent;
        let Scratch { routes, inputs, input_scales, gated, hidden, hidden_scales, locals } = scratch;
        let (threads, tokens) = (self.config.threads as usize, batch.weights.len() / shape.top_k);
        let (gate_up_panels, down_panels) = self.config.task_panels(self.decode);
        routes.sort(batch, shape.top_k, self.homes, self.config.m_block as usize);

        let (values, scales, format) = (Disjoint::new(inputs), Disjoint::new(input_scales), &formats.gate_up);
        let per_task = INPUTS_PER_TASK.div_ceil(format.depth);
        crew.run(threads, tokens.div_ceil(per_task), &|thread, task| {
            let row = &mut lock(&locals[thread].0).row[..format.depth];
            for token in piece(task, per_task, tokens) {
                let span = |width: usize| token * width..(token + 1) * width;
                // SAFETY: a token belongs to one task.
                let (values, scales) =
                    unsafe { (values.part(span(format.depth)), scales.part(span(format.row_scales()))) };
                self.kernel.vectorise(
                    #[inline(always)]
                    || batch.input.read(token * shape.hidden, &mut row[..shape.hidden]),
                );
                quantise(self.kernel, format, row, shape.hidden, Target { values, stride: 1, scales });
            }
        });

        let inputs = Rows { values: inputs, scales: input_scales };
        let (gated, values, scales) = (Disjoint::new(gated), Disjoint::new(hidden), Disjoint::new(hidden_scales));
        let (nodes, blocks) = (crew.nodes(), routes.blocks.len());
        let per_share = format.panels.div_ceil(nodes).div_ceil(gate_up_panels);
        crew.run(threads, nodes * blocks * per_share, &|thread, task| {
            let (index, mine) = (task / per_share % blocks, share(task / per_share / blocks, nodes, format.panels));
            let (panels, local) = (piece(task % per_share, gate_up_panels, mine.len()), &mut *lock(&locals[thread].0));
            let panels = mine.start + panels.start..mine.start + panels.end;
            // SAFETY: no other task has these panels of this block.
            unsafe { self.gate_up(local, routes, index, [panels, mine], inputs, &gated) };
            let Block { pairs, finished, .. } = &routes.blocks[index];
            if finished.fetch_add(1, AcqRel) + 1 == nodes * per_share {
                let span = |width: usize| pairs.start * width..pairs.end * width;
                // SAFETY: the block's other tasks have finished, and only the last one gets here.
                let (gated, values, scales) = unsafe {
                    (
                        gated.part(span(formats.down.depth)),
                        values.part(span(formats.down.depth)),
                        scales.part(span(formats.down.row_scales())),
                    )
                };
                self.quantise_block(gated, values, scales);
            }
        });

        let (hidden, output) = (Rows { values: hidden, scales: hidden_scales }, Disjoint::new(output));
        crew.run(threads, formats.down.panels.div_ceil(down_panels), &|thread, task| {
            let (panels, local) = (piece(task, down_panels, formats.down.panels), &mut *lock(&locals[thread].0));
            self.down(local, routes, panels.clone(), hidden, tokens);
            let columns = piece(task, down_panels * PANEL, shape.hidden);
            let before = &mut local.row[..columns.len()];
            self.kernel.vectorise(
                #[inline(always)]
                || {
                    for (token, totals) in local.totals.chunks_exact_mut(panels.len()).take(tokens).enumerate() {
                        let (start, totals) = (token * shape.hidden + columns.start, totals.as_flattened_mut());
                        // SAFETY: no other task has these columns.
                        let output =
                            unsafe { output.part(start * float.size()..(start + columns.len()) * float.size()) };
                        if batch.incremental {
                            float.read(output, before);
                            for (total, before) in totals.iter_mut().zip(&*before) {
                                *total += before;
                            }
                        }
                        float.write(&totals[..columns.len()], output);
                    }
                },
            );
        });
    }

    fn product<'a>(&'a self, matrix: Matrix<'a>, tiles: Tiles, rows: Rows<'a>) -> Product<'a> {
        let Self { kernel, config, .. } = *self;
        Product { kernel, config, matrix, tiles, activations: rows.values, scales: rows.scales }
    }

    fn tiles(&self, rows: usize, format: &Format) -> Tiles {
        self.kernel.tiles(rows, format, self.config.tile_rows())
    }

    fn quantise_block(&self, gated: &mut [f32], values: &mut [i8], scales: &mut [RowScale]) {
        let (format, len) = (&self.extent.formats.down, self.extent.shape.intermediate);
        let tiles = self.tiles(gated.len() / format.depth, format);
        let rows = gated.chunks_exact_mut(format.depth).zip(scales.chunks_exact_mut(format.row_scales()));
        for (row, (gated, scales)) in rows.enumerate() {
            let (first, stride) = tiles.lines(row);
            let target = Target { values: &mut values[first * DEPTH_STEP..], stride, scales };
            quantise(self.kernel, format, gated, len, target);
        }
    }

    /// `panels` are the task's, and `mine` those of its memory node.
    ///
    /// # Safety
    /// Nothing else may use the part of `gated` that belongs to these panels of block `index`.
    unsafe fn gate_up(
        &self,
        local: &mut Local,
        routes: &Routes,
        index: usize,
        [panels, mine]: [Range<usize>; 2],
        inputs: Rows<'_>,
        gated: &Disjoint<'_, f32>,
    ) {
        let (formats, block) = (&self.extent.formats, &routes.blocks[index]);
        let (matrix, pairs) = (formats.gate_up(self.packed, block.home), &routes.pairs[block.pairs.clone()]);
        let tiles = self.tiles(pairs.len(), matrix.format);
        let k_block = k_block(self.config, matrix.format, &tiles);

        if local.gathered_block != (routes.serial, index) {
            local.gathered_block = (routes.serial, index);
            let (lines, per_row) = (local.gathered.as_chunks_mut::<DEPTH_STEP>().0, matrix.format.row_scales());
            for (pair, scales) in pairs.iter().zip(local.gathered_scales.chunks_exact_mut(per_row)) {
                scales.copy_from_slice(&inputs.scales[pair.token as usize * per_row..][..per_row]);
            }
            self.kernel.vectorise(
                #[inline(always)]
                || {
                    for (row, pair) in pairs.iter().enumerate() {
                        let (first, stride) = tiles.lines(row);
                        let source = &inputs.values[pair.token as usize * tiles.depth..][..tiles.depth];
                        // Rows are too short for the hardware to see the next one coming.
                        let next = &inputs.values[pairs.get(row + 2).unwrap_or(pair).token as usize * tiles.depth..];
                        for (at, line) in source.as_chunks().0.iter().enumerate() {
                            fetch::<true>(next.as_ptr().wrapping_add(at * DEPTH_STEP).cast());
                            lines[first + at * stride] = *line;
                        }
                    }
                },
            );
        }

        let product = self.product(matrix, tiles, Rows { values: &local.gathered, scales: &local.gathered_scales });
        let (activation, first_row) = (self.activation, block.pairs.start);
        let (width, per_panel) = (formats.down.depth, formats.panel_results());
        for held in pieces(panels, self.config.held_panels()) {
            // A thread's tasks are consecutive, so its next one most likely starts where this one ends.
            let afterwards = match routes.blocks.get(index + 1) {
                Some(next) if held.end == mine.end => {
                    formats.gate_up(self.packed, next.home).footprint(mine.start, 0, k_block)
                }
                _ => matrix.footprint(held.end, 0, k_block),
            };
            let results = Activated { activation, gated, start: first_row * width, width, per_panel };
            product.multiply(held, &mut local.workings, afterwards, results);
        }
    }

    /// Leaves the weighted sums of `panels` in `local.totals`.
    fn down(&self, local: &mut Local, routes: &Routes, panels: Range<usize>, hidden: Rows<'_>, tokens: usize) {
        let (formats, format) = (&self.extent.formats, &self.extent.formats.down);
        let totals = &mut local.totals[..tokens * panels.len()];
        totals.fill([0.0; PANEL]);
        for (index, block) in routes.blocks.iter().enumerate() {
            let (matrix, pairs) = (formats.down(self.packed, block.home), &routes.pairs[block.pairs.clone()]);
            let rows = Rows {
                values: &hidden.values[block.pairs.start * format.depth..],
                scales: &hidden.scales[block.pairs.start * format.row_scales()..],
            };
            let product = self.product(matrix, self.tiles(pairs.len(), format), rows);
            let k_block = k_block(self.config, format, &product.tiles);
            for held in pieces(panels.clone(), self.config.held_panels()) {
                let (next, next_panel) = match routes.blocks.get(index + 1) {
                    _ if held.end < panels.end => (block, held.end),
                    Some(next) => (next, panels.start),
                    None => (&routes.blocks[0], panels.end),
                };
                let afterwards = formats.down(self.packed, next.home).footprint(next_panel, 0, k_block);
                let results = Weighted { pairs, totals, first: panels.start, width: panels.len() };
                product.multiply(held, &mut local.workings, afterwards, results);
            }
        }
    }
}

/// Applies the activation to a block's rows. Only `gate_up` makes one, for the panels that are its own.
struct Activated<'a> {
    activation: Activation,
    gated: &'a Disjoint<'a, f32>,
    start: usize,
    width: usize,
    per_panel: usize,
}

impl Activated<'_> {
    #[inline(always)]
    fn place(&self, panel: usize, row: usize) -> Range<usize> {
        let start = self.start + row * self.width + panel * self.per_panel;
        start..start + self.per_panel
    }
}

impl Results for Activated<'_> {
    #[inline(always)]
    fn fetch(&self, panel: usize, row: usize) {
        // SAFETY: this is one of the task's panels, in one of its block's rows.
        fetch::<false>(unsafe { self.gated.part(self.place(panel, row)) }.as_ptr().cast());
    }

    #[inline(always)]
    fn take(&mut self, panel: usize, row: usize, values: [f32; PANEL]) {
        // SAFETY: as above.
        self.activation.apply(&values, unsafe { self.gated.part(self.place(panel, row)) });
    }
}

/// Adds a block's rows to their tokens' totals, which have `width` panels from `first`.
struct Weighted<'a> {
    pairs: &'a [Pair],
    totals: &'a mut [[f32; PANEL]],
    first: usize,
    width: usize,
}

impl Weighted<'_> {
    #[inline(always)]
    fn place(&self, panel: usize, row: usize) -> usize {
        self.pairs[row].token as usize * self.width + panel - self.first
    }
}

impl Results for Weighted<'_> {
    #[inline(always)]
    fn fetch(&self, panel: usize, row: usize) {
        let start = self.totals.as_ptr().wrapping_add(self.place(panel, row)).cast::<u8>();
        fetch::<false>(start);
        fetch::<false>(start.wrapping_add(LINE));
    }

    #[inline(always)]
    fn take(&mut self, panel: usize, row: usize, values: [f32; PANEL]) {
        let (weight, place) = (self.pairs[row].weight, self.place(panel, row));
        let mut totals = self.totals[place];
        for column in 0..PANEL {
            totals[column] += values[column] * weight;
        }
        self.totals[place] = totals;
    }
}
