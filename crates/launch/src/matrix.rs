//! The operands of a product, in every format that the reference decodes.

use serde::{Deserialize, Serialize};
use tiletune_space::Packing;

use crate::{Dtype, Tensor};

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
    /// Whether each matrix of the stack has a bias of its own.
    #[doc(hidden)]
    pub biases_apart: bool,
    /// Whether the nibbles are E2M1, and scales of bytes then powers of two.
    #[doc(hidden)]
    pub floats: bool,
    /// The rows whose 4-bit zero points are neighbours.
    #[doc(hidden)]
    pub zero_rows: u32,
    /// Further fp32 scales, one for each `factor_rows` rows.
    #[doc(hidden)]
    pub factors: Option<T>,
    #[doc(hidden)]
    pub factor_rows: u32,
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
            biases_apart: false,
            floats: false,
            zero_rows: 2,
            factors: None,
            factor_rows: rows,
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

    /// 4-bit weights row by row, as a checkpoint has them. NVFP4 has a factor for each `factor_rows` rows.
    #[doc(hidden)]
    pub fn packed(
        name: &str,
        packing: Packing,
        shape: [u32; 3],
        dtype: Dtype,
        factor_rows: u32,
        deviation: f32,
    ) -> Self {
        let (group, zero_points) = (packing.stored_group(), packing.has_zero_points());
        let matrix = Self { zero_rows: 8, ..Self::grouped(name, 4, shape, group, dtype, zero_points, deviation) };
        let scales = |dtype, low, high| {
            Some(Tensor::uniform(format!("{name} scales"), dtype, elements(shape) / u64::from(group), low, high))
        };
        // The root mean square of E2M1's values is about 3.
        let (size, floats) = (deviation / 3.0, Self { floats: true, zero: 0.0, ..matrix.clone() });
        match packing {
            Packing::Int4 { .. } => matrix,
            Packing::Mxfp4 => Self { scales: scales(Dtype::U8, 126.0 + size.log2(), 129.0 + size.log2()), ..floats },
            Packing::Nvfp4 => {
                let (count, size) = (elements([shape[0], shape[1] / factor_rows, 1]), size / 256.0);
                let factors = Tensor::uniform(format!("{name} factors"), Dtype::F32, count, 0.5 * size, 1.5 * size);
                Self { scales: scales(Dtype::Fp8, 64.0, 448.0), factors: Some(factors), factor_rows, ..floats }
            }
        }
    }

    /// Adds a bias to each of the `count` matrices.
    #[doc(hidden)]
    pub fn each_biased(self, dtype: Dtype, count: u32) -> Self {
        let name = format!("{} bias", self.values.spec.name);
        let bias = Tensor::normal(name, dtype, elements([count, self.rows, 1]), 0.5);
        Self { bias: Some(bias), biases_apart: true, ..self }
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

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.scales, &self.zeros, &self.bias, &self.factors].into_iter().flatten().chain([&self.values])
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
            biases_apart: self.biases_apart,
            floats: self.floats,
            zero_rows: self.zero_rows,
            factors: self.factors.as_ref().map(name),
            factor_rows: self.factor_rows,
        }
    }
}

pub fn elements(shape: [u32; 3]) -> u64 {
    shape.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}
