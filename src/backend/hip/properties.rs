//! Describes a Radeon, and checks that this build can drive it.

use std::ffi::{CStr, c_int};

use super::api::DeviceProperties;
use super::module::{BUILT_TARGETS, COMPILER, KERNEL_BUILD};
use super::runtime::{Context, hip};
use super::variants::TARGETS;
use crate::{DeviceInfo, Error, Result};

/// HIP reports RDNA's workgroup processors, each a pair of compute units.
const UNITS_PER_PROCESSOR: u32 = 2;

pub fn describe(context: &Context) -> Result<DeviceInfo> {
    let mut properties: DeviceProperties = bytemuck::Zeroable::zeroed();
    let (mut runtime, mut driver) = (0, 0);
    // SAFETY: each pointer is to a local of the type that the call fills.
    unsafe {
        hip!(
            context,
            hipGetDevicePropertiesR0600(&mut properties, context.ordinal())
        )?;
        hip!(context, hipRuntimeGetVersion(&mut runtime))?;
        hip!(context, hipDriverGetVersion(&mut driver))?;
    }
    // The name may go on with features, as in `gfx90a:xnack-`.
    let target = text(&properties.gcn_arch_name)
        .split(':')
        .next()
        .unwrap_or_default()
        .to_owned();
    if !BUILT_TARGETS.contains(&target.as_str()) {
        let advice = if TARGETS.contains(&target.as_str()) {
            format!(
                "rebuild with WAVEATTN_TARGETS={target} (it has {})",
                BUILT_TARGETS.join(", ")
            )
        } else {
            format!(
                "use the CPU, or a Radeon with WMMA ({})",
                TARGETS.join(", ")
            )
        };
        return Err(Error::NotBuiltFor {
            device: context.id(),
            target,
            advice,
        });
    }
    Ok(DeviceInfo {
        id: context.id(),
        name: text(&properties.name),
        compute_units: properties.multi_processor_count.max(1) as u32 * UNITS_PER_PROCESSOR,
        clock_mhz: (properties.clock_khz > 0).then_some(properties.clock_khz as u32 / 1000),
        memory_bytes: properties.total_global_mem as u64,
        cache_bytes: Some(last_level_cache_mib(&target) << 20),
        driver: format!(
            "HIP runtime {}, driver {}",
            version(runtime),
            version(driver)
        ),
        compiler: COMPILER.into(),
        kernel_build: KERNEL_BUILD.into(),
        target,
    })
}

/// HIP does not report the Infinity Cache. These are AMD's figures for each chip's largest card;
/// the small integrated GPUs have only their L2.
fn last_level_cache_mib(target: &str) -> u64 {
    match target {
        "gfx1100" => 96,
        "gfx1101" | "gfx1201" => 64,
        "gfx1102" | "gfx1151" | "gfx1200" => 32,
        _ => 2,
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).into()
}

fn version(number: c_int) -> String {
    format!(
        "{}.{}.{}",
        number / 10_000_000,
        number / 100_000 % 100,
        number % 100_000
    )
}
