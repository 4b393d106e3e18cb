//! One stored matrix, in whichever format, as rows.

use std::sync::{Arc, LazyLock};

use super::blocks::{Blocks, power};
use super::files::{Kind, Module, Tensor};
use super::int4::Int4;
use crate::element::Float;
use crate::pack::Source;
use crate::weights::{GROUP, Kept, KeptGroup};

/// The values of FP8 with four exponent bits and no infinities.
static FP8: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let (exponent, fraction) = (byte as i32 >> 3 & 15, (byte & 7) as f32);
        let size = match exponent {
            _ if byte & 0x7f == 0x7f => f32::NAN,
            0 => fraction / 512.0,
            _ => (8.0 + fraction) * 2_f32.powi(exponent - 10),
        };
        if byte < 128 { size } else { -size }
    })
});

enum Storage<'a> {
    Floats(Float, &'a [u8]),
    /// Floats, column by column.
    Columns(Float, &'a [u8]),
    /// With a scale for each block of `[rows, columns]`.
    Fp8 {
        bytes: &'a [u8],
        scales: Vec<f32>,
        block: [usize; 2],
    },
    Blocks(Blocks, &'a [u8]),
    /// Two neighbours to a byte, the first in the low nibble.
    Fp4 {
        nibbles: &'a [u8],
        exponents: &'a [u8],
    },
    Int4(Int4<'a>),
}

pub(super) struct Matrix<'a> {
    name: String,
    pub(super) rows: usize,
    pub(super) len: usize,
    storage: Storage<'a>,
    biases: Option<Tensor<'a>>,
}

/// Floats, or powers of two by their biased exponents.
fn floats(tensor: Tensor<'_>) -> Result<Vec<f32>, String> {
    if *tensor.kind == Kind::Bytes {
        return Ok(tensor.bytes.iter().map(|&exponent| power(exponent)).collect());
    }
    let float = tensor.float()?;
    let mut values = vec![0.0; tensor.bytes.len() / float.size()];
    float.read(tensor.bytes, &mut values);
    Ok(values)
}

impl<'a> Matrix<'a> {
    pub(super) fn read(module: &Module<'a>) -> Result<Self, String> {
        let weights = module.need(&[".weight", "", ".weight_packed", ".qweight", "_blocks"])?;
        let scales =
            || module.need(&[".weight_scale_inv", ".weight_scale", ".scale", "_scales", "_scale_inv", "_scale"]);
        let ([rows, len], storage) = match weights.kind {
            Kind::Float(float) => (weights.sides()?, Storage::Floats(*float, weights.bytes)),
            Kind::Blocks(blocks) if blocks.fits(weights.sides()?, weights.bytes) => {
                (weights.sides()?, Storage::Blocks(*blocks, weights.bytes))
            }
            Kind::Fp8 => {
                let (sides, tensor) = (weights.sides()?, scales()?);
                let scales = floats(tensor)?;
                let counts = tensor.sides().unwrap_or([scales.len().max(1), 1]);
                // Blocks are powers of two, and the last may be short.
                let block = [0, 1].map(|at| sides[at].div_ceil(counts[at]).next_power_of_two());
                if sides[0].div_ceil(block[0]) * sides[1].div_ceil(block[1]) != scales.len() {
                    return Err(tensor.misfit());
                }
                (sides, Storage::Fp8 { bytes: weights.bytes, scales, block })
            }
            Kind::Bytes => {
                let exponents = scales()?;
                let [rows, groups] = exponents.sides()?;
                if *exponents.kind != Kind::Bytes || weights.bytes.len() != rows * groups * GROUP / 2 {
                    return Err(exponents.misfit());
                }
                ([rows, groups * GROUP], Storage::Fp4 { nibbles: weights.bytes, exponents: exponents.bytes })
            }
            Kind::Words => Int4::read(module, weights).map(|int4| (int4.sides, Storage::Int4(int4)))?,
            _ => return Err(weights.misfit()),
        };
        Ok(Self { name: module.name.clone(), rows, len, storage, biases: module.get(&[".bias", "_bias"])? })
    }

    pub(super) fn transposed(self) -> Result<Self, String> {
        let Storage::Floats(float, bytes) = self.storage else {
            return Err(format!("{} is both quantised and stored column by column", self.name));
        };
        Ok(Self { rows: self.len, len: self.rows, storage: Storage::Columns(float, bytes), ..self })
    }

    fn row<'b>(&self, bytes: &'b [u8], row: usize) -> &'b [u8] {
        let len = bytes.len() / self.rows;
        &bytes[row * len..][..len]
    }
}

/// Which rows of a stored matrix are meant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rows {
    All,
    FirstHalf,
    SecondHalf,
    Even,
    Odd,
}

/// Gate, up or down.
pub(super) struct Part<'a> {
    matrix: Arc<Matrix<'a>>,
    rows: Rows,
}

impl<'a> Part<'a> {
    pub(super) fn new(matrix: Arc<Matrix<'a>>, rows: Rows) -> Self {
        Self { matrix, rows }
    }

    pub(super) fn sides(&self) -> [usize; 2] {
        [self.matrix.rows / if self.rows == Rows::All { 1 } else { 2 }, self.matrix.len]
    }

    pub(super) fn check(&self, expected: [usize; 2]) -> Result<(), String> {
        let Matrix { name, rows, biases, .. } = &*self.matrix;
        if self.sides() != expected {
            return Err(format!("{name} has sizes {:?}, where the others call for {expected:?}", self.sides()));
        }
        biases.map_or(
            Ok(()),
            |biases| if biases.sizes == [*rows] { biases.float().map(drop) } else { Err(biases.misfit()) },
        )
    }

    pub(super) fn has_biases(&self) -> bool {
        self.matrix.biases.is_some()
    }

    /// One for each row, once [checked](Self::check).
    pub(super) fn biases(&self) -> Vec<f32> {
        let all = self.matrix.biases.and_then(|biases| floats(biases).ok());
        (0..self.sides()[0]).map(|row| all.as_ref().map_or(0.0, |all| all[self.stored_row(row)])).collect()
    }

    pub(super) fn kept(&self) -> Option<Kept> {
        match &self.matrix.storage {
            Storage::Blocks(blocks, _) => blocks.kept(),
            Storage::Fp4 { .. } => Some(Kept::Fp4),
            Storage::Int4(int4) => int4.kept(),
            _ => None,
        }
    }

    fn stored_row(&self, row: usize) -> usize {
        match self.rows {
            Rows::All | Rows::FirstHalf => row,
            Rows::SecondHalf => self.matrix.rows / 2 + row,
            Rows::Even => 2 * row,
            Rows::Odd => 2 * row + 1,
        }
    }
}

impl Source for Part<'_> {
    fn values(&self, row: usize, values: &mut [f32]) {
        if let Some(kept) = self.kept() {
            let (mut levels, mut groups) =
                (vec![0; values.len()], vec![KeptGroup::default(); values.len().div_ceil(GROUP)]);
            self.levels(row, &mut levels, &mut groups);
            for ((group, levels), values) in groups.iter().zip(levels.chunks(GROUP)).zip(values.chunks_mut(GROUP)) {
                kept.values(group, levels, values);
            }
            return;
        }
        let (matrix, row) = (&*self.matrix, self.stored_row(row));
        match &matrix.storage {
            Storage::Floats(float, bytes) => float.read(matrix.row(bytes, row), values),
            Storage::Columns(float, bytes) => {
                for (k, value) in values.chunks_mut(1).enumerate() {
                    float.read(&bytes[(k * matrix.rows + row) * float.size()..], value);
                }
            }
            Storage::Fp8 { bytes, scales, block: [height, width] } => {
                let (table, scales) = (&*FP8, &scales[row / height * matrix.len.div_ceil(*width)..]);
                for ((values, bytes), scale) in
                    values.chunks_mut(*width).zip(matrix.row(bytes, row).chunks(*width)).zip(scales)
                {
                    values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = table[usize::from(byte)] * scale);
                }
            }
            Storage::Blocks(blocks, bytes) => blocks.values(matrix.row(bytes, row), values),
            Storage::Int4(int4) => int4.values(row, values),
            Storage::Fp4 { .. } => unreachable!("it has levels"),
        }
    }

    fn levels(&self, row: usize, levels: &mut [u8], groups: &mut [KeptGroup]) {
        let (matrix, row) = (&*self.matrix, self.stored_row(row));
        match &matrix.storage {
            Storage::Blocks(blocks, bytes) => blocks.levels(matrix.row(bytes, row), levels, groups),
            Storage::Fp4 { nibbles, exponents } => {
                for (pair, byte) in levels.as_chunks_mut().0.iter_mut().zip(matrix.row(nibbles, row)) {
                    *pair = [byte & 15, byte >> 4];
                }
                for (group, &exponent) in groups.iter_mut().zip(matrix.row(exponents, row)) {
                    *group = KeptGroup { step: 0.5 * power(exponent), ..KeptGroup::default() };
                }
            }
            Storage::Int4(int4) => int4.levels(row, levels, groups),
            _ => unreachable!("it has no levels"),
        }
    }
}
