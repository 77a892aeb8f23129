"""A run of the engine as a node of PyTorch's graph.

A tensor that PyTorch's own layers do not save may be changed in place before the backward pass, so we save no such
tensor either. A backward pass that is itself differentiated starts again from the inputs, and needs them all: it has
private copies of the input and the state, and keeps the weights, which are too large to copy, with their versions.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from . import _deferred, _engine, _private
from ._bridge import is_plain_gradient, uncompiled
from ._engine import Run, Wanted
from ._moves import between, origins
from ._steps import Structure, run_steps

_Setting: TypeAlias = tuple[Run, int, _deferred.Share | None]
"""The run, the number of its state's parts, and what takes over the weights' gradients."""


def recorded(run: Run, x: Tensor, state: list[Tensor], weights: list[Tensor], defers: bool) -> list[Tensor]:
    """As `_engine.forward`, with gradients. If it `defers`, those of the weights are made with other steps'."""
    # PyTorch saves the input and the state for the gradients of the weights that they meet, unless it copies them
    # first: to cast them, to make a matrix of the input, or to sort the state of a packed batch.
    is_cast = torch.is_autocast_enabled("cpu")
    is_packed = x.ndim == 2 and run.layout is not None
    if is_cast or not weights[0].requires_grad or (x.ndim == 3 and not x.is_contiguous()):
        x = x.clone(memory_format=torch.contiguous_format)
    if is_cast or not weights[1].requires_grad or is_packed:
        state = [part.clone() for part in state]
    share = _deferred.share_of(run, x, weights) if defers else None
    return [*_Recurrence.apply((run, len(state), share), share and share.link, x, *state, *weights)]


@lru_cache(256)
def _plan(structure: Structure, parts: int, flags: tuple[bool, ...], is_long: bool) -> tuple[Wanted, list[bool]]:
    """The gradients that `flags` ask for, and whether they depend on each weight. `is_long` is from two steps on."""
    wanted = Wanted(flags[0], flags[1 : 1 + parts], flags[1 + parts :])
    each = len(wanted.weights) // (structure.layers * structure.directions)
    wants_state, are_read = any(wanted.state), []
    for index in range(structure.layers * structure.directions):
        below = each * (index - index % structure.directions)
        passes_down = wanted.x or (below > 0 and (wants_state or any(wanted.weights[:below])))
        takes_part = passes_down or wants_state or any(wanted.weights[each * index : each * (index + 1)])
        # The two matrices, both biases or none, and the projection if there is one.
        are_read += [passes_down, takes_part and (is_long or wants_state)]
        are_read += [False, False] * (each >= 4) + [takes_part] * (each % 2)
    return wanted, are_read


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: _Setting, _link: Tensor | None, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """`others` are the parts of the state, then the weights."""
        run, parts, ctx.share = setting
        state, weights = others[:parts], others[parts:]
        *outputs, tape = _engine.forward(run, x, state, weights, record=0)
        is_long = run.layout is not None and run.layout.steps > 1
        wanted, are_read = _plan(run.structure, parts, ctx.needs_input_grad[2:], is_long)
        saved, unsaved = [tape, x, *state], []
        for index, weight in enumerate(weights):
            # One that was computed is saved anyway, so that it is freed with the rest.
            if are_read[index] or not weight.is_leaf:
                saved.append(weight)
            else:
                unsaved.append((index, weight, _private.version(weight)))
        ctx.run, ctx.wanted, ctx.unsaved = run, wanted, unsaved
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        run, wanted = ctx.run, ctx.wanted
        tape, x, *others = ctx.saved_tensors
        state, weights = others[: len(wanted.state)], others[len(wanted.state) :]
        for index, weight, _ in ctx.unsaved:
            weights.insert(index, weight)
        if not torch.is_grad_enabled() and all(map(is_plain_gradient, incoming)):
            backward = _engine.backward if ctx.share is None else ctx.share.backward
            return None, None, *backward(run, tape, x, weights, incoming, wanted)

        if any(_private.version(weight) != version for _, weight, version in ctx.unsaved):
            raise RuntimeError(
                "a weight of a recurrent layer has been modified by an inplace operation since its forward pass, but "
                "a backward pass with create_graph=True or with batched gradients needs its old values."
            )
        return None, None, *gradients_by_steps(run, [x, *state, *weights], wanted, incoming)


def _outputs_by_steps(run: Run, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    if run.layout is None:
        step = run._replace(layout=_native.Layout.padded(1, len(x), False, None))
        return [part[0] for part in _outputs_by_steps(step, x[None], [part[None] for part in state], weights)[1:]]
    # [time, batch]: the row of x that each step reads.
    rows = origins(x.shape[:-1], between(run.layout, _native.padded_layout(run.layout, False, None)[0])).to(x.device)
    live = rows >= 0
    reset = None if run.reset is None else torch.from_numpy(run.reset).to(x.device).ravel()[rows]
    y, final = run_steps(run.structure, x.flatten(0, -2)[rows], state, weights, live, reset)
    output = y.new_zeros(x.shape[:-1].numel(), y.shape[-1]).index_copy(0, rows[live], y[live])
    return [output.view(*x.shape[:-1], y.shape[-1]), *final]


def gradients_by_steps(
    run: Run, inputs: list[Tensor], wanted: Wanted, incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The same gradients from PyTorch's operations, which can be differentiated again and batched."""
    create_graph, first_weight = torch.is_grad_enabled(), 1 + len(wanted.state)
    dtype = torch.float64 if any(tensor.dtype is torch.float64 for tensor in inputs) else torch.float32
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Aliases keep each gradient to this one use of its tensor, which may be tied to another or derived from one.
        inputs = [tensor.view_as(tensor).to(dtype) for tensor in inputs]
        outputs = _outputs_by_steps(run, inputs[0], inputs[1:first_weight], inputs[first_weight:])
    pairs = [(y, dy) for y, dy in zip(outputs, incoming, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    flags = [wanted.x, *wanted.state, *wanted.weights]
    leaves = [tensor for tensor, is_wanted in zip(inputs, flags, strict=True) if is_wanted]
    ys, dys = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, leaves, dys, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in flags]
