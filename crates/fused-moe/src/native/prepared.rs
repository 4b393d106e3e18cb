//! The whole layer for a Rust engine: prepared once, then launched on the engine's stream and memory.
//!
//! Routing is one launch up to 64 tokens, and else two. In FP8 its spare blocks quantise the input. An up product of
//! 128 output columns with no split quantises its own output; after any other, the quantiser is a kernel of its own.
//!
//! Gate and up weights that are read once leave L2 first, which keeps the tokens there. So do the down weights, while
//! the results that they make way for take up to two thirds of L2; the sum then drops large results from there, so that
//! they never reach memory.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use tiletune_launch::native::{Loaded, Quantiser, Runtime, Stream, Value, require, require_aligned};
use tiletune_launch::{Dtype, Error};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Catalog, Table};

use super::around::Spare;
use super::product::Buffers;
use super::workspace::Workspace;
use super::{Native, around};
use crate::Layer;

/// The most tokens times top-k, and that times a row's width. They keep every index and grid within 32 bits.
const MOST_SLOTS: u64 = 1 << 24;
const MOST_ELEMENTS: u64 = 1 << 36;
/// `Step` in `kernels/moe/route.cu`.
const CHOOSE: u32 = 1;
const SORT: u32 = 2;

/// One layer's kernels for every batch size, loaded into the caller's CUDA context.
///
/// ```no_run
/// use tiletune_fused_moe::{Experts, Layer, Operands, Prepared, Routing};
/// use tiletune_launch::Dtype;
/// use tiletune_launch::native::{Runtime, Stream};
/// use tiletune_tunecfg::Catalog;
///
/// # let (raw_stream, [x, logits, w1, w2, output], allocate) = (std::ptr::null_mut::<()>(), [0; 5], |_| 0);
/// let layer = Prepared::new(&Runtime::current("cache")?, Layer::new(8, 2, 4096, 7168), &Catalog::new())?;
/// let workspace = allocate(layer.workspace_bytes(4096));
///
/// let operands = Operands::new(64, x, Routing::Logits(logits, Dtype::F32), Experts::new(w1, w2), output, workspace);
/// // SAFETY: the stream and the buffers are the engine's own, and of the right sizes.
/// unsafe { layer.launch(Stream::from_raw(raw_stream), operands) }?;
/// # Ok::<(), tiletune_launch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    native: Native,
    route: Loaded,
    sum: Loaded,
    /// Between the products.
    quantiser: Option<Quantiser>,
    /// Up, then down.
    kernels: [Table<(NativeTile, Loaded)>; 2],
    is_tuned: bool,
}

/// The device memory of one launch. Matrices are row-major, and everything starts at a multiple of 16 bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands {
    /// The rows of `input` and `output`.
    pub tokens: u32,
    /// `[tokens, hidden]`, of the layer's 16-bit type, also where the weights are FP8.
    pub input: u64,
    /// Which experts each token takes.
    pub routing: Routing,
    /// This rank's weights.
    pub experts: Experts,
    /// `[tokens, hidden]`, of the same type: the weighted sum over this rank's experts. It may be `input`.
    pub output: u64,
    /// [`Prepared::workspace_bytes`] of any contents, which no launch on another stream uses meanwhile.
    pub workspace: u64,
    /// What the sum is multiplied by: a model's routed scaling factor.
    pub factor: f32,
    /// A byte for each token. One that is not 0 marks a row that only fills the batch, and takes no expert.
    #[doc(hidden)]
    pub padding: Option<u64>,
}

/// Which experts each token takes, and with what weights.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Routing {
    /// `[tokens, global_experts]` logits, in fp32 or the layer's type. Each token takes the top-k of their softmax,
    /// renormalised if the layer says so. Of equal logits, the lower expert's wins.
    Logits(u64, Dtype),
    /// The caller's own choices.
    Chosen {
        /// `[tokens, top_k]` 32-bit expert numbers. Any that this rank lacks, such as -1, adds nothing.
        ids: u64,
        /// `[tokens, top_k]`, fp32, used as they are.
        weights: u64,
    },
}

/// The weights of one rank's experts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Experts {
    /// `[experts, 2 * width, hidden]`: each expert's gate rows, then its up rows; with no gate, only `width` rows. For
    /// 4-bit weights, this and `down` are what a [`Repacker`](crate::Repacker) wrote.
    pub gate_up: u64,
    /// `[experts, hidden, width]`.
    pub down: u64,
    /// FP8 only: the fp32 scales of the two, one for each expert, weight row or block, row-major.
    pub scales: Option<[u64; 2]>,
    /// Only for a layer with a bias: one value of its 16-bit type for each row of the two, in the same order.
    pub biases: Option<[u64; 2]>,
    /// The number of this rank's first expert among those of all ranks. The others follow it.
    pub first: u32,
}

impl Operands {
    /// With a factor of 1.
    pub fn new(tokens: u32, input: u64, routing: Routing, experts: Experts, output: u64, workspace: u64) -> Self {
        Self { tokens, input, routing, experts, output, workspace, factor: 1.0, padding: None }
    }
}

impl Experts {
    /// With no scales or biases, from expert 0.
    pub fn new(gate_up: u64, down: u64) -> Self {
        Self { gate_up, down, scales: None, biases: None, first: 0 }
    }
}

impl Prepared {
    /// Compiles and loads each tile of the layer's two tables in `tables`, or the default tiles where it has none.
    pub fn new(runtime: &Runtime, layer: Layer, tables: &Catalog) -> Result<Self, Error> {
        let native = Native::new(layer, runtime.gpu(), None, 0)?;
        let [route, sum] = native.other_kernels().map(|(source, build)| runtime.load(source, [build]));
        let quantiser = native.products[1].quantise().map(|own| own.prepare(runtime)).transpose()?;
        let load = |task: &Native| runtime.load_table(task, tables, |tile| task.own().build(tile));
        let kernels = [load(&native)?, load(&native.down_file())?];
        let is_tuned = runtime.has_table(&native, tables)? && runtime.has_table(&native.down_file(), tables)?;
        Ok(Self { route: route?.remove(0), sum: sum?.remove(0), quantiser, kernels, native, is_tuned })
    }

    /// Whether both its tables came from the catalog. A product that had none has the default tiles.
    pub fn is_tuned(&self) -> bool {
        self.is_tuned
    }

    /// The size of a workspace that serves every batch of up to `tokens`.
    pub fn workspace_bytes(&self, tokens: u32) -> u64 {
        Workspace::at(0, &self.native.products, tokens).end
    }

    /// Enqueues the layer. It never compiles, allocates or waits, so it can be captured in a graph.
    ///
    /// # Safety
    /// The context that prepared this is current and owns `stream`. Each address leads to device memory of the size
    /// that [`Operands`] states, which stays valid until the kernels have run.
    pub unsafe fn launch(&self, stream: Stream, operands: Operands) -> Result<(), Error> {
        let Operands { tokens, experts, .. } = operands;
        if tokens == 0 {
            return Ok(());
        }
        self.check(&operands)?;
        let (layer, products) = (&self.native.layer, &self.native.products);
        let [Some(up), Some(down)] = self.kernels.each_ref().map(|table| table.lookup(tokens)) else {
            return Err(Error::Argument("a table of this layer has no entries".into()));
        };
        let space = Workspace::at(operands.workspace, products, tokens);

        let (chunk, tiles) = (around::chunk(tokens), [&up.0, &down.0]);
        for &steps in if chunk == tokens { &[CHOOSE | SORT][..] } else { &[CHOOSE, SORT] } {
            let spare = if steps & SORT != 0 { Spare::new(&products[0], tokens) } else { Spare::default() };
            let blocks = tokens.div_ceil(chunk) + spare.fetching_blocks + spare.quantising_blocks;
            let values = route_arguments(steps, &operands, chunk, &space, tiles, &spare);
            // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
            unsafe { self.route.launch(stream, [blocks, 1, 1], values) }?;
        }

        let stages = [(up, operands.input, experts.gate_up), (down, space.outputs[0], experts.down)];
        let fused = products[0].gemm.shape.tile_quantises(&up.0).then_some(space.quantised[1]);
        let handover = products[0].handover(tiles, tokens, space.tiles[1]);
        for (index, ((tile, kernel), input, weights)) in stages.into_iter().enumerate() {
            let (product, [quantised, scales]) = (&products[index], space.quantised[index]);
            let written = fused.filter(|_| !product.down);
            if let Some(quantiser) = self.quantiser.as_ref().filter(|_| product.down && fused.is_none()) {
                let (rows, strides) = (product.input_rows(tokens), product.scale_strides(tokens));
                // SAFETY: the input has these rows, and the workspace has room for them and their scales.
                unsafe { quantiser.launch(stream, rows, input, quantised, scales, strides) }?;
            }
            let buffers = Buffers {
                input: experts.scales.map_or(input, |_| quantised),
                input_scales: experts.scales.map(|_| scales),
                weights,
                weight_scales: experts.scales.map(|scales| scales[index]),
                bias: experts.biases.map(|biases| biases[index]),
                output: written.map_or(space.outputs[index], |[values, _]| values),
                output_scales: written.map(|[_, scales]| scales),
                tiles: space.tiles[index],
                slots: space.slots,
                handover,
                is_routed: true,
            };
            let (grid, values) = product.launch(tile, tokens, buffers);
            // SAFETY: as for the routing, which has listed only this batch's slots and this rank's experts.
            unsafe { kernel.launch(stream, grid, values) }?;
        }

        let [partial, ids, weights, output] =
            [space.outputs[1], space.ids, space.weights, operands.output].map(Value::Pointer);
        let discards = Value::Int(around::sum_discards(&products[1], tokens, space.outputs[1]).into());
        let values = [partial, ids, weights, output, Value::Int(tokens), Value::float(operands.factor), discards];
        // SAFETY: as for the routing.
        unsafe { self.sum.launch(stream, [around::sum_blocks(layer, tokens), 1, 1], values) }
    }

    /// Refuses a launch before any of it is enqueued.
    fn check(&self, operands: &Operands) -> Result<(), Error> {
        let (layer, experts) = (&self.native.layer, &operands.experts);
        let slots = u64::from(operands.tokens) * u64::from(layer.top_k);
        let fits = slots <= MOST_SLOTS && slots * u64::from(layer.hidden.max(layer.width)) <= MOST_ELEMENTS;
        require(fits, "these are too many tokens for one launch")?;
        require(
            experts.first <= layer.global_experts - layer.experts,
            "this rank's experts run past the layer's last",
        )?;
        let scaled = experts.scales.is_some() == layer.weights.is_fp8();
        require(scaled, "scales must be given if, and only if, the weights are FP8")?;
        require(experts.biases.is_some() == layer.bias, "biases must be given if, and only if, the layer has them")?;
        if let Some([gate_up, down]) = experts.biases {
            require_aligned(&[("the bias of gate_up", gate_up), ("the bias of down", down)])?;
        }
        if let Some([gate_up, down]) = experts.scales {
            require_aligned(&[("the scales of gate_up", gate_up), ("the scales of down", down)])?;
        }
        match operands.routing {
            Routing::Logits(logits, dtype) => {
                require(dtype == Dtype::F32 || dtype == layer.dtype, "logits are fp32 or of the layer's type")?;
                require(layer.fused_shared == 0, "a layer with fused shared experts needs the caller's own choices")?;
                require_aligned(&[("logits", logits)])?;
            }
            Routing::Chosen { ids, weights } => require_aligned(&[("ids", ids), ("weights", weights)])?,
        }
        require_aligned(&[
            ("input", operands.input),
            ("gate_up", experts.gate_up),
            ("down", experts.down),
            ("output", operands.output),
            ("workspace", operands.workspace),
        ])
    }
}

fn route_arguments(
    steps: u32,
    operands: &Operands,
    chunk: u32,
    space: &Workspace,
    [up, down]: [&NativeTile; 2],
    spare: &Spare,
) -> [Value<u64>; 25] {
    // The first is `Given` in the kernel.
    let (given, source, weights) = match operands.routing {
        Routing::Chosen { ids, weights } => (0, ids, Some(weights)),
        Routing::Logits(logits, dtype) => (if dtype == Dtype::F32 { 1 } else { 2 }, logits, None),
    };
    [
        Value::Int(steps),
        Value::Int(given),
        Value::Pointer(source),
        Value::optional(weights),
        Value::Int(operands.experts.first),
        Value::Int(operands.tokens),
        Value::Int(chunk),
        Value::Pointer(space.ids),
        Value::Pointer(space.weights),
        Value::Pointer(space.counts),
        Value::Pointer(space.slots),
        Value::Pointer(space.tiles[0]),
        Value::Int(up.cluster_rows()),
        Value::Pointer(space.tiles[1]),
        Value::Int(down.cluster_rows()),
        Value::optional(operands.padding),
        Value::Int(operands.tokens.div_ceil(chunk)),
        Value::Pointer(operands.input),
        Value::Pointer(space.quantised[0][0]),
        Value::Pointer(space.quantised[0][1]),
        Value::Int(spare.quantising_turns),
        Value::Int(spare.fetching_blocks),
        Value::Pointer(operands.experts.gate_up),
        Value::Int(spare.expert_units),
        Value::Int(spare.piece),
    ]
}
