//! Borrowed tensors: a layout, an address and the device that the address belongs to.

use std::ffi::c_void;
use std::marker::PhantomData;

use ndarray::{
    ArrayBase, ArrayView, ArrayViewD, ArrayViewMut, Axis, Data, DataMut, Dimension, IxDyn,
    ShapeBuilder,
};

use crate::layout::Axes;
use crate::{DType, DeviceId, Element, Error, Layout, Result};

/// A read-only tensor in the memory of some device.
///
/// An `ndarray` view or array reference converts into one that lives on the CPU. For others see
/// [`DeviceArray::view`](crate::DeviceArray::view), [`Buffer::view`](crate::Buffer::view) and
/// [`Tensor::from_raw`].
///
/// ```
/// use waveattn::{Tensor, ndarray::Array4};
///
/// let heads_first = Array4::<f32>::zeros([1, 8, 100, 64]);
/// let tensor = Tensor::from(heads_first.view().permuted_axes([0, 2, 1, 3]));
/// assert_eq!(tensor.layout().shape(), [1, 100, 8, 64]);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    device: DeviceId,
    address: u64,
    layout: Layout,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// Borrows memory that the caller manages. `first` points to the element at index zero.
    ///
    /// # Safety
    /// Every element that `layout` names must be initialised memory of `device`, which stays
    /// allocated and is not written during `'a` nor until the work launched on it has finished.
    ///
    /// # Errors
    /// If `first` is null, or not aligned to the element type, and the tensor is not empty.
    pub unsafe fn from_raw(device: DeviceId, first: *const c_void, layout: Layout) -> Result<Self> {
        let address = first.expose_provenance() as u64;
        let size = layout.dtype().size();
        if !layout.is_empty() && (address == 0 || !address.is_multiple_of(size as u64)) {
            let rule = format!("{} needs a non-null multiple of {size}", layout.dtype());
            return Err(Error::value(
                "the tensor's address",
                format!("{address:#x}"),
                rule,
            ));
        }
        Ok(Tensor {
            device,
            address,
            layout,
            memory: PhantomData,
        })
    }

    /// The element type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Says what a tensor of bytes holds.
    ///
    /// ```
    /// use waveattn::{DType, Tensor, ndarray::Array4};
    ///
    /// // 100 keys of 2 heads of size 64, which is two blocks of 34 bytes.
    /// let bytes = Array4::<u8>::zeros([1, 100, 2, 68]);
    /// let k = Tensor::from(&bytes).with_dtype(DType::Q8_0)?;
    /// # Ok::<(), waveattn::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Layout::with_dtype`].
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        let layout = self.layout.with_dtype(dtype)?;
        Ok(Tensor { layout, ..self })
    }

    /// The device whose memory holds the tensor.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn expect_on(&self, name: &str, device: DeviceId) -> Result<()> {
        self.device.expect(name, device)
    }

    /// The tensor as an `ndarray` view. Booleans are viewed as [`BoolByte`], and quantised types as `u8`.
    pub(crate) fn to_view<T: Stored>(&self, name: &'static str) -> Result<ArrayViewD<'a, T>> {
        self.expect_on(name, DeviceId::Cpu)?;
        let layout = &self.layout;
        let is_bytes = layout.dtype().is_quantised() && T::STORED_AS == DType::U8;
        if layout.dtype() != T::STORED_AS && !is_bytes {
            return Err(Error::dtype(
                name,
                layout.dtype(),
                format!("must be {}", T::STORED_AS),
            ));
        }
        let shape = IxDyn(layout.shape());
        if layout.is_empty() {
            return Ok(ArrayView::from_shape(shape, &[]).expect("a layout's size fits isize"));
        }
        // ndarray builds views from the lowest address and positive strides.
        let size = size_of::<T>() as i64;
        let strides: Axes<i64> = (0..layout.shape().len())
            .map(|axis| layout.byte_stride(axis) / size)
            .collect();
        let steps: Axes<usize> = strides.iter().map(|s| s.unsigned_abs() as usize).collect();
        let first = std::ptr::with_exposed_provenance::<T>(self.address as usize);
        let lowest = first.wrapping_offset(layout.span().start);
        // SAFETY: every constructor vouches that the layout's elements are aligned, initialised and
        // unchanged for 'a, and any bits are a valid `Stored` value.
        let mut view = unsafe { ArrayView::from_shape_ptr(shape.strides(IxDyn(&steps)), lowest) };
        for (axis, _) in strides
            .iter()
            .enumerate()
            .filter(|(_, stride)| **stride < 0)
        {
            view.invert_axis(Axis(axis));
        }
        Ok(view)
    }

    fn from_host<T: Element>(first: *const T, shape: &[usize], strides: &[isize]) -> Self {
        Tensor {
            device: DeviceId::Cpu,
            address: first.expose_provenance() as u64,
            layout: Layout::unchecked(T::DTYPE, shape, strides),
            memory: PhantomData,
        }
    }
}

/// The type as which elements are read from memory that any bytes may have been written to.
pub(crate) trait Stored: bytemuck::Pod {
    const STORED_AS: DType;
}

impl<T: Element + bytemuck::Pod> Stored for T {
    const STORED_AS: DType = T::DTYPE;
}

/// A boolean's byte: zero is false.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct BoolByte(pub u8);

impl Stored for BoolByte {
    const STORED_AS: DType = DType::Bool;
}

impl AsRef<Layout> for Tensor<'_> {
    fn as_ref(&self) -> &Layout {
        &self.layout
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for Tensor<'a> {
    fn from(view: ArrayView<'a, T, D>) -> Self {
        Tensor::from_host(view.as_ptr(), view.shape(), view.strides())
    }
}

impl<'a, S: Data<Elem: Element>, D: Dimension> From<&'a ArrayBase<S, D>> for Tensor<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Element> From<&'a [T]> for Tensor<'a> {
    fn from(slice: &'a [T]) -> Self {
        ArrayView::from(slice).into()
    }
}

/// A writable tensor in the memory of some device.
///
/// ```
/// use waveattn::{DType, DeviceId, Layout, TensorMut};
///
/// let mut memory = vec![0.0_f32; 8 * 64];
/// let layout = Layout::contiguous(DType::F32, &[1, 1, 8, 64])?;
/// // SAFETY: the layout covers the vector, which is not used while `out` lives.
/// let out = unsafe { TensorMut::from_raw(DeviceId::Cpu, memory.as_mut_ptr().cast(), layout) }?;
/// assert_eq!(out.view().device(), DeviceId::Cpu);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct TensorMut<'a> {
    tensor: Tensor<'a>,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> TensorMut<'a> {
    /// Borrows memory that the caller manages. `first` points to the element at index zero.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw`], and nothing else may read or write the elements meanwhile.
    ///
    /// # Errors
    /// As for [`Tensor::from_raw`], and if the strides could make two indices name one element.
    pub unsafe fn from_raw(device: DeviceId, first: *mut c_void, layout: Layout) -> Result<Self> {
        if !layout.is_free_of_overlap() {
            return Err(Error::value(
                "the layout",
                layout,
                "written elements must not overlap",
            ));
        }
        // SAFETY: the caller promises more than a shared borrow needs.
        let tensor = unsafe { Tensor::from_raw(device, first, layout) }?;
        Ok(TensorMut {
            tensor,
            memory: PhantomData,
        })
    }

    /// As [`Tensor::with_dtype`].
    ///
    /// # Errors
    /// As for [`Layout::with_dtype`].
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        let tensor = self.tensor.with_dtype(dtype)?;
        Ok(TensorMut { tensor, ..self })
    }

    /// Borrows the tensor for reading.
    pub fn view(&self) -> &Tensor<'_> {
        &self.tensor
    }

    /// For code that goes on treating it as borrowed uniquely.
    pub(crate) fn into_shared(self) -> Tensor<'a> {
        self.tensor
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for TensorMut<'a> {
    fn from(mut view: ArrayViewMut<'a, T, D>) -> Self {
        let first = view.as_mut_ptr();
        TensorMut {
            tensor: Tensor::from_host(first, view.shape(), view.strides()),
            memory: PhantomData,
        }
    }
}

impl<'a, S: DataMut<Elem: Element>, D: Dimension> From<&'a mut ArrayBase<S, D>> for TensorMut<'a> {
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}
