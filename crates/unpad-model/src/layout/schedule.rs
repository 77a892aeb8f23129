//! The order in which sequences run, and where each of their rows lives.

use std::cmp::Reverse;
use std::ops::Range;

use ndarray::ArrayView2;

use crate::Result;
use crate::memory::{collect, make_room, out_of_memory};

/// How the rows of a batch are arranged in an array of shape `[major, minor, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// `[time, sequence, width]`
    Padded,
    /// `[token, 1, width]`, one sequence after another, in the caller's order.
    Ragged,
    /// `[token, 1, width]`, one step after another, each in order of rank.
    Packed,
}

/// Lengths as a longest-first order and a count of live rows per step.
///
/// A sequence's *rank* is its position in that order. The kernels rely on the fields agreeing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// `[batch]`, in the caller's order.
    lengths: Vec<usize>,
    /// `[batch]`: the tokens before each sequence, in the caller's order.
    starts: Vec<usize>,
    /// `[batch]`: the caller's index of each rank.
    order: Vec<usize>,
    /// `[steps]`: the tokens up to and including each step. Its increments never grow, so the live ranks are a prefix.
    step_ends: Vec<usize>,
    /// `[tokens]`, packed: where on a padded array's time axis each lies. Empty if all sequences start it, unbroken.
    padded_times: Vec<usize>,
    /// The part of a padded array's time axis that holds tokens.
    padded_steps: usize,
}

impl Schedule {
    /// Starts over with these lengths, in a stable order, reusing the memory. An error leaves it empty.
    pub fn refill(&mut self, lengths: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        let mut next = std::mem::take(self);
        make_room(&mut next.lengths, lengths.len())?;
        next.lengths.extend(lengths);
        make_room(&mut next.order, next.lengths.len())?;
        next.order.extend(0..next.lengths.len());
        next.order.sort_unstable_by_key(|&sequence| (Reverse(next.lengths[sequence]), sequence));

        make_room(&mut next.starts, next.lengths.len())?;
        let mut tokens = 0usize;
        for &length in &next.lengths {
            next.starts.push(tokens);
            tokens = tokens.checked_add(length).ok_or_else(|| out_of_memory(usize::MAX))?;
        }

        make_room(&mut next.step_ends, next.order.first().map_or(0, |&longest| next.lengths[longest]))?;
        let mut end = 0;
        for (rank, &sequence) in next.order.iter().enumerate().rev() {
            for _ in next.step_ends.len()..next.lengths[sequence] {
                end += rank + 1;
                next.step_ends.push(end);
            }
        }
        next.padded_times.clear();
        next.padded_steps = next.steps();
        *self = next;
        Ok(())
    }

    /// Spreads each sequence over the places that `mask`, `[batch, time]`, marks in a padded array.
    pub(super) fn spread(&mut self, mask: ArrayView2<bool>) -> Result<()> {
        let mut times = collect(std::iter::repeat_n(0, self.tokens()))?;
        let (mut end, mut has_gaps) = (0, false);
        for (rank, &sequence) in self.order.iter().enumerate() {
            let marks = mask.row(sequence).into_iter().enumerate();
            let mut count = 0;
            for (time, _) in marks.filter(|&(_, &is_real)| is_real) {
                times[self.step_rows(count).start + rank] = time;
                has_gaps |= time != count;
                end = end.max(time + 1);
                count += 1;
            }
            assert_eq!(count, self.lengths[sequence]);
        }
        if has_gaps {
            (self.padded_times, self.padded_steps) = (times, end);
        }
        Ok(())
    }

    /// Breaks ties as `order` does, which must list every sequence once, longest first.
    pub fn reorder(&mut self, order: Vec<usize>) {
        assert!(self.padded_times.is_empty());
        self.order.copy_from_slice(&order);
        self.order.sort_unstable();
        let is_permutation = self.order.iter().copied().eq(0..order.len());
        let mut taken = std::mem::take(self);
        assert!(is_permutation && order.is_sorted_by_key(|&sequence| Reverse(taken.lengths[sequence])));
        taken.order = order;
        *self = taken;
    }

    /// The number of sequences.
    #[inline]
    pub fn batch(&self) -> usize {
        self.lengths.len()
    }

    /// The longest length.
    #[inline]
    pub fn steps(&self) -> usize {
        self.step_ends.len()
    }

    /// The least that the time axis of a padded array can be. Under a mask it may be more than the longest length.
    #[inline]
    pub fn padded_steps(&self) -> usize {
        self.padded_steps
    }

    /// Whether a mask leaves some sequence's tokens elsewhere than at the start of a padded array.
    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.padded_times.is_empty()
    }

    /// The sum of the lengths.
    #[inline]
    pub fn tokens(&self) -> usize {
        self.step_ends.last().copied().unwrap_or(0)
    }

    /// `[batch]`, in the caller's order.
    #[inline]
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// `[batch]`: the tokens before each sequence, in the caller's order.
    #[inline]
    pub fn starts(&self) -> &[usize] {
        &self.starts
    }

    /// `[batch]`: the caller's index of each rank.
    #[inline]
    pub fn order(&self) -> &[usize] {
        &self.order
    }

    /// The length of the sequence at `rank`.
    #[inline]
    pub fn length(&self, rank: usize) -> usize {
        self.lengths[self.order[rank]]
    }

    /// The time of the sequence at `rank` that a direction reads at its `step`.
    #[inline]
    pub fn time(&self, rank: usize, step: usize, reverse: bool) -> usize {
        if reverse { self.length(rank) - 1 - step } else { step }
    }

    /// The packed rows of `step`, one for each rank that is still running.
    #[inline]
    pub fn step_rows(&self, step: usize) -> Range<usize> {
        step.checked_sub(1).map_or(0, |before| self.step_ends[before])..self.step_ends[step]
    }

    /// The `[major, minor]` index of the row that the sequence at `rank` has at `time`, which counts its real steps.
    #[inline]
    pub fn position(&self, place: Place, rank: usize, time: usize) -> [usize; 2] {
        match place {
            Place::Padded if self.padded_times.is_empty() => [time, self.order[rank]],
            Place::Padded => [self.padded_times[self.step_rows(time).start + rank], self.order[rank]],
            Place::Ragged => [self.starts[self.order[rank]] + time, 0],
            Place::Packed => [self.step_rows(time).start + rank, 0],
        }
    }
}
