//! The CPU engine behind [`unpad`](https://docs.rs/unpad), and all of its `unsafe`.
//!
//! This crate is not a stable interface. Its functions are safe to call, but they panic on arguments
//! that do not fit each other: `unpad` checks what users pass, and words the errors.

#[macro_use]
mod unrolled;

mod activation;
mod buffer;
mod context;
mod direction;
mod gather;
mod integer;
mod kernels;
mod map;
mod matrix;
mod placed;
mod product;
mod rows;
mod simd;
mod spawn;
mod sweep;
pub mod team;

pub use buffer::{Buffer, Store};
pub use context::{Context, Host, MAX_THREADS};
pub use direction::{Direction, Mode};
pub use gather::gather_rows;
pub use integer::{Grid, MAX_INTEGER_DEPTH};
pub use placed::{Placed, PlacedMut, View, ViewMut, as_type, zip_rows};
pub use simd::{Level, bf16_level, level, prefetch_row, vectorised};
pub use sweep::{Gradients, Input, Part, Plan, Tape, sweep};
use unpad_model::layout::{Place, Schedule};
use unpad_model::{Error, ErrorKind, Precision, Real};

/// Why a call ended before its work was done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The allocator refused this many bytes; `usize::MAX` when the size overflows.
    OutOfMemory(usize),
    /// The caller's interrupt asked for it.
    Cancelled,
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::OutOfMemory(bytes) => unpad_model::memory::out_of_memory(bytes),
            Stop::Cancelled => Self::new(ErrorKind::Cancelled, "the call was interrupted."),
        }
    }
}

/// Empties `vector` and makes room for `len` elements, without aborting if there is none.
fn make_room<T>(vector: &mut Vec<T>, len: usize) -> Result<(), Stop> {
    vector.clear();
    vector.try_reserve(len).map_err(|_| Stop::OutOfMemory(len.saturating_mul(size_of::<T>())))
}
