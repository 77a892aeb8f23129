//! `unpad::Stack`, on weights that PyTorch owns. Every call borrows them afresh, so none is ever stale.

use std::borrow::Cow;

use numpy::PyReadonlyArrayDyn;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use unpad::ndarray::{Array3, ArrayBase, Axis, CowArray, Dimension, IxDyn, RawData};
use unpad::{Activation, Batch, Cell, Gradients, InPlace, Stack, State, TapeView, Weights};
use unpad_model::layout::Placement;
use unpad_model::memory::{mapped, row_major};

use crate::convert::*;
use crate::layout::Layout;
use crate::rnn::Rnn;
use crate::tensor::{Compute, Float, NewTensor, Tensor, Weight, by_weights, precision};

/// PyTorch's `mode`, the layers and the directions.
#[derive(FromPyObject)]
pub struct Structure(PyBackedStr, usize, usize);

/// The cell, whether it runs in reverse, `weight_ih` and `weight_hh`, and `bias_ih`, `bias_hh` and `weight_hr`.
pub type Direction<W> = (Cell, bool, [W; 2], [Option<W>; 3]);

/// The structure, the layout, the resets, and whether products round their operands to bf16.
///
/// Without a layout the call is a cell's: its tensors lack their first axis.
#[derive(FromPyObject)]
pub struct Run<'py>(Structure, Option<Bound<'py, Layout>>, Option<PyReadonlyArrayDyn<'py, bool>>, bool);

impl Structure {
    /// PyTorch's flat list of weights, or of something for each, by direction.
    pub fn directions<W>(&self, weights: Vec<W>) -> PyResult<impl Iterator<Item = Direction<W>> + use<W>> {
        let &Self(ref mode, layers, directions) = self;
        let cell = match &**mode {
            "LSTM" => Cell::lstm(),
            "GRU" => Cell::gru(),
            "RNN_TANH" => Cell::simple(Activation::Tanh),
            "RNN_RELU" => Cell::simple(Activation::Relu),
            _ => return Err(PyValueError::new_err(format!("the mode {:?} is not one of PyTorch's.", &**mode))),
        };
        let count = layers.saturating_mul(directions);
        let fits = |each: &usize| count.checked_mul(*each) == Some(weights.len());
        let Some(each) = (2..=5).find(fits) else {
            return Err(PyValueError::new_err(format!("{} weights cannot be those of {count} cells.", weights.len())));
        };
        let mut weights = weights.into_iter();
        Ok((0..count).map(move |index| {
            let matrices = [(); 2].map(|()| weights.next().expect("counted above"));
            let options = [each >= 4, each >= 4, each % 2 == 1].map(|has| if has { weights.next() } else { None });
            (cell, index % directions == 1, matrices, options)
        }))
    }

    fn stack<'a, W: Weight>(&self, tensors: &'a [Tensor]) -> PyResult<Stack<'a, W>> {
        self.stack_of(tensors.iter().map(W::of).collect::<PyResult<_>>()?)
    }

    fn stack_of<'a, W: Weight>(&self, arrays: Vec<CowArray<'a, W, IxDyn>>) -> PyResult<Stack<'a, W>> {
        fn values<W: Weight, D: Dimension>(array: CowArray<W, IxDyn>) -> PyResult<CowArray<W, D>> {
            ranked("a weight", array)
        }
        let all = self.directions(arrays)?.map(|(cell, reverse, [ih, hh], [bias_ih, bias_hh, hr])| {
            let mut weights = Weights::of_elements(cell, values(ih)?, values(hh)?);
            weights.reverse = reverse;
            weights.bias_ih = bias_ih.map(values).transpose()?;
            weights.bias_hh = bias_hh.map(values).transpose()?;
            weights.weight_hr = hr.map(values).transpose()?;
            Ok(weights)
        });
        Stack::of_elements(all.collect::<PyResult<_>>()?).raise()
    }
}

/// Where a call's weights are.
enum Source<'a, 'w, T: 'static, W> {
    Frozen(&'a unpad::Rnn<T>),
    Borrowed(InPlace<'a, 'w, W>),
}

/// A [`Run`] on an input.
struct Opened<'a> {
    layout: Cow<'a, unpad::Layout>,
    is_cell: bool,
}

impl<'a> Opened<'a> {
    fn new(run: &'a Run, x: &Tensor) -> PyResult<Self> {
        let layout = match (&run.1, x.shape()) {
            (Some(layout), _) => Cow::Borrowed(&layout.get().0),
            (None, &[batch, _]) => Cow::Owned(unpad::Layout::of_padded::<usize>(&[1, batch], false, None).raise()?),
            (None, shape) => return Err(PyValueError::new_err(format!("a cell's input has shape {shape:?}."))),
        };
        Ok(Self { layout, is_cell: run.1.is_none() })
    }

    /// `array` with the first axis that a cell's tensors lack.
    fn whole<S: RawData>(&self, array: ArrayBase<S, IxDyn>) -> ArrayBase<S, IxDyn> {
        if self.is_cell { array.insert_axis(Axis(0)) } else { array }
    }

    /// A `state` of zeros, with a copy of each of the `parts` that is given in its place.
    fn state<'t, T: Compute>(
        &self,
        mut state: State<T>,
        parts: impl ExactSizeIterator<Item = Option<&'t Tensor<'t>>>,
    ) -> PyResult<State<T>> {
        if parts.len() != 0 && parts.len() != 1 + usize::from(state.c.is_some()) {
            return Err(PyValueError::new_err(format!("the state cannot have {} parts.", parts.len())));
        }
        for (own, given) in std::iter::once(&mut state.h).chain(&mut state.c).zip(parts) {
            if let Some(given) = given {
                let values = given.values()?;
                *own = mapped(ranked("the state", self.whole(values.view()))?, |value| value).raise()?;
            }
        }
        Ok(state)
    }

    fn state_tensors<T: Compute>(&self, state: State<T>) -> impl Iterator<Item = NewTensor<T>> {
        std::iter::once(state.h).chain(state.c).map(|part: Array3<T>| {
            let shape = part.raw_dim();
            NewTensor::from_array(part, &shape.slice()[usize::from(self.is_cell)..])
        })
    }
}

/// The numbers that a tape has for each token. Only the shapes of the `weights` and their type are read.
#[pyfunction]
pub fn tape_width(structure: Structure, weights: Vec<AnyArray>) -> PyResult<usize> {
    fn width<T: Compute + Weight + numpy::Element>(structure: &Structure, weights: &[AnyArray]) -> PyResult<usize> {
        let arrays = weights.iter().map(read::<T>).collect::<PyResult<Vec<_>>>()?;
        let stack = structure.stack_of(arrays.iter().map(|array| array.as_array().into()).collect())?;
        stack.tape_len(&unpad::Layout::concatenated(&[1]).raise()?).raise()
    }
    if weights.iter().any(is_f64) { width::<f64>(&structure, &weights) } else { width::<f32>(&structure, &weights) }
}

/// The output unless the call is a cell's, the final state's parts, and the tape if `record`.
///
/// The tape is filled up with zeros to `record` numbers, if it has fewer.
/// `frozen` is the same weights, packed. The tensors may only differ in type under `autocast`.
#[pyfunction]
#[allow(clippy::too_many_arguments, reason = "Python takes longer to group them than a small call takes")]
pub fn forward<'py>(
    py: Python<'py>,
    run: Run,
    x: Tensor,
    state: Vec<Tensor>,
    weights: Vec<Tensor>,
    frozen: Option<&Rnn>,
    record: Option<usize>,
    autocast: bool,
    threads: usize,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let floats = || state.iter().chain(&weights).map(|tensor| tensor.float);
    if !autocast && floats().any(|float| float != x.float) {
        return Err(PyBufferError::new_err("the tensors differ in dtype"));
    }
    let opened = Opened::new(&run, &x)?;
    by_weights!(floats().fold(x.float, Float::promoted) == Float::F64, weights, T, W => {
        let stack;
        let source = match frozen {
            Some(rnn) if record.is_none() => Source::Frozen(rnn.computing_in::<T>()?),
            _ => {
                stack = run.0.stack::<W>(&weights)?;
                Source::Borrowed(stack.in_place().with_precision(precision(run.3)).raise()?)
            }
        };
        let (zeros, width) = match &source {
            Source::Frozen(rnn) => (rnn.zero_state(opened.layout.batch()), rnn.stack().output_size()),
            Source::Borrowed(stack) => (stack.zero_state(opened.layout.batch()), stack.output_size()),
        };
        let values = x.values::<T>()?;
        let batch = Batch::new(opened.whole(values.view()), &opened.layout);
        let batch = run.2.iter().fold(batch, |batch, mask| batch.with_resets(mask.as_array()));
        let mut last = opened.state(zeros.raise()?, state.iter().map(Some))?;
        let mut output = NewTensor::<T>::new(&Vec::from_iter(opened.layout.leading_axes().chain([width])))?;
        let rows = output.view_mut();
        let used = match &source {
            Source::Borrowed(stack) if record.is_some() => stack.tape_len(&opened.layout).raise()?,
            _ => 0,
        };
        let mut tape = record.map(|least| NewTensor::<T>::new(&[used.max(least)])).transpose()?;
        if let Some(tape) = &mut tape {
            tape[used..].fill(T::default());
        }
        released(py, || {
            on_threads(Some(threads), || match (&source, &mut tape) {
                (Source::Frozen(rnn), _) => rnn.run_into(batch, rows, &mut last),
                (Source::Borrowed(stack), Some(tape)) => stack.record_onto(batch, rows, &mut last, &mut tape[..used]),
                (Source::Borrowed(stack), None) => stack.run_into(batch, rows, &mut last),
            })
        })?;

        let mut results = Vec::with_capacity(4);
        if !opened.is_cell {
            results.push(output.finish(py, x.float)?);
        }
        for (index, part) in opened.state_tensors(last).enumerate() {
            // Under autocast a state may be wider than the input. Rounded, it would lose small changes between calls.
            results.push(part.finish(py, state.get(index).map_or(x.float, |given| given.float.promoted(x.float)))?);
        }
        if let Some(tape) = tape {
            results.push(tape.finish(py, T::FLOAT)?);
        }
        Ok(results)
    })
}

/// The gradients of `x`, the initial state's parts if it had any, and the weights, in the type of the arithmetic.
///
/// `wanted` says which to compute. `incoming` has the gradients of what [`forward`] returned, apart from the tape.
#[pyfunction]
#[allow(clippy::too_many_arguments, reason = "as for `forward`")]
pub fn backward<'py>(
    py: Python<'py>,
    run: Run,
    tape: Tensor,
    x: Tensor,
    weights: Vec<Tensor>,
    incoming: Vec<Option<Tensor>>,
    wanted: (bool, Vec<bool>, Vec<bool>),
    threads: usize,
) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
    let opened = Opened::new(&run, &x)?;
    let (wants_x, wants_state, wants_weights) = wanted;
    let (from_output, from_state) = incoming.split_at(usize::from(!opened.is_cell).min(incoming.len()));
    by_weights!(tape.float == Float::F64, weights, T, W => {
        // A hook on saved tensors may have returned any strides.
        let tape = row_major(tape.values::<T>()?).raise()?;
        let tape = TapeView::new(tape.as_slice().expect("row-major"), &opened.layout);
        let tape = run.2.iter().fold(tape, |tape, mask| tape.with_resets(mask.as_array()));
        let stack = run.0.stack::<W>(&weights)?;
        let stack = stack.in_place().with_precision(precision(run.3)).raise()?;
        let values = wants_weights.contains(&true).then(|| x.values::<T>()).transpose()?;
        let from_output = from_output.iter().flatten().next().map(Tensor::values::<T>).transpose()?;
        let zeros = stack.zero_state(opened.layout.batch()).raise()?;
        let from_state = opened.state(zeros, from_state.iter().map(Option::as_ref))?;

        let room = |tensor: &Tensor, is_wanted: bool| is_wanted.then(|| NewTensor::<T>::new(tensor.shape())).transpose();
        let mut to_x = room(&x, wants_x)?;
        let to_weights = weights.iter().zip(wants_weights).map(|(weight, is_wanted)| room(weight, is_wanted));
        let mut to_weights = to_weights.collect::<PyResult<Vec<_>>>()?;
        let mut gradients = Gradients {
            input: to_x.as_mut().map(|to_x| opened.whole(to_x.view_mut())),
            state: wants_state.contains(&true).then(|| stack.zero_state(0)).transpose().raise()?,
            parameters: to_weights.iter_mut().map(|to| to.as_mut().map(NewTensor::view_mut)).collect(),
        };
        let input = values.as_ref().map(|values| opened.whole(values.view()));
        let from_output = from_output.as_ref().map(|rows| rows.view());
        released(py, || {
            on_threads(Some(threads), || {
                stack.backward_from(tape, input, from_output, Some(&from_state), &mut gradients)
            })
        })?;

        let mut parts = gradients.state.into_iter().flat_map(|state| opened.state_tensors(state));
        let to_state = wants_state.iter().map(|&is_wanted| parts.next().filter(|_| is_wanted));
        let all = std::iter::once(to_x).chain(to_state).chain(to_weights);
        all.map(|gradient| gradient.map(|gradient| gradient.finish(py, T::FLOAT)).transpose()).collect()
    })
}
