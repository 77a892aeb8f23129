"""Packing, padding and reversal."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ... import _native
from .. import _layouts, _portable, _private
from .._bridge import is_traced, is_transformed
from .._moves import rearranged, reversed_sequences
from ._library import OPERATORS, composite, differentiate, kernel, needs_standard_operations, unknown_size


def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool, enforce_sorted: bool) -> PackedSequence:
    """It always has its indices, which alone tell a trace how many sequences there are."""
    operator = _pack_padded if is_transformed() else OPERATORS.pack_padded
    return PackedSequence(*operator(x, lengths, batch_first, enforce_sorted))


def pad_packed(sequence: PackedSequence, batch_first: bool, value: float, total: int | None) -> tuple[Tensor, Tensor]:
    operator = _pad_packed if is_transformed() else OPERATORS.pad_packed
    order = _portable.sorted_indices(sequence)
    padded, lengths = operator(sequence.data, sequence.batch_sizes, order, batch_first, value, total)
    return padded, lengths


def unpad(rows: Tensor, lengths: Tensor) -> list[Tensor]:
    """The sequences of `[batch, time, ...]`."""
    sequences = []
    for row, length in zip(rows.unbind(), lengths.tolist(), strict=True):
        _private.assume(length >= 0)
        _private.assume(length <= rows.size(1))
        sequences.append(row.narrow(0, 0, length).clone())
    return sequences


def reverse(x: Tensor, lengths: Tensor, seq_axis: int, batch_axis: int) -> Tensor:
    reversed_x: Tensor = OPERATORS.reverse_sequence(x, lengths, seq_axis, batch_axis)
    return reversed_x


@composite(
    "pack_padded(Tensor x, Tensor lengths, bool batch_first, bool enforce_sorted) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _pack_padded(x: Tensor, lengths: Tensor, batch_first: bool, enforce_sorted: bool) -> tuple[Tensor, ...]:
    if needs_standard_operations(x) or is_transformed():
        if not (lengths.is_meta or is_traced() or torch.compiler.is_compiling()):
            _layouts.to_packed(
                _layouts.padded(x, torch.func.debug_unwrap(lengths).tolist(), batch_first), enforce_sorted
            )
        data, batch_sizes, *orders = _portable.pack(x, lengths, batch_first)
        # PyTorch keeps the indices beside the data. The meta device would lose their values.
        return data, batch_sizes, *(order if x.is_meta else order.to(x.device) for order in orders)
    steps, batch = (x.size(1), x.size(0)) if batch_first else (x.size(0), x.size(1))
    batch_sizes, order, ranks = OPERATORS.packing_order(lengths, steps, batch, enforce_sorted)
    return OPERATORS.pack_rows(x, batch_sizes, order, batch_first, None), batch_sizes, order, ranks


@composite(
    "pad_packed(Tensor data, Tensor batch_sizes, Tensor? order, bool batch_first, float padding_value, "
    "SymInt? total_length) -> (Tensor, Tensor)"
)
def _pad_packed(
    data: Tensor, batch_sizes: Tensor, order: Tensor | None, batch_first: bool, value: float, total: int | None
) -> tuple[Tensor, Tensor]:
    steps = batch_sizes.size(0) if total is None else total
    if needs_standard_operations(data) or is_transformed():
        if not (is_traced() or torch.compiler.is_compiling()) and steps < batch_sizes.size(0):
            raise ValueError(f"total_length is {total}, but must be at least the longest length, {len(batch_sizes)}.")
        padded, lengths = _portable.pad(data, batch_sizes, order, batch_first, value, steps)
        return padded, lengths if lengths.is_meta else lengths.to(batch_sizes.device)
    padded, lengths = OPERATORS.pad_rows(data, batch_sizes, order, batch_first, value, steps)
    return padded, lengths


def _order_shapes(lengths: Tensor, _steps: int, batch: int, _enforce_sorted: bool) -> tuple[Tensor, ...]:
    return lengths.new_empty(unknown_size()), lengths.new_empty(batch), lengths.new_empty(batch)


@kernel(
    "packing_order(Tensor lengths, SymInt steps, SymInt batch, bool enforce_sorted) -> (Tensor, Tensor, Tensor)",
    _order_shapes,
)
def _packing_order(lengths: Tensor, steps: int, batch: int, enforce_sorted: bool) -> tuple[Tensor, ...]:
    """The batch sizes, the sorted indices and their inverse."""
    layout = _layouts.padded(torch.empty(steps, batch, device="meta"), lengths, False)
    return tuple(_layouts.to_packed(layout, enforce_sorted)[1:])


def _packed_layout(rows: int, batch_sizes: Tensor, order: Tensor | None) -> _native.Layout:
    return _layouts.packed(PackedSequence._make([torch.empty(rows, device="meta"), batch_sizes, order, None]))


def _pack_shapes(x: Tensor, _sizes: Tensor, _order: Tensor | None, _batch_first: bool, rows: int | None) -> Tensor:
    return x.new_empty(unknown_size() if rows is None else rows, *x.shape[2:])


@kernel(
    "pack_rows(Tensor x, Tensor batch_sizes, Tensor? order, bool batch_first, SymInt? rows) -> Tensor", _pack_shapes
)
def _pack_rows(x: Tensor, batch_sizes: Tensor, order: Tensor | None, batch_first: bool, rows: int | None) -> Tensor:
    """`rows` is the sum of `batch_sizes`, if that is known."""
    packed = _packed_layout(int(batch_sizes.sum()) if rows is None else rows, batch_sizes, order)
    return rearranged(x.detach(), _native.padded_layout(packed, batch_first, x.size(int(batch_first)))[0], packed)


def _keep_pack(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, batch_sizes, order, ctx.batch_first, _ = inputs
    ctx.steps = x.size(int(ctx.batch_first))
    ctx.save_for_backward(batch_sizes, order)


def _pack_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return OPERATORS.pad_rows(gradient, *ctx.saved_tensors, ctx.batch_first, 0.0, ctx.steps)[0], *[None] * 4


def _pad_shapes(
    data: Tensor, batch_sizes: Tensor, order: Tensor | None, batch_first: bool, _value: float, steps: int
) -> tuple[Tensor, Tensor]:
    batch = unknown_size() if order is None else order.size(0)
    axes = (batch, steps) if batch_first else (steps, batch)
    return data.new_empty(*axes, *data.shape[1:]), batch_sizes.new_empty(batch)


@kernel(
    "pad_rows(Tensor data, Tensor batch_sizes, Tensor? order, bool batch_first, float padding_value, SymInt steps) "
    "-> (Tensor, Tensor)",
    _pad_shapes,
)
def _pad_rows(
    data: Tensor, batch_sizes: Tensor, order: Tensor | None, batch_first: bool, value: float, steps: int
) -> tuple[Tensor, Tensor]:
    packed = _packed_layout(len(data), batch_sizes, order)
    padded, lengths = _layouts.to_padded(packed, batch_first, steps)
    return rearranged(data.detach(), packed, padded, value), lengths


def _keep_pad(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    data, batch_sizes, order, ctx.batch_first, *_ = inputs
    ctx.rows = data.size(0)
    ctx.save_for_backward(batch_sizes, order)


def _pad_backward(ctx: Any, gradient: Tensor, _lengths: None) -> tuple[Tensor | None, ...]:
    return OPERATORS.pack_rows(gradient, *ctx.saved_tensors, ctx.batch_first, ctx.rows), *[None] * 5


@kernel(
    "reverse_sequence(Tensor x, Tensor lengths, int seq_axis, int batch_axis) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
def _reverse_sequence(x: Tensor, lengths: Tensor, seq_axis: int, batch_axis: int) -> Tensor:
    return reversed_sequences(x.detach(), lengths, seq_axis, batch_axis)


def _keep_reversal(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, lengths, *ctx.axes = inputs
    ctx.save_for_backward(lengths)


def _reversal_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return reverse(gradient, *ctx.saved_tensors, *ctx.axes), None, None, None


differentiate("pack_rows", _keep_pack, _pack_backward)
differentiate("pad_rows", _keep_pad, _pad_backward)
differentiate("reverse_sequence", _keep_reversal, _reversal_backward)
