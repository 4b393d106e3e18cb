//! What a kernel is built for.

use std::collections::BTreeMap;

use serde::Deserialize;
use tiletune_space::GpuLimits;

/// What Triton takes beside a kernel's own parameters, on NVIDIA's GPUs.
#[doc(hidden)]
pub const TRITON_OPTIONS: [&str; 6] =
    ["num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl"];

/// The GPU, and the functions that the engine's release turned out to have.
#[derive(Clone, Debug)]
pub struct Target {
    /// The device.
    pub gpu: GpuLimits,
    functions: BTreeMap<String, Vec<Parameter>>,
    popped: Option<Vec<Popped>>,
    any_release: bool,
}

impl Target {
    /// A device alone, for a search that compiles nothing.
    pub fn new(gpu: GpuLimits) -> Self {
        Self { gpu, functions: BTreeMap::new(), popped: None, any_release: false }
    }

    /// A device and a release of an engine. `popped` is `None` if no launcher was found.
    #[doc(hidden)]
    pub fn of_release(
        gpu: GpuLimits,
        functions: BTreeMap<String, Vec<Parameter>>,
        popped: Option<Vec<Popped>>,
    ) -> Self {
        Self { gpu, functions, popped, any_release: false }
    }

    #[doc(hidden)]
    pub fn parameters(&self, function: &str) -> Option<&[Parameter]> {
        self.functions.get(function).map(Vec::as_slice)
    }

    /// Takes every function to have every parameter, which gives a family's widest space.
    pub fn of_any_release(self) -> Self {
        Self { any_release: true, ..self }
    }

    /// Whether `function` exists and has this parameter.
    pub fn takes(&self, function: &str, parameter: &str) -> bool {
        self.any_release
            || self.functions.get(function).is_some_and(|all| all.iter().any(|each| each.name == parameter))
    }

    /// Whether this release can launch an entry that has this key, in a `_down` file or the main one: the launcher
    /// takes the key out, or leaves a parameter of that name to the entry. `None` if no launcher was read.
    pub fn takes_key(&self, key: &str, down: bool) -> Option<bool> {
        if self.any_release {
            return Some(true);
        }
        let popped = self.popped.as_ref()?.iter().any(|popped| popped.key == key && (down || !popped.down));
        let open = self.functions.values().flatten().any(|parameter| parameter.name == key && !parameter.given);
        Some(popped || open || TRITON_OPTIONS.contains(&key))
    }

    /// Whether the device is SM 9.0.
    pub fn is_hopper(&self) -> bool {
        self.gpu.compute_capability.0 == 9
    }

    #[doc(hidden)]
    pub fn arch(&self) -> u32 {
        10 * self.gpu.compute_capability.0 + self.gpu.compute_capability.1
    }
}

/// A key that a launcher takes out of an entry, so that the kernel never sees it.
#[derive(Clone, Debug, Deserialize)]
pub struct Popped {
    pub key: String,
    /// Whether the entry is a `_down` file's.
    pub down: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Parameter {
    pub name: String,
    /// Annotated `tl.constexpr`.
    pub constant: bool,
    /// Listed in `do_not_specialize`.
    pub plain: bool,
    /// Listed in `do_not_specialize_on_alignment`.
    pub unaligned: bool,
    pub has_default: bool,
    /// The launcher gives it a value, so an entry cannot.
    #[serde(default)]
    pub given: bool,
    /// What the launcher gives it when its own optional parameters are left alone, if that can be read.
    pub usual: Option<Usual>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Usual {
    pub value: serde_json::Value,
}
