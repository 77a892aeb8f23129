//! Seeded programs of every operation, whose values stay small and whose derivatives stay finite.

use fastrand::Rng;
use unpad_model::Program;
use unpad_model::program::Function::{self, *};
use unpad_model::program::{Block, Description, Node, Op, Parameter, Port, Value, arity, from_description};

const FUNCTIONS: [Function; 32] = [
    Identity, Neg, Abs, Sign, Floor, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Erf, Sigmoid, Tanh, Relu, Softplus,
    Add, Sub, Mul, Div, Pow, Max, Min, AtLeast, AtMost, Less, LessEqual, Equal, MulAdd, Select,
];
/// So many programs, from seed 0 on, have every function between them.
pub const COVERING_SEEDS: u64 = 4;
const FUNCTIONS_EACH: usize = FUNCTIONS.len() / COVERING_SEEDS as usize;
/// Below a warp, and for a warp, a block, and more than a block.
const WIDTHS: [usize; 7] = [1, 3, 6, 16, 48, 96, 300];

struct Writer {
    rng: Rng,
    program: Description,
    /// The values that may be operands, and those of them that nothing reads yet.
    values: Vec<Value>,
    unread: Vec<Value>,
    widths: [usize; 3],
}

impl Writer {
    fn push(&mut self, op: Op, operands: &[Value], width: usize) -> Value {
        self.program.nodes.push(Node { op, operands: operands.to_vec(), width });
        self.program.nodes.len() - 1
    }

    fn width(&self, value: Value) -> usize {
        self.program.nodes[value].width
    }

    fn any_width(&mut self) -> usize {
        self.widths[self.rng.usize(..3)]
    }

    fn apply(&mut self, function: Function, operands: &[Value]) -> Value {
        self.push(Op::Apply(function), operands, self.width(operands[0]))
    }

    fn with(&mut self, function: Function, value: Value, number: f64) -> Value {
        let constant = self.push(Op::Constant(number.into()), &[], self.width(value));
        self.apply(function, &[value, constant])
    }

    fn parameter(&mut self, shape: Vec<usize>) -> usize {
        self.program.parameters.push(Parameter { name: format!("w{}", self.program.parameters.len()), shape });
        self.program.parameters.len() - 1
    }

    fn vector(&mut self, width: usize) -> Value {
        let parameter = self.parameter(vec![width]);
        self.push(Op::Vector(parameter), &[], width)
    }

    /// With a block of a larger matrix, either way round.
    fn product(&mut self, left: Value, width: usize) -> Value {
        let transposed = self.rng.bool();
        let sizes = if transposed { [width, self.width(left)] } else { [self.width(left), width] };
        let [rows, columns] = sizes.map(|size| {
            let start = self.rng.usize(..3);
            start..start + size
        });
        let parameter = self.parameter(vec![rows.end + 1, columns.end + 2]);
        self.push(Op::Product(Block { parameter, rows, columns, transposed }), &[left], width)
    }

    fn pick(&mut self) -> Value {
        let unread = (!self.unread.is_empty() && self.rng.u8(..4) > 0).then(|| self.rng.usize(..self.unread.len()));
        unread.map_or_else(|| self.values[self.rng.usize(..self.values.len())], |index| self.unread.remove(index))
    }

    /// Something of `width` that depends on `value`.
    fn fit(&mut self, value: Value, width: usize) -> Value {
        let own = self.width(value);
        match self.rng.u8(..4) {
            _ if own == width => value,
            0 => self.product(value, width),
            1 => {
                let columns = (0..width).map(|_| self.rng.usize(..own)).collect();
                self.push(Op::Gather(columns), &[value], width)
            }
            _ if own > width => {
                let start = self.rng.usize(..=own - width);
                self.push(Op::Slice(start), &[value], width)
            }
            _ if width.is_multiple_of(own) && self.rng.bool() => self.push(Op::Spread, &[value], width),
            _ => {
                let rest = self.operand(width - own);
                self.push(Op::Concat, &[value, rest], width)
            }
        }
    }

    fn operand(&mut self, width: usize) -> Value {
        if self.rng.u8(..8) == 0 {
            return self.vector(width);
        }
        let value = self.pick();
        self.fit(value, width)
    }

    fn function(&mut self, function: Function) -> Value {
        let width = self.any_width();
        let mut operands = Vec::from_iter((0..arity(function)).map(|_| self.operand(width)));
        let last = operands.len() - 1;
        if matches!(function, Exp | Expm1 | Pow) {
            operands[last] = self.apply(Tanh, &[operands[last]]);
        }
        if matches!(function, Sqrt | Log | Log1p | Pow | Div) {
            let index = usize::from(function == Div);
            let small = self.apply(Sigmoid, &[operands[index]]);
            operands[index] = self.with(Add, small, 0.5);
        }
        if function == Select {
            operands[0] = self.with(Less, operands[0], 0.1);
        }
        self.apply(function, &operands)
    }

    /// An operation other than a function.
    fn structure(&mut self, kind: usize) -> Value {
        let (value, width) = (self.pick(), self.any_width());
        let own = self.width(value);
        let groups = self.rng.choice([1, 2, 3]).filter(|&groups| own.is_multiple_of(groups)).unwrap_or(1);
        let scale = ((own / groups) as f64).sqrt().recip();
        match kind % 8 {
            0 => {
                let sum = self.push(Op::Sum, &[value], groups);
                self.with(Mul, sum, scale)
            }
            1 => self.push(Op::Largest, &[value], groups),
            2 => {
                let from_last = self.rng.bool();
                let sums = self.push(Op::Cumsum { groups, from_last }, &[value], own);
                self.with(Mul, sums, scale)
            }
            3 => {
                let detached = self.push(Op::Detach, &[value], own);
                self.apply(Mul, &[value, detached])
            }
            4 => {
                let (seed, slope) = (self.push(Op::Seed(value), &[], own), self.apply(Sigmoid, &[value]));
                let (spike, formula) = (self.apply(Relu, &[value]), self.apply(Mul, &[seed, slope]));
                self.push(Op::Custom, &[spike, seed, value, formula], own)
            }
            5 => {
                let other = self.pick();
                let both = self.push(Op::Concat, &[value, other], own + self.width(other));
                self.product(both, width)
            }
            // A sum of products and other terms, which lowering chains.
            _ => {
                let other = self.pick();
                let terms =
                    [self.product(value, width), self.operand(width), self.product(other, width), self.vector(width)];
                let count = self.rng.usize(2..=4);
                terms[1..count].iter().fold(terms[0], |sum, &term| self.apply(Add, &[sum, term]))
            }
        }
    }

    fn ports(&mut self, name: &str, count: usize, leaf: fn(usize) -> Op) -> Vec<Port> {
        let port = |index| {
            let width = self.any_width();
            let value = self.push(leaf(index), &[], width);
            self.offer(value);
            Port { name: format!("{name}{index}"), width }
        };
        (0..count).map(port).collect()
    }

    fn offer(&mut self, value: Value) {
        self.values.push(value);
        self.unread.push(value);
    }
}

pub fn random(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let widths = [0; 3].map(|_| WIDTHS[rng.usize(..WIDTHS.len())]);
    let [inputs, given, states, outputs] = [1..3, 0..3, 1..4, 1..3].map(|counts| rng.usize(counts));
    let mut writer = Writer { rng, program: Description::default(), values: Vec::new(), unread: Vec::new(), widths };
    writer.program.inputs = writer.ports("x", inputs, Op::Input);
    writer.program.given = writer.ports("g", given, Op::Given);
    writer.program.states = writer.ports("s", states, Op::State);
    for index in 0..FUNCTIONS_EACH {
        let function = FUNCTIONS[(seed as usize + index * COVERING_SEEDS as usize) % FUNCTIONS.len()];
        let values = [writer.structure(seed as usize + index), writer.function(function)];
        values.into_iter().for_each(|value| writer.offer(value));
    }

    for state in 0..states {
        let next = writer.operand(writer.program.states[state].width);
        let next = if writer.rng.u8(..3) > 0 { writer.apply(Tanh, &[next]) } else { next };
        writer.program.updates.push(next);
        writer.values.push(next);
    }
    for output in 0..outputs {
        let mut result = writer.pick();
        if output == 0 && !writer.unread.is_empty() {
            // So that nothing is dead.
            let parts = Vec::from_iter(writer.unread.drain(..).chain([result]));
            result = writer.push(Op::Concat, &parts, parts.iter().map(|&part| writer.width(part)).sum());
        }
        writer.program.outputs.push(Port { name: format!("y{output}"), width: writer.width(result) });
        writer.program.results.push(result);
    }
    from_description(writer.program).unwrap()
}
