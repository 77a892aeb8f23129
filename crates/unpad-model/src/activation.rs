//! The activation functions of the built-in cells.

/// A function applied to each element of a gate. NaN passes through every one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's formula defines its fields")]
pub enum Activation {
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `tanh(x)`
    Tanh,
    /// `max(x, 0)`
    Relu,
    /// `x` held within `[min, max]`
    Clamp { min: f32, max: f32 },
    /// `alpha * x + beta`
    Affine { alpha: f32, beta: f32 },
    /// `alpha * x` below 0, else `x`
    LeakyRelu { alpha: f32 },
    /// 0 up to and including `alpha`, else `x`
    ThresholdedRelu { alpha: f32 },
    /// `alpha * tanh(beta * x)`
    ScaledTanh { alpha: f32, beta: f32 },
    /// `alpha * x + beta` held within `[0, 1]`
    HardSigmoid { alpha: f32, beta: f32 },
    /// `alpha * (exp(x) - 1)` below 0, else `x`
    Elu { alpha: f32 },
    /// `x / (1 + |x|)`
    Softsign,
    /// `ln(1 + exp(x))`
    Softplus,
}

impl Activation {
    /// `x`, unchanged.
    pub const IDENTITY: Activation = Self::Affine { alpha: 1.0, beta: 0.0 };

    /// The activation that NNAPI and TFLite give this code: 0 none, 1 relu, 2 relu1, 3 relu6, 4 tanh, 6 sigmoid.
    pub fn from_nnapi(code: i64) -> Option<Activation> {
        match code {
            0 => Some(Self::IDENTITY),
            1 => Some(Self::Relu),
            2 => Some(Self::Clamp { min: -1.0, max: 1.0 }),
            3 => Some(Self::Clamp { min: 0.0, max: 6.0 }),
            4 => Some(Self::Tanh),
            6 => Some(Self::Sigmoid),
            _ => None,
        }
    }
}
