//! The 8-bit product: rows are quantised a block at a time, then met by register tiles.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::dot::Dot;
use super::quantise::{Quantise, Quantised};
use super::{Integers, LANES, MAX_INTEGER_DEPTH, QUAD};
use crate::buffer::LINE;
use crate::product::{Product, share};
use crate::rows::Rows;
use crate::simd::prefetch;

/// The most rows, and the most bytes of them, that are quantised at once. One of the longest always fits.
const BLOCK_ROWS: usize = 256;
const BLOCK_BYTES: usize = 2 * MAX_INTEGER_DEPTH;

/// Rows of the left operand, each `integer * scale`.
#[repr(C, align(64))]
struct Block {
    /// `[rows, stride]`, zero from the depth to the next multiple of `QUAD`.
    integers: [MaybeUninit<i8>; BLOCK_BYTES],
    rows: [MaybeUninit<Quantised>; BLOCK_ROWS],
}

/// Computes `product`, whose right operand is `weights`.
///
/// # Safety
/// It is valid, and the rows of its `out` and `start` are padded to whole lines. This CPU runs `D`, and `quantise` is
/// that of a vector of f32.
pub(super) unsafe fn multiply<D: Dot>(weights: &Integers, product: &Product<f32>, quantise: Quantise) {
    let stride = (product.depth.div_ceil(LINE) | 1) * LINE;
    let blocks = product.rows.div_ceil(BLOCK_ROWS.min(BLOCK_BYTES / stride));
    let widest = if size_of::<D::Register>() == LINE { 4 } else { 1 };
    let mut block = MaybeUninit::<Block>::uninit();
    // SAFETY: all of a block may be uninitialised.
    let block = unsafe { block.assume_init_mut() };
    for index in 0..blocks {
        let rows = share(product.rows, blocks, index);
        // SAFETY: they are rows of a valid product, and `blocks` was chosen so that they fit at a stride of whole lines.
        unsafe {
            quantise(product, rows.clone(), block.integers.as_mut_ptr().cast(), stride, block.rows.as_mut_ptr().cast())
        };
        let (groups, tiles) = (product.lines.len().div_ceil(widest), rows.len().div_ceil(D::ROWS));
        let last_first = product.backwards != (index % 2 == 1);
        let first_line = |group| product.lines.start + widest * if last_first { groups - 1 - group } else { group };
        for group in 0..groups {
            let lines = first_line(group)..product.lines.end.min(first_line(group) + widest);
            for tile in 0..tiles {
                let ahead = if tile < widest { first_line((group + 1).min(groups - 1)) + tile } else { lines.start };
                let slots = share(rows.len(), tiles, tile);
                let tile =
                    Tile { weights, product, block, stride, first_row: rows.start, slots, lines: lines.clone(), ahead };
                // SAFETY: its rows were quantised above, and its lines are some of the product's.
                unsafe { tile.run::<D>() };
            }
        }
    }
}

struct Tile<'a> {
    weights: &'a Integers,
    product: &'a Product<f32>,
    block: &'a Block,
    stride: usize,
    /// The product's row that is the block's first.
    first_row: usize,
    /// Rows of the block.
    slots: Range<usize>,
    lines: Range<usize>,
    /// The line to fetch meanwhile.
    ahead: usize,
}

impl Tile<'_> {
    /// # Safety
    /// That of [`multiply`]. Its `slots` of the block are filled, and its `lines` are the product's.
    #[inline(always)]
    unsafe fn run<D: Dot>(&self) {
        macro_rules! shapes {
            ($($rows:literal)*; $lines:tt) => {$(shapes!($rows $lines);)*};
            ($rows:literal [$($lines:literal)*]) => {$(
                if const { $rows <= D::ROWS && ($lines == 1 || size_of::<D::Register>() == LINE) }
                    && (self.slots.len(), self.lines.len()) == ($rows, $lines)
                {
                    // SAFETY: this CPU runs `D`, and the constants were just found to be the tile's shape.
                    return unsafe { D::enabled(#[inline(always)] || self.shaped::<D, $rows, $lines>()) };
                }
            )*};
        }
        shapes!(6 5 4 3 2 1; [4 3 2 1]);
    }

    /// # Safety
    /// That of [`Self::run`], for a tile of this shape.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]
    unsafe fn shaped<D: Dot, const ROWS: usize, const LINES: usize>(&self) {
        let (weights, product, size) = (self.weights, self.product, size_of::<D::Register>());
        // A line has 1, 2 or 4 registers, and a tile is 4 registers wide at most.
        let (parts, registers) = (LINE / size, LINES * LINE / size);
        let panel = |line: usize| weights.panels.as_ptr().wrapping_add(line * weights.stride);
        let (panels, ahead) = (panel(self.lines.start), panel(self.ahead));
        // SAFETY: panels and quantised rows are aligned and filled up to a multiple of `QUAD`, any bits are a
        // register, and `out` and `start` have whole lines.
        unsafe {
            let left = self.block.integers.as_ptr().add(self.slots.start * self.stride);
            let mut sums = [[std::mem::zeroed::<D::Register>(); 4]; ROWS];
            for quad in 0..product.depth.div_ceil(QUAD) {
                prefetch(ahead.wrapping_add(quad * LINE).cast());
                let mut held = [std::mem::zeroed::<D::Register>(); 4];
                for index in 0..registers {
                    held[index] =
                        *panels.add(index / parts * weights.stride + quad * LINE + index % parts * size).cast();
                }
                for row in 0..ROWS {
                    let quad = *left.add(row * self.stride + quad * QUAD).cast::<i32>();
                    for index in 0..registers {
                        sums[row][index] = D::dot(sums[row][index], held[index], quad);
                    }
                }
            }

            let mut lanes = [[[0i32; LANES]; LINES]; ROWS];
            for row in 0..ROWS {
                for index in 0..registers {
                    lanes[row].as_mut_ptr().cast::<D::Register>().add(index).write_unaligned(sums[row][index]);
                }
            }
            let columns = Integers::columns(self.lines.clone());
            let scales = weights.scales[columns.clone()].as_chunks::<LANES>().0;
            let zero_points = weights.zero_points[columns.clone()].as_chunks::<LANES>().0;
            for (slot, lanes) in self.slots.clone().zip(&lanes) {
                let (Quantised { scale, total }, row) = (self.block.rows[slot].assume_init(), self.first_row + slot);
                let line_of = |rows: Rows<f32>| rows.at(row).add(columns.start).cast::<[f32; LANES]>();
                for line in 0..LINES {
                    let mut values = product.start.map_or([0.0; LANES], |start| *line_of(start).add(line));
                    for lane in 0..LANES {
                        let exact = lanes[line][lane].wrapping_sub(zero_points[line][lane].wrapping_mul(total));
                        values[lane] += exact as f32 * (scale * scales[line][lane]);
                    }
                    *line_of(product.out).add(line) = values;
                }
            }
        }
    }
}
