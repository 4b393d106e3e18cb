//! tiletune's own GPU kernels, for a Rust inference engine.
//!
//! With `launch` or `cuda`, each family has a `Prepared` type. Making one compiles and loads every kernel of a shape's
//! table into the calling thread's current CUDA context. Launching it then only enqueues work, on the caller's stream
//! and memory, so it can be captured in a graph. No borrowed handle is ever destroyed, and any driver binding will do:
//! addresses are `u64`, and a stream is a raw pointer.
//!
//! ```no_run
//! # #[cfg(feature = "launch")] {
//! use tiletune::native::{Runtime, Stream, w8a8};
//! use tiletune::{Catalog, Engine};
//!
//! # let (raw_stream, [a, a_scales, b, b_scales, c]) = (std::ptr::null_mut::<()>(), [0; 5]);
//! let (runtime, tables) = (Runtime::current("cache")?, Catalog::new().with_folder("tuned")?);
//! let product = w8a8::Prepared::new(&runtime, w8a8::W8a8::new(Engine::Native, 4608, 7168), &tables)?;
//!
//! let operands = w8a8::Operands::new(64, [a, a_scales], [b, b_scales], c);
//! // SAFETY: the stream and the five buffers are the engine's own, and of the right sizes.
//! unsafe { product.launch(Stream::from_raw(raw_stream), operands) }?;
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "launch")]
#[doc(hidden)]
pub use tiletune_launch::native::{Norm, NormOperands, Together};
#[cfg(feature = "launch")]
pub use tiletune_launch::native::{Quantiser, Runtime, Stream};
pub use tiletune_launch::{Dtype, Error};

/// The whole expert layer.
pub mod fused_moe {
    pub use tiletune_fused_moe::{Activation, Layer, Order, Scaling, Stored, Weights};
    #[cfg(feature = "launch")]
    pub use tiletune_fused_moe::{Experts, Operands, Prepared, Repacker, Routing};
}

/// LoRA's shrink and expand.
pub mod lora_csgmv {
    #[cfg(feature = "launch")]
    pub use tiletune_lora_csgmv::Prepared;
    pub use tiletune_lora_csgmv::{Lora, LoraKernel, Operands, Segments};
}

/// The Mixture-of-Transformers product.
pub mod mot {
    #[cfg(feature = "launch")]
    pub use tiletune_mot::Prepared;
    pub use tiletune_mot::{Mot, Operands, Side, Weights};
}

/// The block-scaled FP8 product.
pub mod w8a8 {
    #[cfg(feature = "launch")]
    pub use tiletune_w8a8_block::{Gated, Prepared};
    pub use tiletune_w8a8_block::{Operands, W8a8};
}
