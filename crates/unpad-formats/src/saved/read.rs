//! The layer in a saved file.

use std::collections::BTreeSet;

use ndarray::{Array, Dimension};
use unpad_model::error::{refuse, within};
use unpad_model::layers::{InitialState, Layers};
use unpad_model::memory::mapped;
use unpad_model::precision::PRECISIONS;
use unpad_model::program::{Description as ProgramDescription, from_description};
use unpad_model::weights::{self, Grid, key};
use unpad_model::{Activation, Error, ErrorKind, Result, Weights};

use super::description::{Description, Direction, corrupt};
use super::{MARK, STATES, grid_fields, program};
use crate::catalog::{Catalog, LayerInfo, check_nonlinearity};
use crate::keyed::Container;
use crate::number::Number;
use crate::safetensors::Safetensors;
use crate::state_dict::{GRID, VARIANT};
use crate::{Options, Stored};

/// A file with [`MARK`] in its metadata.
pub(crate) struct Saved<'a>(pub Safetensors<'a>);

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
        let tensor = if key.contains(GRID[1]) { tensor } else { tensor.floats().map_err(|e| within(key, e))? };
        self.is_f64 |= tensor.number == Number::F64;
        let Ok(array) = tensor.values.into_owned().into_dimensionality() else {
            refuse!(Format, "{key} has the wrong number of axes.");
        };
        Ok(Some(array))
    }

    fn required<D: Dimension>(&mut self, key: &str) -> Result<Array<f64, D>> {
        self.optional(key)?.ok_or_else(|| Error::new(ErrorKind::Format, format!("{key} is missing from the file.")))
    }

    fn grid(&mut self, [scale, zero_point]: [String; 2], rows: usize) -> Result<Grid> {
        let grid = Grid {
            scale: mapped(self.required(&scale)?.view(), |value| value as f32)?,
            zero_point: mapped(self.required(&zero_point)?.view(), |value| value as i8)?,
        };
        if grid.scale.len() != rows || grid.zero_point.len() != rows {
            refuse!(Format, "{scale} and {zero_point} must have {rows} entries each.");
        }
        Ok(grid)
    }

    fn weights(&mut self, direction: &Direction, layer: usize) -> Result<Weights<'static, f64>> {
        let key = |field: &str| key(field, layer, direction.is_reverse());
        self.keys.remove(&key(VARIANT));
        let mut take = |field: &str| Ok(self.optional(&key(field))?.map(Into::into));
        let weights = weights::from_arrays(direction.cell()?, &key, &mut take);
        let mut weights = weights.map_err(|error| match error.kind() {
            ErrorKind::Weights => Error::new(ErrorKind::Format, error.to_string()),
            _ => error,
        })?;
        weights.reverse = direction.is_reverse();

        let [input, recurrent] = grid_fields().map(|fields| fields.map(|field| key(&field)));
        if self.keys.contains(&input[0]) {
            let rows = weights.weight_hh.nrows();
            weights::set_grids(&mut weights, [self.grid(input, rows)?, self.grid(recurrent, rows)?]);
        }
        Ok(weights)
    }

    fn own_cell(&mut self, described: ProgramDescription) -> Result<Layers<'static, f64>> {
        // The arrays first: the limits follow from their sizes, and preparing the program takes memory.
        let mut arrays = Vec::new();
        for (index, parameter) in described.parameters.iter().enumerate() {
            let key = program::key(index, &parameter.name);
            let array = self.required(&key)?;
            weights::check_shape(Some(array.shape()), &parameter.shape, || key)?;
            arrays.push(array.into());
        }
        program::check_size(&described)?;
        let layers = from_description(described).and_then(|program| Layers::from_program(program, arrays));
        layers.map_err(|error| Error::new(ErrorKind::Format, format!("its program is refused: {error}")))
    }

    fn built_in(&mut self, cells: &[Direction]) -> Result<Layers<'static, f64>> {
        let is_bidirectional = matches!(cells, [first, second, ..] if !first.is_reverse() && second.is_reverse());
        let directions = 1 + usize::from(is_bidirectional);
        let weights = cells.iter().enumerate().map(|(index, cell)| self.weights(cell, index / directions));
        Layers::new(weights.collect::<Result<_>>()?)
    }

    fn layers(&mut self, description: Description) -> Result<Layers<'static, f64>> {
        let layers = match description.program {
            None => self.built_in(&description.cells)?,
            Some(own) if description.cells.is_empty() => self.own_cell(own)?,
            Some(_) => return Err(corrupt("it has both cells and a program")),
        };
        let initial_state = match (description.stored_state, description.needs_state) {
            (false, false) => InitialState::Zero,
            (false, true) => InitialState::Unknown,
            (true, false) => {
                let names = &STATES[..1 + usize::from(layers.is_lstm())];
                InitialState::Stored(names.iter().map(|name| self.required(name)).collect::<Result<_>>()?)
            }
            (true, true) => return Err(corrupt("it both has an initial state and lacks it")),
        };
        layers.with_initial_state(initial_state)
    }
}

impl Catalog for Saved<'_> {
    fn format(&self) -> &'static str {
        "saved layer"
    }

    fn names(&self) -> Vec<String> {
        vec![String::new()]
    }

    fn absence(&self) -> String {
        unreachable!("it always has a name")
    }

    fn parts(&self, _: usize) -> Vec<String> {
        Vec::from_iter(BTreeSet::from_iter(self.0.keys()))
    }

    fn describe(&mut self, index: usize) -> Result<LayerInfo> {
        Ok(LayerInfo::of("", &self.read(index, None)?.layers))
    }

    fn read(&mut self, _: usize, nonlinearity: Option<Activation>) -> Result<Stored> {
        let description = Description::from_json(self.0.metadata(MARK).unwrap_or_default())?;
        let Some(precision) = PRECISIONS.into_iter().find(|precision| precision.name() == description.precision) else {
            return Err(corrupt(format_args!("{:?} is no precision", description.precision)));
        };
        let options = Options { batch_first: description.batch_first, precision };
        let mut unread = Unread { keys: self.0.keys().into_iter().collect(), file: &mut self.0, is_f64: false };
        let layers = unread.layers(description)?;
        if let Some(stray) = unread.keys.first() {
            refuse!(Format, "it holds {stray}, which is no part of the layer that its metadata describes.");
        }
        check_nonlinearity(&layers, nonlinearity)?;
        Ok(Stored { layers, options, is_f64: unread.is_f64 })
    }
}
