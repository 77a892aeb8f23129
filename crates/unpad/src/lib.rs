//! Recurrent networks on batches of sequences of different lengths, without computing padding.
//!
//! An [`Rnn`] is a prepared stack of RNN, LSTM or GRU layers. A [`Layout`] holds a batch's lengths and says where its
//! rows are: padded, ragged or packed. Lengths come in any order, and results are in the caller's order.
//!
//! ```
//! use unpad::ndarray::{ArrayD, array};
//! use unpad::{Activation, Batch, Layout, Rnn};
//!
//! // A relu cell of one unit, with both weights 1, adds its inputs up.
//! let one = ArrayD::<f32>::ones(vec![1, 1]);
//! let rnn = Rnn::from_state_dict([("weight_ih_l0", &one), ("weight_hh_l0", &one)], "", Some(Activation::Relu))?;
//!
//! // Two sequences, end to end: [1] and [2, 3, 4].
//! let values = array![[1.0f32], [2.0], [3.0], [4.0]];
//! let layout = Layout::concatenated(&[1, 3])?;
//! let output = rnn.run(Batch::new(&values, &layout), None)?;
//!
//! assert_eq!(output.values, array![[1.0], [2.0], [5.0], [9.0]]);
//! assert_eq!(output.state.h, array![[[1.0], [9.0]]]);
//! # Ok::<(), unpad::Error>(())
//! ```
//!
//! To train, see [`Stack::record`]. To serve live sequences, see [`Streams`].

#![forbid(unsafe_code)]

mod context;
mod engine;
mod files;
#[cfg(doctest)]
mod manual;
mod operators;
mod stack;

pub use context::{Context, Host, num_threads, set_num_threads, with_host, with_interrupt, with_num_threads};
pub use engine::{
    Batch, EmbeddedRnn, Gradients, InPlace, Output, Plan, Rnn, Scan, ScanGradients, ScanInputs, SequenceRnn,
    SequenceRnnOutput, SequenceRnnWeights, State, StreamId, Streams, Tape, TapeView, bf16_level, simd_level,
};
pub use files::{AnyRnn, list_layers};
pub use operators::{
    Padding, Table, embedding, embedding_into, pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence,
    rearrange, rearrange_into, rearranged_shape, reverse_sequence, reverse_sequence_into, unpack_sequence,
    unpad_sequence,
};
pub use stack::Stack;
pub use unpad_formats::{Attribute, LayerInfo, OnnxArrays};
pub use unpad_model::{
    Activation, Cell, Element, EmbeddingOptions, Error, ErrorKind, Form, Function, Gru, Integer, Layout, Lstm, Matrix,
    Precision, Program, ProgramBuilder, Real, Result, Row, Simple, Weights,
};
use unpad_model::{error, memory, weights};
pub use {half, ndarray};
