"""The engine as a function of PyTorch's autograd, on PyTorch's threads."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from .._arrays import Array
from ..torch import _bridge
from . import _reference
from ._backend import Backend
from ._loop import ABSENT, NO_MASK, Loop


def _obstacle(x: Tensor | None) -> str | None:
    if x is not None:
        return _bridge.obstacle(x)
    device = keras.ops.zeros(()).device
    return None if device.type == "cpu" else f"Keras runs on {device}"


def _mask_view(mask: Tensor | None) -> Array:
    return NO_MASK if mask is None else _bridge.view(mask)


def _forward(loop: Loop, mask: Tensor | None, operands: Sequence[Tensor], record: bool) -> list[Tensor]:
    arrays = loop.forward(_mask_view(mask), list(map(_bridge.view, operands)), record, torch.get_num_threads())
    return list(map(torch.from_numpy, arrays))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, mask: Tensor | None, *operands: Tensor) -> tuple[Tensor, ...]:
        tape, *results = _forward(loop, mask, operands, True)
        ctx.loop = loop
        ctx.save_for_backward(mask, tape, *operands)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        mask, tape, *operands = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or not all(map(_bridge.is_plain_gradient, gradients)):
            return None, None, *_by_autograd(ctx.loop, mask, operands, gradients, wanted)
        tape, views = _bridge.view(tape), list(map(_bridge.view, operands))
        given = [np.empty(ABSENT, tape.dtype) if each is None else _bridge.view(each) for each in gradients]
        found = ctx.loop.backward(_mask_view(mask), views, tape, given, wanted, torch.get_num_threads())
        pairs = zip(found, wanted, strict=True)
        return None, None, *(torch.from_numpy(each) if is_wanted else None for each, is_wanted in pairs)


def _by_autograd(
    loop: Loop, mask: Tensor | None, operands: list[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, or a batch of them."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be two operands, and each needs a gradient of its own.
        distinct = [operand.view_as(operand) for operand in operands]
        results = _reference.results(loop, mask, distinct)
    reached = [(result, given) for result, given in zip(results, gradients, strict=True) if given is not None]
    chosen = [operand for operand, is_wanted in zip(distinct, wanted, strict=True) if is_wanted]
    outputs, seeds = [result for result, _ in reached], [given for _, given in reached]
    found = iter(torch.autograd.grad(outputs, chosen, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _run(loop: Loop, mask: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return list(_Recorded.apply(loop, mask, *operands))
    return _forward(loop, mask, operands, False)[1:]


BACKEND = Backend(
    run=_run,
    is_exporting=_bridge.is_traced,
    obstacle=_obstacle,
    activations={torch.relu: "relu", torch.sigmoid: "sigmoid", torch.tanh: "tanh"},
    hide=_bridge.uncompiled,
)
