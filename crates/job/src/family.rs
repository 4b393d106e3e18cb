//! The families' names. Each one's crate defines the rest.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tiletune_tunecfg::Engine;
use tiletune_tunecfg::Engine::{Native, Sglang, Vllm, VllmOmni};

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
    /// vLLM's LoRA shrink and expand.
    VllmLora,
}

/// What a job or a report must know of a family without its definition.
struct Row {
    family: Family,
    name: &'static str,
    engines: &'static [Engine],
    /// Whether its tables are keyed by the tokens of a server's steps.
    by_steps: bool,
}

/// In the order of the variants.
const ROWS: &[Row] = &[
    Row { family: Family::Mot, name: "mot", engines: &[VllmOmni, Native], by_steps: false },
    Row { family: Family::LoraCsgmv, name: "lora-csgmv", engines: &[Sglang, Native], by_steps: false },
    Row { family: Family::W8a8Block, name: "w8a8-block", engines: &[Vllm, Sglang, Native], by_steps: true },
    Row { family: Family::FusedMoe, name: "fused-moe", engines: &[Vllm, Sglang, Native], by_steps: true },
    Row { family: Family::CpuMoe, name: tiletune_cpu_moe::FAMILY, engines: &[Native], by_steps: false },
    Row { family: Family::VllmLora, name: "vllm-lora", engines: &[Vllm], by_steps: true },
];

impl Family {
    /// Every family.
    pub const ALL: &[Self] = &{
        let (mut all, mut index) = ([ROWS[0].family; ROWS.len()], 0);
        while index < all.len() {
            all[index] = ROWS[index].family;
            assert!(all[index] as usize == index, "the rows are in the order of the variants");
            index += 1;
        }
        all
    };

    /// The name on the command line and in JSON.
    pub fn as_str(self) -> &'static str {
        ROWS[self as usize].name
    }

    /// The engines whose kernel of this family can be tuned.
    pub fn engines(self) -> &'static [Engine] {
        ROWS[self as usize].engines
    }

    /// Whether its tables are keyed by the tokens of a server's steps, so that such families serve the same batches.
    #[doc(hidden)]
    pub fn is_keyed_by_steps(self) -> bool {
        ROWS[self as usize].by_steps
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
