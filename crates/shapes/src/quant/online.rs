//! What a server's `--quantization` does to a checkpoint as it loads.

use super::QuantFormat::*;
use super::{Quantization, Scales};
use crate::Error;
use crate::error::{hint, shorten};
use crate::kind::Part;

/// Methods that only say which loader reads a checkpoint that is quantised already.
const LOADERS: &str = "awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 compressed-tensors compressed_tensors \
    modelopt modelopt_mixed quark auto-round inc w4afp8 blockwise_int8 fbgemm_fp8 humming deepseek_v4_fp8 gpt_oss_mxfp4";
/// Methods that vLLM alone has, and applies only to a 16-bit checkpoint.
const VLLM_ONLINE: [&str; 4] = ["fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "int8_per_channel_weight_only"];
/// Methods that convert quantised experts too.
const CONVERTERS: [&str; 4] = ["mxfp4", "quark_mxfp4", "nvfp4_online", "modelopt_fp4"];

/// A quantisation that is made at load time.
#[derive(Debug, Clone)]
pub(crate) struct Online {
    method: String,
    linear: Option<Quantization>,
    experts: Option<Quantization>,
}

impl Online {
    /// What `method` makes of a checkpoint, if it changes anything.
    pub(crate) fn new(method: &str, checkpoint: Option<Quantization>) -> Result<Option<Self>, Error> {
        let method = method.to_lowercase();
        let [linear, experts] = match (formats(&method), checkpoint) {
            (Some(formats), None) => formats,
            (Some([_, experts]), Some(own)) if CONVERTERS.contains(&&*method) && own.format == Fp8W8a8 => {
                [None, experts]
            }
            (Some([_, Some(made)]), Some(own))
                if VLLM_ONLINE.contains(&&*method) || made.format != own.format && !matches!(made.format, Other(_)) =>
            {
                let reason = "which the engines do not convert; leave the flag out";
                return Err(Error::Usage(format!("--quantization {method} meets weights in {}, {reason}", own.format)));
            }
            (_, Some(_)) => return Ok(None),
            (None, None) if LOADERS.split_whitespace().any(|loader| loader == method) => {
                return Err(Error::Usage(format!(
                    "--quantization {method} loads a quantised checkpoint, and this model's config states no quantisation"
                )));
            }
            (None, None) => {
                let known = LOADERS.split_whitespace().chain(VLLM_ONLINE).chain(CONVERTERS).chain(["fp8", "w8a8_int8"]);
                let (given, hint) = (shorten(&method), hint(&method, known));
                return Err(Error::Usage(format!("unknown --quantization {given:?}{hint}")));
            }
        };
        Ok(Some(Self { method, linear, experts }))
    }

    pub(super) fn of(&self, part: Part) -> Option<Quantization> {
        if part == Part::Routed { self.experts.clone() } else { self.linear.clone() }
    }

    pub(crate) fn check_on_sglang(&self) -> Result<(), Error> {
        match VLLM_ONLINE.contains(&&*self.method) {
            true => Err(Error::Usage(format!("--quantization {} is vLLM's; SGLang has fp8", self.method))),
            false => Ok(()),
        }
    }
}

/// What a method makes of 16-bit linear layers and experts.
fn formats(method: &str) -> Option<[Option<Quantization>; 2]> {
    let both = |format, scales| [(); 2].map(|()| Some(Quantization::new(Clone::clone(&format), scales)));
    let experts = |format, scales| [None, Some(Quantization::new(format, scales))];
    Some(match method {
        "fp8" | "fp8_per_tensor" | "modelopt_fp8" => both(Fp8W8a8, Scales::Tensor),
        "fp8_per_block" => both(Fp8W8a8, Scales::Block([128, 128])),
        "fp8_per_channel" | "w8a8_fp8" => both(Fp8W8a8, Scales::Channel),
        "w8a8_int8" => both(Int8W8a8, Scales::Channel),
        "int8_per_channel_weight_only" | "experts_int8" => experts(Int8W8a16, Scales::Channel),
        "mxfp4" | "quark_mxfp4" => both(Other("mxfp4".into()), Scales::Group(32)),
        "mxfp8" => both(Other("mxfp8".into()), Scales::Group(32)),
        "modelopt_fp4" | "nvfp4_weight_only" => both(Other("nvfp4".into()), Scales::Group(16)),
        "nvfp4_online" | "nvfp4_per_token" => experts(Other("nvfp4".into()), Scales::Group(16)),
        "mxfp4_hadamard32" => [Some(Quantization::new(Other("mxfp4".into()), Scales::Group(32))), None],
        "lut_b_moe" => experts(Other(method.into()), Scales::Unknown),
        "bitsandbytes" | "gguf" | "torchao" => both(Other(method.into()), Scales::Unknown),
        _ => return None,
    })
}
