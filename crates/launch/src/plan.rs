//! How a family describes its kernel.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_space::{GemmTile, GpuLimits, Space};

use crate::build::Build;
use crate::value::Value;
use crate::{Check, Dtype, Formula, Source, Target, Tensor};

/// One implementation of a family at one shape.
pub trait Kernel: Send + Sync {
    /// What is tuned. It serialises to the entry in the config file.
    type Config: Clone + Send + Sync + Serialize + DeserializeOwned + 'static;

    /// Where the code is.
    fn source(&self) -> Source;

    /// The configs worth trying, what rules one out, and the cost model.
    fn space(&self, target: &Target) -> Space<Self::Config>;

    /// The launches that the engine would make, and what they must produce.
    fn plan(&self, target: &Target, batch_size: u32, config: &Self::Config) -> Plan;

    /// Where one entry serves several kinds of batch: the parts of [`plan`](Self::plan), by name. An entry that wins
    /// must lose in none of them.
    fn stages(&self, _target: &Target, _batch_size: u32, _config: &Self::Config) -> Vec<(&'static str, Plan)> {
        Vec::new()
    }

    /// The least that any config must do.
    fn work(&self, batch_size: u32) -> Work;

    /// What to write for a config of the space, where the file must hold a value that the launcher ignores.
    fn entry(&self, _batch_size: u32, config: &Self::Config) -> Self::Config {
        config.clone()
    }
}

/// Bytes moved and operations done.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Each input read once and each output written once.
    pub bytes: f64,
    /// Multiplications and additions.
    pub operations: f64,
    /// Whether both operands have 8 bits, which doubles the tensor cores' rate.
    pub eight_bit: bool,
}

impl Work {
    /// `rows` by `k` times `k` by `n`, over `matrices` distinct weight matrices, with a 16-bit result.
    pub fn product(rows: f64, n: u32, k: u32, matrices: f64, input_bits: u32, weight_bits: u32) -> Self {
        let (n, k) = (f64::from(n), f64::from(k));
        let bits = rows * k * f64::from(input_bits) + matrices * n * k * f64::from(weight_bits) + rows * n * 16.0;
        Self { bytes: bits / 8.0, operations: 2.0 * rows * n * k, eight_bit: input_bits == 8 }
    }

    /// A rough least time on this GPU, from its peak rates.
    pub fn floor_us(&self, gpu: &GpuLimits) -> f64 {
        // A Hopper SM does 4096 16-bit operations a clock.
        let rate = f64::from(gpu.sm_count) * gpu.clock_hz * if self.eight_bit { 8192.0 } else { 4096.0 };
        1e6 * f64::max(self.bytes / gpu.memory_bytes_per_s, self.operations / rate)
    }
}

impl std::ops::Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, operations: self.operations + other.operations, ..self }
    }
}

/// Launches in order, and the checks on what they leave.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Plan {
    /// What is timed.
    pub calls: Vec<Call>,
    /// What must hold afterwards.
    pub checks: Vec<Check>,
    /// Launches that are not timed. Each writes every copy of the prepared tensor that is its last argument.
    #[doc(hidden)]
    pub preparations: Vec<Formula>,
}

impl Plan {
    /// A plan of one launch.
    pub fn new(call: Call, check: Check) -> Self {
        Self { calls: vec![call], checks: vec![check], preparations: Vec::new() }
    }

    /// These launches and checks, then those of `next`.
    pub fn then(mut self, next: Plan) -> Self {
        self.calls.extend(next.calls);
        self.checks.extend(next.checks);
        self.preparations.extend(next.preparations);
        self
    }

    /// Every tensor, each after the one that it is made from.
    #[doc(hidden)]
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let arguments = self.calls.iter().flat_map(|call| &call.args).filter_map(|(_, arg)| match arg {
            Arg::Tensor(tensor) | Arg::Descriptor { tensor, .. } => Some(tensor),
            Arg::Native(value) => value.data(),
            _ => None,
        });
        let all = arguments.chain(self.checks.iter().flat_map(Check::tensors));
        let all = all.chain(self.preparations.iter().flat_map(|formula| &formula.values).filter_map(Value::data));
        all.flat_map(|tensor| tensor.source.as_deref().into_iter().chain([tensor]))
    }
}

/// The name of the argument that is Triton's global scratch memory, for a kernel that makes TMA descriptors. It has 128
/// bytes for each block.
#[doc(hidden)]
pub const SCRATCH: &str = "global scratch";

/// One launch. Arguments are bound by name, and those that this release's kernel lacks are left out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The kernel.
    pub function: &'static str,
    /// Blocks along each axis.
    pub grid: [u32; 3],
    /// Triton's `num_warps`.
    pub warps: u32,
    /// Triton's `num_stages`.
    pub stages: u32,
    /// Triton's `maxnreg`; 0 for no limit.
    pub max_registers: u32,
    /// Whether it may start before the launch ahead of it ends (programmatic dependent launch).
    pub dependent: bool,
    #[doc(hidden)]
    pub args: Vec<(&'static str, Arg)>,
    #[doc(hidden)]
    pub build: Option<Build>,
}

impl Call {
    /// A launch with Triton's default options.
    pub fn new(function: &'static str, grid: [u32; 3]) -> Self {
        Self { function, grid, warps: 4, stages: 3, max_registers: 0, dependent: false, args: Vec::new(), build: None }
    }

    /// A launch of a native kernel, with its arguments in order. Every native kernel begins by waiting for those
    /// ahead of it, so on SM 9.0 and later it is launched as a dependent one.
    pub fn native<'a>(build: Build, grid: [u32; 3], values: impl IntoIterator<Item = Value<&'a Tensor>>) -> Self {
        let call = Self { dependent: true, ..Self::new(build.symbol, grid) };
        let call =
            values.into_iter().fold(call, |call, value| call.arg("", Arg::Native(value.map(|&tensor| tensor.clone()))));
        Self { build: Some(build), ..call }
    }

    /// Gives a parameter its value.
    pub fn arg(mut self, name: &'static str, value: impl Into<Arg>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Gives several parameters one value.
    pub fn each(self, names: &[&'static str], value: impl Into<Arg>) -> Self {
        let value = value.into();
        names.iter().fold(self, |call, name| call.arg(name, value.clone()))
    }

    /// Passes a tile under the names that the engines' GEMM kernels share.
    pub fn tile(self, tile: &GemmTile) -> Self {
        Self { warps: tile.warps, stages: tile.stages, ..self }
            .arg("BLOCK_SIZE_M", tile.block_m)
            .arg("BLOCK_SIZE_N", tile.block_n)
            .arg("BLOCK_SIZE_K", tile.block_k)
            .arg("GROUP_SIZE_M", tile.group_m)
    }

    /// The value given to a parameter.
    pub fn get(&self, name: &str) -> Option<&Arg> {
        self.args.iter().find(|(given, _)| *given == name).map(|(_, arg)| arg)
    }
}

/// The value of a parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Arg {
    /// Python's `None`.
    None,
    /// An integer, which Triton specialises on being 1 or a multiple of 16.
    Int(i64),
    /// An integer that follows the batch size or the shape. Only the final specialises on it, so that until then one
    /// binary serves them all.
    Varying(i64),
    /// A compile-time switch.
    Bool(bool),
    /// A compile-time switch that follows the batch size and hardly matters. It is off until the final.
    VaryingBool(bool),
    /// A compile-time type.
    Dtype(Dtype),
    /// A compile-time tuple.
    Tuple(Vec<u32>),
    /// A pointer.
    Tensor(Tensor),
    /// An argument of a native kernel.
    Native(Value<Tensor>),
    /// A TMA descriptor.
    Descriptor {
        /// Contiguous, row-major data.
        tensor: Tensor,
        /// Its extents.
        shape: Vec<u32>,
        /// The box that one load copies.
        block: Vec<u32>,
    },
    /// A number that Triton passes in single precision, unless its parameter is a compile-time one.
    Float(f32),
}

impl Arg {
    /// See [`Arg::Varying`].
    pub fn varying(value: u32) -> Self {
        Self::Varying(value.into())
    }
}

impl From<u32> for Arg {
    fn from(value: u32) -> Self {
        Self::Int(value.into())
    }
}

impl From<u64> for Arg {
    fn from(value: u64) -> Self {
        Self::Int(value.cast_signed())
    }
}

impl From<f32> for Arg {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<bool> for Arg {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<Dtype> for Arg {
    fn from(dtype: Dtype) -> Self {
        Self::Dtype(dtype)
    }
}

impl From<&Tensor> for Arg {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl<T: Into<Arg>> From<Option<T>> for Arg {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}
