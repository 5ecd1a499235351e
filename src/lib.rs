//! Flash-attention forward for AMD Radeon GPUs, with Hopper and CPU back ends behind one API.
//!
//! There are two levels. [`attention`] and [`Device::attention`] take `ndarray` views and return
//! arrays. [`Device::plan`] and [`Plan::launch`] work on device memory and streams, the caller's
//! own included. A launch on a GPU neither allocates nor synchronises.
//!
//! ```
//! use waveattn::{Device, Inputs, Options, half::f16, ndarray::Array4};
//!
//! // The axes are batch, length, heads and head size.
//! let q = Array4::from_elem([1, 100, 8, 64], f16::ONE);
//! let kv = Array4::from_elem([1, 100, 2, 64], f16::ONE);
//! let device = Device::open("cpu".parse()?)?; // or "hip:0", or "cuda:0"
//! let result = device.attention::<f16>(&Inputs::new(&q, &kv, &kv), &Options::new().causal(true))?;
//! assert_eq!(result.out.shape(), [1, 100, 8, 64]);
//! # Ok::<(), waveattn::Error>(())
//! ```
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `hip` | Radeon GPUs. Their kernels have run on an emulator, and not yet on a card |
//! | `cuda` | NVIDIA Hopper GPUs |
//! | `cli` (default) | The `waveattn` program, which a library's user can leave out |

/// The build script's macro of this name writes the C++ twin of what `kernels` defines.
macro_rules! also_in_cpp {
    ($($definitions:tt)*) => {};
}

pub mod accuracy;
mod backend;
mod device;
mod device_info;
mod element;
mod error;
mod host;
mod kernels;
mod layout;
mod operands;
mod options;
#[doc(hidden)]
pub mod probes;
mod problem;
pub mod quantised;
pub mod reference;
mod system;
mod tensor;
mod tuning;

pub use device::{
    Append, Buffer, Device, DeviceArray, Event, Graph, KvCache, KvCacheConfig, Plan, Stream, merge,
};
pub use device_info::{DeviceId, DeviceInfo};
pub use element::{Element, Float};
pub use error::{Error, Result};
pub use host::attention;
pub use kernels::dtype::DType;
pub use layout::Layout;
pub use operands::{Attention, Inputs, Outputs};
pub use options::{Options, Schedule};
pub use tensor::{Tensor, TensorMut};
pub use tuning::Tuning;
pub use {half, ndarray};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/api.md")]
#[doc = include_str!("../docs/migrating.md")]
struct Manual;
