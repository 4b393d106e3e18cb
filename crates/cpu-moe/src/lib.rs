//! A fast quantised Mixture-of-Experts layer for CPUs, and its tuner.
