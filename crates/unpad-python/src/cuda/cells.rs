//! Layers, Android's operator, and any program.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unpad_cuda::{
    DType, Rnn, Scan, ScanGradients, ScanInputs, ScanOutput, SequenceRnn, SequenceRnnWeights, State, Tensor, Weights,
};
use unpad_model::program::description;
use unpad_model::shapes::{Direction, check_stack};
use unpad_model::weights::key;

use super::{Gpu, Object, Results};
use crate::convert::Raise;
use crate::layout::Layout;
use crate::program::Program;
use crate::train::Structure;

/// The output, `h` and `c`. `state` is in f32, or empty for zeros.
#[pyfunction]
pub fn cuda_layers(
    gpu: &Gpu,
    structure: Structure,
    weights: Vec<Object>,
    x: Object,
    layout: &Layout,
    state: Vec<Object>,
) -> Results {
    let direction = |(cell, reverse, [weight_ih, weight_hh], options): crate::train::Direction<Tensor>| {
        let mut weights = Weights::new(cell, weight_ih, weight_hh);
        weights.reverse = reverse;
        [weights.bias_ih, weights.bias_hh, weights.weight_hr] = options;
        weights
    };
    let weights = structure.directions(gpu.wrap_all(&weights)?)?.map(direction).collect();
    let rnn = Rnn::from_weights(&gpu.gpu, weights).raise()?;
    let mut parts = gpu.wrap_all(&state)?.into_iter();
    let state = parts.next().map(|h| State { h, c: parts.next() });
    let (py, x) = (x.py(), gpu.wrap(&x)?);
    gpu.call(py, |gpu| {
        let (output, State { h, c }) = rnn.run(gpu, &x, &layout.0, state.as_ref())?;
        Ok([output, h].into_iter().chain(c).map(Some))
    })
}

/// The program of each direction of each layer, from the `shapes` of their weights.
#[pyfunction]
pub fn layer_programs(structure: Structure, shapes: Vec<Vec<usize>>) -> PyResult<Vec<Program>> {
    let direction = |(cell, reverse, matrices, [bias_ih, bias_hh, weight_hr]): (_, _, _, [_; 3])| Direction {
        cell,
        reverse,
        matrices,
        options: [bias_ih, bias_hh, weight_hr, None],
    };
    let all = Vec::from_iter(structure.directions(Vec::from_iter(shapes.iter().map(Vec::as_slice)))?.map(direction));
    check_stack(&all, &key).raise()?;
    all.iter().map(|direction| direction.signature().program().map(Program).raise()).collect()
}

/// `[weights, recurrent_weights, bias]`, and the aux weights.
type Side<'py> = ([Object<'py>; 3], Option<Object<'py>>);

/// `options` are the activation's code, `parallel_linking` and `merge_outputs`. `inputs` are the input and the aux
/// input. Returns the two outputs and the two states.
#[pyfunction]
pub fn cuda_sequence_rnn(
    gpu: &Gpu,
    sides: [Side; 2],
    options: (i64, bool, bool),
    inputs: (Object, Option<Object>),
    layout: &Layout,
    states: [Option<Object>; 2],
) -> Results {
    let (activation, parallel_linking, merge) = (crate::sequence_rnn::activation(options.0)?, options.1, options.2);
    let side = |([weights, recurrent_weights, bias], aux_weights): &Side| {
        Ok::<_, PyErr>(SequenceRnnWeights {
            weights: gpu.wrap(weights)?,
            recurrent_weights: gpu.wrap(recurrent_weights)?,
            bias: gpu.wrap(bias)?,
            aux_weights: gpu.wrap_optional(aux_weights)?,
        })
    };
    let rnn = SequenceRnn::new(&gpu.gpu, side(&sides[0])?, side(&sides[1])?, activation, parallel_linking).raise()?;
    let (x, aux) = (gpu.wrap(&inputs.0)?, gpu.wrap_optional(&inputs.1)?);
    let states = [gpu.wrap_optional(&states[0])?, gpu.wrap_optional(&states[1])?];
    gpu.call(inputs.0.py(), |gpu| {
        let result = rnn.run(gpu, &x, aux.as_ref(), &layout.0, states.each_ref().map(Option::as_ref), merge)?;
        Ok([Some(result.fw_output), result.bw_output, Some(result.fw_state), Some(result.bw_state)])
    })
}

/// The program, the layout, whether it runs in reverse, the name of its dtype, and the resets.
#[derive(FromPyObject)]
pub struct Run<'py>(Bound<'py, Program>, Bound<'py, Layout>, bool, String, Option<Object<'py>>);

impl Run<'_> {
    /// Gives `work` the scan and its inputs. `tensors` are the program's parameters, inputs and given rows.
    fn call(
        &self,
        gpu: &Gpu,
        tensors: &[Object],
        work: impl FnOnce(&unpad_cuda::Gpu, Scan, ScanInputs) -> unpad::Result<Vec<Option<Tensor>>> + Send,
    ) -> Results {
        let (program, layout, reverse) = (&self.0.get().0, &self.1.get().0, self.2);
        let (dtype, resets) = (self.3.parse::<DType>().raise()?, gpu.wrap_optional(&self.4)?);
        let tensors = gpu.wrap_all(tensors)?;
        let tensors = Vec::from_iter(&tensors);
        let [parameters, inputs, given] = self.split(&tensors)?;
        gpu.call(self.0.py(), |gpu| {
            let scan = Scan::new(program, parameters, dtype)?.reversed(reverse);
            work(gpu, scan, ScanInputs::new(layout, inputs, given).with_resets(resets.as_ref()))
        })
    }

    /// The parts of `all` for the parameters, the inputs and the given rows.
    fn split<'a, T>(&self, all: &'a [T]) -> PyResult<[&'a [T]; 3]> {
        let program = description(&self.0.get().0);
        let parts = all.split_at_checked(program.parameters.len()).and_then(|(parameters, rest)| {
            rest.split_at_checked(program.inputs.len()).map(|(inputs, given)| [parameters, inputs, given])
        });
        parts.ok_or_else(|| PyValueError::new_err(format!("{} tensors are too few for the program.", all.len())))
    }
}

fn wrap_optionals(gpu: &Gpu, objects: &[Option<Object>]) -> PyResult<Vec<Option<Tensor>>> {
    objects.iter().map(|object| gpu.wrap_optional(object)).collect()
}

fn borrowed(tensors: &[Option<Tensor>]) -> Vec<Option<&Tensor>> {
    tensors.iter().map(Option::as_ref).collect()
}

/// The final states, the outputs, and the tape if `record`.
#[pyfunction]
pub fn cuda_forward(gpu: &Gpu, run: Run, tensors: Vec<Object>, states: Vec<Option<Object>>, record: bool) -> Results {
    let states = wrap_optionals(gpu, &states)?;
    run.call(gpu, &tensors, |gpu, scan, inputs| {
        let ScanOutput { outputs, states, tape, .. } = scan.forward(gpu, &inputs, &borrowed(&states), record)?;
        Ok(states.into_iter().chain(outputs).chain(tape).map(Some).collect())
    })
}

/// The gradients of those `tensors` that are `wanted`, and then of the initial states. `incoming` has those of the
/// final states and of the outputs.
#[pyfunction]
pub fn cuda_backward(
    gpu: &Gpu,
    run: Run,
    tensors: Vec<Object>,
    tape: Object,
    incoming: [Vec<Option<Object>>; 2],
    wanted: Vec<bool>,
) -> Results {
    let (from_states, from_outputs) = (wrap_optionals(gpu, &incoming[0])?, wrap_optionals(gpu, &incoming[1])?);
    let (tape, flags) = (gpu.wrap(&tape)?, run.split(&wanted)?);
    run.call(gpu, &tensors, |gpu, scan, inputs| {
        let mut wanted = scan.wanted(false);
        [wanted.parameters, wanted.inputs, wanted.given] = flags.map(<[bool]>::to_vec);
        let (ScanGradients { inputs, given, parameters, .. }, states) =
            scan.backward(gpu, &inputs, &tape, &borrowed(&from_outputs), &borrowed(&from_states), &wanted)?;
        Ok(parameters.into_iter().chain(inputs).chain(given).chain(states.into_iter().map(Some)).collect())
    })
}
