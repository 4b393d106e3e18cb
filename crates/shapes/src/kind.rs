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
    /// The way down for the decay and the output gate of a Kimi delta attention. Whole on every rank.
    KdaGateA,
    /// The way up for the decay and the output gate of a Kimi delta attention.
    KdaGateB,
    /// A weight that a checkpoint holds and no rule here describes. Listed only where nothing is split.
    Other,
}

/// The part of a decoder layer that a module is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Attention,
    Indexer,
    /// What a hybrid has in place of attention.
    Mixer,
    Mlp,
    Shared,
    Routed,
}

/// What checkpoints call a layer, or the projections that are fused in it.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) part: Part,
    /// The last part of a module's name, in the style of Llama.
    pub(crate) leaves: &'static [&'static str],
    /// The same in the terse style of Mixtral's experts and DeepSeek-V4.
    pub(crate) terse: &'static [&'static str],
}

impl Role {
    /// A routed expert's second product, which stands for the whole expert.
    pub(crate) const EXPERT: Self = Self { part: Part::Routed, leaves: &["down_proj"], terse: &["w2"] };
    /// The first half of DeepSeek-V4's attention output, which no engine runs as a linear layer.
    pub(crate) const BATCHED_OUTPUT: Self = Self { part: Part::Attention, leaves: &["wo_a"], terse: &[] };
}

impl LayerKind {
    /// The name, such as `gate_up`.
    pub fn as_str(self) -> &'static str {
        self.names().0
    }

    /// The last parts of the names of the modules that it stands for.
    #[doc(hidden)]
    pub fn modules(self) -> &'static [&'static str] {
        self.role().leaves
    }

    pub(crate) fn role(self) -> Role {
        let (_, part, leaves, terse) = self.names();
        Role { part, leaves, terse }
    }

    fn names(self) -> (&'static str, Part, &'static [&'static str], &'static [&'static str]) {
        use Part::*;
        const QKV: &[&str] = &["q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value"];
        const UP: &[&str] = &["up_proj", "gate_proj", "gate_up_proj"];
        match self {
            Self::Qkv => ("qkv", Attention, QKV, &["wq", "wk", "wv"]),
            Self::QkvA => ("qkv_a", Attention, &["q_a_proj", "kv_a_proj_with_mqa"], &["wq_a", "wkv", "wkv_a_with_mqa"]),
            Self::Q => ("q", Attention, &["q_proj"], &["wq"]),
            Self::KvA => ("kv_a", Attention, &["kv_a_proj_with_mqa"], &["wkv_a_with_mqa"]),
            Self::QB => ("q_b", Attention, &["q_b_proj", "wq"], &["wq_b"]),
            Self::KvB => ("kv_b", Attention, &["kv_b_proj"], &["wkv_b"]),
            Self::O => ("o", Attention, &["o_proj", "dense"], &["wo", "wo_b"]),
            Self::IndexQ => ("index_q", Indexer, &["wq_b"], &["wq_b"]),
            Self::IndexK => ("index_k", Indexer, &["wk"], &["wk"]),
            Self::GdnQkvz => ("gdn_qkvz", Mixer, &["in_proj_qkvz", "in_proj_qkv", "in_proj_z"], &[]),
            Self::GdnBa => ("gdn_ba", Mixer, &["in_proj_ba", "in_proj_b", "in_proj_a"], &[]),
            Self::GdnOut => ("gdn_out", Mixer, &["out_proj"], &[]),
            Self::MambaIn => ("mamba_in", Mixer, &["in_proj"], &[]),
            Self::MambaOut => ("mamba_out", Mixer, &["out_proj"], &[]),
            Self::ConvIn => ("conv_in", Mixer, &["in_proj"], &[]),
            Self::ConvOut => ("conv_out", Mixer, &["out_proj"], &[]),
            Self::GateUp => ("gate_up", Mlp, UP, &["w3", "w1"]),
            Self::Up => ("up", Mlp, &["up_proj"], &["w1"]),
            Self::Down => ("down", Mlp, &["down_proj"], &["w2"]),
            Self::LatentIn => ("latent_in", Mlp, &["fc1_latent_proj", "routed_expert_down_proj", "pooler"], &[]),
            Self::LatentOut => ("latent_out", Mlp, &["fc2_latent_proj", "routed_expert_up_proj", "unpooler"], &[]),
            Self::SharedGateUp => ("shared_gate_up", Shared, UP, &["w3", "w1"]),
            Self::SharedUp => ("shared_up", Shared, &["up_proj"], &["w1"]),
            Self::SharedDown => ("shared_down", Shared, &["down_proj"], &["w2"]),
            Self::KdaGateA => ("kda_gate_a", Attention, &["f_a_proj", "g_a_proj"], &[]),
            Self::KdaGateB => ("kda_gate_b", Attention, &["f_b_proj", "g_b_proj"], &[]),
            Self::Other => ("other", Mlp, &[], &[]),
        }
    }
}

impl fmt::Display for LayerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
