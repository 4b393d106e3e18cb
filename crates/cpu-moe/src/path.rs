//! The instruction-set paths, and which of them this machine can run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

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
}

impl Path {
    /// Every path, fastest first, whether or not this machine can run it.
    pub const ALL: &[Self] = &[Self::Amx, Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::Portable];

    /// The paths that this machine can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|path| path.check().is_ok())
    }

    /// The fastest path that this machine can run.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    /// Says why this machine cannot run the path, if it cannot.
    ///
    /// On a processor with AMX, the first check of [`Path::Amx`] asks Linux to let the process use the tile registers.
    pub fn check(self) -> Result<(), Error> {
        self.missing().map_or(Ok(()), |reason| Err(Error::Unsupported { path: self, reason }))
    }

    #[cfg(target_arch = "x86_64")]
    fn missing(self) -> Option<&'static str> {
        use std::arch::is_x86_feature_detected as has;
        let unless = |present: bool, reason| (!present).then_some(reason);
        match self {
            Self::Amx => Self::Avx512Vnni.missing().or_else(crate::kernel::amx::missing),
            Self::Avx512Vnni => unless(
                has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512vnni"),
                "the processor lacks AVX-512 VNNI",
            ),
            Self::AvxVnni => unless(has!("avx2") && has!("avxvnni"), "the processor lacks AVX-VNNI"),
            Self::Avx2 => unless(has!("avx2"), "the processor lacks AVX2"),
            Self::Portable => None,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn missing(self) -> Option<&'static str> {
        (self != Self::Portable).then_some("the processor is not x86-64")
    }

    /// The most tokens whose sums fit in the path's registers.
    pub(crate) fn max_micro_tile(self) -> usize {
        match self {
            Self::Amx => 32,
            Self::Avx512Vnni => 12,
            Self::AvxVnni => 6,
            Self::Avx2 | Self::Portable => 4,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|path| path.name() == name).ok_or_else(|| Error::Name {
            kind: "path",
            name: name.to_owned(),
            expected: "amx, avx512-vnni, avx-vnni, avx2 or portable",
        })
    }
}
