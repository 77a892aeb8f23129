//! Decides whether a description is a program. All that comes after relies on it.

use std::collections::HashSet;

use super::{Description, Node, Op, Parameter, Port, Value, arity};
use crate::{Result, refuse};

/// The most operations in a program, and the most operands of one.
pub const MAX_NODES: usize = 1 << 14;
/// The most columns in a value, and the most rows or columns in a parameter.
pub const MAX_WIDTH: usize = (u32::MAX >> 1) as usize;

pub(super) fn check(program: &Description) -> Result<()> {
    check_declarations(program)?;
    // For each value, the seed that it is a formula of.
    let mut seeds: Vec<Option<Value>> = Vec::new();
    for (value, node) in program.nodes.iter().enumerate() {
        if node.operands.len() > MAX_NODES || node.operands.iter().any(|&operand| operand >= value) {
            refuse!(Argument, "v{value} has an operand that is not an earlier value of the same program.");
        }
        let widths = Vec::from_iter(node.operands.iter().map(|&operand| program.nodes[operand].width));
        if let Err(need) = fits(program, node, &widths) {
            let operation = super::print::operation(program, node);
            let width = node.width;
            refuse!(Shape, "v{value} = {operation} has width {width} and operands of widths {widths:?}, but {need}.");
        }
        seeds.push(seed_of(program, value, &seeds)?);
    }
    for (kind, ports, values) in
        [("state", &program.states, &program.updates), ("output", &program.outputs, &program.results)]
    {
        if ports.len() != values.len() {
            refuse!(Argument, "the program has {} of kind {kind}, but {} values for them.", ports.len(), values.len());
        }
        for (Port { name, width }, &value) in ports.iter().zip(values) {
            let Some(node) = program.nodes.get(value).filter(|_| seeds[value].is_none()) else {
                refuse!(Argument, "the {kind} {name} is set to a row that is not a value of the same step.");
            };
            if node.width != *width {
                refuse!(Shape, "the {kind} {name} has width {width}, but is set to a row of {}.", node.width);
            }
        }
    }
    Ok(())
}

fn check_declarations(program: &Description) -> Result<()> {
    let Description { parameters, inputs, given, states, outputs, nodes, .. } = program;
    let most = [parameters.len(), inputs.len(), given.len(), states.len(), outputs.len(), nodes.len()];
    if let Some(count) = most.into_iter().find(|&count| count > MAX_NODES) {
        refuse!(Unsupported, "the program has {count} operations or arrays, but may have at most {MAX_NODES}.");
    }
    if states.is_empty() && outputs.is_empty() {
        refuse!(Argument, "the program has neither a state nor an output.");
    }
    let mut names = HashSet::new();
    for Parameter { name, shape } in parameters {
        if !names.insert(name) {
            refuse!(Argument, "two parameters are named {name:?}.");
        }
        if !matches!(shape.len(), 1 | 2) || shape.iter().any(|&size| size > MAX_WIDTH) {
            refuse!(Shape, "{name} has shape {shape:?}, but must have one or two axes of at most {MAX_WIDTH}.");
        }
    }
    // Only an input may be empty, as that of a layer which reads nothing is.
    let ports = inputs
        .iter()
        .map(|port| (port, 0))
        .chain([given, states, outputs].into_iter().flatten().zip(std::iter::repeat(1)));
    for (Port { name, width }, least) in ports {
        if !(least..=MAX_WIDTH).contains(width) {
            refuse!(Shape, "{name} has width {width}, but must have from {least} to {MAX_WIDTH} columns.");
        }
    }
    Ok(())
}

/// Whether `node` can be computed from operands of these `widths`. The error says what it needs.
fn fits(program: &Description, node: &Node, widths: &[usize]) -> Result<(), &'static str> {
    let need = |is_met: bool, need: &'static str| if is_met { Ok(()) } else { Err(need) };
    let width = node.width;
    let port = |ports: &[Port], index: usize| {
        need(widths.is_empty() && ports.get(index).is_some_and(|port| port.width == width), "must be as declared")
    };
    let shape = |index: usize| program.parameters.get(index).map_or(&[][..], |parameter| &parameter.shape);
    let is_grouped = |whole: usize, groups: usize| whole > 0 && groups > 0 && whole.is_multiple_of(groups);

    need(width <= MAX_WIDTH, "is too wide")?;
    need(width > 0 || matches!(node.op, Op::Input(_)), "must have a column")?;
    match (&node.op, widths) {
        (Op::Input(index), _) => port(&program.inputs, *index),
        (Op::Given(index), _) => port(&program.given, *index),
        (Op::State(index), _) => port(&program.states, *index),
        (Op::Vector(index), []) => need(shape(*index) == [width], "must be as declared"),
        (Op::Constant(_) | Op::Seed(_), []) => Ok(()),
        (Op::Product(block), [left]) => {
            let &[rows, columns] = shape(block.parameter) else {
                return Err("needs a parameter of rank 2, of the same program");
            };
            let is_within = |range: &std::ops::Range<usize>, size| range.start <= range.end && range.end <= size;
            need(is_within(&block.rows, rows) && is_within(&block.columns, columns), "lies outside its matrix")?;
            need(block.depth() == *left && block.width() == width, "must fit the shape of its matrix")
        }
        (Op::Apply(function), _) if widths.len() == arity(*function) => {
            need(widths.iter().all(|&operand| operand == width), "they must all be equal")
        }
        (Op::Slice(start), [whole]) => need(start.saturating_add(width) <= *whole, "must lie within its operand"),
        (Op::Concat, [_, ..]) => {
            let total: u64 = widths.iter().map(|&part| part as u64).sum();
            need(total == width as u64 && !widths.contains(&0), "must be as wide as its parts, of which none is empty")
        }
        (Op::Sum | Op::Largest, [whole]) => need(is_grouped(*whole, width), "the groups must be equal"),
        (Op::Spread, [groups]) => need(is_grouped(width, *groups), "the groups must be equal"),
        (Op::Cumsum { groups, .. }, [whole]) => {
            need(*whole == width && is_grouped(width, *groups), "the groups must be equal")
        }
        (Op::Gather(columns), [whole]) => {
            need(columns.len() == width && columns.iter().all(|column| column < whole), "needs a column for each own")
        }
        (Op::Detach, [operand]) => need(*operand == width, "they must be equal"),
        (Op::Custom, [value, _, ..]) => {
            let (pairs, odd) = widths.as_chunks::<2>();
            let are_pairs = odd.is_empty() && pairs.iter().all(|[first, second]| first == second);
            need(*value == width && are_pairs, "each gradient must be as wide as its value")
        }
        _ => Err("does not take that many operands"),
    }
}

/// The seed that `value` is a formula of, given those of the values before it.
fn seed_of(program: &Description, value: Value, seeds: &[Option<Value>]) -> Result<Option<Value>> {
    let Node { op, operands, .. } = &program.nodes[value];
    match op {
        Op::Seed(_) => Ok(Some(value)),
        Op::Custom => {
            let seed = operands[1];
            let is_formula = |gradient: Value| seeds[gradient].is_none_or(|own| own == seed);
            let pairs = operands.as_chunks::<2>().0;
            let are_apart = pairs.iter().all(|&[forward, gradient]| seeds[forward].is_none() && is_formula(gradient));
            if !matches!(program.nodes[seed].op, Op::Seed(_)) || !are_apart {
                refuse!(Argument, "v{value} needs a seed, which only its gradients may depend on.");
            }
            Ok(None)
        }
        _ => {
            let mut used = operands.iter().filter_map(|&operand| seeds[operand]);
            let first = used.next();
            if used.any(|other| Some(other) != first) {
                refuse!(Argument, "v{value} depends on two seeds.");
            }
            Ok(first)
        }
    }
}
