//! A recurrent node of the runtime's graph: whether to claim it, and the layer that it stands for.

use ndarray::{Array2, CowArray, Ix2, Ix3, IxDyn};
use ort_sys::OrtNode;
use unpad::{Attribute, OnnxArrays, Precision, Result, Rnn, Stack};
use unpad_formats::{Operator, Quantisation};
use unpad_model::error::refuse;
use unpad_model::memory::mapped;

use crate::runtime::{Node, Number, Tensor, Value};
use crate::speed::Work;

/// An input of the recurrent operators: its position, and its name in ONNX.
#[derive(Clone, Copy)]
pub struct Role(usize, pub &'static str);

pub const X: Role = Role(0, "X");
const W: Role = Role(1, "W");
const R: Role = Role(2, "R");
const B: Role = Role(3, "B");
pub const LENGTHS: Role = Role(4, "sequence_lens");
pub const INITIAL_H: Role = Role(5, "initial_h");
pub const INITIAL_C: Role = Role(6, "initial_c");
const P: Role = Role(7, "P");
/// Each matrix of a quantised node, with its scale and its zero point.
const QUANTISED: [[Role; 3]; 2] =
    [[W, Role(8, "W_scale"), Role(9, "W_zero_point")], [R, Role(10, "R_scale"), Role(11, "R_zero_point")]];

/// The opsets in which the runtime has kernels for the standard operators, up to the last that is known here.
const VERSIONS: std::ops::RangeInclusive<i32> = 7..=22;
/// The widest row that an 8-bit product takes.
const WIDEST_QUANTISED: usize = 1 << 15;

/// `[directions, rows, columns]`
type Matrix<'a> = CowArray<'a, f32, Ix3>;

pub struct Recurrent<'g> {
    pub node: Node<'g>,
    pub op_type: String,
    inputs: Vec<Option<Value<'g>>>,
}

impl<'g> Recurrent<'g> {
    /// `None` for any other operator.
    pub fn of(node: Node<'g>) -> Result<Option<Self>> {
        let op_type = node.op_type()?;
        let domain = match op_type.as_str() {
            "LSTM" | "GRU" | "RNN" => "",
            "DynamicQuantizeLSTM" => "com.microsoft",
            _ => return Ok(None),
        };
        let inputs = node.inputs()?;
        Ok((node.domain()? == domain).then_some(Self { node, op_type, inputs }))
    }

    /// Its name, or else that of its first output.
    pub fn label(&self) -> Result<String> {
        match (self.node.name()?, self.node.outputs()?.into_iter().flatten().next()) {
            (name, Some(output)) if name.is_empty() => output.name(),
            (name, _) => Ok(name),
        }
    }

    fn is_quantised(&self) -> bool {
        self.op_type == "DynamicQuantizeLSTM"
    }

    pub fn input(&self, role: Role) -> Option<&Value<'g>> {
        self.inputs.get(role.0)?.as_ref()
    }

    /// The nodes to claim together: itself, and a `Transpose` that its kernel can do for free. An error is the
    /// reason to leave it to the runtime.
    pub fn claim(&self) -> Result<Vec<*const OrtNode>> {
        let version = self.node.version()?;
        if !self.is_quantised() && !VERSIONS.contains(&version) {
            refuse!(Unsupported, "it is the {} of opset {version}, which unpad does not know.", self.op_type);
        }
        let operator = self.operator()?;
        if operator.batch_first {
            refuse!(Unsupported, "it has layout=1, which the runtime refuses.");
        }
        let (inputs, hidden) = self.checked_sizes(&operator)?;
        let sizes_of_x = self.input(X).map(Value::sizes).transpose()?.unwrap_or_default();
        let [steps, batch] = [0, 1].map(|axis| sizes_of_x.get(axis).copied().flatten());
        Work { gates: operator.gate_order().len(), inputs, hidden, steps, batch }.check_gain()?;
        let provider = self.node.provider()?;
        if !provider.is_empty() {
            refuse!(Unsupported, "{provider} comes first, and has claimed it.");
        }
        Ok([self.node.as_ptr()].into_iter().chain(self.transpose()?.map(|node| node.as_ptr())).collect())
    }

    /// The node that alone reads `Y`, if it is a `Transpose` that keeps the units last.
    fn transpose(&self) -> Result<Option<Node<'g>>> {
        let Some(Some(y)) = self.node.outputs()?.into_iter().next() else { return Ok(None) };
        let Some(reader) = y.only_reader()? else { return Ok(None) };
        let is_free = reader.op_type()? == "Transpose" && reader.domain()?.is_empty() && reader.provider()?.is_empty();
        Ok((is_free && permutation(&reader)?.is_some()).then_some(reader))
    }

    fn operator(&self) -> Result<Operator> {
        let named = self.node.attributes()?.into_iter().map(|attribute| Ok((attribute.name()?, attribute.value()?)));
        let named: Vec<(String, Attribute)> = named.collect::<Result<_>>()?;
        if !named.iter().any(|(name, _)| name == "hidden_size") {
            refuse!(Unsupported, "it has no hidden_size, which the runtime needs.");
        }
        let attributes = Vec::from_iter(named.iter().map(|(name, value)| (name.as_str(), value.clone())));
        Operator::new(if self.is_quantised() { "LSTM" } else { &self.op_type }, &attributes)
    }

    /// A weight that the node may lack.
    fn optional(&self, role: Role) -> Result<Option<Tensor<'g>>> {
        let Some(value) = self.input(role) else { return Ok(None) };
        let Some(tensor) = value.constant()? else {
            refuse!(
                Unsupported,
                "its {}, {:?}, is not a constant, so it cannot be packed once.",
                role.1,
                value.name()?
            );
        };
        Ok(Some(tensor))
    }

    fn required(&self, role: Role) -> Result<Tensor<'g>> {
        let Some(tensor) = self.optional(role)? else { refuse!(Weights, "it has no {}.", role.1) };
        Ok(tensor)
    }

    /// Calls `work` with these matrices and the node's own vectors.
    fn with_arrays<T>(&self, [w, r]: [Matrix; 2], work: impl FnOnce(&OnnxArrays<f32>) -> Result<T>) -> Result<T> {
        let vector = |role: Role| self.optional(role)?.map(|tensor| tensor.read::<f32, Ix2>(role.1)).transpose();
        let (b, p) = (vector(B)?, vector(P)?);
        let [b, p] = [&b, &p].map(|vector| vector.as_ref().map(|vector| vector.view()));
        work(&OnnxArrays { w: w.view(), r: r.view(), b, p })
    }

    fn float_matrices(&self) -> Result<[Matrix<'g>; 2]> {
        Ok([self.required(W)?.read(W.1)?, self.required(R)?.read(R.1)?])
    }

    /// Checks types and shapes, without reading the matrices, and returns the input size and the hidden size.
    fn checked_sizes(&self, operator: &Operator) -> Result<(usize, usize)> {
        let zero = ndarray::aview0(&0.0f32);
        let stand_in = |roles| {
            let shape = self.quantised(roles)?.shape;
            Result::<Matrix>::Ok(zero.broadcast(shape).expect("a tensor of this shape exists").into())
        };
        let matrices = if self.is_quantised() {
            [stand_in(QUANTISED[0])?, stand_in(QUANTISED[1])?]
        } else {
            self.float_matrices()?
        };
        let (inputs, hidden) = self.with_arrays(matrices, |arrays| operator.sizes(arrays))?;
        if inputs == 0 {
            refuse!(Unsupported, "its input has no features.");
        }
        if self.is_quantised() && inputs.max(hidden * operator.directions.len()) > WIDEST_QUANTISED {
            refuse!(Unsupported, "its rows are wider than the {WIDEST_QUANTISED} that 8-bit products take.");
        }
        Ok((inputs, hidden))
    }

    fn quantised(&self, roles: [Role; 3]) -> Result<Quantised<'g>> {
        let integers = self.required(roles[0])?;
        if integers.holds::<u8>() {
            self.quantised_as::<u8>(roles, integers, -128.0)
        } else {
            self.quantised_as::<i8>(roles, integers, 0.0)
        }
    }

    fn quantised_as<I: Number + Into<f32>>(
        &self,
        roles: [Role; 3],
        integers: Tensor<'g>,
        shift: f32,
    ) -> Result<Quantised<'g>> {
        let [matrix, scale, zero_point] = roles;
        let (directions, columns, rows) = integers.read::<I, Ix3>(matrix.1)?.dim();
        let grid = Quantisation {
            scale: self.per_row::<f32>(scale, directions, rows)?,
            zero_point: self.per_row::<I>(zero_point, directions, rows)?,
            shift,
        };
        Ok(Quantised { integers, shape: [directions, rows, columns], grid })
    }

    /// `[directions, rows]`, from a tensor of that shape or of `[directions]`.
    fn per_row<T: Number + Into<f32>>(&self, role: Role, directions: usize, rows: usize) -> Result<Array2<f32>> {
        let values = self.required(role)?.read::<T, IxDyn>(role.1)?;
        let shape = values.shape();
        if shape != [directions] && shape != [directions, rows] {
            refuse!(Weights, "{} has shape {shape:?}, but must be [{directions}] or [{directions}, {rows}].", role.1);
        }
        Ok(Array2::from_shape_fn((directions, rows), |(side, row)| values[&[side, row][..shape.len()]].into()))
    }

    /// Packs the weights of a node that was claimed.
    pub fn prepare(&self) -> Result<Rnn> {
        let operator = self.operator()?;
        let weights_of = |matrices| self.with_arrays(matrices, |arrays| operator.weights(arrays));
        if !self.is_quantised() {
            return Rnn::new(Stack::new(weights_of(self.float_matrices()?)?)?);
        }
        let (w, r) = (self.quantised(QUANTISED[0])?, self.quantised(QUANTISED[1])?);
        let mut weights = weights_of([w.widened()?.into(), r.widened()?.into()])?;
        operator.dequantise(&mut weights, &[w.grid, r.grid])?;
        Rnn::new(Stack::new(weights)?)?.with_precision(Precision::Int8)
    }
}

/// An 8-bit matrix.
struct Quantised<'g> {
    /// `[directions, columns, rows]`
    integers: Tensor<'g>,
    /// `[directions, rows, columns]`, as the standard operator has it.
    shape: [usize; 3],
    grid: Quantisation<f32>,
}

impl Quantised<'_> {
    /// The integers as floats, in `shape`.
    fn widened(&self) -> Result<ndarray::Array3<f32>> {
        fn widen<I: Number + Into<f32>>(integers: &Tensor) -> Result<ndarray::Array3<f32>> {
            mapped(integers.read::<I, Ix3>("a matrix")?.view().permuted_axes([0, 2, 1]), I::into)
        }
        if self.integers.holds::<u8>() { widen::<u8>(&self.integers) } else { widen::<i8>(&self.integers) }
    }
}

/// The `perm` of a `Transpose` of four axes that keeps the last in its place.
pub fn permutation(transpose: &Node) -> Result<Option<[usize; 4]>> {
    for attribute in transpose.attributes()? {
        if attribute.name()? == "perm"
            && let [a, b, c, 3] = attribute.integers()?[..]
            && (0..3).all(|axis| [a, b, c].contains(&axis))
        {
            return Ok(Some([a as usize, b as usize, c as usize, 3]));
        }
    }
    Ok(None)
}
