//! The native kernels for a Rust engine: prepared once, then launched on the engine's stream and memory.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use tiletune_launch::Error;
use tiletune_launch::native::{Loaded, Runtime, Stream, require_aligned};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Catalog, Table};

use crate::native::Pool;
use crate::{ExpandTile, Lora, LoraKernel, NativeExpand, NativeShrink, Operands};

/// Expand numbers its strips of 64 columns by at least 8 tokens in 32 bits. No GPU holds an output of this size.
const MOST_OUTPUTS: u64 = 1 << 37;

/// One layer's shrink or expand for every batch size, loaded into the caller's CUDA context.
///
/// ```no_run
/// use tiletune_launch::native::{Runtime, Stream};
/// use tiletune_lora_csgmv::{Lora, LoraKernel, Operands, Prepared, Segments};
/// use tiletune_tunecfg::Catalog;
///
/// # let (raw_stream, [x, a, narrow, b, y, scalings, bounds, slots, ranks, order]) = (std::ptr::null_mut::<()>(), [0; 10]);
/// let (runtime, stream) = (Runtime::current("cache")?, Stream::from_raw(raw_stream));
/// let prepare = |kernel| Prepared::new(&runtime, Lora::new(kernel, 4096, vec![4096, 1024, 1024], 16), 8, &Catalog::new());
/// let (shrink, expand) = (prepare(LoraKernel::Shrink)?, prepare(LoraKernel::Expand)?);
///
/// let segments = Segments::new(48, 5, [bounds, slots], ranks, order);
/// // SAFETY: the stream and the buffers are the engine's own, and the segments describe their 48 rows.
/// unsafe {
///     shrink.launch(stream, Operands::shrink(x, a, narrow, segments))?;
///     expand.launch(stream, Operands::expand(narrow, b, y, scalings, segments))?;
/// }
/// # Ok::<(), tiletune_launch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    width: u32,
    kernels: Kernels,
    is_tuned: bool,
}

#[derive(Clone, Debug)]
enum Kernels {
    Shrink(NativeShrink, Table<(NativeTile, Loaded)>),
    Expand(NativeExpand, Table<(ExpandTile, Loaded)>),
}

impl Prepared {
    /// Compiles and loads each tile of the layer's table in `tables`, or the default tiles if it has none. The adapter
    /// pool has `slots` places, up to 1024.
    pub fn new(runtime: &Runtime, layer: Lora, slots: u32, tables: &Catalog) -> Result<Self, Error> {
        let pool = Pool::new(layer, slots, runtime.gpu())?;
        let width = pool.layer.product().0;
        let (is_tuned, kernels) = match pool.layer.kernel {
            LoraKernel::Shrink => {
                let native = NativeShrink::of(pool, None)?;
                let table = runtime.load_table(&native, tables, |tile| native.build(tile))?;
                (runtime.has_table(&native, tables)?, Kernels::Shrink(native, table))
            }
            LoraKernel::Expand => {
                let native = NativeExpand::of(pool)?;
                let table = runtime.load_table(&native, tables, |tile| native.build(tile))?;
                (runtime.has_table(&native, tables)?, Kernels::Expand(native, table))
            }
        };
        Ok(Self { width, kernels, is_tuned })
    }

    /// Whether its table came from the catalog. If not, it has the default tiles.
    pub fn is_tuned(&self) -> bool {
        self.is_tuned
    }

    /// Enqueues the kernel. It never compiles, allocates or waits, so it can be captured in a graph. Only the device
    /// reads the segments, so a replay may find other ones there, over no more tokens.
    ///
    /// # Safety
    /// The context that prepared this is current and owns `stream`. Each address leads to device memory of the size
    /// that [`Operands`] states, which stays valid until the kernel has run. The segments cover no more than `tokens`
    /// positions, and the permutation gives each of those a row of its own in the input and the output.
    pub unsafe fn launch(&self, stream: Stream, operands: Operands<u64>) -> Result<(), Error> {
        let tokens = operands.segments.tokens;
        if tokens == 0 || operands.segments.count == 0 {
            return Ok(());
        }
        self.check(&operands)?;
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe {
            match &self.kernels {
                Kernels::Shrink(native, table) => table.lookup(tokens).map_or(Ok(()), |(tile, kernel)| {
                    let (grid, values) = native.launch(tile, operands);
                    kernel.launch(stream, grid, values)
                }),
                Kernels::Expand(native, table) => table.lookup(tokens).map_or(Ok(()), |(tile, kernel)| {
                    let (grid, values) = native.launch(tile, operands);
                    kernel.launch(stream, grid, values)
                }),
            }
        }
    }

    fn check(&self, operands: &Operands<u64>) -> Result<(), Error> {
        require_aligned(&[("input", operands.input), ("weights", operands.weights), ("output", operands.output)])?;
        let (expands, segments) = (matches!(self.kernels, Kernels::Expand(..)), &operands.segments);
        let lists = [segments.bounds, segments.slots, segments.ranks, segments.permutation];
        let reason = if operands.scalings.is_some() != expands {
            "scalings must be given to expand, and only to it"
        } else if lists.into_iter().chain(operands.scalings).any(|list| list == 0 || !list.is_multiple_of(4)) {
            "the address of a list must be a multiple of 4, and not null"
        } else if operands
            .output_stride
            .is_some_and(|stride| !expands || stride < self.width || !stride.is_multiple_of(8))
        {
            "only expand takes an output_stride, which is a multiple of 8 and no less than the output's width"
        } else if segments.tokens.max(segments.count) > 1 << 30
            || u64::from(segments.tokens) * u64::from(self.width) > MOST_OUTPUTS
        {
            "the batch is too large for one launch"
        } else {
            return Ok(());
        };
        Err(Error::Argument(reason.into()))
    }
}
