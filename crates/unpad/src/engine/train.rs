//! Running weights that change between calls, and their gradients.

use ndarray::{
    Array3, ArrayBase, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, DataMut, Dimension, IxDyn, OwnedRepr,
};
use unpad_kernels::{Backward, Context, Direction, Placed, PlacedMut, Wired, zip_rows};
use unpad_model::layout::{Place, Placement};

use super::layers::{Recording, Run};
use super::staging::{Source, Staged, Target, convert_rows};
use super::state::StateMut;
use crate::error::refuse;
use crate::memory::filled;
use crate::weights::key;
use crate::{Batch, Cell, Element, Layout, Output, Real, Result, Stack, State, Weights};

/// What [`Stack::record`] keeps for [`Stack::backward`]: about `6 * hidden_size` numbers for each token, layer and
/// direction of an LSTM, and nothing for padding. It can be used more than once.
#[derive(Debug)]
pub struct Tape<T> {
    layout: Layout,
    /// `[tokens, 1, 1]`, packed.
    resets: Option<Array3<bool>>,
    recording: Recording<T>,
    /// Of the stack that was recorded.
    structure: Vec<(Cell, bool, [usize; 3])>,
}

/// Where [`Stack::backward`] puts gradients, in arrays that are owned or borrowed. A `None` is not computed.
#[derive(Debug)]
pub struct Gradients<S: DataMut> {
    /// In the shape of the input. Padding is zero.
    pub input: Option<ArrayBase<S, IxDyn>>,
    /// Of the initial state. A `Some` is replaced, whatever it holds.
    pub state: Option<State<S::Elem>>,
    /// One row-major array for each of [`Stack::parameters`].
    pub parameters: Vec<Option<ArrayBase<S, IxDyn>>>,
}

/// The trainable arrays of a direction in PyTorch's order, by `$view`, with their places in `Backward::to_weights`.
macro_rules! fields {
    ($weights:expr, $borrow:ident, $view:ident) => {
        [
            ("weight_ih", 0, Some($weights.weight_ih.$view().into_dyn())),
            ("weight_hh", 1, Some($weights.weight_hh.$view().into_dyn())),
            ("bias_ih", 3, $weights.bias_ih.$borrow().map(|array| array.$view().into_dyn())),
            ("bias_hh", 4, $weights.bias_hh.$borrow().map(|array| array.$view().into_dyn())),
            ("weight_hr", 2, $weights.weight_hr.$borrow().map(|array| array.$view().into_dyn())),
        ]
        .into_iter()
        .filter_map(|(field, place, array)| Some((field, place, array?)))
    };
}

impl<T: Real + Element<Compute = T>> Stack<'_, T> {
    /// Every weight and bias with its PyTorch name, in PyTorch's order.
    pub fn parameters(&self) -> impl Iterator<Item = (String, ArrayViewD<'_, T>)> {
        let directions = self.directions();
        self.weights().iter().enumerate().flat_map(move |(index, weights)| {
            let name = move |field| key(field, index / directions, index % directions == 1);
            fields!(weights, as_ref, view).map(move |(field, _, array)| (name(field), array))
        })
    }

    /// The same arrays, to update. One that is borrowed is copied first.
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = ArrayViewMutD<'_, T>> {
        let all = self.layers.weights_mut().iter_mut().flat_map(|weights| fields!(weights, as_mut, view_mut));
        Vec::from_iter(all.map(|(_, _, array)| array)).into_iter()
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
        self.forward(&batch, output, state, None)
    }

    fn forward<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: &Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
        recording: Option<&mut Recording<T>>,
    ) -> Result<()> {
        let (directions, state) = (&self.borrowed()?, state.checked(self, batch.layout.batch(), false)?);
        Run { directions, per_layer: self.directions(), state, recording }.batch(batch, self.input_size(), output)
    }

    /// Runs `batch` from `state`, or from [`Stack::initial_state`], and keeps what [`Stack::backward`] needs. Only PyTorch's cells train.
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
        if let Some(weights) = self.weights().iter().find(|w| !w.cell.is_trainable() || w.peepholes.is_some()) {
            let peepholes = if weights.peepholes.is_some() { " with peepholes" } else { "" };
            refuse!(Unsupported, "only PyTorch's cells have a backward pass, not {:?}{peepholes}.", weights.cell);
        }
        let layout = batch.layout;
        let copy = |mask| -> Result<_> {
            let mut packed = filled((layout.tokens(), 1, 1), false)?;
            convert_rows(layout.schedule(), PlacedMut(packed.view_mut(), Place::Packed), mask, <[_]>::copy_from_slice);
            Ok(packed)
        };
        let resets = batch.resets()?.map(copy).transpose()?;
        let mut recording = Recording { tapes: Vec::new(), inputs: Vec::new() };
        self.forward(&batch, output, state, Some(&mut recording))?;
        Ok(Tape { layout: layout.clone(), resets, recording, structure: self.structure().collect() })
    }

    fn structure(&self) -> impl Iterator<Item = (Cell, bool, [usize; 3])> {
        let projected = |w: &Weights<T>| w.weight_hr.as_ref().map_or(0, |_| w.weight_hh.ncols());
        self.weights()
            .iter()
            .map(move |w| (w.cell, w.reverse, [w.weight_ih.ncols(), w.weight_hh.nrows(), projected(w)]))
    }

    /// Room for the gradients of all parameters, and of an input of `input_shape` if that is given.
    pub fn gradients(&self, input_shape: Option<&[usize]>) -> Result<Gradients<OwnedRepr<T>>> {
        let zeros = |shape: &[usize]| filled(shape, T::zero());
        let parameters = self.parameters().map(|(_, array)| zeros(array.shape()).map(Some)).collect::<Result<_>>()?;
        Ok(Gradients { input: input_shape.map(zeros).transpose()?, state: None, parameters })
    }

    /// Overwrites `gradients`, from those of the `output` and of the final `state`, where `None` is zero.
    ///
    /// The weights and the `input` must be those that `tape` was recorded with. Equal calls on an equal number of
    /// threads give equal bits.
    pub fn backward<S: DataMut<Elem = T>, D: Dimension>(
        &self,
        tape: &Tape<T>,
        input: ArrayView<T, D>,
        output: Option<ArrayView<T, D>>,
        state: Option<&State<T>>,
        gradients: &mut Gradients<S>,
    ) -> Result<()> {
        if !self.structure().eq(tape.structure.iter().copied()) {
            refuse!(Weights, "the tape was recorded with a stack of other cells or sizes.");
        }
        let layout = &tape.layout;
        let input = Source::new("the input", input.view(), layout, self.input_size())?;
        let output =
            output.as_ref().map(|array| Source::new("the output's gradient", array.view(), layout, self.output_size()));
        let output = output.transpose()?;
        let mut state = state.map_or_else(|| self.zero_state(layout.batch()), State::row_major)?;
        let to_input = gradients
            .input
            .as_mut()
            .map(|array| Target::new("the input's gradient", array.view_mut(), layout, self.input_size()));
        let mut to_input = to_input.transpose()?;
        let sweep = Sweep {
            tape,
            directions: &self.borrowed()?,
            per_layer: self.directions(),
            sums: self.sums(&mut gradients.parameters)?,
            state: state.checked(self, layout.batch(), false)?,
            wants_state: gradients.state.is_some(),
        };
        sweep.run(input.placed(), output.as_ref().map(Source::placed), to_input.as_mut().map(Target::placed_mut))?;
        to_input.into_iter().for_each(Target::finish);
        gradients.state = gradients.state.is_some().then_some(state);
        Ok(())
    }

    /// Checks the parameters' gradients, and sorts them by direction.
    fn sums<'g, S: DataMut<Elem = T>>(
        &self,
        gradients: &'g mut [Option<ArrayBase<S, IxDyn>>],
    ) -> Result<Vec<Sums<'g, T>>> {
        let count: usize = self.weights().iter().map(|weights| fields!(weights, as_ref, view).count()).sum();
        if gradients.len() != count {
            refuse!(Shape, "there are {} gradients, but the stack has {count} parameters.", gradients.len());
        }
        let (mut gradients, mut all) = (gradients.iter_mut(), Vec::new());
        for (index, weights) in self.weights().iter().enumerate() {
            let mut sums = Sums::default();
            for (field, place, parameter) in fields!(weights, as_ref, view) {
                let Some(Some(gradient)) = gradients.next() else { continue };
                if gradient.shape() != parameter.shape() || !gradient.is_standard_layout() {
                    let name = key(field, index / self.directions(), index % self.directions() == 1);
                    refuse!(Shape, "the gradient of {name} must be row-major, of shape {:?}.", parameter.shape());
                }
                sums[place] = gradient.as_slice_mut();
            }
            all.push(sums);
        }
        Ok(all)
    }
}

type Sums<'a, T> = [Option<&'a mut [T]>; 5];

/// One backward pass of a stack.
struct Sweep<'a, T> {
    tape: &'a Tape<T>,
    /// `[layers * per_layer]`
    directions: &'a [Direction<'a, T>],
    per_layer: usize,
    /// `[layers * per_layer]`
    sums: Vec<Sums<'a, T>>,
    state: StateMut<'a, T>,
    wants_state: bool,
}

impl<T: Real> Sweep<'_, T> {
    fn run(
        mut self,
        input: Placed<T>,
        from_output: Option<Placed<T>>,
        mut to_input: Option<PlacedMut<T>>,
    ) -> Result<()> {
        let layers = self.directions.len() / self.per_layer;
        let wanted = self.sums.iter().position(|sums| sums.iter().any(Option::is_some));
        let lowest = if self.wants_state || to_input.is_some() {
            0
        } else {
            wanted.map_or(layers, |first| first / self.per_layer)
        };
        let mut above: Option<Staged<T>> = None;
        for layer in (lowest..layers).rev() {
            let input = layer.checked_sub(1).map_or(input, |below| self.tape.recording.inputs[below].placed());
            let mut below = (layer > lowest).then(|| Staged::new(&self.tape.layout, input.0.dim().2)).transpose()?;
            let to_input = below.as_mut().map(Staged::placed_mut).or_else(|| to_input.take());
            self.layer(layer, input, above.as_ref().map(Staged::placed).or(from_output), to_input)?;
            above = below;
        }
        Ok(())
    }

    fn layer(
        &mut self,
        layer: usize,
        input: Placed<T>,
        from_output: Option<Placed<T>>,
        mut to_input: Option<PlacedMut<T>>,
    ) -> Result<()> {
        let (layout, first) = (&self.tape.layout, layer * self.per_layer);
        // Both directions have a gradient for every input row, so the second's is added afterwards.
        let has_second = to_input.is_some() && self.per_layer == 2;
        let mut second = has_second.then(|| Staged::new(layout, input.0.dim().2)).transpose()?;
        let targets =
            [to_input.as_mut().map(|to| PlacedMut(to.0.view_mut(), to.1)), second.as_mut().map(Staged::placed_mut)];

        let parts = (first..first + self.per_layer).zip(targets).zip(self.state.directions(first));
        let mut passes = Vec::from_iter(parts.map(|((index, to_input), (h, c))| {
            let direction = &self.directions[index];
            let columns = (index - first) * direction.width()..(index - first + 1) * direction.width();
            Backward {
                direction,
                tape: &self.tape.recording.tapes[index],
                input,
                from_output: from_output
                    .map(|Placed(rows, place)| Placed(rows.slice_axis_move(Axis(2), columns.into()), place)),
                h,
                c,
                wants_state: self.wants_state,
                to_input,
                to_weights: std::mem::take(&mut self.sums[index]),
            }
        }));
        let resets = self.tape.resets.as_ref().map(|mask| Placed(mask.view(), Place::Packed));
        Context::with_current(|context| unpad_kernels::backward(context, layout.schedule(), &mut passes, resets))?;

        if let Some((to, second)) = to_input.zip(second.as_ref()) {
            zip_rows(layout.schedule(), to, second.placed(), |sum, row| {
                sum.iter_mut().zip(row).for_each(|(a, &b)| *a += b)
            });
        }
        Ok(())
    }
}
