//! The CPU as a device. Work runs when it is launched, so streams and events have little to do.

mod append;
mod bias;
mod block;
mod decode;
mod format;
mod info;
mod launch;
mod memory;
mod merge;
mod partial;
mod paths;
mod patterns;
mod prefetch;
mod prefill;
mod product;
mod row;
mod schedule;
mod scratch;
mod sequence;
mod simd;

use std::ptr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use super::{Backend, Handle, Prepared};
use crate::kernels::args::{AppendArgs, MergeArgs, UpdateArgs};
use crate::problem::Problem;
use crate::{DeviceId, DeviceInfo, Error, Result};

/// An event is the nanoseconds since this instant.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

struct Cpu {
    info: DeviceInfo,
}

pub(crate) fn open() -> Arc<dyn Backend> {
    static CPU: LazyLock<Arc<Cpu>> = LazyLock::new(|| {
        Arc::new(Cpu {
            info: info::describe(),
        })
    });
    CPU.clone()
}

#[inline(always)]
fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(info::free_memory())
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let device = DeviceId::Cpu;
        let buffer = memory::allocate(bytes).ok_or(Error::OutOfMemory { device, bytes })?;
        Ok(buffer.expose_provenance() as u64)
    }

    unsafe fn free(&self, address: u64, bytes: usize) {
        // SAFETY: the caller vouches that `allocate` gave this address for this size.
        unsafe { memory::free(pointer(address), bytes) }
    }

    unsafe fn upload(&self, _: Handle, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller owns `data.len()` bytes at `address`, which `data` cannot borrow.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), pointer(address), data.len()) };
        Ok(())
    }

    unsafe fn download(&self, _: Handle, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe { ptr::copy_nonoverlapping(pointer(address), data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn fill(&self, _: Handle, address: u64, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: the caller owns `bytes` bytes at `address`.
        unsafe { pointer(address).write_bytes(value, bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(Handle(0))
    }

    unsafe fn destroy_stream(&self, _: Handle) {}

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn record_event(&self, _: Handle) -> Result<Handle> {
        Ok(Handle(EPOCH.elapsed().as_nanos() as usize))
    }

    unsafe fn destroy_event(&self, _: Handle) {}

    unsafe fn wait_event(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        Ok(Duration::from_nanos(end.0.saturating_sub(start.0) as u64))
    }

    fn kernels(&self, problem: &Problem) -> Result<Vec<&'static str>> {
        if let Some(schedule) = problem.schedule {
            let feature = format!("schedule {schedule}, which is for Radeon kernels");
            return Err(Error::unsupported(DeviceId::Cpu, feature));
        }
        let paths = paths::available().iter();
        let eligible = paths.filter(|path| path.takes(problem));
        Ok(eligible.map(|path| path.name).collect())
    }

    fn prepare(&self, problem: &Problem, kernel: &'static str) -> Result<Box<dyn Prepared>> {
        let path = paths::available().iter().find(|path| path.name == kernel);
        let path = path.expect("`kernels` named it");
        let threads = self.info.compute_units as usize;
        Ok(Box::new(launch::Launcher::new(problem, path, threads)?))
    }

    unsafe fn merge(&self, _: Handle, args: &MergeArgs) -> Result<()> {
        crate::system::pool::threads()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { merge::merge(args) };
        Ok(())
    }

    unsafe fn append(&self, _: Handle, args: &AppendArgs) -> Result<()> {
        // SAFETY: the caller vouches for the memory and the offsets.
        unsafe { append::append(args) }
    }

    unsafe fn update(&self, _: Handle, args: &UpdateArgs, count: usize) -> Result<()> {
        for (&address, value) in args.addresses[..count].iter().zip(args.values) {
            // SAFETY: the caller vouches that each is an `i32` which may be written.
            unsafe { pointer(address).cast::<i32>().write(value) };
        }
        Ok(())
    }
}
