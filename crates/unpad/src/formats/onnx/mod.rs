//! Reads the recurrent nodes of an ONNX model: proto → graph → folded layers → stacks.

mod chain;
mod data;
mod fold;
mod graph;
mod layer;
mod operator;
mod ops;
mod proto;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use self::data::Data;
use self::fold::Folder;
use self::graph::Graph;
use self::layer::{Layer, has_stored_state, is_recurrent};
pub(super) use self::operator::Operator;
pub use self::operator::{Attribute, OnnxArrays};
use super::catalog::{Catalog, LayerInfo, check_nonlinearity, kind};
use super::source::{Budget, Source, within};
use super::{Options, Stored};
use crate::{Activation, Result};
use unpad_model::layers::Layers;

/// Gives `use_catalog` the stacks of the model in `source`. `path` is where external data is sought.
pub(super) fn with_catalog<R>(
    mut source: Source,
    path: Option<&Path>,
    mut budget: Budget,
    use_catalog: impl FnOnce(&mut dyn Catalog) -> Result<R>,
) -> Result<R> {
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
        let (mut stacks, mut taken) = (Vec::new(), HashSet::new());
        for &bottom in layers.keys().filter(|index| !stacked.contains(index)) {
            let mut name = nodes[bottom].name();
            while !taken.insert(name.clone()) {
                name += &format!("#{}", stacks.len());
            }
            stacks.push((name, std::iter::successors(Some(bottom), |node| above.get(node).copied()).collect()));
        }
        Ok(Self { folder, layers, stacks })
    }
}

impl Catalog for Stacks<'_> {
    fn names(&self) -> Vec<String> {
        self.stacks.iter().map(|(name, _)| name.clone()).collect()
    }

    fn sought(&self) -> &'static str {
        "LSTM, GRU, RNN or DynamicQuantizeLSTM node. A cell that was unrolled into plain operators does not count"
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        let (name, nodes) = &self.stacks[index];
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
        let (mut weights, mut options, mut is_f64) = (Vec::new(), Options::default(), false);
        let mut needs_state = false;
        for &node in &self.stacks[index].1 {
            let layer = self.layers[&node].as_ref().map_err(Clone::clone)?;
            weights.extend(layer.weights(&mut self.folder.data.budget)?);
            options.batch_first = layer.operator.batch_first;
            needs_state |= has_stored_state(&self.folder.graph.nodes[node], &mut self.folder)?;
            is_f64 |= layer.is_f64;
        }
        let mut stack = Layers::new(weights)?;
        stack.needs_state = needs_state;
        check_nonlinearity(&stack, nonlinearity)?;
        Ok(Stored { stack, options, is_f64 })
    }
}
