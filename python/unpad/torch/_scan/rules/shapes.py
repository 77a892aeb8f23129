"""Operations that only move elements, within each sequence's part of a tensor."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..columns import Indices, Shape, concatenated, joined, picked, replaced
from ..graph import Unsupported
from ..rows import MIXES, Operand, Row, aligned, assigned, fitted, lifted_beside
from .arithmetic import masked_fill
from .table import rule


def integers(values: Sequence[Any]) -> Shape:
    """Sizes or axes, which PyTorch takes one by one or as one sequence."""
    is_nested = len(values) == 1 and isinstance(values[0], tuple | list)
    return tuple(map(operator.index, values[0] if is_nested else values))


def _shifted(axis: int | None, dim: int, by: int) -> int | None:
    """Where `axis` is once axes have been added or removed at `dim`."""
    return axis + by if axis is not None and axis >= dim else axis


@rule("view", shares=True)
def view(input: Row, *sizes: Any, size: Shape = ()) -> Row:
    shape, count = list(integers(sizes or size)), prod(input.shape)
    if -1 in shape:
        shape[shape.index(-1)] = count // -prod(shape)
    if prod(shape) != count or min(shape, default=0) < 0:
        raise Unsupported("changes the number of elements")
    if input.axis is None:
        return input.shaped(tuple(shape), None)
    batch_size, before = input.graph.batch_size, prod(input.own[: input.axis])
    for axis, length in enumerate(shape):
        if length % batch_size == 0 and prod(shape[:axis]) == before:
            shape[axis] //= batch_size
            return input.shaped(tuple(shape), axis)
    raise Unsupported(MIXES)


@rule("reshape", shares=True)
def reshape(input: Row, *sizes: Any, shape: Shape = ()) -> Row:
    """Whether it is a view depends on strides, which are not traced."""
    row = view(input, *sizes, size=shape)
    return row.like(row.node)


rule("torch.numel")(lambda input: prod(input.shape))
rule("view_as", shares=True)(lambda input, other: _as(view, "view", input, other))
rule("reshape_as", shares=True)(lambda input, other: _as(reshape, "reshape", input, other))


def _as(own: Any, name: str, input: Row | Tensor, other: Row | Tensor) -> Any:
    return own(input, other.shape) if isinstance(input, Row) else getattr(input, name)(other.shape)


@rule("flatten", shares=True)
def flatten(input: Row, start_dim: int = 0, end_dim: int = -1) -> Row:
    shape, start, end = input.shape, input.dim(start_dim), input.dim(end_dim) + 1
    return reshape(input, *shape[:start], prod(shape[start:end]), *shape[end:])


@rule("unflatten", shares=True)
def unflatten(input: Row, dim: int, sizes: Shape) -> Row:
    shape, dim = input.shape, input.dim(dim)
    return view(input, *shape[:dim], *sizes, *shape[dim + 1 :])


@rule("unsqueeze", shares=True)
def unsqueeze(input: Row, dim: int) -> Row:
    dim = input.dim(dim, 1)
    return input.shaped((*input.own[:dim], 1, *input.own[dim:]), _shifted(input.axis, dim, 1))


@rule("squeeze", shares=True)
def squeeze(input: Row, *dims: Any, dim: Any = None) -> Row:
    dims = dims if dim is None else (dim,)
    chosen = set(map(input.dim, integers(dims))) if dims else range(input.ndim)
    kept = [index for index, size in enumerate(input.shape) if size != 1 or index not in chosen]
    return input.shaped(tuple(input.own[index] for index in kept), _place(input.axis, kept))


def _place(axis: int | None, order: Sequence[int]) -> int | None:
    return None if axis is None else order.index(axis)


@rule("permute", shares=True)
def permute(input: Row, *order: Any, dims: Shape = ()) -> Row:
    order = tuple(map(input.dim, integers(order or dims)))
    return input.moved(_place(input.axis, order), np.transpose, order)


@rule("transpose", "swapaxes", "swapdims", shares=True)
def transpose(input: Row, dim0: int, dim1: int) -> Row:
    order = list(range(input.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(input, order)


@rule("movedim", "moveaxis", shares=True)
def movedim(input: Row, source: int, destination: int) -> Row:
    order = list(range(input.ndim))
    order.insert(input.dim(destination), order.pop(source))
    return permute(input, order)


rule("t", "Tensor.T", shares=True)(lambda input: permute(input, list(range(input.ndim))[::-1]))
rule("Tensor.mT", shares=True)(lambda input: transpose(input, -1, -2))


def _cut(array: Indices, dim: int, start: int, end: int) -> Indices:
    return array[(slice(None),) * dim + (slice(start, end),)]


@rule("narrow", shares=True)
def narrow(input: Row, dim: int, start: int, length: int) -> Row:
    dim = input.own_dim(dim)
    start, length = operator.index(start + input.own[dim] if start < 0 else start), operator.index(length)
    if not 0 <= start <= start + length <= input.own[dim]:
        raise Unsupported("is out of range")
    return input.moved(input.axis, _cut, dim, start, start + length)


@rule("select", shares=True)
def take(input: Row, dim: int, index: int) -> Row:
    dim = input.own_dim(dim)
    return input.moved(_shifted(input.axis, dim, -1), np.take, operator.index(index), dim)


@rule("unbind", shares=True)
def unbind(input: Row, dim: int = 0) -> tuple[Row, ...]:
    return tuple(take(input, dim, index) for index in range(input.shape[dim]))


@rule("split", "split_with_sizes", "unsafe_split", shares=True)
def split(input: Row, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Row, ...]:
    dim, sizes = input.own_dim(dim), split_size_or_sections
    length = input.own[dim]
    ends = list(accumulate(sizes)) if isinstance(sizes, tuple | list) else [*range(sizes, length, sizes), length]  # type: ignore[arg-type]
    if ends[-1] != length:
        raise Unsupported("has sizes that do not add up")
    return tuple([input.moved(input.axis, _cut, dim, start, end) for start, end in zip([0, *ends], ends, strict=False)])


@rule("chunk", "unsafe_chunk", shares=True)
def chunk(input: Row, chunks: int, dim: int = 0) -> tuple[Row, ...]:
    return split(input, -(-input.own[dim] // chunks), dim)


@rule("tensor_split", shares=True)
def tensor_split(input: Row, indices_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Row, ...]:
    parts = np.array_split(np.empty(input.own[dim]), indices_or_sections)
    return split(input, list(map(len, parts)), dim)


def _known(indices: object) -> Shape:
    """A list or a vector of indices that is the same at every step."""
    if isinstance(indices, Tensor) and indices.dtype is torch.uint8:
        indices = indices.bool()
    values = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
    if not isinstance(values, list | tuple | range) or not all(type(value) in (int, bool) for value in values):
        raise Unsupported("has indices that are values of the step, or have several axes")
    return tuple(np.flatnonzero(values).tolist() if values and type(values[0]) is bool else values)


@rule("index_select")
def index_select(input: Row, dim: int, index: object) -> Row:
    indices = _known(index)
    return input.moved(input.axis, np.take, indices, input.own_dim(dim))


def _index(array: Indices, items: tuple[Any, ...]) -> Indices:
    """Each item is None, an integer, a range or a tuple of indices, and applies to its own axis alone."""
    dim = 0
    for item in items:
        array = np.expand_dims(array, dim) if item is None else np.take(array, np.array(item, np.int64), dim)
        dim += type(item) is not int
    return array


def _indexed(input: Row, index: Any) -> tuple[Row, bool]:
    """`input[index]`, and whether PyTorch makes it a view."""
    written = index if type(index) is tuple else (index,)
    skipped = input.ndim - sum(item is not None and item is not Ellipsis for item in written)
    if not any(item is Ellipsis for item in written):
        written = (*written, Ellipsis)
    shape, items, axis, dim, lists = input.shape, list[Any](), None, 0, 0
    for item in (each for part in written for each in ([slice(None)] * skipped if part is Ellipsis else [part])):
        if item is None:
            items.append(None)
            continue
        if dim == input.axis:
            if not isinstance(item, slice) or range(shape[dim])[item] != range(shape[dim]):
                raise Unsupported(MIXES)
            axis = sum(type(earlier) is not int for earlier in items)
            items.append(range(input.own[dim]))
        elif isinstance(item, slice) or (isinstance(item, int | np.integer) and not isinstance(item, bool)):
            items.append(range(shape[dim])[item])
        else:
            items.append(_known(item))
            lists += 1
        dim += 1
    if lists > 1:
        raise Unsupported("has several lists of indices")
    return input.moved(axis, _index, tuple(items)), not lists


@rule("__getitem__", shares=True)
def getitem(input: Row | Tensor, index: Any) -> Row:
    if isinstance(input, Tensor):
        raise Unsupported("has indices that are values of the step")
    row, is_view = _indexed(input, index)
    return row if is_view else row.like(row.node)


def with_columns(whole: Row, part: Row, value: Row) -> Row:
    """`whole`, with `value` in place of its view `part`."""
    graph, picks = whole.graph, part.picks
    assert picks is not None
    both = graph.add("concat", None, (whole.node, value.node), whole.width + value.width)
    return whole.like(picked(graph, both, replaced(whole.width, picks)))


@rule("__setitem__")
def setitem(input: Row, index: Any, value: Operand) -> Row:
    is_mask = isinstance(index, Row | Tensor) and index.dtype is torch.bool and index.shape == input.shape
    if is_mask and not (isinstance(value, Row | Tensor) and value.ndim):
        return masked_fill(input, index, value)
    part = _indexed(input, index)[0]
    return with_columns(input, part, assigned(value, part))


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Row | Tensor], dim: int = 0) -> Row:
    first = next(part for part in tensors if isinstance(part, Row))
    first = next((part for part in tensors if isinstance(part, Row) and part.axis is not None), first)
    graph, dim, dtype = first.graph, first.own_dim(dim), first.dtype
    rows = []
    for part in tensors:
        dtype = dtype if part.dtype is dtype else torch.promote_types(dtype, part.dtype)
        shape, expected = tuple(part.shape), first.shape
        if shape[:dim] + shape[dim + 1 :] != expected[:dim] + expected[dim + 1 :]:
            raise Unsupported("joins tensors whose shapes do not fit")
        if shape[dim]:
            rows.append(part if isinstance(part, Row) else lifted_beside(part, first))
            if rows[-1].axis != first.axis:
                raise Unsupported(MIXES)
    own = (*first.own[:dim], sum([row.own[dim] for row in rows]), *first.own[dim + 1 :])
    node = concatenated(graph, tuple([row.node for row in rows]), prod(own))
    if prod(own[:dim]) > 1:
        node = picked(graph, node, joined(tuple([row.own for row in rows]), dim))
    return Row(graph, node, own, first.axis, dtype)


rule("hstack")(lambda tensors: cat(tensors, int(tensors[0].ndim > 1)))


@rule("stack")
def stack(tensors: Sequence[Row | Tensor], dim: int = 0) -> Row:
    return cat([unsqueeze(part, dim) if isinstance(part, Row) else part.unsqueeze(dim) for part in tensors], dim)


@rule("expand", "broadcast_to", shares=True)
def expand(input: Row, *sizes: Any, size: Shape = ()) -> Row:
    shape = integers(sizes or size)
    added = len(shape) - input.ndim
    own = [input.shape[dim - added] if length == -1 else length for dim, length in enumerate(shape)]
    if np.broadcast_shapes(input.shape, own) != tuple(own):
        raise Unsupported("has sizes that do not fit")
    axis = _shifted(input.axis, 0, added)
    if axis is not None:
        own[axis] //= input.graph.batch_size
    like = Row(input.graph, -1, tuple(own), axis, input.dtype)
    return input.shaped(like.own, axis) if like.width == input.width else like.like(fitted(input, like))


rule("expand_as", shares=True)(lambda input, other: _as(expand, "expand", input, other))


@rule("broadcast_tensors", viewed=lambda *tensors: tensors)
def broadcast_tensors(*tensors: Row | Tensor) -> tuple[Row, ...]:
    return tuple(row.like(row.node, tensor.dtype) for row, tensor in zip(aligned(*tensors), tensors, strict=True))


@rule("repeat", "tile")
def repeat(input: Row, *counts: Any, dims: Shape = ()) -> Row:
    counts = integers(counts or dims)
    counts = (1,) * (input.ndim - len(counts)) + counts
    axis = _shifted(input.axis, 0, len(counts) - input.ndim)
    if axis is not None and counts[axis] != 1:
        raise Unsupported(MIXES)
    return input.moved(axis, np.tile, counts)


@rule("repeat_interleave")
def repeat_interleave(input: Row, repeats: int | Tensor, dim: int, *, output_size: int | None = None) -> Row:
    dim = input.own_dim(dim)
    if isinstance(repeats, int) and dim == input.ndim - 1:
        return flatten(expand(unsqueeze(input, -1), *input.shape, repeats), -2)
    return input.moved(input.axis, np.repeat, repeats if isinstance(repeats, int) else _known(repeats), dim)


@rule("flip")
def flip(input: Row, *axes: Any, dims: Any = None) -> Row:
    return input.moved(input.axis, np.flip, tuple(map(input.own_dim, integers(axes or (dims,)))))


@rule("roll")
def roll(input: Row, shifts: Any, dims: Any) -> Row:
    return input.moved(input.axis, np.roll, integers((shifts,)), tuple(map(input.own_dim, integers((dims,)))))


@rule("pad")
def pad(input: Row, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Row:
    if mode != "constant":
        raise Unsupported("does more than add a constant")
    for dim, sides in zip(range(input.ndim - 1, -1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        if min(sides) < 0:
            start, end = (max(0, -size) for size in sides)
            input = narrow(input, dim, start, input.own[dim] - start - end)
        if max(sides) > 0:
            owns = [(*input.own[:dim], max(0, size), *input.own[dim + 1 :]) for size in sides]
            left, right = [Row(input.graph, -1, own, input.axis, input.dtype) for own in owns]
            left, right = [assigned(value or 0, side) if side.width else side for side in (left, right)]
            input = cat([left, input, right], dim)
    return input
