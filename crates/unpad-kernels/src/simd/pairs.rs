//! Vectors whose 32-bit lanes each hold a *pair* of bf16 numbers: the first in the upper half, the second in the lower.
//!
//! `VDPBF16PS` adds the product of the upper halves first, so with this order it sums terms in sequence, as a chain
//! of fused multiply-adds does.

use super::MAX_LANES;

const UPPER: u32 = 0xffff_0000;

/// Operations on the lanes of an f32 vector.
///
/// The unsafe ones stand for *bf16 instructions*, which only some CPUs have. Their defaults are a model of each.
///
/// # Safety
/// The type is at most `MAX_LANES` lanes of 32 bits, and any bits are a value of it.
pub(crate) unsafe trait Pairs: Copy {
    /// The upper half of each lane, as f32.
    #[inline(always)]
    fn upper(self) -> Self {
        let words = words(self);
        from_words(|lane| words[lane] & UPPER)
    }

    /// The lower half of each lane, as f32.
    #[inline(always)]
    fn lower(self) -> Self {
        let words = words(self);
        from_words(|lane| words[lane] << 16)
    }

    /// Each f32 rounded to bf16, and still as f32.
    #[inline(always)]
    fn rounded(self) -> Self {
        let words = words(self);
        from_words(|lane| round(words[lane]))
    }

    /// Rounds each f32, and pairs it with the one that `second` has in the same lane.
    #[inline(always)]
    fn pair(self, second: Self) -> Self {
        let (first, second) = (words(self), words(second));
        from_words(|lane| round(first[lane]) | round(second[lane]) >> 16)
    }

    /// Runs `work`, which must be inlined, in a function of its own that may use the bf16 instructions.
    ///
    /// # Safety
    /// This CPU has them.
    #[inline(never)]
    unsafe fn with_bf16(work: impl FnOnce()) {
        work();
    }

    /// [`Self::pair`], by `VCVTNE2PS2BF16`.
    ///
    /// # Safety
    /// This CPU has the bf16 instructions.
    #[inline(always)]
    unsafe fn convert_pair(self, second: Self) -> Self {
        self.pair(second)
    }

    /// Rounds the lanes of `self` and then of `next`, and pairs the first with the second, and so on.
    ///
    /// # Safety
    /// This CPU has the bf16 instructions.
    #[inline(always)]
    unsafe fn convert_neighbours(self, next: Self) -> Self {
        let (both, lanes) = ([words(self), words(next)], size_of::<Self>() / 4);
        let rounded = |index: usize| round(both[index / lanes][index % lanes]);
        from_words(|lane| rounded(2 * lane) | rounded(2 * lane + 1) >> 16)
    }

    /// `VDPBF16PS`: adds to `sum` the product of the upper halves, and then that of the lower ones.
    ///
    /// # Safety
    /// This CPU has the bf16 instructions.
    #[inline(always)]
    unsafe fn dot(self, other: Self, sum: Self) -> Self {
        let (left, right, sum) = (words(self), words(other), words(sum));
        from_words(|lane| {
            let product = |shift: u32| {
                f32::from_bits((left[lane] << shift) & UPPER) * f32::from_bits((right[lane] << shift) & UPPER)
            };
            (f32::from_bits(sum[lane]) + product(0) + product(16)).to_bits()
        })
    }
}

/// Evaluates `$work` as `Vector::enabled` would, with the bf16 instructions too if the constant `$bf16` is true. This CPU must then have them.
macro_rules! enabled {
    ($vector:ty, $bf16:expr, $work:expr) => {
        if const { $bf16 } {
            <$vector as $crate::simd::Pairs>::with_bf16(
                #[inline(always)]
                || $work,
            )
        } else {
            <$vector>::enabled(
                #[inline(always)]
                || $work,
            )
        }
    };
}
pub(crate) use enabled;

/// The bits of an f32 that is rounded to bf16 as `VCVTNE2PS2BF16` does it: to the nearest, with ties to even, and
/// with subnormal numbers as zero.
#[inline(always)]
fn round(bits: u32) -> u32 {
    const SIGN: u32 = 1 << 31;
    const QUIET: u32 = 1 << 22;
    let magnitude = bits & !SIGN;
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    let number = if magnitude < f32::MIN_POSITIVE.to_bits() { bits & SIGN } else { nearest };
    UPPER & if magnitude > f32::INFINITY.to_bits() { bits | QUIET } else { number }
}

/// The lanes' bits, and zeros.
#[inline(always)]
fn words<V: Pairs>(vector: V) -> [u32; MAX_LANES] {
    let mut words = [0; MAX_LANES];
    // SAFETY: a `Pairs` is no larger than `words`, and has no padding.
    unsafe { words.as_mut_ptr().cast::<V>().write_unaligned(vector) };
    words
}

#[inline(always)]
fn from_words<V: Pairs>(word: impl Fn(usize) -> u32) -> V {
    let mut words = [0; MAX_LANES];
    for (lane, place) in words[..size_of::<V>() / 4].iter_mut().enumerate() {
        *place = word(lane);
    }
    // SAFETY: a `Pairs` is no larger than `words`, and any bits are a value of it.
    unsafe { words.as_ptr().cast::<V>().read_unaligned() }
}
