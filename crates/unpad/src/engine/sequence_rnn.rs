//! Android's sequence RNN operations, as NNAPI and TFLite define them.

use std::fmt;

use ndarray::{Array, Array2, ArrayView, ArrayView1, ArrayView2, ArrayViewMut, Dimension};
use unpad_kernels::{Context, Direction, Input, Mode, Part, Tape};
use unpad_model::layout::Placement;
use unpad_model::program::Signature;
use unpad_model::shapes;

use super::layers::{halves, run_layer};
use super::staging::{Source, Target};
use crate::error::refuse;
use crate::memory::{filled, mapped};
use crate::{Activation, Element, Layout, Precision, Real, Result};

/// One direction of a [`SequenceRnn`].
#[derive(Clone, Debug)]
pub struct SequenceRnnWeights<'a, E> {
    /// `[units, inputs]`
    pub weights: ArrayView2<'a, E>,
    /// `[units, units]`
    pub recurrent_weights: ArrayView2<'a, E>,
    /// `[units]`
    pub bias: ArrayView1<'a, E>,
    /// `[units, aux inputs]`
    pub aux_weights: Option<ArrayView2<'a, E>>,
}

/// The results of [`SequenceRnn::run`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SequenceRnnOutput<E, D: Dimension> {
    /// In the input's layout, with rows of the forward units, followed by the backward units if merged.
    pub fw_output: Array<E, D>,
    /// The same for the backward units, unless merged or unidirectional.
    pub bw_output: Option<Array<E, D>>,
    /// `[batch, forward units]`
    pub fw_state: Array2<E>,
    /// `[batch, backward units]`, unless unidirectional.
    pub bw_state: Option<Array2<E>>,
}

/// NNAPI's `BIDIRECTIONAL_SEQUENCE_RNN` or `UNIDIRECTIONAL_SEQUENCE_RNN`, with its weights packed.
///
/// Each direction computes `h = activation(x·Wᵀ + aux·Wauxᵀ + h·Rᵀ + bias)`. They may differ in width.
pub struct SequenceRnn<T: 'static = f32> {
    /// Forward, then backward if there is one.
    directions: Vec<Direction<'static, T>>,
    shapes: shapes::SequenceRnn,
}

fn units<T>(direction: &Direction<T>) -> usize {
    direction.pass().outputs[0]
}

impl<E: Element> SequenceRnnWeights<'_, E> {
    fn shapes(&self) -> ([&[usize]; 3], Option<&[usize]>) {
        let required = [self.weights.shape(), self.recurrent_weights.shape(), self.bias.shape()];
        (required, self.aux_weights.as_ref().map(|aux| aux.shape()))
    }

    fn packed(&self, signature: &Signature, reverse: bool) -> Result<Direction<'static, E::Compute>> {
        let required = [self.weights.into_dyn(), self.recurrent_weights.into_dyn(), self.bias.into_dyn()];
        let arrays = required.into_iter().chain(self.aux_weights.map(|aux| aux.into_dyn()));
        let widened = arrays.map(|array| mapped(array, E::widen)).collect::<Result<Vec<_>>>()?;
        let program = signature.program()?;
        let parameters = Vec::from_iter(widened.iter().map(|array| array.as_slice().expect("row-major")));
        let direction =
            Context::with_current(|context| Direction::borrowed(context, program, Mode::Run, reverse, &parameters))?;
        Ok(direction.packed(Precision::Full, &[])?)
    }
}

impl<T: Real> SequenceRnn<T> {
    /// Without `bw` it is the unidirectional operation.
    ///
    /// With aux weights, which both directions have or neither, both read both inputs. With `parallel_linking`
    /// there are none, and the backward direction reads the aux input in place of the input.
    pub fn new<E: Element<Compute = T>>(
        fw: SequenceRnnWeights<E>,
        bw: Option<SequenceRnnWeights<E>>,
        activation: Activation,
        parallel_linking: bool,
    ) -> Result<Self> {
        super::simd_level()?;
        let (has_bw, of_fw) = (bw.is_some(), fw.shapes());
        let sides = [of_fw, bw.as_ref().map_or(of_fw, SequenceRnnWeights::shapes)];
        let shapes = shapes::SequenceRnn::new(&sides[..1 + usize::from(has_bw)], activation, parallel_linking)?;
        let mut directions = vec![fw.packed(&shapes.directions[0], false)?];
        directions.extend(bw.map(|bw| bw.packed(&shapes.directions[1], true)).transpose()?);
        Ok(Self { directions, shapes })
    }

    /// The widths of the one or two outputs.
    pub fn output_sizes(&self, merge_outputs: bool) -> Vec<usize> {
        let widths = self.directions.iter().map(units);
        if merge_outputs { vec![widths.sum()] } else { widths.collect() }
    }

    /// Runs `input`, and `aux_input` in the same `layout`, from the forward and backward `states`:
    /// `[batch, units]`, where `None` is zero. Padding in the outputs is zero.
    pub fn run<E: Element<Compute = T>, D: Dimension>(
        &self,
        input: ArrayView<E, D>,
        aux_input: Option<ArrayView<E, D>>,
        layout: &Layout,
        states: [Option<ArrayView2<E>>; 2],
        merge_outputs: bool,
    ) -> Result<SequenceRnnOutput<E, D>> {
        layout.rows("input", input.view(), self.shapes.directions[0].inputs)?;
        let zeros = |width| {
            let mut shape = input.raw_dim();
            shape[input.ndim() - 1] = width;
            filled(shape, E::default())
        };
        let mut outputs = self.output_sizes(merge_outputs).into_iter().map(zeros).collect::<Result<Vec<_>>>()?;
        let views = outputs.iter_mut().map(|output| output.view_mut()).collect();
        let (fw_state, bw_state) = self.run_into(input, aux_input, layout, states, views)?;
        Ok(SequenceRnnOutput { fw_output: outputs.remove(0), bw_output: outputs.pop(), fw_state, bw_state })
    }

    /// As [`SequenceRnn::run`], into one output for each direction or a single merged one. Returns the final states.
    pub fn run_into<E: Element<Compute = T>, D: Dimension>(
        &self,
        input: ArrayView<E, D>,
        aux_input: Option<ArrayView<E, D>>,
        layout: &Layout,
        states: [Option<ArrayView2<E>>; 2],
        mut outputs: Vec<ArrayViewMut<E, D>>,
    ) -> Result<(Array2<E>, Option<Array2<E>>)> {
        let input = Source::new("input", input.view(), layout, self.shapes.directions[0].inputs)?;
        let aux = self.shapes.aux_input(aux_input.as_ref())?;
        let aux = aux.map(|(aux, width)| Source::new("aux_input", aux.view(), layout, width)).transpose()?;
        let mut states = self.initial_states(states, layout.batch())?;
        let widths = self.output_sizes(outputs.len() == 1);
        if outputs.len() != widths.len() {
            refuse!(Argument, "there are {} outputs for {} directions.", outputs.len(), self.directions.len());
        }
        let targets = outputs
            .iter_mut()
            .zip(widths)
            .map(|(output, width)| Target::new("an output", output.view_mut(), layout, width));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;

        let mut rows = match &mut targets[..] {
            [fw, bw] => [Some(fw.placed_mut()), Some(bw.placed_mut())],
            merged => halves(merged[0].placed_mut(), units(&self.directions[0])),
        };
        // Without an aux input, the second is never read.
        let both = [&input, aux.as_ref().unwrap_or(&input)].map(|source| Input::Rows(source.placed()));
        let inputs = match aux {
            Some(_) if self.shapes.parallel_linking => [&both[..1], &both[1..]],
            Some(_) => [&both[..]; 2],
            None => [&both[..1]; 2],
        };
        let mut views = Vec::from_iter(states.iter_mut().map(|state| state.view_mut()));
        let arrays = inputs.into_iter().zip(rows.chunks_mut(1)).zip(views.chunks_mut(1));
        let passes = self.directions.iter().zip(arrays).map(|(direction, ((inputs, outputs), states))| Part {
            direction,
            inputs,
            given: &[],
            outputs,
            states,
            tape: Tape::None,
            gradients: None,
        });
        run_layer(layout, None, passes)?;
        targets.into_iter().for_each(Target::finish);

        let narrow = |state: &Array2<T>| mapped(state.view(), E::narrow);
        Ok((narrow(&states[0])?, states.get(1).map(narrow).transpose()?))
    }

    fn initial_states<E: Element<Compute = T>>(
        &self,
        given: [Option<ArrayView2<E>>; 2],
        batch: usize,
    ) -> Result<Vec<Array2<T>>> {
        self.shapes.check_states(given.each_ref().map(|state| state.as_ref().map(|state| state.shape())), batch)?;
        let state = |(direction, given): (&Direction<T>, Option<ArrayView2<E>>)| {
            given.map_or_else(|| filled([batch, units(direction)], T::zero()), |given| mapped(given, E::widen))
        };
        self.directions.iter().zip(given).map(state).collect()
    }
}

impl<T: Real> fmt::Debug for SequenceRnn<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SequenceRnn")
            .field("inputs", &self.shapes.directions[0].inputs)
            .field("units", &self.output_sizes(false))
            .finish_non_exhaustive()
    }
}
