//! A model as one flat graph: subgraphs and function calls opened up, and every name resolved.

use std::collections::HashMap;

use super::proto::{self, Attribute};
use crate::source::Budget;
use unpad_model::Result;
use unpad_model::error::refuse;

/// Where a value comes from.
#[derive(Clone, Copy)]
pub(super) enum Origin<'m> {
    /// An input of the graph or of a loop's body, or a name that nothing defines.
    Unknown,
    Initializer(&'m proto::Tensor),
    /// An index into [`Graph::nodes`], and which of its outputs.
    Output(usize, usize),
}

pub(super) struct Value<'m> {
    pub name: &'m str,
    pub origin: Origin<'m>,
    pub declared: Option<&'m [proto::Dimension]>,
    /// How many nodes and graph outputs read its elements, rather than only its shape.
    pub readers: usize,
}

pub(super) struct Node<'m> {
    pub proto: &'m proto::Node,
    /// Indices into [`Graph::values`]; `None` for an input that is left out.
    pub inputs: Vec<Option<usize>>,
    pub attributes: Vec<(&'m str, &'m Attribute)>,
    /// The function call that it is part of, as a prefix for its name.
    pub caller: &'m str,
    /// For each output of its subgraphs, that value in each of them.
    pub branches: Vec<Vec<Option<usize>>>,
}

impl<'m> Node<'m> {
    /// Its type, or nothing if it belongs to a domain where types mean something else.
    pub fn op(&self) -> &'m str {
        match (self.proto.domain.as_str(), self.proto.op_type.as_str()) {
            ("com.microsoft", op @ ("DynamicQuantizeLSTM" | "QuantizeLinear" | "DequantizeLinear")) => op,
            ("" | "ai.onnx", op) => op,
            _ => "",
        }
    }

    pub fn name(&self) -> String {
        let names = [&self.proto.name].into_iter().chain(&self.proto.outputs);
        let own = names.into_iter().find(|name| !name.is_empty()).unwrap_or(&self.proto.op_type);
        if self.caller.is_empty() { own.clone() } else { format!("{}/{}", self.caller, own.trim_start_matches('/')) }
    }

    pub fn input(&self, index: usize) -> Option<usize> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn attribute(&self, name: &str) -> Option<&'m Attribute> {
        self.attributes.iter().find(|(key, _)| *key == name).map(|&(_, attribute)| attribute)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(|attribute| attribute.int.unwrap_or(0))
    }
}

#[derive(Default)]
pub(super) struct Graph<'m> {
    pub nodes: Vec<Node<'m>>,
    pub values: Vec<Value<'m>>,
}

impl<'m> Graph<'m> {
    pub fn new(model: &'m proto::Model, budget: &mut Budget) -> Result<Self> {
        let functions = model.functions.iter().map(|f| ([&*f.domain, &*f.name, &*f.overload], f)).collect();
        let mut builder = Builder { graph: Self::default(), functions, budget };
        if let Some(graph) = &model.graph {
            builder.add_graph(graph, None, &Call::default())?;
        }
        Ok(builder.graph)
    }

    /// The node that makes `value`, if `value` is its first output.
    pub fn maker(&self, value: usize) -> Option<(usize, &Node<'m>)> {
        let Origin::Output(node, 0) = self.values[value].origin else { return None };
        Some((node, &self.nodes[node]))
    }
}

/// The names of a graph or function, inside those of the graphs around it.
struct Scope<'s, 'm> {
    names: HashMap<&'m str, Option<usize>>,
    outer: Option<&'s Scope<'s, 'm>>,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Option<Option<usize>> {
        self.names.get(name).copied().or_else(|| self.outer?.find(name))
    }
}

/// The function call being opened; the default outside any.
#[derive(Default)]
struct Call<'m> {
    name: &'m str,
    attributes: HashMap<&'m str, &'m Attribute>,
    depth: usize,
}

struct Builder<'b, 'm> {
    graph: Graph<'m>,
    functions: HashMap<[&'m str; 3], &'m proto::Function>,
    budget: &'b mut Budget,
}

impl<'m> Builder<'_, 'm> {
    const MAX_DEPTH: usize = 64;

    /// Pays for an entry that mentions `name`. Calls repeat their function, so the file's size is no bound.
    fn spend(&mut self, name: &str) -> Result<()> {
        self.budget.spend(128 + name.len() as u64)
    }

    fn add_value(&mut self, name: &'m str, origin: Origin<'m>) -> Result<usize> {
        self.spend(name)?;
        self.graph.values.push(Value { name, origin, declared: None, readers: 0 });
        Ok(self.graph.values.len() - 1)
    }

    fn resolve(&mut self, scope: &Scope<'_, 'm>, name: &'m str) -> Result<Option<usize>> {
        self.spend(name)?;
        match scope.find(name) {
            _ if name.is_empty() => Ok(None),
            Some(value) => Ok(value),
            None => self.add_value(name, Origin::Unknown).map(Some),
        }
    }

    /// Gives the graph's outputs.
    fn add_graph(
        &mut self,
        graph: &'m proto::Graph,
        outer: Option<&Scope<'_, 'm>>,
        call: &Call<'m>,
    ) -> Result<Vec<Option<usize>>> {
        let mut scope = Scope { names: HashMap::new(), outer };
        // Old models list their initializers among their inputs too.
        let inputs = graph.inputs.iter().map(|input| (&input.name, Origin::Unknown));
        for (name, origin) in inputs.chain(graph.initializers.iter().map(|t| (&t.name, Origin::Initializer(t)))) {
            scope.names.insert(name, Some(self.add_value(name, origin)?));
        }
        self.add_nodes(&graph.nodes, &mut scope, call)?;
        for info in graph.inputs.iter().chain(&graph.value_info).chain(&graph.outputs) {
            if let Some(value) = self.resolve(&scope, &info.name)? {
                self.graph.values[value].declared = info.dims();
            }
        }
        let outputs =
            graph.outputs.iter().map(|output| self.resolve(&scope, &output.name)).collect::<Result<Vec<_>>>()?;
        outputs.iter().flatten().for_each(|&value| self.graph.values[value].readers += 1);
        Ok(outputs)
    }

    fn add_nodes(&mut self, nodes: &'m [proto::Node], scope: &mut Scope<'_, 'm>, call: &Call<'m>) -> Result<()> {
        if call.depth > Self::MAX_DEPTH {
            refuse!(Format, "its subgraphs and functions nest more than {} deep.", Self::MAX_DEPTH);
        }
        // All outputs come first, because some tools leave the nodes unsorted.
        for name in nodes.iter().flat_map(|node| &node.outputs) {
            scope.names.insert(name, Some(self.add_value(name, Origin::Unknown)?));
        }
        for proto in nodes {
            let key = [&*proto.domain, &*proto.op_type, &*proto.overload];
            key.iter().try_for_each(|part| self.spend(part))?;
            let inputs = proto.inputs.iter().map(|name| self.resolve(scope, name)).collect::<Result<Vec<_>>>()?;
            let mut attributes = Vec::new();
            for own in &proto.attributes {
                self.spend(&own.reference)?;
                let given = if own.reference.is_empty() { Some(&own) } else { call.attributes.get(&*own.reference) };
                attributes.extend(given.map(|&attribute| (&*own.name, attribute)));
            }
            let node = Node { proto, inputs, attributes, caller: call.name, branches: Vec::new() };
            match self.functions.get(&key) {
                Some(function) => self.add_call(&node, function, scope, call.depth + 1)?,
                None => self.add_node(node, scope, call)?,
            }
        }
        Ok(())
    }

    fn add_node(&mut self, mut node: Node<'m>, scope: &Scope<'_, 'm>, call: &Call<'m>) -> Result<()> {
        for graph in node.attributes.iter().filter_map(|(_, attribute)| attribute.graph.as_deref()) {
            call.attributes.keys().try_for_each(|name| self.spend(name))?;
            let inner = Call { name: call.name, attributes: call.attributes.clone(), depth: call.depth + 1 };
            let outputs = self.add_graph(graph, Some(scope), &inner)?;
            node.branches.resize(node.branches.len().max(outputs.len()), Vec::new());
            node.branches.iter_mut().zip(outputs).for_each(|(branches, value)| branches.push(value));
        }
        if node.op() != "Shape" {
            node.inputs.iter().flatten().for_each(|&value| self.graph.values[value].readers += 1);
        }
        for (index, name) in node.proto.outputs.iter().enumerate() {
            if let Some(value) = self.resolve(scope, name)? {
                self.graph.values[value].origin = Origin::Output(self.graph.nodes.len(), index);
            }
        }
        self.graph.nodes.push(node);
        Ok(())
    }

    fn add_call(
        &mut self,
        node: &Node<'m>,
        function: &'m proto::Function,
        scope: &mut Scope<'_, 'm>,
        depth: usize,
    ) -> Result<()> {
        let defaults = function.defaults.iter().map(|attribute| (&*attribute.name, attribute));
        let mut call = Call { name: &node.proto.name, attributes: HashMap::new(), depth };
        for (name, attribute) in defaults.chain(node.attributes.iter().copied()) {
            self.spend(name)?;
            call.attributes.insert(name, attribute);
        }
        let mut inner = Scope { names: HashMap::new(), outer: None };
        for (index, name) in function.inputs.iter().enumerate() {
            self.spend(name)?;
            inner.names.insert(name, node.input(index));
        }
        self.add_nodes(&function.nodes, &mut inner, &call)?;
        for (outside, inside) in node.proto.outputs.iter().zip(&function.outputs) {
            scope.names.insert(outside, self.resolve(&inner, inside)?);
        }
        Ok(())
    }
}
