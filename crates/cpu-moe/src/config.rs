//! How a forward call is cut into tasks, blocks and tiles.

use serde::{Deserialize, Serialize};

use crate::crew::MAX_THREADS;
use crate::error::{Error, check_size};
use crate::path::TILE_ROWS;
use crate::shape::MAX_SIZE;
use crate::weights::{DEPTH_STEP, HALF_PANEL, PANEL};
use crate::{Path, Shape};

/// The free choices of a forward call. None of them changes a bit of the output, or how weights are packed.
///
/// The first seven have the names of KTransformers' tiling parameters, but their values mean nothing to its kernels.
/// A block larger than the side that it cuts is that whole side, and no block has to divide its side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Columns of gate, and as many of up, in one task of a one-token call. A multiple of 16.
    pub n_block_up_gate: u32,
    /// Output columns in one down task of a one-token call. A multiple of 32.
    pub n_block_down: u32,
    /// Columns whose integer sums are held at once, before the activation or the weighted sum takes them. A multiple of 32.
    pub n_block: u32,
    /// The most tokens of one expert in one multiply.
    pub m_block: u32,
    /// The depth of one pass over the held sums. A multiple of 64. On AMX, tokens that fit one micro-tile take one pass.
    pub k_block: u32,
    /// `n_block_up_gate` for calls with more than one token.
    pub n_block_up_gate_prefi: u32,
    /// `n_block_down` for calls with more than one token.
    pub n_block_down_prefi: u32,
    /// The instructions that multiply.
    pub path: Path,
    /// The most tokens whose sums stay in registers, from 1 to 32. AVX-512 VNNI has room for 12, NEON for 8,
    /// AVX-VNNI for 6 and the other vector paths for 4. AMX rounds up to 16 or 32.
    pub micro_tile: u32,
    /// Where weights are fetched to ahead of their use.
    pub prefetch: Prefetch,
    /// The threads that work, the caller included. A smaller pool lends all it has.
    pub threads: u32,
}

/// The cache that software prefetches fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Prefetch {
    /// None: fetching ahead is left to the hardware.
    Off,
    /// The first level.
    L1,
    /// The second level, which can have more misses in flight. On AMD, the int8 weights of an expert with at most four
    /// tokens are left to the hardware.
    L2,
}

impl Config {
    /// The untuned config for a shape, on `threads` threads.
    pub fn new(shape: Shape, path: Path, threads: usize) -> Self {
        // Several tasks for each thread let the fast ones make up for the slow ones. Down tasks are all alike, and each
        // reads every activation again, so they are fewer.
        let share = |columns: usize, tasks: usize, most: usize| {
            let even = columns / threads.max(1) / tasks;
            1 << even.clamp(PANEL, most).ilog2()
        };
        Self {
            n_block_up_gate: share(shape.intermediate * shape.top_k, 4, 128),
            n_block_down: share(shape.hidden, 2, 256),
            // A tile unit is fast enough to wait for activations and weights that are read again from the last cache.
            n_block: if path == Path::Amx { 512 } else { 128 },
            m_block: if path == Path::Amx { 512 } else { 256 },
            // A tile unit needs a pass's weights in the first cache. Vectors keep up from the second.
            k_block: if path == Path::Amx { 1024 } else { 8192 },
            n_block_up_gate_prefi: share(shape.intermediate * shape.top_k, 4, 256),
            n_block_down_prefi: share(shape.hidden, 2, 256),
            path,
            micro_tile: path.max_micro_tile() as u32,
            prefetch: if cfg!(target_arch = "x86_64") { Prefetch::L2 } else { Prefetch::L1 },
            threads: threads.try_into().unwrap_or(u32::MAX),
        }
    }

    /// Says which field is out of range, if one is. [`Path::check`] says whether this machine has the path.
    pub fn validate(&self) -> Result<(), Error> {
        let check = |name, value: u32, step, most| check_size(name, value as usize, step, most);
        check("n_block_up_gate", self.n_block_up_gate, HALF_PANEL, MAX_SIZE)?;
        check("n_block_down", self.n_block_down, PANEL, MAX_SIZE)?;
        check("n_block", self.n_block, PANEL, MAX_SIZE)?;
        check("m_block", self.m_block, 1, MAX_SIZE)?;
        check("k_block", self.k_block, DEPTH_STEP, MAX_SIZE)?;
        check("n_block_up_gate_prefi", self.n_block_up_gate_prefi, HALF_PANEL, MAX_SIZE)?;
        check("n_block_down_prefi", self.n_block_down_prefi, PANEL, MAX_SIZE)?;
        check("micro_tile", self.micro_tile, 1, Path::Amx.max_micro_tile())?;
        check("threads", self.threads, 1, MAX_THREADS)
    }

    /// Panels in one gate-and-up task, and in one down task.
    pub(crate) fn task_panels(&self, decode: bool) -> (usize, usize) {
        let (up_gate, down) = match decode {
            true => (self.n_block_up_gate, self.n_block_down),
            false => (self.n_block_up_gate_prefi, self.n_block_down_prefi),
        };
        (up_gate as usize / HALF_PANEL, down as usize / PANEL)
    }

    /// Panels whose sums are held at once.
    pub(crate) fn held_panels(&self) -> usize {
        self.n_block as usize / PANEL
    }

    /// The micro-tile that the path has a kernel for.
    pub(crate) fn tile_rows(&self) -> usize {
        let step = if self.path == Path::Amx { TILE_ROWS } else { 1 };
        (self.micro_tile as usize).next_multiple_of(step).min(self.path.max_micro_tile())
    }
}
