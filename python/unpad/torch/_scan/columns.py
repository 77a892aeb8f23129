"""Moves of the columns within a row. NumPy works each one out once, on the columns' indices."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Unsupported

Shape: TypeAlias = tuple[int, ...]
Indices: TypeAlias = NDArray[np.int64]
Picks: TypeAlias = tuple[tuple[int, int], ...] | bytes
"""Columns of a row: a few runs, each as its start and width, or else the bytes of their indices."""

_FEW_RUNS = 4
_LONG_RUN = 8
"""A shorter run is copied faster column by column."""
_MOST_RUNS = 256


def _picks(indices: Indices) -> Picks:
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    if len(starts) > max(_FEW_RUNS, min(len(indices) // _LONG_RUN, _MOST_RUNS)):
        return indices.tobytes()
    return tuple(zip(indices[starts].tolist(), np.diff(starts, append=len(indices)).tolist(), strict=True))


def indices_of(picks: Picks) -> Indices:
    if isinstance(picks, bytes):
        return np.frombuffer(picks, np.int64)
    return np.array([column for start, width in picks for column in range(start, start + width)], np.int64)


@lru_cache(1024)
def plan(shape: Shape, move: Callable[..., Indices], *arguments: Hashable) -> tuple[Picks, Shape]:
    """The columns and the shape of `move(array, *arguments)`, for a row-major array of `shape`."""
    moved = np.asarray(move(np.arange(prod(shape), dtype=np.int64).reshape(shape), *arguments))
    return _picks(moved.ravel()), moved.shape


@lru_cache(256)
def joined(shapes: tuple[Shape, ...], axis: int) -> Picks:
    """The columns of arrays that are concatenated along `axis`, among those of the arrays side by side."""
    ends = np.cumsum([prod(shape) for shape in shapes])
    parts = [np.arange(end - prod(shape), end).reshape(shape) for shape, end in zip(shapes, ends, strict=True)]
    return _picks(np.concatenate(parts, axis).ravel().astype(np.int64))


@lru_cache(256)
def replaced(width: int, picks: Picks) -> Picks:
    """The columns of a row whose `picks` have new values, among those of the row and the new values side by side."""
    columns, targets = np.arange(width, dtype=np.int64), indices_of(picks)
    if len(np.unique(targets)) < len(targets):
        raise Unsupported("writes to a view whose elements overlap")
    columns[targets] = width + np.arange(len(targets))
    return _picks(columns)


def concatenated(graph: Graph, parts: tuple[int, ...], width: int) -> int:
    return parts[0] if len(parts) == 1 else graph.add("concat", None, parts, width)


def picked(graph: Graph, node: int, picks: Picks) -> int:
    """The value that is these columns of `node`. No value is empty, so that of no columns is -1."""
    if isinstance(picks, bytes):
        return graph.add("gather", picks, (node,), len(picks) // 8)
    if not picks:
        return -1
    whole = graph.nodes[node][3]
    if len(picks) == 1:
        ((start, width),) = picks
        return node if width == whole else graph.add("slice", start, (node,), width)
    parts = [node if width == whole else graph.add("slice", start, (node,), width) for start, width in picks]
    return graph.add("concat", None, tuple(parts), sum(run[1] for run in picks))
