//! A product whose right operand is packed on the way, a block at a time, into panels on the stack.

use std::mem::MaybeUninit;

use super::blocks::{self, runs_of_lines};
use super::{DEPTH, Panels, Product, Stored, Unpacked, pack};
use crate::buffer::LINE;
use crate::rows::Rows;
use crate::simd::Vector;

/// The lines that are packed at once: those of the widest tile.
const WIDTH: usize = 4;
/// An odd number of lines for each panel keeps the panels out of each other's cache sets.
const ROOM: usize = WIDTH * (DEPTH | 1);

#[repr(align(64))]
struct Staging(MaybeUninit<[u8; ROOM * LINE]>);

/// Computes `product` with `matrix` as its right operand.
///
/// # Safety
/// It is valid with that, and has rows, lines and terms.
#[inline(never)] // Only these products pay for the large stack frame.
pub(super) unsafe fn multiply<V: Vector>(product: &Product<V::T>, matrix: &Unpacked<V::T>) {
    let mut staging = Staging(MaybeUninit::uninit());
    let staging = staging.0.as_mut_ptr().cast::<u8>();
    let stride = (product.depth.min(DEPTH) | 1) * LINE;
    for (lines, _) in runs_of_lines(product, WIDTH) {
        let panels = Panels { first: staging.wrapping_sub(lines.start * stride), stride, stored: Stored::Full };
        for from in (0..product.depth).step_by(DEPTH) {
            let terms = from..product.depth.min(from + DEPTH);
            let to = Rows::strided(staging.cast(), stride / size_of::<V::T>());
            // SAFETY: these lines and terms are the product's, and `WIDTH` panels of one block fit the staging.
            unsafe { pack::<V>(matrix, lines.clone(), terms.clone(), to) };
            let block = Product {
                depth: terms.len(),
                lines: lines.clone(),
                left: product.left_from(from),
                start: product.start_at(from),
                ..product.clone()
            };
            // SAFETY: it is a part of a valid product, and its panels have just been filled.
            unsafe { blocks::multiply::<V>(&block, panels) };
        }
    }
}
