//! Each product and packing kernel against a scalar one, bit for bit, on seeded shapes and on every level.

use std::ops::Range;

use half::{bf16, f16};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::kernels::Kernels;
use crate::simd::bf16_kernels;
use crate::{Level, Real};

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
            order: Order::alternating(dice.below(2)),
            rounds: false,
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

/// Calls `test` for each seed with each bf16 kernel.
fn with_every_bf16_kernel(test: impl Fn(&mut Dice, &Bf16Kernel, &str)) {
    for (index, kernel) in bf16_kernels().iter().enumerate() {
        (0..SEEDS)
            .for_each(|seed| test(&mut Dice::new(seed), kernel, &format!("{} {index}, seed {seed}", kernel.name)));
    }
}

fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

enum Values<T> {
    Full(Table<T>),
    F16(Table<f16>),
    Bf16(Table<bf16>),
}

/// An unpacked `[depth, width]`, straight or transposed, in any format that `T` takes.
struct Matrix<T> {
    values: Values<T>,
    width: usize,
    transposed: bool,
}

impl<T: Real> Matrix<T> {
    fn new(dice: &mut Dice, depth: usize, width: usize) -> Self {
        Self::of(dice, depth, width, Dice::number)
    }

    fn of(dice: &mut Dice, depth: usize, width: usize, number: fn(&mut Dice) -> f64) -> Self {
        let transposed = dice.coin();
        let shape = if transposed { [width, depth] } else { [depth, width] };
        let values = match dice.below(if size_of::<T>() == 4 { 3 } else { 1 }) {
            0 => Values::Full(Table::new(dice, shape, T::nan(), |dice| T::from_f64(number(dice)))),
            1 => Values::F16(Table::new(dice, shape, f16::NAN, |dice| f16::from_f64(number(dice)))),
            _ => Values::Bf16(Table::new(dice, shape, bf16::NAN, |dice| bf16::from_f64(number(dice)))),
        };
        Self { values, width, transposed }
    }

    /// Zero beyond its width.
    fn get(&self, k: usize, column: usize) -> T {
        let (row, index) = if self.transposed { (column, k) } else { (k, column) };
        match &self.values {
            _ if column >= self.width => T::zero(),
            Values::Full(table) => table.get(row, index),
            Values::F16(table) => T::from_f64(table.get(row, index).to_f32_const().into()),
            Values::Bf16(table) => T::from_f64(table.get(row, index).to_f32().into()),
        }
    }

    fn unpacked(&mut self, dice: &mut Dice) -> Unpacked<T> {
        let listed = !self.transposed && dice.below(3) == 0;
        let elements = match &mut self.values {
            Values::Full(table) => Elements::Full(table.rows(listed)),
            Values::F16(table) => Elements::F16(table.rows(listed)),
            Values::Bf16(table) => Elements::Bf16(table.rows(listed)),
        };
        Unpacked { elements, columns: self.width, transposed: self.transposed }
    }
}

/// `lane` gives what a panel holds of the `per_line` terms of one line and column.
fn check_packing<T: Real>(dice: &mut Dice, pack: Pack<T>, per_line: usize, lane: fn(&[T]) -> T, name: &str) {
    // Ties, and the numbers that rounding must not turn into others.
    let number = |dice: &mut Dice| match dice.below(20) {
        0 => [1.0 + 1.0 / 256.0, -1.0 - 3.0 / 256.0, f64::INFINITY, f32::MAX.into(), f64::NAN][dice.below(5)],
        _ => dice.number(),
    };
    let (depth, width, lanes) = (dice.size(&[4, 100]), dice.size(&[4, 150]), lanes::<T>());
    let mut matrix = Matrix::<T>::of(dice, depth, width, number);
    let (lines, terms) = (dice.part(width.div_ceil(lanes)), dice.part(depth));
    let length = terms.len().div_ceil(per_line) * lanes;
    let mut panels = Table::<T>::random(dice, [lines.len(), length]);
    let mut expected = panels.clone();
    for (panel, line) in expected.values.chunks_mut(expected.stride).zip(lines.clone()) {
        for (index, value) in panel[..length].iter_mut().enumerate() {
            let (first, column) = (terms.start + index / lanes * per_line, line * lanes + index % lanes);
            let term = |k: usize| if k < terms.end { matrix.get(k, column) } else { T::zero() };
            *value = lane(&[term(first), term(first + 1)]);
        }
    }
    // SAFETY: the matrix has these lines and terms, the panels were sized for them, and this CPU runs the kernel.
    unsafe { pack(&matrix.unpacked(dice), lines, terms, panels.rows(false)) };
    assert_same(&panels.values, &expected.values, name);
}

fn pair(terms: &[f32]) -> f32 {
    f32::from_bits(rounded(terms[0]).to_bits() | rounded(terms[1]).to_bits() >> 16)
}

#[test]
fn packing_moves_each_element_to_its_place_and_pads_with_zeros() {
    on_every_level(|dice, level, name| check_packing::<f32>(dice, Kernels::at(level).pack, 1, |terms| terms[0], name));
    on_every_level(|dice, level, name| check_packing::<f64>(dice, Kernels::at(level).pack, 1, |terms| terms[0], name));
    with_every_bf16_kernel(|dice, kernel, name| check_packing(dice, kernel.pack(), 2, pair, name));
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

/// `matrix` in panels that hold `stored`, and the bytes from one to the next.
fn panels_of<T: Real>(matrix: &Matrix<T>, depth: usize, stored: Stored) -> (Vec<u8>, usize) {
    let (lanes, stride) = (lanes::<T>(), stored.panel_bytes(depth));
    let mut bytes = Vec::new();
    for line in 0..matrix.width.div_ceil(lanes) {
        for k in (0..depth).step_by(if stored == Stored::Bf16 { 2 } else { 1 }) {
            for column in line * lanes..(line + 1) * lanes {
                let term = |k: usize| if k < depth { matrix.get(k, column).into_f64() as f32 } else { 0.0 };
                match stored {
                    Stored::Full => bytes.extend(bytemuck::bytes_of(&matrix.get(k, column))),
                    Stored::F16 => bytes.extend(f16::from_f32(term(k)).to_ne_bytes()),
                    Stored::Bf16 => bytes.extend(pair(&[term(k), term(k + 1)]).to_ne_bytes()),
                }
            }
        }
        // These bytes are NaN in every format.
        bytes.resize((line + 1) * stride, 0xff);
    }
    (bytes, stride)
}

/// `narrow` is what storing does to a number.
fn check_panels<T: Real>(stored: Stored, narrow: fn(T) -> T) {
    on_every_level(|dice, level, name| {
        let padded = dice.coin();
        let case = Case::<T>::new(dice, padded, false);
        let (left, matrix) = (case.left(), Matrix::new(dice, case.depth, case.width));
        let (panels, stride) = panels_of(&matrix, case.depth, stored);
        let right = Right::Panels { first: panels.as_ptr(), stride, stored };
        let scalar =
            |start, row: usize, column| ordered_sum(level, start, &left[row], |k| narrow(matrix.get(k, column)));
        // SAFETY: `check` sizes the other operands for these panels, which outlive the call.
        case.check(dice, right, |product| unsafe { (Kernels::at(level).multiply)(product) }, scalar, name);
    });
}

#[test]
fn products_with_panels_have_the_bits_of_the_scalar_sum() {
    check_panels::<f32>(Stored::Full, |value| value);
    check_panels::<f64>(Stored::Full, |value| value);
    check_panels(Stored::F16, |value| f16::from_f32_const(value).to_f32_const());
    check_panels(Stored::Bf16, rounded);
}

/// Every kernel but AMX's sums in the one order. Intel does not promise an order for that, so it gets small whole
/// numbers, whose sums are exact in any.
#[test]
fn products_in_bf16_have_the_bits_of_the_scalar_sum_of_rounded_operands() {
    let whole = |dice: &mut Dice| dice.below(15) as f64 - 7.0;
    with_every_bf16_kernel(|dice, kernel, name| {
        let (padded, is_packed) = (dice.coin(), dice.coin());
        let transposed = !is_packed && dice.coin();
        let mut case = match dice.below(30) {
            // More than one block of rows and of terms, and more terms than one row's room.
            0 => Case::sized(dice, [150, 1100, 5], padded, transposed),
            1 => Case::sized(dice, [2, 36_001, 3], padded, transposed),
            _ => Case::<f32>::new(dice, padded, transposed),
        };
        if case.depth == 0 {
            return;
        }
        let mut matrix =
            Matrix::of(dice, case.depth, case.width, if kernel.name == "amx" { whole } else { Dice::number });
        if kernel.name == "amx" {
            // The factor is one that rounding must take away.
            case.left.values.iter_mut().for_each(|value| *value = (*value * 7.0).round() * 1.001);
        }
        let (panels, stride) = panels_of(&matrix, if is_packed { case.depth } else { 0 }, Stored::Bf16);
        let packed = Right::Panels { first: panels.as_ptr(), stride, stored: Stored::Bf16 };
        let right = if is_packed { packed } else { Right::Unpacked(matrix.unpacked(dice)) };
        let left = Vec::from_iter(case.left().into_iter().map(|row| Vec::from_iter(row.into_iter().map(rounded))));
        let scalar = |start, row: usize, column| {
            ordered_sum(Level::Portable, start, &left[row], |k| rounded(matrix.get(k, column)))
        };
        // SAFETY: `check` sizes the other operands for this one, which outlives the call. This CPU runs the kernel.
        case.check(dice, right, |product| unsafe { kernel.multiply(product) }, scalar, name);
    });
}
