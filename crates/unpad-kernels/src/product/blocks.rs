//! Cuts a product with panels into blocks, and each block into tiles.

use std::ops::Range;

use super::tile::Strip;
use super::{DEPTH, Panels, Product, lanes};
use crate::simd::Vector;

/// The tiles that an instruction set's registers hold.
#[derive(Clone, Copy)]
pub(crate) struct Shapes {
    /// The most lines in a tile of 1, 2, ... 8 rows.
    pub(super) lines: [usize; 8],
}

impl Shapes {
    /// For 32 registers of a line each.
    pub const WIDE: Self = Self { lines: [4, 4, 4, 4, 4, 4, 3, 3] };
    /// For registers that hold 8 lines in all.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    pub const NARROW: Self = Self { lines: [4, 3, 2, 1, 1, 1, 0, 0] };

    /// How many tiles to stack for `rows` rows, and the most lines that they then have.
    #[inline(always)]
    fn cut(self, rows: usize, lines: usize) -> (usize, usize) {
        // Tiles of 7 or 8 rows are narrower, so they only pay where they save a pass over the panels or lose no width.
        let tall = self.lines[7] > 0 && (rows <= 8 || lines <= self.lines[7]);
        let tiles = if tall { rows.div_ceil(8) } else { rows.div_ceil(6) };
        (tiles, self.lines[if tiles == 1 { rows } else { rows.div_ceil(tiles) } - 1])
    }
}

/// A range from 0 cut into nearly equal parts, of which the first `larger` have one more than `size`.
#[derive(Clone, Copy)]
struct Parts {
    size: usize,
    larger: usize,
}

impl Parts {
    #[inline(always)]
    fn new(total: usize, parts: usize) -> Self {
        // A division costs as much as a small tile.
        if parts == 1 { Self { size: total, larger: 0 } } else { Self { size: total / parts, larger: total % parts } }
    }

    #[inline(always)]
    fn get(self, index: usize) -> Range<usize> {
        index * self.size + index.min(self.larger)..(index + 1) * self.size + (index + 1).min(self.larger)
    }
}

/// The `index`-th of `parts` nearly equal parts of `0..total`.
#[inline(always)]
pub(crate) fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    Parts::new(total, parts).get(index)
}

/// The product's lines in nearly equal runs of at most `widest`, in its order. Each comes with the first line of the
/// run after it, or with its own if it is the last.
#[inline(always)]
pub(super) fn runs_of_lines<T: Copy>(
    product: &Product<T>,
    widest: usize,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let lines = &product.lines;
    let runs = match widest {
        1 => lines.len(),
        4 => lines.len().div_ceil(4),
        _ => lines.len().div_ceil(widest),
    };
    let parts = Parts::new(lines.len(), runs);
    let run = move |turn: usize| {
        let part = parts.get(product.order.index(turn, runs));
        lines.start + part.start..lines.start + part.end
    };
    (0..runs).map(move |turn| (run(turn), run((turn + 1).min(runs - 1)).start))
}

/// Computes `product` with `panels` as its right operand. If `DOT`, both operands hold pairs of bf16.
///
/// # Safety
/// It is valid with them, and has rows and lines. If its left operand is transposed, they hold the compute type.
/// If `DOT`, this CPU has the vector's bf16 instructions.
pub(super) unsafe fn multiply<V: Vector, const DOT: bool>(product: &Product<V::T>, panels: Panels) {
    let &Product { rows, depth, .. } = product;
    let (tiles, widest) = V::SHAPES.cut(rows, product.lines.len());
    let Parts { size: height, larger: taller } = Parts::new(rows, tiles);
    let stacks = [(0..taller, 0, height + 1), (taller..tiles, taller * (height + 1), height)];
    for (lines, next_line) in runs_of_lines(product, widest) {
        let column = lines.start * lanes::<V::T>();
        for from in (0..depth.max(1)).step_by(DEPTH) {
            let to = depth.min(from + DEPTH);
            let mut strip = Strip {
                tiles: 0..0,
                first_row: 0,
                depth: to - from,
                columns: product.columns - column,
                left: product.left_from(if DOT { from / 2 } else { from }),
                panels: panels.at(lines.start, from),
                stride: panels.stride,
                next: if to < depth { panels.at(lines.start, to) } else { panels.at(next_line, 0) },
                start: product.start_at(from).map(|start| start.right(column)),
                out: product.out.right(column),
            };
            for (tiles, first_row, height) in stacks.clone() {
                if !tiles.is_empty() {
                    (strip.tiles, strip.first_row) = (tiles, first_row);
                    // SAFETY: the strip is some rows, lines and terms of a valid product, and `cut` chose its shape.
                    unsafe { strip.run::<V, DOT>(height, lines.len(), panels.stored, product.transposed) };
                }
            }
        }
    }
}
