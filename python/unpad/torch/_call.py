"""The one form in which a layer's or a cell's call reaches the CPU, the GPU or PyTorch.

TorchScript compiles the functions up to `open_layer` too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _arrays
from .._batch import check_mask, is_packed, real_steps, refuse_lengths
from . import _private
from ._bridge import AxesError, is_traced, plain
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
    """Padded, or packed or jagged `[tokens, features]`, or a cell's `[batch, features]`."""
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
    mask: Tensor | None = None
    """In the shape of a padded `x` without its features: not zero where a step is real."""
    offsets: Tensor | None = None
    """`[batch + 1]`, of a jagged `x`. With `lengths` too, there are gaps between its sequences."""


_NO_OPTIONS = tuple(Call._field_defaults.values())[1:]
"""The fields after `is_cell`."""


class StateError(TypeError, AttributeError):
    """PyTorch raises the second for a state that is not of tensors."""


class MixedStateError(RuntimeError):
    """A part of the state has another dtype or device than the input."""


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
    layer: nn.RNNBase,
    input: Tensor | PackedSequence,
    hx: State | None,
    lengths: Counts | None,
    reset: object,
    mask: object,
) -> Call:
    """Checks the arguments of a layer's `forward`, apart from the values of its lengths."""
    packed, x = (input, input.data) if isinstance(input, PackedSequence) else (None, input)
    offsets = real = None
    if packed is not None:
        refuse_lengths("PackedSequence", lengths, mask)
    elif x.is_nested:
        refuse_lengths("nested tensor", lengths, mask)
        x, offsets, lengths = _open_jagged("the input", x, 3)
    elif mask is not None:
        real = _open_mask(mask, x, lengths)
    rank, weights = x.ndim, _private.layer_weights(layer)
    if rank != 2 and rank != 3:
        raise ValueError(f"{layer.mode.partition('_')[0]}: Expected input to be 2D or 3D, got {rank}D instead")
    is_unbatched = rank == 2 and packed is None and offsets is None
    batch_first = rank == 3 and layer.batch_first
    marks = None if reset is None else _open_marks("reset", reset, input)
    if is_unbatched:
        (x,) = with_batch_axis([x])
        lengths = None if lengths is None else torch.as_tensor(lengths).reshape(-1)
        marks = None if marks is None else marks[:, None]
        real = None if real is None else real[:, None]
    elif batch_first and lengths is None and reset is None and mask is None:
        # PyTorch's batch-first output is a view of a time-first one, and its dropout masks are time first.
        x, batch_first = x.transpose(0, 1), False

    structure = Structure(layer.mode, layer.num_layers, 2 if layer.bidirectional else 1)
    state = [] if hx is None else _open_state(layer, hx)
    # A trace would take the sizes that are compared here for constants.
    if torch.compiler.is_dynamo_compiling() or not _private.is_jit_tracing():
        if x.shape[-1] != layer.input_size or x.dtype is not weights[0].dtype or (packed is not None and rank != 2):
            layer.check_input(x, offsets if packed is None else packed.batch_sizes)
        if x.is_cpu and not weights[0].is_cpu:
            raise RuntimeError(f"the input is on {x.device}, but the weights are on {weights[0].device}.")
        if state:
            axes = [structure.layers * structure.directions]
            if packed is not None:
                axes.append(_batch_of(packed, state))
            elif not is_unbatched:
                axes.append(x.shape[0 if batch_first else 1] if offsets is None else offsets.size(0) - 1)
            check_state(state, axes, [layer.proj_size or layer.hidden_size, layer.hidden_size])
            _check_state_types(state, x)
    state = with_batch_axis(state) if is_unbatched else state
    dropout = layer.dropout if layer.training and structure.layers > 1 else 0.0
    return Call(structure, weights, x, state, False, batch_first, lengths, packed, marks, dropout, real, offsets)


def close_layer(
    layer: nn.RNNBase, input: Tensor | PackedSequence, call: Call, outputs: list[Tensor]
) -> tuple[Tensor | PackedSequence, State]:
    """The output and the state, in the form that `input` came in."""
    if isinstance(input, PackedSequence):
        return PackedSequence(outputs[0], *input[1:]), as_state(outputs[1:])
    if call.offsets is not None:
        # Without its greatest length, `to_padded_tensor` would pad the output to the sum of the lengths.
        lengths, (least, most) = cast(Tensor | None, call.lengths), _private.known_extremes(input)
        y = torch.nested.nested_tensor_from_jagged(outputs[0], call.offsets, lengths, min_seqlen=least, max_seqlen=most)
        return y, as_state(outputs[1:])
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
    # The class's own constructor takes twice as long, which a small cell notices.
    return tuple.__new__(Call, (structure, weights, x, state, True) + _NO_OPTIONS)  # noqa: RUF005


def close_cell(input: Tensor, outputs: list[Tensor]) -> State:
    parts = without_batch_axis(outputs) if input.ndim == 1 else outputs
    return parts[0] if len(parts) == 1 else tuple(parts)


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
            raise MixedStateError(f"hx is {part.dtype} on {part.device}, but the input is {x.dtype} on {x.device}.")


def _batch_of(packed: PackedSequence, state: list[Tensor]) -> int:
    if any(part.ndim != 3 for part in state):
        raise AxesError(f"Expected hx of 3 axes for a PackedSequence, got {[list(part.shape) for part in state]}")
    if packed.sorted_indices is not None:
        return packed.sorted_indices.size(0)
    if packed.unsorted_indices is not None:
        return packed.unsorted_indices.size(0)
    if torch.compiler.is_compiling() or is_traced():
        # It is only known when the graph runs.
        return state[0].shape[-2]
    return sum(packed.batch_sizes[:1].tolist())


def _open_jagged(name: str, nested: Any, rank: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Its values and its offsets, and its lengths if it has gaps."""
    if nested.layout is not torch.jagged:
        raise ValueError(f"{name} is a nested tensor of layout {nested.layout}. Make it with layout=torch.jagged.")
    if nested.ndim != rank or not _private.is_jagged_in_time(nested):
        axes = "[batch, time, features]" if rank == 3 else "[batch, time]"
        raise ValueError(f"{name} is a nested tensor of {list(nested.shape)}, but must be {axes} and jagged in time.")
    return nested.values(), nested.offsets(), nested.lengths()


def _open_mask(mask: Any, x: Tensor, lengths: object) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        mask = torch.as_tensor(mask)
    elif not isinstance(mask, Tensor):
        return torch.from_numpy(real_steps(mask, x.shape[:-1], lengths))
    check_mask(mask.shape, x.shape[:-1], lengths)
    return cast(Tensor, mask)


def _open_marks(name: str, marks: Any, input: Tensor | PackedSequence) -> Tensor:
    """One flag for each row of `input`, as a tensor of any dtype."""
    x = input.data if isinstance(input, PackedSequence) else input
    if x.is_nested:
        offsets, x = cast(Any, x).offsets(), x.values()
        if isinstance(marks, Tensor) and marks.is_nested:
            marks, own, _ = _open_jagged(name, marks, 2)
            if own is not offsets and not torch.equal(own, offsets):
                raise ValueError(f"{name} is a nested tensor, but its offsets are not those of the input.")
    if is_packed(marks):
        pairs = zip(marks[1:3], input[1:3], strict=True) if isinstance(input, PackedSequence) else None
        if pairs is None or not all(np.array_equal(plain(ours), plain(theirs)) for ours, theirs in pairs):
            raise ValueError(f"{name} is a PackedSequence, but the input is not one that is packed alike.")
        marks = marks.data
    if not isinstance(marks, Tensor):
        marks = torch.as_tensor(marks if torch.compiler.is_dynamo_compiling() else _arrays.mask(name, marks))
    if marks.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {list(marks.shape)}, but must be {list(x.shape[:-1])}: "
            "one entry for each row of the input."
        )
    return marks  # type: ignore[no-any-return]
