"""The states of many live sequences."""

from typing import Any

import numpy as np

from . import _native
from ._arrays import I64, compute_type, empty, floats, integers, vector
from ._batch import open_batch
from ._call import State, input_type, open_reset
from ._rnn import EmbeddedRnn, Rnn
from ._turns import Turns

_FORKED = "this process was forked while another thread was in a call on these streams. Make a new Streams here."


class Streams:
    """Holds the state of sequences that arrive piece by piece, and advances any of them in one call.

    A sequence fed in pieces gets the bits that it would get whole. A failed call changes no stream.
    Threads may share the object; their calls take turns.
    """

    def __init__(self, rnn: Rnn | EmbeddedRnn) -> None:
        """`rnn` must only run forward. With an `EmbeddedRnn`, the streams take indices."""
        self._takes_indices = isinstance(rnn, EmbeddedRnn)
        if isinstance(rnn, EmbeddedRnn):
            self._rnn, self._native = rnn._rnn, _native.Streams.embedded(rnn._native)
        elif isinstance(rnn, Rnn):
            self._rnn, self._native = rnn, _native.Streams(rnn._native)
        else:
            raise TypeError(f"rnn is a {type(rnn).__name__}, but must be an unpad.Rnn or an unpad.EmbeddedRnn.")
        self._turns = Turns(_FORKED)
        self._batch_axis = int(not self._rnn.batch_first)

    def __len__(self) -> int:
        """The number of open streams."""
        with self._turns.lock:
            return len(self._native)

    def open(self) -> int:
        """Open a stream at zero, or at the initial state that the layer's file stores, and return its id."""
        with self._turns.lock:
            return self._native.open()

    def close(self, stream: int) -> None:
        """End a stream. Its id is refused from now on."""
        with self._turns.lock:
            self._native.close(stream)

    def reset(self, stream: int) -> None:
        """Put a stream back as it was when it was opened."""
        with self._turns.lock:
            self._native.reset(stream)

    def state(self, stream: int) -> State:
        """A copy of a stream's `h`, `(h, c)` or captured states, each `[layers, width]`."""
        with self._turns.lock:
            return self._rnn._state.close(self._native.state(stream), self._batch_axis)

    def set_state(self, stream: int, state: Any) -> None:
        """Replace a stream's state with one that `state` gave, here or in another object for the same layers."""
        with self._turns.lock:
            self._native.set_state(stream, self._rnn._state.open(state, self._rnn._dtype, self._batch_axis))

    def advance(
        self,
        streams: Any,
        x: Any,
        lengths: Any = None,
        batch_first: bool | None = None,
        *,
        reset: Any = None,
        mask: Any = None,
    ) -> Any:
        """Feed the i-th sequence of `x` to `streams[i]`, and return the output.

        `x` is a batch in any form that `Rnn.__call__` takes, so one step for each stream is `[1, batch, features]`.
        One stream's id alone goes with one `[time, features]` sequence. The arithmetic has the weights' type.
        Streams of an `EmbeddedRnn` take an index in place of each row.
        """
        rnn = self._rnn
        row_axes = 0 if self._takes_indices else 1
        no_rows = np.empty(0, I64) if self._takes_indices else rnn._no_rows
        batch = open_batch(x, lengths, batch_first, rnn._batch_first, no_rows, mask)
        if self._takes_indices:
            dtype, advance = rnn._dtype, self._native.advance_indices
            values = integers("indices", batch.values)
        else:
            dtype, advance = input_type(x, batch, rnn._dtype), self._native.advance
            dtype = dtype if compute_type(dtype) == rnn._dtype else rnn._dtype
            values = floats("the input", batch.values, dtype)
        ids = vector("streams", np.atleast_1d(streams))
        if batch.unbatched and len(ids) != 1:
            raise ValueError(
                f"{len(ids)} streams are named, but an input of shape {[len(values), *no_rows.shape[1:]]} is one "
                f"sequence. For one step of each stream, pass x[{':, None' if rnn._batch_first else 'None'}]."
            )
        output = empty((*values.shape[: values.ndim - row_axes], rnn._output_size), dtype)
        marks = None if reset is None else open_reset(reset, x, batch, row_axes)
        with self._turns.lock:
            advance(ids, values, batch.layout, marks, output)
        return batch.rebuild(output)
