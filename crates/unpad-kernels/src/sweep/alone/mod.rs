//! The fast path for a few sequences on a narrow standard cell, where the time loop's bookkeeping would cost more than
//! the arithmetic.
//!
//! Each sequence runs *alone*, from its first step to its last. A step's products and its one instruction are done in
//! registers, with the sums in the order that the product kernels give them, so the bits are the same.

mod step;

use std::ops::Range;

use unpad_model::lower::{Outline, Term};

use self::step::{Kind, SHEET_ROWS, row_of};
pub(crate) use self::step::{Walk, walk};
use super::Input;
use super::task::Sweep;
use crate::kernels::Kernels;
use crate::product::{DEPTH, lanes};
use crate::simd::MAX_LANES;
use crate::team::Crew;
use crate::{Direction, Real, Schedule, Stop};

/// Weights are read again for every token, so they must about fit L1.
const MOST_WEIGHT_BYTES: usize = 36 << 10;
/// With more rows than this in a step the tiles are as quick: for a line of units, and for more.
const MOST_ROWS: [usize; 2] = [8, 2];
/// The input's product is one chain of latencies for each row. With more terms in a step, hoisting it is quicker.
const MOST_TERMS: usize = 256;
/// The weights that can be laid out in the time that a step saves.
const WEIGHTS_FOR_A_STEP: usize = 128;
/// The steps between two looks at the interrupt.
const STEPS_AT_ONCE: usize = 2048;
/// The cycles from one state to the next, and the multiply-adds that cost as much as a sum's activation.
const LATENCY: usize = 190;
const ACTIVATION: usize = 20;

/// The sizes of a direction that suits this path.
#[derive(Clone, Copy)]
pub(super) struct Alone {
    kind: Kind,
    inputs: usize,
    units: usize,
    sums: usize,
}

impl Alone {
    /// `None` if the time loop would be as quick, or if only it can run `direction`.
    #[inline]
    pub fn of<T: Real>(direction: &Direction<T>, schedule: &Schedule) -> Option<Self> {
        let pass = direction.pass();
        let outline = pass.outline.as_ref()?;
        let (inputs, units) = (pass.inputs[0], outline.units);
        let alone = Self { kind: Kind::of(outline)?, inputs, units, sums: outline.sums.len() };
        let is_small = inputs.max(units) <= DEPTH && alone.weights() * size_of::<T>() <= MOST_WEIGHT_BYTES;
        let most_rows = MOST_ROWS[usize::from(units > lanes::<T>())].min(MOST_TERMS / inputs.max(1));
        let has_few_rows = schedule.tokens() <= most_rows * schedule.steps();
        let repays = is_small && alone.weights() <= schedule.steps() * WEIGHTS_FOR_A_STEP;
        (has_few_rows && repays && direction.is_exact()).then_some(alone)
    }

    /// The numbers from one sum's weights to the next's. Whole lines would push 40 units out of L1.
    #[inline(always)]
    fn pitch(self) -> usize {
        self.units.next_multiple_of(8)
    }

    /// `[1 + inputs + units, sums, pitch]`: the biases, and then each term's weights.
    fn weights(self) -> usize {
        (1 + self.inputs + self.units) * self.sums * self.pitch()
    }

    /// The numbers from one row of a sheet to the next.
    #[inline(always)]
    fn stride(self) -> usize {
        self.units.next_multiple_of(MAX_LANES)
    }

    /// The scratch of one task: two sheets, the weights, and room for a vector that begins at the last of them.
    pub fn room(self) -> usize {
        2 * SHEET_ROWS * self.stride() + self.weights() + MAX_LANES
    }

    /// About what a token costs.
    pub fn cycles<T>(self) -> usize {
        let each_line = self.sums * (self.inputs + self.units + ACTIVATION);
        (self.units.div_ceil(lanes::<T>()) * each_line + LATENCY / 2).max(LATENCY)
    }

    fn lay_out<T: Real>(self, outline: &Outline, direction: &Direction<T>, weights: &mut [T]) {
        for (index, row) in weights[..self.weights()].chunks_exact_mut(self.pitch()).enumerate() {
            let (sum, row) = (outline.sums[index % self.sums], &mut row[..self.units]);
            let (factor, term) = match (index / self.sums).checked_sub(1) {
                Some(term) if term < self.inputs => (sum.of_input, term),
                Some(term) => (sum.of_state, term - self.inputs),
                None => {
                    // Adding minus zero changes no bit.
                    row.fill(-T::zero());
                    sum.bias.inspect(|&first| row.copy_from_slice(&direction.constants[first..first + self.units]));
                    continue;
                }
            };
            factor.inspect(|&(product, first)| direction.matrices[product].read(term, first, row));
        }
    }
}

impl<T: Real> Sweep<'_, T> {
    /// Runs the sequences of these `ranks`, one after another. `room` has [`Alone::room`] numbers, from a line on.
    ///
    /// # Safety
    /// `alone` is that of this sweep, whose input is rows. No other thread runs these ranks.
    pub(super) unsafe fn run_alone(
        &self,
        alone: Alone,
        room: &mut [T],
        ranks: Range<usize>,
        crew: &Crew,
    ) -> Result<(), Stop> {
        let (Some(outline), [Input::Rows(input)], [Some(output)]) = (&self.pass.outline, self.inputs, self.outputs)
        else {
            unreachable!("an outline has one input and one output")
        };
        let (sheets, weights) = room.split_at_mut(2 * SHEET_ROWS * alone.stride());
        alone.lay_out(outline, self.direction, weights);
        let (sheets, weights) = (sheets.as_mut_ptr(), weights.as_ptr());
        let (schedule, reverse, resets) = (self.schedule, self.direction.reverse, self.resets);
        let (stores, tape) = (&outline.stores[..], (self.tape, self.pass.tape));

        for rank in ranks {
            let length = schedule.length(rank);
            let state_before = |step: usize, index| {
                sheets.wrapping_add((step % 2 * SHEET_ROWS + row_of(Term::State(index))) * alone.stride())
            };
            for (index, (_, theirs)) in self.states_of(rank).enumerate() {
                // SAFETY: both have a row of the units.
                unsafe { state_before(0, index).copy_from_nonoverlapping(theirs, alone.units) };
            }
            for first in (0..length).step_by(STEPS_AT_ONCE) {
                let steps = first..length.min(first + STEPS_AT_ONCE);
                let walk = Walk {
                    alone,
                    weights,
                    sheets,
                    stores,
                    schedule,
                    rank,
                    steps,
                    reverse,
                    input,
                    output,
                    resets,
                    tape,
                };
                // SAFETY: the sweep has checked its arrays, and the room has the weights and the state at `first`.
                unsafe { (Kernels::for_latency(alone.units).walk)(&walk) };
                crew.go_on()?;
            }
            for (index, (_, theirs)) in self.states_of(rank).enumerate() {
                // SAFETY: both have a row of the units, and the caller's is this thread's.
                unsafe { theirs.copy_from_nonoverlapping(state_before(length, index), alone.units) };
            }
        }
        Ok(())
    }
}
