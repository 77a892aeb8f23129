//! Recognises the nodes that an exporter made from one stacked module.

use std::borrow::Cow;

use super::fold::Folder;
use super::graph::Node;
use super::layer::{Layer, is_recurrent};
use super::ops::{position, positions};
use super::proto::{Dimension, lookup};

/// The most nodes that may lie between two layers, or between `sequence_lens` and its source.
const MAX_GLUE: usize = 24;

/// What an axis of a node's output counts.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The first and second axis of the node's input: time and batch, in the order of its layout.
    First,
    Second,
    Direction,
    /// The units, or with [`Role::Direction`] merged in, the features of the next layer.
    Unit,
}

/// The recurrent node whose output `Y` reaches `node` through a single line of nodes, and those nodes
/// in their order. Nothing else may read what lies between, since a stack does not return it.
pub(super) fn feeder<'g>(node: &Node<'g>, folder: &Folder<'g>) -> Option<(usize, Vec<&'g Node<'g>>)> {
    let (graph, mut value, mut glue) = (folder.graph, node.input(0)?, Vec::new());
    while glue.len() <= MAX_GLUE && graph.values[value].readers == 1 {
        let (index, maker) = graph.maker(value)?;
        if is_recurrent(maker) {
            glue.reverse();
            return Some((index, glue));
        }
        glue.push(maker);
        value = maker.input(0)?;
    }
    None
}

/// Whether `upper`, fed by `lower` through `glue`, is the next layer of the same stack.
pub(super) fn stacks_on<'g>(
    (upper_node, upper): (&Node<'g>, &Layer),
    (lower_node, lower): (&Node<'g>, &Layer),
    glue: &[&Node<'g>],
    folder: &mut Folder<'g>,
) -> bool {
    let form = |layer: &Layer| {
        let directions = layer.operator.directions.iter().map(|(cell, reverse)| (cell.gates(), *reverse));
        (Vec::from_iter(directions), layer.hidden, layer.operator.batch_first)
    };
    form(upper) == form(lower)
        && upper.inputs == lower.operator.directions.len() * lower.hidden
        && module(upper_node) == module(lower_node)
        && lengths(upper_node, folder) == lengths(lower_node, folder)
        && undoes_quantisation(glue, folder).is_some()
        && joins_directions(glue, (lower_node, lower), folder).is_some()
}

/// Where in the source model a node came from, as far as the exporter says.
fn module<'g>(node: &Node<'g>) -> (&'g str, Cow<'g, str>) {
    let scope = || node.proto.name.rsplit_once('/').map_or("", |(scope, _)| scope).into();
    (node.caller, lookup(&node.proto.metadata, "namespace").unwrap_or_else(scope))
}

/// The value that `sequence_lens` is, or is a cast of.
fn lengths(node: &Node, folder: &Folder) -> Option<usize> {
    let source = |&value: &usize| {
        let (_, maker) = folder.graph.maker(value)?;
        maker.input(0).filter(|_| matches!(maker.op(), "Cast" | "Identity"))
    };
    std::iter::successors(node.input(4), source).take(MAX_GLUE).last()
}

/// `Some` if `glue` dequantises whatever it quantises, on the same grid. That only rounds, which a stack leaves out.
fn undoes_quantisation<'g>(glue: &[&Node<'g>], folder: &mut Folder<'g>) -> Option<()> {
    let mut grid = |node: &Node, op: &str| {
        let mut scalar = |input| folder.value(input).ok().filter(|tensor| tensor.values.len() == 1);
        let scale = scalar(node.input(1).filter(|_| node.op() == op)?)?.values.sum();
        Some((scale, node.input(2).map_or(Some(0.0), |input| Some(scalar(input)?.values.sum()))?))
    };
    let steps = Vec::from_iter(glue.iter().filter(|node| matches!(node.op(), "QuantizeLinear" | "DequantizeLinear")));
    let (pairs, []) = steps.as_chunks() else { return None };
    for [quantise, dequantise] in pairs {
        (grid(quantise, "QuantizeLinear")? == grid(dequantise, "DequantizeLinear")?).then_some(())?;
    }
    Some(())
}

/// `Some` if `glue` turns the output of `lower` into the shape of its input, with the directions side by side.
fn joins_directions<'g>(glue: &[&Node<'g>], (node, lower): (&Node<'g>, &Layer), folder: &mut Folder<'g>) -> Option<()> {
    use Role::{Direction, First, Second, Unit};
    let directions = lower.operator.directions.len();
    let mut axes = if lower.operator.batch_first {
        vec![First, Second, Direction, Unit]
    } else {
        vec![First, Direction, Second, Unit]
    };
    let input_shape = node.input(0).and_then(|x| folder.graph.values[x].declared).unwrap_or_default();
    for step in glue {
        match step.op() {
            "Identity" | "QuantizeLinear" | "DequantizeLinear" => {}
            "Dropout" => {
                let training = step.input(2);
                training
                    .is_none_or(|flag| folder.value(flag).is_ok_and(|flag| flag.values.sum() == 0.0))
                    .then_some(())?
            }
            "Transpose" => {
                let order = positions(&step.attribute("perm")?.ints, axes.len()).ok()?;
                axes = (order.len() == axes.len()).then(|| order.iter().map(|&axis| axes[axis]).collect())?;
            }
            "Squeeze" => {
                let axis = match (step.input(1), step.attribute("axes")) {
                    (Some(input), _) => {
                        folder.value(input).ok().filter(|axes| axes.values.len() == 1)?.values.sum() as i64
                    }
                    (None, Some(axes)) if axes.ints.len() == 1 => axes.ints[0],
                    _ => return None,
                };
                (directions == 1 && axes.remove(position(axis, axes.len()).ok()?) == Direction).then_some(())?;
            }
            "Reshape" => {
                let before = axes.clone();
                // A single direction can go from anywhere. Two must lie just before the units.
                (directions == 1 || !axes.contains(&Direction) || axes.ends_with(&[Direction, Unit])).then_some(())?;
                axes.retain(|&axis| axis != Direction);
                (axes.last() == Some(&Unit)).then_some(())?;
                // A target that the graph computes comes from the shape of the output itself.
                let Ok(target) = folder.value(step.input(1)?) else { continue };
                (target.values.len() == 3).then_some(())?;
                for (at, (&size, &axis)) in target.values.iter().zip(&axes).enumerate() {
                    let expected = match axis {
                        First => input_shape.first().and_then(Dimension::size),
                        Second => input_shape.get(1).and_then(Dimension::size),
                        _ => Some((directions * lower.hidden) as i64),
                    };
                    let fits = match expected {
                        _ if size == 0.0 => before[at] == axis,
                        Some(expected) if size > 0.0 => size == expected as f64,
                        _ => true,
                    };
                    fits.then_some(())?;
                }
            }
            _ => return None,
        }
    }
    (axes == [First, Second, Unit]).then_some(())
}
