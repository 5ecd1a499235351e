//! `waveattn._native`: devices, plans and launches on addresses. It knows nothing of PyTorch.
//!
//! It is private to the package, whose Python code vouches for each address and stream.

mod append;
mod arguments;
mod device;
mod error;
mod plan;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("ARGUMENTS", arguments::KINDS)?;
    module.add("APPEND_ARGUMENTS", append::KINDS)?;
    module.add_class::<device::Device>()?;
    module.add_class::<plan::Plan>()
}
