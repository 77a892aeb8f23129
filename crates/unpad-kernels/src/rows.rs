//! Rows of numbers, wherever they live, and the elementwise kernels on them.

use std::ops::Range;

use crate::simd::Vector;

/// Where each row of a matrix starts. It says nothing of how many there are, or how long.
#[derive(Clone, Copy)]
pub(crate) enum Rows<T> {
    Strided { first: *mut T, stride: usize },
    Listed { list: *const *mut T, column: usize },
}

impl<T> Rows<T> {
    #[inline(always)]
    pub fn strided(first: *const T, stride: usize) -> Self {
        Self::Strided { first: first.cast_mut(), stride }
    }

    /// # Safety
    /// A list has an entry for `row`.
    #[inline(always)]
    pub unsafe fn at(self, row: usize) -> *mut T {
        match self {
            Self::Strided { first, stride } => first.wrapping_add(row * stride),
            // SAFETY: the caller's promise.
            Self::Listed { list, column } => unsafe { *list.add(row) }.wrapping_add(column),
        }
    }

    /// Without the first `rows` rows.
    #[inline(always)]
    pub fn down(self, rows: usize) -> Self {
        match self {
            Self::Strided { first, stride } => Self::Strided { first: first.wrapping_add(rows * stride), stride },
            Self::Listed { list, column } => Self::Listed { list: list.wrapping_add(rows), column },
        }
    }

    /// Without the first `columns` columns.
    #[inline(always)]
    pub fn right(self, columns: usize) -> Self {
        match self {
            Self::Strided { first, stride } => Self::Strided { first: first.wrapping_add(columns), stride },
            Self::Listed { list, column } => Self::Listed { list, column: column + columns },
        }
    }
}

/// [`Rows`] that know how many and how long they are. A debug build checks every part that is taken against that:
/// the regions of scratch share one block, so nothing else would see an overrun from one into the next.
#[derive(Clone, Copy)]
pub(crate) struct Area<T> {
    rows: Rows<T>,
    /// `[rows, columns]`
    #[cfg(debug_assertions)]
    shape: [usize; 2],
}

impl<T> Area<T> {
    pub const EMPTY: Self = Self::new(Rows::Strided { first: std::ptr::null_mut(), stride: 0 }, [0, 0]);

    #[inline(always)]
    const fn new(rows: Rows<T>, _shape: [usize; 2]) -> Self {
        Self {
            rows,
            #[cfg(debug_assertions)]
            shape: _shape,
        }
    }

    #[inline(always)]
    pub fn strided(first: *const T, stride: usize, shape: [usize; 2]) -> Self {
        Self::new(Rows::strided(first, stride), shape)
    }

    /// `list` has the address of each row.
    #[inline(always)]
    pub fn listed(list: *const *mut T, shape: [usize; 2]) -> Self {
        Self::new(Rows::Listed { list, column: 0 }, shape)
    }

    /// Panics, in a debug build, unless it has the rows before `rows` and the columns before `columns`.
    #[inline(always)]
    #[track_caller]
    fn check(&self, _rows: usize, _columns: usize) {
        #[cfg(debug_assertions)]
        assert!(
            _rows <= self.shape[0] && _columns <= self.shape[1],
            "[{_rows}, {_columns}] is outside {:?}",
            self.shape
        );
    }

    /// Without the first `rows` rows.
    #[inline(always)]
    pub fn down(self, rows: usize) -> Self {
        self.check(rows, 0);
        Self {
            rows: self.rows.down(rows),
            #[cfg(debug_assertions)]
            shape: [self.shape[0] - rows, self.shape[1]],
        }
    }

    /// These rows, from the first of these columns on.
    #[inline(always)]
    #[track_caller]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Rows<T> {
        self.check(rows.end, columns.end);
        self.rows.down(rows.start).right(columns.start)
    }

    /// The first of these columns in one row. It must be strided.
    #[inline(always)]
    #[track_caller]
    pub fn row(self, row: usize, columns: Range<usize>) -> *mut T {
        let Rows::Strided { first, .. } = self.part(row..row + 1, columns) else { unreachable!("the area is listed") };
        first
    }

    /// Its first row, cut into rows of this `shape`. It must be strided.
    #[inline(always)]
    pub fn reshaped(self, shape: [usize; 2]) -> Self {
        Self::strided(self.row(0, 0..shape[0] * shape[1]), shape[1], shape)
    }
}

/// The sum of the absolute values in `columns` of the first `rows` rows: zero only if all are, and finite only if so.
///
/// # Safety
/// Those elements are readable.
pub(crate) unsafe fn magnitude<V: Vector>(of: Rows<V::T>, rows: usize, columns: Range<usize>) -> V::T {
    V::enabled(
        #[inline(always)]
        move || {
            let mut total = V::zero();
            for row in 0..rows {
                let mut sum = V::zero();
                for at in columns.clone().step_by(V::LANES) {
                    // SAFETY: the caller's promise; the load stops at `columns.end`.
                    let value = unsafe { V::load_within(of.at(row), at, columns.end) };
                    sum = sum + value.at_least(V::zero() - value);
                }
                total = total + sum;
            }
            total.lanes().into_iter().fold(V::T::default(), |sum, lane| sum + lane)
        },
    )
}

/// `to = a + b`, or `to = a` without `b`, on `columns` of the first `rows` rows.
///
/// # Safety
/// Those elements are readable in `a` and `b`, and writable in `to`, which may be either of them.
pub(crate) unsafe fn add<V: Vector>(
    to: Rows<V::T>,
    a: Rows<V::T>,
    b: Option<Rows<V::T>>,
    rows: usize,
    columns: Range<usize>,
) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise; every access stops at `columns.end`.
        move || unsafe {
            for row in 0..rows {
                let (to, a, b) = (to.at(row), a.at(row), b.map(|b| b.at(row)));
                for at in columns.clone().step_by(V::LANES) {
                    let mut sum = V::load_within(a, at, columns.end);
                    if let Some(b) = b {
                        sum = sum + V::load_within(b, at, columns.end);
                    }
                    sum.store_within(to, at, columns.end);
                }
            }
        },
    );
}

/// Adds the sum of the first `rows` rows of `from` to `to`, on `columns`.
///
/// # Safety
/// Those elements are readable in `from` and writable in `to`.
pub(crate) unsafe fn add_column_sums<V: Vector>(to: *mut V::T, from: Rows<V::T>, rows: usize, columns: Range<usize>) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the caller's promise; every access stops at `columns.end`.
        move || unsafe {
            for first in columns.clone().step_by(4 * V::LANES) {
                let mut sums = [V::zero(); 4];
                for row in 0..rows {
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = *sum + V::load_within(from.at(row), first + index * V::LANES, columns.end);
                    }
                }
                for (index, sum) in sums.into_iter().enumerate() {
                    let at = first + index * V::LANES;
                    (V::load_within(to, at, columns.end) + sum).store_within(to, at, columns.end);
                }
            }
        },
    );
}
