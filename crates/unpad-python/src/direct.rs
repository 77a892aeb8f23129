//! A layer's call on arguments that need no conversion. For one step, Python's conversions cost more than the step.

use numpy::ndarray::{Dimension, Ix3};
use numpy::{IntoPyArray, PyArray, PyArrayMethods, PyReadonlyArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unpad::{Batch, Layout, State};

use crate::convert::{Raise, released};

/// Larger outputs are worth Python's way, which gives them recycled pages.
const MOST_ELEMENTS: usize = 1 << 16;

/// `object`, if it is an aligned `ndarray` of this type and rank.
fn clean<'py, E: numpy::Element, D: Dimension>(object: &Bound<'py, PyAny>) -> Option<PyReadonlyArray<'py, E, D>> {
    object.cast_exact::<PyArray<E, D>>().ok().filter(|array| array.is_aligned())?.try_readonly().ok()
}

fn clean_state(state: &Bound<PyAny>) -> Option<State<f32>> {
    let copy =
        |part: &Bound<PyAny>| unpad_model::memory::mapped(clean::<f32, Ix3>(part)?.as_array(), |value| value).ok();
    match state.cast_exact::<PyTuple>() {
        Ok(pair) if pair.len() == 2 => {
            Some(State { h: copy(&pair.get_item(0).ok()?)?, c: Some(copy(&pair.get_item(1).ok()?)?) })
        }
        _ => Some(State { h: copy(state)?, c: None }),
    }
}

/// `(output, state)` for a small padded f32 batch in the layer's own layout, or `None` for any other arguments.
pub fn call<'py>(
    rnn: &unpad::Rnn,
    x: &Bound<'py, PyAny>,
    lengths: Option<&Bound<PyAny>>,
    state: Option<&Bound<PyAny>>,
) -> Option<PyResult<Bound<'py, PyTuple>>> {
    let (py, x) = (x.py(), clean::<f32, Ix3>(x)?);
    let x = x.as_array();
    if (x.dim().0.saturating_mul(x.dim().1)).saturating_mul(rnn.stack().output_size()) >= MOST_ELEMENTS {
        return None;
    }
    let lengths = lengths.map_or(Some(None), |lengths| clean::<i64, numpy::Ix1>(lengths).map(Some))?;
    let lengths = lengths.as_ref().map(|lengths| lengths.as_slice()).transpose().ok()?;
    let state = state.map_or(Some(None), |state| clean_state(state).map(Some))?;
    let run = || {
        let layout = Layout::of_padded(x.shape(), rnn.is_batch_first(), lengths).raise()?;
        let output = released(py, || rnn.run(Batch::new(x, &layout), state.as_ref()))?;
        let (values, h) = (output.values.into_pyarray(py), output.state.h.into_pyarray(py));
        match output.state.c {
            Some(c) => (values, (h, c.into_pyarray(py))).into_pyobject(py),
            None => (values, h).into_pyobject(py),
        }
    };
    Some(run())
}
