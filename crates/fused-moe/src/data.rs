//! The test data that the engines' kernel and the native one share.

use tiletune_launch::{Dtype, Matrix, Tensor};
use tiletune_space::Packing;

use crate::{Layer, Scaling, Weights};

/// A product's activations, one row for each token or slot, and its weights. `block` is that of its scales, if any.
pub fn operands(layer: &Layer, down: bool, tokens: u32, block: Option<[u32; 2]>) -> (Matrix, Matrix) {
    let (input, weights) = stored(layer, down, tokens, block, false);
    (input, weights.cold())
}

/// The same, with one copy of the weights. For the native kernel, 4-bit ones are a checkpoint's.
pub fn stored(layer: &Layer, down: bool, tokens: u32, block: Option<[u32; 2]>, is_native: bool) -> (Matrix, Matrix) {
    let (names, rows, n, k) = match down {
        true => (["activated", "w2"], tokens * layer.top_k, layer.hidden, layer.width),
        false => (["x", "w1"], tokens, layer.up_rows(), layer.hidden),
    };
    let (input, weights) = ([1, rows, k], [layer.experts, n, k]);
    let deviation = (k as f32).sqrt().recip();
    let plain = || Matrix::plain(names[0], layer.dtype, input, 1.0);
    let scaled = |dtype, scaling| {
        let [n, k] = block.unwrap_or([1, Matrix::WHOLE]);
        let blocks = if scaling == Scaling::Tensor { [[Matrix::WHOLE; 2]; 2] } else { [[1, k], [n, k]] };
        (
            Matrix::scaled(names[0], dtype, input, blocks[0], 1.0),
            Matrix::scaled(names[1], dtype, weights, blocks[1], deviation),
        )
    };
    let packed = |packing| {
        let factor_rows = if down { layer.hidden } else { layer.width };
        (plain(), Matrix::packed(names[1], packing, weights, layer.dtype, factor_rows, deviation))
    };
    match layer.weights {
        Weights::Grouped { bits: 4, group, zero_points } if is_native => packed(Packing::Int4 { group, zero_points }),
        Weights::Mxfp4 => packed(Packing::Mxfp4),
        Weights::Nvfp4 => packed(Packing::Nvfp4),
        Weights::Plain => (plain(), Matrix::plain(names[1], layer.dtype, weights, deviation)),
        Weights::Fp8(scaling) => scaled(Dtype::Fp8, scaling),
        Weights::Int8(scaling) => scaled(Dtype::I8, scaling),
        Weights::Int8Only => (plain(), Matrix::scaled(names[1], Dtype::I8, weights, [1, Matrix::WHOLE], deviation)),
        Weights::Grouped { bits, group, zero_points } => {
            (plain(), Matrix::grouped(names[1], bits, weights, group, layer.dtype, zero_points, deviation))
        }
    }
}

/// One weight for each slot. Only their size matters to a kernel: renormalised, a token's weights sum to about 1.
pub fn router_weights(layer: &Layer, tokens: u32) -> Tensor {
    let mean = if layer.renormalise { 1.0 } else { 0.5 } / layer.top_k as f32;
    Tensor::uniform("router weights", Dtype::F32, (tokens * layer.top_k).into(), 0.5 * mean, 1.5 * mean)
}
