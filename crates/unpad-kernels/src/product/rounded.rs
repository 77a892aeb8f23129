//! The product in bf16: both operands are rounded, and the sums are f32.
//!
//! The left operand is rounded a block at a time into the stack, and then met by tiles like any other. A product of
//! two bf16 numbers is exact in f32, so ordinary instructions give the bits of AVX512-BF16. AMX sums in its own order.

#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]

use std::mem::MaybeUninit;

use super::pack::{PAIRS, Pack, pack};
use super::staging::{Tiling, room_for};
use super::{DEPTH, Elements, Panels, Product, Right, Stored, Unpacked, blocks, lanes, share};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::{MAX_LANES, Vector, enabled};

/// The rows that a block should have, so that a pass over the right operand is worth its traffic.
const BLOCK_ROWS: usize = 48;
/// The lines of a block: those rows with one block of a sum each, in f32. With the staged panels, that leaves a
/// third of a 128 KiB stack to the caller.
const ROOM: usize = BLOCK_ROWS * (DEPTH / lanes::<f32>() + 1);
/// The most rows for which ordinary instructions on bf16 weights as they lie are quicker than packing them.
const FEW_ROWS: usize = 4;

/// [`round`], for some vector.
type Round = unsafe fn(&Product<f32>, Rows<f32>);
/// `product::multiply`, for some vector.
type Multiply = unsafe fn(&Product<f32>);

/// One way to multiply in bf16.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Kernel {
    pub name: &'static str,
    /// Its multiply-adds in the time of one in f32.
    pub speed: usize,
    round: Round,
    tiling: Tiling<f32>,
    /// The rounding and the f32 product of ordinary instructions, if they give the same bits.
    ordinary: Option<(Round, Multiply)>,
    /// It runs on the real AVX512-BF16, and so may use `one_row`.
    #[cfg(target_arch = "x86_64")]
    takes_one_row: bool,
}

impl Bf16Kernel {
    /// With `V`'s multiply-add.
    pub const fn ordinary<V: Vector<T = f32>>() -> Self {
        Self {
            name: "ordinary",
            speed: 1,
            round: round::<V, false>,
            tiling: Tiling {
                pack: pack::<V, PAIRS>,
                stored: Stored::Bf16,
                per_element: 1,
                multiply: blocks::multiply::<V, false>,
            },
            ordinary: Some((round::<V, false>, super::multiply::<V>)),
            #[cfg(target_arch = "x86_64")]
            takes_one_row: false,
        }
    }

    /// With `V`'s dot product of pairs.
    #[cfg(any(test, target_arch = "x86_64"))]
    pub const fn dot<V: Vector<T = f32>>() -> Self {
        Self {
            name: "avx512-bf16",
            speed: 2,
            round: round::<V, true>,
            tiling: Tiling {
                pack: pack::<V, { super::pack::CONVERTED_PAIRS }>,
                stored: Stored::Bf16,
                per_element: 2,
                multiply: blocks::multiply::<V, true>,
            },
            // Narrower vectors only have a model of the instructions.
            #[cfg(target_arch = "x86_64")]
            takes_one_row: size_of::<V>() == LINE,
            ..Self::ordinary::<V>()
        }
    }

    /// With AMX, on operands that `V`'s instructions have rounded.
    #[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
    pub const fn amx<V: Vector<T = f32>, I: crate::simd::amx::Instructions>() -> Self {
        let tiling = Tiling { multiply: super::amx::multiply::<V, I>, ..Self::dot::<V>().tiling };
        Self { name: "amx", speed: 4, round: round::<V, true>, tiling, ordinary: None, ..Self::ordinary::<V>() }
    }

    /// Packs panels of [`Stored::Bf16`].
    pub fn pack(&self) -> Pack<f32> {
        self.tiling.pack
    }

    /// Computes `product`, with both operands rounded.
    ///
    /// # Safety
    /// It is valid and has rows, lines and terms, and this CPU runs this kernel.
    #[inline(never)] // Only these products pay for the large stack frame.
    pub(super) unsafe fn multiply(&self, product: &Product<f32>) {
        #[repr(align(64))]
        struct Room(MaybeUninit<[u8; ROOM * LINE]>);
        let mut room = Room(MaybeUninit::uninit());

        let is_exact = matches!(product.right, Right::Unpacked(Unpacked { elements: Elements::Bf16(_), .. }));
        #[cfg(target_arch = "x86_64")]
        let is_one_row = self.takes_one_row && super::one_row::matrix_of(product).is_some();
        #[cfg(not(target_arch = "x86_64"))]
        let is_one_row = false;
        let in_place = self.ordinary.filter(|_| is_exact && product.rows <= FEW_ROWS && !is_one_row);
        let (round, per_element) = in_place.map_or((self.round, self.tiling.per_element), |(round, _)| (round, 1));
        let terms_per_line = per_element * lanes::<f32>();
        let longest = (ROOM / product.rows.min(BLOCK_ROWS) - 1) * terms_per_line / DEPTH * DEPTH;
        // An odd number of lines keeps the rows out of each other's cache sets.
        let row_lines = product.depth.min(longest).div_ceil(terms_per_line) | 1;
        let left = Rows::strided(room.0.as_mut_ptr().cast(), row_lines * lanes::<f32>());

        let stacked = product.rows.div_ceil(ROOM / row_lines);
        for index in 0..stacked {
            for from in (0..product.depth).step_by(longest) {
                let part = product.for_rows(share(product.rows, stacked, index));
                let part = part.for_terms(from..product.depth.min(from + longest));
                let order = if index % 2 == 1 { product.order.reversed() } else { product.order };
                let rounded = Product { left, transposed: false, rounds: false, order, ..part.clone() };
                // SAFETY: `part` is a part of a valid product, whose rows and terms were cut so that they fit the
                // room. `rounded` is the same with that copy as its left operand, in the form that the kernel reads.
                unsafe {
                    round(&part, left);
                    #[cfg(target_arch = "x86_64")]
                    if let Some(matrix) = super::one_row::matrix_of(&rounded).filter(|_| is_one_row) {
                        super::one_row::multiply(&rounded, matrix);
                        continue;
                    }
                    match (in_place, rounded.right) {
                        (Some((_, multiply)), _) => multiply(&rounded),
                        (None, Right::Unpacked(matrix)) => {
                            self.tiling.stage::<{ room_for(Stored::Bf16) }>(&rounded, &matrix)
                        }
                        (None, Right::Panels { first, stride, stored: stored @ Stored::Bf16 }) => {
                            (self.tiling.multiply)(&rounded, Panels { first, stride, stored })
                        }
                        _ => unreachable!("only panels of bf16 are multiplied in bf16"),
                    }
                }
            }
        }
    }
}

/// Writes the left operand to the rows of `to`, rounded: as pairs if `DOT`, else as f32. Zeros fill the last line.
///
/// # Safety
/// The operand is readable, and those rows are writable. If `DOT`, this CPU has the vector's bf16 instructions.
unsafe fn round<V: Vector<T = f32>, const DOT: bool>(product: &Product<f32>, to: Rows<f32>) {
    let &Product { rows, depth, left, transposed, .. } = product;
    let elements = if DOT { depth.div_ceil(2) } else { depth }.next_multiple_of(lanes::<f32>());
    // SAFETY: this CPU has the instructions. Loads stop at the operand's last row and term, and stores at `rows` rows
    // of `elements`, which are whole vectors.
    unsafe {
        enabled!(V, DOT, {
            if transposed {
                for first in (0..elements).step_by(V::LANES) {
                    for row in (0..rows).step_by(V::LANES) {
                        round_square::<V, DOT>(product, row, first, to);
                    }
                }
                return;
            }
            for row in 0..rows {
                let (terms, to) = (left.at(row), to.at(row));
                for at in (0..elements).step_by(V::LANES) {
                    let rounded = if DOT {
                        let next = V::load_within(terms, 2 * at + V::LANES, depth);
                        V::load_within(terms, 2 * at, depth).convert_neighbours(next)
                    } else {
                        V::load_within(terms, at, depth).rounded()
                    };
                    rounded.store(to.add(at));
                }
            }
        })
    }
}

/// The same for a transposed operand, on one vector of rows from `row` and of elements from `first`.
///
/// # Safety
/// That of [`round`], and `first` is within the rows of `to`.
#[inline(always)]
unsafe fn round_square<V: Vector<T = f32>, const DOT: bool>(
    product: &Product<f32>,
    row: usize,
    first: usize,
    to: Rows<f32>,
) {
    macro_rules! term {
        ($k:expr) => {
            if $k < product.depth {
                // SAFETY: it is a term of the operand, and the load stops at its last row.
                unsafe { V::load_within(product.left.at($k), row, product.rows) }
            } else {
                V::zero()
            }
        };
    }
    let mut square = [V::zero(); MAX_LANES];
    unrolled!(index in lanes below V::LANES => {
        let element = first + index;
        square[index] = if DOT {
            let (term, next) = (term!(2 * element), term!(2 * element + 1));
            // SAFETY: this CPU has the instruction.
            unsafe { term.convert_pair(next) }
        } else {
            term!(element).rounded()
        };
    });
    let square = V::transpose(square);
    unrolled!(index in lanes below V::LANES => {
        if row + index < product.rows {
            // SAFETY: it is one of the writable rows, which are whole vectors.
            unsafe { square[index].store(to.at(row + index).add(first)) };
        }
    });
}
