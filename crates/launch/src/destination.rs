//! The output of a product in a plan. One that is to be quantised is so when the plan ends, whichever kernel does it.

use tiletune_space::NativeTile;

use crate::gemm::Gemm;
use crate::value::Value;
use crate::{Call, Check, Dtype, Plan, Tensor};

/// Where a product writes.
#[doc(hidden)]
pub struct Destination {
    pub output: Tensor,
    /// Given if the product may write them.
    pub scales: Option<Tensor>,
    checked: Tensor,
    quantiser: Option<Call>,
}

impl Destination {
    pub fn new(gemm: &Gemm, tile: &NativeTile, name: &str, rows: u32) -> Self {
        let len = u64::from(rows) * u64::from(gemm.shape.n);
        let wide = Tensor::output(name, gemm.output(), len);
        let Some(quantise) = gemm.quantise() else {
            return Self { output: wide.clone(), scales: None, checked: wide, quantiser: None };
        };
        let values = Tensor::output(format!("{name} in FP8"), Dtype::Fp8, len);
        let scales = Tensor::output(format!("{name} scales"), Dtype::F32, len / 128);
        let quantiser = (!gemm.shape.tile_quantises(tile)).then(|| {
            let blocks = quantise.blocks(rows) as u32;
            let memory = [&wide, &values, &scales].map(Value::Pointer);
            Call::native(quantise.build(), [blocks, 1, 1], memory.into_iter().chain([rows, 1, rows].map(Value::Int)))
        });
        let output = if quantiser.is_some() { wide } else { values.clone() };
        Self { output, scales: Some(scales), checked: values, quantiser }
    }

    /// The product's launch and whatever must follow it, with `check` turned to what is left at the end.
    pub fn plan(self, product: Call, mut check: Check) -> Plan {
        (check.output, check.output_scales) = (self.checked, self.scales);
        let mut plan = Plan::new(product, check);
        plan.calls.extend(self.quantiser);
        plan
    }
}
