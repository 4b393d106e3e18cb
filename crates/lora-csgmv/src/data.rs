//! The test data of one batch, which the engine's kernels and the native ones share.

use tiletune_launch::{Check, Dtype, Matrix, Piece, Tensor};
use tiletune_tunecfg::LoraKernel;

use crate::Lora;
use crate::batch::{ADAPTERS, Batch, SCALINGS};

pub struct Data {
    layer: Lora,
    batch: Batch,
    pub x: Matrix,
    pub weights: Matrix,
    pub output: Tensor,
    pub segments: u32,
    pub bounds: Tensor,
    pub slots: Tensor,
    pub ranks: Tensor,
    pub permutation: Tensor,
    pub scalings: Tensor,
}

impl Data {
    pub fn new(layer: &Lora, batch: Batch) -> Self {
        let ((n, k), tokens) = (layer.product(), batch.tokens);
        let (name, len) = (format!("output of {tokens}"), u64::from(tokens) * u64::from(n));
        let (x_width, output) = match layer.kernel {
            LoraKernel::Shrink => (layer.input, Tensor::output(name, layer.dtype, len)),
            LoraKernel::Expand => (layer.narrow(), Tensor::normal(name, layer.dtype, len, 0.5)),
        };
        let cut = format!("{tokens} in chunks of {}", batch.chunk_size);
        let bounds = move || [0].into_iter().chain(batch.segments().into_iter().map(|(_, end)| end)).collect();
        let slots = move || batch.segments().into_iter().map(|(slot, _)| slot).collect();
        // A server's steps are many layers apart, so none finds another's weights in L2.
        let weights = if layer.server.is_some() { format!("weights of {tokens}") } else { "weights".into() };
        Self {
            layer: layer.clone(),
            batch,
            x: Matrix::plain(&format!("x of {tokens}"), layer.dtype, [1, tokens, x_width], 1.0),
            weights: Matrix::plain(&weights, layer.dtype, [ADAPTERS + 1, n, k], (k as f32).sqrt().recip()).cold(),
            output,
            segments: batch.segments().len() as u32,
            bounds: list(format!("bounds of {cut}"), Dtype::I32, bounds),
            slots: list(format!("slots of {cut}"), Dtype::I32, slots),
            ranks: list("ranks".into(), Dtype::I32, move || batch.ranks().into()),
            permutation: list(format!("order of {tokens}"), Dtype::I32, move || batch.permutation()),
            scalings: list("scalings".into(), Dtype::F32, || SCALINGS.into()),
        }
    }

    pub fn check(&self) -> Check {
        let (layer, batch, weights) = (self.layer.clone(), self.batch, vec![self.weights.clone()]);
        let (name, shape) = (format!("expected output of {}", batch.tokens), [batch.tokens, layer.product().0]);
        let pieces = move || (1..=ADAPTERS).flat_map(|slot| pieces(&layer, batch, slot)).collect();
        Check::new(name, &self.output, shape, self.x.clone(), weights, pieces)
    }
}

pub fn list(name: String, dtype: Dtype, values: impl Fn() -> Vec<u32> + Send + Sync + 'static) -> Tensor {
    Tensor::indices(name, dtype, move || vec![values().into_iter().map(u32::cast_signed).collect()])
}

/// An adapter of rank r uses the first r columns for each slice, packed together.
fn pieces(layer: &Lora, batch: Batch, slot: u32) -> Vec<Piece> {
    let rank = batch.ranks()[slot as usize];
    let piece = |n, k| {
        let mut piece = Piece::new(batch.rows(slot).map(|row| (row, row)), n, k);
        piece.group = slot;
        piece
    };
    let slice = |((index, &width), offset): ((u32, &u32), u32)| {
        let mut piece = piece(width, rank);
        (piece.input_column, piece.column, piece.factor) = (index * rank, offset, SCALINGS[slot as usize] as f32);
        piece
    };
    match layer.kernel {
        LoraKernel::Shrink => vec![piece(layer.slices.len() as u32 * rank, layer.input)],
        LoraKernel::Expand => (0..).zip(&layer.slices).zip(layer.offsets()).map(slice).collect(),
    }
}
