//! Launches that are recorded once and replayed many times.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::Handle;
use crate::{Device, Result, Stream};

/// A GPU's launches, from [`Stream::capture`]. Dropping it waits for the device.
///
/// ```no_run
/// let device = waveattn::Device::open("hip:0".parse()?)?;
/// let (stream, mut buffer) = (device.stream()?, device.allocate(4)?);
/// let graph = stream.capture(|| buffer.fill(&stream, 7))?;
/// // SAFETY: the buffer is alive, and nothing else uses it.
/// unsafe { graph.replay(&stream) }?;
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    device: Device,
    handle: Handle,
}

impl Stream {
    /// Records the launches, appends, merges and fills that `work` queues on this stream, and runs none
    /// of them. Make plans and buffers first: `work` must not allocate, free, copy or wait.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported) on the CPU, where a launch has no cost that a
    /// graph would save, and `work` is then not called. Also if `work` or the runtime fails.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let device = self.device();
        let (stream, mut work, mut panicked) = (self.handle_on(device.id())?, Some(work), None);
        // The capture must end, even if `work` panics.
        let mut guarded = || {
            self.is_capturing.store(true, Relaxed);
            let work = AssertUnwindSafe(work.take().expect("it is called once"));
            let outcome = panic::catch_unwind(work).map_err(|payload| panicked = Some(payload));
            self.is_capturing.store(false, Relaxed);
            outcome.unwrap_or(Ok(()))
        };
        // SAFETY: the handle lives as long as `self`.
        let graph = unsafe { device.backend().capture(stream, &mut guarded) }.map(|handle| Graph {
            device: device.clone(),
            handle,
        });
        panicked.map_or(graph, |payload| panic::resume_unwind(payload))
    }
}

impl Graph {
    /// Queues the recorded work, on what its tensors hold by then. It does not synchronise.
    ///
    /// # Safety
    /// A graph holds no borrows. Every plan, tensor, workspace and cache that the work used must still be
    /// alive, and free to be used in that way until the replay has run.
    ///
    /// # Errors
    /// If the stream is another device's, or the runtime fails.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        let stream = stream.handle_on(self.device.id())?;
        // SAFETY: both handles are live, and the caller vouches for the rest.
        unsafe { self.device.backend().replay(stream, self.handle) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `Stream::capture` made the handle, and this is its last use.
        unsafe { self.device.backend().destroy_graph(self.handle) }
    }
}
