//! The keys of a state dict, sorted into the modules that they belong to.

use std::collections::{BTreeMap, BTreeSet};

use unpad_model::Result;
use unpad_model::error::refuse;

use super::key::{Key, Parameter};

/// Where wrappers such as weight drop keep the module that they wrap.
const WRAPPED: &str = "module.";

/// The keys that look like part of a stack, by prefix. A prefix is empty or ends in a dot.
pub(crate) struct Modules(BTreeMap<String, Vec<Key>>);

fn first_matrices(keys: &[Key]) -> usize {
    let parameters = keys.iter().filter_map(|key| key.parameter).filter(|parameter| parameter.is_first_matrix());
    BTreeSet::from_iter(parameters.map(Parameter::in_layer)).len()
}

impl Modules {
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut modules = BTreeMap::<String, Vec<Key>>::new();
        for key in names.into_iter().filter_map(|name| Key::parse(name.as_ref())) {
            modules.entry(key.prefix().to_owned()).or_default().push(key);
        }
        // fastai's weight drop keeps the raw weights itself, beside the module whose they are.
        let holds_raw = |keys: &[Key]| keys.iter().all(Key::is_raw);
        let wraps =
            |prefix: &str| modules.get(&format!("{prefix}{WRAPPED}")).is_some_and(|keys| !keys.iter().any(Key::is_raw));
        let wrappers = modules.iter().filter(|(prefix, keys)| holds_raw(keys) && wraps(prefix));
        for prefix in Vec::from_iter(wrappers.map(|(prefix, _)| prefix.clone())) {
            let raw = modules.remove(&prefix).unwrap_or_default();
            modules.entry(prefix + WRAPPED).or_default().extend(raw);
        }
        Self(modules)
    }

    /// The prefixes under which there is a parameter, whether or not they hold a whole stack.
    pub fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, keys)| keys.iter().any(|key| key.is_source)).map(|(prefix, _)| prefix.as_str())
    }

    pub(super) fn keys(&self, prefix: &str) -> &[Key] {
        self.0.get(prefix).map_or(&[], Vec::as_slice)
    }

    /// The whole names of the keys under `prefix`.
    pub fn names(&self, prefix: &str) -> impl Iterator<Item = &str> {
        self.keys(prefix).iter().map(|key| key.name.as_str())
    }

    /// Any key at all, for the error when there is no stack.
    pub fn example(&self) -> Option<&str> {
        Some(&self.0.values().flatten().next()?.name)
    }

    /// The keys under other prefixes than `own` that have at most `most` of a module's two first matrices.
    pub(super) fn fragments(&self, own: &str, most: usize) -> impl Iterator<Item = &Key> {
        let others = self.0.iter().filter(move |(prefix, keys)| *prefix != own && first_matrices(keys) <= most);
        others.flat_map(|(_, keys)| keys)
    }

    /// The one of the prefixes that `given` means: itself, or else the only one that ends with it.
    pub(super) fn resolve(&self, given: &str) -> Result<&str> {
        let given = if given.is_empty() || given.ends_with('.') { given.to_owned() } else { format!("{given}.") };
        let present = Vec::from_iter(self.prefixes());
        for wanted in [given.clone(), format!("{given}{WRAPPED}")] {
            if let Some(exact) = present.iter().find(|prefix| **prefix == wanted) {
                return Ok(exact);
            }
            let mut longer =
                present.iter().filter(|prefix| prefix.strip_suffix(&wanted).is_some_and(|rest| rest.ends_with('.')));
            match (longer.next(), longer.next()) {
                (Some(only), None) => return Ok(only),
                (None, _) => {}
                _ => break,
            }
        }
        let way_out = match self.names(&given).next().or(self.example().filter(|_| present.is_empty())) {
            Some(key) => format!(" They have {key}, which is not a name that unpad knows."),
            None if present.is_empty() => String::new(),
            None => format!(" Pass a prefix from {present:?}."),
        };
        refuse!(Weights, "{given}weight_ih_l0 is missing from the weights.{way_out}")
    }
}
