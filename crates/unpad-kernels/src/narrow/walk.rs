//! The loop over a narrow layer's steps, which moves rows between the caller's arrays and the sheets.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::ops::Range;

use unpad_model::lower::{Array, Term};

use super::step::{SHEET_ROWS, Step, row_of};
use super::{Job, Shape};
use crate::placed::{is_reset, row_of as state_row};
use crate::simd::{MAX_LANES, Vector};
use crate::{Mode, Real};

/// The vectors in a row abreast of `width` numbers: whole squares, and an odd number to spread the rows over the cache.
fn turned(width: usize) -> usize {
    width.next_multiple_of(MAX_LANES) + 1
}

/// The vectors that follow the weights in a job's room: two sheets, and the input abreast.
pub(super) fn vectors(shape: Shape) -> usize {
    2 * SHEET_ROWS * turned(shape.units) + turned(shape.inputs)
}

/// Takes the sequences of `ranks` through those of `steps` that each has: abreast, if they are several.
///
/// # Safety
/// That of [`Job::run`], and the weights are laid out. A vector has a lane for each rank, and the first has all steps.
pub(crate) unsafe fn walk<V: Vector>(job: &Job<V::T>, ranks: Range<usize>, steps: Range<usize>) {
    // SAFETY: both ask what this function does.
    unsafe {
        if ranks.len() == 1 { steps_of::<V, false>(job, ranks, steps) } else { steps_of::<V, true>(job, ranks, steps) }
    }
}

/// # Safety
/// That of [`walk`]. There is one rank unless `ABREAST`.
unsafe fn steps_of<V: Vector, const ABREAST: bool>(job: &Job<V::T>, ranks: Range<usize>, steps: Range<usize>) {
    let (schedule, shape, direction) = (job.schedule, job.shape, job.direction);
    let (stores, tape_stride) = (&job.outline().stores[..], direction.pass().tape);
    let count = if ABREAST { shape.units } else { shape.units.div_ceil(V::LANES) };
    let stride = V::LANES * if ABREAST { turned(shape.units) } else { count };
    let [previous, sheet, turned_input] =
        [0, 1, 2].map(|sheets| job.room.wrapping_add(shape.weights_room() + sheets * SHEET_ROWS * stride));
    let keeps_all = direction.mode == Mode::Record;
    let mut step = Step { shape, weights: job.room, input: turned_input, count, stride, previous, sheet, keeps_all };
    let kernel = shape.kind.kernel::<V, ABREAST>();
    let spacing = if ABREAST { V::LANES } else { 1 };
    let each_number = |sheet: *mut V::T, rank: usize, work: fn(*mut V::T, *mut V::T)| {
        job.each_number(rank, sheet.wrapping_add(rank - ranks.start), [stride, spacing], work);
    };

    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Only rows of live sequences are touched, each within the width that was
        // checked for it, and the room was sized for the sheets and the input.
        || unsafe {
            let mut live = ranks.clone();
            live.clone().for_each(|rank| each_number(step.previous, rank, |ours, theirs| *ours = *theirs));
            for index in steps {
                while schedule.length(live.end - 1) <= index {
                    live.end -= 1;
                    each_number(step.previous, live.end, |ours, theirs| *theirs = *ours);
                }
                if let Some(marks) = &job.resets {
                    for rank in live.clone().filter(|&rank| is_reset(marks, schedule, direction.reverse, rank, index)) {
                        each_number(step.previous, rank, |ours, _| ours.write_bytes(0, 1));
                    }
                }

                let time = |rank| schedule.time(rank, index, direction.reverse);
                let input_row = |rank| job.input.row(schedule, rank, time(rank));
                if ABREAST {
                    turn_in::<V>(&rows(&live, input_row)[..live.len()], shape.inputs, turned_input);
                } else {
                    step.input = input_row(live.start);
                }
                kernel(&step);

                for &(term, to) in stores {
                    let sheet = if matches!(term, Term::State(_)) { step.previous } else { step.sheet };
                    let from = sheet.add(row_of(term) * stride);
                    let row = |rank| match to.array {
                        Array::Tape => job.tape.add((schedule.step_rows(index).start + rank) * tape_stride + to.start),
                        _ => job.output.row(schedule, rank, time(rank)).add(to.start),
                    };
                    if ABREAST {
                        turn_out::<V>(from, shape.units, &rows(&live, row)[..live.len()]);
                    } else {
                        let row = row(live.start);
                        for at in (0..count).map(|vector| vector * V::LANES) {
                            V::load(from.add(at)).store_within(row, at, shape.units);
                        }
                    }
                }
                std::mem::swap(&mut step.previous, &mut step.sheet);
            }
            live.for_each(|rank| each_number(step.previous, rank, |ours, theirs| *theirs = *ours));
        },
    );
}

impl<T: Real> Job<'_, T> {
    /// Calls `work` with the sheet's and the caller's place of each number of a sequence's states.
    /// From `first` on, the sheet has states and units these `distances` apart.
    #[inline]
    fn each_number(&self, rank: usize, first: *mut T, distances: [usize; 2], work: impl Fn(*mut T, *mut T)) {
        let units = self.shape.units;
        let states = self.states.iter().flat_map(|array| {
            let row = state_row(array, self.schedule, rank);
            (0..array.ncols()).step_by(units).map(move |column| row.wrapping_add(column))
        });
        for (state, theirs) in states.enumerate() {
            let ours = first.wrapping_add(state * distances[0]);
            (0..units).for_each(|unit| work(ours.wrapping_add(unit * distances[1]), theirs.wrapping_add(unit)));
        }
    }
}

/// The row of each of the `live` ranks.
#[inline(always)]
fn rows<T>(live: &Range<usize>, row: impl Fn(usize) -> *mut T) -> [*mut T; MAX_LANES] {
    let mut rows = [std::ptr::null_mut(); MAX_LANES];
    for (entry, rank) in rows.iter_mut().zip(live.clone()) {
        *entry = row(rank);
    }
    rows
}

/// Makes a vector of each column of `rows`, with zeros in its other lanes.
///
/// # Safety
/// The rows have `width` numbers, and `to` has room for as many vectors in whole squares.
#[inline(always)]
unsafe fn turn_in<V: Vector>(rows: &[*mut V::T], width: usize, to: *mut V::T) {
    for first in (0..width).step_by(V::LANES) {
        let mut square = [V::zero(); MAX_LANES];
        unrolled!(lane in lanes below V::LANES => {
            if let Some(&row) = rows.get(lane) {
                // SAFETY: the load stops at the row's end.
                square[lane] = unsafe { V::load_within(row, first, width) };
            }
        });
        let square = V::transpose(square);
        unrolled!(column in lanes below V::LANES => {
            // SAFETY: it is within a square that has columns of the rows.
            unsafe { square[column].store(to.add((first + column) * V::LANES)) };
        });
    }
}

/// The reverse of [`turn_in`].
///
/// # Safety
/// The same, and the rows are this thread's.
#[inline(always)]
unsafe fn turn_out<V: Vector>(from: *const V::T, width: usize, rows: &[*mut V::T]) {
    for first in (0..width).step_by(V::LANES) {
        let mut square = [V::zero(); MAX_LANES];
        unrolled!(column in lanes below V::LANES => {
            // SAFETY: it is within a square that has columns of the rows.
            square[column] = unsafe { V::load(from.add((first + column) * V::LANES)) };
        });
        let square = V::transpose(square);
        unrolled!(lane in lanes below V::LANES => {
            if let Some(&row) = rows.get(lane) {
                // SAFETY: the store stops at the row's end.
                unsafe { square[lane].store_within(row, first, width) };
            }
        });
    }
}
