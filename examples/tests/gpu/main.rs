//! The native kernels as an engine calls them, against references on the host. These need a GPU.
#![allow(unsafe_code, reason = "launches kernels")]

mod fused;
mod fused_moe;
mod lora_csgmv;
mod moe_rig;
mod mot;
mod numbers;
mod packed;
mod w8a8_block;
