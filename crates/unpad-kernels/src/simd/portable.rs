//! Plain arrays of 16 bytes, for any CPU. They cut products into AVX-512's tiles, so every machine tests that logic.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::{Pairs, Vector};
use crate::product::Shapes;

#[inline(always)]
fn lanewise<T: Copy, const N: usize>(op: impl Fn(T, T) -> T) -> impl Fn([T; N], [T; N]) -> [T; N] {
    move |a, b| from_fn(|lane| op(a[lane], b[lane]))
}

macro_rules! portable {
    ($name:ident: [$t:ty; $lanes:literal]) => {
        vector_type!($name([$t; $lanes]): lanewise(Add::add), lanewise(Sub::sub), lanewise(Mul::mul), lanewise(Div::div));

        // SAFETY: it is 16 bytes of numbers, of which any bits are a value.
        unsafe impl Pairs for $name {}

        impl Vector for $name {
            type T = $t;
            const SHAPES: Shapes = Shapes::WIDE;
            const HOLDS_TILES: bool = false;

            #[inline(never)]
            fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            #[inline(always)]
            fn splat(value: $t) -> Self {
                Self([value; $lanes])
            }
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                self * factor + addend
            }
            #[inline(always)]
            fn at_least(self, bound: Self) -> Self {
                self.if_at_most(bound, bound, self)
            }
            #[inline(always)]
            fn at_most(self, bound: Self) -> Self {
                bound.if_at_most(self, bound, self)
            }
            #[inline(always)]
            fn if_at_most(self, bound: Self, then: Self, otherwise: Self) -> Self {
                Self(from_fn(|lane| if self.0[lane] <= bound.0[lane] { then.0[lane] } else { otherwise.0[lane] }))
            }
            #[inline(always)]
            fn shift_into_exponent(self) -> Self {
                Self(self.0.map(|lane| <$t>::from_bits(lane.to_bits() << (<$t>::MANTISSA_DIGITS - 1))))
            }
            #[inline(always)]
            fn zip(self, other: Self) -> [Self; 2] {
                [0, $lanes / 2].map(|half| Self(from_fn(|lane| [self, other][lane % 2].0[half + lane / 2])))
            }
        }
    };
}

portable!(F32: [f32; 4]);
portable!(F64: [f64; 2]);
