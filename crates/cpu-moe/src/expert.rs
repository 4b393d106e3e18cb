//! One expert as a checkpoint stores it, and what it computes before any quantisation.

use half::bf16;

use crate::Shape;
use crate::error::{Error, check_length};
use crate::math::widen;

/// The three matrices of one expert, row by row.
#[derive(Clone, Copy, Debug)]
pub struct Expert<'a> {
    pub(crate) gate: &'a [bf16],
    pub(crate) up: &'a [bf16],
    pub(crate) down: &'a [bf16],
}

impl<'a> Expert<'a> {
    /// `gate` and `up` are `[intermediate][hidden]`, and `down` is `[hidden][intermediate]`.
    pub fn new(gate: &'a [bf16], up: &'a [bf16], down: &'a [bf16]) -> Self {
        Self { gate, up, down }
    }

    /// `down(silu(gate · token) * (up · token))` in f32 arithmetic: what the layer's error is measured against.
    pub fn reference(&self, shape: Shape, token: &[bf16]) -> Result<Vec<f32>, Error> {
        self.check(shape)?;
        check_length("token", token.len(), shape.hidden)?;
        let token: Vec<f32> = token.iter().copied().map(widen).collect();
        let gated: Vec<f32> = (times(self.gate, &token).zip(times(self.up, &token)))
            .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
            .collect();
        Ok(times(self.down, &gated).collect())
    }

    pub(crate) fn check(&self, shape: Shape) -> Result<(), Error> {
        [("gate", self.gate), ("up", self.up), ("down", self.down)]
            .into_iter()
            .try_for_each(|(name, matrix)| check_length(name, matrix.len(), shape.hidden * shape.intermediate))
    }
}

fn times(matrix: &[bf16], vector: &[f32]) -> impl Iterator<Item = f32> {
    /// Separate partial sums, which the compiler may keep in vectors.
    const PARTS: usize = 32;
    matrix.chunks_exact(vector.len()).map(|row| {
        let mut parts = [0.0; PARTS];
        for (weights, values) in row.chunks(PARTS).zip(vector.chunks(PARTS)) {
            for ((part, &weight), value) in parts.iter_mut().zip(weights).zip(values) {
                *part += widen(weight) * value;
            }
        }
        parts.iter().sum()
    })
}
