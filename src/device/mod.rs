//! The device level of the API: owned devices, memory, streams and plans.

mod append;
mod array;
mod buffer;
mod graph;
mod kv_cache;
mod merge;
mod plan;
mod stream;
mod tuning;
mod update;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub use append::Append;
pub use array::DeviceArray;
pub(crate) use array::host_array;
pub use buffer::Buffer;
pub use graph::Graph;
pub use kv_cache::{KvCache, KvCacheConfig};
pub use merge::merge;
pub use plan::Plan;
pub use stream::{Event, Stream};

use crate::backend::{self, Backend};
use crate::problem::Problem;
use crate::tuning::Choices;
use crate::{DeviceId, DeviceInfo, Error, Inputs, Layout, Options, Result};

/// An open device. Clones share it, and may be used from any thread.
///
/// ```
/// for device in waveattn::Device::all() {
///     match device {
///         Ok(device) => println!("{}: {}", device.id(), device.info().name),
///         Err(why) => println!("{why}"),
///     }
/// }
/// assert_eq!(waveattn::Device::open("cpu".parse()?)?.id(), waveattn::DeviceId::Cpu);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    choices: Choices,
}

impl Device {
    /// The CPU, which is always there.
    pub fn cpu() -> Device {
        Device {
            backend: backend::cpu::open(),
            choices: Choices::default(),
        }
    }

    /// Opens a device and loads its kernels.
    ///
    /// # Errors
    /// If the back end, its runtime or the device is absent, or no kernels were built for it.
    pub fn open(id: DeviceId) -> Result<Device> {
        Ok(Device {
            backend: backend::open(id)?,
            choices: Choices::default(),
        })
    }

    /// Opens every device, GPUs first. A kind of GPU that is absent gives an error that says why.
    pub fn all() -> Vec<Result<Device>> {
        backend::gpus()
            .chain([DeviceId::Cpu])
            .map(Device::open)
            .collect()
    }

    /// The first GPU that supports the call, or else the CPU, with a sentence that says why.
    ///
    /// # Errors
    /// If the call is invalid, or not even the CPU supports it.
    pub fn auto<T: AsRef<Layout>>(
        inputs: &Inputs<T>,
        options: &Options,
    ) -> Result<(Device, String)> {
        Problem::new(inputs, options)?;
        let supporting = |device: Device| device.plan(inputs, options).map(|_| device);
        let mut refusals = Vec::new();
        for id in backend::gpus() {
            match Device::open(id).and_then(supporting) {
                Ok(device) => return Ok((device, "the first GPU that supports the call".into())),
                Err(error) => refusals.push(error.to_string()),
            }
        }
        let reason = format!("no GPU can run the call ({})", refusals.join("; "));
        Ok((supporting(Device::cpu())?, reason))
    }

    /// The name that opens this device.
    pub fn id(&self) -> DeviceId {
        self.info().id
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// How many bytes could be allocated now.
    ///
    /// # Errors
    /// If the runtime fails.
    pub fn free_memory(&self) -> Result<u64> {
        self.backend.free_memory()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.id(), self.info().name)
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = match text.split_once(':') {
            None if text == "cpu" => Some(DeviceId::Cpu),
            Some(("hip", number)) => number.parse().ok().map(DeviceId::Hip),
            Some(("cuda", number)) => number.parse().ok().map(DeviceId::Cuda),
            _ => None,
        };
        id.ok_or_else(|| {
            Error::value(
                "device",
                format!("{text:?}"),
                "must be cpu, hip:N or cuda:N",
            )
        })
    }
}
