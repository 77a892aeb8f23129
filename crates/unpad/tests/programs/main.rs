//! Programs that the engine has never seen, against a plain reading of their descriptions. `make test` runs it once
//! for each SIMD level.

mod built_in;
mod new_cell;
mod random;
mod reading;
mod trial;
