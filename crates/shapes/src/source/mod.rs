//! From what `--model` names to a config.

#[cfg(feature = "hub")]
mod hub;
mod presets;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tiletune_tunecfg::json::{self, Document, Quirk};

use self::presets::{PRESETS, Preset};
use crate::Error;
use crate::config::{self, fields};
use crate::error::{hint, nearest, shorten};

const CONFIG: &str = "config.json";
/// Where BAGEL keeps the language model that vllm-omni reads.
const LLM_CONFIG: &str = "llm_config.json";
/// The config of a folder in Mistral's own format.
const PARAMS: &str = "params.json";
/// Where ModelOpt, and early GPTQ and AWQ tools, state a quantisation that the config does not.
const QUANT_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];

/// A model's config, with its companion files folded in.
#[derive(Debug, Default)]
pub(crate) struct Found {
    pub(crate) name: String,
    pub(crate) config: Map<String, Value>,
    pub(crate) quirks: Vec<Quirk>,
    pub(crate) notes: Vec<String>,
    /// Where its checkpoint would be.
    pub(crate) folder: Option<PathBuf>,
}

impl Found {
    pub(crate) fn from_document(name: &str, document: Document) -> Result<Self, Error> {
        let Value::Object(config) = document.value else {
            return Err(not_found(name, "its config is not a JSON object"));
        };
        Ok(Self { name: name.replace(char::is_control, " "), config, quirks: document.quirks, ..Self::default() })
    }

    fn from_preset(preset: &Preset) -> Self {
        Self { name: preset.name.to_owned(), config: preset.config(), ..Self::default() }
    }

    /// Reads a model's files through `read`, asking only for those that matter. `None` if it has no config.
    fn from_files(
        name: &str,
        mut read: impl FnMut(&str) -> Result<Option<Document>, Error>,
    ) -> Result<Option<Self>, Error> {
        let main = read(CONFIG)?.map(|document| Self::from_document(name, document)).transpose()?;
        let is_bagel = |main: &Self| main.config.get(fields::MODEL_TYPE.name()).is_some_and(|name| name == "bagel");
        let language = match &main {
            Some(main) if config::describes_a_model(&main.config) && !is_bagel(main) => None,
            _ => read(LLM_CONFIG)?,
        };
        let mut found = match (main, language) {
            (None, None) => {
                let mut found = read(PARAMS)?.map(|document| Self::from_document(name, document)).transpose()?;
                if let Some(found) = &mut found {
                    found.config.entry(fields::MODEL_TYPE.name()).or_insert("mistral".into());
                }
                return Ok(found);
            }
            (Some(main), None) => main,
            (main, Some(language)) => {
                let mut found = Self::from_document(name, language)?;
                let language = std::mem::replace(&mut found.config, main.unwrap_or_default().config);
                found.config.insert("llm_config".into(), language.into());
                found.config.insert(fields::MOT.name().into(), true.into());
                found
            }
        };
        for file in QUANT_FILES {
            if !config::states_quantization(&found.config)
                && let Some(document) = read(file)?
            {
                found.config.insert(fields::QUANTIZATION.name().into(), document.value);
            }
        }
        Ok(Some(found))
    }
}

pub(crate) fn preset_names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|preset| preset.name)
}

pub(crate) fn find(source: &str) -> Result<Found, Error> {
    let path = Path::new(source);
    if let Some(found) = on_disk(source, path)? {
        return Ok(found);
    }
    if let Some(preset) = PRESETS.iter().find(|preset| preset.is_called(source)) {
        return Ok(Found::from_preset(preset));
    }
    if path.is_dir() {
        return Err(not_found(source, &format!("the folder has no {CONFIG} or {PARAMS}")));
    }
    if !is_hub_id(source) {
        return Err(not_found(source, &format!("there is no such file or folder, and {}", suggestion(source))));
    }
    // A few hub ids, such as gpt2, have no owner, but a near miss of a preset is not worth a request.
    if !source.contains('/') && nearest(source, preset_names()).is_some() {
        return Err(not_found(source, &suggestion(source)));
    }

    let stand_in = PRESETS.iter().find(|preset| preset.hub_ids.iter().any(|id| id.eq_ignore_ascii_case(source)));
    match (from_hub(source), stand_in) {
        (Err(error @ Error::Hub { .. }), Some(preset)) => Ok(Found {
            notes: vec![format!("using the preset {} ({error})", preset.name)],
            ..Found::from_preset(preset)
        }),
        (Err(Error::Hub { reason, .. }), None) if !source.contains('/') => {
            Err(not_found(source, &format!("{} As a hub id: {reason}", suggestion(source))))
        }
        (result, _) => result,
    }
}

fn on_disk(source: &str, path: &Path) -> Result<Option<Found>, Error> {
    let file_name = path.file_name().and_then(|name| name.to_str());
    let folder = match path.parent() {
        _ if path.is_dir() => path,
        _ if !path.exists() => return Ok(None),
        Some(folder) if matches!(file_name, Some(CONFIG | LLM_CONFIG | PARAMS)) => folder,
        _ => return Found::from_document(source, json::read(path)?).map(Some),
    };
    let found = Found::from_files(source, |file| match json::read(&folder.join(file)) {
        _ if file == CONFIG && matches!(file_name, Some(LLM_CONFIG | PARAMS)) => Ok(None),
        Err(error) if error.is_not_found() => Ok(None),
        document => Ok(Some(document?)),
    })?;
    Ok(found.map(|found| Found { folder: Some(folder.to_owned()), ..found }))
}

/// Whether `source` is `[OWNER/]NAME[@REVISION]`, in characters that are safe in a URL and in a cache path.
fn is_hub_id(source: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
    source.len() <= 240
        && !id.ends_with(".json")
        && id.split('/').count() <= 2
        && id.split('/').chain(revision.split('/')).all(is_plain)
}

#[cfg(feature = "hub")]
fn from_hub(id: &str) -> Result<Found, Error> {
    hub::Hub::new(hf_hub::HFClient::builder(), |name| std::env::var(name).ok()).find(id)
}

#[cfg(not(feature = "hub"))]
fn from_hub(id: &str) -> Result<Found, Error> {
    let reason = format!("this build lacks the `hub` feature; give the path of the model's {CONFIG}");
    Err(Error::Hub { model: id.to_owned(), reason })
}

fn suggestion(source: &str) -> String {
    let all = preset_names().collect::<Vec<_>>().join(", ");
    format!("it is not a preset ({all}){}", hint(source, preset_names()))
}

fn not_found(source: &str, reason: &str) -> Error {
    Error::NotFound {
        model: if source.len() > 1024 { shorten(source) } else { source.to_owned() },
        reason: reason.to_owned(),
    }
}
