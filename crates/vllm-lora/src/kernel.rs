//! The configs that are worth trying for a layer, and what each should cost.

use tiletune_launch::{Kernel, Plan, Source, Target, Work};
use tiletune_space::{Gemm, Rejection, Space};
use tiletune_tunecfg::LoraKernel;

use crate::batch::Batch;
use crate::{Config, Layer, launch};

/// Tiles up to the first that covers the whole axis.
pub fn sizes(least: u32, most: u32, extent: u32) -> impl Iterator<Item = u32> {
    let last = extent.checked_next_power_of_two().unwrap_or(most).clamp(least, most);
    (least.ilog2()..=last.ilog2()).map(|power| 1 << power)
}

impl Layer {
    fn gemm(&self, tokens: u32, config: &Config) -> Gemm {
        let [rows, adapters] = Batch { tokens, adapters: self.adapters }.busy();
        let adds = self.kernel == LoraKernel::Expand && self.adds;
        Gemm::new(rows, self.columns(), self.sides()[0], 16, 16)
            .groups(adapters)
            .split_k(config.split_k)
            .accumulates(adds)
    }

    fn admits(&self, config: &Config, tokens: u32, target: &Target) -> Result<(), Rejection> {
        self.gemm(tokens, config).fits(&config.tile(), &target.gpu)?;
        if *config == self.untuned(tokens) {
            return Ok(());
        }
        // Each of these is an entry that some releases change, so a file that has none means the same to all.
        let has_work = config.split_k <= self.sides()[0].div_ceil(config.block_k);
        Rejection::unless(has_work, "a split of K would have no tile")?;
        let is_pipelined = self.kernel == LoraKernel::Expand && target.is_hopper() && config.num_stages > 1;
        Rejection::unless(!is_pipelined, "on Hopper, ptxas before 13.3 can miscompile a pipelined expand")
    }
}

impl Kernel for Layer {
    type Config = Config;

    fn source(&self) -> Source {
        launch::source(self.kernel)
    }

    fn space(&self, target: &Target) -> Space<Config> {
        let [k, n] = self.sides();
        let space = Space::new(self.untuned(1)).axis("block_m", [16, 32, 64, 128], |config| &mut config.block_m);
        let space = match self.kernel {
            LoraKernel::Shrink => space
                .axis("block_n", sizes(16, 128, n), |config| &mut config.block_n)
                .axis("block_k", sizes(32, 512, k), |config| &mut config.block_k)
                .axis("split_k", [1, 2, 4, 8, 16, 32, 64], |config| &mut config.split_k)
                .axis("num_stages", 2..=5, |config| &mut config.num_stages),
            LoraKernel::Expand => space
                .axis("block_n", sizes(32, 512, n), |config| &mut config.block_n)
                .axis("block_k", sizes(16, 128, k), |config| &mut config.block_k)
                .axis("num_stages", 1..=3, |config| &mut config.num_stages),
        };
        let (layer, target, model, gpu) = (self.clone(), target.clone(), self.clone(), target.gpu.clone());
        space
            .axis("num_warps", [2, 4, 8], |config| &mut config.num_warps)
            .require(move |config, tokens| layer.admits(config, tokens, &target))
            .estimate(move |config, tokens| model.gemm(tokens, config).estimate(&config.tile(), &gpu))
    }

    fn plan(&self, target: &Target, tokens: u32, config: &Config) -> Plan {
        launch::plan(self, target, tokens, config)
    }

    /// What passes from shrink to expand is in f32.
    fn work(&self, tokens: u32) -> Work {
        let [rows, adapters] = Batch { tokens, adapters: self.adapters }.busy().map(f64::from);
        let (n, k, slices) = (f64::from(self.columns()), f64::from(self.sides()[0]), self.slices.len() as f64);
        let row_bytes = match self.kernel {
            LoraKernel::Shrink => 2.0 * k + 4.0 * n,
            LoraKernel::Expand => 4.0 * slices * k + n * if self.adds { 4.0 } else { 2.0 },
        };
        let mut work = Work::default();
        (work.bytes, work.operations) = (rows * row_bytes + 2.0 * adapters * n * k, 2.0 * rows * n * k);
        work
    }
}
