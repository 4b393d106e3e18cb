//! The shapes of one rank's layers.

mod attention;
mod experts;
mod kind;
mod mixers;
mod mlp;
pub(crate) mod stack;

use std::collections::BTreeMap;

pub use self::experts::MoeLayer;
pub(crate) use self::experts::moe_layers;
pub use self::kind::LayerKind;
use self::stack::{Mixer, Stack};
use crate::config::{Config, View, fields};
use crate::quant::Scheme;
use crate::{Error, Parallel, Quantization};

/// One rank's weight of a linear layer, which takes `k` columns to `n`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Linear {
    /// Which layer it is. A kind is listed more than once only if its shape varies through the model.
    pub kind: LayerKind,
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// The widths of the projections fused in the output, such as Q, K and V. They sum to `n`.
    pub slices: Vec<u32>,
    /// How many times it occurs in the model, if the number of layers is known.
    pub count: Option<u32>,
    /// How its weight is stored; `None` if the model is not quantised, or leaves this kind of layer alone.
    pub quantization: Option<Quantization>,
}

/// A weight's kind, output slices and input width.
type Shape = (LayerKind, Vec<u64>, u64);

/// How much of a model to work out. A narrower scope needs fewer fields.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Scope {
    Attention,
    AttentionAndMlp,
    Everything,
}

pub(crate) fn linear_layers(
    config: &Config,
    scheme: &Scheme,
    parallel: Parallel,
    scope: Scope,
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

    let mut places: BTreeMap<Shape, Vec<usize>> = BTreeMap::new();
    for (index, (view, layer)) in stack.layers().enumerate() {
        let mut shapes = Vec::new();
        if let Some(span) = layer.attention {
            shapes.extend(attention::shapes(view, span, parallel)?);
        }
        if layer.mlp && scope >= Scope::AttentionAndMlp {
            shapes.extend(mlp::dense(view, parallel)?);
        }
        if scope == Scope::Everything {
            shapes.extend(layer.mixer.map_or(Ok(Vec::new()), |mixer| mixers::shapes(view, mixer, parallel))?);
            if layer.experts {
                shapes.extend(mlp::beside_experts(view, parallel)?);
            }
        }
        for shape in shapes {
            places.entry(shape).or_default().extend((0..repeats).map(|_| index));
        }
    }

    let linear = |((kind, slices, k), places): (Shape, Vec<usize>)| {
        let narrow = |size| whole.narrow(size, &format!("a width of {kind}"));
        Ok(Linear {
            kind,
            n: narrow(slices.iter().sum())?,
            k: narrow(k)?,
            slices: slices.into_iter().map(narrow).collect::<Result<_, _>>()?,
            count: stack.count(&places),
            quantization: scheme.of(kind.module_paths(), &places),
        })
    };
    places.into_iter().map(linear).collect()
}

/// The parts of the model whose linear layers are not listed.
pub(crate) fn omissions(config: &Config) -> Vec<&'static str> {
    let Ok(stack) = Stack::read(config) else { return Vec::new() };
    let mixer = stack.layers().any(|(_, layer)| layer.mixer == Some(Mixer::Unknown));
    let attention = attention::is_unknown(config.whole());
    [(mixer, "linear-attention layers"), (attention, "attention layers")]
        .into_iter()
        .filter_map(|(omitted, part)| omitted.then_some(part))
        .collect()
}

fn hidden(view: View) -> Result<u64, Error> {
    view.size(fields::HIDDEN)
}
