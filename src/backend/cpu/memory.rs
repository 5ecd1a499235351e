//! The CPU's buffers: zeroed, aligned to a cache line, and in huge pages where Linux has them.

use std::alloc::{self, Layout};

const LINE_BYTES: usize = 64;

/// A line longer than the buffer, which is aligned by hand: asked for that alignment, the allocator
/// would touch every page to zero it.
fn padded(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.checked_add(LINE_BYTES)?, 1).ok()
}

pub(super) fn allocate(bytes: usize) -> Option<*mut u8> {
    // SAFETY: the padding keeps the size from being zero.
    let memory = unsafe { alloc::alloc_zeroed(padded(bytes)?) };
    if memory.is_null() {
        return None;
    }
    let lead = LINE_BYTES - memory.addr() % LINE_BYTES;
    let buffer = memory.wrapping_add(lead);
    // SAFETY: the lead is from 1 to a line, so this byte is in the padding.
    unsafe { buffer.sub(1).write(lead as u8) };
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(buffer, bytes);
    Some(buffer)
}

/// # Safety
/// [`allocate`] gave `buffer` for `bytes`, and it is not used again.
pub(super) unsafe fn free(buffer: *mut u8, bytes: usize) {
    let layout = padded(bytes).expect("it was allocated with this layout");
    // SAFETY: `allocate` left the distance from the allocation's start in the byte before.
    unsafe { alloc::dealloc(buffer.sub(buffer.sub(1).read().into()), layout) }
}

/// One head's rows often lie a whole small page apart, and then each costs a walk of the page tables.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(buffer: *mut u8, bytes: usize) {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    let lead = buffer.addr().next_multiple_of(HUGE_PAGE_BYTES) - buffer.addr();
    let whole = bytes.saturating_sub(lead) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if whole > 0 {
        // SAFETY: the range is in the buffer, and this advice changes no contents. Where it is
        // refused, the pages are only smaller.
        unsafe { libc::madvise(buffer.add(lead).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_zeroed_or_refused() {
        for bytes in [1, 63, 64, 1000, 5 << 20] {
            let buffer = allocate(bytes).unwrap();
            assert!(buffer.addr().is_multiple_of(LINE_BYTES));
            // SAFETY: the buffer has just been allocated with this size.
            unsafe {
                let contents = std::slice::from_raw_parts_mut(buffer, bytes);
                assert!(contents.iter().all(|&byte| byte == 0));
                contents.fill(0xff);
                free(buffer, bytes);
            }
        }
        assert!(allocate(usize::MAX).is_none() && allocate(isize::MAX as usize).is_none());
    }
}
