//! The Mixture-of-Transformers GEMM family of tiletune.
