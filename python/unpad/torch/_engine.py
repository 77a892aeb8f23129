"""The CPU's engine on PyTorch's tensors, forward and backward, with no part in autograd.

It reads tensors of any float dtype and strides, and raises `BufferError` for others. Results are row-major.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, get_num_threads, is_autocast_enabled

from .. import _native
from .._arrays import Array
from ._bridge import profiled
from ._private import has_any_autocast, is_profiling
from ._steps import Structure


class Run(NamedTuple):
    """All that the engine needs, apart from the tensors that may have gradients."""

    structure: Structure
    layout: _native.Layout | None
    """None for a cell."""
    reset: Array | None
    rounds: bool = False
    """Products round their operands to bf16."""


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool
    state: Sequence[bool]
    weights: Sequence[bool]


def rounds(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether PyTorch would multiply these in bf16. Neither the sizes nor the CPU have a say."""
    if not (has_any_autocast() and is_autocast_enabled("cpu")):
        return x.dtype is bfloat16
    has_double = any(tensor.dtype is torch.float64 for tensor in (x, *state, *weights))
    return torch.get_autocast_dtype("cpu") is bfloat16 and not has_double


def forward(
    run: Run,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    frozen: _native.Rnn | None = None,
    record: int | None = None,
) -> list[Tensor]:
    """The output unless the run is a cell's, the final state's parts, and the tape unless `record` is None.

    An empty `state` is zero. `frozen` is the same weights, packed. The output has the dtype of `x`.
    The tape is filled up with zeros to `record` numbers, if it has fewer.
    """
    is_cast = has_any_autocast() and is_autocast_enabled("cpu")
    arguments = (run, x, state, weights, frozen, record, is_cast, get_num_threads())
    if is_profiling():
        return profiled(run.structure.mode.lower(), _native.forward, *arguments)
    return _native.forward(*arguments)


def backward(
    run: Run,
    tape: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    wanted: Wanted,
) -> list[Tensor | None]:
    """The gradients of `x`, the state's parts and the weights, from those of the outputs before the tape.

    They are float32 or float64, as the arithmetic is.
    """
    name, threads = f"{run.structure.mode.lower()}_backward", get_num_threads()
    return profiled(name, _native.backward, run, tape, x, weights, incoming, wanted, threads)
