//! Writes a program as ordinary expressions.

use std::cell::RefCell;
use std::fmt;

use super::{Block, Description, Function, Matrix, Nodes, Op, Parameter, Port, Program, Row, Value};
use crate::{Result, refuse};

/// Makes a [`Program`]: declare what the cell has, write one step with [`Row`]s, then [`finish`](Self::finish).
///
/// A call takes its arrays in the order in which they are declared here, each kind counted on its own.
#[derive(Default)]
pub struct ProgramBuilder {
    nodes: Nodes,
    /// All but the nodes and the updates.
    declared: RefCell<Description>,
    /// Pairs of a state and its next value.
    updates: RefCell<Vec<[Value; 2]>>,
}

/// Appends a port, and gives its index.
fn declare(ports: &mut Vec<Port>, name: &str, width: usize) -> usize {
    ports.push(Port { name: name.to_owned(), width });
    ports.len() - 1
}

impl ProgramBuilder {
    /// A cell that has nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// An input with a row of `width` for each step.
    pub fn input(&self, name: &str, width: usize) -> Row<'_> {
        let index = declare(&mut self.declared.borrow_mut().inputs, name, width);
        self.nodes.push(Op::Input(index), &[], width)
    }

    /// An input with one row of `width` for each sequence, the same at all of its steps.
    pub fn given(&self, name: &str, width: usize) -> Row<'_> {
        let index = declare(&mut self.declared.borrow_mut().given, name, width);
        self.nodes.push(Op::Given(index), &[], width)
    }

    /// A state of `width`, as it is before the step. It needs one [`update`](Self::update).
    pub fn state(&self, name: &str, width: usize) -> Row<'_> {
        let index = declare(&mut self.declared.borrow_mut().states, name, width);
        self.nodes.push(Op::State(index), &[], width)
    }

    /// A parameter of shape `[width]`.
    pub fn vector(&self, name: &str, width: usize) -> Row<'_> {
        self.nodes.push(Op::Vector(self.parameter(name, vec![width])), &[], width)
    }

    /// A parameter of shape `[rows, columns]`, for [`Row::linear`].
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Matrix {
        let parameter = self.parameter(name, vec![rows, columns]);
        self.nodes.matrix(Block { parameter, rows: 0..rows, columns: 0..columns, transposed: true })
    }

    fn parameter(&self, name: &str, shape: Vec<usize>) -> usize {
        let parameters = &mut self.declared.borrow_mut().parameters;
        parameters.push(Parameter { name: name.to_owned(), shape });
        parameters.len() - 1
    }

    /// A row of width 1 that is always `value`.
    pub fn constant(&self, value: f64) -> Row<'_> {
        self.nodes.constant(value, 1)
    }

    /// `function` of the same column of each operand. An operand of width 1 stands for every column.
    pub fn apply<'b>(&'b self, function: Function, operands: &[Row<'b>]) -> Row<'b> {
        self.nodes.apply(function, operands)
    }

    /// The `parts` side by side.
    pub fn concat<'b>(&'b self, parts: &[Row<'b>]) -> Row<'b> {
        self.nodes.concat(parts)
    }

    /// Says that `state` is `next` after the step.
    pub fn update(&self, state: Row, next: Row) {
        self.updates.borrow_mut().push([state, next].map(|row| self.nodes.value_of(row)));
    }

    /// An output, with `row` for each step.
    pub fn output(&self, name: &str, row: Row) {
        let mut declared = self.declared.borrow_mut();
        declare(&mut declared.outputs, name, row.width());
        declared.results.push(self.nodes.value_of(row));
    }

    /// Checks the program, and prepares it to run. An error names the first operation that makes no sense.
    pub fn finish(&self) -> Result<Program> {
        super::checked(self.description()?, None)
    }

    pub(super) fn description(&self) -> Result<Description> {
        let mut description = Description { nodes: self.nodes.to_vec(), ..self.declared.borrow().clone() };
        let updates = self.updates.borrow();
        for (index, Port { name, .. }) in description.states.iter().enumerate() {
            let is_own = |state: Value| description.nodes.get(state).is_some_and(|node| node.op == Op::State(index));
            let own = Vec::from_iter(updates.iter().filter(|[state, _]| is_own(*state)));
            let [[_, next]] = own[..] else {
                refuse!(Argument, "the state {name} is updated {} times, but must be updated once.", own.len());
            };
            description.updates.push(*next);
        }
        if updates.len() > description.states.len() {
            refuse!(Argument, "a row that is not one of this program's states is updated.");
        }
        Ok(description)
    }
}

impl fmt::Debug for ProgramBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgramBuilder").finish_non_exhaustive()
    }
}
