//! Keeps small calls on their caller's thread while the machine has no core to spare.
//!
//! A thread that the system has descheduled comes back after milliseconds. A host such as OpenMP waits for its whole
//! team, and anybody waits for a thread that is in the middle of its part. A large call can bear that and a small one
//! cannot. So once a small call has been held up for longer than sharing has lately saved, small calls run alone for
//! many times as long as that took. Their plans stay the same, and so do their bits.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A call of more cycles than this is not small.
const SMALL_CYCLES: u64 = 4_000_000;
/// A call was held up if it took this much longer than on one thread of a slow machine.
const HELD_UP: Duration = Duration::from_micros(700);
const SLOW_CYCLES_PER_MICROSECOND: u64 = 1000;
/// Small calls run alone for this many times as long as the call that was held up, but no longer than the limit.
const RESPITE_FACTOR: u32 = 64;
const MAX_RESPITE: Duration = Duration::from_millis(500);
/// Savings count up to this much, so that a long calm does not excuse a crowded machine.
const MAX_SAVED: Duration = Duration::from_millis(20);

/// Crowding is a state of the machine, so all contexts share what is known of it.
pub(super) static CROWDING: Crowding = Crowding::new();

/// Only ever `try_lock`ed: a thread may have held it when the process forked.
pub(super) struct Crowding(Mutex<Record>);

struct Record {
    /// What sharing has saved, less what it has lost. A call that is on time is taken to save half of its time.
    saved: Duration,
    alone_until: Option<Instant>,
}

impl Crowding {
    const fn new() -> Self {
        Self(Mutex::new(Record { saved: Duration::ZERO, alone_until: None }))
    }

    /// Does work of about `cycles` in one of the two ways.
    pub fn choose(&self, cycles: u64, alone: impl FnOnce(), together: impl FnOnce()) {
        if cycles > SMALL_CYCLES {
            return together();
        }
        let start = Instant::now();
        if self.is_crowded(start) {
            return alone();
        }
        together();
        self.record(cycles, start, Instant::now());
    }

    fn is_crowded(&self, now: Instant) -> bool {
        self.0.try_lock().is_ok_and(|record| record.alone_until.is_some_and(|until| now < until))
    }

    fn record(&self, cycles: u64, start: Instant, end: Instant) {
        let taken = end - start;
        let expected = Duration::from_micros(cycles / SLOW_CYCLES_PER_MICROSECOND);
        let Ok(mut record) = self.0.try_lock() else { return };
        if taken <= expected + HELD_UP {
            record.saved = (record.saved + taken.min(expected) / 2).min(MAX_SAVED);
            return;
        }
        if taken > record.saved {
            record.alone_until = Some(end + taken.saturating_mul(RESPITE_FACTOR).min(MAX_RESPITE));
        }
        record.saved = record.saved.saturating_sub(taken);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_calls_run_alone_for_a_while_after_one_was_held_up() {
        let crowding = Crowding::new();
        let start = Instant::now();
        let at = |microseconds| start + Duration::from_micros(microseconds);

        crowding.record(100_000, start, at(500));
        assert!(!crowding.is_crowded(at(501)));
        crowding.record(100_000, start, at(3000));
        assert!(crowding.is_crowded(at(100_000)));
        assert!(!crowding.is_crowded(at(300_000)));

        // A process that was suspended for an hour does not run alone for days.
        crowding.record(100_000, start, at(3_600_000_000));
        assert!(!crowding.is_crowded(at(3_601_000_000)));
        crowding.choose(SMALL_CYCLES, || (), || panic!("a small call was shared"));
        crowding.choose(SMALL_CYCLES + 1, || panic!("a large call ran alone"), || ());
    }

    #[test]
    fn a_rare_delay_is_borne_while_sharing_saves_more() {
        let (crowding, start) = (Crowding::new(), Instant::now());
        let at = |microseconds| start + Duration::from_micros(microseconds);
        (0..20).for_each(|_| crowding.record(1_000_000, start, at(500)));
        crowding.record(1_000_000, start, at(3000));
        assert!(!crowding.is_crowded(at(3001)));
        crowding.record(1_000_000, start, at(3000));
        assert!(crowding.is_crowded(at(3001)));
    }
}
