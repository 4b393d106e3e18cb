//! Whether an entry of a file would launch, and give right results.

use tiletune_family::{ConfigUse, Fault, Precision, TILE_KEYS, operand_bits, scale_fault, tile_of, typed};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Dtype, Engine, Entry, FileName};

use crate::rules::launched_block_k;

/// A name leaves out the hidden size, which bounds the depth of the pipeline. No model has a smaller one.
const LEAST_HIDDEN: u32 = 1024;

pub fn judge(file: &ConfigUse, entry: &Entry) -> Result<(), Fault> {
    let &FileName::FusedMoe { width, dtype, block_shape, down, .. } = file.name else {
        return typed::<NativeTile>(entry).map(drop);
    };
    keys(file, dtype, entry)?;
    let Some(mut tile) = tile_of(entry)? else { return Ok(()) };
    let k = if down { width } else { width.max(LEAST_HIDDEN) };
    if let Some(block) = block_shape {
        tile.block_k = launched_block_k(file.engine, tile.block_k, block);
        if !tile.keeps_to_scales(block[1], k) && tile.block_k.is_power_of_two() {
            return Err(scale_fault(&tile, block[1]));
        }
    }
    // vLLM's names have no tag for int8.
    let may_be_int8 = file.engine == Engine::Vllm && (block_shape.is_some() || file.dtype == Precision::Int8W8a8);
    file.fits(&tile, k, operand_bits(if dtype == Dtype::W16a16 && may_be_int8 { Dtype::Int8W8a8 } else { dtype }))
}

fn keys(file: &ConfigUse, dtype: Dtype, entry: &Entry) -> Result<(), Fault> {
    let (needed, optional): (&[&str], &[&str]) = match (file.engine, dtype) {
        (Engine::Vllm, _) if file.name.is_down() && entry.get("USE_TMA") != Some(&true.into()) => return Ok(()),
        (Engine::Vllm, Dtype::Int4W4a16) if !file.other_maker => {
            (&["BLOCK_SIZE_M", "GROUP_SIZE_M", "SPLIT_K"], &TILE_KEYS)
        }
        (Engine::Vllm, Dtype::Int4W4a16 | Dtype::Int8W8a16) => {
            (&["BLOCK_SIZE_M", "GROUP_SIZE_M"], &["BLOCK_SIZE_N", "BLOCK_SIZE_K", "SPLIT_K", "USE_TMA"])
        }
        (Engine::Vllm, _) => (&TILE_KEYS, &["SPLIT_K", "USE_TMA"]),
        _ => (&TILE_KEYS, &["USE_TMA"]),
    };
    file.forwards_keys(entry, needed, optional)
}
