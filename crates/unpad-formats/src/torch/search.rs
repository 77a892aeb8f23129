//! Walks a pickle's dicts, sequences and objects for what belongs to recurrent layers.

use std::collections::{BTreeMap, HashSet};

use unpad_model::Result;
use unpad_model::error::refuse;

use super::pickle::{Kind, Pickle, Value};
use crate::keyed::QUANTISED;
use crate::source::Budget;
use crate::state_dict::{SUFFIXES, looks_recurrent};

/// The dicts in which a module keeps what its `state_dict()` names.
const REGISTRIES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// What a pickle holds, by dotted paths from its root. A container that appears twice keeps its first path.
#[derive(Default)]
pub(super) struct Found {
    /// The values whose path looks like part of a stack.
    pub arrays: BTreeMap<String, Value>,
    /// What whole modules say that their activation is, by the prefix of their keys.
    pub nonlinearities: BTreeMap<String, String>,
}

impl Found {
    pub fn in_pickle(pickle: &Pickle, budget: &mut Budget) -> Result<Self> {
        let seen = vec![false; pickle.objects.len()];
        let mut search = Search { pickle, budget, seen, path: Vec::new(), found: Self::default() };
        search.visit(pickle.root, 0, false)?;
        Ok(search.found)
    }
}

struct Search<'p> {
    pickle: &'p Pickle,
    budget: &'p mut Budget,
    seen: Vec<bool>,
    path: Vec<Value>,
    found: Found,
}

impl<'p> Search<'p> {
    const MAX_DEPTH: usize = 128;

    /// The keys and values of a dict, or the indices and items of a sequence.
    fn children(&mut self, value: Value) -> Result<Vec<(Value, Value)>> {
        let pickle = self.pickle;
        let Some(object) = pickle.object(value) else { return Ok(Vec::new()) };
        // Python 2 passed an OrderedDict its entries as a list of pairs.
        let pairs = match pickle.call(value) {
            Some(("collections.OrderedDict", &[pairs])) => pickle.items(pairs),
            _ => &[],
        };
        self.budget.spend(16 * pairs.len() as u64)?;
        let pairs = pairs.iter().filter_map(|&pair| pickle.items(pair).first_chunk().map(|&[key, item]| (key, item)));
        let items = (0..).map(Value::Int).zip(object.items.iter().copied());
        Ok(object.entries.iter().copied().chain(pairs).chain(items).collect())
    }

    /// Whether `value` is made by a call, and is neither a mapping nor an object with attributes.
    fn may_be_array(&self, value: Value) -> bool {
        let Some(((maker, _), object)) = self.pickle.call(value).zip(self.pickle.object(value)) else { return false };
        let has_attributes = self.pickle.object(object.state).is_some_and(|state| state.kind == Kind::Dict);
        object.entries.is_empty()
            && !has_attributes
            && !maker.starts_with("collections.")
            && !maker.ends_with(".scalar")
    }

    /// `is_inside` says that the path to `value` looks like part of a stack already.
    fn visit(&mut self, value: Value, depth: usize, is_inside: bool) -> Result<()> {
        let (pickle, Value::Object(index)) = (self.pickle, value) else { return Ok(()) };
        if depth == Self::MAX_DEPTH || std::mem::replace(&mut self.seen[index], true) {
            return Ok(());
        }
        if pickle.entry(value, "_parameters").is_some() {
            return self.visit_module(value, depth, is_inside);
        }
        let children = self.children(value)?;
        let is_named = |key| pickle.text(key).is_some_and(|name| looks_recurrent(name) || name.contains(QUANTISED));
        let has_weights = children.iter().any(|&(key, child)| is_named(key) && self.may_be_array(child));
        for (key, child) in children {
            // Beside weights, a list of numbers is one too. Elsewhere it is more likely a log of their norms.
            let is_list = pickle.items(child).first().is_some_and(|&item| !self.may_be_array(item));
            let is_recurrent = is_inside || is_named(key);
            self.path.push(key);
            if is_recurrent && self.may_be_array(child) || has_weights && is_list && is_named(key) {
                self.record(child)?;
            } else {
                self.visit(child, depth + 1, is_recurrent)?;
            }
            self.path.pop();
        }
        self.visit(pickle.objects[index].state, depth + 1, is_inside)
    }

    /// Names what the `attributes` of a module hold as its `state_dict()` would.
    fn visit_module(&mut self, attributes: Value, depth: usize, is_inside: bool) -> Result<()> {
        let pickle = self.pickle;
        let mut registered = HashSet::new();
        for registry in REGISTRIES.into_iter().filter_map(|name| pickle.entry(attributes, name)) {
            // Any number of modules can share one registry.
            let members = self.children(registry)?;
            self.budget.spend(16 * members.len() as u64)?;
            registered.extend(members.into_iter().filter_map(|(key, _)| pickle.text(key)));
            self.visit(registry, depth + 1, is_inside)?;
        }
        // A weight may be a plain attribute. That of a computed one is only the last call's, and may be stale.
        for (key, child) in self.children(attributes)? {
            let Some(name) = pickle.text(key).filter(|name| looks_recurrent(name)) else { continue };
            let is_computed = |suffix: &&str| {
                let source = format!("{name}{suffix}");
                registered.contains(&*source) || pickle.entry(attributes, &source).is_some()
            };
            self.budget.spend(pickle.object(attributes).map_or(0, |object| object.entries.len() as u64))?;
            if self.may_be_array(child) && !registered.contains(name) && !SUFFIXES.iter().any(is_computed) {
                self.path.push(key);
                self.record(child)?;
                self.path.pop();
            }
        }
        // `nn.RNN` runs what its mode says, and `nn.RNNCell` has none.
        let text = |name| pickle.text(pickle.entry(attributes, name)?);
        let nonlinearity = match text("mode") {
            Some("RNN_TANH") => Some("tanh"),
            Some("RNN_RELU") => Some("relu"),
            _ => pickle
                .entry(attributes, "nonlinearity")
                .filter(|value| matches!(value, Value::Text(_)))
                .and(text("nonlinearity")),
        };
        if let Some(nonlinearity) = nonlinearity {
            let prefix = if self.path.is_empty() { String::new() } else { self.name()? + "." };
            self.budget.spend(nonlinearity.len() as u64)?;
            self.found.nonlinearities.insert(prefix, nonlinearity.to_owned());
        }
        Ok(())
    }

    /// The path, with dots.
    fn name(&mut self) -> Result<String> {
        let part = |&key: &Value| match key {
            Value::Int(index) => index.to_string(),
            _ => self.pickle.text(key).unwrap_or("?").to_owned(),
        };
        let name = Vec::from_iter(self.path.iter().map(part)).join(".");
        // The name is copied a few times on its way to a listing.
        self.budget.spend(8 * name.len() as u64)?;
        Ok(name)
    }

    fn record(&mut self, value: Value) -> Result<()> {
        let name = self.name()?;
        if self.found.arrays.insert(name.clone(), value).is_some() {
            refuse!(Format, "it has two tensors whose path is {name}.");
        }
        Ok(())
    }
}
