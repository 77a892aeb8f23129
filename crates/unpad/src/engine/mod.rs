//! From a caller's arrays to the kernels' time loop: checks, conversions, and the loop over layers.

mod backward;
mod batch;
mod embedded;
mod in_place;
mod layers;
mod plan;
mod rnn;
mod scan;
mod sequence_rnn;
mod staging;
mod state;
mod streams;
mod tape;
mod train;

pub use backward::Gradients;
pub use batch::Batch;
pub use embedded::EmbeddedRnn;
pub use in_place::InPlace;
pub use plan::Plan;
pub use rnn::{Output, Rnn};
pub use scan::{Scan, ScanGradients, ScanInputs};
pub use sequence_rnn::{SequenceRnn, SequenceRnnOutput, SequenceRnnWeights};
pub use state::State;
pub use streams::{StreamId, Streams};
pub use tape::{Tape, TapeView};

use crate::{Error, ErrorKind, Result};

/// The instruction set that the kernels use: `"avx512"`, `"avx2"`, `"neon"` or `"portable"`.
///
/// It is the best that the CPU has, unless the environment variable `UNPAD_SIMD` names another when it is first
/// needed. A name that this CPU cannot run is an error, here and wherever a layer is prepared or run.
pub fn simd_level() -> Result<&'static str> {
    unpad_kernels::level().map(|level| level.name()).map_err(|message| Error::new(ErrorKind::Argument, message))
}

/// What multiplies in [`Precision::FastBf16`](crate::Precision::FastBf16): `"amx"`, `"avx512-bf16"`, or `"ordinary"`
/// instructions, which round the same numbers and are no faster than `f32`. It fails as [`simd_level`] does.
pub fn bf16_level() -> Result<&'static str> {
    simd_level().map(|_| unpad_kernels::bf16_level())
}
