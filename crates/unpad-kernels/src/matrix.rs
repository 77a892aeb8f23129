//! The right side of one of a pass's products, as its owner stores it or in panels.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use unpad_model::program::Block;

use crate::integer::{Grid, Integers};
use crate::kernels::Kernels;
use crate::product::{Elements, Pack, Right, Stored, Unpacked, lanes};
use crate::rows::Rows;
use crate::simd::bf16_kernel;
use crate::{Buffer, Precision, Real, Stop, make_room};

/// A row-major array as its owner stores it, for arithmetic in `T`.
#[derive(Clone, Copy)]
pub(crate) enum Parameter<'a, T> {
    Full(&'a [T]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

impl<'a, T: Real> Parameter<'a, T> {
    /// `W` is `T`, or has 16 bits beside an `f32`.
    pub fn new<W: Pod>(values: &'a [W]) -> Self {
        use std::any::TypeId;
        match TypeId::of::<W>() {
            own if own == TypeId::of::<T>() => Self::Full(bytemuck::cast_slice(values)),
            own if own == TypeId::of::<f16>() && size_of::<T>() == 4 => Self::F16(bytemuck::cast_slice(values)),
            own if own == TypeId::of::<bf16>() && size_of::<T>() == 4 => Self::Bf16(bytemuck::cast_slice(values)),
            _ => panic!("only f32 has narrower weights"),
        }
    }

    /// Appends its values, widened, unless they are of type `T` already.
    pub fn widen_onto(self, wide: &mut Vec<T>) {
        match self {
            Self::Full(_) => {}
            Self::F16(values) => wide.extend(values.iter().map(|value| T::from_f64(value.to_f32_const().into()))),
            Self::Bf16(values) => wide.extend(values.iter().map(|value| T::from_f64(value.to_f32().into()))),
        }
    }
}

enum Values<'a, T> {
    /// The parameter from the block's corner on, in rows of `stride`. It is `[width, depth]` if `transposed`.
    Plain {
        corner: Parameter<'a, T>,
        stride: usize,
        transposed: bool,
    },
    /// `[lines, Stored::panel_bytes]`, whose elements need not be of type `T`.
    Panels(Buffer<T>, Stored),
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

/// The form of the panels that a call packs for itself.
pub(crate) fn stored_for(rounds: bool) -> Stored {
    if rounds { Stored::Bf16 } else { Stored::Full }
}

/// The kernel that packs panels of that form.
pub(crate) fn packer<T: Real>(rounds: bool) -> Pack<T> {
    let pairs = |pack: &dyn std::any::Any| *pack.downcast_ref().expect("only f32 has narrower panels");
    if rounds { pairs(&bf16_kernel().pack()) } else { Kernels::current().pack }
}

/// The elements from one panel of `depth` terms to the next.
pub(crate) fn panel_stride<T>(stored: Stored, depth: usize) -> usize {
    stored.panel_bytes(depth) / size_of::<T>()
}

/// Only `f32` has narrower panels.
fn as_f32<T: Real>(values: &[T]) -> &[f32] {
    assert_eq!(size_of::<T>(), size_of::<f32>());
    bytemuck::cast_slice(values)
}

impl<'a, T: Real> Matrix<'a, T> {
    /// `block` of a row-major `parameter` of this `shape`.
    pub fn borrowed<W: Pod>(parameter: &'a [W], [rows, columns]: [usize; 2], block: &Block) -> Self {
        assert!(parameter.len() == rows * columns && block.rows.end <= rows && block.columns.end <= columns);
        let corner = parameter.get(block.rows.start * columns + block.columns.start..).unwrap_or_default();
        let values = Values::Plain { corner: Parameter::new(corner), stride: columns, transposed: block.transposed };
        Self { depth: block.depth(), width: block.width(), is_finite: false, values }
    }

    /// A copy in panels. In 8 bits it keeps `grid`, which has an entry for each of its columns, if it lies on it.
    pub fn packed(&self, precision: Precision, grid: Option<Grid>) -> Result<Matrix<'static, T>, Stop> {
        let (values, is_finite) = match precision {
            Precision::Full => self.in_panels(Stored::Full)?,
            Precision::F16 => self.in_panels(Stored::F16)?,
            Precision::Bf16 | Precision::FastBf16 => self.in_panels(Stored::Bf16)?,
            Precision::Int8 => {
                let columns = self.by_columns()?;
                let integers = Integers::new(as_f32(&columns), [self.width, self.depth], grid)?;
                (Values::Int8(integers), columns.iter().all(|weight| weight.is_finite()))
            }
            _ => unreachable!("{precision:?} has no panels"),
        };
        Ok(Matrix { depth: self.depth, width: self.width, is_finite, values })
    }

    /// Its panels, and whether they are finite.
    fn in_panels(&self, stored: Stored) -> Result<(Values<'static, T>, bool), Stop> {
        let Right::Unpacked(source) = self.right() else { panic!("already packed") };
        let stride = panel_stride::<T>(stored, self.depth);
        let mut panels = Buffer::zeroed(self.lines().saturating_mul(stride))?;
        let mut full = Buffer::zeroed(self.depth * lanes::<T>())?;
        let mut is_finite = true;
        for (line, panel) in panels.chunks_mut(stride).enumerate() {
            // SAFETY: `source` is this matrix, which has this line. Each call gives room for one panel of its form.
            let pack = |rounds, to: &mut [T]| unsafe {
                packer(rounds)(&source, line..line + 1, 0..self.depth, Rows::strided(to.as_mut_ptr(), 0))
            };
            pack(false, &mut full);
            // With room to spare, since rounding to 16 bits can overflow too.
            is_finite &= full.iter().fold(true, |all, weight| all & (weight.abs() < T::from_f64(1e38)));
            match stored {
                Stored::Full => panel[..full.len()].copy_from_slice(&full),
                Stored::F16 => {
                    bytemuck::cast_slice_mut::<T, f16>(panel)[..full.len()].convert_from_f32_slice(as_f32(&full))
                }
                Stored::Bf16 => pack(true, panel),
            }
        }
        Ok((Values::Panels(panels, stored), is_finite))
    }

    /// `[width, depth]`, row-major.
    fn by_columns(&self) -> Result<Vec<T>, Stop> {
        let Values::Plain { corner: Parameter::Full(corner), stride, transposed } = self.values else {
            panic!("only weights of the compute type are quantised")
        };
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

    /// What one pass over its panels reads, in a direction that `rounds` or not.
    pub fn bytes(&self, rounds: bool) -> usize {
        let term_bytes = match self.values {
            Values::Plain { .. } => stored_for(rounds).term_bytes(),
            Values::Panels(_, stored) => stored.term_bytes(),
            Values::Int8(_) => lanes::<T>(),
        };
        self.lines() * self.depth * term_bytes
    }

    /// The cost of one row's product, in multiply-adds of the compute type.
    pub fn products(&self, rounds: bool) -> usize {
        let speed = match self.values {
            Values::Int8(_) => 2,
            _ if rounds => bf16_kernel().speed,
            _ => 1,
        };
        self.lines() * lanes::<T>() * self.depth / speed
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.values, Values::Plain { .. })
    }

    /// Whether it holds numbers of the compute type.
    pub fn is_full(&self) -> bool {
        matches!(self.values, Values::Plain { corner: Parameter::Full(_), .. } | Values::Panels(_, Stored::Full))
    }

    /// Copies the weights of one `term`, from column `first` on. It must be full.
    pub fn read(&self, term: usize, first: usize, to: &mut [T]) {
        let columns = to.iter_mut().zip(first..);
        match self.values {
            Values::Plain { corner: Parameter::Full(corner), stride, transposed } => {
                let [to_column, to_term] = if transposed { [stride, 1] } else { [1, stride] };
                columns.for_each(|(to, column)| *to = corner[column * to_column + term * to_term]);
            }
            Values::Panels(ref panels, Stored::Full) => {
                let (stride, panels) = (panel_stride::<T>(Stored::Full, self.depth), &panels[term * lanes::<T>()..]);
                columns.for_each(|(to, column)| *to = panels[column / lanes::<T>() * stride + column % lanes::<T>()]);
            }
            _ => panic!("only full weights are read one by one"),
        }
    }

    /// As the product kernels take it.
    pub fn right(&self) -> Right<T> {
        match self.values {
            Values::Plain { corner, stride, transposed } => {
                let elements = match corner {
                    Parameter::Full(values) => Elements::Full(Rows::strided(values.as_ptr(), stride)),
                    Parameter::F16(values) => Elements::F16(Rows::strided(values.as_ptr(), stride)),
                    Parameter::Bf16(values) => Elements::Bf16(Rows::strided(values.as_ptr(), stride)),
                };
                Right::Unpacked(Unpacked { elements, columns: self.width, transposed })
            }
            Values::Panels(ref panels, stored) => {
                Right::Panels { first: panels.as_ptr().cast(), stride: stored.panel_bytes(self.depth), stored }
            }
            Values::Int8(ref integers) => Right::Integers(integers),
        }
    }
}
