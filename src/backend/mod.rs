//! What every kind of device provides. Back ends know nothing of each other.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(feature = "hip", feature = "cuda"))]
#[cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "only Hopper uses some fields")
)]
mod gpu;
#[cfg(feature = "hip")]
mod hip;

use std::sync::Arc;
use std::time::Duration;

use crate::kernels::args::{AppendArgs, AttentionArgs, MergeArgs, UpdateArgs};
use crate::kernels::probes::Probe;
use crate::problem::Problem;
use crate::{DeviceId, DeviceInfo, Error, Result};

/// A runtime's stream, event, module or function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub usize);

impl Handle {
    pub fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// One device's memory, queues and kernels. The owning wrappers are in [`crate::device`].
///
/// # Safety
/// The unsafe methods need live handles and addresses that this device made, and memory that
/// covers all that the arguments name.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn free_memory(&self) -> Result<u64>;

    /// `bytes` is not zero. The memory is aligned to 16 bytes or more.
    fn allocate(&self, bytes: usize) -> Result<u64>;
    /// Waits for all work on the device first.
    unsafe fn free(&self, address: u64, bytes: usize);
    /// Returns once the stream has finished the copy.
    unsafe fn upload(&self, stream: Handle, address: u64, data: &[u8]) -> Result<()>;
    /// Returns once the stream has finished the copy.
    unsafe fn download(&self, stream: Handle, address: u64, data: &mut [u8]) -> Result<()>;
    unsafe fn fill(&self, stream: Handle, address: u64, bytes: usize, value: u8) -> Result<()>;

    fn create_stream(&self) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle);
    unsafe fn synchronize(&self, stream: Handle) -> Result<()>;
    /// Makes an event and records it.
    unsafe fn record_event(&self, stream: Handle) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle);
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Waits for both events.
    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;

    /// The kernels that can run `problem`, the default first, or why there is none.
    fn kernels(&self, problem: &Problem) -> Result<Vec<&'static str>>;
    /// Does all that a launch must not: `kernel` is one that [`Self::kernels`] named.
    fn prepare(&self, problem: &Problem, kernel: &'static str) -> Result<Box<dyn Prepared>>;

    /// The result is not empty.
    unsafe fn merge(&self, stream: Handle, args: &MergeArgs) -> Result<()>;
    /// There is at least one sequence. The tables may hold anything, except that on the CPU the offsets
    /// have been checked.
    unsafe fn append(&self, stream: Handle, args: &AppendArgs) -> Result<()>;
    /// The first `count` addresses, of which there is at least one, all differ.
    unsafe fn update(&self, stream: Handle, args: &UpdateArgs, count: usize) -> Result<()>;

    /// Records, and does not run, what `work` queues. Returns a graph that is ready to launch.
    unsafe fn capture(&self, _: Handle, _work: &mut dyn FnMut() -> Result<()>) -> Result<Handle> {
        Err(Error::unsupported(self.info().id, "graphs"))
    }
    unsafe fn replay(&self, _: Handle, _graph: Handle) -> Result<()> {
        Err(Error::unsupported(self.info().id, "graphs"))
    }
    /// Waits for all work on the device first.
    unsafe fn destroy_graph(&self, _graph: Handle) {}

    /// `memory` holds [`Probe::bytes`] zeros.
    unsafe fn probe(&self, _: Handle, _: &Probe, _memory: u64, _rounds: u32) -> Result<()> {
        Err(crate::probes::absent(self.info().id))
    }
}

/// A kernel and its geometry, ready to launch.
pub(crate) trait Prepared: Send + Sync {
    fn workspace_bytes(&self) -> usize;

    /// If not, a launch whose workspace has the address 0 still runs, more slowly.
    fn needs_workspace(&self) -> bool {
        true
    }

    /// Neither allocates nor synchronises. Returns the name of the kernel that runs, which is the
    /// prepared one unless an address is unaligned and needs its general twin.
    ///
    /// # Safety
    /// `args` is the prepared problem's, bound to valid memory, and the problem is not empty.
    unsafe fn launch(&self, stream: Handle, args: AttentionArgs) -> Result<&'static str>;
}

pub(crate) fn open(device: DeviceId) -> Result<Arc<dyn Backend>> {
    match device {
        DeviceId::Cpu => Ok(cpu::open()),
        #[cfg(feature = "hip")]
        DeviceId::Hip(ordinal) => hip::open(ordinal),
        #[cfg(not(feature = "hip"))]
        DeviceId::Hip(_) => Err(not_compiled(device, "hip")),
        #[cfg(feature = "cuda")]
        DeviceId::Cuda(ordinal) => cuda::open(ordinal),
        #[cfg(not(feature = "cuda"))]
        DeviceId::Cuda(_) => Err(not_compiled(device, "cuda")),
    }
}

/// The GPUs that are present. A kind with none gives its device 0, which says why when opened.
pub(crate) fn gpus() -> impl Iterator<Item = DeviceId> {
    #[cfg(feature = "hip")]
    let hip_count = hip::device_count();
    #[cfg(not(feature = "hip"))]
    let hip_count = 0;
    #[cfg(feature = "cuda")]
    let cuda_count = cuda::device_count();
    #[cfg(not(feature = "cuda"))]
    let cuda_count = 0;
    (0..hip_count.max(1))
        .map(DeviceId::Hip)
        .chain((0..cuda_count.max(1)).map(DeviceId::Cuda))
}

#[cfg(not(all(feature = "hip", feature = "cuda")))]
fn not_compiled(device: DeviceId, feature: &str) -> Error {
    let reason =
        format!("this build lacks the `{feature}` feature; build with --features {feature}");
    Error::Unavailable { device, reason }
}
