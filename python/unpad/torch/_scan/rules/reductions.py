"""Reductions and norms along a row or its groups."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..columns import Shape
from ..graph import Unsupported
from ..rows import Operand, Row, aligned, apply, cast, select
from .arithmetic import logical_not, power
from .shapes import integers, movedim, narrow, squeeze, unflatten, view
from .table import rule

_FEW = 8
"""So many slices are added faster than their columns are gathered into groups."""


def _dims(input: Row, dim: Any) -> Shape:
    chosen = () if dim is None else integers((dim,))
    return tuple(sorted(map(input.own_dim, chosen or range(input.ndim))))


def _count(input: Row, dims: Shape) -> int:
    return math.prod([input.own[dim] for dim in dims])


def _reduced(op: str, input: Row, dims: Shape) -> Row:
    """The sum or the largest, with axes of size 1 in place of `dims`."""
    own = tuple([1 if dim in dims else size for dim, size in enumerate(input.own)])
    groups = math.prod(own)
    if groups == input.width:
        return input.like(input.node)
    if op == "sum" and len(dims) == 1 and input.own[dims[0]] <= _FEW and math.prod(own[dims[0] :]) > 1:
        return reduce(Row.__add__, [narrow(input, dims[0], index, 1) for index in range(input.own[dims[0]])])
    order = (*[dim for dim in range(input.ndim) if dim not in dims], *dims)
    node = input.graph.add(op, None, (input.moved(None, np.transpose, order).node,), groups)
    return Row(input.graph, node, own, input.axis, input.dtype)


_sum = partial(_reduced, "sum")
_largest = partial(_reduced, "largest")


def _mean(input: Row, dims: Shape) -> Row:
    return _sum(input, dims) / _count(input, dims)


def _summable(input: Row, dtype: torch.dtype | None) -> Row:
    input.graph.is_wide |= input.dtype is not torch.bool and not input.dtype.is_floating_point
    return cast(input, dtype or (input.dtype if input.dtype.is_floating_point else torch.int64))


def _reduction(compute: Callable[[Row, Shape], Row]) -> Callable[..., Row]:
    """With PyTorch's usual arguments."""

    def reduction(input: Row, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Row:
        dims = _dims(input, dim)
        row = compute(input if dtype is None else cast(input, dtype), dims)
        return row if keepdim else squeeze(row, dims)

    return reduction


def _shift(input: Row, dims: Shape) -> Row:
    """What to subtract so that no exponential overflows."""
    return _largest(input, dims).then("detach")


def _logsumexp(input: Row, dims: Shape) -> Row:
    shift = _shift(input, dims)
    shift = select(apply("abs", shift) < math.inf, shift, 0.0)
    return apply("log", _sum(apply("exp", input - shift), dims)) + shift


def _root(squares: Row, exponent: float) -> Row:
    """With no gradient at 0, as PyTorch's norms."""
    is_zero = apply("equal", squares, 0.0)
    return select(is_zero, 0.0, power(select(is_zero, 1.0, squares), exponent))


def _norm(order: float, input: Row, dims: Shape) -> Row:
    if order == 2:
        return _root(_sum(input * input, dims), 0.5)
    if not order >= 1:
        raise Unsupported(f"is of order {order}")
    sizes = apply("abs", input)
    if order == math.inf:
        return _largest(sizes, dims)
    return _sum(sizes, dims) if order == 1 else _root(_sum(power(sizes, order), dims), 1 / order)


_total = _reduction(lambda input, dims: _sum(_summable(input, None), dims))


@rule("sum")
def total(input: Row, dim: Any = None, *arguments: Any, **options: Any) -> Row:
    shares = input.graph.shares
    if shares is not None and input.axis is not None and input.axis in _dims(input.shaped(input.own, None), dim):
        input = input.shaped(input.own, None).then("apply", "identity")
        shares.add(input.node)
    return _total(input, dim, *arguments, **options)


rule("mean")(_reduction(_mean))
rule("amax")(_reduction(_largest))
rule("amin")(_reduction(lambda input, dims: -_largest(-input, dims)))
rule("logsumexp")(_reduction(_logsumexp))
rule("any")(_reduction(lambda input, dims: _largest(cast(input, torch.bool), dims)))
rule("all")(_reduction(lambda input, dims: logical_not(_largest(logical_not(input), dims))))


@rule("vector_norm")
def vector_norm(x: Row, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Row:
    return _reduction(partial(_norm, ord))(x, dim, keepdim, dtype=dtype)


@rule("torch.norm", "Tensor.norm")
def norm(
    input: Row, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> Row:
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@rule("linalg.norm")
def linalg_norm(input: Row, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Row:
    if ord is not None and len(_dims(input, dim)) > 1:
        raise Unsupported("is of a matrix")
    return norm(input, ord, dim, keepdim)


@rule("normalize")
def normalize(input: Row, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Row:
    return input / apply("at_least", vector_norm(input, p, dim, True), eps)


@rule("cosine_similarity")
def cosine_similarity(x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Row:
    def unit(row: Row) -> Row:
        # PyTorch raises a length to `eps` behind autograd's back.
        length = vector_norm(row, 2, dim, True)
        return row / (length + (apply("at_least", length, eps) - length).then("detach"))

    a, b = map(unit, aligned(x1, x2))
    return total(a * b, dim)


rule("vecdot")(lambda x, y, *, dim=-1: total(apply("mul", x, y), dim))


@rule("var")
def var(
    input: Row, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Row:
    if isinstance(dim, bool):
        return var(input, None, dim)

    def compute(input: Row, dims: Shape) -> Row:
        centred = input - _mean(input, dims)
        lost = int(unbiased) if correction is None else correction
        return _sum(centred * centred, dims) / max(0, _count(input, dims) - lost)

    return _reduction(compute)(input, dim, keepdim)


@rule("std")
def std(*arguments: Any, **options: Any) -> Row:
    return _root(var(*arguments, **options), 0.5)


def _with_mean(spread: Callable[..., Row]) -> Callable[..., tuple[Row, Row]]:
    def both(input: Row, dim: Any, unbiased: bool = True, keepdim: bool = False, **options: Any) -> tuple[Row, Row]:
        return spread(input, dim, unbiased, keepdim, **options), _reduction(_mean)(input, dim, keepdim)

    return both


rule("var_mean")(_with_mean(var))
rule("std_mean")(_with_mean(std))


@rule("cumsum")
def cumsum(input: Row, dim: int, *, dtype: torch.dtype | None = None) -> Row:
    dim = input.own_dim(dim)
    row = movedim(_summable(input, dtype), dim, -1)
    return movedim(row.then("cumsum", row.width // row.own[-1]), -1, dim)


def first_largest(input: Row, dim: int) -> tuple[Row, Row, Row]:
    """The largest values along `dim`, where the first of each is, and how many come before it."""
    largest = _largest(input, (input.own_dim(dim),))
    is_largest = apply("equal", input, largest) + logical_not(apply("equal", input, input))
    seen = cumsum(cast(is_largest, torch.float32), dim)
    before = _sum(cast(seen < 1.0, torch.float32), (input.dim(dim),))
    return largest, is_largest * (seen < 2.0), before.like(before.node, torch.int64)


def _extreme(name: str, flipped: Callable[[Row], Row]) -> None:
    def extreme(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Row | Tensor):
            return apply(name, input, dim if other is None else other)
        row = flipped(input)
        if dim is None:
            return flipped(_reduction(_largest)(row))
        largest, is_first, index = first_largest(row, dim)
        # Of equal values the first gets the whole gradient.
        seed = largest.like(row.graph.add("seed", len(row.graph.nodes), (), largest.width))
        operands = (largest.node, seed.node, row.node, select(is_first, seed, 0.0).node)
        parts = flipped(largest.like(row.graph.add("custom", None, operands, largest.width))), index
        return getattr(torch.return_types, name)([part if keepdim else squeeze(part, dim) for part in parts])

    rule(name)(extreme)
    rule(f"arg{name}")(lambda input, dim, keepdim=False: extreme(input, dim, keepdim).indices)


_extreme("max", lambda row: row)
_extreme("min", Row.__neg__)


def _softmax_arguments(input: Row, dim: int, dtype: Any) -> tuple[Row, Shape]:
    """A third argument by position is a dtype for a method, and the level of a warning for a function."""
    row = cast(input, dtype) if isinstance(dtype, torch.dtype) else input
    dims = (row.own_dim(dim),)
    return row - _shift(row, dims), dims


@rule("softmax")
def softmax(input: Row, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Row:
    shifted, dims = _softmax_arguments(input, dim, dtype)
    weights = apply("exp", shifted)
    return weights / _sum(weights, dims)


@rule("log_softmax")
def log_softmax(input: Row, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Row:
    shifted, dims = _softmax_arguments(input, dim, dtype)
    return shifted - apply("log", _sum(apply("exp", shifted), dims))


rule("softmin")(lambda input, *arguments, **options: softmax(-input, *arguments, **options))


def _affine(row: Row, weight: "Operand | None", bias: "Operand | None") -> Row:
    scaled = row if weight is None else row * weight
    shifted = scaled if bias is None else scaled + bias
    return shifted.like(shifted.node, row.dtype)


def _scaled_to_unit(row: Row, dims: Shape, eps: float) -> Row:
    return row * (1.0 / apply("sqrt", _mean(row * row, dims) + eps))


def _last_dims(input: Row, shape: Sequence[int]) -> Shape:
    if input.shape[-len(shape) :] != tuple(shape):
        raise Unsupported("has a shape that does not fit")
    return tuple(map(input.own_dim, range(-len(shape), 0)))


@rule("layer_norm")
def layer_norm(
    input: Row,
    normalized_shape: Sequence[int],
    weight: "Operand | None" = None,
    bias: "Operand | None" = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Row:
    dims = _last_dims(input, normalized_shape)
    return _affine(_scaled_to_unit(input - _mean(input, dims), dims, eps), weight, bias)


@rule("rms_norm")
def rms_norm(
    input: Row, normalized_shape: Sequence[int], weight: "Operand | None" = None, eps: float | None = None
) -> Row:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _affine(_scaled_to_unit(input, _last_dims(input, normalized_shape), eps), weight, None)


def _by_channel(input: Row, *vectors: Tensor | None) -> list[Tensor | None]:
    return [each if each is None or input.ndim == 2 else each.view(-1, *[1] * (input.ndim - 2)) for each in vectors]


@rule("group_norm")
def group_norm(
    input: Row, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Row:
    groups = unflatten(input, input.own_dim(1), (num_groups, -1))
    normal = layer_norm(groups, groups.shape[2:], eps=eps)
    return _affine(view(normal, input.shape), *_by_channel(input, weight, bias))


@rule("functional.batch_norm")
def batch_norm(
    input: Row,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Row:
    mean, variance, weight, bias = _by_channel(input, running_mean, running_var, weight, bias)
    if training or mean is None or variance is None:
        raise Unsupported("takes the statistics of the batch")
    return _affine((input - mean) * (variance + eps).rsqrt(), weight, bias)


@rule("functional.instance_norm")
def instance_norm(
    input: Row,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Row:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise Unsupported("takes the statistics of the batch")
    return _affine(layer_norm(input, input.shape[2:], eps=eps), *_by_channel(input, weight, bias))
