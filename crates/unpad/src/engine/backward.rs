//! The gradients of a stack, from a tape.

use ndarray::{ArrayBase, ArrayView, Axis, DataMut, Dimension, IxDyn, OwnedRepr};
use unpad_kernels::{Direction, Input, Mode, Part, Placed, PlacedMut, zip_rows};
use unpad_model::layout::Placement;
use unpad_model::lower::{Array, Serves};

use super::layers::{run_layer, tape_sections};
use super::staging::{Source, Staged, Target, packed_rows};
use super::state::StateMut;
use super::{InPlace, Tape, TapeView};
use crate::error::refuse;
use crate::memory::filled;
use crate::{Element, Layout, Real, Result, Stack, State};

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

/// The gradients of one direction's parameters.
pub(super) type Sums<'a, T> = Vec<Option<&'a mut [T]>>;

/// `gradient` as a slice, if it suits a parameter of this `shape`.
pub(super) fn sum_for<'g, S: DataMut>(
    gradient: &'g mut Option<ArrayBase<S, IxDyn>>,
    shape: &[usize],
    name: impl FnOnce() -> String,
) -> Result<Option<&'g mut [S::Elem]>> {
    let Some(gradient) = gradient else { return Ok(None) };
    if gradient.shape() != shape || !gradient.is_standard_layout() {
        refuse!(Shape, "the gradient of {} must be row-major, of shape {shape:?}.", name());
    }
    Ok(gradient.as_slice_mut())
}

impl<T: Real + Element<Compute = T>> Stack<'_, T> {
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
        if self.structure()? != tape.structure {
            refuse!(Weights, "the tape was recorded with a stack of other cells or sizes.");
        }
        self.in_place().differentiate(&tape.values, &tape.layout, tape.resets(), Some(input), output, state, gradients)
    }

    /// As [`Stack::backward`], from what [`Stack::record_onto`] wrote.
    ///
    /// A built-in cell only needs the `input` for the gradient of the first layer's `weight_ih`.
    pub fn backward_from<S: DataMut<Elem = T>, D: Dimension>(
        &self,
        tape: TapeView<T>,
        input: Option<ArrayView<T, D>>,
        output: Option<ArrayView<T, D>>,
        state: Option<&State<T>>,
        gradients: &mut Gradients<S>,
    ) -> Result<()> {
        self.in_place().backward_from(tape, input, output, state, gradients)
    }
}

impl<T: Real + Element<Compute = T>, W: Element<Compute = T>> InPlace<'_, '_, W> {
    /// As [`Stack::backward_from`]. The gradients of 16-bit weights are `f32`, as all others are.
    ///
    /// In [`Precision::FastBf16`](crate::Precision::FastBf16), these products round their operands too.
    pub fn backward_from<S: DataMut<Elem = T>, D: Dimension>(
        &self,
        tape: TapeView<T>,
        input: Option<ArrayView<T, D>>,
        output: Option<ArrayView<T, D>>,
        state: Option<&State<T>>,
        gradients: &mut Gradients<S>,
    ) -> Result<()> {
        self.differentiate(tape.values, tape.layout, tape.resets()?, input, output, state, gradients)
    }

    #[allow(clippy::too_many_arguments, reason = "those of the two public calls, with their tapes taken apart")]
    fn differentiate<S: DataMut<Elem = T>, D: Dimension>(
        &self,
        tape: &[T],
        layout: &Layout,
        resets: Option<Placed<bool>>,
        input: Option<ArrayView<T, D>>,
        output: Option<ArrayView<T, D>>,
        state: Option<&State<T>>,
        gradients: &mut Gradients<S>,
    ) -> Result<()> {
        self.check_tape(tape, layout)?;
        let input =
            input.as_ref().map(|array| Source::new("the input", array.view(), layout, self.stack.layers.input_size()));
        let input = input.transpose()?;
        let output =
            output.as_ref().map(|array| Source::new("the output's gradient", array.view(), layout, self.output_size()));
        let output = output.transpose()?;
        let mut state = state.map_or_else(|| self.zero_state(layout.batch()), State::row_major)?;
        let to_input = gradients
            .input
            .as_mut()
            .map(|array| Target::new("the input's gradient", array.view_mut(), layout, self.stack.layers.input_size()));
        let mut to_input = to_input.transpose()?;
        let walk = Walk {
            tape,
            layout,
            resets,
            directions: &self.stack.borrowed(Mode::Derivative, self.rounds)?,
            per_layer: self.stack.layers.directions(),
            sums: self.sums(&mut gradients.parameters)?,
            state: state.checked(self.stack, layout.batch(), false)?,
            wants_state: gradients.state.is_some(),
        };
        if input.is_none() && walk.reads_input(to_input.is_some()) {
            refuse!(Argument, "the input is not given, but a gradient that is wanted depends on it.");
        }
        let [input, output] = [&input, &output].map(|source| source.as_ref().map(Source::placed));
        walk.run(input, output, to_input.as_mut().map(Target::placed_mut))?;
        to_input.into_iter().for_each(Target::finish);
        gradients.state = gradients.state.is_some().then_some(state);
        Ok(())
    }

    /// Checks the parameters' gradients, and sorts them by direction.
    fn sums<'g, S: DataMut<Elem = T>>(
        &self,
        gradients: &'g mut [Option<ArrayBase<S, IxDyn>>],
    ) -> Result<Vec<Sums<'g, T>>> {
        let layers = &self.stack.layers;
        let indices = 0..layers.count();
        let count: usize = indices.clone().map(|index| layers.parameters(index).count()).sum();
        if gradients.len() != count {
            refuse!(Shape, "there are {} gradients, but the stack has {count} parameters.", gradients.len());
        }
        let mut gradients = gradients.iter_mut();
        let of_direction = |index| {
            let pairs = layers.parameters(index).zip(&mut gradients);
            pairs.map(|((field, array), sum)| sum_for(sum, array.shape(), || layers.key(index, field))).collect()
        };
        indices.map(of_direction).collect()
    }
}

/// One walk down a stack.
struct Walk<'a, T> {
    /// The sections of the layers that are not done.
    tape: &'a [T],
    layout: &'a Layout,
    resets: Option<Placed<'a, bool>>,
    /// `[layers * per_layer]`
    directions: &'a [Direction<'a, T>],
    per_layer: usize,
    /// `[layers * per_layer]`
    sums: Vec<Sums<'a, T>>,
    state: StateMut<'a, T>,
    wants_state: bool,
}

impl<'a, T: Real> Walk<'a, T> {
    /// The width of one direction's output.
    fn width(&self) -> usize {
        self.directions[0].pass().inputs[1]
    }

    /// Whether the first layer needs its input.
    fn reads_input(&self, wants_input: bool) -> bool {
        self.directions.iter().zip(&self.sums).take(self.per_layer).any(|(direction, sums)| {
            let mut readers = direction.pass().reads().filter(|(_, read, _)| read.array == Array::Input(0));
            readers.any(|(_, _, serves)| match serves {
                Serves::Parameter(index) => sums[index].is_some(),
                Serves::Output(_) => wants_input,
                _ => true,
            })
        })
    }

    fn run(
        mut self,
        input: Option<Placed<T>>,
        from_output: Option<Placed<T>>,
        mut to_input: Option<PlacedMut<T>>,
    ) -> Result<()> {
        let (per_layer, tokens) = (self.per_layer, self.layout.tokens());
        let layers = self.directions.len() / per_layer;
        let wanted = self.sums.iter().position(|sums| sums.iter().any(Option::is_some));
        let lowest = match wanted {
            _ if self.wants_state || to_input.is_some() => 0,
            Some(first) => first / per_layer,
            None => layers,
        };
        let between = per_layer * self.width();
        let mut above: Option<Staged<T>> = None;
        for layer in (lowest..layers).rev() {
            // Backwards, a layer's own sections come before that of its input.
            let [first, second, below] =
                tape_sections(&self.directions[layer * per_layer..][..per_layer], self.width(), layer == 0);
            let [second, first, taped_input] = [second, first, below].map(|numbers| {
                self.tape.split_off(self.tape.len() - tokens * numbers..).expect("the tape's length was checked")
            });
            let input = if layer == 0 { input } else { Some(packed_rows(taped_input, tokens, between)) };
            let mut below = (layer > lowest).then(|| Staged::new(self.layout, between)).transpose()?;
            let to_input = below.as_mut().map(Staged::placed_mut).or_else(|| to_input.take());
            self.layer(layer, [first, second], input, above.as_ref().map(Staged::placed).or(from_output), to_input)?;
            above = below;
        }
        Ok(())
    }

    fn layer(
        &mut self,
        layer: usize,
        tapes: [&[T]; 2],
        input: Option<Placed<T>>,
        from_output: Option<Placed<T>>,
        mut to_input: Option<PlacedMut<T>>,
    ) -> Result<()> {
        let (layout, width) = (self.layout, self.width());
        let own = layer * self.per_layer..(layer + 1) * self.per_layer;
        // Both directions have a gradient for every input row, so the second's is added afterwards.
        let second = to_input.as_ref().filter(|_| self.per_layer == 2).map(|to| Staged::new(layout, to.0.dim().2));
        let mut second = second.transpose()?;
        let mut outputs =
            [to_input.as_mut().map(|to| PlacedMut(to.0.view_mut(), to.1)), second.as_mut().map(Staged::placed_mut)];
        let halves = from_output
            .map(|Placed(rows, place)| <[_; 2]>::from(rows.split_at(Axis(2), width)).map(|half| Placed(half, place)));
        let inputs = [0, 1]
            .map(|side| [input, halves.map(|both| both[side])].map(|rows| rows.map_or(Input::Zeros, Input::Rows)));
        let mut states = self.state.of_layer(own.start);

        let weights = self.directions[own.clone()].iter().zip(&mut self.sums[own]).zip(tapes);
        let arrays = inputs.iter().zip(outputs.chunks_mut(1)).zip(&mut states);
        let parts = weights.zip(arrays).map(|(((direction, sums), tape), ((inputs, outputs), states))| Part {
            direction,
            inputs,
            given: &[],
            outputs,
            states: states.as_slice(),
            tape: unpad_kernels::Tape::Recorded(tape),
            gradients: Some(unpad_kernels::Gradients {
                parameters: std::mem::take(sums),
                given: Vec::new(),
                wants_states: self.wants_state,
            }),
        });
        run_layer(layout, self.resets, parts)?;

        if let Some((to, second)) = to_input.zip(second.as_ref()) {
            zip_rows(layout.schedule(), to, second.placed(), |sum, row| {
                sum.iter_mut().zip(row).for_each(|(a, &b)| *a += b)
            });
        }
        Ok(())
    }
}
