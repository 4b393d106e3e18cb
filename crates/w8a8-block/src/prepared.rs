//! The native kernel for a Rust engine: prepared once, then launched on the engine's stream and memory.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use tiletune_launch::native::{Loaded, Quantise, Quantiser, Runtime, Stream, require_aligned, require_words};
use tiletune_launch::{Dtype, Error};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Catalog, Table};

use crate::W8a8;
use crate::native::{Native, Operands};

/// One weight shape's kernels for every batch size, loaded into the caller's CUDA context.
///
/// ```no_run
/// use tiletune_launch::native::{Runtime, Stream};
/// use tiletune_tunecfg::{Catalog, Engine};
/// use tiletune_w8a8_block::{Operands, Prepared, W8a8};
///
/// # let (raw_stream, [a, a_scales, b, b_scales, c]) = (std::ptr::null_mut::<()>(), [0; 5]);
/// let (runtime, tables) = (Runtime::current("cache")?, Catalog::new().with_folder("tuned")?);
/// let product = Prepared::new(&runtime, W8a8::new(Engine::Native, 4608, 7168), &tables)?;
///
/// // SAFETY: the stream and the five buffers are the engine's own, and of the right sizes.
/// unsafe { product.launch(Stream::from_raw(raw_stream), Operands::new(64, [a, a_scales], [b, b_scales], c)) }?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    native: Native,
    kernels: Table<(NativeTile, Loaded)>,
    is_tuned: bool,
}

impl Prepared {
    /// Compiles and loads each tile of the shape's table in `tables`, or untuned ones if it has none.
    pub fn new(runtime: &Runtime, shape: W8a8, tables: &Catalog) -> Result<Self, Error> {
        Self::of(runtime, Native::new(shape, runtime.gpu(), None)?, tables)
    }

    fn of(runtime: &Runtime, native: Native, tables: &Catalog) -> Result<Self, Error> {
        let is_tuned = runtime.has_table(&native, tables)?;
        let kernels = runtime.load_table(&native, tables, |tile| native.build(tile))?;
        Ok(Self { native, kernels, is_tuned })
    }

    /// Whether its table came from the catalog. If not, it has the default tiles.
    pub fn is_tuned(&self) -> bool {
        self.is_tuned
    }

    /// The kernel that quantises activations of a 16-bit type for this shape. Give it strides of `[1, m]`, which
    /// [`Operands::new`] assumes.
    pub fn quantiser(&self, runtime: &Runtime, input: Dtype) -> Result<Quantiser, Error> {
        let shape = self.native.shape();
        Quantise::new(input, shape.k, shape.block[1])?.prepare(runtime)
    }

    /// Enqueues the product. It never compiles, allocates or waits, so it can be captured in a graph.
    ///
    /// # Safety
    /// The context that prepared this is current and owns `stream`. Each address leads to device memory of the size
    /// that [`Operands`] states, which stays valid until the kernel has run.
    pub unsafe fn launch(&self, stream: Stream, operands: Operands<u64>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(stream, operands, None) }
    }

    /// # Safety
    /// As for `launch`, with room for the output's scales if the tile writes them.
    unsafe fn launch_with(&self, stream: Stream, operands: Operands<u64>, c_scales: Option<u64>) -> Result<(), Error> {
        let Some((tile, kernel)) = self.kernels.lookup(operands.m).filter(|_| operands.m > 0) else { return Ok(()) };
        require_aligned(&[("a", operands.a), ("b", operands.b), ("c", operands.c)])?;
        require_words(&[("a_scales", Some(operands.a_scales)), ("b_scales", Some(operands.b_scales))])?;
        let (grid, values) = self.native.launch(tile, operands, c_scales);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { kernel.launch(stream, grid, values) }
    }
}

/// An MLP's gate-and-up product with its SiLU, which leaves the input of the down product in FP8.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Gated {
    product: Prepared,
    quantiser: Quantiser,
}

impl Gated {
    /// `shape.n` counts both gate and up rows.
    pub fn new(runtime: &Runtime, shape: W8a8, tables: &Catalog) -> Result<Self, Error> {
        let native = Native::new(shape, runtime.gpu(), None)?.gated()?;
        let quantiser = native.gemm.quantise().expect("a gated product is quantised").prepare(runtime)?;
        Ok(Self { product: Prepared::of(runtime, native, tables)?, quantiser })
    }

    /// Whether the tile for so many rows leaves the quantising to a second kernel, which needs `c` in 16 bits.
    pub fn needs_scratch(&self, m: u32) -> bool {
        self.product.kernels.lookup(m).is_some_and(|(tile, _)| !self.product.native.gemm.shape.tile_quantises(tile))
    }

    /// `operands.c` is `[M, N / 2]` in e4m3, and `c_scales` its column-major scales.
    ///
    /// # Safety
    /// As for [`Prepared::launch`]. If it is needed, `scratch` is twice the size of `c`.
    pub unsafe fn launch(&self, stream: Stream, on: Operands<u64>, c_scales: u64, scratch: u64) -> Result<(), Error> {
        if on.m == 0 {
            return Ok(());
        }
        require_aligned(&[("c", on.c)])?;
        require_words(&[("c_scales", Some(c_scales))])?;
        // SAFETY: the caller's promise.
        unsafe {
            if !self.needs_scratch(on.m) {
                return self.product.launch_with(stream, on, Some(c_scales));
            }
            self.product.launch_with(stream, Operands { c: scratch, ..on }, None)?;
            self.quantiser.launch(stream, on.m, scratch, on.c, c_scales, [1, on.m])
        }
    }
}
