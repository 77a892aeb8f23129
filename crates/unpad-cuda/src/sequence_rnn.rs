//! Android's bidirectional sequence RNN, as a front on the time loop.

use std::sync::Arc;

use unpad::{Activation, Layout, Result};
use unpad_model::shapes;

use crate::plan::{Plan, Plans, Purpose};
use crate::sweep::{Run, Sweep};
use crate::tensor::address;
use crate::{DType, Gpu, Tensor};

/// One direction of a [`SequenceRnn`]: `h = activation(x·Wᵀ + aux·Wauxᵀ + h·Rᵀ + bias)`.
#[derive(Debug)]
pub struct SequenceRnnWeights {
    /// `[units, inputs]`
    pub weights: Tensor,
    /// `[units, units]`
    pub recurrent_weights: Tensor,
    /// `[units]`
    pub bias: Tensor,
    /// `[units, aux inputs]`, in both directions or in neither.
    pub aux_weights: Option<Tensor>,
}

/// NNAPI's and TFLite's bidirectional sequence RNN, in f32, f16 or bf16. The directions may differ in width.
#[derive(Debug)]
pub struct SequenceRnn {
    sides: [SequenceRnnWeights; 2],
    plans: [Arc<Plan>; 2],
    shapes: shapes::SequenceRnn,
}

/// What a [`SequenceRnn`] returns. Outputs have the input's form and type, with zeros for padding.
#[derive(Debug)]
#[non_exhaustive]
pub struct SequenceRnnOutput {
    /// Rows of the forward units, and then the backward ones if they are merged.
    pub fw_output: Tensor,
    /// Rows of the backward units, unless they are merged.
    pub bw_output: Option<Tensor>,
    /// `[batch, forward units]`, in f32.
    pub fw_state: Tensor,
    /// `[batch, backward units]`, in f32.
    pub bw_state: Tensor,
}

impl SequenceRnnWeights {
    fn required(&self) -> [&Tensor; 3] {
        [&self.weights, &self.recurrent_weights, &self.bias]
    }

    /// In the order of its program's parameters.
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.required().into_iter().chain(&self.aux_weights)
    }
}

impl SequenceRnn {
    /// With aux weights, both directions read both inputs. With `parallel_linking` there are none, and the backward
    /// direction reads the aux input in place of the input.
    pub fn new(
        gpu: &Gpu,
        fw: SequenceRnnWeights,
        bw: SequenceRnnWeights,
        activation: Activation,
        parallel_linking: bool,
    ) -> Result<Self> {
        let (dtype, sides) = (fw.weights.dtype(), [fw, bw]);
        let of_sides = sides
            .each_ref()
            .map(|side| (side.required().map(Tensor::shape), side.aux_weights.as_ref().map(Tensor::shape)));
        let shapes = shapes::SequenceRnn::new(&of_sides, activation, parallel_linking)?;
        let plan = |side: usize| {
            let name = format!("a {} weight", shapes::SequenceRnn::SIDES[side]);
            sides[side].tensors().try_for_each(|tensor| gpu.expect_type(&name, tensor, dtype))?;
            Plans::of(&shapes.directions[side].program()?)?.get(Purpose::Run, dtype)
        };
        Ok(Self { plans: [plan(0)?, plan(1)?], sides, shapes })
    }

    /// Runs the batch `input`, whose rows are `layout`'s, as are those of `aux_input`.
    ///
    /// `states` are the forward and backward initial states, each `[batch, units]` in f32, or else zeros.
    pub fn run(
        &self,
        gpu: &Gpu,
        input: &Tensor,
        aux_input: Option<&Tensor>,
        layout: &Layout,
        states: [Option<&Tensor>; 2],
        merge_outputs: bool,
    ) -> Result<SequenceRnnOutput> {
        let (dtype, batch) = (self.plans[0].dtype, layout.batch());
        gpu.expect_here("the layer", &self.sides[0].weights)?;
        let aux_input = self.shapes.aux_input(aux_input)?;
        self.shapes.check_states(states.map(|state| state.map(Tensor::shape)), batch)?;
        states.into_iter().flatten().try_for_each(|state| gpu.expect_type("a hidden state", state, DType::F32))?;

        let run = Run::new(gpu, layout, None)?;
        let input = run.pack("input", input, dtype, self.shapes.directions[0].inputs)?;
        let aux_input = aux_input.map(|(aux, width)| run.pack("aux_input", aux, dtype, width)).transpose()?;
        let [fw_units, bw_units] = [0, 1].map(|side| self.shapes.directions[side].hidden);
        let fw_output = run.output(if merge_outputs { fw_units + bw_units } else { fw_units }, dtype)?;
        let bw_output = (!merge_outputs).then(|| run.output(bw_units, dtype)).transpose()?;
        let fw_state = gpu.allocate(&[batch, fw_units], DType::F32)?;
        let bw_state = gpu.allocate(&[batch, bw_units], DType::F32)?;
        let mut sweeps = [0, 1].map(|side| {
            let mut sweep = Sweep::new(&self.plans[side], side == 1, false);
            let inputs = std::iter::once(&input).chain(&aux_input).map(|packed| packed.tensor());
            let (skipped, count) = if self.shapes.parallel_linking { (side, 1) } else { (0, 2) };
            sweep.parameters(self.sides[side].tensors()).inputs(inputs.skip(skipped).take(count));
            match &bw_output {
                Some(bw_output) => sweep.output(0, [&fw_output, bw_output][side], 0),
                None => sweep.output(0, &fw_output, side * fw_units),
            };
            sweep.state(0, address(states[side]), [&fw_state, &bw_state][side].address());
            sweep
        });
        // SAFETY: the weights were checked when `self` was made, the inputs and the states above.
        unsafe { run.sweep(&mut sweeps, None) }?;
        let bw_output = bw_output.map(|packed| run.unpack(packed)).transpose()?;
        Ok(SequenceRnnOutput { fw_output: run.unpack(fw_output)?, bw_output, fw_state, bw_state })
    }
}
