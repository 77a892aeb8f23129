//! Lays a sweep's arrays out in one block of scratch.

use crate::product::lanes;
use crate::rows::Area;

/// Hands out regions that do not overlap.
#[derive(Default)]
pub(super) struct Carver {
    /// Elements so far. It saturates, and the allocation then fails.
    pub len: usize,
}

/// `[copies, rows, width]` within a block.
#[derive(Clone, Copy)]
pub(super) struct Region {
    offset: usize,
    copies: usize,
    rows: usize,
    width: usize,
    stride: usize,
}

/// A block that is as long as its [`Carver`] said.
#[derive(Clone, Copy)]
pub(super) struct Scratch<T> {
    pub first: *mut T,
    pub len: usize,
}

impl Carver {
    /// Rows begin on a line, and an odd number of lines apart, which spreads them over all cache sets.
    pub fn region<T>(&mut self, copies: usize, rows: usize, width: usize) -> Region {
        let lines = width.div_ceil(lanes::<T>());
        let stride = if lines == 0 { 0 } else { (lines | 1).saturating_mul(lanes::<T>()) };
        let region = Region { offset: self.len, copies, rows, width: lines.saturating_mul(lanes::<T>()), stride };
        self.len = self.len.saturating_add(copies.saturating_mul(rows).saturating_mul(stride));
        region
    }
}

impl<T> Scratch<T> {
    /// One copy of `region`, whose rows are padded to whole lines.
    #[inline]
    pub fn area(self, region: Region, copy: usize) -> Area<T> {
        let Region { offset, copies, rows, width, stride } = region;
        debug_assert!(copy < copies && offset + copies * rows * stride <= self.len, "outside the scratch");
        Area::strided(self.first.wrapping_add(offset + copy * rows * stride), stride, [rows, width])
    }
}
