//! The register tile.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::ops::Range;

use super::{Stored, lanes, stride_of, vectors};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{Vector, enabled, opaque, prefetch};

/// A stack of tiles of one shape over one block of panels. Columns and depth count from that block's corner.
///
/// It is *valid* for a shape if those rows and lines of it are a valid `Product`.
#[derive(Clone)]
pub(super) struct Strip<T> {
    /// Their numbers among all tiles that use the block.
    pub tiles: Range<usize>,
    pub first_row: usize,
    pub depth: usize,
    /// Where `out` and `start` end, possibly beyond the block.
    pub columns: usize,
    pub left: Rows<T>,
    pub panels: *const u8,
    /// Bytes from one panel to the next.
    pub stride: usize,
    /// The block that is used after this one. Tile `i` fetches its panel `i` meanwhile.
    pub next: *const u8,
    pub start: Option<Rows<T>>,
    pub out: Rows<T>,
}

/// How many tiles ahead the rows of a weight gradient are fetched.
const TILES_AHEAD: usize = 3;

/// A tile's sums: for each row and line, as many of the four vectors as a line has.
type Sums<V, const ROWS: usize, const LINES: usize> = [[[V; 4]; LINES]; ROWS];

// How a tile reads its operands. A const parameter cannot be an enum.
const FULL: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;
const TRANSPOSED: u8 = 3;
/// Both operands hold pairs, for the vector's dot product.
const PAIRS: u8 = 4;

impl<T: Copy> Strip<T> {
    /// Computes its tiles, each of `rows` rows and `lines` lines.
    ///
    /// # Safety
    /// It is valid for that shape, with panels that hold `stored` and a left operand that is `transposed` or not.
    /// If `DOT`, both hold pairs instead, and this CPU has the vector's bf16 instructions.
    #[inline(always)]
    pub unsafe fn run<V: Vector<T = T>, const DOT: bool>(
        &self,
        rows: usize,
        lines: usize,
        stored: Stored,
        transposed: bool,
    ) {
        // SAFETY: each arm reads the operands as the caller says that they are.
        unsafe {
            if const { DOT } {
                return self.shaped::<V, PAIRS>(rows, lines);
            }
            match stored {
                Stored::Full if transposed => self.shaped::<V, TRANSPOSED>(rows, lines),
                Stored::Full => self.shaped::<V, FULL>(rows, lines),
                Stored::F16 if const { size_of::<T>() == 4 } => self.shaped::<V, F16>(rows, lines),
                Stored::Bf16 if const { size_of::<T>() == 4 } => self.shaped::<V, BF16>(rows, lines),
                _ => unreachable!("only f32 has narrower panels"),
            }
        }
    }

    /// # Safety
    /// It is valid for this shape, with the operands that `READ` names.
    #[inline(always)]
    unsafe fn shaped<V: Vector<T = T>, const READ: u8>(&self, rows: usize, lines: usize) {
        if const { !V::HOLDS_TILES } {
            // SAFETY: the two functions have the same contract.
            return unsafe { self.in_pieces::<V, READ>(rows, lines) };
        }
        macro_rules! shapes {
            ($($rows:literal: $($lines:literal)*;)*) => {
                match (rows, lines) {
                    $($(($rows, $lines) if const { $lines <= V::SHAPES.lines[$rows - 1] } => {
                        // SAFETY: the constants are the shape that it is valid for, and pairs imply their instruction.
                        unsafe {
                            enabled!(V, READ == PAIRS, self.tiles::<V, $rows, $lines, READ>())
                        }
                    })*)*
                    _ => unreachable!("no tile of {rows} rows and {lines} lines"),
                }
            };
        }
        shapes!(1: 1 2 3 4; 2: 1 2 3 4; 3: 1 2 3 4; 4: 1 2 3 4; 5: 1 2 3 4; 6: 1 2 3 4; 7: 1 2 3; 8: 1 2 3;);
    }

    /// Computes each tile in pieces of two rows and one line.
    ///
    /// # Safety
    /// It is valid for this shape, with the operands that `READ` names.
    unsafe fn in_pieces<V: Vector<T = T>, const READ: u8>(&self, rows: usize, lines: usize) {
        let rows = rows * self.tiles.len();
        for line in 0..lines {
            let column = line * lanes::<T>();
            let twos = Self {
                tiles: 0..rows / 2,
                columns: self.columns - column,
                panels: self.panels.wrapping_add(line * self.stride),
                start: self.start.map(|start| start.right(column)),
                out: self.out.right(column),
                ..self.clone()
            };
            let last = Self { tiles: 0..rows % 2, first_row: self.first_row + rows / 2 * 2, ..twos.clone() };
            // SAFETY: together they are this strip's rows, on one of its lines.
            unsafe {
                twos.tiles::<V, 2, 1, READ>();
                last.tiles::<V, 1, 1, READ>();
            }
        }
    }

    /// # Safety
    /// It is valid for this shape, with the operands that `READ` names.
    #[inline(always)]
    unsafe fn tiles<V: Vector<T = T>, const ROWS: usize, const LINES: usize, const READ: u8>(&self) {
        // A copy, which the compiler knows that the stores do not change.
        let strip = self.clone();
        for tile in strip.tiles.clone() {
            let first = strip.first_row + (tile - strip.tiles.start) * ROWS;
            let ahead = if tile < LINES { strip.next.wrapping_add(tile * strip.stride) } else { strip.panels };
            // A weight gradient is too large for the cache, and with few terms mostly waits for its memory.
            if let (TRANSPOSED, Rows::Strided { first: out, stride, .. }) = (READ, strip.out) {
                for row in first + TILES_AHEAD * ROWS..first + (TILES_AHEAD + 1) * ROWS {
                    (0..LINES).for_each(|line| prefetch(out.wrapping_add(row * stride + line * lanes::<T>()).cast()));
                }
            }
            // SAFETY: the `ROWS` rows from `first` are one of the strip's tiles.
            unsafe {
                let sums = strip.sums::<V, ROWS, LINES, READ>(first, ahead);
                if strip.columns >= LINES * lanes::<T>() {
                    strip.finish(first, sums, usize::MAX);
                } else {
                    strip.finish(first, sums, strip.columns);
                }
            }
        }
    }

    /// The sums of the tile whose rows begin at `first`. It fetches the panel at `ahead` meanwhile.
    ///
    /// # Safety
    /// That tile's operands are readable, as `READ` names them.
    #[inline(always)]
    unsafe fn sums<V: Vector<T = T>, const ROWS: usize, const LINES: usize, const READ: u8>(
        &self,
        first: usize,
        ahead: *const u8,
    ) -> Sums<V, ROWS, LINES> {
        let parts = vectors::<V>();
        let line_bytes = if READ == F16 { LINE / 2 } else { LINE };
        let panel_lines = if READ == BF16 || READ == PAIRS { self.depth.div_ceil(2) } else { self.depth };
        let step = if READ == TRANSPOSED { stride_of(self.left) } else { 1 };
        let mut left = [std::ptr::null::<T>(); ROWS];
        for row in 0..ROWS {
            let row_first = if READ == TRANSPOSED { self.left.right(first + row) } else { self.left.down(first + row) };
            // SAFETY: it is a row of the tile, and strided rows have no list to read.
            left[row] = unsafe { row_first.at(0) };
        }
        let mut sums = [[[V::zero(); 4]; LINES]; ROWS];
        // Adds element `$k` of each row, times what `$read` makes of each vector of the panels' line at `$first`.
        macro_rules! add {
            ($k:expr, $first:expr, |$at:ident| $read:expr) => {{
                let first: *const u8 = $first;
                // SAFETY: each row has that element and each panel that whole line, and pairs imply their instruction.
                unsafe {
                    add_products::<V, ROWS, LINES, READ>(
                        &mut sums,
                        #[inline(always)]
                        |row| V::splat(*left[row].add($k * step)),
                        #[inline(always)]
                        |line, part| {
                            let $at = first.add(line * self.stride + part * (line_bytes / parts));
                            $read
                        },
                    )
                }
            }};
        }
        for k in 0..panel_lines {
            if ROWS >= 4 {
                prefetch(ahead.wrapping_add(k * line_bytes));
            }
            let line = self.panels.wrapping_add(k * line_bytes);
            if const { READ == F16 } {
                add!(k, line, |at| V::load_f16(at.cast()));
            } else if const { READ == BF16 } {
                add!(2 * k, line, |at| V::load(at.cast()).upper());
                if 2 * k + 1 == self.depth {
                    break;
                }
                // The line is loaded again, since there are no registers to keep it in.
                add!(2 * k + 1, opaque(line), |at| V::load(at.cast()).lower());
            } else {
                add!(k, line, |at| V::load(at.cast()));
            }
        }
        sums
    }

    /// Adds `start` to the sums of the tile whose rows begin at `first`, and stores them, up to column `end`.
    ///
    /// # Safety
    /// Those elements are readable in `start` and writable in `out`. Only the last line may pass `end`.
    #[inline(always)]
    unsafe fn finish<V: Vector<T = T>, const ROWS: usize, const LINES: usize>(
        &self,
        first: usize,
        mut sums: Sums<V, ROWS, LINES>,
        end: usize,
    ) {
        let parts = vectors::<V>();
        let end = |index: usize| if index / parts + 1 == LINES { end } else { usize::MAX };
        // All loads come first: one that follows a store to the same cache line may have to wait for it.
        if let Some(start) = self.start {
            for row in 0..ROWS {
                // SAFETY: it is a row of the tile.
                let start = unsafe { start.at(first + row) };
                for index in 0..LINES * parts {
                    let sum = &mut sums[row][index / parts][index % parts];
                    // SAFETY: the load is within the tile's lines, and stops at `end`.
                    *sum = unsafe { V::load_within(start, index * V::LANES, end(index)) } + *sum;
                }
            }
        }
        for row in 0..ROWS {
            // SAFETY: it is a row of the tile.
            let out = unsafe { self.out.at(first + row) };
            for index in 0..LINES * parts {
                // SAFETY: the store is within the tile's lines, and stops at `end`.
                unsafe { sums[row][index / parts][index % parts].store_within(out, index * V::LANES, end(index)) };
            }
        }
    }
}

/// Adds to each sum `left` of its row times `right` of its line and part.
///
/// # Safety
/// For `PAIRS`, this CPU has the vector's bf16 instructions.
#[inline(always)]
unsafe fn add_products<V: Vector, const ROWS: usize, const LINES: usize, const READ: u8>(
    sums: &mut Sums<V, ROWS, LINES>,
    left: impl Fn(usize) -> V,
    right: impl Fn(usize, usize) -> V,
) {
    let parts = vectors::<V>();
    macro_rules! add {
        ($sum:expr, $left:expr, $right:expr) => {
            if const { READ == PAIRS } {
                // SAFETY: this CPU has the instruction.
                $sum = unsafe { $left.dot($right, $sum) };
            } else {
                $sum = $left.mul_add($right, $sum);
            }
        };
    }
    // Whichever operand needs fewer registers is held, and the other streams past it.
    if const { ROWS < LINES * vectors::<V>() } {
        let mut held = [V::zero(); ROWS];
        for row in 0..ROWS {
            held[row] = left(row);
        }
        for line in 0..LINES {
            for part in 0..parts {
                let right = right(line, part);
                for row in 0..ROWS {
                    add!(sums[row][line][part], held[row], right);
                }
            }
        }
    } else {
        let mut held = [[V::zero(); 4]; LINES];
        for line in 0..LINES {
            for part in 0..parts {
                held[line][part] = right(line, part);
            }
        }
        for row in 0..ROWS {
            let left = left(row);
            for line in 0..LINES {
                for part in 0..parts {
                    add!(sums[row][line][part], left, held[line][part]);
                }
            }
        }
    }
}
