//! Runs `waveattn check --quick` on every device, as one test for each group of cases.
//!
//! An absent device, or a group with cases that the device lacks a feature for, is reported as
//! ignored. It fails instead if `WAVEATTN_REQUIRE` names the device, as in `hip:0,hip:1`.
//! `WAVEATTN_CHECK` replaces `--quick` with other flags, such as `--full` or `--seed 7`.

use std::env;
use std::process::Command;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use waveattn::{Device, DeviceId};

const GROUPS: [&str; 8] = [
    "samples",
    "kernels",
    "edges",
    "situations",
    "features",
    "wild",
    "random",
    "large",
];

fn main() {
    let required: Vec<DeviceId> = (env::var("WAVEATTN_REQUIRE").unwrap_or_default().split(','))
        .filter(|name| !name.is_empty())
        .map(|name| name.trim().parse().expect("WAVEATTN_REQUIRE lists devices"))
        .collect();
    let mut devices = vec![DeviceId::Cpu, DeviceId::Hip(0), DeviceId::Cuda(0)];
    let present = Device::all()
        .into_iter()
        .flatten()
        .map(|device| device.id());
    for id in present.chain(required.iter().copied()) {
        if !devices.contains(&id) {
            devices.push(id);
        }
    }
    let mut trials = Vec::new();
    for id in devices {
        let is_required = required.contains(&id);
        trials.extend(GROUPS.map(|group| {
            Trial::ignorable_test(format!("{id}/{group}"), move || {
                check(id, group, is_required)
            })
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn check(id: DeviceId, group: &str, is_required: bool) -> Result<Completion, Failed> {
    let lacking = |why: String| match is_required {
        true => Err(format!("WAVEATTN_REQUIRE names {id}, but {why}").into()),
        false => Ok(Completion::ignored_with(why)),
    };
    if let Err(why) = Device::open(id) {
        return lacking(why.to_string());
    }
    let flags = env::var("WAVEATTN_CHECK").unwrap_or("--quick".into());
    let output = Command::new(env!("CARGO_BIN_EXE_waveattn"))
        .args(["check", "--device", &id.to_string(), "--group", group])
        .args([
            "--failures",
            &format!("{}/failures-{id}", env!("CARGO_TARGET_TMPDIR")),
        ])
        .args(flags.split_whitespace())
        .output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let skipped = stdout.lines().find(|line| line.starts_with("skipped "));
    match (output.status.code(), skipped) {
        (Some(0 | 3), Some(line)) => lacking(line.into()),
        (Some(0), None) if stdout.contains("total: 0 passed") => Ok(Completion::ignored_with(
            "it has no cases for this device at this depth",
        )),
        (Some(0), None) => Ok(Completion::Completed),
        _ => Err(format!("{}\n{stdout}{stderr}", output.status).into()),
    }
}
