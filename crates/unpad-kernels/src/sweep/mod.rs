//! The time loop. It walks a pass's phases: forward in time for a program, and back for its derivative.
//!
//! A layer's work is cut into *tasks*, one for each direction and group of sequences, and a task into *slices* of
//! columns. Tasks never meet. Slices meet wherever one needs another's results. A task takes its tokens in *chunks*:
//! all that needs no state is done for a whole chunk before its steps, and all that no state needs after them.

mod abreast;
mod alone;
mod chunks;
mod fold;
mod frame;
mod operand;
mod plan;
mod reduce;
mod scratch;
mod states;
mod task;

use ndarray::Ix2;

pub(crate) use self::abreast::LaneKernels;
pub(crate) use self::alone::{Walk, walk};
pub use self::plan::Plan;
use self::task::Sweep;
use crate::placed::{View, ViewMut};
use crate::simd::FloatMode;
use crate::team::Progress;
use crate::{Context, Direction, Placed, PlacedMut, Real, Schedule, Stop};

/// What a pass reads at each step.
#[derive(Clone, Copy)]
pub enum Input<'a, T> {
    /// A row for each token.
    Rows(Placed<'a, T>),
    /// Rows of zeros, in a derivative.
    Zeros,
    /// For each token an index, in a row of width 1, into a table from [`Direction::fold`].
    Folded(Placed<'a, usize>, View<'a, T, Ix2>),
}

/// `[tokens, Pass::tape]`, row-major, in order of step and then of rank.
pub enum Tape<'a, T> {
    /// For a pass that runs.
    None,
    /// For one that records.
    Blank(&'a mut [T]),
    /// For a derivative.
    Recorded(&'a [T]),
}

/// Where a derivative puts what is not an output. A `None` is not computed, and the others are overwritten.
pub struct Gradients<'a, T> {
    /// One for each parameter, row-major.
    pub parameters: Vec<Option<&'a mut [T]>>,
    /// One for each given: `[batch, width]`.
    pub given: Vec<Option<ViewMut<'a, T, Ix2>>>,
    /// If not, the states end up with arbitrary values, which saves the products of one step.
    pub wants_states: bool,
}

/// One direction's part in a sweep. All rows are contiguous.
pub struct Part<'a, T> {
    /// What it runs.
    pub direction: &'a Direction<'a, T>,
    /// One for each of the pass's inputs.
    pub inputs: &'a [Input<'a, T>],
    /// One for each of its given: `[batch, width]`.
    pub given: &'a [View<'a, T, Ix2>],
    /// One for each of its outputs. Padding is left alone. Only a derivative may leave one out.
    pub outputs: &'a mut [Option<PlacedMut<'a, T>>],
    /// `[batch, width]`, advanced in place. Their columns, side by side, are those of the pass's states.
    pub states: &'a mut [ViewMut<'a, T, Ix2>],
    /// As the direction's mode needs it.
    pub tape: Tape<'a, T>,
    /// If and only if it is a derivative.
    pub gradients: Option<Gradients<'a, T>>,
}

/// Runs one or two directions over `schedule`. `resets` marks, in rows of width 1, the times that begin an episode.
///
/// A derivative needs the `schedule` and the `resets` that its tape was recorded with.
pub fn sweep<T: Real>(
    context: &Context,
    schedule: &Schedule,
    parts: &mut [Part<T>],
    resets: Option<Placed<bool>>,
) -> Result<(), Stop> {
    if schedule.tokens() == 0 {
        parts.iter_mut().filter_map(|part| part.gradients.as_mut()).for_each(Gradients::clear);
        return Ok(());
    }
    let directions = parts.len();
    let is_folded = matches!(parts[0].inputs, [Input::Folded(..)]);
    let plan = Plan::new(context, schedule, parts[0].direction, directions, is_folded);
    let mut sweeps = [None, None];
    for (index, part) in parts.iter_mut().enumerate() {
        sweeps[index] = Some(Sweep::new(context, schedule, &plan, part, resets)?);
    }

    let tasks = directions * plan.groups();
    let progress = Progress::new(context, tasks, plan.slices())?;
    context.fill_seats(tasks * plan.slices(), plan.threads(), plan.cycles(), &|seat, signal| {
        let (task, mut crew) = progress.join(seat, signal);
        let _mode = FloatMode::flushing();
        let Some(sweep) = &sweeps[task % directions] else { return };
        // SAFETY: every seat is filled once, and the seats of a crew have the same task and different slices.
        // A task only fails by seeing the signal, which `fill_seats` reports.
        _ = unsafe { sweep.task(task / directions, seat % plan.slices(), &mut crew) };
    })?;

    if plan.groups() > 1 && sweeps.iter().flatten().any(Sweep::has_sums) {
        let shares = plan.threads();
        context.for_each(0..shares, shares, |share| {
            let _mode = FloatMode::flushing();
            // SAFETY: every task has ended, and each share is taken once.
            sweeps.iter().flatten().for_each(|sweep| unsafe { sweep.add_groups(shares, share) });
        });
    }
    Ok(())
}

impl<T: Real> Gradients<'_, T> {
    fn clear(&mut self) {
        self.parameters.iter_mut().flatten().for_each(|gradient| gradient.fill(T::zero()));
        self.given.iter_mut().flatten().for_each(|gradient| gradient.fill(T::zero()));
    }
}
