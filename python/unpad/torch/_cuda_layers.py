"""A layer's call on the GPU.

Inference is one native call for the whole stack. With resets or gradients, each direction runs as its cell's program.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from . import _cuda, _layouts
from ._autograd import gradients_by_steps
from ._bridge import is_plain_gradient, uncompiled
from ._call import Call
from ._engine import Run, Wanted
from ._portable import by_layer
from ._steps import Structure


class _Layer(NamedTuple):
    """All that one layer's programs need, apart from the tensors that may have gradients."""

    structure: Structure
    layout: _native.Layout
    reset: Tensor | None
    """Of bool, on the device."""
    parts: int
    """Those of the initial state, or 0 for zeros."""


def run(call: Call) -> list[Tensor] | str:
    """The output and the final state's parts, or why the call is left to PyTorch."""
    if call.x.dtype not in _cuda.FLOAT_NAMES:
        return f"the GPU's kernels do not compute in {call.x.dtype}"
    records = torch.is_grad_enabled() and any(each.requires_grad for each in (*call.weights, call.x, *call.state))
    if (records or call.dropout) and _suits_cudnn(call):
        return "on a GPU, cuDNN trains a call that has no reset, no mask and no length of 0"
    if (dtype := _cuda.autocast_dtype()) is not None:
        call = call._replace(x=call.x.to(dtype), weights=[weight.to(dtype) for weight in call.weights])
    try:
        if call.packed is not None and _layouts.has_order_on_device(call.packed):
            return _in_order_of_rank(call, call.packed, records)
        return _on_layout(call, _layout(call), records)
    except BufferError as error:
        return str(error)


def as_own(results: list[Tensor]) -> list[Tensor]:
    """PyTorch's `results` in the dtype of ours. Under autocast, its own depends on which of its kernels ran."""
    dtype = _cuda.autocast_dtype()
    return results if dtype is None or results[0].dtype is torch.float64 else [each.to(dtype) for each in results]


def _suits_cudnn(call: Call) -> bool:
    if call.reset is not None or call.mask is not None:
        return False
    if call.packed is not None:
        return not _layouts.has_empty(call.packed)
    return not _layout(call).has_empty


def _layout(call: Call) -> _native.Layout:
    if call.lengths is None:
        return _layouts.of_call(call)
    first, second, _ = call.x.shape
    direct = _native.Layout.padded_by_tensor(first, second, bool(call.batch_first), call.lengths)
    return direct or _layouts.of_call(call)


def _in_order_of_rank(call: Call, packed: PackedSequence, records: bool) -> list[Tensor]:
    """Reading the indices would wait for the stream. So, as in PyTorch, they only sort the states, on the device."""
    data, batch_sizes, order, ranks = packed
    assert order is not None and ranks is not None
    layout = _layouts.by_rank(data, batch_sizes, order.size(0))
    if call.state:
        call = call._replace(state=[part.index_select(1, order) for part in call.state])
    y, *state = _on_layout(call, layout, records)
    return [y, *[part.index_select(1, ranks) for part in state]]


def _on_layout(call: Call, layout: _native.Layout, records: bool) -> list[Tensor]:
    structure, x = call.structure, call.x
    if records or call.dropout or call.reset is not None:
        # A copy, since the caller may reuse the marks before the backward pass.
        reset = None if call.reset is None else call.reset.detach().to(x.device, torch.bool, copy=True)
        layer = _Layer(structure._replace(layers=1), layout, reset, len(call.state))
        results = by_layer(call, partial(_one_layer, layer, records))
    else:
        arguments = structure, call.weights, x, layout, [part.float() for part in call.state]
        results = _cuda.run_loops(structure.mode.lower(), _native.cuda_layers, x.device, *arguments)
    return results if x.dtype is torch.float32 else [result.to(x.dtype) for result in results]


def _one_layer(layer: _Layer, records: bool, call: Call) -> list[Tensor]:
    tensors = [call.x, *[part.float() for part in call.state], *call.weights]
    return [*_Recurrence.apply(layer, *tensors)] if records else _forward(layer, tensors, False)[0]


@lru_cache(256)
def _programs(structure: Structure, shapes: tuple[torch.Size, ...]) -> list[_native.Program]:
    return _native.layer_programs(structure, shapes)


def _directions(layer: _Layer, x: Tensor, weights: Sequence[Tensor]) -> list[tuple[Any, list[Tensor]]]:
    """The run of each direction, and the tensors that its program reads."""
    programs = _programs(layer.structure, tuple([weight.shape for weight in weights]))
    dtype, each = _cuda.FLOAT_NAMES[x.dtype], len(weights) // len(programs)
    return [
        ((program, layer.layout, side == 1, dtype, layer.reset), [*weights[side * each : (side + 1) * each], x])
        for side, program in enumerate(programs)
    ]


def _forward(layer: _Layer, tensors: Sequence[Tensor], records: bool) -> tuple[list[Tensor], list[Tensor]]:
    """From `x`, the state and the weights: the output and the final state's parts, and each direction's tape."""
    x, state, weights = tensors[0], tensors[1 : 1 + layer.parts], tensors[1 + layer.parts :]
    name, parts = layer.structure.mode.lower(), 2 if layer.structure.mode == "LSTM" else 1
    finals, outputs, tapes = [], [], []
    for side, (own_run, reads) in enumerate(_directions(layer, x, weights)):
        initial = [state[index][side] if state else None for index in range(parts)]
        results = _cuda.run_loops(name, _native.cuda_forward, x.device, own_run, reads, initial, records)
        finals.append(results[:parts])
        outputs.append(results[parts])
        tapes += results[parts + 1 :]
    y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    return [y, *map(torch.stack, zip(*finals, strict=True))], tapes


def _backward(
    layer: _Layer,
    tapes: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    wanted: Wanted,
) -> list[Tensor | None]:
    """The gradients of `x`, the state's parts and the weights."""
    name, each = f"{layer.structure.mode.lower()}_backward", len(weights) // len(tapes)
    from_outputs = [None] * len(tapes) if incoming[0] is None else incoming[0].chunk(len(tapes), -1)
    of_x, of_state, of_weights = None, [], []
    for side, (own_run, reads) in enumerate(_directions(layer, x, weights)):
        from_state = [None if part is None else part[side] for part in incoming[1:]]
        flags = [*wanted.weights[side * each : (side + 1) * each], wanted.x]
        arguments = own_run, reads, tapes[side], (from_state, [from_outputs[side]]), flags
        gradients = _cuda.run_loops(name, _native.cuda_backward, x.device, *arguments)
        of_weights += gradients[:each]
        of_x = gradients[each] if of_x is None else of_x.add_(gradients[each])
        of_state.append(gradients[each + 1 :][: layer.parts])
    return [of_x, *map(torch.stack, zip(*of_state, strict=True)), *of_weights]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, tapes = _forward(layer, tensors, True)
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tapes, *tensors)
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, saved, flags = ctx.layer, ctx.saved_tensors, ctx.needs_input_grad[1:]
        directions, first_weight = layer.structure.directions, 1 + layer.parts
        tapes, tensors = saved[:directions], list(saved[directions:])
        wanted = Wanted(flags[0], flags[1:first_weight], flags[first_weight:])
        if not torch.is_grad_enabled() and all(map(is_plain_gradient, incoming)):
            return None, *_backward(layer, tapes, tensors[0], tensors[first_weight:], incoming, wanted)
        reset = None if layer.reset is None else layer.reset.numpy(force=True)
        return None, *gradients_by_steps(Run(layer.structure, layer.layout, reset, False), tensors, wanted, incoming)
