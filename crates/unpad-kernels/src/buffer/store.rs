//! A bounded store of blocks to reuse. A fresh page costs about as much as the arithmetic done on it.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::block::Block;
use crate::Stop;
use crate::spawn::spawn;

/// The most that a store keeps.
const MAX_BYTES: usize = 512 << 20;
const MAX_BLOCKS: usize = 64;
/// A block is freed once this many requests have passed it by. A guess: many training steps' worth.
const STALE_AFTER: u64 = 256;
/// While the process's store holds more than this, a thread frees the blocks that go unused for a whole `SWEEP_EVERY`.
/// Other stores have an owner to drop them, and start no thread: they may be in a library that is unloaded.
const SWEEP_ABOVE: usize = 16 << 20;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

static PROCESS_SHELF: Mutex<Shelf> = Mutex::new(Shelf::EMPTY);
pub(crate) static PROCESS_STORE: Store = Store(None);

/// Keeps scratch between calls. Clones share what it keeps, which is freed with the last of them.
#[derive(Clone, Debug)]
pub struct Store(
    /// `None` stands for `PROCESS_SHELF`.
    Option<Arc<Mutex<Shelf>>>,
);

/// The way back to a store, which does not keep it alive.
#[derive(Debug)]
pub(super) struct Home(Option<Weak<Mutex<Shelf>>>);

impl Default for Store {
    /// An empty store of its own.
    fn default() -> Self {
        Self(Some(Arc::new(Mutex::new(Shelf::EMPTY))))
    }
}

impl Store {
    /// `None` if it stays locked for longer than taking or returning a block does. It never waits, because a thread
    /// may have held the lock when the process forked.
    fn open(&self) -> Option<MutexGuard<'_, Shelf>> {
        let shelf = self.0.as_deref().unwrap_or(&PROCESS_SHELF);
        (0..256).find_map(|_| shelf.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
    }

    pub(super) fn home(&self) -> Home {
        Home(self.0.as_ref().map(Arc::downgrade))
    }

    /// A kept block of one of these `sizes`, or else a fresh one of the least.
    pub(super) fn take(&self, sizes: RangeInclusive<usize>, huge_from: usize) -> Result<Block, Stop> {
        if let Some(block) = self.open().and_then(|mut shelf| shelf.take(&sizes)) {
            return Ok(block);
        }
        let fresh = || Block::zeroed(*sizes.start(), huge_from);
        fresh().or_else(|_| {
            if let Some(mut shelf) = self.open() {
                shelf.blocks.clear();
            }
            fresh()
        })
    }
}

impl Home {
    fn store(&self) -> Option<Store> {
        match &self.0 {
            Some(shelf) => Some(Store(Some(shelf.upgrade()?))),
            None => Some(Store(None)),
        }
    }

    /// Keeps `block` for another request, or frees it.
    pub fn put(&self, block: Block) {
        let Some(store) = self.store() else { return };
        let Some(mut shelf) = store.open() else { return };
        shelf.put(block);
        if self.0.is_none() && shelf.bytes() > SWEEP_ABOVE && shelf.sweeper != Some(std::process::id()) {
            shelf.sweeper = spawn("unpad-sweeper".into(), Self::sweep).map(|_| std::process::id());
        }
    }

    /// The life of the thread that sweeps the process's store.
    fn sweep() {
        let mut last_sweep = 0;
        loop {
            std::thread::sleep(SWEEP_EVERY);
            let Some(mut shelf) = PROCESS_STORE.open() else { continue };
            shelf.blocks.retain(|&(returned, _)| returned >= last_sweep);
            shelf.requests += 1;
            last_sweep = shelf.requests;
            if shelf.bytes() <= SWEEP_ABOVE {
                shelf.sweeper = None;
                return;
            }
        }
    }
}

#[derive(Debug)]
struct Shelf {
    requests: u64,
    /// Each with the value of `requests` when it came back, oldest first.
    blocks: Vec<(u64, Block)>,
    /// The process in which a thread is sweeping, if one is. A forked child inherits the shelf but not the thread.
    sweeper: Option<u32>,
}

impl Shelf {
    const EMPTY: Self = Self { requests: 0, blocks: Vec::new(), sweeper: None };

    fn take(&mut self, sizes: &RangeInclusive<usize>) -> Option<Block> {
        self.requests += 1;
        let now = self.requests;
        let newest_first = self.blocks.iter().map(|(_, block)| block.bytes()).enumerate().rev();
        let best = newest_first.filter(|(_, bytes)| sizes.contains(bytes)).min_by_key(|&(_, bytes)| bytes);
        let found = best.map(|(index, _)| self.blocks.remove(index).1);
        self.blocks.retain(|(returned, _)| now - returned < STALE_AFTER);
        found
    }

    fn put(&mut self, block: Block) {
        if block.bytes() > MAX_BYTES || self.blocks.try_reserve(1).is_err() {
            return;
        }
        self.blocks.push((self.requests, block));
        while self.blocks.len() > MAX_BLOCKS || self.bytes() > MAX_BYTES {
            self.blocks.remove(0);
        }
    }

    fn bytes(&self) -> usize {
        self.blocks.iter().map(|(_, block)| block.bytes()).sum()
    }
}
