//! Layers from files and from ONNX's arrays, and back.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use unpad::{AnyRnn, Attribute, OnnxArrays, Real};
use unpad_formats::{Contents, Entry, File};

use crate::convert::{self, AnyArray, is_f64, ranked, read, read_optional, released};
use crate::errors::worded;
use crate::rnn::{Rnn, Typed, either};

/// A file's content, or its path as a string.
#[derive(FromPyObject)]
pub enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

impl Source {
    fn file(&self) -> File<'_> {
        match self {
            Self::Bytes(bytes) => File::Bytes(bytes),
            Self::Path(path) => File::Path(path),
        }
    }
}

#[pyfunction]
pub fn load(py: Python, source: Source, name: Option<&str>, nonlinearity: Option<&str>) -> PyResult<Rnn> {
    let activation = convert::nonlinearity(nonlinearity)?;
    let load = || match &source {
        Source::Bytes(bytes) => AnyRnn::from_bytes(bytes, name, activation),
        Source::Path(path) => AnyRnn::load(path, name, activation),
    };
    Ok(Rnn::from(match released(py, load)? {
        AnyRnn::F32(rnn) => Typed::F32(rnn),
        AnyRnn::F64(rnn) => Typed::F64(rnn),
        _ => unreachable!("the crates have one version"),
    }))
}

#[pyfunction]
pub fn looks_recurrent(key: &str) -> bool {
    unpad_formats::looks_recurrent(key)
}

#[pyfunction]
pub fn save(py: Python, rnn: &Rnn, path: PathBuf) -> PyResult<()> {
    released(py, || either!(&rnn.own, rnn => rnn.save(path)))
}

#[pyfunction]
pub fn to_bytes<'py>(py: Python<'py>, rnn: &Rnn) -> PyResult<Bound<'py, PyBytes>> {
    let bytes = released(py, || either!(&rnn.own, rnn => rnn.to_bytes()))?;
    PyBytes::new_with(py, bytes.len(), |copy| {
        copy.copy_from_slice(&bytes);
        Ok(())
    })
}

/// The fields of Python's `LayerInfo`.
type LayerInfo = (String, &'static str, usize, usize, usize, usize, bool);

fn fields(of: unpad::LayerInfo) -> LayerInfo {
    (of.name, of.cell, of.input_size, of.hidden_size, of.directions * of.state_size, of.layers, of.directions == 2)
}

#[pyfunction]
pub fn list_layers(py: Python, source: Source) -> PyResult<Vec<LayerInfo>> {
    Ok(released(py, || source.file().list())?.into_iter().map(fields).collect())
}

/// `(name, keys or nodes, sizes, why it is refused)`, with one of the last two.
type Inspected = (String, Vec<String>, Option<LayerInfo>, Option<String>);

/// `(format, layers, why there is none)`
#[pyfunction]
pub fn inspect(py: Python, source: Source) -> PyResult<(&'static str, Vec<Inspected>, Option<String>)> {
    let Contents { format, entries, absence } = released(py, || source.file().inspect())?;
    let inspected = |Entry { name, parts, info }| match info {
        Ok(info) => (name, parts, Some(fields(info)), None),
        Err(error) => (name, parts, None, Some(worded(&error))),
    };
    Ok((format, entries.into_iter().map(inspected).collect(), absence))
}

/// The first variant that a Python value fits.
#[derive(FromPyObject)]
pub enum AttributeValue {
    Int(i64),
    Float(f32),
    String(String),
    Floats(Vec<f32>),
    Strings(Vec<String>),
}

impl From<&AttributeValue> for Attribute {
    fn from(value: &AttributeValue) -> Self {
        match value {
            AttributeValue::Int(value) => Self::Int(*value),
            AttributeValue::Float(value) => Self::Float(*value),
            AttributeValue::String(value) => Self::String(value.clone()),
            AttributeValue::Floats(values) => Self::Floats(values.clone()),
            AttributeValue::Strings(values) => Self::Strings(values.clone()),
        }
    }
}

/// `(W, R, B, P)`
type Arrays<'py> = (AnyArray<'py>, AnyArray<'py>, Option<AnyArray<'py>>, Option<AnyArray<'py>>);

fn onnx_layer<T: Real + numpy::Element>(
    py: Python,
    op_type: &str,
    (w, r, b, p): &Arrays,
    attributes: &[(&str, Attribute)],
) -> PyResult<unpad::Rnn<T>> {
    let (w, r, b, p) = (read(w)?, read(r)?, read_optional(b)?, read_optional(p)?);
    let arrays = OnnxArrays {
        w: ranked("W", w.as_array())?,
        r: ranked("R", r.as_array())?,
        b: b.as_ref().map(|b| ranked("B", b.as_array())).transpose()?,
        p: p.as_ref().map(|p| ranked("P", p.as_array())).transpose()?,
    };
    released(py, || unpad::Rnn::from_onnx_arrays(op_type, arrays, attributes))
}

#[pyfunction]
pub fn from_onnx_arrays(
    py: Python,
    op_type: &str,
    arrays: Arrays,
    attributes: Vec<(String, AttributeValue)>,
) -> PyResult<Rnn> {
    let attributes = Vec::from_iter(attributes.iter().map(|(name, value)| (name.as_str(), value.into())));
    Ok(Rnn::from(if is_f64(&arrays.0) {
        Typed::F64(onnx_layer(py, op_type, &arrays, &attributes)?)
    } else {
        Typed::F32(onnx_layer(py, op_type, &arrays, &attributes)?)
    }))
}
