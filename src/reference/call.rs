//! The meaning of a call, step by step.

use ndarray::{Array1, Array2};

use super::{Row, Values};
use crate::{Inputs, Options, Result, Tensor};

/// A valid call.
pub(super) struct Call<'a> {
    tensors: Inputs<Values<'a>>,
    options: &'a Options,
    scale: f64,
    kv_lens: Option<Vec<usize>>,
    query_starts: Option<Vec<usize>>,
    key_starts: Option<Vec<usize>>,
    slopes: Option<Array1<f64>>,
    sinks: Option<Array1<f64>>,
}

/// One query and head.
pub(super) struct Query {
    pub sequence: usize,
    pub kv_head: usize,
    /// Where it is in `q`.
    index: [usize; 3],
    /// Its number among its sequence's `len_q` queries.
    i: usize,
    len_q: usize,
}

impl<'a> Call<'a> {
    pub fn new(inputs: &Inputs<Tensor<'a>>, options: &'a Options) -> Result<Self> {
        let tensors = inputs.try_map(Values::new)?;
        let vector = |tensor: &Option<Values<'_>>| tensor.as_ref().map(|t| t.row([0; 3]));
        let counts = |tensor| vector(tensor).map(|v| v.iter().map(|&n| n as usize).collect());
        let head_dim = tensors.q.shape()[3] as f64;
        Ok(Call {
            options,
            scale: options.scale.map_or(1.0 / head_dim.sqrt(), f64::from),
            kv_lens: counts(&tensors.kv_lens),
            query_starts: counts(&tensors.cu_seqlens_q),
            key_starts: counts(&tensors.cu_seqlens_k),
            slopes: vector(&tensors.alibi_slopes),
            sinks: vector(&tensors.sinks),
            tensors,
        })
    }

    pub fn row_count(&self) -> usize {
        self.tensors.q.shape()[..3].iter().product()
    }

    pub fn query(&self, row: usize) -> Query {
        let [_, tokens, heads, _] = self.tensors.q.shape();
        let index @ [batch, token, head] =
            [row / heads / tokens, row / heads % tokens, row % heads];
        let (sequence, i, len_q) = match &self.query_starts {
            None => (batch, token, tokens),
            Some(starts) => {
                let b = starts.partition_point(|&start| start <= token) - 1;
                (b, token - starts[b], starts[b + 1] - starts[b])
            }
        };
        Query {
            sequence,
            kv_head: head / (heads / self.tensors.k.shape()[2]),
            index,
            i,
            len_q,
        }
    }

    /// One sequence's valid keys and values, a row each.
    pub fn keys_and_values(&self, sequence: usize, head: usize) -> (Array2<f64>, Array2<f64>) {
        let Inputs { k, v, .. } = &self.tensors;
        let tokens = k.shape()[1];
        let len_k = match (&self.kv_lens, &self.key_starts) {
            (Some(lengths), _) => lengths[sequence],
            (None, Some(starts)) => starts[sequence + 1] - starts[sequence],
            (None, None) => tokens,
        };
        let pages = (self.tensors.block_table.as_ref()).map(|table| table.row([0, 0, sequence]));
        let place = |j: usize| match (&pages, &self.key_starts) {
            (Some(pages), _) => [pages[j / tokens] as usize, j % tokens, head],
            (None, Some(starts)) => [0, starts[sequence] + j, head],
            (None, None) => [sequence, j, head],
        };
        let gather = |tensor: &Values<'_>| {
            let mut rows = Array2::zeros((len_k, tensor.shape()[3]));
            for (j, mut row) in rows.outer_iter_mut().enumerate() {
                row.assign(&tensor.row(place(j)));
            }
            rows
        };
        (gather(k), gather(v))
    }

    pub fn attend(&self, query: &Query, k: &Array2<f64>, v: &Array2<f64>) -> Row {
        let scores = self.visible_scores(query, k);
        let sink = (self.sinks.as_ref()).map_or(f64::NEG_INFINITY, |sinks| sinks[query.index[2]]);
        let mut row = Row {
            index: query.index,
            out: Array1::zeros(v.ncols()),
            magnitude: Array1::zeros(v.ncols()),
            lse: sink,
            top_score: 0.0,
        };
        if scores.iter().all(|&(_, score)| score == f64::NEG_INFINITY) {
            return row;
        }
        row.top_score = scores.iter().fold(f64::NAN, |top, &(_, s)| top.max(s));
        let shift = row.top_score.max(sink);
        let mut denominator = (sink - shift).exp();
        let (mut out, mut magnitude) = (vec![0.0; v.ncols()], vec![0.0; v.ncols()]);
        for (j, score) in scores {
            let weight = (score - shift).exp();
            denominator += weight;
            let values = v.row(j).to_slice().expect("rows are contiguous");
            for d in 0..values.len() {
                out[d] += weight * values[d];
                magnitude[d] += weight * values[d].abs();
            }
        }
        row.out = Array1::from(out) / denominator;
        row.magnitude = Array1::from(magnitude) / denominator;
        row.lse = shift + denominator.ln();
        row
    }

    /// Each key that the query sees, with its score.
    fn visible_scores(&self, query: &Query, k: &Array2<f64>) -> Vec<(usize, f64)> {
        let (options, head) = (self.options, query.index[2]);
        let bottom_right = k.nrows() as i128 - query.len_q as i128;
        let position = query.i as i128 + options.query_offset.map_or(bottom_right, i128::from);
        let q = self.tensors.q.row(query.index);
        let mask =
            (self.tensors.mask.as_ref()).map(|mask| mask.row([query.sequence, head, query.i]));
        let mask_at = |j: usize| mask.as_ref().map(|row| row[j % row.len()]);
        let mask_is_boolean = matches!(self.tensors.mask, Some(Values::Bool(_)));

        let is_visible = |&j: &usize| {
            let ahead = j as i128 - position;
            (!mask_is_boolean || mask_at(j) == Some(1.0))
                && (!options.causal || ahead <= 0)
                && options.window_left.is_none_or(|left| -ahead <= left.into())
                && options
                    .window_right
                    .is_none_or(|right| ahead <= right.into())
        };
        let score = |j: usize| {
            let mut score = self.scale * q.dot(&k.row(j));
            if let Some(cap) = options.softcap.map(f64::from) {
                score = cap * (score / cap).tanh();
            }
            if let Some(slopes) = &self.slopes {
                score -= slopes[head] * (position - j as i128).abs() as f64;
            }
            if !mask_is_boolean {
                score += mask_at(j).unwrap_or(0.0);
            }
            (j, score)
        };
        (0..k.nrows()).filter(is_visible).map(score).collect()
    }
}
