//! Deletes barriers and waits from the real kernels, one at a time, and runs them on the emulator.
//!
//! Every deletion must end in a fault or leave the result right, and the needed ones must end in a
//! fault. What may go unnoticed, because nothing depends on it:
//!
//! - a wait on a path that these calls do not take, such as a mask's or a sink's;
//! - a wait that another one repeats before the data is used, as when the waits for a tile's
//!   fragments have already drained the commits that a barrier is about to publish;
//! - a wait that the compiler counted for the worst of several paths, when more loads were in
//!   flight on this one and an earlier wait has already retired the data;
//! - most single barriers of `ping-pong`. It has four between a commit and its read, and the
//!   stagger needs two. Only the loop's first is alone in guarding the prologue's commit.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use rdna_emu::CodeObject;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;
use waveattn::half::f16;

/// A kernel of each kind, with its target and head size.
const KERNELS: [(&str, &str, usize); 10] = [
    ("gfx1100", "minimal-f16-d64-128x32", 64),
    ("gfx1100", "ping-pong-f16-d64-128x32", 64),
    ("gfx1100", "ring-f16-d64-128x32", 64),
    ("gfx1100", "decode-f16-d64-16x64", 64),
    ("gfx1100", "sliced-f16-d256-64x32-general", 256),
    ("gfx1201", "minimal-f16-d64-128x32", 64),
    ("gfx1201", "ping-pong-f16-d64-128x32", 64),
    ("gfx1201", "ring-f16-d64-128x64", 64),
    ("gfx1201", "decode-f16-d64-16x64", 64),
    ("gfx1201", "sliced-f16-d384-64x16-general", 384),
];
/// The keys and the causal flag of each call. Between them they take several laps of every loop
/// and ring, an odd and an even number of tiles, and masked and skipped tiles.
const CALLS: [(usize, bool); 2] = [(200, false), (230, true)];

/// The instructions that wait for loads or for LDS.
const WAITS: [&str; 5] = [
    "s_waitcnt ",
    "s_wait_loadcnt",
    "s_wait_dscnt",
    "s_wait_kmcnt",
    "s_wait_storecnt_dscnt",
];

/// One kernel of one target, and the case files of its calls.
struct Subject {
    target: &'static str,
    kernel: &'static str,
    code: Vec<String>,
    folder: TempDir,
}

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    /// The kind of fault.
    Caught(String),
    /// No fault, and a right result.
    Harmless,
    NothingToDelete,
}

fn write_case(path: &Path, queries: usize, keys: usize, head_dim: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let tensors = [("q", queries), ("k", keys), ("v", keys)].map(|(name, tokens)| {
        let values: Vec<_> = (0..tokens * head_dim)
            .map(|_| f16::from_f32(4.0 * random.f32() - 2.0))
            .collect();
        (name, vec![1, tokens, 1, head_dim], values)
    });
    let views = tensors.iter().map(|(name, shape, values)| {
        (
            name,
            TensorView::new(Dtype::F16, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
        )
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Cargo builds the emulator's shared library beside the tests that depend on it.
fn emulator() -> PathBuf {
    env::current_exe().unwrap().with_file_name("librdna_emu.so")
}

impl Subject {
    fn new((target, kernel, head_dim): (&'static str, &'static str, usize)) -> Self {
        let path = format!("{}/hip/{target}/{kernel}.hsaco", env!("OUT_DIR"));
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        let compiled = CodeObject::load(&bytes).unwrap().kernels().next().unwrap();
        let code = compiled
            .disassembly()
            .unwrap()
            .into_iter()
            .map(String::from)
            .collect();
        let folder = TempDir::new().unwrap();
        let queries = if kernel.starts_with("decode") {
            16
        } else {
            128
        };
        for (keys, _) in CALLS {
            write_case(
                &folder.path().join(format!("{keys}.safetensors")),
                queries,
                keys,
                head_dim,
            );
        }
        Self {
            target,
            kernel,
            code,
            folder,
        }
    }

    /// Harmless only if it is in every call.
    fn run(&self, deletion: &str) -> Outcome {
        let mut outcomes = CALLS.into_iter().map(|call| self.run_call(deletion, call));
        outcomes
            .find(|outcome| *outcome != Outcome::Harmless)
            .unwrap_or(Outcome::Harmless)
    }

    /// Panics if the result is wrong without a fault.
    fn run_call(&self, deletion: &str, (keys, causal): (usize, bool)) -> Outcome {
        let output = Command::new(env!("CARGO_BIN_EXE_waveattn"))
            .args([
                "run",
                &format!("{keys}.safetensors"),
                &format!("--causal={causal}"),
            ])
            .args(["--check", "--device", "hip:0"])
            .args(["--splits", "1", "--kernel", self.kernel])
            .current_dir(&self.folder)
            .env("WAVEATTN_HIP_LIBRARY", emulator())
            .env("RDNA_EMU_TARGETS", self.target)
            .env("RDNA_EMU_DELETE", deletion)
            .env("RDNA_EMU_INTERLEAVE", "random:1")
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let in_kernel = format!(" in kernel {},", self.kernel.replace('-', "_"));
        let fault = said
            .split_once("rdna-emu: ")
            .and_then(|(_, rest)| rest.split_once(&in_kernel));
        match fault {
            Some((kind, _)) => Outcome::Caught(kind.into()),
            None if said.contains("nothing to delete") => Outcome::NothingToDelete,
            None if output.status.success() => Outcome::Harmless,
            None => panic!("{self} without {deletion}: {said}"),
        }
    }

    /// The instruction that each wait stands before, in the order in which the emulator numbers them.
    fn after_each_wait(&self) -> Vec<&str> {
        let is_wait = |line: &str| WAITS.iter().any(|wait| line.starts_with(wait));
        let is_hint = |line: &str| {
            ["s_delay_alu", "s_wait_alu", "s_waitcnt_depctr"]
                .iter()
                .any(|hint| line.starts_with(hint))
        };
        let code: Vec<&str> = self
            .code
            .iter()
            .map(String::as_str)
            .filter(|line| !is_hint(line))
            .collect();
        let following: Vec<_> = code
            .windows(2)
            .filter(|pair| is_wait(pair[0]))
            .map(|pair| pair[1])
            .collect();
        let past_the_last = self.run(&format!("wait:{}", following.len()));
        assert_eq!(
            past_the_last,
            Outcome::NothingToDelete,
            "{self} has waits of another form"
        );
        following
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.kernel, self.target)
    }
}

fn subjects() -> impl Iterator<Item = Subject> {
    KERNELS.into_iter().map(Subject::new)
}

/// A missing barrier shows as a race, or sooner as the use of LDS that is yet to be written.
fn is_disorder(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Caught(kind) if kind == "LDS race" || kind == "undefined value")
}

#[test]
fn deleted_barriers_are_caught() {
    for subject in subjects() {
        assert_eq!(subject.run(""), Outcome::Harmless, "{subject}, untouched");
        let deletions = (0..).map(|index| subject.run(&format!("barrier:{index}")));
        let outcomes: Vec<_> = deletions
            .take_while(|outcome| *outcome != Outcome::NothingToDelete)
            .collect();
        let needed = if subject.kernel.starts_with("ping-pong") {
            1
        } else {
            outcomes.len().max(1)
        };
        let caught = outcomes
            .iter()
            .filter(|outcome| is_disorder(outcome))
            .count();
        assert!(caught >= needed, "{subject}: {outcomes:?}");
    }
}

/// Deletes each wait that `chosen` picks by its number and the instruction after it.
fn delete_waits(subject: &Subject, chosen: impl Fn(usize, &str) -> bool) -> Vec<Outcome> {
    let waits = subject.after_each_wait().into_iter().enumerate();
    waits
        .filter(|&(index, next)| chosen(index, next))
        .map(|(index, _)| subject.run(&format!("wait:{index}")))
        .collect()
}

#[test]
fn deleted_waits_for_operands_are_caught() {
    let caught = Outcome::Caught("missing wait".into());
    for subject in subjects() {
        let fragments = delete_waits(&subject, |index, next| {
            next.starts_with("v_wmma") && index % 3 == 0
        });
        assert!(
            !fragments.is_empty() && fragments.iter().all(|outcome| *outcome == caught),
            "{subject}: {fragments:?}"
        );
        let commits = delete_waits(&subject, |_, next| next.starts_with("ds_store"));
        assert!(
            commits.is_empty() || commits.contains(&caught),
            "{subject}: {commits:?}"
        );
    }
}

#[test]
fn deleted_drains_are_caught_as_races() {
    for subject in subjects() {
        let outcomes = delete_waits(&subject, |_, next| {
            next.starts_with("s_barrier") || next.starts_with("ds_add")
        });
        assert!(outcomes.iter().any(is_disorder), "{subject}: {outcomes:?}");
    }
}

#[test]
#[ignore = "slow"]
fn no_deleted_wait_gives_a_wrong_result_without_a_fault() {
    for subject in subjects() {
        let outcomes = delete_waits(&subject, |_, _| true);
        let harmless = outcomes
            .iter()
            .filter(|&outcome| *outcome == Outcome::Harmless)
            .count();
        println!(
            "{subject}: {harmless} of {} waits were not needed by these calls",
            outcomes.len()
        );
        assert!(harmless < outcomes.len() && !outcomes.contains(&Outcome::NothingToDelete));
    }
}
