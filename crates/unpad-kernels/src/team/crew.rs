//! Several threads on one time loop, each with a slice of the units.
//!
//! The loop is a sequence of *phases*, and no slice starts one before all have finished the last. A slice whose
//! own thread is absent is done by another, so the loop ends however few threads turn up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Signal;
use super::sync::{AtomicUsize, Backoff};
use crate::Stop;

/// Counters stand this far apart, so that no two share a pair of cache lines.
pub(super) const SPACING: usize = 128 / size_of::<usize>();
/// For each slice: how many of its phases have been begun, and how many finished.
pub(super) const COUNTERS: usize = 2;

/// One thread's view of a task. Every member must go through the same phases.
pub(crate) struct Crew<'a> {
    /// `[slices, COUNTERS, SPACING]`, of which each row's first is used. Empty for a task of one slice.
    counters: &'a [AtomicUsize],
    signal: &'a Signal<'a>,
    own: usize,
    phase: usize,
    /// Whether it did another's slice in the last phase, and so need not wait to see if it must again.
    covering: bool,
}

impl<'a> Crew<'a> {
    /// For the thread of slice `own`. The task's `counters` start at zero.
    pub(super) fn new(counters: &'a [AtomicUsize], own: usize, signal: &'a Signal) -> Self {
        Self { counters, signal, own, phase: 0, covering: false }
    }

    fn begun(&self, slice: usize) -> &AtomicUsize {
        &self.counters[slice * COUNTERS * SPACING]
    }

    fn finished(&self, slice: usize) -> &AtomicUsize {
        &self.counters[(slice * COUNTERS + 1) * SPACING]
    }

    /// Does `slice` of this phase, unless another thread has begun it.
    fn attempt(&self, slice: usize, work: &impl Fn(usize)) -> bool {
        // Relaxed is enough: this thread has already acquired every slice's end of the phase before.
        let begun = self.begun(slice);
        let claimed = begun.load(Relaxed) == self.phase
            && begun.compare_exchange(self.phase, self.phase + 1, Relaxed, Relaxed).is_ok();
        if claimed {
            work(slice);
            self.finished(slice).store(self.phase + 1, Release);
        }
        claimed
    }

    /// Returns once `work` has run for every slice, on whichever threads. What it wrote is then visible here.
    pub fn phase(&mut self, work: impl Fn(usize)) -> Result<(), Stop> {
        let slices = self.counters.len() / (COUNTERS * SPACING);
        if slices <= 1 {
            work(0);
            return Ok(());
        }
        self.attempt(self.own, &work);
        let was_covering = std::mem::take(&mut self.covering);
        for slice in (self.own + 1..slices).chain(0..=self.own) {
            let mut backoff = Backoff::default();
            while self.finished(slice).load(Acquire) <= self.phase {
                // Looking at a late slice takes its line from the thread that is about to claim it.
                if (was_covering || !backoff.is_patient()) && self.attempt(slice, &work) {
                    self.covering = true;
                    break;
                }
                if !backoff.is_spinning() {
                    self.go_on()?;
                }
                backoff.wait();
            }
        }
        self.phase += 1;
        Ok(())
    }

    /// An error if the call is being abandoned.
    pub fn go_on(&self) -> Result<(), Stop> {
        if self.signal.stopped() { Err(Stop::Cancelled) } else { Ok(()) }
    }
}
