//! Layers from files, and back.
//!
//! A [`Source`](source::Source) is told apart by [`detect`], which gives a [`Catalog`](catalog::Catalog) of the
//! layers in it. Reading one gives a [`Stored`], in f64 whatever the file has.

mod activations;
mod archive;
mod catalog;
mod detect;
mod keyed;
mod npz;
mod number;
mod onnx;
mod pickle;
mod safetensors;
mod saved;
mod source;
mod torch;

use std::path::Path;
use std::sync::Arc;

use self::catalog::Catalog;
pub use self::catalog::LayerInfo;
use self::onnx::Operator;
pub use self::onnx::{Attribute, OnnxArrays};
use self::source::{Source, within};
use crate::{Activation, Precision, Real, Result, Rnn, Stack};
use unpad_model::layers::Layers;

fn in_file<R>(path: &Path, use_catalog: impl FnOnce(&mut dyn Catalog) -> Result<R>) -> Result<R> {
    let result = Source::open(path).and_then(|source| detect::with_catalog(source, Some(path), use_catalog));
    result.map_err(|error| within(path.display(), error))
}

/// The recurrent layers and stacks that [`Rnn::load`] can read from this file.
///
/// A layer that would be refused is left out. If that leaves none of them, the error says why.
pub fn list_layers(path: impl AsRef<Path>) -> Result<Vec<LayerInfo>> {
    in_file(path.as_ref(), |catalog| catalog.list())
}

/// What a file says about a layer besides its weights.
#[derive(Clone, Copy, Debug, Default)]
struct Options {
    batch_first: bool,
    precision: Precision,
}

/// A layer as read from a file, for bindings that let the file choose the type.
#[doc(hidden)]
#[derive(Debug)]
pub struct Stored {
    stack: Layers<'static, f64>,
    options: Options,
    is_f64: bool,
}

#[allow(missing_docs, reason = "each is the first half of the method of Rnn with its name")]
impl Stored {
    fn new(stack: Layers<'static, f64>, is_f64: bool) -> Self {
        Self { stack, options: Options::default(), is_f64 }
    }

    pub fn load(path: &Path, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        in_file(path, |catalog| catalog.load(name, nonlinearity))
    }

    pub fn from_bytes(bytes: &[u8], name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        let stored = detect::with_catalog(Source::of_bytes(bytes), None, |catalog| catalog.load(name, nonlinearity));
        stored.map_err(|error| within("the given bytes", error))
    }

    /// Whether the file has its weights in f64.
    pub fn is_f64(&self) -> bool {
        self.is_f64
    }

    pub fn into_rnn<T: Real>(self) -> Result<Rnn<T>> {
        let (stack, Options { batch_first, precision }) = (self.stack.cast()?, self.options);
        drop(self);
        Rnn::packed(Arc::new(Stack { layers: stack }), precision, batch_first)
    }
}

impl<T: Real> Rnn<T> {
    /// Reads a layer or stack from safetensors, `.npz`, a PyTorch checkpoint or ONNX, told apart by their content.
    /// The weights are converted to `T`. Pickled code is never run.
    ///
    /// `name` is one from [`list_layers`], or an end of one that fits no other. A file with one layer needs none.
    /// PyTorch's weights do not say which activation a one-gate cell has, so that cell needs `nonlinearity`.
    pub fn load(path: impl AsRef<Path>, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        Stored::load(path.as_ref(), name, nonlinearity)?.into_rnn()
    }

    /// As [`Rnn::load`], from the content of a file. An ONNX model cannot have external data here.
    pub fn from_bytes(bytes: &[u8], name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        Stored::from_bytes(bytes, name, nonlinearity)?.into_rnn()
    }

    /// The layer of an ONNX node whose `op_type` is `"LSTM"`, `"GRU"` or `"RNN"`.
    ///
    /// `attributes` have ONNX's names, meanings and defaults. An unknown one is refused.
    pub fn from_onnx_arrays(op_type: &str, arrays: OnnxArrays<T>, attributes: &[(&str, Attribute)]) -> Result<Self> {
        let operator = Operator::new(op_type, attributes)?;
        Self::packed(Arc::new(Stack::new(operator.weights(&arrays)?)?), Precision::Full, operator.batch_first)
    }

    /// Writes safetensors with PyTorch's keys, from which [`Rnn::load`] gets the same layer back, bit for bit.
    /// If it fails, whatever was at `path` stays whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.to_bytes().and_then(|bytes| saved::replace(path, &bytes)).map_err(|error| within(path.display(), error))
    }

    /// The content of the file that [`Rnn::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        saved::to_bytes(
            &self.stack().layers,
            Options { batch_first: self.is_batch_first(), precision: self.precision() },
        )
    }
}
