//! Where a pass's arrays are, for the tokens at hand.

use std::ops::Range;

use unpad_model::lower::{Array, Columns, Map, Pass};

use super::Input;
use super::chunks::{Chunk, Segment};
use super::task::Sweep;
use crate::placed::row_of;
use crate::rows::{Area, Rows};
use crate::{Real, map};

/// For each of the caller's arrays, the address of each token's row in a chunk. Every thread has its own.
#[derive(Clone, Copy)]
pub(super) struct Lists<T> {
    /// `[inputs + given + outputs + tape + gradients of the given, capacity]`
    pub first: *mut *mut T,
    pub capacity: usize,
}

/// The number of lists that `pass` needs.
pub(super) fn list_count(pass: &Pass) -> usize {
    gradient_list(pass, pass.given.len())
}

/// The index of the list for the gradient of this given.
pub(super) fn gradient_list(pass: &Pass, given: usize) -> usize {
    pass.inputs.len() + pass.given.len() + pass.outputs.len() + 1 + given
}

/// The index of the list for one of the caller's arrays, and the array's width.
#[inline(always)]
fn list_of(pass: &Pass, array: Array) -> (usize, usize) {
    let (inputs, given) = (pass.inputs.len(), pass.given.len());
    match array {
        Array::Input(index) => (index, pass.inputs[index]),
        Array::Given(index) => (inputs + index, pass.given[index]),
        Array::Output(index) => (inputs + given + index, pass.outputs[index]),
        _ => (inputs + given + pass.outputs.len(), pass.tape),
    }
}

/// The tokens that a stage works on: a chunk's, or a segment's. Rows count from the first of them.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a, T> {
    pub pass: &'a Pass,
    pub tokens: usize,
    /// The chunk's tokens before the first.
    pub offset: usize,
    pub lists: Lists<T>,
    pub constants: Area<T>,
    pub slots: Area<T>,
    /// Before the step and after it. Empty for a chunk.
    pub states: [Area<T>; 2],
}

impl<T: Copy> Frame<'_, T> {
    /// These `rows` of `columns`, which are not temporaries.
    #[inline(always)]
    pub fn locate(&self, columns: Columns, rows: Range<usize>) -> Rows<T> {
        debug_assert!(rows.end <= self.tokens, "outside the frame");
        let area = match columns.array {
            Array::Slots => self.slots,
            Array::State => self.states[0],
            Array::Next => self.states[1],
            Array::Constants => self.constants,
            Array::Parameter(_) | Array::Temporaries => unreachable!("a frame has no {:?}", columns.array),
            array => {
                let (list, width) = list_of(self.pass, array);
                self.listed(list, width)
            }
        };
        area.part(rows, columns.range())
    }

    /// As `locate`, for a block of the rows of `map`, whose temporaries are in the one row of `room`.
    #[inline(always)]
    pub fn with_temporaries(&self, room: Area<T>, map: &Map) -> impl Fn(Columns, Range<usize>) -> Rows<T> {
        let temporaries = room.reshaped([map::block_rows(map), map.temporaries]);
        #[inline(always)]
        move |columns, rows| match columns.array {
            Array::Temporaries => temporaries.part(0..rows.len(), columns.range()),
            _ => self.locate(columns, rows),
        }
    }

    /// All of its rows of `columns`.
    #[inline(always)]
    pub fn whole(&self, columns: Columns) -> Rows<T> {
        self.locate(columns, 0..self.tokens)
    }

    /// The rows, of `width`, in this list.
    #[inline(always)]
    pub fn listed(&self, list: usize, width: usize) -> Area<T> {
        Area::listed(self.lists.first.wrapping_add(list * self.lists.capacity + self.offset), [self.tokens, width])
    }

    /// The part of a chunk's frame that is `segment`, whose ranks have these rows of the `states`.
    #[inline(always)]
    pub fn of_segment(&self, segment: &Segment, states: [Area<T>; 2]) -> Self {
        let states = states.map(|area| area.down(segment.ranks.start));
        Self {
            tokens: segment.ranks.len(),
            offset: segment.offset,
            slots: self.slots.down(segment.offset),
            states,
            ..*self
        }
    }
}

impl<T: Real> Sweep<'_, T> {
    /// Fills `lists` for `chunk`.
    ///
    /// # Safety
    /// The lists are this thread's, and have room for this sweep's arrays and for the chunk's tokens.
    pub(super) unsafe fn fill_lists(&self, lists: Lists<T>, chunk: &Chunk) {
        let (schedule, pass) = (self.schedule, self.pass);
        assert!(chunk.tokens <= lists.capacity);
        let time = |rank, step| schedule.time(rank, step, self.direction.reverse);
        // SAFETY: the caller's promise. Only one list is borrowed at a time.
        let list = |index: usize| unsafe {
            std::slice::from_raw_parts_mut(lists.first.add(index * lists.capacity), chunk.tokens)
        };
        macro_rules! fill_from {
            ($list:expr, $rows:expr) => {
                for Segment { step, ranks, offset } in chunk.segments() {
                    let own = &mut list($list)[offset..offset + ranks.len()];
                    $rows.rows_of(schedule, ranks.start, step, self.direction.reverse, own);
                }
            };
        }

        for (index, input) in self.inputs.iter().enumerate() {
            match input {
                Input::Rows(rows) => fill_from!(index, rows),
                Input::Zeros => chunk.fill(list(index), |_, _| self.zeros()),
                Input::Folded(indices, table) => {
                    let index_at = |rank, step| indices.number(schedule, rank, time(rank, step));
                    chunk.fill(list(index), |rank, step| table.row(index_at(rank, step)).as_ptr().cast_mut());
                }
            }
        }
        for (index, given) in self.given.iter().enumerate() {
            chunk.fill(list(list_of(pass, Array::Given(index)).0), |rank, _| row_of(given, schedule, rank));
        }
        for (index, output) in self.outputs.iter().enumerate() {
            let Some(rows) = output else { continue };
            fill_from!(list_of(pass, Array::Output(index)).0, rows);
        }
        if pass.tape > 0 {
            let row = |rank, step| schedule.step_rows(step).start + rank;
            chunk.fill(list(list_of(pass, Array::Tape).0), |rank, step| {
                self.tape.wrapping_add(row(rank, step) * pass.tape)
            });
        }
        for (index, gradient) in self.gradients.iter().flat_map(|gradients| &gradients.given).enumerate() {
            let Some(gradient) = gradient else { continue };
            chunk.fill(list(gradient_list(pass, index)), |rank, _| row_of(gradient, schedule, rank));
        }
    }
}
