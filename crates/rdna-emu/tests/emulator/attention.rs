//! A whole compiled kernel: its numbers, its counts, and what happens when it is damaged.

use half::f16;
use rdna_emu::{
    Counts, Deletion, Device, Error, FaultKind, Interleaving, Kernel, Launch, Settings, Target,
};

use crate::support::{COMPILER, generations, interleavings};

const HEAD: usize = 64;
const QUERIES: usize = 128;

fn kernel(target: Target) -> Kernel {
    let source = include_str!("../kernels/attention.hip");
    COMPILER
        .hip(target, source, &["-Wall", "-Werror"])
        .unwrap()
        .kernel("attention")
        .unwrap()
}

fn reference(q: &[f16], k: &[f16], v: &[f16]) -> Vec<f64> {
    let row = |query: &[f16]| {
        let dot = |key: &[f16]| {
            query
                .iter()
                .zip(key)
                .map(|(a, b)| a.to_f64() * b.to_f64())
                .sum::<f64>()
        };
        let weights: Vec<_> = k.chunks(HEAD).map(|key| dot(key).exp2()).collect();
        let total: f64 = weights.iter().sum();
        (0..HEAD).map(move |d| {
            weights
                .iter()
                .zip(v.chunks(HEAD))
                .map(|(weight, value)| weight * value[d].to_f64())
                .sum::<f64>()
                / total
        })
    };
    q.chunks(HEAD).flat_map(row).collect()
}

/// Whether the output is right, and the counts.
fn run(kernel: &Kernel, keys: usize, settings: &Settings) -> Result<(bool, Counts), Error> {
    let mut random = fastrand::Rng::with_seed(7);
    let [q, k, v] = [QUERIES, keys, keys].map(|rows| {
        (0..rows * HEAD)
            .map(|_| f16::from_f32(2.0 * random.f32() - 1.0))
            .collect::<Vec<_>>()
    });
    let device = Device::new(kernel.target());
    let inputs = [device.upload(&q)?, device.upload(&k)?, device.upload(&v)?];
    let out = device.allocate(QUERIES * HEAD * 4)?;
    let launch = inputs
        .iter()
        .fold(Launch::new([2, 1, 1], [128, 1, 1]), Launch::buffer);
    let counts = device.run(kernel, &launch.buffer(&out).value(keys as i32), settings)?;
    let right = out
        .to_vec::<f32>()
        .into_iter()
        .zip(reference(&q, &k, &v))
        .all(|(got, want)| (f64::from(got) - want).abs() < 1e-3);
    Ok((right, counts))
}

#[test]
fn matches_the_reference_on_every_target() {
    for target in Target::ALL {
        let kernel = kernel(target);
        assert_eq!(kernel.unknown_instructions().unwrap(), [""; 0]);
        for settings in interleavings() {
            assert!(
                run(&kernel, 96, &settings).unwrap().0,
                "{target}, {settings:?}"
            );
        }
    }
}

#[test]
fn counts_follow_the_source() {
    for target in generations() {
        let (_, counts) = run(&kernel(target), 96, &Settings::default()).unwrap();
        let (waves, tiles) = (8, 3);
        assert_eq!(counts.waves, waves);
        assert_eq!(counts.wmma, waves * tiles * 16);
        assert_eq!(counts.barriers, waves * tiles);
        assert_eq!(counts.global_bytes_stored, (QUERIES * HEAD * 4) as u64);
        let by_allocation: Vec<_> = counts.global_bytes_loaded_by_allocation.values().collect();
        assert_eq!(
            by_allocation
                .iter()
                .filter(|&&&bytes| bytes == 2 * 96 * 64 * 2)
                .count(),
            2,
            "{counts:?}"
        );
    }
}

#[test]
fn the_planted_fault_is_silent_and_wrong() {
    let mut settings = Settings::default();
    settings.miscompute = true;
    for target in generations() {
        assert!(!run(&kernel(target), 32, &settings).unwrap().0);
    }
}

/// The outcome of each deletion in turn: the fault, or `None` if the kernel passed.
fn sweep(kernel: &Kernel, deletion: fn(usize) -> Deletion) -> Vec<Option<FaultKind>> {
    let settings = Settings::default().with_interleaving(Interleaving::Random(1));
    let outcome = |index| match run(kernel, 96, &settings.clone().with_deletion(deletion(index))) {
        Err(Error::NothingToDelete { .. }) => None,
        Err(Error::Fault(fault)) => Some(Some(fault.kind)),
        other => {
            assert!(other.unwrap().0, "an unnoticed deletion changed the output");
            Some(None)
        }
    };
    (0..).map_while(outcome).collect()
}

#[test]
fn deleted_barriers_and_waits_are_caught() {
    for target in generations() {
        let kernel = kernel(target);
        assert_eq!(sweep(&kernel, Deletion::Barrier), [Some(FaultKind::Race)]);
        let waits = sweep(&kernel, Deletion::Wait);
        assert!(waits.contains(&Some(FaultKind::MissingWait)), "{waits:?}");
        assert!(waits.contains(&Some(FaultKind::Race)), "{waits:?}");
    }
}
