//! Runs plans over one batch.
//!
//! Plans only see the packed form, in which a step's rows lie together and the longest sequences come first. The
//! reverse direction and the derivative walk the same rows from the last time: a sequence then joins at its own end.

pub(crate) mod persistent;
mod recurrence;
mod stepwise;

use unpad::{Form, Layout, Padding, Result};
use unpad_model::layout::Placement;
use unpad_model::lower::Stage;
use unpad_model::refuse;

pub(crate) use self::recurrence::Recurrence;
use crate::kernel::{Address, shared_struct};
use crate::operators::rearrange::copy_rows;
use crate::plan::Plan;
use crate::rows::{Batch, Tables};
use crate::tensor::{address, byte_count};
use crate::{DType, Gpu, Tensor};

shared_struct! {
    /// What a plan's kernels get, before the table of arrays.
    pub(crate) struct Head {
        batch: Batch = "Batch",
        /// The steps are walked from the last time.
        descends: i64 = "i64",
        /// The tokens of this launch: the first, and how many.
        first: i64 = "i64",
        rows: i64 = "i64",
        /// `[tokens, ..]`
        slots: Address = "f32*",
        tape: Address = "f32*",
        /// `[batch, ..]`, in order of rank: the states before the step, and after it.
        state: Address = "f32*",
        next: Address = "f32*",
        /// The latest states again, for cuBLAS, if `T` has 16 bits.
        rounded: Address = "T*",
        /// `[marked]`, in order of rank: whose next states are zero.
        marks: Address = "const u8*",
        marked: i64 = "i64",
        /// Local memory that is too large to be shared memory.
        spill: Address = "f32*",
    }
}

/// One plan, with the arrays of one call. All that have a row for each token are packed.
pub(crate) struct Sweep<'p> {
    plan: &'p Plan,
    /// The program runs from each sequence's last step to its first.
    reverse: bool,
    head: Head,
    arrays: Vec<u64>,
}

impl<'p> Sweep<'p> {
    pub fn new(plan: &'p Plan, reverse: bool, is_derivative: bool) -> Self {
        let head = Head { descends: i64::from(reverse != is_derivative), ..Head::default() };
        Self { plan, reverse, head, arrays: vec![0; plan.table.len] }
    }

    fn set(&mut self, first: usize, words: impl IntoIterator<Item = u64>) -> &mut Self {
        self.arrays[first..].iter_mut().zip(words).for_each(|(entry, word)| *entry = word);
        self
    }

    pub fn parameters<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> &mut Self {
        self.set(0, tensors.into_iter().map(Tensor::address))
    }

    pub fn inputs<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> &mut Self {
        self.set(self.plan.table.inputs, tensors.into_iter().map(Tensor::address))
    }

    pub fn given<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> &mut Self {
        self.set(self.plan.table.given, tensors.into_iter().map(Tensor::address))
    }

    /// The output with this index is the columns of `tensor` from `column` on.
    pub fn output(&mut self, index: usize, tensor: &Tensor, column: usize) -> &mut Self {
        let address = tensor.address() + (column * tensor.dtype().size()) as u64;
        self.set(self.plan.table.outputs + 2 * index, [address, tensor.width() as u64])
    }

    /// Both are `[batch, width]` in f32 and in the caller's order. An absent `initial` is zero.
    pub fn state(&mut self, index: usize, initial: Address, last: Address) -> &mut Self {
        self.set(self.plan.table.initial_states + index, [initial]);
        self.set(self.plan.table.final_states + index, [last])
    }

    pub fn tape(&mut self, tape: Option<&Tensor>) -> &mut Self {
        self.head.tape = address(tape);
        self
    }
}

/// Where a derivative's reductions add up: zeroed f32 arrays, for those gradients that its plan computes.
pub(crate) struct Sums {
    pub parameters: Vec<Address>,
    pub given: Vec<Address>,
}

/// A batch's rows in the packed order.
pub(crate) enum Packed<'t> {
    Same(&'t Tensor),
    Copy(Tensor),
}

impl Packed<'_> {
    pub fn tensor(&self) -> &Tensor {
        match self {
            Self::Same(tensor) => tensor,
            Self::Copy(tensor) => tensor,
        }
    }
}

/// What the sweeps of one call share.
pub(crate) struct Run<'a> {
    gpu: &'a Gpu,
    pub layout: &'a Layout,
    tables: Tables<1>,
    /// The caller's rows are in the packed order already.
    is_packed: bool,
    /// `[tokens]`, packed: the steps that begin an episode.
    marks: Option<Packed<'a>>,
}

impl<'a> Run<'a> {
    /// `resets` is of `bool`, with the leading axes of `layout`.
    pub fn new(gpu: &'a Gpu, layout: &'a Layout, resets: Option<&'a Tensor>) -> Result<Self> {
        let rows = layout.leading_axes().fold(1, usize::saturating_mul);
        let most = rows.max(layout.batch());
        if i32::try_from(most).is_err() {
            refuse!(Unsupported, "the batch has {most} rows, but CUDA cells take at most {}.", i32::MAX);
        }
        let is_time_first = layout.form() == Form::TimeFirst || layout.batch() == 1;
        let is_packed = layout.form() == Form::Packed || (is_time_first && rows == layout.tokens());
        let mut run = Self { gpu, layout, tables: Tables::new(gpu, [layout])?, is_packed, marks: None };
        if let Some(resets) = resets {
            gpu.expect("the mask of resets", resets, DType::Bool, &Vec::from_iter(layout.leading_axes()))?;
            // SAFETY: it has the layout's rows, each of one element.
            run.marks = Some(unsafe { run.packed(resets, 1) }?);
        }
        Ok(run)
    }

    /// Checks that the input called `name` holds the batch in rows of `width`, and packs it.
    pub fn pack<'t>(&self, name: &str, input: &'t Tensor, dtype: DType, width: usize) -> Result<Packed<'t>> {
        self.gpu.expect_type(name, input, dtype)?;
        self.layout.check_rows(name, input.shape(), width)?;
        // SAFETY: checked above.
        unsafe { self.packed(input, width) }
    }

    /// # Safety
    /// `input` holds the layout's rows, of `width` elements.
    unsafe fn packed<'t>(&self, input: &'t Tensor, width: usize) -> Result<Packed<'t>> {
        if self.is_packed {
            return Ok(Packed::Same(input));
        }
        let (Tables { batch, rows: [rows], .. }, tokens) = (&self.tables, self.layout.tokens());
        let packed = self.gpu.temporary(&[tokens, width], input.dtype())?;
        let (from, to) = ((input.address(), *rows), (packed.address(), batch.packed(tokens)));
        // SAFETY: the caller vouches for the input, and the tables are the layout's.
        unsafe { copy_rows(self.gpu, *batch, from, to, width * input.dtype().size(), Padding::Right([0; 16])) }?;
        Ok(Packed::Copy(packed))
    }

    /// Room for packed rows of `width`.
    pub fn output(&self, width: usize, dtype: DType) -> Result<Tensor> {
        match self.is_packed {
            true => self.gpu.allocate(&Vec::from_iter(self.layout.leading_axes().chain([width])), dtype),
            false => self.gpu.temporary(&[self.layout.tokens(), width], dtype),
        }
    }

    /// A result of [`output`](Self::output) in the caller's form, with zeros for padding.
    pub fn unpack(&self, packed: Tensor) -> Result<Tensor> {
        if self.is_packed {
            return Ok(packed);
        }
        let (Tables { batch, rows: [rows], .. }, width, dtype) = (&self.tables, packed.width(), packed.dtype());
        assert_eq!(packed.shape(), [self.layout.tokens(), width]);
        let output = self.gpu.allocate(&Vec::from_iter(self.layout.leading_axes().chain([width])), dtype)?;
        let (from, to) = ((packed.address(), batch.packed(self.layout.tokens())), (output.address(), *rows));
        // SAFETY: both shapes are those of their rows, and the tables are the layout's.
        unsafe { copy_rows(self.gpu, *batch, from, to, width * dtype.size(), Padding::Right([0; 16])) }?;
        Ok(output)
    }

    /// The bytes of the slots, the operands, the two buffers of states, the rounded states and the spill of `plan`.
    fn scratch_bytes(&self, plan: &Plan) -> Result<[usize; 6]> {
        let (tokens, batch, wide, own) =
            (self.layout.tokens(), self.layout.batch(), size_of::<f32>(), plan.dtype.size());
        let states = byte_count(&[batch, plan.states_width()], wide)?;
        Ok([
            byte_count(&[tokens, plan.slots_width], wide)?,
            byte_count(&[tokens, plan.operands_width], own)?,
            states,
            states,
            if own < wide { states / 2 } else { 0 },
            stepwise::spill_bytes(self.gpu, plan),
        ])
    }

    /// Runs one direction or two. A derivative comes with its `sums`.
    ///
    /// # Safety
    /// Each sweep has been given every array that its plan reads or writes, in the shape and type that the program
    /// gives it for this batch. None that is written overlaps another.
    pub unsafe fn sweep(&self, sweeps: &mut [Sweep], sums: Option<&Sums>) -> Result<()> {
        let mut sizes = [[0; 6]; 2];
        for (sizes, sweep) in sizes.iter_mut().zip(&*sweeps) {
            *sizes = self.scratch_bytes(sweep.plan)?;
        }
        let (_scratch, regions) = self.gpu.scratch::<12>(bytemuck::cast(sizes))?;
        for (sweep, &[slots, operands, state, next, rounded, spill]) in sweeps.iter_mut().zip(regions.as_chunks().0) {
            sweep.head = Head { batch: self.tables.batch, slots, state, next, rounded, spill, ..sweep.head };
            sweep.set(sweep.plan.table.initial_states - 2, [operands, sweep.plan.operands_width as u64]);
        }

        // SAFETY: the caller vouches for the sweeps' arrays, and their scratch was sized above.
        unsafe {
            for sweep in &*sweeps {
                stepwise::on_all_tokens(self, sweep, Stage::Before)?;
            }
            let are_alike = matches!(sweeps, [first, second] if std::ptr::eq(first.plan, second.plan));
            if are_alike && persistent::run(self, sweeps)? {
                return Ok(());
            }
            for sweep in &*sweeps {
                if !persistent::run(self, std::slice::from_ref(sweep))? {
                    stepwise::steps(self, sweep)?;
                    stepwise::on_all_tokens(self, sweep, Stage::After)?;
                }
                sums.map(|sums| stepwise::reduce(self, sweep, sums)).transpose()?;
            }
        }
        Ok(())
    }
}
