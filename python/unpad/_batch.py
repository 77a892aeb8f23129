"""The forms that a batch comes in, and how each becomes an array and a layout."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import I64, Array, as_array, optional_vector, vector
from ._arrays import mask as marks
from ._native import Layout


@dataclass(frozen=True, eq=False, init=False)
class Ragged:
    """Sequences laid end to end: sequence `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is `[tokens, ...]`. `offsets` is `[batch + 1]`, starts at 0, never decreases and ends at `tokens`.
    """

    values: Array
    offsets: NDArray[np.int64]

    def __init__(self, values: Any, offsets: Any) -> None:
        object.__setattr__(self, "values", as_array("values", values))
        object.__setattr__(self, "offsets", vector("offsets", offsets))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """`[batch]`"""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets[1:])

    def __getitem__(self, index: int) -> Array:
        """A view of one sequence."""
        index = operator.index(index)
        return self.values[self.offsets[:-1][index] : self.offsets[1:][index]]

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start:end] for start, end in pairwise(self.offsets.tolist()))


class PackedSequence(NamedTuple):
    """PyTorch's packed form: step 0 of every sequence, then step 1 of those still running, and so on."""

    data: Array
    """`[tokens, ...]`, each step's rows longest sequence first."""
    batch_sizes: NDArray[np.int64]
    """`[steps]`: the rows of each step."""
    sorted_indices: NDArray[np.int64] | None = None
    """`[batch]`: the caller's index of the k-th longest sequence. None if the batch came sorted."""
    unsorted_indices: NDArray[np.int64] | None = None
    """`[batch]`: the inverse of `sorted_indices`."""


class Batch(NamedTuple):
    """A batch in any form, taken apart."""

    values: Array
    """`[time, batch, ...]`, `[batch, time, ...]` or `[tokens, ...]`, as `layout` says."""
    layout: Layout
    rebuild: Callable[[Array], Any]
    """Puts other values, with the same rows, into the form that the batch came in."""
    unbatched: bool = False


def _same(values: Array) -> Array:
    return values


def _rows(name: str, values: Array) -> int:
    if values.ndim == 0:
        raise ValueError(f"{name} is a scalar, but needs an axis of rows.")
    return len(values)


def is_packed(x: Any) -> bool:
    """Whether `x` is a PackedSequence, ours or PyTorch's."""
    return isinstance(x, tuple) and hasattr(x, "batch_sizes")


def open_ragged(x: Ragged) -> Batch:
    layout = Layout.ragged(_rows("values", x.values), x.offsets)
    return Batch(x.values, layout, lambda values: Ragged(values, x.offsets))


def open_packed(x: Any) -> Batch:
    data = as_array("data", x.data)
    indices = (
        vector("batch_sizes", x.batch_sizes),
        optional_vector("sorted_indices", x.sorted_indices),
        optional_vector("unsorted_indices", x.unsorted_indices),
    )
    return Batch(data, Layout.packed(_rows("data", data), *indices), lambda values: PackedSequence(values, *indices))


def open_list(sequences: Any, empty: Array) -> Batch:
    """Joins `[time, ...]` arrays end to end. `empty` has no rows, and stands in if no sequence has any."""
    arrays = [as_array(f"sequence {index}", sequence) for index, sequence in enumerate(sequences)]
    offsets = np.fromiter(accumulate((_rows(f"sequence {i}", array) for i, array in enumerate(arrays)), initial=0), I64)
    # A bare [] says nothing of the rows' shape or type.
    shaped = [(index, array) for index, array in enumerate(arrays) if array.shape != (0,)]
    for index, array in shaped:
        if array.shape[1:] != shaped[0][1].shape[1:]:
            raise ValueError(
                f"sequence {index} has shape {list(array.shape)}, but sequence {shaped[0][0]} has "
                f"{list(shaped[0][1].shape)}: they may only differ in their first axis."
            )
    # A sequence with no rows, such as np.zeros((0, features)), must not widen the type of the others.
    filled = [array for _, array in shaped if len(array)] or [array for _, array in shaped]
    values = np.concatenate(filled) if filled else empty
    return Batch(values, Layout.ragged(len(values), offsets), lambda values: list(Ragged(values, offsets)))


def check_mask(shape: Sequence[int], expected: Sequence[int], lengths: object) -> None:
    """`shape` is the mask's, and `expected` the input's axes of time and batch."""
    if lengths is not None:
        raise ValueError("both mask and lengths are given, but each says which steps are real. Pass one of them.")
    if list(shape) != list(expected):
        way_out = " Transpose it." if list(shape)[::-1] == list(expected) else ""
        raise ValueError(
            f"mask has shape {list(shape)}, but must be {list(expected)}: the input's, without its features.{way_out}"
        )


def real_steps(mask: Any, shape: Sequence[int], lengths: object) -> NDArray[np.bool_]:
    """The argument `mask` of a call on an input whose axes of time and batch are `shape`."""
    mask = as_array("mask", mask)
    check_mask(mask.shape, shape, lengths)
    # An attention mask that is added to scores has 0 where a step is real, and would be read inside out.
    if mask.dtype.kind in "if" and not (mask >= 0).all():
        raise ValueError(f"mask holds {mask.min()}, but must be true or 1 where a step is real, and 0 elsewhere.")
    return marks("mask", mask)


def padded_layout(shape: Sequence[int], lengths: Any, batch_first: bool, mask: Any = None) -> Layout:
    """That of a padded array, whose `shape` has at least two axes."""
    if mask is None:
        return Layout.padded(shape[0], shape[1], batch_first, optional_vector("lengths", lengths))
    return Layout.masked(real_steps(mask, shape[:2], lengths), batch_first)


def open_padded(values: Array, lengths: Any, batch_first: bool, mask: Any = None) -> Batch:
    """`values` has at least two axes."""
    return Batch(values, padded_layout(values.shape, lengths, batch_first, mask), _same)


def refuse_lengths(form: str, lengths: object, mask: object) -> None:
    """For a batch in a `form` that has lengths of its own."""
    if lengths is not None:
        raise ValueError(f"lengths is given, but a {form} has its own. It is for padded arrays.")
    if mask is not None:
        raise ValueError(f"mask is given, but a {form} has no padding. It is for padded arrays.")


def _open_unbatched(values: Array, lengths: Any, mask: Any) -> Batch:
    mask = None if mask is None else real_steps(mask, values.shape[:1], lengths)[:, None]
    if lengths is not None and len(lengths := np.atleast_1d(as_array("lengths", lengths))) != 1:
        raise ValueError(
            f"lengths has {len(lengths)} entries, but an input of shape {list(values.shape)} is one sequence. "
            "For sequences laid end to end, pass unpad.Ragged(values, offsets)."
        )
    values = values[:, None]
    return Batch(values, padded_layout(values.shape, lengths, False, mask), lambda output: output[:, 0], unbatched=True)


def _rank(x: Any) -> int:
    """The axes of nested lists, judged by their first elements."""
    return 1 + (_rank(x[0]) if x else 0) if isinstance(x, list | tuple) else np.ndim(x)


def _holds_sequences(x: Any, row_rank: int) -> bool:
    """Whether `x` is a list of sequences, rather than one sequence as a list of rows."""
    if not isinstance(x, list | tuple) or is_packed(x):
        return False
    return not x or _rank(x[0]) > row_rank or (_rank(x[0]) > 0 and len(x[0]) == 0)


def open_batch(
    x: Any, lengths: Any, batch_first: bool | None, own_batch_first: bool, empty: Array, mask: Any = None
) -> Batch:
    """Takes apart a layer's input, whose rows have the shape of those of `empty`, which has none."""
    row_rank = empty.ndim - 1
    if type(x) is not np.ndarray:
        listed = _holds_sequences(x, row_rank)
        # Nested lists are a padded array if the arguments describe one.
        is_described = lengths is not None or mask is not None or batch_first is False
        if listed and x and isinstance(x[0], list | tuple) and is_described:
            listed = False
        if listed or isinstance(x, Ragged) or is_packed(x):
            form = "list of sequences" if listed else type(x).__name__
            refuse_lengths(form, lengths, mask)
            if batch_first is not None and not (listed and batch_first):
                raise ValueError(f"batch_first is {batch_first}, but a {form} has no padded axes to order.")
            return open_list(x, empty) if listed else open_ragged(x) if isinstance(x, Ragged) else open_packed(x)
        x = as_array("the input", x)
    if x.dtype.hasobject and x.ndim == 1:
        raise TypeError("the input holds Python objects. If they are sequences, pass them as a list: list(x).")
    if x.ndim == row_rank + 2:
        return open_padded(x, lengths, own_batch_first if batch_first is None else bool(batch_first), mask)
    if x.ndim == row_rank + 1 and x.shape[1:] == empty.shape[1:]:
        return _open_unbatched(x, lengths, mask)
    features = "".join(f", {size}" for size in empty.shape[1:])
    raise ValueError(f"the input has shape {list(x.shape)}, but must be [time, batch{features}] or [time{features}].")
