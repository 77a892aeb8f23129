//! Reads a stack from arrays that have PyTorch's names.
//!
//! The rule: every key that looks like part of the stack is used, or the stack is refused by that key's name.

mod key;
mod modules;
mod recipe;

use std::collections::{BTreeMap, BTreeSet};

use ndarray::{CowArray, Dimension, Ix2, IxDyn};
use unpad_model::error::refuse;
use unpad_model::layers::Layers;
use unpad_model::{Activation, Cell, Error, ErrorKind, Real, Result, Weights};

pub use self::key::looks_recurrent;
use self::key::{PARAMETRIZATIONS, Parameter};
pub(crate) use self::key::{SUFFIXES, VARIANT, is_pytorchs_field};
pub(crate) use self::modules::Modules;
use self::recipe::{Names, Recipe};

/// Gives the array under a key.
pub(crate) type Read<'r, 'a, T> = dyn FnMut(&str) -> Result<CowArray<'a, T, IxDyn>> + 'r;

/// What the name of a matrix's field is followed by in the fields of its 8-bit grid, in a saved layer.
pub(crate) const GRID: [&str; 2] = ["_scale", "_zero_point"];

/// What is known of a one-gate cell's activation.
#[derive(Clone, Copy)]
pub(crate) struct Nonlinearity<'n> {
    /// By the caller.
    pub given: Option<Activation>,
    /// By a pickled module, in PyTorch's words.
    pub recorded: Option<&'n str>,
}

impl Nonlinearity<'_> {
    /// The activation of the cell whose recurrent matrix is called `name`.
    fn resolve(self, name: &str) -> Result<Activation> {
        let recorded = match self.recorded {
            None => None,
            Some("tanh") => Some(Activation::Tanh),
            Some("relu") => Some(Activation::Relu),
            Some(other) => {
                refuse!(
                    Unsupported,
                    "the module of {name} has the nonlinearity {other:?}, but unpad reads tanh or relu."
                )
            }
        };
        match (self.given, recorded) {
            (Some(given), Some(recorded)) if given != recorded => {
                refuse!(Argument, "nonlinearity is {given:?}, but the file says {recorded:?}. Leave it out.")
            }
            (Some(activation), _) | (_, Some(activation)) => Ok(activation),
            (None, None) => refuse!(
                Argument => Nonlinearity,
                "{name} belongs to a one-gate RNN, whose weights do not say which activation it has."
            ),
        }
    }
}

/// The cell that `weight_hh`, called `name`, belongs to.
fn cell_of<T>(name: &str, weight_hh: &CowArray<T, Ix2>, projected: bool, nonlinearity: Nonlinearity) -> Result<Cell> {
    let (rows, columns) = weight_hh.dim();
    let gates = if projected { Some(4) } else { rows.checked_div(columns).filter(|gates| gates * columns == rows) };
    match (gates, nonlinearity.given) {
        (Some(4), None) => Ok(Cell::lstm()),
        (Some(3), None) => Ok(Cell::gru()),
        (Some(1), _) => Ok(Cell::simple(nonlinearity.resolve(name)?)),
        (Some(gates @ (3 | 4)), Some(_)) => {
            let cell = if gates == 3 { "a GRU" } else { "an LSTM" };
            refuse!(Argument, "nonlinearity is given, but {name} belongs to {cell}. Only a one-gate RNN takes it.")
        }
        _ => refuse!(
            Weights,
            "{name} has shape [{rows}, {columns}], but needs 1 (RNN), 3 (GRU) or 4 (LSTM) times as many rows \
             as columns, or a weight_hr beside it."
        ),
    }
}

/// One module, each of whose keys has a use.
struct Module<'m> {
    all: &'m Modules,
    prefix: &'m str,
    recipes: BTreeMap<Parameter, Recipe<'m>>,
    /// The keys of the scales that a saved layer has beside matrices from a quantised file.
    scales: Vec<(Parameter, &'m str)>,
}

impl<'m> Module<'m> {
    fn new(all: &'m Modules, prefix: &'m str) -> Result<Self> {
        let keys = all.keys(prefix);
        if let Some(name) = keys.iter().find(|key| key.local().starts_with(VARIANT)).map(|key| &key.name) {
            refuse!(Weights => Load, "{name} marks a saved layer that PyTorch cannot express.");
        }
        let names = Names::from_iter(keys.iter().map(|key| (key.local(), key.name.as_str())));
        let mut module = Self { all, prefix, recipes: BTreeMap::new(), scales: Vec::new() };
        let mut unused = BTreeSet::from_iter(all.names(prefix));
        for parameter in BTreeSet::from_iter(keys.iter().filter_map(|key| key.parameter)) {
            let name = parameter.name();
            let Some(recipe) = Recipe::find(&name, &names) else { continue };
            let mut used = recipe.keys();
            let (field, place) = name.split_at(parameter.field.len());
            if let [Some(&scale), Some(&zero_point)] = GRID.map(|part| names.get(&*format!("{field}{part}{place}"))) {
                module.scales.push((parameter, scale));
                used.extend([scale, zero_point]);
            }
            used.into_iter().for_each(|key| _ = unused.remove(key));
            module.recipes.insert(parameter, recipe);
        }
        if !unused.is_empty() {
            return Err(unusable(&Vec::from_iter(unused)));
        }
        Ok(module)
    }

    fn name(&self, parameter: Parameter) -> String {
        format!("{}{}", self.prefix, parameter.name())
    }

    fn take<'a, T: Real, D: Dimension>(
        &self,
        parameter: Parameter,
        read: &mut Read<'_, 'a, T>,
    ) -> Result<CowArray<'a, T, D>> {
        let name = self.name(parameter);
        let Some(recipe) = self.recipes.get(&parameter) else {
            let elsewhere = self.all.fragments(self.prefix, 1).find(|key| key.parameter == Some(parameter));
            let hint = elsewhere.map(|key| format!(" They have {}, under another prefix.", key.name));
            refuse!(Weights, "{name} is missing from the weights.{}", hint.unwrap_or_default())
        };
        let array = recipe.compute(read)?;
        for &(_, scale) in self.scales.iter().filter(|(scaled, _)| *scaled == parameter) {
            if !lies_on_grid(&array, &read(scale)?) {
                refuse!(Weights, "{scale} is a grid that {name} does not lie on. Pass the dequantised weights alone.");
            }
        }
        let (shape, rank) = (array.shape().to_vec(), D::NDIM.unwrap_or_default());
        let Ok(array) = array.into_dimensionality() else {
            refuse!(Weights, "{name} has shape {shape:?}, but must have rank {rank}.");
        };
        Ok(array)
    }

    fn layers<'a, T: Real>(&self, read: &mut Read<'_, 'a, T>, nonlinearity: Nonlinearity) -> Result<Layers<'a, T>> {
        let parameters = || self.recipes.keys();
        let last_layer = parameters().filter_map(|parameter| parameter.layer).max();
        let bidirectional = parameters().any(|parameter| parameter.reverse);
        let biased = parameters().any(|parameter| parameter.field.starts_with("bias"));
        let projected = parameters().any(|parameter| parameter.field == "weight_hr");
        if let Some(&stray) = parameters().find(|parameter| parameter.layer.is_none() && last_layer.is_some()) {
            refuse!(Weights, "{} is a cell's weight, but stands beside a layer's.", self.name(stray));
        }

        let mut stack: Vec<Weights<T>> = Vec::new();
        for layer in 0..=last_layer.unwrap_or(0) {
            for &reverse in &[false, true][..1 + usize::from(bidirectional)] {
                let own = |field| Parameter { layer: last_layer.and(Some(layer)), reverse, field };
                let (weight_ih, weight_hh) = (self.take(own("weight_ih"), read)?, self.take(own("weight_hh"), read)?);
                let cell = match stack.first() {
                    Some(first) => first.cell,
                    None => cell_of(&self.name(own("weight_hh")), &weight_hh, projected, nonlinearity)?,
                };
                let mut weights = Weights::new(cell, weight_ih, weight_hh);
                weights.reverse = reverse;
                weights.bias_ih = biased.then(|| self.take(own("bias_ih"), read)).transpose()?;
                weights.bias_hh = biased.then(|| self.take(own("bias_hh"), read)).transpose()?;
                weights.weight_hr = projected.then(|| self.take(own("weight_hr"), read)).transpose()?;
                stack.push(weights);
            }
        }
        self.check_nothing_changes_it()?;
        self.check_nothing_is_left_out(stack[0].weight_hh.nrows(), read)?;
        Layers::named(stack, &|field, layer, second| match last_layer {
            Some(_) => format!("{}{}", self.prefix, unpad_model::weights::key(field, layer, second)),
            None => format!("{}{field}", self.prefix),
        })
    }

    /// Refuses an array that has no module of its own, and may be what one of this one's parameters is really made of:
    /// a raw weight anywhere, or an array of the same name in a submodule, as an adapter has.
    fn check_nothing_changes_it(&self) -> Result<()> {
        for key in self.all.fragments(self.prefix, 1).filter(|key| key.is_source) {
            let Some((&parameter, recipe)) = key.parameter.and_then(|own| self.recipes.get_key_value(&own)) else {
                continue;
            };
            let is_unused_raw = key.is_raw() && !matches!(recipe, Recipe::Undropped { .. });
            if is_unused_raw || key.prefix().starts_with(self.prefix) {
                let (name, own) = (&key.name, self.name(parameter));
                refuse!(
                    Weights,
                    "{name} may change {own}, in a way that is not stored. Keep only the weight that is meant."
                );
            }
        }
        Ok(())
    }

    /// Refuses an array that has no module of its own, and could be a part that this one, of `rows` gate rows, lacks.
    fn check_nothing_is_left_out<T: Real>(&self, rows: usize, read: &mut Read<T>) -> Result<()> {
        let present = BTreeSet::from_iter(self.recipes.keys().map(|parameter| parameter.in_layer()));
        for key in self.all.fragments(self.prefix, 0) {
            let is_copy = key.parameter.is_some_and(|parameter| present.contains(&parameter.in_layer()));
            if !is_copy && read(&key.name).map_or(true, |array| array.shape().first() == Some(&rows)) {
                let (name, prefix) = (&key.name, self.prefix);
                refuse!(
                    Weights,
                    "{name} could be part of the stack under {prefix:?}, and has no stack of its own. \
                     Give it that prefix, or leave it out."
                );
            }
        }
        Ok(())
    }
}

/// The error for keys of a module that no parameter is made of.
fn unusable(keys: &[&str]) -> Error {
    const SHOWN: usize = 8;
    let mut list = keys[..keys.len().min(SHOWN)].join(", ");
    if keys.len() > SHOWN {
        list += &format!(" and {} more", keys.len() - SHOWN);
    }
    let cause = match keys[0].contains(PARAMETRIZATIONS) {
        true => "a parametrisation's function is not stored with its arrays",
        false => "that looks like part of the stack, but is no weight of PyTorch's, nor all that computes one",
    };
    let message = format!(
        "cannot use {list}: {cause}. unpad computes pruning, weight_norm and weight drop. \
         Save any other module with its plain weights."
    );
    Error::new(ErrorKind::Weights, message)
}

/// Whether each row of `matrix` is 8-bit steps of its `scale`, so that the scale has been applied already.
fn lies_on_grid<T: Real>(matrix: &CowArray<T, IxDyn>, scale: &CowArray<T, IxDyn>) -> bool {
    let fits = |weight: &T, scale: &T| {
        let steps = weight.into_f64() / scale.into_f64();
        weight.is_zero() || steps.abs() < 256.0 && (steps - steps.round()).abs() < 1e-3
    };
    let rows_fit = || matrix.outer_iter().zip(scale).all(|(row, scale)| row.iter().all(|weight| fits(weight, scale)));
    matrix.ndim() == 2 && scale.shape() == &matrix.shape()[..1] && rows_fit()
}

impl Modules {
    /// The stack under `prefix`, one of [`Modules::prefixes`].
    pub fn layers<'a, T: Real>(
        &self,
        prefix: &str,
        read: &mut Read<'_, 'a, T>,
        nonlinearity: Nonlinearity,
    ) -> Result<Layers<'a, T>> {
        Module::new(self, prefix)?.layers(read, nonlinearity)
    }
}

/// Reads PyTorch's keys under `prefix`, as `unpad::Stack::from_state_dict` documents.
pub fn from_state_dict<'a, T: Real, K: AsRef<str>, A: Into<CowArray<'a, T, IxDyn>>>(
    weights: impl IntoIterator<Item = (K, A)>,
    prefix: &str,
    nonlinearity: Option<Activation>,
) -> Result<Layers<'a, T>> {
    let recurrent = weights.into_iter().filter(|(name, _)| looks_recurrent(name.as_ref()));
    let mut arrays = BTreeMap::from_iter(recurrent.map(|(name, array)| (name.as_ref().to_owned(), array.into())));
    let modules = Modules::new(arrays.keys());
    let mut read = |name: &str| Ok(arrays.remove(name).expect("each key is read once"));
    modules.layers(modules.resolve(prefix)?, &mut read, Nonlinearity { given: nonlinearity, recorded: None })
}
