//! One layer: the input's product for all steps at once, then the time loop on the path that fits.

pub(crate) mod cell;
pub(crate) mod persistent;
pub(crate) mod stepwise;

use unpad::{Layout, Padding, Result};
use unpad_model::layout::Placement;
use unpad_model::refuse;

use self::cell::Formulas;
use crate::driver::{Product, WORKSPACE_BYTES};
use crate::kernel::{Address, shared_struct};
use crate::operators::rearrange::copy_rows;
use crate::rows::Tables;
use crate::tensor::byte_count;
use crate::{DType, Gpu, Tensor};

shared_struct! {
    /// What a time loop reads and writes. `H` is the hidden size and `P` the width of h.
    pub(crate) struct Sweep {
        reverse: i64 = "i64",
        /// `[tokens, gates * H]`: the input's product.
        gates: Address = "const f32*",
        /// `[gates * H, P]`
        weight_hh: Address = "const T*",
        /// `[gates * H]`, or absent.
        bias_ih: Address = "const T*",
        bias_hh: Address = "const T*",
        /// `[batch, P]` and, for an LSTM, `[batch, H]`. An absent one is zero.
        initial_h: Address = "const f32*",
        initial_c: Address = "const f32*",
        final_h: Address = "f32*",
        final_c: Address = "f32*",
        /// The first of this direction's `P` columns, in rows of `output_width`.
        output: Address = "T*",
        output_width: i64 = "i64",
    }
}

/// One direction of one layer.
pub(crate) struct Direction<'a> {
    pub cell: &'a Formulas,
    pub hidden: usize,
    pub width: usize,
    /// Inputs with no padding, each with its weights, `[gates * hidden, features]`. Their products add up.
    pub inputs: Vec<(&'a Tensor, &'a Tensor)>,
    /// `[width, hidden]`
    pub weight_hr: Option<&'a Tensor>,
    /// All but `gates`, which [`Run::layer`] fills in.
    pub sweep: Sweep,
}

/// The address of an array that may be absent.
pub(crate) fn address(tensor: Option<&Tensor>) -> Address {
    tensor.map_or(0, Tensor::address)
}

/// Checks that layers compute in `dtype`, and returns the kernels' name for it.
pub(crate) fn element(dtype: DType) -> Result<&'static str> {
    match dtype.float().filter(|_| dtype != DType::F64) {
        Some(name) => Ok(name),
        None => refuse!(Unsupported, "{dtype} layers are not served on CUDA: use float32, float16 or bfloat16."),
    }
}

/// What the layers of one call share.
pub(crate) struct Run<'a> {
    gpu: &'a Gpu,
    dtype: DType,
    layout: &'a Layout,
    /// If `layout` has padding, the same batch with none. Products only ever see this form.
    unpadded: Option<Layout>,
    /// From the form with no padding to `layout`.
    tables: Tables,
}

impl<'a> Run<'a> {
    pub fn new(gpu: &'a Gpu, dtype: DType, layout: &'a Layout) -> Result<Self> {
        let rows = layout.leading_axes().fold(1, usize::saturating_mul);
        if i32::try_from(rows.max(layout.batch())).is_err() {
            refuse!(
                Unsupported,
                "the batch has {} rows, but CUDA layers take at most {}.",
                rows.max(layout.batch()),
                i32::MAX
            );
        }
        let unpadded = (rows > layout.tokens()).then(|| Layout::concatenated(layout.lengths())).transpose()?;
        let tables = Tables::new(gpu, unpadded.as_ref().unwrap_or(layout), layout)?;
        Ok(Self { gpu, dtype, layout, unpadded, tables })
    }

    /// Checks that the input called `name` holds the batch in rows of `width`.
    pub fn check(gpu: &Gpu, name: &str, input: &Tensor, dtype: DType, layout: &Layout, width: usize) -> Result<()> {
        gpu.expect(name, input, dtype, &Vec::from_iter(layout.leading_axes().chain([width])))
    }

    /// A copy of a checked input without its padding, if it has any.
    pub fn unpad(&self, input: &Tensor) -> Result<Option<Tensor>> {
        let Some(unpadded) = &self.unpadded else { return Ok(None) };
        let Tables { batch, from, to, .. } = self.tables;
        let output = self.gpu.allocate(&[unpadded.tokens(), input.shape()[2]], self.dtype)?;
        // SAFETY: the tables are those of the two layouts, and a ragged output does not read the order.
        unsafe {
            copy_rows(self.gpu, batch, (input, self.layout, to), (&output, unpadded, from), Padding::Right([0; 16]))
        }?;
        Ok(Some(output))
    }

    /// Room for rows of `width`: in the caller's form with its padding zeroed if `last`, else with no padding.
    pub fn output(&self, width: usize, last: bool) -> Result<Tensor> {
        let layout = self.unpadded.as_ref().filter(|_| !last).unwrap_or(self.layout);
        let output = self.gpu.allocate(&Vec::from_iter(layout.leading_axes().chain([width])), self.dtype)?;
        if last && self.unpadded.is_some() {
            // SAFETY: the range is the tensor.
            unsafe { self.gpu.zero(output.address(), output.bytes()) }?;
        }
        Ok(output)
    }

    /// Runs one or two directions, into outputs made with the same `last`.
    ///
    /// # Safety
    /// Every array has the shape and type that [`Direction`] and [`Sweep`] give it, and none that is written
    /// overlaps another.
    pub unsafe fn layer(&self, directions: &mut [Direction], last: bool) -> Result<()> {
        let (gpu, tokens) = (self.gpu, self.layout.tokens());
        let bytes = |side: usize| {
            directions
                .get(side)
                .map_or(Ok(0), |one| byte_count(&[tokens, one.cell.gates, one.hidden], size_of::<f32>()))
        };
        let (_scratch, [workspace, gates @ ..]) = gpu.scratch([WORKSPACE_BYTES, bytes(0)?, bytes(1)?])?;
        for (direction, gates) in directions.iter_mut().zip(gates) {
            direction.sweep.gates = gates;
            for (index, (input, weights)) in direction.inputs.iter().enumerate() {
                let product = Product {
                    dtype: self.dtype,
                    input: input.address(),
                    weights: weights.address(),
                    output: gates,
                    rows: tokens,
                    columns: weights.shape()[0],
                    depth: weights.shape()[1],
                    accumulate: index > 0,
                    workspace,
                };
                // SAFETY: the caller vouches for the operands, and the output was sized above.
                unsafe { gpu.multiply(&product) }?;
            }
        }

        let output_rows = if last { self.tables.to } else { self.tables.from };
        // SAFETY: the caller vouches for the sweeps, and their gates are now there.
        unsafe {
            let alike = |pair: &[Direction]| (pair[0].cell, pair[0].hidden) == (pair[1].cell, pair[1].hidden);
            if directions.len() == 2 && alike(directions) && persistent::run(self, directions, output_rows)? {
                return Ok(());
            }
            for direction in directions.iter() {
                if !persistent::run(self, std::slice::from_ref(direction), output_rows)? {
                    stepwise::run(self, direction, output_rows, workspace)?;
                }
            }
        }
        Ok(())
    }
}
