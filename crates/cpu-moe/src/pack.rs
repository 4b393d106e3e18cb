//! Turns the rows of one expert into packed panels, on all the threads.

#![allow(unsafe_code)]

use std::sync::OnceLock;

use crate::Shape;
use crate::crew::Crew;
use crate::element::Values;
use crate::fold::fold_weights;
use crate::kernel::Kernel;
use crate::math::Scale;
use crate::memory::{Disjoint, share};
use crate::rotate::rotate;
use crate::weights::{BIAS, Code, Form, Format, Formats, GROUP, HALF_PANEL, KeptGroup, PANEL, TABLE};

const NAMES: [&str; 3] = ["gate", "up", "down"];

/// A matrix that can be read a row at a time. The buffers are exactly as long as a row.
pub(crate) trait Source: Sync {
    fn values(&self, row: usize, values: &mut [f32]);

    /// A row's levels, and the scales of each 32. Only a matrix that was found to be [`Form::Kept`] is asked.
    fn levels(&self, _row: usize, _levels: &mut [u8], _groups: &mut [KeptGroup]) {
        unreachable!("this matrix has no levels to keep")
    }
}

/// Floats, row by row.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a>(pub(crate) Values<'a>);

impl Source for Dense<'_> {
    fn values(&self, row: usize, values: &mut [f32]) {
        self.0.read(row * values.len(), values);
    }
}

/// One expert on its way into a layer.
pub(crate) struct Packer<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) shape: Shape,
    pub(crate) formats: &'a Formats,
    /// Gate, up and down. The gate is not read if the layer has none.
    pub(crate) matrices: [&'a dyn Source; 3],
    pub(crate) biases: Option<[&'a [f32]; 3]>,
}

/// Room for one row in each of its states.
struct Row {
    values: Vec<f32>,
    int8: Vec<i8>,
    levels: Vec<u8>,
    groups: Vec<KeptGroup>,
}

impl Packer<'_> {
    /// Writes the expert to each of `homes` in `packed`. Fails with the name of a matrix that is not finite.
    ///
    /// Each thread writes the panels that it is likely to multiply, so the system puts them on its memory node.
    pub(crate) fn pack(&self, crew: &mut Crew, packed: &mut [u8], homes: &[usize]) -> Result<(), &'static str> {
        let Formats { gate_up, down, .. } = self.formats;
        let (packed, fault) = (Disjoint::new(packed), OnceLock::new());
        crew.run_shares(&|part, parts| {
            for (format, is_down, start) in [(gate_up, false, 0), (down, true, gate_up.bytes())] {
                let (depth, size) = (format.depth, format.panel_bytes());
                let groups = vec![KeptGroup::default(); depth / GROUP];
                let mut row = Row { values: vec![0.0; depth], int8: vec![0; depth], levels: vec![0; depth], groups };
                for panel in share(part, parts, format.panels) {
                    let mut places = homes.iter().map(|home| {
                        let start = home * self.formats.expert_bytes() + start + panel * size;
                        // SAFETY: the homes differ, and this panel of each belongs to this share.
                        unsafe { packed.part(start..start + size) }
                    });
                    let Some(first) = places.next() else { return };
                    if let Err(matrix) = self.panel(format, is_down, panel, &mut row, first) {
                        fault.get_or_init(|| NAMES[matrix]);
                    }
                    places.for_each(|copy| copy.copy_from_slice(first));
                }
            }
        });
        fault.into_inner().map_or(Ok(()), Err)
    }

    fn panel(&self, format: &Format, is_down: bool, panel: usize, row: &mut Row, out: &mut [u8]) -> Result<(), usize> {
        let Shape { hidden, intermediate, .. } = self.shape;
        let (rows, len) = if is_down { (hidden, intermediate) } else { (intermediate, hidden) };
        out.fill(0);
        let (header, weights) = out.split_at_mut(format.header_bytes);
        let (floats, groups) = header.split_at_mut(format.groups_start);
        let (scales, biases) = floats.split_at_mut(format.biases_start);
        let (scales, biases): (&mut [[f32; PANEL]], &mut [f32]) =
            (bytemuck::cast_slice_mut(scales), bytemuck::cast_slice_mut(biases));

        for column in 0..PANEL {
            let (matrix, index) = match is_down {
                false if self.formats.gated => (column / HALF_PANEL, panel * HALF_PANEL + column % HALF_PANEL),
                _ => (1 + usize::from(is_down), panel * PANEL + column),
            };
            if index >= rows {
                continue;
            }
            let floats = match format.form {
                Form::Kept(kept) => {
                    let scales = &mut row.groups[..len.div_ceil(GROUP)];
                    self.matrices[matrix].levels(index, &mut row.levels[..len], scales);
                    put_levels(&row.levels, column, weights);
                    [kept.store(column, scales, groups), 0.0, 0.0]
                }
                form => {
                    self.matrices[matrix].values(index, &mut row.values[..len]);
                    row.values[len..].fill(0.0);
                    self.kernel.vectorise(
                        #[inline(always)]
                        || quantise(form, row, column, groups, weights),
                    )
                }
            };
            let bias = self.biases.map_or(0.0, |biases| biases[matrix][index]);
            if let Some(place) = biases.get_mut(column) {
                *place = bias;
            }
            scales.iter_mut().zip(floats).for_each(|(place, value)| place[column] = value);
            if !(floats.iter().all(|value| value.is_finite()) && bias.is_finite()) {
                return Err(matrix);
            }
        }
        Ok(())
    }
}

/// Copies packed experts, with each panel written by the thread that would have packed it.
pub(crate) fn place_copy(crew: &mut Crew, formats: &Formats, from: &[u8], to: &mut [u8]) {
    let to = Disjoint::new(to);
    crew.run_shares(&|part, parts| {
        for expert in (0..from.len()).step_by(formats.expert_bytes()) {
            for (format, start) in [(formats.gate_up, expert), (formats.down, expert + formats.gate_up.bytes())] {
                let panels = share(part, parts, format.panels);
                let bytes = start + panels.start * format.panel_bytes()..start + panels.end * format.panel_bytes();
                // SAFETY: these panels belong to this share.
                unsafe { to.part(bytes.clone()) }.copy_from_slice(&from[bytes]);
            }
        }
    });
}

/// Rotates `row.values`, writes them as a column of a panel, and gives their scale, centre and total.
#[inline(always)]
fn quantise(form: Form, row: &mut Row, column: usize, codes: &mut [u8], weights: &mut [u8]) -> [f32; 3] {
    let own = row.values.len() - form.spare();
    rotate(&mut row.values[..own]);
    let scale = if form == Form::Int8 {
        fold_weights(&mut row.values);
        Scale::symmetric(&row.values).searched(&row.values)
    } else {
        Scale::symmetric(&row.values)
    };
    let (scale, mut sum, mut square) = (scale.fitted(&row.values), 0_i32, 0_i32);
    for (int8, &value) in row.int8.iter_mut().zip(&row.values) {
        *int8 = scale.quantise(value);
        sum = sum.wrapping_add((*int8).into());
        square = square.wrapping_add(i32::from(*int8).pow(2));
    }
    let Form::Coded { shift } = form else {
        let quads = weights.as_chunks_mut::<4>().0.as_chunks_mut::<PANEL>().0;
        for (quad, &four) in quads.iter_mut().zip(row.int8.as_chunks::<4>().0) {
            quad[column] = (bytemuck::cast::<_, u32>(four) ^ (BIAS as u32 * 0x0101_0101)).to_ne_bytes();
        }
        return [scale.step, scale.centre, scale.step * sum as f32 + scale.centre * row.int8.len() as f32];
    };
    let (table, mut product) = (&*TABLE, 0);
    let groups = row.int8.chunks(1 << shift).zip(row.levels.chunks_mut(1 << shift));
    for ((group, levels), codes) in groups.zip(codes.chunks_exact_mut(PANEL)) {
        let (code, part) = table.compress(group, levels);
        codes[Code::position(column)] = code.0;
        product += part;
    }
    put_levels(&row.levels, column, weights);
    // The nearest levels shrink a row a little. Noise averages out through a model, but that would not.
    [scale.step * if product > 0 { square as f32 / product as f32 } else { 0.0 }, 0.0, 0.0]
}

#[inline(always)]
fn put_levels(levels: &[u8], column: usize, weights: &mut [u8]) {
    let quads = weights.as_chunks_mut::<4>().0.as_chunks_mut::<HALF_PANEL>().0;
    for (quad, &four) in quads.iter_mut().zip(levels.as_chunks().0) {
        let (place, nibbles) = (&mut quad[column % HALF_PANEL], u32::from_ne_bytes(four) << (column / HALF_PANEL * 4));
        *place = (u32::from_ne_bytes(*place) | nibbles).to_ne_bytes();
    }
}
