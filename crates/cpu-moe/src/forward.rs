//! One chunk of tokens through the layer, in three stages.
//!
//! 1. Each token is quantised to int8.
//! 2. A task takes one block of an expert's tokens through some columns of gate and up, and applies SiLU. The task that
//!    finishes a block quantises it while it is still in the cache.
//! 3. A task takes some output columns through the down matrix of every block in turn, and adds up each token's
//!    weighted results. So no result of a single expert is ever stored, and the order of the additions is fixed.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;

use half::bf16;

use crate::crew::Crew;
use crate::kernel::{Kernel, Tiles, fetch};
use crate::math::{Scale, narrow, silu, widen};
use crate::memory::{Disjoint, piece, pieces};
use crate::multiply::Product;
use crate::pool::lock;
use crate::route::{Block, Routes};
use crate::scratch::{Extent, Local, RowScale, Scratch};
use crate::weights::{DEPTH_STEP, HALF_PANEL, Matrix, PANEL};
use crate::{Batch, Config};

/// Inputs in one quantising task: some microseconds of work, which is what it costs to hand a task over.
const INPUTS_PER_TASK: usize = 32 << 10;

/// Everything about a call that stays the same from chunk to chunk.
pub(crate) struct Forward<'a> {
    pub(crate) extent: &'a Extent,
    pub(crate) packed: &'a [u8],
    pub(crate) served: &'a [bool],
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
    pub(crate) fn run(&self, crew: &mut Crew, scratch: &mut Scratch, batch: &Batch<'_>, output: &mut [bf16]) {
        let Extent { shape, formats, .. } = self.extent;
        let Scratch { routes, inputs, input_scales, gated, hidden, hidden_scales, locals } = scratch;
        let (threads, tokens) = (self.config.threads as usize, output.len() / shape.hidden);
        let (gate_up_panels, down_panels) = self.config.task_panels(self.decode);
        routes.sort(batch.ids, batch.weights, shape.top_k, self.served, self.config.m_block as usize);

        let (values, scales, depth) = (Disjoint::new(inputs), Disjoint::new(input_scales), formats.gate_up.depth);
        let per_task = INPUTS_PER_TASK.div_ceil(depth);
        crew.run(threads, tokens.div_ceil(per_task), &|_, task| {
            for token in piece(task, per_task, tokens) {
                // SAFETY: a token belongs to one task.
                let (values, scale) =
                    unsafe { (values.part(token * depth..(token + 1) * depth), scales.part(token..token + 1)) };
                scale[0] = self.quantise(&batch.input[token * shape.hidden..][..shape.hidden], widen, values, 1);
            }
        });

        let inputs = Rows { values: inputs, scales: input_scales };
        let (gated, values, scales) = (Disjoint::new(gated), Disjoint::new(hidden), Disjoint::new(hidden_scales));
        let per_block = formats.gate_up.panels.div_ceil(gate_up_panels);
        crew.run(threads, routes.blocks.len() * per_block, &|thread, task| {
            let (index, panels) = (task / per_block, piece(task % per_block, gate_up_panels, formats.gate_up.panels));
            // SAFETY: no other task has these panels of this block.
            unsafe { self.gate_up(&mut lock(&locals[thread].0), routes, index, panels, inputs, &gated) };
            let Block { pairs, finished, .. } = &routes.blocks[index];
            if finished.fetch_add(1, AcqRel) + 1 == per_block {
                let span = |width: usize| pairs.start * width..pairs.end * width;
                // SAFETY: the block's other tasks have finished, and only the last one gets here.
                let (gated, values, scales) = unsafe {
                    (
                        gated.part(span(self.extent.gated_width())),
                        values.part(span(formats.down.depth)),
                        scales.part(span(1)),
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
            self.kernel.vectorise(
                #[inline(always)]
                || {
                    for (token, totals) in local.totals.chunks_exact(panels.len()).take(tokens).enumerate() {
                        let row = token * shape.hidden;
                        // SAFETY: no other task has these columns.
                        let output = unsafe { output.part(row + columns.start..row + columns.end) };
                        for (output, &total) in output.iter_mut().zip(totals.as_flattened()) {
                            *output = narrow(if batch.incremental { widen(*output) + total } else { total });
                        }
                    }
                },
            );
        });
    }

    fn product<'a>(&'a self, matrix: Matrix<'a>, tiles: Tiles, activations: &'a [i8]) -> Product<'a> {
        Product { kernel: self.kernel, config: self.config, matrix, tiles, activations }
    }

    fn tiles(&self, rows: usize, depth: usize) -> Tiles {
        self.kernel.tiles(rows, depth, self.config.tile_rows())
    }

    /// Writes `row` as int8, padded with zeros to a whole line, to every `stride`th line of `values`.
    fn quantise<T: Copy>(
        &self,
        row: &[T],
        float: impl Fn(T) -> f32 + Copy,
        values: &mut [i8],
        stride: usize,
    ) -> RowScale {
        let lines = values.as_chunks_mut::<DEPTH_STEP>().0;
        let (whole, rest) = row.as_chunks::<DEPTH_STEP>();
        self.kernel.vectorise(
            #[inline(always)]
            || {
                let scale = Scale::of(row, float);
                let mut sums = [0; DEPTH_STEP];
                for (index, source) in whole.iter().enumerate() {
                    let (source, line) = (*source, &mut lines[index * stride]);
                    for at in 0..DEPTH_STEP {
                        line[at] = scale.quantise(float(source[at]));
                        sums[at] += i32::from(line[at]);
                    }
                }
                if !rest.is_empty() {
                    let line = &mut lines[whole.len() * stride];
                    line.fill(0);
                    for (at, &source) in rest.iter().enumerate() {
                        line[at] = scale.quantise(float(source));
                        sums[at] += i32::from(line[at]);
                    }
                }
                RowScale { scale: scale.value, excess: self.kernel.bias() * sums.iter().sum::<i32>() }
            },
        )
    }

    fn quantise_block(&self, gated: &[f32], values: &mut [i8], scales: &mut [RowScale]) {
        let tiles = self.tiles(scales.len(), self.extent.formats.down.depth);
        for (row, (gated, scale)) in gated.chunks_exact(self.extent.gated_width()).zip(scales).enumerate() {
            let (first, stride) = tiles.lines(row);
            *scale = self.quantise(gated, |value| value, &mut values[first * DEPTH_STEP..], stride);
        }
    }

    /// # Safety
    /// Nothing else may use the part of `gated` that belongs to these panels of block `index`.
    unsafe fn gate_up(
        &self,
        local: &mut Local,
        routes: &Routes,
        index: usize,
        panels: Range<usize>,
        inputs: Rows<'_>,
        gated: &Disjoint<'_, f32>,
    ) {
        let (formats, k_block, width) = (&self.extent.formats, self.config.k_block as usize, self.extent.gated_width());
        let block = &routes.blocks[index];
        let (matrix, pairs) = (formats.gate_up(self.packed, block.slot), &routes.pairs[block.pairs.clone()]);
        let tiles = self.tiles(pairs.len(), formats.gate_up.depth);

        if local.gathered_block != (routes.serial, index) {
            local.gathered_block = (routes.serial, index);
            let lines = local.gathered.as_chunks_mut::<DEPTH_STEP>().0;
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

        let (product, first_row) = (self.product(matrix, tiles, &local.gathered), block.pairs.start);
        for held in pieces(panels, self.config.held_panels()) {
            // A thread's tasks are consecutive, so its next one most likely starts where this one ends.
            let afterwards = match routes.blocks.get(index + 1) {
                Some(next) if held.end == formats.gate_up.panels => {
                    formats.gate_up(self.packed, next.slot).footprint(0, 0, k_block)
                }
                _ => matrix.footprint(held.end, 0, k_block),
            };
            product.multiply(held.clone(), &mut local.sums, &mut local.expanded, afterwards);
            product.rescale(
                held,
                &local.sums,
                #[inline(always)]
                move |row| inputs.scales[pairs[row].token as usize],
                #[inline(always)]
                move |panel, row, values| {
                    let start = (first_row + row) * width + panel * HALF_PANEL;
                    // SAFETY: this is one of the caller's panels, in one of its block's rows.
                    let gated = unsafe { gated.part(start..start + HALF_PANEL) };
                    for column in 0..HALF_PANEL {
                        gated[column] = silu(values[column]) * values[HALF_PANEL + column];
                    }
                },
            );
        }
    }

    /// Leaves the weighted sums of `panels` in `local.totals`.
    fn down(&self, local: &mut Local, routes: &Routes, panels: Range<usize>, hidden: Rows<'_>, tokens: usize) {
        let (formats, k_block) = (&self.extent.formats, self.config.k_block as usize);
        let totals = &mut local.totals[..tokens * panels.len()];
        totals.fill([0.0; PANEL]);
        for (index, block) in routes.blocks.iter().enumerate() {
            let (matrix, pairs) = (formats.down(self.packed, block.slot), &routes.pairs[block.pairs.clone()]);
            let (tiles, row_scales) =
                (self.tiles(pairs.len(), formats.down.depth), &hidden.scales[block.pairs.clone()]);
            let product = self.product(matrix, tiles, &hidden.values[block.pairs.start * tiles.depth..]);
            for held in pieces(panels.clone(), self.config.held_panels()) {
                let (next, next_panel) = match routes.blocks.get(index + 1) {
                    _ if held.end < panels.end => (block, held.end),
                    Some(next) => (next, panels.start),
                    None => (&routes.blocks[0], panels.end),
                };
                let afterwards = formats.down(self.packed, next.slot).footprint(next_panel, 0, k_block);
                product.multiply(held.clone(), &mut local.sums, &mut local.expanded, afterwards);
                let (totals, first, width) = (&mut *totals, panels.start, panels.len());
                product.rescale(
                    held,
                    &local.sums,
                    #[inline(always)]
                    move |row| RowScale { scale: row_scales[row].scale * pairs[row].weight, ..row_scales[row] },
                    #[inline(always)]
                    move |panel, row, values| {
                        let totals = &mut totals[pairs[row].token as usize * width + panel - first];
                        for column in 0..PANEL {
                            totals[column] += values[column];
                        }
                    },
                );
            }
        }
    }
}
