//! Lets the caller of a long call ask, from its own thread, whether to go on.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::simd::FloatMode;
use crate::{Context, Stop};

const POLL_EVERY: Duration = Duration::from_millis(50);

/// A number that no other living thread has.
fn this_thread() -> usize {
    thread_local! {
        static MARK: u8 = const { 0 };
    }
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// A question that calls ask about every 50 ms, and only on the thread that made this. True ends them.
pub struct Interrupt<'a> {
    poll: &'a dyn Fn() -> bool,
    owner: usize,
    /// When to poll next. `None` until first needed, so that a short call never reads the clock.
    due: Cell<Option<Instant>>,
}

// SAFETY: `poll` and `due` are only touched by `requested`, on the thread whose number is `owner`. No other thread
// can have that number meanwhile, because the value only exists while its owner is inside `scoped`.
unsafe impl Sync for Interrupt<'_> {}

impl<'a> Interrupt<'a> {
    /// Lends an interrupt that asks `poll` to `work`.
    pub fn scoped<R>(poll: &'a dyn Fn() -> bool, work: impl FnOnce(&Self) -> R) -> R {
        work(&Self { poll, owner: this_thread(), due: Cell::new(None) })
    }

    fn is_here(&self) -> bool {
        self.owner == this_thread()
    }

    /// Polls, if this is its thread and it is due.
    fn requested(&self) -> bool {
        if !self.is_here() {
            return false;
        }
        let (due, now) = (self.due.get(), Instant::now());
        if due.is_some_and(|due| now < due) {
            return false;
        }
        self.due.set(Some(now + POLL_EVERY));
        // The poll is not our code, and may make calls of its own.
        let _mode = FloatMode::standard();
        due.is_some() && Context::DEFAULT.enter(self.poll)
    }
}

/// Tells the threads of one call that it is being abandoned.
pub(crate) struct Signal<'a> {
    is_stopped: AtomicBool,
    interrupt: Option<&'a Interrupt<'a>>,
}

impl<'a> Signal<'a> {
    pub(super) fn new(interrupt: Option<&'a Interrupt>) -> Self {
        Self { is_stopped: AtomicBool::new(false), interrupt }
    }

    /// Whether to give up. On the caller's thread this also polls its interrupt.
    pub fn stopped(&self) -> bool {
        if !self.is_stopped.load(Relaxed) && self.interrupt.is_some_and(Interrupt::requested) {
            self.stop();
        }
        self.is_stopped.load(Relaxed)
    }

    /// Whether `stopped` polls an interrupt on this thread.
    pub(super) fn polls_here(&self) -> bool {
        self.interrupt.is_some_and(Interrupt::is_here)
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    pub(super) fn outcome(&self) -> Result<(), Stop> {
        if self.is_stopped.load(Relaxed) { Err(Stop::Cancelled) } else { Ok(()) }
    }
}
