//! Padded batches whose real steps may lie anywhere.

use ndarray::{ArrayView2, AsArray, Ix2};

use super::{Form, Layout};
use crate::Result;
use crate::memory::mapped;

impl Layout {
    /// For padded arrays whose first two axes are those of `mask`: `[time, batch]`, or `[batch, time]` if
    /// `batch_first`. The mask is true where a step is real, and is copied.
    ///
    /// A sequence is its real steps, in order, and its length is their number. The other steps are padding.
    pub fn masked<'a>(mask: impl AsArray<'a, bool, Ix2>, batch_first: bool) -> Result<Self> {
        let mask = mapped(mask.into(), |is_real| is_real)?;
        let (form, by_sequence) =
            if batch_first { (Form::BatchFirst, mask.view()) } else { (Form::TimeFirst, mask.t()) };
        let lengths = by_sequence.outer_iter().map(|marks| marks.fold(0, |sum, &is_real| sum + usize::from(is_real)));
        let mut layout = Self::new(form, Some(by_sequence.ncols()), lengths)?;
        layout.schedule.spread(by_sequence)?;
        layout.mask = Some(mask);
        Ok(layout)
    }

    /// The mask of a layout that was made by [`Layout::masked`], with the same axes, row-major.
    pub fn mask(&self) -> Option<ArrayView2<'_, bool>> {
        self.mask.as_ref().map(|mask| mask.view())
    }
}
