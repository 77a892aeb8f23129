//! Products of a few rows, which read an unpacked matrix where it lies: packing it would take longer than they do.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocks::runs_of_lines;
use super::format::Format;
use super::pack::{Lookahead, rows_of_line};
use super::{DEPTH, Product, Unpacked, lanes, stride_of, vectors};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{Vector, prefetch};

/// The most rows that are quicker in place than with packing. Smaller registers hold the sums of half as many.
const MAX_ROWS: usize = 8;
/// The lines of partial sums that a straight matrix is streamed past: half of the smallest L1.
const SUM_LINES: usize = 256;
/// The rows of a straight matrix that are streamed at once.
const STREAMS: usize = 16;

/// Whether [`multiply`] takes this product.
#[inline(always)]
pub(super) fn suits<V: Vector, E>(product: &Product<V::T>, matrix: &Unpacked<E>) -> bool {
    let (Unpacked::Transposed { rows, .. } | Unpacked::Straight { rows, .. }) = matrix;
    let most = if vectors::<V>() == 1 { MAX_ROWS } else { MAX_ROWS / 2 };
    product.rows <= most && !product.transposed && matches!(rows, Rows::Strided { .. })
}

/// Computes `product` with `matrix` as its right operand.
///
/// # Safety
/// It is valid with that, has rows, lines and terms, and [`suits`].
pub(super) unsafe fn multiply<V: Vector, F: Format>(product: &Product<V::T>, matrix: &Unpacked<F::Element<V::T>>) {
    // SAFETY: each arm has room for the rows that it is given, which are the product's.
    unsafe {
        match product.rows {
            1 => with_rows::<V, F, 1>(product, matrix),
            2 => with_rows::<V, F, 2>(product, matrix),
            3 | 4 => with_rows::<V, F, 4>(product, matrix),
            _ if const { vectors::<V>() == 1 } => with_rows::<V, F, MAX_ROWS>(product, matrix),
            _ => unreachable!("it does not suit"),
        }
    }
}

/// # Safety
/// That of [`multiply`], for at most `ROWS` rows.
unsafe fn with_rows<V: Vector, F: Format, const ROWS: usize>(
    product: &Product<V::T>,
    matrix: &Unpacked<F::Element<V::T>>,
) {
    match *matrix {
        Unpacked::Transposed { rows, units } => V::enabled(
            #[inline(always)]
            // SAFETY: the two functions have the same contract.
            || unsafe { transposed::<V, F, ROWS>(&product.clone(), rows, units) },
        ),
        Unpacked::Straight { rows, columns } => V::enabled(
            #[inline(always)]
            // SAFETY: the two functions have the same contract.
            || unsafe { straight::<V, F, ROWS>(&product.clone(), rows, columns) },
        ),
    }
}

/// The rows of the left operand. Spare ones repeat the last, and their sums are not stored.
///
/// # Safety
/// The product is valid, and has rows.
#[inline(always)]
unsafe fn left_rows<T: Copy, const ROWS: usize>(product: &Product<T>) -> [*const T; ROWS] {
    // SAFETY: it is a row of the product.
    std::array::from_fn(|row| unsafe { product.left.at(row.min(product.rows - 1)) }.cast_const())
}

/// Adds `sum` to what the blocks before term `from` left in the result, in `row` from `column` on.
///
/// # Safety
/// The product is valid, and has that row and the line of that column.
#[inline(always)]
unsafe fn add_block<V: Vector>(product: &Product<V::T>, from: usize, row: usize, column: usize, mut sum: V) {
    if let Some(start) = product.start_at(from) {
        // SAFETY: `start` and `out` both have this row, and the load stops at their end.
        sum = unsafe { V::load_within(start.at(row), column, product.columns) } + sum;
    }
    // SAFETY: `out` has this row, and the store stops at its end.
    unsafe { sum.store_within(product.out.at(row), column, product.columns) };
}

/// Transposes `matrix` a square at a time in registers, so that each lane meets its terms in sequence.
///
/// # Safety
/// That of [`multiply`], for at most `ROWS` rows.
#[inline(always)]
unsafe fn transposed<V: Vector, F: Format, const ROWS: usize>(
    product: &Product<V::T>,
    matrix: Rows<F::Element<V::T>>,
    units: usize,
) {
    let lanes = lanes::<V::T>();
    // SAFETY: the product is valid, and has rows.
    let left = unsafe { left_rows::<V::T, ROWS>(product) };
    for (lines, next_line) in runs_of_lines(product, 1) {
        let (rows, height) = rows_of_line(matrix, units, lines.start, lanes);
        let mut lookahead = Lookahead::new(rows_of_line(matrix, units, next_line, lanes).0, product.depth);
        for from in (0..product.depth).step_by(DEPTH) {
            let to = product.depth.min(from + DEPTH);
            let mut sums = [[V::zero(); ROWS]; 4];
            for k in (from..to).step_by(V::LANES) {
                lookahead.fetch(lanes * V::LANES * size_of::<F::Element<V::T>>());
                let is_whole = height >= lanes && to - k >= V::LANES;
                unrolled!(part in [0 1 2 3] below vectors::<V>() => {
                    let (corner, sums) = (rows.down(part * V::LANES).right(k), &mut sums[part]);
                    let height = height.saturating_sub(part * V::LANES);
                    // SAFETY: the matrix has `height` rows from the corner, and both operands have `to` terms.
                    unsafe {
                        if is_whole {
                            add_square::<V, F, ROWS>(sums, &left, k, corner, V::LANES, V::LANES);
                        } else {
                            add_square::<V, F, ROWS>(sums, &left, k, corner, height, to - k);
                        }
                    }
                });
            }
            unrolled!(row in [0 1 2 3 4 5 6 7] below ROWS => {
                if row < product.rows {
                    for part in 0..vectors::<V>() {
                        let column = lines.start * lanes + part * V::LANES;
                        // SAFETY: the row is the product's, and the column is in one of its lines.
                        unsafe { add_block(product, from, row, column, sums[part][row]) };
                    }
                }
            });
        }
    }
}

/// Adds to each row's sums its terms from `k` on, times the transposed square at the corner of `[height, width]`.
///
/// # Safety
/// That part of the matrix is readable, and so are `width` terms from `k` in each row of `left`.
#[inline(always)]
unsafe fn add_square<V: Vector, F: Format, const ROWS: usize>(
    sums: &mut [V; ROWS],
    left: &[*const V::T; ROWS],
    k: usize,
    corner: Rows<F::Element<V::T>>,
    height: usize,
    width: usize,
) {
    // SAFETY: all of `[height, width]` is readable.
    let square = unsafe { F::square::<V>(corner, height, width) };
    unrolled!(term in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below V::LANES => {
        if term < width {
            for row in 0..ROWS {
                // SAFETY: it is one of the `width` terms.
                sums[row] = V::splat(unsafe { *left[row].add(k + term) }).mul_add(square[term], sums[row]);
            }
        }
    });
}

/// Streams a few rows of `matrix` at a time from end to end, past partial sums that wait in L1.
///
/// # Safety
/// That of [`multiply`], for at most `ROWS` rows.
#[inline(always)]
unsafe fn straight<V: Vector, F: Format, const ROWS: usize>(
    product: &Product<V::T>,
    matrix: Rows<F::Element<V::T>>,
    columns: usize,
) {
    #[repr(align(64))]
    struct Room(MaybeUninit<[u8; SUM_LINES * LINE]>);
    let mut room = Room(MaybeUninit::uninit());
    let sums = room.0.as_mut_ptr().cast::<[V; ROWS]>();
    // As many vectors at once as the registers hold the sums of.
    let together = if ROWS == MAX_ROWS || ROWS == 4 && vectors::<V>() > 1 { 2 } else { 4 };
    // SAFETY: the product is valid, and has rows.
    let left = unsafe { left_rows::<V::T, ROWS>(product) };
    for (lines, _) in runs_of_lines(product, SUM_LINES / ROWS) {
        let first = lines.start * lanes::<V::T>();
        let count = lines.len() * vectors::<V>();
        let whole = count.min((columns - first) / V::LANES) / together * together;
        for from in (0..product.depth).step_by(DEPTH) {
            let to = product.depth.min(from + DEPTH);
            // SAFETY: `ROWS` times the lines of a run are at most `SUM_LINES`, and zero bits are the number zero.
            unsafe { sums.write_bytes(0, count) };
            for k in (from..to).step_by(STREAMS) {
                let terms = k..to.min(k + STREAMS);
                let patch = |vector: usize| (sums.wrapping_add(vector), matrix.right(first + vector * V::LANES));
                // SAFETY: the terms are the product's, and the vectors are among the `count` that have sums. Each
                // call is given no more columns than the matrix has from there on.
                unsafe {
                    for (sums, matrix) in (0..whole).step_by(together).map(patch) {
                        match together {
                            2 => add_terms::<V, F, ROWS, 2>(sums, &left, terms.clone(), matrix, 2 * V::LANES),
                            _ => add_terms::<V, F, ROWS, 4>(sums, &left, terms.clone(), matrix, 4 * V::LANES),
                        }
                    }
                    for vector in whole..count {
                        let ((sums, matrix), width) =
                            (patch(vector), columns.saturating_sub(first + vector * V::LANES));
                        add_terms::<V, F, ROWS, 1>(sums, &left, terms.clone(), matrix, width);
                    }
                }
            }
            for row in 0..product.rows {
                for vector in 0..count {
                    // SAFETY: these sums were zeroed above, and belong to a row and a line of the product.
                    unsafe { add_block(product, from, row, first + vector * V::LANES, (*sums.add(vector))[row]) };
                }
            }
        }
    }
}

/// Adds `left[.., terms] · matrix[terms, ..width]` to the sums of `VECTORS` vectors at `place`.
///
/// # Safety
/// Those sums are initialised, and those elements readable. The matrix is strided.
#[inline(always)]
unsafe fn add_terms<V: Vector, F: Format, const ROWS: usize, const VECTORS: usize>(
    place: *mut [V; ROWS],
    left: &[*const V::T; ROWS],
    terms: Range<usize>,
    matrix: Rows<F::Element<V::T>>,
    width: usize,
) {
    let (place, stride) = (place.cast::<[[V; ROWS]; VECTORS]>(), stride_of(matrix));
    // SAFETY: the sums are initialised, and strided rows have no list to read.
    let (mut sums, first) = unsafe { (*place, matrix.at(0)) };
    for k in terms {
        let row = first.wrapping_add(k * stride);
        for vector in 0..VECTORS {
            if (vector * V::LANES * size_of::<F::Element<V::T>>()).is_multiple_of(LINE) {
                prefetch(row.wrapping_add(STREAMS * stride + vector * V::LANES).cast());
            }
            // SAFETY: `width` columns of this row are readable.
            let right = unsafe { F::load_within::<V>(row, vector * V::LANES, width) };
            for row in 0..ROWS {
                // SAFETY: each row has term `k`.
                sums[vector][row] = V::splat(unsafe { *left[row].add(k) }).mul_add(right, sums[vector][row]);
            }
        }
    }
    // SAFETY: they were read from there.
    unsafe { *place = sums };
}
