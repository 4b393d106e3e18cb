//! What a kernel's output must be.
//!
//! Most families compute gathered rows times transposed weights, so one reference (`kernels/harness/reference.cu`)
//! serves them. Any other brings a plain kernel of its own.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::build::Build;
use crate::value::Value;
use crate::{Dtype, Source, Tensor};

/// A random row-major matrix, or a stack of them, with what it takes to dequantise it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Matrix<T = Tensor> {
    #[doc(hidden)]
    pub values: T,
    #[doc(hidden)]
    pub rows: u32,
    #[doc(hidden)]
    pub columns: u32,
    #[doc(hidden)]
    pub scales: Option<T>,
    #[doc(hidden)]
    pub scale_block: (u32, u32),
    #[doc(hidden)]
    pub scales_by_column: bool,
    #[doc(hidden)]
    pub nibbles: bool,
    #[doc(hidden)]
    pub zero: f32,
    #[doc(hidden)]
    pub zeros: Option<T>,
    #[doc(hidden)]
    pub bias: Option<T>,
}

impl Matrix {
    /// A scale block's size along an axis that one scale spans.
    pub const WHOLE: u32 = u32::MAX;

    /// `[count, rows, columns]` random values of a 16- or 32-bit type.
    pub fn plain(name: &str, dtype: Dtype, [count, rows, columns]: [u32; 3], deviation: f32) -> Self {
        let values = Tensor::normal(name, dtype, elements([count, rows, columns]), deviation);
        let scale_block = (Self::WHOLE, Self::WHOLE);
        Self {
            values,
            rows,
            columns,
            scales: None,
            scale_block,
            scales_by_column: false,
            nibbles: false,
            zero: 0.0,
            zeros: None,
            bias: None,
        }
    }

    /// FP8 or int8 values with an fp32 scale for each `block` of rows and columns. `deviation` is that of the products
    /// of the two.
    pub fn scaled(name: &str, dtype: Dtype, shape: [u32; 3], block: [u32; 2], deviation: f32) -> Self {
        let raw_deviation = if dtype == Dtype::I8 { 40.0 } else { 1.0 };
        Self::plain(name, dtype, shape, raw_deviation).with_scales(
            Dtype::F32,
            shape[0],
            block,
            deviation / raw_deviation,
        )
    }

    /// Unsigned values of 4 or 8 bits as GPTQ and AWQ store them: a scale of type `scales` for each `group` of
    /// columns, and with it a zero point, or else the midpoint.
    pub fn grouped(
        name: &str,
        bits: u32,
        shape: [u32; 3],
        group: u32,
        scales: Dtype,
        zero_points: bool,
        deviation: f32,
    ) -> Self {
        let bytes =
            |name: String, count: u64| Tensor::uniform(name, Dtype::U8, count * u64::from(bits) / 8, 0.0, 256.0);
        let zero = (1 << (bits - 1)) as f32;
        let values = bytes(name.to_owned(), elements(shape));
        let matrix = Self { values, nibbles: bits == 4, zero, ..Self::plain(name, scales, shape, 0.0) };
        let matrix = matrix.with_scales(scales, shape[0], [1, group], 2.0 * deviation / zero);
        let zeros = matrix.scales.as_ref().map(|scales| bytes(format!("{name} zeros"), scales.elements()));
        Self { zeros: zeros.filter(|_| zero_points), ..matrix }
    }

    /// Scales differ by up to three times, so that taking a neighbour's shows.
    fn with_scales(self, dtype: Dtype, count: u32, [rows, columns]: [u32; 2], size: f32) -> Self {
        let len = elements([count, self.rows.div_ceil(rows), self.columns.div_ceil(columns)]);
        let scales = Tensor::uniform(format!("{} scales", self.values.spec.name), dtype, len, 0.5 * size, 1.5 * size);
        Self { scales: Some(scales), scale_block: (rows, columns), ..self }
    }

    /// Stores the scales of activations column-major, so that those of neighbouring rows are neighbours.
    pub fn scales_by_column(self) -> Self {
        Self { scales_by_column: true, ..self }
    }

    /// Adds a bias: one random value for each row of these weights.
    pub fn biased(self, dtype: Dtype) -> Self {
        let bias = Tensor::normal(format!("{} bias", self.values.spec.name), dtype, self.rows.into(), 1.0);
        Self { bias: Some(bias), ..self }
    }

    /// Marks weights; see [`Tensor::cold`].
    pub fn cold(self) -> Self {
        let (scales, zeros) = (self.scales.map(Tensor::cold), self.zeros.map(Tensor::cold));
        Self { values: self.values.cold(), scales, zeros, ..self }
    }

    /// Activations of `rows` rows, in which row `r` and its scales are this matrix's row `order[r]`.
    pub fn reordered(&self, name: &str, order: &Tensor, rows: u32) -> Self {
        let values = self.values.reordered(name, order.clone(), rows, self.columns);
        let scales = self.scales.as_ref().map(|scales| match self.scale_block.0 {
            Self::WHOLE => scales.clone(),
            _ => scales.reordered(format!("{name} scales"), order.clone(), rows, self.scale_shape()[1]),
        });
        Self { values, scales, rows, ..self.clone() }
    }

    /// The stored values.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The scales, row-major like the values.
    pub fn scales(&self) -> Option<&Tensor> {
        self.scales.as_ref()
    }

    /// The rows and columns of one matrix's scales; zeros if it has none.
    pub fn scale_shape(&self) -> [u32; 2] {
        let shape = [self.rows.div_ceil(self.scale_block.0), self.columns.div_ceil(self.scale_block.1)];
        if self.scales.is_some() { shape } else { [0, 0] }
    }

    /// The zero points, one for each scale. With 4 bits, two rows share a byte.
    pub fn zeros(&self) -> Option<&Tensor> {
        self.zeros.as_ref()
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [Some(&self.values), self.scales.as_ref(), self.zeros.as_ref(), self.bias.as_ref()].into_iter().flatten()
    }

    #[doc(hidden)]
    pub fn by_name(&self) -> Matrix<String> {
        let name = |tensor: &Tensor| tensor.spec.name.clone();
        Matrix {
            values: name(&self.values),
            rows: self.rows,
            columns: self.columns,
            scales: self.scales.as_ref().map(name),
            scale_block: self.scale_block,
            scales_by_column: self.scales_by_column,
            nibbles: self.nibbles,
            zero: self.zero,
            zeros: self.zeros.as_ref().map(name),
            bias: self.bias.as_ref().map(name),
        }
    }
}

fn elements(shape: [u32; 3]) -> u64 {
    shape.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

/// Rows of the input that meet the same weights: one plain product.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Piece {
    /// Pairs of input row and output row.
    pub rows: Vec<(u32, u32)>,
    /// The output columns.
    pub n: u32,
    /// The length of the sum; 0 expects zeros.
    pub k: u32,
    /// Which of the check's weights.
    pub weights: usize,
    /// Which matrix in that stack.
    pub group: u32,
    /// The first column of the input.
    pub input_column: u32,
    /// The first row of the weights, and the first column of the output.
    pub column: u32,
    /// Multiplies the product.
    pub factor: f32,
}

impl Piece {
    /// The first `k` columns of these rows times the first `n` rows of the first weights.
    pub fn new(rows: impl IntoIterator<Item = (u32, u32)>, n: u32, k: u32) -> Self {
        let rows = rows.into_iter().collect();
        Self { rows, n, k, weights: 0, group: 0, input_column: 0, column: 0, factor: 1.0 }
    }
}

/// The expected contents of one output.
///
/// Elements that no piece covers may hold anything, unless the output is a random tensor that the kernel adds to:
/// then they must stay as they were.
#[derive(Clone)]
#[non_exhaustive]
pub struct Check {
    /// Names the expected values within a task. They are computed once for each name.
    pub name: String,
    /// What the kernel writes.
    pub output: Tensor,
    /// Rows of expected values.
    pub rows: u32,
    /// Columns of the output.
    pub width: u32,
    /// The activations.
    pub input: Matrix,
    /// The weights.
    pub weights: Vec<Matrix>,
    /// Whether the weights are `width` gate rows and then as many up rows, and the output is `silu(gate) * up`.
    pub gated: bool,
    /// One fp32 factor for each expected row.
    pub row_factors: Option<Tensor>,
    /// Where each expected row stands in the output, if not at its own index; negative if it need not be written.
    pub places: Option<Tensor>,
    #[doc(hidden)]
    pub pieces: Arc<dyn Fn() -> Vec<Piece> + Send + Sync>,
    /// What fills `input` with the expected values, if they are no product.
    #[doc(hidden)]
    pub formula: Option<Formula>,
}

/// A launch of a plain CUDA kernel that shares no code with the one under test.
#[derive(Clone)]
pub struct Formula {
    pub source: Source,
    pub build: Build,
    pub grid: [u32; 3],
    pub values: Vec<Value<Tensor>>,
}

impl Check {
    /// Expects `output`, of `[rows, width]`, to hold these pieces of `input` times `weights` transposed.
    pub fn new(
        name: String,
        output: &Tensor,
        [rows, width]: [u32; 2],
        input: Matrix,
        weights: Vec<Matrix>,
        pieces: impl Fn() -> Vec<Piece> + Send + Sync + 'static,
    ) -> Self {
        let (output, pieces) = (output.clone(), Arc::new(pieces));
        let (gated, row_factors, places, formula) = Default::default();
        Self { name, output, rows, width, input, weights, gated, row_factors, places, pieces, formula }
    }

    /// Expects `output`, of `[rows, width]`, to hold what `formula` writes to as many floats, whose address it gets
    /// after its own values. It sees every random tensor as it was made, and leaves alone what may hold anything.
    #[doc(hidden)]
    pub fn by_formula(name: String, output: &Tensor, [rows, width]: [u32; 2], mut formula: Formula) -> Self {
        let values = Tensor::output(format!("{name} by formula"), Dtype::F32, elements([1, rows, width]));
        formula.values.push(Value::Pointer(values.clone()));
        let input = Matrix { values, ..Matrix::plain(&name, Dtype::F32, [1, rows, width], 0.0) };
        Self { formula: Some(formula), ..Self::new(name, output, [rows, width], input, Vec::new(), Vec::new) }
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let matrices = self.weights.iter().chain([&self.input]).flat_map(Matrix::tensors);
        let operands = self.formula.iter().flat_map(|formula| &formula.values).filter_map(Value::data);
        matrices.chain([&self.output]).chain(&self.row_factors).chain(&self.places).chain(operands)
    }

    #[doc(hidden)]
    pub fn reference_bytes(&self) -> u64 {
        4 * u64::from(self.rows) * u64::from(self.width)
    }
}
