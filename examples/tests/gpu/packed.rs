//! 4-bit weights as checkpoints have them, written and decoded on the host.

use anyhow::Result;
use fastrand::Rng;
use tiletune::native::fused_moe::{Layer, Order, Stored, Weights};
use tiletune_examples::{Buffer, Gpu, from_fp8};

use crate::numbers::{bytes, narrow, widen};

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const AWQ_ROWS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

/// One product's weights on the device, and the numbers that they stand for, with the gate's rows first.
pub struct Checkpoint {
    pub stored: Stored,
    pub values: Vec<f32>,
    _buffers: [Buffer<u8>; 4],
}

/// `[experts][outer][inner]` words of eight nibbles.
fn words([experts, outer, inner]: [usize; 3], nibble: impl Fn(usize, usize, usize, usize) -> u8) -> Vec<u8> {
    let word = |at: usize| {
        let own = |place: usize| u32::from(nibble(at / inner / outer, at / inner % outer, at % inner, place));
        (0..8).map(|place| own(place) << (4 * place)).sum::<u32>().to_le_bytes()
    };
    (0..experts * outer * inner).flat_map(word).collect()
}

impl Checkpoint {
    /// Each matrix has `halves` parts of `n / halves` rows.
    pub fn new(
        gpu: &Gpu,
        layer: &Layer,
        [n, k, halves]: [usize; 3],
        (order, interleaved): (Order, bool),
        random: &mut Rng,
    ) -> Result<Self> {
        let (group, has_zeros) = match layer.weights {
            Weights::Grouped { group, zero_points, .. } => (group as usize, zero_points),
            weights => (if weights == Weights::Mxfp4 { 32 } else { 16 }, false),
        };
        let (experts, groups, size) = (layer.experts as usize, k / group, 0.3 / (k as f32).sqrt());
        let nibbles: Vec<u8> = (0..experts * n * k).map(|_| random.u8(..16)).collect();
        let zeros: Vec<u8> = (0..experts * n * groups).map(|_| if has_zeros { random.u8(..16) } else { 8 }).collect();
        let factors: Vec<f32> = (0..experts * halves).map(|_| (0.5 + random.f32()) * size / 100.0).collect();
        let mut scale = || match layer.weights {
            // A few are far below their row's others.
            Weights::Mxfp4 => {
                let below = if random.u8(..16) == 0 { random.u8(..100) } else { random.u8(..3) };
                let byte = (128.0 + size.log2()) as u8 - below;
                (byte.into(), 2.0_f32.powi(i32::from(byte) - 127))
            }
            // Zero, subnormal and negative ones too.
            Weights::Nvfp4 => {
                let byte = if random.bool() { random.u8(0x68..0x7f) } else { random.u8(..12) } | random.u8(..) & 0x80;
                (byte.into(), from_fp8(byte))
            }
            _ => {
                let bits = narrow(layer.dtype, &[(0.5 + random.f32()) * size * if random.bool() { 0.6 } else { -0.6 }]);
                (bits[0], widen(layer.dtype, &bits)[0])
            }
        };
        let (scale_bits, scales): (Vec<u16>, Vec<f32>) = (0..experts * n * groups).map(|_| scale()).unzip();

        let value = |at: usize| {
            let (nibble, float) = (nibbles[at], E2M1[usize::from(nibbles[at] & 7)]);
            let float = scales[at / group] * if nibble & 8 == 0 { float } else { -float };
            match layer.weights {
                Weights::Mxfp4 => float,
                Weights::Nvfp4 => float * factors[at / k / (n / halves)],
                _ => (f32::from(nibble) - f32::from(zeros[at / group])) * scales[at / group],
            }
        };

        let interleaved = interleaved && halves == 2;
        let row = |expert: usize, stored: usize| {
            expert * n + if interleaved { stored % 2 * n / 2 + stored / 2 } else { stored }
        };
        let across = |word: usize, place: usize| 8 * word + if order == Order::Awq { AWQ_ROWS[place] } else { place };
        let stored_values = match order {
            Order::Rows => words([experts, n, k / 8], |e, r, w, at| nibbles[row(e, r) * k + 8 * w + at]),
            Order::Gptq => words([experts, k / 8, n], |e, w, r, at| nibbles[row(e, r) * k + 8 * w + at]),
            _ => words([experts, k, n / 8], |e, column, w, at| nibbles[row(e, across(w, at)) * k + column]),
        };
        let zero = |e, w, at, g| zeros[row(e, across(w, at)) * groups + g] + if order == Order::Gptq { 15 } else { 0 };
        let stored_zeros = match order {
            Order::Rows => words([experts, n / 8, groups], |e, w, g, at| zero(e, w, at, g)),
            _ => words([experts, groups, n / 8], |e, g, w, at| zero(e, w, at, g) % 16),
        };
        let place = |at: usize| match order {
            Order::Rows => row(at / groups / n, at / groups % n) * groups + at % groups,
            _ => row(at / n / groups, at % n) * groups + at / n % groups,
        };
        let stored_scales: Vec<u16> = (0..scale_bits.len()).map(|at| scale_bits[place(at)]).collect();
        let stored_scales = match layer.weights {
            Weights::Grouped { .. } => bytes(&stored_scales),
            _ => stored_scales.iter().map(|&byte| byte as u8).collect(),
        };
        let stored_factors = factors.iter().flat_map(|factor| factor.to_le_bytes()).collect();

        let [a, b, c, d] = [stored_values, stored_scales, stored_zeros, stored_factors].map(|own| gpu.upload(&own));
        let buffers = [a?, b?, c?, d?];
        let mut stored = Stored::new(order, buffers[0].address, buffers[1].address);
        stored.zero_points = has_zeros.then_some(buffers[2].address);
        (stored.factors, stored.interleaved) =
            ((layer.weights == Weights::Nvfp4).then_some(buffers[3].address), interleaved);
        Ok(Self { stored, values: (0..nibbles.len()).map(value).collect(), _buffers: buffers })
    }
}
