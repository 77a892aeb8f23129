//! The weights of one direction of one layer.

use ndarray::{Array1, ArrayViewD, ArrayViewMutD, CowArray, Dimension, Ix1, Ix2, IxDyn};

use crate::error::refuse;
use crate::memory::{mapped, row_major};
use crate::program::Signature;
use crate::{Activation, Cell, Plain, Real, Result, shapes};

/// One direction of one layer, borrowed or owned, with PyTorch's shapes and gate order.
///
/// `G` is [`Cell::gates`], `H` the hidden size, and `P` the width of the state: `H`, unless it is projected.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Weights<'a, T> {
    /// What a step computes.
    pub cell: Cell,
    /// Runs from each sequence's last step to its first.
    pub reverse: bool,
    /// `[G * H, inputs]`
    pub weight_ih: CowArray<'a, T, Ix2>,
    /// `[G * H, P]`
    pub weight_hh: CowArray<'a, T, Ix2>,
    /// `[G * H]`
    pub bias_ih: Option<CowArray<'a, T, Ix1>>,
    /// `[G * H]`
    pub bias_hh: Option<CowArray<'a, T, Ix1>>,
    /// `[P, H]`: an LSTM's projection.
    pub weight_hr: Option<CowArray<'a, T, Ix2>>,
    /// `[3 * H]`: an LSTM's peepholes, for i, f and o. Those of i and f see the old cell state, that of o the new.
    pub peepholes: Option<CowArray<'a, T, Ix1>>,
    /// Of `weight_ih` and of `weight_hh`, when they come from a quantised file.
    pub(crate) grids: Option<[Grid; 2]>,
}

/// PyTorch's name for a field of a layer's first or second direction.
pub fn key(field: &str, layer: usize, second: bool) -> String {
    format!("{field}_l{layer}{}", if second { "_reverse" } else { "" })
}

/// The arrays that `weights` has, each with the name of its field.
pub fn arrays<'w, T>(weights: &'w Weights<T>) -> impl Iterator<Item = (&'static str, ArrayViewD<'w, T>)> {
    fn view<'w, T, D: Dimension>(array: &'w CowArray<T, D>) -> ArrayViewD<'w, T> {
        array.view().into_dyn()
    }
    let all = [
        ("weight_ih", Some(view(&weights.weight_ih))),
        ("weight_hh", Some(view(&weights.weight_hh))),
        ("bias_ih", weights.bias_ih.as_ref().map(view)),
        ("bias_hh", weights.bias_hh.as_ref().map(view)),
        ("weight_hr", weights.weight_hr.as_ref().map(view)),
        ("peepholes", weights.peepholes.as_ref().map(view)),
    ];
    all.into_iter().filter_map(|(field, array)| Some((field, array?)))
}

/// Gives the array of a field, if there is one.
pub type Take<'t, 'a, T> = dyn FnMut(&str) -> Result<Option<CowArray<'a, T, IxDyn>>> + 't;

/// The inverse of [`arrays`], for a forward direction. `key` turns a field's name into the user's name for it.
pub fn from_arrays<'a, T: Real>(
    cell: Cell,
    key: &dyn Fn(&str) -> String,
    take: &mut Take<'_, 'a, T>,
) -> Result<Weights<'a, T>> {
    fn ranked<'a, T, D: Dimension>(array: CowArray<'a, T, IxDyn>, name: String) -> Result<CowArray<'a, T, D>> {
        let (shape, rank) = (array.shape().to_vec(), D::NDIM.unwrap_or_default());
        let Ok(array) = array.into_dimensionality() else {
            refuse!(Weights, "{name} has shape {shape:?}, but must have rank {rank}.");
        };
        Ok(array)
    }
    let mut required = |field| match take(field)? {
        Some(array) => ranked::<T, Ix2>(array, key(field)),
        None => refuse!(Weights, "{} is missing.", key(field)),
    };
    let mut weights = Weights::new(cell, required("weight_ih")?, required("weight_hh")?);
    for (field, vector) in
        [("bias_ih", &mut weights.bias_ih), ("bias_hh", &mut weights.bias_hh), ("peepholes", &mut weights.peepholes)]
    {
        *vector = take(field)?.map(|array| ranked(array, key(field))).transpose()?;
    }
    weights.weight_hr = take("weight_hr")?.map(|array| ranked(array, key("weight_hr"))).transpose()?;
    Ok(weights)
}

/// The grids of `weight_ih` and `weight_hh`, if they come from a quantised file.
pub fn grids<'w, T>(weights: &'w Weights<T>) -> Option<&'w [Grid; 2]> {
    weights.grids.as_ref()
}

/// Whether PyTorch has a layer that computes the same from these weights.
pub fn is_pytorchs<T>(weights: &Weights<T>) -> bool {
    let cells = [Cell::lstm(), Cell::gru(), Cell::simple(Activation::Tanh), Cell::simple(Activation::Relu)];
    cells.contains(&weights.cell) && weights.peepholes.is_none()
}

/// Records the grids of `weight_ih` and `weight_hh`.
pub fn set_grids<T>(weights: &mut Weights<T>, grids: [Grid; 2]) {
    weights.grids = Some(grids);
}

/// The 8-bit grid that each row of a matrix lies on: a weight is `(integer - zero_point) * scale`, in f32.
///
/// The matrices are public fields and may have been replaced since, so a user of the grid checks that it fits.
#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    /// `[G * H]`
    pub scale: Array1<f32>,
    /// `[G * H]`
    pub zero_point: Array1<i8>,
}

/// Refuses the weight called `name` if it is there and has another shape than `expected`.
pub fn check_shape(shape: Option<&[usize]>, expected: &[usize], name: impl FnOnce() -> String) -> Result<()> {
    match shape {
        Some(shape) if shape != expected => {
            refuse!(Weights, "{} has shape {shape:?}, but must be {expected:?}.", name())
        }
        _ => Ok(()),
    }
}

impl<'a, T: Real> Weights<'a, T> {
    /// A forward direction with no bias. Set the other fields afterwards.
    pub fn new(
        cell: Cell,
        weight_ih: impl Into<CowArray<'a, T, Ix2>>,
        weight_hh: impl Into<CowArray<'a, T, Ix2>>,
    ) -> Self {
        Self::of_elements(cell, weight_ih, weight_hh)
    }

    /// An owned copy in the type `U`.
    pub(crate) fn cast<U: Real>(&self) -> Result<Weights<'static, U>> {
        fn cast<T: Real, U: Real, D: Dimension>(array: &CowArray<T, D>) -> Result<CowArray<'static, U, D>> {
            Ok(mapped(array.view(), |value| U::from_f64(value.into_f64()))?.into())
        }
        Ok(Weights {
            cell: self.cell,
            reverse: self.reverse,
            weight_ih: cast(&self.weight_ih)?,
            weight_hh: cast(&self.weight_hh)?,
            bias_ih: self.bias_ih.as_ref().map(cast).transpose()?,
            bias_hh: self.bias_hh.as_ref().map(cast).transpose()?,
            weight_hr: self.weight_hr.as_ref().map(cast).transpose()?,
            peepholes: self.peepholes.as_ref().map(cast).transpose()?,
            grids: self.grids.clone(),
        })
    }
}

impl<'a, T: Plain> Weights<'a, T> {
    /// As [`Weights::new`], in `f16` and `bf16` too. Those are for `Stack::of_elements`.
    pub fn of_elements(
        cell: Cell,
        weight_ih: impl Into<CowArray<'a, T, Ix2>>,
        weight_hh: impl Into<CowArray<'a, T, Ix2>>,
    ) -> Self {
        let (weight_ih, weight_hh) = (weight_ih.into(), weight_hh.into());
        Self {
            cell,
            reverse: false,
            weight_ih,
            weight_hh,
            bias_ih: None,
            bias_hh: None,
            weight_hr: None,
            peepholes: None,
            grids: None,
        }
    }

    pub(crate) fn inputs(&self) -> usize {
        self.weight_ih.ncols()
    }

    pub(crate) fn hidden(&self) -> usize {
        self.weight_hh.nrows() / self.cell.gates()
    }

    pub(crate) fn width(&self) -> usize {
        self.weight_hh.ncols()
    }

    pub(crate) fn shapes(&self) -> shapes::Direction<'_> {
        fn shape<'w, T, D: Dimension>(array: &'w Option<CowArray<T, D>>) -> Option<&'w [usize]> {
            array.as_ref().map(|array| array.shape())
        }
        shapes::Direction {
            cell: self.cell,
            reverse: self.reverse,
            matrices: [self.weight_ih.shape(), self.weight_hh.shape()],
            options: [shape(&self.bias_ih), shape(&self.bias_hh), shape(&self.weight_hr), shape(&self.peepholes)],
        }
    }

    pub(crate) fn signature(&self) -> Signature {
        self.shapes().signature()
    }

    /// As [`arrays`], to change. One that is borrowed is copied first.
    pub(crate) fn arrays_mut(&mut self) -> impl Iterator<Item = ArrayViewMutD<'_, T>> {
        fn view<'w, T: Clone, D: Dimension>(array: &'w mut CowArray<T, D>) -> ArrayViewMutD<'w, T> {
            array.view_mut().into_dyn()
        }
        let all = [
            Some(view(&mut self.weight_ih)),
            Some(view(&mut self.weight_hh)),
            self.bias_ih.as_mut().map(view),
            self.bias_hh.as_mut().map(view),
            self.weight_hr.as_mut().map(view),
            self.peepholes.as_mut().map(view),
        ];
        all.into_iter().flatten()
    }

    /// With every array row-major, copying only those that are not.
    pub(crate) fn into_row_major(self) -> Result<Self> {
        Ok(Self {
            weight_ih: row_major(self.weight_ih)?,
            weight_hh: row_major(self.weight_hh)?,
            bias_ih: self.bias_ih.map(row_major).transpose()?,
            bias_hh: self.bias_hh.map(row_major).transpose()?,
            weight_hr: self.weight_hr.map(row_major).transpose()?,
            peepholes: self.peepholes.map(row_major).transpose()?,
            ..self
        })
    }
}
