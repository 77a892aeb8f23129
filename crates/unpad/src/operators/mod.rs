//! The operators that stand around a recurrent layer. Each checks everything first, then copies rows.

mod embedding;
mod norm;
mod packing;
mod rearrange;
mod reversal;
mod rows;

pub use embedding::{Table, embedding, embedding_into};
pub use packing::{
    pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence, unpack_sequence, unpad_sequence,
};
pub use rearrange::{Padding, rearrange, rearrange_into, rearranged_shape};
pub use reversal::{reverse_sequence, reverse_sequence_into};
