//! A stack of recurrent layers whose weights are on a device.

use std::sync::Arc;

use unpad::half::{bf16, f16};
use unpad::ndarray::{CowArray, Dimension};
use unpad::{Cell, Layout, Real, Result, Stack};
use unpad_model::program::Signature;
use unpad_model::shapes::{self, check_stack, check_state};
use unpad_model::weights::key;
use unpad_model::{memory, refuse};

use crate::plan::{Plan, Plans, Purpose};
use crate::sweep::{Packed, Run, Sweep};
use crate::tensor::element;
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
}

/// [`Weights`], and what only a [`Stack`] can bring.
#[derive(Debug)]
struct Direction {
    weights: Weights,
    /// `[3 * H]`, of an LSTM.
    peepholes: Option<Tensor>,
}

impl Direction {
    fn options(&self) -> [Option<&Tensor>; 4] {
        let Weights { bias_ih, bias_hh, weight_hr, .. } = &self.weights;
        [bias_ih, bias_hh, weight_hr, &self.peepholes].map(Option::as_ref)
    }

    /// In the order of its program's parameters.
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.weights.weight_ih, &self.weights.weight_hh].into_iter().chain(self.options().into_iter().flatten())
    }

    fn shapes(&self) -> shapes::Direction<'_> {
        let Weights { cell, reverse, ref weight_ih, ref weight_hh, .. } = self.weights;
        shapes::Direction {
            cell,
            reverse,
            matrices: [weight_ih.shape(), weight_hh.shape()],
            options: self.options().map(|tensor| tensor.map(Tensor::shape)),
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

impl State {
    fn parts(&self) -> impl Iterator<Item = &Tensor> {
        std::iter::once(&self.h).chain(&self.c)
    }
}

/// RNN, LSTM or GRU layers, for inference in f32, f16 or bf16.
///
/// Every call reads the weights where they are, so it sees whatever was last written to them.
#[derive(Debug)]
pub struct Rnn {
    /// `[layers * directions]`
    weights: Vec<(Direction, Arc<Plan>)>,
    directions: usize,
    /// That of the first direction. All have its states.
    first: Signature,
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
        if stack.weights().is_empty() {
            refuse!(Unsupported, "the stack's cell is a program of its own, which `Scan` runs on CUDA.");
        }
        let copy = |weights: &unpad::Weights<T>| {
            let vector = |array: &Option<_>| array.as_ref().map(|array| upload(gpu, array, dtype)).transpose();
            let uploaded = Weights {
                cell: weights.cell,
                reverse: weights.reverse,
                weight_ih: upload(gpu, &weights.weight_ih, dtype)?,
                weight_hh: upload(gpu, &weights.weight_hh, dtype)?,
                bias_ih: vector(&weights.bias_ih)?,
                bias_hh: vector(&weights.bias_hh)?,
                weight_hr: weights.weight_hr.as_ref().map(|matrix| upload(gpu, matrix, dtype)).transpose()?,
            };
            Ok(Direction { weights: uploaded, peepholes: vector(&weights.peepholes)? })
        };
        let rnn = Self::from_directions(gpu, stack.weights().iter().map(copy).collect::<Result<_>>()?)?;
        let starts_from_zeros =
            stack.initial_state(1).is_ok_and(|state| state.h.iter().chain(state.c.iter().flatten()).all(T::is_zero));
        Ok(Self { origin: (!starts_from_zeros).then(|| stack.cast()).transpose()?, ..rnn })
    }

    /// From weights that are on the device already, `[layers * directions]`, by the rules of [`Stack::new`].
    pub fn from_weights(gpu: &Gpu, weights: Vec<Weights>) -> Result<Self> {
        Self::from_directions(gpu, weights.into_iter().map(|weights| Direction { weights, peepholes: None }).collect())
    }

    fn from_directions(gpu: &Gpu, weights: Vec<Direction>) -> Result<Self> {
        let shapes = Vec::from_iter(weights.iter().map(Direction::shapes));
        let directions = check_stack(&shapes, &key)?;
        let (first, dtype) = (shapes[0].signature(), weights[0].weights.weight_hh.dtype());
        let plan = |(index, one): (usize, &Direction)| {
            let signature = shapes[index].signature();
            for (tensor, (field, ..)) in one.tensors().zip(signature.parameters()) {
                let name = std::fmt::from_fn(|f| f.write_str(&key(field, index / directions, index % directions == 1)));
                gpu.expect_type(name, tensor, dtype)?;
            }
            Plans::of(&signature.program()?)?.get(Purpose::Run, dtype)
        };
        let plans = weights.iter().enumerate().map(plan).collect::<Result<Vec<_>>>()?;
        Ok(Self { weights: weights.into_iter().zip(plans).collect(), directions, first, origin: None })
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
        let (count, directions, width) = (self.weights.len(), self.directions, self.first.width());
        let dtype = self.weights[0].1.dtype;
        let shape = |width| [count, layout.batch(), width];
        let shapes = (shape(width), self.first.states().nth(1).map(|(_, width)| shape(width)));
        gpu.expect_here("the layer", &self.weights[0].0.weights.weight_hh)?;
        let stored = if state.is_none() { self.stored_state(gpu, layout.batch())? } else { None };
        let state = state.or(stored.as_ref());
        if let Some(state) = state {
            check_state(state.h.shape(), state.c.as_ref().map(Tensor::shape), shapes, "layers * directions, batch")?;
            state.parts().try_for_each(|part| gpu.expect_type("the state", part, DType::F32))?;
        }

        let run = Run::new(gpu, layout, None)?;
        let mut below = run.pack("the input", input, dtype, self.first.inputs)?;
        let c = shapes.1.map(|shape| gpu.allocate(&shape, DType::F32)).transpose()?;
        let last = State { h: gpu.allocate(&shapes.0, DType::F32)?, c };
        for (layer, weights) in self.weights.chunks(directions).enumerate() {
            let output = run.output(directions * width, dtype)?;
            let mut sweeps = Vec::from_iter(weights.iter().enumerate().map(|(side, (direction, plan))| {
                let mut sweep = Sweep::new(plan, direction.weights.reverse, false);
                sweep.parameters(direction.tensors()).inputs([below.tensor()]).output(0, &output, side * width);
                let own = |part: &Tensor| part.address() + (part.bytes() / count * (layer * directions + side)) as u64;
                for (index, part) in last.parts().enumerate() {
                    sweep.state(index, state.and_then(|state| state.parts().nth(index)).map_or(0, own), own(part));
                }
                sweep
            }));
            // SAFETY: the weights were checked when `self` was made, the input and the state above.
            unsafe { run.sweep(&mut sweeps, None) }?;
            below = Packed::Copy(output);
        }
        let Packed::Copy(output) = below else { unreachable!("there is a layer") };
        Ok((run.unpack(output)?, last))
    }
}
