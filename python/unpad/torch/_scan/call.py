"""`scan`: checks a call, and hands it to a device's runner or to the loop."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from traceback import walk_tb
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._bridge import PUBLIC_MODULE, ArgumentError, mode_obstacle, uncompiled
from . import fused, loop
from .batch import Batch
from .graph import Graph
from .programs import check_repeats, compiled
from .runners import runner_on
from .step import FlatStep
from .tracer import Untraceable, trace

State = TypeVar("State")

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(os.path.dirname(__file__)))
)


def _code(step: Callable[..., Any]) -> CodeType | None:
    function = step.func if isinstance(step, partial) else step
    return getattr(getattr(function, "forward", function), "__code__", None)


def explained(error: Exception, step: Callable[..., Any]) -> str:
    """Why a step has no program, with the innermost line of the user's that led there."""
    code = _code(step)
    lines = [] if code is None else [(code.co_filename, code.co_firstlineno)]
    lines += [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [f" ({file}:{line})" for file, line in lines if not file.startswith(_LIBRARIES)]
    reason = str(error) if isinstance(error, Untraceable) else f"tracing it raised {type(error).__name__}: {error}"
    return reason + "".join(own[-1:])


def _in_loop(step: FlatStep, batch: Batch, reverse: bool, steps: int) -> loop.Results:
    step.forget()
    inputs = [batch.by_time(tensor) for tensor in batch.tensors]
    return loop.run(step, list(step.states.values()), inputs, batch.real, (steps, batch.size), reverse)


@uncompiled
def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any,
    lengths: Tensor | Sequence[int] | None = None,
    *,
    mask: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
    strict: bool = False,
) -> tuple[State, Any]:
    """Runs `state, y = step(state, x)` along each sequence, fused, and returns the final state and every `y`.

    The state, `x` and `y` are each a `[batch, ...]` tensor, or nested tuples, lists and dicts of such, or None.
    `step` must have no side effects: it is called once or twice, on tensors without values.

    Args:
        init: The state before the first step. A sequence without steps keeps it.
        xs: `[time, batch, ...]` tensors, or `PackedSequence`s. The outputs have the same form, and zeros for padding.
        lengths: `[batch]`: the steps of each sequence.
        mask: `[time, batch]`: true where a step is real, in place of `lengths`.
        reverse: Each sequence runs from its last real step to its first.
        batch_first: `xs`, `mask` and the outputs are `[batch, time, ...]`.
        strict: A step that cannot be fused is an error. Otherwise it runs as a plain loop, with a warning.
    """
    flat = FlatStep(step, init, xs)
    batch = Batch(flat.inputs, next(iter(flat.states.values()), None), lengths, mask, batch_first)
    flat.check_states(batch.size)
    runner, reverse, reason = runner_on(batch.device), bool(reverse), None
    if runner is not None and mode_obstacle() is None and batch.size and batch.steps:
        record = partial(trace, flat, batch.tensors, len(batch.leading), partial(Graph, batch.size, batch.device))
        code = _code(step) or type(step)
        try:
            traced = record()
            program, runner = compiled(traced), runner.fitted(traced)
            again = None if code in program.repeated else record()
        except Exception as error:  # If the step is at fault, the loop raises the error in PyTorch's words.
            reason = explained(error, step)
        else:
            if again is not None:
                check_repeats(traced, again)
                program.repeated.add(code)
            dtypes = [state.dtype for state in flat.states.values()]
            states, outputs = fused.run(runner, traced, program, dtypes, batch, reverse)
            return flat.results(states, list(map(batch.wrapped, outputs)))
    if reason is not None and strict:
        _in_loop(flat, batch, reverse, 0)  # A fault of the step is the better message.
        raise ArgumentError(f"the step cannot be fused: {reason}. Without strict=True it runs as a plain loop.")
    states, outputs = _in_loop(flat, batch, reverse, batch.steps)
    if reason is not None:
        warnings.warn(f"unpad.torch.scan runs the step as a plain loop: {reason}.", stacklevel=2)
    return flat.results(states, [batch.wrapped(batch.from_time(output)) for output in outputs])


scan.__module__ = PUBLIC_MODULE
