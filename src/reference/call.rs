//! The meaning of a call, step by step.

use std::iter::zip;
use std::ops::Range;

use half::{bf16, f16};
use ndarray::{Array1, ArrayViewMut2, ArrayViewMut3};

use super::{Row, Values};
use crate::system::try_collect;
use crate::{DType, Inputs, Options, Result, Tensor};

/// A valid call.
pub(super) struct Call<'a> {
    tensors: Inputs<Values<'a>>,
    options: &'a Options,
    scale: f64,
    query_starts: Option<Vec<f64>>,
    /// The 16-bit type that queries, keys and values are rounded to first, if any.
    pub rounding: Option<DType>,
}

/// One query and head of a sequence.
struct Query {
    /// Where it is in `q`.
    index: [usize; 3],
    sequence: usize,
    kv_head: usize,
    /// Its number among its sequence's queries.
    i: usize,
    position: i128,
    /// `Lk - Lq`.
    first_of_tail: i128,
    /// The keys that the length, the start, causality, the window and its chunk leave it.
    band: Range<usize>,
}

/// For each key of a query's band, a number if the query sees it.
type Seen = Vec<Option<f64>>;

impl<'a> Call<'a> {
    pub fn new(inputs: &Inputs<Tensor<'a>>, options: &'a Options) -> Result<Self> {
        let tensors = inputs.try_map(Values::new)?;
        let head_dim = tensors.q.shape()[3] as f64;
        Ok(Call {
            options,
            scale: options.scale.map_or(1.0 / head_dim.sqrt(), f64::from),
            query_starts: tensors
                .cu_seqlens_q
                .as_ref()
                .map(|t| t.row([0; 3]).to_vec()),
            tensors,
            rounding: None,
        })
    }

    pub fn row_count(&self) -> usize {
        self.tensors.q.shape()[..3].iter().product()
    }

    /// Where a row of that number is in `q`.
    pub fn index(&self, row: usize) -> [usize; 3] {
        let [_, tokens, heads, _] = self.tensors.q.shape();
        [row / heads / tokens, row / heads % tokens, row % heads]
    }

    pub fn kv_head(&self, head: usize) -> usize {
        head / (self.tensors.q.shape()[2] / self.tensors.k.shape()[2])
    }

    /// Completes `rows`, which start as rows of no sequence, and their zeroed
    /// [sums](super::Reference::sums). Neighbours whose bands overlap read each key once.
    pub fn attend(&self, rows: &mut [Row], mut sums: ArrayViewMut3<'_, f64>) -> Result<()> {
        let mut work: Vec<_> = zip(rows, sums.outer_iter_mut())
            .filter_map(|(row, sums)| Some((self.query(row.index)?, row, sums)))
            .collect();
        let share_keys = |a: &Query, b: &Query| {
            (a.sequence, a.kv_head) == (b.sequence, b.kv_head) && b.band.start < a.band.end
        };
        (work.chunk_by_mut(|a, b| share_keys(&a.0, &b.0)))
            .try_for_each(|neighbours| self.attend_together(neighbours))
    }

    /// The queries have one sequence and K/V head, and rising positions.
    fn attend_together(
        &self,
        work: &mut [(Query, &mut Row, ArrayViewMut2<'_, f64>)],
    ) -> Result<()> {
        let (first, last) = (&work[0].0, &work[work.len() - 1].0);
        let (sequence, kv_head) = (first.sequence, first.kv_head);
        let keys = first.band.start..last.band.end;
        // Only the first query that sees a key reads it, or its page number.
        let read = |tensor: &Values<'_>, scales: &Option<Values<'_>>, j| {
            let scale = scales.as_ref().map(|s| s.get([0, 0, sequence, kv_head]));
            let row = tensor.row(self.place(sequence, j, kv_head));
            self.rounded(row * scale.unwrap_or(1.0))
        };
        let Inputs {
            k,
            v,
            k_scale,
            v_scale,
            ..
        } = &self.tensors;

        let mut scores =
            (work.iter().map(|(query, ..)| self.mask_terms(query))).collect::<Result<Vec<_>>>()?;
        let queries: Vec<_> = (work.iter())
            .map(|(query, ..)| self.read_query(query.index))
            .collect();
        for j in keys.clone() {
            let mut key = None;
            for (((query, ..), q), scores) in zip(zip(&*work, &queries), &mut scores) {
                if let Some(score) = query.at(j, scores) {
                    let key = key.get_or_insert_with(|| read(k, k_scale, j));
                    *score += self.score(query, j, q.dot(key));
                }
            }
        }

        let denominators: Vec<_> = zip(&mut *work, &mut scores)
            .map(|((_, row, _), scores)| self.exponentiate(row, scores))
            .collect();
        let mut weights = scores;
        let mut totals: Vec<_> = (work.iter_mut())
            .map(|(query, _, sums)| (&*query, sums.as_slice_mut().expect("rows are contiguous")))
            .collect();
        for j in keys {
            let mut value = None;
            for ((query, sums), weights) in zip(&mut totals, &mut weights) {
                if let Some(&mut weight) = query.at(j, weights) {
                    let value = value.get_or_insert_with(|| read(v, v_scale, j).to_vec());
                    let (out, magnitude) = sums.split_at_mut(value.len());
                    for d in 0..value.len() {
                        out[d] += weight * value[d];
                        magnitude[d] += weight * value[d].abs();
                    }
                }
            }
        }
        for ((_, _, sums), denominator) in zip(work, denominators) {
            *sums /= denominator;
        }
        Ok(())
    }

    fn rounded(&self, row: Array1<f64>) -> Array1<f64> {
        match self.rounding {
            None => row,
            Some(DType::Bf16) => row.mapv_into(|x| bf16::from_f32(x as f32).into()),
            Some(_) => row.mapv_into(|x| f16::from_f32(x as f32).into()),
        }
    }

    /// A row is rounded in units that put its largest magnitude near the top of `f16`'s range.
    fn read_query(&self, index: [usize; 3]) -> Array1<f64> {
        let row = self.tensors.q.row(index);
        let largest = row.fold(0.0, |most, x| x.abs().max(most));
        let unit = (largest.log2().floor() - 14.0).exp2();
        match self.tensors.q {
            Values::F32(_) if unit.is_normal() => self.rounded(row / unit) * unit,
            _ => row,
        }
    }

    /// `None` for a row of `q` that belongs to no sequence.
    fn query(&self, index @ [batch, token, head]: [usize; 3]) -> Option<Query> {
        let (sequence, i, len_q) = match &self.query_starts {
            None => (batch, token, self.tensors.q.shape()[1]),
            Some(starts) => {
                let b = starts.partition_point(|&start| start <= token as f64) - 1;
                let (start, end) = (starts[b] as usize, *starts.get(b + 1)? as usize);
                (b, token - start, end - start)
            }
        };
        let entry = |table: &Option<Values<'_>>| Some(table.as_ref()?.entry(sequence) as usize);
        let len_q = entry(&self.tensors.q_lens).unwrap_or(len_q);
        if i >= len_q {
            return None;
        }
        let (options, len_k) = (self.options, self.len_k(sequence) as i128);
        let bottom_right = len_k - len_q as i128;
        let position = i as i128 + options.query_offset.map_or(bottom_right, i128::from);
        let most_ahead = (options.causal.then_some(0)).or(options.window_right);
        let mut start = (options.window_left).map_or(0, |left| position - i128::from(left));
        let mut end = most_ahead.map_or(len_k, |right| position + i128::from(right) + 1);
        let first_key = entry(&self.tensors.kv_starts).unwrap_or(0) as i128;
        if let Some(chunk) = options.chunk.map(i128::from) {
            let own_first = first_key + (position - first_key).div_euclid(chunk) * chunk;
            (start, end) = (start.max(own_first), end.min(own_first + chunk));
        }
        let end = end.clamp(0, len_k);
        Some(Query {
            index,
            sequence,
            kv_head: self.kv_head(head),
            i,
            position,
            first_of_tail: bottom_right,
            band: start.max(first_key).min(end) as usize..end as usize,
        })
    }

    fn len_k(&self, sequence: usize) -> usize {
        match (&self.tensors.kv_lens, &self.tensors.cu_seqlens_k) {
            (Some(lengths), _) => lengths.entry(sequence) as usize,
            (None, Some(starts)) => (starts.entry(sequence + 1) - starts.entry(sequence)) as usize,
            (None, None) => self.tensors.k.shape()[1],
        }
    }

    /// Where a sequence's key `j` is in `k` and `v`.
    fn place(&self, sequence: usize, j: usize, head: usize) -> [usize; 3] {
        let tokens = self.tensors.k.shape()[1];
        match (&self.tensors.block_table, &self.tensors.cu_seqlens_k) {
            (Some(table), _) => {
                let page = table.get([0, 0, sequence, j / tokens]);
                [page as usize, j % tokens, head]
            }
            (None, Some(starts)) => [0, starts.entry(sequence) as usize + j, head],
            (None, None) => [sequence, j, head],
        }
    }

    /// Whether the block mask and the tail mask keep key `j`.
    fn patterns_keep(&self, query: &Query, j: usize) -> bool {
        let (b, h, i) = (query.sequence, query.index[2], query.i);
        let blocks = self
            .tensors
            .block_mask
            .as_ref()
            .zip(self.options.mask_block);
        let block_keeps = |(mask, [r, c]): (&Values<'_>, [u64; 2])| {
            mask.get([b, h, (i as u64 / r) as usize, (j as u64 / c) as usize]) == 1.0
        };
        let t = usize::try_from(j as i128 - query.first_of_tail).ok();
        let tail = self.tensors.tail_mask.as_ref().zip(t);
        blocks.is_none_or(block_keeps) && tail.is_none_or(|(mask, t)| mask.get([0, b, i, t]) == 1.0)
    }

    /// What the mask adds to each score.
    fn mask_terms(&self, query: &Query) -> Result<Seen> {
        let at = |j| [query.sequence, query.index[2], query.i, j];
        let term = |j| match &self.tensors.mask {
            _ if !self.patterns_keep(query, j) => None,
            None => Some(0.0),
            Some(mask @ Values::Bool(_)) => (mask.get(at(j)) == 1.0).then_some(0.0),
            Some(mask) => Some(mask.get(at(j))),
        };
        try_collect(query.band.len(), query.band.clone().map(term))
    }

    /// The score of key `j`, before the mask.
    fn score(&self, query: &Query, j: usize, dot: f64) -> f64 {
        let mut score = self.scale * dot;
        if let Some(cap) = self.options.softcap.map(f64::from) {
            score = cap * (score / cap).tanh();
        }
        if let Some(slopes) = &self.tensors.alibi_slopes {
            let slope = slopes.get([0, 0, query.sequence, query.index[2]]);
            score -= slope * (query.position - j as i128).abs() as f64;
        }
        score
    }

    /// Turns a row's scores into weights, and returns what to divide them by.
    fn exponentiate(&self, row: &mut Row, scores: &mut Seen) -> f64 {
        let sinks = self.tensors.sinks.as_ref();
        let sink = sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.entry(row.index[2]));
        if scores.iter().flatten().all(|&s| s == f64::NEG_INFINITY) {
            scores.clear();
            row.lse = sink;
            return 1.0;
        }
        row.top_score = scores.iter().flatten().copied().fold(f64::NAN, f64::max);
        let shift = row.top_score.max(sink);
        let mut denominator = (sink - shift).exp();
        for score in scores.iter_mut().flatten() {
            *score = (*score - shift).exp();
            denominator += *score;
        }
        row.lse = shift + denominator.ln();
        denominator
    }
}

impl Query {
    /// Key `j`'s number, if this query sees that key.
    fn at<'s>(&self, j: usize, seen: &'s mut Seen) -> Option<&'s mut f64> {
        seen.get_mut(j.checked_sub(self.band.start)?)?.as_mut()
    }
}
