//! Keeps the sums exact on x86 without VNNI, where two neighbouring products are added in 16 bits.
//!
//! A weight is at most 255, so a pair is safe while its two terms add up to no more than 128 either way. The second
//! term of any other pair *spills*: it is taken out of its row, and multiplied afterwards on its own. A row's scale is
//! that of its largest value, so about one quad in twenty spills where values are bell-shaped. Most quads do where
//! values are saturated or of one sign, which costs time and no accuracy.

use super::QUAD;

/// What spills from one quad of a row.
#[derive(Clone, Copy)]
#[repr(C)]
struct Spill {
    quad: u16,
    /// Its second and its fourth term, or zero for one that stays.
    terms: [i8; 2],
}

/// Follows the terms of a row, and is followed by so many spills.
type Count = u32;

/// The bytes that a row of so many `terms` may then take.
pub(super) const fn room(terms: usize) -> usize {
    terms + size_of::<Count>() + terms / QUAD * size_of::<Spill>()
}

/// Moves what spills from the `terms` of `row` to behind them.
///
/// # Safety
/// `terms` is whole lines, `row` is aligned and has [`room`] for them, and this CPU has AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn set_aside(row: *mut i8, terms: usize) {
    use std::arch::x86_64::*;
    const LARGEST_SAFE_SUM: i16 = i16::MAX / u8::MAX as i16;

    // SAFETY: vectors end with the terms, and there is room for a spill from every quad.
    unsafe {
        let count = row.add(terms).cast::<Count>();
        let (spills, mut found) = (count.add(1).cast::<Spill>(), 0);
        for first in (0..terms).step_by(size_of::<__m256i>()) {
            let place = row.add(first).cast::<__m256i>();
            let sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), *place);
            let is_unsafe = _mm256_cmpgt_epi16(_mm256_abs_epi16(sums), _mm256_set1_epi16(LARGEST_SAFE_SUM));
            let spilled = _mm256_and_si256(*place, _mm256_slli_epi16::<8>(is_unsafe));
            *place = _mm256_xor_si256(*place, spilled);

            let is_clean = _mm256_cmpeq_epi32(spilled, _mm256_setzero_si256());
            let mut pending = !_mm256_movemask_ps(_mm256_castsi256_ps(is_clean)) as u8;
            let quads = std::mem::transmute::<__m256i, [[i8; QUAD]; 8]>(spilled);
            while pending != 0 {
                let lane = pending.trailing_zeros() as usize;
                let [_, second, _, fourth] = quads[lane];
                spills.add(found).write(Spill { quad: (first / QUAD + lane) as u16, terms: [second, fourth] });
                found += 1;
                pending &= pending - 1;
            }
        }
        count.write(found as Count);
    }
}

/// The index and the bytes of each quad that spilled from `row`.
///
/// # Safety
/// [`set_aside`] has been called with these arguments, and the row outlives the result.
#[inline(always)]
pub(super) unsafe fn of(row: *const i8, terms: usize) -> impl Iterator<Item = (usize, i32)> {
    // SAFETY: `set_aside` wrote the count, and so many spills.
    let spills = unsafe {
        let count = row.add(terms).cast::<Count>();
        std::slice::from_raw_parts(count.add(1).cast::<Spill>(), *count as usize)
    };
    spills.iter().map(|&Spill { quad, terms: [second, fourth] }| {
        (quad.into(), i32::from_ne_bytes([0, second.cast_unsigned(), 0, fourth.cast_unsigned()]))
    })
}
