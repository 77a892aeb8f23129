//! AVX-512: 32 registers of 64 bytes.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{MAX_LANES, Pairs, Vector};
use crate::product::Shapes;

vector_type!(F32(__m512): _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);
vector_type!(F64(__m512d): _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_div_pd);

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi2")]
#[inline(never)]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// The methods that differ between the two types only in their intrinsics' names.
macro_rules! alike {
    ($t:ty: $splat:ident $fma:ident $max:ident $min:ident $compare:ident $blend:ident $load:ident $store:ident) => {
        type T = $t;
        const SHAPES: Shapes = Shapes::WIDE;

        #[inline(always)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            detected!(enabled(work))
        }
        #[inline(always)]
        fn splat(value: $t) -> Self {
            Self(detected!($splat(value)))
        }
        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(detected!($fma(self.0, factor.0, addend.0)))
        }
        // These two instructions return their second operand when either is NaN.
        #[inline(always)]
        fn at_least(self, bound: Self) -> Self {
            Self(detected!($max(bound.0, self.0)))
        }
        #[inline(always)]
        fn at_most(self, bound: Self) -> Self {
            Self(detected!($min(bound.0, self.0)))
        }
        #[inline(always)]
        fn if_at_most(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(detected!($blend($compare::<_CMP_LE_OQ>(self.0, bound.0), otherwise.0, then.0)))
        }
        #[inline(always)]
        unsafe fn load_part(from: *const $t, count: usize) -> Self {
            // SAFETY: the mask leaves only the lanes that the caller vouches for.
            Self(unsafe { $load(((1u32 << count) - 1) as _, from) })
        }
        #[inline(always)]
        unsafe fn store_part(self, to: *mut $t, count: usize) {
            // SAFETY: the mask leaves only the lanes that the caller vouches for.
            unsafe { $store(to, ((1u32 << count) - 1) as _, self.0) }
        }
    };
}

impl Vector for F32 {
    alike!(f32: _mm512_set1_ps _mm512_fmadd_ps _mm512_max_ps _mm512_min_ps _mm512_cmp_ps_mask _mm512_mask_blend_ps
        _mm512_maskz_loadu_ps _mm512_mask_storeu_ps);

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }
    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        detected!({
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        })
    }
    #[inline(always)]
    fn transpose(mut square: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        transpose_fours!(square: _mm512_unpacklo_ps _mm512_unpackhi_ps _mm512_shuffle_ps);
        for row in 0..4 {
            let (a, b, c, d) = (square[row].0, square[row + 4].0, square[row + 8].0, square[row + 12].0);
            detected!({
                let even = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d));
                let odd = (_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d));
                square[row] = Self(_mm512_shuffle_f32x4::<0x88>(even.0, even.1));
                square[row + 4] = Self(_mm512_shuffle_f32x4::<0x88>(odd.0, odd.1));
                square[row + 8] = Self(_mm512_shuffle_f32x4::<0xdd>(even.0, even.1));
                square[row + 12] = Self(_mm512_shuffle_f32x4::<0xdd>(odd.0, odd.1));
            })
        }
        square
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        // SAFETY: the caller vouches for these 16 bytes.
        unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0))) }
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const half::f16) -> Self {
        // SAFETY: the caller vouches for these 16 elements.
        Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const half::bf16) -> Self {
        // SAFETY: the caller vouches for these 16 elements.
        Self(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        })
    }
}

impl Vector for F64 {
    alike!(f64: _mm512_set1_pd _mm512_fmadd_pd _mm512_max_pd _mm512_min_pd _mm512_cmp_pd_mask _mm512_mask_blend_pd
        _mm512_maskz_loadu_pd _mm512_mask_storeu_pd);

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(_mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(self.0)))))
    }
    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        detected!({
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            [Self(_mm512_permutex2var_pd(self.0, low, other.0)), Self(_mm512_permutex2var_pd(self.0, high, other.0))]
        })
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F32 {
    #[inline(always)]
    fn upper(self) -> Self {
        Self(detected!(_mm512_and_ps(self.0, _mm512_castsi512_ps(_mm512_set1_epi32(!0xffff)))))
    }
    #[inline(always)]
    fn lower(self) -> Self {
        Self(detected!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self.0)))))
    }
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi2,avx512bf16")]
    #[inline(never)]
    unsafe fn with_bf16(work: impl FnOnce()) {
        work();
    }
    #[inline(always)]
    unsafe fn convert_pair(self, second: Self) -> Self {
        // The conversion leaves `second` in elements 0 to 15, and `self` after them.
        const ORDER: [u16; 32] = {
            let (mut order, mut index) = ([0; 32], 0);
            while index < 32 {
                order[index] = (index / 2 + index % 2 * 16) as u16;
                index += 1;
            }
            order
        };
        // SAFETY: this CPU has the instruction, and any 64 bytes are a register.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(self.0, second.0));
            Self(_mm512_castsi512_ps(_mm512_permutexvar_epi16(transmute::<[u16; 32], __m512i>(ORDER), halves)))
        }
    }
    #[inline(always)]
    unsafe fn convert_neighbours(self, next: Self) -> Self {
        // SAFETY: this CPU has the instruction, and any 64 bytes are a register.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(next.0, self.0));
            Self(_mm512_castsi512_ps(_mm512_rol_epi32::<16>(halves)))
        }
    }
    #[inline(always)]
    unsafe fn dot(self, other: Self, sum: Self) -> Self {
        // SAFETY: this CPU has the instruction, and any 64 bytes are a register.
        Self(unsafe { _mm512_dpbf16_ps(sum.0, transmute::<Self, __m512bh>(self), transmute::<Self, __m512bh>(other)) })
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F64 {}
