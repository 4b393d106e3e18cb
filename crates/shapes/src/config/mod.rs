//! A language model's fields: the user's overrides, over what its tensors show, over the config, over what its family
//! implies.
//!
//! The language model may be nested, as under `text_config`. Null means absent, and a list with one value for each
//! layer is read layer by layer. Where nothing says otherwise:
//!
//! - KV heads are as many as the heads, and a head's size is the hidden size over the heads.
//! - An MLP has a gate unless its activation is squared ReLU, or is GELU or ReLU in a model without RMS norms.
//! - Router weights are renormalised, and activations are bf16.

pub(crate) mod fields;
mod implied;
mod view;

use serde_json::{Map, Value};

use self::fields::Field;
pub(crate) use self::view::View;
use crate::Error;
use crate::error::{hint, shorten};

type Object = Map<String, Value>;

/// The keys under which multimodal configs nest their language model.
const LANGUAGE_KEYS: [&str; 7] =
    ["thinker_config", "text_config", "llm_config", "language_config", "language_model_config", "lm_config", "llm_cfg"];
/// Parts of the keys of nested models that are something else.
const OTHER_TOWERS: [&str; 11] =
    ["vis", "vit", "image", "video", "audio", "speech", "encoder", "project", "vae", "talker", "code"];

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) model: String,
    /// The dotted path of the language model's section, if it is nested.
    pub(crate) section: Option<String>,
    overrides: Object,
    /// The language model's section, then each object around it.
    levels: Vec<Object>,
    implied: Object,
    /// For each layer, the fields that its tensors show.
    measured: Vec<Object>,
}

impl Config {
    pub(crate) fn new(model: String, top: Object, overrides: Object) -> Result<Self, Error> {
        let (implied, measured) = Default::default();
        let mut config = Self { model, section: None, overrides, levels: vec![top], implied, measured };
        config.descend()?;
        let implied = config.families().find_map(|family| implied::fields(&family));
        config.implied = implied.unwrap_or_default();
        config.check_override_names()?;
        Ok(config)
    }

    /// Moves inwards to the language model's section.
    fn descend(&mut self) -> Result<(), Error> {
        let chosen = self.whole().text(fields::SECTION)?.map(str::to_owned);
        let mut chosen_keys = chosen.as_deref().map(|path| path.split('.').map(str::to_owned));
        let mut path = Vec::new();
        while let Some(key) = match &mut chosen_keys {
            Some(keys) => keys.next(),
            None => self.language_key()?,
        } {
            let Some(Value::Object(inner)) = self.levels[0].shift_remove(&key) else {
                return Err(self.whole().reject(fields::SECTION, "the path of an object in the config"));
            };
            self.levels.insert(0, inner);
            path.push(key);
        }
        self.section = (!path.is_empty()).then(|| path.join("."));
        Ok(())
    }

    fn language_key(&self) -> Result<Option<String>, Error> {
        let level = &self.levels[0];
        let is_sized = |key: &str| level.get(key).and_then(Value::as_object).is_some_and(has_hidden_size);
        let holds_model =
            |key: &str| is_sized(key) || !has_hidden_size(level) && level.get(key).is_some_and(Value::is_object);
        if let Some(key) = LANGUAGE_KEYS.into_iter().find(|key| holds_model(key)) {
            return Ok(Some(key.to_owned()));
        }
        let is_other = |key: &str| !key.contains("decoder") && OTHER_TOWERS.iter().any(|tower| key.contains(tower));
        let mut candidates = level.keys().filter(|key| is_sized(key) && !is_other(key));
        match (candidates.next(), candidates.next()) {
            _ if has_hidden_size(level) => Ok(None),
            (Some(first), Some(second)) => {
                let (second, flag) = (shorten(second), fields::SECTION.flag());
                Err(self.invalid(first, format!("or {second} may be the language model; choose with {flag}")))
            }
            (only, _) => Ok(only.cloned()),
        }
    }

    /// A misspelt `--set` would otherwise change nothing, unnoticed.
    fn check_override_names(&self) -> Result<(), Error> {
        let known = || fields::ALL.iter().flat_map(|field| field.spellings).copied();
        let is_known = |name: &str| known().any(|known| known == name) || name.starts_with("quantization_config.");
        match self.overrides.keys().find(|name| !is_known(name) && at_path(&self.levels[0], name).is_none()) {
            Some(name) => Err(Error::Usage(format!("--set {}: no such field{}", shorten(name), hint(name, known())))),
            None => Ok(()),
        }
    }

    /// The model types and class names that the config gives, innermost first, in lower case with no punctuation.
    pub(crate) fn families(&self) -> impl Iterator<Item = String> {
        self.objects()
            .flat_map(|level| [level.get(fields::MODEL_TYPE.name()).and_then(Value::as_str), class_name(level)])
            .flatten()
            .map(implied::family)
    }

    /// Whether one of the [`families`](Self::families) starts in one of these ways.
    pub(crate) fn is_of(&self, starts: &[&str]) -> bool {
        self.families().any(|family| starts.iter().any(|start| family.starts_with(start)))
    }

    /// Takes a layer's field from its tensors, unless the user has set it or one of the fields that it follows `from`.
    pub(crate) fn measure(&mut self, layer: usize, field: Field, from: &[Field], value: impl Into<Value>) {
        if !from.iter().chain([&field]).any(|&field| self.is_overridden(field)) {
            self.measured.resize(self.measured.len().max(layer + 1), Object::new());
            self.measured[layer].insert(field.name().into(), value.into());
        }
    }

    /// Supplies a field that nothing else gives.
    pub(crate) fn imply(&mut self, field: Field, value: impl Into<Value>) {
        self.implied.entry(field.name()).or_insert(value.into());
    }

    /// The family of the class that an engine runs the language model with.
    pub(crate) fn class(&self) -> Option<String> {
        self.objects().find_map(class_name).map(implied::family).or_else(|| self.families().next())
    }

    fn objects(&self) -> impl Iterator<Item = &Object> {
        std::iter::once(&self.overrides).chain(&self.levels)
    }

    /// The fields of the model as a whole.
    pub(crate) fn whole(&self) -> View<'_> {
        View { config: self, layer: None }
    }

    /// A field of the language model, with the spelling under which it was found. Null means absent, and also hides
    /// any value from a lower source.
    fn find(&self, field: Field) -> Option<(&'static str, &Value)> {
        first_stated([&self.overrides, &self.levels[0], &self.implied], field)
    }

    /// A field that may stand at any level of a nested config.
    pub(crate) fn find_at_any_level(&self, field: Field) -> Option<(&'static str, &Value)> {
        if self.is_overridden(field) {
            return self.find(field);
        }
        self.levels.iter().find_map(|level| first_stated([level], field))
    }

    pub(crate) fn is_overridden(&self, field: Field) -> bool {
        field.spellings.iter().any(|name| self.overrides.contains_key(*name))
    }

    /// Whether the config has the field, even as null.
    pub(crate) fn mentions(&self, field: Field) -> bool {
        field.spellings.iter().any(|name| at_path(&self.levels[0], name).is_some())
    }

    /// Whether the config itself uses this very spelling.
    pub(crate) fn spells(&self, name: &str) -> bool {
        self.levels[0].get(name).is_some_and(|value| !value.is_null())
    }

    /// The overrides whose names start with `prefix`, by the rest of their names.
    pub(crate) fn overrides_under(&self, prefix: &str) -> impl Iterator<Item = (&str, &Value)> {
        self.overrides.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value)))
    }

    pub(crate) fn invalid(&self, field: &str, reason: impl Into<String>) -> Error {
        Error::Invalid { model: self.model.clone(), field: shorten(field), reason: reason.into() }
    }
}

/// Whether a config has the language model's sizes, at the top or under one of the usual keys.
pub(crate) fn describes_a_model(top: &Object) -> bool {
    has_hidden_size(top) || LANGUAGE_KEYS.iter().any(|key| top.contains_key(*key))
}

/// Whether a config states its quantisation, at any level.
pub(crate) fn states_quantization(level: &Object) -> bool {
    let mut nested = LANGUAGE_KEYS.iter().filter_map(|key| level.get(*key)?.as_object());
    // ModelOpt may leave the formats of a mixed checkpoint to its own file.
    let is_whole = |stated: &Value| {
        stated["quant_algo"] != "MIXED_PRECISION"
            || stated["quantized_layers"].is_object()
            || stated["quant_method"] == "fp8"
    };
    first_stated([level], fields::QUANTIZATION).is_some_and(|(_, stated)| is_whole(stated))
        || nested.any(states_quantization)
}

fn has_hidden_size(level: &Object) -> bool {
    first_stated([level], fields::HIDDEN).is_some()
}

fn class_name(level: &Object) -> Option<&str> {
    let architectures = level.get(fields::ARCHITECTURES.name())?;
    architectures.get(0).unwrap_or(architectures).as_str()
}

fn first_stated<const N: usize>(sources: [&Object; N], field: Field) -> Option<(&'static str, &Value)> {
    let stated = |source| field.spellings.iter().filter_map(move |&name| Some((name, at_path(source, name)?)));
    let source = sources.into_iter().find(|&source| stated(source).next().is_some())?;
    stated(source).find(|(_, value)| !value.is_null())
}

fn at_path<'a>(object: &'a Object, path: &str) -> Option<&'a Value> {
    object.get(path).or_else(|| {
        let (first, rest) = path.split_once('.')?;
        at_path(object.get(first)?.as_object()?, rest)
    })
}
