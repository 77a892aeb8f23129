//! The general path: each phase is its products in cuBLAS and then one kernel, over the rows that are live.

use std::ops::Range;

use unpad::Result;
use unpad_model::layout::Placement;
use unpad_model::lower::{Array, Columns, Reduction, Stage};
use unpad_model::program::Block;

use super::{Head, Run, Sums, Sweep};
use crate::driver::{Operand, Product};
use crate::kernel::{Address, Function, Grid, Shared};
use crate::plan::source::{Crew, LOAD_STATES, STORE_STATES, SUM_SEQUENCES};
use crate::plan::{Flow, Plan};
use crate::{DType, Gpu};

/// The blocks on each processor of a map that spills, each of which has its own part of the spill.
const SPILLING_BLOCKS: usize = 2;

pub(super) fn spill_bytes(gpu: &Gpu, plan: &Plan) -> usize {
    let crews = plan.phases.iter().filter_map(|phase| phase.flow.as_ref()).map(Crew::of);
    let bytes = crews.filter(|crew| crew.spills()).map(|crew| crew.bytes).max();
    bytes.unwrap_or(0) * SPILLING_BLOCKS * gpu.limits().processors
}

fn grid(gpu: &Gpu, flow: &Flow, rows: usize) -> Grid {
    let crew = Crew::of(flow);
    let (blocks, shared_bytes) = match (flow.is_flat(), crew.spills()) {
        (true, _) => (gpu.blocks(rows * flow.width()), 0),
        (false, false) => (gpu.blocks(rows * crew.threads), crew.bytes),
        (false, true) => (gpu.blocks(rows * crew.threads).min(SPILLING_BLOCKS * gpu.limits().processors), 0),
    };
    Grid { blocks: [blocks, 1], shared_bytes, cooperative: false }
}

/// A sweep, at some of its tokens.
struct Launcher<'a> {
    gpu: &'a Gpu,
    sweep: &'a Sweep<'a>,
    head: Head,
    /// The latest launch's arguments.
    words: Vec<u64>,
    /// The plan's kernels, once one is needed.
    functions: Option<std::sync::Arc<[Function]>>,
}

impl<'a> Launcher<'a> {
    fn new(run: &Run<'a>, sweep: &'a Sweep) -> Self {
        let head = Head { rows: run.layout.tokens() as i64, ..sweep.head };
        Self { gpu: run.gpu, sweep, head, words: Vec::new(), functions: None }
    }

    /// The plan's kernel with this index. It brings `words` up to date.
    fn prepare(&mut self, kernel: usize) -> Result<Function> {
        if self.words.is_empty() {
            self.words.extend(self.head.words().iter().chain(&self.sweep.arrays));
        }
        self.words[..self.head.words().len()].copy_from_slice(self.head.words());
        let functions = match &mut self.functions {
            Some(functions) => functions,
            absent => absent.insert(self.gpu.functions(self.sweep.plan.module())?),
        };
        Ok(functions[kernel])
    }

    /// `columns`, from the first of the current tokens on.
    fn operand(&self, Columns { array, start, .. }: Columns) -> Operand {
        let (Sweep { plan, arrays, .. }, head) = (self.sweep, &self.head);
        let (first, own, wide) = (head.first as usize, plan.dtype.size(), size_of::<f32>());
        let (address, stride, size, row) = match array {
            Array::Input(input) => (arrays[plan.table.inputs + input], plan.inputs[input], own, first),
            Array::Output(output) => (arrays[plan.table.outputs + 2 * output], plan.operands_width, own, first),
            Array::Slots => (head.slots, plan.slots_width, wide, first),
            Array::Tape => (head.tape, plan.tape_width, wide, first),
            Array::State => (if own < wide { head.rounded } else { head.state }, plan.states_width(), own, 0),
            _ => unreachable!("the plan stages {array:?} among its operands"),
        };
        Operand::new(address + ((row * stride + start) * size) as u64, stride)
    }

    /// `block` of the matrix at `address`, whose elements have `size` bytes.
    fn block(&self, block: &Block, address: Address, size: usize) -> Operand {
        let stride = self.sweep.plan.parameters[block.parameter];
        Operand::new(address + ((block.rows.start * stride + block.columns.start) * size) as u64, stride)
    }

    /// # Safety
    /// As for [`Run::sweep`]. The current tokens are the batch's, and the stages before have run on them.
    unsafe fn stage(&mut self, stage: Stage) -> Result<()> {
        let (gpu, sweep, rows) = (self.gpu, self.sweep, self.head.rows as usize);
        for phase in sweep.plan.phases.iter().filter(|phase| phase.stage == stage && rows > 0) {
            for each in &phase.products {
                let right = self.block(&each.block, sweep.arrays[each.block.parameter], sweep.plan.dtype.size());
                let product = Product {
                    dtype: sweep.plan.dtype,
                    left: self.operand(each.left),
                    right: Operand { transposed: each.block.transposed, ..right },
                    out: self.operand(each.out),
                    rows,
                    columns: each.out.width,
                    depth: each.left.width,
                    accumulates: each.start.is_some(),
                };
                // SAFETY: the plan's columns lie within its arrays, which the caller vouches for.
                unsafe { gpu.multiply(&product) }?;
            }
            if let Some(flow) = &phase.flow {
                let function = self.prepare(phase.kernel)?;
                // SAFETY: likewise, and the grid has the local memory that the kernel was written for.
                unsafe { gpu.launch(function, grid(gpu, flow, rows), &self.words) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// `head` and the sweep's arrays hold what this kernel of `states.cuh` expects.
    unsafe fn around_steps(&mut self, kernel: usize, width: usize) -> Result<()> {
        let function = self.prepare(kernel)?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.gpu.for_each(function, self.head.batch.count as usize * width, &self.words) }
    }

    /// Has the next states dropped where these packed rows of `marks` say so.
    fn mark(&mut self, marks: Address, rows: Option<Range<usize>>) {
        let rows = rows.filter(|_| marks != 0).unwrap_or_default();
        (self.head.marks, self.head.marked) = (marks + rows.start as u64, rows.len() as i64);
    }
}

/// Runs the stage `Before` or `After`.
///
/// # Safety
/// As for [`Run::sweep`], with the scratch in place and the stages before it queued.
pub(super) unsafe fn on_all_tokens(run: &Run, sweep: &Sweep, stage: Stage) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Launcher::new(run, sweep).stage(stage) }
}

/// Runs the stage `Step` at every time, from the initial states to the final ones.
///
/// # Safety
/// As for [`on_all_tokens`].
pub(super) unsafe fn steps(run: &Run, sweep: &Sweep) -> Result<()> {
    run.gpu.count(|paths| paths.steps += 1);
    let (schedule, descends) = (run.layout.schedule(), sweep.head.descends != 0);
    let widest = sweep.plan.states.iter().map(Range::len).max().unwrap_or(0);
    // A mark cuts the boundary before its time, whichever way that is crossed. Time 0 only has one, to the initial
    // state, in the forward direction.
    let boundary =
        |time: usize| (time < schedule.steps() && (time > 0 || !sweep.reverse)).then(|| schedule.step_rows(time));
    let marks = run.marks.as_ref().map_or(0, |marks| marks.tensor().address());
    let buffers = [sweep.head.state, sweep.head.next];

    let mut launcher = Launcher::new(run, sweep);
    launcher.mark(marks, boundary(0).filter(|_| !descends));
    // SAFETY: the caller vouches for the arrays. Rows and marks are the schedule's, and each buffer holds the batch.
    unsafe {
        launcher.around_steps(LOAD_STATES, widest)?;
        for step in 0..schedule.steps() {
            let time = if descends { schedule.steps() - 1 - step } else { step };
            let rows = schedule.step_rows(time);
            (launcher.head.first, launcher.head.rows) = (rows.start as i64, rows.len() as i64);
            (launcher.head.state, launcher.head.next) = (buffers[time % 2], buffers[1 - time % 2]);
            launcher.mark(marks, boundary(if descends { time } else { time + 1 }));
            launcher.stage(Stage::Step)?;
        }
        [launcher.head.state, launcher.head.next] = buffers;
        launcher.around_steps(STORE_STATES, widest)
    }
}

/// Adds the plan's reductions to `sums`. None takes an atomic operation, so each gives the same bits on every run.
///
/// # Safety
/// As for [`on_all_tokens`]. `sums` has an array for each gradient that the plan was asked for.
pub(super) unsafe fn reduce(run: &Run, sweep: &Sweep, sums: &Sums) -> Result<()> {
    let (gpu, plan, tokens) = (run.gpu, sweep.plan, run.layout.tokens());
    let has_totals = plan.reductions.iter().any(|reduction| matches!(reduction, Reduction::Total { .. }));
    let ones = (has_totals && tokens > 0).then(|| gpu.ones(tokens)).transpose()?;
    for reduction in plan.reductions.iter().filter(|_| tokens > 0) {
        let mut launcher = Launcher::new(run, sweep);
        let product = |dtype, left, rows, right: Columns, out| Product {
            dtype,
            left,
            right: launcher.operand(right),
            out,
            rows,
            columns: right.width,
            depth: tokens,
            accumulates: true,
        };
        // SAFETY: the plan's columns lie within its arrays and within the gradients, which the caller vouches for.
        unsafe {
            match *reduction {
                Reduction::Outer { left, right, ref block } => {
                    let out = launcher.block(block, sums.parameters[block.parameter], size_of::<f32>());
                    let transposed = Operand { transposed: true, ..launcher.operand(left) };
                    gpu.multiply(&product(plan.dtype, transposed, left.width, right, out))?;
                }
                Reduction::Total { of, parameter, column } => {
                    let out = Operand::new(sums.parameters[parameter] + (column * size_of::<f32>()) as u64, of.width);
                    let ones = Operand::new(ones.as_ref().expect("made above").address(), tokens);
                    gpu.multiply(&product(DType::F32, ones, 1, of, out))?;
                }
                Reduction::Subtotal { of, given } => {
                    (launcher.head.first, launcher.head.rows) = (of.start as i64, of.width as i64);
                    launcher.head.next = sums.given[given];
                    launcher.around_steps(SUM_SEQUENCES, of.width)?;
                }
            }
        }
    }
    Ok(())
}
