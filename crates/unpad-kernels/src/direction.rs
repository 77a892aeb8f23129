//! One pass of a program with its parameters, in the form that the time loop reads.

use bytemuck::Pod;
use unpad_model::Program;
use unpad_model::lower::{Array, Columns, Pass};
use unpad_model::program::{Block, lowered};

use crate::integer::MAX_INTEGER_DEPTH;
use crate::kernels::Kernels;
use crate::matrix::{Matrix, Parameter};
use crate::rows::Area;
use crate::simd::FloatMode;
use crate::{Buffer, Context, Grid, Precision, Real, Stop, make_room, map};

/// Which of a program's passes runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The outputs and the final states.
    Run,
    /// The same, and a tape.
    Record,
    /// The gradients, from a tape.
    Derivative,
}

/// One direction of one layer, with borrowed or packed matrices.
pub struct Direction<'a, T> {
    program: Program,
    pub(crate) mode: Mode,
    /// Its steps count from each sequence's last time to its first.
    pub(crate) reverse: bool,
    /// Its products round both operands to bf16.
    pub(crate) rounds: bool,
    /// One for each of the pass's products.
    pub(crate) matrices: Vec<Matrix<'a, T>>,
    /// The results of the stage `Once`.
    pub(crate) constants: Buffer<T>,
}

fn pass(program: &Program, mode: Mode) -> &Pass {
    let passes = lowered(program);
    match mode {
        Mode::Run => &passes.run,
        Mode::Record => &passes.record,
        Mode::Derivative => &passes.derivative,
    }
}

impl<'a, T: Real> Direction<'a, T> {
    /// `parameters` are the program's, row-major. The matrices stay where they are: a call packs those that it reads
    /// more than once. `W` is `T`, or `f16` or `bf16` beside an `f32`.
    pub fn borrowed<W: Pod>(
        context: &Context,
        program: Program,
        mode: Mode,
        reverse: bool,
        parameters: &[&'a [W]],
    ) -> Result<Self, Stop> {
        let pass = pass(&program, mode);
        let sizes = pass.parameters.iter().map(|[rows, columns]| rows * columns);
        assert!(sizes.eq(parameters.iter().map(|parameter| parameter.len())));
        let matrix =
            |block: &Block| Matrix::borrowed(parameters[block.parameter], pass.parameters[block.parameter], block);
        let matrices = pass.products().map(|(_, product)| matrix(&product.block)).collect();

        // The stage `Once` reads the parameters of one row, in the compute type.
        let is_narrow_vector = |index: usize| size_of::<W>() < size_of::<T>() && pass.parameters[index][0] == 1;
        let widened_before = |end| (0..end).filter(|&index| is_narrow_vector(index)).map(|index| parameters[index]);
        let offset = |end| widened_before(end).map(<[W]>::len).sum::<usize>();
        let mut widened = Vec::new();
        make_room(&mut widened, offset(parameters.len()))?;
        widened_before(parameters.len()).for_each(|vector| Parameter::new(vector).widen_onto(&mut widened));

        let mut constants = context.scratch(pass.constants)?;
        let own = Area::strided(constants.as_mut_ptr(), 0, [1, pass.constants]);
        let locate = |columns: Columns, rows| match columns.array {
            Array::Parameter(index) => {
                let vector = match Parameter::new(parameters[index]) {
                    Parameter::Full(vector) => vector,
                    _ => &widened[offset(index)..offset(index + 1)],
                };
                Area::strided(vector.as_ptr(), 0, [1, vector.len()]).part(rows, columns.range())
            }
            _ => own.part(rows, columns.range()),
        };
        let _mode = FloatMode::flushing();
        // SAFETY: the stage `Once` reads vectors, whose sizes were checked above, and writes only the constants.
        unsafe { map::run(Kernels::current(), &pass.once, 0..1, map::Extent::Whole, |_| true, locate) };
        Ok(Self { program, mode, reverse, rounds: false, matrices, constants })
    }

    /// If `rounds`, the products with borrowed matrices round both operands to bf16. Only `f32` can.
    pub fn rounding(self, rounds: bool) -> Self {
        assert!(self.matrices.iter().all(Matrix::is_plain) && (!rounds || size_of::<T>() == 4));
        Self { rounds, ..self }
    }

    /// Packs borrowed matrices once and for all. Only `f32` has a precision other than `Full`.
    ///
    /// In 8 bits, a parameter's rows keep the `grids` that are given for its index, if they lie on them.
    pub fn packed(self, precision: Precision, grids: &[Grid]) -> Result<Direction<'static, T>, Stop> {
        assert!(precision != Precision::Int8 || self.depth() <= MAX_INTEGER_DEPTH);
        let packed = self.pass().products().zip(&self.matrices).map(|((_, product), matrix)| {
            let Block { parameter, ref rows, transposed, .. } = product.block;
            let grid = grids.get(parameter).filter(|_| transposed);
            matrix.packed(
                precision,
                grid.and_then(|(scales, zeros)| scales.get(rows.clone()).zip(zeros.get(rows.clone()))),
            )
        });
        let matrices = packed.collect::<Result<_, _>>()?;
        let mut constants = Buffer::zeroed(self.constants.len())?;
        constants.copy_from_slice(&self.constants);
        let Self { program, mode, reverse, .. } = self;
        Ok(Direction { program, mode, reverse, rounds: precision == Precision::FastBf16, matrices, constants })
    }

    /// Whether its weights and its products are all in the compute type.
    pub(crate) fn is_exact(&self) -> bool {
        !self.rounds && self.matrices.iter().all(Matrix::is_full)
    }

    /// The most terms in a sum of any of its products.
    pub fn depth(&self) -> usize {
        self.matrices.iter().map(|matrix| matrix.depth).max().unwrap_or(0)
    }
}

impl<T> Direction<'_, T> {
    /// What it runs.
    #[inline]
    pub fn pass(&self) -> &Pass {
        pass(&self.program, self.mode)
    }
}
