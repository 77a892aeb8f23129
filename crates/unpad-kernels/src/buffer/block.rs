//! One aligned allocation.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use super::LINE;
use crate::Stop;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Initialised bytes that start on a cache line.
#[derive(Debug)]
pub(super) struct Block {
    base: NonNull<u8>,
    layout: Layout,
    /// Where the aligned `bytes` begin. `offset + bytes` is within `layout`.
    offset: usize,
    bytes: usize,
}

// SAFETY: a block owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: a shared block only gives its address. Whoever writes there holds it exclusively.
unsafe impl Sync for Block {}

impl Block {
    /// At least `wanted` zeros. From `huge_from` bytes on, they are on huge pages.
    pub fn zeroed(wanted: usize, huge_from: usize) -> Result<Self, Stop> {
        let refused = Stop::OutOfMemory(wanted);
        let align = if wanted >= huge_from { HUGE_PAGE } else { LINE };
        let bytes = wanted.checked_next_multiple_of(align).ok_or(refused)?;
        // Aligned by hand, because the allocator only leaves pages untouched at its natural alignment.
        let layout = Layout::array::<u8>(bytes.checked_add(align).ok_or(refused)?).map_err(|_| refused)?;
        // SAFETY: the size is at least `align`, so not zero.
        let base = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(refused)?;
        let block = Self { base, layout, offset: base.addr().get().wrapping_neg() % align, bytes };
        #[cfg(target_os = "linux")]
        if align == HUGE_PAGE {
            // SAFETY: the range is page-aligned and ours, and the advice changes no content.
            unsafe { libc::madvise(block.start().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
        Ok(block)
    }

    pub fn start(&self) -> *mut u8 {
        self.base.as_ptr().wrapping_add(self.offset)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `base` came from the global allocator with this layout.
        unsafe { dealloc(self.base.as_ptr(), self.layout) }
    }
}
