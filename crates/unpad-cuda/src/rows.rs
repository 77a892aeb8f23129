//! A layout's schedule, as tables on the device.

use unpad::ndarray::Array1;
use unpad::{Form, Layout, Result};
use unpad_model::layout::Placement;
use unpad_model::{memory, refuse};

use crate::kernel::{Address, shared_struct};
use crate::{Gpu, Tensor};

shared_struct! {
    /// The sequences of a batch.
    pub(crate) struct Batch {
        count: i64 = "i64",
        /// `[count]`, in the caller's order.
        lengths: Address = "const i64*",
        /// `[count]`: the caller's index of each rank.
        order: Address = "const i64*",
    }
}

shared_struct! {
    /// A step of a sequence lives in the row `by_sequence[sequence] + by_time[time]`.
    pub(crate) struct Rows {
        /// `[batch]`, in the caller's order.
        by_sequence: Address = "const i64*",
        /// `[steps]`, or absent if it is `time * stride`.
        by_time: Address = "const i64*",
        stride: i64 = "i64",
    }
}

/// A batch, and where its rows are in two arrays.
pub(crate) struct Tables {
    pub batch: Batch,
    pub from: Rows,
    pub to: Rows,
    _memory: Tensor,
}

impl Tables {
    /// Uploads them in one copy. The layouts have the same lengths, and the order is that of `to`.
    pub fn new(gpu: &Gpu, from: &Layout, to: &Layout) -> Result<Self> {
        if from.mask().or(to.mask()).is_some() {
            refuse!(Unsupported, "a layout with a mask is not served on CUDA.");
        }
        let count = to.batch();
        let steps = |layout: &Layout| if layout.form() == Form::Packed { layout.steps() } else { 0 };
        let sizes = [count, count, count, steps(from), count, steps(to)];
        let mut values: Array1<i64> = memory::filled(sizes.iter().sum::<usize>(), 0)?;
        let mut rest = values.as_slice_mut().expect("row-major");
        let [lengths, order, from_sequence, from_time, to_sequence, to_time] =
            sizes.map(|size| rest.split_off_mut(..size).expect("counted above"));
        fill(lengths, to.lengths().iter().copied());
        fill(order, to.schedule().order().iter().copied());
        let (from_stride, to_stride) = (describe(from, from_sequence, from_time)?, describe(to, to_sequence, to_time)?);

        let memory = gpu.upload_owned(values)?;
        let mut next = memory.address();
        let [lengths, order, from_sequence, from_time, to_sequence, to_time] = sizes.map(|size| {
            let start = next;
            next += (size * size_of::<i64>()) as u64;
            if size == 0 { 0 } else { start }
        });
        Ok(Self {
            batch: Batch { count: count as i64, lengths, order },
            from: Rows { by_sequence: from_sequence, by_time: from_time, stride: from_stride as i64 },
            to: Rows { by_sequence: to_sequence, by_time: to_time, stride: to_stride as i64 },
            _memory: memory,
        })
    }
}

fn fill(table: &mut [i64], values: impl Iterator<Item = usize>) {
    table.iter_mut().zip(values).for_each(|(entry, value)| *entry = value as i64);
}

/// Fills the tables of [`Rows`], and returns its stride.
fn describe(layout: &Layout, by_sequence: &mut [i64], by_time: &mut [i64]) -> Result<usize> {
    let schedule = layout.schedule();
    match layout.form() {
        Form::TimeFirst => fill(by_sequence, 0..),
        Form::BatchFirst => fill(by_sequence, (0..).map(|sequence| sequence * layout.steps())),
        Form::Ragged => fill(by_sequence, schedule.starts().iter().copied()),
        Form::Packed => {
            schedule.order().iter().zip(0..).for_each(|(&sequence, rank)| by_sequence[sequence] = rank);
            fill(by_time, (0..).map(|step| schedule.step_rows(step).start));
        }
        form => refuse!(Unsupported, "the form {form:?} is not served on CUDA."),
    }
    Ok(if layout.form() == Form::TimeFirst { layout.batch() } else { 1 })
}
