//! A kernel tuner for LLM inference.
