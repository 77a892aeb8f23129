//! Packing, reversal and embedding.

use pyo3::prelude::*;
use unpad::{EmbeddingOptions, Padding};

use super::{Gpu, Object, Results};
use crate::layout::{Integers, Layout};

/// `padding` is one element's bytes.
#[pyfunction]
pub fn cuda_rearrange(gpu: &Gpu, x: Object, source: &Layout, target: &Layout, padding: &[u8]) -> Results {
    let (py, x) = (x.py(), gpu.wrap(&x)?);
    gpu.call(py, |gpu| Ok([Some(gpu.rearrange_bytes(&x, &source.0, &target.0, Padding::Right(padding))?)]))
}

#[pyfunction]
pub fn cuda_reverse_sequence(gpu: &Gpu, x: Object, lengths: Integers, seq_axis: isize, batch_axis: isize) -> Results {
    let (py, x, lengths) = (x.py(), gpu.wrap(&x)?, lengths.as_slice()?);
    gpu.call(py, |gpu| Ok([Some(gpu.reverse_sequence(&x, lengths, seq_axis, batch_axis)?)]))
}

/// Returns the rows, and the table that was rescaled: `table` itself, unless it had to be copied.
#[pyfunction]
pub fn cuda_embedding(gpu: &Gpu, x: Object, table: Object, padding_idx: Option<i64>, max_norm: f64, p: f64) -> Results {
    let options = EmbeddingOptions::default().padding_idx(padding_idx).max_norm(max_norm).norm_type(p);
    let (py, x, mut table) = (x.py(), gpu.wrap(&x)?, gpu.wrap(&table)?);
    gpu.call(py, |gpu| Ok([Some(gpu.embedding_in_place(&x, &mut table, options)?), Some(table)]))
}
