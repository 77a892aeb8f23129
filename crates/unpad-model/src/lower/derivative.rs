//! The derivative of a step, as another step.
//!
//! Its states are the gradients of the states. Its inputs are the step's own, then the gradients of the outputs. Its
//! outputs are the gradients of the inputs.

use std::collections::HashMap;
use std::ops::Range;

use super::graph::{Graph, Sink, SinkKind};
use super::rules;
use crate::program::{Description, Node, Nodes, Op, Row, Value};

/// The values of `step` that the result reads are `Op::Forward`.
pub(super) fn differentiate(description: &Description, step: &Graph) -> Graph {
    let nodes = Nodes::default();
    let mut sweep = Reverse { step, nodes: &nodes, pieces: vec![Vec::new(); step.nodes.len()], sinks: Vec::new() };
    for Sink { kind, values } in &step.sinks {
        let incoming = match *kind {
            SinkKind::Update(state) => Op::State(state),
            SinkKind::Output(output) => Op::Input(description.inputs.len() + output),
            _ => unreachable!("a description has only updates and outputs"),
        };
        sweep.pieces[values[0]].push((0, nodes.push(incoming, &[], step.nodes[values[0]].width)));
    }
    (0..step.nodes.len()).rev().for_each(|value| sweep.pass_on(value));

    let leaves: HashMap<&Op, Value> = step.nodes.iter().enumerate().map(|(value, node)| (&node.op, value)).collect();
    let gradient = |leaf: Op, width| leaves.get(&leaf).map_or(nodes.constant(0.0, width), |&leaf| sweep.whole(leaf));
    let states = description.states.iter().enumerate().map(|(i, port)| (SinkKind::Update(i), Op::State(i), port));
    let inputs = description.inputs.iter().enumerate().map(|(i, port)| (SinkKind::Output(i), Op::Input(i), port));
    let ports = states.chain(inputs).filter(|(_, _, port)| port.width > 0);
    let sinks = Vec::from_iter(ports.map(|(kind, leaf, port)| Sink::new(kind, gradient(leaf, port.width).value)));
    Graph { sinks: [sinks, sweep.sinks].concat(), nodes: nodes.to_vec() }
}

/// The walk from a step's last value to its first.
struct Reverse<'n> {
    step: &'n Graph,
    nodes: &'n Nodes,
    /// For each value, the terms of its gradient so far, each with its first column.
    pieces: Vec<Vec<(usize, Row<'n>)>>,
    sinks: Vec<Sink>,
}

impl<'n> Reverse<'n> {
    fn forward(&self, value: Value) -> Row<'n> {
        self.nodes.push(Op::Forward(value), &[], self.step.nodes[value].width)
    }

    /// The gradient of `value`, cut wherever a piece begins or ends: each run's columns, and its sum unless it is zero.
    fn runs(&self, value: Value) -> Vec<(Range<usize>, Option<Row<'n>>)> {
        let pieces = &self.pieces[value];
        let edges = pieces.iter().flat_map(|&(first, piece)| [first, first + piece.width()]);
        let mut edges = Vec::from_iter(edges.chain([0, self.step.nodes[value].width]));
        edges.sort_unstable();
        edges.dedup();
        let run = |start: usize, end: usize| {
            let covering = pieces.iter().filter(|&&(first, piece)| first <= start && end <= first + piece.width());
            let terms = covering.map(|&(first, piece)| piece.slice(start - first..end - first));
            (start..end, terms.reduce(|sum, term| sum + term))
        };
        edges.windows(2).map(|pair| run(pair[0], pair[1])).collect()
    }

    fn whole(&self, value: Value) -> Row<'n> {
        let or_zero = |(columns, sum): (Range<usize>, Option<Row<'n>>)| {
            sum.unwrap_or_else(|| self.nodes.constant(0.0, columns.len()))
        };
        self.nodes.concat(&Vec::from_iter(self.runs(value).into_iter().map(or_zero)))
    }

    /// Hands the gradient of `value`, which is complete, to its operands.
    fn pass_on(&mut self, value: Value) {
        let Node { op, operands, width } = &self.step.nodes[value];
        if (self.pieces[value].is_empty() && !matches!(op, Op::Body(_))) || *width == 0 {
            return;
        }
        let forward = Vec::from_iter(operands.iter().map(|&operand| self.forward(operand)));
        let gradients = match *op {
            Op::Input(_) | Op::State(_) | Op::Constant(_) | Op::Part(_) => return,
            Op::Given(given) => return self.sinks.push(Sink::new(SinkKind::Subtotal(given), self.whole(value).value)),
            Op::Vector(parameter) => {
                for (columns, sum) in self.runs(value) {
                    let total = SinkKind::Total { parameter, column: columns.start };
                    self.sinks.extend(sum.map(|sum| Sink::new(total, sum.value)));
                }
                return;
            }
            Op::Slice(start) => {
                let moved = Vec::from_iter(self.pieces[value].iter().map(|&(first, piece)| (start + first, piece)));
                return self.pieces[operands[0]].extend(moved);
            }
            Op::Custom => return self.follow_formulas(value),
            Op::Body(body) => {
                let own = value + 1..value + 1 + body.parts();
                let parts = Vec::from_iter(own.clone().map(|part| self.forward(part)));
                let incoming = Vec::from_iter(own.map(|part| self.whole(part)));
                rules::of_body(body, &forward, &parts, &incoming).into_iter().map(Some).collect()
            }
            _ => rules::gradients(op, &forward, self.forward(value), self.whole(value)),
        };
        if let Op::Product(block) = op {
            let (left, gradient) = (forward[0].value, self.whole(value).value);
            let values = if block.transposed { vec![gradient, left] } else { vec![left, gradient] };
            self.sinks.extend((block.depth() > 0).then(|| Sink { kind: SinkKind::Outer(block.clone()), values }));
        }
        for (&operand, gradient) in operands.iter().zip(gradients) {
            self.pieces[operand].extend(gradient.map(|gradient| (0, gradient)));
        }
    }

    /// Evaluates the formulas of a `Custom` node, with its gradient for their seed.
    fn follow_formulas(&mut self, custom: Value) {
        let operands = &self.step.nodes[custom].operands;
        let seed = operands[1];
        let mut seeded = HashMap::from([(seed, self.whole(custom))]);
        let row = |seeded: &HashMap<Value, Row<'n>>, value| seeded.get(&value).copied().unwrap_or(self.forward(value));
        for (value, node) in self.step.nodes.iter().enumerate().take(custom).skip(seed) {
            if node.operands.iter().any(|operand| seeded.contains_key(operand)) && node.op != Op::Custom {
                let operands = Vec::from_iter(node.operands.iter().map(|&operand| row(&seeded, operand)));
                seeded.insert(value, self.nodes.push(node.op.clone(), &operands, node.width));
            }
        }
        let pairs = operands[2..].as_chunks::<2>().0.iter().map(|&[input, formula]| (input, row(&seeded, formula)));
        for (input, gradient) in Vec::from_iter(pairs) {
            self.pieces[input].push((0, gradient));
        }
    }
}
