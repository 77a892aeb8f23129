//! The fast path for a narrow layer, where the time loop's bookkeeping would cost more than the arithmetic.
//!
//! A step's products and its one instruction are done in registers, with the sums in the order that the product
//! kernels give them, so the bits are the same. A vector holds some units of one sequence, which goes *alone*, or one
//! unit of several sequences, which go *abreast*.

mod step;
mod walk;

use std::ops::Range;

use ndarray::Ix2;
use unpad_model::lower::Outline;

use self::step::Kind;
pub(crate) use self::walk::walk;
use crate::kernels::Kernels;
use crate::placed::ViewMut;
use crate::product::{DEPTH, lanes};
use crate::simd::MAX_LANES;
use crate::team::Crew;
use crate::{Direction, Placed, PlacedMut, Real, Schedule, Stop};

/// Weights are read again for every token, so they must about fit L1.
const MOST_WEIGHT_BYTES: usize = 36 << 10;
/// Beyond this many units the tiles are as quick, unless a step has at most `FEW_ROWS`.
const MOST_UNITS: usize = 24;
const FEW_ROWS: usize = 4;
/// The weights that can be laid out in the time that a step saves, and that a token saves.
const WEIGHTS_FOR_A_STEP: usize = 128;
const WEIGHTS_FOR_A_TOKEN: usize = 16;
/// The steps between two looks at the interrupt.
const STEPS_AT_ONCE: usize = 2048;
/// Cycles: from one state to the next, of a sum's activation, and to turn the rows of a step abreast.
const LATENCY: usize = 190;
const ACTIVATION: usize = 20;
const TURNING: usize = 250;

/// The sizes of a direction that suits this path.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    kind: Kind,
    inputs: usize,
    units: usize,
    sums: usize,
}

impl Shape {
    /// `None` if the time loop would be as quick, or if only it can run `direction`.
    #[inline]
    pub fn of<T: Real>(direction: &Direction<T>, schedule: &Schedule) -> Option<Self> {
        let pass = direction.pass();
        let outline = pass.outline.as_ref()?;
        let shape =
            Self { kind: Kind::of(outline)?, inputs: pass.inputs[0], units: outline.units, sums: outline.sums.len() };
        let (steps, tokens) = (schedule.steps(), schedule.tokens());
        let is_small = shape.inputs.max(shape.units) <= DEPTH && shape.weights() * size_of::<T>() <= MOST_WEIGHT_BYTES;
        let is_quicker = shape.units <= MOST_UNITS || tokens <= FEW_ROWS * steps;
        let repays = || shape.weights() <= steps * WEIGHTS_FOR_A_STEP + tokens * WEIGHTS_FOR_A_TOKEN;
        let is_exact = || !direction.rounds && direction.matrices.iter().all(|matrix| matrix.is_full());
        (is_small && is_quicker && repays() && is_exact()).then_some(shape)
    }

    /// The numbers from one sum's weights to the next's. Whole lines would push 40 units out of L1.
    fn pitch(self) -> usize {
        self.units.next_multiple_of(8)
    }

    /// `[1 + inputs + units, sums, pitch]`: the biases, and then each term's weights.
    fn weights(self) -> usize {
        (1 + self.inputs + self.units) * self.sums * self.pitch()
    }

    /// Whole lines, with room for a vector that begins at the last weight.
    fn weights_room(self) -> usize {
        (self.weights() + MAX_LANES).next_multiple_of(MAX_LANES)
    }

    /// The numbers of scratch that one task needs.
    pub fn room<T>(self) -> usize {
        self.weights_room() + walk::vectors(self) * lanes::<T>()
    }

    /// About what one vector of units costs, in cycles.
    fn vector_cycles(self) -> usize {
        self.sums * (self.inputs + self.units + ACTIVATION)
    }

    /// About what a token costs alone, and a step abreast.
    fn cycles(self, lanes: usize) -> [usize; 2] {
        let alone = self.units.div_ceil(lanes) * self.vector_cycles() + LATENCY / 2;
        [alone.max(LATENCY), self.units * self.vector_cycles() + TURNING]
    }

    /// About what a token of `schedule` costs.
    pub fn token_cycles<T: Real>(self, schedule: &Schedule) -> usize {
        let lanes = Kernels::<T>::current().lanes;
        let [alone, abreast] = self.cycles(lanes);
        alone.min(abreast / (schedule.tokens() / schedule.steps()).min(lanes))
    }
}

/// One direction's arrays, which have been checked against the schedule and the pass.
pub(crate) struct Job<'a, T> {
    pub shape: Shape,
    pub schedule: &'a Schedule,
    pub direction: &'a Direction<'a, T>,
    pub input: &'a Placed<'a, T>,
    pub output: &'a PlacedMut<'a, T>,
    /// Side by side, their columns are the states'.
    pub states: &'a [ViewMut<'a, T, Ix2>],
    pub resets: Option<Placed<'a, bool>>,
    /// The first row of the tape, if the pass records.
    pub tape: *mut T,
    /// [`Shape::room`] numbers that begin a line.
    pub room: *mut T,
}

impl<T: Real> Job<'_, T> {
    fn outline(&self) -> &Outline {
        self.direction.pass().outline.as_ref().expect("it has a shape")
    }

    /// Runs the sequences of these `ranks`.
    ///
    /// # Safety
    /// No other thread touches the room, or these sequences' rows of the output, the states and the tape.
    pub unsafe fn run(&self, ranks: Range<usize>, crew: &Crew) -> Result<(), Stop> {
        // SAFETY: the room is this thread's, and all of the engine's memory is initialised.
        self.lay_out(unsafe { std::slice::from_raw_parts_mut(self.room, self.shape.weights()) });
        let kernels = Kernels::<T>::current();
        let [alone, abreast] = self.shape.cycles(kernels.lanes);
        let fewest_abreast = abreast.div_ceil(alone).max(2);
        let in_parts = |ranks: Range<usize>, steps: Range<usize>| {
            steps.clone().step_by(STEPS_AT_ONCE).try_for_each(|first| {
                // SAFETY: the caller's promise. The weights are laid out, and the first of the ranks has these steps.
                unsafe { (kernels.narrow)(self, ranks.clone(), first..steps.end.min(first + STEPS_AT_ONCE)) };
                crew.go_on()
            })
        };
        for first in ranks.clone().step_by(kernels.lanes) {
            let block = first..ranks.end.min(first + kernels.lanes);
            let shared = block.clone().nth(fewest_abreast - 1).map_or(0, |rank| self.schedule.length(rank));
            in_parts(block.clone(), 0..shared)?;
            block.into_iter().try_for_each(|rank| in_parts(rank..rank + 1, shared..self.schedule.length(rank)))?;
        }
        Ok(())
    }

    fn lay_out(&self, weights: &mut [T]) {
        let Shape { inputs, units, sums, .. } = self.shape;
        let Direction { matrices, constants, .. } = self.direction;
        for (index, row) in weights.chunks_exact_mut(self.shape.pitch()).enumerate() {
            let (sum, row) = (self.outline().sums[index % sums], &mut row[..units]);
            let (factor, term) = match (index / sums).checked_sub(1) {
                Some(term) if term < inputs => (sum.of_input, term),
                Some(term) => (sum.of_state, term - inputs),
                None => {
                    // Adding minus zero changes no bit.
                    row.fill(-T::zero());
                    sum.bias.inspect(|&first| row.copy_from_slice(&constants[first..first + units]));
                    continue;
                }
            };
            factor.inspect(|&(product, first)| matrices[product].read(term, first, row));
        }
    }
}
