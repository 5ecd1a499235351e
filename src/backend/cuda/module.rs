//! Loaded cubins, and launches of their kernels.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, cuda};
use crate::Result;
use crate::backend::Handle;

/// The cubin that the build script made under this name.
macro_rules! cubin {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/cuda/", $name, ".cubin"))
    };
}
pub(super) use cubin;

pub struct Module {
    context: Arc<Context>,
    raw: Handle,
}

impl Module {
    pub fn load(context: &Arc<Context>, cubin: &[u8]) -> Result<Arc<Module>> {
        // The driver reads the ELF headers in place, and embedded bytes have no alignment.
        let mut words = vec![0_u64; cubin.len().div_ceil(size_of::<u64>())];
        bytemuck::cast_slice_mut(&mut words)[..cubin.len()].copy_from_slice(cubin);
        let mut raw = ptr::null_mut();
        // SAFETY: the image is a whole cubin, which the driver copies.
        unsafe { cuda!(context, cuModuleLoadData(&mut raw, words.as_ptr().cast())) }?;
        Ok(Arc::new(Module {
            context: context.clone(),
            raw: Handle(raw.expose_provenance()),
        }))
    }

    /// A kernel, with the threads and dynamic shared memory of each of its blocks.
    pub fn function(
        self: &Arc<Self>,
        symbol: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Function> {
        let symbol = CString::new(symbol).expect("symbols hold no NUL");
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe {
            cuda!(
                self.context,
                cuModuleGetFunction(&mut raw, self.raw.pointer(), symbol.as_ptr())
            )?;
            cuda!(
                self.context,
                cuFuncSetAttribute(raw, limit, shared_bytes as i32)
            )?;
        }
        Ok(Function {
            module: self.clone(),
            raw: Handle(raw.expose_provenance()),
            threads,
            shared_bytes,
            is_dependent: false,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.context.drain();
        // SAFETY: every `Function` of it is gone, and none of its kernels is still running.
        self.context
            .defer(unsafe { cuda!(self.context, cuModuleUnload(self.raw.pointer())) });
    }
}

#[derive(Clone)]
pub struct Function {
    module: Arc<Module>,
    raw: Handle,
    pub threads: u32,
    shared_bytes: u32,
    is_dependent: bool,
}

/// A kernel's parameter, which the launch copies.
pub fn parameter<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

impl Function {
    pub fn context(&self) -> &Context {
        &self.module.context
    }

    /// Lets it start before the stream's previous kernel ends, which hides the launch's latency.
    /// The kernel must call `wait_for_prior_kernel`.
    pub fn dependent(self) -> Function {
        Function {
            is_dependent: true,
            ..self
        }
    }

    /// `shared_bytes` is at most what the function was made with.
    pub fn with_shared_bytes(&self, shared_bytes: u32) -> Function {
        Function {
            shared_bytes,
            ..self.clone()
        }
    }

    /// # Safety
    /// `parameters` are the kernel's, and the memory that they name suits it and outlives its run.
    pub unsafe fn launch(
        &self,
        stream: Handle,
        blocks: u32,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        // SAFETY: zero is a valid id, and the rest is padding and a union of plain data.
        let mut early_start: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early_start.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.pointer(),
            attrs: &mut early_start,
            numAttrs: self.is_dependent.into(),
        };
        // SAFETY: the caller vouches for the stream and the parameters.
        unsafe {
            cuda!(
                self.context(),
                cuLaunchKernelEx(
                    &config,
                    self.raw.pointer(),
                    parameters.as_mut_ptr(),
                    ptr::null_mut()
                )
            )
        }
    }
}
