//! Android's bidirectional sequence RNN, as a front on the time loop.

use unpad::{Activation, Cell, Layout, Result};
use unpad_model::refuse;

use crate::sweep::cell::Formulas;
use crate::sweep::{Direction, Run, Sweep, address, element};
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
    cell: Formulas,
    parallel_linking: bool,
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

const SIDES: [&str; 2] = ["fw", "bw"];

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
        element(dtype)?;
        match sides.each_ref().map(|side| side.aux_weights.is_some()) {
            [true, true] if parallel_linking => {
                refuse!(Argument, "parallel_linking takes no aux weights, but they are given.")
            }
            [fw, bw] if fw != bw => refuse!(Argument, "only one direction has aux weights. Pass both or neither."),
            _ => {}
        }
        for (name, side) in SIDES.into_iter().zip(&sides) {
            let &[units @ (1..), inputs] = side.weights.shape() else {
                refuse!(Weights, "{name}_weights has shape {:?}, but must be [units, inputs].", side.weights.shape());
            };
            gpu.expect(&format!("{name}_weights"), &side.weights, dtype, &[units, inputs])?;
            gpu.expect(&format!("{name}_recurrent_weights"), &side.recurrent_weights, dtype, &[units, units])?;
            gpu.expect(&format!("{name}_bias"), &side.bias, dtype, &[units])?;
            if let Some(aux) = &side.aux_weights {
                gpu.expect(&format!("{name}_aux_weights"), aux, dtype, &[units, *aux.shape().last().unwrap_or(&0)])?;
            }
        }
        Ok(Self { sides, cell: Formulas::new(Cell::simple(activation))?, parallel_linking })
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
        let (first, batch) = (&self.sides[0], layout.batch());
        let (dtype, units) = (first.weights.dtype(), self.sides.each_ref().map(|side| side.weights.shape()[0]));
        gpu.expect_here("the layer", &first.weights)?;
        match (aux_input.is_some(), first.aux_weights.is_some() || self.parallel_linking) {
            (true, false) => refuse!(
                Argument => AuxWeights, "aux_input is given, but no aux weights."
            ),
            (false, true) => refuse!(Argument, "aux_input is missing, but aux weights or parallel_linking need it."),
            _ => {}
        }
        // For each side, its products: whether of the aux input, and with which weights.
        let terms = [0, 1].map(|side| {
            let SequenceRnnWeights { weights, aux_weights, .. } = &self.sides[side];
            let main = (self.parallel_linking && side == 1, weights);
            Vec::from_iter([main].into_iter().chain(aux_weights.as_ref().map(|weights| (true, weights))))
        });
        for side in [0, 1] {
            for &(aux, weights) in &terms[side] {
                let (name, source) = aux_input.filter(|_| aux).map_or(("the input", input), |aux| ("aux_input", aux));
                Run::check(gpu, name, source, dtype, layout, weights.shape()[1])?;
            }
            if let Some(state) = states[side] {
                gpu.expect(&format!("{}_hidden_state", SIDES[side]), state, DType::F32, &[batch, units[side]])?;
            }
        }

        let run = Run::new(gpu, dtype, layout)?;
        let (input_copy, aux_copy) = (run.unpad(input)?, aux_input.map_or(Ok(None), |aux| run.unpad(aux))?);
        let (input, aux_input) = (input_copy.as_ref().unwrap_or(input), aux_copy.as_ref().or(aux_input));
        let widths = if merge_outputs { [units[0] + units[1]; 2] } else { units };
        let result = SequenceRnnOutput {
            fw_output: run.output(widths[0], true)?,
            bw_output: (!merge_outputs).then(|| run.output(widths[1], true)).transpose()?,
            fw_state: gpu.allocate(&[batch, units[0]], DType::F32)?,
            bw_state: gpu.allocate(&[batch, units[1]], DType::F32)?,
        };
        let beside = result.fw_output.address() + (units[0] * dtype.size()) as u64;
        let outputs = [result.fw_output.address(), result.bw_output.as_ref().map_or(beside, Tensor::address)];
        let mut directions = [0, 1].map(|side| Direction {
            cell: &self.cell,
            hidden: units[side],
            width: units[side],
            inputs: terms[side]
                .iter()
                .map(|&(aux, weights)| (aux_input.filter(|_| aux).unwrap_or(input), weights))
                .collect(),
            weight_hr: None,
            sweep: Sweep {
                reverse: side as i64,
                weight_hh: self.sides[side].recurrent_weights.address(),
                bias_ih: self.sides[side].bias.address(),
                initial_h: address(states[side]),
                final_h: [&result.fw_state, &result.bw_state][side].address(),
                output: outputs[side],
                output_width: widths[side] as i64,
                ..Sweep::default()
            },
        });
        // SAFETY: the weights were checked when `self` was made, the inputs and the states above.
        unsafe { run.layer(&mut directions, true) }?;
        Ok(result)
    }
}
