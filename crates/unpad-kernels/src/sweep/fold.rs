//! Does the stage `Before` once for each row of a table, so that a token only has to look its results up.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, s};
use unpad_model::lower::{Array, Columns, Stage};

use super::frame::{Frame, Lists};
use super::operand::Seat;
use crate::kernels::Kernels;
use crate::product::{Order, lanes};
use crate::rows::Area;
use crate::simd::FloatMode;
use crate::{Context, Direction, Mode, Real, Stop, make_room, map};

impl<T: Real> Direction<'_, T> {
    /// Where a row of a folded table has the hoisted slots. The input's own row comes first, if a step reads it.
    pub(super) fn folded_columns(&self) -> Range<usize> {
        let pass = self.pass();
        assert!(self.mode == Mode::Run && pass.inputs.len() == 1 && pass.given.is_empty());
        let is_kept = pass.reads().any(|(stage, read, _)| stage > Stage::Before && read.array == Array::Input(0));
        let start = if is_kept { pass.inputs[0].next_multiple_of(lanes::<T>()) } else { 0 };
        start..start + pass.hoisted
    }

    /// For a program with one input and nothing given: all that needs no state, for each row of `table`, which is
    /// `[rows, width of the input]` and row-major. Looking a row up in the result gives the bits that reading it would.
    pub fn fold(&self, context: &Context, table: ArrayView2<T>) -> Result<Array2<T>, Stop> {
        let (pass, hoisted, kernels) = (self.pass(), self.folded_columns(), Kernels::current());
        let (tokens, width) = table.dim();
        assert!(width == pass.inputs[0] && table.is_standard_layout());
        let mut folded = Vec::new();
        make_room(&mut folded, tokens.saturating_mul(hoisted.end))?;
        folded.resize(tokens * hoisted.end, T::zero());
        let mut folded = Array2::from_shape_vec((tokens, hoisted.end), folded).expect("sized above");
        if hoisted.start > 0 {
            folded.slice_mut(s![.., ..width]).assign(&table);
        }
        let mut list = Vec::new();
        make_room(&mut list, tokens)?;
        list.extend((0..tokens).map(|row| table.row(row).as_ptr().cast_mut()));

        let frame = Frame {
            pass,
            tokens,
            offset: 0,
            lists: Lists { first: list.as_mut_ptr(), capacity: tokens },
            constants: Area::strided(self.constants.as_ptr(), 0, [tokens, pass.constants]),
            slots: Area::strided(folded.as_mut_ptr().wrapping_add(hoisted.start), hoisted.end, [tokens, hoisted.len()]),
            states: [Area::EMPTY; 2],
        };
        let _mode = FloatMode::flushing();
        for phase in &pass.before {
            let mut scratch = context.scratch(map::temporaries(&phase.map))?;
            let temporaries = Area::strided(scratch.as_mut_ptr(), 0, [1, scratch.len()]);
            let locate = frame.with_temporaries(temporaries, &phase.map);
            // SAFETY: this stage only reads the input and the constants, and writes the hoisted slots and the
            // temporaries. The frame has all of those, and the phases run in order.
            unsafe {
                for product in &phase.products {
                    let right = self.matrices[product.index].right();
                    (kernels.multiply)(&frame.product(product, right, Order::FirstLast, self.rounds));
                }
                map::run(kernels, &phase.map, 0..tokens, map::Extent::Whole, |_| true, locate);
            }
        }
        Ok(folded)
    }
}

impl<T: Real> Seat<'_, T> {
    /// Copies its columns of the hoisted slots from the table, in place of the stage `Before`.
    ///
    /// # Safety
    /// No other thread is in this seat, and the first list of `frame` has rows of a folded table.
    pub(super) unsafe fn unfold(self, frame: &Frame<T>) {
        let (width, start) = (frame.pass.hoisted, self.sweep.folded_from);
        let from = frame.listed(0, start + width).part(0..frame.tokens, start..start + width);
        let to = frame.whole(Columns { array: Array::Slots, start: 0, width });
        // As the products are cut, so that this seat finds its columns in its own cache.
        let units = frame.pass.products().next().map(|(_, product)| product.units);
        let units = units.filter(|&units| units.is_multiple_of(lanes::<T>()) && width.is_multiple_of(units));
        self.each_run(width, units.unwrap_or(width.max(1)), Order::FirstLast, |lines| {
            let columns = lines.start * lanes::<T>()..lines.end * lanes::<T>();
            // SAFETY: the hoisted slots are whole lines, and these are this seat's.
            unsafe { (self.sweep.kernels.add)(to, from, None, frame.tokens, columns) }
        });
    }
}
