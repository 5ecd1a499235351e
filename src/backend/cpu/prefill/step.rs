//! One step of the online softmax, in which a panel of queries meets the staged tile.

use std::ops::Range;

use super::{Panel, Prefill, Shape};
use crate::backend::cpu::bias::{self, BIAS_STRIDE, Effect};
use crate::backend::cpu::product::{Product, Vector};
use crate::backend::cpu::sequence::HeadTile;
use crate::backend::cpu::simd::math::{EXP2, log_weight, origin, transpose};
use crate::backend::cpu::simd::{Simd, vectorized};

/// Bounds on [`Simd::REGISTER_ROWS`] and [`Simd::PANEL_VECTORS`], which cannot size arrays.
const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;

/// A value for each query of a panel.
type PerQuery<P> = [Vector<P>; MAX_VECTORS];

impl<P: Product> Prefill<'_, P> {
    pub(super) fn step(&mut self, mut panel: Panel<'_>, tile: &Range<usize>, values: HeadTile<'_>) {
        let keys = Self::seen(self.block, &panel.rows, tile);
        if keys.is_empty() {
            return;
        }
        let (simd, rows) = (
            self.product.simd(),
            (self.block.kv_heads.start, &panel.rows),
        );
        let effect = bias::fill(simd, self.block, rows, &keys, self.bias);
        if effect == Effect::HidesAll
            || (effect == Effect::ZeroesAll && self.all_are_finite(&panel, tile.len()))
        {
            return;
        }
        let keys = keys.start - tile.start..keys.end - tile.start;
        self.multiply_keys(&panel, &keys);
        self.apply_bias(effect, keys.len());
        let rescale = self.softmax(&mut panel, keys.len());
        if effect.may_hide() && !self.values_are_finite(values.keys()) {
            self.multiply_non_finite_values(&mut panel, keys, rescale, values);
        } else {
            self.multiply_values(&mut panel, &keys, rescale);
        }
    }

    /// `scores = K Q`.
    fn multiply_keys(&mut self, panel: &Panel<'_>, keys: &Range<usize>) {
        let (product, simd, shape) = (self.product, self.product.simd(), self.shape);
        let (k, q) = (&self.k[keys.start * shape.k_stride..], &*panel.q);
        let upcoming = &mut *self.upcoming;
        let scores = &mut self.scores[..keys.len().next_multiple_of(Self::ROWS) * Self::PANEL];
        vectorized!(
            product,
            for (i, scores) in scores
                .chunks_exact_mut(Self::ROWS * Self::PANEL)
                .enumerate()
            {
                upcoming.step();
                let k = &k[i * Self::ROWS * shape.k_stride..];
                let sums = Self::multiply(product, k, [shape.k_stride, 1], q, shape.depth);
                for (i, scores) in scores.chunks_exact_mut(Self::LANES).enumerate() {
                    simd.store(scores, sums[i / Self::VECTORS][i % Self::VECTORS]);
                }
            }
        )
    }

    fn apply_bias(&mut self, effect: Effect, keys: usize) {
        let (simd, block) = (self.product.simd(), self.block);
        let bias = (effect != Effect::None).then(|| {
            let size = [Self::PANEL, keys.next_multiple_of(Self::LANES)];
            let to = (&mut *self.transposed_bias, Self::PANEL);
            transpose(simd, size, (self.bias, BIAS_STRIDE), to);
            &*self.transposed_bias
        });
        let scores = &mut self.scores[..keys * Self::PANEL];
        vectorized!(simd, bias::apply(simd, block, bias, scores))
    }

    /// Turns the scores into weights, and returns the factors that bring earlier weights into line.
    fn softmax(&mut self, panel: &mut Panel<'_>, keys: usize) -> PerQuery<P> {
        let (product, simd) = (self.product, self.product.simd());
        let (to_log2, words) = (self.block.scaling.to_log2, keys.div_ceil(P::PER_WORD));
        let scores = &mut self.scores[..words * P::PER_WORD * Self::PANEL];
        scores[keys * Self::PANEL..].fill(f32::NEG_INFINITY);
        vectorized!(product, {
            let old_max = Self::load(simd, panel.max);
            let mut max = old_max;
            for scores in scores.chunks_exact(Self::PANEL) {
                let scores = Self::load(simd, scores);
                for i in 0..Self::VECTORS {
                    max[i] = simd.max(max[i], scores[i]);
                }
            }
            let [mut origins, mut sums, mut rescale] = [[simd.splat(0.0); MAX_VECTORS]; 3];
            for i in 0..Self::VECTORS {
                origins[i] = origin(simd, max[i]);
            }
            for word in 0..words {
                let even = Self::load(simd, &scores[word * P::PER_WORD * Self::PANEL..]);
                let odd = Self::load(
                    simd,
                    &scores[((word + 1) * P::PER_WORD - 1) * Self::PANEL..],
                );
                let weights = &mut scores[word * Self::PANEL..][..Self::PANEL];
                for (i, weights) in weights.chunks_exact_mut(Self::LANES).enumerate() {
                    let even = log_weight(simd, even[i], origins[i], to_log2);
                    let odd = log_weight(simd, odd[i], origins[i], to_log2);
                    simd.store(weights, product.weigh([even, odd], &mut sums[i]));
                }
            }
            for i in 0..Self::VECTORS {
                rescale[i] = simd.exp2(log_weight(simd, old_max[i], origins[i], to_log2), EXP2);
                let sum = &mut panel.sum[i * Self::LANES..];
                simd.store(sum, simd.mul_add(simd.load(sum), rescale[i], sums[i]));
                simd.store(&mut panel.max[i * Self::LANES..], max[i]);
            }
            rescale
        })
    }

    /// `out = out * rescale + V' weights`.
    fn multiply_values(
        &mut self,
        panel: &mut Panel<'_>,
        keys: &Range<usize>,
        rescale: PerQuery<P>,
    ) {
        let (product, simd, shape) = (self.product, self.product.simd(), self.shape);
        let v = &self.v[keys.start / P::PER_WORD * shape.v_stride..];
        let (weights, words) = (&*self.scores, keys.len().div_ceil(P::PER_WORD));
        let upcoming = &mut *self.upcoming;
        let out = &mut panel.out[..shape.head_dim_v.next_multiple_of(Self::ROWS) * Self::PANEL];
        vectorized!(
            product,
            for (i, out) in out.chunks_exact_mut(Self::ROWS * Self::PANEL).enumerate() {
                upcoming.step();
                let v = &v[i * Self::ROWS..];
                let sums = Self::multiply(product, v, [1, shape.v_stride], weights, words);
                for (i, out) in out.chunks_exact_mut(Self::LANES).enumerate() {
                    let (row, vector) = (i / Self::VECTORS, i % Self::VECTORS);
                    simd.store(
                        out,
                        simd.mul_add(simd.load(out), rescale[vector], sums[row][vector]),
                    );
                }
            }
        )
    }

    fn all_are_finite(&mut self, panel: &Panel<'_>, keys: usize) -> bool {
        let (
            product,
            Shape {
                depth, k_stride, ..
            },
        ) = (self.product, self.shape);
        let look = || is_finite(product, &self.k[..keys * k_stride], k_stride, depth);
        let q = &panel.q[..depth * Self::PANEL];
        *self.k_is_finite.get_or_insert_with(look)
            && self.values_are_finite(keys)
            && is_finite(product, q, q.len(), q.len())
    }

    fn values_are_finite(&mut self, keys: usize) -> bool {
        let (product, shape) = (self.product, self.shape);
        let v = &self.v[..keys.div_ceil(P::PER_WORD) * shape.v_stride];
        let look = || is_finite(product, v, shape.v_stride, shape.head_dim_v);
        *self.v_is_finite.get_or_insert_with(look)
    }

    /// [`multiply_values`](Self::multiply_values) that keeps NaN from the queries that don't see it.
    #[cold]
    fn multiply_non_finite_values(
        &mut self,
        panel: &mut Panel<'_>,
        keys: Range<usize>,
        rescale: PerQuery<P>,
        values: HeadTile<'_>,
    ) {
        for word in self.v.iter_mut() {
            *word = f32::from_bits(P::finite_part(word.to_bits()));
        }
        self.multiply_values(panel, &keys, rescale);
        let bias = &self.bias[..panel.rows.len() * BIAS_STRIDE];
        bias::add_non_finite(values, keys, bias, &mut |row, element, value| {
            panel.out[element * Self::PANEL + row] += value;
        });
        self.stage_values(values);
    }

    #[inline(always)]
    fn load(simd: P::Simd, from: &[f32]) -> PerQuery<P> {
        let from = &from[..Self::PANEL];
        let mut vectors = [simd.splat(0.0); MAX_VECTORS];
        for (i, vector) in vectors[..Self::VECTORS].iter_mut().enumerate() {
            *vector = simd.load(&from[i * Self::LANES..]);
        }
        vectors
    }

    /// A register tile of `matrix * panel`, where `panel` is `[depth][query]`, and the matrix's
    /// strides are along its rows and its depth.
    #[inline(always)]
    fn multiply(
        product: P,
        matrix: &[f32],
        [row_stride, depth_stride]: [usize; 2],
        panel: &[f32],
        depth: usize,
    ) -> [PerQuery<P>; MAX_ROWS] {
        let simd = product.simd();
        let matrix = &matrix[..=(Self::ROWS - 1) * row_stride + (depth - 1) * depth_stride];
        let mut sums = [[simd.splat(0.0); MAX_VECTORS]; MAX_ROWS];
        for (step, words) in panel[..depth * Self::PANEL]
            .chunks_exact(Self::PANEL)
            .enumerate()
        {
            let words = Self::load(simd, words);
            for (row, sums) in sums[..Self::ROWS].iter_mut().enumerate() {
                // SAFETY: `matrix` was cut to end at the last row's last step.
                let word = unsafe { *matrix.get_unchecked(row * row_stride + step * depth_stride) };
                for i in 0..Self::VECTORS {
                    sums[i] = product.accumulate(simd.splat(word), words[i], sums[i]);
                }
            }
        }
        sums
    }
}

/// Looks at the first `width` words of each row.
fn is_finite<P: Product>(product: P, rows: &[f32], stride: usize, width: usize) -> bool {
    vectorized!(product, {
        let mut lost = 0;
        for row in rows.chunks_exact(stride) {
            for word in &row[..width] {
                lost |= word.to_bits() ^ P::finite_part(word.to_bits());
            }
        }
        lost == 0
    })
}
