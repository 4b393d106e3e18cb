//! A server's LoRA adapters.

use std::path::Path;

use serde_json::Value;
use tiletune_tunecfg::{Engine, json};

use crate::{Error, Server};

/// What a server's command and its adapters' own configs say of LoRA.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// The names that requests choose adapters by.
    pub names: Vec<String>,
    /// The pool's maximum rank. `None` if it comes from adapters that are not on this disk.
    pub rank: Option<u32>,
    /// SGLang's largest chunk of tokens.
    pub chunk_size: u32,
    /// vLLM's most adapters in one batch.
    pub slots: u32,
    /// Whether vLLM splits both products over the ranks.
    pub fully_sharded: bool,
    /// Whether vLLM runs adapters on a stream of their own.
    pub own_stream: bool,
    /// The modules that are adapted. Empty if all are, or if that is not known.
    pub modules: Vec<String>,
}

/// An adapter's name and path, from `PATH`, `NAME=PATH` or JSON.
fn adapter(given: &Value) -> Option<(String, String)> {
    let Some(text) = given.as_str() else {
        let field = |names: [&str; 2]| names.iter().find_map(|name| given[name].as_str()).map(str::to_owned);
        return field(["name", "lora_name"]).zip(field(["path", "lora_path"]));
    };
    if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
        return adapter(&object);
    }
    let (name, path) = text.split_once('=').unwrap_or((text, text));
    Some((name.into(), path.into()))
}

fn words(items: &[Value]) -> impl Iterator<Item = String> {
    items.iter().filter_map(Value::as_str).map(|module| module.rsplit('.').next().unwrap_or(module).to_owned())
}

impl Server {
    /// `None` for a server without LoRA.
    pub fn lora(&self) -> Result<Option<Lora>, Error> {
        let given = [self.flags.items("lora-paths"), self.flags.items("lora-modules")].concat();
        if given.is_empty() && !self.flags.is_on("enable-lora") {
            return Ok(None);
        }
        let unreadable = |given| Error(format!("the server's adapter {given} has no name and path"));
        let adapters = given.iter().map(|given| adapter(given).ok_or_else(|| unreadable(given)));
        let (names, paths): (Vec<_>, Vec<_>) = adapters.collect::<Result<_, _>>()?;
        let config = |path: &String| Some(json::read(&Path::new(path).join("adapter_config.json")).ok()?.value);
        let configs: Vec<Value> = paths.iter().map(config).collect::<Option<_>>().unwrap_or_default();

        let own_rank = configs.iter().filter_map(|config| u32::try_from(config["r"].as_u64()?).ok()).max();
        let usual_rank = if self.engine() == Engine::Sglang { own_rank } else { Some(16) };
        let mut modules: Vec<String> = words(self.flags.items("lora-target-modules")).collect();
        // vLLM launches its kernels for every layer, whichever its adapters have weights for.
        if modules.is_empty() && self.engine() == Engine::Sglang {
            let lists: Option<Vec<_>> = configs.iter().map(|config| config["target_modules"].as_array()).collect();
            modules.extend(lists.into_iter().flatten().flat_map(|list| words(list)));
        }
        if modules.iter().any(|module| module.starts_with("all")) {
            modules.clear();
        }
        Ok(Some(Lora {
            names,
            rank: self.flags.size("max-lora-rank")?.or(usual_rank),
            chunk_size: self.flags.size("max-lora-chunk-size")?.unwrap_or(16),
            slots: self.flags.size("max-loras")?.unwrap_or(1),
            fully_sharded: self.flags.is_on("fully-sharded-loras"),
            own_stream: self.variable("VLLM_LORA_ENABLE_DUAL_STREAM").is_some_and(|value| value.trim() != "0"),
            modules,
        }))
    }
}

impl Lora {
    /// The chunk sizes that SGLang will use.
    pub fn chunk_sizes(&self) -> Vec<u32> {
        let mut sizes = [16, 32, 128].map(|size| size.min(self.chunk_size).max(16)).to_vec();
        sizes.dedup();
        sizes
    }

    /// Whether a layer that fuses these modules is adapted.
    pub fn adapts(&self, modules: &[&str]) -> bool {
        self.modules.is_empty() || self.modules.iter().any(|module| modules.contains(&module.as_str()))
    }
}
