//! Moves states between the caller's arrays and the sweep's own, and resets them.

use std::ops::Range;

use ndarray::Ix2;
use unpad_model::lower::Pass;

use super::chunks::Segment;
use super::operand::Seat;
use super::task::Sweep;
use crate::placed::{ViewMut, check_rows, is_reset, row_of};
use crate::{Real, Schedule};

/// For each state: its columns in the sweep's rows, the caller's array that has it, and its first column there.
fn locate<'s, 'v, T>(
    arrays: &'s [ViewMut<'v, T, Ix2>],
    pass: &'s Pass,
) -> impl Iterator<Item = (&'s Range<usize>, &'s ViewMut<'v, T, Ix2>, usize)> {
    let (mut index, mut used) = (0, 0);
    pass.states.iter().map(move |columns| {
        if used == arrays[index].ncols() {
            (index, used) = (index + 1, 0);
        }
        used += columns.len();
        (columns, &arrays[index], used - columns.len())
    })
}

/// Checks that `arrays` hold the states of `pass` and nothing else, each within one array.
pub(super) fn check<T>(arrays: &[ViewMut<T, Ix2>], pass: &Pass, schedule: &Schedule) {
    arrays.iter().for_each(|array| check_rows(array, schedule, array.ncols()));
    assert!(locate(arrays, pass).all(|(columns, array, first)| first + columns.len() <= array.ncols()));
    assert_eq!(arrays.iter().map(|array| array.ncols()).sum::<usize>(), pass.states.iter().map(Range::len).sum());
}

impl<T: Real> Sweep<'_, T> {
    /// For each state: its columns in the sweep's rows, and the caller's row of it for the sequence at `rank`.
    pub(super) fn states_of(&self, rank: usize) -> impl Iterator<Item = (Range<usize>, *mut T)> {
        let row = move |array: &ViewMut<T, Ix2>, first| row_of(array, self.schedule, rank).wrapping_add(first);
        locate(self.caller_states, self.pass).map(move |(columns, array, first)| (columns.clone(), row(array, first)))
    }
}

impl<T: Real> Seat<'_, T> {
    /// Calls `work` with the sweep's row, the caller's row and their length, for this seat's part of each state of each
    /// of its group's sequences. `copy` says, from a sequence's length, which of the sweep's two rows is meant.
    fn each_state(self, copy: impl Fn(usize) -> usize, work: impl Fn(*mut T, *mut T, usize)) {
        let (sweep, schedule) = (self.sweep, self.sweep.schedule);
        let areas = [0, 1].map(|copy| sweep.scratch.area(sweep.states, copy));
        for (columns, array, first) in locate(sweep.caller_states, sweep.pass) {
            let own = self.columns(columns.len());
            for rank in sweep.plan.group(self.group) {
                let ours =
                    areas[copy(schedule.length(rank))].row(rank, columns.start + own.start..columns.start + own.end);
                work(ours, row_of(array, schedule, rank).wrapping_add(first + own.start), own.len());
            }
        }
    }

    /// Copies the caller's states to where each sequence's first step of this pass reads them.
    ///
    /// # Safety
    /// No other thread is in this seat, and no step has begun.
    pub(super) unsafe fn gather_states(self) {
        let is_derivative = self.sweep.is_derivative();
        let copy = |length: usize| if is_derivative { (length + 1) % 2 } else { 0 };
        // SAFETY: both rows have these columns, which are this seat's.
        self.each_state(copy, |ours, theirs, len| unsafe { ours.copy_from_nonoverlapping(theirs, len) });
        if !is_derivative {
            // SAFETY: the caller's promise, and these are the columns that were just written.
            unsafe { self.reset(0, self.sweep.plan.group(self.group), 0) };
        }
    }

    /// Hands the states back.
    ///
    /// # Safety
    /// No other thread is in this seat, and every step has ended.
    pub(super) unsafe fn end(self) {
        let is_derivative = self.sweep.is_derivative();
        if self.sweep.gradients.is_none_or(|gradients| gradients.wants_states) {
            let copy = |length: usize| if is_derivative { 1 } else { length % 2 };
            // SAFETY: both rows have these columns, which are this seat's, and the caller's array may be written.
            self.each_state(copy, |ours, theirs, len| unsafe { theirs.copy_from_nonoverlapping(ours, len) });
        }
    }

    /// Zeroes what `segment` has just written, where it would cross into another episode.
    ///
    /// # Safety
    /// No other thread is in this seat, the segment's step has ended, and the next has not begun.
    pub(super) unsafe fn reset_after(self, segment: &Segment) {
        let later_step = if self.sweep.is_derivative() { segment.step } else { segment.step + 1 };
        // SAFETY: the caller's promise.
        unsafe { self.reset(later_step, segment.ranks.clone(), 1 - segment.step % 2) }
    }

    /// Zeroes this seat's columns in `copy` of the states, for those of `ranks` that are reset just before `step`.
    ///
    /// # Safety
    /// No other thread touches those columns.
    unsafe fn reset(self, step: usize, ranks: Range<usize>, copy: usize) {
        let (sweep, schedule) = (self.sweep, self.sweep.schedule);
        let Some(marks) = sweep.resets else { return };
        let area = sweep.scratch.area(sweep.states, copy);
        for rank in ranks {
            if is_reset(&marks, schedule, sweep.direction.reverse, rank, step) {
                for state in &sweep.pass.states {
                    let own = self.columns(state.len());
                    // SAFETY: the caller's promise, and zero bits are the number zero.
                    unsafe { area.row(rank, state.start + own.start..state.start + own.end).write_bytes(0, own.len()) };
                }
            }
        }
    }
}
