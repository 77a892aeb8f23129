//! From a program to the [`Pass`]es that a back end runs.
//!
//! The step is simplified, differentiated, and joined to its derivative by a tape. Each of the two is then cut into
//! stages and phases, and its values are given columns.

mod derivative;
mod emit;
mod graph;
mod outline;
mod pass;
mod rules;
mod sharing;
mod simplify;
mod tape;
mod timing;

use self::graph::Graph;
pub use self::outline::{Outline, Sum, Term};
pub use self::pass::{Array, Columns, Instruction, Map, Pass, Phase, Product, Reduction, Serves, Stage};
use self::simplify::{drop_gradient_marks, fuse_sums, resolve_columns, split_products, take_fast_path};
use crate::program::{Description, FastPath, Port};

/// The columns that slots, states and constants are padded to: a cache line of `f32`.
pub const LINE: usize = 16;

/// The three ways to run a program.
#[derive(Clone, Debug)]
pub struct Lowered {
    /// Computes the outputs and the final states.
    pub run: Pass,
    /// Does the same, with the same bits, and fills the tape.
    pub record: Pass,
    /// Walks the steps from the last, and reads the tape.
    ///
    /// Its states are the gradients of the program's. Its inputs are the program's, then the gradients of the
    /// outputs. Its outputs are the gradients of the inputs.
    pub derivative: Pass,
    /// The numbers from one token's row of the tape to the next. Rows are in order of step, then of rank.
    pub tape: usize,
}

impl Lowered {
    /// `description` has been checked.
    pub(crate) fn with_fast_path(description: &Description, fast_path: Option<FastPath>) -> Self {
        let written = Graph::of(description);
        let step = fast_path.map_or_else(|| written.clone(), |fast_path| take_fast_path(&written, &fast_path));
        let step = fuse_sums(&split_products(&resolve_columns(&step)));
        let taped = tape::join(&step, &drop_gradient_marks(&derivative::differentiate(description, &step)));

        let widths = |ports: &[Port]| Vec::from_iter(ports.iter().map(|port| port.width));
        let mut end = 0usize;
        let states = description.states.iter().map(|state| {
            let start = end.next_multiple_of(LINE);
            end = start + state.width;
            start..end
        });
        let parameters = description.parameters.iter().map(|parameter| match parameter.shape[..] {
            [rows, columns] => [rows, columns],
            _ => [1, parameter.shape[0]],
        });
        let run = Pass {
            inputs: widths(&description.inputs),
            given: widths(&description.given),
            outputs: widths(&description.outputs),
            states: states.collect(),
            parameters: parameters.collect(),
            ..Pass::default()
        };
        let forward = Pass { tape: taped.stride, ..run.clone() };
        let backward = Pass {
            inputs: [&forward.inputs[..], &forward.outputs].concat(),
            outputs: forward.inputs.clone(),
            ..forward.clone()
        };

        let unmarked = |graph: &Graph| resolve_columns(&drop_gradient_marks(graph));
        let outlined = |pass: Pass| Pass { outline: outline::of(&pass), ..pass };
        Self {
            run: outlined(emit::emit(&unmarked(&step), run, false)),
            record: outlined(emit::emit(&unmarked(&taped.step), forward, false)),
            derivative: emit::emit(&fuse_sums(&resolve_columns(&taped.derivative)), backward, true),
            tape: taped.stride,
        }
    }
}
