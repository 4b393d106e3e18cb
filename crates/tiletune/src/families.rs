//! The list of families. Nothing else in the tuner names a family's crate.

use tiletune_family::{Definition, Families};

use crate::Family;

/// In the order of [`Family::ALL`].
pub const FAMILIES: Families = Families(&[
    &tiletune_mot::MotFamily,
    &tiletune_lora_csgmv::LoraFamily,
    &tiletune_w8a8_block::W8a8Family,
    &tiletune_fused_moe::MoeFamily,
    &tiletune_cpu_family::CpuFamily,
    &tiletune_vllm_lora::VllmLoraFamily,
]);

/// What the command line asks of a family when it prints.
#[doc(hidden)]
pub fn definition(family: Family) -> &'static dyn Definition {
    FAMILIES.get(family)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_has_its_definition() {
        assert_eq!(FAMILIES.iter().map(Definition::name).collect::<Vec<_>>(), Family::ALL);
    }

    #[test]
    fn each_family_alone_owns_its_files() {
        for family in FAMILIES.iter() {
            let native = family.native_kernels().iter().map(|kernel| crate::FileName::native(kernel, [("N", 1)]));
            for name in native.chain(family.example_file()) {
                let owners: Vec<_> = FAMILIES.iter().filter(|each| each.owns(&name)).map(Definition::name).collect();
                assert_eq!(owners, [family.name()], "{name:?}");
            }
        }
    }
}
