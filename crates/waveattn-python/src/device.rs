//! Devices, and the threads that the CPU works on.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use pyo3::exceptions::{PyRuntimeError, PyUserWarning};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use waveattn::{DeviceId, Layout, Outputs, Stream, Tensor, TensorMut, Tuning};

use crate::arguments::{Described, Given};
use crate::error::raised;

#[pyclass(frozen, module = "waveattn._native")]
#[derive(Clone)]
pub struct Device {
    pub inner: waveattn::Device,
    /// The CPU's. Rayon's global pool could neither be resized nor outlive a fork.
    pool: Option<Arc<ThreadPool>>,
}

/// A tensor's address, with its layout.
pub type Located = (usize, Described);

#[pymethods]
impl Device {
    /// Opens a device, with the kernels that `waveattn tune` chose. The CPU works on `threads`.
    #[new]
    fn open(py: Python<'_>, name: &str, threads: usize) -> PyResult<Device> {
        let inner = py
            .detach(|| waveattn::Device::open(name.parse()?))
            .map_err(raised)?;
        if inner.id() == DeviceId::Cpu {
            let pool = ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .map_err(|why| {
                    PyRuntimeError::new_err(format!(
                        "the CPU's {threads} threads cannot start: {why}"
                    ))
                })?;
            let pool = Some(pool.into());
            return Ok(Device { inner, pool });
        }
        let path = Tuning::default_path().filter(|path| path.exists());
        let inner = match path.map(|path| inner.tuned(&Tuning::read(path)?)) {
            None => inner,
            Some(Ok(tuned)) => tuned,
            Some(Err(why)) => {
                let warning = (why.to_string(), py.get_type::<PyUserWarning>());
                py.import("warnings")?.call_method1("warn", warning)?;
                inner
            }
        };
        Ok(Device { inner, pool: None })
    }

    /// Queues merging the `(out, lse)` of each part into those of `merged`.
    fn merge(
        &self,
        py: Python<'_>,
        stream: usize,
        parts: Vec<(Located, Located)>,
        merged: (Located, Located),
    ) -> PyResult<()> {
        let read = |name, (at, described): &Located| self.read(name, *at, described.layout(name)?);
        let write = |name, (at, described): Located| self.write(name, at, described.layout(name)?);
        let parts = (parts.iter()).map(|(out, lse)| Ok((read("out", out)?, read("lse", lse)?)));
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        let outputs = Outputs::new(write("out", merged.0)?).lse(write("lse", merged.1)?);
        self.run(py, || self.stream(stream).merge(&parts, outputs))
    }

    /// Queues an append.
    fn append(
        &self,
        py: Python<'_>,
        stream: usize,
        tensors: HashMap<String, Located>,
        options: Given<'_>,
    ) -> PyResult<()> {
        let append = crate::append::gather(self, &tensors, &options)?;
        self.run(py, || self.stream(stream).append(append))
    }
}

impl Device {
    /// Lets other Python threads run meanwhile.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> waveattn::Result<T> + Send,
    ) -> PyResult<T> {
        let result = py.detach(|| match &self.pool {
            Some(pool) => pool.install(work),
            None => work(),
        });
        result.map_err(raised)
    }

    pub fn stream(&self, handle: usize) -> Stream {
        // SAFETY: the package passes PyTorch's current stream of this device, which PyTorch keeps.
        unsafe { Stream::from_raw(&self.inner, pointer(handle)) }
    }

    pub fn read(&self, name: &str, address: usize, layout: Layout) -> PyResult<Tensor<'_>> {
        // SAFETY: the package passes the address and layout of a tensor on this device, and holds
        // it during the call. After that, PyTorch reuses its memory only in the stream's order.
        unsafe { Tensor::from_raw(self.inner.id(), pointer(address), layout) }.map_err(about(name))
    }

    pub fn write(&self, name: &str, address: usize, layout: Layout) -> PyResult<TensorMut<'_>> {
        // SAFETY: as in `read`, and the package or its caller made the tensor to be written.
        unsafe { TensorMut::from_raw(self.inner.id(), pointer(address), layout) }
            .map_err(about(name))
    }
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn about(name: &str) -> impl FnOnce(waveattn::Error) -> PyErr {
    move |error| pyo3::exceptions::PyValueError::new_err(format!("{name}: {error}"))
}
