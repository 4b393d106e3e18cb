//! The layer on tiletune's own kernels, in `kernels/moe/`.

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only `Prepared` launches these"))]
mod around;
mod plan;
#[cfg(feature = "cuda")]
mod prepared;
mod product;
mod repack;
#[cfg(feature = "cuda")]
mod repacker;
#[cfg(feature = "cuda")]
mod workspace;

use std::sync::Arc;

#[cfg(feature = "cuda")]
pub use prepared::{Experts, Operands, Prepared, Routing};
use product::Product;
pub use repack::{Order, Stored};
#[cfg(feature = "cuda")]
pub use repacker::Repacker;
use tiletune_launch::native::Build;
use tiletune_launch::{Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Estimate, GpuLimits, NativePath, NativeTile, Packing, Rejection, Space};
use tiletune_tunecfg::{Entry, FileName, Layout, STANDARD_BATCH_SIZES, Table};

use crate::routing::Routings;
use crate::{Layer, Scaling, Weights};

/// One of a layer's two tables on the native kernel, for one kind of GPU.
///
/// Each product has a table of its own. Whichever is being tuned, a time is that of both products together.
#[derive(Clone, Debug)]
pub struct Native {
    layer: Layer,
    /// Up, then down.
    products: [Product; 2],
    /// Whether the down product's table is the one being tuned.
    down: bool,
    /// The table that is not being tuned, if there is one.
    other: Option<Table<NativeTile>>,
    routings: Arc<Routings>,
}

impl Native {
    /// The up product's table. `path` is by default the best that the GPU has, and `seed` draws the routing.
    ///
    /// # Errors
    /// Why the kernels cannot run this layer.
    pub fn new(layer: Layer, gpu: &GpuLimits, path: Option<NativePath>, seed: u64) -> Result<Self, Rejection> {
        let rule = Rejection::unless;
        let is_known = layer.weights == Weights::Plain || layer.weights.is_fp8() || layer.weights.packing().is_some();
        rule(is_known, "its weights are 16-bit, FP8 or 4-bit")?;
        rule(matches!(layer.dtype, Dtype::Bf16 | Dtype::F16), "its activations are bfloat16 or float16")?;
        around::supported(&layer)?;
        let products = [Product::new(&layer, false, gpu, path)?, Product::new(&layer, true, gpu, path)?];
        Ok(Self { routings: Arc::new(Routings::new(&layer, seed)), layer, products, down: false, other: None })
    }

    /// The down product's table.
    pub fn down_file(&self) -> Self {
        Self { down: true, other: None, ..self.clone() }
    }

    /// This task beside the layer's other table.
    pub fn beside(self, other: Option<Table<NativeTile>>) -> Self {
        Self { other, ..self }
    }

    /// The layer's shape.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// The kernels that route before the products and add up after them. They have nothing to tune.
    pub fn other_kernels(&self) -> [(Source, Build); 2] {
        [around::route(&self.layer, self.products[0].quantise()), around::sum(&self.layer)]
    }

    /// Whether its times include the quantising of the up product's output, since some tiles do that themselves.
    #[cfg(feature = "family")]
    pub(crate) fn times_quantiser(&self) -> bool {
        self.products[0].gemm.shape.is_quantised_next
    }

    fn own(&self) -> &Product {
        &self.products[usize::from(self.down)]
    }

    /// The product that is not being tuned, and its tile. An entry that cannot run is its own task's to report.
    fn companion(&self, tokens: u32) -> (&Product, NativeTile) {
        let product = &self.products[usize::from(!self.down)];
        let saved = self.other.as_ref().and_then(|table| table.lookup(tokens)).filter(|tile| product.runs(tile));
        (product, saved.copied().unwrap_or_else(|| product.default_tile(tokens)))
    }
}

impl Kernel for Native {
    type Config = NativeTile;

    fn source(&self) -> Source {
        product::SOURCE
    }

    fn space(&self, _: &Target) -> Space<NativeTile> {
        let task = self.clone();
        self.own().space().estimate(move |tile, tokens| {
            let (other, other_tile) = task.companion(tokens);
            task.own().estimate(tile, tokens) + Estimate::new(other.estimate(&other_tile, tokens).us())
        })
    }

    fn plan(&self, _: &Target, tokens: u32, tile: &NativeTile) -> Plan {
        let other = self.companion(tokens).1;
        plan::plan(&self.products, &self.routings, tokens, if self.down { [&other, tile] } else { [tile, &other] })
    }

    fn work(&self, tokens: u32) -> Work {
        self.layer.work(tokens)
    }
}

impl Layout for Native {
    fn file_name(&self) -> FileName {
        let layer = &self.layer;
        let scales = layer.weights.scaling().map(|scaling| match scaling {
            Scaling::Tensor => "tensor".to_owned(),
            Scaling::Channel => "channel".to_owned(),
            Scaling::Block([n, k]) => format!("{n}x{k}"),
        });
        let packed = layer.weights.packing().map(|packing| match packing {
            Packing::Int4 { group, zero_points } => format!("int4x{group}{}", if zero_points { "z" } else { "" }),
            _ => layer.weights.to_string(),
        });
        let tags = [
            ("E", Some(layer.experts.to_string())),
            ("N", Some(layer.width.to_string())),
            ("H", Some(layer.hidden.to_string())),
            ("top_k", Some(layer.top_k.to_string())),
            ("among", layer.is_expert_parallel().then(|| layer.global_experts.to_string())),
            ("fp8", scales),
            ("weights", packed),
            ("gate", (!layer.gated).then(|| "none".into())),
            ("out", Some(layer.dtype.name().to_owned())),
            ("product", Some(self.own().name().to_owned())),
        ];
        FileName::native("fused-moe", tags.into_iter().filter_map(|(key, value)| Some((key, value?))))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.into()
    }

    fn default_entry(&self, tokens: u32) -> Entry {
        Entry::from_typed(&self.own().default_tile(tokens)).expect("a tile is a JSON object")
    }
}

#[cfg(test)]
mod tests {
    use tiletune_launch::Activation;

    use super::*;

    #[test]
    fn a_layer_that_cannot_run_is_refused_with_the_reason() {
        let plain = || Layer::new(8, 2, 256, 128);
        let clamp = |limit| Activation::ClampedSwiglu { limit, alpha: 1.0, beta: 0.0 };
        let int4 = |group| Weights::Grouped { bits: 4, group, zero_points: false };
        for (layer, reason) in [
            (Layer { gated: false, ..plain() }, "no gate"),
            (Layer { weights: Weights::Int8Only, ..plain() }, "16-bit, FP8 or 4-bit"),
            (Layer { activation: Activation::ReluSquared, ..plain() }, "no gate"),
            (Layer { activation: clamp(f32::NAN), ..plain() }, "finite"),
            (Layer { activation: clamp(0.0), ..plain() }, "above 0"),
            (Layer { weights: int4(256), ..plain() }, "do not divide 128"),
            (Layer { weights: int4(16), ..plain() }, "no multiple of 32"),
            (Layer { weights: int4(0), ..plain() }, "groups of 0"),
            (Layer { width: 100, ..plain() }, "multiple of 8"),
            (Layer { width: 192, weights: Weights::Fp8(Scaling::Block([128, 128])), ..plain() }, "gate and up"),
            (Layer { top_k: 9, ..plain() }, "top-k"),
            (Layer::new(2000, 2, 256, 128), "1024"),
        ] {
            let refusal = Native::new(layer, &GpuLimits::h100(), None, 0).unwrap_err().to_string();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }
}
