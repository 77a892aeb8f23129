//! `unpad::Rnn` and `unpad::EmbeddedRnn`.

use std::any::Any;
use std::sync::OnceLock;

use numpy::PyReadonlyArrayDyn;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unpad::{Cell, Element, Precision, Real, Stack};
use unpad_model::program::description;

use crate::convert::*;
use crate::layout::Layout;
use crate::program::Program;

/// One of unpad's generic types, in either type of arithmetic.
pub enum Typed<A, B> {
    F32(A),
    F64(B),
}

/// Evaluates `$body` with `$inner` as whichever value `$typed` holds.
macro_rules! either {
    ($typed:expr, $inner:ident => $body:expr) => {
        match $typed {
            $crate::rnn::Typed::F32($inner) => $body,
            $crate::rnn::Typed::F64($inner) => $body,
        }
    };
}
pub(crate) use either;

/// As `either!`, and wraps the result in the same variant.
macro_rules! map_either {
    ($typed:expr, $inner:ident => $body:expr) => {
        match $typed {
            $crate::rnn::Typed::F32($inner) => $crate::rnn::Typed::F32($body),
            $crate::rnn::Typed::F64($inner) => $crate::rnn::Typed::F64($body),
        }
    };
}
pub(crate) use map_either;

impl<A: 'static, B: 'static> Typed<A, B> {
    /// The value, if it is a `U`.
    pub fn get<U: 'static>(&self) -> Option<&U> {
        either!(self, inner => (inner as &dyn Any).downcast_ref())
    }

    pub fn get_mut<U: 'static>(&mut self) -> Option<&mut U> {
        either!(self, inner => (inner as &mut dyn Any).downcast_mut())
    }
}

pub type TypedRnn = Typed<unpad::Rnn<f32>, unpad::Rnn<f64>>;

#[pyclass(frozen, module = "unpad._native")]
pub struct Rnn {
    /// In the type that the weights came in.
    pub own: TypedRnn,
    /// In the other, once an input has needed it.
    other: OnceLock<TypedRnn>,
}

impl From<TypedRnn> for Rnn {
    fn from(own: TypedRnn) -> Self {
        Self { own, other: OnceLock::new() }
    }
}

impl Rnn {
    pub fn computing_in<T: Real>(&self) -> PyResult<&unpad::Rnn<T>> {
        if let Some(rnn) = self.own.get().or_else(|| self.other.get()?.get()) {
            return Ok(rnn);
        }
        let other = match &self.own {
            Typed::F32(rnn) => Typed::F64(rnn.cast().raise()?),
            Typed::F64(rnn) => Typed::F32(rnn.cast().raise()?),
        };
        Ok(self.other.get_or_init(|| other).get().expect("there are two types"))
    }
}

fn from_state_dict<T: Real + numpy::Element>(
    py: Python,
    weights: &[(String, AnyArray)],
    prefix: &str,
    activation: Option<&str>,
) -> PyResult<unpad::Rnn<T>> {
    let arrays = weights.iter().map(|(_, array)| read::<T>(array)).collect::<PyResult<Vec<_>>>()?;
    let named = Vec::from_iter(weights.iter().zip(&arrays).map(|((name, _), array)| (name, array.as_array())));
    let activation = nonlinearity(activation)?;
    released(py, || unpad::Rnn::from_state_dict(named, prefix, activation))
}

fn from_program<T: Real + numpy::Element>(
    py: Python,
    program: &Program,
    parameters: &[AnyArray],
    batch_first: bool,
) -> PyResult<unpad::Rnn<T>> {
    let arrays = parameters.iter().map(read::<T>).collect::<PyResult<Vec<_>>>()?;
    let views = Vec::from_iter(arrays.iter().map(|array| array.as_array().into()));
    released(py, || Ok(unpad::Rnn::new(Stack::from_program(&program.0, views)?)?.with_batch_first(batch_first)))
}

#[pymethods]
impl Rnn {
    #[staticmethod]
    fn from_program(py: Python, program: &Program, parameters: Vec<AnyArray>, batch_first: bool) -> PyResult<Self> {
        Ok(Self::from(if parameters.iter().any(is_f64) {
            Typed::F64(from_program(py, program, &parameters, batch_first)?)
        } else {
            Typed::F32(from_program(py, program, &parameters, batch_first)?)
        }))
    }

    #[staticmethod]
    fn from_state_dict(
        py: Python,
        weights: Vec<(String, AnyArray)>,
        prefix: &str,
        nonlinearity: Option<&str>,
    ) -> PyResult<Self> {
        Ok(Self::from(if weights.iter().any(|(_, array)| is_f64(array)) {
            Typed::F64(from_state_dict(py, &weights, prefix, nonlinearity)?)
        } else {
            Typed::F32(from_state_dict(py, &weights, prefix, nonlinearity)?)
        }))
    }

    fn with_precision(&self, py: Python, precision: &str) -> PyResult<Self> {
        let Some(precision) = unpad_model::precision::PRECISIONS.into_iter().find(|known| known.name() == precision)
        else {
            let names = unpad_model::precision::PRECISIONS.map(Precision::name);
            return Err(PyValueError::new_err(format!("precision is {precision:?}, but must be one of {names:?}.")));
        };
        if let (Typed::F64(rnn), Precision::Full) = (&self.own, precision) {
            return Ok(Typed::F64(rnn.clone()).into());
        }
        let rnn = self.computing_in::<f32>()?;
        Ok(Typed::F32(released(py, || rnn.with_precision(precision))?).into())
    }

    fn with_embedding(&self, py: Python, table: AnyArray) -> PyResult<EmbeddedRnn> {
        Ok(EmbeddedRnn(map_either!(&self.own, rnn => {
            let table = read(&table)?;
            let table = ranked("the table", table.as_array())?;
            released(py, || rnn.with_embedding(table))?
        })))
    }

    #[getter]
    fn cell(&self) -> &'static str {
        match either!(&self.own, rnn => rnn.stack().weights().first().map(|weights| weights.cell)) {
            Some(Cell::Lstm(_)) => "lstm",
            Some(Cell::Gru(_)) => "gru",
            Some(_) => "rnn",
            None => "program",
        }
    }

    /// `(input, hidden, output, layers, directions)`
    #[getter]
    fn sizes(&self) -> (usize, usize, usize, usize, usize) {
        either!(&self.own, rnn => {
            let stack = rnn.stack();
            (stack.input_size(), stack.hidden_size(), stack.output_size(), stack.layers(), stack.directions())
        })
    }

    /// The name and the width of each state of its cell.
    #[getter]
    fn states(&self) -> PyResult<Vec<(String, usize)>> {
        let program = either!(&self.own, rnn => rnn.stack().program(0)).raise()?;
        Ok(description(&program).states.iter().map(|state| (state.name.clone(), state.width)).collect())
    }

    #[getter]
    fn is_f64(&self) -> bool {
        matches!(self.own, Typed::F64(_))
    }

    #[getter]
    fn batch_first(&self) -> bool {
        either!(&self.own, rnn => rnn.is_batch_first())
    }

    #[getter]
    fn precision(&self) -> &'static str {
        either!(&self.own, rnn => rnn.precision().name())
    }

    /// `(threads, groups, slices, chunk)` for each layer.
    fn plan(&self, layout: &Layout) -> Vec<(usize, usize, usize, usize)> {
        let plans = either!(&self.own, rnn => rnn.plan(&layout.0));
        plans.iter().map(|plan| (plan.threads(), plan.groups(), plan.slices(), plan.chunk())).collect()
    }

    fn call_directly<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        lengths: Option<&Bound<PyAny>>,
        state: Option<&Bound<PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.own.get().and_then(|rnn| crate::direct::call(rnn, x, lengths, state)).transpose()
    }

    fn run<'py>(
        &self,
        x: AnyArray<'py>,
        layout: &Layout,
        state: Option<StateArrays>,
        reset: Option<PyReadonlyArrayDyn<bool>>,
        output: AnyArray,
    ) -> PyResult<StateObjects<'py>> {
        let py = x.py();
        by_float!(x, E => {
            let rnn = self.computing_in::<<E as Element>::Compute>()?;
            let mut state = state.as_ref().map_or_else(|| rnn.initial_state(layout.0.batch()).raise(), state_from)?;
            let (x, mut output) = (read::<E>(&x)?, write::<E>(&output)?);
            let (batch, output) = (batch(&x, &layout.0, &reset), output.as_array_mut());
            released(py, || rnn.run_into(batch, output, &mut state))?;
            Ok(state_into(py, state))
        })
    }
}

#[pyclass(frozen, module = "unpad._native")]
pub struct EmbeddedRnn(pub Typed<unpad::EmbeddedRnn<f32>, unpad::EmbeddedRnn<f64>>);

#[pymethods]
impl EmbeddedRnn {
    fn run<'py>(
        &self,
        py: Python<'py>,
        indices: PyReadonlyArrayDyn<i64>,
        layout: &Layout,
        state: Option<StateArrays>,
        reset: Option<PyReadonlyArrayDyn<bool>>,
        output: AnyArray,
    ) -> PyResult<StateObjects<'py>> {
        either!(&self.0, embedded => {
            let mut state = state.as_ref().map_or_else(|| embedded.rnn().initial_state(layout.0.batch()).raise(), state_from)?;
            let mut output = write(&output)?;
            let (indices, output) = (batch(&indices, &layout.0, &reset), output.as_array_mut());
            released(py, || embedded.run_batch(indices, output, &mut state))?;
            Ok(state_into(py, state))
        })
    }
}
