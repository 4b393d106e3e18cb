//! An entry of a fused MoE file.

use serde::{Deserialize, Serialize};
use tiletune_space::{AxisValue, GemmTile};

/// An entry of the config file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Written", into = "Written")]
#[non_exhaustive]
pub struct Config {
    /// The tile. A block size of 0 is left out of the entry, and so to the launcher.
    pub tile: GemmTile,
    /// Whether weights are read through TMA.
    pub tma: Tma,
    /// vLLM's GPTQ kernel needs this key, though it does not split.
    pub split_k: Option<u32>,
}

/// The `USE_TMA` key. Where it is missing, vLLM uses TMA if it can and SGLang does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tma {
    /// `false`.
    Off,
    /// `true`.
    On,
    /// Missing.
    Unset,
}

impl AxisValue for Tma {
    fn to_u32(self) -> u32 {
        self as u32
    }

    fn from_u32(number: u32) -> Option<Self> {
        [Self::Off, Self::On, Self::Unset].get(number as usize).copied()
    }
}

impl Config {
    pub(crate) fn new(tile: GemmTile) -> Self {
        Self { tile, tma: Tma::Unset, split_k: None }
    }
}

/// Shipped entries may lack any key.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    block_size_m: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_size_n: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_size_k: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group_size_m: Option<u32>,
    #[serde(rename = "num_warps", skip_serializing_if = "Option::is_none")]
    warps: Option<u32>,
    #[serde(rename = "num_stages", skip_serializing_if = "Option::is_none")]
    stages: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    split_k: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    use_tma: Option<bool>,
}

impl From<Written> for Config {
    fn from(entry: Written) -> Self {
        let [m, n, k] = [entry.block_size_m, entry.block_size_n, entry.block_size_k].map(|size| size.unwrap_or(0));
        let tile = GemmTile::new(
            m,
            n,
            k,
            entry.group_size_m.unwrap_or(1),
            entry.warps.unwrap_or(4),
            entry.stages.unwrap_or(3),
        );
        let tma = entry.use_tma.map_or(Tma::Unset, |on| if on { Tma::On } else { Tma::Off });
        Self { tile, tma, split_k: entry.split_k }
    }
}

impl From<Config> for Written {
    fn from(Config { tile, tma, split_k }: Config) -> Self {
        let stated = |size: u32| (size > 0).then_some(size);
        let tiled = tile.block_m > 0;
        Self {
            block_size_m: stated(tile.block_m),
            block_size_n: stated(tile.block_n),
            block_size_k: stated(tile.block_k),
            group_size_m: tiled.then_some(tile.group_m),
            warps: tiled.then_some(tile.warps),
            stages: tiled.then_some(tile.stages),
            split_k,
            use_tma: (tma != Tma::Unset).then_some(tma == Tma::On),
        }
    }
}
