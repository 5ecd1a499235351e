//! Plain softmax attention in `f64`, which every back end is judged against.
//!
//! It reads the tensors and options itself and shares no arithmetic with any kernel. It works one
//! row at a time, so its memory grows linearly with length.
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

use ndarray::{Array1, ArrayD, ArrayViewD};
use rayon::prelude::*;

use crate::problem::{Problem, check_indices, lse_shape};
use crate::{DType, DeviceId, Error, Inputs, Options, Result, Tensor};
use call::Call;
pub(crate) use values::Values;

/// The exact result of a call, with all that [`accuracy::check`](crate::accuracy::check) needs.
#[derive(Clone, Debug)]
pub struct Reference {
    pub(crate) dtype: DType,
    pub(crate) out_shape: Vec<usize>,
    pub(crate) rows: Vec<Row>,
}

/// The result for one query and head.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Batch (0 when packed), token and head.
    pub index: [usize; 3],
    pub out: Array1<f64>,
    /// The same weighted sum over the values' magnitudes.
    pub magnitude: Array1<f64>,
    pub lse: f64,
    /// The highest score of a visible key, or 0 if there is none.
    pub top_score: f64,
}

/// Computes every row of a call on tensors in host memory.
///
/// # Errors
/// If the call is invalid, a length or page number included, or too large for memory.
pub fn attention(inputs: &Inputs<Tensor<'_>>, options: &Options) -> Result<Reference> {
    let width = inputs.v.layout().shape().last().copied().unwrap_or(0);
    compute(inputs, options, |count| {
        expect_room(&[
            count,
            width.saturating_mul(2).saturating_add(size_of::<Row>()),
        ])?;
        Ok((0..count).collect())
    })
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
            None => Ok(rows.to_vec()),
        }
    })
}

fn compute(
    inputs: &Inputs<Tensor<'_>>,
    options: &Options,
    choose_rows: impl FnOnce(usize) -> Result<Vec<usize>>,
) -> Result<Reference> {
    let problem = Problem::new(inputs, options)?;
    check_indices(&problem, inputs)?;
    let args = &problem.args;
    expect_room(&[args.sequences.len_k, args.head_dim + args.head_dim_v].map(|n| n as usize))?;
    let call = Call::new(inputs, options)?;
    let chosen = choose_rows(call.row_count())?;
    let mut queries: Vec<_> = chosen.into_iter().map(|row| call.query(row)).collect();
    queries.sort_by_key(|query| (query.sequence, query.kv_head));
    let mut rows: Vec<Row> = queries
        .par_chunk_by(|a, b| (a.sequence, a.kv_head) == (b.sequence, b.kv_head))
        .flat_map_iter(|group| {
            let (k, v) = call.keys_and_values(group[0].sequence, group[0].kv_head);
            let attend = |query| call.attend(query, &k, &v);
            group.par_iter().map(attend).collect::<Vec<_>>()
        })
        .collect();
    rows.sort_by_key(|row| row.index);
    rows.dedup_by_key(|row| row.index);
    Ok(Reference {
        dtype: problem.dtype(),
        out_shape: problem.out_shape().to_vec(),
        rows,
    })
}

impl Reference {
    /// The exact `out`. Rows that were not sampled are NaN.
    ///
    /// # Errors
    /// If it is too large for memory.
    pub fn out(&self) -> Result<ArrayD<f64>> {
        expect_room(&self.out_shape)?;
        let mut out = ArrayD::from_elem(&self.out_shape[..], f64::NAN);
        for row in &self.rows {
            values::lane(out.view_mut(), row.index).assign(&row.out);
        }
        Ok(out)
    }

    /// The exact `lse`. Rows that were not sampled are NaN.
    ///
    /// # Errors
    /// If it is too large for memory.
    pub fn lse(&self) -> Result<ArrayD<f64>> {
        expect_room(&lse_shape(&self.out_shape))?;
        let mut lse = ArrayD::from_elem(&lse_shape(&self.out_shape)[..], f64::NAN);
        for row in &self.rows {
            let [batch, token, head] = row.index;
            values::lane(lse.view_mut(), [0, batch, head])[token] = row.lse;
        }
        Ok(lse)
    }

    /// Puts another program's `out` in place of this one's. The accuracy bounds stay as they are.
    ///
    /// # Errors
    /// If its shape is not that of `out`.
    pub fn with_out(mut self, out: ArrayViewD<'_, f64>) -> Result<Self> {
        expect_shape("expected_out", out.shape(), &self.out_shape)?;
        for row in &mut self.rows {
            row.out.assign(&values::lane(out.view(), row.index));
        }
        Ok(self)
    }

    /// Puts another program's `lse` in place of this one's.
    ///
    /// # Errors
    /// If its shape is not that of `lse`.
    pub fn with_lse(mut self, lse: ArrayViewD<'_, f64>) -> Result<Self> {
        expect_shape("expected_lse", lse.shape(), &lse_shape(&self.out_shape))?;
        for row in &mut self.rows {
            let [batch, token, head] = row.index;
            row.lse = values::lane(lse.view(), [0, batch, head])[token];
        }
        Ok(self)
    }
}

/// A broadcast tensor can stand for any size, and a failed allocation would end the program.
fn expect_room(floats: &[usize]) -> Result<()> {
    let bytes = floats
        .iter()
        .copied()
        .fold(size_of::<f64>(), usize::saturating_mul);
    let device = DeviceId::Cpu;
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(bytes);
    // The optimiser would drop an allocation that nothing uses, and call it a success.
    std::hint::black_box(probe);
    reserved.map_err(|_| Error::OutOfMemory { device, bytes })
}

pub(crate) fn expect_shape(name: &'static str, shape: &[usize], needed: &[usize]) -> Result<()> {
    if shape == needed {
        return Ok(());
    }
    let rule = format!("the call's result has shape {needed:?}");
    Err(Error::shape(name, shape, rule))
}
