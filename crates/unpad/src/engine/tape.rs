//! What a forward pass keeps for the gradients.

use ndarray::{Array3, AsArray, Dimension, IxDyn};
use unpad_kernels::{Buffer, Placed, View};
use unpad_model::layout::Place;

use super::batch::scalars;
use crate::{Layout, Program, Result};

/// What [`Stack::record`](crate::Stack::record) keeps for [`Stack::backward`](crate::Stack::backward): about
/// `6 * hidden_size` numbers for each token, layer and direction of an LSTM, and nothing for padding. It can be used
/// more than once.
#[derive(Debug)]
pub struct Tape<T> {
    pub(super) values: Buffer<T>,
    pub(super) layout: Layout,
    /// `[tokens, 1, 1]`, packed.
    pub(super) resets: Option<Array3<bool>>,
    /// Each direction's program, and whether it is a reverse one.
    pub(super) structure: Vec<(Program, bool)>,
}

impl<T> Tape<T> {
    pub(super) fn resets(&self) -> Option<Placed<'_, bool>> {
        self.resets.as_ref().map(|mask| Placed(mask.view(), Place::Packed))
    }
}

/// A tape in the caller's own memory, with the layout and the resets of the batch that it was recorded on.
#[derive(Clone, Debug)]
pub struct TapeView<'a, T> {
    pub(super) values: &'a [T],
    pub(super) layout: &'a Layout,
    resets: Option<View<'a, bool, IxDyn>>,
}

impl<'a, T> TapeView<'a, T> {
    /// What [`Stack::record_onto`](crate::Stack::record_onto) wrote for a batch of this `layout`.
    pub fn new(values: &'a [T], layout: &'a Layout) -> Self {
        Self { values, layout, resets: None }
    }

    /// The `mask` that [`Batch::with_resets`](crate::Batch::with_resets) was given.
    pub fn with_resets<M: Dimension>(self, mask: impl AsArray<'a, bool, M>) -> Self {
        Self { resets: Some(mask.into().into_dyn()), ..self }
    }

    pub(super) fn resets(&self) -> Result<Option<Placed<'a, bool>>> {
        self.resets.clone().map(|mask| scalars("reset", mask, self.layout)).transpose()
    }
}
