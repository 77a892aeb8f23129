//! The same lengths in another form, and the index arrays by which other libraries describe a form.

use super::{Form, Layout};
use crate::Result;
use crate::error::refuse;
use crate::memory::collect;

impl Layout {
    /// The same lengths in another `form`. A padded one is as long as the longest sequence, and a packed one
    /// keeps sequences of equal length in the caller's order. None has a mask.
    pub fn to_form(&self, form: Form) -> Result<Self> {
        Self::new(form, None, self.lengths().iter().copied())
    }

    /// The same lengths in a padded form, with a time axis of `total_length`, or else of the longest length.
    pub fn to_padded(&self, batch_first: bool, total_length: Option<usize>) -> Result<Self> {
        let longest = self.schedule.steps();
        if let Some(total) = total_length.filter(|&total| total < longest) {
            refuse!(Argument, "total_length is {total}, but must be at least the longest length, {longest}.");
        }
        let form = if batch_first { Form::BatchFirst } else { Form::TimeFirst };
        Self::new(form, total_length, self.lengths().iter().copied())
    }

    /// The same lengths in the packed form. With `enforce_sorted`, lengths that ever increase are an error.
    pub fn to_packed(&self, enforce_sorted: bool) -> Result<Self> {
        let lengths = self.lengths();
        if enforce_sorted && let Some(index) = (1..lengths.len()).find(|&index| lengths[index] > lengths[index - 1]) {
            let (length, before) = (lengths[index], lengths[index - 1]);
            refuse!(
                Lengths => AnyOrder,
                "lengths[{index}] is {length} and follows {before}, but lengths must be sorted in decreasing order."
            );
        }
        self.to_form(Form::Packed)
    }

    /// `[batch + 1]`: where each sequence starts in the ragged form, and where the last one ends.
    pub fn offsets(&self) -> Result<Vec<usize>> {
        let offset = |sequence| self.schedule.starts().get(sequence).copied().unwrap_or(self.tokens());
        collect((0..self.batch() + 1).map(offset))
    }

    /// `[longest length]`: how many sequences are still running at each step.
    pub fn batch_sizes(&self) -> Result<Vec<usize>> {
        collect((0..self.schedule.steps()).map(|step| self.schedule.step_rows(step).len()))
    }

    /// `[batch]`: the caller's index of the k-th longest sequence.
    pub fn sorted_indices(&self) -> &[usize] {
        self.schedule.order()
    }

    /// `[batch]`: the inverse of [`sorted_indices`](Self::sorted_indices).
    pub fn unsorted_indices(&self) -> Result<Vec<usize>> {
        let mut ranks = collect(0..self.batch())?;
        for (rank, &sequence) in self.sorted_indices().iter().enumerate() {
            ranks[sequence] = rank;
        }
        Ok(ranks)
    }
}
