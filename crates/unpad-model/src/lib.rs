//! What [`unpad`](https://docs.rs/unpad) computes, as data: cell programs and their derivatives, weights, batches' layouts, and errors.
//!
//! It has no `unsafe` and no threads, and knows no back end. The types at its root are those that `unpad` publishes.
//! Its modules are for unpad's own crates, and are not a stable interface.

#![forbid(unsafe_code)]

mod activation;
mod cell;
pub mod element;
pub mod error;
pub mod layers;
pub mod layout;
pub mod lower;
pub mod memory;
pub mod operators;
pub mod precision;
pub mod program;
mod real;
pub mod shapes;
pub mod weights;

pub use activation::Activation;
pub use cell::{Cell, Gru, Lstm, Simple};
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use layout::{Form, Integer, Layout};
pub use operators::EmbeddingOptions;
pub use precision::Precision;
pub use program::{Function, Matrix, Program, ProgramBuilder, Row};
pub use real::{Plain, Real};
pub use weights::Weights;
