//! NVIDIA Hopper GPUs, through the CUDA driver.

mod codes;
mod driver;
mod forms;
mod geometry;
mod planner;
mod tensor_map;
#[cfg(test)]
mod tests;

mod built {
    include!(concat!(env!("OUT_DIR"), "/cuda_kernels.rs"));
}

use std::sync::Arc;

use self::driver::Hopper;
use super::{Backend, gpu};
use crate::{DeviceId, Result};

pub fn open(ordinal: u32) -> Result<Arc<dyn Backend>> {
    let (hopper, info) = Hopper::open(ordinal)?;
    gpu::open(hopper, info, built::CODE_OBJECTS)
}

/// 0 if the driver is absent or fails. Opening device 0 then says why.
pub fn device_count() -> u32 {
    driver::device_count(DeviceId::Cuda(0)).unwrap_or(0)
}
