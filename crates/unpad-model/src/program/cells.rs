//! The built-in cells as programs. This is the one place that has their parameters and their equations.

use std::cell::RefCell;
use std::ops::Range;

use super::{Body, FastPath, Matrix, Program, ProgramBuilder, Row};
use crate::{Activation, Cell, Gru, Lstm, Result, Simple, refuse};

/// All that decides the program of one direction of a built-in layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature {
    /// Its kind and options.
    pub cell: Cell,
    /// The width of the input.
    pub inputs: usize,
    /// The width of a second input, which Android's operator has.
    pub aux_inputs: Option<usize>,
    /// The units.
    pub hidden: usize,
    /// The width that an LSTM's `h` is projected to.
    pub projection: Option<usize>,
    /// It has a bias for the input's product, and one for the state's.
    pub biases: [bool; 2],
    /// An LSTM's gates see the cell state.
    pub peepholes: bool,
}

/// The programs that a thread remembers. A model has a few kinds of layer, and asks for each at every call.
const REMEMBERED: usize = 64;

impl Signature {
    /// The plain `cell`, without biases.
    pub fn new(cell: Cell, inputs: usize, hidden: usize) -> Self {
        Self { cell, inputs, aux_inputs: None, hidden, projection: None, biases: [false; 2], peepholes: false }
    }

    /// The width of `h`, and of the output.
    pub fn width(&self) -> usize {
        self.projection.unwrap_or(self.hidden)
    }

    /// The name and the shape of each parameter, in the program's order: its rows, and its columns if it is a matrix.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, usize, Option<usize>)> + use<> {
        let rows = self.cell.gates() * self.hidden;
        let all = [
            Some(("weight_ih", rows, Some(self.inputs))),
            Some(("weight_hh", rows, Some(self.width()))),
            self.biases[0].then_some(("bias_ih", rows, None)),
            self.biases[1].then_some(("bias_hh", rows, None)),
            self.projection.map(|width| ("weight_hr", width, Some(self.hidden))),
            self.peepholes.then_some(("peepholes", 3 * self.hidden, None)),
            self.aux_inputs.map(|width| ("weight_aux", rows, Some(width))),
        ];
        all.into_iter().flatten()
    }

    /// The name and the width of each state.
    pub fn states(&self) -> impl Iterator<Item = (&'static str, usize)> + use<> {
        let c = matches!(self.cell, Cell::Lstm(_)).then_some(("c", self.hidden));
        std::iter::once(("h", self.width())).chain(c)
    }

    /// Refuses options that its cell does not have. `key` turns a parameter's name into the user's name for it.
    pub fn check(&self, key: &dyn Fn(&str) -> String) -> Result<()> {
        for (name, is_given) in [("weight_hr", self.projection.is_some()), ("peepholes", self.peepholes)] {
            if is_given && !matches!(self.cell, Cell::Lstm(_)) {
                refuse!(Weights, "{} is given, but only an LSTM has it.", key(name));
            }
        }
        let clip = match self.cell {
            Cell::Simple(cell) => cell.clip,
            Cell::Lstm(cell) => cell.clip,
            Cell::Gru(cell) => cell.clip,
        };
        if let Some(clip) = clip.filter(|clip| clip.is_nan() || *clip <= 0.0) {
            refuse!(Argument, "clip is {clip}, but must be positive.");
        }
        Ok(())
    }

    /// Its program, with the inputs `x` and perhaps `aux`, and the output `y`.
    pub fn program(&self) -> Result<Program> {
        thread_local! {
            static KNOWN: RefCell<Vec<(Signature, Program)>> = const { RefCell::new(Vec::new()) };
        }
        KNOWN.with_borrow_mut(|known| {
            if let Some((_, program)) = known.iter().rfind(|(signature, _)| signature == self) {
                return Ok(program.clone());
            }
            let program = self.describe()?;
            known.drain(..known.len().saturating_sub(REMEMBERED - 1));
            known.push((*self, program.clone()));
            Ok(program)
        })
    }

    fn describe(&self) -> Result<Program> {
        self.check(&str::to_owned)?;
        let builder = ProgramBuilder::new();
        let step = Step::declare(&builder, self);
        let (next, fast_path) = match self.cell {
            Cell::Simple(cell) => (step.simple(cell), None),
            Cell::Lstm(cell) => step.lstm(cell),
            Cell::Gru(cell) => step.gru(cell),
        };
        step.states.iter().zip(&next).for_each(|(&state, &next)| builder.update(state, next));
        builder.output("y", next[0]);
        super::checked(builder.description()?, fast_path)
    }
}

/// What a step is computed from. Its methods give the next states.
struct Step<'b> {
    hidden: usize,
    x: Row<'b>,
    aux: Option<Row<'b>>,
    states: Vec<Row<'b>>,
    matrices: Vec<(&'static str, Matrix)>,
    vectors: Vec<(&'static str, Row<'b>)>,
}

fn activated(row: Row, activation: Activation, clip: Option<f32>) -> Row {
    clip.map_or(row, |clip| row.clamp((-clip).into(), clip.into())).activate(activation)
}

fn fast_path(body: Body, operands: &[Row], results: &[Row]) -> FastPath {
    let values = |rows: &[Row]| rows.iter().map(|row| row.value).collect();
    FastPath { body, operands: values(operands), results: values(results) }
}

impl<'b> Step<'b> {
    fn declare(builder: &'b ProgramBuilder, signature: &Signature) -> Self {
        let mut step = Self {
            hidden: signature.hidden,
            x: builder.input("x", signature.inputs),
            aux: signature.aux_inputs.map(|width| builder.input("aux", width)),
            states: signature.states().map(|(name, width)| builder.state(name, width)).collect(),
            matrices: Vec::new(),
            vectors: Vec::new(),
        };
        for (name, rows, columns) in signature.parameters() {
            match columns {
                Some(columns) => step.matrices.push((name, builder.matrix(name, rows, columns))),
                None => step.vectors.push((name, builder.vector(name, rows))),
            }
        }
        step
    }

    fn matrix(&self, wanted: &str) -> Option<&Matrix> {
        self.matrices.iter().find(|(name, _)| *name == wanted).map(|(_, matrix)| matrix)
    }

    fn vector(&self, wanted: &str) -> Option<Row<'b>> {
        self.vectors.iter().find(|(name, _)| *name == wanted).map(|(_, vector)| *vector)
    }

    /// `row · weightᵀ + bias`, for these of the gates.
    fn affine(&self, row: Row<'b>, [weight, bias]: [&str; 2], gates: Range<usize>) -> Row<'b> {
        let rows = gates.start * self.hidden..gates.end * self.hidden;
        let product = row.linear(&self.matrix(weight).expect("declared").rows(rows.clone()));
        self.vector(bias).map_or(product, |bias| product + bias.slice(rows))
    }

    fn of_input(&self, gates: Range<usize>) -> Row<'b> {
        let own = self.affine(self.x, ["weight_ih", "bias_ih"], gates.clone());
        self.aux.map_or(own, |aux| own + self.affine(aux, ["weight_aux", "bias_aux"], gates))
    }

    fn of_state(&self, state: Row<'b>, gates: Range<usize>) -> Row<'b> {
        self.affine(state, ["weight_hh", "bias_hh"], gates)
    }

    /// The inputs of the first `N` gates.
    fn gates<const N: usize>(&self) -> [Row<'b>; N] {
        (self.of_input(0..N) + self.of_state(self.states[0], 0..N)).chunks()
    }

    fn simple(&self, cell: Simple) -> Vec<Row<'b>> {
        let [sum] = self.gates();
        vec![activated(sum, cell.activation, cell.clip)]
    }

    fn lstm(&self, cell: Lstm) -> (Vec<Row<'b>>, Option<FastPath>) {
        let [i, f, g, o] = self.gates();
        let c = self.states[1];
        let peepholes = self.vector("peepholes").map(Row::chunks::<3>);
        let gate = |sum: Row<'b>, peephole: usize, seen: Row<'b>| {
            activated(peepholes.map_or(sum, |weights| weights[peephole] * seen + sum), cell.gate, cell.clip)
        };

        let input = gate(i, 0, c);
        let forget = if cell.input_forget { 1.0 - input } else { gate(f, 1, c) };
        let candidate = activated(g, cell.candidate, cell.clip);
        let next_c = forget * c + input * candidate;
        let output = gate(o, 2, next_c);
        let whole_h = output * next_c.activate(cell.output);
        let next_h = self.matrix("weight_hr").map_or(whole_h, |projection| whole_h.linear(projection));

        let is_standard = cell == Lstm::default() && peepholes.is_none();
        let results = [input, forget, candidate, output, next_c, whole_h];
        (vec![next_h, next_c], is_standard.then(|| fast_path(Body::Lstm, &[i, f, g, o, c], &results)))
    }

    fn gru(&self, cell: Gru) -> (Vec<Row<'b>>, Option<FastPath>) {
        let [r, z] = self.gates();
        let h = self.states[0];
        let input_n = self.of_input(2..3);
        let recurrent_n = cell.linear_before_reset.then(|| self.of_state(h, 2..3));

        let reset = activated(r, cell.gate, cell.clip);
        let update = activated(z, cell.gate, cell.clip);
        let n = recurrent_n.map_or_else(|| self.of_state(reset * h, 2..3), |product| reset * product) + input_n;
        let candidate = activated(n, cell.candidate, cell.clip);
        let next_h = update * (h - candidate) + candidate;

        let operands = recurrent_n.filter(|_| cell == Gru::default()).map(|product| [r, z, product, input_n, h]);
        let results = [reset, update, candidate, next_h];
        (vec![next_h], operands.map(|operands| fast_path(Body::Gru, &operands, &results)))
    }
}
