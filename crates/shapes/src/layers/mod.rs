//! The shapes of one rank's layers.

mod attention;
mod experts;
mod habits;
mod mixers;
pub(crate) mod mlp;
pub(crate) mod stack;

use std::collections::{BTreeMap, BTreeSet};

pub use self::experts::MoeLayer;
pub(crate) use self::experts::moe_layers;
use self::stack::{Layer, Mixer, Stack};
use crate::config::{Config, View, fields};
use crate::error::shorten;
use crate::kind::{LayerKind, Part, Role};
use crate::quant::Scheme;
use crate::{Conventions, Error, Parallel, Quantization};

/// One rank's weight of a linear layer, which takes `k` columns to `n`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Linear {
    /// Which layer it is. A kind is listed more than once only if its shape or format varies through the model.
    pub kind: LayerKind,
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// The widths of the projections fused in the output, such as Q, K and V. They sum to `n`.
    pub slices: Vec<u32>,
    /// How many times it occurs in the model, if the number of layers is known.
    pub count: Option<u32>,
    /// How its weight is stored; `None` if the model is not quantised, or leaves this layer alone.
    pub quantization: Option<Quantization>,
}

/// A weight's kind, output slices and input width.
type Shape = (LayerKind, Vec<u64>, u64);

/// How much of a model to work out. A narrower scope needs fewer fields.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Scope {
    Attention,
    /// Attention, the mixers and the dense MLP.
    Trunk,
    Everything,
}

/// One rank's linear layers: as stored, or as an `engine` runs them.
pub(crate) fn linear_layers(
    config: &Config,
    scheme: &Scheme,
    parallel: Parallel,
    scope: Scope,
    engine: Option<Conventions>,
) -> Result<Vec<Linear>, Error> {
    let whole = config.whole();
    if whole.has(fields::BLOCK_CONFIGS) {
        let reason = "gives each layer its own sizes, which are not read; name them with --shape";
        return Err(config.invalid(fields::BLOCK_CONFIGS.name(), reason));
    }
    let stack = Stack::read(config)?;
    let repeats = whole.optional_size(fields::BLOCKS_PER_LAYER)?.unwrap_or(1);
    if repeats > 16 {
        return Err(whole.reject(fields::BLOCKS_PER_LAYER, "at most 16"));
    }
    let is_moe = stack.layers().any(|(_, layer)| layer.experts);

    let mut places: BTreeMap<Shape, Places> = BTreeMap::new();
    for (view, layer) in stack.layers() {
        let shapes_at = |parallel| shapes(view, layer, parallel, scope, engine, is_moe);
        let (split, unsplit) = (shapes_at(parallel)?, shapes_at(Parallel::SINGLE)?);
        let is_fused = scope == Scope::Everything
            && layer.experts
            && engine == Some(Conventions::Sglang)
            && split.iter().any(|shape| shape.0 == LayerKind::SharedDown)
            && habits::sglang_fuses(view, scheme, parallel)?;
        if scope == Scope::Everything && parallel.tp() == 1 {
            for (shape, format) in others(scheme, view, &split).filter_map(|(_, sized)| sized) {
                note_place(places.entry(shape).or_default(), format, view.index(), 1);
            }
        }
        for (shape, unsplit) in split.into_iter().zip(unsplit) {
            let (kind, role) = (shape.0, shape.0.role());
            if is_fused && role.part == Part::Shared {
                continue;
            }
            let mut format = scheme.of(role, view.index());
            if let Some((engine, stored)) = engine.zip(format.clone()) {
                format = habits::running_format(view, kind, stored, engine, layer.attention.is_some())?;
                if let Some(block) = format.as_ref().and_then(Quantization::block_shape).filter(|_| scheme.is_stored())
                {
                    habits::check_blocks(view, &shape, &unsplit, block, engine)?;
                }
            }
            note_place(places.entry(shape).or_default(), format, view.index(), repeats as usize);
        }
    }

    let mut layers = Vec::new();
    for ((kind, slices, k), places) in places {
        let narrow = |size| whole.narrow(size, &format!("a width of {kind}"));
        let (n, k) = (narrow(slices.iter().sum())?, narrow(k)?);
        let slices: Vec<u32> = slices.into_iter().map(narrow).collect::<Result<_, _>>()?;
        layers.extend(places.into_iter().map(|(quantization, places)| Linear {
            kind,
            n,
            k,
            slices: slices.clone(),
            count: stack.count(&places),
            quantization,
        }));
    }
    Ok(layers)
}

/// Each format that a weight has, with the decoder layers in which it has that.
type Places = Vec<(Option<Quantization>, Vec<usize>)>;

fn note_place(places: &mut Places, format: Option<Quantization>, layer: usize, times: usize) {
    match places.iter_mut().find(|(known, _)| *known == format) {
        Some((_, layers)) => layers.extend(vec![layer; times]),
        None => places.push((format, vec![layer; times])),
    }
}

/// The weights of one decoder layer, in an order that does not depend on the layout.
fn shapes(
    view: View,
    layer: Layer,
    parallel: Parallel,
    scope: Scope,
    engine: Option<Conventions>,
    is_moe: bool,
) -> Result<Vec<Shape>, Error> {
    let mut shapes = Vec::new();
    if let Some(span) = layer.attention {
        shapes.extend(attention::shapes(view, span, habits::attention_ranks(view, parallel))?);
    }
    if let Some(mixer) = layer.mixer.filter(|_| scope >= Scope::Trunk) {
        shapes.extend(mixers::shapes(view, mixer, parallel.attention(), engine)?);
    }
    if layer.mlp && scope >= Scope::Trunk {
        shapes.extend(mlp::dense(view, habits::mlp_ranks(view, parallel, is_moe))?);
    }
    if layer.experts && scope == Scope::Everything {
        shapes.extend(mlp::beside_experts(view, habits::shared_ranks(view, parallel))?);
    }
    Ok(shapes)
}

/// The names of a layer's quantised modules that are none of the `known` weights, with the whole shape and the format
/// of those whose headers are at hand.
fn others<'a>(
    scheme: &'a Scheme,
    view: View,
    known: &[Shape],
) -> impl Iterator<Item = (&'a str, Option<(Shape, Option<Quantization>)>)> + use<'a> {
    let mut roles: Vec<Role> = known.iter().map(|shape| shape.0.role()).collect();
    roles.push(Role::BATCHED_OUTPUT);
    let modules: Vec<_> = scheme.checkpoint().others(view.index(), &roles).collect();
    modules.into_iter().map(|module| {
        let matrix: Option<[u64; 2]> = module.shape().and_then(|shape| shape.try_into().ok());
        let sized = matrix.map(|[n, k]| ((LayerKind::Other, vec![n], k), module.format(None, scheme.main())));
        (&*module.path, sized)
    })
}

/// The parts of the model whose linear layers are not listed, or not under every layout.
pub(crate) fn omissions(config: &Config, scheme: Option<&Scheme>) -> Vec<String> {
    let Ok(stack) = Stack::read(config) else { return Vec::new() };
    let mixer = stack.layers().any(|(_, layer)| layer.mixer == Some(Mixer::Unknown));
    let attention = attention::is_unknown(config.whole());
    let name = &config.model;
    let designs =
        [(mixer, "linear-attention layers"), (attention, "attention layers")].into_iter().filter(|part| part.0);
    let mut notes: Vec<String> = designs
        .map(|(_, part)| {
            format!("the {part} of {name} are of a design that is not known here; name their shapes with --shape")
        })
        .collect();

    let mut unknown = BTreeSet::new();
    for ((view, layer), scheme) in stack.layers().filter_map(|layer| Some((layer, scheme?))) {
        let Ok(known) = shapes(view, layer, Parallel::SINGLE, Scope::Everything, None, false) else { continue };
        unknown.extend(others(scheme, view, &known).filter_map(|(path, sized)| match sized {
            Some(((_, n, k), format)) => format?.block_shape().map(|_| format!("{} ({}x{k})", shorten(path), n[0])),
            None => scheme.main()?.block_shape().map(|_| shorten(path)),
        }));
    }
    if !unknown.is_empty() {
        let listed: Vec<_> = unknown.into_iter().take(16).collect();
        notes.push(format!(
            "it is not known here how ranks split {} of {name}, so those are planned only at TP 1, and only from              their headers; give --shape or --log",
            listed.join(", ")
        ));
    }
    notes
}

fn hidden(view: View) -> Result<u64, Error> {
    view.size(fields::HIDDEN)
}
