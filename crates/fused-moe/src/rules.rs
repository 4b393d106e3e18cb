//! What each engine's launcher makes of an entry, and what it does with none.

use tiletune_launch::Target;
use tiletune_space::{Gemm, GemmTile, Rejection};
use tiletune_tunecfg::Engine;

use crate::{Config, FusedMoe, Scaling, Tma, Weights, source};

/// Stands for the up launch's `BLOCK_SIZE_M` in the space of a `_down` file.
pub const ANY_BLOCK_M: u32 = 64;

/// One of the two launches, with the launcher's choices made.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub down: bool,
    pub n: u32,
    pub k: u32,
    pub tile: GemmTile,
    pub block: Option<[u32; 2]>,
    pub weights_by_tma: bool,
    /// The up launch stores its rows in routed order, and the down launch reads them so through TMA.
    pub sorted: bool,
    pub swapped: bool,
}

/// The K tile that an engine launches for an entry's, under scale blocks of `[n, k]`. vLLM cuts it to the block.
pub fn launched_block_k(engine: Engine, block_k: u32, [n, k]: [u32; 2]) -> u32 {
    if engine == Engine::Vllm { block_k.min(n).min(k) } else { block_k }
}

impl FusedMoe {
    /// The entry that the engine acts as if it had, where it finds no file.
    pub(crate) fn default_config(&self, tokens: u32) -> Config {
        match (self.down, self.engine) {
            (true, Engine::Sglang) => self.up_config(tokens),
            (true, _) => Config { tma: Tma::Off, ..Config::new(GemmTile::new(0, 0, 0, 1, 4, 3)) },
            (false, _) => self.built_in(tokens),
        }
    }

    /// The main file's entry, as the `_down` task finds it.
    fn up_config(&self, tokens: u32) -> Config {
        self.other_config(tokens).unwrap_or_else(|| self.built_in(tokens))
    }

    fn other_config(&self, tokens: u32) -> Option<Config> {
        self.other.as_ref()?.lookup(tokens).copied()
    }

    fn built_in(&self, m: u32) -> Config {
        let (experts, weights) = (self.layer.experts, self.layer.weights);
        let step =
            |limits: &[(u32, u32)], above| limits.iter().find(|(most, _)| m <= *most).map_or(above, |step| step.1);
        let tile = match (self.engine, weights) {
            (Engine::Sglang, Weights::Fp8(Scaling::Block([n, k]))) => GemmTile::new(64, n, k, 32, 4, 3),
            (Engine::Sglang, Weights::Fp8(_)) if self.is_cramped && m <= experts => GemmTile::new(32, 64, 256, 1, 4, 4),
            (Engine::Sglang, Weights::Fp8(_)) if self.is_cramped => GemmTile::new(64, 128, 256, 64, 4, 2),
            (Engine::Sglang, Weights::Fp8(_)) if m <= experts => GemmTile::new(64, 128, 128, 1, 4, 4),
            (Engine::Sglang, Weights::Fp8(_)) => GemmTile::new(128, 256, 128, 32, 8, 4),
            (Engine::Sglang, _) if m <= experts => GemmTile::new(16, 32, 64, 1, 4, 3),
            (Engine::Sglang, _) => GemmTile::new(64, 64, 32, 8, 4, 3),
            (_, Weights::Fp8(Scaling::Block([n, k]))) => {
                let (n, stages) = if m <= 8 && n.is_multiple_of(64) { (64, step(&[(4, 4)], 3)) } else { (n, 3) };
                GemmTile::new(step(&[(64, 16)], 64), n, k, step(&[(16, 1)], 32), 4, stages)
            }
            (_, Weights::Grouped { .. }) => {
                let block_m = match self.cuda_kernel_group(m) {
                    Some(_) => m.min(16).next_power_of_two(),
                    None => step(&[(20, 16), (40, 32)], 64),
                };
                return Config { split_k: Some(1), ..Config::new(GemmTile::new(block_m, 0, 0, 1, 4, 3)) };
            }
            _ => GemmTile::new(
                step(&[(32, 16), (96, 32), (512, 64)], 128),
                step(&[(64, 64)], 128),
                if matches!(weights, Weights::Fp8(_)) { 128 } else { step(&[(64, 128)], 64) },
                if m / experts > 128 { 16 } else { 1 },
                step(&[(128, 4)], 8),
                step(&[(32, 4)], 3),
            ),
        };
        Config::new(tile)
    }

    /// The group size, if vLLM may give this batch to a CUDA kernel that reads the same entry.
    fn cuda_kernel_group(&self, tokens: u32) -> Option<u32> {
        let few = u64::from(tokens) * u64::from(self.layer.top_k) <= 6 * u64::from(self.layer.experts);
        match self.layer.weights {
            Weights::Grouped { bits: 4, group: group @ (32 | 64 | 128), .. } if few && self.engine == Engine::Vllm => {
                Some(group)
            }
            _ => None,
        }
    }

    /// Whether vLLM skips the sort and gives each choice a block of its own.
    pub(crate) fn is_unsorted(&self, tokens: u32) -> bool {
        let layer = &self.layer;
        self.engine == Engine::Vllm
            && 4 * u64::from(tokens) * u64::from(layer.top_k) <= layer.global_experts.into()
            && !layer.is_expert_parallel()
            && !matches!(layer.weights, Weights::Grouped { .. })
    }

    /// The K tiles worth trying. A scale block caps them.
    pub(crate) fn block_k_range(&self) -> (u32, u32) {
        let most = match self.layer.weights.block() {
            Some([n, k]) if self.engine == Engine::Vllm || self.down && self.splits_blocks() => n.min(k),
            Some([_, k]) => k,
            None => 256,
        };
        (if self.layer.weights.bits()[0] == 8 && most > 64 { 64 } else { 32 }, most.max(32))
    }

    /// Whether SGLang has cut the scale blocks to fit the width, which turns the down weights' blocks on their side.
    fn splits_blocks(&self) -> bool {
        let cut = |[n, k]: [u32; 2]| n < k && !self.layer.width.is_multiple_of(k);
        self.engine == Engine::Sglang && self.layer.weights.block().is_some_and(cut)
    }

    pub(crate) fn tma_choices(&self, target: &Target) -> Vec<Tma> {
        let weights = self.layer.weights;
        let aligned = self.layer.hidden.is_multiple_of(16) && self.layer.width.is_multiple_of(16);
        match self.engine {
            _ if !(9..=10).contains(&target.gpu.compute_capability.0) || !weights.suits_tma() || !aligned => {
                vec![Tma::Unset]
            }
            Engine::Vllm if self.down => vec![Tma::On],
            _ if !source::reads_tma(target, self.down) => vec![Tma::Unset],
            Engine::Sglang => vec![Tma::On, Tma::Unset],
            Engine::Vllm if weights != Weights::Plain => vec![Tma::Off, Tma::Unset],
            _ => vec![Tma::Unset],
        }
    }

    /// SGLang warns about a `_down` entry whose `BLOCK_SIZE_M` is not the up entry's, and older releases refuse it.
    pub(crate) fn as_written(&self, tokens: u32, config: &Config) -> Config {
        let mut written = *config;
        if self.down && config.tile.block_m > 0 {
            written.tile.block_m = self.up_config(tokens).tile.block_m;
        }
        written
    }

    pub(crate) fn products(&self, target: &Target, tokens: u32, config: &Config) -> [Product; 2] {
        let layer = &self.layer;
        let (up, down) =
            if self.down { (self.up_config(tokens), Some(*config)) } else { (*config, self.other_config(tokens)) };
        let (down, sorted) = if self.engine == Engine::Sglang {
            let down = down.unwrap_or(up);
            (down, down.tma == Tma::On && target.gpu.compute_capability.0 >= 9)
        } else {
            let usable = |down: &Config| {
                down.tma == Tma::On
                    && source::reads_tma(target, true)
                    && !self.is_unsorted(tokens)
                    && up.tile.block_m.is_multiple_of(16)
                    && layer.hidden.is_multiple_of(down.tile.block_n)
            };
            down.filter(usable).map_or((up, false), |down| (down, true))
        };
        let down = Config { tile: GemmTile { block_m: up.tile.block_m, ..down.tile }, ..down };
        [(false, up), (true, down)].map(|(down, config)| self.product(target, tokens, down, config, sorted))
    }

    fn product(&self, target: &Target, tokens: u32, down: bool, config: Config, sorted: bool) -> Product {
        let (layer, mut tile) = (&self.layer, config.tile);
        let (n, k) = if down { (layer.hidden, layer.width) } else { (layer.up_rows(), layer.hidden) };
        let fp8 = matches!(layer.weights, Weights::Fp8(_));
        let mut block = layer.weights.block();
        if tile.block_n == 0 || tile.block_k == 0 {
            let one_row = tokens == 1 && (!down || layer.top_k == 1);
            (tile.block_n, tile.block_k) = if one_row { (32, 64) } else { (64, 32) };
        }
        tile.block_k = block.map_or(tile.block_k, |block| launched_block_k(self.engine, tile.block_k, block));
        if let Some([block_n, block_k]) = block.filter(|_| down && self.splits_blocks()) {
            tile.block_k = tile.block_k.min(block_n).min(block_k);
            block = Some([block_k, block_n]);
        }
        let major = target.gpu.compute_capability.0;
        let weights_by_tma = if self.engine == Engine::Sglang {
            config.tma == Tma::On && major >= 9
        } else {
            let divides = n.is_multiple_of(tile.block_n) && k.is_multiple_of(tile.block_k);
            config.tma != Tma::Off && fp8 && block.is_some() && (9..=10).contains(&major) && divides
        };
        let swapped = fp8 && target.is_hopper() && tile.block_m < 64 && tile.block_n >= 64;
        Product { down, n, k, tile, block, weights_by_tma, sorted, swapped }
    }

    pub(crate) fn gemm(&self, product: &Product, tokens: u32) -> Gemm {
        let [input_bits, weight_bits] = self.layer.weights.bits();
        Gemm::new(self.layer.local_slots(tokens).ceil() as u32, product.n, product.k, input_bits, weight_bits)
            .groups(self.layer.experts)
            .block_scaled(product.block.is_some())
            .swapped(product.swapped)
    }

    pub(crate) fn admit(&self, target: &Target, tokens: u32, config: &Config) -> Result<(), Rejection> {
        let products = self.products(target, tokens, config);
        if self.down && self.engine == Engine::Vllm && config.tma == Tma::On && !products[1].sorted {
            return Err(Rejection::new("vLLM would not use this entry of the _down file"));
        }
        // An entry also serves smaller batches, down to halfway to the next key.
        if let Some(group) = self.cuda_kernel_group(tokens / 2).filter(|_| config.tile.block_k > 0)
            && source::may_serve_int4_by_cuda(target)
            && !(config.tile.block_m <= 64 && [1, 2, 4, 8].map(|groups| groups * group).contains(&config.tile.block_k))
        {
            return Err(Rejection::new("vLLM's CUDA kernel for small int4 batches cannot take this tile"));
        }
        products.iter().try_for_each(|product| {
            let block_k = product.tile.block_k;
            if product.block.is_some_and(|[_, scale_k]| !product.tile.keeps_to_scales(scale_k, product.k)) {
                return Err(Rejection::new("the K tile must divide the scale block"));
            }
            let unmasked = self.engine == Engine::Vllm && matches!(self.layer.weights, Weights::Grouped { .. });
            if unmasked && config.tile.block_k > 0 && !product.k.is_multiple_of(block_k) {
                return Err(Rejection::new("the K tile must divide K, or the kernel reads past the weights"));
            }
            self.gemm(product, tokens).fits(&product.tile, &target.gpu)
        })
    }
}

#[cfg(test)]
mod tests {
    use tiletune_launch::Kernel;
    use tiletune_space::GpuLimits;
    use tiletune_tunecfg::Layout;

    use super::*;
    use crate::Layer;

    fn deepseek(engine: Engine) -> FusedMoe {
        FusedMoe::new(
            engine,
            Layer { weights: Weights::Fp8(Scaling::Block([128, 128])), ..Layer::new(256, 8, 7168, 256) },
            0,
        )
    }

    fn entry(block_m: u32, block_k: u32, tma: Tma) -> Config {
        Config { tma, ..Config::new(GemmTile::new(block_m, 128, block_k, 1, 4, 3)) }
    }

    #[test]
    fn vllm_cuts_a_deep_k_tile_and_sglang_cannot_run_it() {
        let (target, deep) = (Target::new(GpuLimits::h100()), entry(64, 256, Tma::Unset));
        assert_eq!(deepseek(Engine::Vllm).products(&target, 64, &deep).map(|product| product.tile.block_k), [128, 128]);
        assert!(deepseek(Engine::Sglang).admit(&target, 64, &deep).unwrap_err().to_string().contains("scale block"));
    }

    #[test]
    fn sglangs_fp8_default_fits_a_small_shared_memory() {
        let mut l40s = GpuLimits::h100();
        (l40s.compute_capability, l40s.shared_bytes_per_block) = ((8, 9), 99 << 10);
        let layer = Layer { weights: Weights::Fp8(Scaling::Channel), ..Layer::new(8, 2, 4096, 7168) };
        let (large, target) = (FusedMoe::new(Engine::Sglang, layer, 0), Target::new(l40s));
        let small = large.clone().on(&target.gpu);
        assert!(large.admit(&target, 512, &large.default_config(512)).is_err());
        for (tokens, tile) in [(8, GemmTile::new(32, 64, 256, 1, 4, 4)), (9, GemmTile::new(64, 128, 256, 64, 4, 2))] {
            assert_eq!(small.default_config(tokens).tile, tile);
            assert!(small.admit(&target, tokens, &Config::new(tile)).is_ok());
        }
    }

    #[test]
    fn int4_tiles_keep_to_the_cuda_kernel_only_in_releases_that_serve_with_it() {
        let weights = Weights::Grouped { bits: 4, group: 128, zero_points: false };
        let task = FusedMoe::new(Engine::Vllm, Layer { weights, ..Layer::new(128, 8, 2048, 768) }, 0);
        let (old, shallow) = (Target::new(GpuLimits::h100()), entry(16, 64, Tma::Unset));
        assert!(task.admit(&old, 4, &shallow).is_err() && task.admit(&old, 4096, &shallow).is_ok());
        assert!(task.admit(&old.of_any_release(), 4, &shallow).is_ok());
    }

    #[test]
    fn the_down_launch_takes_the_row_tile_of_the_up_entry() {
        let target = Target::new(GpuLimits::h100());
        for engine in [Engine::Vllm, Engine::Sglang] {
            let up = [(64, entry(32, 128, Tma::Unset))].into_iter().collect();
            let task = deepseek(engine).down_file(&target.gpu).unwrap().beside(Some(up));
            let [up, down] = task.products(&target, 64, &entry(ANY_BLOCK_M, 64, Tma::On));
            assert_eq!((up.tile.block_k, down.tile.block_m, down.tile.block_k), (128, 32, 64));
            assert!(up.sorted && down.weights_by_tma);
            assert_eq!(task.entry(64, &entry(ANY_BLOCK_M, 64, Tma::On)).tile.block_m, 32);
        }
    }

    #[test]
    fn vllm_has_a_down_file_only_where_it_would_read_one() {
        let target = Target::new(GpuLimits::h100());
        assert!(FusedMoe::new(Engine::Vllm, Layer::new(8, 2, 4096, 7168), 0).down_file(&target.gpu).is_none());
        let down = deepseek(Engine::Vllm).down_file(&target.gpu).unwrap();
        assert_eq!(down.default_entry(1).to_string(), r#"{"USE_TMA":false}"#);
        assert!(down.admit(&target, 8, &entry(16, 128, Tma::On)).is_err(), "eight tokens are not sorted");
    }
}
