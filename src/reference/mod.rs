//! Plain softmax attention in `f64`, which every back end is judged against.
//!
//! It reads the tensors and options itself and shares no arithmetic with any kernel. It reads no
//! key, value or page number that its rows do not see. Its time follows the pairs that causality
//! and the window leave, and its memory grows linearly with length.
//!
//! ```
//! use waveattn::ndarray::{Array4, arr1};
//! use waveattn::{Inputs, Options, reference};
//!
//! let zeros = Array4::<f32>::zeros([1, 2, 1, 1]);
//! let v = arr1(&[1.0_f32, 3.0]).into_shape_with_order([1, 2, 1, 1])?;
//! let inputs = Inputs::new(&zeros, &zeros, &v);
//! let exact = reference::attention(&inputs, &Options::new().causal(true))?;
//! assert_eq!(exact.out()?.flatten(), arr1(&[1.0, 2.0]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod call;
mod values;

use std::iter::{repeat_n, zip};

use ndarray::{Array3, ArrayD, ArrayViewD, ArrayViewMut3, Axis};
use rayon::prelude::*;

use crate::problem::{Problem, check_indices, lse_shape};
use crate::system::pool;
use crate::system::try_collect;
use crate::{DType, Error, Inputs, Options, Result, Tensor};
use call::Call;
pub(crate) use values::Values;

/// How many rows share the reading of each key and value.
const ROWS_PER_TASK: usize = 32;

/// The exact result of a call, with all that [`accuracy::check`](crate::accuracy::check) needs.
#[derive(Clone, Debug)]
pub struct Reference {
    /// The type whose precision is asked for, and whether keys or values are quantised.
    pub(crate) dtype: DType,
    pub(crate) is_quantised: bool,
    /// For a call of mixed types, the result on its values rounded to that type.
    pub(crate) rounded: Option<Box<Reference>>,
    pub(crate) out_shape: Vec<usize>,
    pub(crate) rows: Vec<Row>,
    /// For each row, its `out` and then the same weighted sum over the values' magnitudes.
    pub(crate) sums: Array3<f64>,
}

/// The result for one query and head.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Batch (0 when packed), token and head.
    pub index: [usize; 3],
    pub lse: f64,
    /// The highest score of a visible key, or 0 if there is none.
    pub top_score: f64,
}

/// Computes every row of a call on tensors in host memory.
///
/// # Errors
/// If the call is invalid, a length or page number included, memory runs out, or no thread can start.
pub fn attention(inputs: &Inputs<Tensor<'_>>, options: &Options) -> Result<Reference> {
    compute(inputs, options, |count| Ok(0..count))
}

/// Computes some rows only, for calls that are too large to check whole. Rows are numbered as they
/// lie in a row-major `out`: row `(b * Lq + i) * Hq + h` is query `i` and head `h` of sequence `b`.
///
/// # Errors
/// As for [`attention`], and if a row does not exist.
pub fn sampled(
    inputs: &Inputs<Tensor<'_>>,
    options: &Options,
    rows: &[usize],
) -> Result<Reference> {
    compute(inputs, options, |count| {
        match rows.iter().find(|&&row| row >= count) {
            Some(row) => Err(Error::value("row", row, format!("out has {count} rows"))),
            None => Ok(rows.iter().copied()),
        }
    })
}

fn compute<Numbers: ExactSizeIterator<Item = usize>>(
    inputs: &Inputs<Tensor<'_>>,
    options: &Options,
    choose_rows: impl FnOnce(usize) -> Result<Numbers>,
) -> Result<Reference> {
    let problem = Problem::new(inputs, options)?;
    check_indices(&problem, inputs)?;
    pool::threads()?;
    let mut call = Call::new(inputs, options)?;
    let chosen = choose_rows(call.row_count())?;
    let sums = filled(&[chosen.len(), 2, problem.args.head_dim_v as usize], 0.0)?;
    let of_no_sequence = |number| Row {
        index: call.index(number),
        lse: f64::NEG_INFINITY,
        top_score: 0.0,
    };
    let mut rows = try_collect(chosen.len(), chosen.map(of_no_sequence))?;
    rows.sort_unstable_by_key(|row| {
        let [batch, token, head] = row.index;
        (batch, call.kv_head(head), token, head)
    });
    rows.dedup_by_key(|row| row.index);
    let mut rounded = None;
    if problem.is_mixed() {
        let rows = try_collect(rows.len(), rows.iter().cloned())?;
        call.rounding = Some(problem.half_type());
        rounded = Some(attend(&problem, &call, rows, filled(sums.shape(), 0.0)?)?.into());
        call.rounding = None;
    }
    let exact = attend(&problem, &call, rows, sums)?;
    Ok(Reference { rounded, ..exact })
}

/// `sums` is zeros, with room for the rows.
fn attend(
    problem: &Problem,
    call: &Call<'_>,
    mut rows: Vec<Row>,
    mut sums: ArrayD<f64>,
) -> Result<Reference> {
    let (args, width) = (&problem.args, problem.args.head_dim_v as usize);
    sums.slice_axis_inplace(Axis(0), (..rows.len()).into());
    let floats = sums.as_slice_mut().expect("it is contiguous");
    (rows.par_chunks_mut(ROWS_PER_TASK))
        .zip(floats.par_chunks_mut(ROWS_PER_TASK * 2 * width))
        .try_for_each(|(rows, floats)| {
            let sums = ArrayViewMut3::from_shape([rows.len(), 2, width], floats);
            call.attend(rows, sums.expect("the sizes are equal"))
        })?;
    Ok(Reference {
        dtype: match problem.is_mixed() {
            true => problem.half_type(),
            false => problem.dtype(),
        },
        is_quantised: args.k_dtype.is_quantised() || args.v_dtype.is_quantised(),
        rounded: None,
        out_shape: problem.out_shape().to_vec(),
        rows,
        sums: sums.into_dimensionality().expect("it has three axes"),
    })
}

impl Reference {
    /// The exact `out`. Rows that were not sampled are NaN.
    ///
    /// # Errors
    /// If it is too large for memory.
    pub fn out(&self) -> Result<ArrayD<f64>> {
        let mut out = filled(&self.out_shape, f64::NAN)?;
        for (row, sums) in zip(&self.rows, self.sums.outer_iter()) {
            values::lane(out.view_mut(), row.index).assign(&sums.row(0));
        }
        Ok(out)
    }

    /// The exact `lse`. Rows that were not sampled are NaN.
    ///
    /// # Errors
    /// If it is too large for memory.
    pub fn lse(&self) -> Result<ArrayD<f64>> {
        let mut lse = filled(&lse_shape(&self.out_shape), f64::NAN)?;
        for row in &self.rows {
            let [batch, token, head] = row.index;
            values::lane(lse.view_mut(), [0, batch, head])[token] = row.lse;
        }
        Ok(lse)
    }

    /// Puts another program's `out` in place of this one's. The accuracy bounds stay as they are, and
    /// so does the distance to the result on rounded values.
    ///
    /// # Errors
    /// If its shape is not that of `out`.
    pub fn with_out(mut self, out: ArrayViewD<'_, f64>) -> Result<Self> {
        expect_shape("expected_out", out.shape(), &self.out_shape)?;
        for (n, row) in self.rows.iter().enumerate() {
            for (d, &new) in values::lane(out.view(), row.index).iter().enumerate() {
                let old = std::mem::replace(&mut self.sums[[n, 0, d]], new);
                if let Some(rounded) = &mut self.rounded {
                    follow(&mut rounded.sums[[n, 0, d]], old, new);
                }
            }
        }
        Ok(self)
    }

    /// Puts another program's `lse` in place of this one's.
    ///
    /// # Errors
    /// If its shape is not that of `lse`.
    pub fn with_lse(mut self, lse: ArrayViewD<'_, f64>) -> Result<Self> {
        expect_shape("expected_lse", lse.shape(), &lse_shape(&self.out_shape))?;
        for (n, row) in self.rows.iter_mut().enumerate() {
            let [batch, token, head] = row.index;
            let new = values::lane(lse.view(), [0, batch, head])[token];
            let old = std::mem::replace(&mut row.lse, new);
            if let Some(rounded) = &mut self.rounded {
                follow(&mut rounded.rows[n].lse, old, new);
            }
        }
        Ok(self)
    }
}

/// Keeps `value` as far from `new` as it was from `old`.
fn follow(value: &mut f64, old: f64, new: f64) {
    *value = new + if old.is_finite() { *value - old } else { 0.0 };
}

/// A broadcast tensor can stand for any size, and `ndarray` aborts when an allocation fails.
fn filled(shape: &[usize], value: f64) -> Result<ArrayD<f64>> {
    let count = shape.iter().copied().fold(1, usize::saturating_mul);
    let values = try_collect(count, repeat_n(value, count))?;
    Ok(ArrayD::from_shape_vec(shape, values).expect("the sizes are equal"))
}

pub(crate) fn expect_shape(name: &'static str, shape: &[usize], needed: &[usize]) -> Result<()> {
    if shape == needed {
        return Ok(());
    }
    let rule = format!("the call's result has shape {needed:?}");
    Err(Error::shape(name, shape, rule))
}
