//! The packed form of weights, which every path and tiling reads.
//!
//! A matrix is a run of *panels* of 32 output columns (rows of the source). A gate-and-up panel has 16 columns of gate
//! and then the same 16 of up. The depth is padded to a multiple of 64. A panel is one stretch of memory, in the order
//! in which it is used:
//!
//! ```text
//! scales   [32] f32                    one for each column
//! codes    [groups][16][2] u8          int4 only; columns c and c + 16 side by side; padded to a cache line
//! int8     [depth / 4][32][4] u8       the weight over the column's scale, plus 128
//! int4     [depth / 4][16][4] u8       levels of column c in the low nibble, and of c + 16 in the high one
//! ```
//!
//! Four weights of a column lie together because `vpdpbusd` and AMX sum four products into a lane. Weights are the
//! unsigned operand, so the correction for the 128 is one number for each token.
//!
//! int4 is a compressed int8. A group's [`Code`] maps its 16 levels to evenly spaced int8 values, so expanding takes a
//! byte multiply and add, a whole row still sums in integers, and a group's scale costs nothing for each token.

mod pack;
mod quantise;

use std::ops::Range;

pub(crate) use pack::pack_expert;

use crate::{Quant, Shape};

/// Columns in a panel.
pub(crate) const PANEL: usize = 32;
pub(crate) const HALF_PANEL: usize = PANEL / 2;
/// Depths are multiples of this: one cache line of a token, and one row of an AMX tile.
pub(crate) const DEPTH_STEP: usize = 64;
/// What is added to an int8 weight to make it unsigned.
pub(crate) const BIAS: i32 = 128;
pub(crate) const LINE: usize = 64;
const SCALE_BYTES: usize = PANEL * size_of::<f32>();

/// The grid of one int4 group: level `q` stands for the int8 value `q * step - origin`.
///
/// The low nibble is the step less 1. The high nibble is the zero point, from 5.75 to 9.5 levels in quarters.
#[derive(Clone, Copy)]
pub(crate) struct Code(pub(crate) u8);

impl Code {
    /// The lowest zero point, in quarters of a level.
    pub(crate) const QUARTERS: i32 = 23;

    #[inline(always)]
    pub(crate) fn step(self) -> i32 {
        i32::from(self.0 & 15) + 1
    }

    #[inline(always)]
    pub(crate) fn origin(self) -> i32 {
        (self.step() * (i32::from(self.0 >> 4) + Self::QUARTERS)) >> 2
    }

    /// Where a column's code lies among the 32 of its group.
    #[inline(always)]
    pub(crate) fn position(column: usize) -> usize {
        column % HALF_PANEL * 2 + column / HALF_PANEL
    }
}

/// Where things lie in one packed matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    pub(crate) panels: usize,
    /// Padded.
    pub(crate) depth: usize,
    /// For int4, the base-2 logarithm of a group's depth.
    pub(crate) group_shift: Option<u32>,
    header_bytes: usize,
}

impl Format {
    fn new(panels: usize, depth: usize, quant: Quant) -> Self {
        let depth = depth.next_multiple_of(DEPTH_STEP);
        let group_shift = match quant {
            Quant::Int8 => None,
            Quant::Int4(group) => Some(group.shift()),
        };
        let code_bytes = group_shift.map_or(0, |shift| depth.div_ceil(1 << shift) * PANEL);
        Self { panels, depth, group_shift, header_bytes: SCALE_BYTES + code_bytes.next_multiple_of(LINE) }
    }

    /// Where the weights at depth `k` start in a panel.
    #[inline(always)]
    pub(crate) fn offset(&self, k: usize) -> usize {
        self.header_bytes + k * if self.group_shift.is_some() { HALF_PANEL } else { PANEL }
    }

    #[inline(always)]
    pub(crate) fn panel_bytes(&self) -> usize {
        self.offset(self.depth)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.panels * self.panel_bytes()
    }
}

/// One expert's gate-and-up matrix, or its down matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(crate) format: &'a Format,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    fn panel(&self, panel: usize) -> &'a [u8] {
        &self.bytes[panel * self.format.panel_bytes()..][..self.format.panel_bytes()]
    }

    #[inline(always)]
    pub(crate) fn scales(&self, panel: usize) -> &'a [f32; PANEL] {
        bytemuck::from_bytes(&self.panel(panel)[..SCALE_BYTES])
    }

    #[inline(always)]
    pub(crate) fn codes(&self, panel: usize) -> &'a [u8] {
        &self.panel(panel)[SCALE_BYTES..self.format.header_bytes]
    }

    #[inline(always)]
    pub(crate) fn weights(&self, panel: usize, depths: Range<usize>) -> &'a [u8] {
        &self.panel(panel)[self.format.offset(depths.start)..self.format.offset(depths.end)]
    }

    /// What a pass over at most `k_block` depths from `k` reads for the first time. Empty past the last panel.
    #[inline(always)]
    pub(crate) fn footprint(&self, panel: usize, k: usize, k_block: usize) -> &'a [u8] {
        if panel >= self.format.panels {
            return &[];
        }
        let start = if k == 0 { 0 } else { self.format.offset(k) };
        &self.panel(panel)[start..self.format.offset(self.format.depth.min(k + k_block))]
    }
}

/// The formats of an expert's two matrices, which lie one after the other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Formats {
    pub(crate) gate_up: Format,
    pub(crate) down: Format,
}

impl Formats {
    pub(crate) fn new(shape: Shape, quant: Quant) -> Self {
        Self {
            gate_up: Format::new(shape.intermediate.div_ceil(HALF_PANEL), shape.hidden, quant),
            down: Format::new(shape.hidden.div_ceil(PANEL), shape.intermediate, quant),
        }
    }

    pub(crate) fn expert_bytes(&self) -> usize {
        self.gate_up.bytes() + self.down.bytes()
    }

    #[inline(always)]
    pub(crate) fn gate_up<'a>(&'a self, packed: &'a [u8], slot: usize) -> Matrix<'a> {
        Matrix { format: &self.gate_up, bytes: &packed[slot * self.expert_bytes()..][..self.gate_up.bytes()] }
    }

    #[inline(always)]
    pub(crate) fn down<'a>(&'a self, packed: &'a [u8], slot: usize) -> Matrix<'a> {
        let start = slot * self.expert_bytes() + self.gate_up.bytes();
        Matrix { format: &self.down, bytes: &packed[start..][..self.down.bytes()] }
    }
}
