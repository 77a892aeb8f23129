//! [`unpad`]'s sequence operators and ragged recurrent cells on NVIDIA GPUs.
//!
//! Building needs no CUDA. The driver, NVRTC and cuBLAS are loaded when they are first used, and each kernel is
//! compiled once in a process. **This crate has only run under emulation, never on a GPU.**
//!
//! ```no_run
//! use unpad::{Cell, Layout, Stack, Weights, ndarray::Array};
//! use unpad_cuda::{DType, Gpu, Rnn};
//!
//! let gpu = Gpu::new(0)?;
//! let (weight_ih, weight_hh) = (Array::from_elem((3 * 8, 4), 0.1f32), Array::from_elem((3 * 8, 8), 0.1));
//! let rnn = Rnn::new(&gpu, &Stack::new(vec![Weights::new(Cell::gru(), weight_ih, weight_hh)])?, DType::F32)?;
//!
//! let input = gpu.upload(&Array::<f32, _>::ones((7, 4)))?;
//! let (output, _state) = rnn.run(&gpu, &input, &Layout::concatenated(&[2, 5])?, None)?;
//! assert_eq!(gpu.download::<f32>(&output)?.shape(), [7, 8]);
//! # Ok::<(), unpad::Error>(())
//! ```

mod driver;
mod gpu;
mod kernel;
mod operators;
mod plan;
mod rnn;
mod rows;
mod scan;
mod sequence_rnn;
mod sweep;
mod tensor;

pub use gpu::{Gpu, Paths};
pub use rnn::{Rnn, State, Weights};
pub use scan::{Scan, ScanGradients, ScanInputs, ScanOutput};
pub use sequence_rnn::{SequenceRnn, SequenceRnnOutput, SequenceRnnWeights};
pub use tensor::{DType, Tensor, Value};
