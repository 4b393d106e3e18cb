use std::str::FromStr;

use tiletune_shapes::{ActivationDtype, Model, QuantFormat, Quantization, Scales};

use crate::{Error, Job};

/// Number types to tune for, in place of the model's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Whatever the model's config says.
    #[default]
    Auto,
    /// Unquantised bfloat16.
    Bf16,
    /// Unquantised half precision.
    Fp16,
    /// Single precision. Only a W8A8 product's output can be.
    Fp32,
    /// Unquantised, in the model's own 16-bit type.
    W16a16,
    /// FP8 weights and activations.
    Fp8W8a8,
    /// int8 weights and activations.
    Int8W8a8,
    /// int8 weights and 16-bit activations.
    Int8W8a16,
    /// int4 weights and 16-bit activations.
    Int4W4a16,
}

const NAMES: [(&str, Precision); 17] = [
    ("auto", Precision::Auto),
    ("bf16", Precision::Bf16),
    ("bfloat16", Precision::Bf16),
    ("fp16", Precision::Fp16),
    ("float16", Precision::Fp16),
    ("half", Precision::Fp16),
    ("fp32", Precision::Fp32),
    ("float32", Precision::Fp32),
    ("w16a16", Precision::W16a16),
    ("fp8_w8a8", Precision::Fp8W8a8),
    ("fp8", Precision::Fp8W8a8),
    ("float8", Precision::Fp8W8a8),
    ("int8_w8a8", Precision::Int8W8a8),
    ("int8", Precision::Int8W8a8),
    ("int8_w8a16", Precision::Int8W8a16),
    ("int4_w4a16", Precision::Int4W4a16),
    ("int4", Precision::Int4W4a16),
];

impl FromStr for Precision {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        let found = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|&(_, precision)| precision).ok_or_else(|| crate::error::unknown("dtype", word, &NAMES.map(|n| n.0)))
    }
}

/// The model, stored as the job asks. What the job leaves open stays as the model has it.
pub(crate) fn requantise(model: Model, job: &Job) -> Result<Model, Error> {
    let asked_scales = [job.block_shape.map(Scales::Block), job.group_size.map(Scales::Group)].into_iter().flatten();
    let asked_scales = asked_scales.chain(job.per_channel.then_some(Scales::Channel)).next();
    let (format, usual_scales) = match job.dtype {
        Precision::Auto if asked_scales.is_none() => return Ok(model),
        Precision::Auto => (model.quantization()?.map_or(QuantFormat::Fp8W8a8, |own| own.format), Scales::Tensor),
        Precision::Bf16 | Precision::Fp16 | Precision::W16a16 => return Ok(model.with_quantization(None)),
        Precision::Fp32 => {
            return Err(Error::usage("no kernel is tuned in float32; for W8A8's output, use --out-dtype"));
        }
        Precision::Fp8W8a8 => (QuantFormat::Fp8W8a8, Scales::Tensor),
        Precision::Int8W8a8 => (QuantFormat::Int8W8a8, Scales::Channel),
        Precision::Int8W8a16 => (QuantFormat::Int8W8a16, Scales::Channel),
        Precision::Int4W4a16 => (QuantFormat::Int4W4a16, Scales::Group(128)),
    };
    let own = model.quantization().ok().flatten().filter(|own| own.format == format);
    if own.as_ref().is_some_and(|own| asked_scales.is_none_or(|scales| scales == own.scales)) {
        return Ok(model);
    }
    let mut quantization = Quantization::new(format, asked_scales.unwrap_or(usual_scales));
    quantization.zero_points = own.is_some_and(|own| own.zero_points);
    Ok(model.with_quantization(Some(quantization)))
}

/// The 16-bit type of activations and outputs.
pub(crate) fn activations(model: Option<&Model>, job: &Job) -> Result<tiletune_gpu_bench::Dtype, Error> {
    let half = match (job.dtype, model) {
        (Precision::Fp16, _) => true,
        (Precision::Bf16, _) | (_, None) => false,
        (_, Some(model)) => model.activation_dtype()? == ActivationDtype::Fp16,
    };
    Ok(if half { tiletune_gpu_bench::Dtype::F16 } else { tiletune_gpu_bench::Dtype::Bf16 })
}
