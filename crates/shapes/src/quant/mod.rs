//! How a model's weights are stored.
//!
//! An FP8 checkpoint has FP4 experts if `expert_dtype`, `store_dtype`, `routed_experts_quant_method` or
//! `moe_quant_algo` says so. DeepSeek-V4's are FP4 unless it says otherwise.

mod methods;
mod modules;
mod naming;
mod online;
mod scheme;

pub(crate) use self::online::Online;
pub(crate) use self::scheme::{Cut, Scheme};
use crate::{QuantFormat, Quantization, Scales};
