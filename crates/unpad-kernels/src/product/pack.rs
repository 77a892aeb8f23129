//! Turns a row-major matrix into panels.

use std::ops::Range;

use super::format::{Format, with_format};
use super::{Unpacked, lanes};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{Vector, enabled, prefetch};

/// How many rows ahead a straight matrix is fetched. The CPU does not follow short pieces of long rows by itself.
const ROWS_AHEAD: usize = 16;

/// [`pack`], for some vector and form of panel.
pub(crate) type Pack<T> = unsafe fn(&Unpacked<T>, Range<usize>, Range<usize>, Rows<T>);

// What each line of a panel holds. A const parameter cannot be an enum.
/// One term, in the compute type.
pub(crate) const TERMS: u8 = 0;
/// Two terms, rounded to bf16 by ordinary instructions.
pub(crate) const PAIRS: u8 = 1;
/// The same bits, from the instruction for them.
pub(crate) const CONVERTED_PAIRS: u8 = 2;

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

/// Writes `matrix[depth, lines]` as panels that hold `HOLD`, one to each row of `panels`. Padding is zero.
///
/// # Safety
/// That part of `matrix` is readable. `lines.len()` panels are writable, with a line for each term or pair of `depth`.
/// Pairs need a vector of f32, and converted ones a CPU with its bf16 instructions.
pub(crate) unsafe fn pack<V: Vector, const HOLD: u8>(
    matrix: &Unpacked<V::T>,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    let &Unpacked { elements, columns, transposed: is_transposed } = matrix;
    // SAFETY: the three functions have the same contract, which includes the instructions.
    with_format!(elements, V::T, |rows: F| unsafe {
        enabled!(V, HOLD == CONVERTED_PAIRS, {
            if is_transposed {
                transposed::<V, F, HOLD>(rows, columns, lines, depth, panels)
            } else {
                straight::<V, F, HOLD>(rows, columns, lines, depth, panels)
            }
        })
    })
}

const fn terms_per_line(hold: u8) -> usize {
    if hold == TERMS { 1 } else { 2 }
}

/// What a line holds of a term and, if it is to hold a pair, of the next one.
///
/// # Safety
/// For converted pairs, this CPU has the vector's bf16 instructions.
#[inline(always)]
unsafe fn held<V: Vector, const HOLD: u8>(term: V, next: impl FnOnce() -> V) -> V {
    match HOLD {
        TERMS => term,
        PAIRS => term.pair(next()),
        // SAFETY: this CPU has the instruction.
        _ => unsafe { term.convert_pair(next()) },
    }
}

/// # Safety
/// That of [`pack`].
#[inline(always)]
unsafe fn straight<V: Vector, F: Format, const HOLD: u8>(
    rows: Rows<F::Element<V::T>>,
    columns: usize,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    let (lanes, step) = (lanes::<V::T>(), terms_per_line(HOLD));
    // SAFETY: the row is one of `depth`. This is only called if there is one.
    let row = |k: usize| unsafe { rows.at(k.min(depth.end - 1)) };
    // A few panels at a time, so that both the reads and the writes are a few streams.
    for first in lines.clone().step_by(4) {
        for (index, k) in depth.clone().step_by(step).enumerate() {
            let (terms, next_terms) = (row(k), row(k + 1));
            let ahead = [row(k + ROWS_AHEAD), row(k + 1 + ROWS_AHEAD)];
            let next_end = if k + 1 < depth.end { columns } else { 0 };
            for line in first..lines.end.min(first + 4) {
                ahead[..step].iter().for_each(|row| prefetch(row.wrapping_add(line * lanes).cast()));
                for lane in (0..lanes).step_by(V::LANES) {
                    let column = line * lanes + lane;
                    // SAFETY: the loads stop at the rows' end, and the store is to these terms' line of their panel.
                    unsafe {
                        let to = panels.at(line - lines.start).add(index * lanes + lane);
                        held::<V, HOLD>(
                            F::load_within(terms, column, columns),
                            #[inline(always)]
                            || F::load_within(next_terms, column, next_end),
                        )
                        .store(to);
                    }
                }
            }
        }
    }
}

/// # Safety
/// That of [`pack`].
#[inline(always)]
unsafe fn transposed<V: Vector, F: Format, const HOLD: u8>(
    rows: Rows<F::Element<V::T>>,
    columns: usize,
    lines: Range<usize>,
    depth: Range<usize>,
    panels: Rows<V::T>,
) {
    let (lanes, side) = (lanes::<V::T>(), F::PER_LANE * V::LANES);
    for line in lines.clone() {
        let mut lookahead = Lookahead::new(rows.down((line + 1) * lanes).right(depth.start), depth.len());
        for k in depth.clone().step_by(side) {
            lookahead.fetch(lanes * side * size_of::<F::Element<V::T>>());
            for lane in (0..lanes).step_by(V::LANES) {
                let from = rows.down(line * lanes + lane).right(k);
                let (height, width) = (columns.saturating_sub(line * lanes + lane), depth.end - k);
                // SAFETY: `from` has `height` rows and `width` terms, which are the last `width` of this line's panel.
                unsafe {
                    let to = panels.at(line - lines.start).add((k - depth.start) / terms_per_line(HOLD) * lanes + lane);
                    if height >= V::LANES && width >= side {
                        store_square::<V, F, HOLD>(from, V::LANES, side, to);
                    } else {
                        store_square::<V, F, HOLD>(from, height, width, to);
                    }
                }
            }
        }
    }
}

/// Writes the columns of the square at the corner of `from`, which is `[height, width]`, to successive lines.
///
/// # Safety
/// That of [`pack`], where `from` is the matrix and `to` is in a panel with room for `width` more terms.
#[inline(always)]
unsafe fn store_square<V: Vector, F: Format, const HOLD: u8>(
    from: Rows<F::Element<V::T>>,
    height: usize,
    width: usize,
    to: *mut V::T,
) {
    // SAFETY: all of `from` is readable.
    let square = unsafe { F::square::<V>(from, height, width) };
    unrolled!(index in terms below F::PER_LANE * V::LANES / terms_per_line(HOLD) => {
        let term = index * terms_per_line(HOLD);
        if term < width {
            // SAFETY: the line is that of one of the `width` terms.
            unsafe {
                held::<V, HOLD>(F::column(&square, term), #[inline(always)] || F::column(&square, term + 1))
                    .store(to.add(index * lanes::<V::T>()));
            }
        }
    });
}
