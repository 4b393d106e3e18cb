//! Compiles, launches, checks and times GPU kernels.
