//! The memory in which a call's crews count their phases.

use std::sync::atomic::AtomicUsize;

use super::Signal;
use super::crew::{COUNTERS, Crew, SPACING};
use crate::{Buffer, Context, Stop};

/// How far each slice of each task has come.
pub(crate) struct Progress {
    /// `[tasks, slices, COUNTERS, SPACING]`, only reached through `counters`. Empty for one slice.
    _memory: Buffer<usize>,
    counters: *const [AtomicUsize],
    tasks: usize,
    slices: usize,
}

// SAFETY: the pointer is to atomics that it owns, and nothing else reads or writes their memory.
unsafe impl Sync for Progress {}

impl Progress {
    pub fn new(context: &Context, tasks: usize, slices: usize) -> Result<Self, Stop> {
        let len = tasks * Self::per_task(slices);
        let mut memory = context.scratch::<usize>(len)?;
        memory.iter_mut().step_by(SPACING).for_each(|counter| *counter = 0);
        let counters = std::ptr::slice_from_raw_parts(memory.as_mut_ptr().cast(), len);
        Ok(Self { _memory: memory, counters, tasks, slices })
    }

    fn per_task(slices: usize) -> usize {
        if slices > 1 { slices * COUNTERS * SPACING } else { 0 }
    }

    /// The task of `seat`, and its place in that task's crew.
    pub fn join<'a>(&'a self, seat: usize, signal: &'a Signal) -> (usize, Crew<'a>) {
        let (task, own) = (seat / self.slices, seat % self.slices);
        assert!(task < self.tasks);
        // SAFETY: `_memory` keeps the block, which does not move, for as long as `self`. It is initialised, aligned to
        // a line and was borrowed mutably, and an `AtomicUsize` has the size and the values of a `usize`.
        let counters = unsafe { &*self.counters };
        let per_task = Self::per_task(self.slices);
        (task, Crew::new(&counters[task * per_task..][..per_task], own, signal))
    }
}
