"""Conversions among the four forms of a batch, and PyTorch's six packing functions, which are special cases."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, as_array
from ._batch import (
    Batch,
    PackedSequence,
    Ragged,
    is_packed,
    open_list,
    open_packed,
    open_padded,
    open_ragged,
    refuse_lengths,
)
from ._elements import as_padding, moved


def _open(batch: Any, lengths: Any, batch_first: bool, mask: Any = None) -> Batch:
    """Takes apart a batch in any form. With `lengths` or a `mask`, nested lists are a padded array."""
    if isinstance(batch, Ragged) or is_packed(batch):
        refuse_lengths(type(batch).__name__, lengths, mask)
        return open_ragged(batch) if isinstance(batch, Ragged) else open_packed(batch)
    if isinstance(batch, list | tuple) and lengths is None and mask is None:
        return open_list(batch, as_array("sequence 0", batch[0] if batch else []))
    padded = as_array("the input", batch)
    if padded.ndim < 2:
        raise ValueError(f"the input has shape {list(padded.shape)}, but needs a time axis and a batch axis.")
    return open_padded(padded, lengths, bool(batch_first), mask)


def _open_sequences(sequences: Iterable[Any]) -> Batch:
    """An array counts as the sequences along its first axis, as in PyTorch."""
    return _open(sequences if isinstance(sequences, Ragged | tuple) else list(sequences), None, False)


def _open_packed(name: str, sequence: Any) -> Batch:
    if not is_packed(sequence):
        raise TypeError(f"{name} is of type {type(sequence).__name__}, but must be a PackedSequence.")
    return open_packed(sequence)


def _rearranged(batch: Batch, layout: _native.Layout, padding: Array | None = None, left: bool = False) -> Array:
    def move(words: Array, padding: Array, output: Array) -> None:
        _native.rearrange(words, batch.layout, layout, padding, left, output)

    return moved(batch.values, _native.rearranged_shape(batch.values.shape, batch.layout, layout), move, padding)


def _padded(
    batch: Batch, batch_first: bool, padding_value: Any, total_length: int | None, left: bool = False
) -> tuple[Array, NDArray[np.int64]]:
    if total_length is not None and total_length < 0:
        raise ValueError(f"total_length is {total_length}, but cannot be negative.")
    layout, lengths = _native.padded_layout(batch.layout, bool(batch_first), total_length)
    return _rearranged(batch, layout, as_padding(padding_value, batch.values.dtype), left), lengths


def _ragged(batch: Batch) -> Ragged:
    layout, offsets = _native.ragged_layout(batch.layout)
    return Ragged(_rearranged(batch, layout), offsets)


def _packed(batch: Batch, enforce_sorted: bool) -> PackedSequence:
    layout, batch_sizes, sorted_indices, unsorted_indices = _native.packed_layout(batch.layout, bool(enforce_sorted))
    data = _rearranged(batch, layout)
    # Only the indices can tell of sequences of length 0.
    if enforce_sorted and batch_sizes[:1].sum() == layout.batch:
        return PackedSequence(data, batch_sizes)
    return PackedSequence(data, batch_sizes, sorted_indices, unsorted_indices)


def to_padded(
    batch: Any,
    lengths: Any = None,
    *,
    batch_first: bool = False,
    padding_value: Any = 0.0,
    total_length: int | None = None,
    mask: Any = None,
) -> tuple[Array, NDArray[np.int64]]:
    """A batch in any form as a padded array, and its `[batch]` lengths.

    `batch` is a list of `[time, ...]` arrays, a `Ragged`, a `PackedSequence`, or a padded array with its `lengths`
    or its `mask`, whose real steps move to the front.
    Padded arrays, in and out, are `[time, batch, ...]`, or with `batch_first` `[batch, time, ...]`.
    The result's time axis is `total_length`, or else the longest length.
    """
    return _padded(_open(batch, lengths, batch_first, mask), batch_first, padding_value, total_length)


def to_ragged(batch: Any, lengths: Any = None, *, batch_first: bool = False, mask: Any = None) -> Ragged:
    """A batch in any form, as `to_padded` takes it, with its sequences end to end."""
    return _ragged(_open(batch, lengths, batch_first, mask))


def to_packed(batch: Any, lengths: Any = None, *, batch_first: bool = False, mask: Any = None) -> PackedSequence:
    """A batch in any form, as `to_padded` takes it, packed. The lengths may come in any order."""
    return _packed(_open(batch, lengths, batch_first, mask), enforce_sorted=False)


def to_list(batch: Any, lengths: Any = None, *, batch_first: bool = False, mask: Any = None) -> list[Array]:
    """A batch in any form, as `to_padded` takes it, as one `[time, ...]` array for each sequence."""
    return list(to_ragged(batch, lengths, batch_first=batch_first, mask=mask))


def pack_padded_sequence(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack `input`, `[time, batch, ...]` or with `batch_first` `[batch, time, ...]`. `lengths` may hold zeros.

    With `enforce_sorted`, lengths that ever increase are an error.
    """
    return _packed(_open(as_array("the input", input), lengths, batch_first), enforce_sorted)


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: Any = 0.0, total_length: int | None = None
) -> tuple[Array, NDArray[np.int64]]:
    """A `PackedSequence`, unpad's or PyTorch's, as a padded array and its lengths, both in the caller's order.

    The array is `[time, batch, ...]`, or with `batch_first` `[batch, time, ...]`.
    Its time axis is `total_length`, or else the longest length.
    """
    return _padded(_open_packed("sequence", sequence), batch_first, padding_value, total_length)


def pack_sequence(sequences: Iterable[Any], enforce_sorted: bool = True) -> PackedSequence:
    """Pack `[time, ...]` arrays. With `enforce_sorted`, one that is longer than the one before it is an error."""
    return _packed(_open_sequences(sequences), enforce_sorted)


def unpack_sequence(packed_sequences: Any) -> list[Array]:
    """The `[time, ...]` sequences of a `PackedSequence`, unpad's or PyTorch's, in the caller's order."""
    return list(_ragged(_open_packed("packed_sequences", packed_sequences)))


def pad_sequence(
    sequences: Iterable[Any], batch_first: bool = False, padding_value: Any = 0.0, padding_side: str = "right"
) -> Array:
    """Pad `[time, ...]` arrays to `[longest, batch, ...]`, or with `batch_first` `[batch, longest, ...]`."""
    if padding_side not in ("right", "left"):
        raise ValueError(f"padding_side is {padding_side!r}, but must be 'right' or 'left'.")
    return _padded(_open_sequences(sequences), batch_first, padding_value, None, padding_side == "left")[0]


def unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> list[Array]:
    """The `[length, ...]` sequences of a `[time, batch, ...]` array, or with `batch_first` `[batch, time, ...]`."""
    return to_list(as_array("padded_sequences", padded_sequences), lengths, batch_first=batch_first)
