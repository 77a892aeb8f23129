//! unpad's errors as Python's exceptions, with the way out in Python's terms.

use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use unpad::{Error, ErrorKind};
use unpad_model::error::{WayOut, parts};

fn python_bool(value: bool) -> &'static str {
    if value { "True" } else { "False" }
}

/// The message of `error` for a caller in Python.
pub fn worded(error: &Error) -> String {
    let (cause, Some(way_out)) = parts(error) else { return error.to_string() };
    match way_out {
        WayOut::BatchFirst(first) => {
            format!("{cause} If the batch is axis {}, pass batch_first={}.", u8::from(!first), python_bool(first))
        }
        // Callers of PyTorch match on these words.
        WayOut::AnyOrder => format!("{cause} You can pass `enforce_sorted=False` to take them in any order."),
        WayOut::Nonlinearity => format!("{cause} Pass nonlinearity=\"tanh\" or \"relu\"."),
        WayOut::AuxWeights => format!("{cause} Pass fw_aux_weights and bw_aux_weights, or parallel_linking=True."),
        WayOut::Load => format!("{cause} Open its file with Rnn.load."),
    }
}

/// As [`worded`], for a function that takes `time_major` where the others take `batch_first`.
pub fn worded_with_time_major(error: &Error) -> String {
    let (cause, Some(WayOut::BatchFirst(first))) = parts(error) else { return worded(error) };
    format!("{cause} If the batch is axis {}, pass time_major={}.", u8::from(!first), python_bool(!first))
}

/// The exception for an error of this kind.
pub fn exception(kind: ErrorKind, message: String) -> PyErr {
    match kind {
        ErrorKind::Index => PyIndexError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Io(kind) => std::io::Error::new(kind, message).into(),
        ErrorKind::Cancelled | ErrorKind::Device => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}
