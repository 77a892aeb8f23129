//! `unpad::Layout`.

use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::convert::Raise;
use crate::errors::{exception, worded_with_time_major};

/// A contiguous int64 vector.
pub type Integers<'py> = PyReadonlyArray1<'py, i64>;

fn slice<'a>(integers: &'a Option<Integers>) -> PyResult<Option<&'a [i64]>> {
    Ok(integers.as_ref().map(Integers::as_slice).transpose()?)
}

#[pyclass(frozen, module = "unpad._native")]
pub struct Layout(pub unpad::Layout);

#[pymethods]
impl Layout {
    #[staticmethod]
    fn padded(first: usize, second: usize, batch_first: bool, lengths: Option<Integers>) -> PyResult<Self> {
        unpad::Layout::of_padded(&[first, second], batch_first, slice(&lengths)?).map(Self).raise()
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
