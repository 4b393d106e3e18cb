//! What each consumer calls its config files.

mod device;
mod locate;
mod parse;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::excerpt;
use crate::{Engine, Error, Format};

/// No engine's file name starts so.
const NATIVE_PREFIX: &str = "tiletune-";
/// The longest file name that common file systems take, in bytes.
const MAX_NAME_BYTES: usize = 255;

/// The number types of a kernel's weights and activations, as file names tag them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dtype {
    /// bf16 or fp16 throughout. The two share their files.
    W16a16,
    /// fp32 throughout.
    Float32,
    /// FP8 weights and activations.
    Fp8W8a8,
    /// FP8 weights, 16-bit activations.
    Fp8W8a16,
    /// int8 weights and activations. vLLM and vllm-omni read the 16-bit file for it.
    Int8W8a8,
    /// int8 weights, 16-bit activations.
    Int8W8a16,
    /// int4 weights, 16-bit activations.
    Int4W4a16,
}

impl Dtype {
    const ALL: [Self; 7] =
        [Self::W16a16, Self::Float32, Self::Fp8W8a8, Self::Fp8W8a16, Self::Int8W8a8, Self::Int8W8a16, Self::Int4W4a16];

    /// The tag, as after `dtype=`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::W16a16 => "w16a16",
            Self::Float32 => "float32",
            Self::Fp8W8a8 => "fp8_w8a8",
            Self::Fp8W8a16 => "fp8_w8a16",
            Self::Int8W8a8 => "int8_w8a8",
            Self::Int8W8a16 => "int8_w8a16",
            Self::Int4W4a16 => "int4_w4a16",
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|dtype| dtype.as_str().eq_ignore_ascii_case(text));
        known.ok_or_else(|| Error::unknown("dtype", text, &Self::ALL.map(Self::as_str)))
    }
}

/// The two products of a LoRA adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoraKernel {
    /// From the layer's input down to the rank.
    Shrink,
    /// From the rank up to the layer's output.
    Expand,
}

impl fmt::Display for LoraKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shrink => "shrink",
            Self::Expand => "expand",
        })
    }
}

/// What a config file is for, apart from the engine and the device.
///
/// Fields hold the layer's true facts, and [`render`](Self::render) applies each engine's habits. So two different
/// values can render alike: compare rendered names to learn whether two tasks share a file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileName {
    /// The fused MoE kernel of vLLM or SGLang.
    FusedMoe {
        /// The experts on one rank, a fused shared expert included.
        experts: u32,
        /// An expert's intermediate size on one rank, in weights. Do not halve it for int4: rendering does, for SGLang.
        width: u32,
        /// The number types.
        dtype: Dtype,
        /// The scale block, `[n, k]`. One with a 0 in it, as for grouped integers, is left out of the name.
        block_shape: Option<[u32; 2]>,
        /// Whether scales are per channel. Only SGLang's names show it.
        per_channel: bool,
        /// Whether this is the `_down` file, for the second product.
        down: bool,
    },
    /// The block-scaled FP8 matrix product of vLLM or SGLang.
    W8a8 {
        /// The output width.
        n: u32,
        /// The input width.
        k: u32,
        /// The scale block, `[n, k]`.
        block_shape: [u32; 2],
    },
    /// SGLang's chunked LoRA kernels.
    Lora {
        /// Which of the two.
        kernel: LoraKernel,
        /// The input width for shrink, the whole output width for expand; both on one rank.
        k: u32,
        /// The adapter pool's maximum rank.
        rank: u32,
        /// The projections fused in the layer: 3 for QKV, 2 for gate and up, else 1.
        slices: u32,
    },
    /// vllm-omni's MoT kernel. One file holds all shapes.
    Mot {
        /// The number types.
        dtype: Dtype,
    },
    /// One of tiletune's own kernels: `tiletune-FAMILY,KEY=VALUE,...,device=DEVICE.json`.
    ///
    /// Every part is made of ASCII letters, digits, `_`, `-` and `.`.
    Native {
        /// The kernel family, such as `cpu-moe`.
        family: String,
        /// Whatever tells the family's tables apart, in the order shown in the name.
        tags: Vec<(String, String)>,
    },
    /// vLLM's LoRA kernels. One file holds all shapes.
    #[doc(hidden)]
    VllmLora {
        kernel: LoraKernel,
        /// Whether expand adds to the layer's output, as it does unless it has a stream of its own.
        adds: bool,
        /// `None` for linear layers.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        experts: Option<ExpertProduct>,
    },
}

/// An expert's first product and its second, by vLLM's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[doc(hidden)]
pub enum ExpertProduct {
    W13,
    W2,
}

impl fmt::Display for ExpertProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::W13 { "w13" } else { "w2" })
    }
}

impl FileName {
    /// A [`Native`](Self::Native) name.
    pub fn native<K: ToString, V: ToString>(family: &str, tags: impl IntoIterator<Item = (K, V)>) -> Self {
        let tags = tags.into_iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Self::Native { family: family.to_owned(), tags }
    }

    /// Whether it is an engine's second file for a layer, which tiles the down product.
    #[doc(hidden)]
    pub fn is_down(&self) -> bool {
        matches!(self, Self::FusedMoe { down: true, .. })
    }

    /// The format of the file's contents.
    pub fn format(&self) -> Format {
        match self {
            Self::Mot { .. } => Format::Mot,
            Self::Native { .. } => Format::Native,
            Self::VllmLora { .. } => Format::Nested,
            _ => Format::Flat,
        }
    }

    /// Whether the file may state a `triton_version`. Only vLLM's MoE loader expects the key.
    pub fn takes_triton_version(&self, engine: Engine) -> bool {
        matches!((self, engine), (Self::FusedMoe { .. }, Engine::Vllm))
    }

    /// The name that `engine` looks for on a device, given the device's name as its driver reports it.
    ///
    /// The result is always a single path component. It is an error if the engine has no such kernel.
    pub fn render(&self, engine: Engine, device: &str) -> Result<String, Error> {
        let refuse = |reason: String| Err(Error::name(engine, reason));
        let device = device::spell(self, engine, device)?;
        let block = |[n, k]: [u32; 2]| match engine {
            Engine::Sglang => format!(",block_shape=[{n}, {k}]"),
            _ => format!(",block_shape=[{n},{k}]"),
        };
        let stem = match (self, engine) {
            (
                &Self::FusedMoe { experts, width, dtype, block_shape, per_channel, down },
                Engine::Vllm | Engine::Sglang,
            ) => {
                let sglang = engine == Engine::Sglang;
                let n = if sglang && dtype == Dtype::Int4W4a16 { width / 2 } else { width };
                let tag = match (dtype, sglang) {
                    (Dtype::W16a16, _) | (Dtype::Int8W8a8, false) => String::new(),
                    (Dtype::Fp8W8a16, true) => return refuse(format!("its fused MoE kernel has no {dtype} mode")),
                    _ => format!(",dtype={dtype}"),
                };
                let block = block_shape.filter(|shape| !shape.contains(&0)).map(block).unwrap_or_default();
                let channel = if per_channel && sglang { ",per_channel_quant=True" } else { "" };
                let down = if down { "_down" } else { "" };
                format!("E={experts},N={n},device_name={device}{tag}{block}{channel}{down}")
            }
            (Self::W8a8 { n, k, block_shape }, Engine::Vllm | Engine::Sglang) => {
                format!("N={n},K={k},device_name={device},dtype=fp8_w8a8{}", block(*block_shape))
            }
            (Self::Lora { kernel, k, rank, slices }, Engine::Sglang) => {
                format!("lora_{kernel},K={k},R={rank},S={slices},device={device}")
            }
            (Self::VllmLora { kernel, experts: Some(product), .. }, Engine::Vllm) => {
                format!("{device}_FUSED_MOE_LORA_{}", format!("{product}_{kernel}").to_uppercase())
            }
            (Self::VllmLora { kernel, adds, .. }, Engine::Vllm) => match (kernel, adds) {
                (LoraKernel::Shrink, _) => format!("{device}_SHRINK"),
                (LoraKernel::Expand, true) => format!("{device}_EXPAND_TRUE"),
                (LoraKernel::Expand, false) => format!("{device}_EXPAND_FALSE"),
            },
            (Self::Mot { dtype }, Engine::VllmOmni) => match dtype {
                Dtype::W16a16 | Dtype::Int8W8a8 => format!("device_name={device},dtype=w16a16"),
                Dtype::Fp8W8a8 | Dtype::Int8W8a16 => format!("device_name={device},dtype={dtype}"),
                _ => return refuse(format!("its MoT kernel has no {dtype} mode")),
            },
            (Self::Native { family, tags }, Engine::Native) => {
                let mut parts = tags.iter().flat_map(|(key, value)| [key, value]).chain([family]);
                if let Some(part) = parts.find(|part| part.is_empty() || !part.chars().all(device::is_plain)) {
                    return refuse(format!("{:?} must be letters, digits, `_`, `-` and `.`", excerpt(part)));
                }
                let tags: String = tags.iter().map(|(key, value)| format!(",{key}={value}")).collect();
                format!("{NATIVE_PREFIX}{family}{tags},device={device}")
            }
            _ => return refuse(format!("this kind of file is read only by {}", self.readers())),
        };
        let name = stem + ".json";
        if name.len() > MAX_NAME_BYTES {
            return refuse(format!("{:?} is longer than {MAX_NAME_BYTES} bytes", excerpt(&name)));
        }
        Ok(name)
    }

    fn readers(&self) -> &'static str {
        match self {
            Self::FusedMoe { .. } | Self::W8a8 { .. } => "vllm and sglang",
            Self::Lora { .. } => "sglang",
            Self::VllmLora { .. } => "vllm",
            Self::Mot { .. } => "vllm-omni",
            Self::Native { .. } => "the native kernels",
        }
    }
}
