//! Copies the live rows of a batch from one layout to another. All packing and unpacking is this.

use ndarray::{Array2, ArrayD, ArrayView, ArrayView2, ArrayViewD, ArrayViewMut, Dimension, Ix3};
use unpad_model::layout::{Place, Placement};

use super::rows::{for_each_run, gather, grouped, output_slice};
use crate::error::refuse;
use crate::memory::filled;
use crate::{Form, Layout, Result};

/// On which side of its sequences a padded array has its padding, and the value that is written there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding<T> {
    /// After each sequence, which is what layers take.
    Right(T),
    /// Before each sequence, so that all end at the last step.
    Left(T),
}

impl<T: Default> Default for Padding<T> {
    fn default() -> Self {
        Self::Right(T::default())
    }
}

impl<T: Copy> Padding<T> {
    pub(super) fn value(self) -> T {
        let (Self::Right(value) | Self::Left(value)) = self;
        value
    }

    /// The steps of padding that come before a sequence.
    fn before(self, layout: &Layout, length: usize) -> usize {
        if matches!(self, Self::Left(_)) && layout.place() == Place::Padded { layout.steps() - length } else { 0 }
    }
}

/// The shape that [`rearrange`] gives to an input of this `shape`: the leading axes of `to`, then a row's own.
///
/// It is an error if `shape` does not start with the axes of `from`, or if the layouts differ in their lengths.
pub fn rearranged_shape(shape: &[usize], from: &Layout, to: &Layout) -> Result<Vec<usize>> {
    let leading = Vec::from_iter(from.leading_axes());
    let Some(row) = shape.strip_prefix(leading.as_slice()) else {
        refuse!(Shape, "the input has shape {shape:?}, but its {:?} layout starts with {leading:?}.", from.form());
    };
    if from.batch() != to.batch() {
        refuse!(Lengths, "the input's layout has {} sequences, but the output's has {}.", from.batch(), to.batch());
    }
    if let Some((index, (old, new))) = from.lengths().iter().zip(to.lengths()).enumerate().find(|(_, (a, b))| a != b) {
        refuse!(Lengths, "lengths[{index}] is {old} in the input's layout, but {new} in the output's.");
    }
    Ok(to.leading_axes().chain(row.iter().copied()).collect())
}

/// The batch `input`, whose layout is `from`, in the layout `to`, which has the same lengths.
///
/// `input` has any strides, and any axes after those of its layout. Its padding never reaches the output.
/// The side of `padding` holds for both arrays, where they are padded. A layout with a mask says itself where its
/// padding is, and takes [`Padding::Right`].
///
/// ```
/// use unpad::{Layout, Padding, ndarray::array};
///
/// let ragged = Layout::concatenated(&[1, 3])?;
/// let padded = unpad::rearrange(array![1, 2, 3, 4].view(), &ragged, &ragged.to_padded(true, None)?, Padding::Right(0))?;
/// assert_eq!(padded, array![[1, 0, 0], [2, 3, 4]].into_dyn());
/// # Ok::<(), unpad::Error>(())
/// ```
pub fn rearrange<T: Copy + Send + Sync, D: Dimension>(
    input: ArrayView<T, D>,
    from: &Layout,
    to: &Layout,
    padding: Padding<T>,
) -> Result<ArrayD<T>> {
    let mut output = filled(rearranged_shape(input.shape(), from, to)?, padding.value())?;
    rearrange_into(input, from, to, padding, output.view_mut())?;
    Ok(output)
}

/// [`rearrange`] into a row-major `output` of the [`rearranged_shape`]. Every element is written once.
pub fn rearrange_into<T: Copy + Send + Sync, D: Dimension, E: Dimension>(
    input: ArrayView<T, D>,
    from: &Layout,
    to: &Layout,
    padding: Padding<T>,
    output: ArrayViewMut<T, E>,
) -> Result<()> {
    unpad_model::shapes::check_side(matches!(padding, Padding::Left(_)), from, to)?;
    let output = output_slice(output, &rearranged_shape(input.shape(), from, to)?)?;
    copy_batch(input.into_dyn(), from, to, padding, output)
}

fn copy_batch<T: Copy + Send + Sync>(
    input: ArrayViewD<T>,
    from: &Layout,
    to: &Layout,
    padding: Padding<T>,
    output: &mut [T],
) -> Result<()> {
    let value = padding.value();
    if input.is_empty() || from.tokens() == 0 {
        output.fill(value);
        return Ok(());
    }
    let leading = from.leading_axes().count();
    let mut input = grouped::<T, Ix3>(input.clone(), &[1, leading - 1, input.ndim() - leading])?;
    if from.form() == Form::BatchFirst {
        input.swap_axes(0, 1);
    }
    let (source, width) = (input.view(), input.dim().2);

    let (lengths, ranks, place) = (from.lengths(), from.unsorted_indices()?, from.place());
    // Which of its real steps a sequence has at a step of a masked output.
    let masked_times = to.mask().map(|mask| real_times(mask, to.form())).transpose()?;
    // Where the input keeps what the output has at this step of this sequence.
    let find = |sequence: usize, step: usize| {
        let length = lengths[sequence];
        let time = match &masked_times {
            Some(times) => Some(times[[sequence, step]]),
            None => step.checked_sub(padding.before(to, length)),
        };
        let time = time.filter(|&time| time < length)?;
        Some(from.schedule().position(place, ranks[sequence], time + padding.before(from, length)))
    };

    let (batch, steps, schedule) = (to.batch(), to.steps(), to.schedule());
    let (lines, end): (_, &(dyn Fn(usize) -> usize + Sync)) = match to.form() {
        Form::TimeFirst => (steps, &|step| (step + 1) * batch),
        Form::BatchFirst => (batch, &|sequence| (sequence + 1) * steps),
        Form::Ragged => (batch, &|sequence| schedule.starts()[sequence] + lengths[sequence]),
        _ => (steps, &|step| schedule.step_rows(step).end),
    };
    for_each_run(output, width, lines, end, |line, rows, run| match to.form() {
        Form::TimeFirst => gather(run, source, rows.map(|sequence| find(sequence, line)), value),
        Form::BatchFirst | Form::Ragged => gather(run, source, rows.map(|step| find(line, step)), value),
        _ => gather(run, source, schedule.order()[rows].iter().map(|&sequence| find(sequence, line)), value),
    });
    Ok(())
}

/// `[batch, time]`: for each real step, the real steps before it. Padding has `usize::MAX`.
fn real_times(mask: ArrayView2<bool>, form: Form) -> Result<Array2<usize>> {
    let by_sequence = if form == Form::BatchFirst { mask } else { mask.reversed_axes() };
    let mut times = filled(by_sequence.raw_dim(), usize::MAX)?;
    for (times, marks) in times.outer_iter_mut().zip(by_sequence.outer_iter()) {
        let real = times.into_iter().zip(marks).filter(|&(_, &is_real)| is_real);
        real.enumerate().for_each(|(count, (time, _))| *time = count);
    }
    Ok(times)
}
