//! Plans, which keep their tensors' layouts so that a launch passes only addresses.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use waveattn::{DType, Inputs, Layout, Options, Outputs};

use crate::arguments::{Described, Given, attach, set};
use crate::device::Device;
use crate::error::raised;

#[pyclass(frozen, module = "waveattn._native")]
pub struct Plan {
    inner: waveattn::Plan,
    device: Device,
    /// Q, K and V, and then the others.
    layouts: Vec<(String, Layout)>,
    #[pyo3(get)]
    out_shape: Vec<usize>,
    #[pyo3(get)]
    lse_shape: Vec<usize>,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// Gathers Q, K and V with `start`, and then attaches the others by their names.
fn gather<'a, T>(
    mut tensors: impl Iterator<Item = PyResult<(&'a str, T)>>,
    start: impl FnOnce(T, T, T) -> Inputs<T>,
) -> PyResult<Inputs<T>> {
    let mut next = |expected| match tensors.next().transpose()? {
        Some((name, tensor)) if name == expected => Ok(tensor),
        _ => Err(PyValueError::new_err(
            "the tensors must begin with q, k and v",
        )),
    };
    let inputs = start(next("q")?, next("k")?, next("v")?);
    tensors.try_fold(inputs, |inputs, named| {
        named.and_then(|(name, tensor)| attach(inputs, name, tensor))
    })
}

#[pymethods]
impl Plan {
    #[new]
    fn new(
        py: Python<'_>,
        device: &Device,
        tensors: Vec<(String, Described)>,
        options: Given<'_>,
    ) -> PyResult<Plan> {
        let layouts = (tensors.into_iter())
            .map(|(name, described)| Ok((name.clone(), described.stored_layout(&name, &options)?)))
            .collect::<PyResult<Vec<_>>>()?;
        let named = (layouts.iter()).map(|(name, layout)| Ok((name.as_str(), layout.clone())));
        let inputs = gather(named, Inputs::from_layouts)?;
        let options = (options.iter()).try_fold(Options::new(), |options, (name, value)| {
            set(options, name, value)
        })?;
        let inner = device.run(py, || device.inner.plan(&inputs, &options))?;
        Ok(Plan {
            out_shape: inner.out_shape(),
            lse_shape: inner.lse_shape(),
            workspace_bytes: inner.workspace_bytes(),
            inner,
            device: device.clone(),
            layouts,
        })
    }

    /// Queues the call, and returns its kernel's name. `addresses` are in the order of the planned
    /// tensors. `lse` is contiguous, or 0 if it is not wanted.
    #[allow(
        clippy::too_many_arguments,
        reason = "to build an object would take longer"
    )]
    fn launch(
        &self,
        py: Python<'_>,
        stream: usize,
        addresses: Vec<usize>,
        out: usize,
        out_strides: Vec<isize>,
        lse: usize,
        workspace: usize,
    ) -> PyResult<&'static str> {
        let device = &self.device;
        let named = (self.layouts.iter().zip(addresses)).map(|((name, layout), address)| {
            Ok((name.as_str(), device.read(name, address, layout.clone())?))
        });
        let inputs = gather(named, Inputs::new)?;
        let layout = Layout::strided(self.layouts[0].1.dtype(), &self.out_shape, &out_strides);
        let floats = |name, address, shape: &[usize]| {
            device.write(
                name,
                address,
                Layout::contiguous(DType::F32, shape).map_err(raised)?,
            )
        };
        let scratch = floats(
            "workspace",
            workspace,
            &[self.workspace_bytes / size_of::<f32>()],
        )?;
        let out = device.write("out", out, layout.map_err(raised)?)?;
        let mut outputs = Outputs::new(out).workspace(scratch);
        if lse != 0 {
            outputs = outputs.lse(floats("lse", lse, &self.lse_shape)?);
        }
        device.run(py, || {
            self.inner.launch(&device.stream(stream), &inputs, outputs)
        })
    }
}
