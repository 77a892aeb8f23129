"""What a call's arguments and operations give away."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from .._bridge import is_plain, is_transformed

LOOP = 4
"""The fewest repeats that look like a loop over time. A model may apply a layer to two or three inputs."""
_PRODUCTS = {"addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm", "mv", "__matmul__"}
_DISPATCHERS = {"torch._tensor", "torch.functional", "torch.overrides"}


def tensors(value: object) -> Iterator[Tensor]:
    """Those in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors(part)


def count_steps(module: nn.Module, x: object) -> int:
    """The length of the time axis in a call of a layer on `x`. A cell makes one step."""
    if isinstance(x, PackedSequence):
        return len(x.batch_sizes)
    if not isinstance(x, Tensor) or x.ndim < 2 or not hasattr(module, "batch_first"):
        return 1
    if x.is_nested:
        return max((len(sequence) for sequence in x.unbind()), default=0)
    return x.size(1 if module.batch_first and x.ndim == 3 else 0)


def padding_shares(x: Tensor) -> tuple[float, float]:
    """The shares of `[time, batch, features]` that look like padding on the left, and on the right.

    Padding is a run of equal rows, which is not as long in every sequence.
    """
    repeats = (x[1:] == x[:-1]).all(-1)

    def share(from_edge: Tensor) -> float:
        runs = from_edge.cumprod(0).sum(0)
        return 0.0 if runs.min() == runs.max() else float((runs + (runs > 0)).sum() / x.shape[:2].numel())

    return share(repeats), share(repeats.flip(0))


def is_partly_zeroed(given: Tensor, returned: Tensor) -> bool:
    """Whether the state `given` to a call is the one `returned` by the last, with some sequences set to zero."""
    if given.shape != returned.shape or given.ndim < 2:
        return False
    is_zeroed, is_kept = (given == 0).all(-1), (given == returned).all(-1)
    return bool((is_zeroed | is_kept).all() and (is_zeroed & ~is_kept).any())


class Products(TorchFunctionMode):
    """Tells `multiplied` of each product: the frame of the code that asks for it, and its matrices."""

    def __init__(self, multiplied: Callable[[FrameType, list[Tensor]], None]) -> None:
        super().__init__()
        self._multiplied = multiplied

    def __torch_function__(
        self, function: Any, types: object, arguments: Sequence[object] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", None) in _PRODUCTS and not torch.compiler.is_compiling():
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHERS:
                frame = frame.f_back
            matrices = [each for each in tensors(arguments) if each.ndim >= 2 and has_values(each)]
            self._multiplied(frame, [each for each in matrices if isinstance(each, nn.Parameter)] or matrices)
        return function(*arguments, **(options or {}))


def has_values(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose memory may be looked at."""
    is_dense = isinstance(value, Tensor) and is_plain(value) and value.layout is torch.strided
    return is_dense and not (value.is_meta or value.is_nested or is_transformed())  # type: ignore[attr-defined]
