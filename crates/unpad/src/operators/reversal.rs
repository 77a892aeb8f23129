//! Reverses each sequence of a padded batch within its own length.

use std::ops::Range;

use ndarray::{Array, ArrayView, ArrayViewD, ArrayViewMut, Axis, Dimension, Ix5};
use unpad_model::operators::Reversal;

use super::rows::{for_each_run, gather, grouped, output_slice};
use crate::memory::filled;
use crate::{Integer, Result};

fn reverse<T: Copy + Send + Sync>(reversal: &Reversal, input: ArrayViewD<T>, output: &mut [T]) -> Result<()> {
    // Any value: `gather` wants a padding, and there is none.
    let Some(&unused) = input.first() else { return Ok(()) };
    let (outer, inner) = (reversal.seq_axis.min(reversal.batch_axis), reversal.seq_axis.max(reversal.batch_axis));
    let input = grouped::<T, Ix5>(input.clone(), &[outer, 1, inner - outer - 1, 1, input.ndim() - inner - 1])?;
    let (before, outers, between, inners, width) = input.dim();
    let mirror = |step: usize, length: usize| if step < length { length - 1 - step } else { step };

    // A line is everything along the inner of the two axes.
    let write = |line: usize, rows: Range<usize>, run: &mut [T]| {
        let (plane, index) = (line / between, line / between % outers);
        let source = input.view().index_axis_move(Axis(0), plane / outers).index_axis_move(Axis(1), line % between);
        if reversal.seq_axis == outer {
            let positions = rows.map(|sequence| Some([mirror(index, reversal.lengths[sequence]), sequence]));
            return gather(run, source, positions, unused);
        }
        let length = reversal.lengths[index];
        match source.index_axis_move(Axis(0), index).to_slice() {
            Some(sequence) if width == 1 => reverse_elements(run, sequence, rows, length),
            _ => gather(run, source, rows.map(|step| Some([index, mirror(step, length)])), unused),
        }
    };
    for_each_run(output, width, before * outers * between, |line| (line + 1) * inners, write);
    Ok(())
}

/// Writes these `steps` of a reversed `sequence` of single elements, in loops that vectorise.
fn reverse_elements<T: Copy>(output: &mut [T], sequence: &[T], steps: Range<usize>, length: usize) {
    let (reversed, kept) = output.split_at_mut(length.clamp(steps.start, steps.end) - steps.start);
    let mirrored = sequence[..length.saturating_sub(steps.start)].iter().rev();
    reversed.iter_mut().zip(mirrored).for_each(|(element, &value)| *element = value);
    kept.copy_from_slice(&sequence[steps.end - kept.len()..steps.end]);
}

/// A row-major copy of `input` in which, for each index `b` along `batch_axis`, the first `seq_lengths[b]` elements
/// along `seq_axis` are reversed.
///
/// `input` has any strides and at least two axes. The two axes come in either order, and count from the end if negative.
///
/// ```
/// use unpad::ndarray::array;
///
/// let reversed = unpad::reverse_sequence(array![[1, 2, 3], [4, 5, 6]].view(), &[3, 2], 1, 0)?;
/// assert_eq!(reversed, array![[3, 2, 1], [5, 4, 6]]);
/// # Ok::<(), unpad::Error>(())
/// ```
pub fn reverse_sequence<T: Copy + Default + Send + Sync, D: Dimension, I: Integer>(
    input: ArrayView<T, D>,
    seq_lengths: &[I],
    seq_axis: isize,
    batch_axis: isize,
) -> Result<Array<T, D>> {
    let reversal = Reversal::new(input.shape(), seq_lengths, seq_axis, batch_axis)?;
    let mut output = filled(input.raw_dim(), T::default())?;
    reverse(&reversal, input.into_dyn(), output.as_slice_mut().expect("row-major"))?;
    Ok(output)
}

/// [`reverse_sequence`] into a row-major `output` of the input's shape. Every element is written once.
pub fn reverse_sequence_into<T: Copy + Send + Sync, D: Dimension, I: Integer>(
    input: ArrayView<T, D>,
    seq_lengths: &[I],
    seq_axis: isize,
    batch_axis: isize,
    output: ArrayViewMut<T, D>,
) -> Result<()> {
    let reversal = Reversal::new(input.shape(), seq_lengths, seq_axis, batch_axis)?;
    let output = output_slice(output, input.shape())?;
    reverse(&reversal, input.into_dyn(), output)
}
