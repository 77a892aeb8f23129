//! One vector interface over each instruction set, and the choice among them.
//!
//! A kernel is written once, generic over [`Vector`] and `#[inline(always)]`, and compiled for an instruction set
//! by being inlined into [`Vector::enabled`]. Closures that touch vectors need `#[inline(always)]` too.

/// Declares a vector type and its four operators, from the functions that compute them.
macro_rules! vector_type {
    ($name:ident($register:ty): $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name($register);
        vector_type!(@ $name, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    (@ $name:ident, $($operator:ident $method:ident $function:expr),*) => {$(
        impl std::ops::$operator for $name {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(detected!($function(self.0, other.0)))
            }
        }
    )*};
}

/// Evaluates intrinsics that only need their instruction set to be present.
macro_rules! detected {
    ($value:expr) => {{
        #[allow(unused_unsafe)]
        // SAFETY: the vector types are private to this module, which only builds kernels from one of them
        // once `Level::is_available` has found its instruction set.
        unsafe {
            $value
        }
    }};
}

/// Transposes each 4 × 4 square of 32-bit lanes that four successive vectors have in one 128-bit part.
#[cfg(target_arch = "x86_64")]
macro_rules! transpose_fours {
    ($square:ident: $low:ident $high:ident $shuffle:ident) => {
        for first in (0..Self::LANES.min($square.len())).step_by(4) {
            let (a, b, c, d) = ($square[first].0, $square[first + 1].0, $square[first + 2].0, $square[first + 3].0);
            detected!({
                let (low, high) = (($low(a, b), $low(c, d)), ($high(a, b), $high(c, d)));
                $square[first] = Self($shuffle::<0x44>(low.0, low.1));
                $square[first + 1] = Self($shuffle::<0xee>(low.0, low.1));
                $square[first + 2] = Self($shuffle::<0x44>(high.0, high.1));
                $square[first + 3] = Self($shuffle::<0xee>(high.0, high.1));
            })
        }
    };
}

#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bf16;
mod float_mode;
mod level;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pairs;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

pub(crate) use bf16::bf16_kernel;
#[cfg(test)]
pub(crate) use bf16::bf16_kernels;
pub use bf16::bf16_level;
pub(crate) use float_mode::FloatMode;
pub use level::{Level, level};
pub(crate) use level::{kernels_f32, kernels_f64};
pub(crate) use pairs::{Pairs, enabled};

use crate::Real;
use crate::product::Shapes;

/// The most lanes in any vector.
pub(crate) const MAX_LANES: usize = 16;

/// One SIMD register.
pub(crate) trait Vector:
    Pairs + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type T: Real;
    const LANES: usize = size_of::<Self>() / size_of::<Self::T>();
    /// The tiles that a product is cut into.
    const SHAPES: Shapes;
    /// Whether those tiles fit the registers. If not, each is computed in small pieces.
    const HOLDS_TILES: bool = true;
    /// Whether it has [`Self::load_four_columns`], which is then quicker than transposing a square.
    const LOADS_COLUMNS: bool = false;

    /// Runs `work`, which must be inlined, in a function of its own that may use this instruction set.
    fn enabled<R>(work: impl FnOnce() -> R) -> R;

    fn splat(value: Self::T) -> Self;
    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of the two, or NaN if `self` is.
    fn at_least(self, bound: Self) -> Self;
    /// The smaller of the two, or NaN if `self` is.
    fn at_most(self, bound: Self) -> Self;
    /// `then` where `self <= bound`; `otherwise` elsewhere, and for NaN.
    fn if_at_most(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Each lane's lowest bits, moved into the place of the exponent.
    fn shift_into_exponent(self) -> Self;
    /// The lanes of the two in turn: first their low halves, then their high halves.
    fn zip(self, other: Self) -> [Self; 2];

    #[inline(always)]
    fn constant(value: f64) -> Self {
        Self::splat(Self::T::from_f64(value))
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::constant(0.0)
    }

    #[inline(always)]
    fn one() -> Self {
        Self::constant(1.0)
    }

    /// The transpose of the square that the first `LANES` vectors form.
    #[inline(always)]
    fn transpose(mut square: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        // A perfect shuffle rotates the bits of an element's index by one, so this many swap row and column.
        macro_rules! shuffle_if_wider_than {
            ($($lanes:literal)*) => {$(
                if const { Self::LANES > $lanes } {
                    let before = square;
                    for row in 0..Self::LANES / 2 {
                        [square[2 * row], square[2 * row + 1]] = before[row].zip(before[row + Self::LANES / 2]);
                    }
                }
            )*};
        }
        shuffle_if_wider_than!(1 2 4 8);
        square
    }

    /// # Safety
    /// `LANES` elements are readable.
    #[inline(always)]
    unsafe fn load(from: *const Self::T) -> Self {
        // SAFETY: a vector is nothing but `LANES` elements, and the read needs no alignment.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` elements are writable.
    #[inline(always)]
    unsafe fn store(self, to: *mut Self::T) {
        // SAFETY: a vector is nothing but `LANES` elements, and the write needs no alignment.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// The first `count` lanes, and zeros.
    ///
    /// # Safety
    /// `count` is less than `LANES`, and that many elements are readable. No load needs them aligned.
    #[inline(always)]
    unsafe fn load_part(from: *const Self::T, count: usize) -> Self {
        let mut lanes = [Self::T::default(); MAX_LANES];
        // SAFETY: only `count` elements are read, and `lanes` is as large as any vector.
        unsafe {
            from.cast::<u8>().copy_to_nonoverlapping(lanes.as_mut_ptr().cast(), count * size_of::<Self::T>());
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is less than `LANES`, and that many elements are writable.
    #[inline(always)]
    unsafe fn store_part(self, to: *mut Self::T, count: usize) {
        // SAFETY: only `count` elements are written, and `self` has more lanes than that.
        unsafe { to.copy_from_nonoverlapping((&raw const self).cast(), count) }
    }

    /// Loads the lanes of `row[at..]` that come before `row[end]`, and zeros.
    ///
    /// # Safety
    /// Those elements are readable.
    #[inline(always)]
    unsafe fn load_within(row: *const Self::T, at: usize, end: usize) -> Self {
        // SAFETY: no branch reads at or past `end`.
        unsafe {
            if at + Self::LANES <= end {
                Self::load(row.add(at))
            } else if at < end {
                Self::load_part(row.add(at), end - at)
            } else {
                Self::zero()
            }
        }
    }

    /// Stores the lanes of `row[at..]` that come before `row[end]`.
    ///
    /// # Safety
    /// Those elements are writable.
    #[inline(always)]
    unsafe fn store_within(self, row: *mut Self::T, at: usize, end: usize) {
        // SAFETY: no branch writes at or past `end`.
        unsafe {
            if at + Self::LANES <= end {
                self.store(row.add(at));
            } else if at < end {
                self.store_part(row.add(at), end - at);
            }
        }
    }

    /// # Safety
    /// `LANES` elements are readable.
    #[inline(always)]
    unsafe fn load_f16(from: *const half::f16) -> Self {
        // SAFETY: `from_lanes` only asks for the `LANES` lanes that are readable.
        Self::from_lanes(|lane| Self::T::from_f64(unsafe { from.add(lane).read() }.to_f32().into()))
    }

    /// # Safety
    /// `LANES` elements are readable.
    #[inline(always)]
    unsafe fn load_bf16(from: *const half::bf16) -> Self {
        // SAFETY: `from_lanes` only asks for the `LANES` lanes that are readable.
        Self::from_lanes(|lane| Self::T::from_f64(unsafe { from.add(lane).read() }.to_f32().into()))
    }

    /// The first four columns of `LANES` rows, which are `stride` bytes apart.
    ///
    /// # Safety
    /// Those elements are readable. They need not be aligned.
    #[inline(always)]
    unsafe fn load_four_columns(_first: *const u8, _stride: usize) -> [Self; 4] {
        unreachable!("this vector transposes squares")
    }

    /// Stores the lowest byte of each lane of an f32 vector.
    ///
    /// # Safety
    /// `LANES` bytes are writable.
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        for lane in 0..Self::LANES {
            // SAFETY: it is one of the `LANES` writable bytes, and a lane has at least 32 bits.
            unsafe { to.add(lane).write((&raw const self).cast::<u32>().add(lane).read() as i8) };
        }
    }

    #[inline(always)]
    fn from_lanes(lane: impl Fn(usize) -> Self::T) -> Self {
        let mut lanes = [Self::T::default(); MAX_LANES];
        for (index, value) in lanes.iter_mut().enumerate().take(Self::LANES) {
            *value = lane(index);
        }
        // SAFETY: `lanes` is as large as any vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// The lanes, and zeros.
    #[inline(always)]
    fn lanes(self) -> [Self::T; MAX_LANES] {
        let mut lanes = [Self::T::default(); MAX_LANES];
        // SAFETY: `lanes` is as large as any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }
}

/// Runs `work`, which must be inlined, where the compiler may use wider vectors than every CPU has. It changes no result.
#[inline]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if matches!(level(), Ok(Level::Avx2 | Level::Avx512 | Level::Amx)) {
        return avx2::F32::enabled(work);
    }
    work()
}

/// The same pointer, of which the compiler then knows nothing. It steps through many rows with one register, where
/// the compiler would keep an address for each on the stack.
#[inline(always)]
#[allow(unused_mut, clippy::pointers_in_nomem_asm_block, reason = "the block does not follow the pointer")]
pub(crate) fn opaque<T>(mut pointer: *const T) -> *const T {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the block is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

/// Asks for the cache line at `address` to be brought into L2. Any address is harmless.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has this one.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for the beginning of a row that will soon be read or written. It changes nothing but timing.
#[inline]
pub fn prefetch_row<T>(row: &[T]) {
    // A guess at where the CPU has seen the pattern, and fetches the rest by itself.
    const LEAD_BYTES: usize = 2048;
    for offset in (0..size_of_val(row).min(LEAD_BYTES)).step_by(crate::buffer::LINE) {
        prefetch(row.as_ptr().cast::<u8>().wrapping_add(offset));
    }
}
