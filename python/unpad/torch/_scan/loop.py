"""The plain loop, in PyTorch's own operations."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .._bridge import ArgumentError, is_traced, is_transformed
from .batch import beside

Results: TypeAlias = tuple[list[Tensor], list[Tensor]]
"""The states and the outputs."""
Step: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Results]


def _check_rows(outputs: Sequence[Tensor], batch_size: int) -> None:
    for shape in (list(output.shape) for output in outputs):
        if shape[:1] != [batch_size]:
            need = f"must have a row for each of the {batch_size} sequences"
            raise ArgumentError(f"an output of the step has shape {shape}, but {need}.")


def _steps(
    step: Step, states: list[Tensor], inputs: Sequence[Tensor], real: Tensor | None, times: range, unused: list[Tensor]
) -> Results:
    """`unused` gets a sum of all that is computed and dropped."""
    columns, outputs = [tensor.unbind() for tensor in inputs], []
    for time in times:
        updates, ys = step(states, [column[time] for column in columns])
        if real is not None:
            marks = real[time]
            _check_rows(ys, len(marks))
            unused += [each.detach().masked_fill(beside(marks, each), 0).sum() for each in (*updates, *ys)]
            updates = [torch.where(beside(marks, new), new, old) for new, old in zip(updates, states, strict=True)]
            ys = [y.masked_fill(beside(~marks, y), 0) for y in ys]
        states = updates
        outputs.append(ys)
    return states, [torch.stack(parts[:: times.step]) for parts in zip(*outputs, strict=True)]


def _with_real_padding(tensor: Tensor, real: Tensor) -> Tensor:
    """Each step that is not real gets the values of one that is."""
    donor = tensor.detach().flatten(0, 1).index_select(0, real.flatten().byte().argmax()[None])
    return torch.where(beside(real, tensor), tensor, donor)


def run(
    step: Step, states: list[Tensor], inputs: Sequence[Tensor], real: Tensor | None, shape: Sequence[int], reverse: bool
) -> Results:
    """`inputs`, `real` and the outputs begin with the axes `shape`, which are the steps and the batch."""
    steps, batch_size = shape
    if not steps:
        ys = step(states, [tensor.new_zeros(batch_size, *tensor.shape[2:]) for tensor in inputs])[1]
        if real is not None:
            _check_rows(ys, batch_size)
        return [state.clone() for state in states], [y[None][:0] for y in ys]
    times = range(steps)[:: -1 if reverse else 1]
    if real is None:
        return _steps(step, states, inputs, None, times, [])
    unused: list[Tensor] = []
    zeroed = [tensor.masked_fill(beside(~real, tensor), 0) for tensor in inputs]
    results = _steps(step, states, zeroed, real, times, unused)
    can_look = not (is_traced() or is_transformed() or real.is_meta)
    if torch.is_grad_enabled() and can_look and unused and not torch.stack(unused).isfinite().all():
        # The step makes NaN of zeros, as x / x.norm() does, and its gradient of 0 would carry that to the weights.
        return _steps(step, states, [_with_real_padding(tensor, real) for tensor in inputs], real, times, [])
    return results
