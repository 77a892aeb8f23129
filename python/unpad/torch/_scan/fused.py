"""One run of a traced step, as a node of PyTorch's graph."""

from collections.abc import Sequence
from itertools import compress, islice
from operator import and_, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bridge import is_plain_gradient, uncompiled
from . import loop
from .batch import Batch
from .graph import ARRAY_KINDS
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
        have_gradients = call.compiled.reach.results_of(ctx.needs_input_grad[1:])
        if not all(have_gradients):
            ctx.mark_non_differentiable(*compress(results, map(not_, have_gradients)))
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        call, (tape, *tensors) = ctx.call, ctx.saved_tensors
        reach, used = call.compiled.reach, [gradient is not None for gradient in incoming]
        wanted = list(map(and_, ctx.needs_input_grad[1:], reach.arrays_from(used)))
        if not torch.is_grad_enabled() and all(map(is_plain_gradient, incoming)):
            gradients = call.runner.backward(call.run, tensors, tape, incoming, wanted)
            # A runner sends zeros back from a result that is not used, and 0 times the slope of sqrt(0) is NaN.
            if not (reach.leaves_nodes_idle(used) and any(g is not None and g.sum().isnan() for g in gradients)):
                return None, *gradients
        return None, *_gradients_by_steps(call, tensors, incoming, wanted)


def by_steps(call: _Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What a runner's `forward` gives, from the loop."""
    description, batch = call.compiled.description, call.batch
    dtype = torch.float64 if call.run.is_wide else torch.float32
    each = (tensor.to(dtype) for tensor in tensors)
    parameters, inputs, given, states = [list(islice(each, len(description[kind]))) for kind in ARRAY_KINDS]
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
    if not (pairs and any(wanted)):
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
    rounds = graph.product_dtypes == {torch.bfloat16} and not graph.is_wide
    call = _Call(runner, Run(program.program, batch.layout, reverse, graph.is_wide, rounds), program, batch)
    if graph.is_differentiated:
        pairs = zip(tensors, program.reach.arrays, strict=True)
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
