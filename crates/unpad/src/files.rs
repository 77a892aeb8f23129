//! Layers from files, and back.

use std::path::Path;
use std::sync::Arc;

use unpad_formats::{Attribute, File, LayerInfo, OnnxArrays, Options, Stored};

use crate::{Activation, Real, Result, Rnn, Stack};

/// The recurrent layers and stacks that [`Rnn::load`] can read from this file.
///
/// A layer that would be refused is left out. If that leaves none of them, the error says why.
pub fn list_layers(path: impl AsRef<Path>) -> Result<Vec<LayerInfo>> {
    File::Path(path.as_ref()).list()
}

fn prepared<T: Real>(stored: Stored) -> Result<Rnn<T>> {
    let layers = stored.layers.cast()?;
    let Options { batch_first, precision } = stored.options;
    drop(stored);
    Rnn::packed(Arc::new(Stack { layers }), precision, batch_first)
}

impl<T: Real> Rnn<T> {
    /// Reads a layer or stack from safetensors, `.npz`, a PyTorch checkpoint, an index of shards or ONNX, told apart
    /// by their content. The weights are converted to `T`. Pickled code is never run.
    ///
    /// `name` is one from [`list_layers`], an end of one that fits no other, or that of a node inside an ONNX stack.
    /// A file with one layer needs none. PyTorch's weights do not say which activation a one-gate cell has, so that
    /// cell needs `nonlinearity`, unless its module is pickled whole.
    pub fn load(path: impl AsRef<Path>, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        prepared(File::Path(path.as_ref()).load(name, nonlinearity)?)
    }

    /// As [`Rnn::load`], from the content of a file. External data and other shards cannot be found here.
    pub fn from_bytes(bytes: &[u8], name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        prepared(File::Bytes(bytes).load(name, nonlinearity)?)
    }

    /// The layer of an ONNX node whose `op_type` is `"LSTM"`, `"GRU"` or `"RNN"`.
    ///
    /// `attributes` have ONNX's names, meanings and defaults. An unknown one is refused.
    pub fn from_onnx_arrays(op_type: &str, arrays: OnnxArrays<T>, attributes: &[(&str, Attribute)]) -> Result<Self> {
        let (layers, options) = unpad_formats::from_onnx_arrays(op_type, &arrays, attributes)?;
        Self::packed(Arc::new(Stack { layers }), options.precision, options.batch_first)
    }

    /// Writes safetensors with PyTorch's keys, from which [`Rnn::load`] gets the same layer back, bit for bit.
    /// If it fails, whatever was at `path` stays whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        unpad_formats::save(path.as_ref(), &self.stack().layers, self.options())
    }

    /// The content of the file that [`Rnn::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        unpad_formats::to_bytes(&self.stack().layers, self.options())
    }

    fn options(&self) -> Options {
        Options { batch_first: self.is_batch_first(), precision: self.precision() }
    }
}

/// A layer in the type that its file asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyRnn {
    /// The file has its weights in 32 bits or fewer.
    F32(Rnn<f32>),
    /// The file has them in f64.
    F64(Rnn<f64>),
}

impl AnyRnn {
    /// As [`Rnn::load`].
    pub fn load(path: impl AsRef<Path>, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        Self::new(File::Path(path.as_ref()).load(name, nonlinearity)?)
    }

    /// As [`Rnn::from_bytes`].
    pub fn from_bytes(bytes: &[u8], name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Self> {
        Self::new(File::Bytes(bytes).load(name, nonlinearity)?)
    }

    fn new(stored: Stored) -> Result<Self> {
        if stored.is_f64 { prepared(stored).map(Self::F64) } else { prepared(stored).map(Self::F32) }
    }
}
