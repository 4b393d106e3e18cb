//! Random weights and tokens whose right answer is cheap to know under any routing.
//!
//! Slots hold copies of a few distinct experts, and tokens are copies of a few distinct inputs. Each copy has its own
//! memory, so the layer works as hard as on a real model. But the f32 reference is computed once for each pairing, and
//! then every element of every call can be checked with a weighted sum.

use fastrand::Rng;
use half::bf16;

use crate::math::{narrow, widen};
use crate::{Batch, Error, Expert, Shape};

/// Both are prime, so that no tile or block size can hide a row or an expert taken from the wrong place.
pub(super) const DISTINCT_EXPERTS: usize = 5;
const DISTINCT_INPUTS: usize = 7;
/// The matrices are windows into one run of numbers, this far apart.
const WINDOW_SHIFT: usize = 1009;
/// That run repeats after this many numbers, a prime, since drawing each one would take longer than the search.
const PERIOD: usize = 1_000_003;
/// The usual deviation of a model's weights.
const WEIGHT_DEVIATION: f32 = 0.02;
/// One input channel in so many is so many times as large as the others. Real tokens peak at 9 to 15 times their root
/// mean square, and so do these.
const OUTLIER_PERIOD: usize = 509;
const OUTLIER_SIZE: f32 = 14.0;

/// The memory of a [`Data`] and a [`Call`].
pub(super) fn bytes(shape: Shape, tokens: u32) -> u64 {
    2 * (shape.hidden * shape.intermediate) as u64 + u64::from(tokens) * (4 * shape.hidden + 12 * shape.top_k) as u64
}

fn normal(rng: &mut Rng, deviation: f32) -> bf16 {
    narrow(deviation * (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos())
}

pub(super) struct Data {
    shape: Shape,
    weights: Vec<bf16>,
    /// Token `t` is distinct input `t % DISTINCT_INPUTS`.
    inputs: Vec<bf16>,
    /// `[input][expert]`.
    answers: Vec<Vec<f32>>,
}

/// The routing and the output of one call.
#[derive(Default)]
pub(super) struct Call {
    first_token: usize,
    ids: Vec<i64>,
    weights: Vec<f32>,
    output: Vec<bf16>,
}

/// Sums of absolute differences from the reference, and of the reference's magnitudes.
#[derive(Clone, Copy, Default)]
pub(super) struct Miss {
    difference: f64,
    magnitude: f64,
    /// The error of the worst token; infinite if an output is not a number.
    pub(super) worst: f64,
}

impl Miss {
    pub(super) fn error(&self) -> f64 {
        self.difference / self.magnitude.max(f64::MIN_POSITIVE)
    }
}

impl Data {
    pub(super) fn new(shape: Shape, max_tokens: usize, rng: &mut Rng) -> Result<Self, Error> {
        let mut repeat = |period: usize, len: usize, deviation| -> Vec<bf16> {
            let drawn: Vec<_> = (0..period.min(len)).map(|_| normal(rng, deviation)).collect();
            drawn.iter().copied().cycle().take(len).collect()
        };
        let weights_len = shape.hidden * shape.intermediate + 3 * DISTINCT_EXPERTS * WINDOW_SHIFT;
        let weights = repeat(PERIOD, weights_len, WEIGHT_DEVIATION);
        let mut inputs = repeat(DISTINCT_INPUTS * shape.hidden, (max_tokens + DISTINCT_INPUTS) * shape.hidden, 1.0);
        for outlier in
            inputs.chunks_mut(shape.hidden).flat_map(|token| token.iter_mut().skip(37).step_by(OUTLIER_PERIOD))
        {
            *outlier = narrow(widen(*outlier) + OUTLIER_SIZE.copysign(widen(*outlier)));
        }
        let mut data = Self { shape, weights, inputs, answers: Vec::new() };
        let tokens = data.inputs.chunks(shape.hidden).take(DISTINCT_INPUTS);
        let pairings = tokens.flat_map(|token| (0..DISTINCT_EXPERTS).map(move |index| (token, index)));
        data.answers =
            pairings.map(|(token, index)| data.expert(index).reference(shape, token)).collect::<Result<_, _>>()?;
        Ok(data)
    }

    /// Slot `p` is to hold expert `p % DISTINCT_EXPERTS`.
    pub(super) fn expert(&self, index: usize) -> Expert<'_> {
        let len = self.shape.hidden * self.shape.intermediate;
        let [gate, up, down] = [0, 1, 2].map(|matrix| &self.weights[(3 * index + matrix) * WINDOW_SHIFT..][..len]);
        Expert::new(gate, up, down)
    }

    /// Draws a uniform routing into `call`, and poisons its output.
    ///
    /// `pattern` decides how many experts get how many tokens, and so the amount of work. `rng` decides which experts.
    pub(super) fn draw<'a>(
        &'a self,
        call: &'a mut Call,
        tokens: usize,
        pattern: &mut Rng,
        rng: &mut Rng,
    ) -> (Batch<'a>, &'a mut [bf16]) {
        let Shape { experts, hidden, top_k, .. } = self.shape;
        let mut deck: Vec<i64> = (0..experts as i64).collect();
        rng.shuffle(&mut deck);
        call.ids.clear();
        for _ in 0..tokens {
            (0..top_k).for_each(|place| deck.swap(place, pattern.usize(place..experts)));
            call.ids.extend(&deck[..top_k]);
        }
        call.weights.clear();
        call.weights.extend((0..tokens * top_k).map(|_| 1.0 - rng.f32()));
        call.first_token = (call.first_token + 1) % DISTINCT_INPUTS;
        call.output.clear();
        call.output.resize(tokens * hidden, bf16::NAN);
        let input = &self.inputs[call.first_token * hidden..][..tokens * hidden];
        (Batch::new(input, &call.ids, &call.weights), &mut call.output)
    }

    /// Adds how far the output of `call` is from the reference to `miss`.
    pub(super) fn check(&self, call: &Call, miss: &mut Miss) {
        let Shape { hidden, top_k, .. } = self.shape;
        let mut want = vec![0.0; hidden];
        let routings = call.ids.chunks(top_k).zip(call.weights.chunks(top_k));
        for ((token, got), (ids, weights)) in (call.first_token..).zip(call.output.chunks(hidden)).zip(routings) {
            want.fill(0.0);
            for (&id, weight) in ids.iter().zip(weights) {
                let answer = &self.answers[token % DISTINCT_INPUTS * DISTINCT_EXPERTS + id as usize % DISTINCT_EXPERTS];
                want.iter_mut().zip(answer).for_each(|(want, answer)| *want += weight * answer);
            }
            let (difference, magnitude) = want.iter().zip(got).fold((0.0, 0.0), |sums: (f32, f32), (want, &got)| {
                (sums.0 + (widen(got) - want).abs(), sums.1 + want.abs())
            });
            let error = f64::from(difference / magnitude.max(f32::MIN_POSITIVE));
            miss.worst = miss.worst.max(if error.is_nan() { f64::INFINITY } else { error });
            miss.difference += f64::from(difference);
            miss.magnitude += f64::from(magnitude);
        }
    }
}
