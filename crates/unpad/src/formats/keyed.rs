//! Finds the layers among arrays that have PyTorch's keys, whatever the container.

use std::collections::BTreeMap;

use super::Stored;
use super::catalog::{Catalog, LayerInfo};
use super::number::{Number, Tensor};
use super::source::within;
use crate::state_dict::Key;
use crate::{Activation, Result};
use unpad_model::layers::Layers;

/// Named arrays, which are read only when asked for.
pub(super) trait Container {
    fn keys(&self) -> Vec<String>;

    /// `key` is one of [`Container::keys`].
    fn tensor(&mut self, key: &str) -> Result<Tensor>;
}

/// A container's recurrent keys, grouped by prefix.
pub(super) struct Keyed<C> {
    container: C,
    /// A prefix with its final dot, and the keys under it.
    groups: Vec<(String, Vec<String>)>,
}

impl<C: Container> Keyed<C> {
    pub fn new(container: C) -> Self {
        let mut groups = BTreeMap::<String, Vec<String>>::new();
        for name in container.keys() {
            if let Some(key) = Key::parse(&name) {
                groups.entry(key.prefix.to_owned()).or_default().push(name);
            }
        }
        Self { container, groups: groups.into_iter().collect() }
    }

    fn name(&self, index: usize) -> &str {
        let prefix = &self.groups[index].0;
        prefix.strip_suffix('.').filter(|name| !name.is_empty()).unwrap_or(prefix)
    }

    fn tensors(&mut self, index: usize) -> Result<Vec<Tensor>> {
        let read = |key: &String| self.container.tensor(key).and_then(Tensor::floats).map_err(|e| within(key, e));
        self.groups[index].1.iter().map(read).collect()
    }

    fn stack<'t>(&self, index: usize, of: &'t [Tensor], nonlinearity: Option<Activation>) -> Result<Layers<'t, f64>> {
        let (prefix, keys) = &self.groups[index];
        Layers::from_state_dict(keys.iter().zip(of.iter().map(|tensor| tensor.values.view())), prefix, nonlinearity)
    }
}

impl<C: Container> Catalog for Keyed<C> {
    fn names(&self) -> Vec<String> {
        (0..self.groups.len()).map(|index| self.name(index).to_owned()).collect()
    }

    fn sought(&self) -> &'static str {
        "array with one of PyTorch's keys, such as weight_ih_l0 or weight_ih"
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        let tensors = self.tensors(index)?;
        let stack = match self.stack(index, &tensors, None) {
            // A one-gate cell, whose sizes are the same with any activation.
            Err(error) if error.kind() == crate::ErrorKind::Argument => {
                self.stack(index, &tensors, Some(Activation::Tanh))
            }
            stack => stack,
        };
        Ok(LayerInfo::of(self.name(index), &stack?))
    }

    fn read(&mut self, index: usize, nonlinearity: Option<Activation>) -> Result<Stored> {
        let tensors = self.tensors(index)?;
        let is_f64 = tensors.iter().any(|tensor| tensor.number == Number::F64);
        Ok(Stored::new(self.stack(index, &tensors, nonlinearity)?.cast()?, is_f64))
    }
}
