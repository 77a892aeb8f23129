//! `unpad::Scan`, on tensors that PyTorch owns.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unpad::ndarray::{ArrayView2, ArrayViewD, ArrayViewMut2, CowArray, IxDyn};
use unpad::{Element, Scan, ScanInputs};
use unpad_model::layout::Placement;
use unpad_model::memory::row_major;
use unpad_model::program::{Description, description};

use crate::convert::*;
use crate::layout::Layout;
use crate::program::Program;
use crate::tensor::{Compute, Float, NewTensor, Tensor, Weight, by_weights, precision};

/// The program, the layout, and whether it runs in reverse, computes in f64, and rounds its products' operands to bf16.
#[derive(FromPyObject)]
pub struct Run<'py>(Bound<'py, Program>, Bound<'py, Layout>, bool, bool, bool);

/// Something for each of a program's arrays.
struct Parts<'a, A> {
    parameters: &'a [A],
    inputs: &'a [A],
    given: &'a [A],
    states: &'a [A],
}

impl<'a, A> Parts<'a, A> {
    fn new(program: &Description, all: &'a [A]) -> PyResult<Self> {
        let count = program.parameters.len() + program.inputs.len() + program.given.len() + program.states.len();
        if all.len() != count {
            return Err(PyValueError::new_err(format!("the program has {count} arrays, but {} are given.", all.len())));
        }
        let (parameters, rest) = all.split_at(program.parameters.len());
        let (inputs, rest) = rest.split_at(program.inputs.len());
        let (given, states) = rest.split_at(program.given.len());
        Ok(Self { parameters, inputs, given, states })
    }
}

impl Run<'_> {
    fn description(&self) -> &Description {
        description(&self.0.get().0)
    }

    fn layout(&self) -> &unpad::Layout {
        &self.1.get().0
    }

    /// A tensor of rows of this `width`, arranged as the layout says.
    fn new_rows<T: Compute>(&self, width: usize) -> PyResult<NewTensor<T>> {
        NewTensor::new(&Vec::from_iter(self.layout().leading_axes().chain([width])))
    }

    /// Gives `work` the scan over `tensors`, and its inputs.
    fn open<T: Compute, W: Weight + Element<Compute = T>, R>(
        &self,
        tensors: &Parts<Tensor>,
        work: impl FnOnce(&Scan<W>, &ScanInputs<T>) -> PyResult<R>,
    ) -> PyResult<R> {
        let parameters = all(tensors.parameters, W::of)?;
        let scan = Scan::new(&self.0.get().0, &views(&parameters)).raise()?;
        let scan = scan.reversed(self.2).with_precision(precision(self.4)).raise()?;
        let inputs = all(tensors.inputs, Tensor::values::<T>)?;
        let given = all(tensors.given, Tensor::values::<T>)?;
        let given: Vec<ArrayView2<T>> = all(&given, |rows| ranked("a tensor of the sequences", rows.view()))?;
        let inputs = views(&inputs);
        work(&scan, &ScanInputs::new(self.layout(), &inputs, &given))
    }

    /// The states, as copies of `given`, where `None` is zero.
    fn new_states<'t, T: Compute>(
        &self,
        given: impl Iterator<Item = Option<&'t Tensor<'t>>>,
    ) -> PyResult<Vec<NewTensor<T>>> {
        let states = self.description().states.iter().zip(given).map(|(port, given)| {
            let shape = [self.layout().batch(), port.width];
            let mut state = NewTensor::new(&shape)?;
            match given {
                None => state.fill(T::default()),
                Some(given) if given.shape() == shape => state.view_mut().assign(&given.values::<T>()?),
                Some(given) => {
                    let message = format!("{} has shape {:?}, but must have {shape:?}.", port.name, given.shape());
                    return Err(PyValueError::new_err(message));
                }
            }
            Ok(state)
        });
        states.collect()
    }
}

fn all<'a, A, B>(items: &'a [A], convert: impl FnMut(&'a A) -> PyResult<B>) -> PyResult<Vec<B>> {
    items.iter().map(convert).collect()
}

fn views<'a, T>(arrays: &'a [CowArray<T, IxDyn>]) -> Vec<ArrayViewD<'a, T>> {
    arrays.iter().map(|array| array.view()).collect()
}

fn matrix<T: Compute>(tensor: &mut NewTensor<T>) -> PyResult<ArrayViewMut2<'_, T>> {
    ranked("a tensor of the sequences", tensor.view_mut())
}

/// The final states, the outputs, and the tape if `record`, in the type of the arithmetic.
///
/// `tensors` are the program's parameters, inputs, given and initial states.
#[pyfunction]
pub fn scan_forward<'py>(
    py: Python<'py>,
    run: Run,
    tensors: Vec<Tensor>,
    record: bool,
    threads: usize,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let tensors = Parts::new(run.description(), &tensors)?;
    by_weights!(run.3, tensors.parameters, T, W => run.open::<T, W, _>(&tensors, |scan, inputs| {
        let mut states = run.new_states::<T>(tensors.states.iter().map(Some))?;
        let mut outputs = all(&run.description().outputs, |port| run.new_rows::<T>(port.width))?;
        let mut tape = record.then(|| NewTensor::<T>::new(&[scan.tape_len(run.layout()).raise()?])).transpose()?;

        let mut state_rows = states.iter_mut().map(matrix).collect::<PyResult<Vec<_>>>()?;
        let mut output_rows = Vec::from_iter(outputs.iter_mut().map(NewTensor::view_mut));
        let sweep = || scan.forward(inputs, &mut state_rows, &mut output_rows, tape.as_deref_mut());
        released(py, || on_threads(Some(threads), sweep))?;
        states.into_iter().chain(outputs).chain(tape).map(|tensor| tensor.finish(py, T::FLOAT)).collect()
    }))
}

/// The gradients of the `tensors` that are `wanted`, from those of the final states and the outputs.
#[pyfunction]
pub fn scan_backward<'py>(
    py: Python<'py>,
    run: Run,
    tensors: Vec<Tensor>,
    tape: Tensor,
    incoming: Vec<Option<Tensor>>,
    wanted: Vec<bool>,
    threads: usize,
) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
    let (tensors, wanted) = (Parts::new(run.description(), &tensors)?, Parts::new(run.description(), &wanted)?);
    let Some((from_states, from_outputs)) = incoming.split_at_checked(tensors.states.len()) else {
        return Err(PyValueError::new_err(format!("{} gradients are too few for the states.", incoming.len())));
    };
    by_weights!(run.3, tensors.parameters, T, W => run.open::<T, W, _>(&tensors, |scan, inputs| {
        // A hook on saved tensors may have returned any strides.
        let tape = row_major(tape.values::<T>()?).raise()?;
        let tape = tape.as_slice().expect("row-major");
        let from_outputs = all(from_outputs, |rows| rows.as_ref().map(Tensor::values::<T>).transpose())?;
        let from_outputs = Vec::from_iter(from_outputs.iter().map(|rows| rows.as_ref().map(|rows| rows.view())));
        let mut states = run.new_states::<T>(from_states.iter().map(Option::as_ref))?;

        let room = |tensors: &[Tensor], wanted: &[bool]| -> PyResult<Vec<Option<NewTensor<T>>>> {
            let pairs = tensors.iter().zip(wanted);
            pairs.map(|(tensor, is_wanted)| is_wanted.then(|| NewTensor::new(tensor.shape())).transpose()).collect()
        };
        let mut to_parameters = room(tensors.parameters, wanted.parameters)?;
        let mut to_inputs = room(tensors.inputs, wanted.inputs)?;
        let mut to_given = room(tensors.given, wanted.given)?;
        let mut gradients = scan.gradients();
        gradients.parameters = to_parameters.iter_mut().map(|to| to.as_mut().map(NewTensor::view_mut)).collect();
        gradients.inputs = to_inputs.iter_mut().map(|to| to.as_mut().map(NewTensor::view_mut)).collect();
        gradients.given = to_given.iter_mut().map(|to| to.as_mut().map(matrix).transpose()).collect::<PyResult<_>>()?;
        gradients.states = wanted.states.contains(&true);

        let mut state_rows = states.iter_mut().map(matrix).collect::<PyResult<Vec<_>>>()?;
        let sweep = || scan.backward(inputs, tape, &from_outputs, &mut state_rows, &mut gradients);
        released(py, || on_threads(Some(threads), sweep))?;

        let to_states = states.into_iter().zip(wanted.states).map(|(state, is_wanted)| is_wanted.then_some(state));
        let gradients = to_parameters.into_iter().chain(to_inputs).chain(to_given).chain(to_states);
        gradients.map(|gradient| gradient.map(|gradient| gradient.finish(py, T::FLOAT)).transpose()).collect()
    }))
}
