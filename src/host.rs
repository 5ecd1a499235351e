//! The host level of the API: `ndarray` views in, arrays out.

use ndarray::{Array4, ArrayView4};

use crate::device::host_array;
use crate::problem::{Problem, check_indices};
use crate::{
    Attention, DType, Device, DeviceId, Error, Float, Inputs, Options, Outputs, Result, Tensor,
};

/// Attention on the CPU, on `[batch, length, heads, head size]` views with any strides.
///
/// [`Device::attention`] does the same on any device, with every feature.
///
/// ```
/// use waveattn::{Options, attention, half::bf16, ndarray::Array4};
///
/// let x = Array4::from_elem([1, 100, 8, 64], bf16::ONE);
/// let out = attention(x.view(), x.view(), x.view(), &Options::new().causal(true))?;
/// assert_eq!(out, x);
/// # Ok::<(), waveattn::Error>(())
/// ```
///
/// # Errors
/// If the shapes do not fit each other, or an option is invalid.
pub fn attention<T: Float>(
    q: ArrayView4<'_, T>,
    k: ArrayView4<'_, T>,
    v: ArrayView4<'_, T>,
    options: &Options,
) -> Result<Array4<T>> {
    let result = Device::cpu().attention::<T>(&Inputs::new(q, k, v), options)?;
    Ok(result.out.into_dimensionality().expect("out has q's rank"))
}

impl Device {
    /// Runs attention on tensors in host memory, and waits for the result. `T` is their type.
    ///
    /// A GPU gets copies of the tensors on every call; to keep them there, see [`Device::plan`].
    ///
    /// # Errors
    /// If the call is invalid, a length or page number included, or the device cannot run it.
    pub fn attention<T: Float>(
        &self,
        inputs: &Inputs<Tensor<'_>>,
        options: &Options,
    ) -> Result<Attention<T>> {
        let problem = Problem::new(inputs, options)?;
        if problem.dtype() != T::DTYPE {
            let rule = format!("the result was asked for in {}", T::DTYPE);
            return Err(Error::dtype("q", problem.dtype(), rule));
        }
        inputs.try_map(|name, tensor| tensor.expect_on(name, DeviceId::Cpu))?;
        if self.id() == DeviceId::Cpu {
            return self.attend_in_place(inputs, options);
        }
        check_indices(&problem, inputs)?;
        self.backend().kernels(&problem)?;
        self.attend_on_copies(inputs, options)
    }

    fn attend_in_place<T: Float>(
        &self,
        inputs: &Inputs<Tensor<'_>>,
        options: &Options,
    ) -> Result<Attention<T>> {
        let plan = self.plan(inputs, options)?;
        let mut out = host_array::<T>(&plan.out_shape())?;
        let mut lse = host_array::<f32>(&plan.lse_shape())?;
        let mut workspace = self.allocate(plan.workspace_bytes())?;
        let outputs = Outputs::new(&mut out)
            .lse(&mut lse)
            .workspace(&mut workspace);
        let kernel = plan.launch(&self.stream()?, inputs, outputs)?;
        Ok(Attention { out, lse, kernel })
    }

    fn attend_on_copies<T: Float>(
        &self,
        inputs: &Inputs<Tensor<'_>>,
        options: &Options,
    ) -> Result<Attention<T>> {
        let stream = self.stream()?;
        let copies = inputs.try_map(|_, tensor| stream.upload(tensor.clone()))?;
        let inputs = copies.try_map(|_, copy| Ok(copy.view()))?;
        let plan = self.plan(&inputs, options)?;
        let mut out = self.array(T::DTYPE, &plan.out_shape())?;
        let mut lse = self.array(DType::F32, &plan.lse_shape())?;
        let mut workspace = self.allocate(plan.workspace_bytes())?;
        let outputs = Outputs::new(out.view_mut()?)
            .lse(lse.view_mut()?)
            .workspace(&mut workspace);
        let kernel = plan.launch(&stream, &inputs, outputs)?;
        Ok(Attention {
            out: out.download(&stream)?,
            lse: lse.download(&stream)?,
            kernel,
        })
    }
}
