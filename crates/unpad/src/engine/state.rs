//! What a stack carries from one step to the next.

use ndarray::{Array3, ArrayViewMut2, ArrayViewMut3, Ix2, Ix3};
use unpad_kernels::ViewMut;
use unpad_model::Plain;
use unpad_model::shapes::check_state;

use crate::memory::{filled, mapped};
use crate::{Real, Result, Stack};

/// The state of every layer and direction, for each sequence in the caller's order.
///
/// For a [batch-first](crate::Rnn::with_batch_first) layer the first two axes are swapped.
#[derive(Clone, Debug, PartialEq)]
pub struct State<T> {
    /// `[layers * directions, batch, state_size]`
    pub h: Array3<T>,
    /// `[layers * directions, batch, hidden_size]`, for an LSTM and nothing else.
    pub c: Option<Array3<T>>,
}

/// A checked state: `[layers * directions, batch, width]`, with contiguous rows.
pub(super) struct StateMut<'a, T> {
    pub h: ViewMut<'a, T, Ix3>,
    pub c: Option<ViewMut<'a, T, Ix3>>,
}

fn shapes(stack: &Stack<impl Plain>, batch: usize, batch_first: bool) -> ([usize; 3], Option<[usize; 3]>) {
    let count = stack.layers.count();
    let shape = |width| if batch_first { [batch, count, width] } else { [count, batch, width] };
    (shape(stack.layers.state_size()), stack.layers.is_lstm().then(|| shape(stack.layers.hidden_size())))
}

impl<T: Real> State<T> {
    pub(super) fn zeros(stack: &Stack<impl Plain>, batch: usize, batch_first: bool) -> Result<Self> {
        let (h, c) = shapes(stack, batch, batch_first);
        Ok(Self { h: filled(h, T::zero())?, c: c.map(|c| filled(c, T::zero())).transpose()? })
    }

    /// What `batch` sequences of `stack` start from when a call gives no state.
    pub(crate) fn initial(stack: &Stack<T>, batch: usize, batch_first: bool) -> Result<Self> {
        let stored = stack.layers.initial_state().for_batch(batch)?;
        let mut state = Self::zeros(stack, batch, batch_first)?;
        for (array, stored) in std::iter::once(&mut state.h).chain(&mut state.c).zip(stored) {
            array.view_mut().permuted_axes(if batch_first { [1, 0, 2] } else { [0, 1, 2] }).assign(stored);
        }
        Ok(state)
    }

    pub(super) fn row_major(&self) -> Result<Self> {
        let copy = |array: &Array3<T>| mapped(array.view(), |value| value);
        Ok(Self { h: copy(&self.h)?, c: self.c.as_ref().map(copy).transpose()? })
    }

    /// A row-major copy of `given`, or else the initial state of `stack`.
    pub(super) fn starting_from(
        given: Option<&Self>,
        stack: &Stack<T>,
        batch: usize,
        batch_first: bool,
    ) -> Result<Self> {
        given.map_or_else(|| Self::initial(stack, batch, batch_first), Self::row_major)
    }

    /// Checks that it is a state of `stack` for `batch` sequences.
    pub(super) fn check(&self, stack: &Stack<impl Plain>, batch: usize, batch_first: bool) -> Result<()> {
        let axes = if batch_first { "batch, layers * directions" } else { "layers * directions, batch" };
        check_state(self.h.shape(), self.c.as_ref().map(Array3::shape), shapes(stack, batch, batch_first), axes)
    }

    pub(super) fn checked(
        &mut self,
        stack: &Stack<impl Plain>,
        batch: usize,
        batch_first: bool,
    ) -> Result<StateMut<'_, T>> {
        fn view<T: Real>(array: &mut Array3<T>, batch_first: bool) -> Result<ArrayViewMut3<'_, T>> {
            if !array.is_standard_layout() {
                *array = mapped(array.view(), |value| value)?;
            }
            Ok(array.view_mut().permuted_axes(if batch_first { [1, 0, 2] } else { [0, 1, 2] }))
        }
        self.check(stack, batch, batch_first)?;
        Ok(StateMut {
            h: view(&mut self.h, batch_first)?,
            c: self.c.as_mut().map(|c| view(c, batch_first)).transpose()?,
        })
    }
}

/// One direction's state: `h`, and `c` if there is one. Each is `[batch, width]`.
pub(super) struct DirectionState<'a, T> {
    arrays: [ViewMut<'a, T, Ix2>; 2],
    count: usize,
}

impl<'a, T> DirectionState<'a, T> {
    pub fn as_slice(&mut self) -> &mut [ViewMut<'a, T, Ix2>] {
        &mut self.arrays[..self.count]
    }
}

impl<T> StateMut<'_, T> {
    /// The states of the two directions from the `first` on. Those that the stack does not have are empty.
    pub fn of_layer(&mut self, first: usize) -> [DirectionState<'_, T>; 2] {
        let count = 1 + usize::from(self.c.is_some());
        let mut parts =
            [Some(&mut self.h), self.c.as_mut()].map(|part| part.map(|all| all.outer_iter_mut().skip(first)));
        let empty = || ArrayViewMut2::from_shape((0, 0), &mut []).expect("no elements");
        std::array::from_fn(|_| {
            let arrays = parts.each_mut().map(|part| part.as_mut().and_then(Iterator::next).unwrap_or_else(empty));
            DirectionState { arrays, count }
        })
    }
}
