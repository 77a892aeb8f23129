//! The number types that go in and come out.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{ArrayView3, ArrayViewMut3};
use unpad_model::{Plain, Real};

/// A type that layers take and return: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Plain + Default + std::fmt::Debug {
    /// What arithmetic on it is done in, and states are kept in: `f64` for `f64`, else `f32`.
    type Compute: Real + Element<Compute = Self::Compute>;

    /// The same value in the type of the arithmetic.
    fn widen(self) -> Self::Compute;

    /// The nearest value to `value`.
    fn narrow(value: Self::Compute) -> Self;

    /// `widen` on slices of one length.
    #[doc(hidden)]
    fn widen_slice(to: &mut [Self::Compute], from: &[Self]);

    /// `narrow` on slices of one length.
    #[doc(hidden)]
    fn narrow_slice(to: &mut [Self], from: &[Self::Compute]);

    /// The same view, if it needs no conversion.
    #[doc(hidden)]
    fn as_compute(_view: ArrayView3<'_, Self>) -> Option<ArrayView3<'_, Self::Compute>> {
        None
    }

    /// The same view, if it needs no conversion.
    #[doc(hidden)]
    fn as_compute_mut(_view: ArrayViewMut3<'_, Self>) -> Option<ArrayViewMut3<'_, Self::Compute>> {
        None
    }
}

macro_rules! computed_as_is {
    ($($real:ty),*) => {$(
        impl Element for $real {
            type Compute = Self;

            #[inline]
            fn widen(self) -> Self {
                self
            }
            #[inline]
            fn narrow(value: Self) -> Self {
                value
            }
            fn widen_slice(to: &mut [Self], from: &[Self]) {
                to.copy_from_slice(from);
            }
            fn narrow_slice(to: &mut [Self], from: &[Self]) {
                to.copy_from_slice(from);
            }
            fn as_compute(view: ArrayView3<'_, Self>) -> Option<ArrayView3<'_, Self>> {
                Some(view)
            }
            fn as_compute_mut(view: ArrayViewMut3<'_, Self>) -> Option<ArrayViewMut3<'_, Self>> {
                Some(view)
            }
        }
    )*};
}
computed_as_is!(f32, f64);

macro_rules! computed_in_f32 {
    ($($half:ty),*) => {$(
        impl Element for $half {
            type Compute = f32;

            #[inline]
            fn widen(self) -> f32 {
                self.to_f32()
            }
            #[inline]
            fn narrow(value: f32) -> Self {
                Self::from_f32(value)
            }
            fn widen_slice(to: &mut [f32], from: &[Self]) {
                from.convert_to_f32_slice(to);
            }
            fn narrow_slice(to: &mut [Self], from: &[f32]) {
                to.convert_from_f32_slice(from);
            }
        }
    )*};
}
computed_in_f32!(f16, bf16);
