//! The operations that a program is made of.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The index of a [`Node`], which stands for its result: a row of numbers for each token.
pub type Value = usize;

/// One operation on earlier values.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What from.
    pub operands: Vec<Value>,
    /// The columns of its result.
    pub width: usize,
}

/// What a [`Node`] computes. No operation lets two rows meet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    /// This input: a row for each step.
    Input(usize),
    /// This given: a row for each sequence, the same at all of its steps.
    Given(usize),
    /// This state, before the step.
    State(usize),
    /// This parameter, of rank 1: the same row for every token.
    Vector(usize),
    /// The same number in every column.
    Constant(Number),
    /// `[left]` times a block of a parameter. With `[left, start]`, the terms are added to `start`.
    Product(Block),
    /// A function of the same column of each operand.
    Apply(Function),
    /// The operand's columns from this one on.
    Slice(usize),
    /// The operands side by side.
    Concat,
    /// The sum of each group: the operand is cut into as many equal groups as the result has columns.
    Sum,
    /// The largest of each group, or NaN if it has one. Equal largest values share the gradient.
    Largest,
    /// Each column of the operand, repeated to fill a group.
    Spread,
    /// Running sums within each group.
    Cumsum {
        /// How many equal groups there are.
        groups: usize,
        /// The sums start at a group's last column.
        from_last: bool,
    },
    /// Column `i` is the operand's column `columns[i]`.
    Gather(Arc<[usize]>),
    /// The operand, which gets no gradient from here.
    Detach,
    /// Stands for the gradient of a `Custom` node, in that node's formulas. The number tells seeds apart.
    Seed(usize),
    /// `[value, seed, input, gradient, input, gradient, ...]`: the `value`, with derivatives of the program's own.
    /// Each `input` gets the `gradient` after it, a formula of the `seed`, and `value` gets none.
    Custom,

    /// The operand's column `i` is added to column `columns[i]`, of zeros. This and the rest only come of lowering.
    #[serde(skip)]
    Scatter(Arc<[usize]>),
    /// In a derivative: this value of the forward step, until it is decided whether the tape keeps it.
    #[serde(skip)]
    Forward(Value),
    /// In a derivative: the tape's columns from this one on.
    #[serde(skip)]
    Tape(usize),
    /// Several operations that a back end has written by hand. Its results are the `Part`s right after it.
    #[serde(skip)]
    Body(Body),
    /// This result of the operand, which is a `Body`.
    #[serde(skip)]
    Part(usize),
}

/// A rectangle of a matrix parameter, as the right side of a product.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Block {
    /// Its index among the parameters.
    pub parameter: usize,
    /// The matrix's rows that it has.
    pub rows: Range<usize>,
    /// The matrix's columns that it has.
    pub columns: Range<usize>,
    /// The product is with its transpose, as in a linear layer: each of its rows gives one column of the result.
    pub transposed: bool,
}

impl Block {
    /// The columns of a row that is multiplied by it.
    pub fn depth(&self) -> usize {
        if self.transposed { self.columns.len() } else { self.rows.len() }
    }

    /// The columns of the result.
    pub fn width(&self) -> usize {
        if self.transposed { self.rows.len() } else { self.columns.len() }
    }

    /// The part that meets these columns of the left side.
    pub(crate) fn for_terms(&self, terms: Range<usize>) -> Self {
        let mut part = self.clone();
        let range = if self.transposed { &mut part.columns } else { &mut part.rows };
        *range = range.start + terms.start..range.start + terms.end;
        part
    }
}

/// A function that is applied column by column. NaN passes through all but `Sign` and the comparisons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Function {
    /// `a`
    Identity,
    /// `-a`
    Neg,
    /// `|a|`
    Abs,
    /// 1 above zero, -1 below, else 0
    Sign,
    /// The largest integer that is at most `a`
    Floor,
    /// The nearest integer, and the even one of two
    Round,
    /// `√a`
    Sqrt,
    /// `exp(a)`
    Exp,
    /// `exp(a) - 1`
    Expm1,
    /// `ln(a)`
    Log,
    /// `ln(1 + a)`
    Log1p,
    /// `sin(a)`
    Sin,
    /// `cos(a)`
    Cos,
    /// The error function
    Erf,
    /// `1 / (1 + exp(-a))`
    Sigmoid,
    /// `tanh(a)`
    Tanh,
    /// `max(a, 0)`, with no gradient at 0
    Relu,
    /// `ln(1 + exp(a))`
    Softplus,
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
    /// `a / b`
    Div,
    /// `a` to the power of `b`
    Pow,
    /// The larger of `a` and `b`. If they are equal, they share the gradient.
    Max,
    /// The smaller of `a` and `b`. If they are equal, they share the gradient.
    Min,
    /// As `Max`, but `a` gets the whole gradient if they are equal.
    AtLeast,
    /// As `Min`, but `a` gets the whole gradient if they are equal.
    AtMost,
    /// 1 if `a < b`, else 0
    Less,
    /// 1 if `a <= b`, else 0
    LessEqual,
    /// 1 if `a == b`, else 0
    Equal,
    /// `a * b + c`
    MulAdd,
    /// `c` if `a` is 0, else `b`
    Select,
}

/// How many operands `function` takes.
pub fn arity(function: Function) -> usize {
    use Function::*;
    match function {
        Identity | Neg | Abs | Sign | Floor | Round | Sqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Erf | Sigmoid
        | Tanh | Relu | Softplus => 1,
        Add | Sub | Mul | Div | Pow | Max | Min | AtLeast | AtMost | Less | LessEqual | Equal => 2,
        MulAdd | Select => 3,
    }
}

/// The columnwise part of a standard cell, or its derivative. Capitals are gates after their activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    /// From `[i, f, g, o, c]` to `[I, F, G, O, c', h']`.
    Lstm,
    /// From `[I, F, G, O, c, dc', dh']` to `[di, df, dg, do, dc]`.
    LstmGradient,
    /// From `[r, z, recurrent n, input n, h]` to `[R, Z, N, h']`.
    Gru,
    /// From `[R, Z, N, recurrent n, h, dh']` to `[dr, dz, d recurrent n, d input n, dh]`.
    GruGradient,
}

impl Body {
    /// How many of its first results are gates, which only a tape wants.
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::LstmGradient | Self::GruGradient => 0,
        }
    }

    /// How many results it has.
    pub fn parts(self) -> usize {
        match self {
            Self::Lstm => 6,
            Self::Gru => 4,
            Self::LstmGradient | Self::GruGradient => 5,
        }
    }
}

/// An `f64` that compares by its bits. It is stored as text, since JSON has no infinity.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Number(u64);

impl Number {
    /// Its value.
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Self(value.to_bits())
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        format!("{number:?}")
    }
}

impl TryFrom<String> for Number {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse::<f64>().map(Self::from)
    }
}

impl fmt::Debug for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
