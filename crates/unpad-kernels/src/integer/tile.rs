//! The 8-bit product's tiles: in vector registers, or in AMX's.

use std::ops::Range;

use super::block::Block;
use super::dot::Dot;
use super::{LANES, QUAD, spill};
use crate::buffer::LINE;
use crate::product::share;
use crate::simd::prefetch;

/// The block's lines in strips of `widest`, in its order. Each comes with the first line of the strip after it.
#[inline(always)]
fn strips(block: &Block, widest: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let (lines, order) = (block.product.lines.clone(), block.product.order);
    let count = lines.len().div_ceil(widest);
    let first = move |turn: usize| lines.start + widest * order.index(turn.min(count - 1), count);
    (0..count).map(move |turn| (first(turn)..lines.end.min(first(turn) + widest), first(turn + 1)))
}

/// The most lines in a tile, for so many rows.
const fn widest<D: Dot>(rows: usize) -> usize {
    match (LINE / size_of::<D::Register>(), rows) {
        (1, _) | (2, 1) => 4,
        (2, 2) => 2,
        _ => 1,
    }
}

/// # Safety
/// That of `block::Tiles`, on a CPU that runs `D`.
pub(super) unsafe fn in_vectors<D: Dot>(block: &Block) {
    let widest = widest::<D>(block.product.rows);
    let tiles = block.product.rows.div_ceil(D::ROWS);
    for (lines, next_line) in strips(block, widest) {
        for index in 0..tiles {
            let ahead = if index < widest { next_line + index } else { lines.start };
            let tile = Tile { block, rows: share(block.product.rows, tiles, index), lines: lines.clone(), ahead };
            // SAFETY: its rows and lines are some of the block's.
            unsafe { tile.run::<D>() };
        }
    }
}

/// The sums are exact, so blocks of fewer than `FROM_ROWS` rows can go to `D`, which is then the quicker.
///
/// # Safety
/// That of `block::Tiles`, for unsigned weights, in a process that may use `I` and runs `D`.
#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
pub(super) unsafe fn in_amx<I: crate::simd::amx::Instructions, D: Dot, const FROM_ROWS: usize>(block: &Block) {
    use crate::simd::amx;

    if block.product.rows < FROM_ROWS {
        // SAFETY: this CPU runs `D`.
        return unsafe { in_vectors::<D>(block) };
    }
    // SAFETY: nothing else uses AMX before the tiles are dropped. The quantised rows reach to the end of a line, the
    // panels to a multiple of `QUAD`, and each strip is at most `WIDEST` of the product's lines.
    unsafe {
        D::enabled(
            #[inline(always)]
            || {
                let mut tiles = amx::Tiles::<I>::new(block.product.rows);
                for (lines, next_line) in strips(block, amx::WIDEST) {
                    let operands = amx::Block {
                        terms: amx::Terms::Bytes,
                        words: block.product.depth.div_ceil(QUAD),
                        left: block.integers.cast(),
                        left_stride: block.stride,
                        panels: block.panel(lines.start),
                        panel_stride: block.weights.stride,
                        lines: lines.len(),
                        next: block.panel(next_line),
                    };
                    tiles.multiply(
                        &operands,
                        #[inline(always)]
                        |row, sums| block.finish(row, lines.clone(), sums),
                    );
                }
            },
        );
    }
}

struct Tile<'a> {
    block: &'a Block<'a>,
    rows: Range<usize>,
    lines: Range<usize>,
    /// The line to fetch meanwhile.
    ahead: usize,
}

impl Tile<'_> {
    /// # Safety
    /// Its rows and lines are the block's, and this CPU runs `D`.
    #[inline(always)]
    unsafe fn run<D: Dot>(&self) {
        macro_rules! shapes {
            ($($rows:literal)*; $lines:tt) => {$(shapes!($rows $lines);)*};
            ($rows:literal [$($lines:literal)*]) => {$(
                if const { $rows <= D::ROWS && $lines <= widest::<D>($rows) }
                    && (self.rows.len(), self.lines.len()) == ($rows, $lines)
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
        let (block, size) = (self.block, size_of::<D::Register>());
        // A line has 1, 2 or 4 registers, and a tile is 8 registers wide at most.
        let (parts, registers) = (LINE / size, LINES * LINE / size);
        let (panels, ahead) = (block.panel(self.lines.start), block.panel(self.ahead));
        // SAFETY: panels and quantised rows are aligned and filled up to a multiple of `QUAD`, any bits are a
        // register, and the rows and lines are the product's. What spills has been set aside. It is not zero,
        // and so within the depth.
        unsafe {
            let left = block.integers.add(self.rows.start * block.stride);
            let mut sums = [[std::mem::zeroed::<D::Register>(); 8]; ROWS];
            let weights = |quad: usize, index: usize| {
                panels.add(index / parts * block.weights.stride + quad * LINE + index % parts * size).cast()
            };
            for quad in 0..block.product.depth.div_ceil(QUAD) {
                prefetch(ahead.wrapping_add(quad * LINE));
                let mut held = [std::mem::zeroed::<D::Register>(); 8];
                for index in 0..registers {
                    held[index] = *weights(quad, index);
                }
                for row in 0..ROWS {
                    let quad = *left.add(row * block.stride + quad * QUAD).cast::<i32>();
                    for index in 0..registers {
                        sums[row][index] = D::dot(sums[row][index], held[index], quad);
                    }
                }
            }
            if const { D::SPILLS } {
                unrolled!(row in [0 1 2 3 4 5] below ROWS => {
                    for (quad, terms) in spill::of(left.add(row * block.stride), block.terms) {
                        for index in 0..registers {
                            sums[row][index] = D::dot(sums[row][index], *weights(quad, index), terms);
                        }
                    }
                });
            }

            let mut lanes = [[[0; LANES]; LINES]; ROWS];
            for row in 0..ROWS {
                for index in 0..registers {
                    lanes[row].as_mut_ptr().cast::<D::Register>().add(index).write_unaligned(sums[row][index]);
                }
            }
            for (row, lanes) in self.rows.clone().zip(&lanes) {
                block.finish(row, self.lines.start..self.lines.start + LINES, lanes);
            }
        }
    }
}
