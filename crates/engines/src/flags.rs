//! A server's flags by their long names, from its command line and its YAML file.
//!
//! The engines have hundreds of flags. Only those that are listed here are read, and the rest are passed over.

use std::fs;
use std::io::Read;

use serde_json::{Map, Value};
use tiletune_tunecfg::Engine;

use crate::Error;

/// Real files hold a few dozen lines.
const MOST_CONFIG_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    One,
    List,
    /// JSON, which vLLM also takes field by field, as `--flag.field value`.
    Object,
}
use Takes::*;

/// A flag's long name, then its other spellings.
type Flag = (&'static [&'static str], Takes);

const BOTH: &[Flag] = &[
    (&["config"], One),
    (&["revision"], One),
    (&["dtype"], One),
    (&["quantization", "-q"], One),
    (&["trust-remote-code"], Nothing),
    (&["enable-lora"], Nothing),
    (&["max-lora-rank"], One),
    (&["lora-target-modules"], List),
    (&["ssl-certfile"], One),
    (&["load-format"], One),
];
const VLLM: &[Flag] = &[
    (&["model"], One),
    (&["api-key"], List),
    (&["uds"], One),
    (&["hf-overrides"], Object),
    (&["config-format"], One),
    (&["tensor-parallel-size", "-tp"], One),
    (&["data-parallel-size", "-dp"], One),
    (&["prefill-context-parallel-size", "-pcp"], One),
    (&["enable-expert-parallel", "-ep"], Nothing),
    (&["max-num-batched-tokens"], One),
    (&["max-num-seqs"], One),
    (&["enforce-eager"], Nothing),
    (&["cudagraph-capture-sizes", "cuda-graph-sizes"], List),
    (&["max-cudagraph-capture-size"], One),
    (&["compilation-config", "-cc"], Object),
    (&["speculative-config", "-sc"], Object),
    (&["spec-tokens"], One),
    (&["spec-model"], One),
    (&["kernel-config"], Object),
    (&["moe-backend"], One),
    (&["linear-backend"], One),
    (&["lora-modules"], List),
    (&["max-loras"], One),
    (&["fully-sharded-loras"], Nothing),
    (&["lora-split-k-reduction"], One),
];
const SGLANG: &[Flag] = &[
    (&["model-path", "model"], One),
    (&["api-key"], One),
    (&["admin-api-key"], One),
    (&["json-model-override-args"], Object),
    (&["tp-size", "tensor-parallel-size", "tp"], One),
    (&["dp-size", "data-parallel-size", "dp"], One),
    (&["ep-size", "expert-parallel-size", "ep"], One),
    (&["attn-dp-size"], One),
    (&["moe-dp-size", "moe-data-parallel-size"], One),
    (&["moe-dense-tp-size"], One),
    (&["enable-dp-attention"], Nothing),
    (&["enable-ep-moe"], Nothing),
    (&["disable-shared-experts-fusion"], Nothing),
    (&["chunked-prefill-size"], One),
    (&["max-prefill-tokens"], One),
    (&["max-running-requests"], One),
    (&["disable-cuda-graph", "disable-decode-cuda-graph"], Nothing),
    (&["cuda-graph-bs-decode", "cuda-graph-bs"], List),
    (&["cuda-graph-max-bs-decode", "cuda-graph-max-bs"], One),
    (&["speculative-algorithm"], One),
    (&["speculative-draft-model-path", "speculative-draft-model"], One),
    (&["speculative-num-draft-tokens"], One),
    (&["moe-runner-backend"], One),
    (&["moe-a2a-backend"], One),
    (&["fp8-gemm-backend", "fp8-gemm-runner-backend"], One),
    (&["enable-deterministic-inference"], Nothing),
    (&["lora-paths"], List),
    (&["lora-backend"], One),
    (&["max-lora-chunk-size"], One),
];

#[derive(Clone, Debug)]
pub struct Flags {
    engine: Engine,
    values: Map<String, Value>,
    /// Words that belong to no flag. One may be the model.
    pub loose: Vec<String>,
}

fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| c == '-' || c.is_ascii_alphabetic()))
}

/// Whether a flag that is not listed is named as those that take no value are.
fn is_switch(name: &str) -> bool {
    ["enable-", "disable-", "no-", "skip-", "use-", "async-", "aggregate-", "headless", "omni", "-O"]
        .iter()
        .any(|start| name.starts_with(start))
}

impl Flags {
    pub fn read(engine: Engine, arguments: &[String]) -> Result<Self, Error> {
        let mut flags = Self { engine, values: Map::new(), loose: Vec::new() };
        let mut words = arguments.iter().map(String::as_str).peekable();
        while let Some(word) = words.next() {
            if !is_flag(word) {
                flags.loose.push(word.into());
                continue;
            }
            let (spelt, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let (name, path) = spelt.split_once('.').map_or((spelt, None), |(name, path)| (name, Some(path)));
            let name = name.strip_prefix("--").unwrap_or(name).replace('_', "-");
            let mut next = || words.next_if(|word| !is_flag(word));
            let Some((long, takes, on)) = flags.find(&name) else {
                if attached.is_none() && !is_switch(&name) {
                    next();
                }
                continue;
            };
            let lacking = || Error(format!("the server's {spelt} has no value"));
            let value = match takes {
                Nothing => on.into(),
                List if attached.is_none() => std::iter::from_fn(next).collect(),
                _ => attached.or_else(next).ok_or_else(lacking)?.into(),
            };
            flags.set(long, takes, path, value)?;
        }
        if let Some(path) = flags.text("config") {
            let given = std::mem::take(&mut flags.values);
            flags
                .read_file(&path)
                .map_err(|cause| Error(format!("cannot read the server's --config {path}: {cause}")))?;
            flags.values.extend(given);
        }
        Ok(flags)
    }

    fn read_file(&mut self, path: &str) -> Result<(), Box<dyn std::error::Error>> {
        let mut text = String::new();
        fs::File::open(path)?.take(MOST_CONFIG_BYTES + 1).read_to_string(&mut text)?;
        if text.len() as u64 > MOST_CONFIG_BYTES {
            return Err("it is over the limit of 1 MiB".into());
        }
        let first_line = |cause: serde_saphyr::Error| cause.to_string().lines().next().unwrap_or_default().to_owned();
        let file: Option<Map<String, Value>> = serde_saphyr::from_str(&text).map_err(first_line)?;
        for (key, value) in file.into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            let (name, path) = key.split_once('.').map_or((key.as_str(), None), |(name, path)| (name, Some(path)));
            match self.find(&name.trim_start_matches('-').replace('_', "-")) {
                Some((long, Nothing, on)) => self.set(long, Nothing, None, (is_true(&value) == on).into())?,
                Some((long, takes, _)) => self.set(long, takes, path, value)?,
                None => {}
            }
        }
        Ok(())
    }

    /// A flag's long name, what it takes, and whether this spelling turns it on. Like the engines' parsers, this takes
    /// the start of a name for the whole.
    fn find(&self, name: &str) -> Option<(&'static str, Takes, bool)> {
        let all = || BOTH.iter().chain(if self.engine == Engine::Sglang { SGLANG } else { VLLM });
        let exact = |name: &str| all().find(|(names, _)| names.contains(&name));
        let begun = || {
            let mut begun = all().filter(|(names, _)| names.iter().any(|long| long.starts_with(name)));
            begun.next().filter(|_| !name.starts_with('-') && begun.next().is_none())
        };
        let negated = name.strip_prefix("no-").and_then(exact).filter(|(_, takes)| *takes == Nothing);
        let (names, takes) = negated.or_else(|| exact(name)).or_else(begun)?;
        Some((names[0], *takes, negated.is_none()))
    }

    fn set(&mut self, long: &str, takes: Takes, path: Option<&str>, mut value: Value) -> Result<(), Error> {
        if let (Object, Value::String(text)) = (takes, &value) {
            value = match (serde_json::from_str(text), path) {
                (Ok(parsed), _) => parsed,
                (Err(_), Some(_)) => value,
                (Err(cause), None) => return Err(Error(format!("the server's --{long} is not JSON: {cause}"))),
            };
        }
        let mut place = self.values.entry(long).or_insert(Value::Null);
        for field in path.filter(|_| takes == Object).iter().flat_map(|path| path.split('.')) {
            if !place.is_object() {
                *place = Map::new().into();
            }
            place = &mut place[field.trim_end_matches('+')];
        }
        // `--flag.field+ a,b` adds to a list.
        if let Some(added) = text_of(&value).filter(|_| path.is_some_and(|path| path.ends_with('+'))) {
            let old = place.as_array().cloned().unwrap_or_default();
            value = old.into_iter().chain(added.split(',').map(Value::from)).collect();
        }
        *place = value;
        Ok(())
    }

    /// A flag's value, or with `flag.field` a part of it.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let mut path = name.split('.');
        let flag = self.values.get(path.next()?)?;
        path.try_fold(flag, |value, field| value.get(field)).filter(|value| !value.is_null())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_true)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.items(name).first().and_then(text_of)
    }

    pub fn items(&self, name: &str) -> &[Value] {
        self.get(name).map_or(&[], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
    }

    pub fn size(&self, name: &str) -> Result<Option<u32>, Error> {
        Ok(self.sizes(name)?.first().copied())
    }

    /// As vLLM reads them, `8k` is 8000 and `8K` is 8192.
    pub fn sizes(&self, name: &str) -> Result<Vec<u32>, Error> {
        const MOST: f64 = (1 << 20) as f64;
        let size = |value: &Value| {
            let text = text_of(value).unwrap_or_default().replace('_', "");
            let (digits, unit) = match text.trim().split_at_checked(text.trim().len().saturating_sub(1)) {
                Some((digits, "k")) => (digits, 1e3),
                Some((digits, "K")) => (digits, 1024.0),
                _ => (text.trim(), 1.0),
            };
            let size = digits.parse().ok().map(|number: f64| number * unit);
            let size = size.filter(|size| (1.0..=MOST).contains(size) && size.fract() == 0.0).map(|size| size as u32);
            size.ok_or_else(|| Error(format!("the server's --{name} is {value}, which is no size from 1 to {MOST}")))
        };
        self.items(name).iter().map(size).collect()
    }

    /// These flags, as words that the engine's parser takes.
    pub fn words(&self, names: &[&str]) -> Vec<String> {
        let words = |name: &&str| match self.get(name) {
            None | Some(Value::Bool(false)) => Vec::new(),
            Some(Value::Bool(true)) => vec![format!("--{name}")],
            Some(value) => vec![format!("--{name}"), text_of(value).unwrap_or_else(|| value.to_string())],
        };
        names.iter().flat_map(words).collect()
    }
}

fn is_true(value: &Value) -> bool {
    value == true || value.as_str().is_some_and(|word| ["true", "yes", "on"].contains(&word.to_lowercase().as_str()))
}

fn text_of(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| value.as_number().map(ToString::to_string))
}
