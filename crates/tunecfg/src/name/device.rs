//! How each consumer spells a device in a file name.

use crate::error::excerpt;
use crate::{Engine, Error, FileName};

/// The device's name as it appears in `name`. One that could lead out of a folder is refused.
pub(super) fn spell(name: &FileName, engine: Engine, raw: &str) -> Result<String, Error> {
    let spelt = match engine {
        Engine::Vllm if matches!(name, FileName::VllmLora { .. }) => raw.replace([' ', '-'], "_"),
        Engine::Vllm => {
            let joined = join_runs(raw, |c| c.is_whitespace() || c == '/');
            let is_h200 = joined.split('_').any(|word| word == "H200");
            if is_h200 && matches!(name, FileName::FusedMoe { .. }) { "NVIDIA_H200".to_owned() } else { joined }
        }
        Engine::Sglang => raw.replace(' ', "_"),
        Engine::VllmOmni => {
            let kept: String = raw.chars().filter(char::is_ascii_alphanumeric).collect();
            let model = ["NVIDIA", "AMD"].iter().fold(&*kept, |rest, maker| rest.strip_prefix(maker).unwrap_or(rest));
            if model.contains("A800") { model.replace("A800", "A100") } else { model.replace("H800", "H100") }
        }
        Engine::Native => join_runs(raw, |c| c == '_' || !is_plain(c)).trim_matches('_').to_owned(),
    };
    if spelt.is_empty() || raw.trim().is_empty() {
        return Err(Error::name(engine, "the device name is empty"));
    }
    match spelt.chars().find(|&c| c.is_control() || matches!(c, '/' | '\\' | ',' | '=')) {
        Some(c) => Err(Error::name(engine, format!("the device name {:?} contains {c:?}", excerpt(raw)))),
        None => Ok(spelt),
    }
}

/// Whether a character may appear in a part of a native name.
pub(super) fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

/// Replaces each run of separators by one `_`.
fn join_runs(text: &str, is_separator: fn(char) -> bool) -> String {
    let mut joined = String::with_capacity(text.len());
    let mut in_run = false;
    for c in text.chars() {
        match (is_separator(c), in_run) {
            (false, _) => joined.push(c),
            (true, false) => joined.push('_'),
            (true, true) => {}
        }
        in_run = is_separator(c);
    }
    joined
}
