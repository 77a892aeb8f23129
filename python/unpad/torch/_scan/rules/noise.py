"""Random operations. Each reads an input that PyTorch draws for the whole call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch
from ..graph import Graph, Unsupported
from ..rows import Operand, Row, aligned, cast, lifted, likely_axis, select
from .activations import SELU_ALPHA, SELU_SCALE
from .arithmetic import check_device
from .reductions import first_largest, softmax
from .shapes import integers
from .table import rule

Fill = Callable[[Tensor], Tensor]


def _shaped(graph: Graph, shape: Sequence[int], dtype: torch.dtype | None) -> Row:
    own, axis = list(shape), likely_axis(graph, shape)
    if axis is not None:
        own[axis] = 1
    return Row(graph, -1, tuple(own), axis, dtype or torch.get_default_dtype())


def _like(graph: Graph, input: Row | Tensor, dtype: torch.dtype | None = None) -> Row:
    return input.like(-1, dtype) if isinstance(input, Row) else _shaped(graph, input.shape, dtype or input.dtype)


def _row(graph: Graph, input: Row | Tensor) -> Row:
    return input if isinstance(input, Row) else lifted(graph, input, likely_axis(graph, input.shape))


def _drawn(like: Row, fill: Fill) -> Row:
    width, device = like.width, like.graph.device

    def for_each_token(batch: Batch, dtype: torch.dtype) -> Tensor:
        return fill(torch.empty(batch.tokens, width, dtype=dtype, device=device))

    def for_each_step(batch: Batch, dtype: torch.dtype) -> Tensor:
        return batch.for_all_sequences(fill(torch.empty(batch.steps, width, dtype=dtype, device=device)))

    is_shared = like.axis is None and like.graph.batch_size > 1
    return like.like(like.graph.derived(for_each_step if is_shared else for_each_token, width))


def _distribution(name: str, fill: Callable[..., Tensor]) -> None:
    def draw(like: Row, device: Any, generator: Any) -> Row:
        check_device(like, device)
        return _drawn(like, lambda rows: fill(rows, generator=generator))

    @rule(name, draws=True)
    def of_shape(
        graph: Graph, *sizes: Any, size: Any = (), generator: Any = None, dtype: Any = None, device: Any = None
    ) -> Row:
        return draw(_shaped(graph, integers(sizes or size), dtype), device, generator)

    @rule(f"{name}_like", draws=True)
    def like(graph: Graph, input: Row | Tensor, *, generator: Any = None, dtype: Any = None, device: Any = None) -> Row:
        return draw(_like(graph, input, dtype), device, generator)


_distribution("rand", Tensor.uniform_)
_distribution("randn", Tensor.normal_)


def _filling(name: str) -> None:
    @rule(f"Tensor.{name}", draws=True)
    def filled(graph: Graph, input: Row, *arguments: float, **options: Any) -> Row:
        return _drawn(input, lambda rows: getattr(rows, f"{name}_")(*arguments, **options))


for _name in ("uniform", "normal", "exponential", "log_normal", "cauchy"):
    _filling(_name)


@rule("torch.normal", draws=True)
def normal(
    graph: Graph, mean: Operand = 0.0, std: Operand = 1.0, size: Any = None, *, generator: Any = None, dtype: Any = None
) -> Row:
    """Unlike `mean + std * randn`, it passes no gradient."""
    known = next((each for each in (mean, std) if isinstance(each, Row)), None)
    if known is None:
        first: Any = mean if isinstance(mean, Tensor) else std
        known = _like(graph, first) if size is None else _shaped(graph, size, dtype)
    centre, spread, like = aligned(mean, std, known.full(0))
    return (centre + spread * _drawn(like, lambda rows: rows.normal_(generator=generator))).then("detach")


@rule("bernoulli", draws=True)
def bernoulli(graph: Graph, input: Row | Tensor, p: Any = None, *, generator: Any = None) -> Row:
    like = _like(graph, input)
    if isinstance(p, int | float):
        return _drawn(like, lambda rows: rows.bernoulli_(p, generator=generator))
    uniform = _drawn(like.like(-1, torch.float32), lambda rows: rows.uniform_(generator=generator))
    return cast(uniform < (input if p is None else p), like.dtype)


# In place, it has a chance of its own.
rule("Tensor.bernoulli_", draws=True)(lambda graph, input, p=0.5, **options: bernoulli(graph, input, p, **options))


def _dropout(name: str, drop: Callable[[Row, float], Row]) -> None:
    @rule(name, draws=True, shares=True)
    def dropout(graph: Graph, input: Any, p: float = 0.5, training: bool = True, *, train: bool = True) -> Any:
        if not 0 <= p <= 1:
            raise Unsupported("has a chance that is not between 0 and 1")
        return drop(_row(graph, input), p) if training and train and p else input


def _kept(like: Row, p: float) -> Row:
    return _drawn(like, lambda rows: rows.bernoulli_(1 - p).mul_(1 / (1 - p) if p < 1 else 0))


def _without_channels(axes: int, row: Row, p: float) -> Row:
    """A channel is the last `axes` axes."""
    if row.ndim != axes + 2 or row.axis not in (0, 1, None):
        raise Unsupported("is not of a batch of channels")
    return row * _kept(Row(row.graph, -1, (*row.own[:2], *[1] * axes), row.axis, row.dtype), p)


def _keeping_moments(row: Row, p: float) -> Row:
    """What is dropped becomes SELU's lowest value, and then the mean and the variance are restored."""
    depth = SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * depth**2)) ** -0.5 if p < 1 else 0.0
    return (select(_kept(row, p), row, -depth) + p * depth) * scale


_dropout("dropout", lambda row, p: row * _kept(row, p))
_dropout("functional.dropout1d", partial(_without_channels, 1))
_dropout("functional.dropout2d", partial(_without_channels, 2))
_dropout("functional.alpha_dropout", _keeping_moments)


@rule("gumbel_softmax", draws=True)
def gumbel_softmax(
    graph: Graph, logits: Row | Tensor, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Row:
    row = _row(graph, logits)
    soft = softmax((row - _drawn(row, lambda rows: rows.exponential_().log_())) / tau, dim)
    return cast(first_largest(soft, dim)[1], soft.dtype) - soft.then("detach") + soft if hard else soft
