//! Keras repeats the last output at a masked step, where the engine gives zeros.

use numpy::ndarray::{ArrayView2, ArrayViewMut3, s};
use unpad::Real;

/// Each masked step that comes after a real one, as `(sequence, step, the last real step)`.
pub fn repeats(mask: ArrayView2<'_, bool>, reverse: bool) -> impl Iterator<Item = (usize, usize, usize)> {
    let (batch, time) = mask.dim();
    (0..batch).flat_map(move |sequence| {
        let mut last_real = None;
        (0..time).map(move |count| if reverse { time - 1 - count } else { count }).filter_map(move |step| {
            if mask[[sequence, step]] {
                last_real = Some(step);
                return None;
            }
            Some((sequence, step, last_real?))
        })
    })
}

/// Copies real rows of `outputs`, `[batch, time, units]`, to the masked steps that repeat them.
pub fn repeat<T: Real>(mask: ArrayView2<bool>, reverse: bool, mut outputs: ArrayViewMut3<T>) {
    for (sequence, step, real) in repeats(mask, reverse) {
        let (mut copy, original) = outputs.multi_slice_mut((s![sequence, step, ..], s![sequence, real, ..]));
        copy.assign(&original);
    }
}

/// The derivative of [`repeat`]: adds the `gradients` at masked steps to those of the rows that they repeat.
pub fn gather<T: Real>(mask: ArrayView2<bool>, reverse: bool, mut gradients: ArrayViewMut3<T>) {
    for (sequence, step, real) in repeats(mask, reverse) {
        let (copy, mut original) = gradients.multi_slice_mut((s![sequence, step, ..], s![sequence, real, ..]));
        original.zip_mut_with(&copy, |sum, &term| *sum += term);
    }
}
