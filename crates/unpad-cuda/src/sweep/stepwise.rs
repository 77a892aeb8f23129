//! The general path: a product and a kernel for each step, over the rows that are still live.

use unpad::Result;
use unpad_model::layout::Placement;

use super::cell::Formulas;
use super::{Direction, Run, Sweep, element};
use crate::driver::Product;
use crate::kernel::{Address, Kernel, Shared, shared_struct};
use crate::rows::{Batch, Rows};
use crate::tensor::byte_count;

shared_struct! {
    struct Arguments {
        sweep: Sweep = "Sweep",
        batch: Batch = "Batch",
        gates_rows: Rows = "Rows",
        output_rows: Rows = "Rows",
        hidden: i64 = "i64",
        width: i64 = "i64",
        step: i64 = "i64",
        live: i64 = "i64",
        /// `[batch, width]`
        operand: Address = "T*",
        /// `[batch, hidden]`: h before its projection. Absent if there is none.
        unprojected: Address = "T*",
        /// cuBLAS's latest result.
        product: Address = "const f32*",
    }
}

const PARTS: &[&str] = &[
    Batch::DECLARATION,
    Rows::DECLARATION,
    Sweep::DECLARATION,
    Arguments::DECLARATION,
    include_str!("../../kernels/rows.cuh"),
    include_str!("../../kernels/cell.cuh"),
    include_str!("../../kernels/stepwise.cu"),
];

pub(crate) fn kernels(cell: &Formulas, element: &str) -> [Kernel; 3] {
    ["start_states", "finish_gates", "finish_projection"]
        .map(|name| cell.specialise(Kernel::new::<Arguments>(name, PARTS, element)))
}

/// # Safety
/// As for [`Run::layer`], with the gates filled in. `workspace` is a [`Product`]'s.
pub(super) unsafe fn run(run: &Run, direction: &Direction, output_rows: Rows, workspace: Address) -> Result<()> {
    let &Direction { cell, hidden, width, weight_hr, sweep, .. } = direction;
    let (gpu, dtype, schedule, batch) = (run.gpu, run.dtype, run.layout.schedule(), run.layout.batch());
    let [start_states, finish_gates, finish_projection] = kernels(cell, element(dtype)?);
    let (_scratch, [operand, unprojected, product]) = gpu.scratch([
        byte_count(&[batch, width], dtype.size())?,
        byte_count(&[batch, weight_hr.map_or(0, |_| hidden)], dtype.size())?,
        byte_count(&[batch, width.max(cell.gates * hidden)], size_of::<f32>())?,
    ])?;
    let arguments = Arguments {
        sweep,
        batch: run.tables.batch,
        gates_rows: run.tables.from,
        output_rows,
        hidden: hidden as i64,
        width: width as i64,
        operand,
        unprojected: weight_hr.map_or(0, |_| unprojected),
        product,
        ..Arguments::default()
    };
    let product = |input, weights, rows, columns, depth| Product {
        dtype,
        input,
        weights,
        output: product,
        rows,
        columns,
        depth,
        accumulate: false,
        workspace,
    };
    // SAFETY: the caller vouches for the sweep, and the scratch has room for the whole batch.
    unsafe {
        gpu.for_each(&start_states, batch * hidden.max(width), &arguments)?;
        for step in 0..schedule.steps() {
            let live = schedule.step_rows(step).len();
            let arguments = Arguments { step: step as i64, live: live as i64, ..arguments };
            gpu.multiply(&product(operand, sweep.weight_hh, live, cell.gates * hidden, width))?;
            gpu.for_each(&finish_gates, live * hidden, &arguments)?;
            if let Some(weight_hr) = weight_hr {
                gpu.multiply(&product(unprojected, weight_hr.address(), live, width, hidden))?;
                gpu.for_each(&finish_projection, live * width, &arguments)?;
            }
        }
    }
    Ok(())
}
