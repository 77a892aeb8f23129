//! How a context's threads share work.
//!
//! Work never depends on a helper thread showing up. The caller takes part, and does whatever nobody
//! else has begun, so a busy, oversubscribed or forked process only runs slower.
//!
//! `seats`, `crew` and `door` are the lock-free protocols. They take their atomics from `sync` and nothing else from
//! this crate but a `Signal`, so that `unpad-loom` can compile the same files against a model of memory.

mod crew;
mod crowding;
mod door;
mod interrupt;
mod job;
mod pool;
mod progress;
mod seats;
mod sync;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

pub(crate) use crew::Crew;
pub use interrupt::Interrupt;
pub(crate) use interrupt::Signal;
use job::Job;
pub(crate) use progress::Progress;
use seats::Seats;

use crate::{Context, MAX_THREADS, Stop};

/// A guess at the cycles of one item of `for_each`.
const ITEM_CYCLES: u64 = 100_000;

impl Context<'_> {
    /// Runs `work` once for each seat in `0..seats`, on at most `threads` threads. `cycles` is about what all seats
    /// would take on one thread.
    pub(crate) fn fill_seats(
        &self,
        seats: usize,
        threads: usize,
        cycles: u64,
        work: &(dyn Fn(usize, &Signal) + Sync),
    ) -> Result<(), Stop> {
        let signal = Signal::new(self.interrupt);
        let members = threads.min(seats).min(MAX_THREADS);
        if members <= 1 {
            (0..seats).for_each(|seat| work(seat, &signal));
        } else {
            let homes = [const { AtomicBool::new(false) }; MAX_THREADS];
            let seats = Seats::new(&homes[..members], seats);
            let take_part = |member| seats.claims(member).for_each(|seat| work(seat, &signal));
            Job::new(members, &signal, &take_part).run(self.host, cycles);
        }
        signal.outcome()
    }

    /// Runs `work` on every item, on at most `threads` threads. It is not interrupted.
    ///
    /// Items are handed out under a lock, so each should be some microseconds of work.
    pub fn for_each<I: Iterator + Send>(&self, items: I, threads: usize, work: impl Fn(I::Item) + Sync) {
        let count = items.size_hint().1.unwrap_or(usize::MAX);
        let members = threads.min(count).min(MAX_THREADS);
        if members <= 1 {
            return items.for_each(work);
        }
        let items = Mutex::new(items);
        let take_part = |_| std::iter::from_fn(|| items.lock().ok()?.next()).for_each(&work);
        Job::new(members, &Signal::new(None), &take_part).run(self.host, ITEM_CYCLES.saturating_mul(count as u64));
    }
}

/// [`Context::threads`] of this thread's current context.
pub fn threads() -> usize {
    Context::with_current(|context| context.threads())
}

/// [`Context::for_each`] of this thread's current context.
pub fn for_each<I: Iterator + Send>(items: I, threads: usize, work: impl Fn(I::Item) + Sync) {
    Context::with_current(|context| context.for_each(items, threads, work));
}
