//! Memory for large results, which goes back to the engine's store when NumPy is done with it.

use numpy::PyArray1;
use numpy::ndarray::ArrayViewMut1;
use pyo3::prelude::*;
use unpad_kernels::Buffer;

use crate::convert::Raise;

#[pyclass(module = "unpad._native")]
struct Memory(Buffer<u8>);

/// `len` arbitrary bytes that start on a cache line.
#[pyfunction]
pub fn recycled(py: Python<'_>, len: usize) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let owner = Bound::new(py, Memory(Buffer::result(len).map_err(Into::into).raise()?))?;
    let mut memory = owner.borrow_mut();
    // SAFETY: the array keeps `owner` alive, whose buffer never moves and is not touched from here again.
    Ok(unsafe { PyArray1::borrow_from_array(&ArrayViewMut1::from(&mut memory.0[..]), owner.clone().into_any()) })
}
