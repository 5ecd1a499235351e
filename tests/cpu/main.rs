//! What the CPU back end promises beyond the checks that every device passes.

mod case;

use case::{Case, Sample};
use waveattn::accuracy::Rule;
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{ArrayD, s};
use waveattn::{Device, Error, Options, Schedule};

fn bits<T: Sample>((out, lse): (ArrayD<T>, ArrayD<f32>)) -> Vec<u32> {
    let values = out.iter().map(|&value| value.into()).chain(lse);
    values
        .map(|value| if value.is_nan() { 1 } else { value.to_bits() })
        .collect()
}

fn pool(threads: usize) -> rayon::ThreadPool {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
    builder.build().unwrap()
}

fn mixtures<T: Sample>(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        Case::<T>::random(seed).check(Rule::Standard, &format!("seed {seed}"));
    }
}

#[test]
fn mixtures_of_features_match_the_reference() {
    mixtures::<f32>(0..120);
    mixtures::<f16>(1000..1060);
    mixtures::<bf16>(2000..2120);
}

#[test]
#[ignore = "slow"]
fn many_more_mixtures_match_the_reference() {
    mixtures::<f32>(10_000..11_500);
    mixtures::<f16>(20_000..20_500);
    mixtures::<bf16>(30_000..31_500);
}

#[test]
fn the_bits_do_not_depend_on_the_threads() {
    let pools = [1, 2, 7].map(pool);
    let mut windowed = Case::<bf16>::dense(1, [1, 301, 3400], [2, 1], 24);
    windowed.options = Options::new().causal(true).window_left(3111);
    let large = [windowed, Case::dense(2, [1, 1, 5000], [12, 6], 64)];
    for (number, case) in large
        .into_iter()
        .chain((0..30).map(Case::random))
        .enumerate()
    {
        for kernel in case.kernels() {
            let [one, others @ ..] = pools
                .each_ref()
                .map(|pool| bits(pool.install(|| case.run(kernel))));
            assert!(
                others.iter().all(|other| *other == one),
                "case {number}, {kernel}"
            );
        }
    }
}

#[test]
fn what_is_hidden_does_not_change_a_bit() {
    for (len_q, poison) in [
        (3, f32::NAN),
        (50, f32::NAN),
        (3, f32::INFINITY),
        (50, f32::INFINITY),
    ] {
        let mut clean = Case::<bf16>::dense(3, [1, len_q, 150], [1, 1], 32);
        clean.options = Options::new().causal(true);
        clean.keeps = Some(ArrayD::from_shape_fn(&[150][..], |at| at[0] != 7));
        let mut poisoned = clean.clone();
        poisoned
            .k
            .slice_mut(s![0, 7, .., ..])
            .fill(bf16::of(poison));
        poisoned
            .v
            .slice_mut(s![0, 7, .., ..])
            .fill(bf16::of(poison));
        poisoned.v[[0, 149, 0, 31]] = bf16::of(poison);
        for kernel in clean.kernels() {
            let (mut out, lse) = clean.run(kernel);
            out[[0, len_q - 1, 0, 31]] = bf16::of(poison);
            assert!(
                bits((out, lse)) == bits(poisoned.run(kernel)),
                "{kernel}, {len_q}, {poison}"
            );
        }
    }
}

/// Equal terms make every rounding error fall the same way.
#[test]
fn very_long_rows_keep_the_precision_of_f32() {
    for len_q in [1, 17] {
        let mut case = Case::<f32>::dense(4, [1, len_q, 300_000], [1, 1], 4);
        case.options = Options::new().splits(1);
        case.k.fill(0.3);
        case.k.slice_mut(s![0, 0, .., ..]).fill(0.4);
        case.v.fill(0.1);
        for kernel in case.kernels() {
            let worst = case
                .run(kernel)
                .0
                .fold(0.0_f32, |worst, out| worst.max((out / 0.1 - 1.0).abs()));
            assert!(
                worst < 2_f32.powi(-17),
                "{kernel}, {len_q} queries: {worst}"
            );
        }
    }
}

/// Trained models have such channels. Every addition after one rounds coarsely.
#[test]
fn an_outlying_channel_leaves_wide_heads_accurate() {
    for (len_q, head_dim) in [(300, 128), (300, 256), (300, 576), (4, 576)] {
        let mut case = Case::<f32>::dense(7, [1, len_q, 200], [2, 2], head_dim);
        case.options = Options::new().scale(0.25);
        case.q.slice_mut(s![.., .., .., 0]).fill(16.0);
        case.k.slice_mut(s![.., .., .., 0]).fill(17.0);
        case.check(Rule::Standard, &format!("{len_q} queries of {head_dim}"));
    }
}

#[test]
fn huge_scores_and_masks_weigh_as_they_should() {
    for (len_q, splits) in [(1, 1), (1, 3), (20, 1), (20, 3)] {
        let mut plain = Case::<bf16>::dense(5, [1, len_q, 200], [1, 1], 64);
        plain.options = Options::new().splits(splits);

        let mut masked = plain.clone();
        masked.adds = Some(ArrayD::from_elem(&[200][..], f32::MIN));
        masked.check(Rule::Strict, "a mask of f32::MIN");

        // The dot products overflow, but the scaled scores do not.
        let mut case = plain.clone();
        case.q.fill(bf16::of(2_f32.powi(61)));
        case.k.fill(bf16::of(-(2_f32.powi(62))));
        case.check(Rule::Strict, "equal scores");
        case.k
            .slice_mut(s![0, 170, .., ..])
            .fill(bf16::of(2_f32.powi(62)));
        case.check(Rule::Strict, "a dominant score");

        plain.q.fill(bf16::ZERO);
        for scale in [f32::MAX, f32::MIN, 1e-42] {
            plain.options = plain.options.scale(scale);
            plain.check(Rule::Strict, "an extreme scale");
        }
    }
}

#[test]
fn paths_are_listed_best_first_and_schedules_are_refused() {
    let case = Case::<f32>::dense(6, [1, 1, 1], [1, 1], 8);
    let kernels = case.kernels();
    assert_eq!(kernels.last(), Some(&"cpu-portable"));
    #[cfg(target_arch = "x86_64")]
    assert_eq!(
        kernels[0] == "cpu-avx512",
        is_x86_feature_detected!("avx512vl")
    );
    #[cfg(target_arch = "aarch64")]
    assert_eq!(kernels[0], "cpu-neon");
    let refusal = Device::cpu().plan(&case.inputs(), &Options::new().schedule(Schedule::Ring));
    assert!(matches!(refusal, Err(Error::Unsupported { .. })));
}

#[test]
fn the_device_describes_itself() {
    let cpu = Device::cpu();
    assert!(!cpu.info().name.is_empty());
    assert!((1..=cpu.info().memory_bytes).contains(&cpu.free_memory().unwrap()));
}
