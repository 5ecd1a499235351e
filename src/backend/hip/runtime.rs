//! Starts the HIP runtime, and turns its statuses into errors that say what to do.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::LazyLock;

use hip_runtime_sys::{hipError_t, hipStreamCaptureMode, hipStreamNonBlocking};
use libloading::Library;

use super::api::Api;
use super::cards::Rocm;
use super::diagnosis::{Runtime, why_no_device};
use super::library;
use super::machine::Machine;
use crate::backend::gpu::{Driver, Request, output};
use crate::{DeviceId, Error, Result};

/// The error is why there is no device to use.
static API: LazyLock<Result<Api, String>> = LazyLock::new(start);

fn start() -> Result<Api, String> {
    let no_device = |runtime| Err(why_no_device(&Machine::survey(), &runtime));
    let Some((library, path)) = library::open()? else {
        return no_device(Runtime::Absent);
    };
    // Once started, a runtime has threads of its own, so it is never unloaded.
    let library: &'static Library = Box::leak(Box::new(library));
    // SAFETY: the symbol is only looked for.
    if unsafe { library.get::<*const ()>("hipInit") }.is_err() {
        return Err(format!("{path:?} is not a HIP runtime"));
    }
    // An older runtime is never called: it would start on a card that it does not know.
    // SAFETY: the library is a HIP runtime.
    let Ok(api) = (unsafe { Api::bind(library) }) else {
        return no_device(Runtime::Obsolete(path));
    };
    let (mut count, mut version) = (0, 0);
    // SAFETY: the call needs no device, and the pointer is to a local.
    let status = unsafe { (api.hipGetDeviceCount)(&mut count) };
    // Without a GPU, releases differ in what they return.
    let empty = [
        hipError_t::hipSuccess,
        hipError_t::hipErrorNoDevice,
        hipError_t::hipErrorInvalidDevice,
    ];
    if count > 0 || !empty.map(code).contains(&status) {
        return Ok(api);
    }
    // SAFETY: as above.
    unsafe { (api.hipRuntimeGetVersion)(&mut version) };
    no_device(Runtime::Started(path, Rocm::of(version)))
}

const fn code(error: hipError_t) -> c_int {
    error as c_int
}

/// Calls a HIP function with the context's device current, and checks its status.
macro_rules! hip {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.call(stringify!($name), |api| (api.$name)($($argument),*))
    };
}
pub(super) use hip;

/// One device of the runtime.
pub struct Radeon {
    api: &'static Api,
    ordinal: u32,
}

impl Radeon {
    pub fn new(ordinal: u32) -> Result<Radeon> {
        let unavailable = |reason| Error::Unavailable {
            device: DeviceId::Hip(ordinal),
            reason,
        };
        let api = API.as_ref().map_err(|reason| unavailable(reason.clone()))?;
        let context = Radeon { api, ordinal };
        match context.device_count()? {
            count if ordinal < count => Ok(context),
            count => Err(unavailable(format!(
                "the last HIP device is hip:{}",
                count.saturating_sub(1)
            ))),
        }
    }

    pub fn id(&self) -> DeviceId {
        DeviceId::Hip(self.ordinal)
    }

    pub fn ordinal(&self) -> c_int {
        self.ordinal as c_int
    }

    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: neither call needs a device, and the pointer is to a local.
        unsafe {
            self.check("hipInit", (self.api.hipInit)(0))?;
            self.check(
                "hipGetDeviceCount",
                (self.api.hipGetDeviceCount)(&mut count),
            )?;
        }
        Ok(count.max(0) as u32)
    }

    /// HIP's current device is the thread's, and so the caller's too: it is put back afterwards.
    pub fn call(&self, name: &'static str, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        let mut previous = 0;
        // SAFETY: the pointer is to a local.
        self.check("hipGetDevice", unsafe {
            (self.api.hipGetDevice)(&mut previous)
        })?;
        if previous == self.ordinal() {
            return self.check(name, call(self.api));
        }
        // SAFETY: the runtime validates the number.
        let select =
            |device| self.check("hipSetDevice", unsafe { (self.api.hipSetDevice)(device) });
        select(self.ordinal())?;
        self.check(name, call(self.api)).and(select(previous))
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == code(hipError_t::hipSuccess) {
            return Ok(());
        }
        // SAFETY: the runtime describes any status with a C string, or null, which is copied at once.
        let description = unsafe {
            let text = (self.api.hipGetErrorString)(status);
            let text =
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
            // Clears the thread's last error, which the caller's own HIP code would take for its own.
            (self.api.hipGetLastError)();
            text.unwrap_or_else(|| "unknown error".into())
        };
        let message = format!("{description}; {}", advice(status));
        Err(Error::Runtime {
            device: self.id(),
            call,
            status,
            message,
        })
    }
}

impl Driver for Radeon {
    const OUT_OF_MEMORY: i32 = code(hipError_t::hipErrorOutOfMemory);

    #[rustfmt::skip]
    unsafe fn request(&self, request: Request<'_>) -> Result<()> {
        use Request::*;
        const THREAD_LOCAL: hipStreamCaptureMode = hipStreamCaptureMode::hipStreamCaptureModeThreadLocal;
        let at = |address: u64| ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the caller vouches for the handles and the device's memory. Every other pointer
        // comes from a reference to what the call reads or writes.
        unsafe {
            match request {
                FreeBytes(free) => hip!(self, hipMemGetInfo(free, &mut 0)),
                Allocate(bytes, address) => hip!(self, hipMalloc(ptr::from_mut(address).cast(), bytes)),
                Free(address) => hip!(self, hipFree(at(address))),
                Upload(stream, to, from) =>
                    hip!(self, hipMemcpyHtoDAsync(at(to), from.as_ptr().cast(), from.len(), stream.pointer())),
                Download(stream, from, to) =>
                    hip!(self, hipMemcpyDtoHAsync(to.as_mut_ptr().cast(), at(from), to.len(), stream.pointer())),
                Fill(stream, to, bytes, value) => hip!(self, hipMemsetD8Async(at(to), value, bytes, stream.pointer())),
                CreateStream(stream) => hip!(self, hipStreamCreateWithFlags(output(stream), hipStreamNonBlocking)),
                DestroyStream(stream) => hip!(self, hipStreamDestroy(stream.pointer())),
                SynchronizeStream(stream) => hip!(self, hipStreamSynchronize(stream.pointer())),
                SynchronizeDevice => hip!(self, hipDeviceSynchronize()),
                CreateEvent(event) => hip!(self, hipEventCreate(output(event))),
                DestroyEvent(event) => hip!(self, hipEventDestroy(event.pointer())),
                RecordEvent(stream, event) => hip!(self, hipEventRecord(event.pointer(), stream.pointer())),
                WaitForEvent(stream, event) => hip!(self, hipStreamWaitEvent(stream.pointer(), event.pointer(), 0)),
                SynchronizeEvent(event) => hip!(self, hipEventSynchronize(event.pointer())),
                Milliseconds(start, end, time) => hip!(self, hipEventElapsedTime(time, start.pointer(), end.pointer())),
                BeginCapture(stream) => hip!(self, hipStreamBeginCapture(stream.pointer(), THREAD_LOCAL)),
                EndCapture(stream, recorded) => hip!(self, hipStreamEndCapture(stream.pointer(), output(recorded))),
                Instantiate(recorded, graph) =>
                    hip!(self, hipGraphInstantiate(output(graph), recorded.pointer(), ptr::null_mut(), ptr::null_mut(), 0)),
                DestroyRecording(recorded) => hip!(self, hipGraphDestroy(recorded.pointer())),
                Replay(stream, graph) => hip!(self, hipGraphLaunch(graph.pointer(), stream.pointer())),
                DestroyGraph(graph) => hip!(self, hipGraphExecDestroy(graph.pointer())),
                LoadModule(image, module) => hip!(self, hipModuleLoadData(output(module), image)),
                UnloadModule(module) => hip!(self, hipModuleUnload(module.pointer())),
                FindFunction(module, symbol, _, function) =>
                    hip!(self, hipModuleGetFunction(output(function), module.pointer(), symbol.as_ptr())),
                Launch(stream, function, blocks, parameters) => hip!(self, hipModuleLaunchKernel(
                    function.pointer(), blocks.count, 1, 1, blocks.threads, 1, 1, blocks.shared_bytes,
                    stream.pointer(), parameters.as_mut_ptr(), ptr::null_mut()
                )),
            }
        }
    }
}

fn advice(status: c_int) -> &'static str {
    use hipError_t::*;
    let is = |errors: &[hipError_t]| errors.iter().any(|&error| code(error) == status);
    if is(&[hipErrorOutOfMemory]) {
        "free some memory, or use a smaller batch"
    } else if is(&[
        hipErrorNoBinaryForGpu,
        hipErrorInvalidImage,
        hipErrorInvalidKernelFile,
    ]) {
        "check that ROCm is 6 or newer and that HSA_OVERRIDE_GFX_VERSION is not set"
    } else if is(&[
        hipErrorNoDevice,
        hipErrorInsufficientDriver,
        hipErrorNotInitialized,
    ]) {
        "check that the amdgpu driver matches the installed ROCm, and that /dev/kfd can be opened"
    } else if is(&[hipErrorIllegalAddress, hipErrorLaunchFailure]) {
        "a kernel of this process has faulted, so every later HIP call will fail: restart the \
         process, and if the kernel was ours, report what `waveattn check` prints"
    } else {
        "run `waveattn check` on this device in a new process, and report what it prints"
    }
}
