//! The programs that load config files.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The program whose kernel a config file tunes, and whose loader reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Engine {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// vllm-omni.
    VllmOmni,
    /// tiletune's own kernels.
    Native,
}

impl Engine {
    /// Every engine.
    pub const ALL: &[Self] = &[Self::Vllm, Self::Sglang, Self::VllmOmni, Self::Native];

    /// The name used on the command line and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::VllmOmni => "vllm-omni",
            Self::Native => "native",
        }
    }

    /// The name of the engine's Python package, which is also that of its folder.
    pub fn package(self) -> Option<&'static str> {
        match self {
            Self::Vllm | Self::Sglang => Some(self.as_str()),
            Self::VllmOmni => Some("vllm_omni"),
            Self::Native => None,
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
