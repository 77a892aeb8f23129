//! Arrays whose allocation fails with an error, never an abort.

use ndarray::{Array, ArrayView, CowArray, Dimension, IntoDimension};

use crate::{Error, ErrorKind, Result};

/// The error for an allocation of this many bytes; `usize::MAX` stands for a size that overflows.
pub fn out_of_memory(bytes: usize) -> Error {
    match bytes {
        usize::MAX => Error::new(ErrorKind::OutOfMemory, "the size of an array overflows."),
        _ => Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes.")),
    }
}

/// Empties `vector` and makes room for `len` elements.
pub fn make_room<T>(vector: &mut Vec<T>, len: usize) -> Result<()> {
    vector.clear();
    vector.try_reserve(len).map_err(|_| out_of_memory(len.saturating_mul(size_of::<T>())))
}

/// The items as a vector.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    make_room(&mut vector, items.len())?;
    items.for_each(|item| vector.push(item));
    Ok(vector)
}

/// An array of `shape` with `value` everywhere.
pub fn filled<T: Clone, S: IntoDimension>(shape: S, value: T) -> Result<Array<T, S::Dim>> {
    let overflow = || out_of_memory(usize::MAX);
    let shape = shape.into_dimension();
    let (len, mut values) = (shape.size_checked().ok_or_else(overflow)?, Vec::new());
    make_room(&mut values, len)?;
    values.resize(len, value);
    Array::from_shape_vec(shape, values).map_err(|_| overflow())
}

/// A row-major array of `convert` applied to each element.
pub fn mapped<A: Copy, B, D: Dimension>(view: ArrayView<A, D>, convert: impl Fn(A) -> B) -> Result<Array<B, D>> {
    let mut values = Vec::new();
    make_room(&mut values, view.len())?;
    match view.as_slice() {
        Some(slice) => values.extend(slice.iter().map(|&value| convert(value))),
        None => view.iter().for_each(|&value| values.push(convert(value))),
    }
    Ok(Array::from_shape_vec(view.raw_dim(), values).expect("one value for each element"))
}

/// The array itself if it is row-major, else a copy that is.
pub fn row_major<T: Copy, D: Dimension>(array: CowArray<T, D>) -> Result<CowArray<T, D>> {
    if array.is_standard_layout() { Ok(array) } else { Ok(mapped(array.view(), |value| value)?.into()) }
}
