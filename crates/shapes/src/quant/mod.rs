//! How a model's weights are stored.

mod methods;
mod modules;

use std::fmt;

use self::modules::Modules;

/// The number types of a quantised layer's weights and activations.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QuantFormat {
    /// FP8 weights and activations.
    Fp8W8a8,
    /// FP8 weights, 16-bit activations.
    Fp8W8a16,
    /// int8 weights and activations.
    Int8W8a8,
    /// int8 weights, 16-bit activations.
    Int8W8a16,
    /// int4 weights, 16-bit activations.
    Int4W4a16,
    /// Any other, by name: `mxfp4`, `nvfp4`, `bitsandbytes` and so on.
    Other(String),
}

impl fmt::Display for QuantFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fp8W8a8 => "fp8_w8a8",
            Self::Fp8W8a16 => "fp8_w8a16",
            Self::Int8W8a8 => "int8_w8a8",
            Self::Int8W8a16 => "int8_w8a16",
            Self::Int4W4a16 => "int4_w4a16",
            Self::Other(name) => name,
        })
    }
}

/// Which weights share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scales {
    /// All of a tensor's.
    Tensor,
    /// Those of one output channel.
    Channel,
    /// This many in a row along K, within one output channel.
    Group(u32),
    /// A block of `[n, k]`.
    Block([u32; 2]),
    /// The config does not say. Only for [`QuantFormat::Other`].
    Unknown,
}

/// How a quantised weight is stored.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Quantization {
    /// The number types.
    pub format: QuantFormat,
    /// Which weights share a scale.
    pub scales: Scales,
    /// Whether each scale comes with a zero point.
    pub zero_points: bool,
}

impl Quantization {
    /// A symmetric quantisation, which has no zero points.
    pub fn new(format: QuantFormat, scales: Scales) -> Self {
        Self { format, scales, zero_points: false }
    }

    /// The scale block, `[n, k]`, if scales are by block.
    pub fn block_shape(&self) -> Option<[u32; 2]> {
        match self.scales {
            Scales::Block(shape) => Some(shape),
            _ => None,
        }
    }
}

/// Which layers of a model are quantised, and how.
#[derive(Debug, Default)]
pub(crate) struct Scheme {
    /// The layers left alone.
    ignored: Modules,
    /// Quantisations for named layers. The first that matches is taken.
    targeted: Vec<(Modules, Quantization)>,
    /// The quantisation of all other layers.
    general: Option<Quantization>,
    is_forced: bool,
}

impl Scheme {
    /// One quantisation for every layer, whatever the config says.
    pub(crate) fn forced(general: Option<Quantization>) -> Self {
        Self { general, is_forced: true, ..Self::default() }
    }

    pub(crate) fn is_forced(&self) -> bool {
        self.is_forced
    }

    /// The quantisation that describes the model as a whole.
    pub(crate) fn main(&self) -> Option<Quantization> {
        self.general.clone().or_else(|| self.targeted.first().map(|(_, quantization)| quantization.clone()))
    }

    /// The quantisation of the module that goes by one of `paths` in the decoder layers `places`.
    ///
    /// Configs often spare a few layers at either end, so the middle one speaks first, then the last and the first.
    pub(crate) fn of(&self, paths: &[&str], places: &[usize]) -> Option<Quantization> {
        let samples = [places.get(places.len() / 2), places.last(), places.first()];
        let quantised = samples.into_iter().flatten().filter(|&&layer| !self.ignored.contains(layer, paths));
        let in_layer = |&layer| {
            let targeted = self.targeted.iter().find(|(modules, _)| modules.contains(layer, paths));
            targeted.map(|(_, quantization)| quantization).or(self.general.as_ref())
        };
        quantised.filter_map(in_layer).next().cloned()
    }
}
