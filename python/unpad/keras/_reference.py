"""A `Loop` in Keras's own operations. It gives the derivatives that the engine has not: second and forward ones."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from ._cells import Value
from ._loop import Loop


def _unrolled_scan(
    step: Callable[..., tuple[list[Value], list[Value]]], carried: list[Value], inputs: list[Value], reverse: bool
) -> tuple[list[Value], list[Value]]:
    """As `ops.scan`, with no loop in the graph."""
    times = range(inputs[0].shape[0])
    outputs = {}
    for time in reversed(times) if reverse else times:
        carried, outputs[time] = step(carried, [each[time] for each in inputs])
    return carried, [ops.stack([outputs[time][index] for time in times]) for index in range(len(carried))]


def results(loop: Loop, mask: Value | None, operands: Sequence[Value], unroll: bool = False) -> list[Value]:
    """To `unroll`, the number of steps must be known."""
    cell = loop.cell
    x = operands[0]

    def widened(values: Sequence[Value]) -> list[Value]:
        """Some of Keras's operations round float64 to float32."""
        return [ops.cast(value, x.dtype) for value in values]

    def step(carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        last_output, *states = carried
        row, is_real = rows
        now = [row, *operands[1 : cell.states.start], *states, *operands[cell.states.stop :]]
        new = cell.step(widened(now), keras.activations.get)
        output = ops.where(is_real, new[0], last_output if loop.repeats_output else ops.zeros_like(last_output))
        kept = [output, *(ops.where(is_real, after, before) for after, before in zip(new, states, strict=True))]
        return widened(kept), widened(kept)

    are_real = ops.ones_like(x[..., :1], "bool") if mask is None else ops.expand_dims(mask, -1)
    initial = [ops.zeros_like(operands[cell.states.start]), *operands[cell.states]]
    by_time = [ops.swapaxes(x, 0, 1), ops.swapaxes(are_real, 0, 1)]
    final, steps = (_unrolled_scan if unroll else ops.scan)(step, widened(initial), by_time, reverse=loop.reverse)
    return widened([*([ops.swapaxes(steps[0], 0, 1)] if loop.sequences else []), *final[1:]])
