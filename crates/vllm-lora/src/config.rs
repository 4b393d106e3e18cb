//! An entry of vLLM's files.

use serde::{Deserialize, Serialize};
use tiletune_space::GemmTile;
use tiletune_tunecfg::LoraKernel;

/// What shrink's launcher takes for an entry with no `group_size_m`.
const USUAL_GROUP: u32 = 8;

/// The launchers read the keys that they know, and pass over the rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub block_m: u32,
    pub block_n: u32,
    pub block_k: u32,
    /// Shrink only: the blocks that share a sum, and add their parts atomically.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub split_k: u32,
    /// Shrink only.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub group_size_m: u32,
    pub num_warps: u32,
    pub num_ctas: u32,
    pub num_stages: u32,
}

fn is_zero(size: &u32) -> bool {
    *size == 0
}

impl Config {
    /// What vLLM takes with no file.
    pub fn untuned(kernel: LoraKernel, slices: usize, tokens: u32) -> Self {
        let (block_m, block_n, block_k, split_k, group_size_m) = match kernel {
            LoraKernel::Shrink if tokens < 128 => (32, 16, 256, 64, USUAL_GROUP),
            LoraKernel::Shrink => (32, 16, 32, 8, USUAL_GROUP),
            LoraKernel::Expand => (64, if slices > 1 { 64 } else { 128 }, 32, 0, 0),
        };
        Self { block_m, block_n, block_k, split_k, group_size_m, num_warps: 4, num_ctas: 1, num_stages: 2 }
    }

    pub(crate) fn tile(&self) -> GemmTile {
        let group = if self.group_size_m == 0 { USUAL_GROUP } else { self.group_size_m };
        GemmTile::new(self.block_m, self.block_n, self.block_k, group, self.num_warps, self.num_stages)
    }
}
