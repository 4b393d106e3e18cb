//! One expert as an engine holds it, and what it computes before any quantisation.

use half::bf16;

use crate::element::Values;
use crate::error::{Error, check_length};
use crate::math::widen;
use crate::pack::Dense;
use crate::weights::{HALF_PANEL, PANEL};
use crate::{Activation, Element, Shape};

/// The matrices of one expert, row by row, and its biases if it has any.
#[derive(Clone, Copy, Debug)]
pub struct Expert<'a> {
    gate: Values<'a>,
    up: Values<'a>,
    down: Values<'a>,
    pub(crate) biases: Option<[&'a [f32]; 3]>,
}

impl<'a> Expert<'a> {
    /// `gate` and `up` are `[intermediate][hidden]`, and `down` is `[hidden][intermediate]`.
    pub fn new(gate: &'a [bf16], up: &'a [bf16], down: &'a [bf16]) -> Self {
        Self::of(gate, up, down)
    }

    /// As [`new`](Self::new), for any type of weights. `gate` is empty where the activation has none.
    pub fn of<T: Element>(gate: &'a [T], up: &'a [T], down: &'a [T]) -> Self {
        Self { gate: Values::new(gate), up: Values::new(up), down: Values::new(down), biases: None }
    }

    /// Adds a bias for each row of each matrix, for a layer with [`Options::biases`](crate::Options::biases).
    #[must_use]
    pub fn with_biases(self, gate: &'a [f32], up: &'a [f32], down: &'a [f32]) -> Self {
        Self { biases: Some([gate, up, down]), ..self }
    }

    /// `down(silu(gate · token) * (up · token))` in f32 arithmetic: what the layer's error is measured against.
    pub fn reference(&self, shape: Shape, token: &[bf16]) -> Result<Vec<f32>, Error> {
        self.check(shape, true)?;
        check_length("token", token.len(), shape.hidden)?;
        let token: Vec<f32> = token.iter().copied().map(widen).collect();
        let [gate, up] = [0, 1].map(|matrix| self.times(matrix, &token));
        let gated = gate.chunks(HALF_PANEL).zip(up.chunks(HALF_PANEL)).flat_map(|(gate, up)| {
            let (mut values, mut results) = ([0.0; PANEL], [0.0; HALF_PANEL]);
            values[..gate.len()].copy_from_slice(gate);
            values[HALF_PANEL..][..up.len()].copy_from_slice(up);
            Activation::Silu.apply(&values, &mut results);
            results.into_iter().take(up.len())
        });
        Ok(self.times(2, &gated.collect::<Vec<_>>()))
    }

    pub(crate) fn check(&self, shape: Shape, gated: bool) -> Result<(), Error> {
        let (gate_rows, Shape { hidden, intermediate, .. }) = (if gated { shape.intermediate } else { 0 }, shape);
        check_length("gate", self.gate.len(), gate_rows * hidden)?;
        check_length("up", self.up.len(), intermediate * hidden)?;
        check_length("down", self.down.len(), intermediate * hidden)?;
        let Some([gate, up, down]) = self.biases else { return Ok(()) };
        check_length("the gate's bias", gate.len(), gate_rows)?;
        check_length("up's bias", up.len(), intermediate)?;
        check_length("down's bias", down.len(), hidden)
    }

    /// Gate, up and down.
    pub(crate) fn matrices(&self) -> [Dense<'a>; 3] {
        [self.gate, self.up, self.down].map(Dense)
    }

    fn times(&self, matrix: usize, vector: &[f32]) -> Vec<f32> {
        /// Separate partial sums, which the compiler may keep in vectors.
        const PARTS: usize = 32;
        let (Dense(weights), mut row) = (self.matrices()[matrix], vec![0.0; vector.len()]);
        let product = |index: usize| {
            weights.read(index * vector.len(), &mut row);
            let mut parts = [0.0; PARTS];
            for (weights, values) in row.chunks(PARTS).zip(vector.chunks(PARTS)) {
                for ((part, weight), value) in parts.iter_mut().zip(weights).zip(values) {
                    *part += weight * value;
                }
            }
            parts.iter().sum::<f32>() + self.biases.map_or(0.0, |biases| biases[matrix][index])
        };
        (0..weights.len() / vector.len()).map(product).collect()
    }
}
