//! Whether one entry would launch, and give right results.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tiletune_lora_csgmv::ExpandTile;
use tiletune_space::{Gemm, GemmTile, GpuLimits, NativeTile};

use super::Level;
use crate::machine::nominal;
use crate::{Dtype, Engine, Entry, FileName, LoraKernel, Precision};

const TILE_KEYS: [&str; 4] = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"];
/// What Triton takes beside a kernel's own parameters, on NVIDIA's GPUs.
const OPTIONS: [&str; 6] = ["num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl"];
/// An expert's name leaves out the hidden size, which bounds the depth of its pipeline. No model has a smaller one.
const LEAST_HIDDEN: u32 = 1024;

/// The kernel that a file's entries are launched on.
pub struct Launcher<'a> {
    engine: Engine,
    name: &'a FileName,
    /// `None` unless the name is that of an NVIDIA GPU whose limits are known.
    gpu: Option<GpuLimits>,
    /// Other makers' compilers and launchers have keys and rules of their own.
    other_maker: bool,
    /// Whether a file with no dtype tag is for int8, as vLLM's may be.
    untagged_int8: bool,
}

impl<'a> Launcher<'a> {
    pub fn new(engine: Engine, name: &'a FileName, device: &str, dtype: Precision) -> Self {
        let gpu = Some(nominal(device)).filter(|gpu| gpu.compute_capability != (0, 0));
        let blocked = matches!(name, FileName::FusedMoe { block_shape: Some(_), .. });
        let untagged_int8 = engine == Engine::Vllm && (blocked || dtype == Precision::Int8W8a8);
        Self { engine, name, untagged_int8, other_maker: gpu.is_none() && !device.contains("NVIDIA"), gpu }
    }

    /// The first thing that is wrong with the entry at key `size`. `k` is the input width of a MoT file's section.
    pub fn judge(&self, size: u32, k: Option<u32>, entry: &Entry) -> Option<(Level, String)> {
        let error = |reason| Some((Level::Error, reason));
        if let FileName::Native { family, .. } = self.name {
            return native(family, entry).err().and_then(error);
        }
        let tile = match self.keys(entry).and_then(|()| self.tile(size, entry)) {
            Ok(tile) => tile?,
            Err(reason) => return error(reason),
        };
        let (k, [input_bits, weight_bits]) = self.operands(k);
        let (gemm, mut unlimited) = (Gemm::new(1, 1, k, input_bits, weight_bits), GpuLimits::h100());
        unlimited.shared_bytes_per_block = u32::MAX;
        let fit = if self.other_maker { Ok(()) } else { gemm.fits(&tile, self.gpu.as_ref().unwrap_or(&unlimited)) };
        if let Err(reason) = fit {
            return error(format!("would not launch: {reason}"));
        }
        // Weights that are unpacked first take less room than the model expects.
        let gpu = self
            .gpu
            .as_ref()
            .filter(|gpu| input_bits == weight_bits && gemm.estimate(&tile, gpu).us().is_infinite())?;
        let limit = gpu.shared_bytes_per_block >> 10;
        Some((Level::Warning, format!("may need more than the device's {limit} KiB of shared memory")))
    }

    /// All launchers but LoRA's pass an entry on as keywords, and Triton raises on one that is missing or unknown.
    fn keys(&self, entry: &Entry) -> Result<(), String> {
        let (needed, extra): (&[&str], &[&str]) = match (self.name, self.engine) {
            (FileName::Lora { .. }, _) => (&["BLOCK_N", "BLOCK_K"], &[]),
            (FileName::FusedMoe { down: true, .. }, Engine::Vllm) if entry.get("USE_TMA") != Some(&true.into()) => {
                return Ok(());
            }
            (FileName::FusedMoe { dtype: Dtype::Int4W4a16, .. }, Engine::Vllm) if !self.other_maker => {
                (&["BLOCK_SIZE_M", "GROUP_SIZE_M", "SPLIT_K"], &TILE_KEYS)
            }
            (FileName::FusedMoe { dtype: Dtype::Int4W4a16 | Dtype::Int8W8a16, .. }, Engine::Vllm) => {
                (&["BLOCK_SIZE_M", "GROUP_SIZE_M"], &["BLOCK_SIZE_N", "BLOCK_SIZE_K", "SPLIT_K", "USE_TMA"])
            }
            (FileName::FusedMoe { .. }, Engine::Vllm) => (&TILE_KEYS, &["SPLIT_K", "USE_TMA"]),
            (FileName::FusedMoe { .. }, _) => (&TILE_KEYS, &["USE_TMA"]),
            (FileName::W8a8 { .. }, Engine::Sglang) if self.takes_hopper_kernel(entry)? => {
                (&TILE_KEYS, &["SPLIT_K", "SWAP_AB"])
            }
            _ => (&TILE_KEYS, &[]),
        };
        let optional = |key: &str| self.other_maker && key == "GROUP_SIZE_M";
        if let Some(key) = needed.iter().find(|key| entry.get(key).is_none() && !optional(key)) {
            return Err(format!("lacks {key}, so its launch would fail"));
        }
        let forwarded = !self.other_maker && !matches!(self.name, FileName::Lora { .. });
        match entry.iter().find(|(key, _)| forwarded && ![needed, extra, &OPTIONS].concat().contains(key)) {
            Some((key, _)) => {
                Err(format!("has the key {key:?}, which the kernel does not take, so its launch would fail"))
            }
            None => Ok(()),
        }
    }

    fn takes_hopper_kernel(&self, entry: &Entry) -> Result<bool, String> {
        let split = entry.get("SPLIT_K").and_then(Value::as_u64).unwrap_or(1);
        if split > 1 && !split.is_power_of_two() {
            return Err(format!("would not launch: a SPLIT_K of {split} is no power of two"));
        }
        let hopper = self.gpu.as_ref().is_none_or(|gpu| gpu.compute_capability == (9, 0));
        Ok(hopper && (split > 1 || entry.get("SWAP_AB") == Some(&true.into())))
    }

    /// The tile that would be launched, unless the launcher chooses a part of it.
    fn tile(&self, size: u32, entry: &Entry) -> Result<Option<GemmTile>, String> {
        let number = |key: &str| {
            let size = |value: &Value| value.as_u64().and_then(|size| u32::try_from(size).ok());
            entry.get(key).map(|value| size(value).ok_or_else(|| format!("has {value} for {key}, which is no size")))
        };
        let sides = match self.name {
            FileName::Lora { .. } => [Some(Ok(size)), number("BLOCK_N"), number("BLOCK_K"), Some(Ok(1))],
            _ => TILE_KEYS.map(number),
        };
        let [Some(m), Some(n), Some(k), Some(group)] = sides else { return Ok(None) };
        let (warps, stages) = (number("num_warps").unwrap_or(Ok(4))?, number("num_stages").unwrap_or(Ok(3))?);
        let mut tile = GemmTile::new(m?, n?, k?, group?, warps, stages);
        match (self.name, self.engine) {
            (&FileName::FusedMoe { block_shape: Some([n, k]), .. }, Engine::Vllm) => {
                tile.block_k = tile.block_k.min(n).min(k);
            }
            (
                &(FileName::FusedMoe { block_shape: Some([_, k]), .. } | FileName::W8a8 { block_shape: [_, k], .. }),
                _,
            ) if tile.block_k.min(self.operands(None).0) > k => {
                let block_k = tile.block_k;
                return Err(format!("has a K tile of {block_k} over a scale block of {k}, which gives wrong results"));
            }
            _ => {}
        }
        Ok(Some(tile))
    }

    /// The input width, and the bits of an input and of a weight.
    fn operands(&self, section_k: Option<u32>) -> (u32, [u32; 2]) {
        let (k, dtype) = match *self.name {
            FileName::FusedMoe { width, dtype, down: true, .. } => (width, dtype),
            FileName::FusedMoe { width, dtype, .. } => (width.max(LEAST_HIDDEN), dtype),
            FileName::W8a8 { k, .. } => (k, Dtype::Fp8W8a8),
            FileName::Lora { kernel: LoraKernel::Shrink, k, .. } => (k, Dtype::W16a16),
            FileName::Lora { rank, .. } => (rank, Dtype::W16a16),
            FileName::Mot { dtype } => (section_k.unwrap_or(1), dtype),
            _ => (1, Dtype::W16a16),
        };
        let bits = match dtype {
            Dtype::Fp8W8a8 | Dtype::Int8W8a8 => [8, 8],
            Dtype::W16a16 if self.untagged_int8 => [8, 8],
            Dtype::Fp8W8a16 | Dtype::Int8W8a16 => [16, 8],
            Dtype::Int4W4a16 => [16, 4],
            Dtype::Float32 => [32, 32],
            _ => [16, 16],
        };
        (k, bits)
    }
}

/// A native tile takes as many stages as fit, so any that is well formed is left to the library to judge for its shape.
fn native(family: &str, entry: &Entry) -> Result<(), String> {
    fn typed<T: DeserializeOwned>(entry: &Entry) -> Result<T, String> {
        entry.to_typed().map_err(|cause| format!("is no config of this kernel: {cause}"))
    }
    match family {
        "w8a8-block" | "mot" | "fused-moe" | "lora-shrink" => typed::<NativeTile>(entry).map(drop),
        "lora-expand" => typed::<ExpandTile>(entry).map(drop),
        tiletune_cpu_moe::FAMILY => {
            typed::<tiletune_cpu_moe::Config>(entry)?.validate().map_err(|cause| format!("would not run: {cause}"))
        }
        _ => Ok(()),
    }
}
