"""A layer's call."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ... import _native
from ..._arrays import mask as as_flags
from .. import _engine, _fallback, _layouts, _portable
from .._bridge import as_counts, is_traced, plain
from .._call import Call
from .._engine import Run, Wanted
from .._steps import Structure
from ._library import OPERATORS, composite, differentiate, kernel, needs_standard_operations, unknown_size

_CALL = (
    "Tensor x, Tensor[] state, Tensor[] weights, str mode, int layers, int directions, bool batch_first, "
    "Tensor? lengths, Tensor? mask, Tensor? offsets, Tensor? batch_sizes, Tensor? order, Tensor? reset"
)
"""A `Call` without dropout. Every operator here starts with these arguments."""


def _flattened(call: Call) -> tuple[object, ...]:
    lengths = call.lengths if call.lengths is None or isinstance(call.lengths, Tensor) else as_counts(call.lengths)
    packing = (None, None) if call.packed is None else (call.packed.batch_sizes, _portable.sorted_indices(call.packed))
    described = (call.batch_first, lengths, call.mask, call.offsets, *packing, call.reset)
    return call.x, call.state, call.weights, *call.structure, *described


def _split(arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """The reverse of `_flattened`, and the arguments that follow."""
    x, state, weights, mode, layers, directions, batch_first, lengths, mask, offsets, sizes, order, reset, *rest = (
        arguments
    )
    packed = None if sizes is None else PackedSequence._make([x, sizes, order, None])
    structure = Structure(mode, layers, directions)
    return Call(
        structure, list(weights), x, list(state), False, batch_first, lengths, packed, reset, 0.0, mask, offsets
    ), rest


def run_layer(call: Call) -> list[Tensor]:
    """The output, then the final state's parts."""
    if call.offsets is not None and call.lengths is not None:
        return _portable.by_lengths(call, run_layer)
    if call.dropout:
        return _portable.by_layer(call, run_layer)
    return list(OPERATORS.rnn(*_flattened(call)))


@composite(f"rnn({_CALL}) -> Tensor[]")
def _rnn(*arguments: Any) -> list[Tensor]:
    call = _split(arguments)[0]
    if call.x.is_meta:
        if not is_traced() and not any(isinstance(each, Tensor) and each.is_meta for each in arguments[7:]):
            _layouts.of_call(call)
    elif needs_standard_operations(call.x):
        return _fallback.run(None, call)
    records = torch.is_grad_enabled() and any(each.requires_grad for each in (call.x, *call.state, *call.weights))
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return list(OPERATORS.rnn_forward(*arguments, autocast, records)[:-1])


def _run(call: Call) -> Run:
    reset = None if call.reset is None else as_flags("reset", plain(call.reset))
    return Run(call.structure, _layouts.of_call(call), reset, _engine.rounds(call.x, call.state, call.weights))


def _under(autocast: torch.dtype | None) -> torch.autocast:
    """A graph runs outside the autocast that it was traced under."""
    return torch.autocast("cpu", autocast, enabled=autocast is not None)


def _is_double(call: Call) -> bool:
    return any(tensor.dtype is torch.float64 for tensor in (call.x, *call.state, *call.weights))


def _tape_width(call: Call) -> int:
    """The numbers in the tape for each token."""
    return _width_for(call.structure, tuple(tuple(map(int, weight.shape)) for weight in call.weights), _is_double(call))


@lru_cache(256)
def _width_for(structure: Structure, shapes: tuple[tuple[int, ...], ...], is_double: bool) -> int:
    return _native.tape_width(structure, [np.empty(shape, np.float64 if is_double else np.float32) for shape in shapes])


def _batch(call: Call) -> Any:
    if call.offsets is not None:
        return call.offsets.size(0) - 1
    if call.packed is None:
        return call.x.size(0 if call.batch_first else 1)
    if call.packed.sorted_indices is not None:
        return call.packed.sorted_indices.size(0)
    if call.state:
        return call.state[0].size(1)
    return unknown_size() if is_traced() else int(call.packed.batch_sizes[:1].sum())


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    call, (_, records) = _split(arguments)
    (mode, layers, directions), x, batch = call.structure, call.x, _batch(call)
    width = call.weights[1].size(1)
    widths = [width, call.weights[1].size(0) // 4] if mode == "LSTM" else [width]
    dtypes = [torch.promote_types(x.dtype, part.dtype) for part in call.state] or [x.dtype] * len(widths)
    state = [
        x.new_empty(layers * directions, batch, size, dtype=dtype) for size, dtype in zip(widths, dtypes, strict=True)
    ]
    numbers = prod(x.shape[:-1]) * _tape_width(call) if records else 0
    tape = x.new_empty(numbers, dtype=torch.float64 if _is_double(call) else torch.float32)
    return [x.new_empty(*x.shape[:-1], directions * width), *state, tape]


@kernel(f"rnn_forward({_CALL}, ScalarType? autocast, bool records) -> Tensor[]", _forward_shapes)
def _rnn_forward(*arguments: Any) -> list[Tensor]:
    """The output, the final state's parts, and the tape, which is empty unless it `records`.

    The size of the tape must follow from shapes, so it has room for the padding too.
    """
    call, (autocast, records) = _split(arguments)
    numbers = prod(call.x.shape[:-1]) * _tape_width(call) if records else None
    with _under(autocast):
        outputs = _engine.forward(_run(call), call.x, call.state, call.weights, record=numbers)
    if records:
        return outputs
    return [*outputs, call.x.new_empty(0, dtype=torch.float64 if _is_double(call) else torch.float32)]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    call, (_, _, _, wanted) = _split(arguments)
    inputs = [call.x, *call.state, *call.weights]
    return [each.new_empty(each.shape) for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


@kernel(
    f"rnn_backward({_CALL}, ScalarType? autocast, Tensor tape, Tensor?[] incoming, bool[] wanted) -> Tensor[]",
    _backward_shapes,
)
def _rnn_backward(*arguments: Any) -> list[Tensor]:
    """Those gradients of `x`, the state's parts and the weights that are `wanted`."""
    call, (autocast, tape, incoming, flags) = _split(arguments)
    first_weight = 1 + len(call.state)
    wanted = Wanted(flags[0], flags[1:first_weight], flags[first_weight:])
    with _under(autocast):
        run = _run(call)
    assert run.layout is not None
    used = tape[: run.layout.tokens * _tape_width(call)]
    gradients = _engine.backward(run, used, call.x, call.weights, incoming, wanted)
    inputs = [call.x, *call.state, *call.weights]
    return [gradient.to(each.dtype) for gradient, each in zip(gradients, inputs, strict=True) if gradient is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, state, weights, *ctx.settings = inputs[:7]
    *marks, ctx.autocast, _ = inputs[7:]
    ctx.counts = len(state), len(weights)
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[-1], x, *state, *weights, *marks)


def _backward(ctx: Any, incoming: list[Tensor | None]) -> tuple[object, ...]:
    (parts, count), (tape, x, *others) = ctx.counts, ctx.saved_tensors
    state, weights, marks = others[:parts], others[parts : parts + count], others[parts + count :]
    wants_x, wants_state, wants_weights = ctx.needs_input_grad[:3]
    wanted = [wants_x, *wants_state, *wants_weights]
    found = iter(
        OPERATORS.rnn_backward(x, state, weights, *ctx.settings, *marks, ctx.autocast, tape, incoming[:-1], wanted)
    )
    gradients = [next(found) if is_wanted else None for is_wanted in wanted]
    return gradients[0], gradients[1 : 1 + parts], gradients[1 + parts :], *[None] * (len(ctx.needs_input_grad) - 3)


differentiate("rnn_forward", _keep, _backward)
