//! Runs `waveattn check --quick` on every device, as one test for each group of cases, and tests
//! the harness itself on the emulator.
//!
//! An absent device, or a group with cases that the device lacks a feature for, is reported as
//! ignored. It fails instead if `WAVEATTN_REQUIRE` names the device, as in `hip:0,hip:1`. A group
//! that runs nothing always fails.
//! `WAVEATTN_CHECK` replaces `--quick` with other flags, such as `--full` or `--seed 7`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/program.rs"]
mod program;

use common::{Verdict, lacking, trial};
use libtest_mimic::{Arguments, Completion};
use program::{Finished, Program};
use waveattn::DeviceId;

const GROUPS: [&str; 10] = [
    "samples",
    "kernels",
    "edges",
    "situations",
    "features",
    "types",
    "wild",
    "utilities",
    "random",
    "large",
];

type EmulatorTest = fn(Program, DeviceId);

const EMULATOR_TESTS: [(&str, EmulatorTest); 7] = [
    ("long_sums_survive_the_rounding_of_a_card", long_sums),
    (
        "a_planted_fault_leaves_a_case_that_reproduces_it",
        planted_fault,
    ),
    ("a_missing_barrier_fails_the_check", missing_barrier),
    ("a_refused_launch_is_an_error", refused_launch),
    ("a_wrong_kernel_is_neither_timed_nor_chosen", wrong_kernel),
    ("bench_reports_no_times", bench_without_times),
    ("tune_keeps_the_defaults", tune_without_times),
];

fn main() {
    let mut trials = Vec::new();
    for id in common::devices() {
        trials.extend(GROUPS.map(|group| trial(id, group, move |_| check(id, group))));
    }
    trials.extend(EMULATOR_TESTS.map(|(name, test)| {
        trial(DeviceId::Hip(0), name, move |device| {
            if !device.info().name.starts_with("rdna-emu") {
                return Ok(Completion::ignored_with("it needs the emulator"));
            }
            test(Program::new(), device.id());
            Ok(Completion::Completed)
        })
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn check(id: DeviceId, group: &str) -> Verdict {
    let flags = std::env::var("WAVEATTN_CHECK").unwrap_or("--quick".into());
    let mut program = Program::new();
    // The case files of failures outlive the test.
    (program.environment).push((
        "WAVEATTN_FAILURES",
        concat!(env!("CARGO_TARGET_TMPDIR"), "/failures"),
    ));
    let Finished {
        status,
        stdout,
        stderr,
    } = program.run(&format!("check --device {id} --group {group} {flags}"));
    match (
        status,
        stdout.lines().find(|line| line.starts_with("skipped ")),
    ) {
        (Some(0 | 3), Some(skipped)) => lacking(id, skipped),
        (Some(0), None) if !stdout.contains("total: 0 passed") => Ok(Completion::Completed),
        _ => Err(format!("exit status {status:?}\n{stdout}{stderr}").into()),
    }
}

/// Runs `check` to its first failure, and returns the arguments that it says reproduce that.
fn first_failure(program: &Program, id: DeviceId, filter: &str) -> String {
    let check = program.run(&format!(
        "check --device {id} --quick --max-failures 1 {filter}"
    ));
    let stdout = check.fails(1, "failed on").stdout;
    let command = stdout
        .lines()
        .find(|line| line.starts_with("  reproduce: "))
        .unwrap();
    command[command.find(" run waveattn-failures/").unwrap()..].to_owned()
}

fn long_sums(mut program: Program, id: DeviceId) {
    program.environment.push(("RDNA_EMU_ROUNDING", "card"));
    let cases = "--full --group edges --only long-sum --only minimal-f16-d64-128x32-cu";
    program
        .run(&format!("check --device {id} {cases}"))
        .says("total: 2 passed, 0 failed");
}

fn planted_fault(mut program: Program, id: DeviceId) {
    program.environment.push(("RDNA_EMU_MISCOMPUTE", "1"));
    let reproduce = first_failure(&program, id, "--group features --only strides-arbitrary");
    program.run(&reproduce).fails(1, "is wrong: out[");
    program.environment.clear();
    program.run(&reproduce).says("check: passed");
    let file = reproduce.split_whitespace().nth(1).unwrap();
    program
        .run(&format!("run {file} --device cpu"))
        .says("check: passed");
}

fn missing_barrier(mut program: Program, id: DeviceId) {
    program.environment.push(("RDNA_EMU_DELETE", "barrier:1"));
    let reproduce = first_failure(&program, id, "--group samples");
    program.run(&reproduce).fails(3, "hip:0");
}

fn refused_launch(mut program: Program, id: DeviceId) {
    program
        .environment
        .push(("RDNA_EMU_FAIL", "hipModuleLaunchKernel:*:719"));
    program.write("result", "earlier");
    program
        .run(&format!("run --device {id} -o result"))
        .fails(3, "status 719");
    assert_eq!(program.text("result"), "earlier");
}

fn wrong_kernel(mut program: Program, id: DeviceId) {
    program.environment.push(("RDNA_EMU_MISCOMPUTE", "1"));
    let workload = format!("--device {id} --only llama8b-decode-b1-32k --dtype f16");
    program
        .run(&format!("bench {workload} --json out.json"))
        .fails(1, "llama8b-decode-b1-32k");
    assert_eq!(program.json("out.json")[0]["status"], "wrong");
    program
        .run(&format!("tune {workload}"))
        .fails(1, "wrong result");
    assert!(!program.path("tuning.txt").exists());
}

fn bench_without_times(program: Program, id: DeviceId) {
    let bench = format!("bench --device {id} --only d64-16k,llama8b-decode-b32-4k --json out.json");
    program.run(&bench).says("times mean nothing");
    for record in program.json("out.json").as_array().unwrap() {
        assert!(record["status"] == "emulated" && record["kernel"].is_string());
        assert!(
            ["median_us", "tflops", "gbps"]
                .iter()
                .all(|key| record.get(key).unwrap().is_null())
        );
    }
    program
        .run(&format!("{bench} --dtype f32"))
        .says("unsupported");
}

fn tune_without_times(program: Program, id: DeviceId) {
    let workload = format!("--device {id} --only sdxl-cross --dtype f16");
    program
        .run(&format!("tune {workload}"))
        .says("wrote 1 choices");
    let tuning = program.text("tuning.txt");
    let choice = tuning.lines().nth(2).unwrap().rsplit('\t').next().unwrap();
    program
        .run(&format!("bench {workload} --no-tuning"))
        .says(choice);
}
