//! What each family of models calls the modules of a decoder layer.

use crate::config::Config;
use crate::kind::{Part, Role};
use crate::module_name::split_root;

type Names = &'static [&'static str];

#[derive(Debug, Clone, Copy)]
pub(super) struct Naming {
    attention: Names,
    mlp: Names,
    shared: Names,
    experts: Names,
    /// The parts whose projections have terse names, such as `w2`.
    terse: &'static [Part],
}

const USUAL: Naming = Naming {
    attention: &["self_attn"],
    mlp: &["mlp"],
    shared: &["mlp.shared_experts", "mlp.shared_expert", "mlp.shared_mlp"],
    experts: &["mlp.experts"],
    terse: &[],
};

/// The starts of some families' names, a part of a module's name by which to know their kin, and their naming.
const UNUSUAL: [(Names, Option<&str>, Naming); 8] = [
    (
        &["mixtral", "phimoe", "minimax", "kimilinear", "kimik3", "granitemoe"],
        Some("block_sparse_moe"),
        Naming {
            shared: &["block_sparse_moe.shared_experts", "shared_mlp"],
            experts: &["block_sparse_moe.experts"],
            terse: &[Part::Routed],
            ..USUAL
        },
    ),
    (
        &["llama4", "jamba", "lfm2", "musespark"],
        Some("feed_forward"),
        Naming {
            mlp: &["feed_forward"],
            shared: &["feed_forward.shared_expert"],
            experts: &["feed_forward.experts"],
            ..USUAL
        },
    ),
    (
        &["nemotronh"],
        Some("mixer"),
        Naming {
            attention: &["mixer"],
            mlp: &["mixer"],
            shared: &["mixer.shared_experts"],
            experts: &["mixer.experts"],
            ..USUAL
        },
    ),
    (
        &["deepseekv4"],
        Some("ffn"),
        Naming {
            attention: &["attn"],
            mlp: &["ffn"],
            shared: &["ffn.shared_experts"],
            experts: &["ffn.experts"],
            terse: &[Part::Attention, Part::Mlp, Part::Shared, Part::Routed],
        },
    ),
    (&["gemma4"], None, Naming { experts: &["experts", "moe.experts"], ..USUAL }),
    (&["step3", "step5"], Some("share_expert"), Naming { shared: &["share_expert"], experts: &["moe"], ..USUAL }),
    (&["bailing"], None, Naming { attention: &["attention"], ..USUAL }),
    (&["longcat"], Some("mlps"), Naming { attention: &["self_attn.0"], mlp: &["mlps.0"], ..USUAL }),
];

impl Default for Naming {
    fn default() -> Self {
        USUAL
    }
}

impl Naming {
    /// The naming of a model's family, or else the one that the names `listed` in its config show.
    pub(super) fn of<'a>(config: &Config, listed: impl Iterator<Item = &'a String> + Clone) -> Self {
        let of_layers = || listed.clone().filter(|name| name.contains("layers.") || name.starts_with("re:"));
        let is_listed = |sign: &str| {
            let mut names = of_layers().filter(|name| split_root(name).is_some());
            names.any(|name| name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').any(|word| word == sign))
        };
        let by_family = UNUSUAL.iter().find(|(families, ..)| config.is_of(families));
        let by_sign = || UNUSUAL.iter().find(|(_, sign, _)| sign.is_some_and(is_listed));
        by_family.or_else(by_sign).map_or(USUAL, |row| row.2)
    }

    /// What a module may be called within a decoder layer. Experts are numbered, unless they may be `stacked`.
    pub(super) fn paths(&self, role: Role, stacked: bool) -> Vec<String> {
        let (blocks, insides): (Names, Names) = match role.part {
            Part::Attention => (self.attention, &[""]),
            Part::Indexer => (self.attention, &["indexer."]),
            Part::Mixer => (&["linear_attn", "mixer", "mamba", "conv"], &[""]),
            Part::Mlp => (self.mlp, &[""]),
            Part::Shared => (self.shared, &[""]),
            Part::Routed => (self.experts, if stacked { &["0.", ""] } else { &["0."] }),
        };
        let leaves = if self.terse.contains(&role.part) && !role.terse.is_empty() { role.terse } else { role.leaves };
        let starts = blocks.iter().flat_map(|block| insides.iter().map(move |inside| format!("{block}.{inside}")));
        starts.flat_map(|start| leaves.iter().map(move |leaf| format!("{start}{leaf}"))).collect()
    }
}
