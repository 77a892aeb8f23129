//! One call's work, as the threads that share it see it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::crowding::CROWDING;
use super::sync::Backoff;
use super::{Signal, pool};
use crate::Host;

/// How long the caller waits awake for the others, and then how long it sleeps between looks.
const STAY_AWAKE: Duration = Duration::from_millis(3);
const NAP: Duration = Duration::from_micros(100);

pub(super) struct Job<'a> {
    /// The most threads that take part, the caller included.
    pub members: usize,
    /// A member's part: whatever nobody else has begun. One member alone does it all.
    work: &'a (dyn Fn(usize) + Sync),
    signal: &'a Signal<'a>,
    panicked: AtomicBool,
}

impl<'a> Job<'a> {
    pub fn new(members: usize, signal: &'a Signal, work: &'a (dyn Fn(usize) + Sync)) -> Self {
        Self { members, work, signal, panicked: AtomicBool::new(false) }
    }

    /// Does the work, of about `cycles` in all, on the threads of `host` or else on ours.
    pub fn run(self, host: Option<Host>, cycles: u64) {
        let alone = || self.take_part(0);
        let together = || match host {
            Some(host) => self.run_on(host),
            None => pool::run(&self),
        };
        CROWDING.choose(cycles, alone, together);
        assert!(!self.panicked.load(Relaxed), "a thread of the team panicked");
    }

    fn run_on(&self, host: Host) {
        let arrived = AtomicUsize::new(0);
        let departed = AtomicUsize::new(0);
        host(self.members, &|member| {
            if member >= self.members {
                return;
            }
            arrived.fetch_add(1, Relaxed);
            self.take_part(member);
            departed.fetch_add(1, Relaxed);
            // The host would wait for the others too, but without polling the interrupt.
            if self.signal.polls_here() {
                self.wait_while(|| departed.load(Relaxed) < arrived.load(Relaxed));
            }
        });
        if arrived.load(Relaxed) == 0 {
            self.take_part(0);
        }
    }

    fn guarded(&self, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.panicked.store(true, Relaxed);
            self.signal.stop();
        }
    }

    /// Does a member's part. It never unwinds.
    pub fn take_part(&self, member: usize) {
        self.guarded(|| (self.work)(member));
    }

    /// Waits on the caller's thread, which keeps polling its interrupt. It never unwinds.
    pub fn wait_while(&self, is_busy: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        let mut since = None;
        while is_busy() {
            if backoff.is_spinning() || since.get_or_insert_with(Instant::now).elapsed() < STAY_AWAKE {
                backoff.wait();
            } else {
                self.guarded(|| _ = self.signal.stopped());
                std::thread::sleep(NAP);
            }
        }
    }
}
