//! Maps: all that a step does besides its products.
//!
//! A map is interpreted. Each instruction works on a *block* of rows, which is long enough to spread its dispatch
//! thin, and short enough for the temporaries to stay in L1.

pub(crate) mod bodies;
mod columnwise;
mod groups;
mod math;
#[cfg(test)]
mod tests;

use std::ops::Range;

use unpad_model::Function;
use unpad_model::lower::{Columns, Instruction, Map, Serves};
use unpad_model::program::Op;

use crate::kernels::Kernels;
use crate::rows::Rows;
use crate::simd::Vector;

/// The numbers that a block's temporaries may take: half of the smallest L1, in f32.
const BLOCK_NUMBERS: usize = 4096;
/// Few enough rows for a block's stores to the caller's arrays to drain while the next block computes.
const MOST_BLOCK_ROWS: usize = 16;
/// Those of the largest body.
const MOST_OPERANDS: usize = 7;

/// What one instruction works on.
pub(crate) struct Operands<T> {
    pub rows: usize,
    /// The columns of each result, and of each operand of a columnwise instruction.
    pub width: usize,
    /// The columns of the one operand of any other instruction.
    pub source_width: usize,
    pub reads: [Rows<T>; MOST_OPERANDS],
    pub writes: [Rows<T>; MOST_OPERANDS],
    /// How many of `writes` there are.
    pub results: usize,
    /// Receives the last result of a columnwise instruction too.
    pub echo: Option<Rows<T>>,
}

impl<T: Copy> Operands<T> {
    fn none() -> Self {
        let nowhere = [Rows::strided(std::ptr::null(), 0); MOST_OPERANDS];
        Self { rows: 0, width: 0, source_width: 0, reads: nowhere, writes: nowhere, results: 0, echo: None }
    }
}

/// Whether `next` only copies the last result of `instruction`, which can then store it twice.
///
/// Stores to the caller's memory miss the cache, and only cost nothing while there is arithmetic to do beside them.
#[inline]
fn echoes(instruction: &Instruction, next: &Instruction) -> bool {
    matches!(next.op, Op::Apply(Function::Identity))
        && matches!(instruction.op, Op::Apply(_) | Op::Body(_))
        && instruction.writes.last() == next.reads.first()
}

/// The rows in a block of `map`, and so in its temporaries.
pub(crate) fn block_rows(map: &Map) -> usize {
    let fits = |rows: &usize| rows * map.temporaries <= BLOCK_NUMBERS;
    [MOST_BLOCK_ROWS, MOST_BLOCK_ROWS / 2, 4, 2].into_iter().find(fits).unwrap_or(1)
}

/// The numbers that the temporaries of `map` take.
pub(crate) fn temporaries(map: &Map) -> usize {
    block_rows(map) * map.temporaries
}

/// What a map computes of each row.
pub(crate) enum Extent {
    Whole,
    /// Only these units, of a map that has them.
    Units(Range<usize>),
    /// Each column is so many numbers, of as many sequences. The instructions are all columnwise.
    Abreast(usize),
}

/// Runs the wanted instructions of `map` on this `extent` of `rows`.
/// `locate` finds some columns for a block of the rows.
///
/// # Safety
/// What `locate` gives is readable, and writable by this thread alone where an instruction writes it. The map
/// allows the extent.
#[inline]
pub(crate) unsafe fn run<T: Copy>(
    kernels: &Kernels<T>,
    map: &Map,
    rows: Range<usize>,
    extent: Extent,
    is_wanted: impl Fn(Serves) -> bool,
    locate: impl Fn(Columns, Range<usize>) -> Rows<T>,
) {
    let mut operands = Operands::none();
    // A value of one column that is spread over the units belongs to all of them.
    let own = |columns: Columns| match &extent {
        Extent::Units(units) if Some(columns.width) == map.units => {
            Columns { start: columns.start + units.start, width: units.len(), ..columns }
        }
        _ => columns,
    };
    let (height, lanes) = if let Extent::Abreast(lanes) = extent { (rows.len(), lanes) } else { (block_rows(map), 1) };
    let mut first = rows.start;
    while first < rows.end {
        let block = first..rows.end.min(first + height);
        first = block.end;
        let mut wanted = map.instructions.iter().filter(|each| is_wanted(each.serves)).peekable();
        while let Some(instruction @ Instruction { op, reads, writes, .. }) = wanted.next() {
            let copy = wanted.next_if(|next| echoes(instruction, next));
            operands.echo = copy.map(|copy| locate(own(copy.writes[0]), block.clone()));
            operands.results = writes.len();
            for (rows, &columns) in operands.reads.iter_mut().zip(reads) {
                *rows = locate(own(columns), block.clone());
            }
            for (rows, &columns) in operands.writes.iter_mut().zip(writes) {
                *rows = locate(own(columns), block.clone());
            }
            operands.rows = block.len();
            operands.width = own(writes[0]).width * lanes;
            operands.source_width = reads.first().map_or(0, |source| source.width);
            // SAFETY: the caller's promise, and lowering gave `op` operands of the number and widths that it takes.
            unsafe { (kernels.execute)(op, &operands) };
        }
    }
}

/// Runs one instruction.
///
/// # Safety
/// `op` is one that an [`Instruction`] may have, and `operands` has what it takes: its reads are readable, and its
/// writes are this thread's alone and overlap no read.
pub(crate) unsafe fn execute<V: Vector>(op: &Op, operands: &Operands<V::T>) {
    // SAFETY: each callee asks what this function does, for its own operation.
    unsafe {
        match *op {
            Op::Apply(function) => columnwise::apply::<V>(function, operands),
            Op::Body(body) => bodies::run::<V>(body, operands),
            Op::Constant(number) => columnwise::fill::<V>(number.get(), operands),
            Op::Sum => groups::sum::<V>(operands),
            Op::Largest => groups::largest::<V>(operands),
            Op::Spread => groups::spread::<V>(operands),
            Op::Cumsum { groups, from_last } => groups::cumsum(groups, from_last, operands),
            Op::Gather(ref columns) => groups::gather(columns, operands),
            Op::Scatter(ref columns) => groups::scatter(columns, operands),
            _ => unreachable!("lowering makes no instruction of {op:?}"),
        }
    }
}
