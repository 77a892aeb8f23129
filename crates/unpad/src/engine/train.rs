//! Running weights that change between calls, and recording a tape.

use ndarray::{ArrayViewD, ArrayViewMut, ArrayViewMutD, Dimension};
use unpad_kernels::{Buffer, PlacedMut};
use unpad_model::layout::{Place, Placement};

use super::Tape;
use super::staging::convert_rows;
use crate::error::refuse;
use crate::memory::filled;
use crate::{Batch, Element, Layout, Output, Program, Real, Result, Stack, State};

/// Refuses a tape of `len` numbers, unless that is what the batch `needs`.
pub(super) fn check_tape_len(len: usize, needs: usize) -> Result<()> {
    if len != needs {
        refuse!(Shape, "the tape has {len} numbers, but this batch needs {needs}.");
    }
    Ok(())
}

impl<T: Real + Element<Compute = T>> Stack<'_, T> {
    /// Every weight and bias with its PyTorch name, in PyTorch's order; or a program's, with its own.
    pub fn parameters(&self) -> impl Iterator<Item = (String, ArrayViewD<'_, T>)> {
        (0..self.layers.count()).flat_map(move |index| {
            self.layers.parameters(index).map(move |(name, array)| (self.layers.key(index, name), array))
        })
    }

    /// The same arrays, to update. One that is borrowed is copied first.
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = ArrayViewMutD<'_, T>> {
        self.layers.parameters_mut().into_iter()
    }

    /// A state of zeros for `batch` sequences.
    pub fn zero_state(&self, batch: usize) -> Result<State<T>> {
        State::zeros(self, batch, false)
    }

    /// As [`Rnn::run_into`](crate::Rnn::run_into), with the same bits, from weights that are not prepared.
    pub fn run_into<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
    ) -> Result<()> {
        self.in_place().run_into(batch, output, state)
    }

    /// Runs `batch` from `state`, or from [`Stack::initial_state`], and keeps what [`Stack::backward`] needs.
    ///
    /// ```
    /// use unpad::ndarray::{Array2, array};
    /// use unpad::{Batch, Cell, Layout, Stack, Weights};
    ///
    /// let small = |columns| Array2::from_shape_fn((4 * 8, columns), |(i, j)| ((3 * i + 7 * j) % 11) as f32 / 20.0 - 0.25);
    /// let mut stack = Stack::new(vec![Weights::new(Cell::lstm(), small(1), small(8))])?;
    /// let (x, layout) = (array![[1.0f32], [0.5], [1.0]], Layout::concatenated(&[1, 2])?);
    /// let mut gradients = stack.gradients(None)?;
    ///
    /// let mut loss = f32::INFINITY;
    /// for _ in 0..200 {
    ///     let (output, tape) = stack.record(Batch::new(&x, &layout), None)?;
    ///     let error = output.values - 0.3;
    ///     loss = error.pow2().sum() / 2.0;
    ///     stack.backward(&tape, x.view(), Some(error.view()), None, &mut gradients)?;
    ///     for (mut weight, gradient) in stack.parameters_mut().zip(gradients.parameters.iter().flatten()) {
    ///         weight.scaled_add(-0.5, gradient);
    ///     }
    /// }
    /// assert!(loss < 0.1);
    /// # Ok::<(), unpad::Error>(())
    /// ```
    pub fn record<D: Dimension>(
        &self,
        batch: Batch<T, D>,
        state: Option<&State<T>>,
    ) -> Result<(Output<T, D>, Tape<T>)> {
        let mut output = Output::before(&batch, self, State::starting_from(state, self, batch.layout.batch(), false)?)?;
        let tape = self.record_into(batch, output.values.view_mut(), &mut output.state)?;
        Ok((output, tape))
    }

    /// As [`Stack::record`], but overwrites `output` and advances `state` in place.
    pub fn record_into<D: Dimension>(
        &self,
        batch: Batch<T, D>,
        output: ArrayViewMut<T, D>,
        state: &mut State<T>,
    ) -> Result<Tape<T>> {
        let layout = batch.layout;
        let copy = |mask| -> Result<_> {
            let mut packed = filled((layout.tokens(), 1, 1), false)?;
            convert_rows(layout.schedule(), PlacedMut(packed.view_mut(), Place::Packed), mask, <[_]>::copy_from_slice);
            Ok(packed)
        };
        let resets = batch.resets()?.map(copy).transpose()?;
        let mut values = Buffer::scratch(self.tape_len(layout)?)?;
        self.in_place().record_onto(batch, output, state, &mut values)?;
        Ok(Tape { values, layout: layout.clone(), resets, structure: self.structure()? })
    }

    /// As [`Stack::record_into`], onto a `tape` of [`Stack::tape_len`] numbers in your own memory, for
    /// [`Stack::backward_from`]. It is fastest if it begins on a multiple of 64 bytes.
    pub fn record_onto<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
        tape: &mut [T],
    ) -> Result<()> {
        self.in_place().record_onto(batch, output, state, tape)
    }

    /// The numbers in a tape for a batch of this `layout`: a fixed count for each token.
    pub fn tape_len(&self, layout: &Layout) -> Result<usize> {
        self.in_place().tape_len(layout)
    }

    pub(super) fn structure(&self) -> Result<Vec<(Program, bool)>> {
        (0..self.layers.count()).map(|index| Ok((self.layers.program(index)?, self.layers.is_reverse(index)))).collect()
    }
}
