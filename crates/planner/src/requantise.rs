//! A model in the number types that a job asks for.

use tiletune_job::{Error, Job, Precision};
use tiletune_shapes::{Conventions, Model, Parallel, QuantFormat, Quantization, Scales};

/// The model, stored as the job asks. What the job leaves open stays as the model has it.
pub fn requantise(model: Model, job: &Job) -> Result<Model, Error> {
    let model = match &job.quantization {
        Some(method) => model.loaded_with(method)?,
        None => model,
    };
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
        other => return Err(Error::usage(format!("no kernel is tuned in {other:?}"))),
    };
    let own = model.quantization().ok().flatten().filter(|own| own.format == format);
    // The experts of a mixed checkpoint are in another format than the model as a whole.
    let experts = model.moe_layers(Parallel::SINGLE, Conventions::Vllm).unwrap_or_default();
    let is_mixed = experts.iter().filter_map(|layer| layer.quantization.as_ref()).any(|stored| stored.format != format);
    let own_scales = own.as_ref().map(|own| own.scales);
    if !is_mixed && own_scales.is_some() && asked_scales.is_none_or(|scales| Some(scales) == own_scales) {
        return Ok(model);
    }
    let mut quantization = Quantization::new(format, asked_scales.or(own_scales).unwrap_or(usual_scales));
    quantization.zero_points = own.is_some_and(|own| own.zero_points);
    Ok(model.with_quantization(Some(quantization)))
}
