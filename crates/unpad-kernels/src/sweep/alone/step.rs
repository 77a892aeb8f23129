//! The steps of one sequence, in registers.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::ops::Range;

use unpad_model::Function;
use unpad_model::lower::{Array, Columns, Outline, Term};
use unpad_model::program::{Body, Op};

use super::Alone;
use crate::activation::tanh;
use crate::map::bodies::{cell, expose, reset, update};
use crate::placed::is_reset;
use crate::simd::Vector;
use crate::{Placed, PlacedMut, Schedule};

const MOST_STATES: usize = 2;
const MOST_SUMS: usize = 4;
const MOST_RESULTS: usize = 6;
/// A *sheet* holds the values of one step: `[SHEET_ROWS, units]`.
pub(super) const SHEET_ROWS: usize = MOST_RESULTS + MOST_SUMS;

/// The row of a sheet that has `term`. A state is in the sheet of the step before.
#[inline(always)]
pub(super) const fn row_of(term: Term) -> usize {
    match term {
        Term::State(index) | Term::Result(index) => index,
        Term::Sum(index) => MOST_RESULTS + index,
    }
}

/// The outlines that have a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

const BOTH: [bool; 2] = [true, true];

impl Kind {
    /// For each sum, whether it has a product of the input, and one of the state.
    const fn factors(self) -> &'static [[bool; 2]] {
        match self {
            Self::Lstm => &[BOTH; 4],
            Self::Gru => &[BOTH, BOTH, [false, true], [true, false]],
            Self::Tanh | Self::Relu => &[BOTH],
        }
    }

    #[inline]
    pub fn of(outline: &Outline) -> Option<Self> {
        let kind = match outline.op {
            Op::Body(Body::Lstm) => Self::Lstm,
            Op::Body(Body::Gru) => Self::Gru,
            Op::Apply(Function::Tanh) => Self::Tanh,
            Op::Apply(Function::Relu) => Self::Relu,
            _ => return None,
        };
        let factors = outline.sums.iter().map(|sum| [sum.of_input.is_some(), sum.of_state.is_some()]);
        factors.eq(kind.factors().iter().copied()).then_some(kind)
    }
}

/// A const parameter cannot be an enum.
const KINDS: [Kind; 4] = [Kind::Lstm, Kind::Gru, Kind::Tanh, Kind::Relu];

/// Some steps of one sequence.
pub(crate) struct Walk<'a, T> {
    pub(super) alone: Alone,
    /// As [`Alone::weights`] says.
    pub(super) weights: *const T,
    /// Two sheets. Step `s` finds its states in sheet `s % 2`, and fills the other.
    pub(super) sheets: *mut T,
    pub(super) stores: &'a [(Term, Columns)],
    pub(super) schedule: &'a Schedule,
    pub(super) rank: usize,
    pub(super) steps: Range<usize>,
    pub(super) reverse: bool,
    pub(super) input: &'a Placed<'a, T>,
    pub(super) output: &'a PlacedMut<'a, T>,
    pub(super) resets: Option<Placed<'a, bool>>,
    /// Its first row, and the numbers in a row: none, unless the pass records.
    pub(super) tape: (*mut T, usize),
}

/// What one step works on.
struct Step<T> {
    alone: Alone,
    weights: *const T,
    input: *const T,
    previous: *mut T,
    sheet: *mut T,
    /// The sheet gets every value, and not only the states.
    keeps_all: bool,
}

/// Takes the steps of `walk`.
///
/// # Safety
/// The sequence has those steps, and the arrays have its rows, in the widths of the pass that `stores` are from.
/// Its rows of the output and the tape are this thread's, and so are the sheets.
pub(crate) unsafe fn walk<V: Vector>(walk: &Walk<V::T>) {
    // SAFETY: each callee asks what this function does, for its own kind.
    unsafe {
        match walk.alone.kind {
            Kind::Lstm => steps::<V, { Kind::Lstm as usize }, 2>(walk),
            Kind::Gru => steps::<V, { Kind::Gru as usize }, 2>(walk),
            Kind::Tanh => steps::<V, { Kind::Tanh as usize }, 4>(walk),
            Kind::Relu => steps::<V, { Kind::Relu as usize }, 4>(walk),
        }
    }
}

/// `WIDTH` vectors of units at a time have enough sums to hide the latency of a multiply-add.
///
/// # Safety
/// That of [`walk`], for this kind.
unsafe fn steps<V: Vector, const KIND: usize, const WIDTH: usize>(walk: &Walk<V::T>) {
    let Walk { alone, weights, sheets, stores, schedule, rank, reverse, tape: (tape, tape_stride), .. } = *walk;
    let (count, stride) = (alone.units.div_ceil(V::LANES), alone.stride());
    let (inputs, outputs) = (walk.input.track(schedule, rank, reverse), walk.output.track(schedule, rank, reverse));
    let [previous, sheet] =
        [0, 1].map(|later| sheets.wrapping_add((walk.steps.start + later) % 2 * SHEET_ROWS * stride));
    let keeps_all = tape_stride > 0 || stores.iter().any(|(term, _)| matches!(term, Term::Sum(_)));
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. A sheet's rows are whole vectors, and a store to the caller's ends with the units.
        move || unsafe {
            let mut step = Step { alone, weights, input: weights, previous, sheet, keeps_all };
            for index in walk.steps.clone() {
                if walk.resets.as_ref().is_some_and(|marks| is_reset(marks, schedule, reverse, rank, index)) {
                    step.previous.write_bytes(0, MOST_STATES * stride);
                }
                step.input = inputs(index);
                if count == 1 {
                    vectors::<V, KIND, 1>(&step, 0);
                } else {
                    let whole = count / WIDTH * WIDTH;
                    for turn in 0..count / WIDTH {
                        vectors::<V, KIND, WIDTH>(&step, turn * WIDTH);
                    }
                    for first in whole..count {
                        vectors::<V, KIND, 1>(&step, first);
                    }
                }

                for &(term, to) in stores {
                    let sheet = if matches!(term, Term::State(_)) { step.previous } else { step.sheet };
                    let from = sheet.add(row_of(term) * stride);
                    let row = match to.array {
                        Array::Tape => tape.add((schedule.step_rows(index).start + rank) * tape_stride),
                        _ => outputs(index),
                    };
                    for vector in 0..count {
                        let at = vector * V::LANES;
                        V::load(from.add(at)).store_within(row.add(to.start), at, alone.units);
                    }
                }
                std::mem::swap(&mut step.previous, &mut step.sheet);
            }
        },
    );
}

/// Fills `WIDTH` vectors of the sheet, from `first` on.
///
/// # Safety
/// That of [`walk`], and the units reach into those vectors.
#[inline(always)]
unsafe fn vectors<V: Vector, const KIND: usize, const WIDTH: usize>(step: &Step<V::T>, first: usize) {
    let factors = const { KINDS[KIND].factors() };
    let (Alone { inputs, units, .. }, pitch) = (step.alone, step.alone.pitch());
    // SAFETY: the caller's promise. The weights' room has a vector to spare, and lanes past the units are never used.
    unsafe {
        let mut weights = step.weights.add(first * V::LANES);
        macro_rules! weight {
            ($vector:expr, $sum:expr) => {
                V::load(weights.add($sum * pitch + $vector * V::LANES))
            };
        }
        let mut sums = [[V::zero(); MOST_SUMS]; WIDTH];
        for vector in 0..WIDTH {
            for sum in 0..factors.len() {
                sums[vector][sum] = weight!(vector, sum);
            }
        }
        macro_rules! add_product {
            ($side:literal, $left:expr, $depth:expr) => {
                let mut products = [[V::zero(); MOST_SUMS]; WIDTH];
                for term in 0..$depth {
                    weights = weights.add(factors.len() * pitch);
                    let left = V::splat(*$left.add(term));
                    for vector in 0..WIDTH {
                        for sum in 0..factors.len() {
                            if factors[sum][$side] {
                                products[vector][sum] = left.mul_add(weight!(vector, sum), products[vector][sum]);
                            }
                        }
                    }
                }
                for vector in 0..WIDTH {
                    for sum in 0..factors.len() {
                        if factors[sum][$side] {
                            sums[vector][sum] = sums[vector][sum] + products[vector][sum];
                        }
                    }
                }
            };
        }
        add_product!(0, step.input, inputs);
        add_product!(1, step.previous, units);

        macro_rules! finish {
            ($($vector:literal)*) => {$(
                if const { $vector < WIDTH } {
                    finish::<V, KIND>(step, first + $vector, sums[$vector % WIDTH]);
                }
            )*};
        }
        finish!(0 1 2 3);
    }
}

/// Computes the instruction for one `vector` of the units, and stores its values.
///
/// # Safety
/// That of [`walk`], and the units reach into this vector.
#[inline(always)]
unsafe fn finish<V: Vector, const KIND: usize>(step: &Step<V::T>, vector: usize, sums: [V; MOST_SUMS]) {
    let at = |term| row_of(term) * step.alone.stride() + vector * V::LANES;
    // SAFETY: the caller's promise, and a sheet has a row for every term.
    unsafe {
        macro_rules! store {
            ($($value:expr => $term:ident($index:literal)),*) => {
                $($value.store(step.sheet.add(at(Term::$term($index))));)*
            };
        }
        match const { KINDS[KIND] } {
            Kind::Lstm => {
                let [i, f, g, c] = cell([sums[0], sums[1], sums[2], V::load(step.previous.add(at(Term::State(1))))]);
                let [o, h] = expose([sums[3], c]);
                store!(h => Result(0), c => Result(1));
                if step.keeps_all {
                    store!(o => Result(2), g => Result(3), f => Result(4), i => Result(5));
                }
            }
            Kind::Gru => {
                let [r, n] = reset([sums[0], sums[2], sums[3]]);
                let [z, n, h] = update([sums[1], n, V::load(step.previous.add(at(Term::State(0))))]);
                store!(h => Result(0));
                if step.keeps_all {
                    store!(n => Result(1), z => Result(2), r => Result(3));
                }
            }
            Kind::Tanh => tanh(sums[0]).store(step.sheet.add(at(Term::Result(0)))),
            Kind::Relu => sums[0].at_least(V::zero()).store(step.sheet.add(at(Term::Result(0)))),
        }
        if step.keeps_all {
            store!(sums[0] => Sum(0), sums[1] => Sum(1), sums[2] => Sum(2), sums[3] => Sum(3));
        }
    }
}
