//! Divides a thread's scratch memory into buffers.

use super::simd::MAX_LANES;

/// Rounds a count of floats up to whole cache lines, which are also whole vectors.
pub(super) const fn whole_lines(floats: usize) -> usize {
    floats.next_multiple_of(MAX_LANES)
}

/// A distance between rows that spreads a column over all of a cache's sets.
pub(super) const fn odd_lines(floats: usize) -> usize {
    whole_lines(floats) | MAX_LANES
}

/// How many floats [`carve`] needs.
pub(super) fn total(sizes: &[usize]) -> usize {
    let lines = sizes.iter().map(|&size| whole_lines(size));
    lines.fold(0, usize::saturating_add)
}

pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], sizes: [usize; N]) -> [&mut [f32]; N] {
    sizes.map(|size| {
        let buffer = scratch.split_off_mut(..whole_lines(size));
        &mut buffer.expect("the plan sized the scratch memory")[..size]
    })
}
