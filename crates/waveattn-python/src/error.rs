//! The library's errors as Python's.

use pyo3::PyErr;
use pyo3::exceptions::{
    PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError,
};
use waveattn::Error;

pub fn raised(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::Type { .. } => PyTypeError::new_err(text),
        Error::CacheFull { .. } => PyValueError::new_err(text),
        _ if error.is_bad_input() => PyValueError::new_err(text),
        Error::Unsupported { .. } | Error::NotBuiltFor { .. } => {
            PyNotImplementedError::new_err(text)
        }
        Error::OutOfMemory { .. } => PyMemoryError::new_err(text),
        _ => PyRuntimeError::new_err(text),
    }
}
