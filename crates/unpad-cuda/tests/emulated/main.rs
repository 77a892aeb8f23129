//! The real kernels, through the real launch code, on an emulated GPU.

#![cfg(target_os = "linux")]

mod device;
mod embedding;
mod emulator;
#[path = "../../../unpad/tests/oracle/mod.rs"]
mod oracle;
mod packing;
mod problem;
mod programs;
mod rnn;
mod scan;
mod sequence_rnn;

use unpad::ndarray::{Array, IntoDimension};
use unpad::{ErrorKind, Form, Layout, Result};

/// Each element is `make` of a number that is uniform in `-1..1`.
fn random<T, S: IntoDimension>(rng: &mut fastrand::Rng, shape: S, make: impl Fn(f64) -> T) -> Array<T, S::Dim> {
    Array::from_shape_simple_fn(shape.into_dimension(), || make(2.0 * rng.f64() - 1.0))
}

/// The lengths in each form. The padded ones have `slack` steps more than they need.
fn all_forms(lengths: &[usize], slack: usize) -> [Layout; 4] {
    let ragged = Layout::concatenated(lengths).unwrap();
    let padded = |batch_first| ragged.to_padded(batch_first, Some(ragged.steps() + slack)).unwrap();
    [padded(false), padded(true), ragged.to_form(Form::Packed).unwrap(), ragged]
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, phrase: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(phrase), "{error:?}");
}
