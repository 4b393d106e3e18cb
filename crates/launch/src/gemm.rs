//! The host's side of the GEMM core in `kernels/gemm/`: its source, its macros and its tensor maps.

use tiletune_space::{Cluster, GpuLimits, NativeGemm, NativePath, NativeTile, Packing, Rejection};

use crate::Dtype;
use crate::build::Build;
use crate::quantise::Quantise;
use crate::value::Value;

/// The core's source. It follows [`TYPES`](crate::native::TYPES), and a family's kernel follows it.
pub const GEMM_CORE: &str = concat!(
    include_str!("../kernels/gemm/packed.cuh"),
    include_str!("../kernels/gemm/layout.cuh"),
    include_str!("../kernels/gemm/schedule.cuh"),
    include_str!("../kernels/gemm/copy.cuh"),
    include_str!("../kernels/gemm/promote.cuh"),
    include_str!("../kernels/gemm/epilogue.cuh"),
    "#if QUANTISES\n",
    include_str!("../kernels/fp8.cuh"),
    include_str!("../kernels/gemm/quantised.cuh"),
    "#endif\n",
    "#if HOPPER\n",
    include_str!("../kernels/gemm/hopper_ptx.cuh"),
    include_str!("../kernels/gemm/handover.cuh"),
    include_str!("../kernels/gemm/claim.cuh"),
    include_str!("../kernels/gemm/hopper_load.cuh"),
    include_str!("../kernels/gemm/hopper_runs.cuh"),
    include_str!("../kernels/gemm/hopper_finish.cuh"),
    include_str!("../kernels/gemm/hopper_store.cuh"),
    include_str!("../kernels/gemm/remnant.cuh"),
    include_str!("../kernels/gemm/hopper_multiply.cuh"),
    include_str!("../kernels/gemm/hopper.cuh"),
    "#else\n",
    include_str!("../kernels/gemm/ampere.cuh"),
    "#endif\n",
);

/// The order of 4-bit weights, for a kernel that writes it.
#[doc(hidden)]
pub const PACKED: &str = include_str!("../kernels/gemm/packed.cuh");

/// A product on the core, with its number types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gemm {
    /// The sizes and the structure.
    pub shape: NativeGemm,
    types: [Dtype; 3],
}

impl Gemm {
    /// A plain product, given the types of its input, weights and output.
    pub fn new(n: u32, k: u32, [input, weights, output]: [Dtype; 3]) -> Self {
        let mut shape = NativeGemm::new(n, k, input.bits());
        (shape.weight_bits, shape.output_bits) = (weights.bits(), output.bits());
        Self { shape, types: [input, weights, output] }
    }

    pub(crate) fn output(&self) -> Dtype {
        self.types[2]
    }

    /// What quantises the output after a tile that does not, if it is to be quantised. Only an expert layer, which gathers,
    /// knows the kernel after that.
    #[doc(hidden)]
    pub fn quantise(&self) -> Option<Quantise> {
        let quantise = Quantise::new(self.output(), self.shape.n, 128).ok().filter(|_| self.shape.is_quantised_next);
        quantise.map(|own| own.admitting_early(self.shape.gathers))
    }

    /// Defines the macros that the layout of the weights follows from.
    #[doc(hidden)]
    pub fn shaped(&self, build: Build) -> Build {
        let NativeGemm { n, k, packing, .. } = self.shape;
        let name = packing.map_or("UNPACKED", |packing| match packing {
            Packing::Mxfp4 => "MXFP4",
            Packing::Nvfp4 => "NVFP4",
            Packing::Int4 { .. } => "INT4",
        });
        let build = build.define("SHAPE_N", n).define("SHAPE_K", k).define_type("INPUT", self.types[0]);
        let build = build.define("PACKING", name).define("GROUP_K", packing.map_or(64, Packing::group));
        build.define("ZERO_POINTS", packing.is_some_and(Packing::has_zero_points))
    }

    /// The compile of a family's kernel for a tile. `group_m` is no part of it, being an argument.
    pub fn build(&self, symbol: &'static str, tile: &NativeTile, gpu: &GpuLimits) -> Result<Build, Rejection> {
        use Dtype::{Bf16, F16, F32, Fp8, I8};
        let (shape, [input, weights, output]) = (&self.shape, self.types);
        Rejection::unless(
            matches!((input, weights), (Bf16, Bf16 | I8) | (F16, F16 | I8) | (Fp8, Fp8)),
            "the input and weights are both bfloat16, float16 or FP8, or the weights are int8 under a 16-bit input",
        )?;
        Rejection::unless(matches!(output, Bf16 | F16 | F32), "the output is bfloat16, float16 or float32")?;
        shape.supported(gpu)?;
        let block = shape.block(tile, gpu)?;
        let [scale_n, scale_k] = shape.scale_block.unwrap_or([0, 0]);
        let pair = match tile.cluster {
            Cluster::SharedInput => "SHARE_INPUT",
            Cluster::SharedWeights => "SHARE_WEIGHTS",
            _ => "ALONE",
        };
        let numbers = [
            ("UNPACKS", shape.packing.is_some().into()),
            ("QUANTISES", shape.tile_quantises(tile).into()),
            ("OUTPUT_MAP", shape.has_output_map.into()),
            ("IS_LARGE_RUN", shape.is_large_run(tile).into()),
            ("GATED", shape.gated.into()),
            ("GATHER", shape.gathers.into()),
            ("SCALE_N", scale_n),
            ("SCALE_K", scale_k),
            ("HOPPER", (tile.path == NativePath::Wgmma).into()),
            ("FP8_MMA", (tile.path == NativePath::MmaFp8).into()),
            ("BLOCK_M", tile.block_m),
            ("BLOCK_N", tile.block_n),
            ("SWAP", tile.swap.into()),
            ("SPLIT_K", tile.cluster.split_k()),
            ("CLUSTER_BLOCKS", tile.cluster.blocks()),
            ("BLOCKS_PER_SM", tile.blocks_per_sm),
            ("STAGED_COLUMNS", block.staged_columns),
            ("WARPGROUPS", block.warpgroups),
            ("WIDTH_STEP", shape.width_step(tile)),
            ("STAGES", block.stages),
            ("SHARED_BYTES", block.shared_bytes),
        ];
        let build = self.shaped(Build { shared_bytes: block.shared_bytes, ..Build::new(symbol, block.threads) });
        let build = numbers.into_iter().fold(build, |build, (name, value)| build.define(name, value));
        let build = build.define("PAIR", pair).define_type("WEIGHTS", weights);
        let (step, widest) = (shape.width_step(tile), if tile.swap { tile.block_m } else { shape.width_step(tile) });
        let instructions: String =
            (1..=widest / step).map(|steps| wgmma(input, steps * step, shape.packing.is_some())).collect();
        Ok(build.define_type("OUTPUT", output).define("FOR_EACH_WGMMA(EACH)", instructions))
    }

    /// The tensor map of a contiguous input of `rows` rows.
    pub fn input_map<P>(&self, tile: &NativeTile, data: P, rows: u32) -> Value<P> {
        let box_rows = if tile.cluster == Cluster::SharedInput { tile.block_m / 2 } else { tile.block_m };
        self.map(tile, data, [1, rows], box_rows)
    }

    /// The tensor map of a stack of weight matrices.
    pub fn weight_map<P>(&self, tile: &NativeTile, data: P, matrices: u32) -> Value<P> {
        if self.shape.packing.is_some() {
            return Value::Int(0);
        }
        let halved = self.shape.gated || tile.cluster == Cluster::SharedWeights;
        let rows = if self.shape.gated { 2 * self.shape.n } else { self.shape.n };
        self.map(tile, data, [matrices, rows], if halved { tile.block_n / 2 } else { tile.block_n })
    }

    /// The tensor map of a contiguous output of `rows` rows, if the tile stores through one.
    #[doc(hidden)]
    pub fn output_map<P>(&self, tile: &NativeTile, gpu: &GpuLimits, data: P, rows: u32) -> Value<P> {
        let (shape, box_rows) = ([1, rows, self.shape.n], if tile.swap { 8 } else { 64 });
        match self.shape.block(tile, gpu) {
            Ok(block) if block.staged_columns > 0 || self.shape.is_large_run(tile) => {
                Value::Map { data, element_bytes: 2, shape, box_rows }
            }
            _ => Value::Int(0),
        }
    }

    fn map<P>(&self, tile: &NativeTile, data: P, [matrices, rows]: [u32; 2], box_rows: u32) -> Value<P> {
        let (element_bytes, shape) = (self.types[0].bytes(), [matrices, rows, self.shape.k]);
        if tile.path == NativePath::Wgmma { Value::Map { data, element_bytes, shape, box_rows } } else { Value::Int(0) }
    }
}

/// Spells out `wgmma` for `width` rows of the second side. Its operands are that side, the switch, the first side, which
/// may be a fragment in four registers, and the sums.
fn wgmma(input: Dtype, width: u32, from_registers: bool) -> String {
    let (depth, kind) = match input {
        Dtype::Fp8 => (32, "e4m3"),
        Dtype::F16 => (16, "f16"),
        _ => (16, "bf16"),
    };
    let (first, first_sum, layouts) = match from_registers {
        true => ("{%2, %3, %4, %5}", 6, ", 0"),
        false => ("%2", 3, if input == Dtype::Fp8 { "" } else { ", 0, 0" }),
    };
    let each = |spell: &dyn Fn(u32) -> String| (0..width / 2).map(spell).collect::<Vec<_>>().join(", ");
    let operands = format!("{{{}}}, {first}, %0, add, 1, 1{layouts}", each(&|sum| format!("%{}", sum + first_sum)));
    let instruction = format!("wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{kind}.{kind} {operands}");
    format!("EACH({width}, \"{instruction}\", {}) ", each(&|sum| format!("\"+f\"(sums[{sum}])")))
}
