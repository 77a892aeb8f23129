//! A caller's array together with the arrangement of its rows.

use ndarray::{ArrayBase, ArrayViewMut2, Ix3, RawData, ViewRepr};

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

/// The addresses of a batch's rows, in an array that was checked against the schedule.
#[derive(Clone, Copy)]
pub(crate) struct Addresses<T> {
    first: *mut T,
    strides: [isize; 2],
    place: Place,
}

// SAFETY: it only computes addresses; whoever follows one answers for that.
unsafe impl<T> Sync for Addresses<T> {}

impl<T> Addresses<T> {
    fn new<S: RawData<Elem = T>>(array: &ArrayBase<S, Ix3>, place: Place, schedule: &Schedule, width: usize) -> Self {
        let ((major, minor, columns), strides) = (array.dim(), array.strides());
        let fits = match place {
            Place::Padded => major >= schedule.padded_steps() && minor == schedule.batch(),
            Place::Ragged | Place::Packed => major == schedule.tokens() && minor == 1,
        };
        assert!(fits && columns == width && (strides[2] == 1 || width <= 1 || array.is_empty()));
        Self { first: array.as_ptr().cast_mut(), strides: [strides[0], strides[1]], place }
    }

    /// The row of the sequence at `rank`, at a `time` within its length.
    #[inline]
    pub fn row(&self, schedule: &Schedule, rank: usize, time: usize) -> *mut T {
        let [major, minor] = schedule.position(self.place, rank, time);
        self.first.wrapping_offset(major as isize * self.strides[0] + minor as isize * self.strides[1])
    }
}

impl<T> Placed<'_, T> {
    pub(crate) fn addresses(&self, schedule: &Schedule, width: usize) -> Addresses<T> {
        Addresses::new(&self.0, self.1, schedule, width)
    }
}

impl<T> PlacedMut<'_, T> {
    pub(crate) fn addresses(&mut self, schedule: &Schedule, width: usize) -> Addresses<T> {
        Addresses::new(&self.0, self.1, schedule, width)
    }
}

/// The addresses of a `[batch, width]` state's rows.
#[derive(Clone, Copy)]
pub(crate) struct StateRows<T> {
    first: *mut T,
    stride: isize,
}

impl<T> StateRows<T> {
    pub fn new(state: &mut ArrayViewMut2<T>, schedule: &Schedule, width: usize) -> Self {
        assert!(
            state.dim() == (schedule.batch(), width) && (state.strides()[1] == 1 || width <= 1 || state.is_empty())
        );
        Self { first: state.as_mut_ptr(), stride: state.strides()[0] }
    }

    pub fn row(&self, schedule: &Schedule, rank: usize) -> *mut T {
        self.first.wrapping_offset(schedule.order()[rank] as isize * self.stride)
    }
}

/// Calls `work` on the two arrays' rows of every token, on several threads if there are many.
pub fn zip_rows<A: Send, B: Sync>(
    schedule: &Schedule,
    mut to: PlacedMut<A>,
    from: Placed<B>,
    work: impl Fn(&mut [A], &[B]) + Sync,
) {
    /// A guess at the elements that repay a thread.
    const PART: usize = 1 << 15;
    let width = to.0.dim().2;
    if width == 0 {
        return;
    }
    let (to, from) = (to.addresses(schedule, width), from.addresses(schedule, width));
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
