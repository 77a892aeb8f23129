//! Seeded random programs, which reach every operation and every way in which lowering can place a value.

use proptest::prelude::RngExt;
use proptest::test_runner::TestRng;
use unpad::Function::{self, *};
use unpad::Program;
use unpad_model::program::{
    Block, Description, Node, Op, Parameter, Port, Value, arity, description, from_description,
};

use crate::trial::{Trial, dice};

/// Writes a program whose widths are mostly multiples of `units`, and whose values stay moderate.
struct Writer<'d> {
    dice: &'d mut TestRng,
    program: Description,
    units: usize,
    /// The values that later ones may read.
    usable: Vec<Value>,
}

impl Writer<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.dice.random_range(0..bound)
    }

    fn push(&mut self, op: Op, operands: &[Value], width: usize) -> Value {
        self.program.nodes.push(Node { op, operands: operands.to_vec(), width });
        self.program.nodes.len() - 1
    }

    fn width(&self, value: Value) -> usize {
        self.program.nodes[value].width
    }

    fn any_width(&mut self) -> usize {
        [1, 3, self.units, self.units, self.units, self.units, 2 * self.units][self.below(7)]
    }

    /// Recent values are the likelier.
    fn any(&mut self) -> Value {
        let reach = [3, usize::MAX][self.below(2)].min(self.usable.len());
        let back = self.below(reach);
        self.usable[self.usable.len() - 1 - back]
    }

    fn apply(&mut self, function: Function, operands: &[Value]) -> Value {
        self.push(Op::Apply(function), operands, self.width(operands[0]))
    }

    fn parameter(&mut self, shape: Vec<usize>) -> usize {
        self.program.parameters.push(Parameter { name: format!("p{}", self.program.parameters.len()), shape });
        self.program.parameters.len() - 1
    }

    /// With a new matrix, or with a block of one that may be in use already.
    fn product(&mut self, left: Value, width: usize) -> Value {
        let transposed = self.below(3) > 0;
        let [rows, columns] = if transposed { [width, self.width(left)] } else { [self.width(left), width] };
        let holds = |each: &Parameter| matches!(each.shape[..], [a, b] if a >= rows && b >= columns);
        let known = self.program.parameters.iter().position(holds).filter(|_| self.below(3) == 0);
        let parameter = known.unwrap_or_else(|| self.parameter(vec![rows, columns]));
        let shape = self.program.parameters[parameter].shape.clone();
        let [row, column] = [self.below(shape[0] - rows + 1), self.below(shape[1] - columns + 1)];
        let block = Block { parameter, rows: row..row + rows, columns: column..column + columns, transposed };
        self.push(Op::Product(block), &[left], width)
    }

    fn of_width(&mut self, width: usize) -> Value {
        let value = self.any();
        match (self.width(value), self.below(8)) {
            (_, 0) => {
                let parameter = self.parameter(vec![width]);
                self.push(Op::Vector(parameter), &[], width)
            }
            (own, 3..) if own == width => value,
            (own, 3..) if own > width => {
                let start = [0, own - width, self.below(own - width + 1)][self.below(3)];
                self.push(Op::Slice(start), &[value], width)
            }
            (own, 5..) if width.is_multiple_of(own) => self.push(Op::Spread, &[value], width),
            _ => self.product(value, width),
        }
    }

    /// From 1 to 3.
    fn positive(&mut self, value: Value) -> Value {
        let (squashed, two) = (self.apply(Tanh, &[value]), self.push(Op::Constant(2.0.into()), &[], self.width(value)));
        self.apply(Add, &[squashed, two])
    }

    fn columnwise(&mut self, x: Value) -> Value {
        const SMOOTH: [Function; 16] =
            [Identity, Neg, Abs, Sin, Cos, Sigmoid, Tanh, Relu, Softplus, Add, Sub, Mul, Max, Min, AtLeast, AtMost];
        let [b, c] = [(); 2].map(|()| self.of_width(self.width(x)));
        let positive = self.positive(x);
        match self.below(10) {
            0 => {
                let function = [Sqrt, Exp, Expm1, Log, Log1p, Erf][self.below(6)];
                self.apply(function, &[positive])
            }
            1 => self.apply(Div, &[b, positive]),
            2 => {
                let exponent = self.apply(Tanh, &[b]);
                self.apply(Pow, &[positive, exponent])
            }
            3 => {
                let function = [Less, LessEqual][self.below(2)];
                let condition = self.apply(function, &[positive, b]);
                self.apply(Select, &[condition, x, c])
            }
            4 => self.apply(MulAdd, &[positive, b, c]),
            _ => {
                let function = SMOOTH[self.below(SMOOTH.len())];
                self.apply(function, &[x, b][..arity(function)])
            }
        }
    }

    fn operation(&mut self) -> Value {
        let x = self.any();
        let (width, other) = (self.width(x), self.any_width());
        let groups = if width.is_multiple_of(2) { 1 + self.below(2) } else { 1 };
        match self.below(16) {
            0..3 => {
                let (product, term) = (self.product(x, other), self.of_width(other));
                self.apply(Add, &[product, term])
            }
            3 | 4 if width < 3 * self.units => {
                let y = self.of_width(other);
                self.push(Op::Concat, &[x, y], width + other)
            }
            5 => {
                let squashed = self.apply(Sin, &[x]);
                let op = [Op::Sum, Op::Largest][self.below(2)].clone();
                let reduced = self.push(op, &[squashed], groups);
                self.apply(Sin, &[reduced])
            }
            6 => {
                let from_last = self.dice.random();
                let sums = self.push(Op::Cumsum { groups, from_last }, &[x], width);
                self.apply(Tanh, &[sums])
            }
            7 => {
                let columns = (0..other).map(|_| self.below(width)).collect();
                self.push(Op::Gather(columns), &[x], other)
            }
            // The sine, with its own derivative written out.
            8 => {
                let (value, seed) = (self.apply(Sin, &[x]), self.push(Op::Seed(self.program.nodes.len()), &[], width));
                let slope = self.apply(Cos, &[x]);
                let (hidden, gradient) = (self.push(Op::Detach, &[value], width), self.apply(Mul, &[seed, slope]));
                self.push(Op::Custom, &[hidden, seed, x, gradient], width)
            }
            9 => self.of_width(other),
            _ => self.columnwise(x),
        }
    }

    fn ports(&mut self, kind: &str, least: usize, leaf: fn(usize) -> Op) -> Vec<Port> {
        let count = least + self.below(3);
        let port = |index| {
            let width = self.any_width();
            let value = self.push(leaf(index), &[], width);
            self.usable.push(value);
            Port { name: format!("{kind}{index}"), width }
        };
        (0..count).map(port).collect()
    }
}

fn program(dice: &mut TestRng, units: usize) -> Program {
    let mut writer = Writer { dice, program: Description::default(), units, usable: Vec::new() };
    writer.program.given = writer.ports("given", 0, Op::Given);
    writer.program.inputs = writer.ports("x", 1, Op::Input);
    writer.program.states = writer.ports("s", 1, Op::State);
    for _ in 0..writer.below(12) {
        let value = writer.operation();
        writer.usable.push(value);
    }
    for index in 0..writer.program.states.len() {
        let next = writer.of_width(writer.program.states[index].width);
        // A state that is only moved, or is a bare product, cannot run away.
        let is_tame =
            writer.program.nodes[next].operands.iter().all(|&of| writer.program.nodes[of].operands.is_empty());
        let next = if is_tame || writer.below(8) == 0 { next } else { writer.apply(Tanh, &[next]) };
        writer.program.updates.push(next);
        writer.usable.push(next);
    }
    for index in 0..writer.below(3) {
        let value = if writer.below(2) == 0 { writer.any() } else { writer.operation() };
        writer.program.outputs.push(Port { name: format!("y{index}"), width: writer.width(value) });
        writer.program.results.push(value);
    }
    from_description(writer.program).unwrap()
}

#[test]
fn values_and_gradients_are_the_oracles() {
    for seed in 0..600 {
        let dice = &mut dice(seed);
        let program = program(dice, [2, 5, 16, 18][seed as usize % 4]);
        let lengths = Vec::from_iter((0..3).map(|_| dice.random_range(0..4)));
        Trial::new(&program, &lengths, dice).assert_right(dice);
    }
}

#[test]
fn bits_depend_neither_on_the_batch_nor_on_the_threads() {
    for seed in 0..60 {
        let dice = &mut dice(seed);
        let (units, batch) = [(32, 90), (100, 12), (192, 2), (256, 1)][seed as usize % 4];
        let lengths = Vec::from_iter((0..batch).map(|_| dice.random_range(3..9)));
        let mut trial = Trial::new(&program(dice, units), &lengths, dice);
        if seed % 3 == 0 {
            trial.arguments[3].iter_mut().for_each(|state| state.fill(0.0));
        }
        trial.assert_independent(&[2, 5], dice);
    }
}

#[test]
fn many_sequences_on_a_narrow_cell_keep_their_bits() {
    for seed in 0..400 {
        let dice = &mut dice(seed);
        let program = program(dice, [1, 2, 3][seed as usize % 3]);
        if description(&program).given.is_empty() {
            let lengths = Vec::from_iter((0..55).map(|_| dice.random_range(0..7)));
            let trial = Trial::new(&program, &lengths, dice);
            trial.assert_independent(&[2], dice);
            trial.assert_right(dice);
        }
    }
}
