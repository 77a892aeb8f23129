"""PyTorch's six packing functions, and `reverse_sequence`.

TorchScript compiles each of them, apart from its `if not torch.jit.is_scripting()` block.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from .._arrays import I64
from .._native import Layout
from . import _cuda, _layouts, _operators
from ._bridge import (
    ArgumentError,
    AxesError,
    as_counts,
    is_exporting,
    is_served,
    is_traced,
    is_vmapped,
    mode_obstacle,
    uncompiled,
)
from ._moves import rearranged, reversed_sequences


class _NotIterable(RuntimeError, TypeError):
    """PyTorch's `pad_sequence` raises the one, and its `pack_sequence` the other."""


def _ours(x: object) -> bool:
    return not torch.compiler.is_dynamo_compiling() and is_served(x)


def _is_operator(x: object) -> bool:
    return _operators.is_recorded(x) or (isinstance(x, Tensor) and is_vmapped())


def _packs_an_empty_one(x: object, lengths: Any) -> bool:
    """In an eager call off the CPU. PyTorch's own packing refuses a length of 0."""
    if not isinstance(x, Tensor) or torch.compiler.is_compiling() or mode_obstacle() is not None:
        return False
    return 0 in (lengths.flatten().tolist() if isinstance(lengths, Tensor) else lengths)


def _joined(sequences: list[Tensor]) -> tuple[Tensor, Layout]:
    if len({sequence.dtype for sequence in sequences}) > 1:
        # Promoting them, as `cat` does, would round large integers beside a float.
        sequences = [sequence.to(sequences[0].dtype) for sequence in sequences]
    values = torch.cat(sequences) if sequences else torch.empty(0)
    return values, Layout.concatenated(np.array([sequence.shape[0] for sequence in sequences], I64))


def _to_packed(x: Tensor, layout: Layout, enforce_sorted: bool) -> PackedSequence:
    target, batch_sizes, *orders = _layouts.to_packed(layout, enforce_sorted)
    # Only the indices can tell of sequences of length 0.
    is_implied = enforce_sorted and sum(batch_sizes[:1].tolist()) == layout.batch
    orders = [] if is_implied else [order.to(x.device, non_blocking=True) for order in orders]
    return PackedSequence(rearranged(x, layout, target), batch_sizes, *orders)


def _to_padded(
    x: Tensor, layout: Layout, batch_first: bool, padding_value: float, total_length: int | None, left: bool = False
) -> tuple[Tensor, Tensor]:
    target, lengths = _layouts.to_padded(layout, batch_first, total_length)
    return rearranged(x, layout, target, padding_value, left), lengths


def _to_list(x: Tensor, layout: Layout) -> list[Tensor]:
    target, offsets = _native.ragged_layout(layout)
    # Each has a storage of its own: keeping or saving one must not keep or save the batch.
    return [part.clone() for part in rearranged(x, layout, target).split_with_sizes(np.diff(offsets).tolist())]


def _whole(lengths: Any) -> Tensor:
    """Lengths as PyTorch packs by them: without their fractions."""
    if isinstance(lengths, Tensor):
        whole = lengths.long() if lengths.is_meta else lengths.long().cpu()
    else:
        whole = as_counts(lengths, torch.int64)
    if whole.ndim != 1:
        raise AxesError(f"lengths has shape {list(whole.shape)}, but must have one axis.")
    return whole


@uncompiled
def _pack_padded(input: Tensor, lengths: Any, batch_first: bool, enforce_sorted: bool) -> PackedSequence:
    return _to_packed(input, _layouts.padded(input, _whole(lengths), batch_first), enforce_sorted)


@uncompiled
def _pad_packed(sequence: PackedSequence, batch_first: bool, value: float, total: int | None) -> tuple[Tensor, Tensor]:
    # PyTorch pads time first and transposes, unless it has an order to restore. A dropout mask follows the strides.
    is_view = batch_first and sequence.unsorted_indices is None
    padded, lengths = _to_padded(sequence.data, _layouts.packed(sequence), batch_first and not is_view, value, total)
    return padded.transpose(0, 1) if is_view else padded, lengths


@uncompiled
def _pack(sequences: list[Tensor], enforce_sorted: bool) -> PackedSequence:
    return _to_packed(*_joined(sequences), enforce_sorted)


@uncompiled
def _unpack(sequence: PackedSequence) -> list[Tensor]:
    return _to_list(sequence.data, _layouts.packed(sequence))


@uncompiled
def _pad(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    if padding_side not in ("right", "left"):
        raise ArgumentError(f"padding_side is {padding_side!r}, but must be 'right' or 'left'.")
    return _to_padded(*_joined(sequences), batch_first, padding_value, None, padding_side == "left")[0]


@uncompiled
def _unpad(padded: Tensor, lengths: Any, batch_first: bool) -> list[Tensor]:
    # PyTorch keeps the steps whose index is below the length.
    lengths = lengths.ceil().long() if isinstance(lengths, Tensor) and lengths.is_floating_point() else lengths
    layout = _layouts.padded(padded, lengths, batch_first)
    if list(padded.stride()[2:]) == sorted(padded.stride()[2:], reverse=True):
        return _to_list(padded, layout)
    # PyTorch's keeps the order in memory of a row's axes, as of images with their channels last.
    return rnn.unpad_sequence(padded if batch_first else padded.transpose(0, 1), _whole(lengths), batch_first=True)


def _are_ours(sequences: list[Tensor]) -> bool:
    """PyTorch broadcasts sequences whose rows differ, and has its own errors for what is no sequence."""
    return all(_ours(each) and each.ndim > 0 and each.shape[1:] == sequences[0].shape[1:] for each in sequences)


def _listed(sequences: Any) -> list[Tensor]:
    if not isinstance(sequences, (list, tuple, Iterable)):
        raise _NotIterable(f"sequences is of type {type(sequences).__name__}, but must be a list of tensors.")
    return list(sequences)


def _padded_for_onnx(padded: Tensor, lengths: Tensor, batch_first: bool, value: float, total: int | None) -> Tensor:
    """The tracing exporter drops the padding's value, and keeps the time axis that was packed."""
    rows = padded if batch_first else padded.transpose(0, 1)
    steps = torch.arange(lengths.max() if total is None else total)  # type: ignore[arg-type]
    is_real = (steps < lengths[:, None]).view(lengths.size(0), -1, *[1] * (rows.dim() - 2))
    rows = rows.index_select(1, steps.minimum(lengths.max() - 1))
    rows = rows.where(is_real.to(rows.device), rows.new_full([], value))
    return rows if batch_first else rows.transpose(0, 1)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | list[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack `input`, `[time, batch, ...]` or with `batch_first` `[batch, time, ...]`. `lengths` may hold zeros.

    With `enforce_sorted`, lengths that ever increase are an error.
    """
    if not torch.jit.is_scripting():
        if _ours(input) or _cuda.serves(input):
            return _pack_padded(input, lengths, batch_first, enforce_sorted)
        if _is_operator(input):
            return _operators.pack_padded(input, _whole(lengths), bool(batch_first), bool(enforce_sorted))
        lengths = lengths.cpu() if isinstance(lengths, Tensor) else lengths
        if _packs_an_empty_one(input, lengths):
            return _operators.pack_padded(input, _whole(lengths), bool(batch_first), bool(enforce_sorted))
    return rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """`sequence` as `[time, batch, ...]` or with `batch_first` `[batch, time, ...]`, and its `[batch]` lengths.

    The time axis is `total_length`, or else the longest length.
    """
    if not torch.jit.is_scripting():
        if _ours(sequence.data) or _cuda.serves(sequence.data):
            return _pad_packed(sequence, batch_first, padding_value, total_length)
        # PyTorch would index out of bounds for a sequence of length 0, which on a GPU ends the process's use of it.
        if _is_operator(sequence.data) or _layouts.has_empty(sequence):
            return _operators.pad_packed(sequence, bool(batch_first), padding_value, total_length)
        if torch.jit.is_tracing():  # type: ignore[no-untyped-call]
            padded, lengths = rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
            # The exporter's lengths are int32, though it takes them for int64.
            lengths = lengths.int().long()
            return _padded_for_onnx(padded, lengths, batch_first, padding_value, total_length), lengths
    return rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)


def pack_sequence(sequences: list[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack `[time, ...]` tensors. With `enforce_sorted`, one that is longer than the one before it is an error."""
    if not torch.jit.is_scripting():
        sequences = _listed(sequences)
        if _are_ours(sequences):
            return _pack(sequences, enforce_sorted)
        if _is_operator(sequences[0]) or _packs_an_empty_one(sequences[0], (each.size(0) for each in sequences)):
            lengths = torch.tensor([sequence.size(0) for sequence in sequences], device="cpu")
            return _operators.pack_padded(rnn.pad_sequence(sequences), lengths, False, bool(enforce_sorted))
    return rnn.pack_sequence(sequences, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The `[time, ...]` sequences, in the caller's order."""
    if not torch.jit.is_scripting():
        if _ours(packed_sequences.data) or _cuda.serves(packed_sequences.data):
            return _unpack(packed_sequences)
        if _is_operator(packed_sequences.data) or _layouts.has_empty(packed_sequences):
            return _operators.unpad(*_operators.pad_packed(packed_sequences, True, 0.0, None))
    padded, lengths = rnn.pad_packed_sequence(packed_sequences, batch_first=True)
    return unpad_sequence(padded, lengths, batch_first=True)


def pad_sequence(
    sequences: list[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Pad `[time, ...]` tensors to `[longest, batch, ...]`, or with `batch_first` `[batch, longest, ...]`."""
    if not torch.jit.is_scripting():
        sequences = _listed(sequences)
        if _are_ours(sequences):
            return _pad(sequences, batch_first, padding_value, padding_side)
    return rnn.pad_sequence(sequences, batch_first, padding_value, padding_side)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The `[length, ...]` sequences of `[time, batch, ...]`, or with `batch_first` of `[batch, time, ...]`."""
    if not torch.jit.is_scripting():
        if _ours(padded_sequences):
            return _unpad(padded_sequences, lengths, batch_first)
        lengths = torch.as_tensor(lengths)
        if _is_operator(padded_sequences):
            whole = lengths.ceil().long() if lengths.is_floating_point() else lengths
            return _operators.unpad(padded_sequences if batch_first else padded_sequences.transpose(0, 1), whole)
    lengths = lengths.ceil() if lengths.is_floating_point() else lengths
    # PyTorch's function of this name transposes its argument in place, and cannot be scripted.
    rows = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    _check_lengths(lengths, rows.size(0), rows.size(1))
    return [rows[index, : int(lengths[index])].clone() for index in range(rows.size(0))]


def _check_lengths(lengths: Tensor, batch: int, steps: int) -> None:
    if lengths.dim() != 1 or lengths.size(0) != batch or bool(((lengths < 0) | (lengths > steps)).any()):
        raise ValueError(f"the lengths are {lengths}, but there must be {batch} of them, each from 0 to {steps}.")


def reverse_sequence(input: Tensor, seq_lengths: Tensor, seq_axis: int, batch_axis: int = 0) -> Tensor:
    """A copy of `input` in which, for each `b` along `batch_axis`, the first `seq_lengths[b]` steps are reversed."""
    if not torch.jit.is_scripting():
        if _cuda.serves(input):
            return _cuda.reverse_sequence(input, seq_lengths, seq_axis, batch_axis)
        if _ours(input):
            return reversed_sequences(input, seq_lengths, seq_axis, batch_axis)
        seq_lengths = seq_lengths if isinstance(seq_lengths, Tensor) else torch.as_tensor(seq_lengths)
        if _operators.is_recorded(input) and not is_exporting():
            return _operators.reverse(input, seq_lengths, seq_axis, batch_axis)
        if not (torch.compiler.is_compiling() or is_traced()):
            _check_lengths(seq_lengths, input.size(batch_axis), input.size(seq_axis))
    axes = [axis + input.dim() if axis < 0 else axis for axis in [batch_axis, seq_axis]]
    rows = input.movedim(axes, [0, 1])
    steps, ends = torch.arange(rows.size(1), device=input.device), seq_lengths.to(input.device, torch.int64)[:, None]
    index = torch.where(steps < ends, ends - 1 - steps, steps)
    return rows[torch.arange(rows.size(0), device=input.device)[:, None], index].movedim([0, 1], axes)
