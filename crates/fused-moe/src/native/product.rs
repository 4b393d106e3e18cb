//! The host's side of `kernels/moe/products.cu`: one of the two products.

use tiletune_launch::native::{self, Build, Gemm, Quantise, Value};
use tiletune_launch::{Activation, Dtype, Source};
use tiletune_space::{Estimate, GpuLimits, NativePath, NativeTile, Rejection, Segments, Space};

use super::repack::Repack;
use crate::{Layer, Scaling};

pub const SOURCE: Source = Source::cuda(&[
    native::TYPES,
    native::QUANTISER_OR_ELSE,
    native::GEMM_CORE,
    include_str!("../../kernels/moe/products.cu"),
    "#endif\n",
]);

/// The down product's weights make way for its output if that takes no more than this part of L2.
pub const KEPT_PART: f64 = 0.66;

#[derive(Clone, Debug)]
pub struct Product {
    pub layer: Layer,
    pub down: bool,
    pub gemm: Gemm,
    pub gpu: GpuLimits,
    path: Option<NativePath>,
}

/// The device memory of one product.
pub struct Buffers<P> {
    pub input: P,
    pub input_scales: Option<P>,
    pub weights: P,
    pub weight_scales: Option<P>,
    pub bias: Option<P>,
    pub output: P,
    pub output_scales: Option<P>,
    pub tiles: P,
    pub slots: P,
    pub handover: Handover<P>,
    /// Whether the routing runs ahead of the products, as it does everywhere but in the tuner.
    pub is_routed: bool,
}

/// What both products are told of `kernels/gemm/handover.cuh`.
#[derive(Clone, Copy)]
pub struct Handover<P> {
    /// It holds the counter.
    down_tiles: P,
    experts: u32,
    up_blocks: u32,
}

impl Product {
    pub fn new(layer: &Layer, down: bool, gpu: &GpuLimits, path: Option<NativePath>) -> Result<Self, Rejection> {
        let operands = if layer.weights.is_fp8() { Dtype::Fp8 } else { layer.dtype };
        let (n, k) = if down { (layer.hidden, layer.width) } else { (layer.width, layer.hidden) };
        let mut gemm = Gemm::new(n, k, [operands, operands, layer.dtype]);
        let shape = &mut gemm.shape;
        (shape.gated, shape.gathers, shape.scale_block) = (!down && layer.gated, !down, layer.weights.block());
        (shape.packing, shape.weight_bits) = (layer.weights.packing(), layer.weights.bits()[1]);
        shape.is_quantised_next = !down && matches!(shape.scale_block, Some([_, 128])) && n.is_multiple_of(128);
        gemm.shape.supported(gpu)?;
        let product = Self { layer: layer.clone(), down, gemm, gpu: gpu.clone(), path };
        product.build(&product.default_tile(1)).map(|_| product)
    }

    pub fn name(&self) -> &'static str {
        if self.down { "down" } else { "up" }
    }

    fn segments(&self, tokens: u32) -> Segments {
        let (rows, expected_rows) = (tokens.saturating_mul(self.layer.top_k), self.layer.local_slots(tokens).ceil());
        Segments::Spread { rows, expected_rows: expected_rows as u32, groups: self.layer.experts }
    }

    pub fn default_tile(&self, tokens: u32) -> NativeTile {
        self.gemm.shape.default_tile(self.segments(tokens), &self.gpu, self.path)
    }

    pub fn runs(&self, tile: &NativeTile) -> bool {
        self.gemm.shape.block(tile, &self.gpu).is_ok()
    }

    pub fn space(&self) -> Space<NativeTile> {
        let product = self.clone();
        self.gemm.shape.space(&self.gpu, self.path, move |tokens| product.segments(tokens))
    }

    pub fn estimate(&self, tile: &NativeTile, tokens: u32) -> Estimate {
        self.gemm.shape.estimate(tile, self.segments(tokens), &self.gpu)
    }

    pub fn build(&self, tile: &NativeTile) -> Result<Build, Rejection> {
        let per_channel = self.layer.weights.scaling() == Some(Scaling::Channel);
        let build = self.gemm.build("experts", tile, &self.gpu)?;
        let build = build.define("TOP_K", self.layer.top_k).define("PER_CHANNEL", per_channel);
        Ok(build.define("HAS_BIAS", self.layer.bias).define("ACTIVATION", self.activation()?))
    }

    fn activation(&self) -> Result<String, Rejection> {
        Ok(match (self.layer.activation, self.layer.gated) {
            (Activation::Silu, true) => "silu(gate, up)".into(),
            (Activation::Gelu, true) => "gelu(gate, up)".into(),
            (Activation::GeluTanh, true) => "gelu_tanh(gate, up)".into(),
            (Activation::ReluSquared, false) => "relu_squared(gate)".into(),
            (Activation::ClampedSwiglu { limit, alpha, beta }, true) => {
                let is_sound = limit > 0.0 && [limit, alpha, beta].iter().all(|number| number.is_finite());
                Rejection::unless(is_sound, "a clamp's numbers are finite, and its limit is above 0")?;
                format!("clamped_swiglu(gate, up, {limit:?}f, {alpha:?}f, {beta:?}f)")
            }
            _ => return Err(Rejection::new("experts have no gate if, and only if, they use squared ReLU")),
        })
    }

    /// The rows of the input: tokens, or slots.
    pub fn input_rows(&self, tokens: u32) -> u32 {
        if self.down { tokens * self.layer.top_k } else { tokens }
    }

    /// The size of one expert's weights, as the kernel reads them.
    pub fn expert_bytes(&self) -> u64 {
        let shape = &self.gemm.shape;
        let plain = (1 + u64::from(shape.gated)) * u64::from(shape.n) * u64::from(shape.k * shape.weight_bits / 8);
        Repack::new(&self.gemm, 1).map_or(plain, |repack| repack.packed_bytes)
    }

    /// The input columns that share a scale.
    pub fn scale_depth(&self) -> u32 {
        self.gemm.shape.scale_block.map_or(self.gemm.shape.k, |[_, k]| k)
    }

    /// What makes its input FP8, if its weights are. The down product loads its weights meanwhile.
    pub fn quantise(&self) -> Option<Quantise> {
        let quantise = || Quantise::new(self.layer.dtype, self.gemm.shape.k, self.scale_depth());
        self.layer
            .weights
            .is_fp8()
            .then(|| quantise().expect("the core takes only whole groups of 16-bit rows").admitting_early(true))
    }

    /// Of the up product. It hands half the experts over if the down product follows it directly, and if its blocks
    /// take several tiles each: after a single wave, nothing is ready early.
    pub fn handover<P>(&self, [up, down]: [&NativeTile; 2], tokens: u32, down_tiles: P) -> Handover<P> {
        let up_blocks = self.blocks(up, tokens);
        let is_direct = !self.layer.weights.is_fp8() || self.gemm.shape.tile_quantises(up);
        let claims = |tile: &NativeTile| tile.path == NativePath::Wgmma && tile.cluster.split_k() == 1;
        let is_full = up_blocks + up.cluster.blocks() > self.gpu.sm_count * up.blocks_per_sm;
        let hands_over = is_direct && claims(up) && claims(down) && is_full;
        Handover { down_tiles, experts: if hands_over { self.layer.experts / 2 } else { 0 }, up_blocks }
    }

    fn blocks(&self, tile: &NativeTile, tokens: u32) -> u32 {
        self.gemm.shape.grid(tile, self.segments(tokens), &self.gpu)
    }

    /// Whether the first experts are likely enough to be busy for their weights to be fetched on a guess.
    fn is_crowded(&self, tokens: u32) -> bool {
        2.0 * self.layer.local_slots(tokens) >= f64::from(self.layer.experts)
    }

    /// From one input row's scale to the next row's, and from one block of K to the next. Gathered rows keep their
    /// scales together; sorted ones keep those of neighbours together.
    pub fn scale_strides(&self, tokens: u32) -> [u32; 2] {
        if self.down { [1, self.input_rows(tokens)] } else { [self.gemm.shape.k.div_ceil(self.scale_depth()), 1] }
    }

    pub fn output_part_of_l2(&self, tokens: u32) -> f64 {
        2.0 * self.layer.local_slots(tokens) * f64::from(self.gemm.shape.n) / self.gpu.l2_bytes as f64
    }

    /// The grid and the arguments.
    pub fn launch<P: Copy>(&self, tile: &NativeTile, tokens: u32, on: Buffers<P>) -> ([u32; 3], [Value<P>; 20]) {
        let [row_stride, k_stride] = self.scale_strides(tokens);
        let values = [
            if self.down { self.gemm.input_map(tile, on.input, self.input_rows(tokens)) } else { Value::Int(0) },
            self.gemm.weight_map(tile, on.weights, self.layer.experts),
            Value::Pointer(on.input),
            Value::Pointer(on.weights),
            Value::optional(on.input_scales),
            Value::optional(on.weight_scales),
            Value::Int(row_stride),
            Value::Int(k_stride),
            Value::Pointer(on.output),
            Value::Int(tile.group_m),
            Value::Pointer(on.tiles),
            Value::Pointer(on.slots),
            Value::optional(on.bias),
            Value::optional(on.output_scales),
            Value::Int(tokens * self.layer.top_k),
            Value::Int((self.output_part_of_l2(tokens) <= KEPT_PART).into()),
            Value::Int((on.is_routed && self.is_crowded(tokens)).into()),
            Value::Pointer(on.handover.down_tiles),
            Value::Int(on.handover.experts),
            Value::Int(on.handover.up_blocks),
        ];
        ([self.blocks(tile, tokens), 1, 1], values)
    }
}

#[cfg(test)]
mod tests {
    use tiletune_space::Cluster;

    use super::*;
    use crate::Weights;

    #[test]
    fn experts_are_handed_over_only_after_several_waves_with_no_quantiser_between() {
        let handed = |weights, tokens, block_n, cluster| {
            let layer = Layer { weights, ..Layer::new(128, 8, 2048, 768) };
            let up = Product::new(&layer, false, &GpuLimits::h100(), None).unwrap();
            let mut tile = up.default_tile(tokens);
            (tile.block_n, tile.cluster, tile.blocks_per_sm) = (block_n, cluster, 1);
            up.handover([&tile; 2], tokens, ()).experts
        };
        let fp8 = Weights::Fp8(Scaling::Block([128, 128]));
        assert_eq!(handed(Weights::Plain, 64, 128, Cluster::Alone), 64);
        assert_eq!(handed(Weights::Plain, 1, 128, Cluster::Alone), 0);
        assert_eq!(handed(Weights::Plain, 64, 128, Cluster::SplitK(2)), 0);
        assert_eq!(handed(fp8, 64, 256, Cluster::SharedWeights), 64);
        assert_eq!(handed(fp8, 64, 128, Cluster::SharedWeights), 0);
    }
}
