//! The accuracy rule that every back end meets.
//!
//! With `ref` the [`Reference`], and `eps` 2⁻¹⁰ for `f16`, 2⁻⁷ for `bf16` and 2⁻¹⁵ for `f32`:
//!
//! | Check | Bound |
//! |---|---|
//! | Every element | `abs(out - ref) <= 2 eps * sum(P * abs(V)) + 1e-6` |
//! | Norm, on 256 values or more | `norm(out - ref) <= eps * norm(ref)` |
//! | Bias, on 4,096 distinct values or more | `abs(dot(out - ref, ref)) <= eps / 8 * dot(ref, ref)` |
//! | Every lse | `abs(lse - ref) <= eps + 1e-5 * abs(ref)` |
//!
//! The norm and the bias leave out values below the type's smallest normal number. A NaN or an
//! infinity must be the same on both sides.
//!
//! Where `q`, `k` and `v` differ in type, `ref` is taken on the dequantised values, and `eps` is that of
//! the call's 16-bit type, or `f16`'s if it has none. It is doubled if `k` or `v` is quantised. A result
//! also passes against `ref` on values rounded to that type: those of `k` and `v`, and each row of `q`
//! after scaling it by a power of two.

use std::collections::HashSet;
use std::fmt;
use std::iter::zip;

use half::{bf16, f16};

use crate::problem::lse_shape;
use crate::reference::{Reference, Row, Values, expect_shape};
use crate::{DType, Result, Tensor};

const NORM_NEEDS_VALUES: usize = 256;
const BIAS_NEEDS_DISTINCT_VALUES: usize = 4096;

/// Whether rows with large scores get more room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// A row's `eps` grows by 2⁻²² of its top score's magnitude, since scores are `f32`.
    Standard,
    /// Every row has the type's own `eps`.
    Strict,
}

/// Each check's error as a share of its bound: up to 1 passes. A check that did not apply is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use = "a wrong result is reported here, not as an error"]
pub struct Report {
    /// The worst element of `out`.
    pub element: f64,
    /// The norm of the error.
    pub norm: Option<f64>,
    /// The error along the reference.
    pub bias: Option<f64>,
    /// The worst element of `lse`.
    pub lse: Option<f64>,
    /// A sentence for each check that failed.
    failures: Vec<String>,
}

impl Report {
    /// Whether every check that applied was met.
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.passed() {
            return f.write_str(&self.failures.join("; "));
        }
        write!(
            f,
            "worst element at {:.0}% of its bound",
            100.0 * self.element
        )?;
        for (name, share) in [("norm", self.norm), ("bias", self.bias), ("lse", self.lse)] {
            if let Some(share) = share {
                write!(f, ", {name} at {:.0}%", 100.0 * share)?;
            }
        }
        Ok(())
    }
}

/// Compares `out`, and `lse` if given, with the rows that `reference` holds.
///
/// ```
/// use waveattn::accuracy::{Rule, check};
/// use waveattn::{Inputs, Options, attention, ndarray::Array4, reference};
///
/// let x = Array4::from_shape_fn([1, 20, 2, 16], |(_, i, h, d)| ((i * d + h) as f32).sin());
/// let exact = reference::attention(&Inputs::new(&x, &x, &x), &Options::new())?;
/// let out = attention(x.view(), x.view(), x.view(), &Options::new())?;
/// assert!(check(&exact, &out, None, Rule::Standard)?.passed());
/// assert!(!check(&exact, &(out * 1.001), None, Rule::Standard)?.passed());
/// # Ok::<(), waveattn::Error>(())
/// ```
///
/// # Errors
/// If a tensor is not in host memory, or does not have the result's shape.
pub fn check<'a>(
    reference: &Reference,
    out: impl Into<Tensor<'a>>,
    lse: Option<Tensor<'_>>,
    rule: Rule,
) -> Result<Report> {
    let out = out.into();
    expect_shape("out", out.layout().shape(), &reference.out_shape)?;
    let mut judge = Judge {
        reference,
        rule,
        report: Report::default(),
    };
    judge.out(&Values::new("out", &out)?);
    if let Some(lse) = &lse {
        expect_shape(
            "lse",
            lse.layout().shape(),
            &lse_shape(&reference.out_shape),
        )?;
        judge.lse(&Values::new("lse", lse)?);
    }
    match &reference.rounded {
        Some(rounded) if !judge.report.passed() => {
            let second = check(rounded, out, lse, rule)?;
            Ok(if second.passed() {
                second
            } else {
                judge.report
            })
        }
        _ => Ok(judge.report),
    }
}

struct Judge<'a> {
    reference: &'a Reference,
    rule: Rule,
    report: Report,
}

impl Judge<'_> {
    /// The type's `eps` and its smallest normal number.
    fn precision(&self) -> (f64, f64) {
        match self.reference.dtype {
            DType::F16 => (2_f64.powi(-10), f16::MIN_POSITIVE.into()),
            DType::Bf16 => (2_f64.powi(-7), bf16::MIN_POSITIVE.into()),
            _ => (2_f64.powi(-15), f32::MIN_POSITIVE.into()),
        }
    }

    fn eps(&self, row: &Row) -> f64 {
        let eps = self.precision().0 * (1.0 + f64::from(self.reference.is_quantised));
        match self.rule {
            Rule::Standard => eps + 2_f64.powi(-22) * row.top_score.abs(),
            Rule::Strict => eps,
        }
    }

    /// How many leading entries of an index a packed result lacks.
    fn absent_axes(&self) -> usize {
        4 - self.reference.out_shape.len()
    }

    fn out(&mut self, out: &Values<'_>) {
        let (mut elements, mut sums) = (Elements::default(), Sums::default());
        let smallest_normal = self.precision().1;
        for (row, exact) in zip(&self.reference.rows, self.reference.sums.outer_iter()) {
            let (eps, [batch, token, head]) = (self.eps(row), row.index);
            for (d, &got) in out.row(row.index).iter().enumerate() {
                let (exact, bound) = (exact[[0, d]], 2.0 * eps * exact[[1, d]] + 1e-6);
                let index = [batch, token, head, d];
                elements.add(&index[self.absent_axes()..], got, exact, bound);
                if got.is_finite() && exact.is_finite() && exact.abs() >= smallest_normal {
                    sums.add(got, exact, eps);
                }
            }
        }
        let report = &mut self.report;
        report.failures.extend(elements.failure("out"));
        (report.element, report.norm, report.bias) = (elements.worst, sums.norm(), sums.bias());
        for (name, share) in [("the error's norm", report.norm), ("the bias", report.bias)] {
            if let Some(share) = share.filter(|&share| share > 1.0) {
                (report.failures).push(format!("{name} is {share:.2} times its bound"));
            }
        }
    }

    fn lse(&mut self, lse: &Values<'_>) {
        let mut elements = Elements::default();
        for row in &self.reference.rows {
            let [batch, token, head] = row.index;
            let got = lse.get([0, batch, head, token]);
            let bound = self.eps(row) + 1e-5 * row.lse.abs();
            let index = [batch, head, token];
            elements.add(&index[self.absent_axes()..], got, row.lse, bound);
        }
        self.report.failures.extend(elements.failure("lse"));
        self.report.lse = Some(elements.worst);
    }
}

/// The checks on single values.
#[derive(Default)]
struct Elements {
    count: usize,
    wrong: usize,
    worst: f64,
    worst_in_words: String,
}

impl Elements {
    fn add(&mut self, index: &[usize], got: f64, exact: f64, bound: f64) {
        let share = if got == exact || (got.is_nan() && exact.is_nan()) {
            0.0
        } else if got.is_finite() && exact.is_finite() && !bound.is_nan() {
            (got - exact).abs() / bound
        } else {
            f64::INFINITY
        };
        self.count += 1;
        self.wrong += usize::from(share > 1.0);
        if share > self.worst.max(1.0) {
            let (got, exact) = (got as f32, exact as f32);
            self.worst_in_words = format!("{index:?} is {got:?} but should be {exact:?}");
            if exact.is_finite() {
                self.worst_in_words += &format!(" within {bound:.1e}");
            }
        }
        self.worst = self.worst.max(share);
    }

    fn failure(&self, tensor: &str) -> Option<String> {
        let Elements { count, wrong, .. } = self;
        let worst = &self.worst_in_words;
        (*wrong > 0).then(|| format!("{tensor}{worst} ({wrong} of {count} values are wrong)"))
    }
}

/// The checks on the whole tensor. Each value adds its own row's `eps` to the bounds.
#[derive(Default)]
struct Sums {
    count: usize,
    distinct: HashSet<u64>,
    squared_error: f64,
    squared_norm_bound: f64,
    error_along_reference: f64,
    bias_bound: f64,
}

impl Sums {
    fn add(&mut self, got: f64, exact: f64, eps: f64) {
        self.count += 1;
        if self.distinct.len() < BIAS_NEEDS_DISTINCT_VALUES {
            self.distinct.insert(exact.to_bits());
        }
        self.squared_error += (got - exact).powi(2);
        self.squared_norm_bound += (eps * exact).powi(2);
        self.error_along_reference += (got - exact) * exact;
        self.bias_bound += eps / 8.0 * exact * exact;
    }

    fn norm(&self) -> Option<f64> {
        (self.count >= NORM_NEEDS_VALUES)
            .then(|| (self.squared_error / self.squared_norm_bound).sqrt())
    }

    fn bias(&self) -> Option<f64> {
        (self.distinct.len() >= BIAS_NEEDS_DISTINCT_VALUES)
            .then(|| self.error_along_reference.abs() / self.bias_bound)
    }
}

#[cfg(test)]
mod tests;
