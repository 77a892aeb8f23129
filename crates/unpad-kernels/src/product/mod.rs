//! The one matrix product, `out = start + left · right`, and the choice among its kernels.
//!
//! The right operand is read in *panels*: `[depth, lanes]` strips, one cache line of the compute type wide,
//! whatever the instruction set. Columns are therefore counted in *lines*.
//!
//! Every output is summed in one order: each block of [`DEPTH`] terms from zero and in sequence, and then added
//! to what came before. Neither the kernel, the tile, the chunk nor the thread changes a bit of it.

/// Runs `body` for each `index` below the constant `count`, without a loop: the compiler does not unroll large
/// bodies, and an array that a variable indexes cannot stay in registers.
macro_rules! unrolled {
    ($index:ident in [$($number:literal)*] below $count:expr => $body:block) => {$(
        if const { $number < $count } {
            let $index: usize = $number;
            $body
        }
    )*};
}

mod blocks;
mod format;
mod in_place;
mod pack;
mod staging;
#[cfg(test)]
pub(crate) mod tests;
mod tile;

use std::ops::Range;

pub(crate) use blocks::{Shapes, share};
pub(crate) use pack::{Unpacked, pack};

use crate::buffer::LINE;
use crate::integer::Integers;
use crate::rows::Rows;
use crate::simd::Vector;

/// The terms in one block of a sum.
const DEPTH: usize = 256;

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
    Bf16,
}

impl Stored {
    /// The bytes of one line.
    pub const fn line_bytes(self) -> usize {
        if matches!(self, Self::Full) { LINE } else { LINE / 2 }
    }
}

/// `[depth, lines * lanes]`
#[derive(Clone, Copy)]
pub(crate) enum Right<T> {
    /// Panel `i` starts `i * stride` bytes after `first`. Both are multiples of `stored.line_bytes()`.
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
    /// Walks the lines from the last. Alternating finds the most recently used panels still in the cache.
    pub backwards: bool,
}

/// The order in which a product walks its panels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    FirstLast,
    LastFirst,
}

impl<T: Copy> Product<T> {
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

    /// Which of `count` runs of lines comes at `turn`.
    #[inline(always)]
    fn in_order(&self, turn: usize, count: usize) -> usize {
        if self.backwards { count - 1 - turn } else { turn }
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
        _ if product.depth == 0 => unsafe { blocks::multiply::<V>(product, Panels::NONE) },
        Right::Panels { first, stride, stored } => {
            // SAFETY: the product is valid, and these are its panels.
            unsafe { blocks::multiply::<V>(product, Panels { first, stride, stored }) }
        }
        Right::Unpacked(matrix) if in_place::suits::<V, _>(product, &matrix) => {
            // SAFETY: the product is valid, this is its right operand, and it suits.
            unsafe { in_place::multiply::<V, format::Full>(product, &matrix) }
        }
        Right::Unpacked(matrix) => {
            // SAFETY: the product is valid, and this is its right operand.
            unsafe { staging::multiply::<V>(product, &matrix) }
        }
        Right::Integers(weights) if const { size_of::<V::T>() == 4 } => {
            // SAFETY: a valid product's weights are alive and its rows padded. The only real of 4 bytes is f32.
            unsafe { (*weights).multiply::<V>(&*std::ptr::from_ref(product).cast()) }
        }
        Right::Integers(_) => unreachable!("only f32 has 8-bit weights"),
    }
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
        self.first.wrapping_add(line * self.stride + term * self.stored.line_bytes())
    }
}
