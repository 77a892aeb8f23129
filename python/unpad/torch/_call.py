"""The one form in which a layer's or a cell's call reaches the CPU, the GPU or PyTorch.

TorchScript compiles the functions up to `open_layer` too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._arrays import mask
from .._batch import is_packed
from . import _private
from ._bridge import plain
from ._steps import Structure

Counts: TypeAlias = Tensor | Sequence[int] | np.ndarray[Any, Any]
"""Lengths, as users have them."""
State: TypeAlias = Tensor | tuple[Tensor, ...]
"""`h`, or `(h, c)` for an LSTM."""


class Call(NamedTuple):
    """It always has a batch axis. What runs it returns a list: the output, unless it is a cell's, then `h` and `c`."""

    structure: Structure
    weights: list[Tensor]
    x: Tensor
    """`[time, batch, features]`, `[batch, time, features]`, packed `[tokens, features]`, or `[batch, features]`."""
    state: list[Tensor]
    """`[h]` or `[h, c]`, or empty for zeros. Each is `[layers * directions, batch, width]`, or `[batch, width]`."""
    is_cell: bool = False
    """Whether its tensors lack their first axis, of one step or one layer."""
    batch_first: bool = False
    lengths: Counts | None = None
    packed: PackedSequence | None = None
    reset: Tensor | None = None
    """In the shape of `x` without its features."""
    dropout: float = 0.0
    """Between the layers, in this call."""


class StateError(TypeError, AttributeError):
    """PyTorch raises the second for a state that is not of tensors."""


def with_batch_axis(tensors: list[Tensor]) -> list[Tensor]:
    """In an input, an output or a state, of a layer or a cell, it is the last axis but one."""
    return [tensor.unsqueeze(-2) for tensor in tensors]


def without_batch_axis(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.squeeze(-2) for tensor in tensors]


def check_state(state: list[Tensor], axes: list[int], widths: list[int]) -> None:
    """With PyTorch's words. `axes` are the sizes of all but the last."""
    for index, part in enumerate(state):
        expected = axes + [widths[index]]  # noqa: RUF005 TorchScript cannot unpack a list.
        if list(part.shape) != expected:
            name = f"hidden[{index}]" if len(state) == 2 else "hidden"
            raise RuntimeError(f"Expected {name} size ({str(expected)[1:-1]}), got {list(part.shape)}")


def open_layer(
    layer: nn.RNNBase, input: Tensor | PackedSequence, hx: State | None, lengths: Counts | None, reset: object
) -> Call:
    """Checks the arguments of a layer's `forward`, apart from the values of its lengths."""
    packed, x = (input, input.data) if isinstance(input, PackedSequence) else (None, input)
    rank, weights = x.ndim, _private.layer_weights(layer)
    if rank != 2 and rank != 3:
        raise ValueError(f"{layer.mode.partition('_')[0]}: Expected input to be 2D or 3D, got {rank}D instead")
    is_unbatched = rank == 2 and packed is None
    batch_first = rank == 3 and layer.batch_first
    marks = None if reset is None else _open_marks("reset", reset, input)
    if is_unbatched:
        (x,) = with_batch_axis([x])
        lengths = None if lengths is None else torch.as_tensor(lengths).reshape(-1)
        marks = None if marks is None else marks[:, None]
    elif batch_first and lengths is None and reset is None:
        # PyTorch's batch-first output is a view of a time-first one, and its dropout masks are time first.
        x, batch_first = x.transpose(0, 1), False

    structure = Structure(layer.mode, layer.num_layers, 2 if layer.bidirectional else 1)
    state = [] if hx is None else _open_state(layer, hx)
    # A trace would take the sizes that are compared here for constants.
    if not _private.is_jit_tracing():
        if x.shape[-1] != layer.input_size or x.dtype is not weights[0].dtype or (packed is not None and rank != 2):
            layer.check_input(x, None if packed is None else packed.batch_sizes)
        if x.is_cpu and not weights[0].is_cpu:
            raise RuntimeError(f"the input is on {x.device}, but the weights are on {weights[0].device}.")
        if state:
            axes = [structure.layers * structure.directions]
            if not is_unbatched:
                axes.append(x.shape[0 if batch_first else 1] if packed is None else _batch_of(packed, state[0]))
            check_state(state, axes, [layer.proj_size or layer.hidden_size, layer.hidden_size])
            _check_state_types(state, x)
    state = with_batch_axis(state) if is_unbatched else state
    dropout = layer.dropout if layer.training and structure.layers > 1 else 0.0
    return Call(structure, weights, x, state, False, batch_first, lengths, packed, marks, dropout)


def close_layer(
    layer: nn.RNNBase, input: Tensor | PackedSequence, call: Call, outputs: list[Tensor]
) -> tuple[Tensor | PackedSequence, State]:
    """The output and the state, in the form that `input` came in."""
    if isinstance(input, PackedSequence):
        return PackedSequence(outputs[0], *input[1:]), as_state(outputs[1:])
    if input.ndim == 2:
        outputs = without_batch_axis(outputs)
    elif layer.batch_first and not call.batch_first:
        return outputs[0].transpose(0, 1), as_state(outputs[1:])
    return outputs[0], as_state(outputs[1:])


def open_cell(cell: nn.RNNCellBase, structure: Structure, x: Tensor, hx: Any) -> Call:
    """As in PyTorch, a cell's tensors count, and not its `bias` or its sizes. The engine checks their shapes."""
    weights = _private.cell_weights(cell)
    if weights[2] is None or weights[3] is None:
        biases = [bias for bias in weights[2:] if bias is not None]
        weights[2:] = [torch.zeros_like(biases[0]) if bias is None else bias for bias in weights[2:]] if biases else []
    if hx is None:
        state = []
    elif structure.mode == "LSTM":
        h, c = hx
        state = [h, c]
    else:
        state = [hx]
    if x.ndim == 1:
        x, *state = with_batch_axis([x, *state])
    return Call(structure, weights, x, state, True)


def close_cell(input: Tensor, outputs: list[Tensor]) -> State:
    return as_state(without_batch_axis(outputs) if input.ndim == 1 else outputs)


def as_state(parts: list[Tensor]) -> State:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _open_state(layer: nn.RNNBase, hx: Any) -> list[Tensor]:
    if layer.mode == "LSTM" and len(hx) != 2:
        raise RuntimeError(f"hx has {len(hx)} parts, but an LSTM's is the pair (h, c).")
    state = [hx[0], hx[1]] if layer.mode == "LSTM" else [hx]
    for part in state:
        if not isinstance(part, Tensor):
            raise StateError(f"hx holds a {type(part).__name__}, but must be made of tensors.")
    return state


def _check_state_types(state: list[Tensor], x: Tensor) -> None:
    for part in state:
        if part.is_cpu != x.is_cpu or (part.dtype is not x.dtype and not torch.is_autocast_enabled(x.device.type)):
            raise RuntimeError(f"hx is {part.dtype} on {part.device}, but the input is {x.dtype} on {x.device}.")


def _batch_of(packed: PackedSequence, h: Tensor) -> int:
    if packed.sorted_indices is not None:
        return len(packed.sorted_indices)
    if packed.unsorted_indices is not None:
        return len(packed.unsorted_indices)
    if torch.compiler.is_compiling():
        # It is only known when the graph runs.
        return h.shape[-2]
    return sum(packed.batch_sizes[:1].tolist())


def _open_marks(name: str, marks: Any, input: Tensor | PackedSequence) -> Tensor:
    """One flag for each row of `input`, as a tensor of any dtype."""
    x = input.data if isinstance(input, PackedSequence) else input
    if is_packed(marks):
        pairs = zip(marks[1:3], input[1:3], strict=True) if isinstance(input, PackedSequence) else None
        if pairs is None or not all(np.array_equal(plain(ours), plain(theirs)) for ours, theirs in pairs):
            raise ValueError(f"{name} is a PackedSequence, but the input is not one that is packed alike.")
        marks = marks.data
    if not isinstance(marks, Tensor):
        marks = torch.as_tensor(marks if torch.compiler.is_dynamo_compiling() else mask(name, marks))
    if marks.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {list(marks.shape)}, but must be {list(x.shape[:-1])}: "
            "one entry for each row of the input."
        )
    return marks  # type: ignore[no-any-return]
