//! The native kernel for a Rust engine: prepared once, then launched on the engine's stream and memory.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use tiletune_launch::Error;
use tiletune_launch::native::{Loaded, Quantise, Quantiser, Runtime, Stream, require_aligned, require_words};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Catalog, Table};

use crate::native::{Native, Operands};
use crate::{Mot, Weights};

/// One layer's kernels for every batch size, loaded into the caller's CUDA context.
///
/// ```no_run
/// use tiletune_launch::native::{Runtime, Stream};
/// use tiletune_mot::{Mot, Operands, Prepared, Side};
/// use tiletune_tunecfg::Catalog;
///
/// # let (raw_stream, [a, c, text_weights, text_rows, vae_weights, vae_rows]) = (std::ptr::null_mut::<()>(), [0; 6]);
/// let product = Prepared::new(&Runtime::current("cache")?, Mot::new(3584, 3584), &Catalog::new())?;
///
/// let (text, vae) = (Side::new(text_weights, text_rows, 2), Side::new(vae_weights, vae_rows, 1024));
/// // SAFETY: the stream and the buffers are the engine's own, and the two lists name each of a's 1026 rows once.
/// unsafe { product.launch(Stream::from_raw(raw_stream), Operands::new(a, c, text, vae)) }?;
/// # Ok::<(), tiletune_launch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    native: Native,
    kernels: Table<(NativeTile, Loaded)>,
    is_tuned: bool,
}

impl Prepared {
    /// Compiles and loads each tile of the shape's table in `tables`, or the default tiles if it has none.
    pub fn new(runtime: &Runtime, shape: Mot, tables: &Catalog) -> Result<Self, Error> {
        let native = Native::new(shape, runtime.gpu(), None)?;
        let kernels = runtime.load_table(&native, tables, |tile| native.build(tile))?;
        Ok(Self { is_tuned: runtime.has_table(&native, tables)?, native, kernels })
    }

    /// Whether its table came from the catalog. If not, it has the default tiles.
    pub fn is_tuned(&self) -> bool {
        self.is_tuned
    }

    /// The kernel that quantises activations for FP8 weights, with one scale for each row. Give it strides of `[1, 0]`.
    pub fn quantiser(&self, runtime: &Runtime) -> Result<Quantiser, Error> {
        let shape = self.native.shape();
        Quantise::new(shape.dtype, shape.k, shape.k)?.prepare(runtime)
    }

    /// Enqueues the product. It never compiles, allocates or waits, so it can be captured in a graph.
    ///
    /// # Safety
    /// The context that prepared this is current and owns `stream`. Each address leads to device memory of the size
    /// that [`Operands`] states, which stays valid until the kernel has run, and every listed row is in `a` and `c`
    /// and is listed only once.
    pub unsafe fn launch(&self, stream: Stream, operands: Operands<u64>) -> Result<(), Error> {
        let (shape, sides) = (self.native.shape(), [operands.text, operands.vae]);
        let rows = operands.text.count.checked_add(operands.vae.count);
        let rows = rows.ok_or_else(|| Error::Argument("these are too many rows for one launch".into()))?;
        let Some((tile, kernel)) = self.kernels.lookup(rows).filter(|_| rows > 0) else { return Ok(()) };
        require_aligned(&[
            ("a", operands.a),
            ("c", operands.c),
            ("text.weights", sides[0].weights),
            ("vae.weights", sides[1].weights),
        ])?;
        require_words(&[("a_scales", operands.a_scales)])?;
        for side in sides.iter().filter(|side| side.count > 0) {
            require_words(&[("a side's scales", side.scales), ("a side's rows", Some(side.rows))])?;
        }
        let given = [
            ("a_scales", operands.a_scales.is_some() == (shape.weights == Weights::Fp8)),
            ("scales", sides.iter().all(|side| side.scales.is_some() == (shape.weights != Weights::Plain))),
            ("bias", sides.iter().all(|side| side.bias.is_some() == shape.bias)),
        ];
        if let Some((name, _)) = given.iter().find(|(_, right)| !right) {
            return Err(Error::Argument(format!("{name} must be given if, and only if, the prepared layer has it")));
        }
        let (grid, values) = self.native.launch(tile, operands);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { kernel.launch(stream, grid, values) }
    }
}
