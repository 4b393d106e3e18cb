//! The native kernels as an engine calls them, against references on the host. These need a GPU.
#![allow(unsafe_code, reason = "launches kernels")]

mod fused_moe;
mod lora_csgmv;
mod mot;
mod w8a8_block;
