//! Reading the quantisation configs that the various tools write.

use serde_json::{Map, Value};

use super::QuantFormat::{self, *};
use super::modules::Modules;
use super::{Quantization, Scales, Scheme};
use crate::config::{Config, fields};
use crate::error::shorten;
use crate::{Error, MAX_SIZE};

const IGNORE_KEYS: [&str; 6] =
    ["ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude", "llm_int8_skip_modules"];
/// The most differently quantised sets of layers accepted. Real configs have a handful.
const MAX_GROUPS: usize = 64;

impl Scheme {
    pub(crate) fn read(config: &Config) -> Result<Self, Error> {
        let mut stated = match config.find_at_any_level(fields::QUANTIZATION) {
            None => Map::new(),
            Some((_, Value::Object(object))) => object.clone(),
            Some((name, _)) => return Err(config.invalid(name, "must be an object, or null")),
        };
        stated.extend(config.overrides_under("quantization_config.").map(|(key, value)| (key.into(), value.clone())));
        if stated.is_empty() {
            return Ok(Self::default());
        }
        // ModelOpt's own file wraps the same fields once more.
        if let Some(Value::Object(inner)) = stated.shift_remove("quantization") {
            stated = inner.into_iter().chain(stated).collect();
        }
        let stated = Value::Object(stated);
        let top = Reader { config, object: &stated };

        let mut scheme = Self::default();
        IGNORE_KEYS.iter().flat_map(|key| top.words(key)).for_each(|entry| scheme.ignored.add(entry));
        for pattern in top.members("dynamic").filter_map(|(rule, _)| rule.strip_prefix("-:")) {
            scheme.ignored.add(&format!("re:{pattern}"));
        }
        if top.members("quantized_layers").next().is_some() {
            for (name, layer) in top.members("quantized_layers") {
                scheme.target(top, [name], layer.model_opt()?)?;
            }
        } else if stated["config_groups"].is_object() && stated["quant_algo"].is_null() {
            for (_, group) in top.members("config_groups") {
                let quantization = group.compressed_tensors()?;
                if group.words("targets").all(|target| target != "Linear") && group.words("targets").next().is_some() {
                    scheme.target(top, group.words("targets"), quantization)?;
                } else if scheme.general.is_none() {
                    scheme.general = quantization;
                }
            }
        } else if stated["quant_method"] == "experts_int8" {
            scheme.target(top, ["experts"], Some(Quantization::new(Int8W8a16, Scales::Channel)))?;
        } else {
            scheme.general = top.by_method()?;
        }
        Ok(scheme)
    }

    fn target<'a>(
        &mut self,
        reader: Reader,
        entries: impl IntoIterator<Item = &'a str>,
        quantization: Option<Quantization>,
    ) -> Result<(), Error> {
        let Some(quantization) = quantization else { return Ok(()) };
        let index = self.targeted.iter().position(|(_, known)| *known == quantization).unwrap_or_else(|| {
            self.targeted.push((Modules::default(), quantization));
            self.targeted.len() - 1
        });
        if index == MAX_GROUPS {
            let reason = format!("has more than the limit of {MAX_GROUPS} different quantisations");
            return Err(reader.config.invalid(fields::QUANTIZATION.name(), reason));
        }
        entries.into_iter().for_each(|entry| self.targeted[index].0.add(entry));
        Ok(())
    }
}

/// An object somewhere in a quantisation config.
#[derive(Clone, Copy)]
struct Reader<'a> {
    config: &'a Config,
    object: &'a Value,
}

impl<'a> Reader<'a> {
    fn by_method(self) -> Result<Option<Quantization>, Error> {
        let plain = |format, scales| Ok(Some(Quantization::new(format, scales)));
        let has = |key: &str| !self.object[key].is_null();
        match self.word("quant_method").as_str() {
            _ if has("quant_algo") => self.model_opt(),
            "fp8" if has("weight_block_size") => plain(Fp8W8a8, self.block("weight_block_size")?),
            "fp8" => plain(Fp8W8a8, Scales::Tensor),
            "fbgemm_fp8" | "w8a8_fp8" | "ptpc_fp8" => plain(Fp8W8a8, Scales::Channel),
            "w8a8_int8" => plain(Int8W8a8, Scales::Channel),
            "blockwise_int8" => plain(Int8W8a8, self.block("weight_block_size")?),
            "awq" | "awq_marlin" => self.weight_only(self.object["zero_point"] != false),
            "gptq" | "gptq_marlin" | "auto-round" | "auto_round" | "moe_wna16" => {
                self.weight_only(self.is_asymmetric())
            }
            "quark" => self.at("global_quant_config").quark(),
            "mxfp4" => plain(Other("mxfp4".into()), Scales::Group(32)),
            // Configs older than `quant_method`, and those that quantise only the KV cache.
            "" if has("bits") || has("w_bit") => self.weight_only(self.is_asymmetric()),
            "" if has("load_in_4bit") || has("load_in_8bit") => plain(Other("bitsandbytes".into()), Scales::Unknown),
            "" | "modelopt" | "compressed-tensors" if has("kv_cache_quant_algo") || has("kv_cache_scheme") => Ok(None),
            "" => Err(self.reject("quant_method", "the name of a method, such as fp8")),
            other => plain(Other(shorten(other)), Scales::Unknown),
        }
    }

    fn is_asymmetric(self) -> bool {
        self.object["sym"] == false || self.object["zero_point"] == true
    }

    /// GPTQ, AWQ and their kin.
    fn weight_only(self, zero_points: bool) -> Result<Option<Quantization>, Error> {
        let either = |usual, old| if self.object[old].is_null() { usual } else { old };
        let group_key = either("group_size", "q_group_size");
        let scales = if self.object[group_key] == -1 { Scales::Channel } else { Scales::Group(self.size(group_key)?) };
        Ok(Some(Quantization {
            format: number_format("int", self.size(either("bits", "w_bit"))?, 16),
            scales,
            zero_points,
        }))
    }

    fn model_opt(self) -> Result<Option<Quantization>, Error> {
        let (format, scales) = match self.word("quant_algo").as_str() {
            "" | "none" => return Ok(None),
            "fp8" => (Fp8W8a8, Scales::Tensor),
            "fp8_per_channel_per_token" => (Fp8W8a8, Scales::Channel),
            "fp8_pb_wo" | "fp8_block_scales" => (Fp8W8a8, Scales::Block([128, 128])),
            "w8a8_sq_per_channel" => (Int8W8a8, Scales::Channel),
            "w8a16" => (Int8W8a16, Scales::Channel),
            "w4a16_awq" => (Int4W4a16, Scales::Group(self.size("group_size")?)),
            "nvfp4" => (Other("nvfp4".into()), Scales::Group(16)),
            other => (Other(shorten(other)), Scales::Unknown),
        };
        Ok(Some(Quantization { format, scales, zero_points: self.object["has_zero_point"] == true }))
    }

    /// One of compressed-tensors' `config_groups`.
    fn compressed_tensors(self) -> Result<Option<Quantization>, Error> {
        let (weights, activations) = (self.at("weights"), self.at("input_activations"));
        if weights.object.is_null() {
            return Ok(None);
        }
        let scales = match weights.word("strategy").as_str() {
            "channel" => Scales::Channel,
            "block" => weights.block("block_structure")?,
            "group" | "tensor_group" => Scales::Group(weights.size("group_size")?),
            "" if weights.object["group_size"] == -1 => Scales::Channel,
            "" if !weights.object["group_size"].is_null() => Scales::Group(weights.size("group_size")?),
            "" | "tensor" => Scales::Tensor,
            _ => return Err(weights.reject("strategy", "tensor, channel, group or block")),
        };
        let activation_bits = if activations.object.is_null() { 16 } else { activations.size("num_bits")? };
        let number = if weights.word("type") == "float" { "fp" } else { "int" };
        let format = match (number, weights.size("num_bits")?, scales) {
            ("fp", 4, Scales::Group(16)) => Other("nvfp4".into()),
            ("fp", bits, Scales::Group(32)) => Other(format!("mxfp{bits}")),
            (_, bits, _) => number_format(number, bits, activation_bits),
        };
        Ok(Some(Quantization { format, scales, zero_points: weights.object["symmetric"] == false }))
    }

    fn quark(self) -> Result<Option<Quantization>, Error> {
        let weight = self.at("weight");
        let activation_bits = if self.object["input_tensors"].is_null() { 16 } else { 8 };
        let scales = match weight.word("qscheme").as_str() {
            "per_tensor" => Scales::Tensor,
            "per_channel" => Scales::Channel,
            "per_group" => Scales::Group(weight.size("group_size")?),
            "per_block" => weight.block("block_size")?,
            _ => return Ok(Some(Quantization::new(Other("quark".into()), Scales::Unknown))),
        };
        let format = match weight.word("dtype").as_str() {
            "fp8_e4m3" => number_format("fp", 8, activation_bits),
            "int8" => number_format("int", 8, activation_bits),
            "int4" | "uint4" => number_format("int", 4, activation_bits),
            "fp4" => Other("mxfp4".into()),
            other => Other(shorten(other)),
        };
        Ok(Some(Quantization { format, scales, zero_points: weight.object["symmetric"] == false }))
    }

    fn at(self, key: &str) -> Self {
        Self { object: &self.object[key], ..self }
    }

    fn members(self, key: &str) -> impl Iterator<Item = (&'a str, Self)> {
        let members = self.object[key].as_object().into_iter().flatten();
        members.map(move |(name, object)| (name.as_str(), Self { object, ..self }))
    }

    fn word(self, key: &str) -> String {
        self.object[key].as_str().unwrap_or_default().to_lowercase()
    }

    fn words(self, key: &str) -> impl Iterator<Item = &'a str> {
        self.object[key].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    fn size(self, key: &str) -> Result<u32, Error> {
        size(&self.object[key]).ok_or_else(|| self.reject(key, &format!("a whole number from 1 to {MAX_SIZE}")))
    }

    fn block(self, key: &str) -> Result<Scales, Error> {
        let sizes: Option<Vec<_>> = match &self.object[key] {
            Value::String(text) => text.split('x').map(|part| size(&part.into())).collect(),
            other => other.as_array().and_then(|items| items.iter().map(size).collect()),
        };
        let block = sizes.and_then(|sizes| sizes.try_into().ok());
        block.map(Scales::Block).ok_or_else(|| self.reject(key, "two sizes, such as [128, 128]"))
    }

    fn reject(self, key: &str, expected: &str) -> Error {
        let found = shorten(&self.object[key].to_string());
        let reason = format!("is {found}, but must be {expected}; set it with --set quantization_config.FIELD=VALUE");
        self.config.invalid(&format!("quantization_config's {key}"), reason)
    }
}

fn size(value: &Value) -> Option<u32> {
    let number = value.as_u64().or_else(|| value.as_str()?.trim().parse().ok())?;
    u32::try_from(number).ok().filter(|size| (1..=MAX_SIZE).contains(size))
}

fn number_format(number: &str, weight_bits: u32, activation_bits: u32) -> QuantFormat {
    let name = format!("{number}{weight_bits}_w{weight_bits}a{activation_bits}");
    let known = [Fp8W8a8, Fp8W8a16, Int8W8a8, Int8W8a16, Int4W4a16].into_iter().find(|known| known.to_string() == name);
    known.unwrap_or(Other(name))
}
