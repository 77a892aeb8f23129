//! The time loop, forward and backward.
//!
//! A layer's work is cut into *tasks*, one for each direction and group of sequences, and a task into *slices* of
//! units. Tasks never meet. Slices meet after every product whose result all of them need. A task takes its tokens
//! in *chunks*: the input's product, which does not depend on the state, is done for a whole chunk at once.

mod backward;
mod chunks;
mod forward;
mod operand;
mod plan;
mod tape;

use std::ops::Range;

pub use backward::{Backward, backward};
pub use forward::{Forward, Input, forward};
pub use plan::Plan;
pub use tape::Tape;

use crate::kernels::Kernels;
use crate::placed::{Addresses, StateRows};
use crate::product::{lanes, share};
use crate::rows::Rows;
use crate::simd::FloatMode;
use crate::team::{Crew, Progress};
use crate::{Placed, Real, Schedule, Stop};

/// What all tasks of a layer have in common.
struct Context<'a, T: 'static> {
    call: &'a crate::Context<'a>,
    schedule: &'a Schedule,
    plan: Plan,
    kernels: &'static Kernels<T>,
    /// Marks the steps that begin an episode.
    resets: Option<Addresses<bool>>,
}

/// One direction's pointers, for all of its threads.
struct Shared<D>(D);

// SAFETY: tasks write to different sequences or directions, slices to different columns, and a phase's writes are
// only read by other threads in later phases, which `Crew` orders.
unsafe impl<D> Sync for Shared<D> {}

impl<'a, T: Real> Context<'a, T> {
    fn new(call: &'a crate::Context, schedule: &'a Schedule, plan: Plan, resets: Option<Placed<'a, bool>>) -> Self {
        let resets = resets.map(|mask| mask.addresses(schedule, 1));
        Self { call, schedule, plan, kernels: Kernels::current(), resets }
    }

    /// Runs `task` for each of one or two directions and each group, on each thread of its crew.
    fn run<D>(
        &self,
        directions: &[Option<Shared<D>>; 2],
        task: impl Fn(&D, usize, &mut Crew) -> Result<(), Stop> + Sync,
    ) -> Result<(), Stop> {
        let count = directions.iter().flatten().count();
        let tasks = count * self.plan.groups();
        let progress = Progress::new(self.call, tasks, self.plan.slices())?;
        self.call.fill_seats(tasks * self.plan.slices(), self.plan.threads(), self.plan.cycles(), &|seat, signal| {
            let (index, mut crew) = progress.join(seat, signal);
            let _mode = FloatMode::flushing();
            if let Some(Shared(direction)) = &directions[index % count] {
                // A task only fails by seeing the signal, which `fill_seats` reports.
                _ = task(direction, index / count, &mut crew);
            }
        })
    }

    /// The lines, out of those that hold `width` columns, that belong to `slice`.
    fn lines(&self, width: usize, slice: usize) -> Range<usize> {
        share(width.div_ceil(lanes::<T>()), self.plan.slices(), slice)
    }

    /// The columns of those lines.
    fn columns(&self, width: usize, slice: usize) -> Range<usize> {
        let lines = self.lines(width, slice);
        width.min(lines.start * lanes::<T>())..width.min(lines.end * lanes::<T>())
    }

    /// Zeroes `columns` of those of `ranks` whose state is reset just before `step`. Row 0 of `state` is rank 0.
    ///
    /// A mark separates its time from the one before, whichever way the sequence is read.
    unsafe fn reset(&self, reverse: bool, step: usize, ranks: Range<usize>, state: Rows<T>, columns: Range<usize>) {
        let Some(resets) = self.resets else { return };
        for rank in ranks {
            let length = self.schedule.length(rank);
            let time = if reverse { length.wrapping_sub(step) } else { step };
            // SAFETY: the mask has a row for every time within the length, and the caller owns these columns.
            unsafe {
                if step < length && time < length && *resets.row(self.schedule, rank, time) {
                    state.at(rank).add(columns.start).write_bytes(0, columns.len());
                }
            }
        }
    }

    /// Copies `columns` of the caller's state to the rows of `ranks` in `ours`.
    unsafe fn gather(&self, theirs: StateRows<T>, ours: Rows<T>, ranks: Range<usize>, columns: Range<usize>) {
        for rank in ranks {
            // SAFETY: both have this row, and the caller owns these columns.
            unsafe {
                let from = theirs.row(self.schedule, rank).add(columns.start);
                ours.at(rank).add(columns.start).copy_from_nonoverlapping(from, columns.len());
            }
        }
    }

    /// The reverse of `gather`, from the rows that `ours` names for each rank.
    unsafe fn scatter(
        &self,
        theirs: StateRows<T>,
        ours: impl Fn(usize) -> Rows<T>,
        ranks: Range<usize>,
        columns: Range<usize>,
    ) {
        for rank in ranks {
            // SAFETY: both have this row, and the caller owns these columns.
            unsafe {
                let to = theirs.row(self.schedule, rank).add(columns.start);
                to.copy_from_nonoverlapping(ours(rank).at(rank).add(columns.start), columns.len());
            }
        }
    }
}

/// Lays arrays out in one scratch buffer.
#[derive(Default)]
struct Carver {
    /// Elements so far. It saturates, and the allocation then fails.
    len: usize,
}

/// `[groups, rows, stride]` within a scratch buffer.
#[derive(Clone, Copy)]
struct Region {
    offset: usize,
    rows: usize,
    stride: usize,
}

/// A stride for rows of `width`: an odd number of lines, which spreads the rows over all cache sets.
fn row_stride<T>(width: usize) -> usize {
    (width.div_ceil(lanes::<T>()) | 1).saturating_mul(lanes::<T>())
}

impl Carver {
    fn region<T>(&mut self, groups: usize, rows: usize, width: usize) -> Region {
        let region = Region { offset: self.len, rows, stride: row_stride::<T>(width) };
        self.len = self.len.saturating_add(groups.saturating_mul(rows).saturating_mul(region.stride));
        region
    }
}

impl Region {
    fn of<T>(self, scratch: *mut T, group: usize) -> Rows<T> {
        Rows::strided(scratch.wrapping_add(self.offset + group * self.rows * self.stride), self.stride)
    }
}
