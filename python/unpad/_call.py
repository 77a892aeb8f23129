"""The arguments that every call of a prepared layer has: its input, state and reset mask."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, DType, as_array, float_type, floats, mask
from ._batch import Batch, Ragged, is_packed, open_list

State: TypeAlias = Array | tuple[Array, ...]
"""`h`, `(h, c)` for an LSTM, or one array for each state of a captured cell that has several."""
NativeState: TypeAlias = tuple[Array, Array | None]


def input_type(x: Any, batch: Batch, default: DType) -> DType:
    """The float type of the arrays in `x`, or `default` if it is made of Python numbers or integers."""
    while isinstance(x, list | tuple) and x:
        x = next((part for part in x if hasattr(part, "dtype")), x[0])
    return float_type(batch.values, default) if hasattr(x, "dtype") or isinstance(x, Ragged) else default


def _open_state(state: Any, is_lstm: bool, dtype: DType, batch_axis: int | None) -> NativeState:
    """`batch_axis` is where to add one, for the state of an unbatched sequence."""
    is_pair = isinstance(state, tuple | list) and len(state) == 2
    if is_pair and (is_lstm or (isinstance(state, tuple) and np.ndim(state[0]) == (3 if batch_axis is None else 2))):
        h, c = floats("the state's h", state[0], dtype), floats("the state's c", state[1], dtype)
    else:
        h, c = floats("the state", state, dtype), None
    if batch_axis is None:
        return h, c
    for part in (h, c):
        if part is not None and part.ndim != 2:
            raise ValueError(
                f"the state has shape {list(part.shape)}, but that of an unbatched sequence is "
                "[layers * directions, width]."
            )
    return np.expand_dims(h, batch_axis), None if c is None else np.expand_dims(c, batch_axis)


def _close_state(state: NativeState, batch_axis: int | None) -> State:
    """The reverse of `_open_state`."""
    h, c = state
    if batch_axis is not None:
        h, c = h.squeeze(batch_axis), None if c is None else c.squeeze(batch_axis)
    return h if c is None else (h, c)


class StateForm:
    """Between a layer's state as users have it, and as the engine does: there a program's states lie side by side."""

    def __init__(self, native: _native.Rnn) -> None:
        self._is_lstm = native.cell == "lstm"
        states = native.states if native.cell == "program" else []
        self._widths = [width for _, width in states] if len(states) > 1 else []
        self.is_split = bool(self._widths)

    def open(self, state: Any, dtype: DType, batch_axis: int | None) -> NativeState:
        """`batch_axis` is where to add one, for the state of an unbatched sequence."""
        return _open_state(self._joined(state, dtype) if self.is_split else state, self._is_lstm, dtype, batch_axis)

    def close(self, state: NativeState, batch_axis: int | None) -> State:
        """The reverse of `open`."""
        closed = _close_state(state, batch_axis)
        if not self.is_split:
            return closed
        return tuple(part.copy() for part in np.split(np.asarray(closed), np.cumsum(self._widths[:-1]), -1))

    def _joined(self, state: object, dtype: DType) -> Array:
        if not isinstance(state, tuple | list) or len(state) != len(self._widths):
            raise ValueError(f"the state must be a tuple of {len(self._widths)} arrays, of widths {self._widths}.")
        parts = [floats(f"state[{index}]", part, dtype) for index, part in enumerate(state)]
        for index, (part, width) in enumerate(zip(parts, self._widths, strict=True)):
            if list(part.shape) != (expected := [*parts[0].shape[:-1], width]):
                raise ValueError(f"state[{index}] has shape {list(part.shape)}, but must be {expected}.")
        return np.concatenate(parts, -1)


def open_reset(reset: Any, x: Any, batch: Batch, row_axes: int = 1) -> NDArray[np.bool_]:
    """A mask in the form of `x` without the `row_axes` of its features, with the axes of `batch.values`."""
    if isinstance(reset, Ragged):
        if not (isinstance(x, Ragged) and np.array_equal(reset.offsets, x.offsets)):
            raise ValueError("reset is a Ragged, but the input is not one with the same offsets.")
        reset = reset.values
    elif is_packed(reset):
        if not (is_packed(x) and all(np.array_equal(a, b) for a, b in zip(reset[1:3], x[1:3], strict=True))):
            raise ValueError("reset is a PackedSequence, but the input is not one that is packed alike.")
        reset = reset.data
    elif isinstance(x, list | tuple) and not is_packed(x) and batch.values.ndim == 1 + row_axes:
        if not np.iterable(reset) or len(reset := list(reset)) != len(x):
            raise ValueError(f"reset must be a list of {len(x)} masks, one for each sequence of the input.")
        for index, (marks, sequence) in enumerate(zip(reset, x, strict=True)):
            if (shape := list(np.shape(marks))) != [len(sequence)]:
                raise ValueError(f"reset[{index}] has shape {shape}, but sequence {index} has {len(sequence)} steps.")
        reset = open_list(reset, np.empty(0, np.bool_)).values
    reset = as_array("reset", reset)
    return mask("reset", reset[..., None] if batch.unbatched else reset)
