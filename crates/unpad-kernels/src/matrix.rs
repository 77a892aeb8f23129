//! The right side of one of a pass's products, as its owner stores it or in panels.

use std::ops::Range;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use unpad_model::program::Block;

use crate::buffer::LINE;
use crate::integer::{Grid, Integers};
use crate::kernels::Kernels;
use crate::product::{Right, Stored, Unpacked, lanes};
use crate::rows::Rows;
use crate::{Buffer, Precision, Real, Stop, make_room};

enum Values<'a, T> {
    /// The parameter from the block's corner on, in rows of `stride`. It is `[width, depth]` if `transposed`.
    Plain {
        corner: &'a [T],
        stride: usize,
        transposed: bool,
    },
    /// `[lines, depth + 1, lanes]`
    Full(Buffer<T>),
    F16(Buffer<f16>),
    Bf16(Buffer<bf16>),
    Int8(Integers),
}

/// `[depth, width]`
pub(crate) struct Matrix<'a, T> {
    pub depth: usize,
    pub width: usize,
    /// It is known to turn a row of zeros into zeros. That is only looked into when it is packed.
    pub is_finite: bool,
    values: Values<'a, T>,
}

/// The elements from one panel to the next: an odd number of lines, which keeps them out of each other's cache sets.
pub(crate) fn panel_stride<T>(depth: usize) -> usize {
    (depth | 1).saturating_mul(lanes::<T>())
}

/// Only `f32` has narrower panels.
fn as_f32<T: Real>(values: &[T]) -> &[f32] {
    assert_eq!(size_of::<T>(), size_of::<f32>());
    bytemuck::cast_slice(values)
}

impl<'a, T: Real> Matrix<'a, T> {
    /// `block` of a row-major `parameter` of this `shape`.
    pub fn borrowed(parameter: &'a [T], [rows, columns]: [usize; 2], block: &Block) -> Self {
        assert!(parameter.len() == rows * columns && block.rows.end <= rows && block.columns.end <= columns);
        let corner = parameter.get(block.rows.start * columns + block.columns.start..).unwrap_or_default();
        let values = Values::Plain { corner, stride: columns, transposed: block.transposed };
        Self { depth: block.depth(), width: block.width(), is_finite: false, values }
    }

    /// A copy in panels. In 8 bits it keeps `grid`, which has an entry for each of its columns, if it lies on it.
    pub fn packed(&self, precision: Precision, grid: Option<Grid>) -> Result<Matrix<'static, T>, Stop> {
        let Right::Unpacked(source) = self.right() else { panic!("already packed") };
        let (stride, kernels) = (panel_stride::<T>(self.depth), Kernels::<T>::current());
        let mut is_finite = true;
        let mut pack = |lines: Range<usize>, panels: &mut [T]| {
            assert!(panels.len() >= lines.len() * stride);
            // SAFETY: `source` is this matrix, which has these lines, and the panels fit.
            unsafe { (kernels.pack)(&source, lines, 0..self.depth, Rows::strided(panels.as_mut_ptr(), stride)) };
            // With room to spare, since rounding to 16 bits can overflow too.
            is_finite &= panels.iter().fold(true, |all, weight| all & (weight.abs() < T::from_f64(1e38)));
        };
        let values = match precision {
            Precision::Full => {
                let mut panels = Buffer::zeroed(self.lines() * stride)?;
                pack(0..self.lines(), &mut panels);
                Values::Full(panels)
            }
            Precision::F16 => Values::F16(self.narrowed(pack)?),
            Precision::Bf16 => Values::Bf16(self.narrowed(pack)?),
            Precision::Int8 => {
                let columns = self.by_columns()?;
                is_finite = columns.iter().all(|weight| weight.is_finite());
                Values::Int8(Integers::new(as_f32(&columns), [1, self.width, self.depth], grid)?)
            }
            _ => unreachable!("{precision:?} has no panels"),
        };
        Ok(Matrix { depth: self.depth, width: self.width, is_finite, values })
    }

    fn narrowed<H: Pod>(&self, mut pack: impl FnMut(Range<usize>, &mut [T])) -> Result<Buffer<H>, Stop>
    where
        [H]: HalfFloatSliceExt,
    {
        let stride = panel_stride::<T>(self.depth);
        let (mut panels, mut panel) = (Buffer::<H>::zeroed(self.lines() * stride)?, Buffer::zeroed(stride)?);
        for (line, narrow) in panels.chunks_mut(stride).enumerate() {
            pack(line..line + 1, &mut panel);
            narrow.convert_from_f32_slice(as_f32(&panel));
        }
        Ok(panels)
    }

    /// `[width, depth]`, row-major.
    fn by_columns(&self) -> Result<Vec<T>, Stop> {
        let Values::Plain { corner, stride, transposed } = self.values else { panic!("already packed") };
        let [to_column, to_term] = if transposed { [stride, 1] } else { [1, stride] };
        let mut values = Vec::new();
        make_room(&mut values, self.width * self.depth)?;
        for column in 0..self.width {
            values.extend((0..self.depth).map(|term| corner[column * to_column + term * to_term]));
        }
        Ok(values)
    }

    pub fn lines(&self) -> usize {
        self.width.div_ceil(lanes::<T>())
    }

    /// What one pass over it reads.
    pub fn bytes(&self) -> usize {
        let line = match self.values {
            Values::Plain { .. } | Values::Full(_) => LINE,
            Values::F16(_) | Values::Bf16(_) => LINE / 2,
            Values::Int8(_) => LINE / 4,
        };
        self.lines() * self.depth * line
    }

    /// The cost of one row's product, in multiply-adds of the compute type.
    pub fn products(&self) -> usize {
        self.lines() * lanes::<T>() * self.depth / if matches!(self.values, Values::Int8(_)) { 2 } else { 1 }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.values, Values::Plain { .. })
    }

    /// As the product kernels take it.
    pub fn right(&self) -> Right<T> {
        let (first, stored) = match &self.values {
            &Values::Plain { corner, stride, transposed } => {
                let rows = Rows::strided(corner.as_ptr(), stride);
                return Right::Unpacked(match transposed {
                    true => Unpacked::Transposed { rows, units: self.width },
                    false => Unpacked::Straight { rows, columns: self.width },
                });
            }
            Values::Int8(integers) => return Right::Integers(integers),
            Values::Full(panels) => (panels.as_ptr().cast(), Stored::Full),
            Values::F16(panels) => (panels.as_ptr().cast(), Stored::F16),
            Values::Bf16(panels) => (panels.as_ptr().cast(), Stored::Bf16),
        };
        Right::Panels { first, stride: panel_stride::<T>(self.depth) / lanes::<T>() * stored.line_bytes(), stored }
    }
}
