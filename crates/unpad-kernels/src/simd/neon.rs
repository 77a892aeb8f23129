//! NEON: 32 registers of 16 bytes.

use std::arch::aarch64::*;

use super::{Pairs, Vector};
use crate::product::Shapes;

vector_type!(F32(float32x4_t): vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);
vector_type!(F64(float64x2_t): vaddq_f64, vsubq_f64, vmulq_f64, vdivq_f64);

/// The methods that differ between the two types only in their intrinsics' names.
macro_rules! alike {
    ($t:ty: $splat:ident $fma:ident $max:ident $min:ident $compare:ident $blend:ident $low:ident $high:ident) => {
        type T = $t;
        const SHAPES: Shapes = Shapes::NARROW;

        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[inline(always)]
        fn splat(value: $t) -> Self {
            Self(detected!($splat(value)))
        }
        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(detected!($fma(addend.0, self.0, factor.0)))
        }
        #[inline(always)]
        fn at_least(self, bound: Self) -> Self {
            Self(detected!($max(self.0, bound.0)))
        }
        #[inline(always)]
        fn at_most(self, bound: Self) -> Self {
            Self(detected!($min(self.0, bound.0)))
        }
        #[inline(always)]
        fn if_at_most(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(detected!($blend($compare(self.0, bound.0), then.0, otherwise.0)))
        }
        #[inline(always)]
        fn zip(self, other: Self) -> [Self; 2] {
            detected!([Self($low(self.0, other.0)), Self($high(self.0, other.0))])
        }
    };
}

impl Vector for F32 {
    alike!(f32: vdupq_n_f32 vfmaq_f32 vmaxq_f32 vminq_f32 vcleq_f32 vbslq_f32 vzip1q_f32 vzip2q_f32);

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0)))))
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const half::f16) -> Self {
        // SAFETY: the caller vouches for these 4 elements.
        Self(unsafe { vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast()))) })
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const half::bf16) -> Self {
        // SAFETY: the caller vouches for these 4 elements.
        Self(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) })
    }
}

impl Vector for F64 {
    alike!(f64: vdupq_n_f64 vfmaq_f64 vmaxq_f64 vminq_f64 vcleq_f64 vbslq_f64 vzip1q_f64 vzip2q_f64);

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(vreinterpretq_f64_u64(vshlq_n_u64::<52>(vreinterpretq_u64_f64(self.0)))))
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F32 {
    #[inline(always)]
    fn upper(self) -> Self {
        Self(detected!(vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_u32(!0xffff)))))
    }
    #[inline(always)]
    fn lower(self) -> Self {
        Self(detected!(vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(self.0)))))
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F64 {}
