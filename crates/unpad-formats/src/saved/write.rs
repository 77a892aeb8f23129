//! A layer as the bytes of a saved file.

use std::collections::HashMap;

use ndarray::{ArrayRef, Dimension};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use unpad_model::layers::{InitialState, Layers};
use unpad_model::memory::collect;
use unpad_model::weights::{self, key};
use unpad_model::{Cell, Error, ErrorKind, Real, Result, Weights};

use super::description::{Description, Direction};
use super::{MARK, STATES, grid_fields, program};
use crate::Options;
use crate::state_dict::{VARIANT, is_pytorchs_field};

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

/// Whether a module of PyTorch's computes the same from these arrays.
fn is_pytorchs<T: Real>(weights: &Weights<T>) -> bool {
    use unpad_model::Activation::{Relu, Tanh};
    [Cell::lstm(), Cell::gru(), Cell::simple(Tanh), Cell::simple(Relu)].contains(&weights.cell)
        && weights::arrays(weights).all(|(field, _)| is_pytorchs_field(field))
}

/// What a direction of a built-in cell has in a file besides its parameters, by field.
fn extras<T: Real>(weights: &Weights<T>, is_variant: bool) -> Result<Vec<(String, Encoded)>> {
    let mut fields = Vec::new();
    if is_variant {
        fields.push((VARIANT.to_owned(), (Dtype::U8, vec![0], Vec::new())));
    }
    let grids = weights::grids(weights).into_iter().flatten();
    for (grid, [scale, zero_point]) in grids.zip(grid_fields()) {
        if grid.scale.len() == weights.weight_hh.nrows() {
            let bytes = collect(grid.zero_point.iter().map(|value| value.cast_unsigned()))?;
            fields.push((scale, encode(&grid.scale)?));
            fields.push((zero_point, (Dtype::I8, vec![bytes.len()], bytes)));
        }
    }
    Ok(fields)
}

/// The content of a saved file. Equal layers give equal bytes.
pub fn to_bytes<T: Real>(layers: &Layers<T>, options: Options) -> Result<Vec<u8>> {
    let mut description = Description {
        version: 0,
        batch_first: options.batch_first,
        precision: options.precision.name().to_owned(),
        needs_state: matches!(layers.initial_state(), InitialState::Unknown),
        stored_state: matches!(layers.initial_state(), InitialState::Stored(_)),
        cells: Vec::new(),
        program: layers.own_program().map(unpad_model::program::description).cloned(),
    };
    let mut arrays = Vec::new();
    if let Some(own) = &description.program {
        program::check_size(own)?;
        for (index, (name, array)) in layers.parameters(0).enumerate() {
            arrays.push((program::key(index, name), encode(&array)?));
        }
    }
    for (index, weights) in layers.weights().iter().enumerate() {
        description.cells.push(Direction::new(weights.cell, weights.reverse)?);
        let key = |field: &str| key(field, index / layers.directions(), weights.reverse);
        for (name, array) in layers.parameters(index) {
            arrays.push((key(name), encode(&array)?));
        }
        let extras = extras(weights, description.stored_state || !is_pytorchs(weights))?;
        arrays.extend(extras.into_iter().map(|(field, array)| (key(&field), array)));
    }
    if let InitialState::Stored(states) = layers.initial_state() {
        for (name, state) in STATES.into_iter().zip(states) {
            arrays.push((name.to_owned(), encode(state)?));
        }
    }
    description.version = description.oldest_version();
    serialise(&arrays, &description)
}

fn serialise(arrays: &[(String, Encoded)], description: &Description) -> Result<Vec<u8>> {
    let metadata = HashMap::from([(MARK.to_owned(), description.to_json())]);
    let views =
        arrays.iter().map(|(key, (dtype, shape, bytes))| Ok((key, TensorView::new(*dtype, shape.clone(), bytes)?)));
    let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(metadata)));
    bytes.map_err(|error| Error::new(ErrorKind::Unsupported, format!("the layer cannot be saved: {error}.")))
}
