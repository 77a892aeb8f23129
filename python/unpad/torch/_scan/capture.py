"""`capture`: a step as a layer that needs no PyTorch."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._arrays import F32, F64
from ..._rnn import Rnn, from_program
from .._bridge import PUBLIC_MODULE, ArgumentError, check_floats, mode_obstacle, uncompiled
from .call import explained
from .graph import Graph
from .programs import check_repeats, describe, structure_of
from .step import FlatStep
from .tracer import Trace, trace


def _traced(step: FlatStep) -> Trace:
    (x,) = step.inputs.values()
    try:
        return trace(step, [x], 1, lambda: Graph(len(x), x.device, is_standalone=True))
    except Exception as error:
        reason = explained(error, step.step)
    step.forget()
    step(list(step.states.values()), [x])  # A fault of the step is the better message.
    raise ArgumentError(f"the step cannot be captured: {reason}.")


def _check_any_batch(step: FlatStep, traced: Trace) -> None:
    """In a batch of one, nothing shows that a step mixes sequences. In no single batch, that it reads their number."""
    size = traced.graph.batch_size + 1
    states, inputs = (
        [torch.cat([tensor[:1]] * size) for tensor in tensors.values()] for tensors in (step.states, step.inputs)
    )
    larger = FlatStep(step.step, *step.arguments(states, inputs))
    try:
        larger(states, inputs)
    except Exception:
        return  # It is written for the example's batch alone.
    if set(map(repr, _traced(larger).graph.numbers)) != set(map(repr, traced.graph.numbers)):
        raise ArgumentError("the step cannot be captured: it computes with the size of the batch.")


def _example(step: FlatStep) -> Tensor:
    if len(step.inputs) != 1:
        raise ArgumentError(f"x has {len(step.inputs)} tensors, but a layer has one input. Join them with torch.cat.")
    (x,) = step.inputs.values()
    if not isinstance(x, Tensor):
        raise TypeError("x is a PackedSequence, but must be the input of one step.")
    check_floats("x", x)
    if not (x.ndim and len(x)):
        raise ArgumentError(f"x has shape {list(x.shape)}, but must have a row for at least one sequence.")
    return x


@uncompiled
def capture(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, x: Any) -> Rnn:
    """Turns `state, y = step(state, x)` into a layer that runs on any batch, and can be saved and streamed.

    The layer has copies of the tensors that the step closes over. Its input and output are `x` and `y`, with one axis
    for each sequence's elements. Its state has a `[1, batch, width]` array for each tensor of `state`, and is zero by
    default. It computes in float64 if the step does, and otherwise in float32.

    Args:
        step: As for `scan`, with one output, no random numbers, and no tensor that differs between sequences.
        state: An example of the state: a `[batch, ...]` tensor, or nested tuples, lists and dicts of such.
        x: An example of one step's input, `[batch, ...]`. Only the examples' shapes and dtypes matter.
    """
    flat = FlatStep(step, state, x)
    flat.check_states(len(_example(flat)))
    if (obstacle := mode_obstacle()) is not None:
        raise ArgumentError(f"no step can be captured here: {obstacle}.")
    with torch.no_grad():
        traced = _traced(flat)
        if (count := len(traced.results)) != 1:
            raise ArgumentError(f"the step has {count} outputs, but a layer has one. Join them with torch.cat.")
        check_repeats(traced, _traced(flat))
        _check_any_batch(flat, traced)
    graph = traced.graph
    dtype = torch.float64 if graph.is_wide else torch.float32
    arrays = [tensor.to(dtype).numpy(force=True) for tensor in graph.parameters]
    description = json.dumps(describe(structure_of(traced), graph.numbers))
    return from_program(description, arrays, F64 if graph.is_wide else F32)


capture.__module__ = PUBLIC_MODULE
