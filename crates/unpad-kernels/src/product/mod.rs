//! The one matrix product, `out = start + left · right`, and the choice among its kernels.
//!
//! The right operand is read in *panels*: `[depth, lanes]` strips, one cache line of the compute type wide,
//! whatever the instruction set. Columns are therefore counted in *lines*.
//!
//! Every output is summed in one order: each block of [`DEPTH`] terms from zero and in sequence, and then added
//! to what came before. Neither the kernel, the tile, the chunk nor the thread changes a bit of it.

#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
mod amx;
mod blocks;
mod format;
mod in_place;
#[cfg(target_arch = "x86_64")]
mod one_row;
mod pack;
mod rounded;
mod staging;
#[cfg(test)]
pub(crate) mod tests;
mod tile;

use std::ops::Range;

pub(crate) use blocks::{Shapes, share};
pub(crate) use format::{Elements, Unpacked};
pub(crate) use pack::{Pack, TERMS, pack};
pub(crate) use rounded::Bf16Kernel;
use staging::{Tiling, room_for};

use crate::buffer::LINE;
use crate::integer::Integers;
use crate::rows::Rows;
use crate::simd::{Vector, bf16_kernel};

/// The terms in one block of a sum.
pub(crate) const DEPTH: usize = 256;

/// Elements of `T` in a line.
pub(crate) const fn lanes<T>() -> usize {
    LINE / size_of::<T>()
}

/// Vectors in a line: 1, 2 or 4.
const fn vectors<V>() -> usize {
    LINE / size_of::<V>()
}

/// The elements from one row to the next, of rows that must be strided.
#[inline(always)]
fn stride_of<E>(rows: Rows<E>) -> usize {
    let Rows::Strided { stride, .. } = rows else { unreachable!("transposed operands are strided") };
    stride
}

/// What panels hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    /// The compute type.
    Full,
    F16,
    /// Each lane has a pair of successive terms: see `simd::Pairs`. A last term without a partner gets a zero.
    Bf16,
}

impl Stored {
    /// The bytes that a panel has for each term.
    pub const fn term_bytes(self) -> usize {
        if matches!(self, Self::Full) { LINE } else { LINE / 2 }
    }

    /// The bytes from one panel of `depth` terms to the next: an odd number of lines, which keeps the panels out of
    /// each other's cache sets.
    pub const fn panel_bytes(self, depth: usize) -> usize {
        (depth.div_ceil(LINE / self.term_bytes()) | 1).saturating_mul(LINE)
    }
}

/// The order in which a product walks its lines. Alternating finds the most recently used panels still in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    FirstLast,
    LastFirst,
}

impl Order {
    /// That of the `turn`-th of products that alternate.
    pub fn alternating(turn: usize) -> Self {
        if turn.is_multiple_of(2) { Self::FirstLast } else { Self::LastFirst }
    }

    pub fn reversed(self) -> Self {
        if self == Self::FirstLast { Self::LastFirst } else { Self::FirstLast }
    }

    /// Which of `count` things comes at `turn`.
    #[inline(always)]
    pub fn index(self, turn: usize, count: usize) -> usize {
        if self == Self::FirstLast { turn } else { count - 1 - turn }
    }
}

/// `[depth, lines * lanes]`
#[derive(Clone, Copy)]
pub(crate) enum Right<T> {
    /// Panel `i` starts `i * stride` bytes after `first`.
    Panels { first: *const u8, stride: usize, stored: Stored },
    /// Read where it lies by a few rows, and otherwise packed a block at a time: the better way for a matrix that
    /// is read once.
    Unpacked(Unpacked<T>),
    /// In 8 bits, for f32. The rows of the result are then padded to whole lines.
    Integers(*const Integers),
}

/// `out[..rows, lines] = start[..rows, lines] + left[..rows, ..depth] · right[..depth, lines]`
///
/// It is *valid* while all of this holds:
/// - Those elements of `left`, `right` and `start` are readable, and no other thread writes to them.
/// - Those of `out` are writable, and no other thread touches them. They overlap neither operand nor each other.
/// - Every line in `lines` starts before `columns`, and is a line of `right`.
#[derive(Clone)]
pub(crate) struct Product<T> {
    pub rows: usize,
    pub depth: usize,
    pub lines: Range<usize>,
    /// The columns of `out` and `start` end here, which may be inside the last line.
    pub columns: usize,
    pub left: Rows<T>,
    /// `left` is stored as `[depth, rows]`. It is then strided, and `right` is unpacked.
    pub transposed: bool,
    pub right: Right<T>,
    /// Either `out` itself, or apart from it. `None` is zero.
    pub start: Option<Rows<T>>,
    pub out: Rows<T>,
    pub order: Order,
    /// Both operands are rounded to bf16. The compute type is then f32, and panels hold [`Stored::Bf16`].
    pub rounds: bool,
}

impl<T: Copy> Product<T> {
    /// The same product for some of its rows.
    #[inline(always)]
    pub fn for_rows(&self, rows: Range<usize>) -> Self {
        Self {
            rows: rows.len(),
            left: if self.transposed { self.left.right(rows.start) } else { self.left.down(rows.start) },
            start: self.start.map(|start| start.down(rows.start)),
            out: self.out.down(rows.start),
            ..self.clone()
        }
    }

    /// What some whole blocks of its sum add, once those before them have been added.
    fn for_terms(&self, terms: Range<usize>) -> Self {
        let right = match self.right {
            Right::Panels { first, stride, stored } => {
                Right::Panels { first: first.wrapping_add(terms.start * stored.term_bytes()), stride, stored }
            }
            Right::Unpacked(matrix) => Right::Unpacked(matrix.after(terms.start)),
            Right::Integers(_) => unreachable!("sums of integers have no blocks"),
        };
        let (left, start) = (self.left_from(terms.start), self.start_at(terms.start));
        Self { depth: terms.len(), left, right, start, ..self.clone() }
    }

    /// `left` without its first `terms` columns.
    #[inline(always)]
    fn left_from(&self, terms: usize) -> Rows<T> {
        if self.transposed { self.left.down(terms) } else { self.left.right(terms) }
    }

    /// What the block of the sum that begins at `term` is added to.
    #[inline(always)]
    fn start_at(&self, term: usize) -> Option<Rows<T>> {
        if term == 0 { self.start } else { Some(self.out) }
    }

    /// Adds `sum` to what the blocks before `term` left in the result, in `row` from `column` on.
    ///
    /// # Safety
    /// The product is valid, and has that row and the line of that column.
    #[inline(always)]
    unsafe fn add_block<V: Vector<T = T>>(&self, term: usize, row: usize, column: usize, mut sum: V) {
        if let Some(start) = self.start_at(term) {
            // SAFETY: `start` and `out` both have this row, and the load stops at their end.
            sum = unsafe { V::load_within(start.at(row), column, self.columns) } + sum;
        }
        // SAFETY: `out` has this row, and the store stops at its end.
        unsafe { sum.store_within(self.out.at(row), column, self.columns) };
    }
}

/// Computes `product`.
///
/// # Safety
/// `product` is valid.
pub(crate) unsafe fn multiply<V: Vector>(product: &Product<V::T>) {
    if product.rows == 0 || product.lines.is_empty() {
        return;
    }
    match product.right {
        // SAFETY: the product is valid, and one without terms reads no panel.
        _ if product.depth == 0 => unsafe { blocks::multiply::<V, false>(product, Panels::NONE) },
        _ if product.rounds => {
            // SAFETY: the product is valid and not empty, and the kernel was chosen for this CPU.
            unsafe { bf16_kernel().multiply(in_f32(product)) }
        }
        Right::Panels { first, stride, stored } => {
            // SAFETY: the product is valid, and these are its panels.
            unsafe { blocks::multiply::<V, false>(product, Panels { first, stride, stored }) }
        }
        Right::Unpacked(matrix) if in_place::suits::<V>(product, &matrix) => {
            // SAFETY: the product is valid, this is its right operand, and it suits.
            unsafe { in_place::multiply::<V>(product, &matrix) }
        }
        Right::Unpacked(matrix) => {
            // SAFETY: the product is valid, and this is its right operand.
            unsafe { const { Tiling::full::<V>() }.stage::<{ room_for(Stored::Full) }>(product, &matrix) }
        }
        // SAFETY: the product is valid for its own lines, and has rows and terms.
        Right::Integers(_) => unsafe { multiply_integers::<V>(product, &|work| work(product.lines.clone())) },
    }
}

/// Calls its argument with each of some runs of lines, which do not overlap.
pub(crate) type Runs<'a> = &'a dyn Fn(&dyn Fn(Range<usize>));

/// Computes a `product` with weights in 8 bits, on these `runs` in place of its own lines.
///
/// # Safety
/// It is valid for each of them, and has rows and terms.
pub(crate) unsafe fn multiply_integers<V: Vector>(product: &Product<V::T>, runs: Runs) {
    match product.right {
        // SAFETY: a valid product's weights are alive and its rows padded, and its vector is of f32 if it is.
        Right::Integers(weights) if const { size_of::<V::T>() == 4 } => unsafe {
            (*weights).multiply::<V>(in_f32(product), runs)
        },
        _ => unreachable!("it has 8-bit weights, which only f32 can have"),
    }
}

/// The same product, whose compute type must be f32.
fn in_f32<T: 'static>(product: &Product<T>) -> &Product<f32> {
    (product as &dyn std::any::Any).downcast_ref().expect("only f32 has narrower arithmetic")
}

/// The fields of [`Right::Panels`].
#[derive(Clone, Copy)]
struct Panels {
    first: *const u8,
    stride: usize,
    stored: Stored,
}

impl Panels {
    const NONE: Self = Self { first: std::ptr::null(), stride: 0, stored: Stored::Full };

    /// Where `term` of panel `line` is.
    #[inline(always)]
    fn at(self, line: usize, term: usize) -> *const u8 {
        self.first.wrapping_add(line * self.stride + term * self.stored.term_bytes())
    }
}
