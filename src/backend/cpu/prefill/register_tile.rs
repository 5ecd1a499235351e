//! The product of a matrix and a panel, a few rows at a time so that the sums stay in registers.

use super::Prefill;
use crate::backend::cpu::prefetch::Upcoming;
use crate::backend::cpu::product::{Product, Vector};
use crate::backend::cpu::simd::Simd;

/// Bounds on [`Simd::REGISTER_ROWS`] and [`Simd::PANEL_VECTORS`], which cannot size arrays.
const MAX_ROWS: usize = 8;
pub(super) const MAX_VECTORS: usize = 4;
/// The fewest rows that still keep the multipliers busy.
const SHORT_ROWS: usize = 4;
const UNROLLED_STEPS: usize = 4;

/// A value for each query of a panel.
pub(super) type PerQuery<P> = [Vector<P>; MAX_VECTORS];

/// Make it where it is multiplied, so that the compiler sees which strides are constant: each other
/// one costs instructions in the innermost loop.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub words: &'a [f32],
    pub rows: usize,
    pub row_stride: usize,
    pub depth: usize,
    pub depth_stride: usize,
}

impl<P: Product> Prefill<'_, P> {
    /// Multiplies `matrix` by `panel`, which is `[depth][query]`. Each vector of `results`, which is
    /// `[row][query]`, becomes `combine(its place in the panel, its old value, the product)`.
    ///
    /// The last register tile may take up to `ROWS - 1` rows more, which both slices must have.
    #[inline(always)]
    pub(super) fn multiply(
        product: P,
        matrix: Matrix<'_>,
        panel: &[f32],
        results: &mut [f32],
        upcoming: &mut Upcoming,
        combine: impl Fn(usize, Vector<P>, Vector<P>) -> Vector<P> + Copy,
    ) {
        let tall_end = Self::rows_in_tall_tiles(matrix.rows);
        for row in (0..tall_end).step_by(Self::ROWS) {
            upcoming.step();
            Self::multiply_tile(product, matrix, [row, Self::ROWS], panel, results, combine);
        }
        for row in (tall_end..matrix.rows).step_by(SHORT_ROWS) {
            upcoming.step();
            Self::multiply_tile(product, matrix, [row, SHORT_ROWS], panel, results, combine);
        }
    }

    /// Short tiles take the rest, where that multiplies fewer rows in vain.
    #[inline(always)]
    fn rows_in_tall_tiles(rows: usize) -> usize {
        let most = rows.next_multiple_of(Self::ROWS);
        let multiplied =
            |tall: &usize| tall + rows.saturating_sub(*tall).next_multiple_of(SHORT_ROWS);
        let choices = [0, 1, 2].map(|fewer| most.saturating_sub(fewer * Self::ROWS));
        choices.into_iter().min_by_key(multiplied).unwrap_or(most)
    }

    #[inline(always)]
    fn multiply_tile(
        product: P,
        matrix: Matrix<'_>,
        [first_row, rows]: [usize; 2],
        panel: &[f32],
        results: &mut [f32],
        combine: impl Fn(usize, Vector<P>, Vector<P>) -> Vector<P>,
    ) {
        let simd = product.simd();
        let mut sums = [[simd.splat(0.0); MAX_VECTORS]; MAX_ROWS];
        let first = first_row * matrix.row_stride;
        let last =
            first + (rows - 1) * matrix.row_stride + (matrix.depth - 1) * matrix.depth_stride;
        let mut column = matrix.words[first..=last].as_ptr();
        let mut runs =
            panel[..matrix.depth * Self::PANEL].chunks_exact(UNROLLED_STEPS * Self::PANEL);
        for run in &mut runs {
            // SAFETY: `column` is at the run's first step, and the slice reaches the last step.
            column = unsafe { Self::accumulate(product, matrix, column, run, &mut sums[..rows]) };
        }
        // SAFETY: as above.
        unsafe { Self::accumulate(product, matrix, column, runs.remainder(), &mut sums[..rows]) };

        let results = &mut results[first_row * Self::PANEL..][..rows * Self::PANEL];
        for (i, result) in results.chunks_exact_mut(Self::LANES).enumerate() {
            let (row, vector) = (i / Self::VECTORS, i % Self::VECTORS);
            simd.store(
                result,
                combine(vector, simd.load(result), sums[row][vector]),
            );
        }
    }

    /// Adds some steps' products to each row's sums, and returns the next step's column.
    ///
    /// # Safety
    /// From `column`, the matrix's strides lead to a word for each of those steps and rows.
    #[inline(always)]
    unsafe fn accumulate(
        product: P,
        matrix: Matrix<'_>,
        mut column: *const f32,
        steps: &[f32],
        sums: &mut [PerQuery<P>],
    ) -> *const f32 {
        let simd = product.simd();
        for words in steps.chunks_exact(Self::PANEL) {
            let words = Self::load(simd, words);
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the word.
                let word = simd.splat(unsafe { *column.add(row * matrix.row_stride) });
                for i in 0..Self::VECTORS {
                    sums[i] = product.accumulate(word, words[i], sums[i]);
                }
            }
            column = column.wrapping_add(matrix.depth_stride);
        }
        column
    }

    #[inline(always)]
    pub(super) fn load(simd: P::Simd, from: &[f32]) -> PerQuery<P> {
        let from = &from[..Self::PANEL];
        let mut vectors = [simd.splat(0.0); MAX_VECTORS];
        for (i, vector) in vectors[..Self::VECTORS].iter_mut().enumerate() {
            *vector = simd.load(&from[i * Self::LANES..]);
        }
        vectors
    }
}
