//! The number types that go in and come out.

use std::any::TypeId;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Plain, Real};

/// A type that layers take and return: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Plain + Default + std::fmt::Debug {
    /// What arithmetic on it is done in, and states are kept in: `f64` for `f64`, else `f32`.
    type Compute: Real + Element<Compute = Self::Compute>;

    /// The same value in the type of the arithmetic.
    fn widen(self) -> Self::Compute;

    /// The nearest value to `value`.
    fn narrow(value: Self::Compute) -> Self;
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
        }
    )*};
}
computed_in_f32!(f16, bf16);

fn is<A: 'static, B: 'static>() -> bool {
    TypeId::of::<A>() == TypeId::of::<B>()
}

/// [`Element::widen`] on slices of one length.
pub fn widen_slice<E: Element>(to: &mut [E::Compute], from: &[E]) {
    if is::<E, f16>() {
        cast_slice::<E, f16>(from).convert_to_f32_slice(cast_slice_mut(to));
    } else if is::<E, bf16>() {
        cast_slice::<E, bf16>(from).convert_to_f32_slice(cast_slice_mut(to));
    } else {
        to.copy_from_slice(cast_slice(from));
    }
}

/// [`Element::narrow`] on slices of one length.
pub fn narrow_slice<E: Element>(to: &mut [E], from: &[E::Compute]) {
    if is::<E, f16>() {
        cast_slice_mut::<E, f16>(to).convert_from_f32_slice(cast_slice(from));
    } else if is::<E, bf16>() {
        cast_slice_mut::<E, bf16>(to).convert_from_f32_slice(cast_slice(from));
    } else {
        to.copy_from_slice(cast_slice(from));
    }
}
