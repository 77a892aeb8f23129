//! Validated lengths, and where in an array each sequence's rows live.

mod forms;
mod mask;
mod placement;
mod schedule;

use std::fmt::Display;

pub use self::placement::Placement;
pub use self::schedule::{Place, Schedule};
use crate::Result;
use crate::error::{WayOut, refuse, with_way_out};
use crate::memory::collect;

/// Any primitive integer, as a length, an offset or an index.
pub trait Integer: Copy + TryInto<usize> + TryInto<i64> + Display + Send + Sync {}

impl<I: Copy + TryInto<usize> + TryInto<i64> + Display + Send + Sync> Integer for I {}

/// How the rows of a batch are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// `[time, batch, ..]`, padded.
    TimeFirst,
    /// `[batch, time, ..]`, padded.
    BatchFirst,
    /// `[tokens, ..]`: one sequence after another.
    Ragged,
    /// `[tokens, ..]`: step 0 of every sequence, then step 1 of those still running, and so on, longest first.
    Packed,
}

/// The lengths of a batch, and the [`Form`] of its arrays.
///
/// It holds no data: one layout describes a call's input, its output and their gradients.
/// Lengths come in any order and may be 0. They are copied when the layout is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    form: Form,
    /// The size of a padded array's time axis; otherwise the longest length.
    steps: usize,
    schedule: Schedule,
    mask: Option<ndarray::Array2<bool>>,
}

/// A copy of `values`, each read once and none negative.
pub fn counts<I: Integer>(name: &str, values: &[I]) -> Result<Vec<usize>> {
    let mut counts = collect(values.iter().map(|_| 0))?;
    for (index, (count, &value)) in counts.iter_mut().zip(values).enumerate() {
        let Ok(checked) = value.try_into() else {
            refuse!(Lengths, "{name}[{index}] is {value}, but cannot be negative.");
        };
        *count = checked;
    }
    Ok(counts)
}

impl Layout {
    fn new(form: Form, steps: Option<usize>, lengths: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        let mut schedule = Schedule::default();
        schedule.refill(lengths)?;
        Ok(Self { form, steps: steps.unwrap_or(schedule.steps()), schedule, mask: None })
    }

    /// For arrays of shape `[steps, lengths.len(), ..]`.
    pub fn time_first<I: Integer>(steps: usize, lengths: &[I]) -> Result<Self> {
        Self::padded(Form::TimeFirst, steps, lengths)
    }

    /// For arrays of shape `[lengths.len(), steps, ..]`.
    pub fn batch_first<I: Integer>(steps: usize, lengths: &[I]) -> Result<Self> {
        Self::padded(Form::BatchFirst, steps, lengths)
    }

    fn padded<I: Integer>(form: Form, steps: usize, lengths: &[I]) -> Result<Self> {
        let lengths = counts("lengths", lengths)?;
        if let Some(index) = lengths.iter().position(|&length| length > steps) {
            let axis = usize::from(form == Form::BatchFirst);
            let length = lengths[index];
            refuse!(Lengths, "lengths[{index}] is {length}, but the input has {steps} time steps (axis {axis}).");
        }
        Self::new(form, Some(steps), lengths.into_iter())
    }

    /// For a padded array of this `shape`, whose first two axes are time and batch, or the reverse if
    /// `batch_first`. Without `lengths`, every sequence fills the time axis.
    pub fn of_padded<I: Integer>(shape: &[usize], batch_first: bool, lengths: Option<&[I]>) -> Result<Self> {
        let &[first, second, ..] = shape else {
            refuse!(Shape, "the input has shape {shape:?}, but a padded batch needs a time axis and a batch axis.");
        };
        let (form, steps, batch) =
            if batch_first { (Form::BatchFirst, second, first) } else { (Form::TimeFirst, first, second) };
        let Some(lengths) = lengths else { return Self::new(form, Some(steps), std::iter::repeat_n(steps, batch)) };
        let (count, axis) = (lengths.len(), usize::from(!batch_first));
        let layout = || {
            if count != batch {
                refuse!(Lengths, "lengths has {count} entries, but the input has {batch} sequences (axis {axis}).");
            }
            Self::padded(form, steps, lengths)
        };
        layout().map_err(|error| {
            let fits_transposed = count == steps && Self::padded(form, batch, lengths).is_ok();
            if fits_transposed { with_way_out(error, WayOut::BatchFirst(!batch_first)) } else { error }
        })
    }

    /// For an array of shape `[rows, ..]` in which sequence `i` is the rows `offsets[i]..offsets[i + 1]`.
    ///
    /// `offsets` is `[batch + 1]`, starts at 0, never decreases and ends at `rows`.
    pub fn ragged<I: Integer>(rows: usize, offsets: &[I]) -> Result<Self> {
        let offsets = counts("offsets", offsets)?;
        let (Some(&first), Some(&last)) = (offsets.first(), offsets.last()) else {
            refuse!(Lengths, "offsets is empty, but needs one more entry than there are sequences.");
        };
        if first != 0 {
            refuse!(Lengths, "offsets[0] is {first}, but must be 0.");
        }
        if let Some(index) = (1..offsets.len()).find(|&index| offsets[index] < offsets[index - 1]) {
            let (offset, before) = (offsets[index], offsets[index - 1]);
            refuse!(Lengths, "offsets[{index}] is {offset}, but follows {before}: offsets cannot decrease.");
        }
        if last != rows {
            refuse!(Lengths, "offsets[{}] is {last}, but must be the number of rows, {rows}.", offsets.len() - 1);
        }
        Self::new(Form::Ragged, None, offsets.windows(2).map(|pair| pair[1] - pair[0]))
    }

    /// For sequences of these `lengths` laid end to end in an array of shape `[sum of lengths, ..]`.
    pub fn concatenated<I: Integer>(lengths: &[I]) -> Result<Self> {
        Self::new(Form::Ragged, None, counts("lengths", lengths)?.into_iter())
    }

    /// For a packed array of shape `[rows, ..]`, as PyTorch describes one.
    ///
    /// `batch_sizes` is `[steps]`: the rows of each step. `sorted_indices` is `[batch]`: the caller's index of
    /// the k-th longest sequence; entries beyond `batch_sizes[0]` are sequences of length 0.
    /// `unsorted_indices` is its inverse. Either is enough, and with neither the batch is already sorted.
    pub fn packed<I: Integer>(
        rows: usize,
        batch_sizes: &[I],
        sorted_indices: Option<&[I]>,
        unsorted_indices: Option<&[I]>,
    ) -> Result<Self> {
        let sizes = counts("batch_sizes", batch_sizes)?;
        if let Some(step) = sizes.iter().position(|&size| size == 0) {
            refuse!(Lengths, "batch_sizes[{step}] is 0, but every step needs at least one row.");
        }
        if let Some(step) = (1..sizes.len()).find(|&step| sizes[step] > sizes[step - 1]) {
            let (size, before) = (sizes[step], sizes[step - 1]);
            refuse!(Lengths, "batch_sizes[{step}] is {size}, but follows {before}: batch sizes cannot increase.");
        }
        let total: u128 = sizes.iter().map(|&size| size as u128).sum();
        if total != rows as u128 {
            refuse!(Lengths, "batch_sizes adds up to {total}, but the packed data has {rows} rows.");
        }

        let running = sizes.first().copied().unwrap_or(0);
        let sorted = sorted_indices.map(|indices| Permutation::new("sorted_indices", indices, running)).transpose()?;
        let unsorted = unsorted_indices.map(|indices| Permutation::new("unsorted_indices", indices, running));
        let (order, ranks) = match (sorted, unsorted.transpose()?) {
            (Some(sorted), Some(unsorted)) if sorted.inverse != unsorted.values => {
                refuse!(Lengths, "unsorted_indices is not the inverse of sorted_indices.")
            }
            (Some(sorted), _) => (sorted.values, sorted.inverse),
            (None, Some(unsorted)) => (unsorted.inverse, unsorted.values),
            (None, None) => (collect(0..running)?, collect(0..running)?),
        };
        let lengths = ranks.iter().map(|&rank| sizes.partition_point(|&size| size > rank));
        let mut layout = Self::new(Form::Packed, None, lengths)?;
        layout.schedule.reorder(order);
        Ok(layout)
    }

    /// How the rows are arranged.
    pub fn form(&self) -> Form {
        self.form
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.schedule.batch()
    }

    /// The size of a padded array's time axis; otherwise the longest length.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The sum of the lengths.
    pub fn tokens(&self) -> usize {
        self.schedule.tokens()
    }

    /// `[batch]`, in the caller's order.
    pub fn lengths(&self) -> &[usize] {
        self.schedule.lengths()
    }
}

/// Each of `0..len` once.
struct Permutation {
    values: Vec<usize>,
    inverse: Vec<usize>,
}

impl Permutation {
    fn new<I: Integer>(name: &str, values: &[I], at_least: usize) -> Result<Self> {
        let values = counts(name, values)?;
        let len = values.len();
        if len < at_least {
            refuse!(Lengths, "{name} has {len} entries, but batch_sizes[0] is {at_least}.");
        }
        let mut inverse = collect(std::iter::repeat_n(len, len))?;
        for (index, &value) in values.iter().enumerate() {
            match inverse.get_mut(value) {
                None => refuse!(Lengths, "{name}[{index}] is {value}, but there are only {len} sequences."),
                Some(&mut first) if first < len => {
                    refuse!(Lengths, "{name}[{index}] is {value}, but so is {name}[{first}].")
                }
                Some(slot) => *slot = index,
            }
        }
        Ok(Self { values, inverse })
    }
}
