//! The number type of a model's activations.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::{hint, shorten};

/// The number type that a model's layers take and give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ActivationDtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    Fp16,
}

const SPELLINGS: [(&str, ActivationDtype); 5] = [
    ("bf16", ActivationDtype::Bf16),
    ("bfloat16", ActivationDtype::Bf16),
    ("fp16", ActivationDtype::Fp16),
    ("float16", ActivationDtype::Fp16),
    ("half", ActivationDtype::Fp16),
];

impl ActivationDtype {
    /// The type that a checkpoint of this type is served in. Engines serve wider and narrower ones in 16 bits.
    pub(crate) fn for_checkpoint(dtype: &str) -> Result<Self, Error> {
        let name = dtype.trim_start_matches("torch.").to_lowercase();
        let other_width = ["float32", "fp32", "float", "float64", "int8", "auto"].contains(&&*name);
        if other_width || name.starts_with("float8") || name.starts_with("fp8") { Ok(Self::Bf16) } else { name.parse() }
    }
}

impl FromStr for ActivationDtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = SPELLINGS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        known.map(|&(_, dtype)| dtype).ok_or_else(|| {
            let hint = hint(text, SPELLINGS.map(|(name, _)| name));
            Error::Usage(format!("the dtype {:?} is neither bf16 nor fp16{hint}", shorten(text)))
        })
    }
}

impl fmt::Display for ActivationDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
        })
    }
}
