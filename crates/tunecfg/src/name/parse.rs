//! From a file's name back to what it is for.

use std::str::FromStr;

use super::NATIVE_PREFIX;
use crate::error::excerpt;
use crate::{Dtype, Engine, Error, ExpertProduct, FileName, LoraKernel};

impl FileName {
    /// The inverse of [`render`](Self::render): what a file is for, and the device as its name spells it.
    ///
    /// It succeeds only for a name that `engine` could look for, and otherwise says why the engine never does.
    pub fn parse(engine: Engine, file_name: &str) -> Result<(Self, String), Error> {
        let (name, device) = split(engine, file_name).map_err(|reason| Error::name(engine, reason))?;
        let formed = name.render(engine, device)?;
        if formed != file_name {
            return Err(Error::name(engine, format!("it would look for {formed:?} instead")));
        }
        Ok((name, device.to_owned()))
    }
}

/// Reads the parts of a name in any engine's spelling. Whether this engine spells them so is checked by rendering.
fn split(engine: Engine, file_name: &str) -> Result<(FileName, &str), String> {
    let stem = file_name.strip_suffix(".json").ok_or("the name does not end in .json")?;
    if let Some(native) = stem.strip_prefix(NATIVE_PREFIX) {
        let (head, device) = native.rsplit_once(",device=").ok_or("the name has no device= tag")?;
        let mut parts = head.split(',');
        let family = parts.next().unwrap_or_default();
        return Ok((FileName::native(family, parts.map(|tag| tag.split_once('=').unwrap_or((tag, "")))), device));
    }

    let endings = [
        ("_FUSED_MOE_LORA_W13_SHRINK", LoraKernel::Shrink, true, Some(ExpertProduct::W13)),
        ("_FUSED_MOE_LORA_W13_EXPAND", LoraKernel::Expand, true, Some(ExpertProduct::W13)),
        ("_FUSED_MOE_LORA_W2_SHRINK", LoraKernel::Shrink, true, Some(ExpertProduct::W2)),
        ("_FUSED_MOE_LORA_W2_EXPAND", LoraKernel::Expand, true, Some(ExpertProduct::W2)),
        ("_SHRINK", LoraKernel::Shrink, true, None),
        ("_EXPAND_TRUE", LoraKernel::Expand, true, None),
        ("_EXPAND_FALSE", LoraKernel::Expand, false, None),
    ];
    for (ending, kernel, adds, experts) in endings {
        if let Some(device) = stem.strip_suffix(ending) {
            return Ok((FileName::VllmLora { kernel, adds, experts }, device));
        }
    }

    let (stem, down) = stem.strip_suffix("_down").map_or((stem, false), |stem| (stem, true));
    let mut tags = Tags(stem);
    let (name, device) = if stem.starts_with("E=") {
        let (experts, n, device) = (tags.size("E")?, tags.size("N")?, tags.required("device_name")?);
        let (dtype, block_shape) = (tags.dtype()?, tags.block_shape()?);
        let per_channel = tags.optional("per_channel_quant").is_some();
        let packed = engine == Engine::Sglang && dtype == Dtype::Int4W4a16;
        let width = if packed { n.checked_mul(2).ok_or("N is too large")? } else { n };
        (FileName::FusedMoe { experts, width, dtype, block_shape, per_channel, down }, device)
    } else if stem.starts_with("N=") {
        let (n, k, device) = (tags.size("N")?, tags.size("K")?, tags.required("device_name")?);
        let dtype = tags.required("dtype")?;
        if dtype != Dtype::Fp8W8a8.as_str() {
            return Err(format!("dtype={} is not the block FP8 kernel's tag", excerpt(dtype)));
        }
        (FileName::W8a8 { n, k, block_shape: tags.block_shape()?.ok_or("the name has no block_shape= tag")? }, device)
    } else if stem.starts_with("device_name=") {
        let device = tags.required("device_name")?;
        (FileName::Mot { dtype: tags.dtype()? }, device)
    } else {
        let (kernel, rest) = match stem.split_once(',') {
            Some(("lora_shrink", rest)) => (LoraKernel::Shrink, rest),
            Some(("lora_expand", rest)) => (LoraKernel::Expand, rest),
            _ => return Err("the name is not that of a fused MoE, W8A8, LoRA, MoT or native file".into()),
        };
        tags = Tags(rest);
        let (k, rank, slices) = (tags.size("K")?, tags.size("R")?, tags.size("S")?);
        (FileName::Lora { kernel, k, rank, slices }, tags.required("device")?)
    };
    match tags.0 {
        "" => Ok((name, device)),
        rest => Err(format!("this kernel's names never have {:?} there", excerpt(rest))),
    }
}

/// The `key=value` tags that are still to be read.
struct Tags<'a>(&'a str);

impl<'a> Tags<'a> {
    /// The next tag's value, if it has this key.
    fn optional(&mut self, key: &str) -> Option<&'a str> {
        let rest = self.0.strip_prefix(key)?.strip_prefix('=')?;
        let end = if rest.starts_with('[') { rest.find(']').map(|at| at + 1) } else { rest.find(',') };
        let (value, rest) = rest.split_at(end.unwrap_or(rest.len()));
        self.0 = rest.strip_prefix(',').unwrap_or(rest);
        Some(value)
    }

    fn required(&mut self, key: &str) -> Result<&'a str, String> {
        self.optional(key).ok_or_else(|| format!("the name has no {key}= tag where one belongs"))
    }

    fn size(&mut self, key: &str) -> Result<u32, String> {
        let value = self.required(key)?;
        size(value).ok_or_else(|| format!("{key}={:?} is not a size", excerpt(value)))
    }

    fn dtype(&mut self) -> Result<Dtype, String> {
        let Some(tag) = self.optional("dtype") else { return Ok(Dtype::W16a16) };
        tag.parse().map_err(|_| format!("its loader never forms the dtype tag {:?}", excerpt(tag)))
    }

    fn block_shape(&mut self) -> Result<Option<[u32; 2]>, String> {
        let Some(value) = self.optional("block_shape") else { return Ok(None) };
        let pair = value.trim_matches(['[', ']']).split_once(',');
        let shape = pair.and_then(|(n, k)| Some([size(n)?, size(k)?]));
        shape.map(Some).ok_or_else(|| format!("block_shape={:?} is not two sizes", excerpt(value)))
    }
}

fn size(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|&size| size > 0)
}

/// Letter case is ignored, and `_` may stand for `-`.
impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let word = text.replace('_', "-");
        Self::ALL.iter().copied().find(|engine| engine.as_str().eq_ignore_ascii_case(&word)).ok_or_else(|| {
            Error::unknown("engine", text, &Self::ALL.iter().map(|engine| engine.as_str()).collect::<Vec<_>>())
        })
    }
}
