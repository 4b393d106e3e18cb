//! The innermost products: some tokens times one panel, over part of its depth.
//!
//! `sums[token][column] += Σ_k activation[token][k] * weight[column][k]`, exactly, in 32-bit integers. [`vector`] does
//! that once for every vector instruction set, and [`tile`] for a tile unit. The other modules supply instructions.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod prefetch;
#[cfg(any(test, target_arch = "x86_64"))]
mod tile;
mod vector;

use std::ops::Range;

use self::portable::Portable;
pub(crate) use self::prefetch::fetch;
use self::vector::Simd;
use crate::weights::{DEPTH_STEP, PANEL};
use crate::{Error, Path, Prefetch};

/// A tile unit reads and writes this many tokens at a time, so buffers leave room for rounding up to it.
pub(crate) const TILE_ROWS: usize = 16;
/// What a tile unit may read past the last token's activations.
pub(crate) const ACTIVATION_SLACK: usize = TILE_ROWS * DEPTH_STEP;
/// An expert with at most this many tokens waits on memory whatever multiplies, and a tile would be mostly padding.
#[cfg(any(test, target_arch = "x86_64"))]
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

/// The codes of a whole int4 panel.
#[derive(Clone, Copy)]
pub(crate) struct Codes<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) group_shift: u32,
}

/// One call of a kernel. At depth 0 it overwrites `sums`, and otherwise adds to them.
pub(crate) struct Pass<'a> {
    pub(crate) tiles: Tiles,
    pub(crate) activations: &'a [i8],
    pub(crate) depths: Range<usize>,
    /// The panel's weights at those depths.
    pub(crate) weights: &'a [u8],
    pub(crate) codes: Option<Codes<'a>>,
    /// Room for those weights as int8.
    pub(crate) expanded: &'a mut [u8],
    pub(crate) sums: &'a mut [[i32; PANEL]],
    /// The weights of the pass after this one, to be fetched meanwhile.
    pub(crate) upcoming: &'a [u8],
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
        match self.codes {
            None => assert!(self.weights.len() == int8_bytes),
            Some(codes) => {
                assert!(self.weights.len() == int8_bytes / 2 && self.expanded.len() >= int8_bytes);
                assert!(codes.bytes.len() >= (((depths.end - 1) >> codes.group_shift) + 1) * PANEL);
            }
        }
    }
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
            _ => Unit::Portable,
        }))
    }

    /// What this kernel leaves added to every weight in its sums.
    #[inline(always)]
    pub(crate) fn bias(self) -> i32 {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => 0,
            _ => crate::weights::BIAS,
        }
    }

    /// Cuts `rows` tokens into tiles of at most `micro_tile`.
    #[inline(always)]
    pub(crate) fn tiles(self, rows: usize, depth: usize, micro_tile: usize) -> Tiles {
        let height = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Amx => micro_tile,
            #[cfg(test)]
            Unit::SoftTiles => micro_tile,
            // Even tiles, since a short one has too few independent sums to hide the multiply's latency.
            _ => rows.div_ceil(rows.div_ceil(micro_tile)),
        };
        Tiles { rows, depth, height }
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
    pub(crate) fn begin(self, tiles: &Tiles) -> Session {
        let _ = tiles;
        Session(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Amx if tiles.rows <= FEW_TOKENS => Active::Vector(vector::run::<avx512::Avx512>),
            // SAFETY: `new` found AMX and was granted its use.
            #[cfg(target_arch = "x86_64")]
            Unit::Amx => Active::Amx(unsafe { amx::Amx::configure() }),
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512Vnni => Active::Vector(vector::run::<avx512::Avx512>),
            #[cfg(target_arch = "x86_64")]
            Unit::AvxVnni => Active::Vector(vector::run::<avx2::Ymm<true>>),
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => Active::Vector(vector::run::<avx2::Ymm<false>>),
            #[cfg(test)]
            Unit::SoftTiles if tiles.rows > FEW_TOKENS => Active::Soft(Box::default()),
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
    #[inline(always)]
    pub(crate) fn run(&mut self, pass: Pass<'_>) {
        pass.assert_in_bounds();
        // SAFETY: a session comes from a `Kernel`, so the machine has its instructions, and the pass is in bounds.
        unsafe {
            match &mut self.0 {
                Active::Vector(run) => run(pass),
                #[cfg(target_arch = "x86_64")]
                Active::Amx(unit) => tile::run::<_, avx512::Avx512>(unit, pass),
                #[cfg(test)]
                Active::Soft(unit) => tile::run::<_, Portable>(&mut **unit, pass),
            }
        }
    }
}
