//! Owned tensors on a device, and their trips to and from the host.

use half::{bf16, f16};
use ndarray::{ArrayD, Axis, IxDyn};

use crate::system::try_collect;
use crate::tensor::{BoolByte, Stored};
use crate::{
    Buffer, DType, Device, Element, Error, Float, Layout, Result, Stream, Tensor, TensorMut,
};

/// A tensor that owns its device memory.
///
/// ```
/// let stream = waveattn::Device::cpu().stream()?;
/// let host = waveattn::ndarray::arr2(&[[1.0_f32, 2.0], [3.0, 4.0]]);
/// let array = stream.upload(host.t())?;
/// assert_eq!(array.download::<f32>(&stream)?, host.t().into_dyn());
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct DeviceArray {
    buffer: Buffer,
    offset: usize,
    layout: Layout,
}

impl Device {
    /// Allocates a row-major tensor whose contents are unspecified.
    ///
    /// # Errors
    /// If the size overflows, the device has too little memory, or the runtime fails.
    pub fn array(&self, dtype: DType, shape: &[usize]) -> Result<DeviceArray> {
        let layout = Layout::contiguous(dtype, shape)?;
        let buffer = self.allocate(layout.span().len() * dtype.size())?;
        Ok(DeviceArray {
            buffer,
            offset: 0,
            layout,
        })
    }
}

impl Stream {
    /// Copies a tensor from the host to this stream's device, and waits for the copy. A broadcast
    /// axis stays broadcast, and a tensor without gaps keeps its strides.
    ///
    /// # Errors
    /// If the tensor is not on the CPU, memory runs out, or the stream's work failed.
    pub fn upload<'a>(&self, tensor: impl Into<Tensor<'a>>) -> Result<DeviceArray> {
        let tensor = tensor.into();
        match tensor.layout().dtype() {
            DType::F16 => upload_as::<f16>(self, &tensor),
            DType::Bf16 => upload_as::<bf16>(self, &tensor),
            DType::F32 => upload_as::<f32>(self, &tensor),
            DType::I32 => upload_as::<i32>(self, &tensor),
            DType::Bool => upload_as::<BoolByte>(self, &tensor),
            DType::U8 | DType::F8E4M3 | DType::Q8_0 | DType::Q4_0 => upload_as::<u8>(self, &tensor),
        }
    }
}

fn upload_as<T: Stored>(stream: &Stream, tensor: &Tensor<'_>) -> Result<DeviceArray> {
    let mut distinct = tensor.to_view::<T>("the tensor to upload")?;
    let (shape, given_strides) = (tensor.layout().shape(), tensor.layout().strides());
    let broadcast = |axis: usize| given_strides[axis] == 0 && shape[axis] > 1;
    for axis in (0..shape.len()).filter(|&axis| broadcast(axis)) {
        distinct.collapse_axis(Axis(axis), 0);
    }
    // The gaps in a view are not ours to read, so a view with gaps is gathered first.
    let gathered;
    let (elements, mut strides) = match distinct.as_slice_memory_order() {
        Some(elements) => (elements, given_strides.to_vec()),
        None => {
            gathered = try_collect(distinct.len(), distinct.iter().copied())?;
            (
                &gathered[..],
                Layout::contiguous(T::STORED_AS, distinct.shape())?
                    .strides()
                    .to_vec(),
            )
        }
    };
    (0..shape.len())
        .filter(|&axis| broadcast(axis))
        .for_each(|axis| strides[axis] = 0);
    let layout = Layout::strided(tensor.layout().dtype(), shape, &strides)?;
    let mut buffer = stream.device().allocate(size_of_val(elements))?;
    buffer.write(stream, 0, bytemuck::cast_slice(elements))?;
    Ok(DeviceArray {
        buffer,
        offset: layout.span().start.unsigned_abs(),
        layout,
    })
}

impl DeviceArray {
    /// The element type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Borrows the tensor for reading.
    pub fn view(&self) -> Tensor<'_> {
        self.buffer
            .view(self.offset, self.layout.clone())
            .expect("the buffer was sized for it")
    }

    /// Borrows the tensor for writing.
    ///
    /// # Errors
    /// If it has a broadcast axis.
    pub fn view_mut(&mut self) -> Result<TensorMut<'_>> {
        self.buffer.view_mut(self.offset, self.layout.clone())
    }

    /// Copies the tensor to the host after the stream's earlier work, in row-major order.
    ///
    /// # Errors
    /// If `T` is not its type, memory runs out, or the stream's work failed.
    pub fn download<T: Float>(&self, stream: &Stream) -> Result<ArrayD<T>> {
        if T::DTYPE != self.layout.dtype() {
            let rule = format!("{} was asked for", T::DTYPE);
            return Err(Error::dtype(
                "the tensor to download",
                self.layout.dtype(),
                rule,
            ));
        }
        let (shape, span) = (self.layout.shape(), self.layout.span());
        let mut stored = host_array::<T>(&[span.len()])?;
        // SAFETY: the array is `span.len()` contiguous floats, for which any bytes are valid.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(stored.as_mut_ptr().cast(), span.len() * size_of::<T>())
        };
        self.buffer.read(stream, 0, bytes)?;
        if Layout::contiguous(T::DTYPE, shape)?.is_equivalent(&self.layout) {
            return Ok(stored
                .into_shape_with_order(shape)
                .expect("the sizes are equal"));
        }
        let mut array = host_array::<T>(shape)?;
        for (index, element) in array.indexed_iter_mut() {
            let steps = self.layout.strides().iter().enumerate();
            let at: isize = steps
                .map(|(axis, stride)| index[axis] as isize * stride)
                .sum();
            *element = stored[[(at - span.start) as usize]];
        }
        Ok(array)
    }
}

impl<'a> From<&'a DeviceArray> for Tensor<'a> {
    fn from(array: &'a DeviceArray) -> Self {
        array.view()
    }
}

/// A zeroed array on the host. Unlike `ndarray`'s, it reports a failed allocation.
pub(crate) fn host_array<T: Element>(shape: &[usize]) -> Result<ArrayD<T>> {
    let count = Layout::contiguous(T::DTYPE, shape)?.span().len();
    let elements = try_collect(count, std::iter::repeat_n(T::default(), count))?;
    Ok(ArrayD::from_shape_vec(IxDyn(shape), elements).expect("the sizes are equal"))
}
