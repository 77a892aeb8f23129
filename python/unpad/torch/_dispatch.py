"""Hands a call to the GPU, the CPU or PyTorch, and tells observers which it was."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

from . import _cpu, _cuda, _fallback
from ._call import Call

Observer: TypeAlias = Callable[[nn.Module, str | None], None]
"""Is given a layer or a cell, and why PyTorch's code took its call: None if the engine did."""

OBSERVERS: list[Observer] = []
"""Each hears once of every call that Dynamo does not trace, on the thread that makes it."""


def report(module: nn.Module, reason: str | None) -> None:
    for observer in OBSERVERS:
        observer(module, reason)


def run(module: nn.RNNBase | nn.RNNCellBase, call: Call) -> list[Tensor]:
    """An eager `call` of `module`, outside any transform."""
    reason = None
    if not call.is_cell and _cuda.takes(call):
        outputs = _cuda.layer(call)
    elif not call.x.is_cpu:
        reason = "the GPU's kernels take no gradient, dropout, reset, mask or float64"
    else:
        try:
            outputs = _cpu.run(module, call)
        except BufferError as error:
            reason = str(error)
    if reason is not None:
        outputs = _fallback.run(module, call)
    if OBSERVERS:
        report(module, reason)
    return outputs
