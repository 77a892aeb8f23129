"""One run of a traced step, as a node of PyTorch's graph."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bridge import is_plain_gradient, uncompiled
from . import loop
from .batch import Batch
from .interpreter import Interpreter
from .programs import Compiled
from .runners import Run, Runner
from .tracer import Trace


class _Call(NamedTuple):
    runner: Runner
    run: Run
    compiled: Compiled
    batch: Batch


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, tape = call.runner.forward(call.run, tensors, True)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tape, *tensors)
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        call, wanted, (tape, *tensors) = ctx.call, ctx.needs_input_grad[1:], ctx.saved_tensors
        if torch.is_grad_enabled() or not all(map(is_plain_gradient, incoming)):
            return None, *_gradients_by_steps(call, tensors, incoming, wanted)
        return None, *call.runner.backward(call.run, tensors, tape, incoming, wanted)


def by_steps(call: _Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What a runner's `forward` gives, from the loop."""
    description, batch = call.compiled.description, call.batch
    dtype = torch.float64 if call.run.is_wide else torch.float32
    each = (tensor.to(dtype) for tensor in tensors)
    kinds = ("parameters", "inputs", "given", "states")
    parameters, inputs, given, states = [list(islice(each, len(description[kind]))) for kind in kinds]
    inputs = [batch.from_packed(rows) if rows.ndim == 2 else batch.by_time(rows) for rows in inputs]
    step = Interpreter(description, parameters, given, torch.empty(batch.size, dtype=dtype, device=batch.device))
    states, outputs = loop.run(step, states, inputs, batch.real, (batch.steps, batch.size), call.run.reverse)
    return [*states, *map(batch.from_time, outputs)]


def _gradients_by_steps(
    call: _Call, tensors: Sequence[Tensor], incoming: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call.batch.device.type, enabled=False):
        # Aliases keep each gradient to this one use of its tensor, which may be tied to another or derived from one.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        results = by_steps(call, aliases)
    pairs = [(y, dy) for y, dy in zip(results, incoming, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(tensors)
    leaves = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    ys, dys = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, leaves, dys, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _restored(rows: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    shaped = rows if len(shape) == 1 else rows.view(*rows.shape[:-1], *shape)
    return shaped if shaped.dtype is dtype else shaped.to(dtype)


def run(
    runner: Runner, trace: Trace, program: Compiled, dtypes: Sequence[torch.dtype], batch: Batch, reverse: bool
) -> loop.Results:
    """The final states, which have these `dtypes`, and the outputs in the form of `xs`."""
    graph = trace.graph
    dtype = torch.float64 if graph.is_wide else torch.float32
    inputs = [batch.rows(each) if isinstance(each, Tensor) else each(batch, dtype) for each in graph.inputs]
    numbers = [torch.tensor(graph.numbers, dtype=dtype, device=graph.device)] if None in program.constants else []
    tensors = [*graph.parameters, *numbers, *inputs, *graph.given, *trace.states]
    call = _Call(runner, Run(program.program, batch.layout, reverse, graph.is_wide), program, batch)
    if graph.is_differentiated:
        pairs = zip(tensors, program.has_gradient, strict=True)
        tensors = [
            tensor if has_gradient or not tensor.requires_grad else tensor.detach() for tensor, has_gradient in pairs
        ]
    if graph.is_differentiated and any(tensor.requires_grad for tensor in tensors):
        batch.keep()
        results = _Scan.apply(call, *tensors)
    else:
        results = runner.forward(call.run, tensors, False)
    states = [_restored(rows, row.own[1:], to) for rows, row, to in zip(results, trace.updates, dtypes, strict=False)]
    outputs = zip(results[len(states) :], trace.results, strict=True)
    return states, [_restored(rows, row.own[1:], row.dtype) for rows, row in outputs]
