//! The test data of one batch, which both kernels share.

use tiletune_launch::{Check, Dtype, Matrix, Piece, Tensor};

use crate::{Mot, Weights};

pub struct Data {
    shape: Mot,
    m: u32,
    pub a: Matrix,
    pub c: Tensor,
    pub text: Side,
    pub vae: Side,
}

/// The weights of one modality, and the rows that take them.
pub struct Side {
    pub weights: Matrix,
    pub rows: Tensor,
    pub count: u32,
}

fn rows_of(shape: &Mot, m: u32, is_text: bool) -> impl Iterator<Item = u32> {
    (0..m).filter(move |&row| shape.is_text(row) == is_text)
}

impl Data {
    pub fn new(shape: &Mot, m: u32) -> Self {
        let &Mot { n, k, dtype, .. } = shape;
        let a = match shape.weights {
            Weights::Fp8 => Matrix::scaled("a", Dtype::Fp8, [1, m, k], [1, Matrix::WHOLE], 1.0),
            _ => Matrix::plain("a", dtype, [1, m, k], 1.0),
        };
        let side = |name: &str, is_text, count| {
            let (size, deviation) = ([1, n, k], (k as f32).sqrt().recip());
            let weights = match shape.weights {
                Weights::Plain => Matrix::plain(name, dtype, size, deviation),
                Weights::Fp8 => Matrix::scaled(name, Dtype::Fp8, size, [Matrix::WHOLE; 2], deviation),
                Weights::Int8 => Matrix::scaled(name, Dtype::I8, size, [1, Matrix::WHOLE], deviation),
            };
            let layer = shape.clone();
            let lists = move || vec![rows_of(&layer, m, is_text).map(u32::cast_signed).collect()];
            let rows = Tensor::indices(format!("{name} rows at {m}"), Dtype::I64, lists);
            Side { weights: if shape.bias { weights.cold().biased(dtype) } else { weights.cold() }, rows, count }
        };
        let (text, vae) = (side("text", true, shape.text_rows(m)), side("vae", false, m - shape.text_rows(m)));
        Self { shape: shape.clone(), m, a, c: Tensor::output("c", dtype, u64::from(m) * u64::from(n)), text, vae }
    }

    pub fn check(&self) -> Check {
        let (shape, m) = (self.shape.clone(), self.m);
        let pieces = move || {
            let piece = |(weights, is_text)| {
                let mut piece = Piece::new(rows_of(&shape, m, is_text).map(|row| (row, row)), shape.n, shape.k);
                piece.weights = weights;
                piece
            };
            [(0, true), (1, false)].map(piece).into()
        };
        let weights = vec![self.text.weights.clone(), self.vae.weights.clone()];
        Check::new(format!("c at {m}"), &self.c, [m, self.shape.n], self.a.clone(), weights, pieces)
    }
}
