//! A seeded stack and batch, run on a GPU and by the oracle.

use fastrand::Rng;
use unpad::ndarray::{Array2, Array3, ArrayD, aview1, s};
use unpad::{Cell, Element, Form, Layout, Padding, Real, Stack, Weights};
use unpad_cuda::{Gpu, Rnn, State, Value};

use crate::oracle::{self, Carry};
use crate::random;

#[derive(Clone, Debug)]
pub struct Problem {
    pub cell: Cell,
    pub inputs: usize,
    pub hidden: usize,
    pub projection: Option<usize>,
    pub layers: usize,
    /// Whether each direction is reversed.
    pub directions: &'static [bool],
    pub bias: bool,
    pub peepholes: bool,
    pub state: bool,
    pub layout: Layout,
}

/// The output, h and c. Only an LSTM's c has elements.
pub type Answer = [ArrayD<f64>; 3];

pub fn narrow<T: Element>(value: f64) -> T {
    T::narrow(Real::from_f64(value))
}

pub fn widen<T: Element>(value: T) -> f64 {
    value.widen().into_f64()
}

/// The largest difference, which is NaN if any is.
pub fn distance(found: &ArrayD<f64>, expected: &ArrayD<f64>) -> f64 {
    assert_eq!(found.shape(), expected.shape());
    (found - expected).iter().map(|difference| difference.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// Ragged `rows` in `layout`.
pub fn arranged(rows: &Array2<f64>, layout: &Layout, padding: f64) -> ArrayD<f64> {
    unpad::rearrange(rows.view(), &layout.to_form(Form::Ragged).unwrap(), layout, Padding::Right(padding)).unwrap()
}

/// The oracle's ragged output for a ragged `input` with the lengths of `layout`. It advances the states.
pub fn run_oracle(
    stack: &Stack<f64>,
    input: &Array2<f64>,
    layout: &Layout,
    h: &mut Array3<f64>,
    c: &mut Array3<f64>,
) -> Array2<f64> {
    let mut output = Vec::new();
    for (sequence, ends) in layout.offsets().unwrap().windows(2).enumerate() {
        let part = |index| s![index, sequence, ..];
        let carry = |index: usize| Carry { h: h.slice(part(index)).to_vec(), c: c.slice(part(index)).to_vec() };
        let mut carries = Vec::from_iter((0..stack.weights().len()).map(carry));
        let rows = (ends[0]..ends[1]).map(|row| input.row(row).to_vec()).collect();
        output.extend(oracle::run(stack, &rows, &mut carries, &[]).concat());
        for (index, carry) in carries.iter().enumerate() {
            h.slice_mut(part(index)).assign(&aview1(&carry.h));
            c.slice_mut(part(index)).assign(&aview1(&carry.c));
        }
    }
    Array2::from_shape_vec((layout.tokens(), stack.output_size()), output).unwrap()
}

/// What a problem's seed makes. Every value is exact in the type that it was made for.
pub struct Data {
    pub stack: Stack<'static, f64>,
    /// `[tokens, inputs]`, ragged.
    pub input: Array2<f64>,
    h: Array3<f64>,
    c: Array3<f64>,
}

impl Problem {
    /// One bidirectional layer with biases and an initial state, on a ragged batch.
    pub fn new(cell: Cell, hidden: usize, lengths: &[usize]) -> Self {
        let (layout, directions) = (Layout::concatenated(lengths).unwrap(), &[false, true]);
        Self {
            cell,
            inputs: 5,
            hidden,
            projection: None,
            layers: 1,
            directions,
            bias: true,
            peepholes: false,
            state: true,
            layout,
        }
    }

    pub fn data<T: Element>(&self) -> Data {
        let (mut rng, rounded) = (Rng::with_seed(7), |value| widen(narrow::<T>(value)));
        let (rows, width) = (self.cell.gates() * self.hidden, self.projection.unwrap_or(self.hidden));
        let (count, weight) = (self.layers * self.directions.len(), |x| rounded(x / (self.hidden as f64).sqrt()));
        let weights = (0..count).map(|index| {
            let inputs = if index < self.directions.len() { self.inputs } else { self.directions.len() * width };
            let [weight_ih, weight_hh] = [inputs, width].map(|columns| random(&mut rng, (rows, columns), weight));
            let mut weights = Weights::new(self.cell, weight_ih, weight_hh);
            weights.reverse = self.directions[index % self.directions.len()];
            [weights.bias_ih, weights.bias_hh] =
                [self.bias; 2].map(|has| has.then(|| random(&mut rng, rows, rounded).into()));
            weights.weight_hr = self.projection.map(|width| random(&mut rng, (width, self.hidden), weight).into());
            weights.peepholes = self.peepholes.then(|| random(&mut rng, 3 * self.hidden, rounded).into());
            weights
        });
        let stack = Stack::new(weights.collect()).unwrap();
        let state = |x| if self.state { rounded(x) } else { 0.0 };
        let cells = if self.cell.gates() == 4 { self.hidden } else { 0 };
        let [h, c] = [width, cells].map(|width| random(&mut rng, (count, self.layout.batch(), width), state));
        Data { stack, input: random(&mut rng, (self.layout.tokens(), self.inputs), rounded), h, c }
    }

    pub fn expected(&self, data: &Data) -> Answer {
        let (mut h, mut c) = (data.h.clone(), data.c.clone());
        let output = run_oracle(&data.stack, &data.input, &self.layout, &mut h, &mut c);
        [arranged(&output, &self.layout, 0.0), h.into_dyn(), c.into_dyn()]
    }

    /// The input's padding is NaN.
    pub fn found<T: Element + Value>(&self, gpu: &Gpu, data: &Data) -> Answer {
        let rnn = Rnn::new(gpu, &data.stack, T::DTYPE).unwrap();
        let input = gpu.upload(&arranged(&data.input, &self.layout, f64::NAN).mapv(narrow::<T>)).unwrap();
        let [h, c] = [&data.h, &data.c].map(|part| gpu.upload(&part.mapv(|value| value as f32)).unwrap());
        let state = State { h, c: (self.cell.gates() == 4).then_some(c) };
        let (output, State { h, c }) = rnn.run(gpu, &input, &self.layout, self.state.then_some(&state)).unwrap();
        let part = |part| gpu.download::<f32>(&part).unwrap().mapv(f64::from);
        [gpu.download::<T>(&output).unwrap().mapv(widen), part(h), c.map_or(data.c.clone().into_dyn(), part)]
    }

    /// How far the GPU is from the oracle.
    pub fn error<T: Element + Value>(&self, gpu: &Gpu) -> f64 {
        let data = self.data::<T>();
        let (found, expected) = (self.found::<T>(gpu, &data), self.expected(&data));
        found.iter().zip(&expected).map(|(found, expected)| distance(found, expected)).max_by(f64::total_cmp).unwrap()
    }

    /// In f32.
    #[track_caller]
    pub fn check(&self, gpu: &Gpu) {
        let error = self.error::<f32>(gpu);
        assert!(error < 1e-5, "off by {error}: {self:?}");
    }
}
