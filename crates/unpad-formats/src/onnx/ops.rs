//! The operators that exporters put between stored weights and a recurrent node.

use ndarray::{ArrayD, ArrayViewD, Axis, IxDyn, Slice, Zip};

use super::data::{Data, number};
use super::graph::Node;
use crate::number::{Number, Tensor};
use unpad_model::error::refuse;
use unpad_model::memory::{collect, filled};
use unpad_model::{Error, ErrorKind, Result};

/// One output of a node whose inputs are known.
pub(super) struct Operation<'a, 'g> {
    pub node: &'g Node<'g>,
    /// A `Shape` node gets its input's sizes.
    pub inputs: Vec<Option<Tensor>>,
    pub output: usize,
    /// What an unknown size counts as in the shape of the result, if anything.
    pub trial_size: Option<i64>,
    pub data: &'a mut Data<'g>,
}

fn misfit() -> Error {
    Error::new(ErrorKind::Format, "its inputs and attributes do not fit each other.")
}

/// `index` within `0..len`, counted from the end if negative.
pub(super) fn position(index: i64, len: usize) -> Result<usize> {
    let index = if index < 0 { index + len as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < len).ok_or_else(misfit)
}

/// Each of `axes` within `0..rank`, none twice.
pub(super) fn positions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &axis in axes {
        found.push(position(axis, rank).ok().filter(|axis| !found.contains(axis)).ok_or_else(misfit)?);
    }
    Ok(found)
}

fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&size| size.try_into().map_err(|_| misfit())).collect()
}

/// The shape that both broadcast to, if they do.
fn common_shape(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]);
    (1..=a.len().max(b.len()))
        .rev()
        .map(|back| if size(a, back) == 1 { size(b, back) } else { size(a, back) })
        .collect()
}

impl<'g> Operation<'_, 'g> {
    /// How to compute the operator `op`, if we can.
    pub fn named(op: &str) -> Option<fn(&mut Operation) -> Result<Tensor>> {
        Some(match op {
            "Constant" => |op| op.constant(),
            "ConstantOfShape" => |op| op.constant_of_shape(),
            "Identity" => |op| op.input(0),
            "Cast" => |op| op.map(number(op.node.int("to").unwrap_or(0))?, |x| x),
            "CastLike" => |op| op.map(op.input(1)?.number, |x| x),
            "Neg" => |op| op.map(op.input(0)?.number, |x| -x),
            "Sqrt" => |op| op.map(op.input(0)?.number, f64::sqrt),
            "Add" => |op| op.arithmetic(|a, b| a + b),
            "Sub" => |op| op.arithmetic(|a, b| a - b),
            "Mul" => |op| op.arithmetic(|a, b| a * b),
            "Div" => |op| op.arithmetic(|a, b| a / b),
            "Equal" => |op| op.equal(),
            "Where" => |op| op.choose(),
            "ReduceL2" => |op| op.norm(),
            "QuantizeLinear" => |op| op.quantize(),
            "DequantizeLinear" => |op| op.dequantize(),
            "Shape" => |op| op.shape(),
            "Reshape" => |op| op.reshape(),
            "Squeeze" => |op| op.squeeze(),
            "Unsqueeze" => |op| op.unsqueeze(),
            "Transpose" => |op| op.transpose(),
            "Expand" => |op| op.expand(),
            "Tile" => |op| op.tile(),
            "Slice" => |op| op.slice(),
            "Split" => |op| op.split(),
            "Gather" => |op| op.gather(),
            "Concat" => |op| op.concat(),
            _ => return None,
        })
    }

    fn optional(&self, index: usize) -> Option<Tensor> {
        self.inputs.get(index).cloned().flatten()
    }

    fn input(&self, index: usize) -> Result<Tensor> {
        self.optional(index).ok_or_else(misfit)
    }

    /// Integers that newer opsets take as the input `index`, and older ones as the attribute `name`.
    fn ints(&mut self, index: usize, name: &str) -> Result<Option<Vec<i64>>> {
        let is_shape = matches!(self.node.op(), "ConstantOfShape" | "Expand" | "Reshape" | "Tile");
        let trial_size = self.trial_size.filter(|_| is_shape);
        let int = |&value: &f64| trial_size.filter(|_| value.is_nan()).unwrap_or(value as i64);
        let ints = match (self.optional(index), self.node.attribute(name)) {
            (Some(input), _) if trial_size.is_none() && input.values.iter().any(|value| value.is_nan()) => {
                refuse!(Unsupported, "it depends on a size that is only known when the graph runs.")
            }
            (Some(input), _) => collect(input.values.iter().map(int))?,
            (None, Some(attribute)) => attribute.ints.clone(),
            (None, None) => return Ok(None),
        };
        self.data.budget.spend_on(&[ints.len()])?;
        Ok(Some(ints))
    }

    fn axis(&self, default: i64, of: &Tensor) -> Result<Axis> {
        position(self.node.int("axis").unwrap_or(default), of.values.ndim()).map(Axis)
    }

    fn zeros(&mut self, shape: &[usize]) -> Result<ArrayD<f64>> {
        self.data.budget.spend_on(shape)?;
        filled(shape, 0.0)
    }

    /// A row-major copy of `view`, broadcast to `shape`.
    fn spread(&mut self, view: ArrayViewD<f64>, shape: &[usize]) -> Result<ArrayD<f64>> {
        let mut values = self.zeros(shape)?;
        values.assign(&view.broadcast(shape).ok_or_else(misfit)?);
        Ok(values)
    }

    fn with_shape(&mut self, x: Tensor, shape: &[usize]) -> Result<Tensor> {
        // Checks the rank, and the sizes beside an empty axis.
        self.data.budget.spend_on(&if x.values.is_empty() { shape.to_vec() } else { vec![1; shape.len()] })?;
        let values = match x.values.is_standard_layout() {
            true => x.values,
            false => self.spread(x.values.view(), x.values.shape())?.into(),
        };
        Ok(Tensor { values: values.into_shape_with_order(shape).map_err(|_| misfit())?, number: x.number })
    }

    fn constant(&mut self) -> Result<Tensor> {
        let (name, value) = *self.node.attributes.first().ok_or_else(misfit)?;
        self.data.budget.spend_on(&[value.ints.len() + value.floats.len()])?;
        let list = |number, values: Vec<f64>| Tensor::new(number, &[values.len()], values);
        match (name, &value.tensor) {
            ("value", Some(tensor)) => self.data.read(tensor),
            ("value_int", _) => Tensor::new(Number::I64, &[], vec![value.int.unwrap_or(0) as f64]),
            ("value_float", _) => Tensor::new(Number::F32, &[], vec![value.float.unwrap_or(0.0).into()]),
            ("value_ints", _) => list(Number::I64, collect(value.ints.iter().map(|&int| int as f64))?),
            ("value_floats", _) => list(Number::F32, collect(value.floats.iter().map(|&float| float.into()))?),
            _ => refuse!(Unsupported, "it holds a {name}, which unpad does not read."),
        }
    }

    fn constant_of_shape(&mut self) -> Result<Tensor> {
        let shape = sizes(&self.ints(0, "")?.ok_or_else(misfit)?)?;
        let fill = match self.node.attribute("value").and_then(|value| value.tensor.as_deref()) {
            Some(tensor) => self.data.read(tensor).and_then(|fill| self.with_shape(fill, &[]))?,
            None => Tensor::new(Number::F32, &[], vec![0.0])?,
        };
        Ok(Tensor { values: self.spread(fill.values.view(), &shape)?.into(), number: fill.number })
    }

    fn map(&mut self, number: Number, function: fn(f64) -> f64) -> Result<Tensor> {
        let x = self.input(0)?.values;
        let values = self.spread(x.view(), x.shape())?.mapv_into(|x| number.round(function(x)));
        Ok(Tensor { values: values.into(), number })
    }

    /// `function` of each pair, with broadcasting, rounded to `number`.
    fn zip(&mut self, a: &Tensor, b: &Tensor, number: Number, function: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
        let shape = common_shape(a.values.shape(), b.values.shape());
        let mut values = self.spread(a.values.view(), &shape)?;
        values.zip_mut_with(&b.values.broadcast(shape).ok_or_else(misfit)?, |a, &b| *a = number.round(function(*a, b)));
        Ok(Tensor { values: values.into(), number })
    }

    fn arithmetic(&mut self, function: fn(f64, f64) -> f64) -> Result<Tensor> {
        if self.node.attribute("axis").is_some() {
            refuse!(Unsupported, "it broadcasts along an axis, as operators did before opset 7.");
        }
        let (a, b) = (self.input(0)?, self.input(1)?);
        self.zip(&a, &b, a.number, function)
    }

    /// Exporters compare a shape with -1, which no unknown size is. Any other comparison with one stays unknown.
    fn equal(&mut self) -> Result<Tensor> {
        let is_unknown = |a: f64, b: f64| (a.is_nan() || b.is_nan()) && !(a < 0.0 || b < 0.0);
        let (a, b) = (self.input(0)?, self.input(1)?);
        self.zip(&a, &b, Number::U8, |a, b| if is_unknown(a, b) { f64::NAN } else { f64::from(a == b) })
    }

    fn choose(&mut self) -> Result<Tensor> {
        let (condition, yes, no) = (self.input(0)?.values, self.input(1)?, self.input(2)?.values);
        let shape = common_shape(condition.shape(), &common_shape(yes.values.shape(), no.shape()));
        let mut values = self.spread(yes.values.view(), &shape)?;
        let (condition, no) = condition.broadcast(&*shape).zip(no.broadcast(&*shape)).ok_or_else(misfit)?;
        Zip::from(&mut values).and(condition).and(no).for_each(|value, &condition, &no| match condition {
            0.0 => *value = no,
            unknown if unknown.is_nan() => *value = unknown,
            _ => {}
        });
        Ok(Tensor { values: values.into(), number: yes.number })
    }

    /// What weight normalisation divides by.
    fn norm(&mut self) -> Result<Tensor> {
        let x = self.input(0)?;
        let mut axes = positions(&self.ints(1, "axes")?.unwrap_or_default(), x.values.ndim())?;
        if axes.is_empty() && self.node.int("noop_with_empty_axes").unwrap_or(0) == 0 {
            axes.extend(0..x.values.ndim());
        }
        axes.sort_unstable();
        let mut sums = self.spread(x.values.view(), x.values.shape())?.mapv_into(|x| x * x);
        for &axis in axes.iter().rev() {
            sums = sums.sum_axis(Axis(axis));
            if self.node.int("keepdims") != Some(0) {
                sums.insert_axis_inplace(Axis(axis));
            }
        }
        Ok(Tensor { values: sums.mapv_into(|sum| x.number.round(sum.sqrt())).into(), number: x.number })
    }

    /// The scale and zero point, shaped to broadcast against the first input.
    fn grid(&mut self) -> Result<(Tensor, Tensor)> {
        let (x, scale) = (self.input(0)?, self.input(1)?);
        if self.node.int("block_size").unwrap_or(0) != 0 || self.node.int("output_dtype").unwrap_or(0) != 0 {
            refuse!(Unsupported, "it has a block_size or an output_dtype, which unpad does not fold.");
        }
        let mut shape = vec![1; x.values.ndim()];
        if scale.values.len() != 1 {
            shape[self.axis(1, &x)?.index()] = scale.values.len();
        }
        let zero = match self.optional(2) {
            Some(zero) => self.with_shape(zero, &shape)?,
            None => Tensor::new(Number::U8, &[], vec![0.0])?,
        };
        Ok((self.with_shape(scale, &shape)?, zero))
    }

    fn quantize(&mut self) -> Result<Tensor> {
        let (scale, zero) = self.grid()?;
        let steps = self.zip(&self.input(0)?, &scale, scale.number, |x, scale| x / scale)?;
        self.zip(&steps, &zero, zero.number, |steps, zero| steps.round_ties_even() + zero)
    }

    fn dequantize(&mut self) -> Result<Tensor> {
        let (scale, zero) = self.grid()?;
        let steps = self.zip(&self.input(0)?, &zero, Number::F64, |x, zero| x - zero)?;
        self.zip(&steps, &scale, scale.number, |steps, scale| steps * scale)
    }

    fn shape(&mut self) -> Result<Tensor> {
        let mut sizes = self.input(0)?;
        let (start, end) = (self.node.int("start").unwrap_or(0), self.node.int("end").unwrap_or(i64::MAX));
        sizes.values.slice_axis_inplace(Axis(0), range(start, end, 1, sizes.values.len())?);
        Ok(sizes)
    }

    fn reshape(&mut self) -> Result<Tensor> {
        let (x, mut shape) = (self.input(0)?, self.ints(1, "shape")?.ok_or_else(misfit)?);
        if self.node.int("allowzero").unwrap_or(0) == 0 {
            let copied = shape.iter_mut().zip(x.values.shape()).filter(|(size, _)| **size == 0);
            copied.for_each(|(size, &old)| *size = old as i64);
        }
        if let Some(free) = shape.iter().position(|&size| size == -1) {
            let others = shape.iter().try_fold(-1i64, |product, &size| product.checked_mul(size));
            shape[free] = others.and_then(|others| (x.values.len() as i64).checked_div(others)).ok_or_else(misfit)?;
        }
        self.with_shape(x, &sizes(&shape)?)
    }

    fn squeeze(&mut self) -> Result<Tensor> {
        let x = self.input(0)?;
        let axes = self.ints(1, "axes")?.map(|axes| positions(&axes, x.values.ndim())).transpose()?;
        let goes = |axis, size| axes.as_ref().map_or(size == 1, |axes| axes.contains(&axis));
        let kept = x.values.shape().iter().enumerate().filter(|&(axis, &size)| !goes(axis, size));
        let shape = Vec::from_iter(kept.map(|(_, &size)| size));
        self.with_shape(x, &shape)
    }

    fn unsqueeze(&mut self) -> Result<Tensor> {
        let (x, axes) = (self.input(0)?, self.ints(1, "axes")?.ok_or_else(misfit)?);
        let rank = x.values.ndim() + axes.len();
        self.data.budget.spend_on(&vec![1; rank])?;
        let (axes, mut old) = (positions(&axes, rank)?, x.values.shape().iter());
        let shape = Vec::from_iter((0..rank).map(|at| if axes.contains(&at) { 1 } else { *old.next().unwrap_or(&1) }));
        self.with_shape(x, &shape)
    }

    fn transpose(&mut self) -> Result<Tensor> {
        let Tensor { values, number } = self.input(0)?;
        let Some(order) = self.node.attribute("perm") else {
            return Ok(Tensor { values: values.reversed_axes(), number });
        };
        let order = positions(&order.ints, values.ndim()).ok().filter(|order| order.len() == values.ndim());
        Ok(Tensor { values: values.permuted_axes(IxDyn(&order.ok_or_else(misfit)?)), number })
    }

    fn expand(&mut self) -> Result<Tensor> {
        let x = self.input(0)?;
        let shape = common_shape(x.values.shape(), &sizes(&self.ints(1, "")?.ok_or_else(misfit)?)?);
        Ok(Tensor { values: self.spread(x.values.view(), &shape)?.into(), number: x.number })
    }

    fn tile(&mut self) -> Result<Tensor> {
        let (x, repeats) = (self.input(0)?, sizes(&self.ints(1, "")?.ok_or_else(misfit)?)?);
        if repeats.len() != x.values.ndim() {
            return Err(misfit());
        }
        // Each axis gets one before it, over which it is broadcast, and the two are merged.
        let pairs = || repeats.iter().copied().zip(x.values.shape().iter().copied());
        let apart = Vec::from_iter(pairs().flat_map(|(_, size)| [1, size]));
        let repeated = Vec::from_iter(pairs().flat_map(|(count, size)| [count, size]));
        let merged = Vec::from_iter(pairs().map(|(count, size)| count.saturating_mul(size)));
        let x = self.with_shape(x, &apart)?;
        let values = self.spread(x.values.view(), &repeated)?.into();
        self.with_shape(Tensor { values, number: x.number }, &merged)
    }

    fn slice(&mut self) -> Result<Tensor> {
        let mut x = self.input(0)?;
        let (starts, ends) = self.ints(1, "starts")?.zip(self.ints(2, "ends")?).ok_or_else(misfit)?;
        let axes = self.ints(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = self.ints(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
        if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) {
            return Err(misfit());
        }
        for (at, axis) in positions(&axes, x.values.ndim())?.into_iter().map(Axis).enumerate() {
            x.values.slice_axis_inplace(axis, range(starts[at], ends[at], steps[at], x.values.len_of(axis))?);
        }
        Ok(x)
    }

    fn split(&mut self) -> Result<Tensor> {
        let mut x = self.input(0)?;
        let axis = self.axis(0, &x)?;
        let (len, parts) = (x.values.len_of(axis), self.node.proto.outputs.len());
        let (start, size) = match self.ints(1, "split")?.as_deref().map(sizes).transpose()? {
            None => (self.output * len.div_ceil(parts), len.div_ceil(parts)),
            Some(sizes)
                if sizes.len() == parts && sizes.iter().copied().try_fold(0, usize::checked_add) == Some(len) =>
            {
                (sizes[..self.output].iter().sum(), sizes[self.output])
            }
            Some(_) => return Err(misfit()),
        };
        x.values.slice_axis_inplace(axis, Slice::from(start.min(len)..len.min(start + size)));
        Ok(x)
    }

    fn gather(&mut self) -> Result<Tensor> {
        let (x, indices) = (self.input(0)?, self.ints(1, "")?.ok_or_else(misfit)?);
        let (axis, mut shape) = (self.axis(0, &x)?, x.values.shape().to_vec());
        let len = std::mem::replace(&mut shape[axis.index()], indices.len());
        let mut values = self.zeros(&shape)?;
        for (mut part, index) in values.axis_iter_mut(axis).zip(indices) {
            part.assign(&x.values.index_axis(axis, position(index, len)?));
        }
        shape.splice(axis.index()..=axis.index(), self.input(1)?.values.shape().iter().copied());
        self.with_shape(Tensor { values: values.into(), number: x.number }, &shape)
    }

    fn concat(&mut self) -> Result<Tensor> {
        let (first, parts) = (self.input(0)?, Vec::from_iter(self.inputs.iter().flatten().cloned()));
        let (axis, mut shape) = (self.axis(0, &first)?, first.values.shape().to_vec());
        let mut len = 0;
        for part in &parts {
            shape[axis.index()] = *part.values.shape().get(axis.index()).ok_or_else(misfit)?;
            len += Some(shape[axis.index()]).filter(|_| part.values.shape() == shape).ok_or_else(misfit)?;
        }
        shape[axis.index()] = len;
        let (mut values, mut start) = (self.zeros(&shape)?, 0);
        for part in &parts {
            let end = start + part.values.len_of(axis);
            values.slice_axis_mut(axis, Slice::from(start..end)).assign(&part.values);
            start = end;
        }
        Ok(Tensor { values: values.into(), number: first.number })
    }
}

/// ONNX's `start:end:step` on an axis of `len`, which clamps as Python does.
fn range(start: i64, end: i64, step: i64, len: usize) -> Result<Slice> {
    let len = len as i64;
    let [start, end] = [start, end].map(|index| if index < 0 { index + len } else { index });
    let (low, high) = match step {
        0 => return Err(misfit()),
        1.. => (start.clamp(0, len), end.clamp(0, len)),
        // ndarray takes the range low to high, and walks it from its end.
        _ => (end.clamp(-1, len - 1) + 1, start.max(0).min(len - 1) + 1),
    };
    Ok(Slice::new(low as isize, Some(high.max(low) as isize), step.clamp(-len - 1, len + 1) as isize))
}
