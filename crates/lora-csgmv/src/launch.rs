//! The launches that SGLang makes for an entry.

use tiletune_gpu_bench::{Arg, Call, Check, Dtype, Matrix, Piece, Plan, Source, Target, Tensor};
use tiletune_tunecfg::LoraKernel;

use crate::batch::{ADAPTERS, Batch, SCALINGS};
use crate::{Config, Lora};

const SHRINK: &str = "_chunked_lora_shrink_kernel";
const EXPAND: &str = "_chunked_lora_expand_kernel";

pub fn source(kernel: LoraKernel) -> Source {
    match kernel {
        LoraKernel::Shrink => Source::triton("chunked_sgmv_shrink.py", &[SHRINK]),
        LoraKernel::Expand => Source::triton("chunked_sgmv_expand.py", &[EXPAND]),
    }
}

pub fn plan(layer: &Lora, target: &Target, batch: Batch, config: &Config) -> Plan {
    let (n, k) = layer.product();
    let x_width = if layer.kernel == LoraKernel::Shrink { layer.input } else { layer.narrow() };
    let x = Matrix::plain(&format!("x of {}", batch.tokens), layer.dtype, [1, batch.tokens, x_width], 1.0);
    let weights = Matrix::plain("weights", layer.dtype, [ADAPTERS + 1, n, k], (k as f32).sqrt().recip()).cold();
    let (name, len) = (format!("output of {}", batch.tokens), u64::from(batch.tokens) * u64::from(n));
    let segments = batch.segments().len() as u32;

    let (call, output) = match layer.kernel {
        LoraKernel::Shrink => {
            let call = Call::new(SHRINK, [n.div_ceil(config.block_n), segments, 1]).arg("N", n).arg("K", k);
            (call, Tensor::output(&name, layer.dtype, len))
        }
        LoraKernel::Expand => (expand(layer, target, segments, config), Tensor::normal(&name, layer.dtype, len, 0.5)),
    };
    let cut = format!("{} in chunks of {}", batch.tokens, batch.chunk_size);
    let bounds = move || [0].into_iter().chain(batch.segments().into_iter().map(|(_, end)| end)).collect();
    let slots = move || batch.segments().into_iter().map(|(slot, _)| slot).collect();
    let mut call = call
        .arg("x", x.values())
        .arg("weights", weights.values())
        .arg("output", &output)
        .arg("seg_indptr", &list(format!("bounds of {cut}"), Dtype::I32, bounds))
        .arg("weight_indices", &list(format!("slots of {cut}"), Dtype::I32, slots))
        .arg("lora_ranks", &list("ranks".into(), Dtype::I32, move || batch.ranks().into()))
        .arg("permutation", &list(format!("order of {}", batch.tokens), Dtype::I32, move || batch.permutation()))
        .arg("num_segs", segments)
        .arg("NUM_SLICES", layer.slices.len() as u32)
        .arg("BLOCK_M", batch.chunk_size)
        .arg("BLOCK_N", config.block_n)
        .arg("BLOCK_K", config.block_k);
    (call.warps, call.stages, call.max_registers) = (config.num_warps, config.num_stages, config.maxnreg);

    let layer = layer.clone();
    let pieces = move || (1..=ADAPTERS).flat_map(|slot| pieces(&layer, batch, slot)).collect();
    Plan::new(call, Check::new(format!("expected {name}"), &output, [batch.tokens, n], x, vec![weights], pieces))
}

fn expand(layer: &Lora, target: &Target, segments: u32, config: &Config) -> Call {
    let tiles = layer.slices.iter().map(|width| width.div_ceil(config.block_n));
    // Releases without compile-time offsets give every slice the tiles of the widest.
    let grid = match target.takes(EXPAND, "SLICE_OFFSETS") {
        true => [tiles.sum(), segments, 1],
        false => [tiles.max().unwrap_or(0), layer.slices.len() as u32, segments],
    };
    let offsets = offsets(layer);
    Call::new(EXPAND, grid)
        .each(&["OUTPUT_DIM", "output_stride_0"], layer.output())
        .arg("output_stride_1", 1_u32)
        .arg("MAX_RANK", layer.rank)
        .arg("scalings", &list("scalings".into(), Dtype::F32, || SCALINGS.into()))
        .arg("SLICE_OFFSETS", Arg::Tuple(offsets.clone()))
        .arg("slice_offsets", &list("offsets".into(), Dtype::I32, move || offsets.clone()))
}

/// Where each slice starts, and where the last ends.
fn offsets(layer: &Lora) -> Vec<u32> {
    (0..=layer.slices.len()).map(|count| layer.slices[..count].iter().sum()).collect()
}

fn list(name: String, dtype: Dtype, values: impl Fn() -> Vec<u32> + Send + Sync + 'static) -> Tensor {
    Tensor::indices(name, dtype, move || vec![values().into_iter().map(u32::cast_signed).collect()])
}

/// An adapter of rank r uses the first r columns for each slice, packed together.
fn pieces(layer: &Lora, batch: Batch, slot: u32) -> Vec<Piece> {
    let rank = batch.ranks()[slot as usize];
    let piece = |n, k| {
        let mut piece = Piece::new(batch.rows(slot).map(|row| (row, row)), n, k);
        piece.group = slot;
        piece
    };
    let slice = |((index, &width), offset): ((u32, &u32), u32)| {
        let mut piece = piece(width, rank);
        (piece.input_column, piece.column, piece.factor) = (index * rank, offset, SCALINGS[slot as usize] as f32);
        piece
    };
    match layer.kernel {
        LoraKernel::Shrink => vec![piece(layer.slices.len() as u32 * rank, layer.input)],
        LoraKernel::Expand => (0..).zip(&layer.slices).zip(offsets(layer)).map(slice).collect(),
    }
}
