//! The instruction-set paths.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A tile unit reads and writes this many tokens at a time, so buffers leave room for rounding up to it.
pub(crate) const TILE_ROWS: usize = 16;

/// The instructions that do the multiplying. Every path reads the same packed weights and gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Path {
    /// Intel's tile unit (Sapphire Rapids and later, on Linux), with AVX-512 VNNI for experts that get few tokens.
    Amx,
    /// `vpdpbusd` on 512 bits (Cascade Lake, Zen 4 and later).
    Avx512Vnni,
    /// `vpdpbusd` on 256 bits (Alder Lake, Zen 5 and later).
    AvxVnni,
    /// `vpmaddubsw` on 256 bits (Haswell, Zen and later).
    Avx2,
    /// Plain Rust, for any processor.
    Portable,
    /// `smmla` on 128 bits (Neoverse V1, N2, Apple M2 and later).
    NeonI8mm,
    /// `sdot` on 128 bits (Neoverse N1, Apple M1 and later).
    NeonDot,
}

impl Path {
    /// Every path, fastest first, whether or not this machine can run it.
    pub const ALL: &[Self] =
        &[Self::Amx, Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::NeonI8mm, Self::NeonDot, Self::Portable];

    /// The most tokens whose sums fit in the path's registers.
    pub(crate) fn max_micro_tile(self) -> usize {
        match self {
            Self::Amx => 32,
            Self::Avx512Vnni => 12,
            Self::NeonI8mm | Self::NeonDot => 8,
            Self::AvxVnni => 6,
            Self::Avx2 | Self::Portable => 4,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::NeonI8mm => "neon-i8mm",
            Self::NeonDot => "neon-dot",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
