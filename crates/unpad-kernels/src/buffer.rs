//! Aligned memory whose allocation can fail, and a bounded store of scratch to reuse.
//!
//! A fresh page costs about as much as the arithmetic done on it, so scratch goes back to the store.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use crate::spawn::spawn;
use crate::{Plain, Stop};

/// Bytes in a cache line, which is also the width of a panel and of the kernels' vector.
pub(crate) const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// L2 is indexed by physical address: weights near its size only fit if their pages are contiguous.
const WEIGHTS_HUGE_FROM: usize = HUGE_PAGE / 4;
/// The most that the store keeps.
const STORE_BYTES: usize = 512 << 20;
const STORE_BLOCKS: usize = 64;
/// A block is freed once this many requests have passed it by. A guess: many training steps' worth.
const STALE_AFTER: u64 = 256;
/// While the store holds more than this, a thread frees the blocks that go unused for a whole `SWEEP_EVERY`.
const SWEEP_ABOVE: usize = 16 << 20;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// One allocation, all of it initialised.
#[derive(Debug)]
struct Block {
    base: NonNull<u8>,
    layout: Layout,
    /// Where the aligned `bytes` begin.
    offset: usize,
    bytes: usize,
}

// SAFETY: a block owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above; it has no interior mutability.
unsafe impl Sync for Block {}

impl Block {
    /// From `huge_from` bytes on, it is on huge pages.
    fn zeroed(wanted: usize, huge_from: usize) -> Result<Self, Stop> {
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

    fn start(&self) -> *mut u8 {
        self.base.as_ptr().wrapping_add(self.offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `base` came from the global allocator with this layout.
        unsafe { dealloc(self.base.as_ptr(), self.layout) }
    }
}

struct Store {
    requests: u64,
    /// Each with the value of `requests` when it came back, oldest first.
    blocks: Vec<(u64, Block)>,
    /// The process in which a thread is sweeping, if one is. A forked child inherits the store but not the thread.
    sweeper: Option<u32>,
}

/// Only ever `try_lock`ed: a thread may have held it when the process forked.
static STORE: Mutex<Store> = Mutex::new(Store { requests: 0, blocks: Vec::new(), sweeper: None });

impl Store {
    /// `None` if it stays locked for longer than taking or returning a block does.
    fn open() -> Option<MutexGuard<'static, Self>> {
        (0..256).find_map(|_| STORE.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
    }

    fn take(&mut self, sizes: RangeInclusive<usize>) -> Option<Block> {
        self.requests += 1;
        let now = self.requests;
        let suitable = self.blocks.iter().enumerate().rev().filter(|(_, (_, block))| sizes.contains(&block.bytes));
        let best = suitable.min_by_key(|(_, (_, block))| block.bytes).map(|(index, _)| index);
        let found = best.map(|index| self.blocks.remove(index).1);
        self.blocks.retain(|(returned, _)| now - returned < STALE_AFTER);
        found
    }

    fn put(&mut self, block: Block) {
        if block.bytes > STORE_BYTES || self.blocks.try_reserve(1).is_err() {
            return;
        }
        self.blocks.push((self.requests, block));
        while self.blocks.len() > STORE_BLOCKS || self.bytes() > STORE_BYTES {
            self.blocks.remove(0);
        }
        if self.bytes() > SWEEP_ABOVE && self.sweeper != Some(std::process::id()) {
            self.sweeper = spawn("unpad-sweeper".into(), Self::sweep).map(|_| std::process::id());
        }
    }

    fn bytes(&self) -> usize {
        self.blocks.iter().map(|(_, block)| block.bytes).sum()
    }

    fn sweep() {
        let mut last_sweep = 0;
        loop {
            std::thread::sleep(SWEEP_EVERY);
            let Some(mut store) = Self::open() else { continue };
            store.blocks.retain(|&(returned, _)| returned >= last_sweep);
            store.requests += 1;
            last_sweep = store.requests;
            if store.bytes() <= SWEEP_ABOVE {
                store.sweeper = None;
                return;
            }
        }
    }
}

/// Frees all scratch that is not in use.
fn release_scratch() {
    if let Some(mut store) = Store::open() {
        store.blocks.clear();
    }
}

/// A slice that starts on a cache line.
#[derive(Debug)]
pub struct Buffer<T> {
    /// `None` when empty.
    block: Option<Block>,
    len: usize,
    is_scratch: bool,
    element: PhantomData<T>,
}

impl<T: Plain> Buffer<T> {
    /// `len` zeros, for memory that is kept.
    pub fn zeroed(len: usize) -> Result<Self, Stop> {
        let block =
            (len > 0).then(|| Block::zeroed(len.saturating_mul(size_of::<T>()), WEIGHTS_HUGE_FROM)).transpose()?;
        Ok(Self { block, len, is_scratch: false, element: PhantomData })
    }

    /// `len` arbitrary values, for memory that is soon dropped.
    pub fn scratch(len: usize) -> Result<Self, Stop> {
        // A much larger block is left alone, so that small calls cannot keep it fresh.
        let bytes = len.saturating_mul(size_of::<T>());
        Self::reused(len, bytes..=bytes.saturating_mul(4).max(4096), WEIGHTS_HUGE_FROM)
    }

    /// `len` arbitrary values, for a result that its receiver may keep: it wastes at most a quarter of its size.
    pub fn result(len: usize) -> Result<Self, Stop> {
        let bytes = len.saturating_mul(size_of::<T>());
        Self::reused(len, bytes..=bytes.saturating_add(bytes / 4), 4 * HUGE_PAGE)
    }

    fn reused(len: usize, sizes: RangeInclusive<usize>, huge_from: usize) -> Result<Self, Stop> {
        let fresh = || Block::zeroed(*sizes.start(), huge_from);
        let obtain = || match Store::open().and_then(|mut store| store.take(sizes.clone())) {
            Some(block) => Ok(block),
            None => fresh().or_else(|_| {
                release_scratch();
                fresh()
            }),
        };
        Ok(Self { block: (len > 0).then(obtain).transpose()?, len, is_scratch: true, element: PhantomData })
    }

    fn start(&self) -> *mut T {
        self.block.as_ref().map_or(NonNull::dangling().as_ptr(), |block| block.start().cast())
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, initialised and holds `len` elements, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the block belongs to this buffer alone.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.is_scratch
            && let Some(block) = self.block.take()
            && let Some(mut store) = Store::open()
        {
            store.put(block);
        }
    }
}
