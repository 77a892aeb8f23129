//! The built-in cells and their options.

use crate::Activation;

/// What one step computes. Gates are always in PyTorch's order.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cell {
    /// One gate.
    Simple(Simple),
    /// Four gates: i, f, g, o.
    Lstm(Lstm),
    /// Three gates: r, z, n.
    Gru(Gru),
}

impl Cell {
    /// PyTorch's LSTM.
    pub fn lstm() -> Cell {
        Self::Lstm(Lstm::default())
    }

    /// PyTorch's GRU.
    pub fn gru() -> Cell {
        Self::Gru(Gru::default())
    }

    /// The one-gate cell with this activation.
    pub fn simple(activation: Activation) -> Cell {
        Self::Simple(Simple { activation, clip: None })
    }

    /// How many blocks of `hidden` rows its weights have.
    pub fn gates(&self) -> usize {
        match self {
            Self::Simple(_) => 1,
            Self::Gru(_) => 3,
            Self::Lstm(_) => 4,
        }
    }
}

/// `h' = activation(x·Wᵀ + h·Rᵀ + bias)`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Simple {
    /// Applied to the sum.
    pub activation: Activation,
    /// Holds the sum within `±clip` first.
    pub clip: Option<f32>,
}

/// `c' = gate(f) * c + gate(i) * candidate(g)` and `h' = gate(o) * output(c')`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lstm {
    /// Applied to i, f and o.
    pub gate: Activation,
    /// Applied to g.
    pub candidate: Activation,
    /// Applied to the new cell state.
    pub output: Activation,
    /// Holds each gate's input, but never the cell state, within `±clip`.
    pub clip: Option<f32>,
    /// The forget gate is `1 - gate(i)`, and its own weights go unused.
    pub input_forget: bool,
}

impl Default for Lstm {
    fn default() -> Self {
        Self {
            gate: Activation::Sigmoid,
            candidate: Activation::Tanh,
            output: Activation::Tanh,
            clip: None,
            input_forget: false,
        }
    }
}

/// `h' = (1 - gate(z)) * candidate(n) + gate(z) * h`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gru {
    /// Applied to r and z.
    pub gate: Activation,
    /// Applied to n.
    pub candidate: Activation,
    /// Holds each gate's input within `±clip`.
    pub clip: Option<f32>,
    /// The recurrent part of n is `r * (h·Rᵀ + bias)`, as in PyTorch, rather than `(r * h)·Rᵀ + bias`.
    pub linear_before_reset: bool,
}

impl Default for Gru {
    fn default() -> Self {
        Self { gate: Activation::Sigmoid, candidate: Activation::Tanh, clip: None, linear_before_reset: true }
    }
}
