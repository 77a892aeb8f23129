//! A product whose right operand is packed on the way, a block at a time, into panels on the stack.

use std::mem::MaybeUninit;

use super::blocks::{self, runs_of_lines};
use super::pack::{Pack, TERMS, pack};
use super::{DEPTH, Panels, Product, Stored, Unpacked};
use crate::rows::Rows;
use crate::simd::Vector;

/// The lines that are packed at once: those of the widest tile.
const WIDTH: usize = 4;

/// The bytes that [`Tiling::stage`] needs for panels that hold `stored`.
pub(super) const fn room_for(stored: Stored) -> usize {
    WIDTH * stored.panel_bytes(DEPTH)
}

/// A form of panel, with the kernels that write and read it.
#[derive(Clone, Copy)]
pub(super) struct Tiling<T> {
    pub pack: Pack<T>,
    pub stored: Stored,
    /// The terms in one element of the left operand.
    pub per_element: usize,
    pub multiply: unsafe fn(&Product<T>, Panels),
}

impl<T: Copy> Tiling<T> {
    /// In the compute type.
    pub const fn full<V: Vector<T = T>>() -> Self {
        Self { pack: pack::<V, TERMS>, stored: Stored::Full, per_element: 1, multiply: blocks::multiply::<V, false> }
    }

    /// Computes `product` with `matrix` as its right operand.
    ///
    /// # Safety
    /// It is valid with that, and has rows, lines and terms. This CPU runs the kernels, and the left operand is in
    /// the form that they read.
    #[inline(never)] // Only these products pay for the large stack frame.
    pub unsafe fn stage<const ROOM: usize>(&self, product: &Product<T>, matrix: &Unpacked<T>) {
        #[repr(align(64))]
        struct Room<const BYTES: usize>(MaybeUninit<[u8; BYTES]>);
        assert_eq!(ROOM, room_for(self.stored));
        let mut room = Room::<ROOM>(MaybeUninit::uninit());
        let room = room.0.as_mut_ptr().cast::<u8>();
        let stride = self.stored.panel_bytes(product.depth.min(DEPTH));
        for (lines, _) in runs_of_lines(product, WIDTH) {
            let panels = Panels { first: room.wrapping_sub(lines.start * stride), stride, stored: self.stored };
            for from in (0..product.depth).step_by(DEPTH) {
                let terms = from..product.depth.min(from + DEPTH);
                let to = Rows::strided(room.cast(), stride / size_of::<T>());
                // SAFETY: these lines and terms are the product's, and `WIDTH` panels of one block fit the room.
                unsafe { (self.pack)(matrix, lines.clone(), terms.clone(), to) };
                let block = Product {
                    depth: terms.len(),
                    lines: lines.clone(),
                    left: product.left_from(from / self.per_element),
                    start: product.start_at(from),
                    ..product.clone()
                };
                // SAFETY: it is a part of a valid product, and its panels have just been filled.
                unsafe { (self.multiply)(&block, panels) };
            }
        }
    }
}
