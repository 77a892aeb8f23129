//! One direction's loop over chunks, steps and phases.

use ndarray::Ix2;
use unpad_model::lower::{Map, Pass, Phase, Serves, Stage};

use super::chunks::Chunks;
use super::frame::{Frame, Lists, list_count};
use super::operand::{Copies, Seat};
use super::plan::Narrow;
use super::reduce::Sum;
use super::scratch::{Carver, Region, Scratch};
use super::{Gradients, Input, Part, Plan, Tape};
use crate::kernels::Kernels;
use crate::map::Extent;
use crate::placed::{View, ViewMut, check_rows};
use crate::product::{Order, share};
use crate::rows::Area;
use crate::team::Crew;
use crate::{Buffer, Context, Direction, Mode, Placed, PlacedMut, Real, Schedule, Stop, map};

/// A [`Part`] whose arrays have been checked, with its scratch.
pub(super) struct Sweep<'a, T: 'static> {
    pub schedule: &'a Schedule,
    pub plan: &'a Plan,
    pub kernels: &'static Kernels<T>,
    pub direction: &'a Direction<'a, T>,
    pub inputs: &'a [Input<'a, T>],
    pub given: &'a [View<'a, T, Ix2>],
    /// This and the next two are borrowed from a `&mut`, so nothing else touches what they may write.
    pub outputs: &'a [Option<PlacedMut<'a, T>>],
    pub caller_states: &'a [ViewMut<'a, T, Ix2>],
    pub gradients: Option<&'a Gradients<'a, T>>,
    pub pass: &'a Pass,
    pub resets: Option<Placed<'a, bool>>,
    /// The first row of the tape.
    pub tape: *mut T,
    /// One for each parameter, in a derivative.
    pub sums: Vec<Option<Sum<T>>>,
    pub copies: Copies,
    /// The first hoisted column in a row of a folded table.
    pub folded_from: usize,
    pub scratch: Scratch<T>,
    /// Owns `scratch`.
    _buffer: Buffer<T>,
    /// `[2, batch, all states]`, by rank. Step `s` reads copy `s % 2` and writes the other.
    pub states: Region,
    /// `[groups, chunk, slots]`
    slots: Region,
    /// `[groups * slices, 1, temporaries]`
    temporaries: Region,
    /// `[groups * slices, 1, list_numbers]`
    lists: Region,
    /// `[1, 1, the widest input]`, if an input is zeros.
    zeros: Region,
    /// If the cell is narrow: how it runs, and `[groups, 1, room]`.
    narrow: Option<(Narrow, Region)>,
}

// SAFETY: it is only written through by `task` and `add_groups`, whose contracts give every element one writer.
// Tasks have different sequences, and their own copies of the sums. The slices of a task write different columns or
// rows of a phase, and read each other's only in a later phase, which `Crew` orders.
unsafe impl<T: Real> Sync for Sweep<'_, T> {}

/// What the phases of a stage have in common.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// Alternating finds the panels that were used last still in the cache.
    pub order: Order,
    /// The tokens are their sequences' first, so their states may well be zero.
    pub is_first_step: bool,
}

impl Turn {
    /// For the `count`-th chunk or step.
    pub fn new(stage: Stage, count: usize) -> Self {
        let order = Order::alternating(count);
        Self { order, is_first_step: stage == Stage::Step && count == 0 }
    }
}

/// The numbers whose room one thread's lists take.
fn list_numbers<T>(pass: &Pass, plan: &Plan) -> usize {
    (list_count(pass) * plan.chunk() * size_of::<*mut T>()).div_ceil(size_of::<T>())
}

/// Checks that `part` has the arrays that its pass needs, and gives the first row of its tape.
fn check<T: Real>(part: &mut Part<T>, schedule: &Schedule) -> *mut T {
    let (direction, pass) = (part.direction, part.direction.pass());
    let counts = [part.inputs.len(), part.given.len(), part.outputs.len()];
    assert_eq!(counts, [pass.inputs.len(), pass.given.len(), pass.outputs.len()]);
    for (input, &width) in part.inputs.iter().zip(&pass.inputs) {
        match input {
            Input::Rows(rows) => rows.check(schedule, width),
            Input::Zeros => assert_eq!(direction.mode, Mode::Derivative),
            Input::Folded(indices, table) => {
                indices.check(schedule, 1);
                assert!(table.ncols() == direction.folded_columns().end && table.is_standard_layout());
            }
        }
    }
    part.given.iter().zip(&pass.given).for_each(|(given, &width)| check_rows(given, schedule, width));
    for (output, &width) in part.outputs.iter().zip(&pass.outputs) {
        assert!(output.is_some() || direction.mode == Mode::Derivative);
        output.iter().for_each(|rows| rows.check(schedule, width));
    }
    super::states::check(part.states, pass, schedule);
    assert_eq!(part.gradients.is_some(), direction.mode == Mode::Derivative);

    let (first, len) = match (&mut part.tape, direction.mode) {
        (Tape::None, Mode::Run) => (std::ptr::null_mut(), 0),
        (Tape::Blank(tape), Mode::Record) => (tape.as_mut_ptr(), tape.len()),
        (Tape::Recorded(tape), Mode::Derivative) => (tape.as_ptr().cast_mut(), tape.len()),
        _ => panic!("the tape does not suit the mode"),
    };
    assert_eq!(Some(len), schedule.tokens().checked_mul(pass.tape));
    first
}

impl<'a, T: Real> Sweep<'a, T> {
    pub fn new(
        context: &Context,
        schedule: &'a Schedule,
        plan: &'a Plan,
        part: &'a mut Part<T>,
        resets: Option<Placed<'a, bool>>,
    ) -> Result<Self, Stop> {
        let tape = check(part, schedule);
        resets.iter().for_each(|marks| marks.check(schedule, 1));
        let (direction, pass) = (part.direction, part.direction.pass());
        let (groups, seats) = (plan.groups(), plan.groups() * plan.slices());

        let is_folded = matches!(part.inputs, [Input::Folded(..)]);
        let folded_from = if let [Input::Folded(_, table)] = part.inputs { table.ncols() - pass.hoisted } else { 0 };

        let mut carver = Carver::default();
        let sums =
            part.gradients.as_mut().map_or(Vec::new(), |all| Sum::of_each(all, pass, schedule, groups, &mut carver));
        let copies = Copies::new(direction, schedule, plan, &mut carver);
        let states = carver.region::<T>(2, schedule.batch(), pass.states.last().map_or(0, |state| state.end));
        let slots = carver.region::<T>(groups, plan.chunk(), pass.slots);
        let most = pass.phases().map(|(_, phase)| map::temporaries(&phase.map)).max().unwrap_or(0);
        let temporaries = carver.region::<T>(seats, 1, most);
        let lists = carver.region::<T>(seats, 1, list_numbers::<T>(pass, plan));
        let narrow = Narrow::of(direction, schedule).filter(|_| plan.slices() == 1 && !is_folded);
        let narrow = narrow.map(|narrow| (narrow, carver.region::<T>(groups, 1, narrow.room())));
        let zero_inputs = part.inputs.iter().zip(&pass.inputs).filter(|(input, _)| matches!(input, Input::Zeros));
        let zero_width = zero_inputs.map(|(_, &width)| width).max().unwrap_or(0);
        let zeros_start = carver.len;
        let zeros = carver.region::<T>(1, 1, zero_width);

        let mut buffer = context.scratch(carver.len)?;
        buffer[zeros_start..].fill(T::zero());
        let scratch = Scratch { first: buffer.as_mut_ptr(), len: carver.len };
        let kernels = Kernels::current();
        Ok(Self {
            schedule,
            plan,
            kernels,
            direction,
            inputs: part.inputs,
            given: part.given,
            outputs: part.outputs,
            caller_states: part.states,
            gradients: part.gradients.as_ref(),
            pass,
            resets,
            tape,
            sums,
            copies,
            folded_from,
            scratch,
            _buffer: buffer,
            states,
            slots,
            temporaries,
            lists,
            zeros,
            narrow,
        })
    }

    pub fn zeros(&self) -> *mut T {
        self.scratch.area(self.zeros, 0).row(0, 0..0)
    }

    pub fn is_derivative(&self) -> bool {
        self.gradients.is_some()
    }

    /// Whether anybody wants what `serves` names, at this `turn`.
    #[inline]
    pub fn wants(&self, serves: Serves, turn: Turn) -> bool {
        let Some(gradients) = self.gradients else { return true };
        match serves {
            Serves::States => gradients.wants_states || !turn.is_first_step,
            Serves::Output(index) => self.outputs[index].is_some(),
            Serves::Parameter(index) => gradients.parameters[index].is_some(),
            Serves::Given(index) => gradients.given[index].is_some(),
            Serves::Several => true,
        }
    }

    /// Runs the sequences of `group`, together with the rest of `crew`.
    ///
    /// # Safety
    /// No other call has this `group` and this `own_slice`. The calls with this `group` form `crew`.
    pub unsafe fn task(&self, group: usize, own_slice: usize, crew: &mut Crew) -> Result<(), Stop> {
        let (pass, plan) = (self.pass, self.plan);
        if let Some((narrow, region)) = self.narrow {
            let room = self.scratch.area(region, group).row(0, 0..narrow.room());
            // SAFETY: there is one slice, so the group and its room are this thread's. Scratch is always initialised.
            return unsafe {
                let room = std::slice::from_raw_parts_mut(room, narrow.room());
                match narrow {
                    Narrow::Alone(alone) => self.run_alone(alone, room, plan.group(group), crew),
                    Narrow::Abreast(abreast) => self.run_abreast(abreast, room, group, crew),
                }
            };
        }
        let seat = |slice| Seat { sweep: self, group, slice };
        let lists =
            self.scratch.area(self.lists, group * plan.slices() + own_slice).row(0, 0..list_numbers::<T>(pass, plan));
        let lists = Lists { first: lists.cast(), capacity: plan.chunk() };
        let constants = Area::strided(self.direction.constants.as_ptr(), 0, [plan.chunk(), pass.constants]);
        let slots = self.scratch.area(self.slots, group);
        let states = [0, 1].map(|copy| self.scratch.area(self.states, copy));

        // SAFETY: `new` checked every array against the schedule and the pass, and carved the scratch for this plan.
        // The crew runs each slice of a phase once, after all of the phase before, and the lists are this thread's.
        unsafe {
            crew.phase(|slice| seat(slice).begin())?;
            let chunks = Chunks::new(self.schedule, plan.group(group), plan.chunk(), self.is_derivative());
            for (index, chunk) in chunks.enumerate() {
                crew.go_on()?;
                self.fill_lists(lists, &chunk);
                let frame =
                    Frame { pass, tokens: chunk.tokens, offset: 0, lists, constants, slots, states: [Area::EMPTY; 2] };
                if matches!(self.inputs, [Input::Folded(..)]) {
                    crew.phase(|slice| seat(slice).unfold(&frame))?;
                } else {
                    self.stage(group, crew, &pass.before, &frame, Turn::new(Stage::Before, index))?;
                }
                for segment in chunk.segments() {
                    let frame = frame.of_segment(&segment, [states[segment.step % 2], states[1 - segment.step % 2]]);
                    self.stage(group, crew, &pass.step, &frame, Turn::new(Stage::Step, segment.step))?;
                    if self.resets.is_some() {
                        crew.phase(|slice| seat(slice).reset_after(&segment))?;
                    }
                }
                self.stage(group, crew, &pass.after, &frame, Turn::new(Stage::After, index))?;
                self.reduce(group, crew, &frame, &chunk, index)?;
            }
            crew.phase(|slice| seat(slice).end())
        }
    }

    /// # Safety
    /// That of `task`, and `frame` has tokens of `group` for which all before this stage is done.
    #[inline]
    unsafe fn stage(
        &self,
        group: usize,
        crew: &mut Crew,
        phases: &[Phase],
        frame: &Frame<T>,
        turn: Turn,
    ) -> Result<(), Stop> {
        let seat = |slice| Seat { sweep: self, group, slice };
        for phase in phases {
            // SAFETY: the caller's promise. A map only follows without a meeting if it needs no other slice's products.
            unsafe {
                if phase.is_one_piece() {
                    crew.phase(|slice| {
                        seat(slice).multiply_all(phase, frame, turn);
                        seat(slice).map(&phase.map, frame, turn);
                    })?;
                } else {
                    crew.phase(|slice| seat(slice).multiply_all(phase, frame, turn))?;
                    crew.phase(|slice| seat(slice).map(&phase.map, frame, turn))?;
                }
            }
        }
        Ok(())
    }
}

impl<T: Real> Seat<'_, T> {
    /// Prepares this seat's part of the copies, the sums and the states.
    ///
    /// # Safety
    /// No other thread is in this seat, or past this phase.
    unsafe fn begin(self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.pack_all();
            self.clear_sums();
            self.gather_states();
        }
    }

    /// Runs this seat's columns of `map`, or its rows if the columns depend on each other.
    ///
    /// # Safety
    /// No other thread is in this seat, and all that the map reads there has been computed.
    #[inline]
    unsafe fn map(self, map: &Map, frame: &Frame<T>, turn: Turn) {
        let (sweep, slices) = (self.sweep, self.sweep.plan.slices());
        let units = map.units.filter(|_| slices > 1).map(|units| self.columns(units));
        if map.instructions.is_empty() || units.as_ref().is_some_and(|units| units.is_empty()) {
            return;
        }
        let rows = if units.is_some() { 0..frame.tokens } else { share(frame.tokens, slices, self.slice) };
        let extent = units.map_or(Extent::Whole, Extent::Units);
        let own = sweep.scratch.area(sweep.temporaries, self.group * slices + self.slice);
        let locate = frame.with_temporaries(own, map);
        // SAFETY: the caller's promise. Other seats have other columns or other rows, and their own temporaries.
        unsafe { map::run(sweep.kernels, map, rows, extent, |serves| sweep.wants(serves, turn), locate) }
    }
}
