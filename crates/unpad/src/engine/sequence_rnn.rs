//! Android's sequence RNN operations, as NNAPI and TFLite define them.

use std::fmt;

use ndarray::{Array, Array2, ArrayView, ArrayView1, ArrayView2, ArrayViewMut, Dimension};
use unpad_kernels::{Direction, Forward, Input};
use unpad_model::layout::Placement;

use super::layers::{halves, run_layer};
use super::staging::{Source, Target};
use crate::error::refuse;
use crate::memory::{filled, mapped};
use crate::weights::check_shape;
use crate::{Activation, Cell, Element, Layout, Precision, Real, Result};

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
    inputs: usize,
    /// The width of the aux input, if one is read.
    aux_inputs: Option<usize>,
    parallel_linking: bool,
}

const SIDES: [&str; 2] = ["fw", "bw"];

impl<E: Element> SequenceRnnWeights<'_, E> {
    fn packed(
        &self,
        side: usize,
        activation: Activation,
        inputs: usize,
        aux: usize,
    ) -> Result<Direction<'static, E::Compute>> {
        let (name, units) = (SIDES[side], self.weights.nrows());
        if units == 0 {
            refuse!(Weights, "{name}_weights has no rows, but a direction needs at least one unit.");
        }
        check_shape(Some(self.weights.shape()), &[units, inputs], || format!("{name}_weights"))?;
        check_shape(Some(self.recurrent_weights.shape()), &[units, units], || format!("{name}_recurrent_weights"))?;
        check_shape(Some(self.bias.shape()), &[units], || format!("{name}_bias"))?;
        check_shape(self.aux_weights.as_ref().map(|aux| aux.shape()), &[units, aux], || format!("{name}_aux_weights"))?;
        let (weights, recurrent) = (mapped(self.weights, E::widen)?, mapped(self.recurrent_weights, E::widen)?);
        let (bias, aux) =
            (mapped(self.bias, E::widen)?, self.aux_weights.map(|aux| mapped(aux, E::widen)).transpose()?);
        let source = unpad_kernels::Source {
            cell: Cell::simple(activation),
            reverse: side == 1,
            weight_ih: weights.view(),
            weight_aux: aux.as_ref().map(|aux| aux.view()),
            weight_hh: recurrent.view(),
            weight_hr: None,
            bias_ih: Some(bias.view()),
            bias_hh: None,
            peepholes: None,
        };
        Ok(Direction::borrowed(source)?.packed(Precision::Full, [None; 2])?)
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
        let (inputs, mut aux_inputs) = (fw.weights.ncols(), fw.aux_weights.map(|aux| aux.ncols()));
        match (&bw, aux_inputs.is_some()) {
            (Some(bw), has_aux) if bw.aux_weights.is_some() != has_aux => {
                let (given, missing) = if has_aux { ("fw", "bw") } else { ("bw", "fw") };
                refuse!(
                    Argument,
                    "{given}_aux_weights is given, but {missing}_aux_weights is not. Pass both or neither."
                )
            }
            (_, true) if parallel_linking => {
                refuse!(Argument, "parallel_linking takes no aux weights, but they are given.")
            }
            (None, _) if parallel_linking => refuse!(Argument, "parallel_linking needs a backward direction."),
            _ => {}
        }
        let aux = aux_inputs.unwrap_or(0);
        let mut directions = vec![fw.packed(0, activation, inputs, aux)?];
        if let Some(bw) = bw {
            let reads = if parallel_linking { *aux_inputs.insert(bw.weights.ncols()) } else { inputs };
            directions.push(bw.packed(1, activation, reads, aux)?);
        }
        Ok(Self { directions, inputs, aux_inputs, parallel_linking })
    }

    /// The widths of the one or two outputs.
    pub fn output_sizes(&self, merge_outputs: bool) -> Vec<usize> {
        let units = self.directions.iter().map(Direction::width);
        if merge_outputs { vec![units.sum()] } else { units.collect() }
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
        layout.rows("input", input.view(), self.inputs)?;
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
        let input = Source::new("input", input.view(), layout, self.inputs)?;
        let aux = match (&aux_input, self.aux_inputs) {
            (Some(aux), Some(width)) => Some(Source::new("aux_input", aux.view(), layout, width)?),
            (None, None) => None,
            (Some(_), None) => refuse!(
                Argument => AuxWeights, "aux_input is given, but no aux weights."
            ),
            (None, Some(_)) => {
                let reader = if self.parallel_linking { "parallel_linking needs" } else { "the aux weights need" };
                refuse!(Argument, "aux_input is missing, but {reader} it.")
            }
        };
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

        let rows = match &mut targets[..] {
            [fw, bw] => [fw.placed_mut(), bw.placed_mut()],
            merged => halves(merged[0].placed_mut(), self.directions[0].width()),
        };
        let (input, aux) = (input.placed(), aux.as_ref().map(Source::placed));
        let (inputs, aux) =
            if self.parallel_linking { ([input, aux.unwrap_or(input)], None) } else { ([input; 2], aux) };
        let parts = self.directions.iter().zip(inputs).zip(rows).zip(&mut states);
        let passes = parts.map(|(((direction, input), output), h)| Forward {
            direction,
            input: Input::Rows(input),
            aux,
            output,
            h: h.view_mut(),
            c: None,
            tape: None,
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
        if self.directions.len() == 1 && given[1].is_some() {
            refuse!(Argument, "bw_hidden_state is given, but there is no backward direction.");
        }
        let state = |((direction, given), name): ((&Direction<T>, Option<ArrayView2<E>>), &str)| {
            let expected = [batch, direction.width()];
            let Some(given) = given else { return filled(expected, T::zero()) };
            if given.shape() != expected {
                refuse!(
                    Shape,
                    "{name}_hidden_state has shape {:?}, but must be {expected:?} (batch, units).",
                    given.shape()
                );
            }
            mapped(given, E::widen)
        };
        self.directions.iter().zip(given).zip(SIDES).map(state).collect()
    }
}

impl<T: Real> fmt::Debug for SequenceRnn<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SequenceRnn")
            .field("inputs", &self.inputs)
            .field("units", &self.output_sizes(false))
            .finish_non_exhaustive()
    }
}
