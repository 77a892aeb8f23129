//! Finds the layers among arrays that have PyTorch's keys, whatever the container.

use std::collections::HashSet;

use unpad_model::error::within;
use unpad_model::{Activation, ErrorKind, Result};

use crate::catalog::{Catalog, LayerInfo};
use crate::number::{Number, Tensor};
use crate::shards::Shards;
use crate::state_dict::{GRID, Modules, Nonlinearity};
use crate::{Options, Stored};

/// Where PyTorch's dynamically quantised recurrent modules keep their weights.
pub(crate) const QUANTISED: &str = "_all_weight_values";

/// Named arrays, which are read only when asked for.
pub(crate) trait Container {
    fn format(&self) -> &'static str;

    fn keys(&self) -> Vec<String>;

    /// `key` is one of [`Container::keys`].
    fn tensor(&mut self, key: &str) -> Result<Tensor>;

    /// The activation that the module whose keys start with `prefix` names, if it is stored whole.
    fn nonlinearity(&self, _prefix: &str) -> Option<String> {
        None
    }
}

/// The modules among a file's keys.
pub(crate) struct Keyed<'a> {
    arrays: Shards<'a>,
    modules: Modules,
    /// Of the modules that have a key in the file that was asked for.
    prefixes: Vec<String>,
}

impl<'a> Keyed<'a> {
    pub fn new(arrays: Shards<'a>) -> Self {
        let modules = Modules::new(arrays.keys());
        let asked_for = modules.prefixes().filter(|prefix| modules.names(prefix).any(|key| arrays.is_asked_for(key)));
        Self { prefixes: asked_for.map(str::to_owned).collect(), arrays, modules }
    }

    fn name(&self, index: usize) -> &str {
        let prefix = &self.prefixes[index];
        prefix.strip_suffix('.').filter(|name| !name.is_empty()).unwrap_or(prefix)
    }
}

impl Catalog for Keyed<'_> {
    fn format(&self) -> &'static str {
        self.arrays.format()
    }

    fn names(&self) -> Vec<String> {
        (0..self.prefixes.len()).map(|index| self.name(index).to_owned()).collect()
    }

    fn absence(&self) -> String {
        let named = |words: &[&str]| {
            self.arrays.keys().find(|key| words.iter().any(|word| key.to_ascii_lowercase().contains(word)))
        };
        let hint = if let Some(prefix) = self.modules.prefixes().next() {
            format!(" Another shard has, under {prefix:?}: load the index.")
        } else if let Some(key) = self.modules.example() {
            format!(" It has {key}, which is not a name that unpad knows.")
        } else if let Some(key) = named(&[QUANTISED]) {
            format!(" {key} belongs to one of PyTorch's quantised modules: save the module before it is quantised.")
        } else if let Some(key) = named(&["lstm", "gru", "rnn", "recurrent"]) {
            format!(" {key} may belong to a cell that is written by hand, whose equations are not in the file.")
        } else {
            String::new()
        };
        format!("It has no array with one of PyTorch's keys, such as weight_ih_l0 or weight_ih.{hint}")
    }

    fn parts(&self, index: usize) -> Vec<String> {
        self.modules.names(&self.prefixes[index]).map(str::to_owned).collect()
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        let stored = match self.read(index, None) {
            // A one-gate cell, whose sizes are the same with any activation.
            Err(error) if error.kind() == ErrorKind::Argument => self.read(index, Some(Activation::Tanh)),
            stored => stored,
        };
        Ok(LayerInfo::of(self.name(index), &stored?.layers))
    }

    fn read(&mut self, index: usize, given: Option<Activation>) -> Result<Stored> {
        let prefix = &self.prefixes[index];
        let recorded = self.arrays.nonlinearity(prefix);
        let own = HashSet::<_>::from_iter(self.modules.names(prefix));
        let mut is_f64 = false;
        let mut read = |key: &str| {
            let is_weight = own.contains(key) && !key.ends_with("_mask") && !key.contains(GRID[0]);
            let tensor =
                self.arrays.tensor(key).and_then(|tensor| if is_weight { tensor.floats() } else { Ok(tensor) });
            let tensor = tensor.map_err(|error| within(key, error))?;
            is_f64 |= is_weight && tensor.number == Number::F64;
            Ok(tensor.values.into_owned().into())
        };
        let layers = self.modules.layers(prefix, &mut read, Nonlinearity { given, recorded: recorded.as_deref() })?;
        Ok(Stored { layers, options: Options::default(), is_f64 })
    }
}
