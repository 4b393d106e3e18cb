//! The product on tiletune's own kernel, `kernels/w8a8.cu`.

use tiletune_launch::native::{self, Build, Destination, Gemm, Value};
use tiletune_launch::{Call, Dtype, Kernel, Plan, Source, Target, Tensor, Work};
use tiletune_space::{GpuLimits, NativePath, NativeTile, Rejection, Segments, Space};
use tiletune_tunecfg::{Entry, FileName, Layout, STANDARD_BATCH_SIZES};

use crate::{W8a8, launch};

const SOURCE: Source = Source::cuda(&[
    native::TYPES,
    native::QUANTISER_OR_ELSE,
    native::GEMM_CORE,
    include_str!("../kernels/w8a8.cu"),
    "#endif\n",
]);

/// One weight shape on the native kernel, for one kind of GPU.
#[derive(Clone, Debug)]
pub struct Native {
    shape: W8a8,
    pub(crate) gemm: Gemm,
    gpu: GpuLimits,
    path: Option<NativePath>,
}

/// The device memory of one launch. `a`, `b` and `c` are row-major, and start at multiples of 16 bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands<P> {
    /// The rows of `a` and `c`.
    pub m: u32,
    /// `[M, K]`, e4m3.
    pub a: P,
    /// `[M, ceil(K / block_k)]`, fp32.
    pub a_scales: P,
    /// In elements, from one row's scale to the next row's, and from one block of K to the next.
    pub a_scale_strides: [u32; 2],
    /// `[N, K]`, e4m3.
    pub b: P,
    /// `[ceil(N / block_n), ceil(K / block_k)]`, fp32, row-major.
    pub b_scales: P,
    /// `[M, N]`, of the shape's output type.
    pub c: P,
    /// Whether no kernel that may still be running writes `b`. It then starts to load while those ahead finish, which
    /// saves a small batch a microsecond or two.
    pub is_settled: bool,
}

impl<P> Operands<P> {
    /// Takes each operand with its scales. Those of `a` are column-major, which is the fastest.
    pub fn new(m: u32, [a, a_scales]: [P; 2], [b, b_scales]: [P; 2], c: P) -> Self {
        Self { m, a, a_scales, a_scale_strides: [1, m], b, b_scales, c, is_settled: false }
    }
}

impl Native {
    /// `path` is by default the best that the GPU has.
    ///
    /// # Errors
    /// Why the kernel cannot run this shape.
    pub fn new(shape: W8a8, gpu: &GpuLimits, path: Option<NativePath>) -> Result<Self, Rejection> {
        let mut gemm = Gemm::new(shape.n, shape.k, [Dtype::Fp8, Dtype::Fp8, shape.output]);
        (gemm.shape.scale_block, gemm.shape.has_output_map) = (Some(shape.block), true);
        let native = Self { shape, gemm, gpu: gpu.clone(), path };
        native.build(&native.default_tile(1)).map(|_| native)
    }

    /// The same weights as gate rows and then up rows, whose product is `silu(gate) * up`, quantised for the next.
    #[doc(hidden)]
    pub fn gated(mut self) -> Result<Self, Rejection> {
        Rejection::unless(self.shape.n.is_multiple_of(2), "gate and up have as many rows as each other")?;
        let shape = &mut self.gemm.shape;
        (shape.n, shape.gated, shape.is_quantised_next) = (self.shape.n / 2, true, true);
        self.build(&self.default_tile(1)).map(|_| self)
    }

    /// The shape.
    pub fn shape(&self) -> &W8a8 {
        &self.shape
    }

    fn default_tile(&self, m: u32) -> NativeTile {
        let shape = &self.gemm.shape;
        let predicted =
            shape.predicted_tile(m, &self.gpu).filter(|tile| self.path.is_none_or(|path| path == tile.path));
        predicted.unwrap_or_else(|| shape.default_tile(Segments::One(m), &self.gpu, self.path))
    }

    pub(crate) fn build(&self, tile: &NativeTile) -> Result<Build, Rejection> {
        self.gemm.build("w8a8", tile, &self.gpu)
    }

    /// The grid and the arguments.
    pub(crate) fn launch<P: Copy>(
        &self,
        tile: &NativeTile,
        on: Operands<P>,
        c_scales: Option<P>,
    ) -> ([u32; 3], [Value<P>; 14]) {
        let values = [
            self.gemm.input_map(tile, on.a, on.m),
            self.gemm.weight_map(tile, on.b, 1),
            Value::Pointer(on.a),
            Value::Pointer(on.b),
            Value::Pointer(on.a_scales),
            Value::Pointer(on.b_scales),
            Value::Int(on.a_scale_strides[0]),
            Value::Int(on.a_scale_strides[1]),
            Value::Pointer(on.c),
            Value::Int(on.m),
            Value::Int(tile.group_m),
            Value::optional(c_scales),
            Value::Int(on.is_settled.into()),
            self.gemm.output_map(tile, &self.gpu, on.c, on.m),
        ];
        ([self.gemm.shape.grid(tile, Segments::One(on.m), &self.gpu), 1, 1], values)
    }
}

impl Kernel for Native {
    type Config = NativeTile;

    fn source(&self) -> Source {
        SOURCE
    }

    fn space(&self, _: &Target) -> Space<NativeTile> {
        self.gemm.shape.space(&self.gpu, self.path, Segments::One)
    }

    /// The scales of A are column-major, as the quantising kernel writes them and as cuBLAS wants them. The
    /// weights are settled, as a server's are.
    fn plan(&self, _: &Target, m: u32, tile: &NativeTile) -> Plan {
        let (a, b, c) = launch::operands(&self.shape, m);
        let a = a.scales_by_column();
        let [a_scales, b_scales]: [&Tensor; 2] = [&a, &b].map(|matrix| matrix.scales().expect("FP8 has scales"));
        let to = Destination::new(&self.gemm, tile, &c.spec.name, m);
        let operands = Operands::new(m, [a.values(), a_scales], [b.values(), b_scales], &to.output);
        let (grid, values) = self.launch(tile, Operands { is_settled: true, ..operands }, to.scales.as_ref());
        let call = Call::native(self.build(tile).expect("the space admitted the tile"), grid, values);
        let mut check = launch::check(&W8a8 { n: self.gemm.shape.n, ..self.shape }, m, a, b, &c);
        check.gated = self.gemm.shape.gated;
        to.plan(call, check)
    }

    fn work(&self, batch_size: u32) -> Work {
        self.shape.work(batch_size)
    }
}

impl Layout for Native {
    fn file_name(&self) -> FileName {
        let W8a8 { n, k, block: [block_n, block_k], output, .. } = self.shape;
        let tags = [n.to_string(), k.to_string(), format!("{block_n}x{block_k}"), output.name().to_owned()];
        let gate = self.gemm.shape.gated.then(|| ("gate", "silu".to_owned()));
        FileName::native("w8a8-block", ["N", "K", "block", "out"].into_iter().zip(tags).chain(gate))
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_BATCH_SIZES.into()
    }

    fn default_entry(&self, batch_size: u32) -> Entry {
        Entry::from_typed(&self.default_tile(batch_size)).expect("a tile is a JSON object")
    }
}
