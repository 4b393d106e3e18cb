//! The parts from which a family says whether an entry would launch, and give right results.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tiletune_job::Precision;
use tiletune_job::cards::nominal;
use tiletune_space::{Gemm, GemmTile, GpuLimits};
use tiletune_tunecfg::{Dtype, Engine, Entry, FileName};

pub const TILE_KEYS: [&str; 4] = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"];
/// The shortest K tile that Triton's `dot` takes on NVIDIA's GPUs.
const LEAST_DOT: u32 = 16;

/// How bad a problem with a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// The engine would not find the file, fail on it, or compute wrong results with it.
    Error,
    /// It works, but perhaps not as meant.
    Warning,
}

/// What is wrong with an entry.
#[derive(PartialEq)]
pub struct Fault {
    pub level: Level,
    /// It follows the words "the entry at 64".
    pub reason: String,
}

impl Fault {
    pub fn error(reason: String) -> Self {
        Self { level: Level::Error, reason }
    }

    pub fn warning(reason: String) -> Self {
        Self { level: Level::Warning, reason }
    }
}

/// A config file, and what would use it.
pub struct ConfigUse<'a> {
    pub engine: Engine,
    pub name: &'a FileName,
    /// `None` unless the name is that of an NVIDIA GPU whose limits are known.
    pub gpu: Option<GpuLimits>,
    /// Other makers' compilers and launchers have keys and rules of their own.
    pub other_maker: bool,
    /// The model's number types, which a name may leave out.
    pub dtype: Precision,
}

impl<'a> ConfigUse<'a> {
    pub fn new(engine: Engine, name: &'a FileName, device: &str, dtype: Precision) -> Self {
        let gpu = Some(nominal(device)).filter(|gpu| gpu.compute_capability != (0, 0));
        Self { engine, name, dtype, other_maker: gpu.is_none() && !device.contains("NVIDIA"), gpu }
    }

    pub fn needs_keys(&self, entry: &Entry, needed: &[&str]) -> Result<(), Fault> {
        let optional = |key: &str| self.other_maker && key == "GROUP_SIZE_M";
        let lacking = needed.iter().find(|key| entry.get(key).is_none() && !optional(key));
        lacking.map_or(Ok(()), |key| Err(Fault::error(format!("lacks {key}, so its launch would fail"))))
    }

    /// For a launcher that passes an entry on as keywords. Triton raises on one that is missing or unknown.
    pub fn forwards_keys(&self, entry: &Entry, needed: &[&str], optional: &[&str]) -> Result<(), Fault> {
        self.needs_keys(entry, needed)?;
        let known = [needed, optional, &tiletune_launch::TRITON_OPTIONS].concat();
        match entry.iter().find(|(key, _)| !self.other_maker && !known.contains(key)) {
            Some((key, _)) => Err(Fault::error(format!(
                "has the key {key:?}, which the kernel does not take, so its launch would fail"
            ))),
            None => Ok(()),
        }
    }

    /// Whether Triton would build and launch a tile, over a sum of length `k`.
    pub fn fits(&self, tile: &GemmTile, k: u32, [input_bits, weight_bits]: [u32; 2]) -> Result<(), Fault> {
        if self.other_maker {
            return Ok(());
        }
        let (gemm, mut unlimited) = (Gemm::new(1, 1, k, input_bits, weight_bits), GpuLimits::h100());
        unlimited.shared_bytes_per_block = u32::MAX;
        let fit = gemm.fits(tile, self.gpu.as_ref().unwrap_or(&unlimited));
        fit.map_err(|reason| Fault::error(format!("would not launch: {reason}")))?;
        if tile.block_k < LEAST_DOT {
            return Err(Fault::error(format!(
                "would not compile: Triton needs a K tile of at least {LEAST_DOT}, not {}",
                tile.block_k
            )));
        }
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let (limit, kib) = (u64::from(gpu.shared_bytes_per_block), gpu.shared_bytes_per_block >> 10);
        // Before Ampere nothing is pipelined: Triton widens each operand to 32 bits and passes them through in turn.
        if gpu.compute_capability.0 < 8 {
            if 4 * u64::from(tile.block_m.max(tile.block_n)) * u64::from(tile.block_k) >= limit {
                return Err(Fault::error(format!("needs all of the device's {kib} KiB of shared memory, or more")));
            }
        // Weights that are unpacked first take less room than the model expects.
        } else if input_bits == weight_bits && gemm.estimate(tile, gpu).us().is_infinite() {
            return Err(Fault::warning(format!("may need more than the device's {kib} KiB of shared memory")));
        }
        Ok(())
    }
}

/// The value of a key that must be a size, if the entry has it.
pub fn size(entry: &Entry, key: &str) -> Result<Option<u32>, Fault> {
    let Some(value) = entry.get(key) else { return Ok(None) };
    let size = value.as_u64().and_then(|size| u32::try_from(size).ok());
    size.map(Some).ok_or_else(|| Fault::error(format!("has {value} for {key}, which is no size")))
}

/// The tile that an entry gives under [`TILE_KEYS`], unless it leaves a part of it to the launcher.
pub fn tile_of(entry: &Entry) -> Result<Option<GemmTile>, Fault> {
    let sides = TILE_KEYS.map(|key| size(entry, key).transpose());
    let [Some(m), Some(n), Some(k), Some(group)] = sides else { return Ok(None) };
    let (warps, stages) = (size(entry, "num_warps")?.unwrap_or(4), size(entry, "num_stages")?.unwrap_or(3));
    Ok(Some(GemmTile::new(m?, n?, k?, group?, warps, stages)))
}

/// What to say of a tile that does not keep to scale blocks of `scale_k`.
pub fn scale_fault(&GemmTile { block_k, .. }: &GemmTile, scale_k: u32) -> Fault {
    let place = if block_k > scale_k { "over a scale block" } else { "across scale blocks" };
    Fault::error(format!("has a K tile of {block_k} {place} of {scale_k}, which gives wrong results"))
}

/// The bits of an input and of a weight.
pub fn operand_bits(dtype: Dtype) -> [u32; 2] {
    match dtype {
        Dtype::Fp8W8a8 | Dtype::Int8W8a8 => [8, 8],
        Dtype::Fp8W8a16 | Dtype::Int8W8a16 => [16, 8],
        Dtype::Int4W4a16 => [16, 4],
        Dtype::Float32 => [32, 32],
        _ => [16, 16],
    }
}

/// An entry as a native kernel's config. Such a tile takes as many stages as fit, so any that is well formed is left to
/// the library to judge for its shape.
pub fn typed<T: DeserializeOwned>(entry: &Entry) -> Result<T, Fault> {
    entry.to_typed().map_err(|cause| Fault::error(format!("is no config of this kernel: {cause}")))
}
