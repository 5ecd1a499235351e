//! The calls that every vendor's runtime has.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use crate::backend::Handle;
use crate::kernels::args::UTILITY_THREADS;
use crate::{DeviceInfo, Error, Result};

/// One call. Where it is queued, its first handle is the stream. Its result goes to the `&mut`.
pub enum Request<'a> {
    FreeBytes(&'a mut usize),
    Allocate(usize, &'a mut u64),
    Free(u64),
    Upload(Handle, u64, &'a [u8]),
    Download(Handle, u64, &'a mut [u8]),
    /// An address, a count of bytes and their value.
    Fill(Handle, u64, usize, u8),

    CreateStream(&'a mut Handle),
    DestroyStream(Handle),
    SynchronizeStream(Handle),
    SynchronizeDevice,

    CreateEvent(&'a mut Handle),
    DestroyEvent(Handle),
    RecordEvent(Handle, Handle),
    WaitForEvent(Handle, Handle),
    SynchronizeEvent(Handle),
    /// From one event to another.
    Milliseconds(Handle, Handle, &'a mut f32),

    /// Until its end, the runtime refuses this thread's allocations and waits.
    BeginCapture(Handle),
    EndCapture(Handle, &'a mut Handle),
    /// Makes a graph that can be launched of a recording.
    Instantiate(Handle, &'a mut Handle),
    DestroyRecording(Handle),
    Replay(Handle, Handle),
    DestroyGraph(Handle),

    LoadModule(*const c_void, &'a mut Handle),
    UnloadModule(Handle),
    /// A module, a symbol, and the most shared memory that a launch will ask for.
    FindFunction(Handle, &'a CStr, u32, &'a mut Handle),
    /// A function, its grid and its parameters, which the runtime copies before it returns.
    Launch(Handle, Handle, Blocks, &'a mut [*mut c_void]),
}

/// One device of a runtime.
pub trait Driver: Sized + Send + Sync + 'static {
    /// The status of an allocation that does not fit.
    const OUT_OF_MEMORY: i32;

    /// Makes the call with this device current, and then gives the thread its own back.
    ///
    /// # Safety
    /// The handles are live and this device's, and the memory covers all that the call names.
    unsafe fn request(&self, request: Request<'_>) -> Result<()>;
}

/// A launch's grid.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blocks {
    pub count: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Lets it start before the stream's previous kernel ends, which hides the launch's latency.
    /// The kernel must call `wait_for_prior_kernel`. Only Hopper has this.
    pub is_dependent: bool,
}

impl Blocks {
    /// As many as `count` as one launch can have: HIP counts a grid's threads in 32 bits.
    pub fn at_most(count: u32, threads: u32) -> Blocks {
        let count = count.min(u32::MAX / threads);
        Blocks {
            count,
            threads,
            ..Blocks::default()
        }
    }

    /// For a kernel of `common/utilities.hpp`.
    pub fn looping_over(items: u32) -> Blocks {
        Blocks::at_most(items, UTILITY_THREADS)
    }
}

pub fn parameter<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

/// Where a runtime writes a new handle.
pub fn output<T>(handle: &mut Handle) -> *mut *mut T {
    ptr::from_mut(handle).cast()
}

/// A driver, and what outlives a call of it.
pub struct Context<D> {
    pub driver: D,
    pub info: DeviceInfo,
    /// The first failure in a destructor, kept for the next wait to report.
    deferred: Mutex<Option<Error>>,
}

impl<D: Driver> Context<D> {
    pub fn new(driver: D, info: DeviceInfo) -> Self {
        Context {
            driver,
            info,
            deferred: Mutex::default(),
        }
    }

    /// Makes a destructor's call, and returns whether it succeeded.
    ///
    /// # Safety
    /// As for [`Driver::request`].
    pub unsafe fn deferring(&self, request: Request<'_>) -> bool {
        // SAFETY: the caller vouches for it.
        let Err(error) = (unsafe { self.driver.request(request) }) else {
            return true;
        };
        (self.deferred.lock().unwrap_or_else(PoisonError::into_inner)).get_or_insert(error);
        false
    }

    pub fn take_deferred(&self) -> Result<()> {
        let mut deferred = self.deferred.lock().unwrap_or_else(PoisonError::into_inner);
        deferred.take().map_or(Ok(()), Err)
    }
}
