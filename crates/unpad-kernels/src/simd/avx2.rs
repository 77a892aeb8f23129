//! AVX2 with FMA: 16 registers of 32 bytes.

use std::arch::x86_64::*;

use super::{MAX_LANES, Pairs, Vector, opaque};
use crate::product::Shapes;

vector_type!(F32(__m256): _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);
vector_type!(F64(__m256d): _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_div_pd);

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// All ones in the first `bytes`, a multiple of 4.
#[inline(always)]
fn mask(bytes: usize) -> __m256i {
    detected!(_mm256_cmpgt_epi32(_mm256_set1_epi32(bytes as i32), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)))
}

/// Stores the first `bytes` of `vector` in pieces. On AMD's cores, a masked store takes several times as long.
///
/// # Safety
/// `bytes` is a multiple of 4 below 32, and so many are writable.
#[inline(always)]
unsafe fn store_bytes(vector: __m256, to: *mut u8, bytes: usize) {
    // SAFETY: each piece is one bit of `bytes`, and begins where those of the higher bits end.
    unsafe {
        let mut rest = _mm256_castps256_ps128(vector);
        if bytes & 16 != 0 {
            _mm_storeu_ps(to.cast(), rest);
            rest = _mm256_extractf128_ps::<1>(vector);
        }
        if bytes & 8 != 0 {
            _mm_storeu_si64(to.add(bytes & 16), _mm_castps_si128(rest));
            rest = _mm_movehl_ps(rest, rest);
        }
        if bytes & 4 != 0 {
            _mm_storeu_si32(to.add(bytes & 24), _mm_castps_si128(rest));
        }
    }
}

/// The methods that differ between the two types only in their intrinsics' names.
macro_rules! alike {
    ($t:ty: $splat:ident $fma:ident $max:ident $min:ident $compare:ident $blend:ident $load:ident
        $low:ident $high:ident $halves:ident) => {
        type T = $t;
        const SHAPES: Shapes = Shapes::NARROW;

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
            Self(detected!($blend(otherwise.0, then.0, $compare::<_CMP_LE_OQ>(self.0, bound.0))))
        }
        #[inline(always)]
        fn zip(self, other: Self) -> [Self; 2] {
            detected!({
                let (low, high) = ($low(self.0, other.0), $high(self.0, other.0));
                [Self($halves::<0x20>(low, high)), Self($halves::<0x31>(low, high))]
            })
        }
        #[inline(always)]
        unsafe fn load_part(from: *const $t, count: usize) -> Self {
            // SAFETY: the mask leaves only the lanes that the caller vouches for.
            Self(unsafe { $load(from, mask(count * size_of::<$t>())) })
        }
        #[inline(always)]
        unsafe fn store_part(self, to: *mut $t, count: usize) {
            // SAFETY: both are 32 bytes, and the caller vouches for so many of them.
            unsafe { store_bytes(std::mem::transmute::<Self, __m256>(self), to.cast(), count * size_of::<$t>()) }
        }
    };
}

impl Vector for F32 {
    alike!(f32: _mm256_set1_ps _mm256_fmadd_ps _mm256_max_ps _mm256_min_ps _mm256_cmp_ps _mm256_blendv_ps
        _mm256_maskload_ps _mm256_unpacklo_ps _mm256_unpackhi_ps _mm256_permute2f128_ps);

    const LOADS_COLUMNS: bool = true;

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))))
    }
    #[inline(always)]
    fn transpose(mut square: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        transpose_fours!(square: _mm256_unpacklo_ps _mm256_unpackhi_ps _mm256_shuffle_ps);
        for row in 0..4 {
            let (top, bottom) = (square[row].0, square[row + 4].0);
            square[row] = Self(detected!(_mm256_permute2f128_ps::<0x20>(top, bottom)));
            square[row + 4] = Self(detected!(_mm256_permute2f128_ps::<0x31>(top, bottom)));
        }
        square
    }
    /// The loads put each row beside the fourth after it, so no shuffle has to cross the halves.
    #[inline(always)]
    unsafe fn load_four_columns(mut first: *const u8, stride: usize) -> [Self; 4] {
        let mut rows = [Self::zero(); 4];
        for row in &mut rows {
            first = opaque(first);
            // SAFETY: both are among the 8 rows, whose four elements fill half a register.
            *row = Self(unsafe { _mm256_loadu2_m128(first.add(4 * stride).cast(), first.cast()) });
            first = first.wrapping_add(stride);
        }
        transpose_fours!(rows: _mm256_unpacklo_ps _mm256_unpackhi_ps _mm256_shuffle_ps);
        rows
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        // SAFETY: the caller vouches for these 8 bytes.
        unsafe {
            let halves = _mm256_shuffle_epi8(_mm256_castps_si256(self.0), _mm256_set1_epi32(0x0c08_0400));
            let both = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storel_epi64(to.cast(), both);
        }
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const half::f16) -> Self {
        // SAFETY: the caller vouches for these 8 elements.
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const half::bf16) -> Self {
        // SAFETY: the caller vouches for these 8 elements.
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        })
    }
}

impl Vector for F64 {
    alike!(f64: _mm256_set1_pd _mm256_fmadd_pd _mm256_max_pd _mm256_min_pd _mm256_cmp_pd _mm256_blendv_pd
        _mm256_maskload_pd _mm256_unpacklo_pd _mm256_unpackhi_pd _mm256_permute2f128_pd);

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(detected!(_mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(self.0)))))
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F32 {
    #[inline(always)]
    fn upper(self) -> Self {
        Self(detected!(_mm256_and_ps(self.0, _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff)))))
    }
    #[inline(always)]
    fn lower(self) -> Self {
        Self(detected!(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self.0)))))
    }
}

// SAFETY: it is one register, of which any bits are a value.
unsafe impl Pairs for F64 {}
