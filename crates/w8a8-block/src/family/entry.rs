//! Whether an entry of a file would launch, and give right results.

use tiletune_family::{ConfigUse, Fault, TILE_KEYS, Value, scale_fault, tile_of, typed};
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Engine, Entry, FileName};

use crate::W8a8;

/// The keys that only SGLang's kernel for Hopper takes.
pub const SWITCHES: [&str; 2] = ["SPLIT_K", "SWAP_AB"];

pub fn judge(file: &ConfigUse, entry: &Entry) -> Result<(), Fault> {
    let &FileName::W8a8 { n, k, block_shape } = file.name else { return typed::<NativeTile>(entry).map(drop) };
    let switched = file.engine == Engine::Sglang && takes_hopper_kernel(file, entry)?;
    file.forwards_keys(entry, &TILE_KEYS, if switched { &SWITCHES } else { &[] })?;
    let Some(tile) = tile_of(entry)? else { return Ok(()) };
    if !(W8a8 { block: block_shape, ..W8a8::new(file.engine, n, k) }).scales_suit(&tile)
        && tile.block_k.is_power_of_two()
    {
        return Err(scale_fault(&tile, block_shape[1]));
    }
    file.fits(&tile, k, [8, 8])
}

fn takes_hopper_kernel(file: &ConfigUse, entry: &Entry) -> Result<bool, Fault> {
    let split = entry.get("SPLIT_K").and_then(Value::as_u64).unwrap_or(1);
    if split > 1 && !split.is_power_of_two() {
        return Err(Fault::error(format!("would not launch: a SPLIT_K of {split} is no power of two")));
    }
    let hopper = file.gpu.as_ref().is_none_or(|gpu| gpu.compute_capability == (9, 0));
    Ok(hopper && (split > 1 || entry.get("SWAP_AB") == Some(&true.into())))
}

#[cfg(test)]
mod tests {
    use tiletune_family::Precision;
    use tiletune_launch::Target;
    use tiletune_space::{GemmTile, GpuLimits};
    use tiletune_tunecfg::Layout;

    use super::*;
    use crate::Config;

    #[test]
    fn check_passes_the_k_tiles_that_the_tuner_admits() {
        let target = Target::new(GpuLimits::h100());
        for (scale_k, k, admitted) in
            [(128, 512, &[32, 64, 128][..]), (96, 384, &[32]), (96, 96, &[32, 64, 128, 256]), (48, 96, &[])]
        {
            let shape = W8a8 { block: [128, scale_k], ..W8a8::new(Engine::Vllm, 512, k) };
            let name = shape.file_name();
            let file = ConfigUse::new(Engine::Vllm, &name, &target.gpu.name, Precision::Auto);
            for block_k in [32, 64, 128, 256] {
                let config = Config { tile: GemmTile::new(16, 32, block_k, 1, 4, 2), ..shape.default_config() };
                let checked = judge(&file, &Entry::from_typed(&config).unwrap()).is_ok();
                let verdicts = [checked, shape.admit(&config, 16, &target).is_ok()];
                assert_eq!(verdicts, [admitted.contains(&block_k); 2], "{block_k} of {k} in blocks of {scale_k}");
            }
        }
    }
}
