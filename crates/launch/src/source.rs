//! Where a kernel's code is.

/// The number types and helpers that every native source starts with.
pub const TYPES: &str = include_str!("../kernels/types.cuh");

/// Where a kernel's code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source(Language);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Triton { usual_file: &'static str, functions: &'static [&'static str] },
    Cuda(&'static [&'static str]),
}

impl Source {
    #[doc(hidden)]
    pub fn language(self) -> Language {
        self.0
    }

    /// Triton functions in an engine's package.
    ///
    /// The first function must exist somewhere in the package; files named `usual_file` are read first. The others are
    /// taken from the same file, if this release has them. After `usual_file` may come, with commas between, the names
    /// of files that hand entries to its launchers.
    pub const fn triton(usual_file: &'static str, functions: &'static [&'static str]) -> Self {
        Self(Language::Triton { usual_file, functions })
    }

    /// CUDA C++, in parts that are joined in order.
    pub const fn cuda(parts: &'static [&'static str]) -> Self {
        Self(Language::Cuda(parts))
    }
}
