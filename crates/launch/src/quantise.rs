//! The host's side of `kernels/quantise.cu`.
#![cfg_attr(feature = "cuda", allow(unsafe_code, reason = "launches on a caller's pointers"))]

use crate::build::Build;
#[cfg(feature = "cuda")]
use crate::runtime::{Loaded, Runtime, Stream, require_aligned, require_words};
use crate::source::TYPES;
#[cfg(feature = "cuda")]
use crate::value::Value;
use crate::{Dtype, Error, Source};

const THREADS: u32 = 256;

/// In a source that has this, then a kernel and `#endif`, a [`Quantise`]'s build compiles the quantiser instead.
#[doc(hidden)]
pub const QUANTISER_OR_ELSE: &str =
    concat!("#ifdef LANES\n", include_str!("../kernels/fp8.cuh"), include_str!("../kernels/quantise.cu"), "#else\n");

/// Turns rows of 16-bit activations into e4m3, with an fp32 scale for each group of columns.
#[derive(Clone, Copy, Debug)]
pub struct Quantise {
    input: Dtype,
    columns: u32,
    group: u32,
    admits_early: bool,
}

/// A [`Quantise`] that is ready to launch.
#[cfg(feature = "cuda")]
#[derive(Clone, Debug)]
pub struct Quantiser(Quantise, Loaded);

impl Quantise {
    /// The kernel's source.
    pub const SOURCE: Source = Source::cuda(&[TYPES, QUANTISER_OR_ELSE, "#endif\n"]);

    /// A `group` of `columns` or more gives one scale for each row.
    pub fn new(input: Dtype, columns: u32, group: u32) -> Result<Self, Error> {
        let whole = |size: u32| size > 0 && size.is_multiple_of(8);
        match matches!(input, Dtype::Bf16 | Dtype::F16) && whole(columns) && whole(group.min(columns)) {
            true => Ok(Self { input, columns, group: group.min(columns), admits_early: false }),
            false => {
                Err(Error::Argument("quantising takes 16-bit rows, whose width and groups are multiples of 8".into()))
            }
        }
    }

    /// Lets the next kernel start while the one ahead of this still runs, for a caller that launches all three.
    #[doc(hidden)]
    #[must_use]
    pub fn admitting_early(self, admits_early: bool) -> Self {
        Self { admits_early, ..self }
    }

    /// The threads that share a group.
    fn lanes(&self) -> u32 {
        (self.group / 8).next_power_of_two().min(32)
    }

    /// The threads that so many rows take.
    #[doc(hidden)]
    pub fn threads(&self, rows: u32) -> u64 {
        u64::from(rows) * u64::from(self.columns.div_ceil(self.group) * self.lanes())
    }

    pub(crate) fn blocks(&self, rows: u32) -> u64 {
        self.threads(rows).div_ceil(THREADS.into())
    }

    /// The compile for this shape.
    pub fn build(&self) -> Build {
        let build = Build::new("quantise", THREADS).define("COLUMNS", self.columns).define("GROUP", self.group);
        build.define("LANES", self.lanes()).define("ADMITS_EARLY", self.admits_early).define_type("INPUT", self.input)
    }

    /// Compiles and loads the kernel.
    #[cfg(feature = "cuda")]
    pub fn prepare(self, runtime: &Runtime) -> Result<Quantiser, Error> {
        Ok(Quantiser(self, runtime.load(Self::SOURCE, [self.build()])?.remove(0)))
    }
}

#[cfg(feature = "cuda")]
impl Quantiser {
    /// Quantises `rows` rows of `input` into `output`, both row-major. The scale of row `r` and group `g` goes to
    /// element `r * strides[0] + g * strides[1]` of `scales`.
    ///
    /// # Safety
    /// The context that prepared this is current and owns `stream`, and the addresses lead to device memory of those
    /// sizes, which stays valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        stream: Stream,
        rows: u32,
        input: u64,
        output: u64,
        scales: u64,
        strides: [u32; 2],
    ) -> Result<(), Error> {
        require_aligned(&[("the input", input), ("the output", output)])?;
        require_words(&[("the scales", Some(scales))])?;
        let blocks =
            u32::try_from(self.0.blocks(rows)).map_err(|_| Error::Argument(format!("{rows} rows are too many")))?;
        let [input, output, scales] = [input, output, scales].map(Value::Pointer);
        let values = [input, output, scales, Value::Int(rows), Value::Int(strides[0]), Value::Int(strides[1])];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.1.launch(stream, [blocks, 1, 1], values) }
    }
}
