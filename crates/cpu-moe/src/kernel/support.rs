//! Choosing a path: by name, or by what this machine can run.

use std::str::FromStr;

use crate::{Error, Path};

impl Path {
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
            Self::Amx => Self::Avx512Vnni.missing().or_else(super::amx::missing),
            Self::Avx512Vnni => unless(
                has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512vnni"),
                "the processor lacks AVX-512 VNNI",
            ),
            Self::AvxVnni => unless(has!("avx2") && has!("avxvnni"), "the processor lacks AVX-VNNI"),
            Self::Avx2 => unless(has!("avx2"), "the processor lacks AVX2"),
            Self::NeonI8mm | Self::NeonDot => Some("the processor is not AArch64"),
            Self::Portable => None,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn missing(self) -> Option<&'static str> {
        #[cfg(target_arch = "aarch64")]
        let (dot, i8mm) =
            (std::arch::is_aarch64_feature_detected!("dotprod"), std::arch::is_aarch64_feature_detected!("i8mm"));
        #[cfg(not(target_arch = "aarch64"))]
        let (dot, i8mm) = (false, false);
        match self {
            Self::NeonI8mm => (!(dot && i8mm)).then_some("the processor lacks NEON's i8mm"),
            Self::NeonDot => (!dot).then_some("the processor lacks NEON's dot product"),
            Self::Portable => None,
            _ => Some("the processor is not x86-64"),
        }
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|path| path.name().eq_ignore_ascii_case(&name.replace('_', "-"))).ok_or_else(
            || Error::Name {
                kind: "path",
                name: name.to_owned(),
                expected: "amx, avx512-vnni, avx-vnni, avx2, neon-i8mm, neon-dot or portable",
            },
        )
    }
}
