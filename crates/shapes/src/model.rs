//! A model, and the questions that it answers.

use std::sync::Arc;

use serde_json::Value;
use tiletune_tunecfg::json::{self, Quirk};

use crate::checkpoint::Checkpoint;
use crate::config::{Config, fields};
use crate::layers::stack::{self, Stack};
use crate::layers::{self, Scope};
use crate::quant::{Online, Scheme};
use crate::source::{self, Found};
use crate::{
    ActivationDtype, Conventions, Error, LayerKind, Linear, MoeLayer, Overrides, Parallel, Quantization, Scales,
};

/// A language model's sizes, from which the shapes of any rank follow.
///
/// Loading checks little. Each question reads only the fields that it needs, so a gap or a fault elsewhere in the
/// config does not stop it.
#[derive(Debug, Clone)]
pub struct Model {
    config: Config,
    checkpoint: Arc<Checkpoint>,
    forced_scheme: Option<Arc<Scheme>>,
    online: Option<Online>,
    quirks: Vec<Quirk>,
    notes: Vec<String>,
}

impl Model {
    /// The model that `--model` names: a config file, a folder, one of the [`presets`](Self::presets) or, with the
    /// `hub` feature, a hub id such as `Qwen/Qwen3-8B` or `Qwen/Qwen3-8B@REVISION`. They are tried in that order.
    pub fn load(source: &str, overrides: &Overrides) -> Result<Self, Error> {
        Self::new(source::find(source)?, overrides)
    }

    /// The model that the contents of a `config.json` describe. `name` is for messages.
    pub fn from_json(name: &str, bytes: impl AsRef<[u8]>, overrides: &Overrides) -> Result<Self, Error> {
        Self::new(Found::from_document(name, json::decode(bytes.as_ref())?)?, overrides)
    }

    /// A model with no config, described by `overrides` alone.
    pub fn from_overrides(overrides: &Overrides) -> Result<Self, Error> {
        Self::new(Found { name: "custom model".into(), ..Found::default() }, overrides)
    }

    /// The names of the built-in models, which need no file and no network.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        source::preset_names()
    }

    fn new(found: Found, overrides: &Overrides) -> Result<Self, Error> {
        let (mut config, mut notes) = (Config::new(found.name, found.config, overrides.to_fields()?)?, found.notes);
        let checkpoint = found.folder.map(|folder| Checkpoint::read(&folder, &mut notes)).unwrap_or_default();
        checkpoint.measure(&mut config);
        Ok(Self {
            config,
            checkpoint: checkpoint.into(),
            forced_scheme: None,
            online: None,
            quirks: found.quirks,
            notes,
        })
    }

    /// The same model as a server loads it with `--quantization METHOD`. Some methods quantise a 16-bit checkpoint,
    /// others only name the loader of a quantised one, and one that contradicts the checkpoint is an error.
    pub fn loaded_with(self, method: &str) -> Result<Self, Error> {
        Ok(Self { online: Online::new(method, Scheme::read(&self.config, &self.checkpoint)?.main())?, ..self })
    }

    /// The same model with every layer stored in this way (`None`: unquantised), whatever its config says.
    #[must_use]
    pub fn with_quantization(self, quantization: Option<Quantization>) -> Self {
        Self { forced_scheme: Some(Arc::new(Scheme::forced(quantization))), ..self }
    }

    /// The preset's name, or the hub id or path as given. It is not fit for use in a file name.
    pub fn name(&self) -> &str {
        &self.config.model
    }

    /// The dotted path of the language model's fields in the config, if they are nested.
    pub fn section(&self) -> Option<&str> {
        self.config.section.as_deref()
    }

    /// What was tolerated in reading the config that an engine could not load.
    pub fn quirks(&self) -> impl Iterator<Item = Quirk> {
        self.quirks.iter().copied().filter(|quirk| quirk.kind.stops_loader())
    }

    /// What the user should be told about the answers, one line each: a preset that stood in for the hub, or layers of
    /// an unknown design that [`linear_layers`](Self::linear_layers) leaves out.
    pub fn notes(&self) -> Vec<String> {
        let omitted = layers::omissions(&self.config, self.scheme().ok().as_deref());
        self.notes.iter().cloned().chain(omitted).collect()
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> Result<u32, Error> {
        let whole = self.config.whole();
        whole.narrow(whole.size(fields::HIDDEN)?, "the hidden size")
    }

    /// Whether its MLPs compute `silu(gate) * up`, with no clamp.
    #[doc(hidden)]
    pub fn uses_plain_silu(&self) -> bool {
        layers::mlp::expert_activation(self.config.whole()).is_ok_and(|name| name == "silu")
    }

    /// The number of decoder layers.
    pub fn num_layers(&self) -> Result<u32, Error> {
        let whole = self.config.whole();
        stack::layer_count(whole)?.map(|count| count as u32).ok_or_else(|| whole.missing(fields::LAYERS))
    }

    /// The type that the model is served in: fp16 if the config says so, and otherwise bf16.
    pub fn activation_dtype(&self) -> Result<ActivationDtype, Error> {
        match self.config.find_at_any_level(fields::DTYPE) {
            None => Ok(ActivationDtype::Bf16),
            Some((name, value)) => {
                let dtype = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                ActivationDtype::for_checkpoint(&dtype)
                    .map_err(|error| self.config.invalid(name, format!("has an {error}")))
            }
        }
    }

    /// How the model is quantised, if it is. Each layer says for itself whether it is among those that are.
    pub fn quantization(&self) -> Result<Option<Quantization>, Error> {
        Ok(self.scheme()?.main())
    }

    /// Whether any layer has routed experts.
    pub fn is_moe(&self) -> Result<bool, Error> {
        Ok(Stack::read(&self.config)?.layers().any(|(_, layer)| layer.experts))
    }

    /// Whether the model is a Mixture-of-Transformers, such as BAGEL, with separate weights for text and image tokens.
    pub fn is_mot(&self) -> bool {
        match self.config.find_at_any_level(fields::MOT) {
            Some((_, stated)) => *stated == Value::Bool(true),
            None => {
                self.config.families().any(|family| family.starts_with("bagel"))
                    || matches!(self.config.whole().text(fields::LAYER_CLASS), Ok(Some(class)) if class.contains("MoT"))
            }
        }
    }

    /// One rank's linear layers, in the order of [`LayerKind`]. Routed experts, routers, embeddings, draft layers and
    /// vision towers are not among them.
    pub fn linear_layers(&self, parallel: Parallel) -> Result<Vec<Linear>, Error> {
        layers::linear_layers(&self.config, &*self.scheme()?, parallel, Scope::Everything, None)
    }

    /// The [`linear_layers`](Self::linear_layers) as an engine runs them: without a shared expert that it fuses, and
    /// unquantised where it converts a layer as it loads. A split through a scale block is refused as it refuses it.
    pub fn served_layers(&self, parallel: Parallel, conventions: Conventions) -> Result<Vec<Linear>, Error> {
        layers::linear_layers(
            &self.config,
            &*self.scheme_on(conventions)?,
            parallel,
            Scope::Everything,
            Some(conventions),
        )
    }

    /// The linear layers that LoRA adapts: those of attention, of gated delta networks, of Nemotron-H's Mamba mixers
    /// and of the dense MLP. An adapter shrinks from a layer's `k` and expands to its `n`, slice by slice.
    pub fn lora_layers(&self, parallel: Parallel) -> Result<Vec<Linear>, Error> {
        use LayerKind::*;
        let mut layers = layers::linear_layers(&self.config, &*self.scheme()?, parallel, Scope::Trunk, None)?;
        layers.retain(|layer| match layer.kind {
            // SGLang cannot size an adapter for Qwen3-Next's, whose slices are interleaved.
            GdnQkvz | GdnOut => !self.config.is_of(&["qwen3next"]),
            MambaIn | MambaOut => self.config.is_of(&["nemotronh"]),
            kind => matches!(kind, Qkv | QkvA | QB | O | GateUp | Up | Down),
        });
        // Of a Mamba mixer's input only the gate and the values are adapted.
        for layer in layers.iter_mut().filter(|layer| layer.kind == MambaIn) {
            layer.slices.truncate(2);
            layer.n = layer.slices.iter().sum();
        }
        Ok(layers)
    }

    /// The linear layers that route tokens by modality in a Mixture-of-Transformers: `qkv` and `o`. Any model with
    /// those layers can stand in for one.
    pub fn mot_layers(&self, parallel: Parallel) -> Result<Vec<Linear>, Error> {
        let mut layers = layers::linear_layers(&self.config, &*self.scheme()?, parallel, Scope::Attention, None)?;
        layers.retain(|layer| matches!(layer.kind, LayerKind::Qkv | LayerKind::O));
        Ok(layers)
    }

    /// The shapes that the ranks' expert layers take; none for a dense model.
    ///
    /// There is usually one. There are more when layers differ in size or format, or when the experts do not divide evenly and some
    /// ranks hold an extra one, in which case the larger shape comes first.
    pub fn moe_layers(&self, parallel: Parallel, conventions: Conventions) -> Result<Vec<MoeLayer>, Error> {
        layers::moe_layers(&self.config, &*self.scheme_on(conventions)?, parallel, conventions)
    }

    fn scheme_on(&self, conventions: Conventions) -> Result<Arc<Scheme>, Error> {
        self.online.as_ref().filter(|_| conventions == Conventions::Sglang).map_or(Ok(()), Online::check_on_sglang)?;
        self.scheme()
    }

    fn scheme(&self) -> Result<Arc<Scheme>, Error> {
        let Some(forced) = &self.forced_scheme else {
            let mut scheme = Scheme::read(&self.config, &self.checkpoint)?;
            scheme.online = self.online.clone();
            return Ok(Arc::new(scheme));
        };
        match forced.main().map(|quantization| quantization.scales) {
            Some(Scales::Group(0) | Scales::Block([0, _] | [_, 0])) => {
                Err(Error::Usage("a scale block or group must be at least 1 wide".into()))
            }
            _ => Ok(Arc::clone(forced)),
        }
    }
}
