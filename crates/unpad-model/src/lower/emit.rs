//! Gives each value its columns in an array, and writes the products and instructions that compute it there.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::graph::{Graph, Sink, SinkKind};
use super::timing::{FIRST_OF_STEP, Timing, When};
use super::{Array, Columns, Instruction, LINE, Pass, Phase, Product, Reduction, Serves, Stage, sharing};
use crate::program::{Block, Body, Function, Node, Op, Value};

/// Fills in the operations of `pass`, which has its inputs, outputs and states, from `graph`.
///
/// With `products_write_outputs`, a product may write an output itself, which saves a copy.
pub(super) fn emit(graph: &Graph, pass: Pass, products_write_outputs: bool) -> Pass {
    let uses = graph.uses();
    let mut is_start = vec![false; graph.nodes.len()];
    for (node, _) in
        graph.nodes.iter().zip(&uses).filter(|(node, uses)| matches!(node.op, Op::Product(_)) && **uses > 0)
    {
        node.operands[1..].iter().for_each(|&start| is_start[start] = true);
    }
    let mut emitter = Emitter {
        graph,
        timing: Timing::of(graph),
        uses,
        is_start,
        homes: vec![None; graph.nodes.len()],
        staged: HashMap::new(),
        phases: BTreeMap::new(),
        spare: BTreeMap::new(),
        pass,
    };
    emitter.claim(products_write_outputs);
    for stage in [Stage::Once, Stage::Before, Stage::Step, Stage::After] {
        let values = Vec::from_iter(emitter.live().filter(|&value| emitter.timing.when[value].0 == stage));
        values.iter().filter(|&&value| graph.nodes[value].op == Op::Concat).for_each(|&join| emitter.place_join(join));
        values.iter().for_each(|&value| emitter.compute(value));
        if stage == Stage::Before {
            emitter.pass.hoisted = emitter.pass.slots;
        }
    }
    graph.sinks.iter().for_each(|sink| emitter.deliver(sink));
    emitter.finish()
}

struct Emitter<'g> {
    graph: &'g Graph,
    timing: Timing,
    uses: Vec<usize>,
    /// A product starts from the value, so it needs whole lines of its own.
    is_start: Vec<bool>,
    /// Where each value is.
    homes: Vec<Option<Columns>>,
    /// Copies in `Slots`, of values whose own columns a reader cannot use.
    staged: HashMap<Value, Columns>,
    phases: BTreeMap<When, Phase>,
    /// For each map, the temporaries whose values are dead.
    spare: BTreeMap<When, Vec<Columns>>,
    pass: Pass,
}

/// Takes the next whole lines of an array that has `used` columns.
fn allocate(array: Array, used: &mut usize, width: usize) -> Columns {
    let start = *used;
    *used += width.next_multiple_of(LINE);
    Columns { array, start, width }
}

impl Emitter<'_> {
    fn live(&self) -> impl Iterator<Item = Value> {
        (0..self.graph.nodes.len()).filter(|&value| self.uses[value] > 0)
    }

    /// Where the value of `sink` must end up, unless the sink is a reduction.
    fn destination(&self, sink: &Sink) -> Option<Columns> {
        let (array, start) = match sink.kind {
            SinkKind::Update(state) => (Array::Next, self.pass.states[state].start),
            SinkKind::Output(output) => (Array::Output(output), 0),
            SinkKind::Keep(column) => (Array::Tape, column),
            _ => return None,
        };
        Some(Columns { array, start, width: self.graph.nodes[sink.values[0]].width })
    }

    /// Whether an instruction computes `value`, which can then be put in any columns.
    fn is_free(&self, value: Value) -> bool {
        let node = &self.graph.nodes[value];
        !node.operands.is_empty() && !matches!(node.op, Op::Slice(_) | Op::Concat | Op::Product(_))
    }

    /// Has values computed where they must end up, as far as each has only one such place.
    fn claim(&mut self, products_write_outputs: bool) {
        let graph = self.graph;
        for sink in &graph.sinks {
            let (Some(columns), value) = (self.destination(sink), sink.values[0]) else { continue };
            let is_product = matches!(graph.nodes[value].op, Op::Product(_));
            let fits = match columns.array {
                Array::Next => self.is_free(value) || is_product,
                // Nothing may read an output, which need not exist.
                Array::Output(_) => {
                    self.uses[value] == 1 && (self.is_free(value) || is_product && products_write_outputs)
                }
                _ => self.is_free(value) && !self.is_start[value],
            };
            if fits && self.timing.when[value] >= FIRST_OF_STEP {
                self.homes[value].get_or_insert(columns);
            }
        }
    }

    /// Room for a value of `stage` that outlives its map.
    fn lasting(&mut self, stage: Stage, width: usize) -> Columns {
        match stage {
            Stage::Once => allocate(Array::Constants, &mut self.pass.constants, width),
            _ => allocate(Array::Slots, &mut self.pass.slots, width),
        }
    }

    /// Makes room for a join, and has its parts of the same stage computed there.
    fn place_join(&mut self, join: Value) {
        let (node, stage) = (&self.graph.nodes[join], self.timing.when[join].0);
        let home = self.lasting(stage, node.width);
        self.homes[join] = Some(home);
        for (part, columns) in self.parts(node, home) {
            if self.is_free(part) && !self.is_start[part] && self.timing.when[part].0 == stage {
                self.homes[part].get_or_insert(columns);
            }
        }
    }

    /// The operands of `join`, each with its columns of `home`.
    fn parts(&self, join: &Node, home: Columns) -> Vec<(Value, Columns)> {
        let mut end = home.start;
        let place = |&part: &Value| {
            let width = self.graph.nodes[part].width;
            end += width;
            (part, Columns { start: end - width, width, ..home })
        };
        join.operands.iter().map(place).collect()
    }

    /// The home of a value that an instruction writes.
    fn place(&mut self, value: Value) -> Columns {
        let (when, width) = (self.timing.when[value], self.graph.nodes[value].width);
        let home = self.homes[value].unwrap_or_else(|| {
            if when.0 == Stage::Once || self.timing.outlives_map[value] {
                return self.lasting(when.0, width);
            }
            let spare = self.spare.entry(when).or_default();
            match spare.iter().rposition(|columns| columns.width == width) {
                Some(index) => spare.remove(index),
                None => allocate(Array::Temporaries, &mut self.phases.entry(when).or_default().map.temporaries, width),
            }
        });
        *self.homes[value].insert(home)
    }

    fn home(&self, value: Value) -> Columns {
        self.homes[value].expect("a value is placed before it is read")
    }

    /// Where a reader at `stage` finds `value`.
    fn read(&mut self, value: Value, stage: Stage) -> Columns {
        let is_overwritten = stage == Stage::After && matches!(self.home(value).array, Array::State | Array::Next);
        if is_overwritten { self.in_slots(value) } else { self.home(value) }
    }

    fn in_slots(&mut self, value: Value) -> Columns {
        let home = self.home(value);
        if home.array == Array::Slots {
            return home;
        }
        self.staged.get(&value).copied().unwrap_or_else(|| {
            let copy = self.lasting(Stage::Step, home.width);
            self.copy(home, copy, self.timing.when[value].max(FIRST_OF_STEP), Serves::Several);
            self.staged.insert(value, copy);
            copy
        })
    }

    fn instruct(&mut self, when: When, instruction: Instruction) {
        self.phases.entry(when).or_default().map.instructions.push(instruction);
    }

    fn copy(&mut self, from: Columns, to: Columns, when: When, serves: Serves) {
        if from != to {
            let copy = Instruction { op: Op::Apply(Function::Identity), reads: vec![from], writes: vec![to], serves };
            // Right after the instruction that computes the value, which a back end can then have store it twice.
            let instructions = &mut self.phases.entry(when).or_default().map.instructions;
            let producer = instructions.iter().rposition(|instruction| instruction.writes.last() == Some(&from));
            instructions.insert(producer.map_or(instructions.len(), |index| index + 1), copy);
        }
    }

    fn compute(&mut self, value: Value) {
        let node @ Node { op, operands, width } = &self.graph.nodes[value];
        let (when, width) = (self.timing.when[value], *width);
        let Some(serves) = self.timing.serves[value] else { return };
        let at = |array, start| Some(Columns { array, start, width });
        match *op {
            Op::Input(input) => self.homes[value] = at(Array::Input(input), 0),
            Op::Given(given) => self.homes[value] = at(Array::Given(given), 0),
            Op::State(state) => self.homes[value] = at(Array::State, self.pass.states[state].start),
            Op::Tape(column) => self.homes[value] = at(Array::Tape, column),
            Op::Slice(start) => {
                let whole = self.home(operands[0]);
                self.homes[value] = at(whole.array, whole.start + start);
            }
            Op::Vector(parameter) if !self.timing.outlives_map[value] => {
                self.homes[value] = at(Array::Parameter(parameter), 0);
            }
            Op::Vector(parameter) => {
                let home = self.place(value);
                self.copy(Columns { array: Array::Parameter(parameter), start: 0, width }, home, when, serves);
            }
            Op::Concat => {
                for (part, columns) in self.parts(node, self.home(value)) {
                    let from = self.read(part, when.0);
                    self.copy(from, columns, when, serves);
                }
            }
            Op::Product(ref block) => self.multiply(value, block, serves),
            Op::Part(_) => {}
            _ => {
                let results = if let Op::Body(body) = *op { self.results(value, body) } else { value..value + 1 };
                let reads = operands.iter().map(|&operand| self.read(operand, when.0)).collect();
                let writes = results.map(|result| self.place(result)).collect();
                self.instruct(when, Instruction { op: op.clone(), reads, writes, serves });
            }
        }
        self.release_operands(value);
    }

    /// The parts that follow the `body` at `value`, without its gates if none of them is read.
    fn results(&self, value: Value, body: Body) -> Range<Value> {
        let gates = value + 1..value + 1 + body.gates();
        let first = if gates.clone().all(|gate| self.timing.serves[gate].is_none()) { gates.end } else { gates.start };
        first..value + 1 + body.parts()
    }

    fn multiply(&mut self, value: Value, block: &Block, serves: Serves) {
        let (operands, when) = (&self.graph.nodes[value].operands, self.timing.when[value]);
        let left = self.read(operands[0], when.0);
        let start = operands.get(1).map(|&start| self.read(start, when.0));
        let is_own = |start: &Columns| {
            let is_computed = matches!(self.graph.nodes[operands[1]].op, Op::Product(_) | Op::Apply(_));
            start.array == Array::Slots && is_computed && self.uses[operands[1]] == 1
        };
        let out = self.homes[value].or(start.filter(is_own)).unwrap_or_else(|| self.lasting(when.0, block.width()));
        self.homes[value] = Some(out);
        let product = Product { index: 0, block: block.clone(), left, start, out, units: out.width, serves };
        self.phases.entry(when).or_default().products.push(product);
    }

    /// Frees the temporaries that `reader` is the last to read.
    fn release_operands(&mut self, reader: Value) {
        for &operand in &self.graph.nodes[reader].operands {
            let root = self.timing.root[operand];
            let Some(home) = self.homes[root].filter(|home| home.array == Array::Temporaries) else { continue };
            let spare = self.spare.entry(self.timing.when[root]).or_default();
            if self.timing.last_reader[root] == reader && !spare.contains(&home) {
                spare.push(home);
            }
        }
    }

    fn deliver(&mut self, sink: &Sink) {
        let value = sink.values[0];
        let reduction = match sink.kind {
            SinkKind::Total { parameter, column } => {
                Reduction::Total { of: self.read(value, Stage::After), parameter, column }
            }
            SinkKind::Subtotal(given) => Reduction::Subtotal { of: self.read(value, Stage::After), given },
            SinkKind::Outer(ref block) => {
                let (left, right) = (self.in_slots(value), self.read(sink.values[1], Stage::After));
                Reduction::Outer { left, right, block: block.clone() }
            }
            SinkKind::Update(_) | SinkKind::Output(_) | SinkKind::Keep(_) => {
                let to = self.destination(sink).expect("it is no reduction");
                let when = self.timing.when[value].max(FIRST_OF_STEP);
                return self.copy(self.home(value), to, when, sink.kind.serves());
            }
        };
        self.pass.reductions.push(reduction);
    }

    fn finish(self) -> Pass {
        let mut pass = self.pass;
        let mut indices = 0..;
        for ((stage, _), mut phase) in self.phases {
            phase.products.iter_mut().zip(&mut indices).for_each(|(product, index)| product.index = index);
            match stage {
                Stage::Once => pass.once = phase.map,
                Stage::Before => pass.before.push(phase),
                Stage::Step => pass.step.push(phase),
                Stage::After => pass.after.push(phase),
            }
        }
        // A product may read a line's worth past a slice of the constants.
        pass.constants += LINE;
        sharing::decide(&mut pass);
        pass
    }
}
