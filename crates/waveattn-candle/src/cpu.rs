//! Runs a call on candle's host tensors, where they lie.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Error, Layout, Result, Shape, Storage, WithDType};
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{ArrayView, ArrayViewMut, IxDyn, ShapeBuilder};
use waveattn::{Device, Element, Inputs, Options, Outputs, Tensor as View};

use crate::call::{Call, LAST_KERNEL, Operand};
use crate::convert::{function_error, outside, stored_dtype, unreadable};

pub(crate) fn attend(
    call: &Call,
    qkv: [Operand<'_, CpuStorage>; 3],
) -> Result<(CpuStorage, Shape)> {
    let extras = call.lock_extras();
    let inputs = extras.inputs(qkv, on_host, view)?;
    match qkv[0].0.dtype() {
        DType::F16 => launch::<f16>(&inputs, &call.options),
        DType::BF16 => launch::<bf16>(&inputs, &call.options),
        _ => launch::<f32>(&inputs, &call.options),
    }
}

fn launch<T: Element + WithDType>(
    inputs: &Inputs<View<'_>>,
    options: &Options,
) -> Result<(CpuStorage, Shape)> {
    let device = Device::cpu();
    let plan = device.plan(inputs, options).map_err(function_error)?;
    let shape = Shape::from(plan.out_shape());
    let mut out = zeros::<T>("the result", shape.dims())?;
    let mut workspace = zeros::<f32>(
        "the workspace",
        &[plan.workspace_bytes() / size_of::<f32>()],
    )?;
    let out_view = ArrayViewMut::from_shape(shape.dims(), &mut out).map_err(Error::wrap)?;
    let outputs = Outputs::new(out_view).workspace(ArrayViewMut::from(&mut workspace[..]));
    let kernel = (device.stream()).and_then(|stream| plan.launch(&stream, inputs, outputs));
    LAST_KERNEL.set(Some(kernel.map_err(function_error)?));
    Ok((T::to_cpu_storage_owned(out), shape))
}

/// Unlike `vec!`, reports a failed allocation. A broadcast `q` can ask for any size.
fn zeros<T: Copy + Default>(name: &str, shape: &[usize]) -> Result<Vec<T>> {
    let count = shape.iter().copied().fold(1, usize::saturating_mul);
    let mut elements = Vec::new();
    (elements.try_reserve_exact(count)).map_err(|_| {
        Error::msg(format!(
            "the host has no memory for {name}, of shape {shape:?}"
        ))
    })?;
    elements.resize(count, T::default());
    Ok(elements)
}

fn on_host(storage: &Storage) -> Option<&CpuStorage> {
    match storage {
        Storage::Cpu(storage) => Some(storage),
        _ => None,
    }
}

fn view<'a>(name: &str, (storage, layout): Operand<'a, CpuStorage>) -> Result<View<'a>> {
    let quantised = |bytes: &'a [u8]| {
        let dtype = stored_dtype(name, storage.dtype(), layout)?;
        (strided(name, bytes, layout)?.with_dtype(dtype)).map_err(function_error)
    };
    match storage {
        CpuStorage::F16(elements) => strided(name, elements, layout),
        CpuStorage::BF16(elements) => strided(name, elements, layout),
        CpuStorage::F32(elements) => strided(name, elements, layout),
        CpuStorage::I32(elements) => strided(name, elements, layout),
        CpuStorage::U32(elements) => strided::<i32>(name, bytemuck::cast_slice(elements), layout),
        CpuStorage::U8(bytes) => quantised(bytes),
        // SAFETY: a code is one byte.
        CpuStorage::F8E4M3(codes) => quantised(unsafe { codes.align_to().1 }),
        _ => Err(unreadable(name, storage.dtype())),
    }
}

fn strided<'a, T: Element>(name: &str, elements: &'a [T], layout: &Layout) -> Result<View<'a>> {
    let shape = IxDyn(layout.dims());
    // An empty view's offset and strides may point past the end.
    let array = if layout.dims().contains(&0) {
        ArrayView::from_shape(shape, &[])
    } else {
        let from_first = elements.get(layout.start_offset()..).unwrap_or_default();
        ArrayView::from_shape(shape.strides(IxDyn(layout.stride())), from_first)
    };
    (array.map(View::from)).map_err(|_| outside(name, layout, elements.len()))
}
