//! Whether arrays fit what runs on them. It only takes shapes, so every back end refuses alike.

use crate::program::{Port, Signature, description};
use crate::weights::check_shape;
use crate::{Activation, Cell, Layout, Program, Result, refuse};

/// The shape of an array that may be absent.
pub type Shape<'s> = Option<&'s [usize]>;

/// One direction of a built-in layer, without its values.
#[derive(Clone, Copy, Debug)]
pub struct Direction<'s> {
    /// What a step computes.
    pub cell: Cell,
    /// It runs from each sequence's last step to its first.
    pub reverse: bool,
    /// Of `weight_ih` and `weight_hh`.
    pub matrices: [&'s [usize]; 2],
    /// Of `bias_ih`, `bias_hh`, `weight_hr` and `peepholes`.
    pub options: [Shape<'s>; 4],
}

impl Direction<'_> {
    /// The width of its input, its units and the width of its `h`, as its two matrices have them.
    fn sizes(&self) -> [usize; 3] {
        let [ih, hh] = self.matrices;
        let axis = |shape: &[usize], axis: usize| shape.get(axis).copied().unwrap_or(0);
        [axis(ih, 1), axis(hh, 0) / self.cell.gates(), axis(hh, 1)]
    }

    fn signature_for(&self, [inputs, hidden, width]: [usize; 3]) -> Signature {
        let [bias_ih, bias_hh, weight_hr, peepholes] = self.options.map(|shape| shape.is_some());
        let plain = Signature::new(self.cell, inputs, hidden);
        Signature { projection: weight_hr.then_some(width), biases: [bias_ih, bias_hh], peepholes, ..plain }
    }

    /// What decides its program, once [`check_stack`] has accepted it.
    pub fn signature(&self) -> Signature {
        self.signature_for(self.sizes())
    }

    /// Checks every array against these sizes. `key` turns a field's name into the user's name for it.
    fn check(&self, sizes @ [_, hidden, width]: [usize; 3], key: &dyn Fn(&str) -> String) -> Result<()> {
        if hidden == 0 || width == 0 {
            let (key, shape, gates) = (key("weight_hh"), self.matrices[1], self.cell.gates());
            refuse!(Weights, "{key} has shape {shape:?}, but needs at least one column and {gates} rows.");
        }
        let signature = self.signature_for(sizes);
        signature.check(key)?;
        let shapes = || self.matrices.into_iter().chain(self.options.into_iter().flatten()).zip(signature.parameters());
        // The sizes are read off `weight_hh`, so its own shape is the first to doubt.
        for (shape, parameter) in shapes().skip(1).take(1).chain(shapes()) {
            check_parameter(shape, parameter, key)?;
        }
        if signature.width() != width {
            refuse!(Weights, "{} is missing, but the state is projected from {hidden} to {width}.", key("weight_hr"));
        }
        Ok(())
    }
}

fn check_parameter(
    shape: &[usize],
    (name, rows, columns): (&str, usize, Option<usize>),
    key: &dyn Fn(&str) -> String,
) -> Result<()> {
    let expected = [rows, columns.unwrap_or(0)];
    check_shape(Some(shape), &expected[..1 + usize::from(columns.is_some())], || key(name))
}

/// Checks that `all`, `[layers * directions]`, are layers that each read the one below, and gives their directions.
///
/// `key` gives the user's name for a field, from its layer and whether its direction is the second.
pub fn check_stack(all: &[Direction], key: &dyn Fn(&str, usize, bool) -> String) -> Result<usize> {
    let Some(first) = all.first() else { refuse!(Weights, "a stack needs at least one layer.") };
    let directions = 1 + usize::from(!first.reverse && all.get(1).is_some_and(|second| second.reverse));
    if !all.len().is_multiple_of(directions) {
        refuse!(Weights, "layer {} has no reverse direction, but layer 0 has.", all.len() / 2);
    }
    let [inputs, hidden, width] = first.sizes();
    for (index, direction) in all.iter().enumerate() {
        let (layer, side) = (index / directions, index % directions);
        if direction.reverse != all[side].reverse {
            refuse!(Weights, "layer {layer} does not have the directions of layer 0.");
        }
        if std::mem::discriminant(&direction.cell) != std::mem::discriminant(&first.cell) {
            refuse!(Weights, "layer {layer} has a cell of another kind than the first: {:?}.", direction.cell);
        }
        let inputs = if layer == 0 { inputs } else { directions * width };
        direction.check([inputs, hidden, width], &|field| key(field, layer, side == 1))?;
    }
    Ok(directions)
}

/// Checks the shapes of a stack's `h` and `c` against those `expected`, whose first two axes are called `axes`.
pub fn check_state(h: &[usize], c: Shape, expected: ([usize; 3], Option<[usize; 3]>), axes: &str) -> Result<()> {
    match (c, expected.1) {
        (None, Some(_)) => refuse!(Shape, "the state is only h, but an LSTM's is a pair (h, c)."),
        (Some(_), None) => refuse!(Shape, "the state is a pair (h, c), but only an LSTM has a c."),
        _ => {}
    }
    for (name, shapes) in [("h", Some((h, expected.0))), ("c", c.zip(expected.1))] {
        if let Some((shape, expected)) = shapes.filter(|(shape, expected)| shape != expected) {
            refuse!(Shape, "the state's {name} has shape {shape:?}, but must be {expected:?} ({axes}, width).");
        }
    }
    Ok(())
}

/// Checks the shapes of the arrays that are given for the parameters of `program`.
pub fn check_parameters<'s>(program: &Program, shapes: impl ExactSizeIterator<Item = &'s [usize]>) -> Result<()> {
    let declared = &description(program).parameters;
    if shapes.len() != declared.len() {
        refuse!(Weights, "there are {} arrays, but the program has {} parameters.", shapes.len(), declared.len());
    }
    shapes.zip(declared).try_for_each(|(shape, own)| check_shape(Some(shape), &own.shape, || own.name.clone()))
}

/// Refuses a list of `count` arrays for `expected` of a kind.
pub fn check_count(kind: &str, count: usize, expected: usize) -> Result<()> {
    if count != expected {
        refuse!(Argument, "there are {count} arrays for the {kind}, but the program has {expected}.");
    }
    Ok(())
}

/// Refuses an array that is not a row of `port` for each sequence. Its name is `prefix` and then the port's.
pub fn check_sequence_rows(prefix: &str, shape: &[usize], port: &Port, batch: usize) -> Result<()> {
    let expected = [batch, port.width];
    if shape != expected {
        refuse!(Shape, "{prefix}{} has shape {shape:?}, but must be {expected:?} (batch, width).", port.name);
    }
    Ok(())
}

/// Refuses padding on the left in a copy between these layouts, if one of them says itself where its padding is.
pub fn check_side(is_left: bool, from: &Layout, to: &Layout) -> Result<()> {
    if is_left && from.mask().or(to.mask()).is_some() {
        refuse!(Argument, "the padding is on the left, but a layout has a mask, which says where it is.");
    }
    Ok(())
}

/// Android's sequence RNN, without its values.
#[derive(Clone, Debug)]
pub struct SequenceRnn {
    /// Forward, then backward if there is one.
    pub directions: Vec<Signature>,
    /// The backward direction reads the aux input in place of the input.
    pub parallel_linking: bool,
}

impl SequenceRnn {
    /// What messages call its directions.
    pub const SIDES: [&str; 2] = ["fw", "bw"];

    /// `sides` has one or two directions: the shapes of the weights, the recurrent weights and the bias, and that of
    /// the aux weights.
    pub fn new(sides: &[([&[usize]; 3], Shape)], activation: Activation, parallel_linking: bool) -> Result<Self> {
        let columns = |shape: &[usize]| shape.get(1).copied().unwrap_or(0);
        let (inputs, aux_inputs) = (columns(sides[0].0[0]), sides[0].1.map(columns));
        match (sides.get(1), aux_inputs.is_some()) {
            (Some((_, bw_aux)), has_aux) if bw_aux.is_some() != has_aux => {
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
        let mut directions = Vec::new();
        for (name, &(required @ [weights, ..], aux)) in Self::SIDES.into_iter().zip(sides) {
            let Some(&units @ 1..) = weights.first() else {
                refuse!(Weights, "{name}_weights has no rows, but a direction needs at least one unit.");
            };
            let inputs = if parallel_linking { columns(weights) } else { inputs };
            let plain = Signature::new(Cell::simple(activation), inputs, units);
            let signature = Signature { aux_inputs, biases: [true, false], ..plain };
            let fields = ["weights", "recurrent_weights", "bias", "aux_weights"];
            for ((shape, parameter), field) in required.into_iter().chain(aux).zip(signature.parameters()).zip(fields) {
                check_parameter(shape, parameter, &|_| format!("{name}_{field}"))?;
            }
            directions.push(signature);
        }
        Ok(Self { directions, parallel_linking })
    }

    /// Pairs the aux input of a call with the width that it must have, if it is right for there to be one or none.
    pub fn aux_input<A>(&self, aux_input: Option<A>) -> Result<Option<(A, usize)>> {
        let width = if self.parallel_linking { Some(self.directions[1].inputs) } else { self.directions[0].aux_inputs };
        match (aux_input, width) {
            (Some(_), None) => refuse!(
                Argument => AuxWeights, "aux_input is given, but no aux weights."
            ),
            (None, Some(_)) => {
                let reader = if self.parallel_linking { "parallel_linking needs" } else { "the aux weights need" };
                refuse!(Argument, "aux_input is missing, but {reader} it.")
            }
            (aux_input, width) => Ok(aux_input.zip(width)),
        }
    }

    /// Checks the shapes of the forward and the backward initial state.
    pub fn check_states(&self, shapes: [Shape; 2], batch: usize) -> Result<()> {
        if self.directions.len() == 1 && shapes[1].is_some() {
            refuse!(Argument, "bw_hidden_state is given, but there is no backward direction.");
        }
        for ((direction, shape), name) in self.directions.iter().zip(shapes).zip(Self::SIDES) {
            let expected = [batch, direction.hidden];
            if let Some(shape) = shape.filter(|&shape| shape != expected) {
                refuse!(Shape, "{name}_hidden_state has shape {shape:?}, but must be {expected:?} (batch, units).");
            }
        }
        Ok(())
    }
}
