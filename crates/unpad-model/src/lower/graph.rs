//! A step's nodes and where their results go, in the form that the passes of lowering rewrite.

use super::Stage;
use crate::program::{Block, Description, Node, Nodes, Op, Row, Value};

#[derive(Clone)]
pub(super) struct Graph {
    /// Each after its operands. Some may be dead.
    pub nodes: Vec<Node>,
    pub sinks: Vec<Sink>,
}

/// Values that leave the step.
#[derive(Clone)]
pub(super) struct Sink {
    pub kind: SinkKind,
    /// One, but for `Outer`.
    pub values: Vec<Value>,
}

#[derive(Clone)]
pub(super) enum SinkKind {
    /// This state's next value.
    Update(usize),
    /// This output.
    Output(usize),
    /// The tape, from this column on.
    Keep(usize),
    /// Summed over all tokens into a vector parameter's gradient, from a column on.
    Total { parameter: usize, column: usize },
    /// Summed over each sequence into this given's gradient.
    Subtotal(usize),
    /// The first value's transpose times the second, summed into a block of a parameter's gradient.
    Outer(Block),
}

impl Sink {
    pub fn new(kind: SinkKind, value: Value) -> Self {
        Self { kind, values: vec![value] }
    }
}

/// The operands that the value of `node` is computed from: those of a custom gradient are not.
pub(super) fn sources(node: &Node) -> &[Value] {
    if node.op == Op::Custom { &node.operands[..1] } else { &node.operands }
}

impl Graph {
    pub fn of(description: &Description) -> Self {
        let updates = description.updates.iter().enumerate().map(|(i, &value)| Sink::new(SinkKind::Update(i), value));
        let outputs = description.results.iter().enumerate().map(|(i, &value)| Sink::new(SinkKind::Output(i), value));
        Self { nodes: description.nodes.clone(), sinks: updates.chain(outputs).collect() }
    }

    /// For each value, how often a sink or a live node reads it. A dead one has 0.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        self.sinks.iter().flat_map(|sink| &sink.values).for_each(|&value| uses[value] += 1);
        for (value, node) in self.nodes.iter().enumerate().rev() {
            if uses[value] > 0 {
                node.operands.iter().for_each(|&operand| uses[operand] += 1);
            }
        }
        // A body writes all of its parts, whether or not they are read.
        for (value, node) in self.nodes.iter().enumerate() {
            if matches!(node.op, Op::Part(_)) && uses[node.operands[0]] > 0 {
                uses[value] = uses[value].max(1);
            }
        }
        uses
    }

    /// For each value, the earliest stage at which all that it depends on is known.
    pub fn earliest(&self) -> Vec<Stage> {
        let mut stages: Vec<Stage> = Vec::new();
        for node in &self.nodes {
            let own = match node.op {
                Op::State(_) | Op::Tape(_) | Op::Seed(_) | Op::Forward(_) => Stage::Step,
                Op::Input(_) | Op::Given(_) | Op::Product(_) => Stage::Before,
                _ => Stage::Once,
            };
            stages.push(sources(node).iter().map(|&operand| stages[operand]).fold(own, Stage::max));
        }
        stages
    }

    /// Writes the live nodes into `nodes`, each as `rule` has it, or unchanged where that gives `None`.
    pub fn rewrite<'n>(&self, nodes: &'n Nodes, mut rule: impl FnMut(&Visit<'_, 'n>) -> Option<Row<'n>>) -> Self {
        let mut rows: Vec<Option<Row>> = Vec::new();
        for (value, (node, uses)) in self.nodes.iter().zip(self.uses()).enumerate() {
            let visit = Visit { value, node, rows: &rows };
            let unchanged = || nodes.push(node.op.clone(), &visit.operands(), node.width);
            let row = (uses > 0).then(|| rule(&visit).unwrap_or_else(unchanged));
            rows.push(row);
        }
        let mut sinks = self.sinks.clone();
        for value in sinks.iter_mut().flat_map(|sink| &mut sink.values) {
            *value = rows[*value].expect("a sink's value is live").value;
        }
        Self { nodes: nodes.to_vec(), sinks }
    }
}

/// A node of the old graph, as a rule sees it.
pub(super) struct Visit<'v, 'n> {
    pub value: Value,
    pub node: &'v Node,
    rows: &'v [Option<Row<'n>>],
}

impl<'n> Visit<'_, 'n> {
    /// What an earlier live value has become.
    pub fn row(&self, value: Value) -> Row<'n> {
        self.rows[value].expect("the value is live")
    }

    pub fn operands(&self) -> Vec<Row<'n>> {
        self.node.operands.iter().map(|&operand| self.row(operand)).collect()
    }
}
