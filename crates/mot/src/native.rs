//! The product on tiletune's own kernel, `kernels/mot.cu`.

use tiletune_launch::native::{self, Build, Gemm, Value};
use tiletune_launch::{Call, Dtype, Kernel, Plan, Source, Target, Work};
use tiletune_space::{GpuLimits, NativePath, NativeTile, Rejection, Segments, Space};
use tiletune_tunecfg::{Entry, FileName, Layout};

use crate::data::Data;
use crate::{Mot, Weights};

const SOURCE: Source = Source::cuda(&[native::TYPES, native::GEMM_CORE, include_str!("../kernels/mot.cu")]);

/// One layer's shape on the native kernel, for one kind of GPU.
#[derive(Clone, Debug)]
pub struct Native {
    shape: Mot,
    gemm: Gemm,
    gpu: GpuLimits,
    path: Option<NativePath>,
}

/// The device memory of one launch. Matrices are row-major, and start at multiples of 16 bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands<P> {
    /// `[M, K]`.
    pub a: P,
    /// FP8 only: `[M]`, fp32.
    pub a_scales: Option<P>,
    /// `[M, N]`. Rows that neither side lists are left as they are.
    pub c: P,
    /// Whether 8-bit weights have a scale for each row, and not one in all.
    pub per_channel: bool,
    /// The text weights and rows.
    pub text: Side<P>,
    /// The VAE weights and rows.
    pub vae: Side<P>,
}

/// The weights of one modality, and the rows that take them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Side<P> {
    /// `[N, K]`.
    pub weights: P,
    /// 8-bit weights only: `[N]` or `[1]`, fp32.
    pub scales: Option<P>,
    /// `[N]`, of the output's type, if the layer has a bias.
    pub bias: Option<P>,
    /// `[count]` 64-bit row numbers, in any order. No row is named twice, on either side.
    pub rows: P,
    /// It may be 0.
    pub count: u32,
}

impl<P> Operands<P> {
    /// With no scales.
    pub fn new(a: P, c: P, text: Side<P>, vae: Side<P>) -> Self {
        Self { a, a_scales: None, c, per_channel: false, text, vae }
    }
}

impl<P> Side<P> {
    /// With no scales and no bias.
    pub fn new(weights: P, rows: P, count: u32) -> Self {
        Self { weights, scales: None, bias: None, rows, count }
    }
}

impl Native {
    /// `path` is by default the best that the GPU has for these types.
    ///
    /// # Errors
    /// Why the kernel cannot run this shape.
    pub fn new(shape: Mot, gpu: &GpuLimits, path: Option<NativePath>) -> Result<Self, Rejection> {
        Rejection::unless(!shape.bias || shape.dtype.bytes() == 2, "a bias is bfloat16 or float16")?;
        let [input, weights] = match shape.weights {
            Weights::Plain => [shape.dtype; 2],
            Weights::Fp8 => [Dtype::Fp8; 2],
            Weights::Int8 => [shape.dtype, Dtype::I8],
        };
        let mut gemm = Gemm::new(shape.n, shape.k, [input, weights, shape.dtype]);
        (gemm.shape.gathers, gemm.shape.gathers_runs, gemm.shape.has_output_map) = (true, true, true);
        let native = Self { shape, gemm, gpu: gpu.clone(), path };
        native.build(&native.default_tile(1)).map(|_| native)
    }

    /// The shape.
    pub fn shape(&self) -> &Mot {
        &self.shape
    }

    fn default_tile(&self, m: u32) -> NativeTile {
        self.gemm.shape.default_tile(self.shape.segments(m), &self.gpu, self.path)
    }

    pub(crate) fn build(&self, tile: &NativeTile) -> Result<Build, Rejection> {
        Ok(self.gemm.build("mot", tile, &self.gpu)?.define("HAS_BIAS", self.shape.bias))
    }

    /// The grid and the arguments.
    pub(crate) fn launch<P: Copy>(&self, tile: &NativeTile, on: Operands<P>) -> ([u32; 3], [Value<P>; 19]) {
        let Operands { text, vae, .. } = on;
        // The lists name distinct rows, so the input and the output have at least this many.
        let rows = (text.count + vae.count).max(1);
        let values = [
            self.gemm.weight_map(tile, text.weights, 1),
            self.gemm.weight_map(tile, vae.weights, 1),
            self.gemm.input_map(tile, on.a, rows),
            Value::Pointer(on.a),
            Value::optional(on.a_scales),
            Value::Pointer(on.c),
            Value::Int(on.per_channel.into()),
            Value::Int(tile.group_m),
            Value::Pointer(text.weights),
            Value::optional(text.scales),
            Value::optional(text.bias),
            Value::Pointer(text.rows),
            Value::Int(text.count),
            Value::Pointer(vae.weights),
            Value::optional(vae.scales),
            Value::optional(vae.bias),
            Value::Pointer(vae.rows),
            Value::Int(vae.count),
            self.gemm.output_map(tile, &self.gpu, on.c, rows),
        ];
        ([self.gemm.shape.grid(tile, Segments::Two(vae.count, text.count), &self.gpu), 1, 1], values)
    }
}

impl Kernel for Native {
    type Config = NativeTile;

    fn source(&self) -> Source {
        SOURCE
    }

    fn space(&self, _: &Target) -> Space<NativeTile> {
        let shape = self.shape.clone();
        self.gemm.shape.space(&self.gpu, self.path, move |m| shape.segments(m))
    }

    fn plan(&self, _: &Target, m: u32, tile: &NativeTile) -> Plan {
        let data = Data::new(&self.shape, m);
        let [text, vae] = [&data.text, &data.vae].map(|side| {
            let weights = &side.weights;
            Side {
                weights: weights.values(),
                scales: weights.scales(),
                bias: weights.bias(),
                rows: &side.rows,
                count: side.count,
            }
        });
        let per_channel = self.shape.weights == Weights::Int8;
        let operands = Operands { a: data.a.values(), a_scales: data.a.scales(), c: &data.c, per_channel, text, vae };
        let (grid, values) = self.launch(tile, operands);
        Plan::new(Call::native(self.build(tile).expect("the space admitted the tile"), grid, values), data.check())
    }

    fn work(&self, batch_size: u32) -> Work {
        self.shape.work(batch_size)
    }
}

impl Layout for Native {
    fn file_name(&self) -> FileName {
        let Mot { n, k, weights, dtype, .. } = self.shape;
        let tags = [n.to_string(), k.to_string(), weights.tag().to_string(), dtype.name().to_owned()];
        FileName::native("mot", ["N", "K", "dtype", "out"].into_iter().zip(tags))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        self.shape.standard_batch_sizes()
    }

    fn default_entry(&self, batch_size: u32) -> Entry {
        Entry::from_typed(&self.default_tile(batch_size)).expect("a tile is a JSON object")
    }
}
