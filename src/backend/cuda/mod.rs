//! NVIDIA Hopper GPUs, through the CUDA driver.

mod divisor;
mod driver;
mod geometry;
mod kernels;
mod launch;
mod merge;
mod module;
mod select;
mod tensor_map;
#[cfg(test)]
mod tests;
mod variants;

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{result, sys};

use self::driver::{Context, cuda};
use self::kernels::Kernels;
use self::module::parameter;
use super::utility_grids::{appended_tokens, merged_rows};
use super::{Backend, Handle, Prepared};
use crate::args::{AppendArgs, MergeArgs};
use crate::problem::Problem;
use crate::{DeviceId, DeviceInfo, Error, Result};

struct Hopper {
    context: Arc<Context>,
    kernels: Kernels,
}

pub fn open(ordinal: u32) -> Result<Arc<dyn Backend>> {
    let context = Arc::new(Context::new(ordinal)?);
    let kernels = Kernels::load(&context)?;
    Ok(Arc::new(Hopper { context, kernels }))
}

/// 0 if the driver is absent or fails. Opening device 0 then says why.
pub fn device_count() -> u32 {
    driver::device_count(DeviceId::Cuda(0)).unwrap_or(0)
}

impl Backend for Hopper {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { cuda!(self.context, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        const EXHAUSTED: i32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32;
        let (mut address, device) = (0, self.info().id);
        // SAFETY: the pointer is to a local.
        match unsafe { cuda!(self.context, cuMemAlloc_v2(&mut address, bytes)) } {
            Err(Error::Runtime {
                status: EXHAUSTED, ..
            }) => Err(Error::OutOfMemory { device, bytes }),
            result => result.map(|()| address),
        }
    }

    unsafe fn free(&self, address: u64, _: usize) {
        self.context.drain();
        // SAFETY: the caller owns the allocation, and no work that could use it is left.
        self.context
            .defer(unsafe { cuda!(self.context, cuMemFree_v2(address)) });
    }

    unsafe fn upload(&self, stream: Handle, address: u64, data: &[u8]) -> Result<()> {
        let (from, bytes) = (data.as_ptr().cast(), data.len());
        // SAFETY: the caller vouches for the range, and `data` is borrowed until the copy is done.
        unsafe {
            if bytes > 0 {
                cuda!(
                    self.context,
                    cuMemcpyHtoDAsync_v2(address, from, bytes, stream.pointer())
                )?;
            }
            self.synchronize(stream)
        }
    }

    unsafe fn download(&self, stream: Handle, address: u64, data: &mut [u8]) -> Result<()> {
        let (to, bytes) = (data.as_mut_ptr().cast(), data.len());
        // SAFETY: as in `upload`.
        unsafe {
            if bytes > 0 {
                cuda!(
                    self.context,
                    cuMemcpyDtoHAsync_v2(to, address, bytes, stream.pointer())
                )?;
            }
            self.synchronize(stream)
        }
    }

    unsafe fn fill(&self, stream: Handle, address: u64, bytes: usize, value: u8) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range and the stream.
        unsafe {
            cuda!(
                self.context,
                cuMemsetD8Async(address, value, bytes, stream.pointer())
            )
        }
    }

    fn create_stream(&self) -> Result<Handle> {
        let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer is to a local.
        unsafe { cuda!(self.context, cuStreamCreate(&mut stream, flags as u32)) }?;
        Ok(Handle(stream.expose_provenance()))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: the caller owns the stream. The wait keeps a failure of its work from being lost.
        unsafe {
            self.context.defer(self.synchronize(stream));
            self.context
                .defer(cuda!(self.context, cuStreamDestroy_v2(stream.pointer())));
        }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { cuda!(self.context, cuStreamSynchronize(stream.pointer())) }?;
        self.context.take_deferred()
    }

    unsafe fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut raw = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the event is new.
        unsafe {
            cuda!(self.context, cuEventCreate(&mut raw, 0))?;
            let event = Handle(raw.expose_provenance());
            cuda!(self.context, cuEventRecord(raw, stream.pointer()))
                .inspect_err(|_| self.destroy_event(event))?;
            Ok(event)
        }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: the caller owns the event, and the driver keeps a pending one until it is reached.
        self.context
            .defer(unsafe { cuda!(self.context, cuEventDestroy_v2(event.pointer())) });
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both handles.
        unsafe {
            cuda!(
                self.context,
                cuStreamWaitEvent(stream.pointer(), event.pointer(), 0)
            )
        }
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller vouches for both events.
        unsafe {
            cuda!(self.context, cuEventSynchronize(start.pointer()))?;
            cuda!(self.context, cuEventSynchronize(end.pointer()))?;
            // The function's name depends on the release, which cudarc's wrapper knows.
            self.context.call("cuEventElapsedTime", || {
                let measured = result::event::elapsed(start.pointer(), end.pointer());
                measured
                    .map(|time| milliseconds = time)
                    .map_or_else(|error| error.0, |()| sys::CUresult::CUDA_SUCCESS)
            })?;
        }
        self.context.take_deferred()?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn kernels(&self, problem: &Problem) -> Result<Vec<&'static str>> {
        Ok(self
            .kernels
            .choices(problem)?
            .iter()
            .map(|choice| choice.built.name)
            .collect())
    }

    fn prepare(&self, problem: &Problem, kernel: &'static str) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(self.kernels.prepare(problem, kernel)?))
    }

    unsafe fn merge(&self, stream: Handle, args: &MergeArgs) -> Result<()> {
        let rows = merged_rows(self.info().id, args)?;
        // SAFETY: the kernel takes this struct, whose memory the caller vouches for.
        unsafe {
            self.kernels
                .merge_partials
                .launch(stream, rows, &mut [parameter(args)])
        }
    }

    unsafe fn append(&self, stream: Handle, args: &AppendArgs) -> Result<()> {
        let tokens = appended_tokens(self.info().id, args)?;
        let Kernels {
            append_tokens,
            advance_lengths,
            ..
        } = &self.kernels;
        let length_blocks = (args.sequences.batch as u32).div_ceil(advance_lengths.threads);
        // SAFETY: both kernels take this struct, whose memory the caller vouches for.
        unsafe {
            append_tokens.launch(stream, tokens, &mut [parameter(args)])?;
            advance_lengths.launch(stream, length_blocks, &mut [parameter(args)])
        }
    }
}
