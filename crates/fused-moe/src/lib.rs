//! The fused Mixture-of-Experts family of tiletune.
