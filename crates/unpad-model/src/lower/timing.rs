//! Decides when each value is computed, and notes who reads it.

use super::graph::{Graph, SinkKind};
use super::{Serves, Stage};
use crate::program::{Op, Value};

/// A stage, and a phase within it.
pub(super) type When = (Stage, usize);

/// The first moment at which the states, the tape and the outputs can be touched.
pub(super) const FIRST_OF_STEP: When = (Stage::Step, 0);

/// For each value of a graph.
pub(super) struct Timing {
    /// As early as can be, except for a product that no state needs, which waits for the stage `After`.
    pub when: Vec<When>,
    /// `None` if it is dead.
    pub serves: Vec<Option<Serves>>,
    /// The value that it is a slice of, or itself.
    pub root: Vec<Value>,
    /// It or a slice of it is read by anything but an instruction of its own map.
    pub outlives_map: Vec<bool>,
    /// The last value that is computed from it or from a slice of it.
    pub last_reader: Vec<Value>,
}

impl SinkKind {
    pub fn serves(&self) -> Serves {
        match *self {
            Self::Update(_) => Serves::States,
            Self::Output(output) => Serves::Output(output),
            Self::Keep(_) => Serves::Several,
            Self::Total { parameter, .. } => Serves::Parameter(parameter),
            Self::Outer(ref block) => Serves::Parameter(block.parameter),
            Self::Subtotal(given) => Serves::Given(given),
        }
    }
}

fn also_serve(serves: &mut Option<Serves>, other: Serves) {
    *serves = Some(if serves.is_none_or(|own| own == other) { other } else { Serves::Several });
}

impl Timing {
    pub fn of(graph: &Graph) -> Self {
        let count = graph.nodes.len();
        let (mut serves, mut feeds_state) = (vec![None; count], vec![false; count]);
        for sink in &graph.sinks {
            for &value in &sink.values {
                also_serve(&mut serves[value], sink.kind.serves());
                feeds_state[value] |= matches!(sink.kind, SinkKind::Update(_));
            }
        }
        for (value, node) in graph.nodes.iter().enumerate().rev() {
            let Some(own) = serves[value] else { continue };
            for &operand in &node.operands {
                also_serve(&mut serves[operand], own);
                feeds_state[operand] |= feeds_state[value];
            }
        }

        let mut timing = Self {
            when: Vec::new(),
            serves,
            root: Vec::new(),
            outlives_map: vec![false; count],
            last_reader: vec![0; count],
        };
        for (value, node) in graph.nodes.iter().enumerate() {
            timing.root.push(if matches!(node.op, Op::Slice(_)) { timing.root[node.operands[0]] } else { value });
            let when = timing.earliest(graph, value);
            let waits = matches!(node.op, Op::Product(_)) && when.0 == Stage::Step && !feeds_state[value];
            timing.when.push(if waits { (Stage::After, 0) } else { when });
            if timing.serves[value].is_some() {
                let in_map = Some(timing.when[value]).filter(|_| !matches!(node.op, Op::Product(_)));
                node.operands.iter().for_each(|&operand| timing.note_reader(operand, value, in_map));
            }
        }
        for sink in &graph.sinks {
            let is_copy = matches!(sink.kind, SinkKind::Update(_) | SinkKind::Output(_) | SinkKind::Keep(_));
            for &value in &sink.values {
                timing.note_reader(value, Value::MAX, is_copy.then(|| timing.when[value].max(FIRST_OF_STEP)));
            }
        }
        timing
    }

    fn earliest(&self, graph: &Graph, value: Value) -> When {
        let node = &graph.nodes[value];
        match node.op {
            Op::State(_) | Op::Tape(_) => FIRST_OF_STEP,
            Op::Input(_) | Op::Given(_) => (Stage::Before, 0),
            Op::Product(_) => {
                let ready = |(index, &operand): (usize, &Value)| {
                    let (stage, phase) = self.when[operand];
                    let is_computed = !graph.nodes[self.root[operand]].operands.is_empty();
                    let is_chained = index == 1 && matches!(graph.nodes[operand].op, Op::Product(_));
                    (stage, phase + usize::from(is_computed && !is_chained))
                };
                node.operands.iter().enumerate().map(ready).fold((Stage::Before, 0), When::max)
            }
            _ => node.operands.iter().map(|&operand| self.when[operand]).fold((Stage::Once, 0), When::max),
        }
    }

    /// `in_map` is when the reader's map runs, if it is in one.
    fn note_reader(&mut self, value: Value, reader: Value, in_map: Option<When>) {
        let root = self.root[value];
        self.outlives_map[root] |= in_map != Some(self.when[root]);
        self.last_reader[root] = reader;
    }
}
