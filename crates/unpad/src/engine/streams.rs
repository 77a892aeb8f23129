//! The states of many live sequences.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut, ArrayViewMut2, ArrayViewMut3, Dimension};
use unpad_kernels::{Buffer, Stop};
use unpad_model::layout::Placement;

use super::state::StateMut;
use crate::error::refuse;
use crate::memory::filled;
use crate::{Batch, Element, EmbeddedRnn, Integer, Layout, Real, Result, Rnn, State};

/// Names an open stream. A closed stream's id is refused, also once its place is in use again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub u64);

#[derive(Clone, Debug)]
struct Slot {
    /// Its index, plus `GENERATION` for each stream that it has held before.
    id: u64,
    is_open: bool,
    /// False until a state is set, if the layer's file leaves the initial state of one sequence open.
    has_state: bool,
    /// The last call that named it.
    seen: u64,
}

const GENERATION: u64 = 1 << 32;

/// Holds the state of many sequences that arrive piece by piece, and advances any of them as one ragged batch.
///
/// A sequence fed in pieces gets the bits that it would get whole. A failed call changes no stream.
#[derive(Clone, Debug)]
pub struct Streams<T: Real = f32> {
    rnn: Rnn<T>,
    /// The same layers behind a table, if the streams take indices.
    embedded: Option<EmbeddedRnn<T>>,
    slots: Vec<Slot>,
    /// The closed slots. It has room for all, so that closing cannot fail.
    free: Vec<usize>,
    /// `[slots, layers * (state_size + cell width)]`: every layer's `h`, then every layer's `c`.
    states: Vec<T>,
    calls: u64,
    /// Kept for its memory.
    layout: Option<Layout>,
}

impl<T: Real> Streams<T> {
    /// No streams yet, for layers that only run forward.
    pub fn new(rnn: &Rnn<T>) -> Result<Self> {
        if rnn.stack().weights().iter().any(|weights| weights.reverse) {
            refuse!(
                Unsupported,
                "a bidirectional or reverse layer cannot stream: its reverse direction starts at a sequence's end, \
                 which has not arrived. Run whole sequences instead."
            );
        }
        Ok(Self {
            rnn: rnn.clone(),
            embedded: None,
            slots: Vec::new(),
            free: Vec::new(),
            states: Vec::new(),
            calls: 0,
            layout: None,
        })
    }

    /// The layers that it runs.
    pub fn rnn(&self) -> &Rnn<T> {
        &self.rnn
    }

    /// The number of open streams.
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether no stream is open.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The lengths of a stream's `h` and `c`.
    fn sizes(&self) -> (usize, usize) {
        let stack = self.rnn.stack();
        (
            stack.layers() * stack.state_size(),
            if stack.layers.is_lstm() { stack.layers() * stack.hidden_size() } else { 0 },
        )
    }

    /// A slot's `h` and `c`.
    fn range(&self, slot: usize) -> Range<usize> {
        let (h, c) = self.sizes();
        slot * (h + c)..(slot + 1) * (h + c)
    }

    fn slot(&self, StreamId(id): StreamId) -> Result<usize> {
        let index = (id % GENERATION) as usize;
        if !self.slots.get(index).is_some_and(|slot| slot.is_open && slot.id == id) {
            refuse!(Argument, "stream {id} is not open.");
        }
        Ok(index)
    }

    /// As [`Self::slot`], for a stream whose state is read.
    fn slot_with_state(&self, stream: StreamId) -> Result<usize> {
        let index = self.slot(stream)?;
        if !self.slots[index].has_state {
            refuse!(
                Argument,
                "stream {} has no state: the layer's file has an initial state other than zero, but does not \
                 determine it for one sequence. Set the stream's state first.",
                stream.0
            );
        }
        Ok(index)
    }

    /// Opens a stream at the layer's [initial state](Rnn::initial_state) for one sequence.
    /// If that is an error, the stream is refused until its state is set.
    pub fn open(&mut self) -> Result<StreamId> {
        if self.free.is_empty() {
            let (index, size) = (self.slots.len(), self.range(0).len());
            let room =
                self.states.try_reserve(size).and(self.slots.try_reserve(1)).and(self.free.try_reserve(index + 1));
            room.map_err(|_| Stop::OutOfMemory((index + 1) * size * size_of::<T>()))?;
            self.states.resize((index + 1) * size, T::zero());
            self.slots.push(Slot { id: index as u64, is_open: false, has_state: false, seen: 0 });
            self.free.push(index);
        }
        let slot = &mut self.slots[self.free.pop().expect("made above")];
        slot.is_open = true;
        let stream = StreamId(slot.id);
        self.reset(stream).map(|()| stream)
    }

    /// Ends a stream.
    pub fn close(&mut self, stream: StreamId) -> Result<()> {
        let index = self.slot(stream)?;
        self.slots[index] = Slot { id: stream.0.wrapping_add(GENERATION), is_open: false, has_state: false, seen: 0 };
        self.free.push(index);
        Ok(())
    }

    /// Puts a stream back as it was when it was opened.
    pub fn reset(&mut self, stream: StreamId) -> Result<()> {
        let index = self.slot(stream)?;
        let range = self.range(index);
        let stored = self.rnn.stack().layers.initial_state().for_batch(1);
        self.slots[index].has_state = stored.is_ok();
        let own = &mut self.states[range];
        own.fill(T::zero());
        own.iter_mut().zip(stored.into_iter().flatten().flatten()).for_each(|(to, &from)| *to = from);
        Ok(())
    }

    /// A copy of a stream's state, as that of a batch of one.
    pub fn state(&self, stream: StreamId) -> Result<State<T>> {
        let (values, mut state) = (&self.states[self.range(self.slot_with_state(stream)?)], self.rnn.zero_state(1)?);
        state.h.iter_mut().chain(state.c.iter_mut().flatten()).zip(values).for_each(|(to, &from)| *to = from);
        Ok(state)
    }

    /// Replaces a stream's state with that of a batch of one.
    pub fn set_state(&mut self, stream: StreamId, state: &State<T>) -> Result<()> {
        let index = self.slot(stream)?;
        let range = self.range(index);
        state.check(self.rnn.stack(), 1, self.rnn.is_batch_first())?;
        self.slots[index].has_state = true;
        let values = state.h.iter().chain(state.c.iter().flatten());
        self.states[range].iter_mut().zip(values).for_each(|(to, &from)| *to = from);
        Ok(())
    }

    /// Advances each of `streams` by as many steps as its entry in `lengths`, which may be 0.
    ///
    /// `input` is `[sum of lengths, input_size]`, one stream's steps after another's, and so is the result.
    pub fn advance<E>(&mut self, streams: &[StreamId], lengths: &[usize], input: ArrayView2<E>) -> Result<Array2<E>>
    where
        E: Element<Compute = T>,
    {
        let mut output = filled((input.nrows(), self.rnn.stack().output_size()), E::default())?;
        self.advance_into(streams, lengths, input, output.view_mut())?;
        Ok(output)
    }

    /// As [`Streams::advance`], into `output`. Once calls of a size have been made, more of them allocate nothing.
    pub fn advance_into<E: Element<Compute = T>>(
        &mut self,
        streams: &[StreamId],
        lengths: &[usize],
        input: ArrayView2<E>,
        output: ArrayViewMut2<E>,
    ) -> Result<()> {
        let (total, rows) = (lengths.iter().map(|&length| length as u128).sum::<u128>(), input.nrows());
        if total != rows as u128 {
            refuse!(Lengths, "lengths adds up to {total}, but the input has {rows} rows.");
        }
        let mut layout = self.layout.take().map_or_else(|| Layout::concatenated(lengths), Ok)?;
        let outcome = layout.refill_concatenated(lengths);
        let outcome = outcome.and_then(|()| self.advance_batch(streams, Batch::new(input.view(), &layout), output));
        self.layout = Some(layout);
        outcome
    }

    /// As [`Streams::advance_into`], for a `batch` in any layout, whose i-th sequence belongs to `streams[i]`.
    pub fn advance_batch<E: Element<Compute = T>, D: Dimension>(
        &mut self,
        streams: &[StreamId],
        batch: Batch<E, D>,
        output: ArrayViewMut<E, D>,
    ) -> Result<()> {
        self.with_states(streams, batch.layout, |own, state| {
            own.rnn.pass(state).batch(&batch, own.rnn.stack().input_size(), output)
        })
    }

    /// Has `run` advance a copy of the states of `streams`, and keeps it if that succeeds.
    fn with_states(
        &mut self,
        streams: &[StreamId],
        layout: &Layout,
        run: impl FnOnce(&Self, StateMut<T>) -> Result<()>,
    ) -> Result<()> {
        if streams.len() != layout.batch() {
            refuse!(Lengths, "{} streams are named, but the input has {} sequences.", streams.len(), layout.batch());
        }
        let ((h_size, c_size), layers) = (self.sizes(), self.rnn.stack().layers());
        let mut work = Buffer::scratch(streams.len().saturating_mul(h_size + c_size))?;
        let (h, c) = work.split_at_mut(streams.len() * h_size);
        self.calls += 1;
        for (index, &stream) in streams.iter().enumerate() {
            let slot = self.slot_with_state(stream)?;
            if std::mem::replace(&mut self.slots[slot].seen, self.calls) == self.calls {
                refuse!(Argument, "stream {} is named twice in one call. Join its steps into one sequence.", stream.0);
            }
            let (own_h, own_c) = self.states[self.range(slot)].split_at(h_size);
            h[index * h_size..][..h_size].copy_from_slice(own_h);
            c[index * c_size..][..c_size].copy_from_slice(own_c);
        }

        let by_layer = |values, size: usize| {
            let view = ArrayViewMut3::from_shape((streams.len(), layers, size / layers), values).expect("sized above");
            view.permuted_axes([1, 0, 2])
        };
        let state = StateMut { h: by_layer(&mut *h, h_size), c: (c_size > 0).then(|| by_layer(&mut *c, c_size)) };
        run(self, state)?;

        for (index, &stream) in streams.iter().enumerate() {
            let range = self.range(self.slot(stream)?);
            let (own_h, own_c) = self.states[range].split_at_mut(h_size);
            own_h.copy_from_slice(&h[index * h_size..][..h_size]);
            own_c.copy_from_slice(&c[index * c_size..][..c_size]);
        }
        Ok(())
    }
}

impl<T: Real + Element<Compute = T>> Streams<T> {
    /// As [`Streams::new`], for streams that [take indices](Streams::advance_indices), as a decoder of tokens does.
    pub fn embedded(rnn: &EmbeddedRnn<T>) -> Result<Self> {
        Ok(Self { embedded: Some(rnn.clone()), ..Self::new(rnn.rnn())? })
    }

    /// As [`Streams::advance_batch`], with an index into the table in place of each row.
    pub fn advance_indices<I: Integer, D: Dimension>(
        &mut self,
        streams: &[StreamId],
        indices: Batch<I, D>,
        output: ArrayViewMut<T, D::Larger>,
    ) -> Result<()> {
        self.with_states(streams, indices.layout, |own, state| match &own.embedded {
            Some(embedded) => embedded.advance(&indices, output, state),
            None => {
                refuse!(Argument, "the streams have no table to look indices up in. Make them from an EmbeddedRnn.")
            }
        })
    }
}
