//! A cell, as the defines of `cell.cuh`.

use unpad::{Activation, Cell, Result};
use unpad_model::refuse;

use crate::kernel::Kernel;

/// `value` to the bit, infinities too.
fn literal(value: f32) -> String {
    format!("__uint_as_float({:#x}u)", value.to_bits())
}

/// An expression in `x`.
fn formula(activation: Activation) -> Result<String> {
    Ok(match activation {
        Activation::Sigmoid => "sigmoid(x)".into(),
        Activation::Tanh => "tanhf(x)".into(),
        Activation::Relu => "relu(x)".into(),
        Activation::Clamp { min, max } => format!("clamp(x, {}, {})", literal(min), literal(max)),
        Activation::Affine { alpha, beta } => format!("{} * x + {}", literal(alpha), literal(beta)),
        Activation::LeakyRelu { alpha } => format!("x < 0.0f ? {} * x : x", literal(alpha)),
        Activation::ThresholdedRelu { alpha } => format!("x <= {} ? 0.0f : x", literal(alpha)),
        Activation::ScaledTanh { alpha, beta } => format!("{} * tanhf({} * x)", literal(alpha), literal(beta)),
        Activation::HardSigmoid { alpha, beta } => {
            format!("clamp({} * x + {}, 0.0f, 1.0f)", literal(alpha), literal(beta))
        }
        Activation::Elu { alpha } => format!("x < 0.0f ? {} * expm1f(x) : x", literal(alpha)),
        Activation::Softsign => "x / (1.0f + fabsf(x))".into(),
        Activation::Softplus => "relu(x) + log1pf(expf(-fabsf(x)))".into(),
        other => refuse!(Unsupported, "the activation {other:?} is not served on CUDA."),
    })
}

/// The formulas of a cell that the kernels serve.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Formulas {
    pub gates: usize,
    /// The gates', the candidate's and the cell state's.
    activations: [String; 3],
    clip: String,
    input_forget: bool,
}

impl Formulas {
    pub fn new(cell: Cell) -> Result<Self> {
        let ([gate, candidate, output], clip, input_forget) = match cell {
            Cell::Simple(cell) => ([cell.activation; 3], cell.clip, false),
            Cell::Lstm(cell) => ([cell.gate, cell.candidate, cell.output], cell.clip, cell.input_forget),
            Cell::Gru(cell) if cell.linear_before_reset => ([cell.gate, cell.candidate, cell.gate], cell.clip, false),
            Cell::Gru(_) => refuse!(Unsupported, "a GRU without linear_before_reset is not served on CUDA."),
            other => refuse!(Unsupported, "the cell {other:?} is not served on CUDA."),
        };
        Ok(Self {
            gates: cell.gates(),
            activations: [formula(gate)?, formula(candidate)?, formula(output)?],
            clip: clip.map_or(Ok("x".into()), |clip| formula(Activation::Clamp { min: -clip, max: clip }))?,
            input_forget,
        })
    }

    pub fn specialise(&self, kernel: Kernel) -> Kernel {
        let [gate, candidate, output] = &self.activations;
        kernel
            .define("GATES", self.gates)
            .define("GATE", gate)
            .define("CANDIDATE", candidate)
            .define("OUTPUT", output)
            .define("CLIP", &self.clip)
            .define("INPUT_FORGET", self.input_forget)
    }
}
