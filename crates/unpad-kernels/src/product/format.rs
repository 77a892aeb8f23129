//! The number types that an unpacked matrix can have, and how its elements reach the registers.

use super::stride_of;
use crate::Real;
use crate::rows::Rows;
use crate::simd::{MAX_LANES, Vector, opaque};

pub(super) trait Format {
    /// An element, where the arithmetic is in `T`.
    type Element<T: Real>: Copy;

    /// The elements of `row[at..]` that come before `row[end]`, widened, and zeros.
    ///
    /// # Safety
    /// Those elements are readable.
    unsafe fn load_within<V: Vector>(row: *const Self::Element<V::T>, at: usize, end: usize) -> V;

    /// The transpose of the square of `V::LANES` at the corner of `from`, which is `[height, width]` and counts as
    /// zero beyond that.
    ///
    /// # Safety
    /// `from` is strided. The elements that are both in the square and in `from` are readable.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls this loop")]
    unsafe fn square<V: Vector>(from: Rows<Self::Element<V::T>>, height: usize, width: usize) -> [V; MAX_LANES] {
        let mut square = [V::zero(); MAX_LANES];
        // SAFETY: strided rows have no list to read.
        let (mut first, stride) = (unsafe { from.at(0) }.cast_const(), stride_of(from));
        for row in 0..V::LANES {
            if row < height {
                // SAFETY: the row is one of `from`, and the load stops at its end.
                square[row] = unsafe { Self::load_within(first, 0, width) };
            }
            first = opaque(first.wrapping_add(stride));
        }
        V::transpose(square)
    }
}

/// The compute type.
pub(super) struct Full;

impl Format for Full {
    type Element<T: Real> = T;

    #[inline(always)]
    unsafe fn load_within<V: Vector>(row: *const V::T, at: usize, end: usize) -> V {
        // SAFETY: the two functions have the same contract.
        unsafe { V::load_within(row, at, end) }
    }
}
