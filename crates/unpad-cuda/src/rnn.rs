//! A stack of recurrent layers whose weights are on a device.

use unpad::half::{bf16, f16};
use unpad::ndarray::{CowArray, Dimension};
use unpad::{Cell, Layout, Real, Result, Stack};
use unpad_model::{memory, refuse};

use crate::sweep::cell::Formulas;
use crate::sweep::{Direction, Run, Sweep, address, element};
use crate::{DType, Gpu, Tensor};

/// One direction of one layer, with the shapes of [`unpad::Weights`], all in one type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Weights {
    /// What a step computes.
    pub cell: Cell,
    /// Runs from each sequence's last step to its first.
    pub reverse: bool,
    /// `[G * H, inputs]`
    pub weight_ih: Tensor,
    /// `[G * H, P]`
    pub weight_hh: Tensor,
    /// `[G * H]`
    pub bias_ih: Option<Tensor>,
    /// `[G * H]`
    pub bias_hh: Option<Tensor>,
    /// `[P, H]`: an LSTM's projection.
    pub weight_hr: Option<Tensor>,
}

impl Weights {
    /// A forward direction with no bias. Set the other fields afterwards.
    pub fn new(cell: Cell, weight_ih: Tensor, weight_hh: Tensor) -> Self {
        Self { cell, reverse: false, weight_ih, weight_hh, bias_ih: None, bias_hh: None, weight_hr: None }
    }

    /// `H` and `P`, as `weight_hh` has them.
    pub(crate) fn sizes(&self, key: &str) -> Result<(usize, usize)> {
        match (self.weight_hh.shape(), self.cell.gates()) {
            (&[rows, width], gates) if rows >= gates && width > 0 => Ok((rows / gates, width)),
            (shape, gates) => {
                refuse!(Weights, "{key} has shape {shape:?}, but needs at least one column and {gates} rows.")
            }
        }
    }
}

/// What a stack carries from step to step. It is f32 whatever the layers' type, and in the caller's order.
#[derive(Debug)]
pub struct State {
    /// `[layers * directions, batch, P]`
    pub h: Tensor,
    /// `[layers * directions, batch, H]`, for an LSTM only.
    pub c: Option<Tensor>,
}

/// RNN, LSTM or GRU layers, for inference in f32, f16 or bf16.
///
/// Every call reads the weights where they are, so it sees whatever was last written to them.
#[derive(Debug)]
pub struct Rnn {
    /// `[layers * directions]`
    weights: Vec<(Weights, Formulas)>,
    directions: usize,
    dtype: DType,
    inputs: usize,
    hidden: usize,
    width: usize,
    /// The stack that it was made from, if that does not start from zeros.
    origin: Option<Stack<'static, f32>>,
}

/// `array` on the device, rounded to `dtype`.
fn upload<T: Real, D: Dimension>(gpu: &Gpu, array: &CowArray<T, D>, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::F16 => gpu.upload_owned(memory::mapped(array.view(), |value| f16::from_f64(value.into_f64()))?),
        DType::BF16 => gpu.upload_owned(memory::mapped(array.view(), |value| bf16::from_f64(value.into_f64()))?),
        _ => gpu.upload_owned(memory::mapped(array.view(), |value| value.into_f64() as f32)?),
    }
}

impl Rnn {
    /// A copy of `stack` on the device, in the type `dtype`.
    pub fn new<T: Real>(gpu: &Gpu, stack: &Stack<T>, dtype: DType) -> Result<Self> {
        element(dtype)?;
        let copy = |weights: &unpad::Weights<T>| {
            if weights.peepholes.is_some() {
                refuse!(Unsupported, "an LSTM with peepholes is not served on CUDA.");
            }
            Ok(Weights {
                cell: weights.cell,
                reverse: weights.reverse,
                weight_ih: upload(gpu, &weights.weight_ih, dtype)?,
                weight_hh: upload(gpu, &weights.weight_hh, dtype)?,
                bias_ih: weights.bias_ih.as_ref().map(|bias| upload(gpu, bias, dtype)).transpose()?,
                bias_hh: weights.bias_hh.as_ref().map(|bias| upload(gpu, bias, dtype)).transpose()?,
                weight_hr: weights.weight_hr.as_ref().map(|matrix| upload(gpu, matrix, dtype)).transpose()?,
            })
        };
        let rnn = Self::from_weights(gpu, stack.weights().iter().map(copy).collect::<Result<_>>()?)?;
        let starts_from_zeros =
            stack.initial_state(1).is_ok_and(|state| state.h.iter().chain(state.c.iter().flatten()).all(T::is_zero));
        Ok(Self { origin: (!starts_from_zeros).then(|| stack.cast()).transpose()?, ..rnn })
    }

    /// From weights that are on the device already, `[layers * directions]`, by the rules of [`Stack::new`].
    pub fn from_weights(gpu: &Gpu, weights: Vec<Weights>) -> Result<Self> {
        let Some(first) = weights.first() else { refuse!(Weights, "a stack needs at least one layer.") };
        let directions = 1 + usize::from(!first.reverse && weights.get(1).is_some_and(|second| second.reverse));
        let ((hidden, width), dtype, gates) =
            (first.sizes("weight_hh_l0")?, first.weight_hh.dtype(), first.cell.gates());
        let inputs = first.weight_ih.shape().last().copied().unwrap_or(0);
        element(dtype)?;
        for index in 0..weights.len().next_multiple_of(directions) {
            let (layer, side) = (index / directions, index % directions);
            let alike = |one: &&Weights| one.reverse == weights[side].reverse && one.cell.gates() == gates;
            let Some(one) = weights.get(index).filter(alike) else {
                refuse!(Weights, "layer {layer} does not have the directions and the kind of cell of layer 0.");
            };
            let key = |field: &str| format!("{field}_l{layer}{}", ["", "_reverse"][side]);
            if one.weight_hr.is_some() && gates != 4 {
                refuse!(Weights, "{} is given, but only an LSTM has it.", key("weight_hr"));
            }
            if one.weight_hr.is_none() && width != hidden {
                let (key, shape) = (key("weight_hh"), one.weight_hh.shape());
                refuse!(
                    Weights,
                    "{key} has shape {shape:?}, but with no projection must be {:?}.",
                    [gates * hidden, hidden]
                );
            }
            let (rows, inputs) = (gates * hidden, if layer == 0 { inputs } else { directions * width });
            let expected: [(&str, Option<&Tensor>, &[usize]); 5] = [
                ("weight_hh", Some(&one.weight_hh), &[rows, width]),
                ("weight_ih", Some(&one.weight_ih), &[rows, inputs]),
                ("bias_ih", one.bias_ih.as_ref(), &[rows]),
                ("bias_hh", one.bias_hh.as_ref(), &[rows]),
                ("weight_hr", one.weight_hr.as_ref(), &[width, hidden]),
            ];
            for (field, tensor, shape) in expected {
                tensor.map(|tensor| gpu.expect(&key(field), tensor, dtype, shape)).transpose()?;
            }
        }
        let weights = weights.into_iter().map(|one| Formulas::new(one.cell).map(|cell| (one, cell)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, directions, dtype, inputs, hidden, width, origin: None })
    }

    /// The state that its file stores for `batch` sequences, or `None` for zeros.
    fn stored_state(&self, gpu: &Gpu, batch: usize) -> Result<Option<State>> {
        let Some(stack) = &self.origin else { return Ok(None) };
        let unpad::State { h, c } = stack.initial_state(batch)?;
        Ok(Some(State { h: gpu.upload_owned(h)?, c: c.map(|c| gpu.upload_owned(c)).transpose()? }))
    }

    /// Runs the batch `input`, whose rows are `layout`'s, from `state` or else from [`Stack::initial_state`].
    ///
    /// The output has the input's form and type, rows of `directions * P`, and zeros for padding.
    /// A sequence of length 0 keeps its state.
    pub fn run(&self, gpu: &Gpu, input: &Tensor, layout: &Layout, state: Option<&State>) -> Result<(Tensor, State)> {
        let Self { directions, dtype, hidden, width, .. } = *self;
        let (first, batch) = (&self.weights[0].0, layout.batch());
        let (h_shape, c_shape) = ([self.weights.len(), batch, width], [self.weights.len(), batch, hidden]);
        let lstm = matches!(first.cell, Cell::Lstm(_));
        gpu.expect_here("the layer", &first.weight_hh)?;
        Run::check(gpu, "the input", input, dtype, layout, self.inputs)?;
        let stored = if state.is_none() { self.stored_state(gpu, batch)? } else { None };
        let state = state.or(stored.as_ref());
        if let Some(State { h, c }) = state {
            gpu.expect("the state h", h, DType::F32, &h_shape)?;
            match c {
                Some(c) if lstm => gpu.expect("the state c", c, DType::F32, &c_shape)?,
                Some(_) => refuse!(Argument, "the state has a c, but only an LSTM takes one."),
                None if lstm => refuse!(Argument, "the state has no c, but an LSTM needs one."),
                None => {}
            }
        }

        let run = Run::new(gpu, dtype, layout)?;
        let c = lstm.then(|| gpu.allocate(&c_shape, DType::F32)).transpose()?;
        let last_state = State { h: gpu.allocate(&h_shape, DType::F32)?, c };
        // The part of a state that belongs to the direction with this index.
        let part = |tensor: Option<&Tensor>, index: usize| {
            tensor.map_or(0, |tensor| tensor.address() + (tensor.bytes() / self.weights.len() * index) as u64)
        };
        let mut below = run.unpad(input)?;
        for (layer, weights) in self.weights.chunks(directions).enumerate() {
            let last = (layer + 1) * directions == self.weights.len();
            let output = run.output(directions * width, last)?;
            let mut sides = Vec::from_iter(weights.iter().enumerate().map(|(side, (weights, cell))| {
                let index = layer * directions + side;
                let sweep = Sweep {
                    reverse: weights.reverse.into(),
                    gates: 0,
                    weight_hh: weights.weight_hh.address(),
                    bias_ih: address(weights.bias_ih.as_ref()),
                    bias_hh: address(weights.bias_hh.as_ref()),
                    initial_h: part(state.map(|state| &state.h), index),
                    initial_c: part(state.and_then(|state| state.c.as_ref()), index),
                    final_h: part(Some(&last_state.h), index),
                    final_c: part(last_state.c.as_ref(), index),
                    output: output.address() + (side * width * dtype.size()) as u64,
                    output_width: (directions * width) as i64,
                };
                let inputs = vec![(below.as_ref().unwrap_or(input), &weights.weight_ih)];
                Direction { cell, hidden, width, inputs, weight_hr: weights.weight_hr.as_ref(), sweep }
            }));
            // SAFETY: the weights were checked when `self` was made, the input and the state above.
            unsafe { run.layer(&mut sides, last) }?;
            below = Some(output);
        }
        Ok((below.expect("there is a layer"), last_state))
    }
}
