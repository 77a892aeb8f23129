//! Layers of weights that are known to fit each other.

use ndarray::Array3;

use crate::error::refuse;
use crate::memory::mapped;
use crate::weights::key;
use crate::{Cell, Real, Result, Weights};

/// What layers start from when a call gives no state.
#[derive(Clone, Debug, PartialEq)]
pub enum InitialState<T> {
    /// Zeros.
    Zero,
    /// Their file's: for each state, `[layers * directions, rows, width]`. One row serves every sequence.
    /// More rows are those of a batch of that size.
    Stored(Vec<Array3<T>>),
    /// Their file has a state other than zero, but does not determine it. The caller must give one.
    Unknown,
}

impl<T: Real> InitialState<T> {
    /// A copy in the type `U`.
    pub fn cast<U: Real>(&self) -> Result<InitialState<U>> {
        let cast = |state: &Array3<T>| mapped(state.view(), |value| U::from_f64(value.into_f64()));
        Ok(match self {
            Self::Zero => InitialState::Zero,
            Self::Stored(states) => InitialState::Stored(states.iter().map(cast).collect::<Result<_>>()?),
            Self::Unknown => InitialState::Unknown,
        })
    }

    /// The stored states, each of which broadcasts to `batch` sequences. None of them stands for zeros.
    pub fn for_batch(&self, batch: usize) -> Result<&[Array3<T>]> {
        match self {
            Self::Zero => Ok(&[]),
            Self::Stored(states) => match states[0].dim().1 {
                rows if rows == 1 || rows == batch => Ok(states),
                rows => refuse!(
                    Argument,
                    "no state is given, and the layer's file has an initial state for {rows} sequences, not for \
                     {batch}. Give one."
                ),
            },
            Self::Unknown => refuse!(
                Argument,
                "no state is given, but the layer's file has an initial state other than zero, which unpad cannot \
                 compute from it. Give one."
            ),
        }
    }
}

/// What an `unpad::Stack` holds: layers with the same directions, kind of cell and sizes, each reading the one below.
#[derive(Clone, Debug, PartialEq)]
pub struct Layers<'a, T> {
    /// `[layers * directions]`, all row-major.
    weights: Vec<Weights<'a, T>>,
    directions: usize,
    initial_state: InitialState<T>,
}

impl<'a, T: Real> Layers<'a, T> {
    /// `weights` is `[layers * directions]`: layer 0 forward, layer 0 reverse if bidirectional, layer 1 forward, ...
    pub fn new(weights: Vec<Weights<'a, T>>) -> Result<Self> {
        Self::named(weights, &key)
    }

    /// `key` gives the user's name for a field, from its layer and whether its direction is the second.
    pub fn named(weights: Vec<Weights<'a, T>>, key: &dyn Fn(&str, usize, bool) -> String) -> Result<Self> {
        let Some(first) = weights.first() else { refuse!(Weights, "a stack needs at least one layer.") };
        let directions = 1 + usize::from(!first.reverse && weights.get(1).is_some_and(|second| second.reverse));
        if !weights.len().is_multiple_of(directions) {
            refuse!(Weights, "layer {} has no reverse direction, but layer 0 has.", weights.len() / 2);
        }
        for (index, direction) in weights.iter().enumerate() {
            let (layer, side) = (index / directions, index % directions);
            if direction.reverse != weights[side].reverse {
                refuse!(Weights, "layer {layer} does not have the directions of layer 0.");
            }
            if direction.cell.gates() != first.cell.gates() {
                refuse!(Weights, "layer {layer} has a cell of another kind than the first: {:?}.", direction.cell);
            }
            let inputs = if layer == 0 { first.inputs() } else { directions * first.width() };
            direction.check(inputs, first.hidden(), first.width(), &|field| key(field, layer, side == 1))?;
        }
        let weights = weights.into_iter().map(Weights::into_row_major).collect::<Result<_>>()?;
        Ok(Self { weights, directions, initial_state: InitialState::Zero })
    }

    /// The same layers, starting from `initial_state` by default.
    pub fn with_initial_state(self, initial_state: InitialState<T>) -> Result<Self> {
        if let InitialState::Stored(states) = &initial_state {
            let rows = states.first().map_or(1, |state| state.dim().1.max(1));
            let widths = [self.state_size()].into_iter().chain(self.is_lstm().then(|| self.hidden_size()));
            let expected = Vec::from_iter(widths.map(|width| (self.weights.len(), rows, width)));
            let shapes = Vec::from_iter(states.iter().map(Array3::dim));
            if shapes != expected {
                refuse!(Weights, "the initial state has the shapes {shapes:?}, but must have {expected:?}.");
            }
        }
        Ok(Self { initial_state, ..self })
    }

    /// What they start from when a call gives no state.
    pub fn initial_state(&self) -> &InitialState<T> {
        &self.initial_state
    }

    /// An owned copy in the type `U`.
    pub fn cast<U: Real>(&self) -> Result<Layers<'static, U>> {
        Ok(Layers {
            weights: self.weights.iter().map(Weights::cast).collect::<Result<_>>()?,
            directions: self.directions,
            initial_state: self.initial_state.cast()?,
        })
    }

    /// `[layers * directions]`, in the order of [`Layers::new`].
    pub fn weights(&self) -> &[Weights<'a, T>] {
        &self.weights
    }

    /// For changing values only: shapes and strides must stay.
    pub fn weights_mut(&mut self) -> &mut [Weights<'a, T>] {
        &mut self.weights
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.weights.len() / self.directions
    }

    /// 1 or 2.
    pub fn directions(&self) -> usize {
        self.directions
    }

    /// The width of an input row.
    pub fn input_size(&self) -> usize {
        self.weights[0].inputs()
    }

    /// The units of each direction, which is the width of an LSTM's `c`.
    pub fn hidden_size(&self) -> usize {
        self.weights[0].hidden()
    }

    /// The width of `h`: the hidden size, unless it is projected.
    pub fn state_size(&self) -> usize {
        self.weights[0].width()
    }

    /// The width of an output row: `directions * state_size`.
    pub fn output_size(&self) -> usize {
        self.directions * self.state_size()
    }

    /// Whether the state has a `c`.
    pub fn is_lstm(&self) -> bool {
        matches!(self.weights[0].cell, Cell::Lstm(_))
    }
}
