//! The entry of a native GPU table.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{AxisValue, Rejection, Space};

/// The free choices of a launch of the GEMM core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NativeTile {
    /// The instructions that multiply.
    pub path: NativePath,
    /// Tokens in a block's tile.
    pub block_m: u32,
    /// Weight rows in a block's tile.
    pub block_n: u32,
    /// Whether the weights take the tensor cores' 64-row side, so that `block_m` can be any multiple of 8.
    pub swap: bool,
    /// How neighbouring blocks work together.
    pub cluster: Cluster,
    /// Blocks that share an SM. Each gets as many stages as fit in its part of the shared memory.
    pub blocks_per_sm: u32,
    /// Whether to give up stages, if need be, so that all of a finished tile leaves through the copy engine while the
    /// next one starts. Otherwise only as much does as the stages leave room for.
    pub async_store: bool,
    /// Row tiles that run side by side, so that they share weights in L2.
    pub group_m: u32,
}

/// A GPU's tensor-core instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum NativePath {
    /// TMA and `wgmma`, on SM 9.0.
    Wgmma,
    /// `cp.async` and 16-bit `mma.sync`, on SM 8.0 and later. FP8 is widened in registers.
    Mma,
    /// The same with FP8 `mma.sync`, on SM 8.9 and later.
    MmaFp8,
}

const PATHS: [(NativePath, &str); 3] =
    [(NativePath::Wgmma, "wgmma"), (NativePath::Mma, "mma"), (NativePath::MmaFp8, "mma-fp8")];

/// What the blocks of a thread block cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cluster {
    /// There is no cluster.
    Alone,
    /// Two blocks with the same tokens each load half of them for both.
    SharedInput,
    /// Two blocks with the same weights each load half of them for both.
    SharedWeights,
    /// So many blocks each take a part of K, and add their sums in a fixed order through shared memory.
    SplitK(u32),
}

impl NativeTile {
    /// A plain `wgmma` tile.
    pub const fn new(block_m: u32, block_n: u32) -> Self {
        let (path, cluster) = (NativePath::Wgmma, Cluster::Alone);
        Self { path, block_m, block_n, swap: false, cluster, blocks_per_sm: 1, async_store: false, group_m: 8 }
    }

    /// The side that tensor cores take in slabs of 64 rows, and the other.
    pub fn sides(&self) -> (u32, u32) {
        if self.swap { (self.block_n, self.block_m) } else { (self.block_m, self.block_n) }
    }

    /// The tokens of a cluster's tile. Each segment of tokens is padded to a multiple of this.
    pub fn cluster_rows(&self) -> u32 {
        if self.cluster == Cluster::SharedWeights { 2 * self.block_m } else { self.block_m }
    }
}

impl Cluster {
    /// The blocks in a cluster.
    pub fn blocks(self) -> u32 {
        match self {
            Self::Alone => 1,
            Self::SharedInput | Self::SharedWeights => 2,
            Self::SplitK(parts) => parts,
        }
    }

    /// The parts that K is cut into.
    pub fn split_k(self) -> u32 {
        if let Self::SplitK(parts) = self { parts } else { 1 }
    }
}

impl AxisValue for Cluster {
    fn to_u32(self) -> u32 {
        match self {
            Self::SharedInput => 0,
            Self::SharedWeights => 1,
            _ => self.split_k().max(1).saturating_add(1),
        }
    }

    fn from_u32(number: u32) -> Option<Self> {
        let fixed = [Self::SharedInput, Self::SharedWeights, Self::Alone].get(number as usize).copied();
        fixed.or_else(|| Some(Self::SplitK(number - 1)))
    }
}

impl AxisValue for NativePath {
    fn to_u32(self) -> u32 {
        self as u32
    }

    fn from_u32(number: u32) -> Option<Self> {
        PATHS.get(number as usize).map(|path| path.0)
    }
}

impl fmt::Display for NativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(PATHS[*self as usize].1)
    }
}

impl FromStr for NativePath {
    type Err = Rejection;

    fn from_str(word: &str) -> Result<Self, Rejection> {
        let found = PATHS.iter().find(|path| path.1.eq_ignore_ascii_case(&word.replace('_', "-"))).map(|path| path.0);
        found.ok_or_else(|| Rejection::new("the GPU paths are wgmma, mma and mma-fp8"))
    }
}

pub(super) const BLOCK_MS: [u32; 11] = [8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256];
pub(super) const TOGETHER: [Cluster; 7] = {
    use Cluster::{SharedInput, SharedWeights, SplitK};
    [SharedInput, SharedWeights, SplitK(2), SplitK(3), SplitK(4), SplitK(6), SplitK(8)]
};

impl<C: Clone + 'static> Space<C> {
    /// Adds the axes of the native tile that `tile` selects, with the values that `path` can use, and `bands` for `group_m`.
    #[must_use]
    pub(super) fn native_axes(self, path: NativePath, bands: &[u32], tile: fn(&mut C) -> &mut NativeTile) -> Self {
        let hopper = path == NativePath::Wgmma;
        self.axis("path", [path], move |c| &mut tile(c).path)
            .axis("block_m", BLOCK_MS, move |c| &mut tile(c).block_m)
            .axis("block_n", (32..=256).step_by(16), move |c| &mut tile(c).block_n)
            .axis("swap", [false, true], move |c| &mut tile(c).swap)
            .axis("cluster", TOGETHER.into_iter().filter(|_| hopper).chain([Cluster::Alone]), move |c| {
                &mut tile(c).cluster
            })
            .axis("blocks_per_sm", 1..=3, move |c| &mut tile(c).blocks_per_sm)
            .axis("async_store", [false, hopper], move |c| &mut tile(c).async_store)
            .axis("group_m", bands.iter().copied(), move |c| &mut tile(c).group_m)
    }
}
