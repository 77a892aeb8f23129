//! Gives the kernels rows in the compute type: the caller's own where they will do, else a copy of the live ones.

use std::ops::Range;

use bytemuck::Pod;
use ndarray::{
    ArrayView, ArrayView2, ArrayView3, ArrayViewD, ArrayViewMut, ArrayViewMut2, ArrayViewMut3, Axis, Dimension,
    ShapeBuilder,
};
use unpad_kernels::{Buffer, Placed, PlacedMut, as_type, gather_rows, team, zip_rows};
use unpad_model::element::{narrow_slice, widen_slice};
use unpad_model::layout::{Place, Placement, Schedule};

use crate::{Element, Form, Layout, Result};

/// The numbers from one of our own rows to the next: an odd number of cache lines, which spreads the rows over all
/// cache sets. Rows that are shorter than a line are dense.
pub(super) fn row_stride<T>(width: usize) -> usize {
    let line = 64 / size_of::<T>();
    if width < line { width } else { (width.div_ceil(line) | 1) * line }
}

fn packed_shape<T>(tokens: usize, width: usize) -> ndarray::StrideShape<ndarray::Ix3> {
    let (shape, stride) = ((tokens, 1, width), row_stride::<T>(width));
    if tokens == 0 || width == 0 { shape.into() } else { shape.strides((stride, stride, 1)) }
}

/// `values` as `[tokens, width]`, packed, with our own stride.
pub(super) fn packed_rows<T>(values: &[T], tokens: usize, width: usize) -> Placed<'_, T> {
    Placed(ArrayView::from_shape(packed_shape::<T>(tokens, width), values).expect("sized for it"), Place::Packed)
}

/// The same, to write.
pub(super) fn packed_rows_mut<T>(values: &mut [T], tokens: usize, width: usize) -> PlacedMut<'_, T> {
    PlacedMut(ArrayViewMut::from_shape(packed_shape::<T>(tokens, width), values).expect("sized for it"), Place::Packed)
}

/// `[tokens, width]`, packed, in scratch memory.
#[derive(Debug)]
pub(super) struct Staged<T> {
    values: Buffer<T>,
    tokens: usize,
    width: usize,
}

impl<T: Pod> Staged<T> {
    pub fn new(layout: &Layout, width: usize) -> Result<Self> {
        let tokens = layout.tokens();
        Ok(Self { values: Buffer::scratch(tokens.saturating_mul(row_stride::<T>(width)))?, tokens, width })
    }

    pub fn placed(&self) -> Placed<'_, T> {
        packed_rows(&self.values, self.tokens, self.width)
    }

    pub fn placed_mut(&mut self) -> PlacedMut<'_, T> {
        packed_rows_mut(&mut self.values, self.tokens, self.width)
    }
}

fn has_contiguous_rows<A>(view: &ArrayView3<A>) -> bool {
    view.strides()[2] == 1 || view.dim().2 <= 1
}

/// Applies `convert` to the two arrays' rows of every token, in pieces if they are strided.
pub(super) fn convert_rows<A: Send + Sync, B: Copy + Default + Sync>(
    schedule: &Schedule,
    mut to: PlacedMut<A>,
    from: Placed<B>,
    convert: impl Fn(&mut [A], &[B]) + Sync,
) {
    match (has_contiguous_rows(&to.0.view()), has_contiguous_rows(&from.0)) {
        (true, true) => return zip_rows(schedule, to, from, convert),
        (true, false) => return gather_rows(schedule, to, from, convert),
        (false, _) => {}
    }
    for time in 0..schedule.steps() {
        for rank in 0..schedule.step_rows(time).len() {
            let ([a, b], [c, d]) = (schedule.position(to.1, rank, time), schedule.position(from.1, rank, time));
            let from = from.0.index_axis_move(Axis(0), c).index_axis_move(Axis(0), d);
            to.0.index_axis_mut(Axis(0), a).row_mut(b).zip_mut_with(&from, |to, from| {
                convert(std::slice::from_mut(to), std::slice::from_ref(from));
            });
        }
    }
}

/// An array that the kernels read.
pub(super) enum Source<'a, T> {
    InPlace(Placed<'a, T>),
    Copied(Staged<T>),
}

impl<'a, T: Pod + Send + Sync> Source<'a, T> {
    /// Checks that the array called `name` has `layout` and rows of `width`.
    pub fn new<E, D>(name: &str, array: ArrayView<'a, E, D>, layout: &Layout, width: usize) -> Result<Self>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        Self::of(Placed(layout.rows(name, array, width)?, layout.place()), layout)
    }

    /// As `new`, but beside a padded layout the array may also be `[tokens, width]`, packed.
    pub fn new_or_packed<E>(name: &str, array: ArrayViewD<'a, E>, layout: &Layout, width: usize) -> Result<Self>
    where
        E: Element<Compute = T>,
    {
        if layout.place() != Place::Padded || array.shape() != [layout.tokens(), width] {
            return Self::new(name, array, layout, width);
        }
        Self::of(
            Placed(array.insert_axis(Axis(1)).into_dimensionality().expect("checked above"), Place::Packed),
            layout,
        )
    }

    fn of<E: Element<Compute = T>>(Placed(rows, place): Placed<'a, E>, layout: &Layout) -> Result<Self> {
        if let Some(rows) = as_type::<_, T, _>(rows).filter(has_contiguous_rows) {
            return Ok(Self::InPlace(Placed(rows, place)));
        }
        let mut staged = Staged::new(layout, rows.dim().2)?;
        convert_rows(layout.schedule(), staged.placed_mut(), Placed(rows, place), widen_slice);
        Ok(Self::Copied(staged))
    }

    pub fn placed(&self) -> Placed<'_, T> {
        match self {
            Self::InPlace(rows) => *rows,
            Self::Copied(staged) => staged.placed(),
        }
    }
}

/// An array that the kernels fill.
pub(super) struct Target<'a, E: Element> {
    rows: ArrayViewMut3<'a, E>,
    layout: &'a Layout,
    staged: Option<Staged<E::Compute>>,
}

impl<'a, E: Element> Target<'a, E> {
    /// Checks that the array called `name` has `layout` and rows of `width`.
    pub fn new<D: Dimension>(
        name: &str,
        array: ArrayViewMut<'a, E, D>,
        layout: &'a Layout,
        width: usize,
    ) -> Result<Self> {
        let rows = layout.rows(name, array, width)?;
        let in_place = as_type::<_, E::Compute, _>(rows.view()).is_some_and(|rows| has_contiguous_rows(&rows));
        Ok(Self { rows, layout, staged: (!in_place).then(|| Staged::new(layout, width)).transpose()? })
    }

    pub fn placed_mut(&mut self) -> PlacedMut<'_, E::Compute> {
        match &mut self.staged {
            Some(staged) => staged.placed_mut(),
            None => PlacedMut(
                as_type::<_, E::Compute, _>(self.rows.view_mut()).expect("checked in new"),
                self.layout.place(),
            ),
        }
    }

    /// Delivers the rows, and zeroes the padding.
    pub fn finish(mut self) {
        let layout = self.layout;
        if let Some(staged) = &self.staged {
            let rows = PlacedMut(self.rows.view_mut(), layout.place());
            convert_rows(layout.schedule(), rows, staged.placed(), narrow_slice);
        }
        if layout.place() == Place::Padded {
            zero_padding(self.rows, layout);
        }
    }
}

/// `rows` is `[time, batch, width]`.
fn zero_padding<E: Element>(mut rows: ArrayViewMut3<E>, layout: &Layout) {
    /// A guess at the bytes that repay a thread.
    const PART: usize = 1 << 16;
    let (lengths, (steps, batch, width)) = (layout.lengths(), rows.dim());
    if rows.is_empty() || steps * batch == layout.tokens() {
        return;
    }
    let padding = (steps * batch - layout.tokens()) * width * size_of::<E>();
    let parts = padding.div_ceil(PART).min(4 * team::threads());
    if let Some(mask) = layout.mask() {
        let rows = if layout.form() == Form::BatchFirst { rows.permuted_axes([1, 0, 2]) } else { rows };
        return zero_masked(rows, mask, parts);
    }
    if rows.strides()[0] < rows.strides()[1] {
        let size = batch.div_ceil(parts);
        let parts = rows.axis_chunks_iter_mut(Axis(1), size).zip(lengths.chunks(size));
        return team::for_each(parts, team::threads(), |(mut part, lengths)| {
            for (mut sequence, &length) in part.axis_iter_mut(Axis(1)).zip(lengths) {
                sequence.slice_axis_mut(Axis(0), (length..).into()).fill(E::default());
            }
        });
    }
    let size = steps.div_ceil(parts);
    team::for_each(rows.axis_chunks_iter_mut(Axis(0), size).enumerate(), team::threads(), |(index, mut part)| {
        for (time, mut step) in (index * size..).zip(part.outer_iter_mut()) {
            let mut first = 0;
            for run in lengths.chunk_by(|&a, &b| (a > time) == (b > time)) {
                let end = first + run.len();
                if run[0] <= time {
                    zero_rows(&mut step, first..end);
                }
                first = end;
            }
        }
    });
}

/// `rows` has the two axes of `mask`, which is row-major, and then a row's own.
fn zero_masked<E: Element>(mut rows: ArrayViewMut3<E>, mask: ArrayView2<bool>, parts: usize) {
    let size = mask.nrows().div_ceil(parts);
    let parts = rows.axis_chunks_iter_mut(Axis(0), size).zip(mask.axis_chunks_iter(Axis(0), size));
    team::for_each(parts, team::threads(), |(mut part, mask)| {
        for (mut line, marks) in part.outer_iter_mut().zip(mask.outer_iter()) {
            let mut first = 0;
            for run in marks.to_slice().expect("row-major").chunk_by(|a, b| a == b) {
                let end = first + run.len();
                if !run[0] {
                    zero_rows(&mut line, first..end);
                }
                first = end;
            }
        }
    });
}

/// `line` is `[rows, width]`.
fn zero_rows<E: Element>(line: &mut ArrayViewMut2<E>, rows: Range<usize>) {
    let width = line.ncols();
    match line.as_slice_mut() {
        Some(line) => line[rows.start * width..rows.end * width].fill(E::default()),
        None => line.slice_axis_mut(Axis(0), rows.into()).fill(E::default()),
    }
}
