//! The 8-bit dot product of each instruction set.

use super::block::Tiles;
use super::tile;
use crate::Level;

/// A register of 32-bit sums.
pub(super) trait Dot {
    /// Any bits are a value of it.
    type Register: Copy;
    /// It reads weights as unsigned, so they are stored 128 higher.
    const UNSIGNED: bool;
    /// It adds pairs of products in 16 bits, so some terms must be set aside: see `spill`.
    const SPILLS: bool = false;
    /// The tallest tile.
    const ROWS: usize;

    /// Runs `work`, which must be inlined, in a function of its own that may use these instructions.
    ///
    /// # Safety
    /// This CPU has them.
    unsafe fn enabled(work: impl FnOnce());

    /// Adds to each lane the dot product of its four `weights` with the four signed bytes of `quad`, none -128.
    ///
    /// # Safety
    /// This CPU has these instructions.
    unsafe fn dot(sums: Self::Register, weights: Self::Register, quad: i32) -> Self::Register;
}

/// A product that this CPU can run: only [`Kernel::available`] hands them out.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub unsigned: bool,
    pub spills: bool,
    pub tiles: Tiles,
}

impl Kernel {
    fn of<D: Dot>() -> Self {
        Self { unsigned: D::UNSIGNED, spills: D::SPILLS, tiles: tile::in_vectors::<D> }
    }

    /// AMX's tiles on the model of its instructions, for any number of rows.
    #[cfg(test)]
    pub const AMX_MODEL: Self =
        Self { unsigned: true, spills: false, tiles: tile::in_amx::<crate::simd::amx::model::Model, Portable, 0> };

    /// AVX-512's tiles without VNNI, on two registers of AVX2 for each of its own.
    #[cfg(all(test, target_arch = "x86_64"))]
    pub fn avx512_model() -> Option<Self> {
        Level::Avx2.is_available().then(Self::of::<x86::Avx512Model>)
    }

    /// Those that `level` allows and this CPU has, best first. All give the same bits.
    pub fn available(level: Level) -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let particular = {
            use std::arch::is_x86_feature_detected as has;
            let (wide, narrow) = (matches!(level, Level::Avx512 | Level::Amx), level == Level::Avx2);
            [
                #[cfg(target_os = "linux")]
                (level == Level::Amx, Self { unsigned: true, spills: false, tiles: x86::AMX }),
                (wide && has!("avx512vnni"), Self::of::<x86::Avx512Vnni>()),
                (wide, Self::of::<x86::Avx512>()),
                (narrow && has!("avxvnni"), Self::of::<x86::Avx2Vnni>()),
                (narrow, Self::of::<x86::Avx2>()),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let particular =
            [(level == Level::Neon && std::arch::is_aarch64_feature_detected!("dotprod"), Self::of::<Neon>())];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let particular: [(bool, Self); 0] = [];
        let particular = particular.into_iter().filter(move |&(suits, _)| suits && level.is_available());
        particular.map(|(_, kernel)| kernel).chain([Self::of::<Portable>()])
    }

    pub fn best(level: Level) -> Self {
        Self::available(level).next().expect("the portable one is always there")
    }
}

macro_rules! dot {
    ($name:ident: $register:ty, $(features $features:literal,)? unsigned $unsigned:expr, rows $rows:expr,
        $(spills $spills:expr,)? |$sums:ident, $weights:ident, $quad:ident| $body:expr) => {
        pub(in crate::integer) struct $name;

        impl Dot for $name {
            type Register = $register;
            const UNSIGNED: bool = $unsigned;
            const ROWS: usize = $rows;
            $(const SPILLS: bool = $spills;)?

            $(#[target_feature(enable = $features)])?
            #[inline(never)]
            unsafe fn enabled(work: impl FnOnce()) {
                work();
            }

            $(#[target_feature(enable = $features)])?
            #[inline]
            unsafe fn dot($sums: $register, $weights: $register, $quad: i32) -> $register {
                $body
            }
        }
    };
}

dot!(Portable: [i32; 4], unsigned false, rows 2, |sums, weights, quad| {
    let bytes = |word: i32| word.to_ne_bytes().map(|byte| i32::from(byte as i8));
    std::array::from_fn(|lane| bytes(weights[lane]).iter().zip(bytes(quad)).fold(sums[lane], |sum, (a, b)| sum + a * b))
});

#[cfg(target_arch = "aarch64")]
dot!(Neon: std::arch::aarch64::int32x4_t, features "neon,dotprod", unsigned false, rows 6, |sums, weights, quad| {
    let (mut sums, quad) = (sums, std::arch::aarch64::vdupq_n_s32(quad));
    // SAFETY: it only touches these registers, and the function may use the instruction.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) weights, in(vreg) quad,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
});

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Dot;

    /// A register of AMX takes as long to load for one row as for 16, so a guess at 8 rows is where it begins to pay.
    #[cfg(target_os = "linux")]
    pub(super) const AMX: super::Tiles = super::tile::in_amx::<crate::simd::amx::hardware::Hardware, Avx512Vnni, 8>;

    dot!(Avx512Vnni: __m512i, features "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", unsigned true, rows 6,
        |sums, weights, quad| _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(quad)));
    dot!(Avx2Vnni: __m256i, features "avx2,avxvnni", unsigned true, rows 6,
        |sums, weights, quad| _mm256_dpbusd_avx_epi32(sums, weights, _mm256_set1_epi32(quad)));

    dot!(Avx512: __m512i, features "avx512f,avx512bw,avx512dq,avx512vl", unsigned true, rows 5, spills true,
    |sums, weights, quad| {
        let pairs = _mm512_maddubs_epi16(weights, _mm512_set1_epi32(quad));
        _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
    });
    dot!(Avx2: __m256i, features "avx2", unsigned true, rows 5, spills true, |sums, weights, quad| {
        let pairs = _mm256_maddubs_epi16(weights, _mm256_set1_epi32(quad));
        _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
    });
    #[cfg(test)]
    dot!(Avx512Model: [__m256i; 2], features "avx2", unsigned Avx512::UNSIGNED, rows Avx512::ROWS, spills Avx512::SPILLS,
        // SAFETY: this function asks for the same instructions.
        |sums, weights, quad| [0, 1].map(|half| unsafe { Avx2::dot(sums[half], weights[half], quad) }));
}
