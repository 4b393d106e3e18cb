//! The innermost products: some tokens times one panel, over part of its depth.
//!
//! `sums[token][column] += Σ_k activation[token][k] * weight[column][k]`, exactly, in 32-bit integers. [`vector`] does
//! that once for every vector instruction set, and [`tile`] for a tile unit. The other modules supply instructions.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
mod support;
#[cfg(any(test, target_arch = "x86_64"))]
mod tile;
mod vector;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use self::portable::Portable;
pub(crate) use self::prefetch::fetch;
use self::vector::Simd;
pub(crate) use crate::path::TILE_ROWS;
use crate::weights::{DEPTH_STEP, Format, GROUP, PANEL, Steps};
use crate::{Error, Path, Prefetch};

/// What a tile unit may read past the last token's activations.
pub(crate) const ACTIVATION_SLACK: usize = TILE_ROWS * DEPTH_STEP;
/// An expert with at most this many tokens waits on memory whatever multiplies, and a tile would be mostly padding.
const FEW_TOKENS: usize = 4;

/// The layout of quantised activations: tiles of `height` tokens, each `[depth / 64][its tokens][64]`.
///
/// A micro-kernel so reads one stream, and finds each token at a constant offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    height: usize,
}

impl Tiles {
    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.rows.div_ceil(self.height)
    }

    #[inline(always)]
    fn each(&self) -> impl Iterator<Item = Range<usize>> {
        crate::memory::pieces(0..self.rows, self.height)
    }

    /// The first line of 64 activations that belongs to `row`, and the distance in lines to its next.
    #[inline(always)]
    pub(crate) fn lines(&self, row: usize) -> (usize, usize) {
        let first = row - row % self.height;
        (first * self.depth / DEPTH_STEP + row - first, self.height.min(self.rows - first))
    }

    /// Where a tile's activations at depth `k` start.
    #[inline(always)]
    fn offset(&self, tile: &Range<usize>, k: usize) -> usize {
        tile.start * self.depth + k * tile.len()
    }
}

/// What turns the integer sums of one quantised row, or of one group of it, back into floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RowScale {
    pub(crate) scale: f32,
    /// What the kernel's bias adds to each sum.
    pub(crate) excess: i32,
    /// The scale times the sum of the levels.
    pub(crate) total: f32,
    /// What level 0 stands for.
    pub(crate) centre: f32,
}

/// What the weights of a pass stand for.
#[derive(Clone, Copy)]
pub(crate) enum Coding<'a> {
    Int8,
    /// With the codes of the whole panel.
    Coded {
        codes: &'a [u8],
        shift: u32,
    },
    /// With the biased value of each level, the steps of the pass, and the scales of every group of every token.
    Kept {
        table: [u8; 16],
        steps: &'a [Steps],
        scales: &'a [RowScale],
    },
}

/// One call of a kernel. At depth 0 it overwrites `sums`, and otherwise adds to them.
pub(crate) struct Pass<'a> {
    pub(crate) tiles: Tiles,
    pub(crate) activations: &'a [i8],
    pub(crate) depths: Range<usize>,
    /// The panel's weights at those depths.
    pub(crate) weights: &'a [u8],
    pub(crate) coding: Coding<'a>,
    /// Room for those weights as int8.
    pub(crate) expanded: &'a mut [u8],
    pub(crate) sums: &'a mut [[i32; PANEL]],
    /// The weights of the pass after this one, to be fetched meanwhile.
    pub(crate) upcoming: &'a [u8],
    /// How much of that may be a panel's header, which is needed at once.
    pub(crate) upcoming_header: usize,
    pub(crate) prefetch: Prefetch,
}

impl Pass<'_> {
    /// Everything that the kernels' pointer arithmetic relies on.
    #[inline(always)]
    fn assert_in_bounds(&self) {
        let Self { tiles, depths, .. } = self;
        assert!(depths.start < depths.end && depths.end <= tiles.depth);
        assert!((depths.start | depths.end).is_multiple_of(DEPTH_STEP));
        assert!(self.activations.len() >= tiles.rows * tiles.depth + ACTIVATION_SLACK);
        assert!(self.sums.len() >= tiles.rows.next_multiple_of(TILE_ROWS));
        let int8_bytes = depths.len() * PANEL;
        match self.coding {
            Coding::Int8 => return assert!(self.weights.len() == int8_bytes),
            Coding::Coded { codes, shift } => assert!(codes.len() >= (((depths.end - 1) >> shift) + 1) * PANEL),
            Coding::Kept { steps, scales, .. } => {
                assert!(steps.len() >= depths.len() / GROUP && scales.len() >= tiles.rows * tiles.depth / GROUP);
            }
        }
        assert!(self.weights.len() == int8_bytes / 2 && self.expanded.len() >= int8_bytes);
    }
}

/// Takes the ended sums of a tile unit, and has work to do between its steps. Its methods must be inlined.
pub(crate) trait Follower {
    /// The next `steps` end the sums of these tokens.
    fn expect(&mut self, rows: Range<usize>, steps: usize);
    fn step(&mut self);
    /// Where those sums go, after the last of the steps.
    fn room(&mut self) -> &mut [[i32; PANEL]];
}

#[derive(Clone, Copy, Debug)]
enum Unit {
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonI8mm,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    Portable,
    /// The AMX path's logic on a tile unit made of plain Rust.
    #[cfg(test)]
    SoftTiles,
}

/// A path that this machine can run: holding one is the proof.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Unit);

impl Kernel {
    #[cfg(test)]
    pub(crate) const SOFT_TILES: Self = Self(Unit::SoftTiles);

    pub(crate) fn new(path: Path) -> Result<Self, Error> {
        path.check()?;
        Ok(Self(match path {
            #[cfg(target_arch = "x86_64")]
            Path::Amx => Unit::Amx,
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Vnni => Unit::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            Path::AvxVnni => Unit::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            Path::Avx2 => Unit::Avx2,
            #[cfg(target_arch = "aarch64")]
            Path::NeonI8mm => Unit::NeonI8mm,
            #[cfg(target_arch = "aarch64")]
            Path::NeonDot => Unit::NeonDot,
            _ => Unit::Portable,
        }))
    }

    /// What this kernel leaves added to every weight in its sums.
    #[inline(always)]
    pub(crate) fn bias(self) -> i32 {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => 0,
            #[cfg(target_arch = "aarch64")]
            Unit::NeonI8mm | Unit::NeonDot => 0,
            _ => crate::weights::BIAS,
        }
    }

    /// Whether a tile unit multiplies. It sums 64 depths at once, so it cannot scale each group of kept weights.
    #[inline(always)]
    fn has_tiles_for(self, rows: usize, format: &Format) -> bool {
        let has_tiles = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Amx => true,
            #[cfg(test)]
            Unit::SoftTiles => true,
            _ => false,
        };
        has_tiles && rows > FEW_TOKENS && !format.is_kept()
    }

    /// Cuts `rows` tokens into tiles of at most `micro_tile`.
    #[inline(always)]
    pub(crate) fn tiles(self, rows: usize, format: &Format, micro_tile: usize) -> Tiles {
        let most = match self.0 {
            _ if self.has_tiles_for(rows, format) => return Tiles { rows, depth: format.depth, height: micro_tile },
            #[cfg(target_arch = "x86_64")]
            Unit::Amx => avx512::Avx512::MAX_ROWS,
            #[cfg(test)]
            Unit::SoftTiles => Portable::MAX_ROWS,
            _ => micro_tile,
        };
        // Even tiles, since a short one has too few independent sums to hide the multiply's latency.
        Tiles { rows, depth: format.depth, height: rows.div_ceil(rows.div_ceil(most)) }
    }

    /// Runs `work` compiled for this path's vectors. Only what is inlined into it gains, the closure included.
    #[inline(always)]
    pub(crate) fn vectorise<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `new` found each unit's instructions, and AMX is only reported along with AVX-512 VNNI.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Unit::Amx | Unit::Avx512Vnni => avx512::Avx512::enter(work),
                #[cfg(target_arch = "x86_64")]
                Unit::AvxVnni | Unit::Avx2 => avx2::Ymm::<false>::enter(work),
                _ => Portable::enter(work),
            }
        }
    }

    /// Readies the calling thread for passes over `tiles`.
    pub(crate) fn begin(self, tiles: &Tiles, format: &Format) -> Session {
        let _has_tiles = self.has_tiles_for(tiles.rows, format);
        Session(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Amx if !_has_tiles => Active::Vector(vector::run::<avx512::Avx512>),
            // SAFETY: `new` found AMX and was granted its use.
            #[cfg(target_arch = "x86_64")]
            Unit::Amx => Active::Amx(unsafe { amx::Amx::configure() }),
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512Vnni => Active::Vector(vector::run::<avx512::Avx512>),
            #[cfg(target_arch = "x86_64")]
            Unit::AvxVnni => Active::Vector(vector::run::<avx2::Ymm<true>>),
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => Active::Vector(vector::run::<avx2::Ymm<false>>),
            #[cfg(target_arch = "aarch64")]
            Unit::NeonI8mm => Active::Vector(vector::run::<neon::Neon<true>>),
            #[cfg(target_arch = "aarch64")]
            Unit::NeonDot => Active::Vector(vector::run::<neon::Neon<false>>),
            #[cfg(test)]
            Unit::SoftTiles if _has_tiles => Active::Soft(Box::default()),
            _ => Active::Vector(vector::run::<Portable>),
        })
    }
}

enum Active {
    Vector(unsafe fn(Pass<'_>)),
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx),
    #[cfg(test)]
    Soft(Box<tile::soft::SoftTiles>),
}

/// A kernel that is ready to run on this thread.
pub(crate) struct Session(Active);

impl Session {
    /// Whether the sums of a last pass go to the follower, and not to the pass.
    #[inline(always)]
    pub(crate) fn is_followed(&self) -> bool {
        !matches!(self.0, Active::Vector(_))
    }

    #[inline(always)]
    pub(crate) fn run(&mut self, pass: Pass<'_>, _follower: &mut impl Follower) {
        pass.assert_in_bounds();
        // SAFETY: a session comes from a `Kernel`, so the machine has its instructions, and the pass is in bounds.
        unsafe {
            match &mut self.0 {
                Active::Vector(run) => run(pass),
                #[cfg(target_arch = "x86_64")]
                Active::Amx(unit) => tile::run::<_, avx512::Avx512>(unit, pass, _follower),
                #[cfg(test)]
                Active::Soft(unit) => tile::run::<_, Portable>(&mut **unit, pass, _follower),
            }
        }
    }
}
