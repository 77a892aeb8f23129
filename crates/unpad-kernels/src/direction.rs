//! One direction of one layer, in the form that the time loop reads.

use ndarray::{Array2, ArrayView1, ArrayView2};

use crate::kernels::Kernels;
use crate::matrix::Matrix;
use crate::product::{Product, lanes};
use crate::rows::Rows;
use crate::simd::FloatMode;
use crate::{Buffer, Cell, Grid, Precision, Real, Stop, make_room};

/// Row-major weights with PyTorch's shapes: `G` gates, `H` units and a state of width `P`.
pub struct Source<'a, T> {
    /// What a step computes.
    pub cell: Cell,
    /// Runs from each sequence's last step to its first.
    pub reverse: bool,
    /// `[G * H, inputs]`
    pub weight_ih: ArrayView2<'a, T>,
    /// `[G * H, aux inputs]`: for a second input.
    pub weight_aux: Option<ArrayView2<'a, T>>,
    /// `[G * H, P]`
    pub weight_hh: ArrayView2<'a, T>,
    /// `[P, H]`
    pub weight_hr: Option<ArrayView2<'a, T>>,
    /// `[G * H]`
    pub bias_ih: Option<ArrayView1<'a, T>>,
    /// `[G * H]`
    pub bias_hh: Option<ArrayView1<'a, T>>,
    /// `[3 * H]`
    pub peepholes: Option<ArrayView1<'a, T>>,
}

/// Weights whose shapes fit each other, borrowed or packed.
pub struct Direction<'a, T> {
    pub(crate) cell: Cell,
    pub(crate) reverse: bool,
    pub(crate) input: Matrix<'a, T>,
    pub(crate) aux: Option<Matrix<'a, T>>,
    pub(crate) recurrent: Matrix<'a, T>,
    pub(crate) projection: Option<Matrix<'a, T>>,
    /// `[slots, pitch]` of biases, then `[3, pitch]` of peepholes if there are any.
    pub(crate) vectors: Buffer<T>,
}

impl<'a, T: Real> Direction<'a, T> {
    /// Leaves the matrices where they are. A call packs those that it reads more than once.
    pub fn borrowed(source: Source<'a, T>) -> Result<Self, Stop> {
        let Source { cell, reverse, .. } = source;
        let (gates, wiring) = (cell.gates(), crate::cell::wiring(&cell));
        let (hidden, width) = (source.weight_hh.nrows() / gates, source.weight_hh.ncols());
        let projects = |weight_hr: ArrayView2<T>| matches!(cell, Cell::Lstm(_)) && weight_hr.ncols() == hidden;
        assert!(hidden > 0 && width > 0 && source.weight_hr.map_or(width == hidden, projects));

        let pitch = hidden.next_multiple_of(lanes::<T>());
        let mut vectors = Buffer::scratch((wiring.slots + source.peepholes.map_or(0, |_| 3)) * pitch)?;
        vectors.fill(T::zero());
        let mut add = |slot: usize, values: Option<ArrayView1<T>>, gate: usize| {
            let values =
                values.map_or(&[][..], |values| &values.to_slice().expect("row-major")[gate * hidden..][..hidden]);
            vectors
                .get_mut(slot * pitch..)
                .unwrap_or_default()
                .iter_mut()
                .zip(values)
                .for_each(|(sum, &value)| *sum += value);
        };
        for gate in 0..gates {
            let shift = wiring.first.iter().find(|wire| wire.gates.contains(&gate)).map_or(0, |wire| wire.shift);
            add(gate, source.bias_ih, gate);
            add(gate + shift, source.bias_hh, gate);
        }
        (0..3).for_each(|gate| add(wiring.slots + gate, source.peepholes, gate));

        let gated = |values| Matrix::borrowed(values, gates, hidden);
        Ok(Self {
            cell,
            reverse,
            input: gated(source.weight_ih),
            aux: source.weight_aux.map(gated),
            recurrent: gated(source.weight_hh),
            projection: source.weight_hr.map(|values| Matrix::borrowed(values, 1, width)),
            vectors,
        })
    }

    /// Packs borrowed matrices once and for all. Only `f32` has a precision other than `Full`.
    ///
    /// In 8 bits, `weight_ih` and `weight_hh` keep their `grids` if they lie on them.
    pub fn packed(self, precision: Precision, grids: [Option<Grid>; 2]) -> Result<Direction<'static, T>, Stop> {
        let packed = |matrix: Matrix<T>| matrix.packed(precision, None);
        Ok(Direction {
            cell: self.cell,
            reverse: self.reverse,
            input: self.input.packed(precision, grids[0])?,
            aux: self.aux.map(packed).transpose()?,
            recurrent: self.recurrent.packed(precision, grids[1])?,
            projection: self.projection.map(packed).transpose()?,
            vectors: self.vectors,
        })
    }

    /// The bias plus the input's product for each row of `table`, which is `[rows, inputs]` and row-major.
    ///
    /// Looking a row up in the result, `[rows, folded width]`, gives the bits that multiplying it would.
    pub fn fold(&self, table: ArrayView2<T>) -> Result<Array2<T>, Stop> {
        let ((rows, depth), columns) = (table.dim(), self.folded_width());
        assert!(depth == self.input.depth && table.is_standard_layout());
        let mut folded = Vec::new();
        make_room(&mut folded, rows.saturating_mul(columns))?;
        folded.resize(rows * columns, T::zero());
        let product = Product {
            rows,
            depth,
            lines: 0..self.input.lines(),
            columns,
            left: Rows::strided(table.as_ptr(), depth),
            transposed: false,
            right: self.input.right(),
            start: Some(Rows::strided(self.vectors.as_ptr(), 0)),
            out: Rows::strided(folded.as_mut_ptr(), columns),
            backwards: false,
        };
        let _mode = FloatMode::flushing();
        // SAFETY: the shapes were checked above, and the biases have a slot for each gate.
        unsafe { (Kernels::current().multiply)(&product) };
        Ok(Array2::from_shape_vec((rows, columns), folded).expect("sized above"))
    }

    pub(crate) fn folded_width(&self) -> usize {
        self.cell.gates() * self.pitch()
    }

    /// The number of units.
    pub fn hidden(&self) -> usize {
        self.recurrent.units
    }

    /// The width of the state and of the output.
    pub fn width(&self) -> usize {
        self.recurrent.depth
    }

    /// The number of units, rounded up to whole lines.
    pub(crate) fn pitch(&self) -> usize {
        self.hidden().next_multiple_of(lanes::<T>())
    }

    pub(crate) fn peepholes(&self) -> Option<*const T> {
        self.vectors
            .get(crate::cell::wiring(&self.cell).slots * self.pitch()..)
            .filter(|rest| !rest.is_empty())
            .map(<[T]>::as_ptr)
    }
}
