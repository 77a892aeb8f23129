//! Layers of weights that are known to fit each other.

use crate::error::refuse;
use crate::state_dict::key;
use crate::{Cell, Real, Result, Weights};

/// What an `unpad::Stack` holds: layers with the same directions, kind of cell and sizes, each reading the one below.
#[derive(Clone, Debug, PartialEq)]
pub struct Layers<'a, T> {
    /// `[layers * directions]`, all row-major.
    weights: Vec<Weights<'a, T>>,
    directions: usize,
    /// Its file starts it from a state other than zero, so a call without a state would be wrong.
    pub needs_state: bool,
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
        Ok(Self { weights, directions, needs_state: false })
    }

    /// An owned copy in the type `U`.
    pub fn cast<U: Real>(&self) -> Result<Layers<'static, U>> {
        Ok(Layers {
            weights: self.weights.iter().map(Weights::cast).collect::<Result<_>>()?,
            directions: self.directions,
            needs_state: self.needs_state,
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
