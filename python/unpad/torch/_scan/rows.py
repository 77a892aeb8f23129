"""A tensor of a step as a value of the program, and PyTorch's broadcasting and promotion between such."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from math import prod
from numbers import Real
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .columns import Indices, Picks, Shape, picked, plan
from .graph import EXACT_IN_FLOAT32, Graph, Unsupported

Operand: TypeAlias = "Row | Tensor | float"
_Kind: TypeAlias = tuple[Shape | None, int | None, torch.dtype]
"""An operand's shape, or None for a number; its batch axis; its dtype."""

MIXES = "mixes the sequences of the batch"
COMPARISONS = {"less", "less_equal", "equal"}
_CHOICES = {"abs", "sign", "floor", "round", "relu", "max", "min", "at_least", "at_most", "select"}
_RING = {"add", "sub", "mul", "neg"}


class Row:
    """The columns of `node` are one sequence's elements of a tensor, row-major.

    `own` is the shape that the tensor would have in a batch of one. Its `axis` grows with the batch, whose sequences
    follow each other along it. Without an `axis` all sequences share the tensor, as they always do in a batch of one.
    """

    __slots__ = ("axis", "dtype", "graph", "node", "own", "picks", "width")

    def __init__(self, graph: Graph, node: int, own: Shape, axis: int | None, dtype: torch.dtype) -> None:
        self.graph = graph
        self.node = node
        self.own = own
        self.axis = axis
        self.dtype = dtype
        self.width = prod(own)
        self.picks: Picks | None = None
        """If it is what PyTorch makes as a view: which columns of the viewed row it has."""

    @property
    def shape(self) -> Shape:
        own, axis = self.own, self.axis
        return own if axis is None else (*own[:axis], own[axis] * self.graph.batch_size, *own[axis + 1 :])

    @property
    def ndim(self) -> int:
        return len(self.own)

    def dim(self, dim: int, extra: int = 0) -> int:
        """`dim` counted from the front, among `extra` more axes than there are."""
        return range(len(self.own) + extra)[dim]

    def own_dim(self, dim: int) -> int:
        """The same for an axis that is to be cut, joined or reduced."""
        dim = self.dim(dim)
        if dim == self.axis:
            raise Unsupported(MIXES)
        return dim

    def like(self, node: int, dtype: torch.dtype | None = None) -> "Row":
        return Row(self.graph, node, self.own, self.axis, dtype or self.dtype)

    def then(self, op: str, argument: object = None) -> "Row":
        return self.like(self.graph.add(op, argument, (self.node,), self.width))

    def full(self, value: float) -> "Row":
        return self.like(self.graph.number(value, self.width))

    def shaped(self, own: Shape, axis: int | None) -> "Row":
        """A view of the same columns."""
        row = Row(self.graph, self.node, own, axis, self.dtype)
        row.picks = ((0, self.width),)
        return row

    def moved(self, axis: int | None, move: Callable[..., Indices], *arguments: Hashable) -> "Row":
        """A view that is NumPy's `move(array, *arguments)`, after which the batch lies along `axis`."""
        picks, own = plan(self.own, move, *arguments)
        row = Row(self.graph, picked(self.graph, self.node, picks), own, axis, self.dtype)
        row.picks = picks
        return row

    def __add__(self, other: Operand) -> "Row":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Row":
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Row":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Row":
        return apply("div", self, other)

    def __rsub__(self, other: float) -> "Row":
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> "Row":
        return apply("div", other, self)

    def __neg__(self) -> "Row":
        return apply("neg", self)

    def __lt__(self, other: Operand) -> "Row":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Row":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Row":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Row":
        return apply("less_equal", other, self)

    def __bool__(self) -> bool:
        raise Unsupported("branches on a value")


def _kind(operand: Operand) -> _Kind:
    if type(operand) is Row:
        return operand.shape, operand.axis, operand.dtype
    if isinstance(operand, Tensor):
        return operand.shape, None, operand.dtype
    if isinstance(operand, bool | np.bool_):
        return None, None, torch.bool
    if not isinstance(operand, Real):
        raise Unsupported(f"has an operand of type {type(operand).__name__}")
    return None, None, torch.int64 if isinstance(operand, int | np.integer) else torch.get_default_dtype()


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def _promoted(kinds: Sequence[_Kind]) -> torch.dtype:
    """Tensors of no axes, and then numbers, only count if they are of a higher category."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for shape, _, dtype in kinds:
        if dtype.is_complex:
            raise Unsupported("is of complex numbers")
        ranks[2 if shape is None else int(not shape)].append(dtype)
    return max((reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes), key=_category)


@lru_cache(1024)
def _broadcast(batch_size: int, *kinds: _Kind) -> tuple[Shape, int | None, torch.dtype]:
    own = list(np.broadcast_shapes(*(shape for shape, _, _ in kinds if shape is not None)))
    axes = {axis + len(own) - len(shape or ()) for shape, axis, _ in kinds if axis is not None}
    if len(axes) > 1:
        raise Unsupported(MIXES)
    axis = next(iter(axes), None)
    if axis is not None:
        own[axis] //= batch_size
    return tuple(own), axis, _promoted(kinds)


def common(operands: Sequence[Operand]) -> Row:
    """A row with the shape and dtype that `operands` have together. Its node means nothing."""
    first, is_uniform = None, True
    for operand in operands:
        if type(operand) is not Row:
            is_uniform = is_uniform and (type(operand) is float or type(operand) is int)
        elif first is None:
            first = operand
        elif operand.own != first.own or operand.axis != first.axis or operand.dtype is not first.dtype:
            is_uniform = False
    if first is None:
        raise Unsupported("has a value of the step where it takes a number")
    if is_uniform and first.dtype.is_floating_point:
        return first
    like = Row(first.graph, -1, *_broadcast(first.graph.batch_size, *map(_kind, operands)))
    first.graph.is_wide |= like.dtype is torch.float64
    return like


def lifted(graph: Graph, tensor: Tensor, axis: int | None) -> Row:
    """A closed-over tensor whose `axis` meets the batch. There it has one entry for all, or some for each sequence."""
    graph.admit(tensor)
    own = tuple(tensor.shape)
    if axis is None:
        return Row(graph, graph.vector(tensor), own, None, tensor.dtype)
    if own[axis] == 1:
        return Row(graph, graph.for_each_sequence(tensor.reshape(1, -1)), own, None, tensor.dtype)
    rows = tensor
    if len(own) != 2 or axis != 0 or own[0] != graph.batch_size:
        rows = tensor.unflatten(axis, (graph.batch_size, -1)).movedim(axis, 0).reshape(graph.batch_size, -1)  # type: ignore[no-untyped-call]
    own = (*own[:axis], own[axis] // graph.batch_size, *own[axis + 1 :])
    return Row(graph, graph.for_each_sequence(rows), own, axis, tensor.dtype)


def lifted_beside(tensor: Tensor, like: Row) -> Row:
    """A closed-over tensor whose last axes meet those of `like`."""
    graph, missing = like.graph, like.ndim - tensor.ndim
    if graph.batch_size == 1 and not missing and tensor.ndim > 1:
        graph.admit(tensor)
        return Row(graph, graph.for_each_sequence(tensor.reshape(1, -1)), tuple(tensor.shape), None, tensor.dtype)
    return lifted(graph, tensor, None if like.axis is None or like.axis < missing else like.axis - missing)


def likely_axis(graph: Graph, shape: Sequence[int]) -> int | None:
    """The batch axis of a tensor that has not met the batch yet. A wrong guess is found out when it does."""
    return shape.index(graph.batch_size) if graph.batch_size > 1 and graph.batch_size in shape else None


@lru_cache(1024)
def _is_spread(own: Shape, target: Shape) -> bool:
    """Whether broadcasting only repeats each element in place."""
    own = (1,) * (len(target) - len(own)) + own
    end = max((dim + 1 for dim, size in enumerate(own) if size != 1), default=0)
    return own[:end] == target[:end]


def fitted(operand: Operand, like: Row) -> int:
    """The value that is `operand`, broadcast to the shape of `like`."""
    if type(operand) is not Row:
        if not isinstance(operand, Tensor):
            if not like.dtype.is_floating_point and abs(operand) >= EXACT_IN_FLOAT32:  # type: ignore[arg-type]
                like.graph.is_wide = True
            return like.graph.number(operand, like.width)  # type: ignore[arg-type]
        operand = lifted_beside(operand, like)
    if operand.axis is None and like.axis is not None:
        dim = like.axis - like.ndim + operand.ndim
        if dim >= 0 and operand.own[dim] != 1:
            raise Unsupported(MIXES)
    if operand.width == like.width:
        return operand.node
    if _is_spread(operand.own, like.own):
        return like.graph.add("spread", None, (operand.node,), like.width)
    return operand.moved(None, np.broadcast_to, like.own).node


def aligned(*operands: Operand) -> list[Row]:
    """`operands` as rows of one shape and dtype."""
    like = common(operands)
    return [like.like(fitted(operand, like)) for operand in operands]


def assigned(operand: Operand, target: Row) -> Row:
    """`operand` with the shape and dtype of `target`, as an operation in place leaves it."""
    like = common((target, operand))
    if like.own[like.ndim - target.ndim :] != target.own or like.width != target.width:
        raise Unsupported("does not fit the tensor that it writes to")
    if like.axis != (None if target.axis is None else target.axis + like.ndim - target.ndim):
        raise Unsupported(MIXES)
    return cast(target.like(fitted(operand, like), _kind(operand)[2]), target.dtype, not isinstance(operand, Real))


def cast(row: Row, dtype: torch.dtype, may_round: bool = True) -> Row:
    """Programs never round to a narrower type, so only that to the type of a state or an input is let pass."""
    if dtype is row.dtype:
        return row
    if dtype is torch.bool:
        return apply("equal", apply("equal", row, 0), False)
    loses = may_round and torch.promote_types(row.dtype, dtype) is not dtype and dtype not in row.graph.port_dtypes
    if loses or dtype.is_complex or _category(dtype) < _category(row.dtype):
        raise Unsupported(f"converts {row.dtype} to {dtype}")
    return row.like(row.node, dtype)


@lru_cache(256)
def _rounded(number: float, dtype: torch.dtype) -> float:
    """PyTorch finds a float32 0.1 equal to 0.1, and so must a program that computes in a wider type."""
    return torch.tensor(number, dtype=dtype, device="cpu").item()


def apply(function: str, *operands: Operand) -> Row:
    """One of the program's functions of each column."""
    first, last = operands[0], operands[-1]
    if type(first) is Row and len(operands) < 3 and first.dtype.is_floating_point and function not in COMPARISONS:
        # The usual cases, in a third of the time.
        graph, own, axis, dtype, other = first.graph, first.own, first.axis, first.dtype, None
        if type(last) is Row:
            other = last.node if last.own == own and last.axis == axis and last.dtype is dtype else None
        elif type(last) is float or type(last) is int:
            other = graph.number(last, first.width)
        if other is not None:
            nodes = (first.node, other)[: len(operands)]
            return Row(graph, graph.add("apply", function, nodes, first.width), own, axis, dtype)
    like = common(operands)
    graph, dtype = like.graph, like.dtype
    if function in COMPARISONS:
        operands = tuple([_rounded(each, dtype) if isinstance(each, float) else each for each in operands])
        dtype = torch.bool
    elif dtype.is_floating_point or function in _CHOICES:
        pass
    elif function not in _RING:
        dtype = torch.get_default_dtype()
    elif dtype is torch.bool and function in ("add", "mul"):
        function = "max" if function == "add" else "mul"
    elif dtype in (torch.int32, torch.int64):
        graph.is_wide = True
    else:
        raise Unsupported(f"does arithmetic in {dtype}")
    node = graph.add("apply", function, tuple([fitted(operand, like) for operand in operands]), like.width)
    return Row(graph, node, like.own, like.axis, dtype)


def select(condition: Operand, then: Operand, otherwise: Operand) -> Row:
    return apply("select", condition, then, otherwise)
