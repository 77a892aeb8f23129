//! The arguments of an embedding and of a reversal, checked once for every back end.

use ndarray::ArrayViewD;

use crate::layout::counts;
use crate::memory::{collect, make_room};
use crate::{Integer, Result, refuse};

/// The optional arguments of `embedding`. The default is a plain lookup.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct EmbeddingOptions {
    padding_idx: Option<i64>,
    max_norm: Option<f64>,
    norm_type: f64,
}

impl Default for EmbeddingOptions {
    fn default() -> Self {
        Self { padding_idx: None, max_norm: None, norm_type: 2.0 }
    }
}

impl EmbeddingOptions {
    /// The row that stands for padding, counted from the end if negative. It must be in the table.
    /// As in PyTorch, it is looked up and rescaled like any other row: it only differs in getting no gradient.
    pub fn padding_idx(self, row: impl Into<Option<i64>>) -> Self {
        Self { padding_idx: row.into(), ..self }
    }

    /// Multiplies each row that is looked up, and whose norm `n` exceeds `limit`, by `limit / (n + 1e-7)`.
    pub fn max_norm(self, limit: impl Into<Option<f64>>) -> Self {
        Self { max_norm: limit.into(), ..self }
    }

    /// The `p` of the p-norm, 2 by default. It may be 0, fractional, negative or infinite.
    pub fn norm_type(self, p: f64) -> Self {
        Self { norm_type: p, ..self }
    }
}

/// The arguments of a lookup, checked against the table's size.
#[derive(Debug)]
pub struct Lookup {
    /// A row-major copy of the indices, each a row of the table.
    pub indices: Vec<usize>,
    options: EmbeddingOptions,
}

impl Lookup {
    /// For the indices `input` into a table of `rows` rows.
    pub fn new<I: Integer>(input: ArrayViewD<I>, rows: usize, options: EmbeddingOptions) -> Result<Self> {
        if let Some(row) = options.padding_idx.filter(|&row| !(-(rows as i64)..rows as i64).contains(&row)) {
            refuse!(Argument, "padding_idx is {row}, but the table has {rows} rows.");
        }
        if let Some(limit) = options.max_norm.filter(|&limit| limit < 0.0 || limit.is_nan()) {
            refuse!(Argument, "max_norm is {limit}, but must be a number that is at least 0.");
        }
        if options.norm_type.is_nan() {
            refuse!(Argument, "norm_type is NaN, but must be a number.");
        }
        let mut indices = Vec::new();
        make_room(&mut indices, input.len())?;
        for &index in &input {
            match TryInto::<usize>::try_into(index) {
                Ok(row) if row < rows => indices.push(row),
                _ => {
                    let position = unravel(indices.len(), input.shape());
                    refuse!(Index, "input{position:?} is {index}, but the table has {rows} rows, counted from 0.");
                }
            }
        }
        Ok(Self { indices, options })
    }

    /// `max_norm` and `norm_type`, if rows are to be rescaled.
    pub fn rescaling(&self) -> Option<(f64, f64)> {
        self.options.max_norm.map(|limit| (limit, self.options.norm_type))
    }

    /// Each row that is looked up, once, in increasing order.
    pub fn distinct(&self) -> Result<Vec<usize>> {
        let mut rows = collect(self.indices.iter().copied())?;
        let words = rows.iter().max().map_or(0, |largest| largest / 64 + 1);
        if words > rows.len() {
            rows.sort_unstable();
            rows.dedup();
            return Ok(rows);
        }
        // A bit for each row is quicker than sorting, where it takes no more memory than the indices.
        let mut marks = collect(std::iter::repeat_n(0u64, words))?;
        rows.drain(..).for_each(|row| marks[row / 64] |= 1 << (row % 64));
        for (word, mut bits) in marks.into_iter().enumerate() {
            while bits != 0 {
                rows.push(64 * word + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
        Ok(rows)
    }
}

/// The index of the element at this row-major `position`.
fn unravel(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for size in index.iter_mut().rev() {
        (position, *size) = (position / *size, position % *size);
    }
    index
}

/// The arguments of a reversal, checked against the input's shape.
#[derive(Debug)]
pub struct Reversal {
    /// `[batch]`, none beyond the size of `seq_axis`.
    pub lengths: Vec<usize>,
    /// Counted from the first axis.
    pub seq_axis: usize,
    /// Counted from the first axis, and not `seq_axis`.
    pub batch_axis: usize,
}

impl Reversal {
    /// For an input of `shape`. An axis counts from the end if it is negative.
    pub fn new<I: Integer>(shape: &[usize], seq_lengths: &[I], seq_axis: isize, batch_axis: isize) -> Result<Self> {
        let rank = shape.len();
        if rank < 2 {
            refuse!(Shape, "the input has shape {shape:?}, but needs a sequence axis and a batch axis.");
        }
        let resolve = |name: &str, axis: isize| -> Result<usize> {
            match if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) } {
                Some(axis) if axis < rank => Ok(axis),
                _ => refuse!(Argument, "{name} is {axis}, but the input has {rank} axes."),
            }
        };
        let (seq_axis, batch_axis) = (resolve("seq_axis", seq_axis)?, resolve("batch_axis", batch_axis)?);
        if seq_axis == batch_axis {
            refuse!(Argument, "seq_axis and batch_axis are both axis {seq_axis}, but must differ.");
        }
        let (steps, batch, count) = (shape[seq_axis], shape[batch_axis], seq_lengths.len());
        if count != batch {
            refuse!(
                Lengths,
                "seq_lengths has {count} entries, but the input has {batch} sequences (axis {batch_axis})."
            );
        }
        let lengths = counts("seq_lengths", seq_lengths)?;
        if let Some((index, length)) = lengths.iter().enumerate().find(|&(_, &length)| length > steps) {
            refuse!(
                Lengths,
                "seq_lengths[{index}] is {length}, but the input has {steps} time steps (axis {seq_axis})."
            );
        }
        Ok(Self { lengths, seq_axis, batch_axis })
    }
}
