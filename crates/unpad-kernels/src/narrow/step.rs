//! One step of a narrow layer, in registers.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use unpad_model::Function;
use unpad_model::lower::{Outline, Term};
use unpad_model::program::{Body, Op};

use super::Shape;
use crate::activation::tanh;
use crate::map::bodies::{cell, expose, reset, update};
use crate::simd::Vector;

const MOST_SUMS: usize = 4;
const MOST_RESULTS: usize = 6;
/// A *sheet* holds the values of one step: `[SHEET_ROWS, vectors]`.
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

    /// The kernel, which asks what [`step`] does.
    pub fn kernel<V: Vector, const ABREAST: bool>(self) -> unsafe fn(&Step<V::T>) {
        match self {
            Self::Lstm => step::<V, ABREAST, { Self::Lstm as usize }, 2>,
            Self::Gru => step::<V, ABREAST, { Self::Gru as usize }, 2>,
            Self::Tanh => step::<V, ABREAST, { Self::Tanh as usize }, 4>,
            Self::Relu => step::<V, ABREAST, { Self::Relu as usize }, 4>,
        }
    }
}

/// A const parameter cannot be an enum.
const KINDS: [Kind; 4] = [Kind::Lstm, Kind::Gru, Kind::Tanh, Kind::Relu];

/// What a step works on.
pub(super) struct Step<T> {
    pub shape: Shape,
    /// As [`Shape::weights`] says.
    pub weights: *const T,
    /// A number for each input, or abreast a vector.
    pub input: *const T,
    /// The vectors that hold the units.
    pub count: usize,
    /// The numbers from one row of a sheet to the next.
    pub stride: usize,
    /// The sheet of the step before.
    pub previous: *mut T,
    pub sheet: *mut T,
    /// The sheet gets every value, and not only the states.
    pub keeps_all: bool,
}

/// Fills the sheet, `WIDTH` vectors at a time: enough sums to hide the latency of a multiply-add.
///
/// # Safety
/// `step` has the weights of this kind, and rows of `count` vectors in two sheets that are this thread's.
unsafe fn step<V: Vector, const ABREAST: bool, const KIND: usize, const WIDTH: usize>(step: &Step<V::T>) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise, and no call passes `count`.
        || unsafe {
            let mut first = 0;
            while first + WIDTH <= step.count {
                vectors::<V, ABREAST, KIND, WIDTH>(step, first);
                first += WIDTH;
            }
            while first < step.count {
                vectors::<V, ABREAST, KIND, 1>(step, first);
                first += 1;
            }
        },
    );
}

/// # Safety
/// That of [`step`], whose rows have `WIDTH` vectors from `first` on.
#[inline(always)]
unsafe fn vectors<V: Vector, const ABREAST: bool, const KIND: usize, const WIDTH: usize>(
    step: &Step<V::T>,
    first: usize,
) {
    let factors = const { KINDS[KIND].factors() };
    let (Shape { inputs, units, .. }, pitch) = (step.shape, step.shape.pitch());
    let spacing = if ABREAST { 1 } else { V::LANES };
    // SAFETY: the caller's promise. The weights' room has a vector to spare, and lanes past the units are never used.
    unsafe {
        let mut weights = step.weights.add(first * spacing);
        macro_rules! weight {
            ($vector:expr, $sum:expr) => {{
                let at = weights.add($sum * pitch + $vector * spacing);
                if ABREAST { V::splat(*at) } else { V::load(at) }
            }};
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
                    let left = if ABREAST { V::load($left.add(term * V::LANES)) } else { V::splat(*$left.add(term)) };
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
/// That of [`step`], whose rows have this vector.
#[inline(always)]
unsafe fn finish<V: Vector, const KIND: usize>(step: &Step<V::T>, vector: usize, sums: [V; MOST_SUMS]) {
    let at = |term| row_of(term) * step.stride + vector * V::LANES;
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
