//! Queues of work, and points in them.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::backend::Handle;
use crate::{Device, DeviceId, Result};

/// A queue of work that one device runs in order. On the CPU, work has run when its call returns.
///
/// ```
/// let device = waveattn::Device::cpu();
/// let (writer, reader) = (device.stream()?, device.stream()?);
/// let mut buffer = device.allocate(4)?;
/// buffer.fill(&writer, 7)?;
/// reader.wait(&writer.record()?)?;
/// let mut bytes = [0; 4];
/// buffer.read(&reader, 0, &mut bytes)?;
/// assert_eq!(bytes, [7; 4]);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: Handle,
    owned: bool,
    /// Inside [`capture`](Self::capture).
    pub(super) is_capturing: AtomicBool,
}

impl Device {
    /// Makes a stream that does not synchronise with the runtime's default one.
    ///
    /// # Errors
    /// If the runtime fails.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream {
            device: self.clone(),
            handle: self.backend().create_stream()?,
            owned: true,
            is_capturing: false.into(),
        })
    }
}

impl Stream {
    /// Borrows the caller's `hipStream_t` or `CUstream`. Null is the default stream.
    ///
    /// # Safety
    /// `raw` must be a stream of `device` (of its primary context, on CUDA) that outlives the result.
    pub unsafe fn from_raw(device: &Device, raw: *mut c_void) -> Stream {
        Stream {
            device: device.clone(),
            handle: Handle(raw.expose_provenance()),
            owned: false,
            is_capturing: false.into(),
        }
    }

    /// The runtime's handle.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.pointer()
    }

    /// The device that runs the work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for all the work so far.
    ///
    /// # Errors
    /// If any of it failed.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.backend().synchronize(self.handle) }
    }

    /// Marks the end of the work so far.
    ///
    /// # Errors
    /// If the runtime fails.
    pub fn record(&self) -> Result<Event> {
        // SAFETY: the handle lives as long as `self`.
        let handle = unsafe { self.device.backend().record_event(self.handle) }?;
        Ok(Event {
            device: self.device.clone(),
            handle,
        })
    }

    /// Holds later work until `event`, from any stream of this device, has been reached.
    ///
    /// # Errors
    /// If the event is another device's, or the runtime fails.
    pub fn wait(&self, event: &Event) -> Result<()> {
        event.device.id().expect("event", self.device.id())?;
        // SAFETY: both handles are live and of this device.
        unsafe { self.device.backend().wait_event(self.handle, event.handle) }
    }

    /// The handle, if this is a stream of `device`.
    pub(crate) fn handle_on(&self, device: DeviceId) -> Result<Handle> {
        self.device
            .id()
            .expect("stream", device)
            .map(|()| self.handle)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `Device::stream` made the handle, and this is its last use.
            unsafe { self.device.backend().destroy_stream(self.handle) }
        }
    }
}

/// A point in a stream's work, from [`Stream::record`].
///
/// ```
/// let device = waveattn::Device::cpu();
/// let (stream, mut buffer) = (device.stream()?, device.allocate(1 << 20)?);
/// let start = stream.record()?;
/// buffer.fill(&stream, 0)?;
/// println!("the fill took {:?}", stream.record()?.elapsed_since(&start)?);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: Handle,
}

impl Event {
    /// Waits for both events, and returns the time between them by the device's clock.
    ///
    /// # Errors
    /// If they are of different devices, or the work before them failed.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        start.device.id().expect("start", self.device.id())?;
        // SAFETY: both handles are live and of this device.
        unsafe { self.device.backend().elapsed(start.handle, self.handle) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `Stream::record` made the handle, and this is its last use.
        unsafe { self.device.backend().destroy_event(self.handle) }
    }
}
