//! From a [`Pass`] to what a GPU launches: cuBLAS's products, and one generated kernel for each map.
//!
//! `rewrite` fits the pass to cuBLAS, `flow` cuts each map into loops, and `source` writes those as CUDA.

mod cache;
mod flow;
mod rewrite;
pub(crate) mod source;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use unpad::Result;
use unpad_model::lower::{Array, Columns, LINE, Pass, Product, Reduction, Serves, Stage};
use unpad_model::refuse;

pub(crate) use self::cache::{Plans, Purpose};
pub(crate) use self::flow::{Access, Flow, Index, Loop};
use crate::DType;
use crate::kernel::Module;
use crate::sweep::Recurrence;
use crate::sweep::persistent::Geometry;
use crate::tensor::element;

/// The words that a kernel's table of arrays can have, within CUDA's 4 KiB of arguments.
const MOST_WORDS: usize = 480;

/// Products, and then a map.
#[derive(Debug)]
pub(crate) struct Phase {
    pub stage: Stage,
    /// The `start` of each is `None` or its `out`, which is in `Slots`. Its `left` has the plan's type.
    pub products: Vec<Product>,
    /// `None` if nothing is left of the map.
    pub flow: Option<Flow>,
    /// The index of the flow's kernel in the plan's module.
    pub kernel: usize,
}

/// Where each kind of array begins in the table of addresses that kernels get. The parameters come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Table {
    pub inputs: usize,
    pub given: usize,
    /// Two words each: the address, and the elements from one row to the next. The operands are the last.
    pub outputs: usize,
    pub initial_states: usize,
    pub final_states: usize,
    pub len: usize,
}

/// The types of what a plan reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Types {
    pub dtype: DType,
    /// Of the parameters of rank 1, which no product reads: `dtype` or f32.
    pub vectors: DType,
}

impl From<DType> for Types {
    fn from(dtype: DType) -> Self {
        Self { dtype, vectors: dtype }
    }
}

/// One pass of one program in one type, with all left out that serves nothing that is wanted.
#[derive(Debug)]
pub(crate) struct Plan {
    pub dtype: DType,
    /// The type of the parameters of rank 1.
    pub vectors: DType,
    pub phases: Vec<Phase>,
    /// What a `Total` or a `Subtotal` sums is in `Slots`. The two sides of an `Outer` have the plan's type.
    pub reductions: Vec<Reduction>,
    pub table: Table,
    /// The last axis of each parameter.
    pub parameters: Vec<usize>,
    pub inputs: Vec<usize>,
    pub given: Vec<usize>,
    pub states: Vec<Range<usize>>,
    /// The operands are one more `Output`, of the plan's own: copies in its type of what cuBLAS cannot read in place.
    pub operands_width: usize,
    pub slots_width: usize,
    pub tape_width: usize,
    /// The kernels of `states.cuh`, and then each flow's.
    module: OnceLock<Module>,
    /// The step, if the persistent kernel can run it.
    pub recurrence: Option<Recurrence>,
    /// That kernel, in each geometry that has been asked for.
    pub persistent: Mutex<Vec<(Geometry, Arc<Module>)>>,
}

pub(crate) fn overlap(a: Columns, b: Columns) -> bool {
    a.array == b.array && a.start < b.range().end && b.start < a.range().end
}

fn contains(whole: Columns, part: Columns) -> bool {
    whole.array == part.array && whole.start <= part.start && part.range().end <= whole.range().end
}

impl Plan {
    pub fn new(pass: &Pass, types: Types, is_wanted: &dyn Fn(Serves) -> bool) -> Result<Self> {
        let Types { dtype, vectors } = types;
        element(dtype)?;
        let operands = Array::Output(pass.outputs.len());
        let (drafts, reductions) = rewrite::rewrite(pass, operands, dtype != DType::F32, is_wanted);

        // From the end, so that a value is only stored if something that is left reads it.
        let mut read = Vec::from_iter(reductions.iter().flat_map(|reduction| match *reduction {
            Reduction::Total { of, .. } | Reduction::Subtotal { of, .. } => [of; 2],
            Reduction::Outer { left, right, .. } => [left, right],
        }));
        let (mut phases, mut written) = (Vec::new(), Vec::new());
        for rewrite::Draft { stage, mut products, instructions } in drafts.into_iter().rev() {
            let is_read = |columns: Columns, read: &[Columns]| read.iter().any(|&other| overlap(columns, other));
            let flow = Flow::new(&instructions, |columns| match columns.array {
                Array::Output(output) if columns.array != operands => is_wanted(Serves::Output(output)),
                Array::Tape | Array::Next => true,
                Array::Temporaries => false,
                _ => is_read(columns, &read),
            });
            read.extend(flow.iter().flat_map(Flow::reads));
            written.extend(flow.iter().flat_map(Flow::writes));
            products.retain(|product| is_read(product.out, &read));
            read.extend(products.iter().map(|product| product.left));
            written.extend(products.iter().map(|product| product.out));
            phases.push(Phase { stage, products, flow, kernel: 0 });
        }
        phases.retain(|phase| phase.flow.is_some() || !phase.products.is_empty());
        phases.reverse();
        let maps = phases.iter_mut().filter(|phase| phase.flow.is_some());
        maps.zip(source::STATE_KERNELS.len()..).for_each(|(phase, kernel)| phase.kernel = kernel);
        let width = |array| {
            let ends = written.iter().filter(|columns| columns.array == array).map(|columns| columns.range().end);
            ends.max().unwrap_or(0).next_multiple_of(LINE)
        };

        let mut plan = Self {
            dtype,
            vectors,
            phases,
            reductions,
            table: Table::new(pass)?,
            parameters: pass.parameters.iter().map(|&[_, columns]| columns).collect(),
            inputs: pass.inputs.clone(),
            given: pass.given.clone(),
            states: pass.states.clone(),
            operands_width: width(operands),
            slots_width: width(Array::Slots),
            tape_width: pass.tape,
            module: OnceLock::new(),
            persistent: Mutex::default(),
            recurrence: None,
        };
        plan.recurrence = Recurrence::of(&plan);
        Ok(plan)
    }

    pub fn module(&self) -> &Module {
        self.module.get_or_init(|| source::module(self))
    }

    /// The width of `State` and `Next`.
    pub fn states_width(&self) -> usize {
        self.states.last().map_or(0, |last| last.end.next_multiple_of(LINE))
    }
}

impl Table {
    fn new(pass: &Pass) -> Result<Self> {
        let inputs = pass.parameters.len();
        let given = inputs + pass.inputs.len();
        let outputs = given + pass.given.len();
        let initial_states = outputs + 2 * (pass.outputs.len() + 1);
        let final_states = initial_states + pass.states.len();
        let len = final_states + pass.states.len();
        if len > MOST_WORDS {
            refuse!(Unsupported, "the program's arrays take {len} arguments, but a kernel has room for {MOST_WORDS}.");
        }
        Ok(Self { inputs, given, outputs, initial_states, final_states, len })
    }
}
