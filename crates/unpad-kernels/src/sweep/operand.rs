//! A pass's products, as one slice of one task computes them.

use std::ops::Range;

use unpad_model::lower::{self, Array, Phase, Stage};

use super::Plan;
use super::frame::Frame;
use super::scratch::{Carver, Region};
use super::task::{Sweep, Turn};
use crate::matrix::{packer, panel_stride, stored_for};
use crate::product::{Elements, Order, Product, Right, Runs, Unpacked, lanes, share};
use crate::rows::Rows;
use crate::{Direction, Real, Schedule};

/// With fewer rows than this, finding out whether unpacked weights are finite costs as much as multiplying by them.
const ROWS_WORTH_A_PROBE: usize = 8;

/// Each group's packed copy of the matrices that come unpacked and are read more than once.
pub(super) struct Copies {
    /// For each product, where its panels begin in a copy. It is empty if there are none at all.
    offsets: Vec<Option<usize>>,
    /// `[groups, 1, all panels]`
    region: Region,
}

impl Copies {
    pub fn new<T: Real>(direction: &Direction<T>, schedule: &Schedule, plan: &Plan, carver: &mut Carver) -> Self {
        let many_chunks = schedule.tokens() > plan.groups() * plan.chunk();
        let many_steps = many_chunks || schedule.steps() > 1;
        let (mut offsets, mut len) = (Vec::new(), 0usize);
        if many_steps && direction.matrices.iter().any(|matrix| matrix.is_plain()) {
            for ((stage, _), matrix) in direction.pass().products().zip(&direction.matrices) {
                let is_copied = stage == Stage::Step || many_chunks;
                offsets.push(is_copied.then_some(len));
                let stride = panel_stride::<T>(stored_for(direction.rounds), matrix.depth);
                len = len.saturating_add(usize::from(is_copied) * matrix.lines() * stride);
            }
        }
        Self { offsets, region: carver.region::<T>(plan.groups(), 1, len) }
    }
}

/// One slice of one task. One thread at a time is in it.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a, T: 'static> {
    pub sweep: &'a Sweep<'a, T>,
    pub group: usize,
    pub slice: usize,
}

impl<T: Real> Seat<'_, T> {
    /// Its share of the lines that hold `width` columns.
    #[inline]
    fn lines(self, width: usize) -> Range<usize> {
        share(width.div_ceil(lanes::<T>()), self.sweep.plan.slices(), self.slice)
    }

    /// The columns of those lines.
    #[inline]
    pub fn columns(self, width: usize) -> Range<usize> {
        let lines = self.lines(width);
        width.min(lines.start * lanes::<T>())..width.min(lines.end * lanes::<T>())
    }

    /// Calls `work` with its share of each run of `units` in `width` columns, as lines.
    #[inline]
    pub fn each_run(self, width: usize, units: usize, order: Order, work: impl Fn(Range<usize>)) {
        if self.sweep.plan.slices() == 1 {
            return work(0..width.div_ceil(lanes::<T>()));
        }
        let (own, run_lines) = (self.lines(units), units / lanes::<T>());
        let run = |index: usize| work(index * run_lines + own.start..index * run_lines + own.end);
        let runs = 0..width / units;
        if order == Order::LastFirst { runs.rev().for_each(run) } else { runs.for_each(run) }
    }

    /// The panels of `product` in its group's copy, one to a row, if they are there.
    fn copy_of(self, product: &lower::Product) -> Option<(*mut T, usize)> {
        let (sweep, matrix) = (self.sweep, &self.sweep.direction.matrices[product.index]);
        let offset = (*sweep.copies.offsets.get(product.index)?)?;
        let stride = panel_stride::<T>(stored_for(sweep.direction.rounds), matrix.depth);
        let copy = sweep.scratch.area(sweep.copies.region, self.group);
        Some((copy.row(0, offset..offset + matrix.lines() * stride), stride))
    }

    /// Fills the lines of the copies that it will read.
    ///
    /// # Safety
    /// No other thread is in this seat, and no product has begun.
    pub unsafe fn pack_all(self) {
        let sweep = self.sweep;
        for (stage, product) in sweep.pass.products().take(sweep.copies.offsets.len()) {
            let matrix = &sweep.direction.matrices[product.index];
            let (Some((first, stride)), Right::Unpacked(source)) = (self.copy_of(product), matrix.right()) else {
                continue;
            };
            if sweep.wants(product.serves, Turn::new(stage, 1)) {
                self.each_run(matrix.width, product.units, Order::FirstLast, |lines| {
                    let panels = Rows::strided(first, stride).down(lines.start);
                    // SAFETY: the matrix has these lines, the copy was carved to hold them, and they are this seat's.
                    unsafe { packer(sweep.direction.rounds)(&source, lines, 0..matrix.depth, panels) }
                });
            }
        }
    }

    /// Computes its columns of the products of `phase`.
    ///
    /// # Safety
    /// No other thread is in this seat, and all phases before have ended for the tokens of `frame`.
    #[inline]
    pub unsafe fn multiply_all(self, phase: &Phase, frame: &Frame<T>, turn: Turn) {
        let wanted = phase.products.iter().filter(|product| self.sweep.wants(product.serves, turn));
        // SAFETY: the caller's promise. A start from this phase comes earlier, and is cut into the same runs.
        let multiply = |product| unsafe { self.multiply(product, frame, turn) };
        if turn.order == Order::LastFirst && !phase.is_chained {
            wanted.rev().for_each(multiply)
        } else {
            wanted.for_each(multiply)
        }
    }

    /// # Safety
    /// No other thread is in this seat. The left side has been computed, and this seat's columns of the start.
    unsafe fn multiply(self, product: &lower::Product, frame: &Frame<T>, turn: Turn) {
        let (kernels, matrix) = (self.sweep.kernels, &self.sweep.direction.matrices[product.index]);
        let rounds = self.sweep.direction.rounds;
        let right = self.copy_of(product).map_or_else(
            || matrix.right(),
            |(first, stride)| Right::Panels {
                first: first.cast(),
                stride: stride * size_of::<T>(),
                stored: stored_for(rounds),
            },
        );
        let whole = frame.product(product, right, turn.order, rounds);
        let may_skip = turn.is_first_step && (matrix.is_finite || whole.rows >= ROWS_WORTH_A_PROBE);
        // SAFETY: the left side has these rows and columns.
        let is_zero = may_skip && unsafe { (kernels.magnitude)(whole.left, whole.rows, 0..whole.depth) }.is_zero();
        // A product in 8 bits takes all runs at once, so that it quantises its rows only once.
        if matches!(right, Right::Integers(_)) && !is_zero && whole.rows > 0 && whole.depth > 0 {
            let runs: Runs = &|work| self.each_run(matrix.width, product.units, turn.order, work);
            // SAFETY: the caller's promise, and the lines of these runs are this seat's.
            return unsafe { (kernels.multiply_integers)(&whole, runs) };
        }

        self.each_run(matrix.width, product.units, turn.order, |lines| {
            let own = lines.start * lanes::<T>()..matrix.width.min(lines.end * lanes::<T>());
            let mut rest = Product { lines, ..whole.clone() };
            // SAFETY: the caller's promise, and these lines are this seat's.
            unsafe {
                // Zero times a weight that is not finite is NaN. One row shows whether there is such a weight.
                let mut is_finite = matrix.is_finite;
                if is_zero && !is_finite {
                    (kernels.multiply)(&Product { rows: 1, ..rest.clone() });
                    is_finite = (kernels.magnitude)(rest.out, 1, own).is_finite();
                    let start = rest.start.map(|start| start.down(1));
                    rest =
                        Product { rows: rest.rows - 1, left: rest.left.down(1), start, out: rest.out.down(1), ..rest };
                }
                if is_zero && is_finite {
                    rest.depth = 0;
                }
                (kernels.multiply)(&rest);
            }
        });
    }

    /// Sets or adds to its share of the rows of `out`, `[rows, columns]`: `leftᵀ · right`, over `tokens`.
    ///
    /// # Safety
    /// `left` is strided and has `tokens` rows of `rows`, and `right` as many of `columns`. No other thread touches
    /// this seat's rows of `out`.
    pub unsafe fn add_outer(
        self,
        factors: [Rows<T>; 2],
        tokens: usize,
        out: Rows<T>,
        shape: [usize; 2],
        adds: bool,
        order: Order,
    ) {
        let ([left, right], [rows, columns]) = (factors, shape);
        let own = share(rows, self.sweep.plan.slices(), self.slice);
        let out = out.down(own.start);
        let product = Product {
            rows: own.len(),
            depth: tokens,
            lines: 0..columns.div_ceil(lanes::<T>()),
            columns,
            left: left.right(own.start),
            transposed: true,
            right: Right::Unpacked(Unpacked { elements: Elements::Full(right), columns, transposed: false }),
            start: adds.then_some(out),
            out,
            order,
            rounds: self.sweep.direction.rounds,
        };
        // SAFETY: the caller's promise.
        unsafe { (self.sweep.kernels.multiply)(&product) }
    }
}

impl<T: Real> Frame<'_, T> {
    /// All of `product` on these tokens, as the kernels take it.
    #[inline]
    pub fn product(&self, product: &lower::Product, right: Right<T>, order: Order, rounds: bool) -> Product<T> {
        let lower::Product { left, start, out, .. } = *product;
        let lines = out.width.div_ceil(lanes::<T>());
        // The engine's own rows are padded to whole lines.
        let columns = if matches!(out.array, Array::Output(_)) { out.width } else { lines * lanes::<T>() };
        let padded = |part| self.whole(lower::Columns { width: columns, ..part });
        Product {
            rows: self.tokens,
            depth: left.width,
            lines: 0..lines,
            columns,
            left: self.whole(left),
            transposed: false,
            right,
            start: start.map(padded),
            out: padded(out),
            order,
            rounds,
        }
    }
}
