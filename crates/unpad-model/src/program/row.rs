//! The notation in which cells and derivative rules are written.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Range, Sub};
use std::sync::Arc;

use super::{Block, Body, Function, Node, Op, Value};
use crate::Activation;

/// A growing list of nodes, in which an expression that is written twice is there once.
///
/// Nothing is checked here: an expression that makes no sense gives a node that the program's check names.
#[derive(Default)]
pub(crate) struct Nodes {
    list: RefCell<Vec<Node>>,
    known: RefCell<HashMap<Node, Value>>,
    /// Shared with its matrices.
    identity: Arc<()>,
}

impl Nodes {
    pub fn push<'n>(&'n self, op: Op, operands: &[Row], width: usize) -> Row<'n> {
        let operands = operands.iter().map(|row| self.value_of(*row)).collect();
        let mut known = self.known.borrow_mut();
        let value = *known.entry(Node { op, operands, width }).or_insert_with_key(|node| {
            let mut list = self.list.borrow_mut();
            list.push(node.clone());
            list.len() - 1
        });
        Row { nodes: self, value, width }
    }

    /// A row of another list is no value of this one.
    pub fn value_of(&self, row: Row) -> Value {
        if std::ptr::eq(row.nodes, self) { row.value } else { Value::MAX }
    }

    pub fn matrix(&self, block: Block) -> Matrix {
        Matrix { block, owner: self.identity.clone() }
    }

    pub fn constant(&self, value: f64, width: usize) -> Row<'_> {
        self.push(Op::Constant(value.into()), &[], width)
    }

    /// An operand of width 1 stands for every column.
    pub fn apply<'n>(&'n self, function: Function, operands: &[Row<'n>]) -> Row<'n> {
        let width = operands.iter().map(|row| row.width).max().unwrap_or(0);
        let widened = |row: &Row<'n>| if row.width == 1 { row.spread(width) } else { *row };
        self.push(Op::Apply(function), &Vec::from_iter(operands.iter().map(widened)), width)
    }

    pub fn concat<'n>(&'n self, parts: &[Row<'n>]) -> Row<'n> {
        match parts {
            [only] => *only,
            _ => self.push(Op::Concat, parts, parts.iter().fold(0, |sum, part| part.width.saturating_add(sum))),
        }
    }

    /// The results of `body`.
    pub fn body<'n>(&'n self, body: Body, operands: &[Row<'n>]) -> Vec<Row<'n>> {
        let whole = self.push(Op::Body(body), operands, operands[0].width);
        Vec::from_iter((0..body.parts()).map(|index| self.push(Op::Part(index), &[whole], whole.width)))
    }

    pub fn to_vec(&self) -> Vec<Node> {
        self.list.borrow().clone()
    }
}

/// A value in a program that is being built: at every step, one row of numbers for each sequence.
///
/// `+`, `-`, `*` and `/` work column by column, between rows or with an `f64`. A row of width 1 stands for every
/// column. Widths that do not fit are reported by [`ProgramBuilder::finish`](super::ProgramBuilder::finish).
#[derive(Clone, Copy)]
#[must_use]
pub struct Row<'b> {
    pub(crate) nodes: &'b Nodes,
    pub(crate) value: Value,
    width: usize,
}

/// A parameter of shape `[rows, columns]` in a program that is being built, or some of its rows.
#[derive(Clone, Debug)]
pub struct Matrix {
    block: Block,
    owner: Arc<()>,
}

impl Matrix {
    /// These of its rows.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let Range { start, end } = self.block.rows;
        // Rows that it does not have must not become those of the whole parameter.
        let end = if rows.end <= end.saturating_sub(start) { start + rows.end } else { usize::MAX };
        let block = Block { rows: start.saturating_add(rows.start)..end, ..self.block.clone() };
        Self { block, owner: self.owner.clone() }
    }
}

impl<'b> Row<'b> {
    /// Its number of columns.
    pub fn width(self) -> usize {
        self.width
    }

    /// Its product with the transpose of `matrix`, `[width of the result, width]`, as in a linear layer.
    pub fn linear(self, matrix: &Matrix) -> Self {
        // A matrix of another program is no parameter of this one.
        let is_own = Arc::ptr_eq(&matrix.owner, &self.nodes.identity);
        let parameter = if is_own { matrix.block.parameter } else { usize::MAX };
        self.times(Block { parameter, ..matrix.block.clone() })
    }

    /// These of its columns.
    pub fn slice(self, columns: Range<usize>) -> Self {
        if columns == (0..self.width) { self } else { self.then(Op::Slice(columns.start), columns.len()) }
    }

    /// Its columns in `N` equal parts.
    pub fn chunks<const N: usize>(self) -> [Self; N] {
        // If they are not equal, the last one ends beyond the row, and is refused.
        let width = self.width.div_ceil(N.max(1));
        std::array::from_fn(|index| self.then(Op::Slice(index.saturating_mul(width)), width))
    }

    /// `function` of each column, for a function of one operand.
    pub fn apply(self, function: Function) -> Self {
        self.nodes.apply(function, &[self])
    }

    /// `1 / (1 + exp(-x))`
    pub fn sigmoid(self) -> Self {
        self.apply(Function::Sigmoid)
    }

    /// `tanh(x)`
    pub fn tanh(self) -> Self {
        self.apply(Function::Tanh)
    }

    /// `activation` of each column.
    pub fn activate(self, activation: Activation) -> Self {
        let affine = |alpha: f32, beta: f32| self * f64::from(alpha) + f64::from(beta);
        let up_to = |bound: f32| self.with(Function::LessEqual, self.like(bound.into()));
        match activation {
            Activation::Sigmoid => self.sigmoid(),
            Activation::Tanh => self.tanh(),
            Activation::Relu => self.apply(Function::Relu),
            Activation::Softplus => self.apply(Function::Softplus),
            Activation::Clamp { min, max } => self.clamp(min.into(), max.into()),
            Activation::Affine { .. } if activation == Activation::IDENTITY => self,
            Activation::Affine { alpha, beta } => affine(alpha, beta),
            Activation::HardSigmoid { alpha, beta } => affine(alpha, beta).clamp(0.0, 1.0),
            Activation::LeakyRelu { alpha } => up_to(0.0).select(self * f64::from(alpha), self),
            Activation::ThresholdedRelu { alpha } => up_to(alpha).select(self.like(0.0), self),
            Activation::ScaledTanh { alpha, beta } => (self * f64::from(beta)).tanh() * f64::from(alpha),
            Activation::Elu { alpha } => {
                let negative = self.with(Function::AtMost, self.like(0.0));
                up_to(0.0).select(negative.apply(Function::Expm1) * f64::from(alpha), self)
            }
            Activation::Softsign => {
                let finite = self.clamp(-1e30, 1e30);
                finite / (finite.apply(Function::Abs) + 1.0)
            }
        }
    }

    /// The sum of each of `groups` equal groups of its columns: a row of `groups`.
    pub fn sum(self, groups: usize) -> Self {
        self.then(Op::Sum, groups)
    }

    /// The largest value in each of `groups` equal groups of its columns: a row of `groups`.
    pub fn largest(self, groups: usize) -> Self {
        self.then(Op::Largest, groups)
    }

    /// Each column repeated in place, to fill a row of `width`. It undoes the shape of [`Row::sum`].
    pub fn spread(self, width: usize) -> Self {
        if width == self.width { self } else { self.then(Op::Spread, width) }
    }

    /// `(x - mean) / √(variance + epsilon)` over its columns.
    pub fn layer_norm(self, epsilon: f64) -> Self {
        let mean = |row: Self| row.sum(1) / self.width as f64;
        let centred = self - mean(self);
        centred * (1.0 / (mean(centred * centred) + epsilon).apply(Function::Sqrt))
    }

    /// The same values, through which no gradient passes.
    pub fn detach(self) -> Self {
        self.then(Op::Detach, self.width)
    }

    pub(crate) fn then(self, op: Op, width: usize) -> Self {
        self.nodes.push(op, &[self], width)
    }

    pub(crate) fn times(self, block: Block) -> Self {
        let width = block.width();
        self.then(Op::Product(block), width)
    }

    /// `value` in each of its columns.
    pub(crate) fn like(self, value: f64) -> Self {
        self.nodes.constant(value, self.width)
    }

    pub(crate) fn with(self, function: Function, other: Self) -> Self {
        self.nodes.apply(function, &[self, other])
    }

    pub(crate) fn select(self, then: Self, otherwise: Self) -> Self {
        self.nodes.apply(Function::Select, &[self, then, otherwise])
    }

    pub(crate) fn clamp(self, min: f64, max: f64) -> Self {
        self.with(Function::AtLeast, self.like(min)).with(Function::AtMost, self.like(max))
    }

    pub(crate) fn op(self) -> Op {
        self.nodes.list.borrow()[self.value].op.clone()
    }

    pub(crate) fn operands(self) -> Vec<Self> {
        let list = self.nodes.list.borrow();
        Vec::from_iter(list[self.value].operands.iter().map(|&value| Self { value, width: list[value].width, ..self }))
    }
}

impl fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}[{}]", self.value, self.width)
    }
}

impl Neg for Row<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Function::Neg)
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Row<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with(Function::$operator, other)
            }
        }

        impl $operator<f64> for Row<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.with(Function::$operator, self.like(other))
            }
        }

        impl<'b> $operator<Row<'b>> for f64 {
            type Output = Row<'b>;

            fn $method(self, other: Row<'b>) -> Row<'b> {
                other.like(self).with(Function::$operator, other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);
