//! unpad's own files: safetensors with PyTorch's keys, and what those cannot say as JSON in the metadata.

mod description;
mod program;
mod read;
mod write;

pub(crate) use self::read::Saved;
pub use self::write::to_bytes;
use crate::state_dict::GRID;

/// The entry of the metadata that marks a file as ours.
pub(crate) const MARK: &str = "unpad";

/// The keys of a stored initial state.
const STATES: [&str; 2] = ["initial_h", "initial_c"];

/// For each matrix that may lie on an 8-bit grid, the fields of its scales and of its zero points.
fn grid_fields() -> [[String; 2]; 2] {
    ["weight_ih", "weight_hh"].map(|matrix| GRID.map(|part| format!("{matrix}{part}")))
}
