//! Turns a row-major matrix into panels.

use std::ops::Range;

use super::format::{Format, Full};
use super::lanes;
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{Vector, prefetch};

/// How many rows ahead a straight matrix is fetched. The CPU does not follow short pieces of long rows by itself.
const ROWS_AHEAD: usize = 16;

/// A right operand as its owner stores it.
#[derive(Clone, Copy)]
pub(crate) enum Unpacked<T> {
    /// `[gates * units, depth]`, as the forward pass meets weights. It is strided. Each gate is padded to whole lines.
    Transposed { rows: Rows<T>, units: usize },
    /// `[depth, columns]`, padded to whole lines.
    Straight { rows: Rows<T>, columns: usize },
}

/// The rows of a transposed matrix from the first of `line` on, and how many of them there are.
#[inline(always)]
pub(super) fn rows_of_line<E>(rows: Rows<E>, units: usize, line: usize, lanes: usize) -> (Rows<E>, usize) {
    let per_gate = units.div_ceil(lanes);
    let (gate, first) = if line < per_gate { (0, line * lanes) } else { (line / per_gate, line % per_gate * lanes) };
    (rows.down(gate * units + first), units - first)
}

/// Fetches the rows of a transposed matrix that are used next, in the order of memory. The CPU follows that more
/// easily than the squares, each of which takes a little from many rows.
pub(super) struct Lookahead {
    row: *const u8,
    offset: usize,
    row_bytes: usize,
    stride_bytes: usize,
}

impl Lookahead {
    /// For the first `terms` elements of each of `rows`, which need not exist.
    #[inline(always)]
    pub fn new<E>(rows: Rows<E>, terms: usize) -> Self {
        let Rows::Strided { first, stride, .. } = rows else { unreachable!("a transposed matrix is strided") };
        Self { row: first.cast(), offset: 0, row_bytes: terms * size_of::<E>(), stride_bytes: stride * size_of::<E>() }
    }

    /// Fetches the next `bytes`.
    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize) {
        // Four lines at once, which keeps the branch rare.
        for _ in 0..bytes.div_ceil(4 * LINE) {
            (0..4).for_each(|line| prefetch(self.row.wrapping_add(self.offset + line * LINE)));
            self.offset += 4 * LINE;
            if self.offset >= self.row_bytes {
                (self.row, self.offset) = (self.row.wrapping_add(self.stride_bytes), 0);
            }
        }
    }
}

/// Writes `matrix[depth, lines]` as panels, one to each row of `panels`. Padding is zero.
///
/// # Safety
/// That part of `matrix` is readable, and `lines.len()` panels of `depth.len()` lines are writable.
pub(crate) unsafe fn pack<V: Vector>(
    matrix: &Unpacked<V::T>,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the three functions have the same contract.
        move || unsafe {
            match *matrix {
                Unpacked::Straight { rows, columns } => straight::<V, Full>(rows, columns, lines, depth, panels),
                Unpacked::Transposed { rows, units } => transposed::<V, Full>(rows, units, lines, depth, panels),
            }
        },
    );
}

/// # Safety
/// That of [`pack`].
#[inline(always)]
unsafe fn straight<V: Vector, F: Format>(
    rows: Rows<F::Element<V::T>>,
    columns: usize,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    let lanes = lanes::<V::T>();
    // A few panels at a time, so that both the reads and the writes are a few streams.
    for first in lines.clone().step_by(4) {
        for k in depth.clone() {
            // SAFETY: both rows are within `depth`.
            let (row, ahead) = unsafe { (rows.at(k), rows.at((k + ROWS_AHEAD).min(depth.end - 1))) };
            for line in first..lines.end.min(first + 4) {
                prefetch(ahead.wrapping_add(line * lanes).cast());
                for lane in (0..lanes).step_by(V::LANES) {
                    // SAFETY: the load stops at the row's end, and the store is to term `k` of this line's panel.
                    unsafe {
                        let to = panels.at(line - lines.start).add((k - depth.start) * lanes + lane);
                        F::load_within::<V>(row, line * lanes + lane, columns).store(to);
                    }
                }
            }
        }
    }
}

/// # Safety
/// That of [`pack`].
#[inline(always)]
unsafe fn transposed<V: Vector, F: Format>(
    rows: Rows<F::Element<V::T>>,
    units: usize,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    let lanes = lanes::<V::T>();
    for line in lines.clone() {
        let (rows, height) = rows_of_line(rows, units, line, lanes);
        let mut lookahead = Lookahead::new(rows.down(lanes).right(depth.start), depth.len());
        for k in depth.clone().step_by(V::LANES) {
            lookahead.fetch(lanes * V::LANES * size_of::<F::Element<V::T>>());
            for lane in (0..lanes).step_by(V::LANES) {
                let from = rows.down(lane).right(k);
                let (height, width) = (height.saturating_sub(lane), depth.end - k);
                // SAFETY: `from` has `height` rows and `width` terms, which are the last `width` of this line's panel.
                unsafe {
                    let to = panels.at(line - lines.start).add((k - depth.start) * lanes + lane);
                    if height >= V::LANES && width >= V::LANES {
                        store_square::<V, F>(from, V::LANES, V::LANES, to);
                    } else {
                        store_square::<V, F>(from, height, width, to);
                    }
                }
            }
        }
    }
}

/// Writes the columns of the square at the corner of `from`, which is `[height, width]`, to successive lines.
///
/// # Safety
/// `from` is readable, and a vector is writable in each of `width` lines from `to`.
#[inline(always)]
unsafe fn store_square<V: Vector, F: Format>(from: Rows<F::Element<V::T>>, height: usize, width: usize, to: *mut V::T) {
    // SAFETY: all of `from` is readable.
    let square = unsafe { F::square::<V>(from, height, width) };
    unrolled!(term in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below V::LANES => {
        if term < width {
            // SAFETY: it is one of the `width` lines.
            unsafe { square[term].store(to.add(term * lanes::<V::T>())) };
        }
    });
}
