//! `unpad::Streams`. The Python class locks around every call.

use numpy::PyReadonlyArrayDyn;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use unpad::{Element, StreamId};

use crate::convert::*;
use crate::layout::{Integers, Layout};
use crate::rnn::{EmbeddedRnn, Rnn, Typed, either, map_either};

#[pyclass(module = "unpad._native")]
pub struct Streams(Typed<unpad::Streams<f32>, unpad::Streams<f64>>);

#[pymethods]
impl Streams {
    #[new]
    fn new(rnn: &Rnn) -> PyResult<Self> {
        Ok(Self(map_either!(&rnn.own, rnn => unpad::Streams::new(rnn).raise()?)))
    }

    #[staticmethod]
    fn embedded(rnn: &EmbeddedRnn) -> PyResult<Self> {
        Ok(Self(map_either!(&rnn.0, rnn => unpad::Streams::embedded(rnn).raise()?)))
    }

    fn __len__(&self) -> usize {
        either!(&self.0, streams => streams.len())
    }

    fn open(&mut self) -> PyResult<i64> {
        Ok(either!(&mut self.0, streams => streams.open()).raise()?.0 as i64)
    }

    fn close(&mut self, stream: i64) -> PyResult<()> {
        either!(&mut self.0, streams => streams.close(StreamId(stream as u64))).raise()
    }

    fn reset(&mut self, stream: i64) -> PyResult<()> {
        either!(&mut self.0, streams => streams.reset(StreamId(stream as u64))).raise()
    }

    fn state<'py>(&self, py: Python<'py>, stream: i64) -> PyResult<StateObjects<'py>> {
        either!(&self.0, streams => Ok(state_into(py, streams.state(StreamId(stream as u64)).raise()?)))
    }

    fn set_state(&mut self, stream: i64, state: StateArrays) -> PyResult<()> {
        either!(&mut self.0, streams => streams.set_state(StreamId(stream as u64), &state_from(&state)?)).raise()
    }

    fn advance(
        &mut self,
        py: Python,
        ids: Integers,
        x: AnyArray,
        layout: &Layout,
        reset: Option<PyReadonlyArrayDyn<bool>>,
        output: AnyArray,
    ) -> PyResult<()> {
        let ids = stream_ids(&ids)?;
        by_float!(x, E => {
            let streams = self.0.get_mut::<unpad::Streams<<E as Element>::Compute>>();
            let streams = streams.ok_or_else(|| PyTypeError::new_err("the input does not have the streams' type."))?;
            let (x, mut output) = (read::<E>(&x)?, write::<E>(&output)?);
            let (batch, output) = (batch(&x, &layout.0, &reset), output.as_array_mut());
            released(py, || streams.advance_batch(&ids, batch, output))
        })
    }

    fn advance_indices(
        &mut self,
        py: Python,
        ids: Integers,
        x: PyReadonlyArrayDyn<i64>,
        layout: &Layout,
        reset: Option<PyReadonlyArrayDyn<bool>>,
        output: AnyArray,
    ) -> PyResult<()> {
        let ids = stream_ids(&ids)?;
        either!(&mut self.0, streams => {
            let mut output = write(&output)?;
            let (indices, output) = (batch(&x, &layout.0, &reset), output.as_array_mut());
            released(py, || streams.advance_indices(&ids, indices, output))
        })
    }
}

fn stream_ids(ids: &Integers) -> PyResult<Vec<StreamId>> {
    unpad_model::memory::collect(ids.as_slice()?.iter().map(|&id| StreamId(id as u64))).raise()
}
