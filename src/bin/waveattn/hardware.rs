//! Chooses and describes devices.

use std::str::FromStr;

use waveattn::{Device, DeviceId, DeviceInfo};

use crate::failure::Result;
use crate::output::bytes_in_words;

/// The value of `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Named(DeviceId),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(DeviceChoice::Auto),
            _ => (text.parse().map(DeviceChoice::Named))
                .map_err(|_| "must be auto, cpu, hip:N or cuda:N"),
        }
    }
}

impl DeviceChoice {
    /// Opens the named device, or else the first that opens, and says which it is.
    pub fn open(self) -> Result<Device> {
        let device = match self {
            DeviceChoice::Named(id) => Device::open(id)?,
            DeviceChoice::Auto => (Device::all().into_iter())
                .find_map(|opened| opened.inspect_err(|why| say!("{why}")).ok())
                .unwrap_or_else(Device::cpu),
        };
        say!("device: {}", title(device.info()));
        Ok(device)
    }
}

pub fn title(info: &DeviceInfo) -> String {
    format!("{} ({}, {})", info.id, info.name, info.target)
}

/// Whether the device only interprets its kernels, so that it is slow and its times mean nothing.
pub fn is_emulated(device: &Device) -> bool {
    device.info().name.starts_with("rdna-emu")
}

pub fn is_real_gpu(device: &Device) -> bool {
    device.id() != DeviceId::Cpu && !is_emulated(device)
}

/// Says what is short if `device` cannot hold `bytes` more. An allocation could succeed even so,
/// and the system would then end the process when it touched the memory.
pub fn memory_shortage(device: &Device, bytes: u64) -> Option<String> {
    let free = device.free_memory().ok().filter(|&free| free < bytes)?;
    let [needed, free] = [bytes, free].map(bytes_in_words);
    Some(format!(
        "needs {needed} of memory, but {} has {free} free",
        device.id()
    ))
}
