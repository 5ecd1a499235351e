//! The kernel for a few queries. The lanes of a vector run along the head size.
//!
//! Its speed is that of memory, so it reads K and V in place, once for all the queries of a K/V
//! head. A block takes each tile of keys through several heads, which mostly lie side by side.

use std::ops::Range;

use super::bias::{self, BIAS_STRIDE, Effect, HIDDEN};
use super::block::Block;
use super::format::{Format, load, span, with_format};
use super::partial::{self, Totals, partial_len};
use super::prefetch::prefetch_bytes;
use super::scratch::{self, carve, whole_lines};
use super::sequence::{HeadTile, Tile};
use super::simd::math::{EXP2, log_weight, origin};
use super::simd::{Simd, vectorized};
use crate::DType;
use crate::kernels::args::AttentionArgs;

/// The most rows of a K/V head that the kernel takes.
pub(super) const MAX_DECODE_ROWS: usize = 24;

const TILE_KEYS: usize = 64;
/// So many queries share each vector of K or V that is loaded and converted.
const GROUP_QUERIES: usize = 4;

/// Calls a product with its type and its number of queries as constants.
macro_rules! specialize {
    ($product:ident, $dtype:expr, $queries:expr, $($argument:expr),*) => {
        with_format!($dtype, T => match $queries {
            4 => $product::<S, T, 4>($($argument),*),
            3 => $product::<S, T, 3>($($argument),*),
            2 => $product::<S, T, 2>($($argument),*),
            _ => $product::<S, T, 1>($($argument),*),
        })
    };
}

struct Decode<'a, S> {
    simd: S,
    block: &'a Block<'a>,
    /// `[query][key]`, and then the weights in their place.
    scores: &'a mut [f32],
    bias: &'a mut [f32],
    /// A tile of K or V that cannot be used where it lies.
    staged: &'a mut [f32],
}

/// What one step of the online softmax reads.
struct Step<'a> {
    kv_head: usize,
    keys: Range<usize>,
    k: HeadTile<'a>,
    v: HeadTile<'a>,
    next_k: HeadTile<'a>,
}

fn buffer_sizes(args: &AttentionArgs, queries: usize) -> [usize; 4] {
    let widest = whole_lines(args.head_dim.max(args.head_dim_v) as usize);
    [
        queries * whole_lines(args.head_dim as usize),
        MAX_DECODE_ROWS * TILE_KEYS,
        MAX_DECODE_ROWS * BIAS_STRIDE,
        TILE_KEYS.min(args.sequences.len_k as usize) * widest,
    ]
}

pub(super) fn scratch_len(args: &AttentionArgs, queries: usize) -> usize {
    scratch::total(&buffer_sizes(args, queries))
}

/// Writes the partial results of a block.
pub(super) fn attend<S: Simd>(
    simd: S,
    block: &Block<'_>,
    keys: Range<usize>,
    scratch: &mut [f32],
    results: &mut [f32],
) {
    let (args, rows) = (block.args(), block.rows.len());
    let [q, scores, bias, staged] = carve(scratch, buffer_sizes(args, block.query_count()));
    let (q_stride, len) = (whole_lines(args.head_dim as usize), partial_len(args));
    let starts = q
        .chunks_exact_mut(q_stride)
        .zip(results.chunks_exact_mut(len));
    vectorized!(
        simd,
        for (query, (q, result)) in block.queries().zip(starts) {
            block.q(query).read(simd, block.scaling.query, q);
            partial::clear(result);
        }
    );
    let mut kernel = Decode {
        simd,
        block,
        scores: &mut scores[..rows * TILE_KEYS],
        bias: &mut bias[..rows * BIAS_STRIDE],
        staged,
    };
    let tile_from = |start: usize| start..keys.end.min(start + TILE_KEYS);
    for tile in keys.clone().step_by(TILE_KEYS).map(tile_from) {
        let (k, v) = (block.k(tile.clone()), block.v(tile.clone()));
        let following = block.k(tile_from(tile.end));
        let states = q
            .chunks_exact(rows * q_stride)
            .zip(results.chunks_exact_mut(rows * len));
        for (kv_head, (q, results)) in block.kv_heads.clone().zip(states) {
            let step = Step {
                kv_head,
                keys: tile.clone(),
                k: k.head(kv_head),
                v: v.head(kv_head),
                next_k: match kv_head + 1 < block.kv_heads.end {
                    true => k.head(kv_head + 1),
                    false => following.head(block.kv_heads.start),
                },
            };
            kernel.attend_tile(&step, q, results);
        }
    }
}

impl<S: Simd> Decode<'_, S> {
    fn attend_tile(&mut self, step: &Step<'_>, q: &[f32], results: &mut [f32]) {
        let rows = (step.kv_head, &self.block.rows);
        let effect = bias::fill(self.simd, self.block, rows, &step.keys, self.bias);
        if effect == Effect::HidesAll {
            return;
        }
        self.multiply_keys(step, q);
        let rescale = self.softmax(effect, step.keys.len(), results);
        let guarded = effect.may_hide() && self.hides_non_finite(step.v);
        self.multiply_values(step, guarded, &rescale, results);
        if guarded {
            let len = partial_len(self.block.args());
            bias::add_non_finite(
                step.v,
                0..step.keys.len(),
                self.bias,
                &mut |row, i, value| {
                    results[row * len + i] += value;
                },
            );
        }
    }

    /// Groups of rows, as equal as they can be.
    fn groups(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        let rows = self.block.rows.len();
        let size = rows.div_ceil(rows.div_ceil(GROUP_QUERIES));
        (0..rows)
            .step_by(size)
            .map(move |start| start..rows.min(start + size))
    }

    /// Converts a tile to rows of whole vectors, which are valid until the next use of `staged`.
    fn stage(&mut self, tile: HeadTile<'_>, finite_only: bool) -> Tile {
        let (simd, width) = (self.simd, tile.head_dim().next_multiple_of(S::LANES));
        let staged = &mut self.staged[..tile.keys() * width];
        let rows = staged.chunks_exact_mut(width).enumerate();
        vectorized!(
            simd,
            for (key, row) in rows {
                tile.row(key).read(simd, 1.0, row);
            }
        );
        if finite_only {
            for value in staged.iter_mut() {
                *value = if value.is_finite() { *value } else { 0.0 };
            }
        }
        // SAFETY: both callers drop the tile before they return, and leave `staged` alone till then.
        unsafe { Tile::over(staged, width) }
    }

    /// `scores = Q K'`.
    fn multiply_keys(&mut self, step: &Step<'_>, q: &[f32]) {
        let (staged, mut k) = (self.stage_unless_whole(step.k, false), step.k);
        if let Some(staged) = &staged {
            k = staged.head(0);
        }
        let q_stride = whole_lines(k.head_dim());
        let mut ahead = Some(step.v);
        for rows in self.groups() {
            let q = &q[rows.start * q_stride..];
            let scores = &mut self.scores[rows.start * TILE_KEYS..];
            specialize!(
                dot_keys,
                k.dtype(),
                rows.len(),
                self.simd,
                q,
                k,
                ahead.take(),
                scores
            );
        }
    }

    #[inline(always)]
    fn stage_unless_whole(&mut self, tile: HeadTile<'_>, finite_only: bool) -> Option<Tile> {
        (finite_only || !tile.is_whole_vectors(S::LANES)).then(|| self.stage(tile, finite_only))
    }

    /// Turns the scores into weights, and returns the factors that bring earlier weights into line.
    fn softmax(
        &mut self,
        effect: Effect,
        keys: usize,
        results: &mut [f32],
    ) -> [f32; MAX_DECODE_ROWS] {
        let (simd, block, bias) = (self.simd, self.block, &*self.bias);
        let (to_log2, width) = (block.scaling.to_log2, keys.next_multiple_of(S::LANES));
        let results = results.chunks_exact_mut(partial_len(block.args()));
        let rows = self.scores.chunks_exact_mut(TILE_KEYS).zip(results);
        vectorized!(simd, {
            let mut rescale = [0.0; MAX_DECODE_ROWS];
            for (row, (scores, result)) in rows.enumerate() {
                let (scores, old) = (&mut scores[..width], Totals::of(result));
                let bias = (effect != Effect::None).then_some(&bias[row * BIAS_STRIDE..]);
                bias::apply(simd, block, bias, scores);
                scores[keys..].fill(f32::NEG_INFINITY);
                let mut max = simd.splat(old.max);
                for scores in scores.chunks_exact(S::LANES) {
                    max = simd.max(max, simd.load(scores));
                }
                let max = simd.max_lane(max);
                let (origin, mut sum) = (origin(simd, simd.splat(max)), simd.splat(0.0));
                for scores in scores.chunks_exact_mut(S::LANES) {
                    let weights =
                        simd.exp2(log_weight(simd, simd.load(scores), origin, to_log2), EXP2);
                    simd.store(scores, weights);
                    sum = simd.add(sum, weights);
                }
                let factor = log_weight(simd, simd.splat(old.max), origin, to_log2);
                rescale[row] = simd.max_lane(simd.exp2(factor, EXP2));
                let sum = old.sum * rescale[row] + simd.sum_lanes([sum; 4])[0];
                Totals { max, sum }.store(result);
            }
            rescale
        })
    }

    /// Whether some query must be kept from an infinity or a NaN among the values.
    fn hides_non_finite(&mut self, values: HeadTile<'_>) -> bool {
        let (simd, bias, row) = (
            self.simd,
            &*self.bias,
            &mut self.staged[..values.head_dim()],
        );
        vectorized!(simd, {
            let mut finite = true;
            for key in 0..values.keys() {
                if bias[key..]
                    .iter()
                    .step_by(BIAS_STRIDE)
                    .any(|&b| b == HIDDEN)
                {
                    values.row(key).read(simd, 1.0, row);
                    for value in &*row {
                        finite &= value.is_finite();
                    }
                }
            }
            !finite
        })
    }

    /// `out = out * rescale + weights V`.
    fn multiply_values(
        &mut self,
        step: &Step<'_>,
        finite_only: bool,
        rescale: &[f32],
        results: &mut [f32],
    ) {
        let (staged, mut v) = (self.stage_unless_whole(step.v, finite_only), step.v);
        if let Some(staged) = &staged {
            v = staged.head(0);
        }
        let len = partial_len(self.block.args());
        let mut ahead = Some(step.next_k);
        for rows in self.groups() {
            let update = Update {
                weights: &self.scores[rows.start * TILE_KEYS..],
                rescale: &rescale[rows.start..],
                out: &mut results[rows.start * len..],
                out_stride: len,
            };
            specialize!(
                sum_values,
                v.dtype(),
                rows.len(),
                self.simd,
                v,
                ahead.take(),
                update
            );
        }
    }
}

/// Prefetches some of the lines of a row that will be needed next.
#[inline(always)]
fn prefetch_row(tile: Option<HeadTile<'_>>, key: usize) {
    if let Some(tile) = tile.filter(|tile| key < tile.keys()) {
        prefetch_bytes(tile.first(key), tile.row(key).bytes());
    }
}

/// How many sums each of a group's queries has in registers at a time.
const fn breadth<S: Simd>(queries: usize) -> usize {
    if queries <= S::REGISTER_QUERIES { 4 } else { 2 }
}

/// The dot products of `QUERIES` queries with a tile of keys, four keys at a time.
fn dot_keys<S: Simd, T: Format, const QUERIES: usize>(
    simd: S,
    q: &[f32],
    k: HeadTile<'_>,
    ahead: Option<HeadTile<'_>>,
    scores: &mut [f32],
) {
    assert!(k.dtype() == T::DTYPE && k.is_whole_vectors(S::LANES));
    let q_stride = whole_lines(k.head_dim());
    let (q, scores) = (
        q[..QUERIES * q_stride].as_ptr(),
        &mut scores[..QUERIES * TILE_KEYS],
    );
    vectorized!(
        simd,
        for first in (0..k.keys()).step_by(4) {
            let mut rows = [k.first(first); 4];
            for (i, row) in rows.iter_mut().enumerate() {
                *row = k.first((first + i).min(k.keys() - 1));
                prefetch_row(ahead, first + i);
            }
            let mut sums = [[simd.splat(0.0); 4]; QUERIES];
            let (span, span_bytes) = span::<S, T>();
            let breadth = const { breadth::<S>(QUERIES) };
            for pass in 0..4 / breadth {
                for number in 0..k.head_dim() / span {
                    let (q, offset) = (q.wrapping_add(number * span), number * span_bytes);
                    for start in (0..span / S::LANES).map(|vector| vector * S::LANES) {
                        for i in (0..breadth).map(|i| pass * breadth + i) {
                            // SAFETY: the key is whole spans of this type, and this is one of them.
                            let key = unsafe {
                                load::<S, T>(simd, rows[i].add(offset), start, k.scale())
                            };
                            for (query, sums) in sums.iter_mut().enumerate() {
                                // SAFETY: `q` was checked to hold the queries, each as long as a key.
                                let query =
                                    unsafe { simd.load_f32(q.add(query * q_stride + start)) };
                                sums[i] = simd.mul_add(query, key, sums[i]);
                            }
                        }
                    }
                }
            }
            for (query, &sums) in sums.iter().enumerate() {
                scores[query * TILE_KEYS + first..][..4].copy_from_slice(&simd.sum_lanes(sums));
            }
        }
    )
}

/// The weights of some queries, and the outputs that they add to.
struct Update<'a> {
    weights: &'a [f32],
    rescale: &'a [f32],
    out: &'a mut [f32],
    out_stride: usize,
}

/// Adds a tile's weighted values to the outputs of `QUERIES` queries.
fn sum_values<S: Simd, T: Format, const QUERIES: usize>(
    simd: S,
    v: HeadTile<'_>,
    mut ahead: Option<HeadTile<'_>>,
    mut update: Update<'_>,
) {
    vectorized!(simd, {
        let breadth = const { breadth::<S>(QUERIES) };
        let wide = v.head_dim() - v.head_dim() % (breadth * S::LANES);
        for start in (0..wide).step_by(breadth * S::LANES) {
            match breadth {
                4 => sum_columns::<S, T, QUERIES, 4>(simd, v, start, ahead.take(), &mut update),
                _ => sum_columns::<S, T, QUERIES, 2>(simd, v, start, ahead.take(), &mut update),
            }
        }
        for start in (wide..v.head_dim()).step_by(S::LANES) {
            sum_columns::<S, T, QUERIES, 1>(simd, v, start, ahead.take(), &mut update);
        }
    })
}

#[inline(always)]
fn sum_columns<S: Simd, T: Format, const QUERIES: usize, const VECTORS: usize>(
    simd: S,
    v: HeadTile<'_>,
    start: usize,
    ahead: Option<HeadTile<'_>>,
    update: &mut Update<'_>,
) {
    assert!(v.dtype() == T::DTYPE && v.is_whole_vectors(S::LANES));
    assert!(start + VECTORS * S::LANES <= v.head_dim() && v.keys() <= TILE_KEYS);
    // This changes nothing, but shows the compiler which vectors share a block.
    let start = start / (VECTORS * S::LANES) * (VECTORS * S::LANES);
    let weights = &update.weights[..QUERIES * TILE_KEYS];
    let mut sums = [[simd.splat(0.0); VECTORS]; QUERIES];
    for key in 0..v.keys() {
        prefetch_row(ahead, key);
        for i in 0..VECTORS {
            // SAFETY: the row is contiguous, has this type, and was checked to hold the vectors.
            let values =
                unsafe { load::<S, T>(simd, v.first(key), start + i * S::LANES, v.scale()) };
            for (query, sums) in sums.iter_mut().enumerate() {
                sums[i] = simd.mul_add(
                    simd.splat(weights[query * TILE_KEYS + key]),
                    values,
                    sums[i],
                );
            }
        }
    }
    for (query, sums) in sums.iter().enumerate() {
        let rescale = simd.splat(update.rescale[query]);
        let out = &mut update.out[query * update.out_stride + start..][..VECTORS * S::LANES];
        for (out, &sum) in out.chunks_exact_mut(S::LANES).zip(sums) {
            simd.store(out, simd.mul_add(simd.load(out), rescale, sum));
        }
    }
}
