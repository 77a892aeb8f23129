//! Computes the values that do not depend on the graph's inputs.

use std::collections::HashMap;

use super::data::Data;
use super::graph::{Graph, Node, Origin};
use super::ops::Operation;
use crate::number::{Number, Tensor};
use unpad_model::error::{refuse, within};
use unpad_model::{Error, ErrorKind, Result};

/// Evaluates values on demand, each once.
///
/// A shape may be known only in part, such as `[2, batch, 128]`, and exporters take the hidden size from one.
/// In an integer tensor NaN stands for an unknown size: it passes through arithmetic and is refused as an index.
pub(super) struct Folder<'g> {
    pub graph: &'g Graph<'g>,
    pub data: Data<'g>,
    known: HashMap<usize, Result<Tensor>>,
    depth: usize,
    /// What an unknown size counts as in the shape of a result. Without it, such a result is refused.
    trial_size: Option<i64>,
}

impl<'g> Folder<'g> {
    /// Also ends a cycle.
    const MAX_DEPTH: usize = 48;

    pub fn new(graph: &'g Graph<'g>, data: Data<'g>) -> Self {
        Self { graph, data, known: HashMap::new(), depth: 0, trial_size: None }
    }

    pub fn value(&mut self, value: usize) -> Result<Tensor> {
        if let Some(known) = self.known.get(&value) {
            // An error quotes names from the file, which may be long.
            self.data.budget.spend(known.as_ref().err().map_or(0, |error| error.to_string().len() as u64))?;
            return known.clone();
        }
        let name = self.graph.values[value].name;
        if self.depth == Self::MAX_DEPTH {
            refuse!(Unsupported, "{name:?} lies more than {} nodes deep, or in a cycle.", Self::MAX_DEPTH);
        }
        self.depth += 1;
        let result = match self.graph.values[value].origin {
            Origin::Unknown => Err(Error::new(
                ErrorKind::Unsupported,
                format!("it depends on {name:?}, which is not stored in the model but given when the graph runs."),
            )),
            Origin::Initializer(tensor) => self.data.read(tensor).map_err(|e| within(format_args!("{name:?}"), e)),
            Origin::Output(node, output) => self.output(&self.graph.nodes[node], output),
        };
        self.depth -= 1;
        self.known.insert(value, result.clone());
        result
    }

    /// What `value` would be if every size that is only known when the graph runs were `size`.
    pub fn value_with_unknown_sizes(&mut self, value: usize, size: i64) -> Result<Tensor> {
        if let Ok(tensor) = self.value(value) {
            return Ok(tensor);
        }
        let certain = std::mem::take(&mut self.known);
        self.trial_size = Some(size);
        let result = self.value(value);
        self.trial_size = None;
        self.known = certain;
        result
    }

    /// The sizes of `value`, NaN where they are unknown.
    fn shape(&mut self, value: usize) -> Result<Tensor> {
        /// Enough that any one size can be picked from a shape whose rank is unknown too.
        const ASSUMED_RANK: usize = 6;
        let sizes = match self.value(value) {
            Ok(tensor) => tensor.values.shape().iter().map(|&size| size as f64).collect(),
            Err(_) if self.trial_size.is_some() && self.graph.values[value].declared.is_none() => {
                vec![f64::NAN; ASSUMED_RANK]
            }
            Err(error) => {
                let declared = self.graph.values[value].declared.ok_or(error)?;
                self.data.budget.spend_on(&[declared.len()])?;
                Vec::from_iter(declared.iter().map(|dim| dim.size().map_or(f64::NAN, |size| size as f64)))
            }
        };
        Tensor::new(Number::I64, &[sizes.len()], sizes)
    }

    fn output(&mut self, node: &'g Node<'g>, output: usize) -> Result<Tensor> {
        let blame = |error| within(format_args!("the {} node {:?}", node.proto.op_type, node.name()), error);
        self.data.budget.spend(64 * (node.inputs.len() + node.attributes.len()) as u64)?;
        let Some(compute) = Operation::named(node.op()) else {
            let (op, name) = (&node.proto.op_type, node.name());
            refuse!(Unsupported, "it is computed by the {op} node {name:?}, which unpad does not fold.");
        };
        // Last to first, so that a lookup fails on its indices before its table is read.
        let evaluate = if node.op() == "Shape" { Self::shape } else { Self::value };
        let inputs = node.inputs.iter().rev().map(|input| input.map(|input| evaluate(self, input)).transpose());
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        inputs.reverse();
        compute(&mut Operation { node, inputs, output, trial_size: self.trial_size, data: &mut self.data })
            .map_err(blame)
    }
}
