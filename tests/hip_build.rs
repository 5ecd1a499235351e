//! Runs the build script itself, with wrong settings and with compilers that misbehave.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const ONE_KERNEL: &str = "minimal-f16-d64-64x32";

struct Build {
    succeeded: bool,
    log: String,
    out: TempDir,
}

fn build(settings: &[(&str, &str)]) -> Build {
    let out = tempfile::tempdir().unwrap();
    let output = Command::new(env!("WAVEATTN_BUILD_SCRIPT"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("OUT_DIR", out.path())
        .envs([
            ("WAVEATTN_TARGETS", "gfx1201"),
            ("WAVEATTN_KERNELS", ONE_KERNEL),
        ])
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Build {
        succeeded: output.status.success(),
        log,
        out,
    }
}

/// A shell script in `dir` that stands for a compiler.
fn script(dir: &Path, name: &str, body: &str) -> String {
    let (draft, path) = (dir.join("draft"), dir.join(name));
    fs::write(&draft, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    // Another test's fork may still hold the draft open for writing, which forbids running it.
    assert!(
        Command::new("cp")
            .arg(&draft)
            .arg(&path)
            .status()
            .unwrap()
            .success()
    );
    path.to_str().unwrap().into()
}

fn clang() -> String {
    let mut names = (19..=30).rev().map(|major| format!("clang-{major}"));
    names
        .find(|name| Command::new(name).arg("--version").output().is_ok())
        .expect("clang is installed")
}

#[test]
fn an_unknown_target_is_named_with_the_known_ones() {
    let Build { succeeded, log, .. } = build(&[("WAVEATTN_TARGETS", "gfx1201,gfx1030")]);
    assert!(
        !succeeded && log.contains("\"gfx1030\"") && log.contains("gfx1153"),
        "{log}"
    );
}

#[test]
fn with_no_compiler_the_error_says_what_to_install() {
    let Build { succeeded, log, .. } = build(&[("PATH", ""), ("ROCM_PATH", "/nonexistent")]);
    assert!(
        !succeeded && log.contains("apt install clang-22 lld-22"),
        "{log}"
    );
}

#[test]
fn hipcc_is_preferred_only_if_it_is_capable() {
    let rocm = tempfile::tempdir().unwrap();
    let bin = rocm.path().join("bin");
    fs::create_dir(&bin).unwrap();
    let compiler_used = |body: &str| {
        script(
            &bin,
            "hipcc",
            &format!("[ $1 = --version ] && echo HIP version: 0 && exit\n{body}"),
        );
        let Build {
            succeeded,
            log,
            out,
        } = build(&[("ROCM_PATH", rocm.path().to_str().unwrap())]);
        assert!(succeeded, "{log}");
        let table = fs::read_to_string(out.path().join("hip_kernels.rs")).unwrap();
        table.lines().next().unwrap().to_owned()
    };
    assert!(
        compiler_used(&format!("[ $1 = --genco ] && shift && {} \"$@\"", clang()))
            .contains("HIP version: 0")
    );
    assert!(!compiler_used("echo error: unknown target >&2; exit 1").contains("HIP version: 0"));
}

#[test]
fn a_spill_draws_a_warning_or_where_they_are_denied_an_error() {
    let dir = tempfile::tempdir().unwrap();
    let few_registers = "-mllvm -stress-regalloc=64";
    let compiler = script(
        dir.path(),
        "spiller",
        &format!("exec {} \"$@\" {few_registers}", clang()),
    );
    let warned = build(&[("WAVEATTN_HIP_COMPILER", &compiler)]);
    let mut warnings = (warned.log.lines()).filter(|line| line.starts_with("cargo::warning="));
    let names_it =
        |line: &str| line.contains(&format!("spills registers in {ONE_KERNEL} for gfx1201"));
    assert!(warned.succeeded && warnings.any(names_it), "{}", warned.log);

    let denied = build(&[
        ("WAVEATTN_HIP_COMPILER", &compiler),
        ("WAVEATTN_DENY_WARNINGS", "1"),
    ]);
    // It stops at the first spill, which may be in the utilities.
    let is_error = |line: &str| line.starts_with("error: ") && line.contains("spills registers in");
    assert!(
        !denied.succeeded && denied.log.lines().any(is_error),
        "{}",
        denied.log
    );
}

#[test]
fn the_default_is_one_target_of_each_generation_and_a_second_build_is_cached() {
    let dir = tempfile::tempdir().unwrap();
    let calls = dir.path().join("calls");
    let compiler = script(
        dir.path(),
        "logger",
        &format!("echo \"$*\" >>{calls:?}\nexec {} \"$@\"", clang()),
    );
    let cache = dir.path().join("cache");
    let settings = [
        ("WAVEATTN_TARGETS", ""),
        ("WAVEATTN_HIP_COMPILER", &compiler),
        ("WAVEATTN_KERNEL_CACHE", cache.to_str().unwrap()),
    ];
    let compilations = || {
        fs::read_to_string(&calls)
            .unwrap()
            .lines()
            .filter(|l| l.contains(ONE_KERNEL))
            .count()
    };
    let first = build(&settings);
    assert!(
        first.succeeded && !first.log.contains("cargo::warning"),
        "{}",
        first.log
    );
    let after_first = compilations();
    let second = build(&settings);
    assert!(after_first >= 3 && compilations() == after_first);
    for target in ["gfx1100", "gfx1151", "gfx1201"] {
        let code = fs::read(
            second
                .out
                .path()
                .join(format!("hip/{target}/{ONE_KERNEL}.hsaco")),
        )
        .unwrap();
        assert!(code.starts_with(b"\x7fELF"));
    }
}
