//! A layer's input.

use ndarray::{ArrayView, AsArray, Axis, Dimension, IxDyn};
use unpad_kernels::{Placed, View};
use unpad_model::layout::Placement;

use crate::error::refuse;
use crate::{Layout, Result};

/// An array of rows, and the [`Layout`] that says which sequence and time each belongs to.
///
/// The array is `[time, batch, features]`, `[batch, time, features]` or `[tokens, features]`, with any strides.
/// Its shape is checked when it is used.
#[derive(Clone, Debug)]
pub struct Batch<'a, E, D: Dimension> {
    pub(super) values: View<'a, E, D>,
    pub(super) layout: &'a Layout,
    resets: Option<View<'a, bool, IxDyn>>,
}

impl<'a, E, D: Dimension> Batch<'a, E, D> {
    /// `values` arranged as `layout` says.
    pub fn new(values: impl AsArray<'a, E, D>, layout: &'a Layout) -> Self {
        Self { values: values.into(), layout, resets: None }
    }

    /// Begins a new episode at each time that `mask` marks: the state is zero there, and a reverse direction
    /// restarts at the time before. `mask` has the shape of the values without their features.
    pub fn with_resets<M: Dimension>(self, mask: impl AsArray<'a, bool, M>) -> Self {
        Self { resets: Some(mask.into().into_dyn()), ..self }
    }

    pub(super) fn resets(&self) -> Result<Option<Placed<'a, bool>>> {
        self.resets.clone().map(|mask| scalars("reset", mask, self.layout)).transpose()
    }
}

impl<'a, E> Batch<'a, E, IxDyn> {
    /// A row-major slice, in rows of `features`.
    pub fn from_slice(values: &'a [E], features: usize, layout: &'a Layout) -> Result<Self> {
        let shape = Vec::from_iter(layout.leading_axes().chain([features]));
        match ArrayView::from_shape(&shape[..], values) {
            Ok(view) if view.len() == values.len() => Ok(Self::new(view, layout)),
            _ => refuse!(Shape, "the input has {} elements, which is not the shape {shape:?}.", values.len()),
        }
    }
}

/// An array with one element for each row of `layout`, as rows of width 1.
pub(super) fn scalars<'a, A>(name: &str, array: View<'a, A, IxDyn>, layout: &Layout) -> Result<Placed<'a, A>> {
    if !layout.leading_axes().eq(array.shape().iter().copied()) {
        let (shape, expected) = (array.shape(), Vec::from_iter(layout.leading_axes()));
        refuse!(Shape, "{name} has shape {shape:?}, but must be {expected:?}: one entry for each row of the input.");
    }
    let last = Axis(array.ndim());
    Ok(Placed(layout.rows(name, array.insert_axis(last), 1)?, layout.place()))
}
