//! The raw HIP calls that we use, looked up at run time so that one binary starts on any machine.
//!
//! A status is read as an integer: newer runtimes return values that `hip_runtime_sys::hipError_t`
//! lacks, and as that enum they could be taken for success.

use std::ffi::{c_char, c_int, c_uint, c_void};

use hip_runtime_sys::{
    hipEvent_t, hipFunction_t, hipGraph_t, hipGraphExec_t, hipGraphNode_t, hipModule_t,
    hipStream_t, hipStreamCaptureMode,
};
use libloading::Library;

/// The fields that we read of `hipDeviceProp_tR0600`, the layout of ROCm 6 and 7.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C)]
pub struct DeviceProperties {
    pub name: [u8; 256],
    _identity: [u8; 32],
    pub total_global_mem: usize,
    _limits: [u8; 52],
    pub clock_khz: c_int,
    _alignments: [u8; 36],
    pub multi_processor_count: c_int,
    _features: [u8; 768],
    pub gcn_arch_name: [u8; 256],
    _hip_only: [u8; 56],
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// Fails if the library lacks a function.
            ///
            /// # Safety
            /// `library` is a HIP runtime.
            pub unsafe fn bind(library: &'static Library) -> Result<Api, libloading::Error> {
                Ok(Api {
                    // SAFETY: the tests check each signature against HIP's headers.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                })
            }
        }

        #[cfg(test)]
        const SIGNATURES: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($result))),*];
    };
}

functions! {
    hipInit(c_uint) -> c_int;
    hipRuntimeGetVersion(*mut c_int) -> c_int;
    hipDriverGetVersion(*mut c_int) -> c_int;
    hipGetErrorString(c_int) -> *const c_char;
    hipGetLastError() -> c_int;

    hipGetDeviceCount(*mut c_int) -> c_int;
    hipGetDevice(*mut c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int) -> c_int;
    hipDeviceSynchronize() -> c_int;

    hipMemGetInfo(*mut usize, *mut usize) -> c_int;
    hipMalloc(*mut *mut c_void, usize) -> c_int;
    hipFree(*mut c_void) -> c_int;
    hipMemcpyHtoDAsync(*mut c_void, *const c_void, usize, hipStream_t) -> c_int;
    hipMemcpyDtoHAsync(*mut c_void, *mut c_void, usize, hipStream_t) -> c_int;
    hipMemsetD8Async(*mut c_void, u8, usize, hipStream_t) -> c_int;

    hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> c_int;
    hipStreamDestroy(hipStream_t) -> c_int;
    hipStreamSynchronize(hipStream_t) -> c_int;
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> c_int;

    hipEventCreate(*mut hipEvent_t) -> c_int;
    hipEventDestroy(hipEvent_t) -> c_int;
    hipEventRecord(hipEvent_t, hipStream_t) -> c_int;
    hipEventSynchronize(hipEvent_t) -> c_int;
    hipEventElapsedTime(*mut f32, hipEvent_t, hipEvent_t) -> c_int;

    hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> c_int;
    hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> c_int;
    hipGraphInstantiate(*mut hipGraphExec_t, hipGraph_t, *mut hipGraphNode_t, *mut c_char, usize) -> c_int;
    hipGraphDestroy(hipGraph_t) -> c_int;
    hipGraphLaunch(hipGraphExec_t, hipStream_t) -> c_int;
    hipGraphExecDestroy(hipGraphExec_t) -> c_int;

    hipModuleLoadData(*mut hipModule_t, *const c_void) -> c_int;
    hipModuleUnload(hipModule_t) -> c_int;
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> c_int;
    hipModuleLaunchKernel(hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint,
        hipStream_t, *mut *mut c_void, *mut *mut c_void) -> c_int;
}

#[cfg(test)]
mod tests;
