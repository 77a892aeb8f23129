//! Recognises a pass whose step is one instruction on a few sums, which a back end can keep in registers.

use super::{Array, Columns, Instruction, Pass, Stage};
use crate::program::{Function, Op};

/// A forward pass with one input and one output, whose step is `op` of the `sums` and then perhaps of the last state.
///
/// The last result is the next value of the first state, and the result before it that of the second.
#[derive(Clone, Debug)]
pub struct Outline {
    /// A `Body` or an `Apply`.
    pub op: Op,
    /// The width of every state, sum and result.
    pub units: usize,
    /// The first operands of `op`.
    pub sums: Vec<Sum>,
    /// All that a step writes to the `Output` or the `Tape`.
    pub stores: Vec<(Term, Columns)>,
}

/// `(bias + input · matrix) + first state · matrix`
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    /// Its first column in `Constants`.
    pub bias: Option<usize>,
    /// The index of a product, and its first column there.
    pub of_input: Option<(usize, usize)>,
    /// The same.
    pub of_state: Option<(usize, usize)>,
}

/// A value of an [`Outline`]'s step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// This state, before the step.
    State(usize),
    /// This of the sums.
    Sum(usize),
    /// The result that has so many after it.
    Result(usize),
}

fn is_copy(instruction: &Instruction) -> bool {
    instruction.op == Op::Apply(Function::Identity)
}

/// `None` unless all of `pass` is such a step.
pub(super) fn of(pass: &Pass) -> Option<Outline> {
    let ([step], [_], [], [_]) = (&pass.step[..], &pass.inputs[..], &pass.given[..], &pass.outputs[..]) else {
        return None;
    };
    let (copies, others): (Vec<_>, Vec<_>) = step.map.instructions.iter().partition(|each| is_copy(each));
    let [main @ Instruction { op: Op::Body(_) | Op::Apply(_), .. }] = others[..] else { return None };
    let only_multiplies = pass.before.iter().all(|phase| phase.map.instructions.is_empty());
    let units = main.writes[0].width;
    if !only_multiplies || !pass.after.is_empty() || pass.states.iter().any(|state| state.len() != units) {
        return None;
    }

    let state = |array, index: usize| Columns { array, start: pass.states[index].start, width: units };
    let last_state = state(Array::State, pass.states.len().checked_sub(1)?);
    let operands = main.reads.strip_suffix(&[last_state]).unwrap_or(&main.reads);
    let sums = operands.iter().map(|&operand| sum(pass, operand)).collect::<Option<_>>()?;

    let states = (0..pass.states.len()).map(|index| (Term::State(index), state(Array::State, index)));
    let operands = operands.iter().enumerate().map(|(index, &columns)| (Term::Sum(index), columns));
    let results = main.writes.iter().rev().enumerate().map(|(after, &columns)| (Term::Result(after), columns));
    let homes = Vec::from_iter(states.chain(operands).chain(results.clone()));
    let copied = copies
        .iter()
        .map(|copy| homes.iter().find(|(_, home)| *home == copy.reads[0]).map(|&(term, _)| (term, copy.writes[0])));
    let mut stores = copied.chain(results.map(Some)).collect::<Option<Vec<_>>>()?;
    let is_updated = |index| stores.contains(&(Term::Result(index), state(Array::Next, index)));
    (0..pass.states.len()).all(is_updated).then_some(())?;
    stores.retain(|(_, to)| matches!(to.array, Array::Output(_) | Array::Tape));
    Some(Outline { op: main.op.clone(), units, sums, stores })
}

/// Follows the products that leave their result in `columns` back to where they start.
fn sum(pass: &Pass, columns: Columns) -> Option<Sum> {
    let first_state = Columns { array: Array::State, start: 0, width: columns.width };
    let input = Columns { array: Array::Input(0), start: 0, width: pass.inputs[0] };
    let mut sum = Sum::default();
    let mut rest = Some(columns);
    for (stage, product) in Vec::from_iter(pass.products()).into_iter().rev() {
        let out = product.out;
        let Some(own) = rest.filter(|own| own.array == out.array && out.range().contains(&own.start)) else { continue };
        let factor = match stage {
            Stage::Step if product.left == first_state => &mut sum.of_state,
            Stage::Before if product.left == input => &mut sum.of_input,
            _ => return None,
        };
        let column = own.start - out.start;
        if factor.replace((product.index, column)).is_some() || own.range().end > out.range().end {
            return None;
        }
        rest = product.start.map(|start| Columns { start: start.start + column, width: own.width, ..start });
    }
    sum.bias = rest.map(|bias| bias.start);
    rest.is_none_or(|bias| bias.array == Array::Constants).then_some(sum)
}
