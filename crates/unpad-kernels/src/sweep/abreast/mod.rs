//! The time loop for many sequences on a narrow cell, whose rows would leave most of a vector empty.
//!
//! The sequences run *abreast*: a vector holds one column of several of them. It walks the same phases, a step at a
//! time, and each sequence's sums keep their order, so the bits are the same.

mod lanes;
mod sheet;

use std::ops::Range;

use unpad_model::lower::{Array, Columns, Pass, Reduction, Stage};
use unpad_model::program::Op;

use self::lanes::COLUMN_STEP;
pub(crate) use self::lanes::LaneKernels;
use self::sheet::Sheet;
use super::Input;
use super::task::{Sweep, Turn};
use crate::kernels::Kernels;
use crate::map::{self, Extent};
use crate::placed::is_reset;
use crate::product::DEPTH;
use crate::simd::MAX_LANES;
use crate::team::Crew;
use crate::{Direction, Real, Schedule, Stop};

/// The sequences that go through their steps together: enough to spread the dispatch of an instruction thin.
const BLOCK: usize = 3 * MAX_LANES;
/// Wider states fill a line well enough.
const MOST_UNITS: usize = 12;
/// With idle lanes, a token may cost as much as so many units.
const MOST_COST: usize = 14;
/// What keeps a block's sheet, and the sums of the weights' gradients, near the size of L1.
const MOST_COLUMNS: usize = 1024;
const MOST_WEIGHTS: usize = 2048;
/// Fewer rows in a step leave too many lanes idle, and fewer steps do not repay the setting up.
const FEWEST_ROWS: usize = 8;
const FEWEST_STEPS: usize = 4;
const FEWEST_TOKENS: usize = 192;
/// The steps between two looks at the interrupt.
const STEPS_AT_ONCE: usize = 256;

/// The sizes of a direction that suits this loop.
#[derive(Clone, Copy)]
pub(super) struct Abreast {
    columns: usize,
    /// The numbers of all products' weights, and the vectors of all reductions' sums.
    weights: usize,
    sums: usize,
}

/// The two factors of `reduction`, of which a total lacks the second.
fn factors(reduction: &Reduction) -> (Columns, Option<Columns>) {
    match *reduction {
        Reduction::Outer { left, right, .. } => (left, Some(right)),
        Reduction::Total { of, .. } | Reduction::Subtotal { of, .. } => (of, None),
    }
}

fn sum_count(reduction: &Reduction) -> usize {
    let (left, right) = factors(reduction);
    left.width * right.map_or(1, |right| right.width)
}

fn weight_count(depth: usize, width: usize) -> usize {
    depth * width.next_multiple_of(COLUMN_STEP)
}

/// Whether all that `pass` computes from is a column of the sheet, and only meets others in products.
fn can_be_turned(pass: &Pass) -> bool {
    let mut instructions = pass.phases().flat_map(|(_, phase)| &phase.map.instructions);
    let mut summed = pass.reductions.iter().map(factors).flat_map(|(left, right)| right.into_iter().chain([left]));
    instructions.all(|instruction| matches!(instruction.op, Op::Constant(_) | Op::Apply(_) | Op::Body(_)))
        && summed.all(|columns| columns.array != Array::Constants)
        && pass.given.is_empty()
}

impl Abreast {
    /// `None` if the other loop would be as quick, or if only it can run `direction`.
    #[inline]
    pub fn of<T: Real>(direction: &Direction<T>, schedule: &Schedule) -> Option<Self> {
        let (pass, steps) = (direction.pass(), schedule.steps());
        let has_many_rows = steps >= FEWEST_STEPS && schedule.tokens() >= FEWEST_TOKENS.max(FEWEST_ROWS * steps);
        let is_narrow = || {
            let rows = schedule.tokens() / steps;
            let paid_rows = rows.next_multiple_of(Kernels::<T>::current().abreast.lanes);
            let units = pass.states.iter().map(Range::len).max().unwrap_or(0);
            units <= MOST_UNITS && units * paid_rows <= MOST_COST * rows && direction.depth() <= DEPTH
        };
        if !(has_many_rows && is_narrow() && can_be_turned(pass) && direction.is_exact()) {
            return None;
        }
        let weights = direction.matrices.iter().map(|matrix| weight_count(matrix.depth, matrix.width)).sum();
        let abreast =
            Self { columns: sheet::columns(pass), weights, sums: pass.reductions.iter().map(sum_count).sum() };
        (abreast.columns <= MOST_COLUMNS && abreast.weights.max(abreast.sums) <= MOST_WEIGHTS).then_some(abreast)
    }

    /// The scratch of one task: the sheet, the sums and the weights.
    pub fn room(self) -> usize {
        BLOCK * self.columns + MAX_LANES * self.sums + self.weights
    }

    /// About what a token costs, from its products and its columns.
    pub fn cycles(self) -> usize {
        (self.weights + self.sums + 4 * self.columns) / MAX_LANES
    }
}

/// One task's part of the scratch.
struct Room<'r, T> {
    sheet: Sheet<'r, T>,
    /// For each reduction in turn, a vector for each element of its result.
    sums: &'r mut [T],
    /// For each product in turn, as the kernel takes them.
    weights: &'r [T],
}

impl<T: Real> Sweep<'_, T> {
    /// Runs the sequences of `group`. `room` has [`Abreast::room`] numbers, from a line on.
    ///
    /// # Safety
    /// `abreast` is that of this sweep, which has no folded input. No other thread runs this group.
    pub(super) unsafe fn run_abreast(
        &self,
        abreast: Abreast,
        room: &mut [T],
        group: usize,
        crew: &Crew,
    ) -> Result<(), Stop> {
        let (sheet, rest) = room.split_at_mut(BLOCK * abreast.columns);
        let (sums, weights) = rest.split_at_mut(MAX_LANES * abreast.sums);
        sums.fill(T::zero());
        self.lay_out(weights);
        let sheet = Sheet::new(self.pass, &self.direction.constants, self.kernels.abreast.lanes, sheet);
        let mut room = Room { sheet, sums, weights };

        let ranks = self.plan.group(group);
        for first in ranks.clone().step_by(BLOCK) {
            // SAFETY: the caller's promise.
            unsafe { self.run_block(&mut room, first..ranks.end.min(first + BLOCK), crew)? };
        }
        // SAFETY: the group's sums are this thread's.
        unsafe { self.deliver(room.sums, group) };
        Ok(())
    }

    fn lay_out(&self, mut weights: &mut [T]) {
        for matrix in &self.direction.matrices {
            for term in 0..matrix.depth {
                let row = weights.split_off_mut(..weight_count(1, matrix.width)).expect("the room was sized for it");
                matrix.read(term, 0, &mut row[..matrix.width]);
            }
        }
    }

    /// # Safety
    /// That of `run_abreast`, for the group of these `ranks`, which are at most a block.
    unsafe fn run_block(&self, room: &mut Room<T>, ranks: Range<usize>, crew: &Crew) -> Result<(), Stop> {
        let (schedule, reverse, kernels) = (self.schedule, self.direction.reverse, &self.kernels.abreast);
        let (steps, is_derivative) = (schedule.length(ranks.start), self.is_derivative());
        // SAFETY: the caller's promise, for each of these. A sequence's lane is its place in the block.
        let each_number = |sheet: &Sheet<T>, ranks_now: Range<usize>, work: fn(&mut T, &mut T)| unsafe {
            ranks_now.for_each(|rank| sheet.each_state(rank - ranks.start, self.states_of(rank), work));
        };
        let reset = |sheet: &Sheet<T>, live: &Range<usize>, step| {
            let Some(marks) = &self.resets else { return };
            let marked = live.clone().filter(|&rank| is_reset(marks, schedule, reverse, rank, step));
            marked.for_each(|rank| each_number(sheet, rank..rank + 1, |ours, _| *ours = T::zero()));
        };

        let (mut live, mut rows) = (ranks.start..ranks.start, [std::ptr::null_mut(); BLOCK]);
        for turn in 0..steps {
            if turn.is_multiple_of(STEPS_AT_ONCE) {
                crew.go_on()?;
            }
            let step = if is_derivative { steps - 1 - turn } else { turn };
            let tokens = schedule.step_rows(step);
            let end = tokens.len().min(ranks.end);
            each_number(&room.sheet, live.end..end, |ours, theirs| *ours = *theirs);
            each_number(&room.sheet, end..live.end, |ours, theirs| *theirs = *ours);
            live.end = end;
            if !is_derivative {
                reset(&room.sheet, &live, step);
            }

            let rows = &mut rows[..live.len()];
            let tape_rows = |rows: &mut [*mut T]| {
                let each = rows.iter_mut().zip(tokens.start + live.start..);
                each.for_each(|(row, token)| *row = self.tape.wrapping_add(token * self.pass.tape));
            };
            // SAFETY: the sweep has checked each array's rows against its width, and those that are written belong to
            // this group. The sheet has all of the pass's arrays for a block.
            unsafe {
                for (index, input) in self.inputs.iter().enumerate() {
                    match input {
                        Input::Rows(array) => array.rows_of(schedule, live.start, step, reverse, rows),
                        _ => rows.fill(self.zeros()),
                    }
                    (kernels.turn_in)(rows, room.sheet.whole(Array::Input(index)));
                }
                if is_derivative {
                    tape_rows(rows);
                    (kernels.turn_in)(rows, room.sheet.whole(Array::Tape));
                }
                self.compute(room, live.len(), step);
                for (index, array) in self.outputs.iter().enumerate() {
                    let Some(array) = array else { continue };
                    array.rows_of(schedule, live.start, step, reverse, rows);
                    (kernels.turn_out)(room.sheet.whole(Array::Output(index)), rows);
                }
                if !is_derivative && self.pass.tape > 0 {
                    tape_rows(rows);
                    (kernels.turn_out)(room.sheet.whole(Array::Tape), rows);
                }
            }
            room.sheet.advance();
            if is_derivative {
                reset(&room.sheet, &live, step);
            }
        }
        each_number(&room.sheet, live, |ours, theirs| *theirs = *ours);
        Ok(())
    }

    /// All stages and reductions of one `step`, for the first so many `sequences` of the block.
    ///
    /// # Safety
    /// The room was laid out for this sweep, and the sheet has the step's inputs and states.
    unsafe fn compute(&self, room: &mut Room<T>, sequences: usize, step: usize) {
        let (kernels, sheet) = (&self.kernels.abreast, &room.sheet);
        let bundles = sequences.div_ceil(kernels.lanes);
        let wants = |serves| self.wants(serves, Turn::new(Stage::Step, step));
        let mut weights = room.weights;
        for phase in [&self.pass.before, &self.pass.step, &self.pass.after].into_iter().flatten() {
            for product in &phase.products {
                let own = weights.split_off(..weight_count(product.left.width, product.out.width)).expect("laid out");
                if wants(product.serves) {
                    let start = product.start.map(|start| sheet.part(start));
                    // SAFETY: the caller's promise, and lowering keeps a product's result apart from its left side.
                    unsafe {
                        (kernels.multiply)(bundles, sheet.part(product.left), own, start, sheet.part(product.out))
                    }
                }
            }
            let locate = |columns, bundles: Range<usize>| sheet.part(columns).bundles.down(bundles.start);
            // SAFETY: the caller's promise. Every instruction is columnwise, so it may take a bundle as one long row.
            unsafe { map::run(self.kernels, &phase.map, 0..bundles, Extent::Abreast(kernels.lanes), wants, locate) };
        }

        let mut sums = &mut room.sums[..];
        for reduction in &self.pass.reductions {
            let own = sums.split_off_mut(..sum_count(reduction) * kernels.lanes).expect("the room was sized for it");
            let (left, right) = factors(reduction);
            let (left, right) = (sheet.part(left), right.map(|right| sheet.part(right)));
            if wants(reduction.serves()) {
                // SAFETY: the caller's promise, and `own` has a vector for each pair of columns.
                unsafe {
                    // Idle lanes hold anything, NaN too. Neither factor is a constant, which would have to stay.
                    right.into_iter().chain([left]).for_each(|factor| (kernels.clear_idle)(sequences, factor));
                    (kernels.add_outer)(bundles, left, right.unwrap_or(sheet.ones()), own.as_mut_ptr());
                }
            }
        }
    }

    /// Sets the group's sums of the gradients, from the lanes of each reduction's.
    ///
    /// # Safety
    /// No other thread touches those.
    unsafe fn deliver(&self, sums: &[T], group: usize) {
        let mut totals =
            sums.chunks_exact(self.kernels.abreast.lanes).map(|lanes| lanes.iter().fold(T::zero(), |a, &b| a + b));
        for (parameter, &[rows, columns]) in self.pass.parameters.iter().enumerate() {
            let Some(area) = self.sum_of(parameter, group) else { continue };
            // SAFETY: the caller's promise, and zero bits are the number zero.
            (0..rows).for_each(|row| unsafe { area.row(row, 0..columns).write_bytes(0, columns) });
        }
        for reduction in &self.pass.reductions {
            let (parameter, rows, columns) = match *reduction {
                Reduction::Outer { ref block, .. } => (block.parameter, block.rows.clone(), block.columns.clone()),
                Reduction::Total { of, parameter, column } => (parameter, 0..1, column..column + of.width),
                Reduction::Subtotal { .. } => unreachable!("nothing is given"),
            };
            let places = rows.flat_map(|row| columns.clone().map(move |column| (row, column)));
            for ((row, column), total) in places.zip(&mut totals) {
                // SAFETY: the caller's promise, and the block is within its parameter.
                self.sum_of(parameter, group).inspect(|area| unsafe { *area.row(row, column..column + 1) += total });
            }
        }
    }
}
