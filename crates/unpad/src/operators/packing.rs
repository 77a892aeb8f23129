//! PyTorch's six packing functions. A packed batch is its data, `[tokens, ..]`, and its [`Layout`].

use ndarray::{Array, ArrayD, ArrayView, ArrayViewD, Axis, Dimension, Slice};

use super::rearrange::{Padding, rearrange};
use crate::error::refuse;
use crate::memory::{collect, filled};
use crate::{Form, Integer, Layout, Result};

/// Packs `input`, `[time, batch, ..]` or with `batch_first` `[batch, time, ..]`, into `[tokens, ..]`.
///
/// `lengths` is `[batch]` and may hold zeros. With `enforce_sorted`, lengths that ever increase are an error.
pub fn pack_padded_sequence<T: Copy + Default + Send + Sync, D: Dimension, I: Integer>(
    input: ArrayView<T, D>,
    lengths: &[I],
    batch_first: bool,
    enforce_sorted: bool,
) -> Result<(Array<T, D::Smaller>, Layout)> {
    let padded = Layout::of_padded(input.shape(), batch_first, Some(lengths))?;
    let packed = padded.to_packed(enforce_sorted)?;
    Ok((ranked(rearrange(input, &padded, &packed, Padding::default())?), packed))
}

/// Pads `data`, `[tokens, ..]` in a packed or ragged `layout`, to `[time, batch, ..]` or with `batch_first`
/// `[batch, time, ..]`, in the caller's order. The time axis is `total_length`, or else the longest length.
pub fn pad_packed_sequence<T: Copy + Send + Sync, D: Dimension>(
    data: ArrayView<T, D>,
    layout: &Layout,
    batch_first: bool,
    padding_value: T,
    total_length: Option<usize>,
) -> Result<Array<T, D::Larger>> {
    check_unpadded(layout)?;
    rearrange(data, layout, &layout.to_padded(batch_first, total_length)?, Padding::Right(padding_value)).map(ranked)
}

/// Packs `sequences`, each `[time, ..]`, into `[tokens, ..]`.
///
/// With `enforce_sorted`, a sequence that is longer than the one before it is an error.
pub fn pack_sequence<T: Copy + Default + Send + Sync, D: Dimension>(
    sequences: &[ArrayView<T, D>],
    enforce_sorted: bool,
) -> Result<(Array<T, D>, Layout)> {
    let (values, ragged) = concatenate(sequences, T::default())?;
    let packed = ragged.to_packed(enforce_sorted)?;
    Ok((ranked(rearrange(values.view(), &ragged, &packed, Padding::default())?), packed))
}

/// The sequences of `data`, `[tokens, ..]` in a packed or ragged `layout`: each `[time, ..]`, in the caller's order.
pub fn unpack_sequence<T: Copy + Default + Send + Sync, D: Dimension>(
    data: ArrayView<T, D>,
    layout: &Layout,
) -> Result<Vec<Array<T, D>>> {
    check_unpadded(layout)?;
    split(data.into_dyn(), layout)
}

/// Pads `sequences`, each `[time, ..]`, to `[longest, batch, ..]` or with `batch_first` `[batch, longest, ..]`.
pub fn pad_sequence<T: Copy + Send + Sync, D: Dimension>(
    sequences: &[ArrayView<T, D>],
    batch_first: bool,
    padding: Padding<T>,
) -> Result<Array<T, D::Larger>> {
    let (values, ragged) = concatenate(sequences, padding.value())?;
    rearrange(values.view(), &ragged, &ragged.to_padded(batch_first, None)?, padding).map(ranked)
}

/// The sequences of `padded`, `[time, batch, ..]` or with `batch_first` `[batch, time, ..]`: each `[length, ..]`.
pub fn unpad_sequence<T: Copy + Default + Send + Sync, D: Dimension, I: Integer>(
    padded: ArrayView<T, D>,
    lengths: &[I],
    batch_first: bool,
) -> Result<Vec<Array<T, D::Smaller>>> {
    let layout = Layout::of_padded(padded.shape(), batch_first, Some(lengths))?;
    split(padded.into_dyn(), &layout)
}

fn check_unpadded(layout: &Layout) -> Result<()> {
    if !matches!(layout.form(), Form::Packed | Form::Ragged) {
        refuse!(Argument, "the layout is {:?}, but must be packed or ragged. `rearrange` takes any.", layout.form());
    }
    Ok(())
}

fn ranked<T, D: Dimension>(array: ArrayD<T>) -> Array<T, D> {
    array.into_dimensionality().expect("the rank follows from the two forms")
}

/// The sequences end to end. With none, every axis of a row has size 0. `blank` is any value.
fn concatenate<T: Copy, D: Dimension>(sequences: &[ArrayView<T, D>], blank: T) -> Result<(Array<T, D>, Layout)> {
    let mut shape = sequences.first().map_or_else(|| D::zeros(D::NDIM.unwrap_or(1)), |first| first.raw_dim());
    let Some((_, row)) = shape.slice().split_first() else {
        refuse!(Shape, "sequences[0] has no axes, but a sequence needs a time axis.");
    };
    if let Some(index) = sequences.iter().position(|sequence| sequence.shape().get(1..) != Some(row)) {
        let (found, first) = (sequences[index].shape(), shape.slice());
        refuse!(
            Shape,
            "sequences[{index}] has shape {found:?}, but sequences[0] has {first:?}: only axis 0 may differ."
        );
    }
    let layout = Layout::concatenated(&collect(sequences.iter().map(|sequence| sequence.shape()[0]))?)?;
    shape[0] = layout.tokens();
    let mut values = filled(shape, blank)?;
    for (sequence, rows) in sequences.iter().zip(layout.offsets()?.windows(2)) {
        values.slice_axis_mut(Axis(0), Slice::from(rows[0]..rows[1])).assign(sequence);
    }
    Ok((values, layout))
}

/// A copy of each sequence of a batch.
fn split<T: Copy + Default + Send + Sync, D: Dimension>(
    batch: ArrayViewD<T>,
    layout: &Layout,
) -> Result<Vec<Array<T, D>>> {
    let values = rearrange(batch, layout, &layout.to_form(Form::Ragged)?, Padding::default())?;
    let mut sequences = Vec::new();
    crate::memory::make_room(&mut sequences, layout.batch())?;
    for rows in layout.offsets()?.windows(2) {
        let sequence = values.slice_axis(Axis(0), Slice::from(rows[0]..rows[1]));
        let elements = collect(sequence.as_slice().expect("whole rows of a row-major array").iter().copied())?;
        sequences.push(ranked(Array::from_shape_vec(sequence.raw_dim(), elements).expect("one for each element")));
    }
    Ok(sequences)
}
