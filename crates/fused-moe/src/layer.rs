//! The sizes and number types of an expert layer on one rank.

use std::fmt;

use tiletune_launch::{Activation, Dtype, Work};
use tiletune_space::Packing;
use tiletune_tunecfg as tunecfg;

/// One rank's part of an expert layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// The experts on this rank, fused shared ones included.
    pub experts: u32,
    /// The experts that tokens choose among, on all ranks; fused shared ones included.
    pub global_experts: u32,
    /// How many of the experts, the last ones, take every token.
    pub fused_shared: u32,
    /// The experts that a token takes, fused shared ones included.
    pub top_k: u32,
    /// The experts' input width.
    pub hidden: u32,
    /// An expert's intermediate size on this rank.
    pub width: u32,
    /// Whether the first product has gate and up halves.
    pub gated: bool,
    /// What follows the first product. Only the native kernel reads it, and has a gate for all but squared ReLU.
    pub activation: Activation,
    /// Whether both products add a bias. Only the native kernel reads it.
    pub bias: bool,
    /// Whether a token's router weights sum to 1.
    pub renormalise: bool,
    /// The 16-bit type of the model.
    pub dtype: Dtype,
    /// How the weights are stored.
    pub weights: Weights,
}

/// How expert weights are stored, and with them the activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// In the model's 16-bit type.
    Plain,
    /// FP8 weights and activations.
    Fp8(Scaling),
    /// int8 weights and activations.
    Int8(Scaling),
    /// int8 weights with a scale for each channel, and 16-bit activations.
    Int8Only,
    /// GPTQ or AWQ: unsigned weights with a scale for each group, and 16-bit activations.
    Grouped {
        /// 4 or 8.
        bits: u32,
        /// The columns that share a scale.
        group: u32,
        /// Whether each scale has a zero point.
        zero_points: bool,
    },
    /// E2M1 weights with a power of two for each 32 columns, and 16-bit activations. Only the native kernel has it.
    Mxfp4,
    /// The same with an e4m3 scale for each 16 columns, and an fp32 factor for each matrix.
    Nvfp4,
}

/// What one scale covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// A whole expert, and all the activations.
    Tensor,
    /// An output channel, and a token.
    Channel,
    /// `[n, k]` weights, and `k` of a token's columns.
    Block([u32; 2]),
}

impl Layer {
    /// A bfloat16 layer with SiLU, no bias, and all its experts on this rank.
    pub fn new(experts: u32, top_k: u32, hidden: u32, width: u32) -> Self {
        let (dtype, weights) = (Dtype::Bf16, Weights::Plain);
        let global_experts = experts;
        Self {
            experts,
            global_experts,
            fused_shared: 0,
            top_k,
            hidden,
            width,
            gated: true,
            activation: Activation::Silu,
            bias: false,
            renormalise: true,
            dtype,
            weights,
        }
    }

    pub(crate) fn is_expert_parallel(&self) -> bool {
        self.global_experts > self.experts
    }

    /// The output width of the first product.
    pub(crate) fn up_rows(&self) -> u32 {
        if self.gated { 2 * self.width } else { self.width }
    }

    /// How many of the tokens' choices are expected to fall on this rank.
    pub(crate) fn local_slots(&self, tokens: u32) -> f64 {
        f64::from(tokens) * f64::from(self.top_k) * f64::from(self.experts) / f64::from(self.global_experts)
    }

    /// The least that the two products must do.
    pub(crate) fn work(&self, tokens: u32) -> Work {
        let (rows, experts) = (self.local_slots(tokens), f64::from(self.experts));
        let busy_experts = experts * (1.0 - (1.0 - rows / f64::from(tokens) / experts).powf(tokens.into()));
        let [input_bits, weight_bits] = self.weights.bits();
        let product = |n, k| Work::product(rows, n, k, busy_experts, input_bits, weight_bits);
        product(self.up_rows(), self.hidden) + product(self.hidden, self.width)
    }
}

impl Weights {
    pub(crate) fn scaling(self) -> Option<Scaling> {
        match self {
            Self::Fp8(scaling) | Self::Int8(scaling) => Some(scaling),
            _ => None,
        }
    }

    pub(crate) fn block(self) -> Option<[u32; 2]> {
        match self.scaling() {
            Some(Scaling::Block(block)) => Some(block),
            _ => None,
        }
    }

    pub(crate) fn packing(self) -> Option<Packing> {
        match self {
            Self::Grouped { bits: 4, group, zero_points } => Some(Packing::Int4 { group, zero_points }),
            Self::Mxfp4 => Some(Packing::Mxfp4),
            Self::Nvfp4 => Some(Packing::Nvfp4),
            _ => None,
        }
    }

    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8(_))
    }

    /// Of an activation and of a weight.
    pub(crate) fn bits(self) -> [u32; 2] {
        match self {
            Self::Plain => [16, 16],
            Self::Fp8(_) | Self::Int8(_) => [8, 8],
            Self::Int8Only => [16, 8],
            Self::Grouped { bits, .. } => [16, bits],
            Self::Mxfp4 | Self::Nvfp4 => [16, 4],
        }
    }

    /// Whether the kernel can read both weights and sorted activations through TMA.
    pub(crate) fn suits_tma(self) -> bool {
        matches!(self, Self::Plain | Self::Fp8(Scaling::Block(_)))
    }

    pub(crate) fn tag(self) -> tunecfg::Dtype {
        match self {
            Self::Plain => tunecfg::Dtype::W16a16,
            Self::Fp8(_) => tunecfg::Dtype::Fp8W8a8,
            Self::Int8(_) => tunecfg::Dtype::Int8W8a8,
            Self::Grouped { bits: 4, .. } | Self::Mxfp4 | Self::Nvfp4 => tunecfg::Dtype::Int4W4a16,
            Self::Int8Only | Self::Grouped { .. } => tunecfg::Dtype::Int8W8a16,
        }
    }
}

/// The dtype tag with what the tag leaves out, such as `fp8_w8a8 per channel`.
impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Nvfp4 => f.write_str("nvfp4"),
            _ => write!(f, "{}", self.tag()),
        }?;
        match (self, self.scaling()) {
            (_, Some(Scaling::Tensor)) => write!(f, " per tensor"),
            (Self::Int8Only, _) | (_, Some(Scaling::Channel)) => write!(f, " per channel"),
            (_, Some(Scaling::Block([n, k]))) => write!(f, " in blocks of {n}x{k}"),
            (Self::Grouped { group, zero_points: true, .. }, _) => write!(f, " in groups of {group} with zero points"),
            (Self::Grouped { group, .. }, _) => write!(f, " in groups of {group}"),
            _ => Ok(()),
        }
    }
}
