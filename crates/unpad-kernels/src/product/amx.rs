//! A product of pairs, cut into AMX's tiles.

use super::blocks::runs_of_lines;
use super::{DEPTH, Panels, Product, lanes, stride_of, vectors};
use crate::simd::Vector;
use crate::simd::amx::{Block, Instructions, Terms, Tiles, WIDEST};

/// Computes `product` with `panels` as its right operand.
///
/// # Safety
/// It is valid with them, and has rows, lines and terms. Both operands hold pairs. The left one is strided, and has
/// zeros to the end of its last line. This process may use `I`.
pub(super) unsafe fn multiply<V: Vector<T = f32>, I: Instructions>(product: &Product<f32>, panels: Panels) {
    V::enabled(
        #[inline(always)]
        || {
            // SAFETY: the process may use them, and nothing that is called before they are dropped does.
            let mut tiles = unsafe { Tiles::<I>::new(product.rows) };
            for (lines, next_line) in runs_of_lines(product, WIDEST) {
                for from in (0..product.depth).step_by(DEPTH) {
                    let to = product.depth.min(from + DEPTH);
                    let block = Block {
                        terms: Terms::Bf16,
                        words: (to - from).div_ceil(2),
                        // SAFETY: the product has rows.
                        left: unsafe { product.left.right(from / 2).at(0) }.cast(),
                        left_stride: stride_of(product.left) * size_of::<f32>(),
                        panels: panels.at(lines.start, from),
                        panel_stride: panels.stride,
                        lines: lines.len(),
                        next: if to < product.depth { panels.at(lines.start, to) } else { panels.at(next_line, 0) },
                    };
                    // SAFETY: the block is some terms and at most `WIDEST` lines of the product, so the rows and
                    // lines of its sums are the product's too. The sums are the bits of f32.
                    unsafe {
                        tiles.multiply(
                            &block,
                            #[inline(always)]
                            |row, sums| {
                                for at in (0..sums.len() * vectors::<V>()).map(|vector| vector * V::LANES) {
                                    let sum = V::load(sums.as_ptr().cast::<f32>().add(at));
                                    product.add_block(from, row, lines.start * lanes::<f32>() + at, sum);
                                }
                            },
                        );
                    }
                }
            }
        },
    );
}
