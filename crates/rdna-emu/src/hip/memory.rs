//! Allocation and copies.

use std::ffi::c_int;
use std::sync::Arc;
use std::{ptr, slice};

use super::status::{INVALID_VALUE, Outcome, failure};
use super::{Handle, Out, Runtime, call, give};
use crate::memory::{AddressSpace, Allocation, DEVICE_BYTES};

fn locate(space: &AddressSpace, address: u64, bytes: usize) -> Outcome<&Allocation> {
    let found = space
        .find(address, bytes as u64)
        .map(|(_, allocation)| allocation);
    found.ok_or_else(|| {
        failure(
            INVALID_VALUE,
            format!(
                "{bytes} bytes at {address:#x}, {}, are out of bounds",
                space.describe(address)
            ),
        )
    })
}

fn require_host(pointer: *const u8, bytes: usize) -> Outcome {
    if pointer.is_null() && bytes > 0 {
        Err(failure(INVALID_VALUE, "the host pointer is null"))
    } else {
        Ok(())
    }
}

impl Runtime {
    /// Checks a device range now, and queues what `prepare` makes to work on it.
    fn submit_on_range<F>(
        &self,
        stream: Handle,
        address: u64,
        bytes: usize,
        prepare: impl FnOnce() -> F,
    ) -> Outcome
    where
        F: Fn(&Allocation) + Send + Sync + 'static,
    {
        let stream = self.stream(stream)?;
        if bytes == 0 {
            return Ok(());
        }
        locate(&self.gpus[stream.gpu].heap.snapshot(), address, bytes)?;
        let action = prepare();
        self.submit(
            &stream,
            Arc::new(move |space| locate(&space, address, bytes).map(&action)),
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) -> c_int {
    call("hipMemGetInfo", |runtime| {
        give(free, || Ok(runtime.current_gpu()?.heap.free_bytes()))?;
        give(total, || Ok(DEVICE_BYTES))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(address: Out<u64>, bytes: usize) -> c_int {
    call("hipMalloc", |runtime| {
        runtime.forbid_any_capture("allocating")?;
        let heap = &runtime.current_gpu()?.heap;
        give(address, || {
            Ok(if bytes == 0 {
                0
            } else {
                heap.allocate(bytes)?.base()
            })
        })
    })
}

/// HIP waits for the device before it frees. Here queued work keeps its memory alive instead,
/// which is as safe and hides no missing synchronise.
#[unsafe(no_mangle)]
extern "C" fn hipFree(address: u64) -> c_int {
    call("hipFree", |runtime| {
        runtime.forbid_any_capture("freeing")?;
        let freed = address == 0 || runtime.gpus.iter().any(|gpu| gpu.heap.free(address));
        freed
            .then_some(())
            .ok_or_else(|| failure(INVALID_VALUE, format!("{address:#x} is not an allocation")))
    })
}

/// The host bytes are read before this returns, as HIP does for pageable memory.
///
/// # Safety
/// `from` must be valid for reading `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyHtoDAsync(
    to: u64,
    from: *const u8,
    bytes: usize,
    stream: Handle,
) -> c_int {
    call("hipMemcpyHtoDAsync", |runtime| {
        require_host(from, bytes)?;
        runtime.submit_on_range(stream, to, bytes, || {
            // SAFETY: the caller vouches for the range, and it is not empty, so `from` is not null.
            let staged = unsafe { slice::from_raw_parts(from, bytes) }.to_vec();
            move |allocation: &Allocation| allocation.write(to, &staged)
        })
    })
}

/// The host bytes are written only when the stream runs.
///
/// # Safety
/// `to` must be valid for writing `bytes` bytes until the stream has been synchronised.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyDtoHAsync(
    to: *mut u8,
    from: u64,
    bytes: usize,
    stream: Handle,
) -> c_int {
    call("hipMemcpyDtoHAsync", |runtime| {
        require_host(to, bytes)?;
        let to = to.expose_provenance();
        runtime.submit_on_range(stream, from, bytes, || {
            move |allocation: &Allocation| {
                // SAFETY: the caller keeps the range valid, and leaves it alone, until this has run.
                allocation.read(from, unsafe {
                    slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(to), bytes)
                });
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) -> c_int {
    call("hipMemsetD8Async", |runtime| {
        runtime.submit_on_range(stream, to, bytes, || {
            move |allocation: &Allocation| allocation.fill(to, bytes, value)
        })
    })
}
