"""Hands a call to the GPU, the CPU or PyTorch, and tells observers which it was."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, bfloat16, is_autocast_enabled, nn

from . import _cpu, _cuda, _cuda_layers, _fallback
from ._call import Call
from ._private import has_any_autocast

Observer: TypeAlias = Callable[[nn.Module, str | None], None]
"""Is given a layer or a cell, and why PyTorch's code took its call: None if the engine did."""

OBSERVERS: list[Observer] = []
"""Each hears once of every call that Dynamo does not trace, on the thread that makes it."""


def report(module: nn.Module, reason: str | None) -> None:
    for observer in OBSERVERS:
        observer(module, reason)


def _in_engines_dtypes(call: Call, outputs: list[Tensor]) -> list[Tensor]:
    """Under autocast, so that the dtypes of the results do not depend on what ran."""
    dtypes = [torch.promote_types(part.dtype, call.x.dtype) for part in call.state]
    dtypes = [call.x.dtype] * (len(outputs) - len(dtypes)) + dtypes
    return [output.to(dtype) for output, dtype in zip(outputs, dtypes, strict=True)]


def run(module: nn.RNNBase | nn.RNNCellBase, call: Call) -> list[Tensor]:
    """An eager `call` of `module`, outside any transform."""
    outputs: list[Tensor] | str = "the input is not on the CPU"
    if is_ours_on_gpu := not call.is_cell and _cuda.is_enabled_on(call.x.device):
        outputs = _cuda_layers.run(call)
    elif call.x.is_cpu:
        may_lose = _cpu.HAS_AMX or call.x.dtype is bfloat16
        try:
            outputs = (may_lose and _cpu.why_slower(module, call)) or _cpu.run(module, call)
        except BufferError as error:
            outputs = str(error)
    reason = None
    if isinstance(outputs, str):
        reason, outputs = outputs, _fallback.run(module, call)
        if is_ours_on_gpu:
            outputs = _cuda_layers.as_own(outputs)
        elif has_any_autocast() and call.x.is_cpu and is_autocast_enabled("cpu"):
            outputs = _in_engines_dtypes(call, outputs)
    if OBSERVERS:
        report(module, reason)
    return outputs
