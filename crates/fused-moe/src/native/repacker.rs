//! Repacking 4-bit weights for a Rust engine, once as it loads them.
#![allow(unsafe_code, reason = "launches on a caller's pointers")]

use tiletune_launch::Error;
use tiletune_launch::native::{Loaded, Runtime, Stream, require, require_aligned, require_words};
use tiletune_space::Packing;

use super::Native;
use super::repack::{self, Order, Repack, Stored};
use crate::Layer;

/// Copies a checkpoint's 4-bit experts into the order that [`Prepared`](crate::Prepared) reads. The values stay as they
/// are. The order depends on the layer's sizes and types, and may change between releases, so do not store it.
#[derive(Clone, Debug)]
pub struct Repacker {
    packing: Packing,
    /// Gate and up, then down.
    kernels: [(Repack, Loaded); 2],
}

impl Repacker {
    /// Compiles and loads the kernels for layers of this shape.
    pub fn new(runtime: &Runtime, layer: Layer) -> Result<Self, Error> {
        let packing =
            layer.weights.packing().ok_or_else(|| Error::Argument("only 4-bit weights are repacked".into()))?;
        let Native { layer, products, .. } = Native::new(layer, runtime.gpu(), None, 0)?;
        let [up, down] = products.map(|own| Repack::new(&own.gemm, layer.experts).expect("the weights have 4 bits"));
        let mut loaded = runtime.load(repack::SOURCE, [up.build.clone(), down.build.clone()])?;
        Ok(Self { packing, kernels: [up, down].map(|own| (own, loaded.remove(0))) })
    }

    /// The sizes of `gate_up` and `down` once repacked, which are about a checkpoint's.
    pub fn packed_bytes(&self) -> [u64; 2] {
        self.kernels.each_ref().map(|(repack, _)| repack.packed_bytes)
    }

    /// Enqueues the copies of `gate_up` and `down`. Once they have run, the originals can be freed.
    ///
    /// # Safety
    /// The context that made this is current and owns `stream`. Each address leads to device memory of the size that
    /// [`Stored`] or [`packed_bytes`](Self::packed_bytes) states, which stays valid until the kernels have run.
    pub unsafe fn launch(&self, stream: Stream, stored: [Stored; 2], packed: [u64; 2]) -> Result<(), Error> {
        for (&Stored { order, values, scales, zero_points, factors, .. }, packed) in stored.iter().zip(packed) {
            let zeros_suit = zero_points.is_some() == self.packing.has_zero_points();
            require(zeros_suit, "zero points must be given if, and only if, the layer has them")?;
            let factors_suit = factors.is_some() == (self.packing == Packing::Nvfp4);
            require(factors_suit, "factors must be given if, and only if, the weights are NVFP4")?;
            require(order == Order::Rows || matches!(self.packing, Packing::Int4 { .. }), "FP4 is stored by rows")?;
            require_aligned(&[("values", values), ("the packed weights", packed)])?;
            require_words(&[("scales", Some(scales)), ("zero_points", zero_points), ("factors", factors)])?;
        }
        for (((repack, kernel), own), packed) in self.kernels.iter().zip(stored).zip(packed) {
            // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
            unsafe { kernel.launch(stream, repack.grid, repack::values(own, packed)) }?;
        }
        Ok(())
    }
}
