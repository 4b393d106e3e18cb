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
    /// Compiles and loads each tile of the shape's table in `tables`, or the default tiles if it has none.
    pub fn new(runtime: &Runtime, shape: W8a8, tables: &Catalog) -> Result<Self, Error> {
        let native = Native::new(shape, runtime.gpu(), None)?;
        let kernels = runtime.load_table(&native, tables, |tile| native.build(tile))?;
        Ok(Self { is_tuned: runtime.has_table(&native, tables)?, native, kernels })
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
        let Some((tile, kernel)) = self.kernels.lookup(operands.m).filter(|_| operands.m > 0) else { return Ok(()) };
        require_aligned(&[("a", operands.a), ("b", operands.b), ("c", operands.c)])?;
        require_words(&[("a_scales", Some(operands.a_scales)), ("b_scales", Some(operands.b_scales))])?;
        let (grid, values) = self.native.launch(tile, operands);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { kernel.launch(stream, grid, values) }
    }
}
