//! What a back end needs to know of a layout.

use ndarray::{ArrayBase, Axis, Dimension, Ix2, Ix3, RawData};

use super::{Form, Layout, Place, Schedule};
use crate::{Result, refuse};

/// The side of a [`Layout`] that users do not see.
pub trait Placement {
    /// Becomes [`Layout::concatenated`] of `lengths`, in the memory that it has.
    fn refill_concatenated(&mut self, lengths: &[usize]) -> Result<()>;

    /// The order in which the sequences run.
    fn schedule(&self) -> &Schedule;

    /// How its arrays' rows are found.
    fn place(&self) -> Place;

    /// The sizes of the one or two axes that come before a row's own.
    fn leading_axes(&self) -> impl Iterator<Item = usize> + Clone;

    /// Checks that the array called `name`, of this `shape`, holds this batch in rows of `width`.
    fn check_rows(&self, name: &str, shape: &[usize], width: usize) -> Result<()>;

    /// Checks `array` in that way, and gives it the axes of [`Place`].
    fn rows<S: RawData, D: Dimension>(
        &self,
        name: &str,
        array: ArrayBase<S, D>,
        width: usize,
    ) -> Result<ArrayBase<S, Ix3>>;
}

impl Placement for Layout {
    fn refill_concatenated(&mut self, lengths: &[usize]) -> Result<()> {
        self.schedule.refill(lengths.iter().copied())?;
        (self.form, self.steps, self.mask) = (Form::Ragged, self.schedule.steps(), None);
        Ok(())
    }

    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn place(&self) -> Place {
        match self.form {
            Form::TimeFirst | Form::BatchFirst => Place::Padded,
            Form::Ragged => Place::Ragged,
            Form::Packed => Place::Packed,
        }
    }

    fn leading_axes(&self) -> impl Iterator<Item = usize> + Clone {
        let (first, second) = match self.form {
            Form::TimeFirst => (self.steps, Some(self.batch())),
            Form::BatchFirst => (self.batch(), Some(self.steps)),
            Form::Ragged | Form::Packed => (self.tokens(), None),
        };
        std::iter::once(first).chain(second)
    }

    fn check_rows(&self, name: &str, shape: &[usize], width: usize) -> Result<()> {
        let expected = self.leading_axes().chain([width]);
        if !expected.clone().eq(shape.iter().copied()) {
            let axes = match self.form {
                Form::TimeFirst => "time, batch",
                Form::BatchFirst => "batch, time",
                Form::Ragged | Form::Packed => "tokens",
            };
            let expected = Vec::from_iter(expected);
            refuse!(Shape, "{name} has shape {shape:?}, but must be {expected:?} ({axes}, features).");
        }
        Ok(())
    }

    fn rows<S: RawData, D: Dimension>(
        &self,
        name: &str,
        array: ArrayBase<S, D>,
        width: usize,
    ) -> Result<ArrayBase<S, Ix3>> {
        self.check_rows(name, array.shape(), width)?;
        if self.place() != Place::Padded {
            return Ok(array.into_dimensionality::<Ix2>().expect("checked above").insert_axis(Axis(1)));
        }
        let mut array = array.into_dimensionality::<Ix3>().expect("checked above");
        if self.form == Form::BatchFirst {
            array.swap_axes(0, 1);
        }
        Ok(array)
    }
}
