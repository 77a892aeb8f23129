//! Reads a stack from arrays that have PyTorch's names.

use std::collections::{BTreeMap, BTreeSet};

use ndarray::{CowArray, Dimension, Ix2, IxDyn};

use crate::error::refuse;
use crate::layers::Layers;
use crate::{Activation, Cell, Real, Result, Weights};

const FIELDS: [&str; 5] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"];

/// An empty array in a saved layer whose cell is not PyTorch's. It keeps the weights from being read as PyTorch's.
pub const VARIANT: &str = "onnx_variant";

/// PyTorch's name for a field of a layer's first or second direction.
pub fn key(field: &str, layer: usize, second: bool) -> String {
    format!("{field}_l{layer}{}", if second { "_reverse" } else { "" })
}

/// A name taken apart: `encoder.weight_ih_l1_reverse`, or a cell's `decoder.weight_ih`.
pub struct Key<'a> {
    /// Empty, or ending in a dot.
    pub prefix: &'a str,
    /// Which of a direction's arrays it is.
    pub field: &'static str,
    /// `None` in a cell's weights.
    pub layer: Option<usize>,
    /// It belongs to a layer's second direction.
    pub reverse: bool,
}

impl<'a> Key<'a> {
    /// `None` unless `name` is that of a recurrent weight.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (prefix, leaf) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
        let (field, rest) = FIELDS.into_iter().find_map(|field| Some((field, leaf.strip_prefix(field)?)))?;
        if rest.is_empty() {
            return Some(Self { prefix, field, layer: None, reverse: false });
        }
        let reverse = rest.ends_with("_reverse");
        let layer = rest.strip_prefix("_l")?.trim_end_matches("_reverse").parse().ok()?;
        (key(field, layer, reverse) == leaf).then_some(Self { prefix, field, layer: Some(layer), reverse })
    }
}

/// The recurrent arrays under one prefix, by their full names.
struct Arrays<'a, T>(BTreeMap<String, CowArray<'a, T, IxDyn>>);

impl<'a, T> Arrays<'a, T> {
    fn take<D: Dimension>(&mut self, name: &str) -> Result<CowArray<'a, T, D>> {
        let Some(array) = self.0.remove(name) else { refuse!(Weights, "{name} is missing from the weights.") };
        let (shape, rank) = (array.shape().to_vec(), D::NDIM.unwrap_or_default());
        let Ok(array) = array.into_dimensionality() else {
            refuse!(Weights, "{name} has shape {shape:?}, but must have rank {rank}.");
        };
        Ok(array)
    }
}

/// The one of the `present` prefixes that `prefix` means: itself, or else the only one that ends with it.
fn resolve(prefix: &str, present: BTreeSet<&str>) -> Result<String> {
    let prefix = if prefix.is_empty() || prefix.ends_with('.') { prefix.to_owned() } else { format!("{prefix}.") };
    if present.contains(prefix.as_str()) {
        return Ok(prefix);
    }
    let mut longer = present.iter().filter(|other| other.strip_suffix(&prefix).is_some_and(|rest| rest.ends_with('.')));
    if let (Some(&only), None) = (longer.next(), longer.next()) {
        return Ok(only.to_owned());
    }
    let present = Vec::from_iter(present);
    let way_out = if present.is_empty() { String::new() } else { format!(" Pass a prefix from {present:?}.") };
    refuse!(Weights, "{prefix}weight_ih_l0 is missing from the weights.{way_out}")
}

/// The cell that `weight_hh`, called `name`, belongs to.
fn cell_of<T>(
    name: &str,
    weight_hh: &CowArray<T, Ix2>,
    projected: bool,
    nonlinearity: Option<Activation>,
) -> Result<Cell> {
    let (rows, columns) = weight_hh.dim();
    let gates = if projected { Some(4) } else { rows.checked_div(columns).filter(|gates| gates * columns == rows) };
    match (gates, nonlinearity) {
        (Some(4), None) => Ok(Cell::lstm()),
        (Some(3), None) => Ok(Cell::gru()),
        (Some(1), Some(activation)) => Ok(Cell::simple(activation)),
        (Some(1), None) => refuse!(
            Argument,
            "{name} belongs to a one-gate RNN, whose weights do not say which activation it has. \
             Pass nonlinearity=\"tanh\" or \"relu\"."
        ),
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

impl<'a, T: Real> Layers<'a, T> {
    /// Reads PyTorch's keys under `prefix`, as `unpad::Stack::from_state_dict` documents.
    pub fn from_state_dict<K: AsRef<str>, A: Into<CowArray<'a, T, IxDyn>>>(
        weights: impl IntoIterator<Item = (K, A)>,
        prefix: &str,
        nonlinearity: Option<Activation>,
    ) -> Result<Self> {
        let weights = Vec::from_iter(weights);
        let prefix =
            resolve(prefix, weights.iter().filter_map(|(name, _)| Some(Key::parse(name.as_ref())?.prefix)).collect())?;
        let is_variant = |name: &str| name.strip_prefix(&prefix).is_some_and(|leaf| leaf.starts_with(VARIANT));
        if let Some(name) = weights.iter().map(|(name, _)| name.as_ref()).find(|name| is_variant(name)) {
            refuse!(Weights, "{name} marks a saved layer whose cell is not PyTorch's. Open its file with Rnn.load.");
        }
        let mut arrays = Arrays(BTreeMap::new());
        let (mut last_layer, mut bidirectional, mut biased, mut projected) = (None, false, false, false);
        for (name, array) in weights {
            let Some(key) = Key::parse(name.as_ref()).filter(|key| key.prefix == prefix) else { continue };
            last_layer = last_layer.max(key.layer);
            bidirectional |= key.reverse;
            biased |= key.field.starts_with("bias");
            projected |= key.field == "weight_hr";
            arrays.0.insert(name.as_ref().to_owned(), array.into());
        }

        let name = |field: &str, layer: usize, second: bool| match last_layer {
            Some(_) => format!("{prefix}{}", key(field, layer, second)),
            None => format!("{prefix}{field}"),
        };
        let mut stack: Vec<Weights<T>> = Vec::new();
        for layer in 0..=last_layer.unwrap_or(0) {
            for &reverse in &[false, true][..1 + usize::from(bidirectional)] {
                let name = |field| name(field, layer, reverse);
                let (weight_ih, weight_hh) = (arrays.take(&name("weight_ih"))?, arrays.take(&name("weight_hh"))?);
                let cell = match stack.first() {
                    Some(first) => first.cell,
                    None => cell_of(&name("weight_hh"), &weight_hh, projected, nonlinearity)?,
                };
                stack.push(Weights {
                    reverse,
                    bias_ih: biased.then(|| arrays.take(&name("bias_ih"))).transpose()?,
                    bias_hh: biased.then(|| arrays.take(&name("bias_hh"))).transpose()?,
                    weight_hr: projected.then(|| arrays.take(&name("weight_hr"))).transpose()?,
                    ..Weights::new(cell, weight_ih, weight_hh)
                });
            }
        }
        if let Some(stray) = arrays.0.keys().next() {
            refuse!(
                Weights,
                "{stray} is a cell's weight, but stands beside a layer's {}.",
                name("weight_ih", 0, false)
            );
        }
        Self::named(stack, &name)
    }
}
