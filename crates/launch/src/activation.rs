//! What stands between an expert's two products.

use serde::{Deserialize, Serialize};

/// What an expert applies to its first product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) * up`.
    #[default]
    Silu,
    /// `gelu(gate) * up`.
    Gelu,
    /// The same with GELU's tanh approximation.
    GeluTanh,
    /// `g * sigmoid(alpha * g) * (u + beta)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.
    ClampedSwiglu {
        /// 7 in gpt-oss.
        limit: f32,
        /// 1.702 in gpt-oss, and 1 in DeepSeek-V4.
        alpha: f32,
        /// 1 in gpt-oss, and 0 in DeepSeek-V4.
        beta: f32,
    },
    /// `max(x, 0)` squared, for experts with no gate.
    ReluSquared,
}
