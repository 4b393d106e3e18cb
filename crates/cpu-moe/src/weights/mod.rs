//! The packed form of weights, which every path and tiling reads, and which a saved layer holds.
//!
//! A matrix is a run of *panels* of 32 output columns (rows of the source). A gate-and-up panel has 16 columns of gate
//! and then the same 16 of up. The depth is padded to a multiple of 64, and with 8 bits has the spare line of
//! `fold`. A panel is one stretch of memory, in the order in which it is used:
//!
//! ```text
//! scales   [32] f32                    one for each column
//! centres  [32] f32                    8 bits only: what level 0 stands for
//! totals   [32] f32                    8 bits only: the sum of the column, for the activations' centre
//! biases   [32] f32                    if the layer has them
//! groups   by the form                 4 bits only: see `coded` and `kept`; padded to a cache line
//! 8 bits   [depth / 4][32][4] u8       the weight's level, plus 128
//! 4 bits   [depth / 4][16][4] u8       levels of column c in the low nibble, and of c + 16 in the high one
//! ```
//!
//! Four weights of a column lie together because `vpdpbusd` and AMX sum four products into a lane. Weights are the
//! unsigned operand, so the correction for the 128 is one number for each token.

mod coded;
mod kept;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use self::coded::{BEND, Code, TABLE};
pub(crate) use self::kept::{Kept, KeptGroup, Steps};
use crate::{Quant, Shape};

/// Columns in a panel.
pub(crate) const PANEL: usize = 32;
pub(crate) const HALF_PANEL: usize = PANEL / 2;
/// Depths are multiples of this: one cache line of a token, and one row of an AMX tile.
pub(crate) const DEPTH_STEP: usize = 64;
/// The depth of the smallest group of weights.
pub(crate) const GROUP: usize = 32;
/// What is added to an int8 weight to make it unsigned.
pub(crate) const BIAS: i32 = 128;
pub(crate) const LINE: usize = 64;
const FLOATS_BYTES: usize = PANEL * size_of::<f32>();

/// How the weights of one matrix are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Form {
    /// Rotated, in eight bits.
    Int8,
    /// Rotated, in four bits, with a [`Code`] for each `1 << shift` weights.
    Coded { shift: u32 },
    /// A 4-bit checkpoint's own values.
    Kept(Kept),
}

impl From<Quant> for Form {
    fn from(quant: Quant) -> Self {
        match quant {
            Quant::Int8 => Self::Int8,
            Quant::Int4(group) => Self::Coded { shift: group.shift() },
        }
    }
}

impl Form {
    /// The depths that follow a row's own.
    #[inline(always)]
    pub(crate) fn spare(self) -> usize {
        if self == Self::Int8 { DEPTH_STEP } else { 0 }
    }
}

/// Where things lie in one packed matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    pub(crate) panels: usize,
    /// Padded.
    pub(crate) depth: usize,
    pub(crate) form: Form,
    pub(crate) biases_start: usize,
    pub(crate) groups_start: usize,
    pub(crate) header_bytes: usize,
}

impl Format {
    fn new(panels: usize, depth: usize, form: Form, biases: bool) -> Self {
        let depth = depth.next_multiple_of(DEPTH_STEP) + form.spare();
        let group_bytes = match form {
            Form::Int8 => 0,
            Form::Coded { shift } => depth.div_ceil(1 << shift) * PANEL,
            Form::Kept(kept) => kept.bytes(depth),
        };
        let biases_start = FLOATS_BYTES * if form == Form::Int8 { 3 } else { 1 };
        let groups_start = biases_start + FLOATS_BYTES * usize::from(biases);
        Self {
            panels,
            depth,
            form,
            biases_start,
            groups_start,
            header_bytes: groups_start + group_bytes.next_multiple_of(LINE),
        }
    }

    /// Where the weights at depth `k` start in a panel.
    #[inline(always)]
    pub(crate) fn offset(&self, k: usize) -> usize {
        self.header_bytes + k * if self.form == Form::Int8 { PANEL } else { HALF_PANEL }
    }

    #[inline(always)]
    pub(crate) fn panel_bytes(&self) -> usize {
        self.offset(self.depth)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.panels * self.panel_bytes()
    }

    #[inline(always)]
    pub(crate) fn is_kept(&self) -> bool {
        matches!(self.form, Form::Kept(_))
    }

    /// How many scales a row of activations has. Kept weights cannot be rotated, so theirs get one for each group.
    #[inline(always)]
    pub(crate) fn row_scales(&self) -> usize {
        if self.is_kept() { self.depth / GROUP } else { 1 }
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
        bytemuck::from_bytes(&self.panel(panel)[..FLOATS_BYTES])
    }

    /// The centres and the totals. Zeros if the form has none.
    #[inline(always)]
    pub(crate) fn centres(&self, panel: usize) -> &'a [[f32; PANEL]; 2] {
        bytemuck::try_from_bytes(&self.panel(panel)[FLOATS_BYTES..self.format.biases_start])
            .unwrap_or(&[[0.0; PANEL]; 2])
    }

    /// Zeros if the layer has none.
    #[inline(always)]
    pub(crate) fn biases(&self, panel: usize) -> &'a [f32; PANEL] {
        bytemuck::try_from_bytes(&self.panel(panel)[self.format.biases_start..self.format.groups_start])
            .unwrap_or(&[0.0; PANEL])
    }

    #[inline(always)]
    pub(crate) fn groups(&self, panel: usize) -> &'a [u8] {
        &self.panel(panel)[self.format.groups_start..self.format.header_bytes]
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
    pub(crate) gated: bool,
    pub(crate) biases: bool,
}

impl Formats {
    pub(crate) fn new(shape: Shape, [gate_up, down]: [Form; 2], gated: bool, biases: bool) -> Self {
        let panels = shape.intermediate.div_ceil(if gated { HALF_PANEL } else { PANEL });
        Self {
            gate_up: Format::new(panels, shape.hidden, gate_up, biases),
            down: Format::new(shape.hidden.div_ceil(PANEL), shape.intermediate, down, biases),
            gated,
            biases,
        }
    }

    /// The activations that one gate-and-up panel gives.
    #[inline(always)]
    pub(crate) fn panel_results(&self) -> usize {
        if self.gated { HALF_PANEL } else { PANEL }
    }

    pub(crate) fn expert_bytes(&self) -> usize {
        self.gate_up.bytes() + self.down.bytes()
    }

    /// `home` is an expert's place among those in `packed`.
    #[inline(always)]
    pub(crate) fn gate_up<'a>(&'a self, packed: &'a [u8], home: usize) -> Matrix<'a> {
        Matrix { format: &self.gate_up, bytes: &packed[home * self.expert_bytes()..][..self.gate_up.bytes()] }
    }

    #[inline(always)]
    pub(crate) fn down<'a>(&'a self, packed: &'a [u8], home: usize) -> Matrix<'a> {
        let start = home * self.expert_bytes() + self.gate_up.bytes();
        Matrix { format: &self.down, bytes: &packed[start..][..self.down.bytes()] }
    }
}
