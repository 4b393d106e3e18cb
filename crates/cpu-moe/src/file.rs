//! What a tuned file is called.

use tiletune_tunecfg::FileName;

use crate::{Quant, Shape};

/// The name of this kernel family, on the command line and in file names.
pub const FAMILY: &str = "cpu-moe";

pub(crate) fn file_name(shape: Shape, quant: Quant, threads: usize) -> FileName {
    let Shape { experts, hidden, intermediate, top_k } = shape;
    let sizes = [("E", experts), ("H", hidden), ("I", intermediate), ("top_k", top_k), ("threads", threads)];
    let tags = sizes.into_iter().map(|(key, size)| (key, size.to_string())).chain([("quant", quant.to_string())]);
    FileName::native(FAMILY, tags)
}

/// This processor's name, which is the device in the names of tuned files.
///
/// It ends in the family and model numbers, since virtual machines give several generations the same brand.
pub fn processor_name() -> String {
    identify().unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

#[cfg(target_arch = "x86_64")]
fn identify() -> Option<String> {
    let cpuid = raw_cpuid::CpuId::new();
    let (brand, numbers) = (cpuid.get_processor_brand_string()?, cpuid.get_feature_info()?);
    let brand = brand.as_str().replace("(R)", "").replace("(TM)", "");
    Some(format!("{} {}-{}", brand.trim(), numbers.family_id(), numbers.model_id()))
}

#[cfg(not(target_arch = "x86_64"))]
fn identify() -> Option<String> {
    let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let field = |key| Some(text.lines().find(|line| line.starts_with(key))?.split_once(':')?.1.trim());
    Some(format!("{} {}-{}", std::env::consts::ARCH, field("CPU implementer")?, field("CPU part")?))
}
