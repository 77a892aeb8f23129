//! The backward pass of one layer.
//!
//! Steps run from the last. The gates' gradients of a chunk stay in scratch, and at the chunk's end give the
//! gradients of the input and the weights. Each group sums the latter on its own, and the sums are added in order.

use std::ops::Range;

use ndarray::Ix2;

use super::chunks::{Chunk, Chunks, List, Segment};
use super::operand::{Factors, Operand, Seat};
use super::tape::TapeRows;
use super::{Carver, Context, Plan, Region, Shared, Tape};
use crate::cell::BackwardStep;
use crate::placed::{Addresses, StateRows, ViewMut};
use crate::product::{Product, Right, Unpacked, lanes, share};
use crate::rows::Rows;
use crate::simd::FloatMode;
use crate::team::Crew;
use crate::{Buffer, Cell, Direction, Placed, PlacedMut, Real, Schedule, Stop};

/// One direction's part in a backward pass. A gradient that is `None` is not computed; the others are overwritten.
pub struct Backward<'a, T> {
    /// The forward pass's weights, borrowed.
    pub direction: &'a Direction<'a, T>,
    /// What the forward pass kept.
    pub tape: &'a Tape<T>,
    /// The forward pass's input.
    pub input: Placed<'a, T>,
    /// The gradient of its output; `None` is zero.
    pub from_output: Option<Placed<'a, T>>,
    /// `[batch, width]`: the gradient of the final state, replaced by that of the initial state.
    pub h: ViewMut<'a, T, Ix2>,
    /// `[batch, hidden]`: the same for an LSTM's cell state.
    pub c: Option<ViewMut<'a, T, Ix2>>,
    /// If not, `h` and `c` end up with arbitrary values, which saves a product.
    pub wants_state: bool,
    /// The gradient of the input. Padding is left alone.
    pub to_input: Option<PlacedMut<'a, T>>,
    /// The gradients of `weight_ih`, `weight_hh`, `weight_hr`, `bias_ih` and `bias_hh`, row-major.
    pub to_weights: [Option<&'a mut [T]>; 5],
}

/// Runs one or two directions backwards, with the `schedule` and `resets` of their forward pass.
pub fn backward<T: Real>(
    call: &crate::Context,
    schedule: &Schedule,
    passes: &mut [Backward<T>],
    resets: Option<Placed<bool>>,
) -> Result<(), Stop> {
    if schedule.tokens() == 0 {
        passes.iter_mut().flat_map(|pass| &mut pass.to_weights).flatten().for_each(|sum| sum.fill(T::zero()));
        return Ok(());
    }
    let context =
        Context::new(call, schedule, Plan::backward(call, schedule, passes[0].direction, passes.len()), resets);
    let mut sweeps = [None, None];
    for (index, pass) in passes.iter_mut().enumerate() {
        sweeps[index] = Some(Shared(Sweep::new(&context, pass)?));
    }
    context.run(&sweeps, |sweep, group, crew| sweep.task(group, crew))?;
    let parts = if context.plan.groups() > 1 { context.plan.threads() } else { 0 };
    call.for_each(0..parts, parts, |part| {
        sweeps.iter().flatten().for_each(|Shared(sweep)| sweep.add_groups(parts, part))
    });
    Ok(())
}

/// The gradient of a `[rows, columns]` weight. Group 0 sums into the caller's array, the others into `spare`.
#[derive(Clone, Copy)]
struct Sum<T> {
    target: *mut T,
    rows: usize,
    columns: usize,
    spare: Region,
}

impl<T> Sum<T> {
    fn of(&self, scratch: *mut T, group: usize) -> Rows<T> {
        group.checked_sub(1).map_or(Rows::strided(self.target, self.columns), |spare| self.spare.of(scratch, spare))
    }
}

/// A [`Backward`] whose arrays have been checked, with its scratch.
struct Sweep<'a, T: 'static> {
    context: &'a Context<'a, T>,
    direction: &'a Direction<'a, T>,
    bypass: bool,
    tape: TapeRows<T>,
    from_zero: bool,
    wants_state: bool,
    input: Addresses<T>,
    from_output: Option<Addresses<T>>,
    to_input: Option<(Addresses<T>, Operand<T>)>,
    recurrent: Operand<T>,
    projection: Option<Operand<T>>,
    sums: [Option<Sum<T>>; 5],
    final_h: StateRows<T>,
    final_c: Option<StateRows<T>>,
    /// Owns `scratch`.
    _buffer: Buffer<T>,
    scratch: *mut T,
    /// `[groups, chunk, gates * hidden]`, twice as wide with a bypass.
    gates: Region,
    /// `[groups, chunk, width]`, with a projection: the gradient of its result.
    projected: Region,
    /// `[groups, chunk, 2 * pitch]`, with a projection: its input, then the gradient of that.
    middle: Region,
    /// `[1, batch, width]`, by rank.
    h: Region,
    /// `[1, batch, hidden]`, by rank.
    c: Region,
}

impl<'a, T: Real> Sweep<'a, T> {
    fn new(context: &'a Context<T>, pass: &'a mut Backward<T>) -> Result<Self, Stop> {
        let (schedule, plan, direction) = (context.schedule, &context.plan, pass.direction);
        let (groups, bypass) = (plan.groups(), crate::cell::wiring(&direction.cell).bypass);
        let (inputs, hidden, width) = (direction.input.depth, direction.hidden(), direction.width());
        let rows = direction.cell.gates() * hidden;
        assert_eq!(pass.c.is_some(), matches!(direction.cell, Cell::Lstm(_)));
        assert!(pass.to_weights[2].is_none() || direction.projection.is_some());

        let mut carver = Carver::default();
        let many_chunks = schedule.tokens() > groups * plan.chunk();
        let many_steps = many_chunks || schedule.steps() > 1;
        let mut operand =
            |matrix, padded, is_reused| Operand::backward(matrix, padded).reused(is_reused, groups, &mut carver);
        let to_input = pass.to_input.as_mut().map(|array| array.addresses(schedule, inputs));
        let to_input = to_input.map(|rows| (rows, operand(&direction.input, false, many_chunks)));
        let recurrent = operand(&direction.recurrent, true, many_steps);
        let projection = direction.projection.as_ref().map(|matrix| operand(matrix, true, many_steps));

        let shapes = [(rows, inputs), (rows, width), (width, hidden), (1, rows), (1, rows)];
        let sums = std::array::from_fn(|index| {
            let ((rows, columns), target) = (shapes[index], pass.to_weights[index].as_mut()?);
            assert_eq!(target.len(), rows * columns);
            Some(Sum {
                target: target.as_mut_ptr(),
                rows,
                columns,
                spare: carver.region::<T>(groups - 1, rows, columns),
            })
        });
        let projecting = if projection.is_some() { groups } else { 0 };
        let gates = carver.region::<T>(groups, plan.chunk(), if bypass { 2 * rows } else { rows });
        let projected = carver.region::<T>(projecting, plan.chunk(), width);
        let middle = carver.region::<T>(projecting, plan.chunk(), 2 * direction.pitch());
        let h = carver.region::<T>(1, schedule.batch(), width);
        let c = carver.region::<T>(usize::from(pass.c.is_some()), schedule.batch(), hidden);
        let mut buffer = context.call.scratch(carver.len)?;
        Ok(Self {
            context,
            direction,
            bypass,
            tape: pass.tape.rows_to_read(direction, schedule),
            from_zero: pass.tape.from_zero,
            wants_state: pass.wants_state,
            input: pass.input.addresses(schedule, inputs),
            from_output: pass.from_output.map(|rows| rows.addresses(schedule, width)),
            to_input,
            recurrent,
            projection,
            sums,
            final_h: StateRows::new(&mut pass.h, schedule, width),
            final_c: pass.c.as_mut().map(|c| StateRows::new(c, schedule, hidden)),
            scratch: buffer.as_mut_ptr(),
            _buffer: buffer,
            gates,
            projected,
            middle,
            h,
            c,
        })
    }

    fn task(&self, group: usize, crew: &mut Crew) -> Result<(), Stop> {
        let (context, scratch) = (self.context, self.scratch);
        let seat = |slice| Seat { context, scratch, group, slice };
        let mut list = List::new();
        let chunks = Chunks::new(context.schedule, context.plan.group(group), context.plan.chunk(), true);
        // SAFETY: `new` checked every array against the schedule and the weights, and carved the scratch for this
        // plan. Each seat writes only its own group's rows and its own slice's columns, or its own rows of a sum.
        unsafe {
            crew.phase(|slice| self.begin(seat(slice)))?;
            for (index, chunk) in chunks.enumerate() {
                crew.go_on()?;
                let from_output = self.from_output.map(|rows| chunk.list(&mut list, &rows, self.direction.reverse));
                for segment in chunk.segments() {
                    let from_output = from_output.map(|rows| rows.down(segment.offset));
                    if self.projection.is_some() {
                        crew.phase(|slice| self.join_gradients(seat(slice), &segment, from_output))?;
                    }
                    crew.phase(|slice| self.cell(seat(slice), &segment, from_output))?;
                    crew.phase(|slice| self.previous_state(seat(slice), &segment))?;
                }
                crew.phase(|slice| self.finish_chunk(seat(slice), &chunk, index))?;
            }
            crew.phase(|slice| self.end(seat(slice)))
        }
    }

    /// The states' gradients: the caller's rows, ours, and the columns that are `slice`'s.
    fn states(&self, slice: usize) -> impl Iterator<Item = (StateRows<T>, Rows<T>, Range<usize>)> {
        let state =
            move |theirs, ours: Region, width| (theirs, ours.of(self.scratch, 0), self.context.columns(width, slice));
        let c = self.final_c.map(|c| state(c, self.c, self.direction.hidden()));
        std::iter::once(state(self.final_h, self.h, self.direction.width())).chain(c)
    }

    /// The gates' gradients that belong to the recurrent product.
    fn recurrent_gates(&self, group: usize) -> Rows<T> {
        let after = if self.bypass { self.direction.cell.gates() * self.direction.hidden() } else { 0 };
        self.gates.of(self.scratch, group).right(after)
    }

    unsafe fn begin(&self, seat: Seat<T>) {
        // SAFETY: see `task`.
        unsafe {
            self.to_input
                .iter()
                .map(|(_, operand)| operand)
                .chain(&self.projection)
                .for_each(|operand| seat.pack(operand));
            seat.pack(&self.recurrent);
            for (theirs, ours, columns) in self.states(seat.slice) {
                self.context.gather(theirs, ours, self.context.plan.group(seat.group), columns);
            }
            for bias in self.sums[3..].iter().flatten() {
                let columns = self.context.columns(bias.columns, seat.slice);
                bias.of(self.scratch, seat.group).at(0).add(columns.start).write_bytes(0, columns.len());
            }
        }
    }

    unsafe fn end(&self, seat: Seat<T>) {
        for (theirs, ours, columns) in self.states(seat.slice).filter(|_| self.wants_state) {
            // SAFETY: see `task`.
            unsafe { self.context.scatter(theirs, |_| ours, self.context.plan.group(seat.group), columns) }
        }
    }

    /// Adds the two gradients of a projection's result.
    unsafe fn join_gradients(&self, seat: Seat<T>, segment: &Segment, from_output: Option<Rows<T>>) {
        let to = self.projected.of(self.scratch, seat.group).down(segment.offset);
        let from_later = self.h.of(self.scratch, 0).down(segment.ranks.start);
        let columns = self.context.columns(self.direction.width(), seat.slice);
        // SAFETY: see `task`.
        unsafe { (self.context.kernels.add)(to, from_later, from_output, segment.ranks.len(), columns) }
    }

    unsafe fn cell(&self, seat: Seat<T>, segment: &Segment, from_output: Option<Rows<T>>) {
        let (context, direction, first) = (self.context, self.direction, segment.ranks.start);
        let in_chunk = |region: Region| region.of(self.scratch, seat.group).down(segment.offset);
        let tape = self.tape.at(context.schedule, segment.step, first);
        let mut step = BackwardStep {
            rows: segment.ranks.len(),
            units: context.columns(direction.hidden(), seat.slice),
            pitch: direction.pitch(),
            hidden: direction.hidden(),
            tape: tape.kept,
            previous: tape.previous,
            state: self.h.of(self.scratch, 0).down(first),
            from_output,
            cell: self.c.of(self.scratch, 0).down(first),
            gates: in_chunk(self.gates),
            output: None,
        };
        // SAFETY: see `task`.
        unsafe {
            if let Some(projection) = &self.projection {
                let (left, out) = (in_chunk(self.projected), in_chunk(self.middle).right(step.pitch));
                let factors =
                    Factors { rows: step.rows, left, left_is_zero: false, start: None, out, backwards: false };
                seat.multiply(projection, 0..1, factors);
                (step.state, step.from_output, step.output) = (out, None, Some(in_chunk(self.middle)));
            }
            (context.kernels.backward)(&direction.cell, &step);
        }
    }

    unsafe fn previous_state(&self, seat: Seat<T>, segment: &Segment) {
        if segment.step == 0 && !self.wants_state {
            return;
        }
        let out = self.h.of(self.scratch, 0).down(segment.ranks.start);
        let factors = Factors {
            rows: segment.ranks.len(),
            left: self.recurrent_gates(seat.group).down(segment.offset),
            left_is_zero: false,
            start: self.bypass.then_some(out),
            out,
            backwards: segment.step % 2 == 1,
        };
        // SAFETY: see `task`.
        unsafe {
            seat.multiply(&self.recurrent, 0..1, factors);
            for (_, ours, columns) in self.context.resets.iter().flat_map(|_| self.states(seat.slice)) {
                self.context.reset(self.direction.reverse, segment.step, segment.ranks.clone(), ours, columns);
            }
        }
    }

    /// Turns the chunk's gate gradients into those of its input, and adds them to the group's sums.
    unsafe fn finish_chunk(&self, seat: Seat<T>, chunk: &Chunk, index: usize) {
        let (context, reverse, mut list) = (self.context, self.direction.reverse, List::new());
        let (gates, recurrent_gates) = (self.gates.of(self.scratch, seat.group), self.recurrent_gates(seat.group));
        let add_outer_products = |sum: &Sum<T>, tokens: usize, left: Rows<T>, right: Rows<T>| {
            let rows = share(sum.rows, context.plan.slices(), seat.slice);
            let out = sum.of(self.scratch, seat.group).down(rows.start);
            let product = Product {
                rows: rows.len(),
                depth: tokens,
                lines: 0..sum.columns.div_ceil(lanes::<T>()),
                columns: sum.columns,
                left: left.right(rows.start),
                transposed: true,
                right: Right::Unpacked(Unpacked::Straight { rows: right, columns: sum.columns }),
                start: (index > 0).then_some(out),
                out,
                backwards: index % 2 == 1,
            };
            // SAFETY: see `task`.
            unsafe { (context.kernels.multiply)(&product) }
        };

        let [weight_ih, weight_hh, weight_hr, bias_ih, bias_hh] = &self.sums;
        if let Some(sum) = weight_hh {
            // SAFETY: the tape's rows are strided.
            let previous = chunk
                .list_by(&mut list, |rank, step| unsafe { self.tape.at(context.schedule, step, rank).previous.at(0) });
            let zeros = chunk.segments().find(|segment| self.from_zero && segment.step == 0);
            add_outer_products(sum, zeros.map_or(chunk.tokens, |segment| segment.offset), recurrent_gates, previous);
        }
        if let Some(sum) = weight_ih {
            add_outer_products(sum, chunk.tokens, gates, chunk.list(&mut list, &self.input, reverse));
        }
        if let Some(sum) = weight_hr {
            let [projected, middle] = [self.projected, self.middle].map(|region| region.of(self.scratch, seat.group));
            add_outer_products(sum, chunk.tokens, projected, middle);
        }
        // SAFETY: see `task`.
        unsafe {
            for (sum, gates) in [(bias_ih, gates), (bias_hh, recurrent_gates)] {
                if let Some(sum) = sum {
                    let (to, columns) =
                        (sum.of(self.scratch, seat.group).at(0), context.columns(sum.columns, seat.slice));
                    (context.kernels.add_column_sums)(to, gates, chunk.tokens, columns);
                }
            }
            if let Some((to_input, operand)) = &self.to_input {
                let (rows, out) = (chunk.tokens, chunk.list(&mut list, to_input, reverse));
                let factors =
                    Factors { rows, left: gates, left_is_zero: false, start: None, out, backwards: index % 2 == 1 };
                seat.multiply(operand, 0..1, factors);
            }
        }
    }

    /// Adds one part of the other groups' sums to the caller's, once every task has ended.
    fn add_groups(&self, parts: usize, part: usize) {
        let _mode = FloatMode::flushing();
        for sum in self.sums.iter().flatten() {
            let rows = share(sum.rows, parts, part);
            let of = |group| sum.of(self.scratch, group).down(rows.start);
            for group in 1..self.context.plan.groups() {
                // SAFETY: every group has tokens, so has filled its sum, and these rows are this part's alone.
                unsafe { (self.context.kernels.add)(of(0), of(0), Some(of(group)), rows.len(), 0..sum.columns) }
            }
        }
    }
}
