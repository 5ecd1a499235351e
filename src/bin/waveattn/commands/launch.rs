//! `waveattn launch`: launches each workload once at its full size, and neither checks nor times it.
//! It is for tools that watch launches, such as a profiler or `scripts/predict`.

use serde_json::json;
use waveattn::probes::{PROBES, Rig};
use waveattn::{DType, Device, DeviceId, Schedule};

use crate::bench::workload::{self, Workload, WorkloadChoice};
use crate::harness::staged::Staged;
use crate::system::failure::{Failure, Result};
use crate::system::limits;
use crate::worker::Forced;

#[derive(clap::Args)]
pub struct Args {
    /// cpu, hip:N or cuda:N
    #[arg(long, default_value = "hip:0")]
    device: DeviceId,
    #[command(flatten)]
    workloads: WorkloadChoice,
    /// f16, bf16 or f32
    #[arg(long, default_value = "bf16", value_parser = workload::dtype)]
    dtype: DType,
    /// Force the kernel of this name
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Force a Radeon prefill kernel: minimal, ping-pong or ring
    #[arg(long, value_name = "NAME")]
    schedule: Option<Schedule>,
    /// Divide the keys into N parts
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = clap::value_parser!(u32).range(1..))]
    splits: Option<u32>,
    /// In place of the workloads, launch each probe of `report` for one length and for twice that
    #[arg(long)]
    probes: bool,
}

/// Prints a line of JSON after each workload.
pub fn main(args: &Args) -> Result<()> {
    if args.probes {
        return launch_probes(&Device::open(args.device)?);
    }
    let workloads = args.workloads.load(args.device)?;
    let device = Device::open(args.device)?;
    limits::start()?;
    for workload in &workloads {
        let Workload { name, shape, .. } = workload;
        let line = match launch(&device, workload, args) {
            Ok(kernel) => json!({
                "name": name,
                "kernel": kernel,
                "flops": shape.flops(),
                "bytes": shape.bytes(args.dtype),
            }),
            Err(Failure::Unsupported(why)) => json!({ "name": name, "refusal": why }),
            Err(failure) => return Err(failure),
        };
        say!("{line}");
    }
    Ok(())
}

fn launch_probes(device: &Device) -> Result<()> {
    for probe in &PROBES {
        let (rig, rounds) = (Rig::new(device, probe)?, probe.settled_rounds());
        rig.time(rounds)?;
        rig.time(2 * rounds)?;
        say!(
            "{}",
            json!({ "probe": probe.name, "steps": probe.steps(rounds) })
        );
    }
    Ok(())
}

fn launch(device: &Device, workload: &Workload, args: &Args) -> Result<&'static str> {
    if let Some(shortage) = workload.shape.shortage(device, args.dtype) {
        return Err(Failure::Unsupported(format!("it {shortage}")));
    }
    let forced = Forced {
        kernel: args.kernel.clone(),
        schedule: args.schedule.map(|schedule| schedule.to_string()),
        splits: args.splits,
    };
    let case = workload.shape.case(args.dtype)?;
    let mut staged = Staged::new(device, &case)?;
    let mut launcher = staged.launcher(&forced.over(&case.settings).options())?;
    let kernel = staged.launch(&mut launcher)?;
    staged.stream.synchronize()?;
    Ok(kernel)
}
