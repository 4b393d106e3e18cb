//! What each decoder layer is made of.

use serde_json::Value;

use crate::config::fields::*;
use crate::config::{Config, View};
use crate::{Error, MAX_LAYERS};

/// The layers looked at when their number is unknown: enough to meet every kind that a rule can produce.
const UNCOUNTED_LAYERS: usize = 128;

/// How far a layer's attention reaches, where that decides its sizes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Span {
    Full,
    Sliding,
}

/// What a hybrid has in place of attention.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mixer {
    GatedDelta,
    Mamba,
    Convolution,
    /// Kimi delta attention, as GLM-5.3 has it.
    KimiDelta,
    Unknown,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Layer {
    pub(crate) attention: Option<Span>,
    pub(crate) mixer: Option<Mixer>,
    pub(crate) mlp: bool,
    pub(crate) experts: bool,
}

pub(crate) struct Stack<'a> {
    whole: View<'a>,
    layers: Vec<Layer>,
    is_counted: bool,
}

impl<'a> Stack<'a> {
    pub(crate) fn read(config: &'a Config) -> Result<Self, Error> {
        let whole = config.whole();
        let counted = layer_count(whole)?;
        let count = counted.unwrap_or(UNCOUNTED_LAYERS);
        let layers = match single_blocks(whole)? {
            Some(blocks) => blocks.into_iter().cycle().take(count).collect(),
            None => {
                (0..count).map(|index| layer(whole.at_layer(index, count), index as u64)).collect::<Result<_, _>>()?
            }
        };
        Ok(Self { whole, layers, is_counted: counted.is_some() })
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = (View<'a>, Layer)> {
        self.layers.iter().enumerate().map(|(index, &layer)| (self.whole.at_layer(index, self.layers.len()), layer))
    }

    /// How often something occurs, given the layers that it was found in.
    pub(crate) fn count(&self, places: &[usize]) -> Option<u32> {
        self.is_counted.then_some(places.len() as u32)
    }
}

pub(crate) fn layer_count(view: View) -> Result<Option<usize>, Error> {
    let (field, count) = match view.optional_size(LAYERS)? {
        Some(count) => (LAYERS, Some(count as usize)),
        None if view.has(BLOCK_PATTERN) => (BLOCK_PATTERN, view.text(BLOCK_PATTERN)?.map(str::len)),
        None => (LAYER_TYPES, view.list(LAYER_TYPES).map(<[_]>::len)),
    };
    match count {
        Some(count) if count > MAX_LAYERS as usize => Err(view.reject(field, &format!("at most {MAX_LAYERS} layers"))),
        count => Ok(count.filter(|&count| count > 0)),
    }
}

/// The layers of a model such as Nemotron-H, in which each is one block and not a mixer with an MLP.
fn single_blocks(view: View) -> Result<Option<Vec<Layer>>, Error> {
    let block = |name: &str| match name {
        "*" | "attention" | "full_attention" => Some(Layer { attention: Some(Span::Full), ..Layer::default() }),
        "M" | "mamba" | "linear_attention" => Some(Layer { mixer: Some(Mixer::Mamba), ..Layer::default() }),
        "-" | "mlp" => Some(Layer { mlp: true, ..Layer::default() }),
        "E" | "moe" => Some(Layer { experts: true, ..Layer::default() }),
        _ => None,
    };
    let types = view.list(LAYER_TYPES).filter(|types| types.iter().any(|name| name == "mlp" || name == "moe"));
    let (field, blocks): (_, Option<Vec<_>>) = match (view.text(BLOCK_PATTERN)?, types) {
        (Some(pattern), _) => (BLOCK_PATTERN, pattern.split_inclusive(|_| true).map(block).collect()),
        (None, Some(types)) => (LAYER_TYPES, types.iter().map(|name| block(name.as_str()?)).collect()),
        (None, None) => return Ok(None),
    };
    match blocks.filter(|blocks| !blocks.is_empty()) {
        None => Err(view.reject(field, "made of M (mamba), * (attention), - (mlp) and E (moe)")),
        blocks => Ok(blocks),
    }
}

fn layer(view: View, index: u64) -> Result<Layer, Error> {
    if view.is_on(MAMBA_ONLY)? {
        return Ok(Layer { mixer: Some(Mixer::Mamba), ..Layer::default() });
    }
    let signs = [
        (KDA, Mixer::KimiDelta),
        (GDN_KEY_HEADS, Mixer::GatedDelta),
        (MAMBA_STATE, Mixer::Mamba),
        (CONV_LENGTH, Mixer::Convolution),
    ];
    let mixer = signs.into_iter().find_map(|(field, mixer)| view.has(field).then_some(mixer));
    let layer_type = view.text(LAYER_TYPES)?;
    let is_sliding = layer_type.is_some_and(|name| name.contains("sliding")) || view.is_on(SLIDING_PATTERN)?;
    let span = if is_sliding { Span::Sliding } else { Span::Full };
    let (attention, mixer) = match has_attention(view, index, layer_type)? {
        Some(true) => (Some(span), None),
        Some(false) => (None, mixer.or(Some(Mixer::Unknown))),
        // With no rule to choose between them, as in Falcon-H1, the two run side by side.
        None => (Some(span), mixer),
    };
    let experts = is_moe(view)? && has_experts(view, index)?;
    Ok(Layer { attention, mixer, mlp: !experts || view.is_on(MLP_BESIDE_EXPERTS)?, experts })
}

/// Whether a layer has attention and not some other mixer, if the config has a rule for that.
fn has_attention(view: View, index: u64, layer_type: Option<&str>) -> Result<Option<bool>, Error> {
    Ok(if let Some(name) = layer_type {
        Some(!["linear", "mamba", "conv", "kda", "recurrent"].iter().any(|mixer| name.contains(mixer)))
    } else if let Some(layers) = view.indices(ATTENTION_LAYERS)? {
        Some(layers.contains(&index))
    } else if let Some(layers) = view.indices(ATTENTION_LAYERS_FROM_ONE)? {
        // GLM-5.3 has Kimi's field, but counts from 0.
        Some(layers.contains(&(index + u64::from(!view.has(KDA)))))
    } else if let Some(step) = view.nonzero(ATTENTION_STEP)? {
        Some((index + 1).is_multiple_of(step))
    } else if let Some(period) = view.optional_size(ATTENTION_PERIOD)? {
        Some(index % period == view.count(ATTENTION_OFFSET)?.unwrap_or(0))
    } else {
        view.switch(ATTENTION_FLAGS)?
    })
}

/// Dense members of a family with experts say so with a switch, or with a count of 0 or 1.
fn is_moe(view: View) -> Result<bool, Error> {
    let is_overridden = view.config.is_overridden(EXPERTS);
    Ok(match view.count(EXPERTS)? {
        Some(experts) if is_overridden => experts > 0,
        _ if is_overridden || view.switch(USE_MOE)? == Some(false) => false,
        Some(experts) => experts > 1,
        // A count that was lost must be asked for, and not pass for a dense model.
        None => {
            view.nonzero(EXPERT_WIDTH)?.is_some() && !view.config.mentions(EXPERTS) || view.nonzero(TOP_K)?.is_some()
        }
    })
}

fn has_experts(view: View, index: u64) -> Result<bool, Error> {
    if let Some(mlp_type) = view.scalar(MLP_TYPES)? {
        return Ok(match mlp_type {
            Value::String(name) => name != "dense",
            _ => view.is_on(MLP_TYPES)?,
        });
    }
    if let Some(layers) = view.indices(MOE_LAYERS)? {
        return Ok(layers.contains(&index));
    }
    if view.list(MOE_PERIOD).is_some() {
        return view.is_on(MOE_PERIOD);
    }
    let last = match view.scalar(LAST_MOE_LAYER)? {
        Some(last) if last == -1 => None,
        _ => view.count(LAST_MOE_LAYER)?,
    };
    let step = view.count(MOE_STEP)?.unwrap_or(1);
    Ok((view.count(FIRST_MOE_LAYER)?.unwrap_or(0)..=last.unwrap_or(index)).contains(&index)
        && (index + 1).is_multiple_of(step)
        && index % view.optional_size(MOE_PERIOD)?.unwrap_or(1) == view.count(MOE_OFFSET)?.unwrap_or(0)
        && !view.indices(DENSE_LAYERS)?.is_some_and(|dense| dense.contains(&index)))
}
