//! The fused Mixture-of-Experts layer: the kernel of vLLM and SGLang, and a native one.
//!
//! A layer launches one kernel twice with the same routing. *Up* multiplies each token by the gate and up weights of
//! its experts; *down* multiplies the activated result by their down weights and by the router's weight. Every time
//! here is that of the two products together, without the routing, activation and summing kernels around them.
//!
//! An engine may take the second launch's tile from a `_down` file. The two files are then tuned one after the other,
//! each beside the other's entries as they stand, so that every step can only make the pair faster. A
//! [`Native`] layer always has two files, and with the `cuda` feature `Prepared` runs the whole of it.

mod config;
mod data;
#[cfg(feature = "family")]
mod family;
mod launch;
mod layer;
mod native;
mod routing;
mod rules;
mod source;

use std::sync::Arc;

use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{GemmTile, GpuLimits, Space, TileAxes};
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, STANDARD_BATCH_SIZES, Table};

pub use config::{Config, Tma};
#[cfg(feature = "family")]
#[doc(hidden)]
pub use family::MoeFamily;
pub use layer::{Layer, Scaling, Weights};
#[cfg(feature = "cuda")]
pub use native::{Experts, Operands, Prepared, Repacker, Routing};
pub use native::{Native, Order, Stored};
use routing::Routings;
use rules::Product;
pub use tiletune_launch::Activation;

/// One of a layer's config files on one engine.
#[derive(Clone, Debug)]
pub struct FusedMoe {
    engine: Engine,
    layer: Layer,
    /// Whether the `_down` file is the one being tuned.
    down: bool,
    /// The file that is not being tuned, if the engine would find one.
    other: Option<Table<Config>>,
    /// Whether the GPU has so little shared memory that SGLang's FP8 defaults are smaller tiles.
    is_cramped: bool,
    routings: Arc<Routings>,
}

impl FusedMoe {
    /// The main file of a layer, on vLLM or SGLang. `seed` draws the routing.
    pub fn new(engine: Engine, layer: Layer, seed: u64) -> Self {
        let routings = Arc::new(Routings::new(&layer, seed));
        Self { engine, routings, layer, down: false, other: None, is_cramped: false }
    }

    /// This task with the engine's default entries for that GPU, and not for an H100.
    pub fn on(self, gpu: &GpuLimits) -> Self {
        Self { is_cramped: gpu.shared_bytes_per_block < 128 << 10, ..self }
    }

    /// The layer's `_down` file, if the engine would use one on this GPU.
    pub fn down_file(&self, gpu: &GpuLimits) -> Option<Self> {
        let layer = &self.layer;
        let vllm_would = gpu.compute_capability == (9, 0)
            && layer.weights == Weights::Fp8(Scaling::Block([128, 128]))
            && (layer.gated && layer.dtype == Dtype::Bf16 && !layer.is_expert_parallel())
            && (layer.hidden >= 4096 && layer.width.is_multiple_of(128));
        (self.engine == Engine::Sglang || vllm_would).then(|| Self { down: true, other: None, ..self.clone() })
    }

    /// This task beside the layer's other file: the `_down` file for the main one, and the reverse.
    pub fn beside(self, other: Option<Table<Config>>) -> Self {
        Self { other, ..self }
    }

    /// The layer's shape.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    fn tile_axes(&self) -> TileAxes {
        let tma = self.layer.weights.suits_tma();
        let (least_k, most_k) = self.block_k_range();
        TileAxes {
            // The down launch takes the up launch's.
            block_m: if self.down { vec![rules::ANY_BLOCK_M] } else { vec![16, 32, 64, 128, 256] },
            block_n: vec![32, 64, 128, 256],
            block_k: [32, 64, 128, 256].into_iter().filter(|size| (least_k..=most_k).contains(size)).collect(),
            group_m: if tma { vec![1, 8, 16, 64] } else { vec![1, 8, 16, 32, 64] },
            warps: vec![4, 8],
            stages: vec![2, 3, 4, 5, 6, 8],
        }
    }
}

impl Kernel for FusedMoe {
    type Config = Config;

    fn source(&self) -> Source {
        source::source(self.engine, self.layer.weights)
    }

    fn space(&self, target: &Target) -> Space<Config> {
        let base =
            Config { split_k: self.default_config(1).split_k, ..Config::new(GemmTile::new(16, 64, 64, 1, 4, 3)) };
        let mut space = Space::new(base).tile_axes(self.tile_axes(), |config| &mut config.tile);
        space = space.axis("USE_TMA", self.tma_choices(target), |config| &mut config.tma);
        let (task, device, model, model_device) = (self.clone(), target.clone(), self.clone(), target.clone());
        space.require(move |config, tokens| task.admit(&device, tokens, config)).estimate(move |config, tokens| {
            let [up, down] = model.products(&model_device, tokens, config);
            let estimate = |product: Product| model.gemm(&product, tokens).estimate(&product.tile, &model_device.gpu);
            estimate(up) + estimate(down)
        })
    }

    fn plan(&self, target: &Target, tokens: u32, config: &Config) -> Plan {
        launch::plan(self, target, tokens, self.products(target, tokens, config))
    }

    fn work(&self, tokens: u32) -> Work {
        self.layer.work(tokens)
    }

    fn entry(&self, tokens: u32, config: &Config) -> Config {
        self.as_written(tokens, config)
    }
}

impl Layout for FusedMoe {
    fn file_name(&self) -> FileName {
        let weights = self.layer.weights;
        FileName::FusedMoe {
            experts: self.layer.experts,
            width: self.layer.width,
            dtype: weights.tag(),
            block_shape: weights.block(),
            per_channel: weights.scaling() == Some(Scaling::Channel),
            down: self.down,
        }
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.into()
    }

    fn default_entry(&self, tokens: u32) -> Entry {
        Entry::from_typed(&self.default_config(tokens)).expect("a config is a JSON object")
    }
}
