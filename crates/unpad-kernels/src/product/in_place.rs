//! Products of a few rows, which read an unpacked matrix where it lies: packing it would take longer than they do.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocks::runs_of_lines;
use super::format::{Format, with_format};
use super::pack::Lookahead;
use super::{DEPTH, Elements, Product, Unpacked, lanes, stride_of, vectors};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{Vector, prefetch};

/// The most rows that are quicker in place than with packing.
const MAX_ROWS: usize = 8;
/// The lines of partial sums that a straight matrix is streamed past: half of the smallest L1.
const SUM_LINES: usize = 256;
/// The rows of a straight matrix that are streamed at once.
const STREAMS: usize = 16;

/// Whether `MAX_ROWS` suit, or half as many. Narrow registers run out, and widening leaves less to gain.
const fn takes_max_rows<V>(element_bytes: usize) -> bool {
    vectors::<V>() == 1 && element_bytes > 2
}

/// Whether [`multiply`] takes this product.
#[inline(always)]
pub(super) fn suits<V: Vector>(product: &Product<V::T>, matrix: &Unpacked<V::T>) -> bool {
    let (is_strided, element_bytes) = match matrix.elements {
        Elements::Full(rows) => (matches!(rows, Rows::Strided { .. }), size_of::<V::T>()),
        Elements::F16(rows) => (matches!(rows, Rows::Strided { .. }), 2),
        Elements::Bf16(rows) => (matches!(rows, Rows::Strided { .. }), 2),
    };
    let most = if takes_max_rows::<V>(element_bytes) { MAX_ROWS } else { MAX_ROWS / 2 };
    product.rows <= most && !product.transposed && is_strided
}

/// Computes `product` with `matrix` as its right operand.
///
/// # Safety
/// It is valid with that, has rows, lines and terms, and [`suits`].
pub(super) unsafe fn multiply<V: Vector>(product: &Product<V::T>, matrix: &Unpacked<V::T>) {
    // SAFETY: the rows are the matrix's.
    with_format!(matrix.elements, V::T, |rows: F| unsafe { in_format::<V, F>(product, matrix, rows) })
}

/// # Safety
/// That of [`multiply`], where `rows` are the elements of `matrix`.
unsafe fn in_format<V: Vector, F: Format>(
    product: &Product<V::T>,
    matrix: &Unpacked<V::T>,
    rows: Rows<F::Element<V::T>>,
) {
    // SAFETY: each arm has room for the product's rows.
    unsafe {
        match product.rows {
            1 => with_room::<V, F, 1>(product, matrix, rows),
            2 if const { size_of::<F::Element<V::T>>() > 2 } => with_room::<V, F, 2>(product, matrix, rows),
            2..=4 => with_room::<V, F, 4>(product, matrix, rows),
            _ if const { takes_max_rows::<V>(size_of::<F::Element<V::T>>()) } => {
                with_room::<V, F, MAX_ROWS>(product, matrix, rows)
            }
            _ => unreachable!("it does not suit"),
        }
    }
}

/// # Safety
/// That of [`in_format`], for at most `ROWS` rows.
unsafe fn with_room<V: Vector, F: Format, const ROWS: usize>(
    product: &Product<V::T>,
    matrix: &Unpacked<V::T>,
    rows: Rows<F::Element<V::T>>,
) {
    // Each gets a copy of the product, of which the compiler knows that no store changes it.
    if matrix.transposed {
        V::enabled(
            #[inline(always)]
            // SAFETY: the product is valid with these rows, which are transposed.
            || unsafe { transposed::<V, F, ROWS>(&product.clone(), rows, matrix.columns) },
        );
    } else {
        V::enabled(
            #[inline(always)]
            // SAFETY: the product is valid with these rows, which are straight.
            || unsafe { straight::<V, F, ROWS>(&product.clone(), rows, matrix.columns) },
        );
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

/// Transposes `matrix` a square at a time in registers, so that each lane meets its terms in sequence.
///
/// # Safety
/// That of [`multiply`], for at most `ROWS` rows.
#[inline(always)]
unsafe fn transposed<V: Vector, F: Format, const ROWS: usize>(
    product: &Product<V::T>,
    matrix: Rows<F::Element<V::T>>,
    columns: usize,
) {
    let (lanes, side) = (lanes::<V::T>(), F::PER_LANE * V::LANES);
    // SAFETY: the product is valid, and has rows.
    let left = unsafe { left_rows::<V::T, ROWS>(product) };
    for (lines, next_line) in runs_of_lines(product, 1) {
        let (rows, height) = (matrix.down(lines.start * lanes), columns - lines.start * lanes);
        let mut lookahead = Lookahead::new(matrix.down(next_line * lanes), product.depth);
        for from in (0..product.depth).step_by(DEPTH) {
            let to = product.depth.min(from + DEPTH);
            let mut sums = [[V::zero(); ROWS]; 4];
            let mut rest = from;
            if const { V::LOADS_COLUMNS && F::IS_LOADED_AS_IS } && height >= lanes {
                rest = to - (to - from) % (4 * F::PER_LANE);
                // SAFETY: the matrix has a whole line of rows here, and both operands have these terms.
                unsafe { add_by_fours::<V, F, ROWS>(&mut sums, &left, from..rest, rows) };
            }
            for k in (rest..to).step_by(side) {
                lookahead.fetch(lanes * side * size_of::<F::Element<V::T>>());
                let is_whole = height >= lanes && to - k >= side;
                unrolled!(part in [0 1 2 3] below vectors::<V>() => {
                    let (corner, sums) = (rows.down(part * V::LANES).right(k), &mut sums[part]);
                    let height = height.saturating_sub(part * V::LANES);
                    // SAFETY: the matrix has `height` rows from the corner, and both operands have `to` terms.
                    unsafe {
                        if is_whole {
                            add_square::<V, F, ROWS>(sums, &left, k, corner, V::LANES, side);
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
                        unsafe { product.add_block(from, row, column, sums[part][row]) };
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
    unrolled!(term in terms below F::PER_LANE * V::LANES => {
        if term < width {
            let column = F::column(&square, term);
            for row in 0..ROWS {
                // SAFETY: it is one of the `width` terms.
                sums[row] = V::splat(unsafe { *left[row].add(k + term) }).mul_add(column, sums[row]);
            }
        }
    });
}

/// Adds `terms` to the sums of the two vectors of a line. Four columns at a time leave registers for the sums.
///
/// # Safety
/// `matrix` is strided. It has those terms in a line of rows, and `left` in each of its own. They fill whole fours.
#[inline(always)]
unsafe fn add_by_fours<V: Vector, F: Format, const ROWS: usize>(
    sums: &mut [[V; ROWS]; 4],
    left: &[*const V::T; ROWS],
    terms: Range<usize>,
    matrix: Rows<F::Element<V::T>>,
) {
    let stride = stride_of(matrix) * size_of::<F::Element<V::T>>();
    // The second vector is a cache line behind: all rows may fall into one set of the cache, which holds only half.
    let lag = F::PER_LANE * lanes::<V::T>();
    for leading in (terms.start..terms.end + lag).step_by(4 * F::PER_LANE) {
        unrolled!(part in [0 1] below vectors::<V>() => {
            let k = leading.wrapping_sub(part * lag);
            if terms.contains(&k) {
                // SAFETY: the row is one of the line's, and four lanes from `k` on are among the terms.
                let columns = unsafe { V::load_four_columns(matrix.at(part * V::LANES).add(k).cast(), stride) };
                unrolled!(term in lanes below 4 * F::PER_LANE => {
                    let column = F::column(&columns, term);
                    for row in 0..ROWS {
                        // SAFETY: it is one of the terms.
                        let factor = V::splat(unsafe { *left[row].add(k + term) });
                        sums[part][row] = factor.mul_add(column, sums[part][row]);
                    }
                });
            }
        });
    }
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
                    unsafe { product.add_block(from, row, first + vector * V::LANES, (*sums.add(vector))[row]) };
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
