//! Typed search spaces for kernel configs, with device limits and a cost model.
