"""Prepared recurrent layers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _files, _native
from ._arrays import F32, F64, I64, Array, compute_type, empty, float_type, floats, integers, vector
from ._batch import open_batch
from ._call import State, StateForm, input_type, open_reset
from ._files import File, native_source, plain_attribute, write
from ._state_dict import recurrent_arrays


class Plan(NamedTuple):
    """How one layer's work is shared. It never changes a result."""

    threads: int
    """The threads that it uses."""
    groups: int
    """The groups of sequences, which run independently."""
    slices: int
    """The parts that the units are cut into, which meet at every step."""
    chunk: int
    """The most tokens that share one input product."""


class Rnn:
    """A stack of RNN, LSTM or GRU layers, with its weights packed.

    It is immutable, and any number of threads may call it at once. Make one with `from_state_dict` or `load`.
    """

    def __init__(self, native: _native.Rnn) -> None:
        if not isinstance(native, _native.Rnn):
            raise TypeError("an Rnn is made by Rnn.from_state_dict or Rnn.load.")
        self._native = native
        self._input_size, self._hidden_size, self._output_size, self._layers, self._directions = native.sizes
        self._dtype = F64 if native.is_f64 else F32
        self._batch_first, self._state = native.batch_first, StateForm(native)
        self._no_rows = np.empty((0, self._input_size), self._dtype)

    @classmethod
    def from_state_dict(cls, weights: Mapping[str, Any], prefix: str = "", nonlinearity: str | None = None) -> "Rnn":
        """Read PyTorch's keys (`weight_ih_l0`, `bias_hh_l1_reverse`, a cell's `weight_ih`, ...) under `prefix`.

        `weights` holds arrays or tensors, and may be a whole model's; with only one stack in it, no prefix is needed.
        The cell and sizes follow from the shapes. A one-gate cell needs `nonlinearity`, "tanh" or "relu".
        Pruning, weight norm and weight drop are computed. Any other key that looks like part of the stack is refused.
        """
        return cls(_native.Rnn.from_state_dict(recurrent_arrays(weights), prefix, nonlinearity))

    @classmethod
    def load(cls, path: File, name: str | None = None, nonlinearity: str | None = None) -> "Rnn":
        """Read a layer or stack from safetensors, `.npz`, a PyTorch checkpoint, ONNX or Keras. No code in it runs.

        `path` may also be an index of shards, or a binary file that is open. `name` is one from `list_layers`, an end
        of one that fits no other, or that of a node inside an ONNX stack. A file with one layer needs none.
        PyTorch's weights do not say whether a one-gate cell is "tanh" or "relu", so that cell needs `nonlinearity`,
        unless its module is pickled whole.
        """
        return cls(_files.load(native_source(path), name, nonlinearity))

    @classmethod
    def load_keras(
        cls,
        path: File,
        name: str | None = None,
        *,
        activation: str | None = None,
        recurrent_activation: str | None = None,
        go_backwards: bool | None = None,
        use_bias: bool | None = None,
        reset_after: bool | None = None,
        keras_version: int | None = None,
    ) -> "Rnn":
        """As `load`, for a Keras file of weights alone, with the arguments of Keras's layer that it cannot say.

        The error lists those that are needed. `keras_version`, 2 or 3, tells which "hard_sigmoid" is meant.
        """
        if keras_version not in (None, 2, 3):
            raise ValueError(f"keras_version is {keras_version!r}, but must be 2 or 3.")
        settings = {
            "activation": activation,
            "recurrent_activation": recurrent_activation,
            "go_backwards": go_backwards,
            "use_bias": use_bias,
            "reset_after": reset_after,
            "keras_version": keras_version,
        }
        return cls(_files.load_keras(path, name, {key: value for key, value in settings.items() if value is not None}))

    @classmethod
    def from_bytes(
        cls, data: bytes | bytearray | memoryview, name: str | None = None, nonlinearity: str | None = None
    ) -> "Rnn":
        """As `load`, from the content of a file."""
        return cls(_files.load(data if isinstance(data, bytes) else bytes(memoryview(data)), name, nonlinearity))

    @classmethod
    def from_onnx_arrays(cls, op_type: str, W: Any, R: Any, B: Any = None, P: Any = None, **attributes: Any) -> "Rnn":
        """The layer of an ONNX "LSTM", "GRU" or "RNN" node, from its weights and attributes as ONNX defines them.

        With `D` directions, `G` gates and `H` units, `W` is `[D, G * H, inputs]`, `R` is `[D, G * H, H]`,
        `B` is `[D, 2 * G * H]` and `P` is `[D, 3 * H]`. An attribute of None takes its default.
        """
        dtype = F64 if any(float_type(value, F32) == F64 for value in (W, R, B, P)) else F32
        b, p = (None if value is None else floats(name, value, dtype) for name, value in [("B", B), ("P", P)])
        given = [(name, plain_attribute(value)) for name, value in attributes.items() if value is not None]
        return cls(_native.from_onnx_arrays(op_type, (floats("W", W, dtype), floats("R", R, dtype), b, p), given))

    def save(self, path: File) -> None:
        """Write safetensors with PyTorch's keys, which `load` reads back bit for bit. A failure leaves `path` whole."""
        write(self._native, path)

    def to_bytes(self) -> bytes:
        """The content of the file that `save` writes."""
        return _native.to_bytes(self._native)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __call__(
        self,
        x: Any,
        lengths: Any = None,
        state: Any = None,
        batch_first: bool | None = None,
        *,
        reset: Any = None,
        mask: Any = None,
    ) -> tuple[Any, State]:
        """Run a batch, and return its output and final state.

        `x` is a padded `[time, batch, features]` array (or `[batch, time, features]`) with optional `lengths`, a list
        of `[time, features]` arrays, a `Ragged`, a `PackedSequence`, or one `[time, features]` sequence. The output
        has the same form and float type, with rows of `output_size` and zeros for padding.

        `state` is `h`, or `(h, c)` for an LSTM, each `[layers * directions, batch, width]`. None is zeros, or
        the initial state that an ONNX file stores. A captured cell with several states has a tuple of them.
        `reset` has the form of `x` without its features, and marks the steps before which the state is zeroed.

        `mask`, in place of `lengths`, has the shape of a padded `x` without its features, and is true where a step is
        real. Each sequence's real steps run in order, wherever they lie, and the output is zero elsewhere.
        """
        is_plain = batch_first is None and reset is None and mask is None and not self._state.is_split
        if is_plain and (result := self._native.call_directly(x, lengths, state)):
            return result
        batch = open_batch(x, lengths, batch_first, self._batch_first, self._no_rows, mask)
        dtype = input_type(x, batch, self._dtype)
        axis = int(not self._batch_first) if batch.unbatched else None
        output = empty((*batch.values.shape[:-1], self._output_size), dtype)
        final = self._native.run(
            floats("the input", batch.values, dtype),
            batch.layout,
            None if state is None else self._state.open(state, compute_type(dtype), axis),
            None if reset is None else open_reset(reset, x, batch),
            output,
        )
        return batch.rebuild(output), self._state.close(final, axis)

    def with_precision(self, precision: str) -> "Rnn":
        """The same layers with their matrices kept as "f16", "bf16" or "int8", or exactly: "full".

        "fast-bf16" is "bf16" with the products in bf16 too. Sums and states stay float32.
        """
        return Rnn(self._native.with_precision(precision))

    def with_embedding(self, table: Any) -> "EmbeddedRnn":
        """The same layers behind a `[vocabulary, input_size]` table, whose input products are computed now."""
        return EmbeddedRnn(self, table)

    def plan(self, lengths: Any) -> list[Plan]:
        """How each layer would share a batch of these `lengths` among the threads now allowed."""
        layout = _native.Layout.concatenated(vector("lengths", lengths))
        return [Plan(*plan) for plan in self._native.plan(layout)]

    @property
    def cell(self) -> str:
        """One of "rnn", "lstm", "gru" and, for a captured cell, "program"."""
        return self._native.cell

    @property
    def input_size(self) -> int:
        """The width of an input row."""
        return self._input_size

    @property
    def hidden_size(self) -> int:
        """The units of each direction, or the width of all of a captured cell's states."""
        return self._hidden_size

    @property
    def output_size(self) -> int:
        """The width of an output row: that of `h` for each direction, or that of a captured cell's output."""
        return self._output_size

    @property
    def num_layers(self) -> int:
        """The number of layers."""
        return self._layers

    @property
    def bidirectional(self) -> bool:
        """Whether each layer has two directions."""
        return self._directions == 2

    @property
    def batch_first(self) -> bool:
        """Whether padded arrays and states have the batch first, as after an ONNX node with `layout=1`."""
        return self._batch_first

    @property
    def precision(self) -> str:
        """How the matrices are kept: see `with_precision`."""
        return self._native.precision

    def __repr__(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"
        return f"<unpad.Rnn {self.cell}({sizes}, bidirectional={self.bidirectional}, precision={self.precision!r})>"


def from_program(description: str, parameters: Sequence[Array], least_dtype: np.dtype[Any] = F32) -> Rnn:
    """A layer of the cell whose `description` is this JSON. `parameters` are in its order."""
    dtype = F64 if any(array.dtype == F64 for array in parameters) else least_dtype
    arrays = [floats("a parameter", array, dtype) for array in parameters]
    return Rnn(_native.Rnn.from_program(_native.Program(description), arrays, False))


class EmbeddedRnn:
    """An `Rnn` that reads indices into a table. It keeps the table in the type of the weights."""

    def __init__(self, rnn: Rnn, table: Any) -> None:
        self._rnn, self._table = rnn, floats("the table", table, rnn._dtype).copy()
        self._native = rnn._native.with_embedding(self._table)

    def __call__(
        self,
        indices: Any,
        lengths: Any = None,
        state: Any = None,
        batch_first: bool | None = None,
        *,
        reset: Any = None,
        mask: Any = None,
    ) -> tuple[Any, State]:
        """As `Rnn.__call__`, with an index in place of each row. The output has the type of the weights."""
        rnn = self._rnn
        batch = open_batch(indices, lengths, batch_first, rnn._batch_first, np.empty(0, I64), mask)
        axis = int(not rnn._batch_first) if batch.unbatched else None
        output = empty((*batch.values.shape, rnn._output_size), rnn._dtype)
        initial = None if state is None else rnn._state.open(state, rnn._dtype, axis)
        marks = None if reset is None else open_reset(reset, indices, batch, row_axes=0)
        final = self._native.run(integers("indices", batch.values), batch.layout, initial, marks, output)
        return batch.rebuild(output), rnn._state.close(final, axis)

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbeddedRnn, (self._rnn, self._table)
