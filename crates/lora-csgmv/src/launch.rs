//! The launches that SGLang makes for an entry.

use tiletune_launch::{Arg, Call, Dtype, Plan, Source, Target};
use tiletune_tunecfg::LoraKernel;

use crate::batch::Batch;
use crate::data::{Data, list};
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
    let ((n, k), data) = (layer.product(), Data::new(layer, batch));
    let call = match layer.kernel {
        LoraKernel::Shrink => Call::new(SHRINK, [n.div_ceil(config.block_n), data.segments, 1]).arg("N", n).arg("K", k),
        LoraKernel::Expand => expand(layer, target, &data, config),
    };
    let mut call = call
        .arg("x", data.x.values())
        .arg("weights", data.weights.values())
        .arg("output", &data.output)
        .arg("seg_indptr", &data.bounds)
        .arg("weight_indices", &data.slots)
        .arg("lora_ranks", &data.ranks)
        .arg("permutation", &data.permutation)
        .arg("num_segs", data.segments)
        .arg("NUM_SLICES", layer.slices.len() as u32)
        .arg("BLOCK_M", batch.chunk_size)
        .arg("BLOCK_N", config.block_n)
        .arg("BLOCK_K", config.block_k);
    (call.warps, call.stages, call.max_registers) = (config.num_warps, config.num_stages, config.maxnreg);
    Plan::new(call, data.check())
}

fn expand(layer: &Lora, target: &Target, data: &Data, config: &Config) -> Call {
    let tiles = layer.slices.iter().map(|width| width.div_ceil(config.block_n));
    // Releases without compile-time offsets give every slice the tiles of the widest.
    let grid = match target.takes(EXPAND, "SLICE_OFFSETS") {
        true => [tiles.sum(), data.segments, 1],
        false => [tiles.max().unwrap_or(0), layer.slices.len() as u32, data.segments],
    };
    let offsets = layer.offsets();
    Call::new(EXPAND, grid)
        .each(&["OUTPUT_DIM", "output_stride_0"], layer.output())
        .arg("output_stride_1", 1_u32)
        .arg("MAX_RANK", layer.rank)
        .arg("scalings", &data.scalings)
        .arg("SLICE_OFFSETS", Arg::Tuple(offsets.clone()))
        .arg("slice_offsets", &list("offsets".into(), Dtype::I32, move || offsets.clone()))
}
