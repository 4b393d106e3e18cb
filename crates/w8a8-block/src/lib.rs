//! The block-scaled FP8 matrix product of vLLM and SGLang, and a native one.
//!
//! `C[M, N] = A[M, K] x B[N, K]^T`, both e4m3. A has an fp32 scale for each row and `block_k` columns, and B one for
//! each `block_n` rows and `block_k` columns. Each K tile's product is scaled before it is added.

#[cfg(feature = "family")]
mod family;
mod launch;
mod native;
#[cfg(feature = "cuda")]
mod prepared;

use serde::{Deserialize, Serialize};
use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Gemm, GemmTile, Rejection, Space, TileAxes};
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, STANDARD_BATCH_SIZES};

#[cfg(feature = "family")]
#[doc(hidden)]
pub use family::W8a8Family;
pub use native::{Native, Operands};
#[cfg(feature = "cuda")]
pub use prepared::{Gated, Prepared};

/// SGLang allocates the partial sums of a split on every call, so more than this is no choice for a server.
const MOST_PARTIAL_BYTES: u64 = 256 << 20;

/// One weight shape on one engine's kernel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct W8a8 {
    /// vLLM or SGLang.
    pub engine: Engine,
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// The scale block, `[n, k]`.
    pub block: [u32; 2],
    /// The type of C.
    pub output: Dtype,
}

/// An entry of the config file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// The tile.
    #[serde(flatten)]
    pub tile: GemmTile,
    /// SGLang on Hopper: compute the transposed tile. Its plain kernel raises on this key, even when false.
    #[serde(rename = "SWAP_AB", default, skip_serializing_if = "std::ops::Not::not")]
    pub swap_ab: bool,
    /// SGLang on Hopper: the blocks that share one tile's K. Its plain kernel raises on this key, even when 1.
    #[serde(rename = "SPLIT_K", default = "unsplit", skip_serializing_if = "is_unsplit")]
    pub split_k: u32,
}

fn unsplit() -> u32 {
    1
}

fn is_unsplit(parts: &u32) -> bool {
    *parts == 1
}

impl W8a8 {
    /// An `n` by `k` weight in blocks of 128 by 128, with a bfloat16 output.
    pub fn new(engine: Engine, n: u32, k: u32) -> Self {
        Self { engine, n, k, block: [128, 128], output: Dtype::Bf16 }
    }

    fn default_config(&self) -> Config {
        let stages = if self.engine == Engine::Sglang { 3 } else { 2 };
        Config { tile: GemmTile::new(64, self.block[0], self.block[1], 32, 4, stages), swap_ab: false, split_k: 1 }
    }

    fn gemm(&self, config: &Config, rows: u32) -> Gemm {
        Gemm::new(rows, self.n, self.k, 8, 8).block_scaled(true).swapped(config.swap_ab).split_k(config.split_k)
    }

    fn scales_suit(&self, tile: &GemmTile) -> bool {
        tile.keeps_to_scales(self.block[1], self.k)
    }

    fn admit(&self, config: &Config, rows: u32, target: &Target) -> Result<(), Rejection> {
        let partial_bytes = 4 * u64::from(config.split_k) * u64::from(rows) * u64::from(self.n);
        let reason = if !self.scales_suit(&config.tile) {
            "the K tile must divide the scale block"
        } else if !config.split_k.is_power_of_two() || config.split_k > self.k.div_ceil(config.tile.block_k) {
            "the split must be a power of two, with a K tile for each part"
        } else if config.split_k > 1 && partial_bytes > MOST_PARTIAL_BYTES {
            "the partial sums of the split are too large"
        } else {
            return self.gemm(config, rows).fits(&config.tile, &target.gpu);
        };
        Err(Rejection::new(reason))
    }
}

impl Kernel for W8a8 {
    type Config = Config;

    fn source(&self) -> Source {
        if self.engine == Engine::Sglang { launch::SGLANG } else { launch::VLLM }
    }

    fn space(&self, target: &Target) -> Space<Config> {
        // The two largest K tiles that the scales allow; FP8 tensor cores need at least 32.
        let dividing = [256, 128, 64, 32].into_iter().filter(|&size| self.block[1].is_multiple_of(size));
        let mut block_k: Vec<u32> = dividing.take(2).collect();
        block_k.reverse();
        let switches = launch::has_switches(target);
        let axes = TileAxes {
            block_m: vec![16, 32, 64, 128, 256],
            block_n: vec![16, 32, 64, 128, 256],
            block_k: if block_k.is_empty() { vec![32] } else { block_k },
            group_m: if switches { vec![1, 8, 32] } else { vec![1, 8, 16, 32, 64] },
            warps: vec![4, 8],
            stages: vec![2, 3, 4, 5, 6, 8],
        };
        let mut space = Space::new(self.default_config()).tile_axes(axes, |config| &mut config.tile);
        if switches {
            space = space.axis("SWAP_AB", [false, true], |config| &mut config.swap_ab);
            space = space.axis("SPLIT_K", [1, 2, 4, 8, 16], |config| &mut config.split_k);
        }
        let (shape, target, model, gpu) = (self.clone(), target.clone(), self.clone(), target.gpu.clone());
        space
            .require(move |config, rows| shape.admit(config, rows, &target))
            .estimate(move |config, rows| model.gemm(config, rows).estimate(&config.tile, &gpu))
    }

    fn plan(&self, _: &Target, batch_size: u32, config: &Config) -> Plan {
        launch::plan(self, batch_size, config)
    }

    fn work(&self, batch_size: u32) -> Work {
        Work::product(batch_size.into(), self.n, self.k, 1.0, 8, 8)
    }
}

impl Layout for W8a8 {
    fn file_name(&self) -> FileName {
        FileName::W8a8 { n: self.n, k: self.k, block_shape: self.block }
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.into()
    }

    fn default_entry(&self, _: u32) -> Entry {
        Entry::from_typed(&self.default_config()).expect("a config is a JSON object")
    }
}

#[cfg(test)]
mod tests {
    use tiletune_space::GpuLimits;

    use super::*;

    #[test]
    fn the_native_kernel_refuses_outputs_that_it_cannot_write() {
        let new =
            |output| Native::new(W8a8 { output, ..W8a8::new(Engine::Native, 512, 512) }, &GpuLimits::h100(), None);
        assert!([Dtype::Bf16, Dtype::F16, Dtype::F32].into_iter().all(|output| new(output).is_ok()));
        for output in [Dtype::Fp8, Dtype::I8, Dtype::U8, Dtype::I32, Dtype::I64, Dtype::U64] {
            assert_eq!(new(output).unwrap_err().to_string(), "the output is bfloat16, float16 or float32");
        }
    }

    #[test]
    fn switches_that_are_off_stay_out_of_the_entry() {
        let plain = W8a8::new(Engine::Sglang, 512, 512).default_config();
        let keys = |config| Entry::from_typed(&config).unwrap().iter().count();
        assert_eq!(keys(plain), 6);
        assert_eq!(keys(Config { swap_ab: true, split_k: 4, ..plain }), 8);
    }

    #[test]
    fn a_k_tile_over_the_scale_block_is_rejected_with_the_reason() {
        let shape = W8a8 { block: [64, 64], ..W8a8::new(Engine::Vllm, 512, 512) };
        let space = shape.space(&Target::new(GpuLimits::h100()));
        assert!(space.points().all(|point| space.config(&point).tile.block_k <= 64));
        let too_deep = space.point(&W8a8::new(Engine::Vllm, 512, 512).default_config());
        assert!(space.admit(&too_deep, 16).unwrap_err().to_string().contains("scale block"));
    }
}
