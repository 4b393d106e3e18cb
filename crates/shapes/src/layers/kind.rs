//! The kinds of linear layer.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A linear layer's role, with projections fused as the engines fuse them. It displays in snake case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LayerKind {
    /// Attention's queries, keys and values.
    Qkv,
    /// Low-rank attention's way down for queries, keys and values. Whole on every rank.
    QkvA,
    /// Low-rank attention's queries, where they have no rank of their own.
    Q,
    /// Low-rank attention's way down for keys and values alone. Whole on every rank.
    KvA,
    /// Low-rank attention's way up for queries.
    QB,
    /// Low-rank attention's way up for keys and values.
    KvB,
    /// Attention's output.
    O,
    /// The queries of a sparse-attention indexer. Whole on every rank.
    IndexQ,
    /// The keys of a sparse-attention indexer. Whole on every rank.
    IndexK,
    /// A gated delta network's queries, keys, values and gate.
    GdnQkvz,
    /// A gated delta network's step sizes and decays.
    GdnBa,
    /// A gated delta network's output.
    GdnOut,
    /// A Mamba mixer's input.
    MambaIn,
    /// A Mamba mixer's output.
    MambaOut,
    /// A short convolution's input.
    ConvIn,
    /// A short convolution's output.
    ConvOut,
    /// A gated MLP's gate and up projections.
    GateUp,
    /// The up projection of an MLP with no gate.
    Up,
    /// An MLP's down projection.
    Down,
    /// From the hidden width to the experts' narrower one. Whole on every rank.
    LatentIn,
    /// Back from the experts' width. Whole on every rank.
    LatentOut,
    /// The shared experts' gate and up projections.
    SharedGateUp,
    /// The up projection of shared experts with no gate.
    SharedUp,
    /// The shared experts' down projection.
    SharedDown,
}

impl LayerKind {
    /// The name, such as `gate_up`.
    pub fn as_str(self) -> &'static str {
        self.names().0
    }

    /// What checkpoints call the layer, or a part of it, within a decoder layer.
    pub(crate) fn module_paths(self) -> &'static [&'static str] {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static [&'static str]) {
        const UP: &[&str] =
            &["mlp.up_proj", "mlp.gate_up_proj", "feed_forward.up_proj", "mixer.up_proj", "mlps.0.up_proj"];
        const SHARED_UP: &[&str] = &[
            "mlp.shared_experts.up_proj",
            "mlp.shared_expert.up_proj",
            "mlp.shared_mlp.up_proj",
            "feed_forward.shared_expert.up_proj",
            "mixer.shared_experts.up_proj",
        ];
        const SHARED_DOWN: &[&str] = &[
            "mlp.shared_experts.down_proj",
            "mlp.shared_expert.down_proj",
            "mlp.shared_mlp.down_proj",
            "feed_forward.shared_expert.down_proj",
            "mixer.shared_experts.down_proj",
        ];
        match self {
            Self::Qkv => {
                ("qkv", &["self_attn.q_proj", "self_attn.qkv_proj", "attention.query_key_value", "mixer.q_proj"])
            }
            Self::QkvA => ("qkv_a", &["self_attn.q_a_proj", "self_attn.0.q_a_proj"]),
            Self::Q => ("q", &["self_attn.q_proj"]),
            Self::KvA => ("kv_a", &["self_attn.kv_a_proj_with_mqa"]),
            Self::QB => ("q_b", &["self_attn.q_b_proj", "self_attn.0.q_b_proj", "self_attn.wq"]),
            Self::KvB => ("kv_b", &["self_attn.kv_b_proj", "self_attn.0.kv_b_proj"]),
            Self::O => ("o", &["self_attn.o_proj", "self_attn.0.o_proj", "attention.dense", "mixer.o_proj"]),
            Self::IndexQ => ("index_q", &["self_attn.indexer.wq_b"]),
            Self::IndexK => ("index_k", &["self_attn.indexer.wk"]),
            Self::GdnQkvz => ("gdn_qkvz", &["linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv"]),
            Self::GdnBa => ("gdn_ba", &["linear_attn.in_proj_ba", "linear_attn.in_proj_b"]),
            Self::GdnOut => ("gdn_out", &["linear_attn.out_proj"]),
            Self::MambaIn => ("mamba_in", &["mixer.in_proj", "mamba.in_proj"]),
            Self::MambaOut => ("mamba_out", &["mixer.out_proj", "mamba.out_proj"]),
            Self::ConvIn => ("conv_in", &["conv.in_proj"]),
            Self::ConvOut => ("conv_out", &["conv.out_proj"]),
            Self::GateUp => ("gate_up", UP),
            Self::Up => ("up", UP),
            Self::Down => ("down", &["mlp.down_proj", "feed_forward.down_proj", "mixer.down_proj", "mlps.0.down_proj"]),
            Self::LatentIn => ("latent_in", &["mixer.fc1_latent_proj"]),
            Self::LatentOut => ("latent_out", &["mixer.fc2_latent_proj"]),
            Self::SharedGateUp => ("shared_gate_up", SHARED_UP),
            Self::SharedUp => ("shared_up", SHARED_UP),
            Self::SharedDown => ("shared_down", SHARED_DOWN),
        }
    }
}

impl fmt::Display for LayerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
