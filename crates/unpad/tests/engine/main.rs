//! The recurrent engine against the oracle. `make test` runs it once for each SIMD level.

mod cases;
mod context;
mod edges;
mod gradients;
mod in_place;
mod inference;
#[path = "../oracle/mod.rs"]
mod oracle;
mod sequence_rnn;
mod streams;
