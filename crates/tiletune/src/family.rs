use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tiletune_tunecfg::{Engine, FileName};

use crate::Error;

/// A kind of kernel that can be tuned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Family {
    /// The Mixture-of-Transformers product of BAGEL.
    Mot,
    /// Chunked LoRA shrink and expand.
    LoraCsgmv,
    /// The block-scaled FP8 product.
    W8a8Block,
    /// The two products of a Mixture-of-Experts layer.
    FusedMoe,
    /// A whole expert layer on the processor.
    CpuMoe,
}

impl Family {
    /// Every family.
    pub const ALL: &[Self] = &[Self::Mot, Self::LoraCsgmv, Self::W8a8Block, Self::FusedMoe, Self::CpuMoe];

    /// The name on the command line and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mot => "mot",
            Self::LoraCsgmv => "lora-csgmv",
            Self::W8a8Block => "w8a8-block",
            Self::FusedMoe => "fused-moe",
            Self::CpuMoe => tiletune_cpu_moe::FAMILY,
        }
    }

    /// The engines whose kernel of this family can be tuned.
    pub fn engines(self) -> &'static [Engine] {
        match self {
            Self::Mot => &[Engine::VllmOmni, Engine::Native],
            Self::LoraCsgmv => &[Engine::Sglang, Engine::Native],
            Self::W8a8Block => &[Engine::Vllm, Engine::Sglang, Engine::Native],
            Self::FusedMoe => &[Engine::Vllm, Engine::Sglang, Engine::Native],
            Self::CpuMoe => &[Engine::Native],
        }
    }

    /// The family of an engine's file.
    pub(crate) fn of(name: &FileName) -> Option<Self> {
        match name {
            FileName::FusedMoe { .. } => Some(Self::FusedMoe),
            FileName::W8a8 { .. } => Some(Self::W8a8Block),
            FileName::Lora { .. } => Some(Self::LoraCsgmv),
            FileName::Mot { .. } => Some(Self::Mot),
            _ => None,
        }
    }

    /// The server's flag that makes it use this kernel, where it may prefer another.
    pub(crate) fn selector(self, engine: Engine) -> Option<&'static str> {
        match (self, engine) {
            (Self::FusedMoe, Engine::Vllm) => Some("--moe-backend triton"),
            (Self::FusedMoe, Engine::Sglang) => Some("--moe-runner-backend triton"),
            (Self::W8a8Block, Engine::Vllm) => Some("--linear-backend triton"),
            (Self::W8a8Block, Engine::Sglang) => Some("--fp8-gemm-backend triton"),
            (Self::LoraCsgmv, Engine::Sglang) => Some("--lora-backend csgmv"),
            _ => None,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Family {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        let names: Vec<_> = Self::ALL.iter().map(|family| family.as_str()).collect();
        let found = Self::ALL.iter().find(|family| family.as_str() == word.to_lowercase().replace('_', "-"));
        found.copied().ok_or_else(|| crate::error::unknown("family", word, &names))
    }
}
