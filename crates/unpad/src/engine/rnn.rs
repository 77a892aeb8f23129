//! A stack with its weights packed for inference.

use std::fmt;
use std::sync::Arc;

use half::f16;
use ndarray::{Array, ArrayViewMut, CowArray, Dimension, IxDyn};
use unpad_kernels::{Context, Direction, MAX_INTEGER_DEPTH, Mode};
use unpad_model::layout::Placement;

use super::layers::Run;
use super::state::StateMut;
use crate::error::refuse;
use crate::memory::filled;
use crate::{Activation, Batch, Element, Layout, Plan, Precision, Real, Result, Stack, State};

/// A prepared stack of recurrent layers that computes in `T`.
///
/// It is immutable, cheap to clone, and may be shared by any number of threads. On one CPU, a sequence's result
/// has the same bits whatever its batch, its layout and the number of threads.
#[derive(Clone)]
pub struct Rnn<T: 'static = f32> {
    stack: Arc<Stack<'static, T>>,
    /// `[layers * directions]`
    pub(super) directions: Arc<[Direction<'static, T>]>,
    precision: Precision,
    batch_first: bool,
}

/// What a stack makes of a batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output<E: Element, D: Dimension> {
    /// In the input's layout, with rows of [`Stack::output_size`]: forward, then reverse. Padding is zero.
    pub values: Array<E, D>,
    /// After each sequence's last step, which for a reverse direction is time 0.
    pub state: State<E::Compute>,
}

impl<E: Element, D: Dimension> Output<E, D> {
    /// Zeros in the shape of `batch` with rows of `width`, and the `state` to start from.
    pub(super) fn before(batch: &Batch<E, D>, stack: &Stack<E::Compute>, state: State<E::Compute>) -> Result<Self> {
        batch.layout.rows("the input", batch.values.view(), stack.input_size())?;
        let mut shape = batch.values.raw_dim();
        shape[batch.values.ndim() - 1] = stack.output_size();
        Ok(Self { values: filled(shape, E::default())?, state })
    }
}

impl<T: Real> Rnn<T> {
    /// Copies and packs the weights.
    pub fn new(stack: Stack<T>) -> Result<Self> {
        Self::packed(Arc::new(stack.cast()?), Precision::Full, false)
    }

    pub(crate) fn packed(stack: Arc<Stack<'static, T>>, precision: Precision, batch_first: bool) -> Result<Self> {
        if precision != Precision::Full && size_of::<T>() != size_of::<f32>() {
            refuse!(Unsupported, "weights kept as {} compute in f32, not in f64. Pass f32 input.", precision.name());
        }
        if precision == Precision::F16 {
            let arrays = (0..stack.layers.count()).flat_map(|index| stack.layers.parameters(index));
            let matrices = arrays.map(|(_, array)| array).filter(|array| array.ndim() == 2);
            let largest = matrices.fold(0.0, |most, matrix| matrix.fold(most, |most, w| w.into_f64().abs().max(most)));
            if largest > f16::MAX.to_f64() {
                refuse!(Unsupported, "a weight of {largest} is beyond the range of f16. Use bf16.");
            }
        }
        let borrowed = stack.borrowed::<T>(Mode::Run, false)?;
        let widest = borrowed.iter().map(Direction::depth).max().unwrap_or(0);
        if precision == Precision::Int8 && widest > MAX_INTEGER_DEPTH {
            refuse!(Unsupported, "a row of {widest} is too wide for 8-bit weights, which take {MAX_INTEGER_DEPTH}.");
        }
        let directions = borrowed.into_iter().enumerate().map(|(index, direction)| {
            // They belong to the first two parameters.
            let grids = stack.weights().get(index).and_then(crate::weights::grids).into_iter().flatten();
            let grids = grids.map_while(|grid| grid.scale.as_slice().zip(grid.zero_point.as_slice()));
            direction.packed(precision, &Vec::from_iter(grids))
        });
        let directions = directions.collect::<Result<_, _>>()?;
        Ok(Self { stack, directions, precision, batch_first })
    }

    /// Prepares what [`Stack::from_state_dict`] reads.
    pub fn from_state_dict<'a, K: AsRef<str>, A: Into<CowArray<'a, T, IxDyn>>>(
        weights: impl IntoIterator<Item = (K, A)>,
        prefix: &str,
        nonlinearity: Option<Activation>,
    ) -> Result<Self> {
        Self::new(Stack::from_state_dict(weights, prefix, nonlinearity)?)
    }

    /// The same layers with their matrices kept in `precision`. [`Rnn::stack`] keeps the exact ones.
    pub fn with_precision(&self, precision: Precision) -> Result<Self> {
        Self::packed(self.stack.clone(), precision, self.batch_first)
    }

    /// Gives states the batch as their first axis, as an ONNX node with `layout=1` has it.
    /// The axes of the input and the output are the [`Layout`]'s to say.
    pub fn with_batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// The same layers, computing in `U`.
    pub fn cast<U: Real>(&self) -> Result<Rnn<U>> {
        Rnn::packed(Arc::new(self.stack.cast()?), self.precision, self.batch_first)
    }

    /// Its weights and sizes.
    pub fn stack(&self) -> &Stack<'static, T> {
        &self.stack
    }

    /// How its matrices are kept.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Whether states have the batch as their first axis.
    pub fn is_batch_first(&self) -> bool {
        self.batch_first
    }

    /// A state of zeros for `batch` sequences.
    pub fn zero_state(&self, batch: usize) -> Result<State<T>> {
        State::zeros(&self.stack, batch, self.batch_first)
    }

    /// As [`Stack::initial_state`], with this layer's order of axes.
    pub fn initial_state(&self, batch: usize) -> Result<State<T>> {
        State::initial(&self.stack, batch, self.batch_first)
    }

    /// How each layer would share `layout` among the threads now allowed.
    pub fn plan(&self, layout: &Layout) -> Vec<Plan> {
        let layers = self.directions.chunks(self.stack.directions());
        Context::with_current(|context| {
            let plan =
                |layer: &[_]| unpad_kernels::Plan::new(context, layout.schedule(), &layer[0], layer.len(), false);
            layers.map(|layer| Plan::of(&plan(layer))).collect()
        })
    }

    /// Runs `batch` from `state`, or from [`Rnn::initial_state`]. A sequence of length 0 keeps its initial state.
    pub fn run<E, D>(&self, batch: Batch<E, D>, state: Option<&State<T>>) -> Result<Output<E, D>>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        let state = State::starting_from(state, &self.stack, batch.layout.batch(), self.batch_first)?;
        let mut output = Output::before(&batch, &self.stack, state)?;
        self.run_into(batch, output.values.view_mut(), &mut output.state)?;
        Ok(output)
    }

    /// As [`Rnn::run`], but overwrites `output` and advances `state` in place.
    ///
    /// Refused arguments change neither. A call that is interrupted or runs out of memory leaves both unspecified.
    pub fn run_into<E, D>(&self, batch: Batch<E, D>, output: ArrayViewMut<E, D>, state: &mut State<T>) -> Result<()>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        // The input first: if its axes are the wrong way round, that is the cause to name.
        batch.layout.rows("the input", batch.values.view(), self.stack.input_size())?;
        let state = state.checked(&self.stack, batch.layout.batch(), self.batch_first)?;
        self.pass(state).batch(&batch, self.stack.input_size(), output)
    }

    /// As [`Rnn::run_into`], with an output for each direction, whose rows are as wide as one direction's.
    /// With no outputs at all, only `state` is computed.
    pub fn run_by_direction<E, D>(
        &self,
        batch: Batch<E, D>,
        outputs: &mut [ArrayViewMut<E, D>],
        state: &mut State<T>,
    ) -> Result<()>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        let (given, directions) = (outputs.len(), self.stack.directions());
        if given != 0 && given != directions {
            refuse!(
                Shape,
                "there are {given} outputs, but there must be none, or {directions}: one for each direction."
            );
        }
        batch.layout.rows("the input", batch.values.view(), self.stack.input_size())?;
        let state = state.checked(&self.stack, batch.layout.batch(), self.batch_first)?;
        self.pass(state).by_direction(&batch, self.stack.input_size(), outputs)
    }

    pub(super) fn pass<'a>(&'a self, state: StateMut<'a, T>) -> Run<'a, T> {
        Run { directions: &self.directions, per_layer: self.stack.directions(), state, tape: None }
    }
}

impl<T: Real> fmt::Debug for Rnn<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rnn")
            .field("cell", &self.stack.weights().first().map(|weights| weights.cell))
            .field("input_size", &self.stack.input_size())
            .field("hidden_size", &self.stack.hidden_size())
            .field("layers", &self.stack.layers())
            .field("directions", &self.stack.directions())
            .finish_non_exhaustive()
    }
}
