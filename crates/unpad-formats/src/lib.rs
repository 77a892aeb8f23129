//! Files to cells and arrays, and back, for [`unpad`](https://docs.rs/unpad). It knows no engine.
//!
//! A file's first bytes tell its format, whose reader gives a catalog of the layers in it. Reading one gives a
//! [`Stored`], in f64 whatever the file has. Only the types that `unpad` publishes are a stable interface.

#![forbid(unsafe_code)]

mod activations;
mod archive;
mod catalog;
mod detect;
mod keyed;
mod npz;
mod number;
mod onnx;
mod safetensors;
mod saved;
mod shards;
mod source;
mod state_dict;
mod torch;

use std::path::Path;

use unpad_model::error::within;
use unpad_model::layers::Layers;
use unpad_model::{Activation, Precision, Real, Result};

use self::catalog::Catalog;
pub use self::catalog::{Contents, Entry, LayerInfo};
pub use self::onnx::{Attribute, OnnxArrays, Operator, Quantisation, from_onnx_arrays};
pub use self::saved::to_bytes;
use self::source::Source;
pub use self::state_dict::{from_state_dict, looks_recurrent};

/// What a file says about a layer besides its cells and arrays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// States have the batch as their first axis.
    pub batch_first: bool,
    /// How the matrices are to be kept.
    pub precision: Precision,
}

/// A layer or stack as read from a file.
#[derive(Debug)]
pub struct Stored {
    /// Its cells, weights and initial state.
    pub layers: Layers<'static, f64>,
    /// How it is to run.
    pub options: Options,
    /// Whether the file has its weights in f64.
    pub is_f64: bool,
}

/// A model file to read.
#[derive(Clone, Copy, Debug)]
pub enum File<'a> {
    /// On disk, where its shards or external data may lie beside it.
    Path(&'a Path),
    /// Its content.
    Bytes(&'a [u8]),
}

impl File<'_> {
    fn with_catalog<R>(self, use_catalog: impl FnOnce(&mut dyn Catalog) -> Result<R>) -> Result<R> {
        match self {
            Self::Path(path) => Source::open(path)
                .and_then(|source| detect::with_catalog(source, Some(path), use_catalog))
                .map_err(|error| within(path.display(), error)),
            Self::Bytes(bytes) => detect::with_catalog(Source::of_bytes(bytes), None, use_catalog)
                .map_err(|error| within("the given bytes", error)),
        }
    }

    /// The layers that load. If there are layers and none does, the first one's error.
    pub fn list(self) -> Result<Vec<LayerInfo>> {
        self.with_catalog(|catalog| catalog.list())
    }

    /// Every layer, whether or not it loads, or why there is none.
    pub fn inspect(self) -> Result<Contents> {
        self.with_catalog(|catalog| Ok(catalog.contents()))
    }

    /// The layer with this `name`, or the only one. `nonlinearity` is the activation of a one-gate cell.
    pub fn load(self, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Stored> {
        self.with_catalog(|catalog| catalog.load(name, nonlinearity))
    }
}

/// Writes [`to_bytes`] to `path`. If it fails, whatever was there stays whole.
pub fn save<T: Real>(path: &Path, layers: &Layers<T>, options: Options) -> Result<()> {
    let saved = to_bytes(layers, options).and_then(|bytes| source::replace(path, &bytes));
    saved.map_err(|error| within(path.display(), error))
}
