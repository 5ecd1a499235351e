//! Runs a call on candle's CUDA tensors, where they lie and on their stream.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop,
};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Layout, Result, Shape, Storage};
use waveattn::half::{bf16, f16};
use waveattn::{
    Device, DeviceId, Element, Inputs, Options, Outputs, Stream, Tensor as View, TensorMut,
};

use crate::call::{Call, LAST_KERNEL, Operand};
use crate::convert::{self, function_error, outside, unreadable};

pub(crate) fn attend(
    call: &Call,
    qkv: [Operand<'_, CudaStorage>; 3],
) -> Result<(CudaStorage, Shape)> {
    let q = qkv[0].0;
    let (stream, extras) = (q.device.cuda_stream(), call.lock_extras());
    let mut loans = Loans {
        device: open(stream.context().ordinal() as u32)?,
        stream: &stream,
        uses: Vec::new(),
    };
    let inputs = extras.inputs(qkv, on_gpu, |name, operand| loans.read(name, operand))?;
    // waveattn says itself which types this GPU does not take.
    match q.dtype() {
        DType::F16 => loans.launch::<f16>(&q.device, &inputs, &call.options),
        DType::BF16 => loans.launch::<bf16>(&q.device, &inputs, &call.options),
        _ => loans.launch::<f32>(&q.device, &inputs, &call.options),
    }
}

/// Opens each GPU once and for good, since opening loads kernels and closing waits for the GPU.
fn open(ordinal: u32) -> Result<Device> {
    static OPENED: Mutex<BTreeMap<u32, Device>> = Mutex::new(BTreeMap::new());
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = opened.get(&ordinal) {
        return Ok(device.clone());
    }
    let device = Device::open(DeviceId::Cuda(ordinal)).map_err(Error::wrap)?;
    opened.insert(ordinal, device.clone());
    Ok(device)
}

fn on_gpu(storage: &Storage) -> Option<&CudaStorage> {
    match storage {
        Storage::Cuda(storage) => Some(storage),
        _ => None,
    }
}

/// candle's memory, lent to one launch on `stream`.
struct Loans<'a> {
    device: Device,
    stream: &'a CudaStream,
    /// Dropping one tells cudarc that the stream's work so far uses the memory, so that other
    /// streams wait for it. They must therefore outlive the launch.
    uses: Vec<SyncOnDrop<'a>>,
}

impl<'a> Loans<'a> {
    fn read(
        &mut self,
        name: &str,
        (storage, layout): Operand<'a, CudaStorage>,
    ) -> Result<View<'a>> {
        let (address, stored) = match &storage.slice {
            CudaStorageSlice::F16(slice) => self.address_and_length(slice),
            CudaStorageSlice::BF16(slice) => self.address_and_length(slice),
            CudaStorageSlice::F32(slice) => self.address_and_length(slice),
            CudaStorageSlice::I32(slice) => self.address_and_length(slice),
            CudaStorageSlice::U32(slice) => self.address_and_length(slice),
            CudaStorageSlice::U8(slice) => self.address_and_length(slice),
            CudaStorageSlice::F8E4M3(slice) => self.address_and_length(slice),
            _ => return Err(unreadable(name, storage.dtype())),
        };
        if !lies_within(layout, stored) {
            return Err(outside(name, layout, stored));
        }
        let dtype = convert::stored_dtype(name, storage.dtype(), layout)?;
        let strides: Vec<isize> = layout.stride().iter().map(|&step| step as isize).collect();
        let first = pointer(address).wrapping_byte_add(layout.start_offset() * dtype.size());
        let layout = waveattn::Layout::strided(dtype, layout.dims(), &strides);
        // SAFETY: the elements lie in the slice, which is on this GPU and locked against writers for
        // 'a. cudarc orders later writes, and the release of the memory, after this stream's work.
        let view =
            layout.and_then(|layout| unsafe { View::from_raw(self.device.id(), first, layout) });
        view.map_err(function_error)
    }

    fn address_and_length<T>(&mut self, slice: &'a CudaSlice<T>) -> (u64, usize) {
        let (address, used) = slice.device_ptr(self.stream);
        self.uses.push(used);
        (address, slice.len())
    }

    fn launch<T: Element + CudaDType + DeviceRepr>(
        self,
        allocator: &CudaDevice,
        inputs: &Inputs<View<'_>>,
        options: &Options,
    ) -> Result<(CudaStorage, Shape)> {
        let plan = self.device.plan(inputs, options).map_err(function_error)?;
        let (shape, floats) = (plan.out_shape(), plan.workspace_bytes() / size_of::<f32>());
        let mut out = allocate::<T>(allocator, &shape)?;
        let mut workspace =
            ((floats > 0).then(|| allocate::<f32>(allocator, &[floats]))).transpose()?;
        // The shorter lifetime lets it borrow these two as well.
        let mut loans: Loans<'_> = self;
        let mut outputs = Outputs::new(loans.write(&mut out, &shape)?);
        if let Some(workspace) = &mut workspace {
            outputs = outputs.workspace(loans.write(workspace, &[floats])?);
        }
        // SAFETY: cudarc's streams belong to the GPU's primary context, and this one is borrowed
        // for longer than the result lives.
        let stream = unsafe { Stream::from_raw(&loans.device, loans.stream.cu_stream().cast()) };
        let kernel = plan
            .launch(&stream, inputs, outputs)
            .map_err(function_error)?;
        drop(loans);
        LAST_KERNEL.set(Some(kernel));
        Ok((
            CudaStorage::wrap_cuda_slice(out, allocator.clone()),
            shape.into(),
        ))
    }

    fn write<T: Element>(
        &mut self,
        slice: &'a mut CudaSlice<T>,
        shape: &[usize],
    ) -> Result<TensorMut<'a>> {
        let layout = waveattn::Layout::contiguous(T::DTYPE, shape).map_err(function_error)?;
        assert_eq!(slice.len(), shape.iter().product::<usize>());
        let (address, used) = slice.device_ptr_mut(self.stream);
        self.uses.push(used);
        // SAFETY: the layout covers exactly the slice, which is on this GPU and borrowed exclusively
        // for 'a. cudarc orders later uses, and the release of the memory, after this stream's work.
        unsafe { TensorMut::from_raw(self.device.id(), pointer(address), layout) }
            .map_err(function_error)
    }
}

/// Takes memory from candle's allocator, which works in stream order and does not wait.
fn allocate<T: Element + DeviceRepr>(
    allocator: &CudaDevice,
    shape: &[usize],
) -> Result<CudaSlice<T>> {
    // This refuses a size that overflows.
    waveattn::Layout::contiguous(T::DTYPE, shape).map_err(function_error)?;
    // SAFETY: only floats are allocated, for which any bits are valid.
    unsafe { allocator.alloc(shape.iter().product()) }
}

fn pointer(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// `Tensor::from_storage` takes any shape on trust, so a safe caller can make one that overruns.
fn lies_within(layout: &Layout, stored: usize) -> bool {
    let mut axes = layout.dims().iter().zip(layout.stride());
    let last = axes.try_fold(layout.start_offset(), |reach, (&extent, &step)| {
        reach.checked_add(extent.saturating_sub(1).checked_mul(step)?)
    });
    layout.dims().contains(&0) || last.is_some_and(|last| last < stored)
}
