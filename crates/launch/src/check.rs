//! What a kernel's output must be.
//!
//! Most families compute gathered rows times transposed weights, so one reference (`kernels/harness/reference.cu`)
//! serves them. Any other brings a plain kernel of its own.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::activation::Activation;
use crate::build::Build;
use crate::matrix::{Matrix, elements};
use crate::value::Value;
use crate::{Dtype, Source, Tensor};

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
    /// What stands in place of SiLU, or follows a product with no gate.
    #[doc(hidden)]
    pub activation: Option<Activation>,
    /// For an output in FP8: its column-major scales, one for each row and 128 columns.
    #[doc(hidden)]
    pub output_scales: Option<Tensor>,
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
        let (gated, activation, output_scales, row_factors, places, formula) = Default::default();
        Self {
            name,
            output,
            rows,
            width,
            input,
            weights,
            gated,
            activation,
            output_scales,
            row_factors,
            places,
            pieces,
            formula,
        }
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
        let lists = [&self.output_scales, &self.row_factors, &self.places].into_iter().flatten();
        matrices.chain([&self.output]).chain(lists).chain(operands)
    }

    #[doc(hidden)]
    pub fn reference_bytes(&self) -> u64 {
        4 * u64::from(self.rows) * u64::from(self.width)
    }
}
