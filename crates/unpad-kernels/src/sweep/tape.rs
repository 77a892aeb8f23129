//! What the forward pass keeps for the backward pass.

use super::row_stride;
use crate::product::lanes;
use crate::rows::Rows;
use crate::{Buffer, Direction, Real, Schedule, Stop};

/// One row for each token of one direction, packed by step: the state before the step, then what the cell keeps.
#[derive(Debug)]
pub struct Tape<T> {
    values: Buffer<T>,
    /// The initial state was zero.
    pub(super) from_zero: bool,
}

/// Where a tape's rows are.
#[derive(Clone, Copy)]
pub(super) struct TapeRows<T> {
    pub previous: Rows<T>,
    pub kept: Rows<T>,
}

/// The column of the cell's part, and the stride.
fn shape<T: Real>(direction: &Direction<T>) -> (usize, usize) {
    let kept = crate::cell::wiring(&direction.cell).kept.expect("a trainable cell");
    assert!(direction.aux.is_none() && direction.peepholes().is_none());
    let state = direction.width().next_multiple_of(lanes::<T>());
    (state, row_stride::<T>(state + kept * direction.pitch()))
}

impl<T: Real> Tape<T> {
    /// Room for one pass of `direction`, which must be trainable, over `schedule`.
    pub fn new(direction: &Direction<T>, schedule: &Schedule) -> Result<Self, Stop> {
        Ok(Self { values: Buffer::scratch(schedule.tokens().saturating_mul(shape(direction).1))?, from_zero: false })
    }

    fn rows_at(&self, first: *const T, direction: &Direction<T>, schedule: &Schedule) -> TapeRows<T> {
        let (state, stride) = shape(direction);
        assert_eq!(Some(self.values.len()), schedule.tokens().checked_mul(stride));
        let previous = Rows::strided(first, stride);
        TapeRows { previous, kept: previous.right(state) }
    }

    pub(super) fn rows_to_read(&self, direction: &Direction<T>, schedule: &Schedule) -> TapeRows<T> {
        self.rows_at(self.values.as_ptr(), direction, schedule)
    }

    pub(super) fn rows_to_write(&mut self, direction: &Direction<T>, schedule: &Schedule) -> TapeRows<T> {
        let first = self.values.as_mut_ptr();
        self.rows_at(first, direction, schedule)
    }
}

impl<T: Copy> TapeRows<T> {
    /// From the row of `rank` at `step` on.
    pub fn at(self, schedule: &Schedule, step: usize, rank: usize) -> Self {
        let row = schedule.step_rows(step).start + rank;
        Self { previous: self.previous.down(row), kept: self.kept.down(row) }
    }
}
