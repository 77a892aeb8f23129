//! Aligned memory whose allocation can fail.

mod block;
mod store;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::ptr::NonNull;

use block::{Block, HUGE_PAGE};
use bytemuck::Pod;
use store::Home;
pub(crate) use store::PROCESS_STORE;
pub use store::Store;

use crate::{Context, Stop};

/// Bytes in a cache line, which is also the width of a panel and of the kernels' vector.
pub(crate) const LINE: usize = 64;
/// L2 is indexed by physical address: weights near its size only fit if their pages are contiguous.
const WEIGHTS_HUGE_FROM: usize = HUGE_PAGE / 4;

/// A slice that starts on a cache line.
#[derive(Debug)]
pub struct Buffer<T> {
    /// Holds at least `len` elements. `None` when that is no bytes.
    block: Option<Block>,
    len: usize,
    /// Where the block goes when this is dropped. `None` frees it.
    home: Option<Home>,
    element: PhantomData<T>,
}

/// The size of `len` elements. It saturates, and the allocation then fails.
fn bytes_of<T>(len: usize) -> usize {
    const { assert!(align_of::<T>() <= LINE) };
    len.saturating_mul(size_of::<T>())
}

impl Store {
    pub(crate) fn scratch<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Stop> {
        // A much larger block is left alone, so that small calls cannot keep it fresh.
        let most = bytes_of::<T>(len).saturating_mul(4).max(4096);
        self.lend(len, most, WEIGHTS_HUGE_FROM)
    }

    /// `len` arbitrary values, in a block of at most `most` bytes if it is a kept one.
    fn lend<T: Pod>(&self, len: usize, most: usize, huge_from: usize) -> Result<Buffer<T>, Stop> {
        let sizes: RangeInclusive<usize> = bytes_of::<T>(len)..=most;
        let block = (*sizes.start() > 0).then(|| self.take(sizes, huge_from)).transpose()?;
        let home = block.is_some().then(|| self.home());
        Ok(Buffer { block, len, home, element: PhantomData })
    }
}

impl<T: Pod> Buffer<T> {
    /// `len` zeros, for memory that is kept.
    pub fn zeroed(len: usize) -> Result<Self, Stop> {
        let bytes = bytes_of::<T>(len);
        let block = (bytes > 0).then(|| Block::zeroed(bytes, WEIGHTS_HUGE_FROM)).transpose()?;
        Ok(Self { block, len, home: None, element: PhantomData })
    }

    /// [`Context::scratch`] of this thread's current context.
    pub fn scratch(len: usize) -> Result<Self, Stop> {
        Context::with_current(|context| context.scratch(len))
    }

    /// `len` arbitrary values from the process's store, for a result that its receiver may keep. It wastes at most a
    /// quarter of its size.
    pub fn result(len: usize) -> Result<Self, Stop> {
        let bytes = bytes_of::<T>(len);
        PROCESS_STORE.lend(len, bytes.saturating_add(bytes / 4), 4 * HUGE_PAGE)
    }

    fn start(&self) -> *mut T {
        self.block.as_ref().map_or(NonNull::dangling().as_ptr(), |block| block.start().cast())
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block holds `len` elements, and starts on a line, which `bytes_of` found enough for a `T`.
        // Its bytes were zeroed at first and only `Pod`s were written since, so they are initialised and a `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the block holds `len` aligned, initialised elements, and belongs to this buffer alone.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if let Some((home, block)) = self.home.as_ref().zip(self.block.take()) {
            home.put(block);
        }
    }
}
