//! A layout's schedule, as tables on the device.

use unpad::ndarray::Array1;
use unpad::{Form, Layout, Result};
use unpad_model::layout::{Place, Placement};
use unpad_model::{memory, refuse};

use crate::kernel::{Address, shared_struct};
use crate::{Gpu, Tensor};

shared_struct! {
    /// The sequences of a batch.
    pub(crate) struct Batch {
        count: i64 = "i64",
        /// The longest length.
        steps: i64 = "i64",
        /// `[count]`, in the caller's order.
        lengths: Address = "const i64*",
        /// `[count]`: the caller's index of each rank.
        order: Address = "const i64*",
        /// `[count]`: the inverse of `order`.
        ranks: Address = "const i64*",
        /// `[steps]`: the first packed row of each.
        step_starts: Address = "const i64*",
    }
}

shared_struct! {
    /// The rows of an array. A step of a sequence lives in the row `by_sequence[sequence] + by_time[time]`.
    pub(crate) struct Rows {
        form: i64 = "i64",
        /// With the padding.
        count: i64 = "i64",
        /// The size of a padded array's time axis; otherwise the longest length.
        steps: i64 = "i64",
        /// `[batch]`, in the caller's order.
        by_sequence: Address = "const i64*",
        /// `[steps]`, or absent if it is `time * stride`.
        by_time: Address = "const i64*",
        stride: i64 = "i64",
        /// Under a mask, `[tokens]`: the sum is a ragged row, and this gives the array's own.
        places: Address = "const i64*",
        /// Under a mask, `[count]`: how many real steps of its sequence come before each row, or -1 for padding.
        times: Address = "const i64*",
    }
}

impl Batch {
    /// The rows of its packed form, which has `tokens` of them.
    pub fn packed(self, tokens: usize) -> Rows {
        Rows {
            form: Form::Packed as i64,
            count: tokens as i64,
            steps: self.steps,
            by_sequence: self.ranks,
            by_time: self.step_starts,
            ..Rows::default()
        }
    }
}

impl Rows {
    pub fn is_padded(self) -> bool {
        [Form::TimeFirst as i64, Form::BatchFirst as i64].contains(&self.form)
    }
}

/// A batch, and where its rows are in `N` arrays.
pub(crate) struct Tables<const N: usize> {
    pub batch: Batch,
    pub rows: [Rows; N],
    pub memory: Tensor,
}

/// Tables one after another, on the host.
struct Draft(Vec<i64>);

impl Draft {
    /// Appends a table, and returns its place in bytes. That is never 0, which stands for an absent one.
    fn push(&mut self, values: impl ExactSizeIterator<Item = i64>) -> Result<Address> {
        let place = size_of_val(&self.0[..]) as Address;
        self.0.try_reserve(values.len()).map_err(|_| memory::out_of_memory(values.len().saturating_mul(8)))?;
        self.0.extend(values);
        Ok(place)
    }

    fn counts(&mut self, values: impl ExactSizeIterator<Item = usize>) -> Result<Address> {
        self.push(values.map(|value| value as i64))
    }

    fn batch(&mut self, layout: &Layout) -> Result<Batch> {
        let schedule = layout.schedule();
        Ok(Batch {
            count: schedule.batch() as i64,
            steps: schedule.steps() as i64,
            lengths: self.counts(schedule.lengths().iter().copied())?,
            order: self.counts(schedule.order().iter().copied())?,
            ranks: self.counts(layout.unsorted_indices()?.into_iter())?,
            step_starts: self.counts((0..schedule.steps()).map(|step| schedule.step_rows(step).start))?,
        })
    }

    /// `batch` has the lengths of `layout`.
    fn rows(&mut self, layout: &Layout, batch: Batch) -> Result<Rows> {
        let (schedule, sequences) = (layout.schedule(), 0..layout.batch());
        let count = layout.leading_axes().product::<usize>();
        let mut rows = Rows { form: layout.form() as i64, count: count as i64, stride: 1, ..Rows::default() };
        rows.steps = layout.steps() as i64;
        match layout.form() {
            form if form == Form::Ragged || layout.mask().is_some() => {
                rows.by_sequence = self.counts(schedule.starts().iter().copied())?;
            }
            Form::TimeFirst => (rows.by_sequence, rows.stride) = (self.counts(sequences)?, batch.count),
            Form::BatchFirst => rows.by_sequence = self.counts(sequences.map(|sequence| sequence * layout.steps()))?,
            Form::Packed => {
                rows.by_sequence = self.counts(layout.unsorted_indices()?.into_iter())?;
                rows.by_time = batch.step_starts;
            }
            form => refuse!(Unsupported, "the form {form:?} is not served on CUDA."),
        }
        if layout.mask().is_none() {
            return Ok(rows);
        }

        let mut places = memory::collect(std::iter::repeat_n(0, layout.tokens()))?;
        let mut times = memory::collect(std::iter::repeat_n(-1, count))?;
        for (rank, time) in tokens_of(layout) {
            let [place, sequence] = schedule.position(Place::Padded, rank, time);
            let is_time_first = layout.form() == Form::TimeFirst;
            let row = if is_time_first { place * layout.batch() + sequence } else { sequence * layout.steps() + place };
            places[schedule.starts()[sequence] + time] = row;
            times[row] = time as i64;
        }
        Ok(Rows { places: self.counts(places.into_iter())?, times: self.push(times.into_iter())?, ..rows })
    }
}

/// The rank and the time of each token.
fn tokens_of(layout: &Layout) -> impl Iterator<Item = (usize, usize)> {
    (0..layout.batch()).flat_map(|rank| (0..layout.schedule().length(rank)).map(move |time| (rank, time)))
}

impl<const N: usize> Tables<N> {
    /// Uploads them in one copy. The layouts have the same lengths, and the order is that of the first.
    ///
    /// An array of each layout exists, so its rows can be counted.
    pub fn new(gpu: &Gpu, layouts: [&Layout; N]) -> Result<Self> {
        let mut draft = Draft(vec![0]);
        let mut batch = draft.batch(layouts[0])?;
        let mut rows = [Rows::default(); N];
        for (rows, layout) in rows.iter_mut().zip(layouts) {
            *rows = draft.rows(layout, batch)?;
        }

        let memory = gpu.upload_into(Gpu::temporary, Array1::from_vec(draft.0))?;
        let of_batch = [&mut batch.lengths, &mut batch.order, &mut batch.ranks, &mut batch.step_starts];
        let of_rows = rows
            .iter_mut()
            .flat_map(|rows| [&mut rows.by_sequence, &mut rows.by_time, &mut rows.places, &mut rows.times]);
        for place in of_batch.into_iter().chain(of_rows).filter(|place| **place != 0) {
            *place += memory.address();
        }
        Ok(Self { batch, rows, memory })
    }
}
