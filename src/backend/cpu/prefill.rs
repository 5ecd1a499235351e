//! The kernel for many queries. Each lane of a vector is a query.
//!
//! A panel is the queries of a few vectors. Its Q, scores and output are held transposed, so both
//! products broadcast single words of K and V: those need no transposing, any head size fits, and
//! the softmax never works across lanes. Each tile of K and V is staged once for all the panels of
//! a block, which leaves the products blind to types, strides and pages.

use std::ops::Range;

use super::bias::{self, BIAS_STRIDE, Effect};
use super::block::Block;
use super::partial::{Totals, partial_len};
use super::prefetch::Upcoming;
use super::product::{Product, Vector};
use super::scratch::{self, carve, odd_lines, whole_lines};
use super::sequence::{HeadTile, MAX_TILE_KEYS};
use super::simd::math::{EXP2, log_weight, origin, transpose};
use super::simd::{MAX_LANES, Simd, vectorized};
use crate::args::AttentionArgs;

/// Bounds on [`Simd::REGISTER_ROWS`] and [`Simd::PANEL_VECTORS`], which cannot size arrays.
const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;

/// A value for each query of a panel.
type PerQuery<P> = [Vector<P>; MAX_VECTORS];

/// The sizes of the staged tiles, in words.
#[derive(Clone, Copy)]
struct Shape {
    /// Of a query or a key.
    depth: usize,
    k_stride: usize,
    head_dim_v: usize,
    /// The head size of V in whole register tiles, and then in whole lines.
    out_rows: usize,
    v_stride: usize,
}

pub(super) struct Prefill<'a, P> {
    product: P,
    block: &'a Block<'a>,
    shape: Shape,
    /// `[key][depth]`.
    k: &'a mut [f32],
    /// `[word of keys][element]`.
    v: &'a mut [f32],
    /// Whether the staged keys and values are all finite, once that has been looked at.
    k_is_finite: Option<bool>,
    v_is_finite: Option<bool>,
    /// `[key][query]`, and then the weights in their place.
    scores: &'a mut [f32],
    /// `[query][key]`.
    bias: &'a mut [f32],
    transposed_bias: &'a mut [f32],
    upcoming: &'a mut Upcoming,
}

/// The state of a panel's queries.
struct Panel<'a> {
    rows: Range<usize>,
    /// `[depth][query]`.
    q: &'a mut [f32],
    /// `[element][query]`.
    out: &'a mut [f32],
    max: &'a mut [f32],
    sum: &'a mut [f32],
}

impl<'a, P: Product> Prefill<'a, P> {
    const LANES: usize = P::Simd::LANES;
    const ROWS: usize = P::Simd::REGISTER_ROWS;
    const VECTORS: usize = P::Simd::PANEL_VECTORS;
    pub const PANEL: usize = Self::LANES * Self::VECTORS;
    /// Whole register tiles and whole cache lines.
    const TILE_KEYS: usize = MAX_TILE_KEYS - MAX_TILE_KEYS % (MAX_LANES * Self::ROWS);

    fn shape(args: &AttentionArgs) -> Shape {
        let depth = (args.head_dim as usize).div_ceil(P::PER_WORD);
        let head_dim_v = args.head_dim_v as usize;
        let out_rows = whole_lines(head_dim_v.next_multiple_of(Self::ROWS));
        Shape {
            depth,
            k_stride: odd_lines(depth),
            head_dim_v,
            out_rows,
            v_stride: odd_lines(out_rows),
        }
    }

    fn panel_sizes(shape: Shape) -> [usize; 4] {
        [whole_lines(shape.depth), shape.out_rows, 1, 1].map(|rows| rows * Self::PANEL)
    }

    fn buffer_sizes(args: &AttentionArgs, rows: usize) -> [usize; 6] {
        let shape = Self::shape(args);
        // A register tile may reach past the last key, and queries pass through K's buffer.
        let keys = Self::TILE_KEYS.min(args.sequences.len_k as usize) + Self::ROWS;
        [
            rows.div_ceil(Self::PANEL) * scratch::total(&Self::panel_sizes(shape)),
            keys.max(Self::PANEL) * shape.k_stride,
            keys.div_ceil(P::PER_WORD) * shape.v_stride,
            keys * Self::PANEL,
            Self::PANEL * BIAS_STRIDE,
            BIAS_STRIDE * Self::PANEL,
        ]
    }

    pub fn scratch_len(args: &AttentionArgs, rows: usize) -> usize {
        scratch::total(&Self::buffer_sizes(args, rows))
    }

    /// Writes the partial results of a block of one K/V head. `results` has room for whole panels.
    pub fn attend(
        product: P,
        block: &Block<'_>,
        keys: Range<usize>,
        next: Option<&Block<'_>>,
        scratch: &mut [f32],
        results: &mut [f32],
    ) {
        let sizes = Self::buffer_sizes(block.args(), block.rows.len());
        let [panels, k, v, scores, bias, transposed_bias] = carve(scratch, sizes);
        let shape = Self::shape(block.args());
        let mut kernel = Prefill {
            product,
            block,
            shape,
            k,
            v,
            k_is_finite: None,
            v_is_finite: None,
            scores,
            bias,
            transposed_bias,
            upcoming: &mut Upcoming::new(),
        };
        for panel in Self::panels(block, shape, panels) {
            kernel.begin(panel);
        }
        // Tiles keep their places whatever the block is, so that its size does not change the bits.
        let seen = Self::seen(block, &block.rows, &keys);
        let first = seen.start - (seen.start - keys.start) % Self::TILE_KEYS;
        for start in (first..seen.end).step_by(Self::TILE_KEYS) {
            let tile = start..seen.end.min(start + Self::TILE_KEYS);
            let (k, v) = (block.k(tile.clone()), block.v(tile.clone()));
            let v = v.head(block.kv_heads.start);
            kernel.stage_keys(k.head(block.kv_heads.start));
            kernel.stage_values(v);
            kernel.look_ahead(&tile, tile.end..seen.end, next);
            for panel in Self::panels(block, shape, panels) {
                kernel.attend_tile(panel, &tile, v);
            }
        }
        let results = results.chunks_exact_mut(Self::PANEL * partial_len(block.args()));
        for (panel, results) in Self::panels(block, shape, panels).zip(results) {
            kernel.end(panel, results);
        }
    }

    fn panels<'p>(
        block: &Block<'_>,
        shape: Shape,
        memory: &'p mut [f32],
    ) -> impl Iterator<Item = Panel<'p>> {
        let (sizes, rows) = (Self::panel_sizes(shape), block.rows.clone());
        let starts = rows.clone().step_by(Self::PANEL);
        let memory = memory.chunks_exact_mut(scratch::total(&sizes));
        starts.zip(memory).map(move |(start, memory)| {
            let [q, out, max, sum] = carve(memory, sizes);
            Panel {
                rows: start..rows.end.min(start + Self::PANEL),
                q,
                out,
                max,
                sum,
            }
        })
    }

    /// The keys among `keys` that `rows` may see, widened to whole words.
    fn seen(block: &Block<'_>, rows: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let seen = block.seen_by_any(rows, keys);
        if seen.is_empty() {
            return keys.start..keys.start;
        }
        let start = (seen.start - keys.start) / P::PER_WORD * P::PER_WORD;
        let end = (seen.end - keys.start).next_multiple_of(P::PER_WORD);
        keys.start + start..keys.end.min(keys.start + end)
    }

    fn begin(&mut self, panel: Panel<'_>) {
        let (product, block, stride) = (self.product, self.block, self.shape.k_stride);
        let depth = self.shape.depth.next_multiple_of(Self::LANES);
        let (staged, unused) =
            self.k[..Self::PANEL * stride].split_at_mut(panel.rows.len() * stride);
        vectorized!(
            product,
            for (row, words) in panel.rows.zip(staged.chunks_exact_mut(stride)) {
                let query = block.q(block.query(block.kv_heads.start, row));
                product.stage(query, block.scaling.query, &mut words[..depth]);
            }
        );
        unused.fill(0.0);
        let (from, to) = ((&*self.k, stride), (panel.q, Self::PANEL));
        transpose(product.simd(), [Self::PANEL, depth], from, to);
        panel.out.fill(0.0);
        panel.max.fill(f32::NEG_INFINITY);
        panel.sum.fill(0.0);
    }

    fn end(&self, panel: Panel<'_>, results: &mut [f32]) {
        let len = partial_len(self.block.args());
        let size = [
            self.shape.head_dim_v.next_multiple_of(Self::LANES),
            Self::PANEL,
        ];
        transpose(
            self.product.simd(),
            size,
            (panel.out, Self::PANEL),
            (results, len),
        );
        for ((result, &max), &sum) in results
            .chunks_exact_mut(len)
            .zip(&*panel.max)
            .zip(&*panel.sum)
        {
            Totals { max, sum }.store(result);
        }
    }

    /// Lists what to prefetch during a tile: the next one, or else what ends this block and begins
    /// the next.
    fn look_ahead(&mut self, tile: &Range<usize>, rest: Range<usize>, next: Option<&Block<'_>>) {
        let (block, upcoming) = (self.block, &mut *self.upcoming);
        let first_tile = |upcoming: &mut Upcoming, block: &Block<'_>, keys: Range<usize>| {
            let keys = keys.start..keys.end.min(keys.start + Self::TILE_KEYS);
            for tile in [&block.k(keys.clone()), &block.v(keys)] {
                let tile = tile.head(block.kv_heads.start);
                (0..tile.keys()).for_each(|key| upcoming.push(tile.row(key)));
            }
        };
        upcoming.clear();
        if rest.is_empty() {
            block
                .queries()
                .for_each(|query| upcoming.push(block.out(query)));
            if let Some(next) = next {
                next.queries()
                    .for_each(|query| upcoming.push(next.q(query)));
                first_tile(
                    upcoming,
                    next,
                    next.seen_by_any(&next.rows, &(0..next.sequence.keys)),
                );
            }
        } else {
            first_tile(upcoming, block, rest);
        }
        let register_tiles = (tile.len() + self.shape.head_dim_v) / Self::ROWS;
        upcoming.pace(block.rows.len().div_ceil(Self::PANEL) * register_tiles);
    }

    fn stage_keys(&mut self, keys: HeadTile<'_>) {
        let (product, staged) = (self.product, self.k.chunks_exact_mut(self.shape.k_stride));
        let depth = self.shape.depth.next_multiple_of(Self::LANES);
        self.k_is_finite = None;
        vectorized!(
            product,
            for (key, words) in (0..keys.keys()).zip(staged) {
                product.stage(keys.row(key), 1.0, &mut words[..depth]);
            }
        )
    }

    fn stage_values(&mut self, values: HeadTile<'_>) {
        let (product, staged) = (self.product, self.v.chunks_exact_mut(self.shape.v_stride));
        let width = self.shape.head_dim_v.next_multiple_of(Self::LANES);
        self.v_is_finite = None;
        vectorized!(
            product,
            for (key, words) in (0..values.keys()).step_by(P::PER_WORD).zip(staged) {
                let odd = (key + 1 < values.keys()).then(|| values.row(key + 1));
                product.stage_values(values.row(key), odd, &mut words[..width]);
            }
        )
    }

    /// One step of the online softmax: a panel meets the staged tile.
    fn attend_tile(&mut self, mut panel: Panel<'_>, tile: &Range<usize>, values: HeadTile<'_>) {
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
