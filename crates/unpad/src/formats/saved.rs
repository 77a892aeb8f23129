//! unpad's own files: safetensors with PyTorch's keys, and what those cannot say as JSON in the metadata.
//!
//! ```json
//! {"version": 1, "batch_first": false, "needs_state": false, "precision": "full", "cells": [
//!   {"kind": "gru", "reverse": false, "activations": ["HardSigmoid 0.2 0.5", "Tanh"], "clip": "3",
//!    "linear_before_reset": true}]}
//! ```
//!
//! `cells` is `[layers * directions]`. Floats are text, because JSON has no infinity. Files outlive releases:
//! whatever an older reader would get wrong needs a new version, and every version stays readable.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use ndarray::{Array, ArrayRef, CowArray, Dimension};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::catalog::{Catalog, LayerInfo, check_nonlinearity, kind};
use super::keyed::Container;
use super::number::Number;
use super::safetensors::Safetensors;
use super::source::{regular, system_error, within};
use super::{Options, Stored, activations};
use crate::error::refuse;
use crate::memory::{collect, mapped};
use crate::state_dict::{VARIANT, key};
use crate::weights::{self, Grid};
use crate::{Activation, Cell, Error, ErrorKind, Gru, Lstm, Real, Result, Simple, Weights};
use unpad_model::layers::Layers;

/// The entry of the metadata that marks a file as ours.
pub(super) const MARK: &str = "unpad";
const VERSION: u64 = 1;
/// The fields of each [`Grid`].
const GRIDS: [[&str; 2]; 2] =
    [["weight_ih_scale", "weight_ih_zero_point"], ["weight_hh_scale", "weight_hh_zero_point"]];

fn cell_to_json(cell: Cell, reverse: bool) -> Result<Value> {
    let (functions, clip, flag) = match cell {
        Cell::Simple(cell) => (vec![cell.activation], cell.clip, None),
        Cell::Lstm(cell) => {
            (vec![cell.gate, cell.candidate, cell.output], cell.clip, Some(("input_forget", cell.input_forget)))
        }
        Cell::Gru(cell) => {
            (vec![cell.gate, cell.candidate], cell.clip, Some(("linear_before_reset", cell.linear_before_reset)))
        }
        _ => refuse!(Unsupported, "{cell:?} cannot be saved."),
    };
    let functions: Vec<_> = functions.into_iter().map(activations::to_text).collect::<Result<_>>()?;
    let clip = clip.map(|clip| clip.to_string());
    let mut json = json!({"kind": kind(&cell), "reverse": reverse, "activations": functions, "clip": clip});
    if let Some((name, value)) = flag {
        json[name] = value.into();
    }
    Ok(json)
}

fn cell_from_json(json: &Value) -> Option<(Cell, bool)> {
    let functions = json["activations"].as_array()?.iter().map(|text| activations::from_text(text.as_str()?));
    let clip = match json.get("clip")? {
        Value::Null => None,
        clip => Some(clip.as_str()?.parse().ok()?),
    };
    let cell = match (json["kind"].as_str()?, &functions.collect::<Option<Vec<_>>>()?[..]) {
        ("rnn", &[activation]) => Cell::Simple(Simple { activation, clip }),
        ("gru", &[gate, candidate]) => {
            Cell::Gru(Gru { gate, candidate, clip, linear_before_reset: json["linear_before_reset"].as_bool()? })
        }
        ("lstm", &[gate, candidate, output]) => {
            Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget: json["input_forget"].as_bool()? })
        }
        _ => return None,
    };
    Some((cell, json["reverse"].as_bool()?))
}

/// An array's type, shape and little-endian bytes.
type Encoded = (Dtype, Vec<usize>, Vec<u8>);

fn encode<T: Real, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Encoded> {
    let values = array.iter().map(|value| value.into_f64());
    let (dtype, bytes) = if size_of::<T>() == 8 {
        (Dtype::F64, collect(values.map(f64::to_le_bytes))?.into_flattened())
    } else {
        (Dtype::F32, collect(values.map(|value| (value as f32).to_le_bytes()))?.into_flattened())
    };
    Ok((dtype, array.shape().to_vec(), bytes))
}

/// The whole file. Equal layers give equal bytes.
pub(super) fn to_bytes<T: Real>(stack: &Layers<T>, options: Options) -> Result<Vec<u8>> {
    let (mut arrays, mut cells) = (Vec::new(), Vec::new());
    for (index, weights) in stack.weights().iter().enumerate() {
        cells.push(cell_to_json(weights.cell, weights.reverse)?);
        let mut add = |field, array| arrays.push((key(field, index / stack.directions(), weights.reverse), array));
        add("weight_ih", encode(&weights.weight_ih)?);
        add("weight_hh", encode(&weights.weight_hh)?);
        for (field, array) in [
            ("bias_ih", weights.bias_ih.as_deref().map(encode)),
            ("bias_hh", weights.bias_hh.as_deref().map(encode)),
            ("weight_hr", weights.weight_hr.as_deref().map(encode)),
            ("peepholes", weights.peepholes.as_deref().map(encode)),
        ] {
            if let Some(array) = array {
                add(field, array?);
            }
        }
        if !weights::is_pytorchs(weights) {
            add(VARIANT, (Dtype::U8, vec![0], Vec::new()));
        }
        let grids =
            weights::grids(weights).into_iter().flatten().filter(|grid| grid.scale.len() == weights.weight_hh.nrows());
        for (grid, [scale, zero_point]) in grids.zip(GRIDS) {
            add(scale, encode(&grid.scale)?);
            let bytes = collect(grid.zero_point.iter().map(|value| value.cast_unsigned()))?;
            add(zero_point, (Dtype::I8, vec![bytes.len()], bytes));
        }
    }
    let json = json!({
        "version": VERSION,
        "batch_first": options.batch_first,
        "needs_state": stack.needs_state,
        "precision": options.precision.name(),
        "cells": cells,
    });
    let metadata = HashMap::from([(MARK.to_owned(), json.to_string())]);
    let views =
        arrays.iter().map(|(key, (dtype, shape, bytes))| Ok((key, TensorView::new(*dtype, shape.clone(), bytes)?)));
    let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(metadata)));
    bytes.map_err(|error| Error::new(ErrorKind::Unsupported, format!("the layer cannot be saved: {error}.")))
}

/// Writes beside `path`, then renames, so that `path` holds either the old file or the new.
pub(super) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // Through a link, and with the old file's permissions, as writing in place would be.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(system_error)?;
    let old = fs::metadata(&path).ok();
    old.as_ref().map_or(Ok(()), regular)?;
    let write = || {
        let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |new| File::create_new(new))?;
        old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().map_err(system_error)
}

/// A file with [`MARK`] in its metadata.
pub(super) struct Saved<'a>(pub Safetensors<'a>);

/// The arrays of a [`Saved`] file that no layer has claimed yet.
struct Unread<'s, 'a> {
    file: &'s mut Safetensors<'a>,
    keys: BTreeSet<String>,
    is_f64: bool,
}

impl Unread<'_, '_> {
    fn optional<D: Dimension>(&mut self, key: &str) -> Result<Option<Array<f64, D>>> {
        if !self.keys.remove(key) {
            return Ok(None);
        }
        let tensor = self.file.tensor(key).map_err(|error| within(key, error))?;
        let tensor = if key.contains("zero_point") { tensor } else { tensor.floats().map_err(|e| within(key, e))? };
        self.is_f64 |= tensor.number == Number::F64;
        let Ok(array) = tensor.values.into_owned().into_dimensionality() else {
            refuse!(Format, "{key} has the wrong number of axes.");
        };
        Ok(Some(array))
    }

    fn required<D: Dimension>(&mut self, key: &str) -> Result<Array<f64, D>> {
        self.optional(key)?.ok_or_else(|| Error::new(ErrorKind::Format, format!("{key} is missing from the file.")))
    }

    fn weights(&mut self, cell: Cell, layer: usize, reverse: bool) -> Result<Weights<'static, f64>> {
        let key = |field| key(field, layer, reverse);
        self.keys.remove(&key(VARIANT));
        let mut weights = Weights::new(cell, self.required(&key("weight_ih"))?, self.required(&key("weight_hh"))?);
        weights.reverse = reverse;
        weights.bias_ih = self.optional(&key("bias_ih"))?.map(CowArray::from);
        weights.bias_hh = self.optional(&key("bias_hh"))?.map(CowArray::from);
        weights.weight_hr = self.optional(&key("weight_hr"))?.map(CowArray::from);
        weights.peepholes = self.optional(&key("peepholes"))?.map(CowArray::from);

        if self.keys.contains(&key(GRIDS[0][0])) {
            let rows = weights.weight_hh.nrows();
            let [input, recurrent] = GRIDS.map(|[scale, zero_point]| {
                let grid = Grid {
                    scale: mapped(self.required(&key(scale))?.view(), |value| value as f32)?,
                    zero_point: mapped(self.required(&key(zero_point))?.view(), |value| value as i8)?,
                };
                if grid.scale.len() != rows || grid.zero_point.len() != rows {
                    refuse!(Format, "{} and {} must have {rows} entries each.", key(scale), key(zero_point));
                }
                Ok(grid)
            });
            weights::set_grids(&mut weights, [input?, recurrent?]);
        }
        Ok(weights)
    }
}

impl Catalog for Saved<'_> {
    fn names(&self) -> Vec<String> {
        vec![String::new()]
    }

    fn sought(&self) -> &'static str {
        "saved layer"
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        Ok(LayerInfo::of("", &self.read(index, None)?.stack))
    }

    fn read(&mut self, _: usize, nonlinearity: Option<Activation>) -> Result<Stored> {
        let json: Value = self.0.metadata(MARK).and_then(|text| text.parse().ok()).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            refuse!(
                Unsupported,
                "it has format version {version}, but this unpad reads up to {VERSION}. Upgrade unpad."
            );
        }
        let parse = || {
            let cells = json["cells"].as_array()?.iter().map(cell_from_json).collect::<Option<Vec<_>>>()?;
            let (batch_first, needs_state) = (json["batch_first"].as_bool()?, json["needs_state"].as_bool()?);
            let precision = unpad_model::precision::PRECISIONS
                .into_iter()
                .find(|precision| json["precision"] == precision.name())?;
            (json["version"] == VERSION).then_some((cells, needs_state, Options { batch_first, precision }))
        };
        let Some((cells, needs_state, options)) = parse() else {
            refuse!(Format, "the {MARK:?} entry of its metadata is corrupt.")
        };

        let directions = if matches!(cells[..], [(_, false), (_, true), ..]) { 2 } else { 1 };
        let mut unread = Unread { keys: self.0.keys().into_iter().collect(), file: &mut self.0, is_f64: false };
        let weights =
            cells.iter().enumerate().map(|(at, &(cell, reverse))| unread.weights(cell, at / directions, reverse));
        let mut stack = Layers::new(weights.collect::<Result<_>>()?)?;
        stack.needs_state = needs_state;
        if let Some(stray) = unread.keys.first() {
            refuse!(Format, "it holds {stray}, which is no part of the layer that its metadata describes.");
        }
        check_nonlinearity(&stack, nonlinearity)?;
        Ok(Stored { stack, options, is_f64: unread.is_f64 })
    }
}
