//! Intel's AMX: eight registers, each a matrix of up to 16 rows of 64 bytes, and products of them.
//!
//! Both of its products read *words* of 32 bits, which hold two bf16 terms or four bytes. A panel of such words is
//! what it wants on the right, so only the tile differs from the other instruction sets'.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(crate) mod hardware;
#[cfg(test)]
pub(crate) mod model;

use std::mem::MaybeUninit;

use super::prefetch;
use crate::buffer::LINE;

/// The most rows in a register, and the words in each.
const SIDE: usize = 16;
/// The most lines in a block.
pub(crate) const WIDEST: usize = 2;

// The registers of a tile of two by two: four of sums, and two of each operand.
const TOP_FIRST: usize = 0;
const TOP_SECOND: usize = 1;
const BOTTOM_FIRST: usize = 2;
const BOTTOM_SECOND: usize = 3;
const TOP: usize = 4;
const BOTTOM: usize = 5;
const FIRST: usize = 6;
const SECOND: usize = 7;

/// The instructions, on the registers that their const parameters number. Dropping it is `TILERELEASE`.
pub(crate) trait Instructions {
    /// `LDTILECFG`
    ///
    /// # Safety
    /// This process may use AMX, and this thread is not using it. `shapes` is in that instruction's format.
    unsafe fn configure(shapes: &[u8; 64]) -> Self;

    /// `TILEZERO`
    fn zero<const TO: usize>(&mut self);

    /// `TILELOADD`
    ///
    /// # Safety
    /// The register's rows, `stride` bytes apart, are readable.
    unsafe fn load<const TO: usize>(&mut self, from: *const u8, stride: usize);

    /// `TILESTORED`
    ///
    /// # Safety
    /// The register's rows, `stride` bytes apart, are writable.
    unsafe fn store<const FROM: usize>(&mut self, to: *mut u8, stride: usize);

    /// `TDPBF16PS`: adds products of bf16 to sums of f32.
    fn dot_bf16<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self);

    /// `TDPBSUD`: adds products of signed bytes on the left and unsigned ones on the right to sums of i32.
    fn dot_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self);
}

/// What a word holds.
#[derive(Clone, Copy)]
pub(crate) enum Terms {
    Bf16,
    Bytes,
}

/// A product of rows with one or two panels.
pub(crate) struct Block {
    pub terms: Terms,
    pub words: usize,
    /// `[rows, words]`, with zeros from there to the end of a line.
    pub left: *const u8,
    pub left_stride: usize,
    /// `[lines, words, 16]`
    pub panels: *const u8,
    pub panel_stride: usize,
    pub lines: usize,
    /// The panels that are used next, which are fetched meanwhile.
    pub next: *const u8,
}

/// The bits of one row's sums, on each of a block's lines.
pub(crate) type Sums = [[u32; SIDE]; WIDEST];

/// A panel's last words, and zeros for a whole register.
#[repr(align(64))]
struct Tail([[u8; LINE]; SIDE]);

/// The registers, shaped for products of some number of rows.
pub(crate) struct Tiles<I> {
    unit: I,
    rows: usize,
    /// The rows in a register of the left operand or of sums.
    height: usize,
}

impl<I: Instructions> Tiles<I> {
    /// # Safety
    /// This process may use `I`, and this thread is not using it. `rows` is not zero.
    pub unsafe fn new(rows: usize) -> Self {
        const PALETTE: usize = 0;
        const ROW_BYTES: usize = 16;
        const ROWS: usize = 48;
        let height = rows.div_ceil(rows.div_ceil(SIDE));
        let mut shapes = [0; 64];
        shapes[PALETTE] = 1;
        for register in 0..8 {
            shapes[ROW_BYTES + 2 * register] = LINE as u8;
            shapes[ROWS + register] = if register < FIRST { height } else { SIDE } as u8;
        }
        // SAFETY: the unit is free, and these are eight registers of 1 to 16 rows of 64 bytes, in palette 1.
        Self { unit: unsafe { I::configure(&shapes) }, rows, height }
    }

    /// Computes `block`, and calls `finish` once with each row and the sums of its lines.
    ///
    /// # Safety
    /// The block's operands are readable, for the rows that this was made for. It has one or two lines.
    #[inline(always)]
    pub unsafe fn multiply(&mut self, block: &Block, mut finish: impl FnMut(usize, &[[u32; SIDE]])) {
        #[repr(align(64))]
        struct Spilled([MaybeUninit<Sums>; 2 * SIDE]);
        let mut spilled = Spilled([MaybeUninit::uninit(); 2 * SIDE]);
        let (whole, rest) = (block.words / SIDE * SIDE, block.words % SIDE);
        let mut tails = None;
        if rest > 0 {
            let tails = tails.insert([const { Tail([[0; LINE]; SIDE]) }; WIDEST]);
            for (line, Tail(tail)) in tails[..block.lines].iter_mut().enumerate() {
                let from = block.panels.wrapping_add(line * block.panel_stride + whole * LINE);
                // SAFETY: they are the panel's last `rest` words, and a tail has room for `SIDE`.
                unsafe { from.copy_to_nonoverlapping(tail.as_mut_ptr().cast(), rest * LINE) };
            }
        }
        let height = self.height;
        for first in (0..self.rows).step_by(2 * height) {
            // All registers have one height, so the last one reaches back into rows that are done already.
            let top = first.min(self.rows - height);
            let bottom = (first + height < self.rows).then(|| (first + height).min(self.rows - height));
            // SAFETY: `height` rows from `top` and from `bottom` are rows of the block.
            unsafe { self.sum(block, top, bottom, tails.as_ref(), spilled.0.as_mut_ptr().cast()) };
            for row in first..self.rows.min(first + 2 * height) {
                let slot = bottom.filter(|_| row >= first + height).map_or(row - top, |bottom| SIDE + row - bottom);
                // SAFETY: `sum` stored this slot, on the block's lines.
                finish(row, unsafe { std::slice::from_raw_parts(spilled.0[slot].as_ptr().cast(), block.lines) });
            }
        }
    }

    /// Writes the sums of the register's rows from `top` to `to`, and those from `bottom` to `SIDE` slots later.
    ///
    /// # Safety
    /// Those rows and the panels are readable, and `2 * SIDE` slots are writable.
    #[inline(always)]
    unsafe fn sum(
        &mut self,
        block: &Block,
        top: usize,
        bottom: Option<usize>,
        tails: Option<&[Tail; 2]>,
        to: *mut Sums,
    ) {
        let (unit, is_wide) = (&mut self.unit, block.lines == WIDEST);
        macro_rules! dot {
            ($sums:ident += $left:ident * $right:ident) => {
                match block.terms {
                    Terms::Bf16 => unit.dot_bf16::<$sums, $left, $right>(),
                    Terms::Bytes => unit.dot_bytes::<$sums, $left, $right>(),
                }
            };
        }
        unit.zero::<TOP_FIRST>();
        unit.zero::<TOP_SECOND>();
        unit.zero::<BOTTOM_FIRST>();
        unit.zero::<BOTTOM_SECOND>();
        for word in (0..block.words).step_by(SIDE) {
            let left = |row: usize| block.left.wrapping_add(row * block.left_stride + word * size_of::<u32>());
            let right = |line: usize| match tails {
                Some(tails) if word + SIDE > block.words => tails[line].0.as_ptr().cast(),
                _ => block.panels.wrapping_add(line * block.panel_stride + word * LINE),
            };
            if top == 0 {
                for line in 0..block.lines {
                    let next = block.next.wrapping_add(line * block.panel_stride + word * LINE);
                    (0..SIDE).for_each(|word| prefetch(next.wrapping_add(word * LINE)));
                }
            }
            // SAFETY: the left rows reach to the end of a line, and a panel with fewer than `SIDE` words left is
            // replaced by its tail.
            unsafe {
                unit.load::<TOP>(left(top), block.left_stride);
                unit.load::<FIRST>(right(0), LINE);
                dot!(TOP_FIRST += TOP * FIRST);
                if is_wide {
                    unit.load::<SECOND>(right(1), LINE);
                    dot!(TOP_SECOND += TOP * SECOND);
                }
                if let Some(bottom) = bottom {
                    unit.load::<BOTTOM>(left(bottom), block.left_stride);
                    dot!(BOTTOM_FIRST += BOTTOM * FIRST);
                    if is_wide {
                        dot!(BOTTOM_SECOND += BOTTOM * SECOND);
                    }
                }
            }
        }
        let place = |slot: usize, line: usize| to.wrapping_add(slot).cast::<u8>().wrapping_add(line * LINE);
        // SAFETY: a register has at most `SIDE` rows, each one line of a slot.
        unsafe {
            unit.store::<TOP_FIRST>(place(0, 0), size_of::<Sums>());
            unit.store::<TOP_SECOND>(place(0, 1), size_of::<Sums>());
            if bottom.is_some() {
                unit.store::<BOTTOM_FIRST>(place(SIDE, 0), size_of::<Sums>());
                unit.store::<BOTTOM_SECOND>(place(SIDE, 1), size_of::<Sums>());
            }
        }
    }
}
