//! Decides which of a step's values the tape keeps, and which the derivative computes again.
//!
//! Memory traffic is dearer than a map. So a value is only kept if it cannot be had, without a product, from the
//! inputs, the parameters and what is kept already.

use super::LINE;
use super::graph::{Graph, Sink, SinkKind, sources};
use crate::program::{Nodes, Op, Row, Value};

/// A step and its derivative, joined by a tape.
pub(super) struct Taped {
    /// The step, with a sink for each value that is kept.
    pub step: Graph,
    /// The derivative, without any `Op::Forward`.
    pub derivative: Graph,
    /// The numbers from one token's row of the tape to the next.
    pub stride: usize,
}

pub(super) fn join(step: &Graph, derivative: &Graph) -> Taped {
    let mut is_read = vec![false; step.nodes.len()];
    for (node, uses) in derivative.nodes.iter().zip(derivative.uses()) {
        if let Op::Forward(value) = node.op {
            is_read[value] = uses > 0;
        }
    }
    let mut kept = choose(step, &is_read);
    // Whole lines first, which keeps them aligned.
    kept.sort_by_key(|&value| !step.nodes[value].width.is_multiple_of(LINE));
    let (mut columns, mut width) = (vec![None; step.nodes.len()], 0);
    let mut recording = step.clone();
    for value in kept {
        columns[value] = Some(width);
        recording.sinks.push(Sink::new(SinkKind::Keep(width), value));
        width += step.nodes[value].width;
    }

    let nodes = Nodes::default();
    let rows = restore(step, is_read, &columns, &nodes);
    let derivative = derivative.rewrite(&nodes, |visit| match visit.node.op {
        Op::Forward(value) => rows[value],
        _ => None,
    });
    // An odd number of lines spreads rows over all cache sets. Short rows would only grow by it.
    let stride = if width < 8 * LINE { width } else { (width.div_ceil(LINE) | 1) * LINE };
    Taped { step: recording, derivative, stride }
}

/// The values to keep, so that all that `is_read` marks can be had.
fn choose(step: &Graph, is_read: &[bool]) -> Vec<Value> {
    let mut is_needed = is_read.to_vec();
    for (value, node) in step.nodes.iter().enumerate().rev() {
        // These hold nothing that their operands do not.
        if is_needed[value] && matches!(node.op, Op::Spread | Op::Concat | Op::Detach | Op::Custom) {
            sources(node).iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    let (mut is_at_hand, mut kept): (Vec<bool>, _) = (Vec::new(), Vec::new());
    for (value, node) in step.nodes.iter().enumerate() {
        let is_map = !matches!(node.op, Op::State(_) | Op::Seed(_) | Op::Product(_) | Op::Body(_));
        let follows = is_map && sources(node).iter().all(|&operand| is_at_hand[operand]);
        if is_needed[value] && !follows {
            kept.push(value);
        }
        is_at_hand.push(follows || is_needed[value]);
    }
    kept
}

/// Writes the values that `is_read` marks into `nodes`, from the tape's `columns` where they have one.
fn restore<'n>(
    step: &Graph,
    mut is_read: Vec<bool>,
    columns: &[Option<usize>],
    nodes: &'n Nodes,
) -> Vec<Option<Row<'n>>> {
    for (value, node) in step.nodes.iter().enumerate().rev() {
        if is_read[value] && columns[value].is_none() {
            sources(node).iter().for_each(|&operand| is_read[operand] = true);
        }
    }
    let mut rows: Vec<Option<Row>> = Vec::new();
    for (value, node) in step.nodes.iter().enumerate() {
        let operands = Vec::from_iter(sources(node).iter().filter_map(|&operand| rows[operand]));
        rows.push(is_read[value].then(|| match (columns[value], &node.op) {
            (Some(column), _) => nodes.push(Op::Tape(column), &[], node.width),
            (None, Op::Detach | Op::Custom) => operands[0],
            (None, op) => nodes.push(op.clone(), &operands, node.width),
        }));
    }
    rows
}
