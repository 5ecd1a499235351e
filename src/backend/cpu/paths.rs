//! The kernels compiled for each instruction set, and the choice among them at run time.

use std::ops::Range;
use std::sync::LazyLock;

use super::block::Block;
use super::prefill::Prefill;
use super::product::{InF32, Product};
use super::simd::portable::Portable;
use super::{decode, merge, partial};
use crate::DType;
use crate::kernels::args::{AttentionArgs, MergeArgs};
use crate::problem::Problem;

/// All the code that depends on the instruction set. What drives it is compiled once.
pub(super) trait Kernels: Send + Sync {
    /// The rows that prefill computes together.
    fn panel(&self) -> usize;
    /// The floats that either kernel needs for a block of this many queries.
    fn scratch_len(&self, args: &AttentionArgs, queries: usize) -> usize;
    fn prefill(
        &self,
        block: &Block<'_>,
        keys: Range<usize>,
        next: Option<&Block<'_>>,
        scratch: &mut [f32],
        to: &mut [f32],
    );
    fn decode(&self, block: &Block<'_>, keys: Range<usize>, scratch: &mut [f32], to: &mut [f32]);
    fn fold(&self, block: &Block<'_>, total: &mut [f32], part: &[f32]);
    /// # Safety
    /// As for [`partial::finish`].
    unsafe fn finish(&self, block: &Block<'_>, results: &mut [f32]);
    /// # Safety
    /// As for [`merge::merge_row`].
    unsafe fn merge_row(&self, args: &MergeArgs, index: [usize; 3]);
}

impl<P: Product> Kernels for P {
    fn panel(&self) -> usize {
        Prefill::<P>::PANEL
    }

    fn scratch_len(&self, args: &AttentionArgs, queries: usize) -> usize {
        Prefill::<P>::scratch_len(args, queries).max(decode::scratch_len(args, queries))
    }

    fn prefill(
        &self,
        block: &Block<'_>,
        keys: Range<usize>,
        next: Option<&Block<'_>>,
        scratch: &mut [f32],
        to: &mut [f32],
    ) {
        Prefill::attend(*self, block, keys, next, scratch, to);
    }

    fn decode(&self, block: &Block<'_>, keys: Range<usize>, scratch: &mut [f32], to: &mut [f32]) {
        decode::attend(self.simd(), block, keys, scratch, to);
    }

    fn fold(&self, block: &Block<'_>, total: &mut [f32], part: &[f32]) {
        partial::fold(self.simd(), block, total, part);
    }

    unsafe fn finish(&self, block: &Block<'_>, results: &mut [f32]) {
        // SAFETY: the contracts are the same.
        unsafe { partial::finish(self.simd(), block, results) }
    }

    unsafe fn merge_row(&self, args: &MergeArgs, index: [usize; 3]) {
        // SAFETY: the contracts are the same.
        unsafe { merge::merge_row(self.simd(), args, index) }
    }
}

pub(super) struct Path {
    pub name: &'static str,
    pub kernels: Box<dyn Kernels>,
    only_for: Option<DType>,
}

impl Path {
    fn new(name: &'static str, product: impl Product, only_for: Option<DType>) -> Path {
        Path {
            name,
            kernels: Box::new(product),
            only_for,
        }
    }

    pub fn takes(&self, problem: &Problem) -> bool {
        (self.only_for).is_none_or(|only| only == problem.dtype() && !problem.is_mixed())
    }
}

/// The paths that this processor can run, best first. There is always one.
pub(super) fn available() -> &'static [Path] {
    static PATHS: LazyLock<Vec<Path>> = LazyLock::new(detect);
    &PATHS
}

fn detect() -> Vec<Path> {
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    use super::simd::neon::Neon;
    #[cfg(target_arch = "x86_64")]
    use super::simd::{avx2::Avx2, avx512::Avx512, avx512_bf16::Avx512Bf16};

    let paths = [
        #[cfg(target_arch = "x86_64")]
        Avx512Bf16::detect().map(|pairs| Path::new("cpu-avx512-bf16", pairs, Some(DType::Bf16))),
        #[cfg(target_arch = "x86_64")]
        Avx512::detect().map(|simd| Path::new("cpu-avx512", InF32(simd), None)),
        #[cfg(target_arch = "x86_64")]
        Avx2::detect().map(|simd| Path::new("cpu-avx2", InF32(simd), None)),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        Neon::detect().map(|simd| Path::new("cpu-neon", InF32(simd), None)),
        Some(Path::new("cpu-portable", InF32(Portable), None)),
    ];
    paths.into_iter().flatten().collect()
}
