//! Packing, reversal and embedding, each into an output that Python has allocated.

use numpy::ndarray::{Ix0, Ix2};
use numpy::{PyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use unpad::{EmbeddingOptions, Form, Padding};

use crate::convert::*;
use crate::layout::{Integers, Layout};

type Counts<'py> = Bound<'py, PyArray1<i64>>;

/// Evaluates `$body` with `$W` as the type of `$array`, which Python has viewed as words of its elements' size.
macro_rules! by_word {
    ($array:expr, $W:ident => $body:expr) => {
        by_word!($array, $W => $body; 1 => u8, 2 => u16, 4 => u32, 8 => u64, _ => numpy::Complex64)
    };
    ($array:expr, $W:ident => $body:expr; $($size:pat => $word:ty),*) => {
        match numpy::PyArrayDescrMethods::itemsize(&$array.dtype()) {
            $($size => {
                type $W = $word;
                $body
            })*
        }
    };
}

fn counts<'py>(py: Python<'py>, counts: &[usize]) -> PyResult<Counts<'py>> {
    Ok(PyArray1::from_vec(py, unpad_model::memory::collect(counts.iter().map(|&count| count as i64)).raise()?))
}

/// The same lengths, padded, and those lengths.
#[pyfunction]
fn padded_layout<'py>(
    py: Python<'py>,
    layout: &Layout,
    batch_first: bool,
    total_length: Option<usize>,
) -> PyResult<(Layout, Counts<'py>)> {
    Ok((Layout(layout.0.to_padded(batch_first, total_length).raise()?), counts(py, layout.0.lengths())?))
}

/// The same lengths, ragged, and the offsets.
#[pyfunction]
fn ragged_layout<'py>(py: Python<'py>, layout: &Layout) -> PyResult<(Layout, Counts<'py>)> {
    Ok((Layout(layout.0.to_form(Form::Ragged).raise()?), counts(py, &layout.0.offsets().raise()?)?))
}

/// The same lengths, packed, and the batch sizes, sorted indices and unsorted indices.
#[pyfunction]
fn packed_layout<'py>(
    py: Python<'py>,
    layout: &Layout,
    enforce_sorted: bool,
) -> PyResult<(Layout, Counts<'py>, Counts<'py>, Counts<'py>)> {
    let packed = layout.0.to_packed(enforce_sorted).raise()?;
    let batch_sizes = counts(py, &packed.batch_sizes().raise()?)?;
    let (sorted, unsorted) = (counts(py, packed.sorted_indices())?, counts(py, &packed.unsorted_indices().raise()?)?);
    Ok((Layout(packed), batch_sizes, sorted, unsorted))
}

#[pyfunction]
fn rearranged_shape(shape: Vec<usize>, source: &Layout, target: &Layout) -> PyResult<Vec<usize>> {
    unpad::rearranged_shape(&shape, &source.0, &target.0).raise()
}

/// `padding` has no axes.
#[pyfunction]
#[pyo3(signature = (input, source, target, padding, left, output, threads = None))]
fn rearrange(
    input: AnyArray,
    source: &Layout,
    target: &Layout,
    padding: AnyArray,
    left: bool,
    output: AnyArray,
    threads: Option<usize>,
) -> PyResult<()> {
    let py = input.py();
    by_word!(input, W => {
        let value = *ranked::<_, Ix0>("padding", read::<W>(&padding)?.as_array())?.into_scalar();
        let padding = if left { Padding::Left(value) } else { Padding::Right(value) };
        let (input, mut output) = (read::<W>(&input)?, write::<W>(&output)?);
        let (input, output) = (input.as_array(), output.as_array_mut());
        released(py, || on_threads(threads, || unpad::rearrange_into(input, &source.0, &target.0, padding, output)))
    })
}

#[pyfunction]
#[pyo3(signature = (input, seq_lengths, seq_axis, batch_axis, output, threads = None))]
fn reverse_sequence(
    input: AnyArray,
    seq_lengths: Integers,
    seq_axis: isize,
    batch_axis: isize,
    output: AnyArray,
    threads: Option<usize>,
) -> PyResult<()> {
    let (py, lengths) = (input.py(), seq_lengths.as_slice()?);
    by_word!(input, W => {
        let (input, mut output) = (read::<W>(&input)?, write::<W>(&output)?);
        let (input, output) = (input.as_array(), output.as_array_mut());
        released(py, || on_threads(threads, || unpad::reverse_sequence_into(input, lengths, seq_axis, batch_axis, output)))
    })
}

#[pyfunction]
#[pyo3(signature = (input, weight, padding_idx, max_norm, norm_type, inplace, output, threads = None))]
#[expect(clippy::too_many_arguments, reason = "they are Python's")]
fn embedding(
    input: AnyArray,
    weight: AnyArray,
    padding_idx: Option<i64>,
    max_norm: Option<f64>,
    norm_type: f64,
    inplace: bool,
    output: AnyArray,
    threads: Option<usize>,
) -> PyResult<()> {
    let options = EmbeddingOptions::default().padding_idx(padding_idx).max_norm(max_norm).norm_type(norm_type);
    let indices = read::<i64>(&input)?;
    by_float!(weight, E => {
        let mut output = write::<E>(&output)?;
        let (indices, output) = (indices.as_array(), output.as_array_mut());
        if inplace {
            let mut table = write::<E>(&weight).map_err(|error| {
                PyRuntimeError::new_err(format!("cannot rescale weight ({error}). Pass inplace=False to share it."))
            })?;
            // The GIL is kept, so that two Python threads cannot both rescale one row.
            let table = ranked::<_, Ix2>("weight", table.as_array_mut())?;
            on_threads(threads, || unpad::embedding_into(indices, table, options, output)).raise()
        } else {
            let table = read::<E>(&weight)?;
            let table = ranked::<_, Ix2>("weight", table.as_array())?;
            released(input.py(), || on_threads(threads, || unpad::embedding_into(indices, table, options, output)))
        }
    })
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(padded_layout, module)?)?;
    module.add_function(wrap_pyfunction!(ragged_layout, module)?)?;
    module.add_function(wrap_pyfunction!(packed_layout, module)?)?;
    module.add_function(wrap_pyfunction!(rearranged_shape, module)?)?;
    module.add_function(wrap_pyfunction!(rearrange, module)?)?;
    module.add_function(wrap_pyfunction!(reverse_sequence, module)?)?;
    module.add_function(wrap_pyfunction!(embedding, module)?)
}
