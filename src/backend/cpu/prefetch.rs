//! Brings rows from memory while the arithmetic runs. They lie too far apart for the processor's
//! own prefetcher, and waiting for them took a fifth of the time.

use super::row::Row;
use super::simd::prefetch;

const LINE_BYTES: usize = 64;

/// Enough for a block's outputs, the next block's queries, and a tile of K and V.
const CAPACITY: usize = 1280;

/// Asks for every cache line of some bytes.
#[inline(always)]
pub(super) fn prefetch_bytes(first: *const u8, bytes: usize) {
    let mut line = first.wrapping_sub(first.addr() % LINE_BYTES);
    while line < first.wrapping_add(bytes) {
        prefetch(line);
        line = line.wrapping_add(LINE_BYTES);
    }
}

/// The rows that will be needed next, which are asked for a few at a time.
pub(super) struct Upcoming {
    rows: [(*const u8, usize); CAPACITY],
    len: usize,
    done: usize,
    per_step: usize,
}

impl Upcoming {
    pub fn new() -> Self {
        Upcoming {
            rows: [(std::ptr::null(), 0); CAPACITY],
            len: 0,
            done: 0,
            per_step: 0,
        }
    }

    pub fn clear(&mut self) {
        (self.len, self.done) = (0, 0);
    }

    /// Leaves out rows with gaps, and those for which there is no room.
    #[inline]
    pub fn push(&mut self, row: Row) {
        if let (Some(first), Some(slot)) = (row.contiguous(), self.rows.get_mut(self.len)) {
            *slot = (first, row.bytes());
            self.len += 1;
        }
    }

    /// Spreads the rows evenly over this many steps.
    pub fn pace(&mut self, steps: usize) {
        self.per_step = self.len.div_ceil(steps.max(1));
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let end = self.len.min(self.done + self.per_step);
        for &(first, bytes) in &self.rows[self.done..end] {
            prefetch_bytes(first, bytes);
        }
        self.done = end;
    }
}
