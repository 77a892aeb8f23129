//! Layers of weights that are known to fit each other.

use ndarray::{CowArray, IxDyn};
use unpad_model::layers::Layers;

use crate::error::refuse;
use crate::{Activation, Program, Real, Result, State, Weights};

/// The weights of a stack of recurrent layers, checked but not packed.
///
/// Every layer has the same directions (forward, reverse, or forward then reverse), the same kind of cell
/// and the same sizes. A layer's input is the outputs of the directions below it, side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack<'a, T> {
    pub(crate) layers: Layers<'a, T>,
}

impl<'a, T: Real> Stack<'a, T> {
    /// `weights` is `[layers * directions]`: layer 0 forward, layer 0 reverse if bidirectional, layer 1 forward, ...
    pub fn new(weights: Vec<Weights<'a, T>>) -> Result<Self> {
        Ok(Self { layers: Layers::new(weights)? })
    }

    /// Reads PyTorch's keys (`weight_ih_l0`, `bias_hh_l1_reverse`, a cell's `weight_ih`, ...) under `prefix`,
    /// whose final dot is optional. Other entries are passed over, so `weights` may be a whole model's.
    /// What stands before the prefix, such as `module.`, may be left out as long as only one stack then matches.
    ///
    /// Pruned, weight-normalised and weight-dropped parameters are computed. Any other key that looks like part of the
    /// stack is refused by name.
    ///
    /// The cell, sizes, layers and directions follow from the arrays. They do not say which activation a
    /// one-gate cell has, so that cell needs `nonlinearity`, and the others refuse it.
    pub fn from_state_dict<K: AsRef<str>, A: Into<CowArray<'a, T, IxDyn>>>(
        weights: impl IntoIterator<Item = (K, A)>,
        prefix: &str,
        nonlinearity: Option<Activation>,
    ) -> Result<Self> {
        Ok(Self { layers: unpad_formats::from_state_dict(weights, prefix, nonlinearity)? })
    }

    /// One forward layer of a cell of your own, with one input, one output and nothing given.
    ///
    /// `parameters` are in the program's order. Its state's `h` is all of the program's states, side by side.
    pub fn from_program(program: &Program, parameters: Vec<CowArray<'a, T, IxDyn>>) -> Result<Self> {
        Ok(Self { layers: Layers::from_program(program.clone(), parameters)? })
    }

    /// What the `index`-th of its `layers * directions` directions computes. Printing it shows the equations.
    pub fn program(&self, index: usize) -> Result<Program> {
        let count = self.layers.count();
        if index >= count {
            refuse!(Index, "direction {index} is asked for, but the stack has {count}, counted from 0.");
        }
        self.layers.program(index)
    }

    /// An owned copy in the type `U`.
    pub fn cast<U: Real>(&self) -> Result<Stack<'static, U>> {
        Ok(Stack { layers: self.layers.cast()? })
    }

    /// `[layers * directions]`, in the order of [`Stack::new`]. A stack [from a program](Stack::from_program) has none.
    pub fn weights(&self) -> &[Weights<'a, T>] {
        self.layers.weights()
    }

    /// What `batch` sequences start from when a call gives no state: zeros, or the state that its file stores.
    ///
    /// It is an error if the file has a state other than zero, but does not determine it for this batch.
    pub fn initial_state(&self, batch: usize) -> Result<State<T>> {
        State::initial(self, batch, false)
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.layers.layers()
    }

    /// 1 or 2.
    pub fn directions(&self) -> usize {
        self.layers.directions()
    }

    /// The width of an input row.
    pub fn input_size(&self) -> usize {
        self.layers.input_size()
    }

    /// The units of each direction, which is the width of an LSTM's `c`.
    pub fn hidden_size(&self) -> usize {
        self.layers.hidden_size()
    }

    /// The width of `h`: the hidden size, unless it is projected.
    pub fn state_size(&self) -> usize {
        self.layers.state_size()
    }

    /// The width of an output row: `directions * state_size`, or that of a program's output.
    pub fn output_size(&self) -> usize {
        self.layers.output_size()
    }
}
