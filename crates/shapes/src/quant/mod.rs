//! How a model's weights are stored.

mod methods;
mod modules;
mod naming;
mod online;
mod scheme;

pub(crate) use self::online::Online;
pub(crate) use self::scheme::{Cut, Scheme};
use crate::{QuantFormat, Quantization, Scales};
