//! The host's side of `kernels/moe/products.cu`: one of the two products.

use tiletune_launch::native::{self, Build, Gemm, Value};
use tiletune_launch::{Dtype, Source};
use tiletune_space::{Estimate, GpuLimits, NativePath, NativeTile, Rejection, Segments, Space};

use crate::{Layer, Scaling, Weights};

pub const SOURCE: Source =
    Source::cuda(&[native::TYPES, native::GEMM_CORE, include_str!("../../kernels/moe/products.cu")]);

#[derive(Clone, Debug)]
pub struct Product {
    pub layer: Layer,
    pub down: bool,
    pub gemm: Gemm,
    gpu: GpuLimits,
    path: Option<NativePath>,
}

/// The device memory of one product.
pub struct Buffers<P> {
    pub input: P,
    pub input_scales: Option<P>,
    pub weights: P,
    pub weight_scales: Option<P>,
    pub output: P,
    pub tiles: P,
    pub slots: P,
    pub router: P,
}

impl Product {
    pub fn new(layer: &Layer, down: bool, gpu: &GpuLimits, path: Option<NativePath>) -> Result<Self, Rejection> {
        let operands = if layer.weights == Weights::Plain { layer.dtype } else { Dtype::Fp8 };
        let (n, k) = if down { (layer.hidden, layer.width) } else { (layer.width, layer.hidden) };
        let mut gemm = Gemm::new(n, k, [operands, operands, layer.dtype]);
        (gemm.shape.gated, gemm.shape.gathers, gemm.shape.scale_block) = (!down, !down, layer.weights.block());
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
        Ok(build.define("TOP_K", self.layer.top_k).define("PER_CHANNEL", per_channel))
    }

    /// The rows of the input: tokens, or slots.
    pub fn input_rows(&self, tokens: u32) -> u32 {
        if self.down { tokens * self.layer.top_k } else { tokens }
    }

    /// The input columns that share a scale.
    pub fn scale_depth(&self) -> u32 {
        self.gemm.shape.scale_block.map_or(self.gemm.shape.k, |[_, k]| k)
    }

    /// From one input row's scale to the next row's, and from one block of K to the next. Gathered rows keep their
    /// scales together; sorted ones keep those of neighbours together.
    pub fn scale_strides(&self, tokens: u32) -> [u32; 2] {
        if self.down { [1, self.input_rows(tokens)] } else { [self.gemm.shape.k.div_ceil(self.scale_depth()), 1] }
    }

    /// The grid and the arguments.
    pub fn launch<P: Copy>(&self, tile: &NativeTile, tokens: u32, on: Buffers<P>) -> ([u32; 3], [Value<P>; 13]) {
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
            Value::Pointer(on.router),
        ];
        ([self.gemm.shape.grid(tile, self.segments(tokens), &self.gpu), 1, 1], values)
    }
}
