//! An embedding folded into the first layer's input product.

use std::sync::Arc;

use ndarray::{Array2, ArrayView, ArrayViewMut, AsArray, Axis, Dimension, Ix2};
use unpad_kernels::{Context, Input};
use unpad_model::layout::Placement;

use super::batch::scalars;
use super::staging::Staged;
use super::state::StateMut;
use crate::error::refuse;
use crate::memory::{filled, row_major};
use crate::{Batch, Element, Integer, Layout, Output, Real, Result, Rnn, State};

/// An [`Rnn`] that reads indices into a table. Made by [`Rnn::with_embedding`].
#[derive(Clone, Debug)]
pub struct EmbeddedRnn<T: Real = f32> {
    rnn: Rnn<T>,
    /// For each direction of the first layer, `[vocabulary, gates]`: the input's product for each index.
    folded: Arc<[Array2<T>]>,
}

impl<T: Real> Rnn<T> {
    /// Multiplies each row of `table`, `[vocabulary, input_size]`, by the first layer's input weights now, so that
    /// no call has to. Results keep their bits. It takes `vocabulary * gates * hidden_size * directions` numbers.
    pub fn with_embedding<'a>(&self, table: impl AsArray<'a, T, Ix2>) -> Result<EmbeddedRnn<T>> {
        let (table, inputs) = (row_major(table.into().into())?, self.stack().input_size());
        if table.ncols() != inputs {
            refuse!(Shape, "the table has shape {:?}, but the layer reads rows of {inputs}.", table.shape());
        }
        let first_layer = self.directions[..self.stack().directions()].iter();
        let folded = first_layer
            .map(|direction| Context::with_current(|context| direction.fold(context, table.view())))
            .collect::<Result<_, _>>()?;
        Ok(EmbeddedRnn { rnn: self.clone(), folded })
    }
}

impl<T: Real + Element<Compute = T>> EmbeddedRnn<T> {
    /// The layers behind the table.
    pub fn rnn(&self) -> &Rnn<T> {
        &self.rnn
    }

    /// As [`Rnn::run`] on the table's rows. `indices` is `[time, batch]`, `[batch, time]` or `[tokens]`,
    /// as `layout` says. Its padding is not read.
    pub fn run<I: Integer, D: Dimension>(
        &self,
        indices: ArrayView<I, D>,
        layout: &Layout,
        state: Option<&State<T>>,
    ) -> Result<Output<T, D::Larger>> {
        let stack = self.rnn.stack();
        let mut state = State::starting_from(state, stack, layout.batch(), self.rnn.is_batch_first())?;
        let mut shape = indices.view().insert_axis(Axis(indices.ndim())).raw_dim();
        shape[indices.ndim()] = stack.output_size();
        let mut values = filled(shape, T::zero())?;
        self.run_into(indices, layout, values.view_mut(), &mut state)?;
        Ok(Output { values, state })
    }

    /// As [`Rnn::run_into`] on the table's rows.
    pub fn run_into<I: Integer, D: Dimension>(
        &self,
        indices: ArrayView<I, D>,
        layout: &Layout,
        output: ArrayViewMut<T, D::Larger>,
        state: &mut State<T>,
    ) -> Result<()> {
        self.run_batch(Batch::new(indices.view(), layout), output, state)
    }

    /// As [`EmbeddedRnn::run_into`], for a batch of indices that may have [resets](Batch::with_resets).
    pub fn run_batch<I: Integer, D: Dimension>(
        &self,
        indices: Batch<I, D>,
        output: ArrayViewMut<T, D::Larger>,
        state: &mut State<T>,
    ) -> Result<()> {
        scalars("the input", indices.values.view().into_dyn(), indices.layout)?;
        let state = state.checked(self.rnn.stack(), indices.layout.batch(), self.rnn.is_batch_first())?;
        self.advance(&indices, output, state)
    }

    pub(super) fn advance<I: Integer, D: Dimension>(
        &self,
        batch: &Batch<I, D>,
        output: ArrayViewMut<T, D::Larger>,
        state: StateMut<T>,
    ) -> Result<()> {
        let (layout, schedule) = (batch.layout, batch.layout.schedule());
        let indices = scalars("the input", batch.values.view().into_dyn(), layout)?;
        let (mut checked, vocabulary) = (Staged::new(layout, 1)?, self.folded[0].nrows());
        let mut packed = checked.placed_mut().0;
        for time in 0..schedule.steps() {
            for (rank, row) in schedule.step_rows(time).enumerate() {
                let [major, minor] = schedule.position(indices.1, rank, time);
                let (index, sequence) = (indices.0[[major, minor, 0]], schedule.order()[rank]);
                let Some(index) = TryInto::<usize>::try_into(index).ok().filter(|&index| index < vocabulary) else {
                    let time = if layout.mask().is_some() { major } else { time };
                    refuse!(
                        Index,
                        "sequence {sequence} has index {index} at time {time}, but the table has {vocabulary} rows."
                    );
                };
                packed[[row, 0, 0]] = index;
            }
        }
        let inputs = [0, self.folded.len() - 1].map(|side| Input::Folded(checked.placed(), self.folded[side].view()));
        self.rnn.pass(state).fill(layout, inputs, batch.resets()?, output)
    }
}
