//! The block-scaled FP8 matmul family of tiletune.
