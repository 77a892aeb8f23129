//! Errors, arrays and states between the two languages, and the GIL.

use std::cell::{Cell, RefCell};

use numpy::ndarray::{ArrayBase, Dimension, IxDyn, RawData};
use numpy::{IntoPyArray, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unpad::{Activation, Batch, State};

use crate::errors::{exception, worded};

pub use crate::openmp::on_threads;

/// A NumPy array of any element type.
pub type AnyArray<'py> = Bound<'py, PyUntypedArray>;
/// `(h, c)`
pub type StateArrays<'py> = (AnyArray<'py>, Option<AnyArray<'py>>);
/// The same, on its way out.
pub type StateObjects<'py> = (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

/// Turns unpad's errors into Python's.
pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for unpad::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| exception(error.kind(), worded(&error)))
    }
}

/// Runs `work` without the GIL. On the main thread signal handlers run meanwhile, and what one raises stops it.
pub fn released<R: Send>(py: Python, work: impl FnOnce() -> unpad::Result<R> + Send) -> PyResult<R> {
    py.detach(|| {
        let (raised, is_main) = (RefCell::new(None), Cell::new(true));
        let handle_signals = |py: Python| {
            let threading = py.import("threading")?;
            is_main.set(threading.call_method0("current_thread")?.is(threading.call_method0("main_thread")?));
            py.check_signals()
        };
        let poll =
            || is_main.get() && Python::attach(handle_signals).map_err(|error| raised.replace(Some(error))).is_err();
        let outcome = unpad::with_interrupt(&poll, work);
        raised.take().map_or_else(|| outcome.raise(), Err)
    })
}

/// Evaluates `$body` with `$E` as the float type of `$array`.
macro_rules! by_float {
    ($array:expr, $E:ident => $body:expr) => {{
        use numpy::{PyArrayDescrMethods, PyUntypedArrayMethods};
        let dtype = $array.dtype();
        match (dtype.kind(), dtype.itemsize()) {
            (b'f', 8) => {
                type $E = f64;
                $body
            }
            (b'f', 2) => {
                type $E = unpad::half::f16;
                $body
            }
            (b'V', 2) if dtype.to_string() == "bfloat16" => {
                type $E = unpad::half::bf16;
                $body
            }
            _ => {
                type $E = f32;
                $body
            }
        }
    }};
}
pub(crate) use by_float;

/// Evaluates `$body` with `$T` as f64 if `$is_f64`, else as f32.
macro_rules! by_real {
    ($is_f64:expr, $T:ident => $body:expr) => {
        if $is_f64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use by_real;

pub fn is_f64(array: &AnyArray) -> bool {
    array.is_instance_of::<PyArrayDyn<f64>>()
}

fn typed<'a, 'py, E: numpy::Element>(array: &'a AnyArray<'py>) -> PyResult<&'a Bound<'py, PyArrayDyn<E>>> {
    // NumPy allows more axes than the `numpy` crate can view.
    match numpy::PyUntypedArrayMethods::ndim(array) {
        rank @ 33.. => Err(PyValueError::new_err(format!("an array has {rank} axes, but may have at most 32."))),
        _ => Ok(array.cast()?),
    }
}

pub fn read<'py, E: numpy::Element>(array: &AnyArray<'py>) -> PyResult<PyReadonlyArrayDyn<'py, E>> {
    Ok(typed(array)?.try_readonly()?)
}

pub fn read_optional<'py, E: numpy::Element>(
    array: &Option<AnyArray<'py>>,
) -> PyResult<Option<PyReadonlyArrayDyn<'py, E>>> {
    array.as_ref().map(read).transpose()
}

pub fn write<'py, E: numpy::Element>(array: &AnyArray<'py>) -> PyResult<PyReadwriteArrayDyn<'py, E>> {
    Ok(typed(array)?.try_readwrite()?)
}

/// The array called `name`, if it has the rank of `D`.
pub fn ranked<S: RawData, D: Dimension>(name: &str, array: ArrayBase<S, IxDyn>) -> PyResult<ArrayBase<S, D>> {
    let (shape, rank) = (array.raw_dim(), D::NDIM.unwrap_or_default());
    let refusal =
        |_| PyValueError::new_err(format!("{name} has shape {:?}, but must have rank {rank}.", shape.slice()));
    array.into_dimensionality().map_err(refusal)
}

/// `values` in `layout`, with the `reset` mask if there is one.
pub fn batch<'a, E: numpy::Element>(
    values: &'a PyReadonlyArrayDyn<E>,
    layout: &'a unpad::Layout,
    reset: &'a Option<PyReadonlyArrayDyn<bool>>,
) -> Batch<'a, E, IxDyn> {
    reset.iter().fold(Batch::new(values.as_array(), layout), |batch, mask| batch.with_resets(mask.as_array()))
}

/// A copy of a state from Python.
pub fn state_from<T: numpy::Element + Copy>((h, c): &StateArrays) -> PyResult<State<T>> {
    let copy =
        |name, array| unpad_model::memory::mapped(ranked(name, read::<T>(array)?.as_array())?, |value| value).raise();
    Ok(State { h: copy("the state's h", h)?, c: c.as_ref().map(|c| copy("the state's c", c)).transpose()? })
}

pub fn state_into<T: numpy::Element>(py: Python, State { h, c }: State<T>) -> StateObjects {
    (h.into_pyarray(py).into_any(), c.map(|c| c.into_pyarray(py).into_any()))
}

/// PyTorch's `nonlinearity` argument.
pub fn nonlinearity(name: Option<&str>) -> PyResult<Option<Activation>> {
    match name {
        None => Ok(None),
        Some("tanh") => Ok(Some(Activation::Tanh)),
        Some("relu") => Ok(Some(Activation::Relu)),
        Some(other) => {
            Err(PyValueError::new_err(format!("nonlinearity is {other:?}, but must be \"tanh\" or \"relu\".")))
        }
    }
}
