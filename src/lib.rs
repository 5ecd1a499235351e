//! Flash-attention forward for AMD Radeon GPUs, with Hopper and CPU back ends behind one API.
//!
//! There are two levels. [`attention`] and [`Device::attention`] take `ndarray` views and return
//! arrays. [`Device::plan`] and [`Plan::launch`] work on device memory and streams, the caller's
//! own included, and neither allocate nor synchronise when they launch.

/// The build script's macro of this name writes the C++ twin of what `args` defines.
macro_rules! also_in_cpp {
    ($($definitions:tt)*) => {};
}

pub mod accuracy;
mod args;
mod backend;
mod device;
mod device_info;
mod dtype;
mod error;
mod host;
mod layout;
mod operands;
mod options;
mod problem;
pub mod reference;
mod tensor;
mod tuning;

pub use device::{Buffer, Device, DeviceArray, Event, KvCache, KvCacheConfig, Plan, Stream, merge};
pub use device_info::{DeviceId, DeviceInfo};
pub use dtype::{DType, Element, Float};
pub use error::{Error, Result};
pub use host::{Attention, attention};
pub use layout::Layout;
pub use operands::{Inputs, Outputs};
pub use options::{Options, Schedule};
pub use tensor::{Tensor, TensorMut};
pub use tuning::Tuning;
pub use {half, ndarray};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/api.md")]
struct Manual;
