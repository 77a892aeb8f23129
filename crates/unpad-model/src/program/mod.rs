//! A cell as data: what it has, and the operations of one step.

mod builder;
mod cells;
mod check;
mod op;
mod print;
mod row;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::builder::ProgramBuilder;
pub use self::cells::Signature;
pub use self::check::{MAX_NODES, MAX_WIDTH};
pub use self::op::{Block, Body, Function, Node, Number, Op, Value, arity};
pub(crate) use self::row::Nodes;
pub use self::row::{Matrix, Row};
use crate::Result;
use crate::lower::Lowered;

/// What a cell has and what one step of it computes, checked and ready to run.
///
/// It holds no weights, and is cheap to clone. [`ProgramBuilder`] makes one, and `Display` prints it.
#[derive(Clone)]
pub struct Program(Arc<(Description, Lowered)>);

/// A program before it is checked. This is also the form in which it is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    /// The arrays that are the same for every token.
    pub parameters: Vec<Parameter>,
    /// The inputs with a row for each step.
    pub inputs: Vec<Port>,
    /// The inputs with a row for each sequence.
    pub given: Vec<Port>,
    /// What one step leaves for the next.
    pub states: Vec<Port>,
    /// What every step gives.
    pub outputs: Vec<Port>,
    /// Each after its operands.
    pub nodes: Vec<Node>,
    /// `[states]`: the value of each after the step.
    pub updates: Vec<Value>,
    /// `[outputs]`: the value of each.
    pub results: Vec<Value>,
}

/// A vector or a matrix of weights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    /// No other parameter has it.
    pub name: String,
    /// `[width]` or `[rows, columns]`
    pub shape: Vec<usize>,
}

/// An array of rows that goes in or comes out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// What messages call it.
    pub name: String,
    /// The columns of a row.
    pub width: usize,
}

/// Values of a program that a hand-written [`Body`] computes too.
pub(crate) struct FastPath {
    pub body: Body,
    /// All come before the first of the results.
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
}

fn checked(description: Description, fast_path: Option<FastPath>) -> Result<Program> {
    check::check(&description)?;
    let lowered = Lowered::with_fast_path(&description, fast_path);
    Ok(Program(Arc::new((description, lowered))))
}

/// Checks `description`, which may come from anywhere, and lowers it.
pub fn from_description(description: Description) -> Result<Program> {
    checked(description, None)
}

/// What `program` has and computes.
pub fn description(program: &Program) -> &Description {
    &program.0.0
}

/// The passes that run `program`. Those of a standard cell have its hand-written bodies in them, and
/// [`from_description`] gives the same program without.
pub fn lowered(program: &Program) -> &Lowered {
    &program.0.1
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || description(self) == description(other)
    }
}
