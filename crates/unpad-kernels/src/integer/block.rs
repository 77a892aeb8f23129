//! The 8-bit product's left operand, quantised a block of rows at a time, and the scaling of its sums.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::dot::Kernel;
use super::quantise::{Quantise, Quantised};
use super::{Integers, LANES, MAX_INTEGER_DEPTH, Runs, spill};
use crate::buffer::LINE;
use crate::product::{Product, share};
use crate::rows::Rows;

/// The most rows, and the most bytes of them, that are quantised at once. One of the longest always fits.
const BLOCK_ROWS: usize = 256;
const BLOCK_BYTES: usize = 2 * MAX_INTEGER_DEPTH + LINE;

/// Computes a block's product.
///
/// # Safety
/// The block comes from [`multiply`], and this CPU runs the function.
pub(super) type Tiles = unsafe fn(&Block);

/// Some rows of a product, with its left operand quantised.
pub(super) struct Block<'a> {
    pub weights: &'a Integers,
    /// For these rows alone.
    pub product: Product<f32>,
    /// `[rows, stride]`, zero from the depth up to `terms`. What spills follows that.
    pub integers: *const i8,
    /// The depth, rounded up to whole lines.
    pub terms: usize,
    pub stride: usize,
    rows: &'a [Quantised],
}

/// Computes these `runs` of the lines of `product`, whose right operand is `weights`.
///
/// # Safety
/// It is valid for each, and has rows and terms, and the rows of its `out` and `start` are padded to whole lines.
/// `quantise` is that of a vector of f32.
pub(super) unsafe fn multiply(weights: &Integers, product: &Product<f32>, quantise: Quantise, runs: Runs) {
    #[repr(align(64))]
    struct Room(MaybeUninit<[i8; BLOCK_BYTES]>);
    let (mut integers, mut results) = (Room(MaybeUninit::uninit()), MaybeUninit::<[Quantised; BLOCK_ROWS]>::uninit());
    let (integers, results) = (integers.0.as_mut_ptr().cast(), results.as_mut_ptr().cast());
    let Kernel { spills, tiles, .. } = weights.kernel;
    let terms = product.depth.next_multiple_of(LINE);
    let room = if spills { spill::room(terms) } else { terms };
    let stride = (room.div_ceil(LINE) | 1) * LINE;
    let blocks = product.rows.div_ceil(BLOCK_ROWS.min(BLOCK_BYTES / stride));
    for index in 0..blocks {
        let order = if index % 2 == 1 { product.order.reversed() } else { product.order };
        let product = Product { order, ..product.for_rows(share(product.rows, blocks, index)) };
        // SAFETY: they are rows of a valid product, and `blocks` was chosen so that they fit at a stride of whole
        // lines, with room for what spills.
        unsafe {
            quantise(&product, integers, stride, results);
            #[cfg(target_arch = "x86_64")]
            if spills {
                (0..product.rows).for_each(|row| spill::set_aside(integers.add(row * stride), terms));
            }
        }
        // SAFETY: `quantise` has filled a result for each row.
        let rows = unsafe { std::slice::from_raw_parts(results, product.rows) };
        runs(&|lines| {
            if !lines.is_empty() {
                let product = Product { lines, ..product.clone() };
                // SAFETY: it is valid for these lines, and a `Kernel` only exists where it runs.
                unsafe { tiles(&Block { weights, product, integers, terms, stride, rows }) }
            }
        });
    }
}

impl Block<'_> {
    /// The first byte of a line's panel.
    #[inline(always)]
    pub fn panel(&self, line: usize) -> *const u8 {
        self.weights.panels.as_ptr().wrapping_add(line * self.weights.stride).cast()
    }

    /// Scales the bits of the `sums` that `row` has on `lines`, adds them to `start`, and stores them.
    ///
    /// # Safety
    /// The row and the lines are the product's.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops")]
    pub unsafe fn finish(&self, row: usize, lines: Range<usize>, sums: &[[u32; LANES]]) {
        let Quantised { scale, total } = self.rows[row];
        let scales = &self.weights.scales.as_chunks::<LANES>().0[lines.clone()];
        let zero_points = &self.weights.zero_points.as_chunks::<LANES>().0[lines.clone()];
        // SAFETY: `out` and `start` have this row, in whole lines.
        unsafe {
            let first = |rows: Rows<f32>| rows.at(row).cast::<[f32; LANES]>().add(lines.start);
            let (start, out) = (self.product.start.map(first), first(self.product.out));
            for line in 0..sums.len() {
                let mut values = start.map_or([0.0; LANES], |start| *start.add(line));
                for lane in 0..LANES {
                    let exact =
                        sums[line][lane].cast_signed().wrapping_sub(zero_points[line][lane].wrapping_mul(total));
                    values[lane] += exact as f32 * (scale * scales[line][lane]);
                }
                *out.add(line) = values;
            }
        }
    }
}
