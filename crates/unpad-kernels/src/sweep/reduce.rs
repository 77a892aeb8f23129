//! The gradients that are sums over tokens.
//!
//! Each group sums a parameter's gradient on its own, a chunk at a time, and the groups' sums are then added in order.

use unpad_model::lower::{Array, Columns, Pass, Reduction, Stage};

use super::Gradients;
use super::chunks::Chunk;
use super::frame::{Frame, gradient_list};
use super::operand::Seat;
use super::scratch::{Carver, Region};
use super::task::{Sweep, Turn};
use crate::placed::check_rows;
use crate::product::share;
use crate::rows::Area;
use crate::team::Crew;
use crate::{Real, Schedule, Stop};

/// The gradient of a parameter. Group 0 sums into the caller's array, the others into `spare`.
#[derive(Clone, Copy)]
pub(super) struct Sum<T> {
    target: *mut T,
    shape: [usize; 2],
    spare: Region,
}

impl<T: Real> Sum<T> {
    /// One for each parameter whose gradient is wanted. It also checks those of the given, and zeroes them.
    pub fn of_each(
        gradients: &mut Gradients<T>,
        pass: &Pass,
        schedule: &Schedule,
        groups: usize,
        carver: &mut Carver,
    ) -> Vec<Option<Self>> {
        assert_eq!([gradients.parameters.len(), gradients.given.len()], [pass.parameters.len(), pass.given.len()]);
        for (gradient, &width) in gradients.given.iter_mut().zip(&pass.given) {
            let Some(gradient) = gradient else { continue };
            check_rows(gradient, schedule, width);
            gradient.fill(T::zero());
        }
        let sum = |(target, &[rows, columns]): (&mut Option<&mut [T]>, &[usize; 2])| {
            let target = target.as_mut()?;
            assert_eq!(target.len(), rows * columns);
            let spare = carver.region::<T>(groups - 1, rows, columns);
            Some(Self { target: target.as_mut_ptr(), shape: [rows, columns], spare })
        };
        gradients.parameters.iter_mut().zip(&pass.parameters).map(sum).collect()
    }
}

impl<T: Real> Sweep<'_, T> {
    pub(super) fn has_sums(&self) -> bool {
        self.sums.iter().any(Option::is_some)
    }

    /// Where `group` sums the gradient of `parameter`, if that is wanted.
    pub(super) fn sum_of(&self, parameter: usize, group: usize) -> Option<Area<T>> {
        self.sums.get(parameter)?.as_ref().map(|sum| self.area_of(sum, group))
    }

    fn area_of(&self, sum: &Sum<T>, group: usize) -> Area<T> {
        match group.checked_sub(1) {
            Some(spare) => self.scratch.area(sum.spare, spare),
            None => Area::strided(sum.target, sum.shape[1], sum.shape),
        }
    }

    /// Adds the `index`-th chunk of `group` to the gradients.
    ///
    /// # Safety
    /// That of `task`, and every stage has ended for the chunk, whose `frame` this is.
    pub(super) unsafe fn reduce(
        &self,
        group: usize,
        crew: &mut Crew,
        frame: &Frame<T>,
        chunk: &Chunk,
        index: usize,
    ) -> Result<(), Stop> {
        let turn = Turn::new(Stage::After, index);
        // Blocks that overlap are cut among the slices in different places, so the slices meet before each.
        let is_apart = |_: &Reduction, next: &Reduction| match next {
            Reduction::Outer { block, .. } => self.pass.is_tiled[block.parameter],
            _ => true,
        };
        for reductions in self.pass.reductions.chunk_by(is_apart) {
            crew.phase(|slice| {
                for reduction in reductions.iter().filter(|reduction| self.wants(reduction.serves(), turn)) {
                    // SAFETY: the caller's promise, and no two of these reductions write the same element.
                    unsafe { Seat { sweep: self, group, slice }.reduce(reduction, frame, chunk, index) };
                }
            })?;
        }
        Ok(())
    }

    /// Adds the `index`-th of `shares` of the other groups' sums to the caller's.
    ///
    /// # Safety
    /// Every task has ended, and no other thread has this `index`.
    pub(super) unsafe fn add_groups(&self, shares: usize, index: usize) {
        for sum in self.sums.iter().flatten() {
            let (rows, columns) = (share(sum.shape[0], shares, index), 0..sum.shape[1]);
            let of = |group| self.area_of(sum, group).part(rows.clone(), columns.clone());
            for group in 1..self.plan.groups() {
                // SAFETY: every group has tokens, so has filled its sum, and these rows are this thread's.
                unsafe { (self.kernels.add)(of(0), of(0), Some(of(group)), rows.len(), columns.clone()) }
            }
        }
    }
}

impl<T: Real> Seat<'_, T> {
    /// Zeroes its columns of the sums that the first chunk does not overwrite.
    ///
    /// # Safety
    /// No other thread is in this seat, and no reduction has begun.
    pub(super) unsafe fn clear_sums(self) {
        let sweep = self.sweep;
        for (sum, _) in sweep.sums.iter().zip(&sweep.pass.is_tiled).filter(|(_, is_tiled)| !**is_tiled) {
            let Some(sum) = sum else { continue };
            let (area, own) = (sweep.area_of(sum, self.group), self.columns(sum.shape[1]));
            for row in 0..sum.shape[0] {
                // SAFETY: these columns of the group's sum are this seat's, and zero bits are the number zero.
                unsafe { area.row(row, own.clone()).write_bytes(0, own.len()) };
            }
        }
    }

    /// # Safety
    /// `reduction` is wanted, what it reads has been computed, and no other thread writes this seat's part of its sum.
    unsafe fn reduce(self, reduction: &Reduction, frame: &Frame<T>, chunk: &Chunk, index: usize) {
        let (sweep, tokens) = (self.sweep, frame.tokens);
        let sum_of = |parameter: usize| sweep.sum_of(parameter, self.group).expect("wanted");
        match *reduction {
            Reduction::Total { of, parameter, column } => {
                let to = sum_of(parameter).row(0, column..column + of.width);
                // SAFETY: the caller's promise, and both have these columns.
                unsafe { (sweep.kernels.add_column_sums)(to, frame.whole(of), tokens, self.columns(of.width)) }
            }
            Reduction::Subtotal { of, given } => {
                let to = frame.listed(gradient_list(sweep.pass, given), of.width).part(0..tokens, 0..of.width);
                // SAFETY: the caller's promise. A sequence's row may come again, but rows are added one by one.
                unsafe { (sweep.kernels.add)(to, to, Some(frame.whole(of)), tokens, self.columns(of.width)) }
            }
            Reduction::Outer { left, right, ref block } => {
                let out = sum_of(block.parameter).part(block.rows.clone(), block.columns.clone());
                let adds = index > 0 || !sweep.pass.is_tiled[block.parameter];
                let (factors, order) = ([frame.whole(left), frame.whole(right)], Turn::new(Stage::After, index).order);
                // SAFETY: the caller's promise, and lowering put `left` into the slots, which are strided.
                unsafe {
                    let tokens = self.tokens_that_count(frame, chunk, left, right);
                    self.add_outer(factors, tokens, out, [left.width, right.width], adds, order);
                }
            }
        }
    }

    /// The chunk's tokens without those of step 0, which come last, if a zero state makes all their terms zero.
    ///
    /// # Safety
    /// `left` and `right` have been computed for the chunk.
    unsafe fn tokens_that_count(self, frame: &Frame<T>, chunk: &Chunk, left: Columns, right: Columns) -> usize {
        let first_step = (right.array == Array::Tape).then(|| chunk.segments().find(|segment| segment.step == 0));
        let Some(segment) = first_step.flatten() else { return frame.tokens };
        let rows = segment.offset..frame.tokens;
        // SAFETY: the caller's promise.
        let magnitude = |of: Columns| unsafe {
            (self.sweep.kernels.magnitude)(frame.locate(of, rows.clone()), rows.len(), 0..of.width)
        };
        if magnitude(right).is_zero() && magnitude(left).is_finite() { rows.start } else { rows.end }
    }
}
