use half::f16;
use ndarray::{Array4, ArrayD};

use super::*;
use crate::{DType, Inputs, Options, Tensor, reference};

const EPS: f32 = 1.0 / 1024.0;

/// An `f16` call with one key, so that `out` is `v` and every score is `score`.
fn one_key(heads: usize, score: f32, value: impl Fn(usize) -> f32) -> Reference {
    let q = Array4::from_elem([1, 1, heads, 1], f16::ONE);
    let v = Array4::from_shape_fn([1, 1, heads, 64], |(_, _, h, d)| {
        f16::from_f32(value(h * 64 + d))
    });
    reference::attention(&Inputs::new(&q, &q, &v), &Options::new().scale(score)).unwrap()
}

fn distinct(index: usize) -> f32 {
    f16::from_bits(0x3000 + index as u16).into()
}

fn exact(reference: &Reference) -> (ArrayD<f32>, ArrayD<f32>) {
    let narrow = |array: ArrayD<f64>| array.mapv(|x| x as f32);
    (
        narrow(reference.out().unwrap()),
        narrow(reference.lse().unwrap()),
    )
}

/// Judges the exact result after `spoil` has changed each value of `out`, given its number.
fn spoiled(reference: &Reference, rule: Rule, spoil: impl Fn(usize, f32) -> f32) -> Report {
    let (mut out, lse) = exact(reference);
    (out.iter_mut().enumerate()).for_each(|(n, x)| *x = spoil(n, *x));
    check(reference, &out, Some((&lse).into()), rule).unwrap()
}

fn alternating(n: usize) -> f32 {
    [1.0, -1.0][n % 2]
}

#[test]
fn the_exact_result_passes_every_check() {
    let report = spoiled(&one_key(64, 1.0, distinct), Rule::Strict, |_, x| x);
    assert!(report.passed());
    assert_eq!([report.norm, report.bias, report.lse], [Some(0.0); 3]);
}

#[test]
fn one_element_may_be_two_eps_off() {
    let reference = one_key(64, 1.0, distinct);
    let off = |by: f32| move |n, x| if n == 70 { x * (1.0 + by * EPS) } else { x };
    assert!(spoiled(&reference, Rule::Strict, off(1.9)).passed());
    let report = spoiled(&reference, Rule::Strict, off(2.1));
    assert!(report.to_string().starts_with("out[0, 0, 1, 6] is"));
}

#[test]
fn a_quantised_call_has_twice_the_eps_of_its_half_type() {
    // The code of 1.5.
    let (q, codes) = (
        Array4::<f32>::ones([1; 4]),
        Array4::from_elem([1; 4], 0x3c_u8),
    );
    let kv = || Tensor::from(&codes).with_dtype(DType::F8E4M3).unwrap();
    let reference = reference::attention(&Inputs::new(&q, kv(), kv()), &Options::new()).unwrap();
    assert_eq!(reference.out().unwrap()[[0; 4]], 1.5);
    assert!(spoiled(&reference, Rule::Strict, |_, x| x * (1.0 + 3.9 * EPS)).passed());
    assert!(!spoiled(&reference, Rule::Strict, |_, x| x * (1.0 + 4.1 * EPS)).passed());
}

#[test]
fn a_mixed_call_passes_on_exact_or_rounded_values_and_not_between() {
    // Rounding the query to 1 takes a quarter from the first score, and makes the two equal.
    let q = Array4::from_shape_vec([1, 1, 1, 2], vec![1.0 + EPS / 4.0, 1.0]).unwrap();
    let pairs = |values: [f32; 4]| {
        Array4::from_shape_fn([1, 2, 1, 2], |(_, j, _, d)| {
            f16::from_f32(values[2 * j + d])
        })
    };
    let (k, v) = (
        pairs([1024.0, 0.0, 0.0, 1024.0]),
        pairs([1.0, 1.0, 0.0, 0.0]),
    );
    let reference =
        reference::attention(&Inputs::new(&q, &k, &v), &Options::new().scale(1.0)).unwrap();
    let passes = |out: f32| {
        let out = Array4::from_elem([1, 1, 1, 2], out);
        check(&reference, &out, None, Rule::Standard)
            .unwrap()
            .passed()
    };
    let exact = 1.0 / (1.0 + (-0.25_f32).exp());
    assert_eq!([exact, 0.53, 0.5].map(passes), [true, false, true]);
}

#[test]
fn the_norm_applies_from_256_values() {
    let noise = |by: f32| move |n, x| x * (1.0 + by * EPS * alternating(n));
    assert!(spoiled(&one_key(4, 1.0, distinct), Rule::Strict, noise(0.9)).passed());
    assert!(spoiled(&one_key(3, 1.0, distinct), Rule::Strict, noise(1.1)).passed());
    let report = spoiled(&one_key(4, 1.0, distinct), Rule::Strict, noise(1.1));
    assert_eq!(
        report.to_string(),
        "the error's norm is 1.10 times its bound"
    );
}

#[test]
fn the_bias_applies_from_4096_distinct_values() {
    let shrink = |by: f32| move |_, x| x * (1.0 - by * EPS / 8.0);
    let repeated = one_key(128, 1.0, |n| distinct(n % 4095));
    assert!(spoiled(&repeated, Rule::Strict, shrink(2.0)).passed());
    let reference = one_key(64, 1.0, distinct);
    assert!(spoiled(&reference, Rule::Strict, shrink(0.9)).passed());
    let report = spoiled(&reference, Rule::Strict, shrink(2.0));
    assert_eq!(report.to_string(), "the bias is 2.00 times its bound");
}

#[test]
fn subnormal_values_count_only_as_elements() {
    let reference = one_key(64, 1.0, |_| 5e-7);
    let report = spoiled(&reference, Rule::Strict, |_, _| 0.0);
    assert!(report.passed() && report.norm.is_none());
    assert!(!spoiled(&reference, Rule::Strict, |_, _| 2e-6).passed());
}

#[test]
fn a_nan_must_be_on_both_sides() {
    let finite = one_key(1, 1.0, distinct);
    assert!(!spoiled(&finite, Rule::Standard, |_, _| f32::NAN).passed());
    assert!(!spoiled(&finite, Rule::Standard, |_, _| f32::INFINITY).passed());
    let nan = one_key(1, 1.0, |_| f32::NAN);
    assert!(spoiled(&nan, Rule::Standard, |_, x| x).passed());
    assert!(!spoiled(&nan, Rule::Standard, |_, _| 0.0).passed());
}

#[test]
fn only_the_standard_rule_makes_room_for_large_scores() {
    // 2^-22 of this score doubles eps.
    let reference = one_key(1, -4096.0, distinct);
    let off = |by: f32| move |_, x| x * (1.0 + by * EPS);
    assert!(spoiled(&reference, Rule::Standard, off(3.9)).passed());
    assert!(!spoiled(&reference, Rule::Standard, off(4.1)).passed());
    assert!(!spoiled(&reference, Rule::Strict, off(3.9)).passed());
}

#[test]
fn lse_has_an_absolute_and_a_relative_bound() {
    let reference = one_key(2, 100.0, distinct);
    let (out, mut lse) = exact(&reference);
    for (error, passes) in [(1.9e-3, true), (2.1e-3, false), (f32::NAN, false)] {
        lse[[0, 1, 0]] = 100.0 + error;
        let report = check(&reference, &out, Some((&lse).into()), Rule::Strict).unwrap();
        assert_eq!(report.passed(), passes, "{report}");
    }
}

#[test]
fn no_finite_lse_stands_in_for_minus_infinity() {
    let q = Array4::<f32>::zeros([1, 1, 1, 1]);
    let none = Array4::<f32>::zeros([1, 0, 1, 1]);
    let reference = reference::attention(&Inputs::new(&q, &none, &none), &Options::new()).unwrap();
    let (out, lse) = exact(&reference);
    let passes = |lse: &ArrayD<f32>| {
        let report = check(&reference, &out, Some(lse.into()), Rule::Standard);
        report.unwrap().passed()
    };
    assert!(passes(&lse));
    assert!(!passes(&lse.mapv(|_| f32::MIN)));
}

#[test]
fn a_result_of_another_shape_is_an_error() {
    let (out, _) = exact(&one_key(2, 1.0, distinct));
    let error = check(&one_key(1, 1.0, distinct), &out, None, Rule::Strict).unwrap_err();
    assert!(error.is_bad_input());
}
