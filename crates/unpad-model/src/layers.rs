//! Layers of weights that are known to fit each other.

use ndarray::{Array3, ArrayViewD, ArrayViewMutD, CowArray, IxDyn};

use crate::error::refuse;
use crate::memory::{mapped, row_major};
use crate::program::{Description, Port, description};
use crate::shapes::{check_parameters, check_stack};
use crate::weights::key;
use crate::{Plain, Program, Real, Result, Weights, weights};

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
    /// In place of any `weights`: one forward layer of a cell of the user's own, and its row-major parameters.
    own: Option<(Program, Vec<CowArray<'a, T, IxDyn>>)>,
    directions: usize,
    initial_state: InitialState<T>,
}

impl<'a, T: Plain> Layers<'a, T> {
    /// `weights` is `[layers * directions]`: layer 0 forward, layer 0 reverse if bidirectional, layer 1 forward, ...
    pub fn new(weights: Vec<Weights<'a, T>>) -> Result<Self> {
        Self::named(weights, &key)
    }

    /// `key` gives the user's name for a field, from its layer and whether its direction is the second.
    pub fn named(weights: Vec<Weights<'a, T>>, key: &dyn Fn(&str, usize, bool) -> String) -> Result<Self> {
        let directions = check_stack(&Vec::from_iter(weights.iter().map(Weights::shapes)), key)?;
        let weights = weights.into_iter().map(Weights::into_row_major).collect::<Result<_>>()?;
        Ok(Self { weights, own: None, directions, initial_state: InitialState::Zero })
    }

    /// The same layers, starting from `initial_state` by default.
    pub fn with_initial_state(self, initial_state: InitialState<T>) -> Result<Self> {
        if let InitialState::Stored(states) = &initial_state {
            let rows = states.first().map_or(1, |state| state.dim().1.max(1));
            let widths = [self.state_size()].into_iter().chain(self.is_lstm().then(|| self.hidden_size()));
            let expected = Vec::from_iter(widths.map(|width| (self.count(), rows, width)));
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

    /// One layer of `program`, which has one input, one output and nothing given. `parameters` are in its order.
    pub fn from_program(program: Program, parameters: Vec<CowArray<'a, T, IxDyn>>) -> Result<Self> {
        let described = description(&program);
        let counts = [described.inputs.len(), described.outputs.len(), described.given.len()];
        if counts != [1, 1, 0] {
            let [inputs, outputs, given] = counts;
            refuse!(
                Argument,
                "the program has {inputs} inputs, {outputs} outputs and {given} given rows, but a layer has one input, \
                 one output and nothing given."
            );
        }
        let parameters = checked_parameters(&program, parameters)?;
        Ok(Self {
            weights: Vec::new(),
            own: Some((program, parameters)),
            directions: 1,
            initial_state: InitialState::Zero,
        })
    }

    /// `[layers * directions]`, in the order of [`Layers::new`]. Empty for a cell of the user's own.
    pub fn weights(&self) -> &[Weights<'a, T>] {
        &self.weights
    }

    /// The program that it was made from, unless its cells are built in.
    pub fn own_program(&self) -> Option<&Program> {
        self.own.as_ref().map(|(program, _)| program)
    }

    /// `layers * directions`: the indices that the methods below take.
    pub fn count(&self) -> usize {
        self.weights.len().max(1)
    }

    /// What this direction computes.
    pub fn program(&self, index: usize) -> Result<Program> {
        self.own_program().map_or_else(|| self.weights[index].signature().program(), |own| Ok(own.clone()))
    }

    /// Whether this direction runs from each sequence's last step.
    pub fn is_reverse(&self, index: usize) -> bool {
        self.weights.get(index).is_some_and(|weights| weights.reverse)
    }

    /// The row-major arrays of this direction's program, in its order and with its names.
    #[allow(clippy::map_identity, reason = "it shortens the lifetime of the names")]
    pub fn parameters(&self, index: usize) -> impl Iterator<Item = (&str, ArrayViewD<'_, T>)> {
        let own = self.own.iter().flat_map(|(program, arrays)| description(program).parameters.iter().zip(arrays));
        let built_in = self.weights.get(index).into_iter().flat_map(weights::arrays);
        own.map(|(parameter, array)| (parameter.name.as_str(), array.view()))
            .chain(built_in.map(|(name, array)| (name, array)))
    }

    /// Those of every direction, to change. One that is borrowed is copied first.
    pub fn parameters_mut(&mut self) -> Vec<ArrayViewMutD<'_, T>> {
        let own = self.own.iter_mut().flat_map(|(_, arrays)| arrays).map(|array| array.view_mut());
        own.chain(self.weights.iter_mut().flat_map(Weights::arrays_mut)).collect()
    }

    /// The name that this direction's `parameter` has in the whole stack: PyTorch's, or the program's own.
    pub fn key(&self, index: usize, parameter: &str) -> String {
        let built_in = || key(parameter, index / self.directions, index % self.directions == 1);
        if self.own.is_some() { parameter.to_owned() } else { built_in() }
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.count() / self.directions
    }

    /// 1 or 2.
    pub fn directions(&self) -> usize {
        self.directions
    }

    /// The total width of some ports of its own program, or else a size of its first weights.
    fn size(&self, ports: fn(&Description) -> &[Port], built_in: fn(&Weights<'a, T>) -> usize) -> usize {
        let own = |program| ports(description(program)).iter().map(|port| port.width).sum();
        self.own_program().map_or_else(|| built_in(&self.weights[0]), own)
    }

    /// The width of an input row.
    pub fn input_size(&self) -> usize {
        self.size(|own| &own.inputs, Weights::inputs)
    }

    /// The units of each direction, which is the width of an LSTM's `c`. For a program, the width of `h`.
    pub fn hidden_size(&self) -> usize {
        self.size(|own| &own.states, Weights::hidden)
    }

    /// The width of `h`: the hidden size, unless it is projected. A program's `h` is all of its states, side by side.
    pub fn state_size(&self) -> usize {
        self.size(|own| &own.states, Weights::width)
    }

    /// The width of an output row, with all directions.
    pub fn output_size(&self) -> usize {
        self.directions * self.size(|own| &own.outputs, Weights::width)
    }

    /// Whether the state has a `c`.
    pub fn is_lstm(&self) -> bool {
        self.weights.first().is_some_and(|weights| weights.signature().states().count() == 2)
    }
}

impl<T: Real> Layers<'_, T> {
    /// An owned copy in the type `U`.
    pub fn cast<U: Real>(&self) -> Result<Layers<'static, U>> {
        let cast = |(_, array): (_, ArrayViewD<T>)| Ok(mapped(array, |value| U::from_f64(value.into_f64()))?.into());
        let own = self.own_program().map(|own| Ok((own.clone(), self.parameters(0).map(cast).collect::<Result<_>>()?)));
        Ok(Layers {
            weights: self.weights.iter().map(Weights::cast).collect::<Result<_>>()?,
            own: own.transpose()?,
            directions: self.directions,
            initial_state: self.initial_state.cast()?,
        })
    }
}

/// `arrays` in row-major form, if they have the shapes of the parameters of `program`.
pub fn checked_parameters<'a, T: Plain>(
    program: &Program,
    arrays: Vec<CowArray<'a, T, IxDyn>>,
) -> Result<Vec<CowArray<'a, T, IxDyn>>> {
    check_parameters(program, arrays.iter().map(|array| array.shape()))?;
    arrays.into_iter().map(row_major).collect()
}
