//! Seeded random stacks and batches.

use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::{RngAlgorithm, TestRng};
use unpad::ndarray::{Array, Array1, Array2, Array3, ArrayD, Axis, Dimension, ShapeBuilder};
use unpad::{Activation, Cell, Form, Gru, Layout, Lstm, Simple, Stack, State, Weights};

use crate::oracle::{self, Carry};

pub struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn coin(&mut self) -> bool {
        self.below(2) == 0
    }

    /// Within `±bound`, and exact in f32.
    pub fn array<D: Dimension>(&mut self, shape: impl ShapeBuilder<Dim = D>, bound: f32) -> Array<f64, D> {
        Array::from_shape_simple_fn(shape, || self.0.random_range(-bound..bound).into())
    }

    fn activation(&mut self) -> Activation {
        let (alpha, beta) = (0.4, 0.3);
        self.pick(&[
            Activation::Sigmoid,
            Activation::Tanh,
            Activation::Relu,
            Activation::Clamp { min: -0.2, max: 0.6 },
            Activation::Affine { alpha, beta },
            Activation::LeakyRelu { alpha },
            Activation::ThresholdedRelu { alpha: 0.0 },
            Activation::ScaledTanh { alpha, beta },
            Activation::HardSigmoid { alpha, beta },
            Activation::Elu { alpha },
            Activation::Softsign,
            Activation::Softplus,
        ])
    }

    fn variant(&mut self, of: Cell) -> Cell {
        let squashing = [Activation::Sigmoid, Activation::HardSigmoid { alpha: 0.2, beta: 0.5 }, Activation::Softsign];
        let (gate, candidate, output) = (self.pick(&squashing), self.activation(), self.activation());
        let (clip, flag) = (self.pick(&[None, Some(0.5)]), self.coin());
        match of {
            Cell::Lstm(_) => Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget: flag }),
            Cell::Gru(_) => Cell::Gru(Gru { gate, candidate, clip, linear_before_reset: flag }),
            _ => Cell::Simple(Simple { activation: candidate, clip }),
        }
    }
}

/// The bounds of a random case.
#[derive(Clone, Copy)]
pub struct Kind {
    pub widths: &'static [usize],
    pub batches: &'static [usize],
    pub longest: usize,
    /// ONNX's cells too, not only PyTorch's.
    pub variants: bool,
    pub forward_only: bool,
}

pub const SMALL: Kind = Kind {
    widths: &[1, 2, 7, 8, 16, 17, 25, 33],
    batches: &[1, 2, 3, 5, 8, 13],
    longest: 7,
    variants: true,
    forward_only: false,
};
/// A few sequences on a narrow cell, long enough to run alone.
pub const ALONE: Kind =
    Kind { widths: &[1, 3, 8, 13, 17, 24, 40], batches: &[1, 2, 5], longest: 110, variants: false, ..SMALL };
/// Enough sequences on a narrow cell to run abreast, in one block or several.
pub const ABREAST: Kind = Kind { widths: &[1, 2, 3, 4, 8, 11], batches: &[33, 48, 70, 101], longest: 12, ..SMALL };
/// Large enough for several threads, groups, slices, chunks and blocks of a sum.
pub const LARGE: Kind = Kind { widths: &[40, 64, 100, 130, 270], batches: &[1, 2, 9, 31, 70], longest: 24, ..SMALL };

pub fn stack(dice: &mut Dice, kind: Kind) -> Stack<'static, f64> {
    let cells = [
        Cell::lstm(),
        Cell::lstm(),
        Cell::gru(),
        Cell::gru(),
        Cell::simple(Activation::Tanh),
        Cell::simple(Activation::Relu),
    ];
    let (cell, is_variant, biased) = (dice.pick(&cells), kind.variants && dice.coin(), dice.below(4) > 0);
    let (inputs, hidden, is_lstm) = (dice.pick(kind.widths), dice.pick(kind.widths), matches!(cell, Cell::Lstm(_)));
    let projected = (is_lstm && dice.below(3) == 0).then(|| dice.pick(kind.widths));
    let directions: &[bool] =
        if kind.forward_only { &[false] } else { dice.pick(&[&[false][..], &[true], &[false, true], &[false, true]]) };
    let (rows, width) = (cell.gates() * hidden, projected.unwrap_or(hidden));
    let mut all = Vec::new();
    for layer in 0..1 + dice.below(3) {
        for &reverse in directions {
            let mut matrix = |rows, columns| dice.array((rows, columns), (columns as f32).powf(-0.5));
            let (weight_ih, weight_hh) =
                (matrix(rows, if layer == 0 { inputs } else { directions.len() * width }), matrix(rows, width));
            let weight_hr = projected.map(|width| matrix(width, hidden).into());
            let mut weights = Weights::new(if is_variant { dice.variant(cell) } else { cell }, weight_ih, weight_hh);
            (weights.reverse, weights.weight_hr) = (reverse, weight_hr);
            weights.bias_ih = biased.then(|| dice.array(rows, 0.5).into());
            weights.bias_hh = biased.then(|| dice.array(rows, 0.5).into());
            weights.peepholes = (is_lstm && is_variant && dice.coin()).then(|| dice.array(3 * hidden, 0.3).into());
            all.push(weights);
        }
    }
    Stack::new(all).unwrap()
}

#[derive(Clone)]
pub struct Case {
    pub stack: Stack<'static, f64>,
    pub ragged: Layout,
    /// `[tokens, inputs]`
    pub x: Array2<f64>,
    /// `[tokens]`
    pub resets: Option<Array1<bool>>,
    pub state: State<f64>,
}

impl Case {
    pub fn new(dice: &mut Dice, kind: Kind) -> Self {
        let (stack, batch, equal) = (stack(dice, kind), dice.pick(kind.batches), dice.below(4) == 0);
        let lengths =
            Vec::from_iter((0..batch).map(|_| if equal { kind.longest / 2 } else { dice.below(kind.longest + 1) }));
        let ragged = Layout::concatenated(&lengths).unwrap();
        let zeros = stack.zero_state(batch).unwrap();
        let state = if dice.coin() { random_like(dice, &zeros) } else { zeros };
        let resets = (dice.below(3) == 0).then(|| Array1::from_shape_simple_fn(ragged.tokens(), || dice.below(4) == 0));
        Self { x: dice.array((ragged.tokens(), stack.input_size()), 1.0), stack, ragged, resets, state }
    }

    /// The oracle's output, `[tokens, outputs]`, and final state.
    pub fn expected(&self) -> (Array2<f64>, State<f64>) {
        let (mut output, mut state, mut first) = (Vec::new(), self.state.clone(), 0);
        for (sequence, &length) in self.ragged.lengths().iter().enumerate() {
            let row = |array: &Array3<f64>, index| array.index_axis(Axis(0), index).row(sequence).to_vec();
            let carry =
                |index| Carry { h: row(&state.h, index), c: state.c.as_ref().map_or(vec![], |c| row(c, index)) };
            let mut carries = Vec::from_iter((0..state.h.dim().0).map(carry));
            let x = Vec::from_iter((first..first + length).map(|token| self.x.row(token).to_vec()));
            let resets = self.resets.as_ref().map_or(&[][..], |mask| &mask.as_slice().unwrap()[first..first + length]);
            output.extend(oracle::run(&self.stack, &x, &mut carries, resets).concat());
            for (index, Carry { h, c }) in carries.into_iter().enumerate() {
                for (array, values) in [Some(&mut state.h), state.c.as_mut()].into_iter().flatten().zip([h, c]) {
                    array.index_axis_mut(Axis(0), index).row_mut(sequence).assign(&Array1::from(values));
                }
            }
            first += length;
        }
        (Array2::from_shape_vec((first, self.stack.output_size()), output).unwrap(), state)
    }

    /// The case's lengths in a random form.
    pub fn layout(&self, dice: &mut Dice) -> Layout {
        if dice.below(4) == 0 {
            return self.masked(dice);
        }
        match dice.pick(&[Form::TimeFirst, Form::BatchFirst, Form::Ragged, Form::Packed]) {
            form @ (Form::Ragged | Form::Packed) => self.ragged.to_form(form),
            form => self.ragged.to_padded(form == Form::BatchFirst, Some(self.ragged.steps() + dice.below(2))),
        }
        .unwrap()
    }

    /// The case's lengths, with the steps of each sequence scattered over a longer time axis.
    fn masked(&self, dice: &mut Dice) -> Layout {
        let (lengths, steps) = (self.ragged.lengths(), self.ragged.steps() + dice.below(4));
        let mut mask = Array2::from_shape_fn((lengths.len(), steps), |(sequence, time)| time < lengths[sequence]);
        for mut marks in mask.rows_mut() {
            (1..steps).for_each(|time| marks.swap(time, dice.below(time + 1)));
        }
        if dice.coin() { Layout::masked(&mask, true) } else { Layout::masked(mask.t(), false) }.unwrap()
    }

    /// A ragged array in `layout`.
    pub fn arrange<T: Copy + Send + Sync, D: Dimension>(
        &self,
        ragged: &Array<T, D>,
        layout: &Layout,
        padding: T,
    ) -> ArrayD<T> {
        unpad::rearrange(ragged.view(), &self.ragged, layout, unpad::Padding::Right(padding)).unwrap()
    }
}

pub fn random_like(dice: &mut Dice, state: &State<f64>) -> State<f64> {
    State { h: dice.array(state.h.dim(), 1.0), c: state.c.as_ref().map(|c| dice.array(c.dim(), 1.0)) }
}

pub fn narrowed(state: &State<f64>) -> State<f32> {
    State { h: state.h.mapv(|v| v as f32), c: state.c.as_ref().map(|c| c.mapv(|v| v as f32)) }
}

pub fn flat<T: Copy>(state: &State<T>) -> Array1<T> {
    state.h.iter().chain(state.c.iter().flatten()).copied().collect()
}

/// Within `tolerance` of the largest expected magnitude, or of 1.
#[track_caller]
pub fn assert_close<T: Copy + Into<f64>, D: Dimension>(
    actual: &Array<T, D>,
    expected: &Array<f64, D>,
    tolerance: f64,
    seed: u64,
) {
    assert_eq!(actual.shape(), expected.shape(), "seed {seed}");
    let scale = expected.fold(1.0f64, |most, value| most.max(value.abs()));
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let actual = actual.into();
        assert!(
            (actual - expected).abs() <= tolerance * scale,
            "seed {seed}: element {index} is {actual}, not {expected}"
        );
    }
}
