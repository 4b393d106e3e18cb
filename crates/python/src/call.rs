//! One forward call, by addresses.

use std::sync::PoisonError;

use tiletune_cpu_moe::{Batch, Element, bf16, f16};

use crate::{Outcome, Shared, attempt};

/// The numbers of the float types. Any other is f32's.
pub(crate) const BF16: u32 = 0;
pub(crate) const F16: u32 = 1;

/// As `Call` in `_library.py`. The input and the output are of one type, and do not overlap.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    layer: usize,
    tokens: usize,
    input: usize,
    ids: usize,
    weights: usize,
    output: usize,
    float: u32,
    wide_ids: bool,
}

/// Empty at address 0.
pub(crate) unsafe fn slice<'a, T>(address: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the memory.
    if address == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const T, len) } }
}

impl Call {
    pub(crate) unsafe fn layer(&self) -> &Shared {
        // SAFETY: the crate's contract.
        unsafe { &*(self.layer as *const Shared) }
    }

    pub(crate) unsafe fn run(&self, layer: &Shared) -> Outcome<()> {
        let run = match self.float {
            _ if self.tokens == 0 => return Ok(()),
            BF16 => Self::run_as::<bf16>,
            F16 => Self::run_as::<f16>,
            _ => Self::run_as::<f32>,
        };
        // SAFETY: the crate's contract.
        unsafe { run(self, layer) }
    }

    unsafe fn run_as<T: Element>(&self, layer: &Shared) -> Outcome<()> {
        let layer = layer.read().unwrap_or_else(PoisonError::into_inner);
        let (values, pairs) = (self.tokens * layer.shape().hidden(), self.tokens * layer.shape().top_k());
        // SAFETY: the crate's contract.
        let (batch, output) = unsafe {
            let (input, weights) = (slice::<T>(self.input, values), slice(self.weights, pairs));
            let batch = match self.wide_ids {
                true => Batch::of(input, slice::<i64>(self.ids, pairs), weights),
                false => Batch::of(input, slice::<i32>(self.ids, pairs), weights),
            };
            (batch, std::slice::from_raw_parts_mut(self.output as *mut T, values))
        };
        Ok(layer.forward_into(&batch, output)?)
    }
}

/// Runs a call on this thread and the layer's pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tiletune_forward(call: &Call) -> i32 {
    // SAFETY: the crate's contract.
    attempt(-1, || unsafe { call.run(call.layer()) }.map(|()| 0))
}
