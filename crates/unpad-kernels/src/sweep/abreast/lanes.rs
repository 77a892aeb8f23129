//! The kernels for rows that lie abreast: a *bundle* of sequences has one vector for each column.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use crate::Real;
use crate::rows::Rows;
use crate::simd::{MAX_LANES, Vector};

/// The columns that a product's weights are padded to.
pub(super) const COLUMN_STEP: usize = 4;

/// Some columns abreast: for each bundle a row, of `width` vectors.
#[derive(Clone, Copy)]
pub(crate) struct Turned<T> {
    pub bundles: Rows<T>,
    pub width: usize,
}

/// Each entry's contract is that of the function it points to.
#[allow(clippy::type_complexity, reason = "each type is written once more, in its function")]
pub(crate) struct LaneKernels<T> {
    /// The sequences in a bundle.
    pub lanes: usize,
    pub turn_in: unsafe fn(&[*mut T], Turned<T>),
    pub turn_out: unsafe fn(Turned<T>, &[*mut T]),
    pub multiply: unsafe fn(usize, Turned<T>, &[T], Option<Turned<T>>, Turned<T>),
    pub add_outer: unsafe fn(usize, Turned<T>, Turned<T>, *mut T),
    pub clear_idle: unsafe fn(usize, Turned<T>),
}

impl<T: Real> LaneKernels<T> {
    pub const fn of<V: Vector<T = T>>() -> Self {
        Self {
            lanes: V::LANES,
            turn_in: turn_in::<V>,
            turn_out: turn_out::<V>,
            multiply: multiply::<V>,
            add_outer: add_outer::<V>,
            clear_idle: clear_idle::<V>,
        }
    }
}

/// Lays `rows` abreast, with zeros in the lanes that are left.
///
/// # Safety
/// The rows have the width of `to`, which has a bundle for all of them and is this thread's.
unsafe fn turn_in<V: Vector>(rows: &[*mut V::T], to: Turned<V::T>) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Loads stop at a row's end, and stores at the last column.
        move || unsafe {
            for (bundle, rows) in rows.chunks(V::LANES).enumerate() {
                let (columns, mut first) = (to.bundles.at(bundle), 0);
                while first < to.width {
                    let mut square = [V::zero(); MAX_LANES];
                    unrolled!(lane in lanes below V::LANES => {
                        if let Some(&row) = rows.get(lane) {
                            square[lane] = V::load_within(row, first, to.width);
                        }
                    });
                    let square = V::transpose(square);
                    unrolled!(column in lanes below V::LANES => {
                        if first + column < to.width {
                            square[column].store(columns.add((first + column) * V::LANES));
                        }
                    });
                    first += V::LANES;
                }
            }
        },
    );
}

/// The reverse of [`turn_in`].
///
/// # Safety
/// The rows have the width of `from`, which has a bundle for all of them. They are this thread's.
unsafe fn turn_out<V: Vector>(from: Turned<V::T>, rows: &[*mut V::T]) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Loads stop at the last column, and stores at a row's end.
        move || unsafe {
            for (bundle, rows) in rows.chunks(V::LANES).enumerate() {
                let (columns, mut first) = (from.bundles.at(bundle), 0);
                while first < from.width {
                    let mut square = [V::zero(); MAX_LANES];
                    unrolled!(column in lanes below V::LANES => {
                        if first + column < from.width {
                            square[column] = V::load(columns.add((first + column) * V::LANES));
                        }
                    });
                    let square = V::transpose(square);
                    unrolled!(lane in lanes below V::LANES => {
                        if let Some(&row) = rows.get(lane) {
                            square[lane].store_within(row, first, from.width);
                        }
                    });
                    first += V::LANES;
                }
            }
        },
    );
}

/// `out = start + left · weights`, each sum from zero and in sequence. `weights` is `[left.width, out.width]`, with rows
/// that are padded to [`COLUMN_STEP`].
///
/// # Safety
/// All three have so many `bundles`. `start` is as wide as `out`, which is this thread's and does not overlap `left`.
unsafe fn multiply<V: Vector>(
    bundles: usize,
    left: Turned<V::T>,
    weights: &[V::T],
    start: Option<Turned<V::T>>,
    out: Turned<V::T>,
) {
    let pitch = out.width.next_multiple_of(COLUMN_STEP);
    assert_eq!(weights.len(), left.width * pitch);
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. Weights are read within the pitch, and results stored within the width.
        move || unsafe {
            for bundle in 0..bundles {
                let (terms, results) = (left.bundles.at(bundle), out.bundles.at(bundle));
                let start = start.map(
                    #[inline(always)]
                    |start| start.bundles.at(bundle),
                );
                let mut first = 0;
                macro_rules! columns {
                    ($count:expr) => {{
                        let mut sums = [V::zero(); $count];
                        for term in 0..left.width {
                            let (term, weights) =
                                (V::load(terms.add(term * V::LANES)), weights.as_ptr().add(term * pitch));
                            for column in 0..$count {
                                sums[column] = term.mul_add(V::splat(*weights.add(first + column)), sums[column]);
                            }
                        }
                        for column in 0..$count {
                            let at = (first + column) * V::LANES;
                            match start {
                                _ if first + column >= out.width => {}
                                Some(start) => (V::load(start.add(at)) + sums[column]).store(results.add(at)),
                                None => sums[column].store(results.add(at)),
                            }
                        }
                        first += $count;
                    }};
                }
                while first + 2 * COLUMN_STEP <= pitch {
                    columns!(2 * COLUMN_STEP);
                }
                while first < pitch {
                    columns!(COLUMN_STEP);
                }
            }
        },
    );
}

/// Adds each column of `left` times each of `right` to `sums`, `[left.width, right.width]` vectors, lane by lane.
///
/// # Safety
/// Both have so many `bundles`, and `sums` is this thread's.
unsafe fn add_outer<V: Vector>(bundles: usize, left: Turned<V::T>, right: Turned<V::T>, sums: *mut V::T) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise, and each index is below its count.
        move || unsafe {
            let mut first = 0;
            macro_rules! rows {
                ($count:expr) => {{
                    for column in 0..right.width {
                        let at = |row| sums.add(((first + row) * right.width + column) * V::LANES);
                        let mut own = [V::zero(); $count];
                        for bundle in 0..bundles {
                            let factor = V::load(right.bundles.at(bundle).add(column * V::LANES));
                            let others = left.bundles.at(bundle).add(first * V::LANES);
                            for row in 0..$count {
                                own[row] = factor.mul_add(V::load(others.add(row * V::LANES)), own[row]);
                            }
                        }
                        for row in 0..$count {
                            (V::load(at(row)) + own[row]).store(at(row));
                        }
                    }
                    first += $count;
                }};
            }
            while first + 8 <= left.width {
                rows!(8);
            }
            while first + 2 <= left.width {
                rows!(2);
            }
            while first < left.width {
                rows!(1);
            }
        },
    );
}

/// Zeroes the lanes of the last bundle that come after so many `sequences`.
///
/// # Safety
/// `of` has a bundle for all of those, and is this thread's.
unsafe fn clear_idle<V: Vector>(sequences: usize, of: Turned<V::T>) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise. A bundle that is not full is the one at this index.
        move || unsafe {
            let used = sequences % V::LANES;
            for column in 0..if used == 0 { 0 } else { of.width } {
                let at = of.bundles.at(sequences / V::LANES).add(column * V::LANES);
                V::load_part(at, used).store(at);
            }
        },
    );
}
