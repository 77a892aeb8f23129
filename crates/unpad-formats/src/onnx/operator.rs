//! ONNX's `LSTM`, `GRU` and `RNN`: their attributes as cells, and their arrays in PyTorch's gate order.

use ndarray::{Array, Array2, ArrayView, ArrayView2, ArrayView3, Axis, RemoveAxis, Slice};

use crate::activations;
use unpad_model::error::refuse;
use unpad_model::memory::{filled, mapped};
use unpad_model::weights::{Grid, set_grids};
use unpad_model::{Activation, Cell, Gru, Lstm, Real, Result, Simple, Weights};

/// The value of an attribute of an ONNX node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// For `hidden_size`, `layout`, `input_forget` and `linear_before_reset`.
    Int(i64),
    /// For `clip`.
    Float(f32),
    /// For `direction`.
    String(String),
    /// For `activation_alpha` and `activation_beta`.
    Floats(Vec<f32>),
    /// For `activations`.
    Strings(Vec<String>),
}

/// The weights of an ONNX `LSTM`, `GRU` or `RNN` node, with ONNX's names, shapes and gate order.
///
/// `D` is the number of directions, `G` that of gates, and `H` the hidden size.
#[derive(Clone, Copy, Debug)]
pub struct OnnxArrays<'a, T> {
    /// `[D, G * H, inputs]`
    pub w: ArrayView3<'a, T>,
    /// `[D, G * H, H]`
    pub r: ArrayView3<'a, T>,
    /// `[D, 2 * G * H]`: the input's bias, then the recurrent one.
    pub b: Option<ArrayView2<'a, T>>,
    /// `[D, 3 * H]`: an LSTM's peepholes, for i, o and f.
    pub p: Option<ArrayView2<'a, T>>,
}

/// What the integers of a quantised matrix stand for.
pub struct Quantisation<T> {
    /// `[D, 4H]`
    pub scale: Array2<T>,
    /// `[D, 4H]`
    pub zero_point: Array2<T>,
    /// What turns the file's integers into `i8`.
    pub shift: T,
}

/// A recurrent node's type and attributes, checked.
pub struct Operator {
    /// For each direction: its cell, and whether it runs in reverse.
    pub directions: Vec<(Cell, bool)>,
    /// It has `layout=1`.
    pub batch_first: bool,
    hidden_size: Option<i64>,
}

impl Operator {
    /// `op_type` is `"LSTM"`, `"GRU"` or `"RNN"`. An unknown attribute is refused.
    pub fn new(op_type: &str, attributes: &[(&str, Attribute)]) -> Result<Self> {
        use Activation::{Sigmoid, Tanh};
        let (defaults, own_flag): (&[_], _) = match op_type {
            "LSTM" => (&[Sigmoid, Tanh, Tanh], Some("input_forget")),
            "GRU" => (&[Sigmoid, Tanh], Some("linear_before_reset")),
            "RNN" => (&[Tanh], None),
            _ => refuse!(Argument, "op_type is {op_type:?}, but must be \"LSTM\", \"GRU\" or \"RNN\"."),
        };
        let (mut names, mut alpha, mut beta): (&[String], &[f32], &[f32]) = (&[], &[], &[]);
        let (mut reversed, mut clip, mut flag, mut batch_first, mut hidden_size) =
            (&[false][..], None, false, false, None);
        for (index, (name, value)) in attributes.iter().enumerate() {
            if attributes[..index].iter().any(|(earlier, _)| earlier == name) {
                refuse!(Argument, "the attribute {name} is given twice.");
            }
            match (*name, value) {
                ("activations", Attribute::Strings(given)) => names = given,
                ("activation_alpha", Attribute::Floats(given)) => alpha = given,
                ("activation_beta", Attribute::Floats(given)) => beta = given,
                ("activations", Attribute::Floats(given)) if given.is_empty() => {}
                ("clip", &Attribute::Float(given)) if given > 0.0 => clip = Some(given),
                ("clip", &Attribute::Int(given @ 1..)) => clip = Some(given as f32),
                ("direction", Attribute::String(given)) if given == "forward" => {}
                ("direction", Attribute::String(given)) if given == "reverse" => reversed = &[true],
                ("direction", Attribute::String(given)) if given == "bidirectional" => reversed = &[false, true],
                ("hidden_size", &Attribute::Int(given)) => hidden_size = Some(given),
                ("layout", &Attribute::Int(given @ (0 | 1))) => batch_first = given == 1,
                // Before opset 7, whether the node has the output Y.
                ("output_sequence", Attribute::Int(_)) => {}
                ("linear_before_reset", &Attribute::Int(2..)) if op_type == "GRU" => flag = true,
                (name, &Attribute::Int(given @ (0 | 1))) if Some(name) == own_flag => flag = given == 1,
                (name, value) => {
                    let expected = match name {
                        "activations" => "a list of names",
                        "activation_alpha" | "activation_beta" => "a list of floats",
                        "clip" => "a positive float",
                        "direction" => "\"forward\", \"reverse\" or \"bidirectional\"",
                        "hidden_size" => "an integer",
                        "linear_before_reset" if op_type == "GRU" => "0 or more",
                        _ if name == "layout" || Some(name) == own_flag => "0 or 1",
                        _ => refuse!(Argument, "{op_type} has no attribute {name}."),
                    };
                    refuse!(Argument, "{name} is {value:?}, but must be {expected}.")
                }
            }
        }

        let needed = defaults.len() * reversed.len();
        // The standard's own default for RNN has two entries, whatever the direction.
        if !(names.is_empty() || names.len() == needed || op_type == "RNN" && names.len() == 2) {
            let (given, each) = (names.len(), defaults.len());
            refuse!(Argument, "activations has {given} entries, but needs {needed}: {each} for each direction.");
        }
        let (mut functions, mut alpha, mut beta) = (defaults.repeat(2), alpha.iter().copied(), beta.iter().copied());
        for (index, name) in names.iter().enumerate() {
            let Some(function) = activations::from_onnx(name, &mut alpha, &mut beta) else {
                refuse!(Argument, "activations[{index}] is {name:?}, which is not an activation of ONNX.");
            };
            functions[index] = function;
        }
        let cells = functions.chunks(defaults.len()).map(|functions| match *functions {
            [gate, candidate, output] => Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget: flag }),
            [gate, candidate] => Cell::Gru(Gru { gate, candidate, clip, linear_before_reset: flag }),
            _ => Cell::Simple(Simple { activation: functions[0], clip }),
        });
        Ok(Self { directions: cells.zip(reversed.iter().copied()).collect(), batch_first, hidden_size })
    }

    /// Checks the shapes of the arrays, and returns the input size and the hidden size.
    pub fn sizes<T>(&self, arrays: &OnnxArrays<T>) -> Result<(usize, usize)> {
        let (count, gates) = (self.directions.len(), self.directions[0].0.gates());
        let (inputs, hidden) = (arrays.w.dim().2, arrays.r.dim().2);
        if hidden == 0 {
            refuse!(Weights, "R has shape {:?}, but needs at least one unit.", arrays.r.shape());
        }
        if let Some(given) = self.hidden_size.filter(|&given| given != hidden as i64) {
            refuse!(Weights, "hidden_size is {given}, but R has shape {:?}.", arrays.r.shape());
        }
        if arrays.p.is_some() && gates != 4 {
            refuse!(Weights, "P is given, but only an LSTM has peepholes.");
        }
        let units = |blocks: usize| hidden.saturating_mul(blocks);
        let expected = [
            ("R", Some(arrays.r.shape()), &[count, units(gates), hidden][..]),
            ("W", Some(arrays.w.shape()), &[count, units(gates), inputs]),
            ("B", arrays.b.as_ref().map(|b| b.shape()), &[count, units(2 * gates)]),
            ("P", arrays.p.as_ref().map(|p| p.shape()), &[count, units(3)]),
        ];
        for (name, shape, expected) in expected {
            if let Some(shape) = shape.filter(|&shape| shape != expected) {
                let reason = format!("{count} direction(s), {gates} gate(s) and {hidden} units");
                refuse!(Weights, "{name} has shape {shape:?}, but must be {expected:?} for {reason}.");
            }
        }
        Ok((inputs, hidden))
    }

    /// ONNX's index of each of PyTorch's gates: i f g o from i o f c, and r z n from z r h.
    pub fn gate_order(&self) -> &'static [usize] {
        match self.directions[0].0 {
            Cell::Lstm(_) => &[0, 2, 3, 1],
            Cell::Gru(_) => &[1, 0, 2],
            _ => &[0],
        }
    }

    /// One entry for each direction.
    pub fn weights<T: Real>(&self, arrays: &OnnxArrays<T>) -> Result<Vec<Weights<'static, T>>> {
        let order = self.gate_order();
        let rows = order.len() * self.sizes(arrays)?.1;
        let direction = |(side, &(cell, reverse)): (usize, &(Cell, bool))| {
            let [w, r] = [arrays.w.view(), arrays.r.view()].map(|all| reordered(all.index_axis(Axis(0), side), order));
            let biases = arrays.b.as_ref().map(|b| b.row(side).split_at(Axis(0), rows));
            let (bias_ih, bias_hh) = biases.map(|(ih, hh)| (reordered(ih, order), reordered(hh, order))).unzip();
            let mut weights = Weights::new(cell, w?, r?);
            weights.reverse = reverse;
            weights.bias_ih = bias_ih.transpose()?.map(Into::into);
            weights.bias_hh = bias_hh.transpose()?.map(Into::into);
            weights.peepholes = arrays.p.map(|p| reordered(p.row(side), &[0, 2, 1])).transpose()?.map(Into::into);
            Ok(weights)
        };
        self.directions.iter().enumerate().map(direction).collect()
    }

    /// Turns the integers in the matrices that [`Operator::weights`] made into weights, and keeps their grids.
    pub fn dequantise<T: Real>(
        &self,
        directions: &mut [Weights<T>],
        [of_w, of_r]: &[Quantisation<T>; 2],
    ) -> Result<()> {
        let single = |value: T| value.into_f64() as f32;
        for (side, weights) in directions.iter_mut().enumerate() {
            let matrices = [(of_w, &mut weights.weight_ih), (of_r, &mut weights.weight_hh)];
            let [input, recurrent] = matrices.map(|(of, matrix)| {
                let scale = reordered(of.scale.row(side), self.gate_order())?;
                let zero_point = reordered(of.zero_point.row(side), self.gate_order())?;
                for (at, mut row) in matrix.axis_iter_mut(Axis(0)).enumerate() {
                    let (scale, zero_point) = (scale[at], zero_point[at]);
                    row.mapv_inplace(|integer| T::from_f64(single((integer - zero_point) * scale).into()));
                }
                Result::<_>::Ok(Grid {
                    scale: mapped(scale.view(), single)?,
                    zero_point: mapped(zero_point.view(), |zero_point| single(zero_point + of.shift) as i8)?,
                })
            });
            set_grids(weights, [input?, recurrent?]);
        }
        Ok(())
    }
}

/// A copy whose k-th block of rows is block `order[k]` of `array`.
fn reordered<T: Real, D: RemoveAxis>(array: ArrayView<T, D>, order: &[usize]) -> Result<Array<T, D>> {
    let size = array.len_of(Axis(0)) / order.len();
    let block = |index: usize| Slice::from(index * size..(index + 1) * size);
    let mut copy = filled(array.raw_dim(), T::zero())?;
    for (to, &from) in order.iter().enumerate() {
        copy.slice_axis_mut(Axis(0), block(to)).assign(&array.slice_axis(Axis(0), block(from)));
    }
    Ok(copy)
}
