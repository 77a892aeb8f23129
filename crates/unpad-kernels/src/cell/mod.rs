//! The cells: what one step does with its products, and the derivative of that.
//!
//! A step's products land in a row of *slots*, each `pitch` wide: the hidden size rounded up to whole lines.
//! A cell's file says which product goes to which slot ([`Wiring`]) and turns the slots into the next state.

mod gru;
mod lstm;
mod simple;
mod step;

use std::ops::Range;

use gru::Gru;
use lstm::Lstm;
use simple::Simple;
pub(crate) use step::{BackwardStep, Step};

use crate::Cell;
use crate::simd::Vector;

/// Gates of `weight_hh` that are multiplied in one product.
pub(crate) struct Wire {
    pub gates: Range<usize>,
    /// They are this many slots further on than their gate, start from a bias of their own, and so stay apart
    /// from the input's product. With 0 they are added to it.
    pub shift: usize,
}

/// How a cell is connected to the time loop. The input's product fills one slot for each gate.
pub(crate) struct Wiring {
    pub slots: usize,
    /// The products of the previous state, before [`Stage::First`].
    pub first: &'static [Wire],
    /// The gates that multiply the first stage's result, before [`Stage::Second`].
    pub second: Option<Range<usize>>,
    /// The slots that a step keeps for the backward pass. `None` if the cell has no derivative.
    pub kept: Option<usize>,
    /// The backward step leaves a part of the previous state's gradient that does not pass through `weight_hh`,
    /// and the recurrent product has gate gradients of its own, after the input's.
    pub bypass: bool,
}

/// A step has a second stage if it has two products of which one depends on the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    First,
    Second,
}

/// How the kernels see a cell.
pub trait Wired {
    /// Whether it has a derivative: PyTorch's cells do.
    fn is_trainable(&self) -> bool;
}

impl Wired for Cell {
    fn is_trainable(&self) -> bool {
        wiring(self).kept.is_some()
    }
}

pub(crate) fn wiring(cell: &Cell) -> Wiring {
    match *cell {
        Cell::Lstm(cell) => Lstm(cell).wiring(),
        Cell::Gru(cell) => Gru(cell).wiring(),
        Cell::Simple(cell) => Simple(cell).wiring(),
        _ => unreachable!(),
    }
}

/// Runs one stage of a step.
///
/// # Safety
/// `step` is as [`Step`] describes it, and no other thread touches its units.
pub(crate) unsafe fn forward<V: Vector>(cell: &Cell, stage: Stage, step: &Step<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        match *cell {
            Cell::Simple(cell) => Simple(cell).forward::<V>(step),
            Cell::Lstm(cell) => Lstm(cell).forward::<V>(step),
            Cell::Gru(cell) => Gru(cell).forward::<V>(stage, step),
            _ => unreachable!(),
        }
    }
}

/// Runs one step of a trainable cell backwards.
///
/// # Safety
/// `step` is as [`BackwardStep`] describes it, and no other thread touches its units.
pub(crate) unsafe fn backward<V: Vector>(cell: &Cell, step: &BackwardStep<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        match *cell {
            Cell::Simple(cell) => Simple(cell).backward::<V>(step),
            Cell::Lstm(_) => Lstm::backward::<V>(step),
            Cell::Gru(_) => Gru::backward::<V>(step),
            _ => unreachable!(),
        }
    }
}
