//! A caller's array together with the arrangement of its rows.

use std::any::TypeId;
use std::mem::ManuallyDrop;

use ndarray::{ArrayBase, Axis, Dimension, Ix2, Ix3, RawData, RawDataSubst, ViewRepr};

use crate::product::share;
use crate::{Place, Schedule, team};

/// ndarray's `ArrayView` with its element type spelled out, which makes a struct that holds one covariant in `'a`.
pub type View<'a, T, D> = ArrayBase<ViewRepr<&'a T>, D, T>;
/// The same for `ArrayViewMut`.
pub type ViewMut<'a, T, D> = ArrayBase<ViewRepr<&'a mut T>, D, T>;

/// `[major, minor, width]` with contiguous rows, to read.
#[derive(Clone, Copy)]
pub struct Placed<'a, T>(pub View<'a, T, Ix3>, pub Place);

/// `[major, minor, width]` with contiguous rows, to write.
pub struct PlacedMut<'a, T>(pub ViewMut<'a, T, Ix3>, pub Place);

/// Whether the rows of `array`, along its last axis, are contiguous.
fn has_contiguous_rows<S: RawData, D: Dimension>(array: &ArrayBase<S, D>) -> bool {
    let last = Axis(array.ndim() - 1);
    array.stride_of(last) == 1 || array.len_of(last) <= 1 || array.is_empty()
}

macro_rules! addressing {
    ($placed:ident) => {
        impl<T> $placed<'_, T> {
            /// Panics unless it has a contiguous row of `width` for every token of `schedule`.
            pub(crate) fn check(&self, schedule: &Schedule, width: usize) {
                let (major, minor, columns) = self.0.dim();
                let fits = match self.1 {
                    Place::Padded => major >= schedule.padded_steps() && minor == schedule.batch(),
                    Place::Ragged | Place::Packed => major == schedule.tokens() && minor == 1,
                };
                assert!(fits && columns == width && has_contiguous_rows(&self.0));
            }

            /// The row of the sequence at `rank`, at a `time` within its length.
            #[inline]
            pub(crate) fn row(&self, schedule: &Schedule, rank: usize, time: usize) -> *mut T {
                let ([major, minor], strides) = (schedule.position(self.1, rank, time), self.0.strides());
                debug_assert!(major < self.0.dim().0 && minor < self.0.dim().1, "outside the array");
                self.0.as_ptr().cast_mut().wrapping_offset(major as isize * strides[0] + minor as isize * strides[1])
            }

            /// Fills `rows` with the row that each sequence from rank `first` on has at this `step` of a direction.
            #[inline]
            pub(crate) fn rows_of(
                &self,
                schedule: &Schedule,
                first: usize,
                step: usize,
                reverse: bool,
                rows: &mut [*mut T],
            ) {
                let sequences = &schedule.order()[first..first + rows.len()];
                if !reverse && self.1 == Place::Padded && !schedule.has_gaps() {
                    debug_assert!(step < self.0.dim().0, "outside the array");
                    let (strides, corner) = (self.0.strides(), self.0.as_ptr().cast_mut());
                    let (now, stride) = (corner.wrapping_offset(step as isize * strides[0]), strides[1]);
                    let each = rows.iter_mut().zip(sequences);
                    return each.for_each(|(row, &sequence)| *row = now.wrapping_offset(sequence as isize * stride));
                }
                for (row, rank) in rows.iter_mut().zip(first..) {
                    *row = self.row(schedule, rank, schedule.time(rank, step, reverse));
                }
            }

            /// For each step of a direction, the row of the sequence at `rank`, which has a step.
            #[inline]
            pub(crate) fn track(&self, schedule: &Schedule, rank: usize, reverse: bool) -> impl Fn(usize) -> *mut T {
                let row = move |step| self.row(schedule, rank, schedule.time(rank, step, reverse));
                let is_even = self.1 == Place::Ragged || (self.1 == Place::Padded && !schedule.has_gaps());
                let (first, stride) = (row(0), self.0.strides()[0] * if reverse { -1 } else { 1 });
                #[inline(always)]
                move |step| if is_even { first.wrapping_offset(step as isize * stride) } else { row(step) }
            }
        }
    };
}
addressing!(Placed);
addressing!(PlacedMut);

impl<T: Copy> Placed<'_, T> {
    /// The first number of that row.
    #[inline]
    pub(crate) fn number(&self, schedule: &Schedule, rank: usize, time: usize) -> T {
        let [major, minor] = schedule.position(self.1, rank, time);
        self.0[[major, minor, 0]]
    }
}

/// Whether the sequence at `rank` is reset just before its `step`, in a direction that is `reverse` or not.
///
/// A mark separates its time from the one before, whichever way the sequence is read.
#[inline]
pub(crate) fn is_reset(marks: &Placed<bool>, schedule: &Schedule, reverse: bool, rank: usize, step: usize) -> bool {
    let length = schedule.length(rank);
    let time = if reverse { length.wrapping_sub(step) } else { step };
    step < length && time < length && marks.number(schedule, rank, time)
}

/// Panics unless `array` has a contiguous row of `width` for every sequence of `schedule`.
pub(crate) fn check_rows<S: RawData>(array: &ArrayBase<S, Ix2>, schedule: &Schedule, width: usize) {
    assert!(array.dim() == (schedule.batch(), width) && has_contiguous_rows(array));
}

/// The row of the sequence at `rank`, in such an array.
#[inline]
pub(crate) fn row_of<S: RawData>(array: &ArrayBase<S, Ix2>, schedule: &Schedule, rank: usize) -> *mut S::Elem {
    array.as_ptr().cast_mut().wrapping_offset(schedule.order()[rank] as isize * array.strides()[0])
}

/// `array` itself, if its elements are of the type `B`.
pub fn as_type<S, B, D>(array: ArrayBase<S, D>) -> Option<ArrayBase<S::Output, D>>
where
    S: RawDataSubst<B, Elem: 'static>,
    B: 'static,
    D: Dimension,
{
    (TypeId::of::<S::Elem>() == TypeId::of::<B>()).then(|| {
        // SAFETY: the element types are one, and `RawDataSubst` changes nothing else, so the two arrays are one type.
        // The original is not dropped.
        unsafe { std::mem::transmute_copy(&ManuallyDrop::new(array)) }
    })
}

/// Calls `work` on the two arrays' rows of every token, on several threads if there are many.
pub fn zip_rows<A: Send + Sync, B: Sync>(
    schedule: &Schedule,
    to: PlacedMut<A>,
    from: Placed<B>,
    work: impl Fn(&mut [A], &[B]) + Sync,
) {
    /// A guess at the elements that repay a thread.
    const PART: usize = 1 << 15;
    let width = to.0.dim().2;
    if width == 0 {
        return;
    }
    to.check(schedule, width);
    from.check(schedule, width);
    let parts = (schedule.tokens() * width).div_ceil(PART).min(8 * team::threads()).min(schedule.steps());
    team::for_each(0..parts, team::threads(), |part| {
        for time in share(schedule.steps(), parts, part) {
            for rank in 0..schedule.step_rows(time).len() {
                // SAFETY: both arrays have this token's row, of `width` elements, and it is visited once.
                unsafe {
                    let to = std::slice::from_raw_parts_mut(to.row(schedule, rank, time), width);
                    work(to, std::slice::from_raw_parts(from.row(schedule, rank, time), width));
                }
            }
        }
    });
}
