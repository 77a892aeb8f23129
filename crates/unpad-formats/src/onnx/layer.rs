//! One recurrent node, with its weights folded.

use ndarray::{ArcArray, Array2, Dimension, Ix2, Ix3};

use super::fold::Folder;
use super::graph::Node;
use super::operator::{Attribute, OnnxArrays, Operator, Quantisation};
use super::proto;
use crate::number::{Number, Tensor};
use crate::source::Budget;
use unpad_model::error::{refuse, within};
use unpad_model::{Cell, Result, Weights};

/// The inputs of the recurrent operators. The last four are `DynamicQuantizeLSTM`'s.
const INPUTS: [&str; 12] = [
    "X",
    "W",
    "R",
    "B",
    "sequence_lens",
    "initial_h",
    "initial_c",
    "P",
    "W_scale",
    "W_zero_point",
    "R_scale",
    "R_zero_point",
];

pub(super) fn is_recurrent(node: &Node) -> bool {
    matches!(node.op(), "LSTM" | "GRU" | "RNN" | "DynamicQuantizeLSTM")
}

pub(super) struct Layer {
    pub operator: Operator,
    pub inputs: usize,
    pub hidden: usize,
    pub is_f64: bool,
    /// In the shapes of [`OnnxArrays`]. `w` and `r` hold integers if there is a `quantisation`.
    w: ArcArray<f64, Ix3>,
    r: ArcArray<f64, Ix3>,
    b: Option<ArcArray<f64, Ix2>>,
    p: Option<ArcArray<f64, Ix2>>,
    quantisation: Option<[Quantisation<f64>; 2]>,
}

fn attribute(proto: &proto::Attribute) -> Attribute {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    match (proto.float, proto.int, &proto.string) {
        _ if !proto.strings.is_empty() => Attribute::Strings(proto.strings.iter().map(|bytes| text(bytes)).collect()),
        _ if !proto.floats.is_empty() => Attribute::Floats(proto.floats.clone()),
        (_, _, Some(bytes)) if matches!(proto.kind, 0 | 3) => Attribute::String(text(bytes)),
        (float, ..) if proto.kind == 1 || proto.kind == 0 && float.is_some() => Attribute::Float(float.unwrap_or(0.0)),
        (_, int, _) if proto.kind == 2 || proto.kind == 0 && int.is_some() => Attribute::Int(int.unwrap_or(0)),
        _ => Attribute::Floats(proto.ints.iter().map(|&int| int as f32).collect()),
    }
}

/// The inputs of one node.
struct Inputs<'a, 'g> {
    node: &'a Node<'g>,
    folder: &'a mut Folder<'g>,
}

impl Inputs<'_, '_> {
    /// Input `index` after `check`, whose errors get the input's name.
    fn optional<R>(&mut self, index: usize, check: impl Fn(Tensor) -> Result<R>) -> Result<Option<R>> {
        let Some(value) = self.node.input(index) else { return Ok(None) };
        let (role, name) = (INPUTS[index], self.folder.graph.values[value].name);
        let checked = self.folder.value(value).and_then(check);
        checked.map(Some).map_err(|error| within(format_args!("its {role}, {name:?}"), error))
    }

    fn required<R>(&mut self, index: usize, check: impl Fn(Tensor) -> Result<R>) -> Result<R> {
        let Some(input) = self.optional(index, check)? else { refuse!(Format, "it has no {}.", INPUTS[index]) };
        Ok(input)
    }

    /// An 8-bit matrix, turned to `[D, 4H, columns]`, with the scale and zero point that start at input `grid`.
    fn quantised(&mut self, index: usize, grid: usize) -> Result<(ArcArray<f64, Ix3>, Quantisation<f64>)> {
        let (integers, number) = self.required(index, |tensor| match tensor.number {
            number @ (Number::I8 | Number::U8) => Ok((ranked::<Ix3>(tensor)?.permuted_axes([0, 2, 1]), number)),
            other => refuse!(Format, "its type is {other:?}, but must have 8 bits."),
        })?;
        let (directions, rows, _) = integers.dim();
        self.folder.data.budget.spend_on(&[2, directions, rows])?;
        let per_row = |tensor: Tensor| {
            let shape = tensor.values.shape();
            if shape != [directions] && shape != [directions, rows] {
                refuse!(Format, "it has shape {shape:?}, but must be [{directions}] or [{directions}, {rows}].");
            }
            let at = |(side, row)| tensor.values[&[side, row][..shape.len()]];
            Ok(Array2::from_shape_fn((directions, rows), at))
        };
        let scale = self.required(grid, |tensor| per_row(tensor.floats()?))?;
        let zero_point = self.required(grid + 1, |tensor| match tensor.number {
            same if same == number => per_row(tensor),
            other => refuse!(Format, "its type is {other:?}, but that of its weights is {number:?}."),
        })?;
        Ok((integers, Quantisation { scale, zero_point, shift: if number == Number::U8 { -128.0 } else { 0.0 } }))
    }
}

fn ranked<D: Dimension>(tensor: Tensor) -> Result<ArcArray<f64, D>> {
    let (shape, rank) = (tensor.values.shape().to_vec(), D::NDIM.unwrap_or_default());
    let Ok(array) = tensor.values.into_dimensionality() else {
        refuse!(Weights, "it has shape {shape:?}, but must have rank {rank}.");
    };
    Ok(array)
}

fn floats<D: Dimension>(tensor: Tensor) -> Result<ArcArray<f64, D>> {
    ranked(tensor.floats()?)
}

impl Layer {
    pub fn new<'g>(node: &Node<'g>, folder: &mut Folder<'g>) -> Result<Self> {
        let (op_type, most) = match node.op() {
            "DynamicQuantizeLSTM" => ("LSTM", 12),
            "LSTM" => ("LSTM", 8),
            other => (other, 6),
        };
        if node.inputs.iter().skip(most).any(Option::is_some) {
            refuse!(Format, "it has {} inputs, but takes at most {most}.", node.inputs.len());
        }
        let mut attributes = Vec::new();
        for &(name, value) in &node.attributes {
            folder.data.budget.spend(4 * prost::Message::encoded_len(value) as u64)?;
            attributes.push((name, attribute(value)));
        }
        let operator = Operator::new(op_type, &attributes)?;

        let mut inputs = Inputs { node, folder };
        let (w, r, quantisation) = if most == 12 {
            let ((w, of_w), (r, of_r)) = (inputs.quantised(1, 8)?, inputs.quantised(2, 10)?);
            (w, r, Some([of_w, of_r]))
        } else {
            (inputs.required(1, floats)?, inputs.required(2, floats)?, None)
        };
        let is_f64 = inputs.required(2, |tensor| Ok(tensor.number == Number::F64))?;
        let (b, p) = (inputs.optional(3, floats)?, inputs.optional(7, floats)?);
        let mut layer = Self { operator, inputs: 0, hidden: 0, is_f64, w, r, b, p, quantisation };
        (layer.inputs, layer.hidden) = layer.operator.sizes(&layer.arrays())?;
        Ok(layer)
    }

    pub fn is_lstm(&self) -> bool {
        matches!(self.operator.directions[0].0, Cell::Lstm(_))
    }

    fn arrays(&self) -> OnnxArrays<'_, f64> {
        let [b, p] = [&self.b, &self.p].map(|array| array.as_ref().map(|array| array.view()));
        OnnxArrays { w: self.w.view(), r: self.r.view(), b, p }
    }

    /// One entry for each direction, dequantised.
    pub fn weights(&self, budget: &mut Budget) -> Result<Vec<Weights<'static, f64>>> {
        // Any number of nodes can share one matrix in the file, but each gets its own here.
        budget.spend_on(self.w.shape())?;
        budget.spend_on(self.r.shape())?;
        let mut directions = self.operator.weights(&self.arrays())?;
        if let Some(quantisation) = &self.quantisation {
            self.operator.dequantise(&mut directions, quantisation)?;
        }
        Ok(directions)
    }
}
