//! Which layers of a model are quantised, and how.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::methods::Reader;
use super::modules::{Modules, Reach};
use super::naming::Naming;
use super::{Online, QuantFormat, Quantization, Scales};
use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, fields};
use crate::kind::{Part, Role};

const IGNORE_KEYS: [&str; 6] =
    ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "exclude", "llm_int8_skip_modules"];
/// The most differently quantised sets of layers accepted. Real configs have a handful.
const MAX_GROUPS: usize = 64;

/// What a loader does with a rank's part of an expert that ends inside a scale block or group.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    /// It repeats each scale over smaller blocks.
    Refine,
    /// It quantises the weights itself, after padding them to whole blocks.
    Pad,
    Refuse,
}

#[derive(Debug, Default)]
pub(crate) struct Scheme {
    /// The config's `quant_method`.
    method: String,
    naming: Naming,
    /// The layers left alone.
    ignored: Modules,
    /// Formats for named layers. The first that matches is taken.
    targeted: Vec<(Modules, Option<Quantization>)>,
    /// The quantisation of all other layers.
    general: Option<Quantization>,
    /// The routed experts', where it is another.
    experts: Option<Quantization>,
    checkpoint: Arc<Checkpoint>,
    pub(crate) online: Option<Online>,
    is_forced: bool,
}

impl Scheme {
    /// One quantisation for every layer, whatever the config says.
    pub(crate) fn forced(general: Option<Quantization>) -> Self {
        Self { general, is_forced: true, ..Self::default() }
    }

    pub(crate) fn read(config: &Config, checkpoint: &Arc<Checkpoint>) -> Result<Self, Error> {
        let stated = stated(config)?;
        // A user who restates the quantisation means another checkpoint than the one at hand.
        let is_restated = [fields::QUANTIZATION, fields::EXPERT_DTYPE].iter().any(|&field| config.is_overridden(field))
            || config.overrides_under("quantization_config.").next().is_some();
        let checkpoint = if is_restated { Arc::default() } else { Arc::clone(checkpoint) };
        if stated.is_empty() {
            return Ok(Self { checkpoint, ..Self::default() });
        }
        let stated = Value::Object(stated);
        let top = Reader::new(config, &stated);
        let method = top.word("quant_method").replace("compressed_tensors", "compressed-tensors");
        let (general, targeted) = top.formats()?;

        // The FP8 loaders know two keys. A converter's `ignore` beside them names what it left in FP8.
        let keys = if method == "fp8" { &IGNORE_KEYS[..2] } else { &IGNORE_KEYS };
        let mut ignored: Vec<String> = keys.iter().flat_map(|key| top.words(key)).map(str::to_owned).collect();
        ignored.extend(top.members("dynamic").filter_map(|(rule, _)| Some(format!("re:{}", rule.strip_prefix("-:")?))));

        let (mut groups, mut places) = (Vec::<(Vec<String>, _)>::new(), HashMap::new());
        for (entry, format) in targeted {
            let place = *places.entry(format.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((Vec::new(), format));
            }
            groups[place].0.push(entry);
        }
        let invalid = |reason| config.invalid(fields::QUANTIZATION.name(), reason);
        if groups.len() > MAX_GROUPS {
            return Err(invalid(format!("has more than the limit of {MAX_GROUPS} different quantisations")));
        }
        let reach = if method == "compressed-tensors" { Reach::Exact } else { Reach::Inside };
        let modules = |entries: &[String]| Modules::new(entries, reach).map_err(invalid);
        Ok(Self {
            naming: Naming::of(config, ignored.iter().chain(groups.iter().flat_map(|(entries, _)| entries))),
            ignored: modules(&ignored)?,
            targeted: groups
                .into_iter()
                .map(|(list, format)| Ok((modules(&list)?, format)))
                .collect::<Result<_, Error>>()?,
            experts: experts(config, top, &method),
            method,
            general,
            checkpoint,
            ..Self::default()
        })
    }

    pub(crate) fn method(&self) -> &str {
        &self.method
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Whether the formats are those of a checkpoint, whose scales a rank takes as they are.
    pub(crate) fn is_stored(&self) -> bool {
        !self.is_forced && self.online.is_none()
    }

    pub(crate) fn cut(&self) -> Cut {
        match &*self.method {
            _ if self.online.is_some() => Cut::Pad,
            "compressed-tensors" | "quark" | "blockwise_int8" => Cut::Refuse,
            _ => Cut::Refine,
        }
    }

    /// The quantisation that describes the model as a whole.
    pub(crate) fn main(&self) -> Option<Quantization> {
        let targeted = || self.targeted.iter().find_map(|(_, format)| format.clone());
        let online = || self.online.as_ref().and_then(|online| online.of(Part::Mlp).or(online.of(Part::Routed)));
        self.general.clone().or_else(targeted).or_else(online)
    }

    /// The quantisation of the module that has a role in a decoder layer.
    pub(crate) fn of(&self, role: Role, layer: usize) -> Option<Quantization> {
        let online = self.online.as_ref().and_then(|online| online.of(role.part));
        online.or_else(|| match self.checkpoint.module(layer, role) {
            Some(module) => module.format(self.stated_for(role, layer), self.main()),
            None => self.stated_for(role, layer),
        })
    }

    fn stated_for(&self, role: Role, layer: usize) -> Option<Quantization> {
        if self.is_forced || self.general.is_none() && self.targeted.is_empty() {
            return self.general.clone();
        }
        let paths = self.naming.paths(role, self.method != "compressed-tensors");
        if self.ignored.contains(layer, &paths) {
            return None;
        }
        match self.targeted.iter().find(|(modules, _)| modules.contains(layer, &paths)) {
            Some((_, format)) => format.clone(),
            None => self.experts.clone().filter(|_| role.part == Part::Routed).or(self.general.clone()),
        }
    }
}

/// The quantisation config, with the user's changes.
fn stated(config: &Config) -> Result<Map<String, Value>, Error> {
    let mut stated = match config.find_at_any_level(fields::QUANTIZATION) {
        None => Map::new(),
        Some((_, Value::Object(object))) => object.clone(),
        Some((name, _)) => return Err(config.invalid(name, "must be an object, or null")),
    };
    stated.extend(config.overrides_under("quantization_config.").map(|(key, value)| (key.into(), value.clone())));
    // ModelOpt's own file wraps the same fields once more.
    if let Some(Value::Object(inner)) = stated.shift_remove("quantization") {
        stated = inner.into_iter().chain(stated).collect();
    }
    Ok(stated)
}

/// The format of the experts of an FP8 checkpoint, if it is not FP8. Each family states it in a place of its own.
fn experts(config: &Config, top: Reader, method: &str) -> Option<Quantization> {
    let (name, group) = match method {
        "w4afp8" => ("int4_w4a8", 128),
        "fp8" => {
            let outer = config.find_at_any_level(fields::EXPERT_DTYPE).and_then(|(_, dtype)| dtype.as_str());
            let inner = ["routed_experts_quant_method", "store_dtype", "expert_dtype"].map(|key| top.word(key));
            let usual = config.is_of(&["deepseekv4"]).then_some("fp4");
            let mut dtypes = outer.into_iter().chain(inner.iter().map(String::as_str)).chain(usual);
            match (&*top.word("moe_quant_algo"), dtypes.find(|dtype| !dtype.is_empty())) {
                ("nvfp4", _) | (_, Some("nvfp4")) => ("nvfp4", 16),
                (_, Some("fp4" | "mxfp4")) => ("mxfp4", 32),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(Quantization::new(QuantFormat::Other(name.into()), Scales::Group(group)))
}
