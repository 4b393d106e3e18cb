//! The native GPU kernels as a Python extension module, for the package alone. It links the driver, and not torch.
//!
//! A kernel is never unloaded while the interpreter runs, since a captured graph may still name it.

#![cfg(feature = "cuda")]
#![allow(unsafe_code, reason = "reads torch's tensors through DLPack, and launches on them")]

mod call;
mod context;
mod experts;
mod fused;
mod operators;
mod prepare;
mod tensor;

use pyo3::prelude::*;

pyo3::import_exception!(tiletune._library, Error);

fn refusal(why: impl ToString) -> PyErr {
    Error::new_err(why.to_string())
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<operators::Kernel>()
}
