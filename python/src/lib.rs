//! `tg._native`, over which the package in `python/tg/` is written. `_native.pyi` has its types.
//!
//! Tensors cross as addresses, so this module is only as safe as its caller: the package checks each tensor's layout, and holds
//! it until the call returns.

mod model;
mod session;
mod tensors;
mod work;

use pyo3::prelude::*;
use std::ffi::OsString;

/// The search makes a great many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pyo3::create_exception!(tg, Error, pyo3::exceptions::PyException, "Whatever tg refuses, with the cause.");

#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tg::cli::main_with(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::Plan>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<tensors::Array>()
}
