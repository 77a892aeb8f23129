//! Reads the recurrent nodes of an ONNX model: proto → graph → folded layers → stacks.

mod absence;
mod chain;
mod data;
mod fold;
mod graph;
mod layer;
mod operator;
mod ops;
mod proto;
mod state;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use self::data::Data;
use self::fold::Folder;
use self::graph::Graph;
use self::layer::{Layer, is_recurrent};
pub use self::operator::{Attribute, OnnxArrays, Operator, Quantisation};
use crate::catalog::{Catalog, LayerInfo, check_nonlinearity, kind};
use crate::source::{Budget, Source};
use crate::{Options, Stored};
use unpad_model::error::within;
use unpad_model::layers::Layers;
use unpad_model::{Activation, Real, Result};

/// The layer of a node whose `op_type` is `"LSTM"`, `"GRU"` or `"RNN"`, with ONNX's `attributes`.
pub fn from_onnx_arrays<T: Real>(
    op_type: &str,
    arrays: &OnnxArrays<T>,
    attributes: &[(&str, Attribute)],
) -> Result<(Layers<'static, T>, Options)> {
    let operator = Operator::new(op_type, attributes)?;
    let options = Options { batch_first: operator.batch_first, ..Options::default() };
    Ok((Layers::new(operator.weights(arrays)?)?, options))
}

/// Gives `use_catalog` the stacks of the model in `source`. `path` is where external data is sought.
pub(super) fn with_catalog<R>(
    mut source: Source,
    path: Option<&Path>,
    use_catalog: impl FnOnce(&mut dyn Catalog) -> Result<R>,
) -> Result<R> {
    let mut budget = Budget::new(source.len);
    let model = proto::Model::read(&mut source)?;
    let graph = Graph::new(&model, &mut budget)?;
    use_catalog(&mut Stacks::new(Folder::new(&graph, Data::new(path, budget)))?)
}

struct Stacks<'g> {
    folder: Folder<'g>,
    /// Every recurrent node, by its index in the graph.
    layers: BTreeMap<usize, Result<Layer>>,
    /// Each stack's name, and its nodes from the bottom up.
    stacks: Vec<(String, Vec<usize>)>,
    /// The same for each node of a taller stack, as a stack of one.
    inner: Vec<(String, Vec<usize>)>,
}

impl<'g> Stacks<'g> {
    fn new(mut folder: Folder<'g>) -> Result<Self> {
        let nodes = &folder.graph.nodes;
        let mut layers = BTreeMap::new();
        for (index, node) in nodes.iter().enumerate().filter(|(_, node)| is_recurrent(node)) {
            let blame = |error| within(format_args!("the {} node {:?}", node.op(), node.name()), error);
            let layer = Layer::new(node, &mut folder).map_err(blame);
            let text =
                layer.as_ref().err().map_or(0, |error| error.to_string().len() as u64) + 4 * node.name().len() as u64;
            folder.data.budget.spend(size_of::<Layer>() as u64 + text)?;
            layers.insert(index, layer);
        }

        // A node has one feeder and a feeder one reader, so these links form plain chains.
        let (mut above, mut stacked) = (HashMap::new(), HashSet::new());
        for (&index, upper) in &layers {
            if let Some((below, glue)) = chain::feeder(&nodes[index], &folder)
                && let (Ok(upper), Ok(lower)) = (upper, &layers[&below])
                && chain::stacks_on((&nodes[index], upper), (&nodes[below], lower), &glue, &mut folder)
            {
                above.insert(below, index);
                stacked.insert(index);
            }
        }
        let mut taken = HashSet::new();
        let mut unique = |mut name: String| {
            while !taken.insert(name.clone()) {
                name += &format!("#{}", taken.len());
            }
            name
        };
        let mut stacks = Vec::new();
        for &bottom in layers.keys().filter(|index| !stacked.contains(index)) {
            let chain = Vec::from_iter(std::iter::successors(Some(bottom), |node| above.get(node).copied()));
            stacks.push((unique(nodes[bottom].name()), chain));
        }
        let mut inner = Vec::new();
        for (name, chain) in stacks.iter().filter(|(_, chain)| chain.len() > 1) {
            // The bottom node's own name is that of the whole stack.
            inner.push((unique(format!("{name}[0]")), vec![chain[0]]));
            inner.extend(chain[1..].iter().map(|&node| (unique(nodes[node].name()), vec![node])));
        }
        Ok(Self { folder, layers, stacks, inner })
    }

    fn stack(&self, index: usize) -> &(String, Vec<usize>) {
        self.stacks.get(index).unwrap_or_else(|| &self.inner[index - self.stacks.len()])
    }
}

impl Catalog for Stacks<'_> {
    fn format(&self) -> &'static str {
        "ONNX"
    }

    fn names(&self) -> Vec<String> {
        self.stacks.iter().map(|(name, _)| name.clone()).collect()
    }

    fn inner_names(&self) -> Vec<String> {
        self.inner.iter().map(|(name, _)| name.clone()).collect()
    }

    fn absence(&self) -> String {
        absence::explain(self.folder.graph)
    }

    fn parts(&self, index: usize) -> Vec<String> {
        self.stack(index).1.iter().map(|&node| self.folder.graph.nodes[node].name()).collect()
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        let (name, nodes) = self.stack(index);
        let bottom = self.layers[&nodes[0]].as_ref().map_err(Clone::clone)?;
        Ok(LayerInfo {
            name: name.clone(),
            cell: kind(&bottom.operator.directions[0].0),
            input_size: bottom.inputs,
            hidden_size: bottom.hidden,
            state_size: bottom.hidden,
            layers: nodes.len(),
            directions: bottom.operator.directions.len(),
        })
    }

    fn read(&mut self, index: usize, nonlinearity: Option<Activation>) -> Result<Stored> {
        let (mut nodes, mut weights) = (Vec::new(), Vec::new());
        for node in self.stack(index).1.clone() {
            let layer = self.layers[&node].as_ref().map_err(Clone::clone)?;
            weights.extend(layer.weights(&mut self.folder.data.budget)?);
            nodes.push((&self.folder.graph.nodes[node], layer));
        }
        let layers = Layers::new(weights)?.with_initial_state(state::initial_state(&nodes, &mut self.folder)?)?;
        check_nonlinearity(&layers, nonlinearity)?;
        let options = Options { batch_first: nodes[0].1.operator.batch_first, ..Options::default() };
        Ok(Stored { layers, options, is_f64: nodes.iter().any(|(_, layer)| layer.is_f64) })
    }
}
