//! Reading the quantisation configs that the various tools write.

use serde_json::Value;

use super::QuantFormat::{self, *};
use super::{Quantization, Scales};
use crate::config::Config;
use crate::error::shorten;
use crate::{Error, MAX_SIZE};

/// An entry of a list of modules, and their format.
type Target = (String, Option<Quantization>);

/// An object somewhere in a quantisation config.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    config: &'a Config,
    object: &'a Value,
}

impl<'a> Reader<'a> {
    pub(super) fn new(config: &'a Config, object: &'a Value) -> Self {
        Self { config, object }
    }

    /// The format of the layers in general, and those of the layers that the config names.
    pub(super) fn formats(self) -> Result<(Option<Quantization>, Vec<Target>), Error> {
        let (method, mut general, mut targets) = (self.word("quant_method"), None, Vec::new());
        if method == "experts_int8" {
            targets.push(("experts".into(), Some(Quantization::new(Int8W8a16, Scales::Channel))));
        } else if self.object["config_groups"].is_object() && self.object["quant_algo"].is_null() {
            for (_, group) in self.members("config_groups") {
                let format = group.compressed_tensors()?;
                if group.words("targets").all(|target| target != "Linear") && group.words("targets").next().is_some() {
                    let by_name = |target| match target {
                        "FusedMoE" | "RoutedExperts" => r"re:.*\.experts\.",
                        name => name,
                    };
                    targets.extend(group.words("targets").map(|target| (by_name(target).to_owned(), format.clone())));
                } else {
                    general = general.or(format);
                }
            }
        } else if method == "fp8" || self.members("quantized_layers").next().is_none() {
            general = self.by_method()?;
        }
        for (name, layer) in self.members("quantized_layers") {
            targets.push((name.into(), layer.model_opt()?));
        }
        for (name, layer) in self.members("layer_quant_config") {
            targets.push((name.into(), layer.quark()?));
        }
        // GPTQModel and AutoRound give some layers another width, of which 16 bits is none.
        let dynamic = self.members("dynamic").filter(|(rule, _)| !rule.starts_with("-:"));
        let dynamic = dynamic.map(|(rule, layer)| (format!("re:{}", rule.trim_start_matches("+:")), layer));
        let extra = self.members("extra_config").map(|(name, layer)| match name.contains(".*") {
            true => (format!("re:.*?(?:{name})"), layer),
            false => (name.to_owned(), layer),
        });
        for (name, layer) in dynamic.chain(extra).filter(|(_, layer)| !layer.object["bits"].is_null()) {
            let (bits, mut format) = (layer.size("bits")?, general.clone());
            if let Some(format) = &mut format {
                format.format = number_format("int", bits, 16);
                format.scales = layer.size("group_size").map_or(format.scales, Scales::Group);
            }
            targets.push((name, format.filter(|_| bits < 16)));
        }
        Ok((general, targets))
    }

    fn by_method(self) -> Result<Option<Quantization>, Error> {
        let plain = |format, scales| Ok(Some(Quantization::new(format, scales)));
        let has = |key: &str| !self.object[key].is_null();
        match self.word("quant_method").as_str() {
            "fp8" if has("weight_block_size") => plain(Fp8W8a8, self.block("weight_block_size")?),
            _ if has("quant_algo") => self.model_opt(),
            "w4afp8" => plain(Fp8W8a8, Scales::Block([128, 128])),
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
            // Mistral's own format.
            "" if self.word("qformat_weight") == "fp8_e4m3" => {
                let (act, weight) = (self.word("qscheme_act"), self.word("qscheme_weight"));
                match (&*weight, act == "block") {
                    ("block", _) => {
                        plain(Fp8W8a8, Scales::Block([self.size("block_size_out")?, self.size("block_size_in")?]))
                    }
                    ("" | "tensor", false) => plain(Fp8W8a8, Scales::Tensor),
                    _ => Err(self.reject("qscheme_weight", "TENSOR, or BLOCK as qscheme_act is")),
                }
            }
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
            "fp8_pb_wo" | "fp8_pb" | "fp8_block_scales" => (Fp8W8a8, Scales::Block([128, 128])),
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

    pub(super) fn members(self, key: &str) -> impl Iterator<Item = (&'a str, Self)> {
        let members = self.object[key].as_object().into_iter().flatten();
        members.map(move |(name, object)| (name.as_str(), Self { object, ..self }))
    }

    pub(super) fn word(self, key: &str) -> String {
        self.object[key].as_str().unwrap_or_default().to_lowercase()
    }

    pub(super) fn words(self, key: &str) -> impl Iterator<Item = &'a str> {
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
