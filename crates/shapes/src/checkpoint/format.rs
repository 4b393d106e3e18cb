//! How a module is stored, by its tensors.

use super::Module;
use crate::QuantFormat::*;
use crate::{Quantization, Scales};

impl Module {
    pub(super) fn is_scaled(&self) -> bool {
        self.scale.is_some() || self.is_packed
    }

    pub(super) fn dtype(&self) -> Option<&str> {
        self.weight.as_ref().map(|weight| &*weight.dtype).filter(|dtype| !dtype.is_empty())
    }

    /// The weight's shape, counted in weights, unless they are packed in a way that only the config tells.
    pub(crate) fn shape(&self) -> Option<Vec<u64>> {
        let mut shape: Vec<u64> = self.weight.as_ref()?.shape.iter().map(|&size| size.into()).collect();
        match self.dtype()? {
            "U8" | "I8" if self.fp4().is_some() && shape.len() <= 3 => *shape.last_mut()? *= 2,
            "I8" | "F4" | "BF16" | "F16" | "F32" | "F8_E4M3" if !self.is_packed => {}
            _ => return None,
        }
        Some(shape).filter(|shape| !shape.contains(&0))
    }

    /// The module's format. The config has `stated` one for it, and a `usual` one for the model. They decide only what
    /// the tensors leave open.
    pub(crate) fn format(&self, stated: Option<Quantization>, usual: Option<Quantization>) -> Option<Quantization> {
        let told = stated.or(usual);
        let scaled = |formats: [_; 2]| {
            let told = told.clone().filter(|told| formats.contains(&told.format));
            let [first, _] = formats;
            let mut quantization = told.unwrap_or(Quantization::new(first, Scales::Tensor));
            quantization.scales = self.scales(quantization.scales).unwrap_or(quantization.scales);
            Some(quantization)
        };
        match self.dtype() {
            Some("BF16" | "F16" | "F32") => None,
            None if !self.is_scaled() => None,
            _ if self.fp4().is_some() => self.fp4(),
            Some("F8_E4M3") => scaled([Fp8W8a8, Fp8W8a16]).map(|stored| match stored.scales {
                Scales::Group(32) => Quantization::new(Other("mxfp8".into()), stored.scales),
                _ => stored,
            }),
            Some("I8") if !self.is_packed && told.as_ref().is_none_or(|told| !matches!(told.format, Other(_))) => {
                scaled([Int8W8a8, Int8W8a16])
            }
            _ => told.or(Some(Quantization::new(Other("an unstated format".into()), Scales::Unknown))),
        }
    }

    /// FP4 comes two to a byte, with a scale for each 16 or 32 of them.
    fn fp4(&self) -> Option<Quantization> {
        let columns = |shape: &[u32]| shape.last().copied().map(u64::from);
        let (weight, scale) = (self.weight.as_ref()?, self.scale.as_ref()?);
        let bytes_per_scale = columns(&weight.shape).zip(columns(&scale.shape)).and_then(|(a, b)| a.checked_div(b));
        let is_by_row = weight.shape.len() > 1 && weight.shape.iter().rev().nth(1) == scale.shape.iter().rev().nth(1);
        let (name, group) = match (&*weight.dtype, &*scale.dtype) {
            _ if self.has_outer_scale => ("nvfp4", 16),
            ("U8" | "I8" | "F4", "F8_E4M3") => ("nvfp4", 16),
            ("U8" | "I8" | "F4", "F8_E8M0" | "U8") => ("mxfp4", 32),
            ("U8" | "I8", "F32") if is_by_row && bytes_per_scale == Some(16) => ("mxfp4", 32),
            _ => return None,
        };
        Some(Quantization::new(Other(name.into()), Scales::Group(group)))
    }

    /// Which of an 8-bit weight's values share a scale. The `told` block stands if it fits.
    fn scales(&self, told: Scales) -> Option<Scales> {
        let (weight, scale) = (self.weight.as_ref()?, self.scale.as_ref().filter(|scale| !scale.dtype.is_empty())?);
        let [.., n, k] = weight.shape[..] else { return None };
        // Stacked experts have one more axis in front.
        let grid = scale.shape.get(weight.shape.len() - 2..).unwrap_or_default();
        let side = |size: u32, count: u32| size.div_ceil(count).checked_next_power_of_two();
        Some(match (grid, told) {
            (&[rows, columns], Scales::Block([bn, bk])) if [n.div_ceil(bn), k.div_ceil(bk)] == [rows, columns] => told,
            ([0, ..] | [_, 0], _) => return None,
            ([] | [1] | [1, 1], _) => Scales::Tensor,
            (&[rows] | &[rows, 1] | &[1, rows], _) if rows == n => Scales::Channel,
            (&[rows, columns], _) if rows == n => Scales::Group(side(k, columns)?),
            (&[1, columns], _) => Scales::Block([side(k, columns)?; 2]),
            (&[rows, columns], _) => Scales::Block([side(n, rows)?, side(k, columns)?]),
            _ => return None,
        })
    }
}
