//! What a back end runs: products and maps on named arrays, in order.

use std::ops::Range;

use super::Outline;
use crate::program::{Block, Op};

/// The part of a call in which something is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// From the parameters alone, before any token.
    Once,
    /// For many tokens together, before their steps: it needs no state.
    Before,
    /// For one step's tokens, in order of time.
    Step,
    /// For many tokens together, after their steps: no state needs it.
    After,
}

/// Rows that operations read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    /// A vector parameter. Only the stage `Once` reads it.
    Parameter(usize),
    /// One row that the stage `Once` fills, and that every token reads.
    Constants,
    /// The caller's: a row for each token.
    Input(usize),
    /// The caller's: a row for each sequence.
    Given(usize),
    /// The caller's: a row for each token.
    Output(usize),
    /// The caller's: a row for each token.
    Tape,
    /// All states side by side, before the step. Only the stage `Step` reads it.
    State,
    /// The same after the step, in other memory.
    Next,
    /// A row for each token, for values that outlive their map.
    Slots,
    /// A row for each token, for values that do not.
    Temporaries,
}

/// Some columns of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    /// Whose they are.
    pub array: Array,
    /// The first of them.
    pub start: usize,
    /// How many.
    pub width: usize,
}

impl Columns {
    /// Their indices in the array's rows.
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.width
    }
}

/// What is lost if an operation is left out. A derivative skips those that serve what nobody wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serves {
    /// The next states and nothing else.
    States,
    /// This output and nothing else.
    Output(usize),
    /// This parameter's gradient and nothing else.
    Parameter(usize),
    /// This given's gradient and nothing else.
    Given(usize),
    /// More than one of those.
    Several,
}

/// `out = start + left · block`
#[derive(Clone, Debug)]
pub struct Product {
    /// Its place among all of the pass's products, in their order.
    pub index: usize,
    /// The right side.
    pub block: Block,
    /// The left side.
    pub left: Columns,
    /// `None` is zero. It may be `out`, and can be read up to a whole line.
    pub start: Option<Columns>,
    /// It can be written up to a whole line, unless it is an `Output`, which only a derivative's products write.
    pub out: Columns,
    /// Threads that share it by columns each take the same part of every run of so many: its width, or whole lines.
    pub units: usize,
    /// What it is for.
    pub serves: Serves,
}

/// One operation of a map. What it writes overlaps nothing that it reads.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// `Constant`, `Apply`, `Sum`, `Largest`, `Spread`, `Cumsum`, `Gather`, `Scatter` or `Body`.
    pub op: Op,
    /// Its operands.
    pub reads: Vec<Columns>,
    /// Its one result, or a body's several: all of its parts, or only its next states if nothing reads its gates.
    pub writes: Vec<Columns>,
    /// What it is for.
    pub serves: Serves,
}

/// Instructions that work within each row, in order.
#[derive(Clone, Debug, Default)]
pub struct Map {
    /// There may be none.
    pub instructions: Vec<Instruction>,
    /// The width of all instructions, if no column of them depends on another. Threads can then share it by columns.
    pub units: Option<usize>,
    /// The columns of `Temporaries` that it uses.
    pub temporaries: usize,
}

/// Products that need nothing of each other but a start, and then a map.
#[derive(Clone, Debug, Default)]
pub struct Phase {
    /// A product's start comes before it.
    pub products: Vec<Product>,
    /// It may read the products' results.
    pub map: Map,
    /// A thread's columns of the map only read its own columns of the products, so threads need not meet between.
    pub is_joined: bool,
    /// One of the products starts from another.
    pub is_chained: bool,
}

impl Phase {
    /// Whether threads that share it need not meet within it.
    #[inline]
    pub fn is_one_piece(&self) -> bool {
        self.is_joined || self.products.is_empty() || self.map.instructions.is_empty()
    }
}

/// A sum over tokens, which adds to a gradient.
#[derive(Clone, Debug)]
pub enum Reduction {
    /// The sum of all rows is added to a vector parameter's gradient.
    Total {
        /// The rows.
        of: Columns,
        /// Its index.
        parameter: usize,
        /// The gradient's first column that gets it.
        column: usize,
    },
    /// Each row is added to its sequence's row of a given's gradient.
    Subtotal {
        /// The rows.
        of: Columns,
        /// Its index.
        given: usize,
    },
    /// `leftᵀ · right` is added to a block of a parameter's gradient.
    Outer {
        /// In `Slots`, and as wide as the block has rows.
        left: Columns,
        /// As wide as the block has columns.
        right: Columns,
        /// Its `transposed` does not matter here.
        block: Block,
    },
}

/// One walk over a batch's steps: forward in time for a program, and back for its derivative.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    /// The stage `Once`, on one row.
    pub once: Map,
    /// The stage `Before`. It only writes `Temporaries` and the `hoisted` columns of `Slots`.
    pub before: Vec<Phase>,
    /// The stage `Step`. It writes all of `Next`.
    pub step: Vec<Phase>,
    /// The stage `After`.
    pub after: Vec<Phase>,
    /// They come after `after`, on the same tokens.
    pub reductions: Vec<Reduction>,
    /// The width of each `Input`.
    pub inputs: Vec<usize>,
    /// The width of each `Given`.
    pub given: Vec<usize>,
    /// The width of each `Output`.
    pub outputs: Vec<usize>,
    /// Where each state is in `State` and `Next`. Each begins a line.
    pub states: Vec<Range<usize>>,
    /// The rows and columns of each parameter. A vector is one row.
    pub parameters: Vec<[usize; 2]>,
    /// For each parameter, whether its `Outer` reductions cover every element of it exactly once.
    pub is_tiled: Vec<bool>,
    /// The numbers from one token's row of the `Tape` to the next, or 0 if the pass does not touch it.
    pub tape: usize,
    /// The width of `Constants`.
    pub constants: usize,
    /// The width of `Slots`.
    pub slots: usize,
    /// The first columns of `Slots`, which the stage `Before` fills.
    pub hoisted: usize,
    /// The same pass in short, if it has that form.
    pub outline: Option<Outline>,
}

impl Pass {
    /// Its phases in order, each with its stage.
    pub fn phases(&self) -> impl Iterator<Item = (Stage, &Phase)> {
        let stages = [(Stage::Before, &self.before), (Stage::Step, &self.step), (Stage::After, &self.after)];
        stages.into_iter().flat_map(|(stage, phases)| phases.iter().map(move |phase| (stage, phase)))
    }

    /// Its products in order, each with its stage.
    pub fn products(&self) -> impl Iterator<Item = (Stage, &Product)> {
        self.phases().flat_map(|(stage, phase)| phase.products.iter().map(move |product| (stage, product)))
    }

    /// All that is read from the stage `Before` on, with the stage that reads it and what for.
    pub fn reads(&self) -> impl Iterator<Item = (Stage, Columns, Serves)> {
        let of_products = self.products().flat_map(|(stage, product)| {
            [Some(product.left), product.start].into_iter().flatten().map(move |read| (stage, read, product.serves))
        });
        let of_maps = self.phases().flat_map(|(stage, phase)| {
            let instructions = phase.map.instructions.iter();
            instructions.flat_map(move |each| each.reads.iter().map(move |&read| (stage, read, each.serves)))
        });
        let of_reductions = self.reductions.iter().flat_map(|reduction| {
            let reads = match *reduction {
                Reduction::Total { of, .. } | Reduction::Subtotal { of, .. } => [Some(of), None],
                Reduction::Outer { left, right, .. } => [Some(left), Some(right)],
            };
            reads.into_iter().flatten().map(|read| (Stage::After, read, reduction.serves()))
        });
        of_products.chain(of_maps).chain(of_reductions)
    }
}

impl Reduction {
    /// The gradient that it adds to.
    pub fn serves(&self) -> Serves {
        match *self {
            Self::Subtotal { given, .. } => Serves::Given(given),
            Self::Total { parameter, .. } | Self::Outer { block: Block { parameter, .. }, .. } => {
                Serves::Parameter(parameter)
            }
        }
    }
}
