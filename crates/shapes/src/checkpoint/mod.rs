//! What a checkpoint's index and safetensors headers say about its decoder layers. No weight is read.
//!
//! The files are `model.safetensors.index.json` and `model*.safetensors`, or else Mistral's `consolidated` ones. The
//! index says which layers have experts, and which modules are quantised: those that have a scale. Headers add each
//! module's format and scale block, the widths of MLPs and experts, the heads of grouped-query attention, and the
//! number of experts if the config gives none.

mod files;
mod format;
mod sizes;

use std::collections::BTreeMap;
use std::path::Path;

use self::files::Tensor;
use crate::MAX_LAYERS;
use crate::kind::{Part, Role};
use crate::module_name::{split_layer, split_root};

/// The endings of tensors' names, and what each is to its module. The first that fits is taken.
const ENDINGS: [(&str, Use); 17] = [
    (".weight", Use::Weight),
    (".weight_packed", Use::Packed),
    (".qweight", Use::Packed),
    ("_blocks", Use::Packed),
    (".weight_scale_2", Use::OuterScale),
    (".weight_global_scale", Use::OuterScale),
    (".weight_scale_inv", Use::Scale),
    (".weight_scale", Use::Scale),
    (".qscale_weight", Use::Scale),
    (".scale", Use::Scale),
    (".scales", Use::Scale),
    ("_weight_scale", Use::Scale),
    ("_scale_inv", Use::Scale),
    ("_scales", Use::Scale),
    ("_scale", Use::Scale),
    (".bias", Use::Bias),
    ("_bias", Use::Bias),
];

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Weight,
    Packed,
    Scale,
    /// NVFP4's one scale over all the groups' scales.
    OuterScale,
    Bias,
}

/// The tensors of one linear layer, or of the first routed expert's projection.
#[derive(Debug, Default)]
pub(crate) struct Module {
    /// Its name within the decoder layer.
    pub(crate) path: String,
    weight: Option<Tensor>,
    scale: Option<Tensor>,
    is_packed: bool,
    has_outer_scale: bool,
    has_bias: bool,
}

#[derive(Debug, Default)]
struct Layer {
    /// By part, and by name within that.
    modules: BTreeMap<(Part, String), Module>,
    /// One more than the highest number that an expert has.
    numbered_experts: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Checkpoint {
    layers: BTreeMap<usize, Layer>,
    /// Whether any module has a scale. If none has, a name alone says nothing of its format.
    has_scales: bool,
}

impl Checkpoint {
    /// The checkpoint in a folder, which may have none. What cannot be read is left out, with a note.
    pub(crate) fn read(folder: &Path, notes: &mut Vec<String>) -> Self {
        let mut roots: BTreeMap<String, Self> = BTreeMap::new();
        for (name, tensor) in files::tensors(folder, notes) {
            if let Some((root, rest)) = split_root(&name)
                && let Some((index, path)) = split_layer(rest).filter(|&(index, _)| index < MAX_LAYERS as usize)
            {
                roots.entry(root.to_owned()).or_default().layers.entry(index).or_default().add(path, tensor);
            }
        }
        // Of several stacks of layers, the language model is the deepest.
        let mut checkpoint = roots.into_values().max_by_key(|root| root.layers.len()).unwrap_or_default();
        checkpoint.layers.values_mut().for_each(|layer| layer.modules.retain(|_, module| module.weight.is_some()));
        let mut modules = checkpoint.layers.values().flat_map(|layer| layer.modules.values());
        checkpoint.has_scales = modules.any(Module::is_scaled);
        checkpoint
    }

    /// The module that has a role in a layer, if it can be told how that is stored.
    pub(crate) fn module(&self, layer: usize, role: Role) -> Option<&Module> {
        let module = self.layers.get(&layer)?.find(role.part, &[role.leaves, role.terse].concat())?;
        (self.has_scales || module.dtype().is_some()).then_some(module)
    }

    /// A layer's modules that have scales and none of these roles, routed experts aside.
    pub(crate) fn others(&self, layer: usize, roles: &[Role]) -> impl Iterator<Item = &Module> {
        let has_role = |(part, leaf): &(Part, String)| {
            let named = |role: &Role| role.leaves.iter().chain(role.terse).any(|name| name == leaf);
            *part == Part::Routed || roles.iter().any(|role| role.part == *part && named(role))
        };
        let modules = self.layers.get(&layer).into_iter().flat_map(|layer| &layer.modules);
        modules.filter(move |(key, module)| module.is_scaled() && !has_role(key)).map(|(_, module)| module)
    }
}

impl Layer {
    fn add(&mut self, name: &str, tensor: Tensor) {
        let ending = ENDINGS.iter().find_map(|&(ending, usage)| Some((name.strip_suffix(ending)?, usage)));
        // Stacked experts are bare tensors.
        let Some((path, usage)) = ending.or(name.ends_with("_proj").then_some((name, Use::Weight))) else { return };
        let (part, mut leaf) = classify(path);
        if part != Part::Shared
            && let Some((number, rest)) = leaf.split_once('.')
            && let Ok(number) = number.parse::<u32>()
        {
            if part == Part::Routed {
                self.numbered_experts = self.numbered_experts.max(u64::from(number) + 1);
            }
            if number > 0 {
                return;
            }
            leaf = rest;
        }
        let module = self.modules.entry((part, leaf.to_owned())).or_default();
        module.path = path.to_owned();
        match usage {
            Use::Weight | Use::Packed => (module.weight, module.is_packed) = (Some(tensor), usage == Use::Packed),
            Use::Scale => module.scale = Some(tensor),
            Use::OuterScale => module.has_outer_scale = true,
            Use::Bias => module.has_bias = true,
        }
    }

    fn find(&self, part: Part, leaves: &[&str]) -> Option<&Module> {
        leaves.iter().find_map(|&leaf| self.modules.get(&(part, leaf.to_owned())))
    }
}

/// The part of the layer that a module is in, and its name within that.
fn classify(path: &str) -> (Part, &str) {
    let after = |is_sought: fn(&str) -> bool| {
        let mut rests = path.match_indices('.').map(|(at, _)| (&path[..at], &path[at + 1..]));
        rests.find_map(|(start, rest)| is_sought(start.rsplit('.').next()?).then_some(rest))
    };
    let (block, leaf) = path.split_once('.').unwrap_or(("", path));
    let inner = (after(|name| name.starts_with("share")).map(|leaf| (Part::Shared, leaf)))
        .or(after(|name| name == "experts").map(|leaf| (Part::Routed, leaf)))
        .or(after(|name| name == "indexer").map(|leaf| (Part::Indexer, leaf)));
    let part = match (block, leaf) {
        ("linear_attn" | "mamba" | "conv", _) | ("mixer", "in_proj" | "out_proj") => Part::Mixer,
        ("mixer", "q_proj" | "k_proj" | "v_proj" | "o_proj") => Part::Attention,
        ("moe", "gate_proj" | "up_proj" | "down_proj") => Part::Routed,
        _ if block.contains("attn") || block.contains("attention") => Part::Attention,
        _ => Part::Mlp,
    };
    inner.unwrap_or((part, leaf))
}
