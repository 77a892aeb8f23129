//! The number types that an unpacked matrix can have, and how its elements reach the registers.

use half::{bf16, f16};

use super::stride_of;
use crate::Real;
use crate::rows::Rows;
use crate::simd::{MAX_LANES, Vector, opaque};

/// The rows of a matrix. Only a product in f32 takes the narrower ones, which it widens exactly.
#[derive(Clone, Copy)]
pub(crate) enum Elements<T> {
    Full(Rows<T>),
    F16(Rows<f16>),
    Bf16(Rows<bf16>),
}

/// Evaluates `$body` with the rows of `$elements`, and with `$format` as the name of their [`Format`].
macro_rules! with_format {
    ($elements:expr, $real:ty, |$rows:ident: $format:ident| $body:expr) => {
        match $elements {
            $crate::product::Elements::Full($rows) => {
                type $format = $crate::product::format::Full;
                $body
            }
            $crate::product::Elements::F16($rows) if const { size_of::<$real>() == 4 } => {
                type $format = $crate::product::format::F16;
                $body
            }
            $crate::product::Elements::Bf16($rows) if const { size_of::<$real>() == 4 } => {
                type $format = $crate::product::format::Bf16;
                $body
            }
            _ => unreachable!("only f32 has narrower weights"),
        }
    };
}
pub(super) use with_format;

/// A right operand as its owner stores it. It counts as padded with zeros to whole lines.
#[derive(Clone, Copy)]
pub(crate) struct Unpacked<T> {
    /// `[depth, columns]`
    pub elements: Elements<T>,
    pub columns: usize,
    /// It is stored as `[columns, depth]`, as the forward pass meets weights. It is then strided.
    pub transposed: bool,
}

impl<T> Unpacked<T> {
    /// Without its first `terms` terms.
    pub(super) fn after(self, terms: usize) -> Self {
        fn skip<E>(rows: Rows<E>, terms: usize, transposed: bool) -> Rows<E> {
            if transposed { rows.right(terms) } else { rows.down(terms) }
        }
        let elements = match self.elements {
            Elements::Full(rows) => Elements::Full(skip(rows, terms, self.transposed)),
            Elements::F16(rows) => Elements::F16(skip(rows, terms, self.transposed)),
            Elements::Bf16(rows) => Elements::Bf16(skip(rows, terms, self.transposed)),
        };
        Self { elements, ..self }
    }
}

pub(super) trait Format {
    /// An element, where the arithmetic is in `T`.
    type Element<T: Real>: Copy;
    /// The elements in one lane of a square.
    const PER_LANE: usize = 1;
    /// Whether a square's lanes hold the elements as memory does.
    const IS_LOADED_AS_IS: bool = true;

    /// The elements of `row[at..]` that come before `row[end]`, widened, and zeros.
    ///
    /// # Safety
    /// Those elements are readable.
    unsafe fn load_within<V: Vector>(row: *const Self::Element<V::T>, at: usize, end: usize) -> V;

    /// One row of a square: the first elements of `row`, but no more than `width`, and zeros.
    ///
    /// # Safety
    /// Those elements are readable.
    #[inline(always)]
    unsafe fn load_lanes<V: Vector>(row: *const Self::Element<V::T>, width: usize) -> V {
        // SAFETY: the two functions have the same contract.
        unsafe { Self::load_within(row, 0, width) }
    }

    /// The `PER_LANE * V::LANES` columns at the corner of `from`, each on its first `V::LANES` rows: see
    /// [`Self::column`]. `from` is `[height, width]`, and counts as zero beyond that.
    ///
    /// # Safety
    /// `from` is strided. The elements that are both in the square and in `from` are readable.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls this loop")]
    unsafe fn square<V: Vector>(from: Rows<Self::Element<V::T>>, height: usize, width: usize) -> [V; MAX_LANES] {
        let mut square = [V::zero(); MAX_LANES];
        if height == 0 {
            return square;
        }
        // SAFETY: it has a first row.
        let (mut first, stride) = (unsafe { from.at(0) }.cast_const(), stride_of(from));
        for row in 0..V::LANES {
            if row < height {
                // SAFETY: the row is one of `from`, and the load stops at its end.
                square[row] = unsafe { Self::load_lanes(first, width) };
            }
            first = opaque(first.wrapping_add(stride));
        }
        V::transpose(square)
    }

    /// One column of a square, widened.
    #[inline(always)]
    fn column<V: Vector>(square: &[V], index: usize) -> V {
        square[index]
    }
}

/// The compute type.
pub(super) struct Full;
pub(super) struct F16;
pub(super) struct Bf16;

impl Format for Full {
    type Element<T: Real> = T;

    #[inline(always)]
    unsafe fn load_within<V: Vector>(row: *const V::T, at: usize, end: usize) -> V {
        // SAFETY: the two functions have the same contract.
        unsafe { V::load_within(row, at, end) }
    }
}

impl Format for F16 {
    type Element<T: Real> = f16;
    const IS_LOADED_AS_IS: bool = false;

    #[inline(always)]
    unsafe fn load_within<V: Vector>(row: *const f16, at: usize, end: usize) -> V {
        // SAFETY: the first branch reads a vector that ends before `end`, and the second a copy of what does.
        unsafe {
            if at + V::LANES <= end { V::load_f16(row.add(at)) } else { V::load_f16(padded(row, at, end).as_ptr()) }
        }
    }
}

impl Format for Bf16 {
    type Element<T: Real> = bf16;
    /// Neighbours are transposed together, which halves the shuffles.
    const PER_LANE: usize = 2;

    #[inline(always)]
    unsafe fn load_within<V: Vector>(row: *const bf16, at: usize, end: usize) -> V {
        // SAFETY: the first branch reads a vector that ends before `end`, and the second a copy of what does.
        unsafe {
            if at + V::LANES <= end { V::load_bf16(row.add(at)) } else { V::load_bf16(padded(row, at, end).as_ptr()) }
        }
    }

    #[inline(always)]
    unsafe fn load_lanes<V: Vector>(row: *const bf16, width: usize) -> V {
        // SAFETY: loads need no alignment. The first branch stops at `width`, and the second reads a copy.
        unsafe {
            if width >= 2 * V::LANES || width.is_multiple_of(2) {
                V::load_within(row.cast(), 0, width / 2)
            } else {
                V::load(padded(row, 0, width).as_ptr().cast())
            }
        }
    }

    #[inline(always)]
    fn column<V: Vector>(square: &[V], index: usize) -> V {
        let is_lower = index.is_multiple_of(2) == cfg!(target_endian = "little");
        if is_lower { square[index / 2].lower() } else { square[index / 2].upper() }
    }
}

/// `row[at..end]` of 16-bit numbers, and zeros to fill any vector.
///
/// # Safety
/// Those elements are readable, and fewer than the result has.
#[inline(never)]
unsafe fn padded<E: Copy + Default>(row: *const E, at: usize, end: usize) -> [E; 2 * MAX_LANES] {
    let mut padded = [E::default(); 2 * MAX_LANES];
    if at < end {
        // SAFETY: they are readable, and fit.
        unsafe { row.add(at).copy_to_nonoverlapping(padded.as_mut_ptr(), end - at) };
    }
    padded
}
