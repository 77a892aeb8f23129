//! `unpad::Layout`.

use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::convert::Raise;
use crate::dlpack::{self, DataType, Description};
use crate::errors::{exception, worded_with_time_major};
use crate::tensor::describe;

/// A contiguous int64 vector.
pub type Integers<'py> = PyReadonlyArray1<'py, i64>;

fn slice<'a>(integers: &'a Option<Integers>) -> PyResult<Option<&'a [i64]>> {
    Ok(integers.as_ref().map(Integers::as_slice).transpose()?)
}

/// The values of `tensor`, if it is a plain int64 vector on the CPU. Going through NumPy takes microseconds.
fn integers_of(tensor: &Bound<PyAny>) -> Option<Vec<i64>> {
    const INT64: DataType = DataType { code: 0, bits: 64, lanes: 1 };
    let Description { data, device, rank, data_type, shape, strides, byte_offset } = describe(tensor).ok()??;
    if device[0] != dlpack::CPU[0] || rank != 1 || data_type != INT64 || data.is_null() {
        return None;
    }
    // SAFETY: it has one axis, along which it keeps its elements, and Python has not run since.
    unsafe {
        let (first, len, stride) = (data.byte_add(byte_offset as usize).cast::<i64>(), shape.read(), strides.read());
        let mut values = Vec::new();
        values.try_reserve_exact(len as usize).ok()?;
        values.extend((0..len).map(|index| first.offset((index * stride) as isize).read_unaligned()));
        Some(values)
    }
}

#[pyclass(frozen, module = "unpad._native")]
pub struct Layout(pub unpad::Layout);

#[pymethods]
impl Layout {
    #[staticmethod]
    fn padded(first: usize, second: usize, batch_first: bool, lengths: Option<Integers>) -> PyResult<Self> {
        unpad::Layout::of_padded(&[first, second], batch_first, slice(&lengths)?).map(Self).raise()
    }

    /// As `padded`, straight from a tensor of PyTorch's. `None` if it must be converted, or is refused.
    #[staticmethod]
    fn padded_by_tensor(first: usize, second: usize, batch_first: bool, lengths: &Bound<PyAny>) -> Option<Self> {
        unpad::Layout::of_padded(&[first, second], batch_first, Some(&integers_of(lengths)?[..])).ok().map(Self)
    }

    /// Likewise for `packed`, without indices.
    #[staticmethod]
    fn packed_by_tensor(rows: usize, batch_sizes: &Bound<PyAny>) -> Option<Self> {
        unpad::Layout::packed(rows, &integers_of(batch_sizes)?[..], None, None).ok().map(Self)
    }

    /// As `padded`, in the terms of Android's operator.
    #[staticmethod]
    fn of_sequence_rnn(first: usize, second: usize, time_major: bool, lengths: Option<Integers>) -> PyResult<Self> {
        let layout = unpad::Layout::of_padded(&[first, second], !time_major, slice(&lengths)?);
        layout.map(Self).map_err(|error| exception(error.kind(), worded_with_time_major(&error)))
    }

    #[staticmethod]
    fn masked(mask: PyReadonlyArray2<bool>, batch_first: bool) -> PyResult<Self> {
        unpad::Layout::masked(mask.as_array(), batch_first).map(Self).raise()
    }

    #[staticmethod]
    fn ragged(rows: usize, offsets: Integers) -> PyResult<Self> {
        unpad::Layout::ragged(rows, offsets.as_slice()?).map(Self).raise()
    }

    #[staticmethod]
    fn concatenated(lengths: Integers) -> PyResult<Self> {
        unpad::Layout::concatenated(lengths.as_slice()?).map(Self).raise()
    }

    #[staticmethod]
    fn packed(
        rows: usize,
        batch_sizes: Integers,
        sorted_indices: Option<Integers>,
        unsorted_indices: Option<Integers>,
    ) -> PyResult<Self> {
        let (sorted, unsorted) = (slice(&sorted_indices)?, slice(&unsorted_indices)?);
        unpad::Layout::packed(rows, batch_sizes.as_slice()?, sorted, unsorted).map(Self).raise()
    }

    /// Whether a sequence has length 0.
    #[getter]
    fn has_empty(&self) -> bool {
        self.0.lengths().contains(&0)
    }

    #[getter]
    fn batch(&self) -> usize {
        self.0.batch()
    }

    #[getter]
    fn steps(&self) -> usize {
        self.0.steps()
    }

    #[getter]
    fn tokens(&self) -> usize {
        self.0.tokens()
    }
}
