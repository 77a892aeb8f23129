//! Looks rows up in a table, after rescaling those whose norm is too large.

use ndarray::{Array, ArrayView, ArrayView2, ArrayViewMut, ArrayViewMut1, ArrayViewMut2, Axis, Dimension};
use unpad_kernels::{prefetch_row, team, vectorised};
use unpad_model::operators::Lookup;

use super::norm::norm;
use super::rows::{for_each_run, gather, output_slice, rows_per_piece};
use crate::memory::{collect, filled};
use crate::{Element, EmbeddingOptions, Integer, Real, Result};

/// What PyTorch adds to a norm before it divides by it.
const EPSILON: f64 = 1e-7;

/// An embedding table, `[rows, width]`, of any strides. Both kinds give the same output, bit for bit.
#[derive(Debug)]
pub enum Table<'a, T> {
    /// `max_norm` leaves it alone.
    Shared(ArrayView2<'a, T>),
    /// `max_norm` rescales its rows in place, as PyTorch does.
    Mutable(ArrayViewMut2<'a, T>),
}

impl<'a, T> From<ArrayView2<'a, T>> for Table<'a, T> {
    fn from(table: ArrayView2<'a, T>) -> Self {
        Self::Shared(table)
    }
}

impl<'a, T> From<ArrayViewMut2<'a, T>> for Table<'a, T> {
    fn from(table: ArrayViewMut2<'a, T>) -> Self {
        Self::Mutable(table)
    }
}

impl<T> Table<'_, T> {
    fn view(&self) -> ArrayView2<'_, T> {
        match self {
            Self::Shared(table) => table.view(),
            Self::Mutable(table) => table.view(),
        }
    }
}

/// Everything that can fail comes before the first write to the table.
fn look_up<T: Element>(mut lookup: Lookup, table: Table<T>, output: &mut [T]) -> Result<()> {
    let Some((limit, p)) = lookup.rescaling().filter(|_| !output.is_empty()) else {
        take(table.view(), &lookup.indices, output);
        return Ok(());
    };
    let distinct = lookup.distinct()?;
    match table {
        Table::Mutable(mut table) => {
            rescale(table.view_mut(), &distinct, limit, p);
            take(table.view(), &lookup.indices, output);
        }
        Table::Shared(table) => {
            let mut copy = filled((distinct.len(), table.ncols()), T::default())?;
            take(table, &distinct, copy.as_slice_mut().expect("row-major"));
            lookup.indices.iter_mut().for_each(|index| *index = distinct.partition_point(|row| row < index));
            rescale(copy.view_mut(), &collect(0..distinct.len())?, limit, p);
            take(copy.view(), &lookup.indices, output);
        }
    }
    Ok(())
}

/// Copies these `rows` of `table` to `output`, `[rows, width]`.
fn take<T: Element>(table: ArrayView2<T>, rows: &[usize], output: &mut [T]) {
    let source = table.insert_axis(Axis(1));
    let write = |_, range, run: &mut [T]| {
        let rows: &[usize] = &rows[range];
        gather(run, source, rows.iter().map(|&row| Some([row, 0])), T::default());
    };
    for_each_run(output, table.ncols(), 1, |_| rows.len(), write);
}

/// Brings these strictly increasing `rows` within `limit`. Each thread borrows a band of the table that no other has.
fn rescale<T: Element>(table: ArrayViewMut2<T>, rows: &[usize], limit: f64, p: f64) {
    let pieces = rows.chunks(rows_per_piece(rows.len(), table.ncols() * size_of::<f64>()));
    let bands = pieces.scan((0, Some(table)), |(start, rest), rows| {
        let end = rows.last()? + 1;
        let (band, after) = rest.take()?.split_at(Axis(0), end - *start);
        *rest = Some(after);
        Some((std::mem::replace(start, end), band, rows))
    });
    team::for_each(bands, team::threads(), |(start, mut band, rows)| {
        for (index, &row) in rows.iter().enumerate() {
            if let Some(next) = rows.get(index + 1) {
                prefetch_row(band.row(next - start).to_slice().unwrap_or_default());
            }
            vectorised(
                #[inline(always)]
                || rescale_row(band.row_mut(row - start), limit, p),
            );
        }
    });
}

#[inline(always)]
fn rescale_row<T: Element>(mut row: ArrayViewMut1<T>, limit: f64, p: f64) {
    let norm = norm(row.view(), p);
    if norm > limit {
        let scale = limit / (norm + EPSILON);
        let scaled = |value: T| T::narrow(Real::from_f64(value.widen().into_f64() * scale));
        match row.as_slice_mut() {
            Some(values) => values.iter_mut().for_each(|value| *value = scaled(*value)),
            None => row.mapv_inplace(scaled),
        }
    }
}

/// The rows of `table`, `[rows, width]`, at the indices `input`, of any shape: `[..input's shape, width]`.
///
/// With `max_norm`, each distinct row is rescaled once, whatever the order and repeats of the indices. A mutable view
/// of the table is rescaled in place, and a shared one is left alone. An error changes nothing.
/// The values of a ragged or packed batch of indices give a batch with the same [`Layout`](crate::Layout).
///
/// ```
/// use unpad::{EmbeddingOptions, ndarray::array};
///
/// let mut table = array![[3.0f32, 4.0], [0.0, 0.5]];
/// let options = EmbeddingOptions::default().max_norm(1.0);
/// let rows = unpad::embedding(array![0, 1, 0].view(), table.view_mut(), options)?;
/// assert!((rows[[2, 1]] - 0.8).abs() < 1e-6);
/// assert_eq!(rows.row(0), table.row(0));
/// # Ok::<(), unpad::Error>(())
/// ```
pub fn embedding<'a, T: Element, I: Integer, D: Dimension>(
    input: ArrayView<I, D>,
    table: impl Into<Table<'a, T>>,
    options: EmbeddingOptions,
) -> Result<Array<T, D::Larger>> {
    let table = table.into();
    let (rows, width) = table.view().dim();
    let lookup = Lookup::new(input.view().into_dyn(), rows, options)?;
    let mut output = filled([input.shape(), &[width]].concat(), T::default())?;
    look_up(lookup, table, output.as_slice_mut().expect("row-major"))?;
    Ok(output.into_dimensionality().expect("one more axis"))
}

/// [`embedding`] into a row-major `output`, `[..input's shape, width]`. Every element is written once.
pub fn embedding_into<'a, T: Element, I: Integer, D: Dimension>(
    input: ArrayView<I, D>,
    table: impl Into<Table<'a, T>>,
    options: EmbeddingOptions,
    output: ArrayViewMut<T, D::Larger>,
) -> Result<()> {
    let table = table.into();
    let (rows, width) = table.view().dim();
    let output = output_slice(output, &[input.shape(), &[width]].concat())?;
    look_up(Lookup::new(input.into_dyn(), rows, options)?, table, output)
}
