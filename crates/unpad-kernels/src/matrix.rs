//! A weight matrix, as its owner stores it or in panels.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::ArrayView2;

use crate::buffer::LINE;
use crate::integer::{Grid, Integers};
use crate::kernels::Kernels;
use crate::product::{Right, Stored, Unpacked, lanes};
use crate::rows::Rows;
use crate::{Buffer, Precision, Real, Stop};

enum Values<'a, T> {
    /// `[gates * units, depth]`
    Plain(&'a [T]),
    /// `[lines, depth + 1, lanes]`
    Full(Buffer<T>),
    F16(Buffer<f16>),
    Bf16(Buffer<bf16>),
    Int8(Integers),
}

/// Maps rows of `depth` to `gates` blocks of `units`.
pub(crate) struct Matrix<'a, T> {
    pub gates: usize,
    pub units: usize,
    pub depth: usize,
    values: Values<'a, T>,
}

/// The elements from one panel to the next: an odd number of lines, which keeps them out of each other's cache sets.
pub(crate) fn panel_stride<T>(depth: usize) -> usize {
    (depth | 1).saturating_mul(lanes::<T>())
}

impl<'a, T: Real> Matrix<'a, T> {
    /// `values` is row-major `[gates * units, depth]`.
    pub fn borrowed(values: ArrayView2<'a, T>, gates: usize, units: usize) -> Self {
        assert_eq!(values.nrows(), gates * units);
        Self { gates, units, depth: values.ncols(), values: Values::Plain(values.to_slice().expect("row-major")) }
    }

    pub fn packed(&self, precision: Precision, grid: Option<Grid>) -> Result<Matrix<'static, T>, Stop> {
        let (&Values::Plain(plain), Right::Unpacked(source)) = (&self.values, self.right()) else {
            panic!("already packed")
        };
        let (stride, kernels) = (panel_stride::<T>(self.depth), Kernels::<T>::current());
        let pack = |lines: Range<usize>, panels: &mut [T]| {
            assert!(panels.len() >= lines.len() * stride);
            // SAFETY: `source` is this matrix, which has these lines, and the panels fit.
            unsafe { (kernels.pack)(&source, lines, 0..self.depth, Rows::strided(panels.as_mut_ptr(), stride)) }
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
                let values = bytemuck::try_cast_slice(plain)
                    .ok()
                    .filter(|_| size_of::<T>() == 4)
                    .expect("only f32 has narrower panels");
                Values::Int8(Integers::new(values, [self.gates, self.units, self.depth], grid)?)
            }
            _ => unreachable!("every precision has a form"),
        };
        Ok(Matrix { gates: self.gates, units: self.units, depth: self.depth, values })
    }

    fn narrowed<H: bytemuck::Pod>(&self, pack: impl Fn(Range<usize>, &mut [T])) -> Result<Buffer<H>, Stop>
    where
        [H]: HalfFloatSliceExt,
    {
        let stride = panel_stride::<T>(self.depth);
        let (mut panels, mut panel) = (Buffer::<H>::zeroed(self.lines() * stride)?, Buffer::zeroed(stride)?);
        for (line, narrow) in panels.chunks_mut(stride).enumerate() {
            pack(line..line + 1, &mut panel);
            narrow.convert_from_f32_slice(
                bytemuck::try_cast_slice(&panel)
                    .ok()
                    .filter(|_| size_of::<T>() == 4)
                    .expect("only f32 has narrower panels"),
            );
        }
        Ok(panels)
    }

    /// The lines of one gate.
    pub fn gate_lines(&self) -> usize {
        self.units.div_ceil(lanes::<T>())
    }

    pub fn lines(&self) -> usize {
        self.gates * self.gate_lines()
    }

    /// What one pass over it reads.
    pub fn bytes(&self) -> usize {
        let line = match self.values {
            Values::Plain(_) | Values::Full(_) => LINE,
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
        matches!(self.values, Values::Plain(_))
    }

    /// `[depth, gates * units]`, as the forward pass multiplies by it.
    pub fn right(&self) -> Right<T> {
        let (first, stored) = match &self.values {
            Values::Plain(values) => {
                let rows = Rows::strided(values.as_ptr(), self.depth);
                return Right::Unpacked(Unpacked::Transposed { rows, units: self.units });
            }
            Values::Int8(integers) => return Right::Integers(integers),
            Values::Full(panels) => (panels.as_ptr().cast(), Stored::Full),
            Values::F16(panels) => (panels.as_ptr().cast(), Stored::F16),
            Values::Bf16(panels) => (panels.as_ptr().cast(), Stored::Bf16),
        };
        Right::Panels { first, stride: panel_stride::<T>(self.depth) / lanes::<T>() * stored.line_bytes(), stored }
    }

    /// `[gates * units, depth]`, as the backward pass multiplies by it. It must not be packed.
    pub fn right_for_gradients(&self) -> Right<T> {
        let Values::Plain(values) = self.values else { panic!("training reads unpacked weights") };
        Right::Unpacked(Unpacked::Straight { rows: Rows::strided(values.as_ptr(), self.depth), columns: self.depth })
    }
}
