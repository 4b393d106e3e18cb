//! What an expert does between its two products.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::math::{gelu, swish};
use crate::weights::{HALF_PANEL, PANEL};

/// `2 * sqrt(2 / π)` and the weight of the cube, in the tanh form of GELU.
const TANH_SLOPE: f32 = 1.595_769;
const TANH_CUBE: f32 = 0.044_715;

/// What an expert does with `gate · x` and `up · x` before its down matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) * up`.
    #[default]
    Silu,
    /// `gelu(gate) * up`, by the error function.
    Gelu,
    /// `gelu(gate) * up`, by tanh, as in Gemma.
    GeluTanh,
    /// `g * sigmoid(alpha * g) * (u + offset)`, where `g` is the gate capped at `limit` and `u` is up held within
    /// `±limit`.
    ClampedSwiglu {
        /// 1 for plain SiLU.
        alpha: f32,
        /// Above 0.
        limit: f32,
        /// What is added to up.
        offset: f32,
    },
    /// `relu(up)²`, for experts with no gate, as in Nemotron-H.
    ReluSquared,
}

// A layer refuses numbers that are not finite, and those are the ones that differ from themselves.
impl Eq for Activation {}

impl Activation {
    /// The clamped SwiGLU of gpt-oss.
    pub const GPT_OSS: Self = Self::ClampedSwiglu { alpha: 1.702, limit: 7.0, offset: 1.0 };

    pub(crate) fn is_gated(self) -> bool {
        self != Self::ReluSquared
    }

    pub(crate) fn check(self) -> Result<(), Error> {
        match self {
            Self::ClampedSwiglu { alpha, limit, offset } if !(limit > 0.0 && (alpha + limit + offset).is_finite()) => {
                Err(Error::Mismatch(format!("{self:?} needs finite numbers, and a limit above 0")))
            }
            _ => Ok(()),
        }
    }

    /// Turns the values of one panel into `results`: 16 of them with a gate, and 32 without. A NaN stays one.
    #[inline(always)]
    pub(crate) fn apply(self, values: &[f32; PANEL], results: &mut [f32]) {
        #[inline(always)]
        fn pairwise(values: &[f32; PANEL], results: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
            for (column, result) in results[..HALF_PANEL].iter_mut().enumerate() {
                *result = combine(values[column], values[HALF_PANEL + column]);
            }
        }
        match self {
            Self::Silu => pairwise(
                values,
                results,
                #[inline(always)]
                |gate, up| swish(gate, gate) * up,
            ),
            Self::Gelu => pairwise(
                values,
                results,
                #[inline(always)]
                |gate, up| gelu(gate) * up,
            ),
            Self::GeluTanh => pairwise(
                values,
                results,
                #[inline(always)]
                |gate, up| swish(gate, TANH_SLOPE * gate * (1.0 + TANH_CUBE * gate * gate)) * up,
            ),
            Self::ClampedSwiglu { alpha, limit, offset } => pairwise(
                values,
                results,
                #[inline(always)]
                |gate, up| {
                    let cap = |value: f32| if value > limit { limit } else { value };
                    swish(cap(gate), alpha * cap(gate)) * (offset - cap(-cap(up)))
                },
            ),
            Self::ReluSquared => {
                for (result, &up) in results[..PANEL].iter_mut().zip(values) {
                    *result = if up < 0.0 { 0.0 } else { up * up };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By Simpson's rule.
    fn normal_share(x: f64) -> f64 {
        let density = |step: u32| (-0.5 * (x * f64::from(step) / 400.0).powi(2)).exp();
        let sum: f64 = (0..200).map(|at| density(2 * at) + 4.0 * density(2 * at + 1) + density(2 * at + 2)).sum();
        0.5 + sum * x / 1200.0 / std::f64::consts::TAU.sqrt()
    }

    #[test]
    fn each_follows_its_definition() {
        type Definition = fn(f64, f64) -> f64;
        let definitions: [(Activation, Definition); 5] = [
            (Activation::Silu, |g, u| g / (1.0 + (-g).exp()) * u),
            (Activation::Gelu, |g, u| g * normal_share(g) * u),
            (Activation::GeluTanh, |g, u| 0.5 * g * (1.0 + (0.797_884_56 * (g + 0.044_715 * g.powi(3))).tanh()) * u),
            (Activation::GPT_OSS, |g, u| g.min(7.0) / (1.0 + (-1.702 * g.min(7.0)).exp()) * (u.clamp(-7.0, 7.0) + 1.0)),
            (Activation::ReluSquared, |g, _| g.max(0.0).powi(2)),
        ];
        for (activation, definition) in definitions {
            let apply = |gate: f32, up: f32| {
                let mut results = [0.0; PANEL];
                activation.apply(&std::array::from_fn(|at| if at < HALF_PANEL { gate } else { up }), &mut results);
                results[0]
            };
            for gate in (-300..300).map(|step| step as f32 * 0.037) {
                for up in [-9.0, -0.5, 2.0, 8.0] {
                    let (got, want) = (f64::from(apply(gate, up)), definition(gate.into(), up.into()));
                    assert!((got - want).abs() < 3e-5 * (1.0 + want.abs()), "{activation:?}({gate}, {up}) = {got}");
                }
            }
            assert!(apply(f32::NAN, f32::NAN).is_nan() && apply(-1e9, 1.0).abs() < 1e-20, "{activation:?}");
        }
    }
}
