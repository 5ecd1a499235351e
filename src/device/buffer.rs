//! Owned device memory.

use std::ffi::c_void;

use crate::{DType, Device, Error, Layout, Result, Stream, Tensor, TensorMut};

/// Bytes in a device's memory. Dropping it waits for the device, so work in flight keeps it.
///
/// ```
/// use waveattn::{DType, Device, Layout};
///
/// // The keys in a fused projection of 10 tokens, each with 4 heads of Q, of K and of V.
/// let buffer = Device::cpu().allocate(10 * 12 * 64 * DType::F16.size())?;
/// let layout = Layout::strided(DType::F16, &[1, 10, 4, 64], &[0, 12 * 64, 64, 1])?;
/// let k = buffer.view(4 * 64, layout.clone())?;
/// assert!(buffer.view(9 * 64, layout).is_err());
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct Buffer {
    device: Device,
    address: u64,
    bytes: usize,
}

impl Device {
    /// Allocates `bytes` whose contents are unspecified.
    ///
    /// # Errors
    /// If the device has too little memory, or the runtime fails.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        if bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory {
                device: self.id(),
                bytes,
            });
        }
        // An empty buffer has an address too, since kernels take 0 to mean an absent tensor.
        let address = self.backend().allocate(bytes.max(1))?;
        Ok(Buffer {
            device: self.clone(),
            address,
            bytes,
        })
    }
}

impl Buffer {
    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The device address of the first byte.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// Copies `data` in at byte `offset`, after the stream's earlier work, and waits for the copy.
    ///
    /// # Errors
    /// If the range leaves the buffer, the stream is another device's, or its work failed.
    pub fn write(&mut self, stream: &Stream, offset: usize, data: &[u8]) -> Result<()> {
        let address = self.address_of(offset, data.len())?;
        let stream = stream.handle_on(self.device.id())?;
        // SAFETY: the range lies in this buffer, and the stream is live and of its device.
        unsafe { self.device.backend().upload(stream, address, data) }
    }

    /// Copies `data` out from byte `offset`, after the stream's earlier work, and waits for the copy.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn read(&self, stream: &Stream, offset: usize, data: &mut [u8]) -> Result<()> {
        let address = self.address_of(offset, data.len())?;
        let stream = stream.handle_on(self.device.id())?;
        // SAFETY: the range lies in this buffer, and the stream is live and of its device.
        unsafe { self.device.backend().download(stream, address, data) }
    }

    /// Queues setting every byte to `value`.
    ///
    /// # Errors
    /// If the stream is another device's, or the runtime fails.
    pub fn fill(&mut self, stream: &Stream, value: u8) -> Result<()> {
        let stream = stream.handle_on(self.device.id())?;
        // SAFETY: the range is this buffer, and the stream is live and of its device.
        unsafe {
            self.device
                .backend()
                .fill(stream, self.address, self.bytes, value)
        }
    }

    /// Borrows a tensor whose first element lies `offset` elements into the buffer.
    ///
    /// # Errors
    /// If any element would lie outside the buffer.
    pub fn view(&self, offset: usize, layout: Layout) -> Result<Tensor<'_>> {
        let first = self.first_element(offset, &layout)?;
        // SAFETY: all elements lie in this buffer, which the result borrows and whose drop waits.
        unsafe { Tensor::from_raw(self.device.id(), first, layout) }
    }

    /// Borrows a tensor for writing, as [`view`](Self::view) does for reading.
    ///
    /// # Errors
    /// If any element would lie outside the buffer, or two would overlap.
    pub fn view_mut(&mut self, offset: usize, layout: Layout) -> Result<TensorMut<'_>> {
        let first = self.first_element(offset, &layout)?;
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { TensorMut::from_raw(self.device.id(), first, layout) }
    }

    fn address_of(&self, offset: usize, bytes: usize) -> Result<u64> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let range = format!("{bytes} bytes at offset {offset}");
            return Err(Error::value(
                "the copy",
                range,
                format!("the buffer has {}", self.bytes),
            ));
        }
        Ok(self.address + offset as u64)
    }

    fn first_element(&self, offset: usize, layout: &Layout) -> Result<*mut c_void> {
        let (span, size) = (layout.span(), layout.dtype().size());
        let elements = self.bytes / size;
        let inside = |reach| {
            offset
                .checked_add_signed(reach)
                .is_some_and(|at| at <= elements)
        };
        if !inside(span.start) || !inside(span.end) {
            let view = format!("{layout} at element {offset}");
            let rule = format!("that leaves the buffer of {elements} elements");
            return Err(Error::value("the view", view, rule));
        }
        Ok(self.as_raw().wrapping_byte_add(offset * size))
    }
}

/// The whole buffer as `f32` values, which is the form of a workspace.
impl<'a> From<&'a mut Buffer> for TensorMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        let layout = Layout::unchecked(DType::F32, &[buffer.bytes / DType::F32.size()], &[1]);
        buffer
            .view_mut(0, layout)
            .expect("a buffer holds its own length")
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `Device::allocate` made the memory with this size, and no borrow outlives `self`.
        unsafe { self.device.backend().free(self.address, self.bytes.max(1)) }
    }
}
