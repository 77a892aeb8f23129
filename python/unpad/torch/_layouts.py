"""Describes PyTorch's forms of a batch to the engine."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from .._arrays import I64, optional_vector, vector
from .._batch import padded_layout
from .._native import Layout
from ._bridge import ArgumentError, AxesError, plain
from ._call import Call


def of_call(call: Call) -> Layout:
    """Of a layer's call, which has no gaps if it is jagged."""
    if call.packed is not None:
        return packed(call.packed)
    if call.offsets is not None:
        return Layout.ragged(len(call.x), vector("the offsets", plain(call.offsets)))
    return padded(call.x, call.lengths, call.batch_first, call.mask)


def padded(x: Tensor, lengths: Any, batch_first: bool, mask: Any = None) -> Layout:
    if x.ndim < 2:
        raise AxesError(f"the input has shape {list(x.shape)}, but needs a time axis and a batch axis.")
    try:
        return padded_layout(x.shape, plain(lengths), bool(batch_first), plain(mask))
    except ValueError as error:
        raise ArgumentError(error) from None


def of_sequence_rnn(x: Tensor, lengths: object, time_major: bool) -> Layout:
    """As `padded`, for Android's operator, whose errors speak of `time_major`."""
    try:
        given = optional_vector("lengths", plain(lengths))
        return Layout.of_sequence_rnn(x.shape[0], x.shape[1], bool(time_major), given)
    except ValueError as error:
        raise ArgumentError(error) from None


def to_packed(layout: Layout, enforce_sorted: bool) -> tuple[Layout, Tensor, Tensor, Tensor]:
    """The same lengths, packed; then the batch sizes, the sorted indices and their inverse."""
    try:
        target, batch_sizes, order, ranks = _native.packed_layout(layout, bool(enforce_sorted))
    except ValueError as error:
        raise ArgumentError(error) from None
    return target, torch.from_numpy(batch_sizes), torch.from_numpy(order), torch.from_numpy(ranks)


def to_padded(layout: Layout, batch_first: bool, total_length: int | None) -> tuple[Layout, Tensor]:
    """The same lengths, padded; and those lengths."""
    if total_length is not None and total_length < 0:
        raise ValueError(f"total_length is {total_length}, but cannot be negative.")
    target, lengths = _native.padded_layout(layout, bool(batch_first), total_length)
    return target, torch.from_numpy(lengths)


def has_empty(sequence: PackedSequence) -> bool:
    """Whether it is known to hold a sequence of length 0. A trace knows no sizes."""
    order, is_tracing = sequence.sorted_indices, torch.jit.is_tracing()  # type: ignore[no-untyped-call]
    return not (order is None or is_tracing or bool(len(order) == sequence.batch_sizes[:1].sum()))


def packed(sequence: PackedSequence) -> Layout:
    data, batch_sizes, order, ranks = sequence
    if not data.is_cpu and has_order_on_device(sequence):
        # Each copy from a device waits for its stream.
        order, ranks = torch.stack(cast(list[Tensor], [order, ranks])).cpu()
    return _packed(data, batch_sizes, plain(order), plain(ranks))


def has_order_on_device(sequence: PackedSequence) -> bool:
    """Whether it has both kinds of indices, as PyTorch makes them: beside its data."""
    data, _, order, ranks = sequence
    if order is None or ranks is None or type(order) is not Tensor or type(ranks) is not Tensor:
        return False
    is_alike = order.dtype is ranks.dtype is torch.int64 and order.ndim == 1 and order.shape == ranks.shape
    return is_alike and order.device == ranks.device == data.device


def by_rank(data: Tensor, batch_sizes: Tensor, batch: int) -> Layout:
    """Of a packed batch, with its sequences left in their packed order."""
    layout = Layout.packed_by_tensor(data.shape[0], batch_sizes)
    if layout is not None and layout.batch == batch:
        return layout
    return _packed(data, batch_sizes, np.arange(batch, dtype=I64), None)


def _packed(data: Tensor, batch_sizes: Tensor, order: object, ranks: object) -> Layout:
    try:
        return Layout.packed(
            data.shape[0],
            vector("batch_sizes", plain(batch_sizes)),
            optional_vector("sorted_indices", order),
            optional_vector("unsorted_indices", ranks),
        )
    except ValueError as error:
        raise ArgumentError(error) from None
