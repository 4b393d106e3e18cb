//! The six parameters that Triton's matrix products share.

use serde::{Deserialize, Serialize};

use crate::Space;

/// How a matrix product is cut into blocks. It serialises under the names that the engines' files use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GemmTile {
    /// Rows of the output that one block computes.
    #[serde(rename = "BLOCK_SIZE_M")]
    pub block_m: u32,
    /// Columns of the output that one block computes.
    #[serde(rename = "BLOCK_SIZE_N")]
    pub block_n: u32,
    /// The step along the shared dimension.
    #[serde(rename = "BLOCK_SIZE_K")]
    pub block_k: u32,
    /// Row tiles that run side by side, so that they meet their weights in L2.
    #[serde(rename = "GROUP_SIZE_M", default = "absent::<1>")]
    pub group_m: u32,
    /// Warps in a block. Triton's default is 4.
    #[serde(rename = "num_warps", default = "absent::<4>")]
    pub warps: u32,
    /// The depth of the load pipeline. Triton's default is 3.
    #[serde(rename = "num_stages", default = "absent::<3>")]
    pub stages: u32,
}

fn absent<const VALUE: u32>() -> u32 {
    VALUE
}

impl GemmTile {
    /// Whether each step along a sum of length `k` stays within one scale block of `scale_k`. A kernel reads one scale
    /// for a step, so any other tile gives wrong results.
    #[doc(hidden)]
    pub fn keeps_to_scales(&self, scale_k: u32, k: u32) -> bool {
        k <= scale_k || scale_k.is_multiple_of(self.block_k)
    }

    /// A tile from its parameters, in the order of the fields.
    pub const fn new(block_m: u32, block_n: u32, block_k: u32, group_m: u32, warps: u32, stages: u32) -> Self {
        Self { block_m, block_n, block_k, group_m, warps, stages }
    }
}

/// The values to try for each field of a [`GemmTile`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TileAxes {
    /// Values of `BLOCK_SIZE_M`.
    pub block_m: Vec<u32>,
    /// Values of `BLOCK_SIZE_N`.
    pub block_n: Vec<u32>,
    /// Values of `BLOCK_SIZE_K`.
    pub block_k: Vec<u32>,
    /// Values of `GROUP_SIZE_M`.
    pub group_m: Vec<u32>,
    /// Values of `num_warps`.
    pub warps: Vec<u32>,
    /// Values of `num_stages`.
    pub stages: Vec<u32>,
}

impl<C: Clone> Space<C> {
    /// Adds the six axes of the tile that `tile` selects, under the names that it serialises with.
    #[must_use]
    pub fn tile_axes(
        self,
        axes: TileAxes,
        tile: impl Fn(&mut C) -> &mut GemmTile + Clone + Send + Sync + 'static,
    ) -> Self {
        type Field = fn(&mut GemmTile) -> &mut u32;
        let fields: [(&str, Vec<u32>, Field); 6] = [
            ("BLOCK_SIZE_M", axes.block_m, |t| &mut t.block_m),
            ("BLOCK_SIZE_N", axes.block_n, |t| &mut t.block_n),
            ("BLOCK_SIZE_K", axes.block_k, |t| &mut t.block_k),
            ("GROUP_SIZE_M", axes.group_m, |t| &mut t.group_m),
            ("num_warps", axes.warps, |t| &mut t.warps),
            ("num_stages", axes.stages, |t| &mut t.stages),
        ];
        fields.into_iter().fold(self, |space, (name, values, field)| {
            let tile = tile.clone();
            space.axis(name, values, move |config| field(tile(config)))
        })
    }
}
