//! The forward pass of one layer.

use ndarray::Ix2;

use super::chunks::{Chunk, Chunks, List, Segment};
use super::operand::{Factors, Operand, Seat};
use super::tape::TapeRows;
use super::{Carver, Context, Plan, Region, Shared, Tape};
use crate::cell::{Stage, Step, Wiring};
use crate::placed::{Addresses, StateRows, View, ViewMut};
use crate::rows::Rows;
use crate::team::Crew;
use crate::{Buffer, Cell, Direction, Placed, PlacedMut, Real, Schedule, Stop};

/// What a direction reads.
#[derive(Clone, Copy)]
pub enum Input<'a, T> {
    /// A row for each token.
    Rows(Placed<'a, T>),
    /// For each token an index, in a row of width 1, into a table of finished input products from
    /// [`Direction::fold`].
    Folded(Placed<'a, usize>, View<'a, T, Ix2>),
}

/// One direction's part in a forward pass.
pub struct Forward<'a, T> {
    /// Its weights.
    pub direction: &'a Direction<'a, T>,
    /// What it reads.
    pub input: Input<'a, T>,
    /// The second input, if and only if it has weights for one.
    pub aux: Option<Placed<'a, T>>,
    /// Receives a row for each token. Padding is left alone.
    pub output: PlacedMut<'a, T>,
    /// `[batch, width]`, advanced in place.
    pub h: ViewMut<'a, T, Ix2>,
    /// `[batch, hidden]`, advanced in place, if and only if it is an LSTM.
    pub c: Option<ViewMut<'a, T, Ix2>>,
    /// Receives what the backward pass needs.
    pub tape: Option<&'a mut Tape<T>>,
}

/// Runs one or two directions over `schedule`. `resets` marks, in rows of width 1, the times that begin an episode.
pub fn forward<T: Real>(
    call: &crate::Context,
    schedule: &Schedule,
    passes: &mut [Forward<T>],
    resets: Option<Placed<bool>>,
) -> Result<(), Stop> {
    if schedule.tokens() == 0 {
        return Ok(());
    }
    let plan =
        Plan::forward(call, schedule, passes[0].direction, passes.len(), matches!(passes[0].input, Input::Folded(..)));
    let context = Context::new(call, schedule, plan, resets);
    let mut sweeps = [None, None];
    for (index, pass) in passes.iter_mut().enumerate() {
        sweeps[index] = Some(Shared(Sweep::new(&context, pass)?));
    }
    context.run(&sweeps, |sweep, group, crew| sweep.task(group, crew))
}

enum Source<'a, T> {
    Rows(Addresses<T>, Operand<T>),
    Folded(Addresses<usize>, View<'a, T, Ix2>),
}

/// A [`Forward`] whose arrays have been checked, with its scratch.
struct Sweep<'a, T: 'static> {
    context: &'a Context<'a, T>,
    direction: &'a Direction<'a, T>,
    wiring: Wiring,
    input: Source<'a, T>,
    aux: Option<(Addresses<T>, Operand<T>)>,
    recurrent: Operand<T>,
    projection: Option<Operand<T>>,
    output: Addresses<T>,
    final_h: StateRows<T>,
    final_c: Option<StateRows<T>>,
    /// The initial `h` is zero, which saves the first step's product.
    from_zero: bool,
    tape: Option<TapeRows<T>>,
    /// Owns `scratch`.
    _buffer: Buffer<T>,
    scratch: *mut T,
    /// `[groups, chunk, slots * pitch]`
    slots: Region,
    /// `[groups, chunk, pitch]`: the first stage's result, if there is a second.
    middle: Region,
    /// `[2, batch, width]`, by rank. Step `s` reads `s % 2` and writes the other.
    h: Region,
    /// `[1, batch, hidden]`, by rank.
    c: Region,
}

/// Where a chunk's tokens are in the caller's arrays.
struct Tokens<T> {
    count: usize,
    input: Rows<T>,
    aux: Option<Rows<T>>,
    output: Rows<T>,
    backwards: bool,
}

impl<'a, T: Real> Sweep<'a, T> {
    fn new(context: &'a Context<T>, pass: &'a mut Forward<T>) -> Result<Self, Stop> {
        let (schedule, plan, direction) = (context.schedule, &context.plan, pass.direction);
        let (groups, wiring) = (plan.groups(), crate::cell::wiring(&direction.cell));
        assert_eq!(pass.c.is_some(), matches!(direction.cell, Cell::Lstm(_)));
        assert_eq!(pass.aux.is_some(), direction.aux.is_some());

        let from_zero = pass.h.rows().into_iter().all(|row| row.fold(true, |zero, value| zero & value.is_zero()));
        let mut carver = Carver::default();
        let many_chunks = schedule.tokens() > groups * plan.chunk();
        let many_steps = many_chunks || schedule.steps() > 1 + usize::from(from_zero);
        let mut operand = |matrix, is_reused| Operand::forward(matrix).reused(is_reused, groups, &mut carver);
        let input = match pass.input {
            Input::Rows(rows) => {
                Source::Rows(rows.addresses(schedule, direction.input.depth), operand(&direction.input, many_chunks))
            }
            Input::Folded(indices, table) => {
                assert!(table.ncols() == direction.folded_width() && table.is_standard_layout());
                Source::Folded(indices.addresses(schedule, 1), table)
            }
        };
        let aux = pass.aux.zip(direction.aux.as_ref());
        let aux = aux.map(|(rows, matrix)| (rows.addresses(schedule, matrix.depth), operand(matrix, many_chunks)));
        let recurrent = operand(&direction.recurrent, many_steps);
        let projection = direction.projection.as_ref().map(|matrix| operand(matrix, many_steps));

        let two_stages = projection.is_some() || wiring.second.is_some();
        let slots = carver.region::<T>(groups, plan.chunk(), wiring.slots * direction.pitch());
        let middle = carver.region::<T>(if two_stages { groups } else { 0 }, plan.chunk(), direction.hidden());
        let h = carver.region::<T>(2, schedule.batch(), direction.width());
        let c = carver.region::<T>(usize::from(pass.c.is_some()), schedule.batch(), direction.hidden());
        let mut buffer = context.call.scratch(carver.len)?;
        Ok(Self {
            context,
            direction,
            wiring,
            input,
            aux,
            recurrent,
            projection,
            output: pass.output.addresses(schedule, direction.width()),
            final_h: StateRows::new(&mut pass.h, schedule, direction.width()),
            final_c: pass.c.as_mut().map(|c| StateRows::new(c, schedule, direction.hidden())),
            from_zero,
            tape: pass.tape.as_mut().map(|tape| {
                tape.from_zero = from_zero;
                tape.rows_to_write(direction, schedule)
            }),
            scratch: buffer.as_mut_ptr(),
            _buffer: buffer,
            slots,
            middle,
            h,
            c,
        })
    }

    fn task(&self, group: usize, crew: &mut Crew) -> Result<(), Stop> {
        let (context, scratch) = (self.context, self.scratch);
        let seat = |slice| Seat { context, scratch, group, slice };
        let mut lists = [List::new(), List::new(), List::new()];
        let chunks = Chunks::new(context.schedule, context.plan.group(group), context.plan.chunk(), false);
        // SAFETY: `new` checked every array against the schedule and the weights, and carved the scratch for this
        // plan. Each seat writes only its own group's rows and its own slice's columns.
        unsafe {
            crew.phase(|slice| self.begin(seat(slice)))?;
            for (index, chunk) in chunks.enumerate() {
                crew.go_on()?;
                let tokens = self.locate(&chunk, index % 2 == 1, &mut lists);
                for segment in chunk.segments() {
                    crew.phase(|slice| {
                        if segment.offset == 0 {
                            self.input_products(seat(slice), &tokens);
                        }
                        self.first_stage(seat(slice), &tokens, &segment);
                    })?;
                    if self.has_two_stages() {
                        crew.phase(|slice| self.second_stage(seat(slice), &tokens, &segment))?;
                    }
                }
            }
            crew.phase(|slice| self.end(seat(slice)))
        }
    }

    fn has_two_stages(&self) -> bool {
        self.projection.is_some() || self.wiring.second.is_some()
    }

    /// The state that `step` reads.
    fn h(&self, step: usize) -> Rows<T> {
        self.h.of(self.scratch, step % 2)
    }

    fn c(&self) -> Rows<T> {
        self.c.of(self.scratch, 0)
    }

    unsafe fn locate(&self, chunk: &Chunk, backwards: bool, [input, aux, output]: &mut [List<T>; 3]) -> Tokens<T> {
        let (schedule, reverse) = (self.context.schedule, self.direction.reverse);
        let input = match &self.input {
            Source::Rows(rows, _) => chunk.list(input, rows, reverse),
            Source::Folded(indices, table) => chunk.list_by(input, |rank, step| {
                // SAFETY: every token has an index.
                let index = unsafe { *indices.row(schedule, rank, schedule.time(rank, step, reverse)) };
                table.row(index).as_ptr().cast_mut()
            }),
        };
        let aux = self.aux.as_ref().map(|(rows, _)| chunk.list(aux, rows, reverse));
        Tokens { count: chunk.tokens, input, aux, output: chunk.list(output, &self.output, reverse), backwards }
    }

    unsafe fn begin(&self, seat: Seat<T>) {
        let (context, direction) = (self.context, self.direction);
        let ranks = context.plan.group(seat.group);
        // SAFETY: see `task`.
        unsafe {
            if let Source::Rows(_, operand) = &self.input {
                seat.pack(operand);
            }
            self.aux.iter().map(|(_, operand)| operand).chain(&self.projection).for_each(|operand| seat.pack(operand));
            seat.pack(&self.recurrent);
            context.gather(self.final_h, self.h(0), ranks.clone(), context.columns(direction.width(), seat.slice));
            if let Some(c) = self.final_c {
                context.gather(c, self.c(), ranks.clone(), context.columns(direction.hidden(), seat.slice));
            }
            self.reset(seat, 0, ranks);
        }
    }

    unsafe fn end(&self, seat: Seat<T>) {
        let (context, direction) = (self.context, self.direction);
        let (ranks, last) = (context.plan.group(seat.group), |rank| self.h(context.schedule.length(rank)));
        // SAFETY: see `task`.
        unsafe {
            context.scatter(self.final_h, last, ranks.clone(), context.columns(direction.width(), seat.slice));
            if let Some(c) = self.final_c {
                context.scatter(c, |_| self.c(), ranks, context.columns(direction.hidden(), seat.slice));
            }
        }
    }

    unsafe fn reset(&self, seat: Seat<T>, step: usize, ranks: std::ops::Range<usize>) {
        let (context, direction) = (self.context, self.direction);
        if context.resets.is_none() {
            return;
        }
        let reverse = direction.reverse;
        // SAFETY: see `task`.
        unsafe {
            context.reset(reverse, step, ranks.clone(), self.h(step), context.columns(direction.width(), seat.slice));
            if self.final_c.is_some() {
                context.reset(reverse, step, ranks, self.c(), context.columns(direction.hidden(), seat.slice));
            }
        }
    }

    unsafe fn input_products(&self, seat: Seat<T>, tokens: &Tokens<T>) {
        let (gates, out) = (0..self.direction.cell.gates(), self.slots.of(self.scratch, seat.group));
        let Tokens { count: rows, backwards, .. } = *tokens;
        let factors = |left, start| Factors { rows, left, left_is_zero: false, start: Some(start), out, backwards };
        // SAFETY: see `task`. The biases and a folded table's rows are as wide as the gates' slots.
        unsafe {
            match &self.input {
                Source::Rows(_, operand) => seat.multiply(operand, gates.clone(), factors(tokens.input, self.biases())),
                Source::Folded(..) => {
                    let copy = Factors { left_is_zero: true, ..factors(tokens.input, tokens.input) };
                    seat.multiply(&self.recurrent, gates.clone(), copy);
                }
            }
            if let Some(((_, operand), aux)) = self.aux.as_ref().zip(tokens.aux) {
                seat.multiply(operand, gates, factors(aux, out));
            }
        }
    }

    fn biases(&self) -> Rows<T> {
        Rows::strided(self.direction.vectors.as_ptr(), 0)
    }

    /// The step as its last stage sees it.
    fn step(&self, seat: Seat<T>, tokens: &Tokens<T>, segment: &Segment) -> Step<T> {
        let (first, schedule) = (segment.ranks.start, self.context.schedule);
        Step {
            rows: segment.ranks.len(),
            units: self.context.columns(self.direction.hidden(), seat.slice),
            pitch: self.direction.pitch(),
            slots: self.slots.of(self.scratch, seat.group).down(segment.offset),
            previous: self.h(segment.step).down(first),
            cell: self.c().down(first),
            peepholes: self.direction.peepholes(),
            next: self.h(segment.step + 1).down(first),
            output: Some(tokens.output.down(segment.offset)),
            tape: self.tape.map(|tape| tape.at(schedule, segment.step, first).kept),
        }
    }

    unsafe fn first_stage(&self, seat: Seat<T>, tokens: &Tokens<T>, segment: &Segment) {
        let (context, mut step) = (self.context, self.step(seat, tokens, segment));
        let (rows, left, backwards) = (step.rows, step.previous, segment.step % 2 == 1);
        let left_is_zero = self.from_zero && segment.step == 0;
        let wires = self.wiring.first;
        // SAFETY: see `task`.
        unsafe {
            for index in 0..wires.len() {
                let wire = &wires[if backwards { wires.len() - 1 - index } else { index }];
                let out = step.slots.right(wire.shift * step.pitch);
                let start = Some(if wire.shift == 0 { out } else { self.biases().right(wire.shift * step.pitch) });
                if wire.shift > 0 || !left_is_zero {
                    let factors = Factors { rows, left, left_is_zero, start, out, backwards };
                    seat.multiply(&self.recurrent, wire.gates.clone(), factors);
                }
            }
            if let Some(tape) = self.tape {
                let to = tape.at(context.schedule, segment.step, segment.ranks.start).previous;
                (context.kernels.add)(to, left, None, rows, context.columns(self.direction.width(), seat.slice));
            }
            if self.has_two_stages() {
                (step.next, step.output) = (self.middle.of(self.scratch, seat.group), None);
            }
            (context.kernels.forward)(&self.direction.cell, Stage::First, &step);
            if !self.has_two_stages() {
                self.reset(seat, segment.step + 1, segment.ranks.clone());
            }
        }
    }

    unsafe fn second_stage(&self, seat: Seat<T>, tokens: &Tokens<T>, segment: &Segment) {
        let (context, step) = (self.context, self.step(seat, tokens, segment));
        let (rows, left, backwards) = (step.rows, self.middle.of(self.scratch, seat.group), segment.step % 2 == 1);
        let factors = |start, out| Factors { rows, left, left_is_zero: false, start, out, backwards };
        // SAFETY: see `task`.
        unsafe {
            if let Some(projection) = &self.projection {
                seat.multiply(projection, 0..1, factors(None, step.next));
                let columns = context.columns(self.direction.width(), seat.slice);
                (context.kernels.add)(tokens.output.down(segment.offset), step.next, None, rows, columns);
            } else if let Some(gates) = self.wiring.second.clone() {
                seat.multiply(&self.recurrent, gates, factors(Some(step.slots), step.slots));
                (context.kernels.forward)(&self.direction.cell, Stage::Second, &step);
            }
            self.reset(seat, segment.step + 1, segment.ranks.clone());
        }
    }
}
