//! Each product and packing kernel against a scalar one, bit for bit, on seeded shapes and on every level.

use std::ops::Range;

use half::{bf16, f16};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::kernels::Kernels;
use crate::{Buffer, Level, Real};

const SEEDS: u64 = 300;

pub(crate) struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.random_range(0..bound)
    }

    pub fn coin(&mut self) -> bool {
        self.below(2) == 0
    }

    /// From 1 to one of `bounds`, so that small sizes are as common as large ones.
    pub fn size(&mut self, bounds: &[usize]) -> usize {
        let bound = bounds[self.below(bounds.len())];
        1 + self.below(bound)
    }

    pub fn number<T: Real>(&mut self) -> T {
        T::from_f64(self.0.random_range(-1.0..1.0))
    }

    /// Some of `0..total`, and often all.
    fn part(&mut self, total: usize) -> Range<usize> {
        let start = if self.coin() { 0 } else { self.below(total) };
        start..if self.coin() { total } else { start + 1 + self.below(total - start) }
    }
}

/// Rows with a gap after each. A kernel that reads a gap spoils its result, and one that writes to it is found out.
#[derive(Clone)]
pub(crate) struct Table<E> {
    values: Vec<E>,
    stride: usize,
    list: Vec<*mut E>,
}

impl<E: Copy> Table<E> {
    pub fn new(dice: &mut Dice, [rows, columns]: [usize; 2], gap: E, mut value: impl FnMut(&mut Dice) -> E) -> Self {
        let stride = columns + dice.size(&[1, 20]) - 1;
        let element = |index: usize| if index % stride < columns { value(dice) } else { gap };
        Self { values: Vec::from_iter((0..rows * stride).map(element)), stride, list: Vec::with_capacity(rows) }
    }

    pub fn get(&self, row: usize, column: usize) -> E {
        self.values[row * self.stride + column]
    }

    pub fn rows(&mut self, listed: bool) -> Rows<E> {
        let (first, stride) = (self.values.as_mut_ptr(), self.stride);
        if !listed || stride == 0 {
            return Rows::strided(first, stride);
        }
        self.list = Vec::from_iter((0..self.values.len() / stride).map(|row| first.wrapping_add(row * stride)));
        Rows::Listed { list: self.list.as_ptr(), column: 0 }
    }
}

impl<T: Real> Table<T> {
    fn random(dice: &mut Dice, shape: [usize; 2]) -> Self {
        Self::new(dice, shape, T::nan(), Dice::number)
    }
}

/// All of a product but its right operand, which has `width` columns.
pub(crate) struct Case<T> {
    pub rows: usize,
    pub depth: usize,
    pub width: usize,
    /// Where the result ends: at `width`, or at the end of its line.
    columns: usize,
    lines: Range<usize>,
    transposed: bool,
    left: Table<T>,
}

impl<T: Real> Case<T> {
    pub fn new(dice: &mut Dice, padded: bool, transposed: bool) -> Self {
        // At most one size is large.
        let [rows, depth, width] = match dice.below(8) {
            0 => [dice.size(&[300]), dice.size(&[40]), dice.size(&[70])],
            1 | 2 => [dice.size(&[4, 20]), dice.size(&[300, 1100]), dice.size(&[70])],
            3 => [dice.size(&[8, 20]), dice.size(&[40]), dice.size(&[1100])],
            _ => [dice.size(&[8, 40]), dice.size(&[4, 70]) - 1, dice.size(&[4, 150])],
        };
        Self::sized(dice, [rows, depth, width], padded, transposed)
    }

    pub fn sized(dice: &mut Dice, [rows, depth, width]: [usize; 3], padded: bool, transposed: bool) -> Self {
        Self {
            rows,
            depth,
            width,
            columns: if padded { width.next_multiple_of(lanes::<T>()) } else { width },
            lines: dice.part(width.div_ceil(lanes::<T>())),
            transposed,
            left: Table::random(dice, if transposed { [depth, rows] } else { [rows, depth] }),
        }
    }

    /// `[rows, depth]`
    pub fn left(&self) -> Vec<Vec<T>> {
        let term = |row, k| if self.transposed { self.left.get(k, row) } else { self.left.get(row, k) };
        Vec::from_iter((0..self.rows).map(|row| Vec::from_iter((0..self.depth).map(|k| term(row, k)))))
    }

    /// Asserts that `multiply` writes `scalar(start, row, column)` within the lines, and nothing elsewhere.
    pub fn check(
        mut self,
        dice: &mut Dice,
        right: Right<T>,
        multiply: impl FnOnce(&Product<T>),
        scalar: impl Fn(Option<T>, usize, usize) -> T,
        name: &str,
    ) {
        let shape = [self.rows, self.columns];
        let (mut out, mut apart) = (Table::<T>::random(dice, shape), Table::<T>::random(dice, shape));
        let mut expected = out.clone();
        let out_rows = out.rows(dice.coin());
        let (start_rows, start) = match dice.below(3) {
            0 => (None, None),
            1 => (Some(out_rows), Some(expected.clone())),
            _ => (Some(apart.rows(dice.coin())), Some(apart.clone())),
        };
        for row in 0..self.rows {
            for column in self.lines.start * lanes::<T>()..self.columns.min(self.lines.end * lanes::<T>()) {
                let start = start.as_ref().map(|start| start.get(row, column));
                expected.values[row * expected.stride + column] = scalar(start, row, column);
            }
        }
        multiply(&Product {
            rows: self.rows,
            depth: self.depth,
            lines: self.lines.clone(),
            columns: self.columns,
            left: self.left.rows(!self.transposed && dice.coin()),
            transposed: self.transposed,
            right,
            start: start_rows,
            out: out_rows,
            backwards: dice.coin(),
        });
        let shape = (self.rows, self.depth, self.width, self.lines);
        assert_same(&out.values, &expected.values, &format!("{name}, {shape:?}"));
    }
}

fn assert_same<T: Real>(found: &[T], expected: &[T], name: &str) {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(found == expected || found.is_nan() && expected.is_nan(), "{name}: {found} at {index}, not {expected}");
    }
}

/// `start` plus the products of the terms, in the order that every kernel promises.
fn ordered_sum<T: Real>(level: Level, start: Option<T>, left: &[T], right: impl Fn(usize) -> T) -> T {
    let add_term = |sum: T, k: usize| match level {
        Level::Portable => left[k] * right(k) + sum,
        _ => left[k].mul_add(right(k), sum),
    };
    let block = |from: usize| (from..left.len().min(from + DEPTH)).fold(T::zero(), add_term);
    (0..left.len()).step_by(DEPTH).map(block).fold(start.unwrap_or_default(), |total, block| total + block)
}

/// Calls `test` for each seed on each level that this CPU has.
fn on_every_level(test: impl Fn(&mut Dice, Level, &str)) {
    for level in Level::ALL.into_iter().filter(|level| level.is_available()) {
        (0..SEEDS).for_each(|seed| test(&mut Dice::new(seed), level, &format!("{level:?}, seed {seed}")));
    }
}

/// An unpacked `[depth, width]`, straight or transposed.
struct Matrix<T> {
    table: Table<T>,
    width: usize,
    transposed: bool,
}

impl<T: Real> Matrix<T> {
    fn new(dice: &mut Dice, depth: usize, width: usize) -> Self {
        let transposed = dice.coin();
        Self { table: Table::random(dice, if transposed { [width, depth] } else { [depth, width] }), width, transposed }
    }

    /// Zero beyond its width.
    fn get(&self, k: usize, column: usize) -> T {
        match self.transposed {
            _ if column >= self.width => T::zero(),
            true => self.table.get(column, k),
            false => self.table.get(k, column),
        }
    }

    fn unpacked(&mut self, dice: &mut Dice) -> Unpacked<T> {
        if self.transposed {
            Unpacked::Transposed { rows: self.table.rows(false), units: self.width }
        } else {
            Unpacked::Straight { rows: self.table.rows(dice.coin()), columns: self.width }
        }
    }
}

fn check_packing<T: Real>(dice: &mut Dice, level: Level, name: &str) {
    let (depth, width, lanes) = (dice.size(&[4, 100]), dice.size(&[4, 150]), lanes::<T>());
    let mut matrix = Matrix::<T>::new(dice, depth, width);
    let (lines, terms) = (dice.part(width.div_ceil(lanes)), dice.part(depth));
    let mut panels = Table::<T>::random(dice, [lines.len(), terms.len() * lanes]);
    let mut expected = panels.clone();
    for (panel, line) in expected.values.chunks_mut(expected.stride).zip(lines.clone()) {
        for (index, value) in panel[..terms.len() * lanes].iter_mut().enumerate() {
            *value = matrix.get(terms.start + index / lanes, line * lanes + index % lanes);
        }
    }
    // SAFETY: the matrix has these lines and terms, and the panels were sized for them.
    unsafe { (Kernels::at(level).pack)(&matrix.unpacked(dice), lines, terms, panels.rows(false)) };
    assert_same(&panels.values, &expected.values, name);
}

#[test]
fn packing_moves_each_element_to_its_place_and_pads_with_zeros() {
    on_every_level(check_packing::<f32>);
    on_every_level(check_packing::<f64>);
}

fn check_unpacked<T: Real>(dice: &mut Dice, level: Level, name: &str) {
    let (padded, transposed) = (dice.coin(), dice.below(3) == 0);
    let case = Case::<T>::new(dice, padded, transposed);
    let mut matrix = Matrix::new(dice, case.depth, case.width);
    let (left, right) = (case.left(), Right::Unpacked(matrix.unpacked(dice)));
    let scalar = |start, row: usize, column| ordered_sum(level, start, &left[row], |k| matrix.get(k, column));
    // SAFETY: `check` sizes the other operands for this matrix, which outlives the call.
    case.check(dice, right, |product| unsafe { (Kernels::at(level).multiply)(product) }, scalar, name);
}

#[test]
fn products_with_unpacked_matrices_have_the_bits_of_the_scalar_sum() {
    on_every_level(check_unpacked::<f32>);
    on_every_level(check_unpacked::<f64>);
}

/// With panels of `E`, which are filled here by `narrow` and read by `widen`.
fn check_panels<T: Real, E: bytemuck::Pod>(stored: Stored, narrow: fn(T) -> E, widen: fn(E) -> T) {
    on_every_level(|dice, level, name| {
        let padded = dice.coin();
        let case = Case::<T>::new(dice, padded, false);
        let (lanes, left) = (lanes::<T>(), case.left());
        let stride = (case.depth + dice.below(3)) * lanes;
        let mut panels = Buffer::<E>::zeroed(case.width.div_ceil(lanes) * stride).unwrap();
        panels.fill_with(|| narrow(dice.number()));
        let get = |k: usize, column: usize| widen(panels[column / lanes * stride + k * lanes + column % lanes]);
        let right = Right::Panels { first: panels.as_ptr().cast(), stride: stride * size_of::<E>(), stored };
        let scalar = |start, row: usize, column| ordered_sum(level, start, &left[row], |k| get(k, column));
        // SAFETY: `check` sizes the other operands for these panels, which outlive the call.
        case.check(dice, right, |product| unsafe { (Kernels::at(level).multiply)(product) }, scalar, name);
    });
}

#[test]
fn products_with_panels_have_the_bits_of_the_scalar_sum() {
    check_panels::<f32, _>(Stored::Full, |value| value, |value| value);
    check_panels::<f64, _>(Stored::Full, |value| value, |value| value);
    check_panels(Stored::F16, f16::from_f32, f16::to_f32);
    check_panels(Stored::Bf16, bf16::from_f32, bf16::to_f32);
}
