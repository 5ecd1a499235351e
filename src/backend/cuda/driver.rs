//! The CUDA driver, and a device's primary context.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use super::built::{BUILT_TARGETS, COMPILER, KERNEL_BUILD};
use crate::backend::gpu::{Driver, Request, output};
use crate::kernels::hopper::TARGET;
use crate::{DeviceId, DeviceInfo, Error, Result};

const LIBRARY: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

/// In the driver's notation, 12.8: the first with every function that this back end calls.
const OLDEST_DRIVER: i32 = 12080;

/// Calls a driver function with `$context` current, and turns its status into an error.
macro_rules! cuda {
    ($context:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $context.call(stringify!($function), || cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use cuda;

/// The driver's version, or why it cannot be used. cudarc panics on a library or function that is
/// absent, so nothing may call it before this has succeeded.
fn driver_version() -> &'static Result<i32, String> {
    static VERSION: OnceLock<Result<i32, String>> = OnceLock::new();
    VERSION.get_or_init(|| {
        // SAFETY: the driver's initialisers are sound to run on any thread.
        let _library = unsafe { libloading::Library::new(LIBRARY) }
            .map_err(|_| format!("{LIBRARY} cannot be loaded; install NVIDIA's driver"))?;
        let mut version = 0;
        // SAFETY: every driver has this function, and the pointer is to a local.
        let status = unsafe { sys::cuDriverGetVersion(&mut version) };
        let major: i32 = env!("WAVEATTN_NVCC_MAJOR").parse().expect("the build wrote it");
        let needed = OLDEST_DRIVER.max(major * 1000);
        if status == CUresult::CUDA_SUCCESS && version < needed {
            let (has, needed) = (release(version), release(needed));
            return Err(format!(
                "the driver supports CUDA {has}, but kernels from {COMPILER} need {needed}; update it"
            ));
        }
        // SAFETY: it takes no pointer.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_SUCCESS => Ok(version),
            status => Err(format!("cuInit failed: {}", describe(status))),
        }
    })
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn describe(status: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() {
            "unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into()
        }
    }
}

fn check(device: DeviceId, call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Runtime {
            device,
            call,
            status: status as i32,
            message: describe(status),
        }),
    }
}

pub fn device_count(asked: DeviceId) -> Result<u32> {
    driver_version()
        .clone()
        .map_err(|reason| Error::Unavailable {
            device: asked,
            reason,
        })?;
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    check(asked, "cuDeviceGetCount", unsafe {
        sys::cuDeviceGetCount(&mut count)
    })?;
    Ok(count as u32)
}

/// A Hopper GPU's primary context: the one that the CUDA runtime, and so most engines, use.
pub struct Hopper {
    id: DeviceId,
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads, and the driver locks what it must.
unsafe impl Send for Hopper {}
// SAFETY: as above.
unsafe impl Sync for Hopper {}

impl Hopper {
    pub fn open(ordinal: u32) -> Result<(Hopper, DeviceInfo)> {
        let id = DeviceId::Cuda(ordinal);
        let count = device_count(id)?;
        if ordinal >= count {
            let reason = format!("the CUDA driver sees {count} GPUs, numbered from 0");
            return Err(Error::Unavailable { device: id, reason });
        }
        let (mut device, mut raw) = (0, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        check(id, "cuDeviceGet", unsafe {
            sys::cuDeviceGet(&mut device, ordinal as i32)
        })?;
        let info = describe_device(id, device)?;
        if !BUILT_TARGETS.contains(&&*info.target) {
            let advice =
                format!("the `cuda` back end is for Hopper ({TARGET}) only, such as the H100");
            return Err(Error::NotBuiltFor {
                device: id,
                target: info.target,
                advice,
            });
        }
        // SAFETY: the pointer is to a local.
        check(id, "cuDevicePrimaryCtxRetain", unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut raw, device)
        })?;
        Ok((Hopper { id, device, raw }, info))
    }

    /// Runs `function` with this context current, and then gives the thread its own back.
    pub fn call(&self, name: &'static str, function: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        check(self.id, "cuCtxPushCurrent", unsafe {
            sys::cuCtxPushCurrent_v2(self.raw)
        })?;
        let status = function();
        // SAFETY: it pops what was just pushed, into a temporary.
        let popped = unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        check(self.id, name, status).and(check(self.id, "cuCtxPopCurrent", popped))
    }
}

impl Driver for Hopper {
    const OUT_OF_MEMORY: i32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32;

    #[rustfmt::skip]
    unsafe fn request(&self, request: Request<'_>) -> Result<()> {
        use Request::*;
        const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the caller vouches for the handles and the device's memory. Every other pointer
        // comes from a reference to what the call reads or writes.
        unsafe {
            match request {
                FreeBytes(free) => cuda!(self, cuMemGetInfo_v2(free, &mut 0)),
                Allocate(bytes, address) => cuda!(self, cuMemAlloc_v2(address, bytes)),
                Free(address) => cuda!(self, cuMemFree_v2(address)),
                Upload(stream, to, from) =>
                    cuda!(self, cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream.pointer())),
                Download(stream, from, to) =>
                    cuda!(self, cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream.pointer())),
                Fill(stream, to, bytes, value) => cuda!(self, cuMemsetD8Async(to, value, bytes, stream.pointer())),
                CreateStream(stream) => cuda!(self, cuStreamCreate(output(stream), NON_BLOCKING)),
                DestroyStream(stream) => cuda!(self, cuStreamDestroy_v2(stream.pointer())),
                SynchronizeStream(stream) => cuda!(self, cuStreamSynchronize(stream.pointer())),
                SynchronizeDevice => cuda!(self, cuCtxSynchronize()),
                CreateEvent(event) => cuda!(self, cuEventCreate(output(event), 0)),
                DestroyEvent(event) => cuda!(self, cuEventDestroy_v2(event.pointer())),
                RecordEvent(stream, event) => cuda!(self, cuEventRecord(event.pointer(), stream.pointer())),
                WaitForEvent(stream, event) => cuda!(self, cuStreamWaitEvent(stream.pointer(), event.pointer(), 0)),
                SynchronizeEvent(event) => cuda!(self, cuEventSynchronize(event.pointer())),
                // The function's name depends on the release, which cudarc's wrapper knows.
                Milliseconds(start, end, time) => self.call("cuEventElapsedTime", || {
                    let measured = result::event::elapsed(start.pointer(), end.pointer());
                    measured.map(|ms| *time = ms).map_or_else(|error| error.0, |()| CUresult::CUDA_SUCCESS)
                }),
                BeginCapture(stream) => {
                    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
                    cuda!(self, cuStreamBeginCapture_v2(stream.pointer(), mode))
                }
                EndCapture(stream, recorded) => cuda!(self, cuStreamEndCapture(stream.pointer(), output(recorded))),
                Instantiate(recorded, graph) => cuda!(self, cuGraphInstantiateWithFlags(output(graph), recorded.pointer(), 0)),
                DestroyRecording(recorded) => cuda!(self, cuGraphDestroy(recorded.pointer())),
                Replay(stream, graph) => cuda!(self, cuGraphLaunch(graph.pointer(), stream.pointer())),
                DestroyGraph(graph) => cuda!(self, cuGraphExecDestroy(graph.pointer())),
                LoadModule(image, module) => cuda!(self, cuModuleLoadData(output(module), image)),
                UnloadModule(module) => cuda!(self, cuModuleUnload(module.pointer())),
                FindFunction(module, symbol, shared_bytes, function) => {
                    let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    cuda!(self, cuModuleGetFunction(output(function), module.pointer(), symbol.as_ptr()))?;
                    cuda!(self, cuFuncSetAttribute(function.pointer(), limit, shared_bytes as i32))
                }
                Launch(stream, function, blocks, parameters) => {
                    // Zero is a valid id, and the rest is padding and a union of plain data.
                    let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
                    early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                    early.value.programmaticStreamSerializationAllowed = 1;
                    let config = sys::CUlaunchConfig {
                        gridDimX: blocks.count, gridDimY: 1, gridDimZ: 1,
                        blockDimX: blocks.threads, blockDimY: 1, blockDimZ: 1,
                        sharedMemBytes: blocks.shared_bytes,
                        hStream: stream.pointer(),
                        attrs: &mut early,
                        numAttrs: blocks.is_dependent.into(),
                    };
                    cuda!(self, cuLaunchKernelEx(&config, function.pointer(), parameters.as_mut_ptr(), ptr::null_mut()))
                }
            }
        }
    }
}

impl Drop for Hopper {
    fn drop(&mut self) {
        // SAFETY: it matches the retain in `open`. Nobody is left to hear of a failure.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

fn describe_device(id: DeviceId, device: sys::CUdevice) -> Result<DeviceInfo> {
    use CUdevice_attribute::*;
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        let status = unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) };
        check(id, "cuDeviceGetAttribute", status).map(|()| value as u32)
    };
    let (mut name, mut memory_bytes) = ([0_u8; 256], 0);
    // SAFETY: the pointers are to locals, and the length leaves the name's last byte zero.
    unsafe {
        let status = sys::cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device);
        check(id, "cuDeviceGetName", status)?;
        check(
            id,
            "cuDeviceTotalMem",
            sys::cuDeviceTotalMem_v2(&mut memory_bytes, device),
        )?;
    }
    Ok(DeviceInfo {
        id,
        name: CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        target: format!(
            "sm_{}{}",
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?
        ),
        compute_units: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_mhz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)
            .ok()
            .map(|khz| khz / 1000),
        memory_bytes: memory_bytes as u64,
        cache_bytes: Some(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into()),
        driver: format!("CUDA {}", release(driver_version().clone().unwrap_or(0))),
        compiler: COMPILER.into(),
        kernel_build: KERNEL_BUILD.into(),
    })
}
